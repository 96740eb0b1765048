"""The rules of the run folder: who may write to it, and what is the same run."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import filelock

from vltune.data.samples import Sample
from vltune.errors import fail
from vltune.files import (
    fingerprint,
    json_line,
    of_each_file,
    read_mapping,
    read_optional,
    stream_log,
    versions,
)
from vltune.options import Options, flag
from vltune.ranks import rank, say
from vltune.run import migrate

PARTIAL = ".partial"  # an export on its way
TRAINED_ON = "trained-on.txt"  # a digest of each image that the weights have trained on
STATE = "checkpoint/state.pt"
FIRST_SAVE = "checkpoint/first-save"  # exists only while a run is saved for the first time
PREDICTION = "predict.json"  # the options of --mode predict

# ------------------------------------------------------------------------------ what a folder holds


def took_a_step(out: Path) -> bool:
    return any("lr" in line for line in stream_log(out / "log.jsonl"))


def holds_weights(out: Path) -> bool:
    return (out / "weights").exists() or (out / STATE).exists()


def holds_work(out: Path, resume: bool) -> bool:
    """Whether training into `out` from the first step would overwrite something."""
    if resume and (out / FIRST_SAVE).exists():
        return False  # it died while saving, and the same run will write the same weights
    if holds_weights(out) or (out / PREDICTION).exists():
        return True
    if not (out / "log.jsonl").exists():
        return (out / "config.json").exists()  # a model's folder, not a run's
    return took_a_step(out) and not resume  # it died before its first save


def require_free(out: Path, resume: bool) -> None:
    """Refuse to train into a folder unless it is new, or its run can go on."""
    if (resume and (out / STATE).exists()) or not holds_work(out, resume):
        return
    if resume and (out / "weights").exists():
        fail(f"{out} has no checkpoint to resume; train on with --init {out} and another --out")
    fail(f"{out} already holds a run or a model; choose another --out, or go on with --resume")


def require_empty(out: Path) -> None:
    if not out.exists():
        return
    if out.is_file() or {file.name for file in out.iterdir()} - {PARTIAL, "lost+found"}:
        fail(f"{out} is not empty; give the export a new folder with --out")


def set_aside_scores(out: Path) -> None:
    """An earlier --mode eval in this folder keeps its results, in a folder of their own."""
    found = [name for name in ("metrics.json", "predictions.jsonl") if (out / name).exists()]
    if not found or rank() > 0:
        return
    aside = next(own for n in itertools.count(1) if not (own := out / f"earlier-{n}").exists())
    aside.mkdir()
    for name in found:
        (out / name).replace(aside / name)
    say(f"the scores that were in {out} are now in {aside}")


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keep other runs out of a folder. The system drops the lock when this process dies."""
    out.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(out / ".lock")
    try:
        if int(os.environ.get("RANK", 0)) == 0:
            lock.acquire(blocking=False)
    except filelock.Timeout:
        fail(f"another run is writing to {out}; wait for it, or choose another --out")
    except (NotImplementedError, OSError):
        pass  # a file system that has no locks
    try:
        yield
    finally:
        lock.release()


def read_config(run: Path, cls: type[Options], name: str = "config.json") -> dict[str, Any]:
    """The options of an earlier run, which the same script must have made."""
    saved = migrate.upgrade_config(read_mapping(run / name), run, Path(cls.out).name, cls.family)
    if saved.get("family") != cls.family:
        script = f"train_{saved.get('family', '<its model>')}.py"
        fail(f"{run} is not a run of this script; use {script}")
    return saved


# ------------------------------------------------------------------------------------- the same run

# Of the shared options only these change what is learnt. The others may differ on --resume.
SHARED = list(itertools.takewhile("model".__ne__, asdict(Options())))  # the scripts' own follow
DECISIVE = {"seed", "dtype", "group_size", "revision", "init", "system", "best"}
LABELS = {
    "rows_per_step": "--batch-size x --grad-accum x ranks",
    "data_digest": "the digest of the --data rows",
    "media_digest": "the digest of the images and other contents of the --data rows",
    "val_digest": "the digest of the --val-data rows",
    "model_digest": "the digest of the --model weights",
    "objective": "the objective",
}


