"""A pretend accelerator, `--device cpu:0`: a CPU's numbers, under CUDA's rules about devices."""

import re
import sys
from collections import Counter
from pathlib import Path

import torch
from torch.autograd.graph import _engine_run_backward
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu:0")
CHECKOUT = re.escape(str(Path(__file__).resolve().parents[1]))  # which may be called vltune too
OURS = re.compile(rf"^{CHECKOUT}/(train_\w+|common|vltune/[\w/]+)\.py$")
aten = torch.ops.aten
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
CROSSING = aten.copy_, aten.set_  # these may take tensors of two devices
READS = (
    aten._local_scalar_dense,
    aten.nonzero,
    aten.masked_select,
    aten.equal,
    aten._unique2,
    aten.unique_consecutive,
)

waits = Counter()  # where the host would wait for a GPU: our function, and why


def on_device(tensor):
    """The mark is on the storage, so that views and `.data =` carry it along."""
    return getattr(tensor.untyped_storage(), "pretend", False)


def tensors(*tree):
    leaves = tree_leaves(tree)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and not leaf.is_meta]


def wait(why):
    frame = sys._getframe()
    while frame.f_back and not OURS.search(frame.f_code.co_filename):
        if frame.f_code.co_filename.endswith("clip_grad.py"):
            return  # it asks C++ for the gradients' device, which does not pretend
        if frame.f_code.co_filename.endswith("modeling_rope_utils.py"):
            return  # Phi-3's choice of frequencies: once in 5.27, and once a pack in 5.17
        frame = frame.f_back
    waits[f"{frame.f_code.co_name.split('_')[-1]}: {why}"] += 1


def destination(name, args, kwargs):
    """The device that a call asks for, if any."""
    if name == "cpu":
        return "cpu"
    other = args[1] if name == "to" and len(args) > 1 else None
    if isinstance(other, torch.Tensor):
        return DEVICE if on_device(other) else "cpu"
    return other if isinstance(other, str | torch.device) else kwargs.get("device")


class Moves(TorchFunctionMode):
    """Marks the tensors that are made on the device or moved to it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if func == torch.Tensor.device.__get__:
            return DEVICE if tensors(args) and on_device(args[0]) else func(*args)
        if func == torch.Tensor.backward:
            with self:  # a mode is off within its own call, and checkpointed code would miss it
                seeds = (torch.ones_like(args[0]),)
                return _engine_run_backward(args[:1], seeds, False, False, (), True, True)
        if name in ("tolist", "numpy", "__array__") and on_device(args[0]):
            assert name == "tolist", "a tensor on a device cannot become an array"
            wait(name)

        target = destination(name, args, kwargs)
        result = func(*args, **kwargs)
        if target is None or not isinstance(result, torch.Tensor) or result.is_meta:
            return result

        goes_there = torch.device(target) == DEVICE
        is_a_move = name in ("to", "cpu") and not args[0].is_meta
        if is_a_move and on_device(args[0]) == goes_there:
            return args[0].to(result.dtype, copy=kwargs.get("copy", False))
        if is_a_move or (goes_there and name in ("tensor", "as_tensor")):
            result = result.clone()
            if not kwargs.get("non_blocking"):
                wait("upload" if goes_there else "download")
        result.untyped_storage().pretend = goes_there
        return result


class Rules(TorchDispatchMode):
    """Refuses an operator that mixes devices, and marks what the others return."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        operator = func.overloadpacket
        inputs = tensors(args, kwargs)
        is_there = any(map(on_device, inputs))

        if is_there and operator in INDEXING:
            assert on_device(args[0]), f"{func}: a host tensor is indexed with a device tensor"
            if any(index.dtype == torch.bool or not on_device(index) for index in tensors(args[1])):
                wait("index by a mask or a host tensor")
        elif is_there and operator not in CROSSING:
            strays = [own.shape for own in inputs if own.ndim and not on_device(own)]
            assert not strays, f"{func} mixes devices: {strays} are on the host"
        if is_there and operator in READS:
            wait(operator.__name__)

        result = func(*args, **kwargs)
        is_made_there = not inputs and kwargs.get("device") == DEVICE
        if operator not in CROSSING and (is_there or is_made_there):
            for tensor in tensors(result):
                tensor.untyped_storage().pretend = True
        return result
