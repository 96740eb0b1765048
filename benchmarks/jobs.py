"""One trainer on one work, in a process of its own. The peers are set up to be as fast as they can.

All train LoRA of rank 16 on the decoder's projections, and none checkpoints its activations.
Each trainer is imported on use, as Unsloth has to come before transformers.
"""

import argparse
import importlib
import itertools
import random
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import filelock
import torch
from PIL import Image

from vltune import files

PROJECTIONS = "q_proj|k_proj|v_proj|o_proj|in_proj_qkv|in_proj_z|out_proj|(gate|up|down)_proj"


class Work(NamedTuple):
    data: str  # vqa or pages
    rows: int
    batch: int  # rows, pairs or questions
    epochs: int = 1
    tokens: int = 0  # in a generated answer


ON_A_GPU = {
    "vqa": Work("vqa", 640, 16, epochs=2),
    "pages": Work("pages", 216, 9),
    "answers": Work("pages", 128, 64, tokens=128),
    "tokens": Work("pages", 32, 32, tokens=640),
    "grpo": Work("vqa", 20, 4, tokens=256),
}
ON_A_CPU = {
    "vqa": Work("vqa", 64, 8, epochs=3),
    "pages": Work("pages", 32, 8),
    "answers": Work("vqa", 64, 32, tokens=16),
    "tokens": Work("vqa", 32, 32, tokens=640),
    "grpo": Work("vqa", 6, 2, tokens=16),
}
HAS_GPU = torch.cuda.is_available()
WORKS = ON_A_GPU if HAS_GPU else ON_A_CPU
SAMPLES = 8  # GRPO's answers to a question


@dataclass
class Job:
    model: Path
    data: Path
    work: Work
    out: Path
    flags: list[str]  # for vltune
    marks: list[float] = field(default_factory=list)  # the start, and the end of each step

    def mark(self, *_: Any, **__: Any) -> None:
        if HAS_GPU:
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())

    def marking(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **how: Any) -> Any:
            result = function(*args, **how)
            self.mark()
            return result

        return call


def reward(answer: str, _row: object = None) -> float:
    """It differs between the answers to a question, so that no trainer has any to leave out."""
    return random.random()


# ------------------------------------------------------------------------------------------- vltune


def ours(job: Job, name: str) -> None:
    import vltune.train_qwen3vl as script
    from vltune.recipes import grpo

    from vltune.run.protocol import Run
    from vltune.tree.generation import Tips

    work = job.work
    flags: list[object] = ["--model", job.model, "--data", job.data, "--out", job.out]
    if work.tokens:
        flags += ["--max-new-tokens", work.tokens]

    if name == "tokens":  # a step is a round
        with patch.object(Tips, "grow", job.marking(Tips.grow)):
            script.main(["--mode", "predict", *flags, *job.flags])
    elif name == "answers":  # the second time, so that nothing is left to compile
        timed = replace(script.SCRIPT, load_model=job.marking(script.load_model))
        for again in ("first", "second"):
            timed.main(["--mode", "predict", *flags, "--out", job.out / again, *job.flags])
            job.mark()
        del job.marks[:-2]
    else:
        flags += ["--batch-size", work.batch, "--epochs", work.epochs, "--val-fraction", 0]
        start, step = job.marking(Run.start), job.marking(Run.end_step)
        with patch.multiple(Run, start=start, end_step=step, save=lambda _run: None):
            if name == "grpo":
                flags += ["--reward", f"{__file__}:reward", "--samples", SAMPLES]
                grpo.main(["qwen3vl", *flags, *job.flags])
            else:
                script.main([*flags, *job.flags])


# ---------------------------------------------------------------------------------------- the peers


def stock(job: Job) -> tuple[Any, Any]:
    import transformers

    dtype = torch.bfloat16 if HAS_GPU else torch.float32
    loader = transformers.AutoModelForImageTextToText
    model = loader.from_pretrained(job.model, dtype=dtype, device_map=0 if HAS_GPU else "cpu")
    return model, transformers.AutoProcessor.from_pretrained(job.model)


def settings(job: Job) -> dict[str, Any]:
    return {
        "output_dir": str(job.out),
        "num_train_epochs": job.work.epochs,
        "per_device_train_batch_size": job.work.batch,
        "gradient_accumulation_steps": 1,
        "learning_rate": 1e-4,
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "bf16": HAS_GPU,
        "dataloader_num_workers": 8 if HAS_GPU else 0,
        "dataloader_persistent_workers": HAS_GPU,
        "save_strategy": "no",
        "report_to": "none",
        "logging_steps": 20,
        "disable_tqdm": True,
    }