def text_digest(samples: Sequence[Sample]) -> str:
    """Stored runs hold this, so neither it nor the repr of a Turn may ever change."""
    digest = hashlib.sha1()
    for sample in samples:
        names = [os.path.basename(path) for path in sample.images]
        digest.update(repr((names, sample.turns, sample.caption)).encode())
    return digest.hexdigest()[:12]


def media_digest(samples: Sequence[Sample]) -> str:
    """Of all that `text_digest` leaves out. Files count by their contents, so they may move."""
    numbers = of_each_file(fingerprint, (path for sample in samples for path in sample.media))
    digest = hashlib.sha1()
    for sample in samples:
        media = [numbers[path] for path in sample.media]
        objects = migrate.objects_as_digested(sample.objects)
        digest.update(f"({media}, {objects}, {sample.thoughts!r}, {sample.rejected!r})".encode())
        if sample.spans or sample.tools or sample.calls:
            digest.update(repr((sample.spans, sample.tools, sample.calls)).encode())
    return digest.hexdigest()[:12]


def model_digest(opts: Options) -> str:
    """Of the weights that the run starts from, if they are in folders, which can change."""
    names = [getattr(opts, name, None) for name in ("model", "vision_model", "text_model")]
    folders = [Path(name) for name in names if name and os.path.isdir(name)]
    files = [file for folder in folders for file in sorted(folder.iterdir())]
    sums = [fingerprint(file) for file in files if file.suffix in (".safetensors", ".bin")]
    return hashlib.sha1(repr(sums).encode()).hexdigest()[:12]


def record(opts: Options, **more: Any) -> dict[str, Any]:
    """The options as a run folder stores them."""
    config = asdict(opts) | more
    config["family"] = opts.family
    config["format_version"] = migrate.FORMAT_VERSION
    config["began_in_format"] = opts.began_in_format or migrate.FORMAT_VERSION
    config["versions"] = versions()
    return json.loads(json_line(config))


def describe(
    opts: Options, samples: Sequence[Sample], rows: int, val: Sequence[Sample]
) -> dict[str, Any]:
    """The contents of config.json."""
    config = record(
        opts,
        objective=opts.objective,
        rows_per_step=rows,
        data_digest=text_digest(samples),
        media_digest=media_digest(samples),
        model_digest=model_digest(opts),
    )
    if opts.best or opts.patience or getattr(opts, "continual", False):  # they compare its scores
        config["val_digest"] = text_digest(val)
    return config


def differences(before: dict[str, Any], now: dict[str, Any], decisive: set[str]) -> str:
    """What differs between two recorded sets of options, in words."""
    free = set(SHARED) - decisive
    free |= {"batch_size", "grad_accum", "versions", "format_version", "began_in_format", "family"}
    if now.get("continual") and Path(now["out"]).name.startswith("task-"):
        free.add("init")  # a task starts from its neighbour, wherever the folder has gone

    changes = []
    for name, value in now.items():
        if name not in free and before.get(name, value) != value:
            changes.append(f"{LABELS.get(name, flag(name))} was {before[name]} and is {value}")
    return "; ".join(changes)


def require_same_run(opts: Options, now: dict[str, Any]) -> None:
    """--resume either goes on with the same run, or says what differs."""
    out = Path(opts.out)
    if not (opts.resume and read_optional(out / "config.json")):
        return
    before = read_config(out, type(opts))
    changes = differences(before, now, DECISIVE | set(opts.decisive))
    if changes and holds_weights(out):
        cure = f"Undo that, or train on from its weights with --init {out} and a new --out"
        if before["began_in_format"] < migrate.FORMAT_VERSION and "rows" in changes:
            cure = f"{migrate.READ_OTHERWISE}; --init {out} with a new --out takes its weights"
        fail(f"cannot resume {out}: {changes}.\n{cure}")
    if changes:
        say(f"{out} has no checkpoint, so it starts afresh as another run: {changes}")


def begin(
    opts: Options, data: Sequence[Sample], rows: int, val: Sequence[Sample] = ()
) -> dict[str, Any]:
    """The config of a run with so many rows in a step, checked against any that it resumes."""
    config = describe(opts, data, rows, val)
    require_same_run(opts, config)
    return config
