"""Rules of the run folder: when a command may write to it, and when a run may resume."""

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
    stream_log,
    versions,
)
from vltune.options import Options
from vltune.ranks import print0, rank

FORMAT_VERSION = 5  # of the run folder. migrate.py lists the earlier ones

PARTIAL = ".partial"  # the suffix of an export that is still being written
TRAINED_ON = "trained-on.txt"  # a digest of each image that the weights have trained on
HELD_OUT = "held-out.txt"  # a digest of each image that the automatic split has held out
STATE = "checkpoint/state.pt"
FIRST_SAVE = "checkpoint/first-save"  # exists only while a run is saved for the first time
PREDICTION = "predict.json"  # the options of --mode predict


def migrations() -> Any:
    """Lazily import the module that upgrades the run folders of earlier versions."""
    import vltune.run.migrate

    return vltune.run.migrate


# ------------------------------------------------------------------------------ what a folder holds


class Holds(enum.Enum):
    CHECKPOINT = "a run that can be resumed"
    FIRST_SAVE = "a run that died in its first save, and would rewrite the same weights on --resume"
    WEIGHTS = "a run without its checkpoint"
    STEPS = "a run that died before its first save"
    START = "a run that died before its first step"
    ANSWERS = "the output of --mode predict"
    MODEL = "a pretrained checkpoint or an export"
    NOTHING = "nothing that could be lost"


SAVED_RUNS = (Holds.CHECKPOINT, Holds.FIRST_SAVE, Holds.WEIGHTS)
RUNS = (*SAVED_RUNS, Holds.STEPS, Holds.START)


def kind_of(folder: Path) -> Holds:
    markers = {STATE: Holds.CHECKPOINT, FIRST_SAVE: Holds.FIRST_SAVE, "weights": Holds.WEIGHTS}
    markers[PREDICTION] = Holds.ANSWERS
    for name, holds in markers.items():
        if (folder / name).exists():
            return holds
    if (folder / "log.jsonl").exists():
        took_a_step = any("lr" in line for line in stream_log(folder / "log.jsonl"))
        return Holds.STEPS if took_a_step else Holds.START
    return Holds.MODEL if (folder / "config.json").exists() else Holds.NOTHING


def require_free(out: Path, resume: bool) -> None:
    """Refuse to train into a folder unless it is unused or its run is being resumed."""
    holds = kind_of(out)
    if resume and holds is Holds.WEIGHTS:
        fail(f"{out} has no checkpoint to resume; load it with --init {out} and another --out")
    if not (holds in (Holds.NOTHING, Holds.START) or (resume and holds in RUNS)):
        fail(f"{out} already holds a run or a model; choose another --out, or add --resume")


def require_empty(out: Path) -> None:
    if not out.exists():
        return
    if out.is_file() or {file.name for file in out.iterdir()} - {PARTIAL, "lost+found"}:
        fail(f"{out} is not empty; give the export a new folder with --out")


def set_aside_scores(out: Path) -> None:
    """Move the results of an earlier --mode eval in this folder into a subfolder."""
    existing = [name for name in ("metrics.json", "predictions.jsonl") if (out / name).exists()]
    if not existing or rank() > 0:
        return
    aside = next(path for n in itertools.count(1) if not (path := out / f"earlier-{n}").exists())
    aside.mkdir()
    for name in existing:
        (out / name).replace(aside / name)
    print0(f"the scores that were in {out} are now in {aside}")


def list_images(out: Path, trained_on: set[str], held_out: set[str]) -> None:
    """Record which images were trained on and held out, for later runs and evaluations."""
    for name, digests in ((TRAINED_ON, trained_on), (HELD_OUT, held_out)) if rank() == 0 else ():
        with atomic(out / name) as file:
            file.write("\n".join(sorted(digests)).encode())


def require_no_data(opts: Options) -> None:
    """Refuse an --out that holds data, since output folders are ignored when data is read."""
    out = Path(opts.out).resolve()
    folders = [Path(path).resolve() for path in (*opts.data, *opts.val_data)]
    is_inside = any(map(out.is_relative_to, folders)) and holds_media(str(out))
    if out in folders or is_inside:
        fail(f"{opts.out} is a folder of the data; choose another --out")


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Lock a folder against other runs. The OS releases the lock if this process dies."""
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
    """Return an earlier run's options, and fail if it belongs to another model family."""
    saved = read_mapping(run / name)
    if saved.get("format_version", 0) > FORMAT_VERSION:
        fail(f"{run} was written by a newer vltune; upgrade vltune")
    if saved.get("format_version", 0) < FORMAT_VERSION:
        saved = migrations().upgrade_config(saved, Path(cls.out).name, cls.family)
    if saved.get("family") != cls.family:
        script = f"train_{saved.get('family', '<its model>')}.py"
        fail(f"{run} is not a run of this script; use {script}")
    return saved


# ------------------------------------------------------------------------------- what a run records


def text_digest(samples: Sequence[Sample]) -> str:
    """Hash the rows' text. Runs store this, so neither it nor a Turn's repr may ever change."""
    digest = hashlib.sha1()
    for sample in samples:
        names = [os.path.basename(path) for path in sample.images]
        digest.update(repr((names, sample.turns, sample.caption)).encode())
    return digest.hexdigest()[:12]


def objects_as_digested(objects: Objects | None) -> str:
    """Return the text that format 2 hashed. A rotated image's differs, as its boxes do."""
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
    """Hash all that `text_digest` leaves out. Files are hashed by content, so they may move."""
    fingerprints = of_each_file(fingerprint, (path for sample in samples for path in sample.media))
    digest = hashlib.sha1()
    for sample in samples:
        media = [fingerprints[path] for path in sample.media]
        objects = objects_as_digested(sample.objects)
        digest.update(f"({media}, {objects}, {sample.thoughts!r}, {sample.rejected!r})".encode())
        if sample.spans or sample.tools or sample.calls:
            digest.update(repr((sample.spans, sample.tools, sample.calls)).encode())
    return digest.hexdigest()[:12]


def model_digest(opts: Options) -> str:
    """Hash the pretrained weights if they are in local folders, whose contents can change."""
    names = [getattr(opts, name, None) for name in ("model", "vision_model", "text_model")]
    folders = [Path(name) for name in names if name and os.path.isdir(name)]
    files = [file for folder in folders for file in sorted(folder.iterdir())]
    checksums = [fingerprint(file) for file in files if file.suffix in (".safetensors", ".bin")]
    return hashlib.sha1(repr(checksums).encode()).hexdigest()[:12]


def record(opts: Options, **more: Any) -> dict[str, Any]:
    """Return the options as a run folder stores them."""
    config = asdict(opts) | more
    config["given"] = opts.given
    config["family"] = opts.family
    config["script"] = opts.script
    config["format_version"] = FORMAT_VERSION
    config["began_in_format"] = opts.began_in_format or FORMAT_VERSION
    config["versions"] = versions()
    return json.loads(json_line(config))
