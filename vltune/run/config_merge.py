"""Merges options. By rising priority: defaults, an export's, --init's, --resume's, the user's."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from vltune.errors import fail
from vltune.files import read_mapping, read_optional
from vltune.model import pretrained
from vltune.options import Options, OptionsT, Tag, convert_options, flag
from vltune.ranks import warn_once
from vltune.run import bases, runs, weights
from vltune.run.runs import Holds
from vltune.scores import scoring


def passed_on(saved: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Return the named options, without the --max-new-tokens 0 of a loss-only run."""
    inherited = {name: saved[name] for name in names if name in saved}
    if inherited.get("max_new_tokens") == 0:
        del inherited["max_new_tokens"]
    return inherited


def from_export(opts: Options) -> dict[str, Any]:
    """Return the options that are stored in --model, if it is a vltune export."""
    if not opts.base_model:
        return {}
    config = read_mapping(pretrained.model_folder(opts.base_model, opts.revision) / "config.json")
    if "vltune_options" not in config:
        return {}
    if config.get("vltune_format", 0) > runs.FORMAT_VERSION:
        fail("--model was exported by a newer vltune; upgrade vltune")
    return passed_on(runs.migrations().upgrade_export(config, opts.family), opts.tagged(Tag.SAVED))


def saved_with(init: Path, cls: type[Options]) -> dict[str, Any]:
    """Return the options of the run that trained the --init weights, as far as they are known."""
    weights.weights_file(init)  # fails if there are no weights
    saved = read_optional(weights.weights_folder(init) / weights.OPTIONS)
    if run := weights.run_of(init):  # unless weights/ was copied out of it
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

    if adapter := weights.adapter_settings(weights.weights_folder(init)):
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


def record_to_resume(out: Path, cls: type[Options], given: dict[str, Any]) -> dict[str, Any]:
    """Return the config.json or predict.json of the job that --resume continues."""
    mode, holds = given.get("mode", "train"), runs.kind_of(out)
    if mode == "predict" and holds is Holds.ANSWERS:
        return runs.read_config(out, cls, runs.PREDICTION)

    # A run that failed before its first step is ignored if the command gives its own --data.
    inherits = holds in runs.RUNS and (holds is not Holds.START or "data" not in given)
    if mode == "train" and inherits and (out / "config.json").exists():
        record = runs.read_config(out, cls)
        if holds in runs.SAVED_RUNS:
            return record

        # With no checkpoint it restarts, perhaps on other data, so keep only explicit options.
        return {name: record[name] for name in ("given", *record["given"]) if name in record}
    return {}


def from_record(record: dict[str, Any], cls: type[Options]) -> dict[str, Any]:
    """Return the options that --resume restores, including defaults that have since changed."""
    names = {option.name for option in fields(cls)}.difference(cls.tagged(Tag.LOCAL))

    # Reading the data depends on the prompt, so a prompt inferred from it is inferred again.
    if "prompt" not in record.get("given", ()):
        names.remove("prompt")
    return convert_options(cls, {name: record[name] for name in names & record.keys()})


def output_folder(cls: type[Options], given: dict[str, Any]) -> str:
    """Return --out, or a subfolder where eval, check or predict would overwrite earlier results."""
    out, mode = given.get("out", cls.out), given.get("mode", "train")
    if mode in ("eval", "predict") and "out" not in given:
        run = weights.run_of(given["init"]) if given.get("init") else None
        return os.path.join(run or out, mode)
    if mode not in ("eval", "check", "predict"):
        return out

    holds = runs.kind_of(Path(out))
    if not (holds in runs.RUNS or (holds is Holds.ANSWERS and mode != "predict")):
        return out
    has_no_weights = mode == "predict" and given.get("resume") and not given.get("init")
    if has_no_weights and runs.kind_of(Path(out, mode)) is not Holds.ANSWERS:
        fail(f"--resume does not load a run's weights in --mode {mode}; give --init {out}")
    return os.path.join(out, mode)


def resolve(cls: type[OptionsT], given: dict[str, Any]) -> OptionsT:
    """Return a command's final options, given those that the user set."""
    given = given | {"out": output_folder(cls, given)}
    typed = given.pop("typed", ())
    out, mode = Path(given["out"]), given.get("mode", "train")
    if mode == "train":
        runs.require_free(out, given.get("resume", False))
    if mode == "export":
        runs.require_empty(out)
    if "prompt" in given:
        given.setdefault("prompt_needed", False)
    given |= {name: [] for name in ("labels", "metrics") if given.get(name) == ["none"]}

    # Each source of options takes priority over the one read after it, and says where that is.
    record = record_to_resume(out, cls, given) if given.get("resume") else {}
    chosen = from_record(record, cls) | given
    if mode in ("train", "eval", "predict", "check") and not chosen.get("data"):
        fail("give the annotations as --data FILE_OR_FOLDER; see --help")
    saved = saved_with(Path(chosen["init"]), cls) if chosen.get("init") else {}
    chosen |= bases.with_commits(given, record or saved)
    inherited = from_init(Path(chosen["init"]), saved, cls, chosen) if chosen.get("init") else {}
    inherited = from_export(cls(**inherited | chosen)) | inherited

    # A prompt that was inferred from an earlier dataset does not apply to new training data.
    is_supervised = mode in ("train", "check") and cls.objective == "supervised"
    is_old_format = 0 < record.get("began_in_format", 0) < 4
    prompt_was_given = "prompt" in saved.get("given", ()) and saved.get("format_version", 4) >= 4
    if is_supervised and not (is_old_format or prompt_was_given):
        inherited.pop("prompt", None)
    opts = cls(**inherited | chosen)

    given_before = set(record.get("given", ())).difference(cls.tagged(Tag.LOCAL))
    opts.given = frozenset(given_before | given.keys())
    opts.typed = frozenset(typed) - given_before
    opts.inherited = frozenset(inherited) - opts.given
    opts.began_in_format = record.get("began_in_format", 0)

    trained_by = (record or saved).get("script", opts.script)
    if trained_by != opts.script:
        warn_once(f"that run is of {trained_by}; use that script if its prompt or model differs")
    return opts
