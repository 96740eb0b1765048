"""Trained weights on disk: the folder weights/, and other trainers' adapters."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
from torch import Tensor

from vltune.errors import fail
from vltune.files import copy_file, read_optional, write_json
from vltune.model.pretrained import model_folder, read_tensors, require_match
from vltune.model.tensor_files import write_tensors
from vltune.model.tuning import (
    PEFT_PREFIX,
    InitState,
    Rename,
    TrainableState,
    adapted_module,
    plain_name,
)
from vltune.options import Options, Tag
from vltune.ranks import rank

PEFT_CONFIG = "adapter_config.json"
OWN_CONFIG = "lora.json"  # the same under a name that peft does not look for
OPTIONS = "options.json"  # those that go wherever the weights go
OUR_NAMES = "names.json"  # for the tensors that peft knows by other names
ABOUT = """These are the weights that a vltune run trained, without the model that they belong to.
options.json names that as `model`. If it has moved, add --model to this:

    python {script} --mode ask --init THIS_FOLDER --image photo.jpg
"""
FILES = ("adapter_model.safetensors", "adapter_model.bin", "trained.safetensors")

# Settings of peft's LoRA that change more than a layer's output, so that no merge here equals them.
UNSUPPORTED = ("alora_invocation_tokens", "arrow_config", "layer_replication", "use_qalora")
UNSUPPORTED += ("target_parameters", "trainable_token_indices")  # type: ignore[assignment]


# ------------------------------------------------------------------------------------------ reading


def weights_folder(init: Path) -> Path:
    """Where the weights of --init are: it is a run, an adapter's folder, or a file."""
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


def adapter_settings(folder: Path) -> dict[str, Any]:
    """The LoRA config in a folder of weights, if it has one."""
    settings = read_optional(folder / OWN_CONFIG) or read_optional(folder / PEFT_CONFIG)
    if not settings:
        return {}
    odd = [name for name in UNSUPPORTED if settings.get(name)]
    if re.match("pissa|olora|corda|loftq|lora_ga", str(settings.get("init_lora_weights"))):
        odd.append(f"init_lora_weights {settings['init_lora_weights']}")  # it changes the base
    if settings.get("peft_type") != "LORA" or odd:
        what = f"uses {odd[0]}" if odd else "is not a LoRA adapter"
        fail(f"{folder} {what}; merge it with peft, and give the result as --model")
    return settings


