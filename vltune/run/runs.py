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

from vltune.data.samples import Objects, Sample, holds_media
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

FORMAT_VERSION = 5  # of the run folder. migrate.py lists the earlier ones

PARTIAL = ".partial"  # an export on its way
TRAINED_ON = "trained-on.txt"  # a digest of each image that the weights have trained on
HELD_OUT = "held-out.txt"  # the same for the images that our own split has held out
STATE = "checkpoint/state.pt"
FIRST_SAVE = "checkpoint/first-save"  # exists only while a run is saved for the first time
PREDICTION = "predict.json"  # the options of --mode predict


def migrations() -> Any:
    """The module that upgrades what earlier versions stored."""
    import vltune.run.migrate

    return vltune.run.migrate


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


def list_images(out: Path, trained_on: set[str], held_out: set[str]) -> None:
    """So that a later run or evaluation knows on which side of the split its images were."""
    for name, marks in ((TRAINED_ON, trained_on), (HELD_OUT, held_out)) if rank() == 0 else ():
        with atomic(out / name) as file:
            file.write("\n".join(sorted(marks)).encode())


def require_no_data(opts: Options) -> None:
    """A folder that a command has written to is passed over when its parent is read as data."""
    out = Path(opts.out).resolve()
    folders = [Path(path).resolve() for path in (*opts.data, *opts.val_data)]
    is_inside = any(map(out.is_relative_to, folders)) and holds_media(str(out))
    if out in folders or is_inside:
        fail(f"{opts.out} is a folder of the data; choose another --out")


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
    saved = read_mapping(run / name)
    if saved.get("format_version", 0) > FORMAT_VERSION:
        fail(f"{run} was written by a newer vltune; update this one")
    if saved.get("format_version", 0) < FORMAT_VERSION:
        saved = migrations().upgrade_config(saved, Path(cls.out).name, cls.family)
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


def objects_as_digested(objects: Objects | None) -> str:
    """The text that format 2 took the digest of. It differs for a turned image, as its boxes do."""
    if objects is None:
        return "None"
    frames = [
        f"Frame(width={width}, height={height}, orientation=1)" for width, height in objects.sizes
    ]
    listed = ", ".join(frames) + "," * (len(frames) == 1)
    return (
        f"Objects(names={objects.names!r}, boxes={objects.boxes}, images={objects.images}, "
        f"frames=({listed}), in_last_answer={objects.in_last_answer})"
    )


def media_digest(samples: Sequence[Sample]) -> str:
    """Of all that `text_digest` leaves out. Files count by their contents, so they may move."""
    numbers = of_each_file(fingerprint, (path for sample in samples for path in sample.media))
    digest = hashlib.sha1()
    for sample in samples:
        media = [numbers[path] for path in sample.media]
        objects = objects_as_digested(sample.objects)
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
    config["format_version"] = FORMAT_VERSION
    config["began_in_format"] = opts.began_in_format or FORMAT_VERSION
    config["versions"] = versions()
    return json.loads(json_line(config))


def differences(before: dict[str, Any], now: dict[str, Any], opts: Options) -> str:
    """What differs between two recorded sets of options, in words, if that changes the result."""
    free = {"given", "versions", "format_version", "began_in_format", "family", "script"}
    free.update(opts.tagged(Tag.FREE))
    uses_its_answers = opts.trains_on_its_answers or opts.best not in (None, "loss")
    if opts.mode == "train" and not uses_its_answers:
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
        if before["began_in_format"] < 4 and "rows" in changes:
            cure = (
                "An earlier version of vltune began this run. If its data is unchanged, a bug fix "
                f"makes the rows read differently; --init {out} with a new --out takes its weights"
            )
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
