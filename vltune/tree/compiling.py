"""When a command uses torch.compile, and with which settings."""

import importlib.util
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch._dynamo import config as dynamo_config
from torch.fx.experimental import _config as shapes_config

from vltune.options import Options


def can_compile(opts: Options) -> bool:
    """Whether compilation is supported: Triton needs an Ampere or newer GPU and a C compiler."""
    if not opts.device.startswith("cuda") or torch.cuda.get_device_capability(opts.device)[0] < 8:
        return False
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "cc"), "gcc", "clang")))
    return has_compiler and importlib.util.find_spec("triton") is not None


def is_default(opts: Options) -> bool:
    """Whether a long run compiles by default, without --compile."""
    return opts.compile is None and not opts.shard and can_compile(opts)


def why_not(opts: Options) -> str:
    """Why a run does not compile its decoder."""
    if opts.compile is False:
        return "--no-compile was given"
    if opts.shard:
        return "--shard compiles only with --compile"
    if not can_compile(opts):
        return "compiling needs an Ampere or newer GPU, Triton and a C compiler"
    return "this run is too short to repay compilation; --compile forces it"


@contextmanager
def settings() -> Iterator[None]:
    """Configure torch.compile so that only the number of tokens is dynamic."""
    limits = {"specialize_float": True, "recompile_limit": 64}
    with dynamo_config.patch(limits), shapes_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        yield


def compiled_on_use(function: Callable[..., Any], **how: Any) -> Callable[..., Any]:
    """A lazy `torch.compile`, so an eager run does not spend seconds importing the compiler."""
    compiled = cache(partial(torch.compile, function, **how))

    def call(*args: Any, **kwargs: Any) -> Any:
        target = function if torch.compiler.is_compiling() else compiled()
        return target(*args, **kwargs)

    return call
