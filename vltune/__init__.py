"""The library behind the training scripts. docs/hacking.md has a map."""

from pathlib import Path

# The wheel has common.py and the scripts inside this package. A checkout has them next to it.
if not Path(__file__).with_name("common.py").exists():
    __path__.append(str(Path(__file__).parents[1]))
