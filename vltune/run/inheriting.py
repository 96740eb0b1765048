"""What --init brings: the tensors of a run or an adapter, its options, and the base it needs."""

import re
from pathlib import Path
from typing import Any

import peft
from torch import Tensor

from vltune.errors import fail
from vltune.files import read_optional
from vltune.model.pretrained import read_tensors, require_match
from vltune.model.tuning import InitState, Rename, adapted_module, plain_name
from vltune.options import Options, Tag, convert_options, flag
from vltune.run import bases, runs
from vltune.run.weights import (
    OPTIONS,
    OUR_NAMES,
    OWN_CONFIG,
    PEFT_CONFIG,
    run_of,
    weights_file,
    weights_folder,
)
from vltune.scores import scoring

# ------------------------------------------------------------------------------------------ tensors

# peft LoRA settings that change more than a layer's output, so our merge cannot reproduce them.
UNSUPPORTED = ("alora_invocation_tokens", "arrow_config", "layer_replication", "use_qalora")
UNSUPPORTED += ("target_parameters", "trainable_token_indices")  # type: ignore[assignment]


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
    assert opts.init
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


# ------------------------------------------------------------------------------------------ options


def passed_on(saved: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Return the named options, without the --max-new-tokens 0 of a loss-only run."""
    inherited = {name: saved[name] for name in names if name in saved}
    if inherited.get("max_new_tokens") == 0:
        del inherited["max_new_tokens"]
    return inherited


def saved_with(init: Path, cls: type[Options]) -> dict[str, Any]:
    """Return the options of the run that trained the --init weights, as far as they are known."""
    weights_file(init)  # fails if there are no weights
    saved = read_optional(weights_folder(init) / OPTIONS)
    if run := run_of(init):  # unless weights/ was copied out of it
        return saved | runs.read_config(run, cls)
    if saved.get("family", cls.family) != cls.family:
        fail(f"{init} is not a run of this script; use train_{saved['family']}.py")
    return saved


def recipe_of(saved: dict[str, Any], cls: type[Options], given: dict[str, Any]) -> dict[str, Any]:
    """Return an earlier run's learning rates and metrics, unless the training setup differs."""
    setup = [name for name in cls.tagged(Tag.FROM_INIT) if name not in ("model", "revision")]
    setup.remove("split_by")
    setup_differs = any(given[name] != saved.get(name) for name in setup if name in given)
    if setup_differs or saved.get("objective") != cls.objective:
        return {}
    recipe = passed_on(saved, cls.tagged(Tag.RECIPE))
    if given.get("max_new_tokens") == 0 or "auc" in recipe.get("metrics", ()):
        recipe.pop("metrics", None)  # they need generated answers, or that run's --labels
    return recipe


def scoring_of(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return the --metrics that --mode eval inherits, with the primary metric first."""
    names = [saved.get("best"), *saved.get("metrics", ())]
    known = [*scoring.ALWAYS, *scoring.OF_A_WHOLE_SET, *scoring.OF_ONE_ANSWER, "iou"]
    if labels := given.get("labels"):
        known += scoring.OF_LABELS if len(labels) == 2 else ["label_accuracy"]
    if given.get("max_new_tokens") == 0:
        known = []
    return {"metrics": [name for name in dict.fromkeys(names) if name in known]}


def from_init(
    init: Path, saved: dict[str, Any], cls: type[Options], given: dict[str, Any]
) -> dict[str, Any]:
    """Return the options inherited from --init: the model, its settings and the LoRA config."""
    inherited = passed_on(saved, cls.tagged(Tag.SAVED, Tag.FROM_INIT))
    if given.get("mode", "train") in ("train", "check"):
        inherited |= recipe_of(saved, cls, given)
    elif given.get("mode") == "eval":
        inherited |= scoring_of(saved, given)

    if adapter := adapter_settings(weights_folder(init)):
        inherited |= {name: value for name, value in saved.items() if name.startswith("lora_")}
        inherited |= {"lora_rank": adapter["r"], "lora_alpha": adapter["lora_alpha"]}
        for name in inherited.keys() & given.keys() - {"lora_dropout"}:
            if name.startswith("lora_") and given[name] != inherited[name]:
                fail(
                    f"the adapter of {init} has {flag(name)} {inherited[name]}; "
                    "keep that value, or export the adapter first"
                )

        # For an adapter from another trainer, only its peft config names the base model.
        if not saved and adapter.get("base_model_name_or_path"):
            inherited["model"] = adapter["base_model_name_or_path"]
            if given.get("model", inherited["model"]) == inherited["model"]:
                inherited["revision"] = adapter.get("revision")
    return convert_options(cls, inherited)


# --------------------------------------------------------------------------------------------- base


def changed_since(opts: Options, saved: dict[str, Any]) -> list[str]:
    """Return the options whose weights differ from those that a run recorded."""
    before, now = saved["base_digests"], bases.digests(opts)
    changed = [option for option in now if now[option] != before.get(option)]
    changed += [option for option in before if option not in bases.names_of(opts)]

    # Training may go on with a part that the run lacked, which gets a new projector of its own.
    may_be_new = {"vision_model", "text_model"} if saved.get("stage") == 1 else {"vision_model"}
    added = may_be_new - before.keys() if opts.is_training else set()
    return [option for option in changed if option not in added]


def require_same_base(opts: Options, saved: dict[str, Any]) -> None:
    """Refuse to put the weights of --init, whose run has the options `saved`, on another base."""
    if "base_digests" in saved:
        changed = changed_since(opts, saved)
    else:
        changed = ["model"] if runs.migrations().has_another_base(opts, saved) else []
    if changed:
        origin = f", which were at {saved[changed[0]]}" if saved.get(changed[0]) else ""
        fail(
            f"{flag(changed[0])} has other weights than those that {opts.init} was trained on"
            f"{origin}; give those or, to do this on purpose, add --allow-other-base"
        )
