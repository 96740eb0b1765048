"""From a path given as --data to its records: which files count, and which split each is of."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from vltune.data import hub, parquet, yolo
from vltune.data.formats import SPLIT_WORDS, Rows, read_file, read_json
from vltune.data.images import VIDEO_TYPES, is_image_name
from vltune.errors import BadRow, fail
from vltune.files import open_text
from vltune.ranks import print0

Record = tuple[str, int, Any, str]  # a file, a row's number, its record, and its split if known

ANNOTATION_TYPES = (".json", ".jsonl", ".csv", ".tsv", ".parquet")
NO_IMAGE = "no image beside the caption"
SPLITS = {  # other names for the three usual ones
    "": "train",
    "training": "train",
    "restval": "train",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "eval": "val",
    "evaluation": "val",
    "testing": "test",
    "holdout": "test",
    "heldout": "test",
}
USUAL_NAMES = ("train", "val", "test", "images", "labels")  # of folders that are no class
COCO_FILE = re.compile(r"(\.coco|instances_\w+)\.json$")
SPLIT_IN_PATH = re.compile(rf"(?<![a-z])({SPLIT_WORDS})(?:s|set|data|mini|images|a|b)?(?![a-z])")


@lru_cache
def split_named(name: str) -> str:
    """The usual name of a split, whatever its case and any stray punctuation."""
    name = re.sub(r"^\W+|\W+$|(?<=h[oe]ld).(?=out)", "", name.lower())
    return SPLITS.get(name, name)


def split_in(path: Path) -> str:
    """The split that a path inside a folder names, if it names one."""
    match = SPLIT_IN_PATH.search(str(path).lower())
    return match[1] if match else ""


def is_media(file: str) -> bool:
    return is_image_name(file) or file.lower().endswith(VIDEO_TYPES)


def is_caption(file: str) -> bool:
    return file.lower().endswith(".txt")


def is_named_parquet(file: str) -> bool:
    return file.lower().endswith(".parquet")


def stem(file: str) -> str:
    return os.path.splitext(file)[0]


# ----------------------------------------------------------------------------- which files are read


def files_under(folder: Path, within: str = "") -> Iterator[str]:
    """The names of all but the hidden ones, in order. A link to a folder is not entered.

    They are strings, as a Path for each of a million images would take a gigabyte.
    """
    for name in sorted(os.listdir(folder / within)):
        file = os.path.join(within, name)
        if name.startswith("."):
            continue
        path = os.path.join(folder, file)
        if not os.path.isdir(path) or os.path.islink(path):
            yield file
        elif not os.path.exists(os.path.join(path, "skipped.jsonl")):  # which marks a run's folder
            yield from files_under(folder, file)


def choose_files(folder: Path, inside: list[str], answered: bool) -> list[str]:
    """The files of a folder that hold its rows: the first of these kinds that it has."""
    annotations = [file for file in inside if file.lower().endswith(ANNOTATION_TYPES)]
    if metadata := [file for file in annotations if Path(file).stem.lower() == "metadata"]:
        return metadata

    media = list(filter(is_media, inside))
    captioned = {stem(file) for file in inside if is_caption(file)}
    paired = captioned.intersection(map(stem, media))
    if paired:
        alone = {file for file in inside if is_caption(file) and stem(file) not in paired}
        return [file for file in inside if is_media(file) or file in alone]

    if shards := list(filter(is_named_parquet, annotations)):
        return shards
    if at_the_top := [file for file in annotations if os.sep not in file]:
        return at_the_top
    if instances := [file for file in annotations if COCO_FILE.search(file)]:
        return instances
    if media and (not answered or has_class_folders(media)):
        return media
    with_answers = "annotation file, x.txt beside x.jpg, or folder for each class"
    fail(f"{folder} holds no {with_answers if answered else 'image'}; give the file itself")


def has_class_folders(files: list[str]) -> bool:
    """Whether images lie in several folders whose names are not just those of splits."""
    names = {os.path.basename(os.path.dirname(file)) for file in files}
    return len({name for name in names if split_named(name) not in USUAL_NAMES}) > 1


def unread_files(folder: Path, inside: list[str], files: list[str]) -> list[str]:
    """The files that may hold rows and are not read. Those that cannot are only mentioned."""
    rows_are_images = any(map(is_media, files))
    read = {file for file in files if not is_media(file)}
    companions = {stem(file) for file in inside if not is_media(file)}  # x.txt or x.json of x.jpg
    companions.intersection_update(stem(file) for file in files if is_media(file))
    unread, unknown = [], []
    for file in inside:
        if is_media(file) or file in read or (is_caption(file) and stem(file) in companions):
            continue
        is_linked_folder = rows_are_images and (folder / file).is_dir()
        may_hold_rows = file.lower().endswith(ANNOTATION_TYPES) and stem(file) not in companions
        if is_linked_folder or may_hold_rows:
            unread.append(file)
        else:
            unknown.append(file)
    if unknown:
        listed = ", ".join(unknown[:5]) + (", ..." if len(unknown) > 5 else "")
        print0(f"{folder}: {len(unknown)} files are neither rows nor images: {listed}")
    return unread


# ------------------------------------------------------------------------------------ their records


def read_sidecar(path: Path, answered: bool) -> Any:
    """The record of an image or video, with the caption that lies beside it."""
    if not is_media(path.name):
        return BadRow(NO_IMAGE)
    record = {"image" if is_image_name(path.name) else "video": str(path.absolute())}
    for caption in (path.with_suffix(".txt"), path.with_suffix(".TXT")):
        if caption.exists():
            with open_text(caption) as file:
                text = file.read()
            if not yolo.LABEL_LINES.fullmatch(text.strip()):
                return record | {"caption": text}
            if answered:
                fail(
                    f"{caption} holds YOLO boxes, not a caption; give the set's data.yaml as --data"
                )
    return BadRow("no .txt caption beside the image") if answered else record


def has_captions(inside: list[str], media: list[str]) -> bool:
    return not {stem(file) for file in inside if is_caption(file)}.isdisjoint(map(stem, media))


def read_class(path: Path, name: str) -> Any:
    """The record of an image or video whose answer is the name of its folder."""
    label = Path(name).parent.name
    if not label or split_named(label) in USUAL_NAMES:
        return BadRow("it is in no class's folder")
    return {"image": str(path.absolute()), "label": label}


def split_of(file: str) -> str:
    """An image's own name says nothing: test_tube.jpg is no test row."""
    if is_media(file) or is_caption(file):
        file = os.path.dirname(file)
    return split_in(Path(file))


