"""Text and JSON files, written so that they survive a crash."""

import hashlib
import importlib.metadata
import io
import json
import math
import os
import re
import shutil
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from vltune.errors import BadRow, fail
from vltune.progress import Bar
from vltune.ranks import all_gather_object, rank, world_size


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
    """YAML whose values stay the text they were typed as: `No` is no boolean, `010` not octal."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [(tag, rule) for tag, rule in rules if tag.endswith((":null", ":merge"))]
        for start, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: Any) -> Any:
        """A few lines of aliases to aliases can stand for more values than memory holds."""

        @cache
        def size(own: Any) -> int:
            if isinstance(own, yaml.ScalarNode):
                return 1 + len(own.value)
            parts = own.value if isinstance(own, yaml.SequenceNode) else chain(*own.value)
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
    """A YAML or JSON file. Unless `parse` says otherwise, its values stay as they were typed."""
    try:
        with open_text(path) as file:
            text = file.read()
        if path.suffix.lower() == ".json":
            text = text.replace("\t", " ")  # apart from tabs, JSON is YAML
        return parse(text) if parse else yaml.load(text, TextLoader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        fail(f"cannot read {path} as names and values: {' '.join(str(error).split())}")


def read_mapping(path: Path) -> dict[str, Any]:
    """A JSON file of names and values."""
    content = read_settings(path, json.loads)
    if not isinstance(content, dict):
        fail(f"cannot read {path} as names and values: it holds a {type(content).__name__}")
    return content


def read_optional(path: Path) -> dict[str, Any]:
    """The same, for a file that need not exist."""
    return read_mapping(path) if path.is_file() else {}


def stream_log(path: Path) -> Iterator[dict[str, Any]]:
    """The lines of a .jsonl file in a run folder, less a last one that a crash cut short."""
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
                    fail(f"{path}, line {number} is not valid JSON; mend or remove that line")


def read_log(path: Path) -> list[dict[str, Any]]:
    return list(stream_log(path))


@contextmanager
def atomic(path: Path) -> Iterator[io.BufferedWriter]:
    """Write beside `path`, then rename: a crash or a full disk leaves the earlier file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{rank()}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except RuntimeError as error:
        # torch.save hides the disk's error behind its own.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_by_content(content: bytes, folder: Path, suffix: str = "") -> str:
    """Write what a row holds inline, so that all else deals in paths. Equal bytes are one file."""
    path = (folder / (hashlib.sha256(content).hexdigest()[:32] + suffix)).absolute()
    if not path.exists() or path.stat().st_size != len(content):  # a crash may have torn it
        folder.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".{path.name}.{rank()}.tmp")  # a set has too many to fsync
        temporary.write_bytes(content)
        temporary.replace(path)
    return str(path)


def jsonable(value: object) -> object:
    """What to write for a set, a path or any other value that JSON has no form for."""
    return sorted(value) if isinstance(value, set | frozenset) else str(value)


def json_line(value: Any, indent: int | None = None) -> bytes:
    if isinstance(value, dict):
        value = dict(value)
        for key, item in value.items():
            if isinstance(item, float) and not math.isfinite(item):
                value[key] = None  # JSON has no NaN
    text = json.dumps(value, ensure_ascii=False, indent=indent, default=jsonable)

    # Some readers end a line at these characters.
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
    """A checksum of a file's size and its two ends: cheap, and the same for a copy of the file."""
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
    """Equal for files with equal bytes. A file is read again only if it has changed."""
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
    """Measure many files, with the work shared among ranks and threads."""
    distinct = list(dict.fromkeys(paths))
    own = distinct[rank() :: world_size()]
    blocks = [own[start : start + 256] for start in range(0, len(own), 256)]
    values = []

    # A network file system is slow to open a file.
    with ThreadPoolExecutor(8) as pool, Bar(label, len(own)) as bar:
        for measured in pool.map(lambda block: [measure(path) for path in block], blocks):
            values += measured
            bar.update(len(measured))
    by_rank = all_gather_object(values)
    return {path: by_rank[i % len(by_rank)][i // len(by_rank)] for i, path in enumerate(distinct)}


@cache
def versions() -> dict[str, str]:
    names = ("torch", "transformers", "peft", "pillow")
    return {name: importlib.metadata.version(name) for name in names}
