"""The few small utilities that a training loop calls. The plumbing is in vltune/."""

import gc
import math
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

# Importing the libraries makes a million objects and no garbage. The garbage collector would
# spend a second on them, so it is paused.
collects = gc.isenabled()
gc.disable()
try:
    import numpy as np
    import torch
    import torch.nn.functional as F
    from PIL import Image
    from torch import Tensor, nn
    from torch.utils.checkpoint import checkpoint

    import vltune.api  # noqa: F401 (which imports all the other libraries)
    from vltune.data.images import open_image as open_image
    from vltune.model import sharding, sizes
    from vltune.model.sharding import grad_scaler as grad_scaler
    from vltune.options import DTYPES as DTYPES
    from vltune.ranks import print0
except ModuleNotFoundError as missing:
    raise SystemExit(
        f"error: {missing.name} is not installed. Run `pip install -e .` in vltune's checkout,\n"
        "or install its requirements.txt and copy its folder vltune/ beside this file."
    ) from None
finally:
    gc.freeze()
    gc.unfreeze()  # together, these move all objects to the oldest generation without a scan
    if collects:
        gc.enable()

# ------------------------------------------------------------------------------------- optimisation


def seed(*numbers: int) -> None:
    """Each step is seeded from its number, so no random state has to be saved."""
    torch.manual_seed(zlib.crc32(repr(numbers).encode()))


def cosine_schedule(step: int, steps: int, warmup: float) -> float:
    """The fraction of the peak rate at a step, from 0: up a line, then down half a cosine."""
    rising = math.ceil(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


def parameter_groups(
    model: nn.Module, part_of: Callable[[str], str], lr: Any, **rates: float | None
) -> list[Any]:
    """Print what trains, and group it by part, each with its peak rate as `base_lr`."""
    groups: dict[tuple[str, bool], dict[str, Any]] = {}
    trained, total = Counter[str](), Counter[str]()
    for name, parameter in model.named_parameters():
        part = part_of(name)
        packed = getattr(parameter, "quant_state", None)  # 4-bit weights come two to a byte
        total[part] += math.prod((packed or parameter).shape)
        if not parameter.requires_grad:
            continue
        trained[part] += parameter.numel()

        is_matrix = parameter.ndim > 1
        group = groups.setdefault((part, is_matrix), {"params": []})
        own = getattr(parameter, "local_shard", parameter)  # with --shard, a slice
        group["params"].append(own)
        rate = rates.get(part.removesuffix(" adapter"))
        group["base_lr"] = lr if rate is None else rate
        if not is_matrix:
            group["weight_decay"] = 0.0  # norms and biases do not decay

    counts = [f"{part} {trained[part]:,} of {total[part]:,}" for part in total]
    print0("trainable parameters: " + "; ".join(counts))
    return list(groups.values())


def flat_gradients(parameters: Sequence[nn.Parameter]) -> Tensor:
    """Make the gradients views of one buffer, so that one all-reduce sums them over the ranks."""
    whole = [p for p in parameters if not sharding.is_local_shard(p)]  # FSDP sums the others
    counts = [parameter.numel() for parameter in whole]
    buffer = parameters[0].new_zeros(sum(counts))
    for parameter, part in zip(whole, buffer.split(counts), strict=True):
        parameter.grad = part.view_as(parameter)
    return buffer


def clip(gradients: Tensor, parameters: Sequence[Any], limit: float) -> Tensor:
    """Scale the flat gradients, and any sharded ones, to a norm of `limit`. Returns their norm."""
    local_shards = [parameter for parameter in parameters if sharding.is_local_shard(parameter)]
    pieces = gradients.split(2**20)  # a single long sum would lose digits
    norm = nn.utils.get_total_norm(pieces)
    if local_shards:
        norm = torch.hypot(norm, sharding.gradient_norm(local_shards))
    if limit:
        factor = (limit / (norm + 1e-6)).clamp(max=1)
        for gradient in (gradients, *(local_shard.grad for local_shard in local_shards)):
            gradient.mul_(factor)
    return norm


# ------------------------------------------------------------------------------------ in the models


class Group(nn.Module):
    """Modules under one name, as a checkpoint nests them."""

    def __init__(self, **modules: nn.Module) -> None:
        super().__init__()
        for name, module in modules.items():
            self.add_module(name, module)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def without_autocast(x: Tensor) -> torch.autocast:
    """A context in which matmuls on the device of x keep the dtype of their inputs."""
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


def embed_patches(conv: Any, patches: Tensor) -> Tensor:
    """A convolution over whole patches is a matrix product, which has much faster kernels."""
    if not isinstance(conv, nn.Conv3d):  # another trainer's adapter has wrapped it
        return conv(patches).flatten(1)
    return F.linear(patches.flatten(1), conv.weight.flatten(1), conv.bias)


def in_chunks(loss: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, targets: Tensor) -> Tensor:
    """Many logits are too large to keep, so the backward pass computes each chunk's again."""
    size = sizes.LOSS_CHUNK
    if len(hidden) <= size:
        return loss(hidden, targets)
    chunks = zip(hidden.split(size), targets.split(size), strict=True)
    return torch.cat([checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks])


def grouped_linear(x: Tensor, weights: Tensor, stops: Tensor) -> Tensor:
    """Each matrix of a stack on its own rows of x, which follow each other and end at `stops`."""
    is_aligned = not (weights.shape[1] % 8 or weights.shape[2] % 8)
    if x.is_cuda and weights.dtype == torch.bfloat16 and is_aligned:
        return F.grouped_mm(x.to(weights.dtype), weights.mT, offs=stops.int())
    parts = x.tensor_split(stops[:-1].tolist())
    return torch.cat([F.linear(part, weight) for part, weight in zip(parts, weights, strict=True)])


# ------------------------------------------------------------------------------------------- images


def resize(image: Image.Image, width: int, height: int) -> Tensor:
    """Bicubic, to (3, height, width) bytes, which reach the device four times as fast as floats."""
    resized = image.resize((width, height), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1)


def fitted_size(width: int, height: int, side: int, least: Any, most: Any) -> tuple[int, int]:
    """The Qwens' size for an image: whole tokens of `side` pixels, within limits on its area."""
    thinnest = math.ceil(max(width, height) / 200)  # the authors refuse thinner; we stretch
    width, height = max(width, thinnest), max(height, thinnest)

    columns, rows = round(width / side), round(height / side)
    if columns * rows * side**2 > most:
        shrink = math.sqrt(height * width / most)
        columns, rows = (max(1, math.floor(own / shrink / side)) for own in (width, height))
    elif columns * rows * side**2 < least:
        growth = math.sqrt(least / (height * width))
        columns, rows = (math.ceil(own * growth / side) for own in (width, height))
    return columns * side, rows * side
