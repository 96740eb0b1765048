"""Whether the fast path gives the plain path's numbers, as nearly as rounding lets it.

A deep model magnifies rounding: in bf16, one last digit can move its gradients by a tenth. So the
plain path runs a second time, on a `nudged` input, and shows how far apart right results may lie.
"""

import torch
from torch import Tensor

from vltune.options import DTYPES, Options

ALWAYS_CLOSE = {"half": 0.1, "fp32": 0.01}
NEVER_CLOSE = 0.5
LEEWAY = 3  # times the effect of a nudge


class Disagreement(RuntimeError):
    """The fast path does not give the plain path's numbers."""


def nudged(x: Tensor, opts: Options) -> Tensor:
    """A copy in which some numbers have another last digit."""
    copy = x.detach().clone()
    copy[..., ::8] *= 1 + torch.finfo(DTYPES[opts.dtype]).eps
    return copy.requires_grad_(x.requires_grad)


def distance(found: Tensor, wanted: Tensor) -> float:
    """The relative error of the worst token. A wrong mask may touch only a few."""
    errors = (found.float() - wanted.float()).norm(dim=-1)
    return (errors / wanted.float().norm(dim=-1).clamp(min=1e-30)).max().item()


def require_close(
    what: str, found: Tensor, wanted: Tensor, opts: Options, if_nudged: Tensor | None = None
) -> None:
    """Raise unless two tensors agree. Each is (tokens, width), or one vector."""
    allowed = ALWAYS_CLOSE["fp32" if opts.dtype == "fp32" else "half"]
    if if_nudged is not None:
        allowed = min(max(allowed, LEEWAY * distance(if_nudged, wanted)), NEVER_CLOSE)

    error = distance(found, wanted)
    if not error <= allowed:
        raise Disagreement(f"its {what} differ from the plain path's by {error:.1%}")
