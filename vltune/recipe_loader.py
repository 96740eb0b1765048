"""Loads the training script that a recipe runs on, and merges the options of the two."""

import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import make_dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import transformers
from torch import nn

from vltune import api, options
from vltune.errors import fail
from vltune.options import Options
from vltune.run import config_merge

FAMILIES = ("smolvlm", "qwen2vl", "qwen3vl", "internvl", "visualglm", "xcomposer")


@cache
def script_named(name: str) -> Any:
    """Import a bundled script by its family name, or any script by its path."""
    if name in FAMILIES:
        if not importlib.util.find_spec(f"vltune.train_{name}"):
            fail(f"train_{name}.py is not beside vltune/; copy it there, or give a script's path")
        return importlib.import_module(f"vltune.train_{name}")
    file = Path(name)
    if file.suffix != ".py" or not file.is_file():
        fail(
            f"the recipes do not train {name}; they take a script's path, or {', '.join(FAMILIES)}"
        )

    sys.path.insert(0, str(file.parent))  # as when it is run directly, so it finds `common`
    spec: Any = importlib.util.spec_from_file_location(file.stem, file)
    module: ModuleType = importlib.util.module_from_spec(spec)
    sys.modules[file.stem] = module
    spec.loader.exec_module(module)
    if module.SCRIPT.Model.decoder is api.VLM.decoder:
        fail(f"the recipes do not train {name}, as it has no token tree")
    return module


@cache
def options_class(recipe: Any, name: str) -> Any:
    """A subclass of the script's Options, which the recipe's options extend or override."""
    base = script_named(name).Options
    out = ("out", str, f"runs/{base.family}-{recipe.objective}")
    namespace = {
        "reads": property(lambda opts: (*theirs_reads(base, opts), *recipe.reads)),
        # The class cannot be pickled by name, so a spawned DataLoader worker has to rebuild it.
        "__reduce__": lambda opts: (default_options, (recipe, name), vars(opts)),
    }
    return make_dataclass("Combined", [out], bases=(recipe, base), namespace=namespace)


def theirs_reads(theirs: Any, opts: Options) -> tuple[str, ...]:
    reads = theirs.reads
    return reads.__get__(opts) if isinstance(reads, property) else reads


def default_options(recipe: Any, name: str) -> Any:
    return options_class(recipe, name)()


def read_command(
    recipe: Any, argv: Sequence[object] | None, description: str | None
) -> tuple[Any, Any]:
    """Parse `SCRIPT [flags]`, and return that script and the options."""
    args = [str(word) for word in (sys.argv[1:] if argv is None else argv)]
    choices = f"a script's path, or one of {', '.join(FAMILIES)}"
    if args in (["-h"], ["--help"]):
        print(f"{description}\nThe first argument is {choices}. Add --help for its flags.")
        raise SystemExit(0)
    if not args or args[0].startswith("-"):
        fail(f"name the model's family before the flags: {choices}")
    name, *flags = args
    name = name if name in FAMILIES else options.full_path(name)

    cls = options_class(recipe, name)
    given = options.read_flags(cls, flags, description)
    mode = given.get("mode", "train")
    if mode not in ("train", "check"):
        fix = f"use train_{cls.family}.py --mode {mode} --init RUN"
        fail(f"a recipe only trains and checks; {fix}")
    if given.get("shard"):
        fail(
            "--shard needs all ranks to run the decoder equally often, which the recipes do not "
            "arrange; leave it out, and use --quantize 4bit if the model does not fit"
        )
    if given.get("continual"):
        fail("the recipes take no --continual; train on each task in turn, with --init")
    if given.get("schedule", "cosine") != "cosine":
        fail("the recipes have only the cosine schedule; leave out --schedule")
    if given.get("lora_dropout"):
        fail("the recipes train without dropout; leave out --lora-dropout")
    return script_named(name).SCRIPT, config_merge.resolve(cls, given | {"lora_dropout": 0.0})


def without_dropout(model: nn.Module) -> None:
    """Both objectives compare two passes over an answer, and dropout would make those differ."""
    model.eval()
    for layer in model.modules():
        # transformers checkpoints a layer only in training mode, so its dropout is zeroed instead.
        if getattr(layer, "gradient_checkpointing", False):
            layer.training = isinstance(layer, transformers.GradientCheckpointingLayer)
            for name, value in vars(layer).items():
                if "dropout" in name and isinstance(value, float):
                    setattr(layer, name, 0.0)
