"""The order of the rows, and preparing them as batches in worker processes."""

import atexit
import itertools
import math
import os
import random
import shutil
import signal
import traceback
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from vltune.data.samples import Sample, group_by_image
from vltune.options import Options
from vltune.progress import Bar
from vltune.ranks import rank, world_size
from vltune.transfers import Parcel

MOST_WAITING = 1.5e9  # bytes. A batch of Qwen3-VL's cached features can have half a gigabyte


def ignore_signals(_worker: int) -> None:
    """The training process has to finish its step and save before its workers go."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


class Step(list[int]):
    """The places of a step's samples, with the numbers that seed their augmentation."""

    def __init__(self, places: list[int], *numbers: int) -> None:
        super().__init__(places)
        self.seed = zlib.crc32(repr(("data", numbers)).encode())


class Seeded(list[Any]):
    """Samples whose every step draws the same random numbers, in whichever process prepares it."""

    def __getitems__(self, step: Step) -> list[Any]:
        random.seed(step.seed)
        np.random.seed(step.seed)
        torch.default_generator.manual_seed(step.seed)
        return [self[place] for place in step]


def room_for_batches() -> float:
    """Bytes of prepared batches that may wait for this rank. They pass through /dev/shm."""
    if not os.path.isdir("/dev/shm"):
        return MOST_WAITING
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(MOST_WAITING, 0.8 * shutil.disk_usage("/dev/shm").free / ranks_here)


def as_parcel(prepare: Callable[[list[Any]], Any], samples: list[Any]) -> Parcel:
    try:
        return Parcel(prepare(samples))
    except StopIteration as error:  # the DataLoader would take it for the end of the data
        raise RuntimeError("an iterator ran out while a batch was being prepared") from error


def load(
    samples: Any, order: Iterable[list[int]], prepare: Callable[[list[Any]], Any], opts: Options
) -> Iterator[Any]:
    """Yield `prepare` of each batch of samples, from worker processes if there are any."""

    def parcels(batches: Iterable[list[int]], waiting: int) -> Iterator[Parcel]:
        workers = min(opts.workers or 0, waiting)
        loader = torch.utils.data.DataLoader(
            samples,
            batch_sampler=batches,
            collate_fn=partial(as_parcel, prepare),
            num_workers=workers,
            prefetch_factor=min(2, waiting // workers) if workers else None,
            pin_memory=opts.device.startswith("cuda"),
            worker_init_fn=ignore_signals,
            generator=torch.Generator(),  # or the loader would draw from training's random numbers
        )
        return iter(loader)

    def contents() -> Generator[Any]:
        # The first batch is prepared here. Its size says how many of the others may wait.
        rest = iter(order)
        first = next(parcels(itertools.islice(rest, 1), waiting=0), None)
        if first is None:
            return
        others = parcels(rest, waiting=int(room_for_batches() // max(first.nbytes, 1)))
        yield first.content
        del first
        for parcel in others:
            yield parcel.content

    # An error elsewhere keeps this loader alive in its traceback. Python's exit would then send the
    # workers the SIGTERM that they ignore, and wait for them for ever.
    prepared = contents()
    atexit.register(prepared.close)
    try:
        yield from prepared
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # frees the loader, which stops its workers
        raise
    finally:
        atexit.unregister(prepared.close)


def step_order(
    samples: Sequence[Sample], opts: Options, rows: int, steps: range
) -> Iterator[list[int]]:
    """This rank's samples in each step of so many rows. The steps depend on the seed alone."""
    groups = group_by_image(samples)
    per_epoch = math.ceil(len(samples) / rows)
    for step in steps:
        epoch, at = divmod(step, per_epoch)
        if step == steps.start or at == 0:
            order = shuffled(groups, opts.group_size, random.Random(f"{opts.seed} {epoch}"))
        in_step = order[at * rows : (at + 1) * rows]
        yield np.array_split(in_step, world_size())[rank()].tolist()


def shuffled(groups: list[list[int]], size: int, rng: random.Random) -> list[int]:
    """Up to `size` rows about one image stay together, so that they can share its tokens."""
    parts = []
    for group in groups:
        mixed = rng.sample(group, len(group)) if len(group) > 1 else group
        parts += [mixed[start : start + size] for start in range(0, len(mixed), size)]
    rng.shuffle(parts)
    return [index for part in parts for index in part]


def eval_order(samples: Sequence[Sample], opts: Options, shuffle: bool = False) -> list[list[int]]:
    """This rank's batches. Every sample is in exactly one batch of one rank."""
    order = [index for group in group_by_image(samples) for index in group]
    if shuffle:
        order = random.Random(0).sample(order, len(order))
    size = opts.eval_batch_size
    batches = [order[start : start + size] for start in range(0, len(order), size)]
    return batches[rank() :: world_size()]


def train_batches(
    samples: Sequence[Sample], prepare: Any, opts: Options, rows: int, steps: range
) -> Iterator[Any]:
    """`prepare` of this rank's samples in each step."""
    order = zip(steps, step_order(samples, opts, rows, steps), strict=True)
    seeded = (Step(places, opts.seed, step, rank()) for step, places in order)
    return load(Seeded(samples), seeded, partial(prepare, training=True), opts)


def eval_batches(
    samples: Sequence[Sample], prepare: Any, opts: Options, shuffle: bool, has_bar: bool
) -> Iterator[Any]:
    """`prepare` of each of this rank's batches. A bar moves on as their packs are taken."""
    order = eval_order(samples, opts, shuffle)
    few_workers = opts.but(workers=min(opts.workers or 0, len(order) - 1) if order else 0)
    batches = load(samples, order, partial(prepare, training=False), few_workers)
    if not has_bar:
        yield from batches
        return
    with Bar("evaluating row", sum(map(len, order))) as bar:
        for batch, places in zip(batches, order, strict=True):
            yield batch._replace(packs=bar.over(batch.packs, len(places)))
