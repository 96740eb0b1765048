"""Reads and writes transformers' processor files: the image settings and the chat template."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from vltune.errors import fail
from vltune.files import copy_file, read_optional, update_json, write_json
from vltune.model import pretrained

PROCESSOR_FILES = re.compile(
    r"(\w+_)?(pre)?processor_config\.json|chat_template\.\w+|tokenizer\w*\.(json|model)"
    r"|vocab\.\w+|merges\.txt|spiece\.model|added_tokens\.json|special_tokens_map\.json"
)


class VideoSettings(NamedTuple):
    rate: float  # the frames sampled per second
    fewest_frames: int
    most_frames: int
    least_pixels: int  # in all frames together
    most_pixels: int


def video_settings(folder: Path) -> VideoSettings:
    """A checkpoint's video settings, with transformers' defaults for any that it omits."""
    defaults: dict[str, Any] = {"fps": 2, "min_frames": 4, "max_frames": 768}
    defaults["size"] = {"shortest_edge": 4096, "longest_edge": 25165824}
    stated = pretrained.processor_settings(folder, "video")
    *frames, size = (stated.get(name) or value for name, value in defaults.items())
    return VideoSettings._make([*frames, size["shortest_edge"], size["longest_edge"]])


def pixel_limits(folder: Path, least: int | None, most: int | None, token: int) -> tuple[int, int]:
    """An image's min and max pixels: those given, or else the checkpoint's, up to 1024 tokens."""
    stated = pretrained.processor_settings(folder)
    size = stated.get("size") or {}
    if most is None:
        default = stated.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280
        most = max(min(default, 1024 * token), least or 0)
    if least is None:
        least = min(stated.get("min_pixels") or size.get("shortest_edge") or 56 * 56, most)
    if most < max(least, token):
        fail(f"--max-pixels must be at least --min-pixels, and {token} (one token)")
    return least, most


def copy_processor(source: Path, out: Path, tokenizer: Any = None) -> None:
    """Copy a checkpoint's tokenizer and processor files, without its weights or config."""
    for file in source.iterdir():
        if PROCESSOR_FILES.fullmatch(file.name):
            copy_file(file, out / file.name)

    # With no config.json beside them, the files have to name their own classes.
    if tokenizer is not None and not (out / "config.json").exists():
        update_json(out / "tokenizer_config.json", tokenizer_class=type(tokenizer).__name__)


def update_processor(out: Path, kind: str = "image", **settings: Any) -> None:
    """Update preprocessor_config.json, and any copy that is nested in processor_config.json."""
    settings = pretrained.processor_settings(out, kind) | settings
    file = "preprocessor_config.json" if kind == "image" else f"{kind}_preprocessor_config.json"
    write_json(out / file, settings)
    if f"{kind}_processor" in read_optional(out / "processor_config.json"):
        update_json(out / "processor_config.json", **{f"{kind}_processor": settings})


def read_template(folder: Path) -> str:
    """A checkpoint's chat template, or "" if it has none."""
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text("utf-8")
    for name in ("chat_template.json", "tokenizer_config.json"):
        template = read_optional(folder / name).get("chat_template")
        if isinstance(template, str):
            return template
    return ""


def write_template(out: Path, template: str) -> None:
    """Write a chat template to each file that some version of transformers reads it from."""
    (out / "chat_template.jinja").write_text(template, "utf-8")
    for name in ("chat_template.json", "tokenizer_config.json", "processor_config.json"):
        if "chat_template" in read_optional(out / name):
            update_json(out / name, chat_template=template)


def with_default_system(template: str, system: str | None) -> str:
    """A template that gives this system prompt to any chat that has none."""
    if not system:
        return template
    turn = json.dumps({"role": "system", "content": system}, ensure_ascii=False)
    return (
        "{%- if messages[0]['role'] != 'system' -%}"
        f"{{%- set messages = [{turn}] + messages -%}}"
        "{%- endif -%}" + template
    )


def write_pixel_limits(out: Path, least: int, most: int) -> None:
    """Older versions of transformers read one pair of names, and newer ones the other."""
    size = {"shortest_edge": least, "longest_edge": most}
    update_processor(out, "image", min_pixels=least, max_pixels=most, size=size)


def write_video_limits(out: Path, least: int, most: int, frames: int) -> None:
    size = {"shortest_edge": least, "longest_edge": most}
    update_processor(out, "video", size=size, max_frames=frames, cap_pixels_per_frame=False)
