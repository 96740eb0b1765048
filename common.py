"""Small utilities that the training scripts share. The rest of the library is in vltune/."""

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
    from vltune.model import sharding
    from vltune.model.sharding import grad_scaler as grad_scaler
    from vltune.options import DTYPES as DTYPES
    from vltune.ranks import print0
    from vltune.tree import packing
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

# ------------------------------------------------------------------------------------- optimization


def seed(*numbers: int) -> None:
    """Seed torch from these numbers. Every step is reseeded, so no RNG state has to be saved."""
    torch.manual_seed(zlib.crc32(repr(numbers).encode()))


def cosine_schedule(step: int, steps: int, warmup: float) -> float:
    """Linear warmup and cosine decay, as a fraction of the peak learning rate. Steps start at 0."""
    warmup_steps = math.ceil(warmup * steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return (1 + math.cos(math.pi * (step - warmup_steps) / (steps - warmup_steps))) / 2


def parameter_groups(
    model: nn.Module, part_of: Callable[[str], str], lr: Any, **learning_rates: float | None
) -> list[Any]:
    """Print what trains, and group it by part. A group's `base_lr` is its peak learning rate."""
    groups: dict[tuple[str, bool], dict[str, Any]] = {}
    trained, total = Counter[str](), Counter[str]()
    for name, parameter in model.named_parameters():
        part = part_of(name)
        quant_state = getattr(parameter, "quant_state", None)  # 4-bit weights are two per byte
        total[part] += math.prod((quant_state or parameter).shape)
        if not parameter.requires_grad:
            continue
        trained[part] += parameter.numel()

        is_matrix = parameter.ndim > 1
        group = groups.setdefault((part, is_matrix), {"params": []})
        local = getattr(parameter, "local_shard", parameter)  # with --shard, this rank's slice
        group["params"].append(local)
        part_lr = learning_rates.get(part.removesuffix(" adapter"))
        group["base_lr"] = lr if part_lr is None else part_lr
        if not is_matrix:
            group["weight_decay"] = 0.0  # no weight decay on norms and biases

    counts = [f"{part} {trained[part]:,} of {total[part]:,}" for part in total]
    print0("trainable parameters: " + "; ".join(counts))
    return list(groups.values())


def flat_gradients(parameters: Sequence[nn.Parameter]) -> Tensor:
    """Make the gradients views of one buffer, so that one all-reduce sums them over the ranks."""
    unsharded = [p for p in parameters if not sharding.is_local_shard(p)]  # FSDP reduces the rest
    counts = [parameter.numel() for parameter in unsharded]
    buffer = parameters[0].new_zeros(sum(counts))
    for parameter, part in zip(unsharded, buffer.split(counts), strict=True):
        parameter.grad = part.view_as(parameter)
    return buffer


def clip(gradients: Tensor, parameters: Sequence[Any], limit: float) -> Tensor:
    """Clip the total gradient norm to `limit`, shards included. Returns it before clipping."""
    local_shards = [parameter for parameter in parameters if sharding.is_local_shard(parameter)]
    pieces = gradients.split(2**20)  # a single long sum would lose precision
    norm = nn.utils.get_total_norm(pieces)
    if local_shards:
        norm = torch.hypot(norm, sharding.gradient_norm(local_shards))
    if limit:
        factor = (limit / (norm + 1e-6)).clamp(max=1)
        for gradient in (gradients, *(local_shard.grad for local_shard in local_shards)):
            gradient.mul_(factor)
    return norm


# ------------------------------------------------------------------------------------ model helpers


class Group(nn.Module):
    """A container of named modules, for matching the nested tensor names of a checkpoint."""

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
    """Run the patch embedding as a matmul, which equals the convolution but is much faster."""
    if not isinstance(conv, nn.Conv3d):  # an adapter from another trainer has wrapped the layer
        return conv(patches).flatten(1)
    return F.linear(patches.flatten(1), conv.weight.flatten(1), conv.bias)


def in_chunks(loss: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, targets: Tensor) -> Tensor:
    """Compute the loss in chunks. To save memory, the backward pass recomputes their logits."""
    chunk_size = packing.LOSS_CHUNK
    if len(hidden) <= chunk_size:
        return loss(hidden, targets)
    chunks = zip(hidden.split(chunk_size), targets.split(chunk_size), strict=True)
    return torch.cat([checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks])


def grouped_linear(x: Tensor, weights: Tensor, stops: Tensor) -> Tensor:
    """A grouped matmul: `weights[i]` applies to the slice of x that ends at row `stops[i]`."""
    is_aligned = not (weights.shape[1] % 8 or weights.shape[2] % 8)
    if x.is_cuda and weights.dtype == torch.bfloat16 and is_aligned:
        return F.grouped_mm(x.to(weights.dtype), weights.mT, offs=stops.int())
    parts = x.tensor_split(stops[:-1].tolist())
    return torch.cat([F.linear(part, weight) for part, weight in zip(parts, weights, strict=True)])


# ------------------------------------------------------------------------------------------- images


def resize(image: Image.Image, width: int, height: int) -> Tensor:
    """Resize bicubically to (3, height, width). uint8 copies to a GPU 4 times as fast as fp32."""
    resized = image.resize((width, height), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1)


def fitted_size(width: int, height: int, side: int, least: Any, most: Any) -> tuple[int, int]:
    """Qwen's smart_resize: a size in multiples of `side`, with an area from `least` to `most`."""
    min_edge = math.ceil(max(width, height) / 200)  # Qwen refuses thinner images; we stretch them
    width, height = max(width, min_edge), max(height, min_edge)

    columns, rows = round(width / side), round(height / side)
    if columns * rows * side**2 > most:
        shrink = math.sqrt(height * width / most)
        columns, rows = (max(1, math.floor(edge / shrink / side)) for edge in (width, height))
    elif columns * rows * side**2 < least:
        growth = math.sqrt(least / (height * width))
        columns, rows = (math.ceil(edge * growth / side) for edge in (width, height))
    return columns * side, rows * side