def adapter_config(
    settings: dict[str, Any], tensors: dict[str, Tensor], rename: Rename, **changes: Any
) -> Any:
    """peft's config for these tensors. They say which layers it adapts, whatever it was told."""
    known = peft.LoraConfig.__dataclass_fields__.keys() - {"runtime_config"}
    settings = {name: value for name, value in settings.items() if name in known}
    targets, ranks = [], {}
    alphas: dict[str, float] = {}
    for name, tensor in tensors.items():
        if name.endswith((".lora_A.weight", ".lora_embedding_A")):
            stored, own = adapted_module(name), str(adapted_module(rename(name)))
            targets.append(own)
            if len(tensor) != settings["r"]:
                ranks[own] = len(tensor)
            for pattern, alpha in (settings.get("alpha_pattern") or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", str(stored)):
                    alphas.setdefault(own, alpha)

    # A list of names would also match every layer whose name ends in one of them.
    settings["target_modules"] = "|".join(map(re.escape, targets))
    settings |= {"rank_pattern": ranks, "alpha_pattern": alphas}
    settings |= {"exclude_modules": None, "layers_to_transform": None, "layers_pattern": None}
    settings |= {"modules_to_save": None, "ensure_weight_tying": False}  # we restore those in place
    settings |= {"inference_mode": False, "init_lora_weights": True}
    return peft.LoraConfig(**settings | changes)


def load_init_state(opts: Options, rename: Rename = str) -> InitState:
    """What --init brings: a run, or a peft folder.

    `rename` gives the model's own name for a tensor that was saved under another.
    """
    if not opts.init:
        return InitState({}, None)
    folder = weights_folder(Path(opts.init))
    beside = folder.glob("non_lora_trainables.bin")  # where LLaVA's trainer keeps the rest
    stored = read_tensors(weights_file(Path(opts.init)), *beside)
    stored = {plain_name(name): tensor for name, tensor in stored.items()}
    our_names = read_optional(folder / OUR_NAMES)

    def own_name(name: str) -> str:
        return rename(our_names.get(name, name))

    tensors = {own_name(name): tensor for name, tensor in stored.items()}
    listed = {rename(plain_name(name)) for name in read_optional(folder / "tensors.json")}
    require_match(folder, listed - tensors.keys(), [], [])

    adapter = None
    if settings := adapter_settings(folder):
        adapter = adapter_config(settings, stored, own_name, lora_dropout=opts.lora_dropout)
    elif any(map(adapted_module, tensors)):
        cure = "give its whole folder"
        fail(f"{opts.init} has LoRA weights but no {PEFT_CONFIG} to scale them; {cure}")
    return InitState(tensors, adapter, opts.init, is_foreign=not listed)


def run_of(init: str | Path) -> Path | None:
    """The run folder that some weights lie in, if they have not been copied out of it."""
    folder = weights_folder(Path(init))
    is_in_a_run = folder.name == "weights" and (folder.parent / "config.json").exists()
    return folder.parent if is_in_a_run else None


def trained_step(init: str | None) -> int | None:
    """The step that a run's weights are from, if they say."""
    file = weights_file(Path(init)) if init else None
    if not file or file.suffix != ".safetensors":
        return None
    with safetensors.safe_open(file, "pt") as opened:
        step = (opened.metadata() or {}).get("step")
    return int(step) if step else None


def step_of(opts: Options) -> int | None:
    """The same for the weights in use: those of --init, of an export, or a release's at step 0."""
    if opts.init:
        return trained_step(opts.init)
    if not opts.base_model:
        return 0
    config = read_optional(model_folder(opts.base_model, opts.revision) / "config.json")
    return config.get("vltune_step", None if "vltune_options" in config else 0)


# ------------------------------------------------------------------------------------------ writing


def whole(weight: Any) -> Tensor:
    """A weight, gathered from all ranks if it is a local shard."""
    return weight.whole.detach().full_tensor() if hasattr(weight, "whole") else weight


def peft_names(
    names: Iterable[str], stock_name: Callable[[str], str | None]
) -> dict[str, str] | None:
    """What peft calls each tensor, or None if it would not load them all as they were trained."""
    stock = {name: stock_name(name) for name in names}
    adapted = {adapted_module(name) for name in stock}
    for name in stock:
        is_under_an_adapter = name.rpartition(".")[0] in adapted and not adapted_module(name)
        if stock[name] is None or is_under_an_adapter:
            return None
    return {name: str(theirs) for name, theirs in stock.items()}


def peft_settings(opts: Options, adapter: Any, names: dict[str, str]) -> dict[str, Any]:
    """adapter_config.json, for tensors with these names of ours and of peft's."""
    modules = {adapted_module(ours): adapted_module(theirs) for ours, theirs in names.items()}
    modules.pop(None, None)
    owners = {name.rpartition(".")[0] for name in names.values() if not adapted_module(name)} - {""}

    # peft finds these by the end of their name, and cannot save one inside another.
    outermost = [a for a in sorted(owners) if not any(a.startswith(f"{b}.") for b in owners)]
    settings = adapter.to_dict()
    settings["target_modules"] = sorted(map(str, modules.values()))
    for key in ("rank_pattern", "alpha_pattern"):
        settings[key] = {modules.get(name, name): value for name, value in settings[key].items()}
    settings["modules_to_save"] = outermost or None
    settings["base_model_name_or_path"] = opts.model
    settings["revision"] = opts.revision
    return settings


def write_weights(folder: Path, opts: Options, trainable: TrainableState, step: int) -> None:
    """Write all that trained, in fp32: as a peft adapter if peft can load the whole of it."""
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
        recalled = {
            name: getattr(opts, name) for name in opts.tagged(Tag.SAVED, Tag.FROM_INIT, Tag.RECIPE)
        }
        write_json(
            folder / OPTIONS, recalled | {"family": opts.family, "objective": opts.objective}
        )
        (folder / "README.md").write_text(ABOUT.format(script=opts.script))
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


def copy_weights(source: Path, target: Path) -> None:
    for file in sorted(source.glob("[!.]*")):
        copy_file(file, target / file.name)
    for file in target.glob("[!.]*"):
        if not (source / file.name).exists():
            file.unlink()
