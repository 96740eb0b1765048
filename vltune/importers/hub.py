"""hf://datasets/ORG/NAME. Which files are which part and split is for `datasets` to say."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import huggingface_hub
import yaml

from vltune.downloads import snapshot
from vltune.errors import fail, in_brief, require
from vltune.ranks import print0

ADDRESS = re.compile(
    r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?/?(.*?)/?"
)

Splits = dict[str, list[str]]  # each split's files or patterns, from the set's folder


def parts_in(folder: Path) -> dict[str, Any]:
    """The parts, or configs, that a set's README lists, each with its settings."""
    card = folder / "README.md"
    if not (card.is_file() and re.search(r"^configs:", card.read_text("utf-8", "replace"), re.M)):
        return {}
    metadata = require("datasets", "datasets.utils.metadata")
    try:
        about = huggingface_hub.DatasetCard.load(card, ignore_metadata_errors=True).data
        return dict(metadata.MetadataConfigs.from_dataset_card_data(about))
    except (ValueError, TypeError, yaml.YAMLError) as error:
        fail(f"cannot read the configs in {card} ({in_brief(error)}); give its files by name")


def patterns_of(part: dict[str, Any]) -> Splits:
    """A part's patterns for each split, or nothing if it leaves that to the files' names."""
    if not part.get("data_files"):
        return {}
    return require("datasets", "datasets.data_files").sanitize_patterns(part["data_files"])


def files_of(folder: Path, patterns: Splits) -> Splits:
    """Each split's files. Without patterns, by the conventions of `datasets`."""
    data_files = require("datasets", "datasets.data_files")
    base = folder.absolute().as_posix()
    splits = {}
    for split, own in (patterns or data_files.get_data_patterns(base)).items():
        found = []
        for pattern in own:
            with suppress(FileNotFoundError):
                found += data_files.resolve_pattern(pattern, base_path=base)
        if not found:
            fail(f"{folder} has no file of its split {split!r}; finish the download")
        splits[str(split)] = sorted({os.path.relpath(file, base) for file in found})
    return splits


def choose_part(parts: dict[str, Any], where: object) -> dict[str, Any]:
    """The default one. Some sets are many sets, and hundreds of gigabytes in all."""
    usual = [name for name, part in parts.items() if part.get("default") or name == "default"]
    names = ", ".join(list(parts)[:60])
    if len(parts) > 1 and len(usual) != 1:
        fail(f"{where} has several parts; add /PART for one of {names}")
    if len(parts) > 1:
        print0(f"{where} is read as its default part, {usual[0]}; add /PART for one of {names}")
    return parts[usual[0]] if usual else next(iter(parts.values()))


def local_splits(path: Path) -> tuple[Path, Splits]:
    """For a set that was downloaded by hand, with its README: its folder, and its splits' files."""
    parts = parts_in(path) if path.is_dir() else {}
    part = choose_part(parts, path) if parts else None
    if part is None and not path.is_file() and path.name in (beside := parts_in(path.parent)):
        path, part = path.parent, beside[path.name]
    if part is None:
        return path, {}
    folder = path / part.get("data_dir", "")
    return folder, files_of(folder, patterns_of(part))


def download(address: str) -> tuple[Path, Splits]:
    """The local copy of a set, or of the part, folder or file after its name, and its splits."""
    match = ADDRESS.fullmatch(address)
    if not match:
        fail(f"{address} is not of the form hf://datasets/ORG/NAME")
    name, inside = match[1], match[3]
    revision = unquote(match[2]) if match[2] else None

    parts = parts_in(snapshot(name, revision, ("README.md",)))
    if inside in parts or (parts and not inside):
        part = parts[inside] if inside else choose_part(parts, address)
        inside, patterns = part.get("data_dir", ""), patterns_of(part)
        if patterns:
            # Parquet holds its own images. Any other kind of file needs those that lie beside it.
            wanted = [os.path.join(inside, own) for each in patterns.values() for own in each]
            wanted += [pattern.replace("**/", "") for pattern in wanted]
            folder = snapshot(name, revision, tuple(wanted)) / inside
            splits = files_of(folder, patterns)
            if not all(file.endswith(".parquet") for own in splits.values() for file in own):
                snapshot(name, revision, None)
            return folder, splits

    is_alone = inside and Path(inside).suffix in ("", ".parquet")
    path = snapshot(name, revision, (inside, f"{inside}/*") if is_alone else None) / inside
    return path, files_of(path, {}) if path.is_dir() and any(path.rglob("*.parquet")) else {}
