"""A command's options, completed by the run or the export that it names."""

import os
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from vltune.errors import fail
from vltune.files import read_mapping, read_optional
from vltune.model import release
from vltune.options import Options, OptionsT, convert_options, flag
from vltune.run import migrate, runs, weights

OF_THE_MACHINE = ("out", "device", "workers", "shard_ranks")


def recall_all(run: Path, cls: type[Options], name: str = "config.json") -> dict[str, Any]:
    """What --resume brings with it: every option but those of the machine and the place."""
    saved = runs.read_config(run, cls, name)
    known = {option.name for option in fields(cls)}.difference(OF_THE_MACHINE)
    recalled = convert_options(cls, {name: saved[name] for name in known & saved.keys()})
    return recalled | {"began_in_format": saved["began_in_format"]}


def travelling(saved: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """A run that only took the loss passes no limit of 0 tokens on."""
    found = {name: saved[name] for name in names if name in saved}
    if found.get("max_new_tokens") == 0:
        del found["max_new_tokens"]
    return found


def recall(init: Path, cls: type[Options], given: dict[str, Any]) -> dict[str, Any]:
    """What --init brings with it: its model, the options that shaped it, and LoRA's sizes."""
    folder = weights.weights_folder(init)
    saved = read_optional(folder / weights.OPTIONS)  # which a copy of weights/ alone has too
    if run := weights.run_of(init):
        saved = runs.read_config(run, cls)
    elif saved.get("family", cls.family) != cls.family:
        fail(f"{init} is not a run of this script; use train_{saved['family']}.py")
    recalled = travelling(saved, (*cls().travelling, *cls.recalled))

    if adapter := weights.adapter_settings(folder):
        recalled |= {name: value for name, value in saved.items() if name.startswith("lora_")}
        recalled |= {"lora_rank": adapter["r"], "lora_alpha": adapter["lora_alpha"]}
        for name in recalled.keys() & given.keys() - {"lora_dropout"}:
            if name.startswith("lora_") and given[name] != recalled[name]:
                fail(
                    f"the adapter of {init} has {flag(name)} {recalled[name]}; "
                    "keep that, or export it first"
                )

        # Another trainer's adapter has only its own word for which model it belongs to.
        if not saved and adapter.get("base_model_name_or_path"):
            recalled["model"] = adapter["base_model_name_or_path"]
    return convert_options(cls, recalled)


def recall_export(opts: Options) -> None:
    """If --model is an export, take from it the options that nothing else has set."""
    config = read_mapping(release.model_folder(opts.model, opts.revision) / "config.json")
    stored = travelling(migrate.upgrade_export(config, opts.family), opts.travelling)
    if "prompt" in opts.given:
        stored.pop("prompt_needed", None)

    defaults = type(opts)()
    for name in stored.keys() - opts.given - opts.inherited:
        if getattr(opts, name) == getattr(defaults, name):
            setattr(opts, name, stored[name])
            opts.inherited |= {name}


def resumed_options(out: Path, cls: type[Options], given: dict[str, Any]) -> dict[str, Any]:
    """The options of whatever --resume finds in `out`."""
    mode = given.get("mode", "train")
    if mode == "predict" and (out / runs.PREDICTION).exists():
        return recall_all(out, cls, runs.PREDICTION)
    if mode == "train" and (out / "config.json").exists():
        # A run that failed before its first step is not worth inheriting from, unless asked to.
        began = (out / "log.jsonl").exists() and (runs.took_a_step(out) or "data" not in given)
        if began or (out / runs.STATE).exists():
            return recall_all(out, cls)
    return {}


def output_folder(cls: type[Options], given: dict[str, Any]) -> str:
    """Modes that do not train write beside a run's files or a folder's answers, not over them."""
    out, mode = given.get("out", cls.out), given.get("mode", "train")
    if mode in ("eval", "predict") and "out" not in given:
        return os.path.join(out, mode)
    if mode not in ("eval", "check", "predict"):
        return out

    holds_a_run = runs.holds_weights(Path(out)) or Path(out, "log.jsonl").exists()
    holds_answers = mode != "predict" and Path(out, runs.PREDICTION).exists()
    if not (holds_a_run or holds_answers):
        return out
    has_no_weights = mode == "predict" and given.get("resume") and not given.get("init")
    if has_no_weights and not Path(out, mode, runs.PREDICTION).exists():
        fail(f"--resume does not load a run's weights in --mode {mode}; give --init {out}")
    return os.path.join(out, mode)


def resolve(cls: type[OptionsT], given: dict[str, Any]) -> OptionsT:
    """What the user gave wins over what --resume or --init recall, which wins over the defaults."""
    given = given | {"out": output_folder(cls, given)}
    out, mode = Path(given["out"]), given.get("mode", "train")
    if mode == "train":
        runs.require_free(out, given.get("resume", False))
    if mode == "export":
        runs.require_empty(out)

    if "prompt" in given:
        given.setdefault("prompt_needed", False)
    if given.get("labels") == ["none"]:
        given["labels"] = []
    if given.get("resume"):
        given = resumed_options(out, cls, given) | given
    began_in_format = given.pop("began_in_format", 0)
    inherited = recall(Path(given["init"]), cls, given) if given.get("init") else {}

    opts = cls(**inherited | given)
    opts.given = frozenset(given)
    opts.inherited = frozenset(inherited) - opts.given
    opts.began_in_format = began_in_format
    if mode in ("train", "eval", "predict", "check") and not opts.data:
        fail("give the annotations as --data FILE_OR_FOLDER; see --help")
    return opts
