"""A command's options, merged once: defaults, an export's, --init's, --resume's, and the user's."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from vltune.errors import fail
from vltune.files import read_mapping, read_optional
from vltune.model import pretrained
from vltune.options import Options, OptionsT, Tag, convert_options, flag
from vltune.ranks import warn_once
from vltune.run import runs, weights
from vltune.run.runs import Holds
from vltune.scores import scoring


def passed_on(saved: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """A run that only took the loss passes no limit of 0 tokens on."""
    found = {name: saved[name] for name in names if name in saved}
    if found.get("max_new_tokens") == 0:
        del found["max_new_tokens"]
    return found


def from_export(opts: Options) -> dict[str, Any]:
    """What --model brings, if it is an export."""
    if not opts.base_model:
        return {}
    config = read_mapping(pretrained.model_folder(opts.base_model, opts.revision) / "config.json")
    if "vltune_options" not in config:
        return {}
    if config.get("vltune_format", 0) > runs.FORMAT_VERSION:
        fail("--model was exported by a newer vltune; update this one")
    return passed_on(runs.migrations().upgrade_export(config, opts.family), opts.tagged(Tag.SAVED))


def saved_with(init: Path, cls: type[Options]) -> dict[str, Any]:
    """The options of the run that some weights are from, as far as they are known."""
    weights.weights_file(init)  # for what it refuses
    if run := weights.run_of(init):
        return runs.read_config(run, cls)
    saved = read_optional(weights.weights_folder(init) / weights.OPTIONS)  # of a copied weights/
    if saved.get("family", cls.family) != cls.family:
        fail(f"{init} is not a run of this script; use train_{saved['family']}.py")
    return saved


def recipe_of(saved: dict[str, Any], cls: type[Options], given: dict[str, Any]) -> dict[str, Any]:
    """The rates and metrics of an earlier run. They suit only its objective and what it tuned."""
    ways = [name for name in cls.tagged(Tag.FROM_INIT) if name != "model"]
    is_other = any(given[name] != saved.get(name) for name in ways if name in given)
    if is_other or saved.get("objective") != cls.objective:
        return {}
    recipe = passed_on(saved, cls.tagged(Tag.RECIPE))
    if given.get("max_new_tokens") == 0 or "auc" in recipe.get("metrics", ()):
        recipe.pop("metrics", None)  # there are no answers, or not its --labels
    return recipe


def scoring_of(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """--mode eval scores by the metrics of the run, with its primary metric first."""
    names = [saved.get("best"), *saved.get("metrics", ())]
    known = [*scoring.ALWAYS, *scoring.OF_A_WHOLE_SET, *scoring.OF_ONE_ANSWER, "iou"]
    if labels := given.get("labels"):
        known += scoring.OF_LABELS if len(labels) == 2 else ["label_accuracy"]
    if given.get("max_new_tokens") == 0:
        known = []
    metrics = [name for name in dict.fromkeys(names) if name in known]
    return {"metrics": metrics, "split_by": saved.get("split_by")}


def from_init(
    init: Path, saved: dict[str, Any], cls: type[Options], given: dict[str, Any]
) -> dict[str, Any]:
    """What --init brings with it: its model, the options that shaped it, and LoRA's sizes."""
    recalled = passed_on(saved, cls.tagged(Tag.SAVED, Tag.FROM_INIT))
    if given.get("mode", "train") in ("train", "check"):
        recalled |= recipe_of(saved, cls, given)
    elif given.get("mode") == "eval":
        recalled |= scoring_of(saved, given)

    if adapter := weights.adapter_settings(weights.weights_folder(init)):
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


def record_to_resume(out: Path, cls: type[Options], given: dict[str, Any]) -> dict[str, Any]:
    """The config.json or predict.json of whatever --resume goes on with."""
    mode, holds = given.get("mode", "train"), runs.kind_of(out)
    if mode == "predict" and holds is Holds.ANSWERS:
        return runs.read_config(out, cls, runs.PREDICTION)

    # A run that failed before its first step is not worth inheriting from, unless asked to.
    is_worth_it = holds in runs.RUNS and (holds is not Holds.START or "data" not in given)
    if mode == "train" and is_worth_it and (out / "config.json").exists():
        record = runs.read_config(out, cls)
        if holds in runs.SAVED_RUNS:
            return record

        # It starts afresh, perhaps on other data, so only what the user chose is kept.
        return {name: record[name] for name in ("given", *record["given"]) if name in record}
    return {}


def from_record(record: dict[str, Any], cls: type[Options]) -> dict[str, Any]:
    """What --resume brings. So a default that has since changed stays as it was for this run."""
    names = {option.name for option in fields(cls)}.difference(cls.tagged(Tag.LOCAL))

    # The rows are read with the prompt, so one that was learnt from them is learnt again.
    if "prompt" not in record.get("given", ()):
        names.remove("prompt")
    return convert_options(cls, {name: record[name] for name in names & record.keys()})


def output_folder(cls: type[Options], given: dict[str, Any]) -> str:
    """Modes that do not train write beside a run's files or a folder's answers, not over them."""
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
    """The options of a command, from those that the user gave."""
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

    # Each layer wins over those before it, and names where to find them.
    record = record_to_resume(out, cls, given) if given.get("resume") else {}
    own = from_record(record, cls) | given
    if mode in ("train", "eval", "predict", "check") and not own.get("data"):
        fail("give the annotations as --data FILE_OR_FOLDER; see --help")
    saved = saved_with(Path(own["init"]), cls) if own.get("init") else {}
    inherited = from_init(Path(own["init"]), saved, cls, own) if own.get("init") else {}
    inherited = from_export(cls(**inherited | own)) | inherited

    # The question that earlier rows asked is not that of new captions.
    learns_answers = mode in ("train", "check") and cls.objective == "supervised"
    is_older = 0 < record.get("began_in_format", 0) < 4
    had_own_prompt = saved.get("format_version", 0) >= 4 and "prompt" in saved["given"]
    if learns_answers and not (is_older or had_own_prompt):
        inherited.pop("prompt", None)
    opts = cls(**inherited | own)

    given_before = set(record.get("given", ())).difference(cls.tagged(Tag.LOCAL))
    opts.given = frozenset(given_before | given.keys())
    opts.typed = frozenset(typed) - given_before
    opts.inherited = frozenset(inherited) - opts.given
    opts.began_in_format = record.get("began_in_format", 0)

    trained_by = (record or saved).get("script", opts.script)
    if trained_by != opts.script:
        warn_once(f"that run is of {trained_by}; if that has another prompt or model, use it")
    return opts
