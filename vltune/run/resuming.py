"""What --resume restores: a run's options, and the state in its checkpoint."""

import zipfile
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vltune.errors import fail
from vltune.files import read_optional
from vltune.model import pretrained, sharding
from vltune.model.tuning import TrainableState
from vltune.options import Options, Tag, convert_options, flag
from vltune.ranks import print0, rank
from vltune.run import bases, runs
from vltune.run.runs import STATE, Holds, migrations

# ------------------------------------------------------------------------------------------ options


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


def with_first_commit(given: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """Keep the commit that --revision named when the run began, though that branch has moved."""
    is_branch = given.get("revision") and not bases.COMMIT.fullmatch(given["revision"])
    if is_branch and "revision" in record.get("given", ()):
        return given | {"revision": record["revision"]}
    return given


def from_record(record: dict[str, Any], cls: type[Options]) -> dict[str, Any]:
    """Return the options that --resume restores, including defaults that have since changed."""
    names = {option.name for option in fields(cls)}.difference(cls.tagged(Tag.LOCAL))

    # Reading the data depends on the prompt, so a prompt inferred from it is inferred again.
    if "prompt" not in record.get("given", ()):
        names.remove("prompt")
    return convert_options(cls, {name: record[name] for name in names & record.keys()})


LABELS = {
    "rows_per_step": "--batch-size x --grad-accum x ranks",
    "data_digest": "the digest of the --data rows",
    "media_digest": "the digest of the images and other contents of the --data rows",
    "val_digest": "the digest of the --val-data rows",
    "val_media_digest": "the digest of the images and other contents of the --val-data rows",
    "model_digest": "the digest of the --model weights",
    "objective": "the objective",
}


def differences(before: dict[str, Any], now: dict[str, Any], opts: Options) -> str:
    """Describe the differences between two recorded configs that would change the result."""
    may_change = {"given", "versions", "format_version", "began_in_format", "family", "script"}
    may_change.update(opts.tagged(Tag.FREE))
    uses_its_answers = opts.trains_on_its_answers or opts.best not in (None, "loss")
    if opts.mode == "train" and not uses_its_answers:
        may_change.update(opts.tagged(Tag.DECODING))
    if now.get("continual") and Path(now["out"]).name.startswith("task-"):
        may_change.add("init")  # it names the previous task's folder, which may have moved

    changes = []
    for name, value in now.items():
        if name not in may_change and before.get(name, value) != value:
            changes.append(f"{LABELS.get(name, flag(name))} was {before[name]} and is {value}")
    return "; ".join(changes)


def require_same_run(opts: Options, now: dict[str, Any]) -> None:
    """With --resume, fail if the options, data or model differ from those of the saved run."""
    out = Path(opts.out)
    if not read_optional(out / "config.json"):
        return
    before = runs.read_config(out, type(opts))
    changes = differences(before, now, opts)
    if changes and runs.kind_of(out) in runs.SAVED_RUNS:
        fix = f"Undo that change, or start from its weights with --init {out} and a new --out"
        if before["began_in_format"] < 4 and "rows" in changes:
            fix = (
                "An earlier version of vltune began this run. If its data is unchanged, a bug fix "
                f"changed how the rows are read; load its weights with --init {out} and a new --out"
            )
        fail(f"cannot resume {out}: {changes}.\n{fix}")
    if changes:
        print0(f"{out} has no checkpoint, so it restarts with these changes: {changes}")


# --------------------------------------------------------------------------------------- checkpoint


def read_state(file: Path, out: str) -> dict[str, Any]:
    """Verify a checkpoint file's checksums, and load it memory-mapped."""
    try:
        with zipfile.ZipFile(file) as archive:
            if archive.testzip() is None:
                return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except Exception:  # each kind of corruption raises a different exception
        pass
    fail(f"{file} is damaged or missing; start from the weights with --init {out} and a new --out")


def own_rows(pieces: Sequence[Any], weight: Any) -> Any:
    """Return this rank's shard of a tensor that was saved unsharded or as shards in rank order."""
    full = getattr(weight, "whole", weight)
    first = pieces[0]
    is_scalar = isinstance(first, int | float) or getattr(first, "ndim", 1) == 0
    if is_scalar or (len(pieces) == 1 and not sharding.is_local_shard(weight)):
        return first.clone() if isinstance(first, Tensor) else first  # clone releases the mmap
    if not isinstance(first, Tensor) or (sum(map(len, pieces)), *first.shape[1:]) != full.shape:
        fail("this optimizer's state cannot be resharded; resume with the same ranks as before")

    start = getattr(weight, "first_row", 0)
    stop = start + len(weight)
    rows = []
    for piece in pieces:
        rows.append(piece[max(start, 0) : max(stop, 0)])
        start -= len(piece)
        stop -= len(piece)
    return torch.cat(rows)


def own_state(states: list[dict[str, Any]], weight: Any) -> dict[str, Any]:
    """Return this rank's shard of the optimizer state of one parameter."""
    if sharding.is_local_shard(weight) and len(states) == weight.ranks:  # no resharding needed
        states, weight = [states[rank() % weight.ranks]], weight.data
    return {key: own_rows([state[key] for state in states], weight) for key in states[0]}


def restore(
    out: Path, trainable: TrainableState, optimizer: Any, names: list[str], scaler: Any
) -> int:
    """Load a run's checkpoint, and return its step. `names` are the optimizer's parameters."""
    state = read_state(out / STATE, str(out))
    parts = [state]
    if "parts" in state:
        files = [out / "checkpoint" / name for name in state["parts"]]
        parts = [read_state(file, str(out)) for file in files]
    if "format_version" not in state:
        migrations().name_the_moments(parts, out, trainable)

    saved = {name for part in parts for name in part["weights"]}
    parameters = trainable.weights
    pretrained.require_match(out, parameters.keys() - saved, saved - parameters.keys(), [])
    for name, weight in parameters.items():
        pieces = [part["weights"][name] for part in parts if name in part["weights"]]
        weight.data.copy_(own_rows(pieces, weight))

    moments = {}
    for index, name in enumerate(names):
        if states := [part["optimizer"][name] for part in parts if name in part["optimizer"]]:
            moments[index] = own_state(states, parameters[name])
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
    scaler.load_state_dict(state["scaler"])

    return state["step"]
