"""A frozen vision encoder's features on disk, so that each image is encoded only once."""

import hashlib
import os
import shutil
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from vltune.data.images import open_header
from vltune.data.samples import Sample
from vltune.files import content_digest
from vltune.options import Options
from vltune.ranks import world_size
from vltune.transfers import upload
from vltune.tree.packing import Picture

ONCE = "+once"  # the key suffix of an image that is read only once, and so is not cached
MOST_PENDING = 256  # the maximum number of queued writes

writer = ThreadPoolExecutor(1, "feature-cache")  # the training thread never waits for the disk
pending: dict[str, Future[None]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pending.clear)  # a DataLoader worker has no writer thread


def flush() -> None:
    """Wait until all entries are on the disk."""
    while pending:
        pending.pop(next(iter(pending))).result()


def folder_of(opts: Options) -> Path:
    return Path(opts.cache_dir or Path(opts.out, "cache"))


def give_way(opts: Options, needed: float = float("inf")) -> bool:
    """Delete entries until `needed` bytes are free for a checkpoint. Return whether any were."""
    flush()
    deleted = False
    for file in folder_of(opts).glob("*.features"):
        with suppress(FileNotFoundError):  # another rank may have deleted it
            same_disk = file.stat().st_dev == os.stat(opts.out).st_dev
            if not same_disk or shutil.disk_usage(opts.out).free > needed:
                break
            file.unlink()
            deleted = True
    return deleted


def read_twice(train: Sequence[Sample], val: Sequence[Sample]) -> set[str]:
    """The files that a run of one epoch reads more than once."""
    reads = Counter(path for sample in train for path in sample.media)
    repeated = {path for path, count in reads.items() if count > 1}
    return repeated | {path for sample in val for path in sample.media}


