"""Run one trainer on one workload, in a separate process. The peers get their fastest settings.

All train LoRA of rank 16 on the decoder's projections, without gradient checkpointing.
All compute in bf16, or in fp32 on a CPU without bf16 instructions.
Each trainer is imported on use, as Unsloth has to be imported before transformers.
"""

import argparse
import importlib
import random
import resource
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook

from vltune import files
from vltune.kernels import cpu_has_bf16
from vltune.options import DTYPES

PROJECTIONS = "q_proj|k_proj|v_proj|o_proj|in_proj_qkv|in_proj_z|out_proj|(gate|up|down)_proj"


class Work(NamedTuple):
    data: str  # VQA-RAD with "shared" images or one row per image ("distinct"), or drawn "pages"
    rows: int
    batch: int  # the batch size, in rows or in GRPO's questions
    epochs: int = 1
    tokens: int = 0  # the most new tokens in a generated answer


# The pretrained SmolVLM's workloads suit any device. The Qwens have random weights and need a GPU.
# Their supervised runs take 160 steps, which is long enough for vltune to compile by default.
WORKS = {
    "smolvlm": {
        "shared": Work("shared", 128, 16, epochs=3),
        "distinct": Work("distinct", 96, 16),
        "answers": Work("shared", 128, 32, tokens=32),
    },
    "qwen3vl": {
        "shared": Work("shared", 640, 16, epochs=4),
        "distinct": Work("pages", 1440, 9),
        "answers": Work("pages", 128, 64, tokens=128),
        "grpo": Work("distinct", 20, 4, tokens=256),
    },
}
HAS_GPU = torch.cuda.is_available()
DTYPE = "bf16" if HAS_GPU or cpu_has_bf16() else "fp32"
ONE_TILE = 512  # SmolVLM's longest edge
SAMPLES = 8  # GRPO's completions per question


@dataclass
class Job:
    family: str
    model: str
    data: Path
    work: Work
    out: Path
    flags: list[str]  # for vltune
    peer_batch: int  # a peer's micro-batch size, or 0 for the whole batch


def reward(answer: str, _row: object = None) -> float:
    """A random reward, so that no trainer can skip a group for having zero advantage."""
    return random.random()


# ------------------------------------------------------------------------------------------- vltune


def ours(job: Job, name: str) -> None:
    """Run vltune with the command that a user would give."""
    script = importlib.import_module(f"vltune.train_{job.family}")
    work = job.work
    flags: list[object] = ["--model", job.model, "--data", job.data, "--out", job.out, *job.flags]
    if job.family == "smolvlm":
        flags += ["--longest-edge", ONE_TILE]
    if work.tokens:
        flags += ["--max-new-tokens", work.tokens]
    if name == "answers":
        script.main(["--mode", "predict", *flags, "--dtype", DTYPE])
        return

    flags += ["--batch-size", work.batch, "--epochs", work.epochs, "--val-fraction", 0]
    flags += ["--dtype", DTYPE]
    if name == "grpo":
        flags += ["--reward", f"{__file__}:reward", "--samples", SAMPLES]
        importlib.import_module("vltune.recipes.grpo").main([job.family, *flags])
    else:
        script.main(flags)


# ---------------------------------------------------------------------------------------- the peers


def stock(job: Job) -> tuple[Any, Any]:
    import transformers

    loader, device = transformers.AutoModelForImageTextToText, 0 if HAS_GPU else "cpu"
    model = loader.from_pretrained(job.model, dtype=DTYPES[DTYPE], device_map=device)
    processor = transformers.AutoProcessor.from_pretrained(job.model)
    if job.family == "smolvlm":
        processor.image_processor.size = {"longest_edge": ONE_TILE}
    return model, processor


def settings(job: Job) -> dict[str, Any]:
    micro_batch = job.peer_batch or job.work.batch
    return {
        "output_dir": str(job.out),
        "num_train_epochs": job.work.epochs,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": job.work.batch // micro_batch,
        "learning_rate": 1e-4,
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "bf16": DTYPE == "bf16",
        "use_cpu": not HAS_GPU,
        "dataloader_num_workers": 8 if HAS_GPU else 0,
        "dataloader_persistent_workers": HAS_GPU,
        "save_strategy": "no",
        "report_to": "none",
        "logging_steps": 20,
        "disable_tqdm": True,
    }


