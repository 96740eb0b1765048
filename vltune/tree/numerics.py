"""Whether the fast path gives the plain path's numbers, as nearly as rounding lets it.

A deep model magnifies rounding: in bf16, one last digit can move its gradients by a tenth. So the
plain path runs a second time, on a `perturbed` input, and shows how far right results may differ.
"""

import torch
from torch import Tensor

from vltune.options import DTYPES, Options

ALWAYS_CLOSE = {"half": 0.1, "fp32": 0.01}
NEVER_CLOSE = 0.5
LEEWAY = 3  # times the effect of a perturbation


class Disagreement(RuntimeError):
    """The fast path does not give the plain path's numbers."""


def perturbed(x: Tensor, opts: Options) -> Tensor:
    """A copy in which some numbers have another last digit."""
    copy = x.detach().clone()
    copy[..., ::8] *= 1 + torch.finfo(DTYPES[opts.dtype]).eps
    return copy.requires_grad_(x.requires_grad)


def distance(found: Tensor, wanted: Tensor) -> float:
    """The relative error of the worst token. A wrong mask may touch only a few."""
    errors = (found.float() - wanted.float()).norm(dim=-1)
    return (errors / wanted.float().norm(dim=-1).clamp(min=1e-30)).max().item()


def allowance(wanted: Tensor, opts: Options, if_perturbed: Tensor | None) -> float:
    allowed = ALWAYS_CLOSE["fp32" if opts.dtype == "fp32" else "half"]
    if if_perturbed is None:
        return allowed
    return min(max(allowed, LEEWAY * distance(if_perturbed, wanted)), NEVER_CLOSE)


def require_within(what: str, error: float, allowed: float) -> None:
    if not error <= allowed:
        raise Disagreement(f"its {what} differ from the eager ones by {error:.1%}")


def require_close(
    what: str, found: Tensor, wanted: Tensor, opts: Options, if_perturbed: Tensor | None = None
) -> None:
    """Raise unless two tensors agree. Each is (tokens, width), or one vector."""
    require_within(what, distance(found, wanted), allowance(wanted, opts, if_perturbed))


def require_each_close(
    what: str, found: list[Tensor], wanted: list[Tensor], opts: Options, if_perturbed: list[Tensor]
) -> None:
    """The same for many vectors: together, and then each alone, as a large one hides a small."""
    if not wanted:
        return
    allowed = allowance(torch.cat(wanted), opts, torch.cat(if_perturbed))
    require_within(what, distance(torch.cat(found), torch.cat(wanted)), allowed)

    # Some gradients, such as that of a key's bias, are mostly rounding. Those get all they need.
    for ours, theirs, perturbed in zip(found, wanted, if_perturbed, strict=True):
        own_allowed = max(allowed, LEEWAY * distance(perturbed, theirs))
        require_within(what, distance(ours, theirs), own_allowed)
