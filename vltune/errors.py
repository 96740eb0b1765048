"""Reports user errors in a line or two, without a traceback."""

import errno
import importlib
import os
import re
import shlex
import signal
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import safetensors
import torch

import vltune

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
SMALL_SHARED_MEMORY = (
    "the DataLoader workers pass images through /dev/shm, which is too small; "
    "start Docker with --shm-size 8g, or give --workers 0"
)


class BadRow(ValueError):
    """This row cannot be used; the message says why."""


def printable(text: str) -> str:
    """Escape the control characters in a user's text, which a terminal would act on."""
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def fail(message: str) -> NoReturn:
    """Exit on a user error, without a traceback. The message gives the cause and the fix."""
    raise SystemExit(f"error: {printable(message)}")


def convert_command(path: Path, *flags: str) -> str:
    """The shell command that converts a file or a folder to JSONL rows."""
    tool = os.path.relpath(Path(vltune.__path__[-1], "tools", "convert.py"))
    out = f"{path.resolve().stem.lstrip('-')}.converted.jsonl"
    return shlex.join(["python", tool, str(path), *flags, "--out", out])


class NeedsConverting(SystemExit):
    """An error whose message ends with the command that converts the data."""


def needs_converting(path: Path, kind: str) -> NoReturn:
    fix = "convert it first, and give the result as --data"
    raise NeedsConverting(f"error: {path} holds {kind}: {fix}.\n{convert_command(path)}")


def in_brief(error: BaseException) -> str:
    """The start of a library's message, on one line."""
    return " ".join(str(error).split())[:150] or type(error).__name__


def require(package: str, module: str = "") -> Any:
    """Import an optional package."""
    try:
        return importlib.import_module(module or package)
    except ImportError:
        fail(
            f"this needs a package that is not installed: pip install {package} "
            f'(the extra "{package}" of vltune)'
        )


def is_third_party(file: str) -> bool:
    """Whether a source file is a library's, in this environment or in one that it inherits."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    modules = (sys.modules.get(name) for name in ("torch", "transformers", "peft"))
    checkouts = [module.__path__[0] + os.sep for module in modules if module]  # pip install -e
    return is_installed or file.startswith((sysconfig.get_path("stdlib"), *checkouts, "<"))


def raised_in_plumbing(error: BaseException) -> bool:
    """Whether the innermost frame outside third-party code is in vltune, and not in a script."""
    package_dir = str(Path(__file__).parent) + os.sep
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename.startswith(package_dir) or Path(frame.filename).name == "common.py":
            return True
        if not is_third_party(frame.filename):
            return False
    return False


@contextmanager
def clear_errors(memory_flags: str, resumes: bool = False) -> Iterator[None]:
    """Turn expected failures (memory, disk, corrupt files, Ctrl-C) into short messages.

    Anything else, such as a bug in an edited script, keeps its traceback.
    """
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except BadRow as error:
        fail(str(error))
    except OSError as error:
        if error.errno in DISK_FULL:
            again = "continue with --resume" if resumes else "run the command again"
            fail(f"{error}; free some disk space and {again}")
        if not raised_in_plumbing(error):
            raise
        fail(str(error))
    except safetensors.SafetensorError as error:
        fix = "check the free disk space, or fetch it again"
        fail(f"a weights file cannot be read or written ({error}); {fix}")
    except (MemoryError, torch.OutOfMemoryError):
        fail(f"out of memory; try {memory_flags}")
    except RuntimeError as error:
        if re.search("shared memory|</torch_|Bus error", str(error)):
            fail(SMALL_SHARED_MEMORY)
        if re.search("out of mem|allocate mem", str(error)):
            fail(f"out of memory; try {memory_flags}")
        raise
