"""What training and evaluation do differently under --shard. FSDP itself is set up in fsdp.py."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vltune.data.samples import question
from vltune.options import Options
from vltune.ranks import all_reduce, all_reduce_ints, rank, world_size
from vltune.tree.packing import Batch

latest_root: list[weakref.ref[Any]] = []  # the root module of the sharded model

# ------------------------------------------------------------------------ keeping ranks in lockstep
# An all-gather needs every rank, so all ranks must run each layer the same number of times.


def wait_for_others() -> None:
    """After its own evaluation, a rank joins the others' all-gathers until they finish."""
    root = latest_root[0]() if latest_root and world_size() > 1 else None
    while root is not None and all_reduce_ints(0) != [0]:
        with torch.no_grad():
            root(partial(join_all_gathers, root.layers))


def join_all_gathers(layers: Any) -> None:
    for layer in layers:
        layer.unshard()
        layer.reshard()


def even_out(batch: Batch, prepare: Callable[..., Batch]) -> Batch:
    """Give all ranks the same number of packs, by adding short ones with no supervised tokens."""
    counts = [len(batch.packs) if other == rank() else 0 for other in range(world_size())]
    missing = max(all_reduce_ints(*counts)) - len(batch.packs)
    if not missing:
        return batch
    pack = prepare([question([], "?")], training=True).packs[0]
    filler = pack._replace(
        logit_positions=pack.logit_positions[:0], targets=pack.targets[:0], counts=[0]
    )
    return batch._replace(packs=batch.packs + [filler] * missing)


# ------------------------------------------------------------------------------- the optimizer step


def is_local_shard(parameter: Tensor) -> bool:
    return hasattr(parameter, "whole")


def gradient_norm(local_shards: Sequence[Any]) -> Tensor:
    """The norm of the full gradients that these local shards belong to, over all ranks."""
    grads = [local_shard.grad for local_shard in local_shards if local_shard.is_first_copy]
    return all_reduce(nn.utils.get_total_norm(grads).to(local_shards[0].device) ** 2).sqrt()


class AgreeingScaler(torch.amp.GradScaler):
    """A GradScaler for FSDP: an overflow in one rank's shards lowers the scale on all ranks."""

    def _unscale_grads_(self, *args: Any, **kwargs: Any) -> dict[torch.device, Tensor]:
        overflows = super()._unscale_grads_(*args, **kwargs)
        return {device: all_reduce(found) for device, found in overflows.items()}


def grad_scaler(opts: Options) -> Any:
    """The loss scaler for fp16, which is disabled for other dtypes."""
    device_type = torch.device(opts.device).type
    scaler_class = AgreeingScaler if opts.shard else torch.amp.GradScaler
    return scaler_class(device_type, enabled=opts.dtype == "fp16")
