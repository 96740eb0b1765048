"""The model card (README.md) of an export: how to prompt and serve it, and its scores."""

import html
import json
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vltune.data.splits import GROUP
from vltune.files import read_mapping, update_json
from vltune.options import Options, Tag, flag
from vltune.ranks import print0
from vltune.run import runs, summary, validation, weights


class Card(NamedTuple):
    """What a script adds to the model card of its export."""

    limits: Sequence[str] = ()  # known problems in other software, which are also printed
    is_served: bool = False  # whether transformers and vLLM have a class for it
    vllm_flags: Sequence[str] = ()


def as_text(words: str) -> str:
    """Return text on one line, escaped for both HTML and Markdown."""
    line = html.escape(" ".join(words.split()), quote=False)
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def write_card(out: Path, opts: Options, card: Card) -> None:
    """Record the preprocessing and prompt options in config.json, and write the model card."""
    saved = {name: getattr(opts, name) for name in opts.tagged(Tag.SAVED)}
    update_json(out / "config.json", vltune_options=saved, vltune_format=runs.FORMAT_VERSION)
    update_json(out / "config.json", vltune_step=weights.step_of(opts))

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
    del saved["prompt_needed"]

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
    for name, value in saved.items():
        lines.append(f"    {flag(name)} {json.dumps(value, ensure_ascii=False)}")
    if card.is_served:
        serving = serving_commands(out, opts, card.vllm_flags)
        lines += ["\n## Serving it\n", *(f"    {command}" for command in serving)]
        lines += ["\nBoth serve an OpenAI-compatible API:\n", *client_lines(opts)]
    lines += ["\n## Sharing it\n", "    hf upload YOUR_NAME/MODEL_NAME THIS_FOLDER"]
    if card.limits:
        lines += ["\n## Limitations\n", *(f"- {limit}" for limit in card.limits)]
    lines += ["\n## Evaluation results\n", describe_scores(opts.init)]
    (out / "README.md").write_text("\n".join(lines) + "\n", "utf-8")


def serving_commands(out: Path, opts: Options, vllm_flags: Sequence[str]) -> list[str]:
    """Return the commands that serve the export in `out` with transformers and with vLLM."""
    # By default vLLM needs a KV cache for the model's full context. It refuses a longer length.
    config = read_mapping(out / "config.json")
    text = config.get("text_config") or config.get("llm_config") or config
    length = opts.max_length + opts.max_new_tokens
    length = min(length, text.get("max_position_embeddings", length))

    vllm = ["vllm", "serve", "THIS_FOLDER", "--max-model-len", str(length)]
    vllm += ["--override-generation-config", '{"temperature": 0}']  # it ignores do_sample
    return ["transformers serve THIS_FOLDER", shlex.join([*vllm, *vllm_flags])]


def client_lines(opts: Options) -> list[str]:
    question = opts.question.replace("<image>", "").strip()
    if opts.prompt_needed:
        question = "YOUR QUESTION"
    code = f"""import base64, openai
url = "data:image/jpeg;base64," + base64.b64encode(open("photo.jpg", "rb").read()).decode()
content = [
    {{"type": "image_url", "image_url": {{"url": url}}}},
    {{"type": "text", "text": {question!r}}},
]
client = openai.OpenAI(base_url="http://localhost:8000/v1", api_key="none")
reply = client.chat.completions.create(
    model="THIS_FOLDER",
    messages=[{{"role": "user", "content": content}}],
    max_tokens={opts.max_new_tokens},
    temperature=0,
)
print(reply.choices[0].message.content)"""
    return [f"    {line}" for line in code.split("\n")]


def describe_scores(init: str | None) -> str:
    """Return the run's scores as Markdown, if they are from the step that is exported."""
    run = weights.run_of(init) if init else None
    scores = summary.read_summary(run) if run else None
    if not scores or scores.step != weights.trained_step(init):
        return "These weights were not evaluated during training."
    lines = [f"On {as_text(scores.rows)}:\n", "| " + " | ".join(scores.header) + " |"]
    lines.append("|---" * len(scores.header) + "|")
    lines += ["| " + " | ".join(cells) + " |" for cells in scores.table]
    return "\n".join(
        [*lines, *(f"\n{as_text(note)}" for note in (*scores.notes, *scores.comparisons))]
    )
