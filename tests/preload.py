"""Loaded once by each test worker and its fork server, so that short runs start quickly."""

import gc
import importlib
import sys
from contextlib import suppress
from pathlib import Path

for script in sorted(Path(__file__).resolve().parents[1].glob("train_*.py")):
    importlib.import_module(script.stem)

# The recipes import these under a second name. What a test patches has to reach them too.
for name in [name for name in sys.modules if name == "common" or name.startswith("train_")]:
    sys.modules[f"vltune.{name}"] = sys.modules[name]

# The tests' numbers are fp32's, whatever this CPU has.
devices = importlib.import_module("vltune.model.devices")
cpu_has_bf16, devices.cpu_has_bf16 = devices.cpu_has_bf16, lambda: False
with suppress(ImportError):
    importlib.import_module("bitsandbytes")  # or peft does, for the first adapter, in a second
# Or each full collection walks the libraries' objects, and a forked process copies their pages.
gc.freeze()
