"""Process setup: the device, the dtype, the process group, and the libraries' global settings."""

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

PATIENCE = datetime.timedelta(hours=6)  # collective timeout, for long downloads, saves and evals
UNSEEN = {"delay": 10}  # tqdm shows a progress bar only after this many seconds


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
    if opts.dtype != "auto" or opts.mode == "export":  # an export keeps the stored dtype
        return opts.dtype
    if opts.device == "cpu":
        return "bf16" if cpu_has_bf16() else "fp32"
    if opts.device.startswith("cuda") and torch.cuda.get_device_capability(opts.device)[0] >= 8:
        return "bf16"
    return "fp16"


def seed_new_weights(opts: Options) -> None:
    torch.manual_seed(zlib.crc32(repr((opts.seed,)).encode()))


def own_index(device: str) -> int | None:
    """The index of the accelerator to make the current device, or None if there is no need."""
    parsed = torch.device(device)
    return None if parsed.type in ("cpu", "mps") else parsed.index


@contextmanager
def inference(opts: Options) -> Iterator[None]:
    """A context with the run's autocast and no gradients. It restores all settings on exit."""
    device_type = torch.device(opts.device).type
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        dtype, enabled = DTYPES[opts.dtype], opts.dtype != "fp32"
        stack.enter_context(torch.autocast(device_type, dtype, enabled, cache_enabled=False))
        if device_type == "cuda":
            stack.enter_context(torch.cuda.device(opts.device))
            stack.callback(
                torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled()
            )
            torch.backends.cuda.enable_cudnn_sdp(False)  # `take_over` explains why
        yield


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide transformers' loading report, as loading is strict here. Download bars still show."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    hook = transformers.logging.set_tqdm_hook(lambda bar, args, kw: bar(*args, **kw | UNSEEN))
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
    """Tune malloc for CPU training, where torch has no caching allocator as it has on a GPU."""
    # By default glibc returns large blocks to the OS, which zeroes them again for the next pass.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # mallopt's M_TRIM_THRESHOLD and M_MMAP_MAX
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)

    # oneDNN caches about a megabyte for each shape that it sees, by default for 1,024 shapes.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")


def take_over(opts: Options) -> None:
    """Apply process-wide settings. `load()` skips this, as it runs inside a user's program."""
    if (index := own_index(opts.device)) is not None:
        torch.accelerator.set_device_index(index)

    # cuDNN's attention builds a plan for each new shape, and nearly every pack has a new one.
    torch.backends.cuda.enable_cudnn_sdp(False)

    if opts.device == "cpu" and opts.mode != "export":
        tune_memory()

    # At exit, the garbage collector would spend a second traversing the libraries' objects.
    atexit.unregister(gc.freeze)
    atexit.register(gc.freeze)

    # An answer that the terminal cannot encode must not crash the run.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    # Each tensor that a DataLoader worker sends uses a file descriptor.
    with suppress(ImportError, ValueError):
        resource = importlib.import_module("resource")
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def join_ranks(opts: Options) -> None:
    """Initialise the process group, if torchrun started more than one process."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        return
    if opts.mode not in ("train", "eval", "predict"):
        fail(f"--mode {opts.mode} runs in one process; run it with python, not torchrun")

    device = torch.device(opts.device)
    backend = dist.get_default_backend_for_device(device)
    if backend == "gloo":
        dist.init_process_group("gloo", timeout=PATIENCE)
    else:
        # Python objects are sent over gloo, which needs no GPU sync. With device_id, NCCL allocates
        # its buffers now, before the first step can fill the GPU's memory.
        dist.init_process_group(
            f"cpu:gloo,{device.type}:{backend}", device_id=device, timeout=PATIENCE
        )
    all_gather_object(None)  # a barrier: no rank writes to --out before all have inspected it
