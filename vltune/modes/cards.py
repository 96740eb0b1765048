"""The model card (README.md) of an export: how to prompt and serve it, and its scores."""

import html
import inspect
import json
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vltune.data import images
from vltune.data.splits import GROUP
from vltune.files import read_mapping, update_json
from vltune.options import Options, Tag, flag
from vltune.ranks import print0
from vltune.run import runs, serving, summary, validation, weights

INFERRED = ("prompt_needed", "answers_locate", "question_layout")  # nobody needs to type these
NO_QUANTIZING = (
    "It was trained with QLoRA, and quantizing it again undoes the training. "
    "To run it quantized, load the run with --init, which keeps the adapter apart."
)
ABOUT_THE_CLIENT = (
    "Either server has an OpenAI-compatible API. This client prepares images as training did: it "
    "turns them upright, scales 16-bit images, and puts transparent ones on white."
)
CLIENT = """import base64, io, openai
import numpy as np
from PIL import Image, ImageOps

{as_rgb}
def image_part(path):
    png = io.BytesIO()
    with open(path, "rb") as file:
        as_rgb(ImageOps.exif_transpose(Image.open(file)), blend={blend}).save(png, "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return {{"type": "image_url", "image_url": {{"url": url}}}}

content = [
{parts}]
client = openai.OpenAI(base_url="http://localhost:8000/v1", api_key="none")
reply = client.chat.completions.create(
    model="THIS_FOLDER",
    messages=[{{"role": "user", "content": content}}],
    max_tokens={max_tokens},
    temperature=0,
)
print(reply.choices[0].message.content)"""


class Card(NamedTuple):
    """What a script adds to the model card of its export."""

    limits: Sequence[str] = ()  # known problems in other software, which are also printed
    is_served: bool = False  # whether transformers and vLLM have a class for it


def as_text(words: str) -> str:
    """Return text on one line, escaped for both HTML and Markdown."""
    line = html.escape(" ".join(words.split()), quote=False)
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def write_card(out: Path, prompter: Any, card: Card) -> None:
    """Record the preprocessing and prompt options in config.json, and write the model card."""
    opts = prompter.opts
    saved = {name: getattr(opts, name) for name in opts.tagged(Tag.SAVED)}
    update_json(out / "config.json", vltune_options=saved, vltune_format=runs.FORMAT_VERSION)
    update_json(out / "config.json", vltune_step=weights.step_of(opts))
    if opts.quantize and opts.init:
        update_json(out / "config.json", vltune_quantize=opts.quantize)
    if read_mapping(out / "config.json").get("vltune_quantize"):
        card = card._replace(limits=[*card.limits, NO_QUANTIZING])

    # Leave out --split-by values, such as patient ids, which could be guessed from their digests.
    sides = [
        {digest for digest in side if not digest.startswith(GROUP)}
        for side in validation.earlier_split(opts)
    ]
    runs.list_images(out, *sides)

    for limit in card.limits:
        print0(f"note: {limit}")

    parts = [getattr(opts, name, None) for name in ("vision_model", "text_model")]
    bases = [name for name in (opts.base_model, *parts) if name]
    bases = [name if os.path.isdir(name) else name.partition("@")[0] for name in bases]
    on_the_hub = [name for name in bases if not os.path.isdir(name)]
    names = [name if name in on_the_hub else Path(name).name for name in bases]
    if (out / "README.md").exists():  # its licence and credits still apply
        (out / "README.md").replace(out / "README.base.md")

    script = shlex.quote(" ".join(opts.script.split()))
    ask = f"python {script} --mode ask --model THIS_FOLDER --image photo.jpg"
    introduction = "The model was trained with this prompt and these settings, now its defaults:"
    if opts.prompt_needed:
        ask += ' --prompt "YOUR QUESTION"'
        introduction = "The model was trained on many questions, and has these default settings:"
        del saved["prompt"]

    # Indented lines are Markdown code blocks, so a prompt in one needs no escaping.
    lines = [
        "---",
        f"base_model: {json.dumps(on_the_hub)}",
        "pipeline_tag: image-text-to-text",
        "---",
        f"# {as_text(Path(opts.out).resolve().name)}\n",
        f"{as_text(' and '.join(names))}, fine-tuned with vltune.",
        "The base model's licence applies.\n",
        "## How to prompt it\n",
        f"    {ask}\n",
        f"{introduction}\n",
    ]
    lines += [f"    {typed}" for typed in as_flags(saved, opts)]
    if card.is_served:
        lines += ["\n## Serving it\n", *indented(serving_commands(out, prompter))]
        lines += [f"\n{ABOUT_THE_CLIENT}\n", *indented(client_code(prompter))]
    lines += ["\n## Sharing it\n", "    hf upload YOUR_NAME/MODEL_NAME THIS_FOLDER"]
    if card.limits:
        lines += ["\n## Limitations\n", *(f"- {limit}" for limit in card.limits)]
    lines += ["\n## Evaluation results\n", describe_scores(opts.init)]
    (out / "README.md").write_text("\n".join(lines) + "\n", "utf-8")


def indented(code: str) -> list[str]:
    return [f"    {line}" for line in code.split("\n")]


def as_flags(saved: dict[str, Any], opts: Options) -> list[str]:
    """Return the settings as they would be typed, without those that are off anyway."""
    defaults = type(opts)()
    flags = []
    for name, value in saved.items():
        if name == "prompt":
            value = value or ""  # BLIP-2's is a list, which may be empty
        if value is None or value in ([], ()) or name in INFERRED:
            continue
        if value is True:
            flags.append(flag(name))
        elif value is not False:
            flags.append(
                summary.typed(name, *(value if isinstance(value, list | tuple) else [value]))
            )
        elif getattr(defaults, name):
            flags.append(flag(f"no_{name}"))
    return flags


def serving_commands(out: Path, prompter: Any) -> str:
    """Return the commands that serve the export in `out` with transformers, or with vLLM."""
    install = 'pip install "transformers[serving]" torchvision openai'
    if read_mapping(out / "config.json").get("model_type") == "smolvlm":
        install += " num2words"  # SmolVLM2's processor imports it
    vllm = shlex.join(serving.vllm_command("THIS_FOLDER", out, prompter))
    return f"{install}\ntransformers serve THIS_FOLDER\n\n{vllm}"


def client_code(prompter: Any) -> str:
    """Return a program that sends a server the same pixels and the same prompt as the run had."""
    opts = prompter.opts
    parts = []
    for number, text in enumerate(prompter.text_parts(opts.usual_question)):
        if number:
            parts.append(f'image_part("photo{number if number > 1 else ""}.jpg")')
        if text:
            parts.append(f'{{"type": "text", "text": {text!r}}}')

    return CLIENT.format(
        as_rgb=inspect.getsource(images.as_rgb),
        blend=prompter.BLENDS_ALPHA,
        parts="".join(f"    {part},\n" for part in parts),
        max_tokens=opts.max_new_tokens or None,
    )


def describe_scores(init: str | None) -> str:
    """Return the run's scores as Markdown, if they are from the step that is exported."""
    run = weights.run_of(init) if init else None
    scores = summary.read_summary(run) if run else None
    if not scores or scores.step != weights.trained_step(init):
        return "These weights were not evaluated during training."
    lines = [f"On {as_text(scores.rows)}:\n", "| " + " | ".join(scores.header) + " |"]
    lines.append("|---" * len(scores.header) + "|")
    lines += ["| " + " | ".join(map(as_text, cells)) + " |" for cells in scores.table]
    return "\n".join(
        [*lines, *(f"\n{as_text(note)}" for note in (*scores.notes, *scores.comparisons))]
    )
