"""Downloads hf://datasets/ORG/NAME. The `datasets` library resolves its configs and splits."""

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

Splits = dict[str, list[str]]  # each split's files or glob patterns, relative to the dataset


def parts_in(folder: Path) -> dict[str, Any]:
    """The configs that a dataset card (README.md) lists, each with its settings."""
    card = folder / "README.md"
    if not (card.is_file() and re.search(r"^configs:", card.read_text("utf-8", "replace"), re.M)):
        return {}
    metadata = require("datasets", "datasets.utils.metadata")
    try:
        card_data = huggingface_hub.DatasetCard.load(card, ignore_metadata_errors=True).data
        return dict(metadata.MetadataConfigs.from_dataset_card_data(card_data))
    except (ValueError, TypeError, yaml.YAMLError) as error:
        fail(f"cannot read the configs in {card} ({in_brief(error)}); pass the data files directly")


def patterns_of(part: dict[str, Any]) -> Splits:
    """A config's glob patterns for each split, or {} if the file names determine the splits."""
    if not part.get("data_files"):
        return {}
    return require("datasets", "datasets.data_files").sanitize_patterns(part["data_files"])


def files_of(folder: Path, patterns: Splits) -> Splits:
    """Each split's files. Without patterns, the naming conventions of `datasets` are used."""
    data_files = require("datasets", "datasets.data_files")
    base = folder.absolute().as_posix()
    splits = {}
    for split, globs in (patterns or data_files.get_data_patterns(base)).items():
        found = []
        for pattern in globs:
            with suppress(FileNotFoundError):
                found += data_files.resolve_pattern(pattern, base_path=base)
        if not found:
            fail(f"{folder} has no files for the split {split!r}; finish the download")
        splits[str(split)] = sorted({os.path.relpath(file, base) for file in found})
    return splits


def choose_part(parts: dict[str, Any], where: object) -> dict[str, Any]:
    """The default config. Only one is read, because together they can be hundreds of gigabytes."""
    defaults = [name for name, part in parts.items() if part.get("default") or name == "default"]
    names = ", ".join(list(parts)[:60])
    if len(parts) > 1 and len(defaults) != 1:
        fail(f"{where} has several configs; append /CONFIG to choose one of {names}")
    if len(parts) > 1:
        print0(f"{where} is read with config {defaults[0]}; append /CONFIG to choose from {names}")
    return parts[defaults[0]] if defaults else next(iter(parts.values()))


def local_splits(path: Path) -> tuple[Path, Splits]:
    """For a local copy of a Hub dataset with its README, the folder and each split's files."""
    parts = parts_in(path) if path.is_dir() else {}
    part = choose_part(parts, path) if parts else None
    if part is None and not path.is_file() and path.name in (parent_parts := parts_in(path.parent)):
        path, part = path.parent, parent_parts[path.name]
    if part is None:
        return path, {}
    folder = path / part.get("data_dir", "")
    return folder, files_of(folder, patterns_of(part))


def download(address: str) -> tuple[Path, Splits]:
    """Download a dataset or one config, folder or file of it. Returns its path and splits."""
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
            # Parquet embeds its images. Other formats need the rest of the repository too.
            wanted = [os.path.join(inside, glob) for globs in patterns.values() for glob in globs]
            wanted += [pattern.replace("**/", "") for pattern in wanted]
            folder = snapshot(name, revision, tuple(wanted)) / inside
            splits = files_of(folder, patterns)
            if not all(file.endswith(".parquet") for files in splits.values() for file in files):
                snapshot(name, revision, None)
            return folder, splits

    is_alone = inside and Path(inside).suffix in ("", ".parquet")
    path = snapshot(name, revision, (inside, f"{inside}/*") if is_alone else None) / inside
    return path, files_of(path, {}) if path.is_dir() and any(path.rglob("*.parquet")) else {}
