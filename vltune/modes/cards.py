"""An export's README.md: what it is, how to prompt and serve it, and what it scored."""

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
    """What a script has to say of its export."""

    limits: Sequence[str] = ()  # what other software gets wrong about it. They are printed too
    is_served: bool = False  # whether transformers and vLLM have a class for it
    vllm_flags: Sequence[str] = ()


def as_text(words: str) -> str:
    """On one line, and so that neither HTML nor Markdown finds a meaning in it."""
    line = html.escape(" ".join(words.split()), quote=False)
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def write_card(out: Path, opts: Options, card: Card) -> None:
    """Record the options that shape the input, for vltune and in a model card for people."""
    chosen = {name: getattr(opts, name) for name in opts.tagged(Tag.SAVED)}
    update_json(out / "config.json", vltune_options=chosen, vltune_format=runs.FORMAT_VERSION)
    update_json(out / "config.json", vltune_step=weights.step_of(opts))

    # Values of --split-by, such as patients' ids, could be guessed from their digests.
    sides = [
        {mark for mark in side if not mark.startswith(GROUP)}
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
    introduction = "It was trained with this prompt and these settings, which are its defaults:"
    if opts.prompt_needed:
        ask += ' --prompt "YOUR QUESTION"'
        introduction = "It was trained on many questions, with these settings as its defaults:"
        del chosen["prompt"]
    del chosen["prompt_needed"]

    # Indented lines are shown as they are, whatever a prompt holds.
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
    for name, value in chosen.items():
        lines.append(f"    {flag(name)} {json.dumps(value, ensure_ascii=False)}")
    if card.is_served:
        serving = serving_commands(out, opts, card.vllm_flags)
        lines += ["\n## Serving it\n", *(f"    {command}" for command in serving)]
        lines += ["\nEither answers OpenAI's client:\n", *client_lines(opts)]
    lines += ["\n## Sharing it\n", "    hf upload YOUR_NAME/MODEL_NAME THIS_FOLDER"]
    if card.limits:
        lines += ["\n## Limits\n", *(f"- {limit}" for limit in card.limits)]
    lines += ["\n## Scores\n", describe_scores(opts.init)]
    (out / "README.md").write_text("\n".join(lines) + "\n", "utf-8")


def serving_commands(out: Path, opts: Options, vllm_flags: Sequence[str]) -> list[str]:
    """For the export in `out`."""
    # Unless told, vLLM wants a cache for the model's longest context. It refuses a longer one.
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
    """The run's scores, if they are of the very weights that are exported."""
    run = weights.run_of(init) if init else None
    found = summary.read_summary(run) if run else None
    if not found or found.step != weights.trained_step(init):
        return "These weights were not evaluated in their run."
    lines = [f"On {as_text(found.rows)}:\n", "| " + " | ".join(found.header) + " |"]
    lines.append("|---" * len(found.header) + "|")
    lines += ["| " + " | ".join(cells) + " |" for cells in found.table]
    return "\n".join(
        [*lines, *(f"\n{as_text(note)}" for note in (*found.notes, *found.comparisons))]
    )
