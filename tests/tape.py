"""A CUDA graph's rules on a CPU: operators are recorded with their memory, and no Python replays.

So a number, a shape or a tensor that differs at a later pass stays what it was, as in a real graph.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def memory_of(tree):
    """The same tensors, out of reach of autograd and of any later change of their shapes."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, tree)


class Tape(TorchDispatchMode):
    supports_higher_order_operators = True  # flex attention

    def __init__(self):
        super().__init__()
        self.calls = []
        self.overwritten = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a graph cannot wait"
        if isinstance(operator, torch._ops.OpOverload):
            if operator.is_view or torch.Tag.inplace_view in operator.tags:
                return operator(*args, **kwargs)
            for given, declared in zip(args, operator._schema.arguments, strict=False):
                if declared.is_write:
                    self.overwritten += [(own.data, own.clone()) for own in tree_leaves(given)]

        result = operator(*args, **kwargs)
        self.calls.append((operator, *memory_of((args, kwargs, result))))
        return result

    def capture(self, run):
        """Recording computes nothing, so whatever it has written is put back."""
        with self:
            run()
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, places in self.calls:
                results = operator(*args, **kwargs)
                for place, result in zip(tree_leaves(places), tree_leaves(results), strict=True):
                    if isinstance(place, torch.Tensor) and place.data_ptr() != result.data_ptr():
                        place.copy_(result)
