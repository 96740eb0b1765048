"""Saving a run so that it can go on exactly.

weights/ is written first, since it is what users came for. checkpoint/state.pt is written last, and
a save counts once it is there. It holds the weights and the optimiser's state; or, under --shard,
it names a folder with a file from each rank.
"""

import shutil
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vltune.errors import DISK_FULL, fail
from vltune.files import atomic, copy_file, write_json
from vltune.model import feature_cache, pretrained, sharding
from vltune.model.prompting import Prompter
from vltune.model.tuning import TrainableState
from vltune.options import Options
from vltune.ranks import all_gather_object, rank, world_size
from vltune.run import weights
from vltune.run.runs import FIRST_SAVE, FORMAT_VERSION, STATE, migrations

# -------------------------------------------------------------------------------------------- files


def write_state(file: Path, state: dict[str, Any]) -> None:
    with atomic(file) as opened:
        torch.save(state, opened)


def read_state(file: Path, out: str) -> dict[str, Any]:
    """A checkpoint's file, mapped, after a look at its checksums."""
    try:
        with zipfile.ZipFile(file) as archive:
            if archive.testzip() is None:
                return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except Exception:  # each kind of damage has its own error
        pass
    fail(
        f"{file} is damaged or missing; train on from the weights with --init {out} and a new --out"
    )


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def own_rows(pieces: Sequence[Any], weight: Any) -> Any:
    """This rank's part of what was saved whole, or as slices in the order of the ranks."""
    whole = getattr(weight, "whole", weight)
    first = pieces[0]
    is_a_number = isinstance(first, int | float) or getattr(first, "ndim", 1) == 0
    if is_a_number or (len(pieces) == 1 and not sharding.is_local_shard(weight)):
        return first.clone() if isinstance(first, Tensor) else first  # or its file stays mapped
    if not isinstance(first, Tensor) or (sum(map(len, pieces)), *first.shape[1:]) != whole.shape:
        fail("this optimiser's state cannot be split anew; resume on the same ranks as before")

    start = getattr(weight, "first_row", 0)
    stop = start + len(weight)
    rows = []
    for piece in pieces:
        rows.append(piece[max(start, 0) : max(stop, 0)])
        start -= len(piece)
        stop -= len(piece)
    return torch.cat(rows)


def own_state(states: list[dict[str, Any]], weight: Any) -> dict[str, Any]:
    """This rank's part of the optimiser's state for one weight."""
    if (
        sharding.is_local_shard(weight) and len(states) == weight.ranks
    ):  # the slices are as they were
        states, weight = [states[rank() % weight.ranks]], weight.data
    return {key: own_rows([state[key] for state in states], weight) for key in states[0]}


def save_size(trainable: TrainableState, opts: Options) -> int:
    """Bytes of a save: the weights twice or three times, and two moments."""
    numbers = sum(getattr(weight, "whole", weight).numel() for weight in trainable.weights.values())
    return 4 * numbers * (5 if opts.best else 4)


# ------------------------------------------------------------------------------------------ a run's


