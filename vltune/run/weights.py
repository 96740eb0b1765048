"""Reads and writes trained weights: a run's weights/ folder, and other trainers' adapters."""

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
OWN_CONFIG = "lora.json"  # the LoRA config, under a name that peft does not look for
OPTIONS = "options.json"  # the options that stay with the weights if they are copied
OUR_NAMES = "names.json"  # maps peft's tensor names to ours, where they differ
FILES = ("adapter_model.safetensors", "adapter_model.bin", "trained.safetensors")

# peft LoRA settings that change more than a layer's output, so our merge cannot reproduce them.
UNSUPPORTED = ("alora_invocation_tokens", "arrow_config", "layer_replication", "use_qalora")
UNSUPPORTED += ("target_parameters", "trainable_token_indices")  # type: ignore[assignment]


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


def adapter_settings(folder: Path) -> dict[str, Any]:
    """Return the LoRA config in a weights folder, or {} if it has none."""
    settings = read_optional(folder / OWN_CONFIG) or read_optional(folder / PEFT_CONFIG)
    if not settings:
        return {}
    unsupported = [name for name in UNSUPPORTED if settings.get(name)]
    if re.match("pissa|olora|corda|loftq|lora_ga", str(settings.get("init_lora_weights"))):
        # These initializations change the base weights.
        unsupported.append(f"init_lora_weights {settings['init_lora_weights']}")
    if settings.get("peft_type") != "LORA" or unsupported:
        what = f"uses {unsupported[0]}" if unsupported else "is not a LoRA adapter"
        fail(f"{folder} {what}; merge it with peft, and give the result as --model")
    return settings


def adapter_config(
    settings: dict[str, Any], tensors: dict[str, Tensor], rename: Rename, **changes: Any
) -> Any:
    """Return a peft config whose target modules come from the tensors, not from `settings`."""
    known = peft.LoraConfig.__dataclass_fields__.keys() - {"runtime_config"}
    settings = {name: value for name, value in settings.items() if name in known}
    targets, ranks = [], {}
    alphas: dict[str, float] = {}
    for name, tensor in tensors.items():
        if name.endswith((".lora_A.weight", ".lora_embedding_A")):
            stored, module = adapted_module(name), str(adapted_module(rename(name)))
            targets.append(module)
            if len(tensor) != settings["r"]:
                ranks[module] = len(tensor)
            for pattern, alpha in (settings.get("alpha_pattern") or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", str(stored)):
                    alphas.setdefault(module, alpha)

    # A list of names would also match every layer whose name ends in one of them.
    settings["target_modules"] = "|".join(map(re.escape, targets))
    settings |= {"rank_pattern": ranks, "alpha_pattern": alphas}
    settings |= {"exclude_modules": None, "layers_to_transform": None, "layers_pattern": None}
    settings |= {"modules_to_save": None, "ensure_weight_tying": False}  # we restore those in place
    settings |= {"inference_mode": False, "init_lora_weights": True}
    return peft.LoraConfig(**settings | changes)


def load_init_state(opts: Options, rename: Rename = str) -> InitState:
    """Load the tensors and the LoRA config of --init, which is a run or a peft adapter.

    `rename` gives the model's own name for a tensor that was saved under another.
    """
    if not opts.init:
        return InitState({}, None)
    folder = weights_folder(Path(opts.init))
    extra_files = folder.glob("non_lora_trainables.bin")  # LLaVA's trainer saves these separately
    stored = read_tensors(weights_file(Path(opts.init)), *extra_files)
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
        fix = "give its whole folder"
        fail(f"{opts.init} has LoRA weights but no {PEFT_CONFIG} to scale them; {fix}")
    return InitState(tensors, adapter, opts.init, is_foreign=not listed)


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


def copy_weights(source: Path, target: Path) -> None:
    for file in sorted(source.glob("[!.]*")):
        copy_file(file, target / file.name)
    for file in target.glob("[!.]*"):
        if not (source / file.name).exists():
            file.unlink()
