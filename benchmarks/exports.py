"""Count how many of a run's answers its export reproduces, in transformers or through a server.

python -m benchmarks.exports merged --data test.jsonl --scored runs/test
python -m benchmarks.exports merged --data test.jsonl --scored runs/test --port 8000

--scored is the folder of `--mode eval --init RUN` on the same data. A server needs `openai`.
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

ROWS = 50

Ask = Callable[[Path, str], str]  # from an image and a question to the answer


def in_transformers(export: str, new_tokens: int) -> Ask:
    model = transformers.AutoModelForImageTextToText.from_pretrained(export)
    processor = transformers.AutoProcessor.from_pretrained(export)

    def ask(image: Path, question: str) -> str:
        content = [{"type": "image", "path": str(image)}, {"type": "text", "text": question}]
        kwargs = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        chat = [{"role": "user", "content": content}]
        inputs = processor.apply_chat_template(chat, add_generation_prompt=True, **kwargs)
        (ids,) = model.generate(**inputs, max_new_tokens=new_tokens)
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
    parser.add_argument("--data", type=Path, required=True, help="rows with one image each")
    parser.add_argument("--scored", type=Path, required=True)
    parser.add_argument("--port", type=int, help="the port of a local OpenAI-compatible server")
    parser.add_argument("--resize", type=int, help="send square images of this size to the server")
    args = parser.parse_args()

    settings = files.read_mapping(Path(args.export, "config.json"))["vltune_options"]
    if args.port:
        ask = from_a_server(args.export, settings["max_new_tokens"], args.port, args.resize)
    else:
        ask = in_transformers(args.export, settings["max_new_tokens"])

    rows = files.read_log(args.data)
    answers = [line["prediction"] for line in files.read_log(args.scored / "predictions.jsonl")]
    pairs = list(zip(rows, answers, strict=True))[:: max(1, len(rows) // ROWS)][:ROWS]
    same = 0
    for row, expected in pairs:
        actual = ask(
            args.data.parent / row["image"], row.get("question", settings["prompt"])
        ).strip()
        same += actual == expected
        if actual != expected:
            print(f"{row['image']}: {actual!r}, where the run said {expected!r}", flush=True)
    print(f"{same} of {len(pairs)} answers match the run's")


if __name__ == "__main__":
    main()
