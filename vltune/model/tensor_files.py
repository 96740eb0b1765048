"""Writing safetensors files one tensor at a time, so that no model has to fit in memory."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from vltune.files import atomic
from vltune.progress import Bar
from vltune.ranks import rank


def type_name(dtype: torch.dtype) -> str:
    """The name of a dtype in a safetensors header."""
    example = safetensors.torch.save({"x": torch.empty(0, dtype=dtype, device="cpu")}, None)
    return safetensors.deserialize(example)[0][1]["dtype"]


def in_stored_order(layout: dict[str, Tensor]) -> list[str]:
    return sorted(layout, key=lambda name: (-layout[name].element_size(), name))  # keeps alignment


def safetensors_header(layout: dict[str, Tensor], **metadata: str) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"} | metadata}
    offset = 0
    for name in in_stored_order(layout):
        tensor = layout[name]
        end = offset + math.prod(tensor.shape) * tensor.element_size()
        kind, shape = type_name(tensor.dtype), list(tensor.shape)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_tensors(
    path: Path, layout: dict[str, Tensor], fetch: Callable[[str], Tensor], **metadata: str
) -> None:
    """Write a safetensors file with one tensor in memory at a time. `save_file` needs them all.

    `layout` gives each tensor's name, shape and dtype, and `fetch(name)` returns its values.
    """
    names = in_stored_order(layout)
    if rank() > 0:  # all ranks must join the all-gather of a sharded tensor
        for name in names:
            fetch(name)
        return
    megabytes = sum(tensor.nbytes for tensor in layout.values()) / 1e6
    with atomic(path) as file, Bar(f"writing {path.name}, MB", megabytes) as bar:
        file.write(safetensors_header(layout, **metadata))
        for name in names:
            tensor = fetch(name).detach().to(layout[name].dtype).cpu().contiguous()
            file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
            bar.update(tensor.nbytes / 1e6)
