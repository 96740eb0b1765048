"""--shard: FSDP2 over the decoder's layers, behind plain parameters.

Each rank keeps a slice of every layer, and a layer is whole only while it computes. The loop never
sees FSDP's distributed tensors. For each weight that trains it gets a *share*: a plain parameter on
the memory of this rank's slice, whose gradient arrives already summed over the ranks. Everything
outside the layers is on every rank, as it is without --shard.
"""

import math
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vltune.data.samples import question
from vltune.errors import fail
from vltune.model import release, tuning
from vltune.model.tuning import Learnt
from vltune.options import DTYPES, Options
from vltune.ranks import all_reduce, rank, say, totals, world_size
from vltune.tree.packing import Batch

Function = TypeVar("Function", bound=Callable[..., Any])


class Root(nn.Module):
    """FSDP wants one module whose forward pass runs all the layers. This one has no weights."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(layers)

    def forward(self, run: Callable[[], Tensor]) -> Tensor:
        return run()


latest_root: list[weakref.ref[Root]] = []

# ------------------------------------------------------------------------------------------ placing


def make_mesh(opts: Options) -> Any:
    """(copies, ranks in a copy). Each node holds a copy, unless --shard-ranks says otherwise."""
    size = opts.shard_ranks or ranks_in_a_node()
    if world_size() % size:
        fail(f"--shard-ranks {size} must divide the number of ranks, {world_size()}")
    say(f"sharding the decoder's layers over {size} of {world_size()} ranks")
    kind = torch.device(opts.device).type
    if size == world_size():
        return dist.device_mesh.init_device_mesh(kind, (size,))
    shape = world_size() // size, size
    return dist.device_mesh.init_device_mesh(kind, shape, mesh_dim_names=("copy", "share"))


def ranks_in_a_node() -> int:
    """Or all ranks, where each node has only one."""
    local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return local if local > 1 and world_size() % local == 0 else world_size()


def place(model: Any, module: Any, learnt: dict[str, Tensor], opts: Options) -> None:
    """Move a module from its files to the device: in fp32 what trains, the rest in --dtype."""
    names = {id(weight): name for name, weight in tuning.named_weights(model).items()}
    for weight in module.parameters():
        name = names[id(weight)]
        if hasattr(weight, "placements"):
            continue  # it is sharded already
        if weight.requires_grad or name in learnt:
            weight.data = release.made(learnt.get(name, weight.data)).to(
                opts.device, torch.float32, copy=True
            )
        elif hasattr(weight, "quant_state"):
            weight.module.compute_dtype = DTYPES[opts.dtype]
            weight.data = weight.data.to(DTYPES[opts.dtype])
            weight.to(opts.device)  # quantises it in place, to bytes, which no copy can change
        elif weight.ndim < 2 and hasattr(model, "keeps_vectors_in_fp32"):
            weight.data = weight.data.to(opts.device)
        else:
            weight.data = release.made(weight.data).to(opts.device, DTYPES[opts.dtype], copy=True)
    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            setattr(owner, name, buffer.to(opts.device))


def make_share(whole: Any, mesh: Any) -> nn.Parameter:
    """A plain parameter on the memory of this rank's slice, and its gradient likewise."""
    share: Any = nn.Parameter(whole.to_local().detach(), whole.requires_grad)
    if whole.requires_grad:
        whole.grad = torch.zeros_like(whole)
        share.grad = whole.grad.to_local().detach()
    ranks = mesh.size(mesh.ndim - 1)
    share.whole = whole
    share.ranks = ranks
    share.first_row = rank() % ranks * math.ceil(len(whole) / ranks)
    share.is_first_copy = rank() < ranks
    whole.share = share
    return share


