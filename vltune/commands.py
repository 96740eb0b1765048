"""The installed commands: `train_smolvlm` here runs `vltune.train_smolvlm.main`, and so on."""

import importlib
from collections.abc import Callable


def __getattr__(name: str) -> Callable[[], None]:
    if not name.startswith(("train_", "recipes_")):
        raise AttributeError(name)

    def command() -> None:
        """`main` returns its output folder, which must not become the exit status."""
        importlib.import_module("vltune." + name.replace("recipes_", "recipes.")).main()

    return command
