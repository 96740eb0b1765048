"""Compare an export's answers and scores with its run's, in transformers or through a server.

python -m benchmarks.exports merged --scored runs/test
python -m benchmarks.exports merged --scored runs/test --port 8000

--scored is the folder of `--mode eval --init RUN`, on rows with one image before their question.
A server needs `openai`.
"""

import argparse
import base64
import importlib
import io
from collections.abc import Callable
from pathlib import Path

import transformers
from PIL import Image

from vltune import files
from vltune.data.images import open_image
from vltune.scores import comparisons, scoring

ROWS = 50

Ask = Callable[[Path, str], str]  # from an image and a question to the answer


def in_transformers(export: str) -> Ask:
    model = transformers.AutoModelForImageTextToText.from_pretrained(export)
    processor = transformers.AutoProcessor.from_pretrained(export)

    def ask(image: Path, question: str) -> str:
        content = [{"type": "image", "path": str(image)}, {"type": "text", "text": question}]
        kwargs = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        chat = [{"role": "user", "content": content}]
        inputs = processor.apply_chat_template(chat, add_generation_prompt=True, **kwargs)
        (ids,) = model.generate(**inputs)
        return processor.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    return ask


def from_a_server(export: str, new_tokens: int, port: int, side: int | None) -> Ask:
    openai = importlib.import_module("openai")
    client = openai.OpenAI(base_url=f"http://localhost:{port}/v1", api_key="none")

    def ask(image: Path, question: str) -> str:
        picture, file = open_image(str(image)), io.BytesIO()
        if side:
            picture = picture.resize((side, side), Image.Resampling.LANCZOS)
        picture.save(file, "PNG")

        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}]
        content.append({"type": "text", "text": question})
        chat = [{"role": "user", "content": content}]
        reply = client.chat.completions.create(model=export, messages=chat, max_tokens=new_tokens)
        return reply.choices[0].message.content

    return ask


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("export")
    parser.add_argument("--scored", type=Path, required=True)
    parser.add_argument("--port", type=int, help="the port of a local OpenAI-compatible server")
    parser.add_argument("--resize", type=int, help="send square images of this size to the server")
    args = parser.parse_args()

    if args.port:
        settings = files.read_mapping(Path(args.export, "generation_config.json"))
        ask = from_a_server(args.export, settings["max_new_tokens"], args.port, args.resize)
    else:
        ask = in_transformers(args.export)

    of_run = files.read_log(args.scored / "predictions.jsonl")
    of_run = of_run[:: max(1, len(of_run) // ROWS)][:ROWS]
    of_export = []
    for record in of_run:
        (image,) = record["images"]
        answer = ask(Path(image), record["prompt"].removeprefix("<image>\n")).strip()
        of_export.append(record | {"prediction": answer})
        if answer != record["prediction"]:
            print(f"{image}: {answer!r}, where the run said {record['prediction']!r}", flush=True)

    pairs = list(zip(of_export, of_run, strict=True))
    same = sum(ours["prediction"] == theirs["prediction"] for ours, theirs in pairs)
    print(f"{same} of {len(pairs)} answers match the run's")

    metric = scoring.primary_metric(of_run, [])
    before, after = (scoring.score_all(records, [metric]) for records in (of_run, of_export))
    for name in scoring.worth_showing(before, metric):
        print(f"{name}: {before[name]:.3f} in the run, and {after[name]:.3f} in the export")
    if comparison := comparisons.compare(metric, pairs):
        print(f"{metric}, export minus run: {comparisons.in_words(comparison)}")


if __name__ == "__main__":
    main()