def spread(
    model: nn.Module, layers: Sequence[nn.Module], brought: Learnt, opts: Options
) -> dict[str, nn.Parameter]:
    """As tuning.restore, for a model that is still mapped from its files: a layer at a time."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import

    learnt = brought.tensors
    names = set(tuning.tuned_weights(model, learnt, opts.init))
    mesh = make_mesh(opts)

    # Norms and biases stay whole on every rank. In a layer's company they would be rounded.
    vectors = {weight for weight in model.parameters() if weight.ndim < 2}
    for layer in layers:
        place(model, layer, learnt, opts)

        # Matrices travel in half precision, which is what autocast would multiply them in.
        policy = MixedPrecisionPolicy(DTYPES[opts.dtype], torch.float32, cast_forward_inputs=False)
        fully_shard(
            layer, mesh=mesh, mp_policy=policy, reshard_after_forward=True, ignored_params=vectors
        )
    root = Root(layers)
    fully_shard(root, mesh=mesh, ignored_params=vectors)
    for depth, unit in enumerate(root.layers):
        unit.set_gradient_divide_factor(1.0)  # the loop has divided by the step's tokens already
        unit.set_force_sum_reduction_for_comms(True)  # gloo has no weighted sum

        # Unless told, it fetches ahead whatever ran last, and after an evaluation ranks differ.
        unit.set_modules_to_backward_prefetch([root.layers[max(0, depth - 1)]])
    place(model, model, learnt, opts)
    vars(model)["fsdp_root"] = root
    latest_root[:] = [weakref.ref(root)]

    tuned = {}
    for name, weight in tuning.named_weights(model).items():
        if name in names:
            tuned[name] = make_share(weight, mesh) if hasattr(weight, "placements") else weight
    return tuned


# ---------------------------------------------------------------------------------- keeping in step
# A layer is gathered by all ranks at once, so they must all run it equally often.


def one_forward(decoder: Function) -> Function:
    """Marks the function that runs all of a model's layers. Its first argument is the model."""

    @wraps(decoder)
    def through_root(model: nn.Module, *args: Any, **how: Any) -> Any:
        run = partial(decoder, model, *args, **how)
        if "fsdp_root" not in vars(model):
            return run()
        if not torch.is_grad_enabled():
            totals(1)  # tells the ranks in wait_for_others to help once more
        return vars(model)["fsdp_root"](run)

    return through_root  # type: ignore[return-value]


def wait_for_others() -> None:
    """After its own evaluation, a rank goes on lending its slices until all have finished."""
    root = latest_root[0]() if latest_root and world_size() > 1 else None
    while root is not None and totals(0) != [0]:
        with torch.no_grad():
            root(partial(lend, root.layers))


def lend(layers: Any) -> None:
    for layer in layers:
        layer.unshard()
        layer.reshard()


def even_out(batch: Batch, prepare: Callable[..., Batch]) -> Batch:
    """Give every rank as many packs, by adding short ones that have no supervised token."""
    counts = [len(batch.packs) if other == rank() else 0 for other in range(world_size())]
    missing = max(totals(*counts)) - len(batch.packs)
    if not missing:
        return batch
    pack = prepare([question([], "?")], training=True).packs[0]
    filler = pack._replace(sources=pack.sources[:0], targets=pack.targets[:0], counts=[0])
    return batch._replace(packs=batch.packs + [filler] * missing)


# --------------------------------------------------------------------------------------- the update


def is_share(parameter: Tensor) -> bool:
    return hasattr(parameter, "whole")


def gradient_norm(shares: Sequence[Any]) -> Tensor:
    """Of these shares' whole gradients, over all ranks."""
    own = [share.grad for share in shares if share.is_first_copy]
    return all_reduce(nn.utils.get_total_norm(own).to(shares[0].device) ** 2).sqrt()


class AgreeingScaler(torch.amp.GradScaler):
    """An overflow in one rank's slices lowers the scale on all."""

    def _unscale_grads_(self, *args: Any, **how: Any) -> dict[torch.device, Tensor]:
        overflows = super()._unscale_grads_(*args, **how)
        return {device: all_reduce(found) for device, found in overflows.items()}


def grad_scaler(opts: Options) -> Any:
    """fp16's loss scaler, which does nothing in other types."""
    kind = torch.device(opts.device).type
    scaler_class = AgreeingScaler if opts.shard else torch.amp.GradScaler
    return scaler_class(kind, enabled=opts.dtype == "fp16")
