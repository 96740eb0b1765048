"""A digest of everything that an image's cached features depend on, besides the image.

It hashes the code and data that preprocessing and encoding an image can reach. Those are found by
following names: the globals that a function mentions, and the attributes of the model, the prompter
and the options that any such function mentions. So editing the loss, the prompt or the loop keeps
the cache valid, and editing the vision encoder, or any helper that it calls, invalidates it.
"""

import dis
import hashlib
import importlib
import inspect
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from vltune.errors import is_third_party
from vltune.files import content_digest, versions
from vltune.model.feature_cache import CacheReader
from vltune.model.fusion import FusedMatmul
from vltune.options import Options, Tag

PACKAGE = Path(__file__).resolve().parents[1]

# Libraries are hashed by version. These files of vltune/ touch pixels or features, so by content.
PLUMBING = (
    "api kernels data/images data/video tree/varlen "
    "model/any_model model/feature_cache model/fusion"
)


def open_cache(model: Any, prompter: Any, wanted: set[str] | None = None) -> None:
    """Cache the features of the `wanted` files, or of all, if the vision encoder is frozen."""
    opts = model.opts
    if opts.cache_dir:
        wanted = None  # another run may read them
    if not (opts.frozen_tower and opts.cache_gb) or prompter.AUGMENTATIONS or wanted == set():
        return
    if model.cache.folder is None:
        digest = encoder_digest(model, prompter)
        model.cache.open(opts, digest, wanted)
        prompter.cache.open(opts, digest, wanted)


def encoder_digest(model: Any, prompter: Any) -> str:
    opts = model.opts
    parts = ["vision", "vision adapter"]
    names = {"image_features", "encode_images", "statistics"}
    names |= {"picture", "grid", "pixels", "BLENDS_ALPHA"}
    if opts.frozen_projector:
        parts.append("projector")
        names.add("project")

    # A method that uses the cache, such as Qwen3-VL's method for video, also preprocesses images.
    for name, method in inspect.getmembers(type(prompter), inspect.isfunction):
        if "cache" in inspect.unwrap(method).__code__.co_names:
            names.add(name)

    # The encoder's modules and weights are hashed even if the code never mentions them by name.
    encoder = [m for name, m in model.named_modules() if model.part_of(f"{name}.weight") in parts]
    encoder += [p for name, p in model.named_parameters() if model.part_of(name) in parts]

    # Each pass may find new names, so repeat until it finds no more.
    while True:
        walk = Walk(model, names)
        description = walk.describe([model, prompter, encoder])
        if walk.mentioned <= names:
            break
        names |= walk.mentioned

    with ThreadPoolExecutor() as pool:  # hashlib releases the GIL
        tensors = list(pool.map(tensor_digest, walk.tensors))
    files = [content_digest(str(PACKAGE / f"{name}.py")) for name in PLUMBING.split()]
    numerics = opts.dtype, opts.device.split(":")[0], torch.get_float32_matmul_precision()
    everything = description, tensors, files, numerics, versions()
    return hashlib.sha1(repr(everything).encode()).hexdigest()[:16]


def tensor_digest(tensor: Tensor) -> str:
    raw = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return hashlib.sha1(raw.numpy().data).hexdigest()


