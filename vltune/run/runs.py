"""The rules of the run folder: who may write to it, and what is the same run."""

import enum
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
    atomic,
    fingerprint,
    json_line,
    of_each_file,
    read_mapping,
    read_optional,
    stream_log,
    versions,
)
from vltune.options import Options, Tag, flag
from vltune.ranks import print0, rank
from vltune.run import migrate

PARTIAL = ".partial"  # an export on its way
TRAINED_ON = "trained-on.txt"  # a digest of each image that the weights have trained on
STATE = "checkpoint/state.pt"
FIRST_SAVE = "checkpoint/first-save"  # exists only while a run is saved for the first time
PREDICTION = "predict.json"  # the options of --mode predict

# ------------------------------------------------------------------------------ what a folder holds


class Holds(enum.Enum):
    CHECKPOINT = "a run that can go on"
    FIRST_SAVE = "a run that died while saving, and that would write the same weights again"
    WEIGHTS = "a run without its checkpoint"
    STEPS = "a run that died before its first save"
    START = "a run that died before its first step"
    ANSWERS = "those of --mode predict"
    MODEL = "a release or an export"
    NOTHING = "that could be lost"


SAVED_RUNS = (Holds.CHECKPOINT, Holds.FIRST_SAVE, Holds.WEIGHTS)
RUNS = (*SAVED_RUNS, Holds.STEPS, Holds.START)


def kind_of(folder: Path) -> Holds:
    signs = {STATE: Holds.CHECKPOINT, FIRST_SAVE: Holds.FIRST_SAVE, "weights": Holds.WEIGHTS}
    signs[PREDICTION] = Holds.ANSWERS
    for name, holds in signs.items():
        if (folder / name).exists():
            return holds
    if (folder / "log.jsonl").exists():
        took_a_step = any("lr" in line for line in stream_log(folder / "log.jsonl"))
        return Holds.STEPS if took_a_step else Holds.START
    return Holds.MODEL if (folder / "config.json").exists() else Holds.NOTHING


def require_free(out: Path, resume: bool) -> None:
    """Refuse to train into a folder unless it is new, or its run can go on."""
    holds = kind_of(out)
    if resume and holds is Holds.WEIGHTS:
        fail(f"{out} has no checkpoint to resume; train on with --init {out} and another --out")
    if not (holds in (Holds.NOTHING, Holds.START) or (resume and holds in RUNS)):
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
    print0(f"the scores that were in {out} are now in {aside}")


def list_images(out: Path, trained_on: set[str]) -> None:
    """So that later scores can say which of their images were trained on."""
    if rank() == 0:
        with atomic(out / TRAINED_ON) as file:
            file.write("\n".join(sorted(trained_on)).encode())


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

LABELS = {
    "rows_per_step": "--batch-size x --grad-accum x ranks",
    "data_digest": "the digest of the --data rows",
    "media_digest": "the digest of the images and other contents of the --data rows",
    "val_digest": "the digest of the --val-data rows",
    "val_media_digest": "the digest of the images and other contents of the --val-data rows",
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
    config["given"] = opts.given
    config["family"] = opts.family
    config["script"] = opts.script
    config["format_version"] = migrate.FORMAT_VERSION
    config["began_in_format"] = opts.began_in_format or migrate.FORMAT_VERSION
    config["versions"] = versions()
    return json.loads(json_line(config))


def differences(before: dict[str, Any], now: dict[str, Any], opts: Options) -> str:
    """What differs between two recorded sets of options, in words, if that changes the result."""
    free = {"given", "versions", "format_version", "began_in_format", "family", "script"}
    free.update(opts.tagged(Tag.FREE))
    if opts.mode == "train" and not opts.trains_on_its_answers:
        free.update(opts.tagged(Tag.DECODING))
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
    changes = differences(before, now, opts)
    if changes and kind_of(out) in SAVED_RUNS:
        cure = f"Undo that, or train on from its weights with --init {out} and a new --out"
        if migrate.is_before_format_4(before["began_in_format"]) and "rows" in changes:
            cure = f"{migrate.READ_OTHERWISE}; --init {out} with a new --out takes its weights"
        fail(f"cannot resume {out}: {changes}.\n{cure}")
    if changes:
        print0(f"{out} has no checkpoint, so it starts afresh as another run: {changes}")


def begin(
    opts: Options, train: Sequence[Sample], rows_per_step: int, val: Sequence[Sample] = ()
) -> dict[str, Any]:
    """What config.json holds besides the options. With --resume, it has to be as it was."""
    identity = {
        "objective": opts.objective,
        "rows_per_step": rows_per_step,
        "data_digest": text_digest(train),
        "media_digest": media_digest(train),
        "model_digest": model_digest(opts),
    }
    if val:  # or "before" and "after" could be of other rows
        identity["val_digest"] = text_digest(val)
        identity["val_media_digest"] = media_digest(val)
    require_same_run(opts, record(opts, **identity))
    return identity
