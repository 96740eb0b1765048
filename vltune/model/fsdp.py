"""--shard: FSDP2 over the decoder's layers, exposed to the training loop as ordinary parameters.

Each rank keeps a shard of every layer, and parameters are all-gathered per layer (ZeRO-3). The loop
never sees a DTensor. For each trainable weight it gets a *local shard*: an ordinary parameter that
shares memory with this rank's shard, and whose gradient is already summed over the ranks.
Everything outside the layers is replicated on every rank, as it is without --shard.
"""

import math
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from vltune.errors import fail
from vltune.model import pretrained, tuning
from vltune.model.fusion import FusedMatmul
from vltune.model.sharding import latest_root
from vltune.options import DTYPES, Options
from vltune.ranks import all_reduce_ints, print0, rank, ranks_in_a_node, world_size


class Root(nn.Module):
    """FSDP needs a root module whose forward pass runs all the layers. It adds no weights."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(layers)

    def forward(self, run: Callable[[], Tensor]) -> Tensor:
        return run()


def make_mesh(opts: Options) -> Any:
    """The (replicas, shards) mesh of HSDP. Without --shard-ranks, each node holds a replica."""
    shards = opts.shard_ranks or ranks_in_a_node()
    if world_size() % shards:
        fail(f"--shard-ranks {shards} must divide the number of ranks, {world_size()}")
    print0(f"sharding the decoder's layers over {shards} of {world_size()} ranks")
    device = torch.device(opts.device).type
    if shards == world_size():
        return dist.device_mesh.init_device_mesh(device, (shards,))
    shape = world_size() // shards, shards
    return dist.device_mesh.init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard"))


def place(model: Any, module: Any, tensors: dict[str, Tensor], opts: Options) -> None:
    """Move a memory-mapped module to the device: trained weights in fp32, the rest in --dtype."""
    names = {id(weight): name for name, weight in tuning.named_weights(model).items()}
    for weight in module.parameters():
        name = names[id(weight)]
        if hasattr(weight, "placements"):
            continue  # it is sharded already
        if weight.requires_grad or name in tensors:
            weight.data = pretrained.made(tensors.get(name, weight.data)).to(
                opts.device, torch.float32, copy=True
            )
        elif hasattr(weight, "quant_state"):
            weight.data = weight.data.to(DTYPES[opts.dtype])
            weight.to(opts.device)  # quantises it in place, to uint8, which FSDP never casts
        elif weight.ndim < 2 and model.KEEPS_VECTORS_IN_FP32:
            weight.data = weight.data.to(opts.device)
        else:
            weight.data = pretrained.made(weight.data).to(
                opts.device, DTYPES[opts.dtype], copy=True
            )
    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            setattr(owner, name, buffer.to(opts.device))


def make_local_shard(whole: Any, mesh: Any) -> nn.Parameter:
    """A parameter and gradient that share memory with this rank's shard of the DTensor `whole`."""
    local_shard: Any = nn.Parameter(whole.to_local().detach(), whole.requires_grad)
    if whole.requires_grad:
        whole.grad = torch.zeros_like(whole)
        local_shard.grad = whole.grad.to_local().detach()
    ranks = mesh.size(mesh.ndim - 1)
    local_shard.whole = whole
    local_shard.ranks = ranks
    local_shard.first_row = rank() % ranks * math.ceil(len(whole) / ranks)
    local_shard.is_first_copy = rank() < ranks
    whole.local_shard = local_shard
    return local_shard


def apply_fsdp(model: Any) -> tuple[dict[str, nn.Parameter], Callable[..., Tensor]]:
    """Like `tuning.restore`, but shards a model that is still memory-mapped, one layer at a time.

    Returns the trainable weights, and the function to call in place of `model.decoder`.
    """
    opts, layers, tensors = model.opts, model.decoder_layers(), model.init_state.tensors
    names = set(tuning.trainable_weights(model, tensors, opts.init))
    mesh = make_mesh(opts)
    for module in model.modules():
        if isinstance(module, FusedMatmul):
            module.enabled = False

    # Norms and biases are replicated, as FSDP would cast them to half precision with their layer.
    vectors = {weight for weight in model.parameters() if weight.ndim < 2}
    for layer in layers:
        place(model, layer, tensors, opts)

        # Matrices are all-gathered in --dtype, which autocast would use for their matmuls anyway.
        policy = MixedPrecisionPolicy(DTYPES[opts.dtype], torch.float32, cast_forward_inputs=False)
        fully_shard(
            layer, mesh=mesh, mp_policy=policy, reshard_after_forward=True, ignored_params=vectors
        )
    root = Root(layers)
    fully_shard(root, mesh=mesh, ignored_params=vectors)
    for depth, unit in enumerate(root.layers):
        unit.set_gradient_divide_factor(1.0)  # the loss is already divided by the token count
        unit.set_force_sum_reduction_for_comms(True)  # gloo has no weighted sum

        # By default FSDP prefetches by forward order, which differs by rank after an evaluation.
        unit.set_modules_to_backward_prefetch([root.layers[max(0, depth - 1)]])
    place(model, model, tensors, opts)
    latest_root[:] = [weakref.ref(root)]

    trainable = {}
    for name, weight in tuning.named_weights(model).items():
        if name in names:
            trainable[name] = (
                make_local_shard(weight, mesh) if hasattr(weight, "placements") else weight
            )
    return trainable, partial(through_root, root, model.decoder)


def through_root(root: Root, decoder: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Call `decoder` inside the FSDP root module's forward pass."""
    if not torch.is_grad_enabled():
        all_reduce_ints(1)  # tells ranks in `wait_for_others` to join another round of all-gathers
    return root(partial(decoder, *inputs))