class Walk:
    """Converts values to nested lists for hashing, following only the attributes in `names`."""

    def __init__(self, model: Any, names: set[str]) -> None:
        self.model = model
        self.names = names  # a leading dot marks a name that was only seen after another attribute
        self.any_names = {name.lstrip(".") for name in names}
        self.mentioned: set[str] = set()
        self.tensors: list[Tensor] = []
        self.visited: dict[int, tuple[int, object]] = {}  # holds references, so ids are not reused

    def is_editable(self, module_name: str) -> bool:
        """Whether a module is a script, common.py or a user's helper, as opposed to a library."""
        if module_name in (type(self.model).__module__, "common", "vltune.common", "__main__"):
            return True
        file = getattr(sys.modules.get(module_name), "__file__", None)
        return file is not None and not (Path(file).is_relative_to(PACKAGE) or is_third_party(file))

    def describe(self, value: Any, whole: bool = False) -> object:
        """With `whole`, the value belongs to a library, which may read any of its attributes."""
        if value is None or isinstance(value, str | bytes | int | float | np.generic):
            return repr(value)
        if isinstance(value, list | tuple):
            return [self.describe(item, whole) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, dict):
            return self.describe(list(value.items()), whole)

        if id(value) in self.visited:
            return f"as number {self.visited[id(value)][0]}"
        self.visited[id(value)] = len(self.visited), value

        if isinstance(value, np.ndarray):
            return value.shape, value.dtype.str, value.tobytes()
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return value.shape, value.dtype
        if isinstance(value, CacheReader | FusedMatmul):
            return None  # they hold only copies
        if isinstance(value, partial):
            return self.describe([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return self.describe([value.__func__, value.__self__])
        if isinstance(value, property | cached_property):
            return self.describe(value.fget if isinstance(value, property) else value.func)
        if hasattr(value, "__wrapped__") and not isinstance(value, FunctionType):
            return self.describe(value.__wrapped__)  # a staticmethod, or functools.cache
        if isinstance(value, FunctionType):
            return self.function(value)
        return self.describe(self.attributes(value, whole), not self.is_searched(value, whole))

    def is_searched(self, value: Any, whole: bool) -> bool:
        """Whether only editable code reads this object, so that the names it mentions suffice."""
        if isinstance(value, Options | transformers.PretrainedConfig | SimpleNamespace):
            return not whole
        return self.is_editable(type(value).__module__)

    def attributes(self, value: Any, whole: bool) -> object:
        if isinstance(value, ModuleType):
            if not self.is_editable(value.__name__):
                return value.__name__
            return {name: vars(value)[name] for name in sorted(self.any_names & {*vars(value)})}
        if isinstance(value, type):
            editable = [base for base in value.__mro__ if self.is_editable(base.__module__)]
            members = [item for base in editable for item in vars(base).items()]
            hidden = ("__module__", "__doc__", "__dict__", "__weakref__")
            return value.__qualname__, [item for item in members if item[0] not in hidden]
        if not hasattr(value, "__dict__"):
            return repr(value)

        state = dict(vars(value))
        hooks = []
        if isinstance(value, nn.Module):
            state = {name: item for name, item in state.items() if not name.startswith("_")}
            state |= {**value._parameters, **value._buffers, **value._modules}
            hooks = [*value._forward_pre_hooks.values(), *value._forward_hooks.values()]
        for name in ("training", "name_or_path", "_name_or_path"):  # features are in eval mode
            state.pop(name, None)
        if not self.is_searched(value, whole):
            return type(value).__qualname__, state, hooks

        # The model is never an attribute, so in `a.b.c` only b can be an attribute of the model.
        names = self.names if value is self.model else self.any_names
        if isinstance(value, Options):  # skip options that cannot change features, but share names
            names = names - {"model", *Options.tagged(Tag.FREE)}
        elif value is not self.model:
            names = names | {"forward", "__call__", "__getitem__", "__iter__"}

        # Overridden methods are included too, as a subclass may call them through super().
        bases = type(value).__mro__
        scopes = [vars(base) for base in bases if self.is_editable(base.__module__)]
        found = [(name, scope[name]) for scope in (state, *scopes) for name in names & {*scope}]
        libraries = [base.__qualname__ for base in bases if not self.is_editable(base.__module__)]
        return libraries, sorted(found, key=lambda pair: pair[0]), hooks

    def function(self, function: Any) -> object:
        # A closure holds a decorated function. It also holds the class, if the code calls super().
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        closure = [cell.cell_contents for name, cell in cells if name != "__class__"]
        if not self.is_editable(function.__globals__.get("__name__")):
            return function.__qualname__, self.describe(closure)

        defaults = function.__defaults__, function.__kwdefaults__
        return self.code(function.__code__, function), self.describe([defaults, closure])

    def code(self, code: CodeType, function: Any) -> object:
        """Describe a function by its bytecode, which omits comments and line numbers."""
        description: list[object] = [code.co_code, code.co_names]
        description.append(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])

        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                description.append(self.code(constant, function))
            elif constant is not function.__doc__:
                description.append(self.describe(constant))
                if isinstance(constant, str):  # as in getattr(config, "name")
                    self.mentioned.add(constant)

        for before, instruction in itertools.pairwise(dis.get_instructions(code)):
            name = instruction.argval
            if instruction.opname == "LOAD_GLOBAL":
                description.append(self.describe(function.__globals__.get(name)))
            elif instruction.opname == "IMPORT_NAME":
                with suppress(ImportError, ValueError):  # an optional or a relative import
                    description.append(self.describe(importlib.import_module(name)))
            elif instruction.opcode in dis.hasname:
                self.mentioned.add(f".{name}" if before.opname == "LOAD_ATTR" else name)
        return description
