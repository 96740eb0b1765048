"""Host-to-device copies and pinned memory."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# A non-blocking copy keeps its source alive on CUDA. Apple's MPS may read it after it is freed.
COPIES_SAFELY = ("cuda",)


def upload(values: Any, device: torch.device | str) -> Tensor:
    """Copy a tensor, an array or a list to a device, without blocking where that is safe."""
    is_safe = torch.device(device).type in COPIES_SAFELY
    return torch.as_tensor(values).to(device, non_blocking=is_safe)


class Parcel:
    """A batch from a DataLoader worker, which may refer to the same image tensor many times."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def tensors(self) -> set[Tensor]:
        return {leaf for leaf in tree_leaves(self.content) if isinstance(leaf, Tensor)}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def pin_memory(self) -> "Parcel":
        """Pin each tensor once, in place. torch pins every reference, and keeps /dev/shm in use."""
        for tensor in self.tensors():
            tensor.data = tensor.pin_memory()
        return self
