"""Exports going out: a release's layout with other tensors, and files that say how to use it."""

import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vltune.errors import DISK_FULL, fail
from vltune.files import atomic, read_mapping, read_optional, write_json
from vltune.model import release
from vltune.model.tensor_files import write_tensors
from vltune.options import DTYPES, Options
from vltune.ranks import say
from vltune.run.runs import PARTIAL

WEIGHT_FILES = re.compile(r"\.(safetensors|bin|pth?|h5|msgpack|gguf|onnx|index\.json)$")

Change = Callable[[str, Tensor], Tensor]  # from a stored tensor's name and value to its new value

# ------------------------------------------------------------------------------ whole or not at all


@contextmanager
def staged(out: str) -> Iterator[Path]:
    """A folder to export into, whose files come to `out` only once they are all whole."""
    target = Path(out).resolve()

    # A folder that is already there may be a mounted volume, which cannot be renamed over.
    is_inside = target.is_dir()
    folder = target / PARTIAL if is_inside else target.with_name(target.name + PARTIAL)
    shutil.rmtree(folder, ignore_errors=True)  # what a killed export left
    try:
        folder.mkdir(parents=True)
        yield folder
        if is_inside:  # without config.json nothing loads the folder, so that comes last
            for file in sorted(folder.iterdir(), key=lambda file: file.name == "config.json"):
                file.replace(target / file.name)
        else:
            folder.replace(target)
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        fail(f"the disk is full, so {out} was not written; free some space, or give another --out")
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    say(f"exported to {out}")


# ------------------------------------------------------------------------------------------ tensors


def write_shard(file: Path, layout: dict[str, Tensor], fetch: Callable[[str], Tensor]) -> None:
    """`layout` has a tensor of the right shape and type for each name; `fetch` has the real one."""
    if file.suffix == ".safetensors":
        write_tensors(file, layout, fetch)
        return
    shard = {}
    for name, like in layout.items():
        shard[name] = fetch(name).detach().to(like.dtype, copy=True).contiguous()
    with atomic(file) as opened:
        torch.save(shard, opened)


def copy_release(
    opts: Options, out: Path, change: Change, added: dict[str, Tensor] | None = None
) -> None:
    """Copy --model to `out` a shard at a time, putting each tensor through `change`.

    `added` are stored as if the release had them, in place of any that it has under their names.
    """
    source = release.model_folder(opts.model, opts.revision, weights=True)
    for file in source.iterdir():
        if file.is_file() and not WEIGHT_FILES.search(file.name):
            shutil.copyfile(file, out / file.name)

    files = release.weight_files(source)
    added = dict(added or {})
    places: dict[str, str] = {}
    size = 0
    for file in files:
        stored = release.read_tensors(file)
        types = {name: tensor.dtype for name, tensor in stored.items()}
        usual_type = max(stored.values(), key=Tensor.numel).dtype
        for name in list(added):
            if name in stored or file == files[-1]:
                stored[name] = added.pop(name)

        layout = {}
        for name, tensor in stored.items():
            dtype = types.get(name, usual_type)
            if dtype.is_floating_point:
                dtype = DTYPES.get(opts.dtype, dtype)
            layout[name] = torch.empty(tensor.shape, dtype=dtype, device="meta")
        write_shard(out / file.name, layout, partial(changed, change, stored))
        places |= dict.fromkeys(layout, file.name)
        size += sum(tensor.nbytes for tensor in layout.values())

    whole = "model.safetensors" if files[0].suffix == ".safetensors" else "pytorch_model.bin"
    if files[0].name != whole:
        index = {"metadata": {"total_size": size}, "weight_map": places}
        write_json(out / f"{whole}.index.json", index)
    if opts.dtype in DTYPES:
        stated = rf'\1"{str(DTYPES[opts.dtype]).removeprefix("torch.")}"'
        config = (out / "config.json").read_text("utf-8-sig")
        config = re.sub(r'("(?:torch_)?dtype":\s*)"\w+"', stated, config)
        (out / "config.json").write_text(config, "utf-8")


def write_joined(
    out: Path, tensors: dict[str, Tensor], config: dict[str, Any], dtype: Any = None
) -> None:
    """A model that was made of parts has no release to follow. A tied tensor is stored once."""
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    layout = {name: tensors[name].to("meta", dtype) for name in first_names.values()}
    write_tensors(out / "model.safetensors", layout, tensors.__getitem__)
    write_json(out / "config.json", config)


def changed(change: Change, stored: dict[str, Tensor], name: str) -> Tensor:
    return change(name, stored[name])


# ---------------------------------------------------------------------------- the files around them


def untie_config(out: Path) -> None:
    config = read_mapping(out / "config.json")
    for part in (config, config.get("text_config"), config.get("llm_config")):
        if part:
            part["tie_word_embeddings"] = False
    write_json(out / "config.json", config)


def write_generation_config(out: Path, stops: Sequence[int]) -> None:
    """Make other software stop where training taught, and answer greedily, as evaluation does."""
    settings = read_optional(out / "generation_config.json")
    for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_length"):
        settings.pop(name, None)
    settings.pop("_from_model_config", None)

    # Sampling with a top_k of 1 would still draw among tokens that tie, as they do in bf16.
    settings |= {"do_sample": False, "eos_token_id": list(stops)}
    write_json(out / "generation_config.json", settings)
