"""Compare the pretrained SmolVLM in bf16 and fp16 with fp32, in vltune and in transformers.

python -m benchmarks.precision --vqa-rad vqa-rad --out runs/precision
"""

import argparse
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
import vltune.train_smolvlm as script
from PIL import Image

from benchmarks import workloads
from benchmarks.jobs import HAS_GPU, ONE_TILE, Work, chat_of
from vltune import files
from vltune.options import DTYPES

ROWS = 100
BATCH = 20  # the batch size of transformers' `generate`
NEW_TOKENS = 24


class Results(NamedTuple):
    losses: list[float]
    answers: list[str]


def ours(data: Path, dtype: str, out: Path) -> Results:
    flags = ["--mode", "eval", "--data", data, "--dtype", dtype, "--out", out / dtype]
    flags += ["--longest-edge", ONE_TILE, "--max-new-tokens", NEW_TOKENS]
    lines = files.read_log(script.main(flags) / "predictions.jsonl")
    return Results([line["loss"] for line in lines], [line["prediction"] for line in lines])


@torch.no_grad()
def theirs(data: Path, dtype: str) -> Results:
    name, device = script.Options.model, "cuda" if HAS_GPU else "cpu"
    loader = transformers.AutoModelForImageTextToText
    model = loader.from_pretrained(name, dtype=DTYPES[dtype], device_map=device)
    processor = transformers.AutoProcessor.from_pretrained(name)
    processor.image_processor.size = {"longest_edge": ONE_TILE}
    features: dict[str, torch.Tensor] = {}

    def inputs_of(rows: list[Any], is_prompt: bool) -> tuple[torch.Tensor, dict[str, Any]]:
        """The ids, and the embeddings. Each image is encoded once, as fp16 is slow on a CPU."""
        chats = [chat_of(row)[: 1 if is_prompt else 2] for row in rows]
        texts = processor.apply_chat_template(chats, add_generation_prompt=is_prompt)
        texts = [text.rstrip("\n") for text in texts]  # the last newline is not supervised
        images = [[Image.open(row["image"])] for row in rows]
        kwargs = {"padding": True, "padding_side": "left", "return_tensors": "pt"}
        inputs = processor(images=images, text=texts, **kwargs).to(device)

        x = model.get_input_embeddings()(inputs.input_ids)
        for number, row in enumerate(rows):
            if row["image"] not in features:
                encoded = model.get_image_features(inputs.pixel_values[number : number + 1])
                features[row["image"]] = encoded.pooler_output[0]
            is_slot = inputs.input_ids[number] == model.config.image_token_id
            x[number, is_slot] = features[row["image"]]
        return inputs.input_ids, {"inputs_embeds": x, "attention_mask": inputs.attention_mask}

    results, rows = Results([], []), files.read_log(data)
    for row in rows:
        ids, full = inputs_of([row], is_prompt=False)
        prompt_ids, _ = inputs_of([row], is_prompt=True)
        targets = ids[0, prompt_ids.shape[1] :]
        logits = model(**full, logits_to_keep=len(targets) + 1).logits[0, :-1]
        results.losses.append(torch.nn.functional.cross_entropy(logits.float(), targets).item())

    for start in range(0, len(rows), BATCH):
        _, prompts = inputs_of(rows[start : start + BATCH], is_prompt=True)
        ids = model.generate(**prompts, max_new_tokens=NEW_TOKENS, do_sample=False)
        texts = processor.batch_decode(ids, skip_special_tokens=True)
        results.answers.extend(text.strip() for text in texts)
    return results


def compared(found: Results, exact: Results) -> str:
    errors = [abs(a - b) for a, b in zip(found.losses, exact.losses, strict=True)]
    same = sum(a == b for a, b in zip(found.answers, exact.answers, strict=True))
    return f"{statistics.mean(errors):.2g} | {max(errors):.2g} | {same}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--vqa-rad", type=Path, required=True, help="the folder of VQA-RAD")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    data = workloads.write_rows(Work("shared", ROWS, BATCH), args.vqa_rad, args.out / "rows.jsonl")

    exact = theirs(data, "fp32")
    table = ["| dtype | Run by | Mean loss error | Largest | Same answers |", "|---" * 5 + "|"]
    for dtype in ("bf16", "fp16", "fp32"):
        table.append(f"| {dtype} | vltune | {compared(ours(data, dtype, args.out), exact)} |")
        if dtype != "fp32":
            table.append(f"| {dtype} | transformers | {compared(theirs(data, dtype), exact)} |")
        print("\n".join(table), flush=True)


if __name__ == "__main__":
    main()
