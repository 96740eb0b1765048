"""Keeps trained weights with the pretrained weights that they were trained on."""

import hashlib
import os
import re
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from vltune.errors import fail
from vltune.files import read_optional
from vltune.model import pretrained
from vltune.options import Options

PARTS = ("vision_model", "text_model", "bert_model")  # options that name a part of the model
COMMIT = re.compile("[0-9a-f]{40}")
BLOCKS, BLOCK_SIZE = 16, 4096  # the values of a large tensor that its checksum covers


def names_of(opts: Options) -> dict[str, str]:
    """Map each option that names a pretrained checkpoint to that folder or Hugging Face id."""
    names = {"model": opts.base_model} | {part: getattr(opts, part, None) for part in PARTS}
    return {option: name for option, name in names.items() if name}


def folders_of(opts: Options, weights: bool = False) -> dict[str, Path]:
    folders = {}
    for option, name in names_of(opts).items():
        revision = opts.revision if option == "model" else None
        folders[option] = pretrained.model_folder(name, revision, weights)
    return folders


def pin(opts: Options) -> None:
    """Replace each branch on the Hub by its current commit, which the run then records."""
    names = names_of(opts)
    for option, folder in folders_of(opts).items():
        if os.path.isdir(names[option]) or not COMMIT.fullmatch(folder.name):
            continue
        if option == "model":
            opts.revision = folder.name
        else:
            setattr(opts, option, f"{names[option].partition('@')[0]}@{folder.name}")


def with_commits(given: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    """Return the user's options, with an earlier run's commit for each checkpoint that it used."""
    pinned = {str(earlier.get(part)).partition("@")[0]: earlier.get(part) for part in PARTS}
    given = given | {
        part: pinned.get(given[part], given[part]) for part in PARTS if given.get(part)
    }
    if earlier and given.get("model", earlier.get("model")) != earlier.get("model"):
        given.setdefault("revision", None)  # that run's commit is not one of this repository
    return given


def checksum(tensor: Tensor) -> tuple[int, int]:
    values = tensor.detach().flatten()
    if len(values) > BLOCKS * BLOCK_SIZE:
        values = values[: len(values) // BLOCKS * BLOCKS].view(BLOCKS, -1)[:, :BLOCK_SIZE]
    return tensor.numel(), zlib.crc32(values.float().contiguous().numpy().data)


@cache
def digest_of(files: tuple[tuple[Path, int], ...]) -> str:
    """Hash the values of a checkpoint, so that its path, shards and tensor names do not matter."""
    checksums = set()
    for file, _modified in files:
        tensors = pretrained.read_tensors(file).values()
        checksums |= {checksum(tensor) for tensor in tensors if tensor.is_floating_point()}
    return hashlib.sha1(repr(sorted(checksums)).encode()).hexdigest()[:12]


def digests(opts: Options) -> dict[str, str]:
    """Return the digest of each checkpoint. --mode check does not download weights for this."""
    found = {}
    for option, folder in folders_of(opts, weights=opts.mode != "check").items():
        with suppress(SystemExit):  # loading the model reports missing and damaged files
            files = pretrained.weight_files(folder)
            found[option] = digest_of(tuple((file, file.stat().st_ctime_ns) for file in files))
    return found


def require_unquantized_base(opts: Options) -> None:
    """QLoRA's updates are smaller than a quantization step, so quantizing again erases them."""
    for folder in folders_of(opts).values() if opts.quantize else ():
        if read_optional(folder / "config.json").get("vltune_quantize"):
            fail(
                f"{folder} is the export of a QLoRA run, and quantizing it would undo that "
                "training; leave out --quantize, or load the run itself with --init RUN"
            )
