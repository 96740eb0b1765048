"""Text and JSON files, written so that they survive a crash."""

import hashlib
import importlib.metadata
import io
import json
import os
import re
import shutil
import sys
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import yaml
from torch.utils.data import DataLoader

from vltune.errors import BadRow, fail
from vltune.progress import Bar
from vltune.ranks import all_gather_object, rank, world_size

MANY_FILES = 4096  # enough to repay the start of worker processes


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Read UTF-8, or UTF-16 with a byte order mark. Other encodings are refused, not guessed."""
    with path.open("rb") as file:
        start = file.peek(64)[:64]
        is_utf16 = start[:2] in (b"\xff\xfe", b"\xfe\xff")
        try:
            if b"\0" in start and not is_utf16:
                raise UnicodeError
            yield io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig")
        except UnicodeError:
            fail(
                f"{path} is not text in the UTF-8 encoding (or UTF-16 with a BOM); "
                "save it as UTF-8 CSV or JSON"
            )


class TextLoader(yaml.SafeLoader):
    """A YAML loader that keeps values as strings: `No` is not a boolean, and `010` is not octal."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [(tag, rule) for tag, rule in rules if tag.endswith((":null", ":merge"))]
        for start, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: Any) -> Any:
        """Refuse a YAML bomb: nested aliases that expand to more than fits in memory."""

        @cache
        def size(item: Any) -> int:
            if isinstance(item, yaml.ScalarNode):
                return 1 + len(item.value)
            parts = item.value if isinstance(item, yaml.SequenceNode) else chain(*item.value)
            return 1 + sum(map(size, parts))

        if size(node) > 10**6 + 2 * node.end_mark.index:
            raise yaml.YAMLError("its aliases (*name) stand for too much; write the values out")
        return super().construct_document(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        names = Counter(str(key.value).replace("-", "_") for key, _ in node.value)
        for name, count in names.items():
            if count > 1:
                raise yaml.YAMLError(f"{name} is given twice; keep one")
        return super().construct_mapping(node, deep)


def read_settings(path: Path, parse: Callable[[str], Any] | None = None) -> Any:
    """Read a YAML or JSON file. Values stay strings, unless a `parse` function is given."""
    try:
        with open_text(path) as file:
            text = file.read()
        if path.suffix.lower() == ".json":
            text = text.replace("\t", " ")  # apart from tabs, JSON is YAML
        return parse(text) if parse else yaml.load(text, TextLoader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        fail(f"cannot read {path} as names and values: {' '.join(str(error).split())}")


def read_mapping(path: Path) -> dict[str, Any]:
    """Read a JSON file that holds an object."""
    content = read_settings(path, json.loads)
    if not isinstance(content, dict):
        fail(f"cannot read {path} as names and values: it holds a {type(content).__name__}")
    return content


def read_optional(path: Path) -> dict[str, Any]:
    """Like `read_mapping`, but a missing file gives an empty dict."""
    return read_mapping(path) if path.is_file() else {}


def stream_log(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of a .jsonl file, ignoring a last line that a crash truncated."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                yield json.loads(line)
            except ValueError:
                if line.endswith(b"\n"):
                    fail(f"{path}, line {number} is not valid JSON; fix or remove that line")


def read_log(path: Path) -> list[dict[str, Any]]:
    return list(stream_log(path))


@contextmanager
def atomic(path: Path) -> Iterator[io.BufferedWriter]:
    """Write a temporary file and rename it, so that a crash or a full disk keeps the old file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{rank()}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except RuntimeError as error:
        # torch.save wraps the OSError in a RuntimeError.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_by_content(content: bytes, folder: Path, suffix: str = "") -> str:
    """Save a row's inline bytes to a file named by their hash, so other code handles only paths."""
    path = (folder / (hashlib.sha256(content).hexdigest()[:32] + suffix)).absolute()
    if not path.exists() or path.stat().st_size != len(content):  # a crash may truncate it
        folder.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".{path.name}.{rank()}.tmp")  # too many files to fsync
        temporary.write_bytes(content)
        temporary.replace(path)
    return str(path)


def jsonable(value: object) -> object:
    """The JSON fallback for a set, a path or any other value that is not serializable."""
    return sorted(value) if isinstance(value, set | frozenset) else str(value)


def json_line(value: Any, indent: int | None = None) -> bytes:
    text = json.dumps(value, ensure_ascii=False, indent=indent, default=jsonable)
    if "NaN" in text or "Infinity" in text:  # JSON has neither, so they become null
        finite = json.loads(text, parse_constant=lambda _name: None)
        text = json.dumps(finite, ensure_ascii=False, indent=indent)

    # Escape the characters that some readers treat as line breaks.
    text = re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)
    return text.encode(errors="backslashreplace") + b"\n"


def write_json(path: Path, *values: Any) -> None:
    """One value to a .json file, or a line for each to a .jsonl file."""
    indent = 2 if path.suffix == ".json" else None
    with atomic(path) as file:
        file.writelines(json_line(value, indent) for value in values)


def update_json(path: Path, **settings: Any) -> None:
    write_json(path, read_optional(path) | settings)


def copy_file(source: Path, target: Path) -> None:
    with atomic(target) as duplicate, source.open("rb") as original:
        shutil.copyfileobj(original, duplicate)


def append_json(path: Path, *values: Any) -> None:
    """Add a line for each value to a .jsonl file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(b"".join(map(json_line, values)))


def fingerprint(path: str | Path) -> int:
    """A cheap checksum of a file's size, head and tail. It is the same for a copy of the file."""
    end = 16384
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            head = file.read(end)
            file.seek(max(len(head), size - end))
            return zlib.crc32(head + file.read(), size % 2**32)
    except OSError:
        return 0


def content_digest(path: str) -> str:
    """A hash of the file's contents. It is cached until the file changes."""
    try:
        status = os.stat(path)
        return digest_once(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError as error:
        raise BadRow(f"cannot read {path}: {error.strerror}") from None


@lru_cache(4096)
def digest_once(path: str, *_state: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest()


def of_each_file(
    measure: Callable[[str], Any], paths: Iterable[str], label: str = "reading file"
) -> dict[str, Any]:
    """Apply `measure` to each distinct path, with the work split across ranks and workers."""
    distinct = list(dict.fromkeys(paths))
    shard = distinct[rank() :: world_size()]
    blocks = [shard[start : start + 256] for start in range(0, len(shard), 256)]

    def measure_block(block: Any) -> list[Any]:
        return [measure(path) for path in block]

    # Workers hide the latency of a network file system. On many small files, threads mostly wait
    # for the GIL, so forked processes are used. Threads may leave the warning filters changed.
    values = []
    with warnings.catch_warnings(), ThreadPoolExecutor(8) as pool, Bar(label, len(shard)) as bar:
        if len(shard) > MANY_FILES and sys.platform == "linux":
            warnings.simplefilter("ignore")  # DataLoader objects to more workers than cores
            results: Iterable[list[Any]] = DataLoader(
                blocks,  # type: ignore[arg-type]
                batch_size=None,
                num_workers=8,
                collate_fn=measure_block,
                multiprocessing_context="fork",
                generator=torch.Generator(),  # or it would draw from the global one
            )
        else:
            results = pool.map(measure_block, blocks)
        for measured in results:
            values += measured
            bar.update(len(measured))
    by_rank = all_gather_object(values)
    return {path: by_rank[i % len(by_rank)][i // len(by_rank)] for i, path in enumerate(distinct)}


@cache
def versions() -> dict[str, str]:
    names = ("torch", "transformers", "peft", "pillow")
    return {name: importlib.metadata.version(name) for name in names}
