"""Tensors on their way from the host to a device."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# CUDA holds on to what it has yet to copy. Apple's MPS may read it after it has been freed.
COPIES_SAFELY = ("cuda",)


def upload(values: Any, device: torch.device | str) -> Tensor:
    """A tensor, an array or a list on a device. Where that is safe, the host does not wait."""
    is_safe = torch.device(device).type in COPIES_SAFELY
    return torch.as_tensor(values).to(device, non_blocking=is_safe)


class Parcel:
    """What a loading process hands over: a batch, in which an image may be named many times."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def tensors(self) -> set[Tensor]:
        return {leaf for leaf in tree_leaves(self.content) if isinstance(leaf, Tensor)}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def pin_memory(self) -> "Parcel":
        """torch would pin each mention of a tensor apart, and keep the rows' in /dev/shm too."""
        for tensor in self.tensors():
            tensor.data = tensor.pin_memory()
        return self
