"""The vision encoder's variable-length attention within each image or window, in few calls."""

import weakref
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vltune import kernels, progress
from vltune.errors import in_brief
from vltune.options import Options
from vltune.ranks import warn_once
from vltune.transfers import upload
from vltune.tree import compiling

SMALL = 256  # windows up to this many patches are cheaper to pad than to run separately


class VarlenAttention:
    """Attention over concatenated patches, within consecutive windows of the given `lengths`."""

    def __init__(self, lengths: list[int], opts: Options) -> None:
        self.lengths = lengths
        self.opts = opts

    def run(self, block: nn.Module, *inputs: Tensor) -> Tensor:
        """`block(*inputs, windows)`, perhaps checkpointed or compiled."""
        x = self.call(block, *inputs)

        # On some images Qwen2.5-VL's last block overflows fp16. vLLM clamps its output too.
        limit = torch.finfo(torch.float16).max
        return x.clamp(-limit, limit) if x.dtype == torch.float16 else x

    def call(self, block: nn.Module, *inputs: Tensor) -> Tensor:
        """A frozen vision encoder is compiled whenever the decoder is."""
        opts = self.opts
        if torch.is_grad_enabled() and opts.checkpoints(patches=sum(self.lengths)):
            return checkpoint(block, *inputs, self, use_reentrant=False)

        fits_flash = opts.device.startswith("cuda") and opts.dtype != "fp32"
        if torch.is_grad_enabled() or not (opts.fast and fits_flash) or type(block) in failed:
            return block(*inputs, self)
        try:
            with (
                compiling.settings(),
                nullcontext() if block in checked else progress.compilation(),
            ):
                output = compiled_block(block, *inputs, self.flash)
            if block not in checked:
                from vltune.tree import numerics

                numerics.require_close("outputs", output, block(*inputs, self), opts)
        except Exception as error:  # the compiler and CUDA raise many exception types
            warn_once(
                f"the vision encoder runs eagerly, as compiling it failed ({in_brief(error)})"
            )
            failed.add(type(block))
            return block(*inputs, self)
        checked.add(block)
        return output

    @cached_property
    def flash(self) -> "Flash":
        starts = np.cumsum([0, *self.lengths], dtype=np.int32)
        return Flash(upload(starts, self.opts.device), max(self.lengths))

    @cached_property
    def padding(self) -> tuple[Tensor, ...]:
        """The indices that pad all windows to the longest, the mask, and the indices to unpad."""
        counts = torch.tensor(self.lengths)[:, None]
        offsets = torch.arange(max(self.lengths))
        is_real = offsets < counts  # (windows, longest)
        sources = torch.where(is_real, counts.cumsum(0) - counts + offsets, 0)
        plan = sources.flatten(), is_real[:, None, None], is_real.flatten().nonzero()[:, 0]
        return tuple(upload(part, self.opts.device) for part in plan)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q, k, v and the output are (patches, heads, head_dim)."""
        lengths = self.lengths
        if len(set(lengths)) == 1:
            return as_a_batch(q, k, v, windows=len(lengths))
        if max(lengths) <= SMALL:
            sources, mask, real = self.padding
            padded = (part.index_select(0, sources) for part in (q, k, v))
            return as_a_batch(*padded, windows=len(lengths), mask=mask).index_select(0, real)
        windows = zip(q.split(lengths), k.split(lengths), v.split(lengths), strict=True)
        return torch.cat([as_a_batch(*parts) for parts in windows])


def as_a_batch(*parts: Tensor, windows: int = 1, mask: Tensor | None = None) -> Tensor:
    if mask is None:
        batched = (part.unflatten(0, (windows, -1)) for part in parts)
        return kernels.full_attention(*batched).flatten(0, 1)
    q, k, v = (part.unflatten(0, (windows, -1)).transpose(1, 2) for part in parts)
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(0, 1)


class Flash:
    """Variable-length FlashAttention for a compiled block on a GPU: one call for all windows."""

    def __init__(self, starts: Tensor, longest: int) -> None:
        self.starts = starts
        self.longest = longest

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Any:
        # torch's own `varlen_attn` may choose cuDNN, which builds a plan for each new shape.
        lengths = self.starts, self.starts, self.longest, self.longest
        kwargs = {"dropout_p": 0.0, "is_causal": False, "return_debug_mask": False}
        return torch.ops.aten._flash_attention_forward(q, k, v, *lengths, **kwargs)[0]


def call_block(block: nn.Module, *inputs: Any) -> Tensor:
    return block(*inputs)


compiled_block = compiling.compiled_on_use(call_block, dynamic=True)
checked = weakref.WeakSet[nn.Module]()  # blocks whose compiled output matched the eager one
failed: set[type] = set()  # classes of block that failed, so that the others are not tried
