"""The process's surroundings: the device, the other ranks, and the libraries' global settings."""

import atexit
import ctypes
import datetime
import gc
import importlib
import io
import os
import platform
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
import transformers

from vltune.errors import SMALL_SHARED_MEMORY, fail
from vltune.kernels import cpu_has_bf16
from vltune.options import DTYPES, Options
from vltune.ranks import all_gather_object, print0

PATIENCE = datetime.timedelta(hours=6)  # for a rank that downloads, saves or answers for long
UNSEEN = {"delay": 10}  # a bar shows only after so many seconds


def choose_device(opts: Options) -> str:
    """Resolve --device."""
    if opts.mode in ("export", "check"):
        return "cpu"
    name = opts.device
    if name == "auto":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        name = accelerator.type if accelerator and accelerator.type in ("cuda", "mps") else "cpu"
    if name == "cuda":
        current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        name += f":{os.environ.get('LOCAL_RANK', current)}"
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:150]
        fail(f"--device {name} is not available ({reason}); try --device cpu")
    return name


def choose_dtype(opts: Options) -> Any:
    if opts.dtype != "auto" or opts.mode == "export":  # an export keeps the stored type
        return opts.dtype
    if opts.device == "cpu":
        return "bf16" if cpu_has_bf16() else "fp32"
    if opts.device.startswith("cuda") and torch.cuda.get_device_capability(opts.device)[0] >= 8:
        return "bf16"
    return "fp16"


def seed_new_weights(opts: Options) -> None:
    torch.manual_seed(zlib.crc32(repr((opts.seed,)).encode()))


def own_index(device: str) -> int | None:
    """The number of an accelerator that has to be made the current one."""
    parsed = torch.device(device)
    return None if parsed.type in ("cpu", "mps") else parsed.index


@contextmanager
def inference(opts: Options) -> Iterator[None]:
    """Evaluation's precision, without gradients. It leaves no setting changed."""
    kind = torch.device(opts.device).type
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        in_half = opts.dtype != "fp32"
        stack.enter_context(torch.autocast(kind, DTYPES[opts.dtype], in_half, cache_enabled=False))
        if kind == "cuda":
            stack.enter_context(torch.cuda.device(opts.device))
            stack.callback(
                torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled()
            )
            torch.backends.cuda.enable_cudnn_sdp(False)  # as take_over says
        yield


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """transformers' loading report is replaced by strict loading. The hub keeps its bars."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    hook = transformers.logging.set_tqdm_hook(lambda bar, args, how: bar(*args, **how | UNSEEN))
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
        transformers.logging.set_tqdm_hook(hook)


def usual_workers(device: str) -> int:
    if not device.startswith("cuda"):
        return 0
    if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").total < 2**29:
        print0(f"loading without workers: {SMALL_SHARED_MEMORY}")
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(8, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1))


def tune_memory() -> None:
    """On a CPU the tensors come from malloc, which has no cache as a GPU's allocator has."""
    # glibc gives large blocks back to the system, which clears each page again for the next pass.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4  # the numbers of two of mallopt's settings
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(most_mappings, 0)

    # oneDNN keeps a megabyte for each shape that it has met, and by default for 1,024 of them.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")


def take_over(opts: Options) -> None:
    """Set the process up for a command. `load()` is a guest in another's, and does none of this."""
    if (index := own_index(opts.device)) is not None:
        torch.accelerator.set_device_index(index)

    # cuDNN's attention builds a plan for each new shape, and nearly every pack has a new one.
    torch.backends.cuda.enable_cudnn_sdp(False)

    if opts.device == "cpu" and opts.mode != "export":
        tune_memory()

    # At exit, the garbage collector would take a second to go through all the libraries' objects.
    atexit.unregister(gc.freeze)
    atexit.register(gc.freeze)

    # An answer that the terminal cannot show must not end a run.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    # Each tensor that a worker hands over takes a file descriptor.
    with suppress(ImportError, ValueError):
        resource = importlib.import_module("resource")
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def join_ranks(opts: Options) -> None:
    """Meet the other processes that torchrun started, if there are any."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        return
    if opts.mode not in ("train", "eval", "predict"):
        fail(f"--mode {opts.mode} takes one process; run it with python, not torchrun")

    device = torch.device(opts.device)
    backend = dist.get_default_backend_for_device(device)
    if backend == "gloo":
        dist.init_process_group("gloo", timeout=PATIENCE)
    else:
        # Python objects go by gloo, and wait for no GPU. Told its device, NCCL takes its memory
        # now, and not after the first step has taken the rest.
        dist.init_process_group(
            f"cpu:gloo,{device.type}:{backend}", device_id=device, timeout=PATIENCE
        )
    all_gather_object(None)  # no rank writes to --out before all have looked at it
