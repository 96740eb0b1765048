"""Parquet files with embedded images. Each is converted once, to JSONL and image files."""

import hashlib
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import filelock
import huggingface_hub.constants
from PIL import Image

from vltune.errors import fail, in_brief, require
from vltune.files import atomic, fingerprint, json_line, write_by_content
from vltune.ranks import print0


def write_embedded(content: bytes, folder: Path, suffix: str = "") -> str:
    """Save an image under its content hash, with an extension that identifies it as an image."""
    with suppress(Exception), Image.open(io.BytesIO(content)) as image:  # errors surface later
        suffix = ".jpg" if image.format in ("JPEG", "MPO") else f".{str(image.format).lower()}"
    return write_by_content(content, folder, suffix[:8])


def extract(value: Any, folder: Path) -> Any:
    """Write embedded images to files, and replace them with their paths."""
    if isinstance(value, list):
        return [extract(item, folder) for item in value]
    if isinstance(value, dict) and value.keys() in ({"bytes"}, {"bytes", "path"}):
        if not value["bytes"]:
            return value.get("path")
        return write_embedded(value["bytes"], folder, Path(value.get("path") or "").suffix)
    if isinstance(value, dict):
        return {key: extract(item, folder) for key, item in value.items()}
    if isinstance(value, bytes):
        return write_embedded(value, folder)
    return value if isinstance(value, str | int | float | None) else str(value)


def damaged(file: Path, error: Exception) -> NoReturn:
    fail(f"cannot read {file} as Parquet ({in_brief(error)}); download or copy it again")


def is_parquet(file: Path) -> bool:
    """Check the file extension, and then the magic bytes."""
    if file.suffix.lower() == ".parquet":
        return True
    with file.open("rb") as opened:
        return opened.read(4) == b"PAR1"


def open_parquet(file: Path) -> Any:
    try:
        return require("pyarrow", "pyarrow.parquet").ParquetFile(
            file, pre_buffer=False, buffer_size=2**20
        )
    except (OSError, ValueError) as error:
        damaged(file, error)


def batches_of(table: Any, file: Path) -> Iterator[list[dict[str, Any]]]:
    try:
        for batch in table.iter_batches(batch_size=64):
            yield batch.to_pylist()
    except (OSError, ValueError) as error:
        damaged(file, error)


def as_typed(value: Any, kind: Any) -> Any:
    """Decode Arrow's JSON values, and restore short floats: 19.99 rather than 19.989999771."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [as_typed(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {key: as_typed(item, kind.field(key).type) for key, item in value.items()}
    if str(kind) in ("float", "halffloat"):
        return float(str(kind.to_pandas_dtype()(value)))
    return value


def with_class_names(value: Any, feature: Any) -> Any:
    """Replace class indices with names wherever the `datasets` feature is a ClassLabel."""
    if isinstance(value, int) and hasattr(feature, "int2str"):
        return feature.int2str(value) if 0 <= value < feature.num_classes else None
    if isinstance(value, list):
        inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
        return [with_class_names(item, inner) for item in value]
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: with_class_names(item, feature.get(key)) for key, item in value.items()}
    return value


def parquet_rows(file: Path, images: Path) -> Iterator[dict[str, Any]]:
    """Yield a file's rows, writing their images to the folder `images`."""
    table = open_parquet(file)
    schema = table.schema_arrow
    features = None
    if b"ClassLabel" in (schema.metadata or {}).get(b"huggingface", b""):
        features = require("datasets").Features.from_arrow_schema(schema)
    for batch in batches_of(table, file):
        for row in batch:
            yield extract(with_class_names(as_typed(row, schema), features), images)


def as_jsonl(file: Path) -> Path:
    """Convert a Parquet file to JSONL once, and keep the result in the Hugging Face cache."""
    cache = Path(huggingface_hub.constants.HF_ASSETS_CACHE, "vltune/tables").absolute()
    identity = (str(file.resolve()), file.stat().st_mtime_ns, fingerprint(file), str(cache))
    folder = cache / hashlib.sha1(repr(identity).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    rows = folder / "rows.jsonl"
    with filelock.FileLock(folder / "lock"):  # one rank converts, and the others wait
        if not rows.exists():
            print0(f"converting {file} into {folder}")
            with atomic(rows) as out:
                out.writelines(map(json_line, parquet_rows(file, folder / "images")))
    return rows


def require_all_shards(names: Iterable[str], folder: Path) -> None:
    """Exit if shards are missing, judging by names such as train-00001-of-00003.parquet."""
    found = Counter[tuple[str, int]]()
    for name in names:
        if match := re.fullmatch(r"(.*)-\d+-of-(\d+)(-\w+)?\.parquet", name):
            found[match[1], int(match[2])] += 1
    for (start, wanted), count in found.items():
        if count < wanted:
            fail(
                f"{wanted - count} of the {wanted} shards of {start} are missing in {folder}; "
                "finish the download, or pass the files that you have to --data"
            )
