"""TRL's DPO and GRPO trainers, as references for the speed and the results of the recipes."""

from collections.abc import Callable
from typing import Any

import datasets
import trl

# No gradient checkpointing and fp32, to match the recipes that they are compared with.
SETTINGS = {"gradient_checkpointing": False, "bf16": False, "save_strategy": "no"}


def as_dataset(rows: list[dict[str, Any]]) -> Any:
    return datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))


def dpo(
    model: Any, processor: Any, rows: list[dict[str, Any]], lora: Any = None, **settings: Any
) -> Any:
    config = trl.DPOConfig(**SETTINGS | settings, max_length=None)
    return trl.DPOTrainer(
        model,
        args=config,
        train_dataset=as_dataset(rows),
        processing_class=processor,
        peft_config=lora,
    )


def grpo(
    model: Any,
    processor: Any,
    rows: list[dict[str, Any]],
    reward: Callable[..., list[float]],
    lora: Any = None,
    **settings: Any,
) -> Any:
    tokenizer = processor.tokenizer
    tokenizer.padding_side = "left"

    # A random model also generates image tokens, which TRL would mistake for image placeholders.
    added = set(tokenizer.get_added_vocab().values()) - {tokenizer.eos_token_id}
    unnamed = range(len(tokenizer), model.config.text_config.vocab_size)
    settings.setdefault("generation_kwargs", {})["suppress_tokens"] = [*added, *unnamed]

    config = trl.GRPOConfig(**SETTINGS | settings)
    return trl.GRPOTrainer(
        model,
        reward,
        config,
        train_dataset=as_dataset(rows),
        processing_class=processor,
        peft_config=lora,
    )