class Saver:
    """Saves and restores a run's weights, optimiser and loss scaler, by the weights' names."""

    def __init__(
        self, prompter: Prompter, trainable: TrainableState, optimizer: Any, scaler: Any
    ) -> None:
        self.prompter = prompter
        self.opts = prompter.opts
        self.out = Path(self.opts.out)
        self.trainable = trainable
        self.optimizer = optimizer
        self.scaler = scaler
        self.saved_step = 0
        self.with_processor: set[Path] = set()

        # The optimiser numbers its parameters in the order of its groups.
        names = {weight: name for name, weight in trainable.weights.items()}
        self.names = [names[parameter] for parameter in parameters_of(optimizer)]

    def resume(self) -> int:
        """With --resume, restore the last save if there is one. Returns its step, or 0."""
        if not (self.opts.resume and (self.out / STATE).exists()):
            return 0
        state = read_state(self.out / STATE, self.opts.out)
        parts = [state]
        if "parts" in state:
            files = [self.out / "checkpoint" / name for name in state["parts"]]
            parts = [read_state(file, self.opts.out) for file in files]
        if "format_version" not in state:
            migrations().name_the_moments(parts, self.out, self.trainable)

        saved = {name for part in parts for name in part["weights"]}
        wanted = self.trainable.weights
        pretrained.require_match(self.out, wanted.keys() - saved, saved - wanted.keys(), [])
        for name, weight in wanted.items():
            pieces = [part["weights"][name] for part in parts if name in part["weights"]]
            weight.data.copy_(own_rows(pieces, weight))

        moments = {}
        for number, name in enumerate(self.names):
            if states := [part["optimizer"][name] for part in parts if name in part["optimizer"]]:
                moments[number] = own_state(states, wanted[name])
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        self.scaler.load_state_dict(state["scaler"])

        self.saved_step = state["step"]
        if not (self.out / "weights").exists() or self.weights_step() != self.saved_step:
            self.write_weights(self.out / "weights", self.saved_step)  # it died in a later save
        return self.saved_step

    def weights_step(self) -> int | None:
        has_file = any((self.out / "weights" / name).exists() for name in weights.FILES)
        step = weights.trained_step(str(self.out)) if has_file else -1
        return all_gather_object(self.saved_step if step is None else step)[0]

    def save(self, step: int) -> None:
        if step == self.saved_step:
            return
        if rank() == 0 and not (self.out / STATE).exists():
            write_json(self.out / FIRST_SAVE)
        feature_cache.give_way(self.opts, needed=save_size(self.trainable, self.opts))
        self.with_room(lambda: self.write_weights(self.out / "weights", step))
        self.with_room(lambda: self.write_checkpoint(step))
        self.saved_step = step

    def save_as_best(self, step: int) -> None:
        """best/ is a run folder without a checkpoint, so --init takes it."""
        self.with_room(lambda: self.write_weights(self.out / "best/weights", step))
        for name in ("config.json", "predictions.jsonl", "metrics.json") if rank() == 0 else ():
            copy_file(self.out / name, self.out / "best" / name)

    def with_room(self, write: Callable[[], None]) -> None:
        """Under a quota the free space cannot be seen. Then the cache gives way after a failure."""
        try:
            write()
        except OSError as error:
            is_alone = world_size() == 1
            if not (is_alone and error.errno in DISK_FULL and feature_cache.give_way(self.opts)):
                raise
            write()

    def write_weights(self, folder: Path, step: int) -> None:
        weights.write_weights(folder, self.opts, self.trainable, step)
        if rank() == 0 and folder not in self.with_processor:
            self.prompter.save(folder)
            self.with_processor.add(folder)

    def write_checkpoint(self, step: int) -> None:
        state = {"step": step, "scaler": self.scaler.state_dict()}
        state["format_version"] = FORMAT_VERSION
        folder = self.out / "checkpoint"
        if self.opts.shard:
            name = f"step-{step}/rank-{rank()}.pt"
            write_state(folder / name, self.own_part())
            state["parts"] = all_gather_object(name)  # which also waits until all are written
        else:
            state |= self.own_part()

        if rank() == 0:
            write_state(self.out / STATE, state)
            (self.out / FIRST_SAVE).unlink(missing_ok=True)
            for earlier in set(folder.glob("step-*")) - {folder / f"step-{step}"}:
                shutil.rmtree(earlier)

    def own_part(self) -> dict[str, Any]:
        """What this rank has to write. Of whatever several hold, the first does."""
        own = {}
        for name, weight in self.trainable.weights.items():
            if getattr(weight, "is_first_copy", rank() == 0):
                own[name] = weight.detach()
        moments = {
            self.names[n]: state for n, state in self.optimizer.state_dict()["state"].items()
        }
        return {
            "weights": own,
            "optimizer": {name: moments[name] for name in own if name in moments},
        }
