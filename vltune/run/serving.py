"""The vLLM command that serves a run's weights, and the README of its weights/ folder."""

import json
import shlex
from pathlib import Path
from typing import Any

from vltune.files import read_optional
from vltune.model import pretrained
from vltune.run import weights

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values of vLLM's --max-lora-rank
IMAGE_SETTINGS = (
    "min_pixels",
    "max_pixels",
    "do_image_splitting",
    "crop_to_patches",
    "max_patches",
)


def vllm_command(model: str, folder: Path, prompter: Any, **decoding: int) -> list[str]:
    """Return the command that serves `model`, whose config.json is in `folder`."""
    opts = prompter.opts

    # By default vLLM needs a KV cache for the model's full context. It refuses a longer length.
    config = read_optional(folder / "config.json")
    text = config.get("text_config") or config.get("llm_config") or config
    length = opts.max_length + opts.max_new_tokens
    length = min(length, text.get("max_position_embeddings", length))

    decoding["temperature"] = 0  # it ignores do_sample
    command = ["vllm", "serve", model, "--max-model-len", str(length)]
    return [*command, "--override-generation-config", json.dumps(decoding), *prompter.vllm_flags()]


def why_not_served(folder: Path, prompter: Any) -> str:
    """Return the reason why vLLM cannot serve the weights in `folder` as an adapter, if any."""
    opts = prompter.opts
    adapter = read_optional(folder / weights.PEFT_CONFIG)
    if not adapter:
        return "they are not a LoRA adapter of a model that it knows"
    if not (folder / "chat_template.jinja").exists():
        return "this model has no chat template"
    if adapter.get("modules_to_save") or adapter.get("use_dora"):
        return "it would drop all but their plain LoRA tensors"
    if any(
        part.startswith("vis") for name in adapter["target_modules"] for part in name.split(".")
    ):
        return "it would drop the adapters of the vision encoder"
    if opts.quantize:
        return "they were trained on a quantized model"

    own, base = (
        pretrained.processor_settings(f).get("size", {}) for f in (folder, prompter.folder)
    )
    if "height" in own and own != base:
        return "the pretrained checkpoint has another tile size"
    return ""


def adapter_command(folder: Path, prompter: Any) -> str:
    """vLLM reads only tensors from an adapter's folder, so all the rest has to be in flags."""
    opts = prompter.opts
    decoding = {"repetition_penalty": 1}  # the pretrained checkpoint may have one
    if opts.max_new_tokens:
        decoding["max_new_tokens"] = opts.max_new_tokens
    command = vllm_command(opts.model, prompter.folder, prompter, **decoding)
    if opts.revision:
        command += ["--revision", opts.revision]

    adapter = read_optional(folder / weights.PEFT_CONFIG)
    rank = max([adapter["r"], *adapter["rank_pattern"].values()])
    limit = next((allowed for allowed in LORA_RANKS if allowed >= rank), rank)
    command += [
        "--enable-lora",
        "--lora-modules",
        "mine=THIS_FOLDER",
        "--max-lora-rank",
        str(limit),
    ]
    command += ["--chat-template", "THIS_FOLDER/chat_template.jinja"]

    processor = pretrained.processor_settings(folder)
    images = {name: processor[name] for name in IMAGE_SETTINGS if name in processor}
    if "max_pixels" not in images and "longest_edge" in processor.get("size", {}):
        images["size"] = processor["size"]
    return shlex.join([*command, "--mm-processor-kwargs", json.dumps(images)])


def write_readme(folder: Path, prompter: Any) -> None:
    """Say how to use a weights/ folder, into which the processor's files have been written."""
    script = shlex.quote(" ".join(prompter.opts.script.split()))  # a file name may have line breaks
    lines = [
        "These are the weights that a vltune run trained, without their base model.",
        "options.json names the base model as `model`. If that has moved, add --model here:",
        f"\n    python {script} --mode ask --init THIS_FOLDER --image photo.jpg\n",
    ]
    if reason := why_not_served(folder, prompter):
        lines.append(f"vLLM cannot serve these weights, as {reason}. Export them instead:")
        lines.append(f"\n    python {script} --mode export --init THIS_FOLDER --out merged")
    else:
        lines.append("This serves them with the run's image size, prompt and decoding:")
        lines.append(f"\n    {adapter_command(folder, prompter)}\n")
        lines.append("Ask for the model `mine`. The model card of an export has a client.")
    (folder / "README.md").write_text("\n".join(lines) + "\n", "utf-8")
