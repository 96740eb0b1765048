"""CUDA graphs: a pass is captured once and then replayed, with no kernel launches from Python.

A graph uses fixed addresses, so inputs are copied into its static buffers and results out of them.
"""

import gc
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor


def free_bytes(device: str) -> float:
    return torch.cuda.mem_get_info(device)[0] if device.startswith("cuda") else math.inf


class GraphPool:
    """Captures graphs that share one memory pool, so only one pass may be in flight at a time."""

    def __init__(self, device: str, purpose: str) -> None:
        gc.collect()  # destroy an earlier model's graphs before new ones use their stream
        self.device = device
        self.purpose = purpose
        self.pool = torch.cuda.graph_pool_handle()

    @staticmethod
    def works_on(device: str) -> bool:
        return device.startswith("cuda")

    @contextmanager
    def aside(self, purpose: str) -> Iterator[None]:
        stream = side_stream(self.device, purpose)
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(stream)

    def warm_up(self, run: Callable[[], object]) -> None:
        """Run once to compile, and again to raise on a host sync, which cannot be captured."""
        with self.aside("warm-up"), warnings.catch_warnings(action="ignore"):
            run()
            before = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                run()
            finally:
                torch.cuda.set_sync_debug_mode(before)
        torch.cuda.empty_cache()  # the pool cannot use what these runs have freed

    def capture(self, run: Callable[[], object]) -> Callable[[], None]:
        """Capture `run` and return the function that replays it. Capture runs no kernels."""
        graph = torch.cuda.CUDAGraph()

        # Thread-local mode: the DataLoader's and the feature cache's threads keep calling CUDA.
        with self.aside(self.purpose), torch.compiler.set_stance("fail_on_recompile"):
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                run()
            finally:
                graph.capture_end()
        return graph.replay


@cache
def side_stream(device: str, _purpose: str) -> Any:
    """A side stream for each purpose, since the default stream cannot be captured.

    Destroying a graph frees the cuBLAS workspace of its stream, even though other graphs captured
    on that stream still point to it (pytorch#193402).
    """
    return torch.cuda.Stream(device)


class CapturedPass:
    """A function's forward and backward graphs for one shape. Backward accumulates into `.grad`."""

    def __init__(
        self, function: Callable[..., Tensor], inputs: list[Tensor], output: Tensor
    ) -> None:
        self.function = function
        self.inputs = inputs
        self.output = output  # in the backward pass, it holds the output's gradient
        self.is_busy: Callable[[], object] = lambda: None  # truthy from forward until backward

    def run_forward(self) -> None:
        self.leaves = [part.detach().requires_grad_(part.requires_grad) for part in self.inputs]
        self.result = self.function(*self.leaves)
        self.output.copy_(self.result.detach())

    def run_backward(self) -> None:
        with torch.autocast(self.output.device.type, enabled=False):
            self.result.backward(self.output)

        # The inputs are no longer needed, so their buffers are reused for their gradients.
        for buffer, leaf in zip(self.inputs, self.leaves, strict=True):
            if leaf.grad is not None:
                buffer.data.copy_(leaf.grad)
        del self.leaves, self.result

    def capture(self, pool: GraphPool, inputs: Sequence[Tensor], warm_up: bool) -> None:
        def warm_up_run() -> None:
            self.fill(inputs)
            self.run_forward()
            self.output.zero_()  # so that it adds nothing to the gradients
            self.run_backward()

        if warm_up:
            pool.warm_up(warm_up_run)
        self.forward = pool.capture(self.run_forward)
        self.backward = pool.capture(self.run_backward)

    def fill(self, inputs: Sequence[Tensor]) -> None:
        for buffer, part in zip(self.inputs, inputs, strict=True):
            buffer.data.copy_(part.detach())


class Replay(torch.autograd.Function):
    """A captured pass as one autograd node, so the training loop still calls `loss.backward()`."""

    @staticmethod
    def forward(ctx: Any, captured: CapturedPass, *inputs: Tensor) -> Tensor:
        ctx.captured = captured
        captured.is_busy = weakref.ref(ctx)
        captured.fill(inputs)
        captured.forward()
        return captured.output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        captured = ctx.captured
        if captured.is_busy() is not ctx:
            raise RuntimeError("a captured pass has only one backward pass; give --no-compile")
        captured.is_busy = lambda: None
        captured.output.copy_(gradients[0])
        captured.backward()
        grads = [part.detach().clone() if part.requires_grad else None for part in captured.inputs]
        return None, *grads
