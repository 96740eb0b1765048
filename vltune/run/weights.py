"""Reads and writes trained weights: a run's weights/ folder, and other trainers' adapters."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from vltune.errors import fail
from vltune.files import read_optional, write_json
from vltune.model.pretrained import model_folder
from vltune.model.tensor_files import write_tensors
from vltune.model.tuning import PEFT_PREFIX, TrainableState, adapted_module
from vltune.options import Options, Tag
from vltune.ranks import rank

PEFT_CONFIG = "adapter_config.json"
OWN_CONFIG = "lora.json"  # the LoRA config, under a name that peft does not look for
OPTIONS = "options.json"  # the options that stay with the weights if they are copied
OUR_NAMES = "names.json"  # maps peft's tensor names to ours, where they differ
FILES = ("adapter_model.safetensors", "adapter_model.bin", "trained.safetensors")


# ------------------------------------------------------------------------------------------ reading


def weights_folder(init: Path) -> Path:
    """Return where the weights of --init are. It may be a run, an adapter folder or a file."""
    if not init.exists():
        fail(f"--init {init} does not exist; give a run's folder or an adapter's")
    if (init / "weights").is_dir():
        return init / "weights"
    return init.parent if init.is_file() and init.name in FILES else init


def weights_file(init: Path) -> Path:
    folder = weights_folder(init)
    for file in (folder, *(folder / name for name in FILES)):
        if file.is_file():
            return file
    fail(f"--init {init} holds no trained weights; a whole model goes in --model")


def run_of(init: str | Path) -> Path | None:
    """Return the run folder that contains these weights, or None if they were copied out."""
    folder = weights_folder(Path(init))
    is_in_a_run = folder.name == "weights" and (folder.parent / "config.json").exists()
    return folder.parent if is_in_a_run else None


def trained_step(init: str | None) -> int | None:
    """Return the training step in the weights' metadata, if there is one."""
    file = weights_file(Path(init)) if init else None
    if not file or file.suffix != ".safetensors":
        return None
    with safetensors.safe_open(file, "pt") as opened:
        step = (opened.metadata() or {}).get("step")
    return int(step) if step else None


def step_of(opts: Options) -> int | None:
    """Return the training step of --init or of an export, or 0 for a pretrained checkpoint."""
    if opts.init:
        return trained_step(opts.init)
    if not opts.base_model:
        return 0
    config = read_optional(model_folder(opts.base_model, opts.revision) / "config.json")
    return config.get("vltune_step", None if "vltune_options" in config else 0)


# ------------------------------------------------------------------------------------------ writing


def whole(weight: Any) -> Tensor:
    """Return a weight's full tensor, all-gathered from the ranks if it is sharded."""
    return weight.whole.detach().full_tensor() if hasattr(weight, "whole") else weight


def peft_names(
    names: Iterable[str], stock_name: Callable[[str], str | None]
) -> dict[str, str] | None:
    """Return peft's name for each tensor, or None if peft cannot load them all correctly."""
    stock = {name: stock_name(name) for name in names}
    adapted = {adapted_module(name) for name in stock}
    for name in stock:
        is_under_an_adapter = name.rpartition(".")[0] in adapted and not adapted_module(name)
        if stock[name] is None or is_under_an_adapter:
            return None
    return {name: str(theirs) for name, theirs in stock.items()}


def peft_settings(opts: Options, adapter: Any, names: dict[str, str]) -> dict[str, Any]:
    """Return the contents of adapter_config.json. `names` maps our tensor names to peft's."""
    modules = {adapted_module(ours): adapted_module(theirs) for ours, theirs in names.items()}
    modules.pop(None, None)
    owners = {name.rpartition(".")[0] for name in names.values() if not adapted_module(name)} - {""}

    # peft matches modules_to_save by suffix, and cannot save one that is nested in another.
    outermost = [a for a in sorted(owners) if not any(a.startswith(f"{b}.") for b in owners)]
    settings = adapter.to_dict()
    settings["target_modules"] = sorted(map(str, modules.values()))
    for key in ("rank_pattern", "alpha_pattern"):
        settings[key] = {modules.get(name, name): value for name, value in settings[key].items()}
    settings["modules_to_save"] = outermost or None
    settings["base_model_name_or_path"] = opts.model
    settings["revision"] = opts.revision
    return settings


def write_weights(
    folder: Path, opts: Options, trainable: TrainableState, step: int, base_digests: dict[str, str]
) -> None:
    """Write all trained weights in fp32, as a peft adapter if peft can load all of them."""
    layout = {name: getattr(weight, "whole", weight) for name, weight in trainable.weights.items()}
    theirs = peft_names(trainable.weights, trainable.peft_name) if trainable.adapter else None
    names = {name: name for name in trainable.weights}  # from the stored name to ours
    if theirs:
        names = {PEFT_PREFIX + stock: ours for ours, stock in theirs.items()}
        names = {name.replace("_vector.weight", "_vector"): ours for name, ours in names.items()}
    file, config = (FILES[0], PEFT_CONFIG) if theirs else (FILES[2], OWN_CONFIG)

    if rank() == 0:
        shapes = {name: list(tensor.shape) for name, tensor in layout.items()}
        write_json(folder / "tensors.json", shapes)
        options = {
            name: getattr(opts, name) for name in opts.tagged(Tag.SAVED, Tag.FROM_INIT, Tag.RECIPE)
        }
        options |= {"family": opts.family, "objective": opts.objective, "given": opts.given}
        write_json(folder / OPTIONS, options | {"base_digests": base_digests})
        if renamed := {stock: ours for ours, stock in (theirs or {}).items() if stock != ours}:
            write_json(folder / OUR_NAMES, renamed)
        if trainable.adapter:
            write_json(folder / config, peft_settings(opts, trainable.adapter, theirs or names))

    def fetch(name: str) -> Tensor:
        return whole(trainable.weights[names[name]])

    stored = {name: layout[ours] for name, ours in names.items()}
    write_tensors(folder / file, stored, fetch, step=str(step))
    for name in {*FILES, PEFT_CONFIG, OWN_CONFIG} - {file, config} if rank() == 0 else ():
        (folder / name).unlink(missing_ok=True)  # format 1 may have used the other layout