def file_records(
    file: Path, chosen: tuple[str, ...], answered: bool, is_wanted: bool = True
) -> Rows:
    """A file's rows. Those of a Parquet file that is not wanted are only counted."""
    if not parquet.is_parquet(file):
        return read_file(file, chosen, answered)
    if is_wanted:
        return read_json(parquet.as_jsonl(file))
    return ((number, None) for number in range(1, parquet.open_parquet(file).metadata.num_rows + 1))


def folder_records(
    path: Path, inside: list[str], chosen: tuple[str, ...], answered: bool, splits: Sequence[str]
) -> Iterator[Record]:
    """Only the first of `splits` that is present is used, so the others' Parquet is not read."""
    files = choose_files(path, inside, answered)
    parquet.require_all_shards(files, path)
    by_class = answered and all(map(is_media, files)) and not has_captions(inside, files)
    present = {split_named(split_of(file)) for file in files if is_named_parquet(file)}
    wanted = next((split for split in map(split_named, splits) if split in present), None)

    for name in files:
        file, split = path / name, split_of(name)
        rows: Rows
        if by_class:
            split = split_in(Path(name).parent.parent)  # a class may be called test tube
            rows = iter([(1, read_class(file, name))])
        elif is_media(name) or is_caption(name):
            rows = iter([(1, read_sidecar(file, answered))])
        else:
            is_wanted = not (split and wanted) or split_named(split) == wanted
            rows = file_records(file, chosen, answered, is_wanted)

        number = 0
        for number, record in rows:
            yield str(file), number, record, split
        if not number:
            yield str(file), 1, BadRow("the file has no rows; remove it"), split

    for name in unread_files(path, inside, files):
        reason = BadRow("this was not read with its folder; give it to --data itself")
        yield str(path / name), 0, reason, split_of(name)


def listed_records(
    path: Path, listed: hub.Splits, chosen: tuple[str, ...], answered: bool, splits: Sequence[str]
) -> Iterator[Record]:
    """A set that says which files are which split. Its names count exactly, before any alias."""
    by_name = [(own, split) for split in splits for own in listed if own == split]
    by_alias = [(own, a) for a in splits for own in listed if split_named(own) == split_named(a)]
    matches = sorted(by_name + by_alias, key=lambda match: splits.index(match[1]))
    wanted = matches[0][0] if matches else None

    for split, names in listed.items():
        if not splits or split == wanted:
            for file, number, record, _ in folder_records(path, names, chosen, answered, ()):
                yield file, number, record, split
            continue
        if wanted and split_named(split) == split_named(wanted):
            split = f"another {split}"
        for name in choose_files(path, names, answered=False):
            rows: Rows = iter([(1, None)])
            if not is_media(name):
                rows = file_records(path / name, chosen, answered, is_wanted=False)
            yield from ((str(path / name), number, None, split) for number, _ in rows)


def read_records(
    address: str, chosen: tuple[str, ...], answered: bool = True, splits: Sequence[str] = ()
) -> Iterator[Record]:
    """The records of a file, a folder or a set on the hub."""
    is_remote = address.startswith("hf://")
    path, listed = hub.download(address) if is_remote else hub.local_splits(Path(address))
    if not path.exists():
        fail(f"{path} does not exist; give a file, a folder or hf://datasets/ORG/NAME")
    if (path / "data.yaml").is_file():
        path = path / "data.yaml"

    if path.suffix.lower() in (".yaml", ".yml"):
        yield from yolo.read_records(path)
    elif listed:
        yield from listed_records(path, listed, chosen, answered, splits)
    elif path.is_dir():
        yield from folder_records(path, list(files_under(path)), chosen, answered, splits)
    elif is_media(path.name):
        yield str(path), 1, read_sidecar(path, answered), ""
    else:
        yield from ((str(path), *row, "") for row in file_records(path, chosen, answered))