def trl(job: Job, name: str) -> None:
    import peft
    import trl

    from benchmarks import trl_recipes

    rows = []
    for row in files.read_log(job.data):
        prompt = [{"role": "user", "content": row["question"]}]
        rows.append({"images": [row["image"]], "prompt": prompt})
        if name != "grpo":
            rows[-1]["completion"] = [{"role": "assistant", "content": row["answer"]}]

    model, processor = stock(job)
    targets = rf".*(language|text)_model.*\.({PROJECTIONS})"
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules=targets)
    if name == "grpo":
        # TRL samples a whole step's completions at once, and trains on one question's at a time.
        args = settings(job) | {"per_device_train_batch_size": SAMPLES, "num_generations": SAMPLES}
        args |= {"gradient_accumulation_steps": job.work.batch}
        args |= {"max_completion_length": job.work.tokens}

        def rewards(completions: list[Any], **_: Any) -> list[float]:
            return list(map(reward, completions))

        trl_recipes.grpo(model, processor, rows, rewards, lora, **args).train()
        return

    config = trl.SFTConfig(**settings(job), max_length=None)
    data = trl_recipes.as_dataset(rows)
    args = {"train_dataset": data, "processing_class": processor, "peft_config": lora}
    trl.SFTTrainer(model, config, **args).train()


def chat_of(row: dict[str, Any]) -> list[dict[str, Any]]:
    question = [{"type": "image", "image": row["image"]}, {"type": "text", "text": row["question"]}]
    answer = [{"type": "text", "text": row["answer"]}]
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def unsloth(job: Job, _name: str) -> None:
    import trl
    from unsloth import FastVisionModel
    from unsloth.trainer import UnslothVisionDataCollator

    fast = {"use_gradient_checkpointing": False}
    model, processor = FastVisionModel.from_pretrained(job.model, load_in_4bit=False, **fast)
    lora = {"r": 16, "lora_alpha": 32, "lora_dropout": 0, "finetune_vision_layers": False}
    model = FastVisionModel.get_peft_model(model, **lora, **fast)
    FastVisionModel.for_training(model, **fast)

    parts = {"instruction_part": "<|im_start|>user\n", "response_part": "<|im_start|>assistant\n"}
    collator = UnslothVisionDataCollator(
        model, processor, resize="max", train_on_responses_only=True, **parts
    )
    raw_data: dict[str, Any] = {"remove_unused_columns": False, "dataset_text_field": ""}
    raw_data["dataset_kwargs"] = {"skip_prepare_dataset": True}
    config = trl.SFTConfig(**settings(job), max_length=None, **raw_data)
    chats = [{"messages": chat_of(row)} for row in files.read_log(job.data)]
    kwargs = {"processing_class": processor, "data_collator": collator, "train_dataset": chats}
    trl.SFTTrainer(model=model, args=config, **kwargs).train()


def generate(job: Job, _name: str) -> None:
    """Greedy decoding with transformers' `generate`, on left-padded batches."""
    model, processor = stock(job)
    rows = files.read_log(job.data)

    batch_size = job.work.batch
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        chats = [chat_of(row)[:1] for row in batch]
        texts = processor.apply_chat_template(chats, add_generation_prompt=True)
        images = [[Image.open(row["image"])] for row in batch]
        kwargs = {"padding": True, "padding_side": "left", "return_tensors": "pt"}
        inputs = processor(images=images, text=texts, **kwargs).to(model.device)
        model.generate(**inputs, max_new_tokens=job.work.tokens, do_sample=False)


TRAINERS = {"vltune": ours, "trl": trl, "unsloth": unsloth, "generate": generate}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=TRAINERS)
    parser.add_argument("work")
    parser.add_argument("family", choices=WORKS)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("peer_batch", type=int)
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    work = WORKS[args.family][args.work]
    job = Job(args.family, args.model, args.data, work, args.out, args.flags, args.peer_batch)

    # cuDNN's attention builds a plan for each new shape, which would slow the peers unfairly.
    torch.backends.cuda.enable_cudnn_sdp(False)

    # One clock for every trainer: the time at which each optimizer step has finished.
    step_times: list[float] = []

    def note_step(*_: object) -> None:
        if HAS_GPU:
            torch.cuda.synchronize()
        step_times.append(time.perf_counter())

    register_optimizer_step_post_hook(note_step)
    TRAINERS[args.trainer](job, args.work)

    # On a GPU, count reserved memory, as the CUDA graphs' pool does not show as allocated.
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if HAS_GPU:
        peak = torch.cuda.max_memory_reserved()
    files.write_json(
        args.out.with_suffix(".json"), {"step_times": step_times, "peak_gb": peak / 1e9}
    )


if __name__ == "__main__":
    main()
