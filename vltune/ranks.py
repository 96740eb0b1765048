"""Helpers for distributed runs under torchrun: ranks, printing and collectives."""

import os
import sys
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from vltune.errors import printable


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def print0(text: str) -> None:
    """Print on rank 0."""
    if rank() > 0:
        return
    try:
        tqdm.write(printable(text))
        sys.stdout.flush()
    except (OSError, ValueError):
        # stdout was closed, as by `| head`. That must not end a run.
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115


@cache
def warn_once(text: str) -> None:
    """Print on any rank, once in each process."""
    print(f"warning: {text}", flush=True)


def all_gather_object(value: Any) -> list[Any]:
    """Gather every rank's value on every rank. This is also a barrier."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def all_reduce(tensor: Tensor) -> Tensor:
    """Sum over the ranks, in place."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def all_reduce_ints(*counts: int) -> list[int]:
    """Sum each count over the ranks. It uses CPU tensors, so it does not sync with the GPU."""
    return all_reduce(torch.tensor(counts)).tolist()


def ranks_in_a_node() -> int:
    """The ranks per node. If that is 1 or does not divide the world size, the world size."""
    local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return local if local > 1 and world_size() % local == 0 else world_size()
