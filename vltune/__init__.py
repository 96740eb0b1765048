"""The library behind the training scripts. docs/hacking.md has a map."""

from pathlib import Path

# The wheel holds common.py and the scripts in this folder. In a checkout they lie beside it.
if not Path(__file__).with_name("common.py").exists():
    __path__.append(str(Path(__file__).parents[1]))
