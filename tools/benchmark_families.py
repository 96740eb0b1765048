"""Benchmark all five scripts with random weights and no network: speed, utilisation and memory.

python tools/benchmark_families.py --out runs/families                # real size, for an 80 GB GPU
python tools/benchmark_families.py --out runs/families --size small   # the same proportions, for a CPU

Each variant trains in a process of its own for three epochs: the first fills the cache, the second is timed, and in
the third the matrix products of the linear layers are counted. Utilisation is those over the second epoch's time.
"""

import argparse
import importlib
import multiprocessing
import os
import random
import re
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.flop_counter import FlopCounterMode

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
from tools import random_model, shapes

PLAIN = "--cache-gb 0 --no-share-prefix"
VARIANTS = {"LoRA": "", "LoRA, no cache or sharing": PLAIN, "QLoRA": "--quantize 4bit", "padded transformers": ""}
STAGE_1 = {"stage 1": "", "stage 1, no cache": PLAIN}  # BLIP-2 has no language model to adapt there


def sizes(family: str, real: bool) -> dict[str, Any]:
    """The default release's sizes. The small ones have a quarter of each width and about an eighth of each depth."""
    w, d = (1, 1) if real else (4, 8)

    def stack(width: int, inner: int, layers: int, heads: int) -> dict[str, Any]:
        names = {"hidden_size": width // w, "intermediate_size": inner // w, "num_attention_heads": heads // w}
        return names | {"num_hidden_layers": max(2, layers // d)}

    def sat(sizes: dict[str, Any]) -> dict[str, Any]:
        return sizes | {"inner_hidden_size": sizes["intermediate_size"], "num_layers": sizes["num_hidden_layers"]}

    eva = stack(1408, 6144, 39, 16)
    if family == "qwen2vl":
        tower: dict[str, Any] = {"embed_dim": 1280 // w, "depth": 32 // d, "num_heads": 16 // w}
        text = stack(1536, 8960, 28, 12) | {"num_key_value_heads": 2 if real else 1, "vocab_size": 151936 // w // d}
        return text | {"vision_config": tower}
    if family == "internvl":  # InternVL2-4B's sizes, in a Qwen2 decoder
        text = stack(3072, 8192, 32, 32) | {"num_key_value_heads": 32 // w, "vocab_size": 32020 // w // d + 1000}
        return text | {"vision_config": stack(1024, 4096, 24, 16) | {"image_size": 448}}
    if family == "blip2":
        tower = eva | {"image_size": 224, "num_hidden_layers": 39 if real else 7}  # 39 to 12, as 7 to 2
        return stack(768, 3072, 12, 12) | {"vision_config": tower, "num_query_tokens": 32}
    if family == "visualglm":
        tower = sat(eva) | {"image_size": [224, 224], "max_sequence_length": 257}
        text = sat(stack(4096, 16384, 28, 32)) | {"vocab_size": 130528 // w // d, "image_length": 32}
        return text | {"vision_config": tower, "qformer_config": sat(stack(768, 3072, 12, 12))}
    text = stack(4096, 14336, 32, 32) | {"num_key_value_heads": 8 // w, "vocab_size": 92544 // w // d}
    return text | {"vision_config": stack(1024, 4096, 24, 16) | {"image_size": 490 if real else 224}}


def write_data(folder: Path, images: int) -> Path:
    """Five short questions about each 448 x 448 image, as in VQA-RAD."""
    rng, words = random.Random(0), re.findall("[a-z]+", __doc__)
    folder.mkdir(parents=True)
    for index in range(images):
        Image.frombytes("RGB", (28, 28), rng.randbytes(28 * 28 * 3)).resize((448, 448)).save(folder / f"{index}.jpg")
    rows = [
        {"image": f"{i // 5}.jpg", "question": " ".join(rng.sample(words, 7)), "answer": " ".join(rng.sample(words, 4))}
        for i in range(5 * images)
    ]
    return shapes.write_rows(folder / "rows.jsonl", rows)


def padded_loop(script: Any, opts: Any, prompter: Any, data: list[common.Sample], _val: Any, log: Any) -> None:
    """In place of a script's `train`: transformers' own class on padded batches, with logits everywhere."""
    config, slot = script.load_config(opts), prompter.special.get("<|image_pad|>") or prompter.special["<IMG_CONTEXT>"]
    if script.__name__ == "train_qwen2vl":
        model = transformers.AutoModelForImageTextToText.from_pretrained(opts.model, dtype=common.DTYPES[opts.dtype])
    else:
        parts = script.build(config, opts, common.DTYPES[opts.dtype], None)
        with torch.device("meta"):
            model = transformers.InternVLForConditionalGeneration(config)
        model.model.vision_tower, model.model.multi_modal_projector = parts.vision_tower, parts.multi_modal_projector
        model.model.language_model, model.lm_head = parts.language_model.model, parts.language_model.lm_head
    model.config.image_token_id = slot
    targets = common.match_layers(model, r"model\.language_model\.", opts.lora_targets)
    adapter = peft.LoraConfig(r=opts.lora_rank, lora_dropout=opts.lora_dropout, target_modules=targets)
    model = peft.get_peft_model(model.to(opts.device), adapter).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], opts.lr, fused=True)

    def collate(samples: list[common.Sample]) -> dict[str, torch.Tensor]:
        rows = [prompter.row(sample) for sample in samples]
        ids = pad_sequence([torch.tensor(row.ids) for row in rows], True, -2)
        inputs = {"input_ids": torch.where(ids < 0, slot * (ids == -1), ids), "attention_mask": (ids > -2).long()}
        inputs["labels"] = pad_sequence([torch.tensor(row.labels) for row in rows], True, common.IGNORE)
        pixels = [row.pictures[0].pixels for row in rows]
        if script.__name__ == "train_qwen2vl":
            return inputs | dict(prompter.processor(pixels, return_tensors="pt"), mm_token_type_ids=(ids == -1).int())
        return inputs | {"pixel_values": common.standardise(torch.cat(pixels), common.CLIP_MEAN, common.CLIP_STD)}

    order = common.step_order(data, opts, opts.batch_size, range(opts.epochs * len(data) // opts.batch_size))
    for step, batch in enumerate(common.load(data, order, collate, opts), 1):
        with torch.autocast(torch.device(opts.device).type, common.DTYPES[opts.dtype], enabled=opts.dtype != "fp32"):
            loss = model(**{name: tensor.to(opts.device) for name, tensor in batch.items()}, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log.step(step, loss=loss.item())


def measure(family: str, variant: str, flags: list[str], per_epoch: int) -> tuple[float, float, float, int]:
    """Seconds of the first and the second epoch, peak GB up to then, and the operations of an epoch."""
    script: Any = importlib.import_module(f"train_{family}")
    clock, peak, counter, load = list[float](), [0.0], FlopCounterMode(display=False), common.load

    def on_start(*arguments: Any) -> Any:
        clock.append(time.perf_counter())
        return load(*arguments)

    def on_step(log: common.RunLog, step: int, **_: Any) -> None:
        clock.append(time.perf_counter())
        if step == 2 * per_epoch:
            peak[0] = common.peak_memory_gb(log.opts.device)
            counter.__enter__()
        if step == 3 * per_epoch:
            counter.__exit__(None, None, None)

    common.load, common.RunLog.step = on_start, on_step  # type: ignore[method-assign, assignment]
    if variant == "padded transformers":
        script.train = partial(padded_loop, script)
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        script.main(flags)
    counted = counter.get_flop_counts()["Global"].items()
    operations = sum(count for operator, count in counted if str(operator).endswith((".mm", ".addmm")))
    return clock[per_epoch] - clock[0], clock[2 * per_epoch] - clock[per_epoch], peak[0], operations


def matrix_rate() -> float:
    """The best rate of a large matrix product on this machine, in operations a second."""
    device, dtype, size = ("cuda", torch.bfloat16, 8192) if torch.cuda.is_available() else ("cpu", torch.float32, 2048)
    a, b, times = *torch.randn(2, size, size, device=device, dtype=dtype), []
    for _ in range(8):
        start = time.perf_counter()
        (a @ b.T)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a new folder; one model at a time takes up to 18 GB")
    parser.add_argument("--size", choices=["real", "small"], default="real")
    parser.add_argument("--families", nargs="+", choices=random_model.FAMILIES, default=list(random_model.FAMILIES))
    parser.add_argument("--peak-tflops", type=float, help="989 for an H100 SXM; by default a measured matrix product")
    args = parser.parse_args()
    real = args.size == "real"
    if args.out.exists() or (real and not torch.cuda.is_available()):
        common.fail("--out must be a new folder, and without a GPU the size must be --size small")
    images, batch = (64, 20) if real else (4, 5)
    data, rate = write_data(args.out / "data", images), (args.peak_tflops or matrix_rate() / 1e12) * 1e12
    print(f"Utilisation is of {rate / 1e12:.3f} TFLOP/s.\n")
    print("| Script | Variant | Samples/s, first epoch | Later epochs | Utilisation | Peak GB |\n" + "|---" * 6 + "|")
    for family in args.families:
        shape, counts = sizes(family, real), dict[str, int]()
        with torch.device("cuda" if real else "cpu"):
            torch.set_default_dtype(torch.bfloat16 if real else torch.float32)
            width, layers = shape.pop("hidden_size"), shape.pop("num_hidden_layers")
            model = random_model.write(family, args.out / "model", [data], width, layers, 1000, **shape)
        torch.cuda.empty_cache()
        for number, (variant, more) in enumerate((STAGE_1 if family == "blip2" else VARIANTS).items()):
            if variant == "padded transformers" and family not in ("qwen2vl", "internvl"):
                continue
            flags = ["--model", model, "--data", data, "--out", args.out / f"{family}-{number}", "--epochs", 3]
            flags += ["--batch-size", batch, "--lora-rank", 16, *more.split()]
            try:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    job = process.submit(measure, family, variant, list(map(str, flags)), 5 * images // batch)
                    first, later, peak, counts[variant] = job.result()
            except SystemExit as error:  # out of memory, or no bitsandbytes
                print(f"| {family} | {variant} | {error} |")
                continue
            operations = counts.get("LoRA", 0) if variant == "QLoRA" else counts[variant]  # 4-bit ones go uncounted
            speeds = f"{5 * images / first:.1f} | {5 * images / later:.1f}"
            print(f"| {family} | {variant} | {speeds} | {operations / later / rate:.0%} | {peak:.1f} |", flush=True)
        shutil.rmtree(model)


if __name__ == "__main__":
    main()