def train(job: Job, trainer: Any) -> None:
    import transformers

    clock = transformers.TrainerCallback()
    clock.on_train_begin = clock.on_step_end = job.mark
    trainer.add_callback(clock)
    trainer.train()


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
    targets = rf".*language_model.*\.({PROJECTIONS})"
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules=targets)
    if name == "grpo":
        # It samples a whole step's answers at once, and trains on a question's at a time.
        how = settings(job) | {"per_device_train_batch_size": SAMPLES, "num_generations": SAMPLES}
        how |= {"gradient_accumulation_steps": job.work.batch}
        how |= {"max_completion_length": job.work.tokens}

        def rewards(completions: list[Any], **_: Any) -> list[float]:
            return list(map(reward, completions))

        train(job, trl_recipes.grpo(model, processor, rows, rewards, lora, **how))
        return

    config = trl.SFTConfig(**settings(job), max_length=None)
    data = trl_recipes.as_dataset(rows)
    how = {"train_dataset": data, "processing_class": processor, "peft_config": lora}
    train(job, trl.SFTTrainer(model, config, **how))


def chat_of(row: dict[str, Any]) -> list[dict[str, Any]]:
    asked = [{"type": "image", "image": row["image"]}, {"type": "text", "text": row["question"]}]
    said = [{"type": "text", "text": row["answer"]}]
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]


def unsloth(job: Job, _name: str) -> None:
    import trl
    from unsloth import FastVisionModel
    from unsloth.trainer import UnslothVisionDataCollator

    fast = {"use_gradient_checkpointing": False}
    model, processor = FastVisionModel.from_pretrained(str(job.model), load_in_4bit=False, **fast)
    lora = {"r": 16, "lora_alpha": 32, "lora_dropout": 0, "finetune_vision_layers": False}
    model = FastVisionModel.get_peft_model(model, **lora, **fast)
    FastVisionModel.for_training(model, **fast)

    parts = {"instruction_part": "<|im_start|>user\n", "response_part": "<|im_start|>assistant\n"}
    collator = UnslothVisionDataCollator(
        model, processor, resize="max", train_on_responses_only=True, **parts
    )
    as_they_are: dict[str, Any] = {"remove_unused_columns": False, "dataset_text_field": ""}
    as_they_are["dataset_kwargs"] = {"skip_prepare_dataset": True}
    config = trl.SFTConfig(**settings(job), max_length=None, **as_they_are)
    chats = [{"messages": chat_of(row)} for row in files.read_log(job.data)]
    how = {"processing_class": processor, "data_collator": collator, "train_dataset": chats}
    train(job, trl.SFTTrainer(model=model, args=config, **how))


def generate(job: Job, _name: str) -> None:
    """transformers' own, greedily, on batches that are padded on the left."""
    model, processor = stock(job)
    rows = files.read_log(job.data)

    def answer(some: list[dict[str, Any]], tokens: int) -> None:
        chats = [chat_of(row)[:1] for row in some]
        texts = processor.apply_chat_template(chats, add_generation_prompt=True)
        images = [Image.open(row["image"]) for row in some]
        how = {"padding": True, "padding_side": "left", "return_tensors": "pt"}
        inputs = processor(images=images, text=texts, **how).to(model.device)
        model.generate(**inputs, max_new_tokens=tokens, do_sample=False)

    answer(rows[:2], 2)  # to warm up
    job.mark()
    for start in range(0, len(rows), job.work.batch):
        answer(rows[start : start + job.work.batch], job.work.tokens)
    job.mark()


TRAINERS = {"vltune": ours, "trl": trl, "unsloth": unsloth, "generate": generate}
IMPORTS = {"trl": "trl.trainer.sft_trainer", "unsloth": "unsloth"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=TRAINERS)
    parser.add_argument("work", choices=WORKS)
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    data = args.model.parent / f"{args.work}.jsonl"
    job = Job(args.model, data, WORKS[args.work], args.out, args.flags)

    # cuDNN's attention plans anew for each shape, which would slow the peers unfairly.
    torch.backends.cuda.enable_cudnn_sdp(False)
    importlib.import_module(IMPORTS.get(args.trainer, "vltune.recipes.grpo"))
    with filelock.FileLock(args.out.parent / "turn"):
        began = time.perf_counter()
        TRAINERS[args.trainer](job, args.work)
        seconds = time.perf_counter() - began

    # On a GPU, what is reserved counts, as the graphs' pool is not allocated between steps.
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    figures = {"seconds": seconds, "steps": [b - a for a, b in itertools.pairwise(job.marks)]}
    if HAS_GPU:
        peak = torch.cuda.max_memory_reserved()
        figures["allocated_gb"] = torch.cuda.max_memory_allocated() / 1e9
    files.write_json(args.out.with_suffix(".json"), figures | {"peak_gb": peak / 1e9})


if __name__ == "__main__":
    main()
