"""Orders the samples, and prepares their batches in DataLoader workers."""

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

MOST_WAITING = 1.5e9  # bytes of prefetched batches; one of Qwen3-VL's cached features can be 0.5 GB


def ignore_signals(_worker: int) -> None:
    """Workers ignore Ctrl-C and SIGTERM, so that training can finish its step and save first."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


class Step(list[int]):
    """The sample indices of one step, with the seed for their data augmentation."""

    def __init__(self, places: list[int], *numbers: int) -> None:
        super().__init__(places)
        self.seed = zlib.crc32(repr(("data", numbers)).encode())


class Seeded(list[Any]):
    """A dataset that reseeds the RNGs for each step, so results do not depend on the worker."""

    def __getitems__(self, step: Step) -> list[Any]:
        random.seed(step.seed)
        np.random.seed(step.seed)
        torch.default_generator.manual_seed(step.seed)
        return [self[index] for index in step]


def room_for_batches() -> float:
    """How many bytes of batches this rank may prefetch. They pass through /dev/shm."""
    if not os.path.isdir("/dev/shm"):
        return MOST_WAITING
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(MOST_WAITING, 0.8 * shutil.disk_usage("/dev/shm").free / local_ranks)


def as_parcel(prepare: Callable[[list[Any]], Any], samples: list[Any]) -> Parcel:
    try:
        return Parcel(prepare(samples))
    except StopIteration as error:  # the DataLoader would treat it as the end of the data
        raise RuntimeError("an iterator ran out while a batch was being prepared") from error


def load(
    samples: Any, order: Iterable[list[int]], prepare: Callable[[list[Any]], Any], opts: Options
) -> Iterator[Any]:
    """Yield `prepare(batch)` for each batch of samples, in DataLoader workers if there are any."""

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
            generator=torch.Generator(),  # so that the loader does not advance the global RNG
        )
        return iter(loader)

    def contents() -> Generator[Any]:
        # The first batch is prepared in this process. Its size sets how many can be prefetched.
        rest = iter(order)
        first = next(parcels(itertools.islice(rest, 1), waiting=0), None)
        if first is None:
            return
        others = parcels(rest, waiting=int(room_for_batches() // max(first.nbytes, 1)))
        yield first.content
        del first
        for parcel in others:
            yield parcel.content

    # An exception elsewhere keeps this loader alive through its traceback. At exit, Python would
    # then send the workers a SIGTERM, which they ignore, and wait for them forever.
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
    """This rank's sample indices for each step of `rows` rows. The seed determines each step."""
    groups = group_by_image(samples)
    per_epoch = math.ceil(len(samples) / rows)
    for step in steps:
        epoch, step_in_epoch = divmod(step, per_epoch)
        if step == steps.start or step_in_epoch == 0:
            order = shuffled(groups, opts.group_size, random.Random(f"{opts.seed} {epoch}"))
        in_step = order[step_in_epoch * rows : (step_in_epoch + 1) * rows]
        yield np.array_split(in_step, world_size())[rank()].tolist()


def shuffled(groups: list[list[int]], size: int, rng: random.Random) -> list[int]:
    """Shuffle, keeping up to `size` rows of an image together so that they share its tokens."""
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
    """Yield this rank's prepared batch for each training step."""
    order = zip(steps, step_order(samples, opts, rows, steps), strict=True)
    seeded = (Step(indices, opts.seed, step, rank()) for step, indices in order)
    return load(Seeded(samples), seeded, partial(prepare, training=True), opts)


def eval_batches(
    samples: Sequence[Sample], prepare: Any, opts: Options, shuffle: bool, has_bar: bool
) -> Iterator[Any]:
    """Yield this rank's prepared evaluation batches. The progress bar advances with each pack."""
    order = eval_order(samples, opts, shuffle)
    loader_opts = opts.but(workers=min(opts.workers or 0, len(order) - 1) if order else 0)
    batches = load(samples, order, partial(prepare, training=False), loader_opts)
    if not has_bar:
        yield from batches
        return
    with Bar("evaluating row", sum(map(len, order))) as bar:
        for batch, indices in zip(batches, order, strict=True):
            yield batch._replace(packs=bar.over(batch.packs, len(indices)))