class CacheReader:
    """The prompter's read-only view of the cache, for DataLoader workers. `open` enables it."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self.encoder = ""  # a digest of all that the features depend on, besides the image
        self.wanted: set[str] | None = None  # the files to cache, or None for all

    def open(self, opts: Options, encoder: str, wanted: set[str] | None) -> None:
        self.folder = folder_of(opts)
        self.encoder = encoder
        self.wanted = wanted

    def wants(self, sample: Sample) -> bool:
        """Whether a sample has images, and all of them are to be cached."""
        if self.folder is None or not sample.media:
            return False
        return self.wanted is None or self.wanted.issuperset(sample.media)

    def key(self, path: str, *settings: object) -> str:
        """An image's cache key, which is a hash of its file's content and of `settings`."""
        with open_header(path):  # rejects an oversized image before it is read
            return self.name(path, content_digest(path), settings)

    def video_key(self, path: str, *settings: object) -> str:
        return self.name(path, content_digest(path), settings)

    def name(self, path: str, content: str, settings: object) -> str:
        name = hashlib.sha1(repr((content, settings)).encode()).hexdigest()
        return name if self.wanted is None or path in self.wanted else name + ONCE

    def file(self, key: str) -> Path | None:
        if self.folder is None or key.endswith(ONCE):
            return None
        return self.folder / f"{self.encoder}-{key}.features"

    def picture(self, key: str) -> Picture | None:
        """The picture with its cached features, or None on a cache miss."""
        file = self.file(key)
        if file is None:
            return None
        if str(file) in pending:
            pending.pop(str(file)).result()
        with suppress(OSError):
            content = file.read_bytes()
            checksum, body = content[:4], content[4:]
            if body and checksum == zlib.crc32(body).to_bytes(4):
                entry = safetensors.torch.load(body)
                tokens, rows, columns = entry["layout"].tolist()
                return Picture(key, tokens, None, entry["features"], (rows, columns))
        return None


class FeatureCache(CacheReader):
    """The model's side of the cache. It writes one file for each image, up to --cache-gb in all."""

    def __init__(self) -> None:
        super().__init__()
        self.space = 0.0  # bytes that this rank may still add
        self.is_full = False  # whether an entry was dropped for lack of space
        self.reserve = 0  # bytes to leave free on the disk
        self.unused: list[Path] = []  # entries of other encoders, the oldest last
        self.in_memory: dict[str, Tensor] | None = None
        self.encoding_seconds = 0.0  # spent on the images that were not cached

    def open(self, opts: Options, encoder: str, wanted: set[str] | None) -> None:
        super().open(opts, encoder, wanted)
        folder = folder_of(opts)
        folder.mkdir(parents=True, exist_ok=True)

        entries = {}
        for file in folder.glob("*.features"):
            with suppress(FileNotFoundError):
                entries[file] = file.stat()
        used = sum(status.st_size for status in entries.values())
        self.space = (opts.cache_gb * 1e9 - used) / world_size()  # each rank gets an equal share
        self.unused = [file for file in entries if not file.name.startswith(encoder)]
        self.unused.sort(key=lambda file: -entries[file].st_mtime)

    def leave_free(self, size: int) -> None:
        self.reserve = size

    @contextmanager
    def one_batch(self) -> Iterator[None]:
        """A context that also keeps features in memory, as evaluation uses each batch's twice."""
        outer, self.in_memory = self.in_memory, {}
        try:
            yield
        finally:
            self.in_memory = outer

    def put(self, picture: Picture, features: Tensor) -> None:
        """Start writing an entry, if there is space for it."""
        file, size = self.file(picture.key), features.nbytes + 256
        while file and self.space < size and self.unused:
            with suppress(OSError):
                oldest = self.unused.pop()
                freed = oldest.stat().st_size
                oldest.unlink()
                self.space += freed
        if file is None:
            return
        if self.space < size:
            self.is_full = True
            return
        self.space -= size

        # The copy from the GPU is asynchronous. The writer thread waits for it.
        arrived = torch.cuda.Event() if features.is_cuda else None
        device = features.device
        features = features.contiguous().to("cpu", non_blocking=features.is_cuda)
        if arrived:
            arrived.record()
        if len(pending) >= MOST_PENDING:
            pending.pop(next(iter(pending))).result()
        entry = {"features": features, "layout": torch.tensor([picture.tokens, *picture.grid])}
        pending[str(file)] = writer.submit(self.write, file, entry, arrived, device)

    def write(
        self, file: Path, entry: dict[str, Tensor], arrived: Any, device: torch.device
    ) -> None:
        if arrived:
            torch.cuda.set_device(device)  # a new thread starts on GPU 0, whatever its rank
            arrived.synchronize()
        if not torch.stack(entry["features"].aminmax()).isfinite().all():
            return
        body = safetensors.torch.save(entry)
        with suppress(OSError):  # a partly written entry fails its checksum, and is recomputed
            disk = shutil.disk_usage(file.parent)
            margin = min(disk.total // 10, 2**28)  # for logs and scores
            if disk.free - len(body) > self.reserve + margin:
                file.write_bytes(zlib.crc32(body).to_bytes(4) + body)
                return
        self.is_full = True

    def features(
        self, pictures: list[Picture], tower: Callable[..., Iterable[Tensor]], device: str
    ) -> list[Tensor]:
        """Each picture's features, from the cache or else from calling `tower` on the misses."""
        found = {} if self.in_memory is None else self.in_memory
        misses = {}
        for picture in pictures:
            if picture.key in found:
                continue
            if picture.features is None:  # it may have been cached since its row was built
                picture = self.picture(picture.key) or picture
            if picture.features is None:
                misses[picture.key] = picture
            else:
                found[picture.key] = upload(picture.features, device)

        # On a CPU batching gains nothing, and encoding each image alone is bitwise reproducible.
        missed = list(misses.values())
        batch_size = 1 if device == "cpu" else max(1, len(missed))
        for start in range(0, len(missed), batch_size):
            batch = missed[start : start + batch_size]
            began = time.monotonic()
            with torch.no_grad():
                encoded = tower(batch)
            self.encoding_seconds += time.monotonic() - began
            for picture, features in zip(batch, encoded, strict=True):
                found[picture.key] = features
                self.put(picture, features)
        return [found[picture.key] for picture in pictures]
