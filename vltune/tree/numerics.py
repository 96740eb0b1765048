"""Checks that compiled code matches eager execution, up to rounding error.

A deep model amplifies rounding error: in bf16, one ULP in the input can change the gradients by
10%. So the eager pass is repeated on a `perturbed` input, and the difference sets the tolerance.
"""

import torch
from torch import Tensor

from vltune.options import DTYPES, Options

ALWAYS_CLOSE = {"half": 0.1, "fp32": 0.01}
NEVER_CLOSE = 0.5
LEEWAY = 3  # the tolerance, as a multiple of the error that the perturbation causes


class Disagreement(RuntimeError):
    """The compiled results differ from the eager ones by more than the tolerance."""


def perturbed(x: Tensor, opts: Options) -> Tensor:
    """A copy in which every eighth element is changed by about one ULP of --dtype."""
    copy = x.detach().clone()
    copy[..., ::8] *= 1 + torch.finfo(DTYPES[opts.dtype]).eps
    return copy.requires_grad_(x.requires_grad)


def distance(found: Tensor, wanted: Tensor) -> float:
    """The relative error of the worst token. A wrong mask may touch only a few."""
    errors = (found.float() - wanted.float()).norm(dim=-1)
    return (errors / wanted.float().norm(dim=-1).clamp(min=1e-30)).max().item()


def allowance(wanted: Tensor, opts: Options, if_perturbed: Tensor | None) -> float:
    tolerance = ALWAYS_CLOSE["fp32" if opts.dtype == "fp32" else "half"]
    if if_perturbed is None:
        return tolerance
    return min(max(tolerance, LEEWAY * distance(if_perturbed, wanted)), NEVER_CLOSE)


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
    """Check many vectors, together and then one by one, since a large one can hide a small one."""
    if not wanted:
        return
    allowed = allowance(torch.cat(wanted), opts, torch.cat(if_perturbed))
    require_within(what, distance(torch.cat(found), torch.cat(wanted)), allowed)

    # Some gradients, such as the key bias's, are mostly rounding error, so this limit has no cap.
    for actual, expected, perturbed in zip(found, wanted, if_perturbed, strict=True):
        tolerance = max(allowed, LEEWAY * distance(perturbed, expected))
        require_within(what, distance(actual, expected), tolerance)
