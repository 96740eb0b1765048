"""Merges options. By rising priority: defaults, an export's, --init's, --resume's, the user's."""

import os
from pathlib import Path
from typing import Any

from vltune.errors import fail
from vltune.files import read_mapping
from vltune.model import pretrained
from vltune.options import Options, OptionsT, Tag
from vltune.ranks import warn_once
from vltune.run import bases, runs, weights
from vltune.run.runs import Holds


def from_export(opts: Options) -> dict[str, Any]:
    """Return the options that are stored in --model, if it is a vltune export."""
    if not opts.base_model:
        return {}
    config = read_mapping(pretrained.model_folder(opts.base_model, opts.revision) / "config.json")
    if "vltune_options" not in config:
        return {}
    if config.get("vltune_format", 0) > runs.FORMAT_VERSION:
        fail("--model was exported by a newer vltune; upgrade vltune")

    from vltune.run import inheriting

    stored = runs.migrations().upgrade_export(config, opts.family)
    return inheriting.passed_on(stored, opts.tagged(Tag.SAVED))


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
    record: dict[str, Any] = {}
    chosen = dict(given)
    if given.get("resume"):
        from vltune.run import resuming

        record = resuming.record_to_resume(out, cls, given)
        given = resuming.with_first_commit(given, record)
        chosen = resuming.from_record(record, cls) | bases.with_commits(given, record)
    if mode in ("train", "eval", "predict", "check") and not chosen.get("data"):
        fail("give the annotations as --data FILE_OR_FOLDER; see --help")

    saved: dict[str, Any] = {}
    inherited: dict[str, Any] = {}
    if chosen.get("init"):
        from vltune.run import inheriting

        saved = inheriting.saved_with(Path(chosen["init"]), cls)
        chosen |= bases.with_commits(given, record or saved)
        inherited = inheriting.from_init(Path(chosen["init"]), saved, cls, chosen)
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
