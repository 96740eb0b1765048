"""The other trainers of tools/benchmark.py, each set up to be as fast as it can. They log as the scripts do."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers

TEMPLATE = (  # Qwen2-VL's prompt, for a checkpoint that has no template of its own
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}"
)


class Clock(transformers.TrainerCallback):
    """Times a trainer's steps, and counts their tokens."""

    def __init__(self, trainer: Any, args: argparse.Namespace) -> None:
        self.path, self.rows, self.tokens, self.last = args.out / "log.jsonl", args.batch_size, 0, 0.0
        self.step, trainer.training_step = trainer.training_step, self.counted_step
        trainer.add_callback(self)

    def counted_step(self, model: Any, inputs: dict[str, Any], *more: Any) -> Any:
        self.tokens = int(inputs["attention_mask"].sum())
        return self.step(model, inputs, *more)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.last = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        seconds, self.last = time.perf_counter() - self.last, time.perf_counter()
        line = {"samples_per_s": self.rows / seconds, "tokens_per_s": self.tokens / seconds}
        with self.path.open("a") as file:
            file.write(json.dumps(line | {"peak_memory_gb": torch.cuda.max_memory_allocated() / 1e9}) + "\n")


def trl(args: argparse.Namespace) -> None:
    import datasets
    import peft
    from trl import SFTConfig, SFTTrainer

    rows = []
    for row in map(json.loads, args.data.read_bytes().splitlines()):
        turns = [turn | {"content": turn["content"].replace("<image>", "").strip()} for turn in row["messages"]]
        rows.append({"images": row["images"], "prompt": turns[:-1], "completion": turns[-1:]})
    data = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    processor = transformers.AutoProcessor.from_pretrained(args.model, max_pixels=args.max_pixels)
    processor.chat_template = processor.chat_template or TEMPLATE
    dtype = torch.bfloat16 if args.dtype == "bf16" else torch.float32
    targets = rf".*language_model.*\.({'|'.join(args.lora_targets)})"
    config = SFTConfig(
        output_dir=str(args.out),
        num_train_epochs=args.epochs,
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.lr,
        loss_type="nll",  # its chunked loss
        gradient_checkpointing=False,
        bf16=args.dtype == "bf16",
        max_length=None,
        dataloader_num_workers=4 if torch.cuda.is_available() else 0,
        save_strategy="no",
        report_to="none",
    )
    trainer = SFTTrainer(
        transformers.AutoModelForImageTextToText.from_pretrained(args.model, dtype=dtype),
        config,
        train_dataset=data,
        processing_class=processor,
        peft_config=peft.LoraConfig(r=args.lora_rank, lora_alpha=2 * args.lora_rank, target_modules=targets),
    )
    Clock(trainer, args)
    trainer.train()
    trainer.save_model()


def swift(args: argparse.Namespace) -> None:
    from swift import SftArguments
    from swift.pipelines import SwiftSft

    settings = SftArguments(
        model=args.model,
        model_type="qwen2_vl",
        template="qwen2_vl",
        dataset=[str(args.data)],
        output_dir=str(args.out),
        tuner_type="lora",
        lora_rank=args.lora_rank,
        lora_alpha=2 * args.lora_rank,
        lora_dropout=0.0,
        target_regex=rf".*language_model.*\.({'|'.join(args.lora_targets)})",
        torch_dtype="bfloat16" if args.dtype == "bf16" else "float32",
        bf16=args.dtype == "bf16",
        fp16=False,
        max_pixels=args.max_pixels,
        num_train_epochs=args.epochs,
        per_device_train_batch_size=args.batch_size,
        gradient_accumulation_steps=1,
        learning_rate=args.lr,
        gradient_checkpointing=False,
        vit_gradient_checkpointing=False,
        dataloader_num_workers=4 if torch.cuda.is_available() else 0,
        check_model=False,
        report_to=["none"],
    )
    pipeline = SwiftSft(settings)
    # Its template has the release's id built in. With any other, the decoder would get one token of each image.
    pipeline.template.image_token_id = pipeline.model.config.image_token_id
    train = pipeline.train
    pipeline.train = lambda trainer: (Clock(trainer, args), train(trainer))[1]
    pipeline.main()


def main() -> None:
    peers = {"trl": trl, "swift": swift}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=peers)
    kinds: dict[str, Any] = {"model": str, "data": Path, "out": Path, "dtype": str, "lr": float}
    for name, kind in (kinds | dict.fromkeys(["epochs", "batch-size", "lora-rank", "max-pixels"], int)).items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    parser.add_argument("--lora-targets", nargs="+", required=True)
    args = parser.parse_args()
    args.out.mkdir(parents=True)
    peers[args.peer](args)


if __name__ == "__main__":
    main()
