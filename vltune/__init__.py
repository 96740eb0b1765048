"""The plumbing behind the training scripts. docs/hacking.md has a map."""

from pathlib import Path

# The wheel holds the scripts in this folder. In a checkout they lie beside it.
if (Path(__file__).parents[1] / "train_qwen3vl.py").is_file():
    __path__.append(str(Path(__file__).parents[1]))
