"""Saves and restores checkpoints, so that a run can resume exactly.

weights/ is written first, since it matters most to the user. checkpoint/state.pt is written last,
and a save is complete once it exists. It holds the weights and the optimizer state or, under
--shard, the names of the files that hold them, one per rank.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from vltune.errors import DISK_FULL
from vltune.files import atomic, copy_file, write_json
from vltune.model import feature_cache
from vltune.model.prompting import Prompter
from vltune.model.tuning import TrainableState
from vltune.options import Options
from vltune.ranks import all_gather_object, rank, world_size
from vltune.run import bases, serving, weights
from vltune.run.runs import FIRST_SAVE, FORMAT_VERSION, STATE

# -------------------------------------------------------------------------------------------- files


def write_state(file: Path, state: dict[str, Any]) -> None:
    with atomic(file) as opened:
        torch.save(state, opened)


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def save_size(trainable: TrainableState, opts: Options) -> int:
    """Return the bytes of a save: two copies of the weights (three with --best) and two moments."""
    numel = sum(getattr(weight, "whole", weight).numel() for weight in trainable.weights.values())
    return 4 * numel * (5 if opts.best else 4)


# ------------------------------------------------------------------------------ saving and resuming


class Saver:
    """Saves and restores the weights, optimizer state and gradient scaler, by parameter name."""

    def __init__(
        self, prompter: Prompter, trainable: TrainableState, optimizer: Any, scaler: Any
    ) -> None:
        self.prompter = prompter
        self.opts = prompter.opts
        self.out = Path(self.opts.out)
        self.trainable = trainable
        self.optimizer = optimizer
        self.scaler = scaler
        self.base_digests = bases.digests(self.opts) if rank() == 0 else {}
        self.saved_step = 0
        self.with_processor: set[Path] = set()

        # The optimizer indexes its state by position in its parameter groups.
        names = {weight: name for name, weight in trainable.weights.items()}
        self.names = [names[parameter] for parameter in parameters_of(optimizer)]

    def resume(self) -> int:
        """With --resume, restore the last save if there is one. Returns its step, or 0."""
        if not (self.opts.resume and (self.out / STATE).exists()):
            return 0

        from vltune.run import resuming

        parts = self.trainable, self.optimizer, self.names, self.scaler
        self.saved_step = resuming.restore(self.out, *parts)
        if not (self.out / "weights").exists() or self.weights_step() != self.saved_step:
            self.write_weights(self.out / "weights", self.saved_step)  # a later save was cut off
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
        """Write best/, a run folder without a checkpoint, which --init accepts."""
        self.with_room(lambda: self.write_weights(self.out / "best/weights", step))
        for name in ("config.json", "predictions.jsonl", "metrics.json") if rank() == 0 else ():
            copy_file(self.out / name, self.out / "best" / name)

    def with_room(self, write: Callable[[], None]) -> None:
        """Free the feature cache and retry if the disk is full, as a quota hides the free space."""
        try:
            write()
        except OSError as error:
            is_alone = world_size() == 1
            if not (is_alone and error.errno in DISK_FULL and feature_cache.give_way(self.opts)):
                raise
            write()

    def write_weights(self, folder: Path, step: int) -> None:
        weights.write_weights(folder, self.opts, self.trainable, step, self.base_digests)
        if rank() == 0 and folder not in self.with_processor:
            self.prompter.save(folder)
            serving.write_readme(folder, self.prompter)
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
        """Return the state that this rank writes. Only one rank writes a replicated tensor."""
        tensors = {}
        for name, weight in self.trainable.weights.items():
            if getattr(weight, "is_first_copy", rank() == 0):
                tensors[name] = weight.detach()
        moments = {
            self.names[n]: state for n, state in self.optimizer.state_dict()["state"].items()
        }
        return {
            "weights": tensors,
            "optimizer": {name: moments[name] for name in tensors if name in moments},
        }
