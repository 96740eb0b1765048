"""Small utilities shared by the training scripts. Nothing here knows a model or trains one.

In order: options, samples, images, batches, processes, files, logs, scores.
"""

import argparse
import base64
import csv
import gc
import hashlib
import importlib
import importlib.metadata
import inspect
import io
import itertools
import json
import logging
import math
import os
import random
import re
import shlex
import shutil
import signal
import sys
import time
import traceback
import unicodedata
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import lru_cache, partial
from operator import methodcaller
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, NoReturn, TypeVar, get_args, get_origin

import huggingface_hub
import numpy as np
import peft
import safetensors.torch
import sentencepiece
import torch
import torch.distributed as dist
import transformers
import yaml
from PIL import Image, ImageOps
from torch import Tensor, nn
from tqdm import tqdm

FORMAT_VERSION = 1  # of the run folder
MAX_PIXELS, MAX_ROW_CHARS, MAX_TEXT_CHARS = 160_000_000, 64_000_000, 1_000_000
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
IGNORE = -100  # the label of a token that is not supervised

# -------------------------------------------------------------------------------------------------------------- options

Count = Annotated[int, 1, math.inf]  # a number with its range; plain int and float may be anything from 0 up
Fraction = Annotated[float, 0, 1]


@dataclass
class Options:
    """The plumbing. Each script adds its model and its recipe. The remark after a field is its --help."""

    mode: Literal["train", "eval", "ask", "export", "check"] = "train"  # what to do
    config: str | None = None  # YAML or JSON file of these options; flags win
    data: list[str] = field(default_factory=list)  # annotation files or folders
    val_data: list[str] = field(default_factory=list)  # the same, to evaluate on while training
    val_fraction: Fraction = 0.0  # or hold out this share of the images
    split: str | None = None  # the split to read from a --data file that holds several
    val_split: str | None = None  # the split to evaluate on, from --val-data or else from --data
    image_root: str | None = None  # the folder that image paths start from
    columns: list[str] = field(default_factory=list)  # unusual column names, as in: image=photo answer=diagnosis
    shuffle_images: bool = False  # the control: evaluate each row with another row's images
    image: list[str] = field(default_factory=list)  # the images to ask about
    revision: str | None = None  # hub branch, tag or commit of --model
    out: str = "runs"  # the run folder
    init: str | None = None  # start from the weights of this run, or of a peft adapter folder
    resume: bool = False  # go on with the run in --out, or start it if there is none
    seed: int = 0  # of the data order, new weights and dropout
    device: str = "auto"  # any torch device; auto is cuda, else mps, else cpu
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"  # auto is bf16 or else fp16 on a GPU, fp32 on a CPU
    grad_checkpointing: bool = False  # recompute activations to save memory
    compile: bool = False  # torch.compile the layers that train
    workers: int | None = None  # loading processes; 4 on a GPU, none on a CPU
    cache_gb: float = 20.0  # disk space for a frozen tower's features; 0 turns the cache off
    cache_dir: str | None = None  # where to keep them; by default in --out
    share_prefix: bool = True  # compute the common start of rows once
    group_size: Count = 8  # rows of one image that stay together in the shuffle; 1 is a plain row shuffle
    pack_tokens: Count | None = None  # tokens in one forward pass; 4096 on a GPU, about one image on a CPU
    eval_batch_size: Count = 32  # rows per device in evaluation
    log_every: Count = 10  # steps between lines of log.jsonl
    eval_every: int = 500  # steps between evaluations; 0 for only before and after
    save_every: int = 500  # steps between checkpoints; 0 for only at the end
    report_to: list[Literal["tensorboard", "wandb", "none"]] = field(default_factory=list)  # log there too
    profile: bool = False  # write a trace of the first steps to trace.json
    max_new_tokens: int = 128  # longest generated answer; 0 evaluates the loss alone
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # sample among the k likeliest tokens; 0 for all
    top_p: Fraction = 1.0  # sample among the likeliest tokens that add up to p

    recalled: ClassVar[tuple[str, ...]] = ()  # the options that --init takes over from its run


OptionsT = TypeVar("OptionsT", bound=Options)


def fail(message: str) -> NoReturn:
    """End the program on a user's mistake: the cause and the cure, with no traceback."""
    raise SystemExit(f"error: {message}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require(package: str, module: str = "") -> Any:
    """Import an optional package."""
    try:
        return importlib.import_module(module or package)
    except ImportError:
        fail(f'this needs a package that is not installed: pip install {package} (the extra "{package}" of vltune)')


def convert_option(name: str, kind: Any, value: Any) -> Any:
    """Check a value from the command line or a file against the annotation of its field."""
    if type(None) in get_args(kind):
        unset = value is None or (value == "none" and get_args(kind)[0] is not str)
        return None if unset else convert_option(name, get_args(kind)[0], value)
    if get_origin(kind) is list:
        return [convert_option(name, get_args(kind)[0], v) for v in (value if isinstance(value, list) else [value])]
    if get_origin(kind) is Literal or kind is bool:
        choices = {str(choice).lower(): choice for choice in get_args(kind) or (True, False)}
        if str(value).lower() not in choices:
            fail(f"{flag(name)} must be one of {', '.join(choices)}, not {value!r}")
        return choices[str(value).lower()]
    kind, low, high = get_args(kind) or (kind, 0, math.inf)
    with suppress(ValueError, OverflowError):
        converted = kind(str(value))
        if isinstance(value, str | int | float) and (kind is str or low <= converted <= min(high, 2**63 - 1)):
            return converted
    wanted = {str: "text", int: f"a whole number from {low} up"}.get(kind, f"a number from {low} to {high}")
    fail(f"{flag(name)} must be {wanted}, not {value!r}")


@lru_cache
def help_remarks(classes: tuple[type, ...]) -> dict[str, str]:
    source = "".join(map(inspect.getsource, reversed(classes)))
    return dict(re.findall(r"^    (\w+): .*?  # (.*)$", source, re.MULTILINE))


def read_flags(cls: type[Options], argv: Sequence[str] | None, description: str | None) -> dict[str, Any]:
    """The options that the user gave, as flags or in --config."""
    kinds, remarks = {option.name: option.type for option in fields(cls)}, help_remarks(cls.__mro__[:-1])
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.error = lambda message: fail(f"{message}; see --help")  # type: ignore[method-assign]
    for name, default in asdict(cls()).items():
        how: Any = {"nargs": "+", "action": "extend"} if isinstance(default, list) else {}
        how = {"action": argparse.BooleanOptionalAction} if isinstance(default, bool) else how
        choices = "|".join(map(str, get_args(kinds[name]))) + ": " if get_origin(kinds[name]) is Literal else ""
        text = (choices + remarks.get(name, "") + f" [{default}]" * bool(default)).replace("%", "%%")
        parser.add_argument(*dict.fromkeys([flag(name), f"--{name}"]), default=argparse.SUPPRESS, help=text, **how)
    given = vars(parser.parse_args(argv))
    if "config" in given:
        given = {key.replace("-", "_"): value for key, value in read_mapping(Path(given["config"])).items()} | given
    if unknown := sorted(given.keys() - kinds.keys()):
        fail(f"{given['config']} has unknown options: {', '.join(unknown)}; --help lists the known ones")
    return {name: convert_option(name, kinds[name], value) for name, value in given.items()}


def parse_options(cls: type[OptionsT], argv: Sequence[str] | None, description: str | None) -> OptionsT:
    """Flags win over --config, which wins over what --resume or --init recall, which wins over the defaults."""
    given = read_flags(cls, argv, description)
    for name, value in given.items():  # absolute, so that a run can be recalled from any working directory
        if re.fullmatch(r"(val_)?data|image(_root)?|init|\w*model", name) and value:
            paths = [os.path.abspath(p) if os.path.exists(p) else p for p in np.atleast_1d(value).tolist()]
            given[name] = paths if isinstance(value, list) else paths[0]
    out, training = Path(given.get("out", cls.out)), given.get("mode", "train") == "train"
    if training and given.get("resume") and (out / "checkpoint/state.pt").exists():
        saved = read_config(out, cls)
        given = {f.name: saved[f.name] for f in fields(cls) if f.name in saved.keys() - {"device", "workers"}} | given
    elif training:
        unsaved = any("lr" in line for line in read_log(out / "log.jsonl")) and not given.get("resume")
        foreign = (out / "config.json").exists() and not (out / "log.jsonl").exists()
        if unsaved or foreign or (out / "weights").exists() or (out / "checkpoint/state.pt").exists():
            fail(f"{out} already holds a run or a model; choose another --out, or go on with --resume")
    elif given["mode"] == "eval" and "out" not in given and (out / "weights").exists():  # keep that run's own scores
        given["out"] = str(out if given.get("init") == os.path.abspath(out) else out / "eval")
    if given.get("init"):
        given = recall(Path(given["init"]), cls, given) | given
    opts = cls(**given)
    if opts.mode in ("train", "eval", "check") and not opts.data:
        fail("give the annotations as --data FILE_OR_FOLDER; see --help")
    if opts.mode == "export" and out.exists() and (out.is_file() or any(out.iterdir())):
        fail(f"{out} is not empty; give the export a new folder with --out")
    return opts


def read_config(run: Path, cls: type[Options]) -> dict[str, Any]:
    """The options of an earlier run, which the same script must have made."""
    saved = read_mapping(run / "config.json")
    if saved.get("format_version", 0) > FORMAT_VERSION:
        fail(f"{run} was written by a newer vltune; update this one")
    if saved.get("family") != Path(cls.out).name:
        fail(f"{run} is not a run of this script; use train_{saved.get('family', '<its model>')}.py")
    return saved


def recall(init: Path, cls: type[Options], given: dict[str, Any]) -> dict[str, Any]:
    """What --init brings with it: its model, the options that shaped it, and its adapter's sizes, which are fixed."""
    weights = init / "weights" if (init / "weights").is_dir() else init
    has_config = (weights.parent / "config.json").exists()  # a copy of weights/ alone needs --model and the rest
    saved = read_config(weights.parent, cls) if weights.name == "weights" and has_config else {}
    recalled = {name: saved[name] for name in cls.recalled if name in saved}
    if (weights / "adapter_config.json").exists():
        adapter = read_mapping(weights / "adapter_config.json")
        if adapter.get("peft_type") != "LORA":
            fail(f"{init} is not a LoRA adapter; merge it with peft, and give the result as --model")
        lora = {name: value for name, value in saved.items() if name.startswith("lora_")}
        recalled |= lora | {"lora_rank": adapter["r"], "lora_alpha": adapter["lora_alpha"]}
        for name in recalled.keys() & given.keys() - {"lora_dropout"}:
            if name.startswith("lora_") and given[name] != recalled[name]:
                fail(f"the adapter of {init} has {flag(name)} {recalled[name]}; keep that, or export it first")
    return recalled


@contextmanager
def clear_errors(memory_flags: str) -> Iterator[None]:
    """Turn the failures that are no bug (memory, disk, damaged weights, Ctrl-C) into short messages."""
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except (OSError, BadRow) as error:
        full = getattr(error, "errno", None) in (27, 28, 122)  # file too large, no space, over quota
        fail(f"{error}" + "; free some disk space and go on with --resume" * full)
    except safetensors.SafetensorError as error:
        fail(f"a weights file cannot be read or written ({error}); check the free disk space, or fetch it again")
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or re.search("out of mem|allocate mem", str(error)):
            fail(f"out of memory; try {memory_flags}")
        raise
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


# -------------------------------------------------------------------------------------------------------------- samples

COLUMNS = {  # what people call each field, the surest name first
    "image": "images image image_path img file_name filename filepath file_path image_name imgname image_file "
    "img_path image_paths path file image_url url image_id",
    "messages": "messages conversations conversation",
    "question": "question query prompt instruction",
    "answer": "answer answers response completion output label",
    "caption": "caption captions sentences text title description",
    "system": "system system_prompt",
    "history": "history",
    "input": "input",
    "split": "split",
}
ROLES = {"system": "system", "user": "user", "human": "user"} | dict.fromkeys(["assistant", "gpt", "bot"], "assistant")
SPLITS = {"": "train", "training": "train", "restval": "train", "valid": "val", "validation": "val", "dev": "val"}
IMAGE_TYPES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
PATH_IN_TEXT = re.compile(
    r"(?:Picture \d+: ?)?(?:<img>|<\|vision_start\|>)([^<>\n]+\.\w{3,4}|(?:https?|data):[^<>\n]+)"
    r"(?:</img>|<\|vision_end\|>)"
)


class BadRow(ValueError):
    """This row cannot be used; the message says why."""


class Turn(NamedTuple):
    role: str
    content: str  # in a user's turn, each <image> stands for the next image
    loss: bool = True


@dataclass(slots=True)
class Sample:
    images: tuple[str, ...]
    turns: tuple[Turn, ...]  # an optional system turn, then user and assistant in turn
    file: str = ""
    row: int = 0
    answers: tuple[str, ...] = ()  # every accepted last answer, if there are several
    caption: str = ""
    index: int = 0  # its place among the rows that were read
    task: int = 0  # which of the --data or --val-data paths it came from

    @property
    def question(self) -> tuple[object, ...]:
        """Equal for samples that differ only in their last answer."""
        return self.images, self.turns[:-1], self.task

    def as_record(self) -> dict[str, Any]:
        messages = [{k: v for k, v in turn._asdict().items() if v is not True} for turn in self.turns]
        more = {"answers": self.answers, "caption": self.caption != self.turns[-1].content and self.caption}
        return {"images": self.images, "messages": messages} | {key: value for key, value in more.items() if value}


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    with path.open("rb") as file:
        encoding = "utf-16" if file.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        try:
            if encoding != "utf-16" and b"\0" in file.peek(64)[:64]:
                raise UnicodeError
            yield io.TextIOWrapper(file, encoding)
        except UnicodeError:
            fail(f"{path} is not text in the UTF-8 encoding (or UTF-16 with a BOM); save it as UTF-8 CSV or JSON")


def read_mapping(path: Path) -> dict[str, Any]:
    """A JSON or YAML file of settings."""
    try:
        with open_text(path) as file:
            content = json.load(file) if path.suffix == ".json" else yaml.safe_load(file) or {}
        return {str(key): value for key, value in content.items()}
    except (OSError, ValueError, AttributeError, RecursionError, yaml.YAMLError) as error:
        fail(f"cannot read {path} as names and values: {' '.join(str(error).split())}")


@lru_cache
def match_columns(keys: tuple[str, ...], chosen: tuple[str, ...]) -> dict[str, str]:
    """Which key holds which field, whatever its case and spacing. `chosen` is --columns."""
    names = [re.sub(r"[\s_-]+", "_", key.strip(" \t\xa0\ufeff").lower()) for key in keys]
    found: dict[str, str] = {}
    for pair in chosen:
        what, _, name = pair.partition("=")
        if what not in COLUMNS or not name:
            fail(f"--columns takes FIELD=NAME, where FIELD is one of {', '.join(COLUMNS)}; not {pair!r}")
        found.update((what, key) for key in keys if key.strip().lower() == name.strip().lower())
    for what, known in COLUMNS.items():
        name = next((name for name in known.split() if name in names), "")
        if name and not any(pair.startswith(what + "=") for pair in chosen):
            if names.count(name) > 1:
                fail(f"two columns are called {name!r}; rename or remove one")
            found |= {} if keys[names.index(name)] in found.values() else {what: keys[names.index(name)]}
    if any(pair.startswith("answer=") for pair in chosen) and "question" not in found:
        found.pop("caption", None)
    if "file_name" in names and len(keys) == 2 and len(found) == 1:  # an imagefolder's text column may have any name
        found["caption"] = keys[1 - names.index("file_name")]
    return found


def needs_converting(path: Path, kind: str) -> NoReturn:
    tool = os.path.relpath(Path(__file__).with_name("tools") / "convert.py")
    command = ["python", tool, str(path), "--out", f"{path.stem}.converted.jsonl"]
    fail(f"{path} is {kind}; convert it first, and give the result as --data:\n{shlex.join(command)}")


def read_lines(file: io.TextIOWrapper) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARS), ""), 1):
        if len(line) == MAX_ROW_CHARS:
            fail(f"{file.name}, line {number}: over the limit of {MAX_ROW_CHARS:,} characters in a row; shorten it")
        yield line


def read_table(path: Path, chosen: tuple[str, ...]) -> Iterator[tuple[int, Any]]:
    """The header is the first line that names known columns, under whichever separator makes it so."""
    csv.field_size_limit(MAX_ROW_CHARS)
    with open_text(path) as file:
        lines = read_lines(file)
        top = list(itertools.islice(lines, 50))
        for start, separator in itertools.product(range(len(top)), ",\t;|"):
            header = next(csv.reader([top[start]], delimiter=separator, skipinitialspace=True))
            found = match_columns(tuple(header), chosen)
            if len(found) > 1 and found.keys() & {"answer", "caption", "messages"}:
                break
        else:
            first = "".join(top).strip().partition("\n")[0][:200]
            if re.match(r"\S+#\d+\s|.+\.jsonl?(\s+[\d.]+)?$", first):
                needs_converting(path, "a Flickr8k token file or an XComposer list")
            fail(f"{path} starts with {first!r}, and has no known header; try --columns image=NAME caption=NAME")
        rest = itertools.chain(top[start + 1 :], lines)
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        number, named = start + 2, max(i + 1 for i, name in enumerate(header) if name.strip())
        try:
            for cells in reader:
                if len(cells) > len(header) and "".join(cells[named:]).strip() or 0 < len(cells) < named:
                    problem = f"{len(cells)} cells under {named} columns; is a {separator!r} missing or unquoted?"
                    yield from [(number, BadRow(problem))] if "".join(cells).strip() else []
                elif "".join(cells).strip():
                    yield number, dict(zip(header, cells, strict=False))
                number = start + 2 + reader.line_num
        except csv.Error as error:
            fail(f'{path}, line {number}: a quote is left open or not doubled ({error}); write "a ""quoted"" word"')


def unique_keys(pairs: list[tuple[str, Any]]) -> Any:
    record = dict(pairs)
    return record if len(record) == len(pairs) else BadRow("a key is given twice")


def read_json(path: Path) -> Iterator[tuple[int, Any]]:
    """One document or one per line, whatever the file is called. Numbers stay the text they were written as."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False,
                               object_pairs_hook=unique_keys)  # fmt: skip
    with open_text(path) as file:
        whole = path.suffix.lower() == ".json" or file.read(100).lstrip().startswith("[")
        try:
            file.seek(0)
            if whole:
                yield from enumerate(unwrap(path, decoder.decode(file.read())), 1)
                return
        except RecursionError:
            fail(f"{path} is nested too deeply (the limit is about 900 levels); flatten it")
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":  # which means JSONL
                fail(f"{path}, line {error.lineno}, column {error.colno} is not valid JSON: {error.msg}")
        file.seek(0)
        for number, line in enumerate(read_lines(file), 1):
            try:
                yield from [(number, decoder.decode(line.lstrip("\ufeff")))] if line.strip() else []
            except (json.JSONDecodeError, RecursionError) as error:
                yield number, BadRow(f"not one line of valid JSON: {getattr(error, 'msg', 'nested too deeply')}")


def unwrap(path: Path, document: Any) -> list[Any]:
    """The rows of a JSON document: a list, COCO's two tables, a list under one key (Karpathy's), or a single row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if any(isinstance(value, dict) and "annotation" in value for value in document.values()):
        needs_converting(path, "an InternVL meta file")
    tables = {k: v for k, v in document.items() if v and isinstance(v, list) and all(isinstance(r, dict) for r in v)}
    if "annotations" in tables:
        images = {str(image.get("id")): image for image in tables.get("images", [])}
        return [images.get(str(row.get("image_id")), {}) | row for row in tables["annotations"]]
    if len(tables) == 1 and not match_columns(tuple(document), ()).keys() & {"messages", "answer"}:
        return next(iter(tables.values()))
    return [document]


def split_in(path: Path) -> str:
    return "".join(re.findall(r"(?<![a-z])(train|test|val|valid|validation|dev)(?![a-z])", str(path).lower())[:1])


def read_records(path: Path, chosen: tuple[str, ...]) -> Iterator[tuple[str, int, Any, str]]:
    """(file, row, record, the split that the file's place in a folder implies) for a file or a folder."""
    if not path.exists():
        fail(f"{path} does not exist; --data and --val-data take local files or folders")
    files, types = [path], (".json", ".jsonl", ".csv", ".tsv", ".parquet")
    if path.is_dir():
        inside = sorted(p for p in path.rglob("*.*") if not p.name.startswith("."))
        captions = {p.with_suffix("") for p in inside if p.suffix == ".txt"}
        images = [p for p in inside if p.suffix.lower() in IMAGE_TYPES]
        files = (
            [p for p in inside if p.stem == "metadata" and p.suffix in types]
            or (images if any(image.with_suffix("") in captions for image in images) else [])
            or [p for p in inside if p.suffix in types and (p.parent == path or p.suffix == ".parquet")]
            or fail(f"{path} holds no metadata file, annotation file or x.txt beside x.jpg; give the file itself")
        )
    for file in files:
        rows: Iterable[tuple[int, Any]]
        place = file.relative_to(path).parent if file.suffix.lower() in IMAGE_TYPES else file.relative_to(path)
        if file.suffix == ".parquet":
            needs_converting(path, "Parquet")
        elif file.suffix.lower() in IMAGE_TYPES and path.is_dir():
            rows = [(1, BadRow("no .txt caption beside the image"))]
            with suppress(FileNotFoundError), open_text(file.with_suffix(".txt")) as text:
                rows = [(1, {"image": str(file.absolute()), "caption": text.read()})]
        else:
            with open_text(file) as text:
                is_json = "json" in file.suffix.lower() or re.match(r'\s*(\[\s*)?\{\s*"', text.read(100))
            rows = read_json(file) if is_json else read_table(file, chosen)
        name, split = str(file), split_in(place)
        yield from ((name, number, record, split) for number, record in rows)


def image_folders(file: Path, root: str | None) -> list[str]:
    here, sibling = file.absolute().parent, file.stem.rpartition("_")[2]  # COCO: captions_val2017.json, ../val2017
    folders = [here, here / "images", here / "Images", here.parent, here.parent / "images", here.parent / sibling]
    return list(dict.fromkeys(os.path.abspath(f) for f in [root, *folders, Path.cwd()] if f and os.path.isdir(f)))


def find_image(name: str, folders: list[str], out: str, moved: dict[str, str]) -> str:
    """Where an image is. `moved` remembers those found by the tail of their path, as two must not become one."""
    if name.startswith("data:"):  # written out once, so that everything else deals in paths
        content = base64.b64decode(name.partition(",")[2])
        path = Path(out, "images", hashlib.sha256(content).hexdigest()[:32]).absolute()
        if not path.exists():
            with atomic(path) as file:
                file.write(content)
        return str(path)
    if "://" in name[:8] and not name.startswith("file://"):
        raise BadRow(f"{name[:200]} is a URL, and URLs are not fetched; download the image and give its path")
    name = name.removeprefix("file://").replace("\\", "/")
    names = [name] if "." in name[-5:] else [name + suffix for suffix in ("", *IMAGE_TYPES)]
    if name.startswith("/") or name[1:3] == ":/":  # perhaps from another computer, so try its ever shorter tails
        names += [name[slash.end() :] for slash in re.finditer("/", name[:500])]
    for tail, folder in itertools.product(names, folders):
        if os.path.isfile(candidate := tail if tail.startswith("/") else f"{folder}/{tail}"):
            found = os.path.normpath(candidate)
            if len(tail) < len(name) and moved.setdefault(found, name) != name:
                fail(f"{moved[found]} and {name} could both be {found}; correct the paths, or give --image-root")
            return found
    raise BadRow(f"image {name[:200]} not found; looked in {', '.join(folders)} (see --image-root)")


def as_text(value: Any) -> str:
    if isinstance(value, dict):  # how VQA, Karpathy, OpenAI and datasets wrap a string
        value = next((value[key] for key in ("answer", "raw", "url", "path") if key in value), value)
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | None):
        raise BadRow(f"expected text, found a {type(value).__name__}")
    if value and len(value) > MAX_TEXT_CHARS and not value.startswith("data:"):
        raise BadRow(f"too long: over the limit of {MAX_TEXT_CHARS:,} characters in a text")
    return value.encode().decode() if value else ""  # half a surrogate pair raises here and not in the tokenizer


def as_texts(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [text for item in items if item is not None and (text := as_text(item).strip())]


def as_turn(message: Any, images: list[str]) -> Turn:
    """One chat message in any dialect. The paths that its parts name are added to `images`."""
    role = str(message.get("role", message.get("from"))).strip().lower()
    if role not in ROLES:
        raise BadRow(f"unknown role {role[:50]!r}; use system, user and assistant")
    content = next((message[key] for key in ("content", "value", "text") if key in message), "")
    texts, markers = [], 0
    for part in content if isinstance(content, list) else [content]:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type", "image" if "image" in part else "text")
        if kind in ("image", "image_url") and ROLES[role] == "user":
            images += as_texts([part.get(key) for key in ("image", "image_url", "url", "path", "value")])[:1]
            markers += 1
        elif kind != "text":
            raise BadRow(f"a part of type {str(kind)[:50]!r} in a turn of the {role} is not supported")
        texts.append(as_text(part.get("text", part.get("value"))) if kind == "text" else None)
    repeated = markers and sum(len(re.findall("<image>|<IMG_CONTEXT>", text or "")) for text in texts) == markers
    texts = [re.sub("<image>|<IMG_CONTEXT>", "", text) if text and repeated else text for text in texts]
    joined = "".join("<image>" if text is None else text for text in texts)
    if ROLES[role] == "user" and not joined.strip():
        raise BadRow("empty question")
    return Turn(ROLES[role], joined, message.get("loss") is not False and message.get("weight") != "0")


def normalise(record: dict[str, Any], columns: dict[str, str], prompt: str) -> Iterator[Sample]:
    """Every dialect is a chat about some images. A record with several captions gives several samples."""
    row = {what: record[key] for what, key in columns.items() if record[key] is not None}
    images, captions, answers = as_texts(row.get("image")), as_texts(row.get("caption")), []
    if columns.get("image") == "filename" and record.get("filepath"):  # Karpathy's folder
        images = [f"{record['filepath']}/{name}" for name in images]
    if isinstance(row.get("question"), list):  # TRL's prompt and completion
        row["messages"] = row["question"] + row.get("answer", [])
    if "messages" in row:
        named: list[str] = []
        messages = json.loads(row["messages"]) if isinstance(row["messages"], str) else row["messages"]
        chats = [[as_turn(message, named) for message in messages]]
        images, answers = named or images, as_texts(record.get("answers"))
    elif "question" in columns or ("answer" in columns and "caption" not in columns):
        answers = as_texts(row.get("answer"))
        question = "\n".join(as_texts([row.get("question", "") if "question" in columns else prompt, row.get("input")]))
        pairs = [*(row.get("history") or []), (question, max(answers, key=Counter(answers).__getitem__, default=""))]
        chats = [[turn for q, a in pairs for turn in (Turn("user", as_text(q)), Turn("assistant", as_text(a)))]]
        if "question" in columns and not question:
            raise BadRow("empty question")
    elif "caption" in columns and columns.get("answer", "label").lower() == "label":
        chats = [[Turn("user", prompt), Turn("assistant", caption)] for caption in captions or [""]]
    else:
        raise BadRow(f"cannot tell question and answer among {list(record)[:20]}; name them with --columns")
    if not images and "messages" not in row and "question" not in columns:
        raise BadRow(f"no image among {list(record)[:20]}; fill it in, or name its column with --columns image=NAME")
    for turns in chats:
        if row.get("system") and turns and turns[0].role != "system":
            turns.insert(0, Turn("system", as_text(row["system"])))
        sample = make_sample(images, turns)
        if not all(turn.content.strip() for turn in turns if turn.role == "assistant"):
            raise BadRow("empty answer")
        unused = [] if sample.images else [key for key in record if key not in columns.values()]
        if stray := [key for key in unused if str(record[key]).lower().rstrip("']").endswith((*IMAGE_TYPES, ".mp4"))]:
            raise BadRow(f"{stray[0]!r} names a file that would go unseen; for an image, give --columns image=NAME")
        sample.answers = tuple(dict.fromkeys(answers)) if len(set(answers)) > 1 else ()
        sample.caption = turns[-1].content if turns[-1].content in captions else "".join(captions[:1])
        yield sample


def make_sample(images: Sequence[str], turns: list[Turn]) -> Sample:
    """Check the order of the turns, and give each image exactly one <image> in the user's text."""
    first = int(bool(turns) and turns[0].role == "system")
    if [turn.role for turn in turns[first:]] != ["user", "assistant"] * max(1, len(turns) // 2):
        raise BadRow("turns must go user, assistant, user, ... and end with an answer")
    paths, markers = list(images), 0
    for i in range(first, len(turns), 2):
        text = turns[i].content.replace("<ImageHere>", "<image>")
        if not images:
            paths += PATH_IN_TEXT.findall(text)
            text = PATH_IN_TEXT.sub("<image>", text)
        turns[i], markers = Turn("user", text), markers + text.count("<image>")
    if not markers:
        turns[first] = Turn("user", sys.intern("<image>\n" * len(paths) + turns[first].content))
    elif markers != len(paths):
        raise BadRow(f"{markers} <image> markers for {len(paths)} images")
    return Sample(tuple(paths), tuple(turns))


def question(images: Sequence[str], prompt: str) -> Sample:
    """A sample that has no answer yet."""
    return make_sample(images, [Turn("user", prompt), Turn("assistant", "")])


class Skip(NamedTuple):
    file: str
    row: int
    reason: str


def read_samples(path: str, opts: Options, prompt: str, splits: Sequence[str]) -> tuple[list[Sample], list[Skip]]:
    """The usable and the bad rows of the first of `splits` that the file or folder has."""
    good: dict[str, list[Sample]] = defaultdict(list)
    bad: dict[str, list[Skip]] = defaultdict(list)
    chosen, folders = tuple(opts.columns), lru_cache(lambda file: image_folders(Path(file), opts.image_root))
    moved: dict[str, str] = {}
    locate = lru_cache(1024)(lambda name, file: find_image(name, folders(file), opts.out, moved))
    needed, unreadable = {pair.partition("=")[0] for pair in chosen} - {"image"}, []
    announced: set[tuple[str, ...]] = set()
    asks, unasked = False, set()  # an answer alone takes --prompt, unless other rows show that its question is lost
    for file, number, record, split in read_records(Path(path), chosen):
        if not isinstance(record, dict):  # its split is unknown, so it is listed with any
            reason = str(record) if isinstance(record, BadRow) else "the row is not an object with named fields"
            unreadable.append(Skip(file, number, reason))
            continue
        try:
            columns = match_columns(tuple(record), chosen)
            split = as_text(record[columns["split"]]).strip().lower() if "split" in columns else split
            if not needed <= columns.keys():
                raise BadRow(f"--columns names a column that is not among {list(record)[:20]}")
            if tuple(columns.values()) not in announced:
                announced.add(tuple(columns.values()))
                unused = ", ".join(repr(key) for key in record if key not in columns.values()) or "nothing"
                say(f"{file}: {', '.join(f'{k} from {v!r}' for k, v in columns.items())}; ignoring {unused[:200]}")
            asks |= "question" in columns
            if "answer" in columns and not columns.keys() & {"question", "messages", "caption"}:
                unasked.add((file, number))
            for sample in normalise(record, columns, prompt):
                sample.images = tuple(locate(name, file) for name in sample.images)
                sample.file, sample.row = file, number
                good[SPLITS.get(split, split)].append(sample)
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            reason = str(error) if isinstance(error, BadRow) else f"malformed row: {str(error)[:200]}"
            bad[SPLITS.get(split, split)].append(Skip(file, number, reason))
    if not (present := sorted(good.keys() | bad.keys())):
        return [], unreadable or fail(f"{path} has no rows")
    split = next((name for s in splits if (name := SPLITS.get(s.lower(), s.lower())) in present), "")
    if not split:
        fail(f"{path} has no {splits[0]!r} rows, only {', '.join(present[:9])}; choose with --split or --val-split")
    if len(present) > 1:
        say(f"{path}: using the {split} rows, of the splits {', '.join(present[:9])}")
    lost = [Skip(s.file, s.row, "no question") for s in good[split] if asks and (s.file, s.row) in unasked]
    kept = [s for s in good[split] if (s.file, s.row) not in unasked] if lost else good[split]
    return kept, sorted(bad[split] + unreadable + lost)


def load_data(opts: Options, prompt: str, log: "RunLog") -> tuple[list[Sample], list[Sample]]:
    """The rows of --data and the validation rows."""

    def read(paths: list[str], splits: list[str]) -> list[Sample]:
        gc.disable()  # it would go through all the rows so far, again and again
        try:
            parts = [read_samples(path, opts, prompt, splits) for path in paths]
        finally:
            gc.enable()
        samples, skipped = [s for good, _ in parts for s in good], [s for _, bad in parts for s in bad]
        log.skip(skipped, among=len(samples) + len(skipped) if opts.mode == "train" or not samples else 0)
        for index, (task, sample) in enumerate((task, s) for task, (good, _) in enumerate(parts) for s in good):
            sample.index, sample.task = index, task
        return samples

    if opts.image_root and not os.path.isdir(opts.image_root):
        fail(f"--image-root {opts.image_root} is not a folder")
    default = {"train": ["train"], "eval": ["test", "val", "train"]}.get(opts.mode, ["train", "val", "test"])
    data, val = read(opts.data, [opts.split] if opts.split else default), []
    if opts.mode == "train" and (opts.val_data or opts.val_split):
        val = read(opts.val_data or opts.data, [opts.val_split] if opts.val_split else ["val", "test", "train"])
    elif opts.mode == "train" and opts.val_fraction:
        names: list[Any] = list(dict.fromkeys(name for s in data for name in s.images or (s.turns,)))
        held = set(random.Random(opts.seed).sample(names, max(1, round(opts.val_fraction * len(names)))))
        val = [s for s in data if held.intersection(s.images or (s.turns,))]
        data = [s for s in data if not held.intersection(s.images or (s.turns,))]
        if not data:
            fail(f"--val-fraction {opts.val_fraction} leaves no image to train on; lower it, or give --val-data")
    if opts.shuffle_images:
        evaluated = data if opts.mode == "eval" else val
        names = list(dict.fromkeys(name for sample in evaluated for name in sample.images))
        random.Random(opts.seed).shuffle(names)
        other = dict(zip(names, names[1:] + names[:1], strict=True))
        evaluated[:] = [replace(s, images=tuple(other[name] for name in s.images)) for s in evaluated]
    return data, val


# --------------------------------------------------------------------------------------------------------------- images


def open_image(path: str, blend: bool = True) -> Image.Image:
    """An upright RGB image: transparency goes on white, and more than 8 bits are stretched over 0 to 255.

    Without `blend` only wholly transparent pixels turn white. The rest keep their colour, as if alpha were dropped.
    """
    Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS is the limit here
    try:
        with Image.open(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"{file.width} x {file.height} is over the limit of {MAX_PIXELS:,} pixels")
            image = ImageOps.exif_transpose(file)
    except Exception as error:  # each decoder has its own errors
        raise BadRow(f"cannot read image {path}: {error}") from None
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        low, high = (values.min(), values.max()) if values.min() < values.max() else (0, 65535)
        image = Image.fromarray(((values - low) / (high - low) * 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A").point(lambda value: value if blend or not value else 255)
        image = Image.composite(image, Image.new("RGBA", image.size, "white"), alpha)
    return image.convert("RGB")


def resize(image: Image.Image, width: int, height: int) -> Tensor:
    """Bicubic, as all five families have it. Bytes travel to the device four times faster than floats."""
    return torch.from_numpy(np.array(image.resize((width, height), Image.Resampling.BICUBIC))).permute(2, 0, 1)


def standardise(pixels: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    channels = zip(pixels.unbind(-3), mean, std, strict=True)  # (..., 3, height, width)
    return torch.stack([(channel / 255 - m) / s for channel, m, s in channels], -3)


class Picture(NamedTuple):
    """An image on its way into a model: its cached features if there are any, else its pixels."""

    key: str
    tokens: int
    pixels: Tensor | None
    features: Tensor | None


class FeatureCache:
    """A frozen tower's outputs on disk, a file for each image, until the space is used up. Off until opened."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self.tower, self.space = "", 0.0

    def open(self, opts: Options, frozen: Iterable[Tensor], *settings: object) -> None:
        """Entries are named after the frozen weights, the settings and the image's bytes, so none can be stale."""
        if opts.cache_gb:
            digest = hashlib.sha1(repr((settings, opts.dtype, opts.device.split(":")[0], versions())).encode())
            for weight in frozen:
                digest.update(weight.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
            self.folder, self.tower = Path(opts.cache_dir or Path(opts.out, "cache")), digest.hexdigest()
            self.folder.mkdir(parents=True, exist_ok=True)
            used = sum(file.stat().st_size for file in self.folder.glob("*.features"))
            self.space = (opts.cache_gb * 1e9 - used) / world_size()  # each rank fills its share

    def key(self, path: str, *settings: object) -> str:
        try:
            return hashlib.sha1(repr((self.tower, settings)).encode() + Path(path).read_bytes()).hexdigest()
        except OSError as error:
            raise BadRow(f"cannot read image {path}: {error.strerror}") from None

    def get(self, key: str) -> Tensor | None:
        with suppress(OSError):
            content = (self.folder / f"{key}.features").read_bytes() if self.folder else b""
            if content[4:] and content[:4] == zlib.crc32(memoryview(content)[4:]).to_bytes(4, "big"):
                return safetensors.torch.load(content[4:])["features"]
        return None

    def put(self, key: str, features: Tensor) -> None:
        if self.folder and features.nbytes < self.space and features.isfinite().all():
            content = safetensors.torch.save({"features": features.contiguous()})
            self.space -= len(content) + 4
            if self.space >= 0:
                with suppress(OSError):  # a torn entry fails its checksum and is computed again
                    (self.folder / f"{key}.features").write_bytes(zlib.crc32(content).to_bytes(4, "big") + content)

    def features(self, pictures: list[Picture], tower: Callable[..., Iterable[Tensor]], device: str) -> list[Tensor]:
        """The pictures' features: cached, or else from the frozen `tower`, which takes a list of their pixels."""
        found = {p.key: self.get(p.key) if p.features is None else p.features for p in pictures}
        misses = [picture for picture in pictures if found[picture.key] is None]
        size = 1 if device == "cpu" else len(pictures)  # alone, an image gives the same bits in every run
        for some in (misses[i : i + size] for i in range(0, len(misses), size)):
            with torch.no_grad():
                for picture, features in zip(some, tower([p.pixels for p in some]), strict=True):
                    found[picture.key] = features
                    self.put(picture.key, features)
        return [part.to(device, non_blocking=True) for part in found.values() if part is not None]


# -------------------------------------------------------------------------------------------------------------- batches


@dataclass
class Row:
    """A sample as tokens. Ids and labels grow together, so they cannot drift apart. An image's slots hold -1."""

    sample: Sample
    ids: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    positions: np.ndarray | None = None  # (axes, tokens); by default 0, 1, 2, ...
    prompt_length: int = 0  # the tokens before the last answer
    kind: object = None  # it is packed only with rows of the same kind

    def add(self, ids: list[int], supervised: bool = False) -> None:
        self.ids += ids
        self.labels += ids if supervised else [IGNORE] * len(ids)

    def add_picture(self, picture: Picture) -> None:
        self.pictures.append(picture)
        self.add([-1] * picture.tokens)

    def checked(self, max_length: float) -> "Row":
        if len(self.ids) > max_length:
            raise BadRow(f"too long: {len(self.ids)} tokens; raise --max-length ({max_length}) or shrink the images")
        if all(label == IGNORE for label in self.labels[1:]):
            raise BadRow("no supervised token")
        return self

    def prompt(self) -> "Row":
        return replace(self, ids=self.ids[: self.prompt_length], labels=[IGNORE] * self.prompt_length)


class Pack(NamedTuple):
    """Rows merged into one sequence: a tree of tokens, laid out depth first, whose trunk the rows share."""

    ids: Tensor  # (tokens,); -1 - k stands for the k-th of the pictures' feature vectors
    positions: Tensor  # (axes, tokens), as each row would have had them alone
    ends: Tensor  # (tokens,): a token is seen by those from itself up to this index
    sources: Tensor  # (supervised,): the tokens that predict ...
    targets: Tensor  # (supervised,): ... these ids, row after row
    last: Tensor  # (rows,): where each row ends
    counts: list[int]  # supervised tokens in each row
    pictures: list[Picture]
    samples: list[Sample]

    def to(self, device: torch.device | str) -> "Pack":
        return Pack._make(part.to(device, non_blocking=True) if isinstance(part, Tensor) else part for part in self)

    def mask(self) -> Tensor:
        index = torch.arange(len(self.ids), device=self.ids.device)
        return (index[:, None] >= index) & (index[:, None] < self.ends)  # (tokens, tokens): may i see j?

    def fill(self, embeddings: Tensor, features: Tensor) -> Tensor:
        """Put the pictures' features into their slots. Unlike indexing with a mask, this waits for no device."""
        slots = nn.functional.embedding((-1 - self.ids).clamp(min=0), features.to(embeddings.dtype))
        return torch.where(self.ids[:, None] < 0, slots, embeddings)


def number_slots(rows: Sequence[Row]) -> tuple[list[list[int]], list[Picture]]:
    """Number the image slots across rows, so that two slots are equal only if they hold the same vector."""
    pictures = {picture.key: picture for row in rows for picture in row.pictures}
    starts = dict(zip(pictures, itertools.accumulate((p.tokens for p in pictures.values()), initial=1), strict=False))
    slots = [iter([-starts[p.key] - k for p in row.pictures for k in range(p.tokens)]) for row in rows]
    tokens = [[i if i >= 0 else next(own) for i in row.ids] for row, own in zip(rows, slots, strict=True)]
    return tokens, list(pictures.values())


def shared_length(a: list[int], b: list[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def merge_rows(rows: Sequence[Row], share: bool = True) -> Pack:
    """Lay rows out as one tree. A row's path is the place in the pack of each of its tokens."""
    tokens, pictures = number_slots(rows)
    ids: list[int] = []
    positions, paths, path, previous = [], {}, np.arange(0), ids[:]
    ends = np.zeros(sum(map(len, tokens)), dtype=np.int64)
    for r in sorted(range(len(rows)), key=tokens.__getitem__):  # sorted rows branch off the one before
        shared, length, own = shared_length(previous, tokens[r]) * share, len(tokens[r]), rows[r].positions
        paths[r] = path = np.concatenate([path[:shared], len(ids) + np.arange(length - shared)])
        ids += tokens[r][shared:]
        positions.append((np.arange(length)[None] if own is None else own)[:, shared:length])
        ends[path], previous = len(ids), tokens[r]
    labels = [np.array(row.labels[1:], dtype=np.int64) for row in rows]
    sources = np.concatenate([paths[r][:-1][label != IGNORE] for r, label in enumerate(labels)])
    targets = np.concatenate([label[label != IGNORE] for label in labels])
    last = [paths[r][-1] for r in range(len(rows))]
    arrays = ids, np.concatenate(positions, 1), ends[: len(ids)], sources, targets, last
    counts = [int((label != IGNORE).sum()) for label in labels]
    return Pack._make([*(torch.tensor(array) for array in arrays), counts, pictures, [row.sample for row in rows]])


def pack_rows(rows: Sequence[Row], opts: Options, max_rows: int, stretch: int = 1) -> list[Pack]:
    """Fill sequences with consecutive rows up to the token budget, times `stretch`. A longer row runs alone."""
    tokens = number_slots(rows)[0]
    one_image = max(512, max(map(len, tokens), default=0) + 256)
    budget = stretch * (opts.pack_tokens or (one_image if opts.device == "cpu" else 4096))
    groups: list[list[Row]] = []
    size = 0
    for i, row in enumerate(rows):
        size += len(row.ids) - shared_length(tokens[i - 1], tokens[i]) * opts.share_prefix
        if not groups or size > budget or len(groups[-1]) == max_rows or row.kind != rows[i - 1].kind:
            groups.append([])
            size = len(row.ids)
        groups[-1].append(row)
    return [merge_rows(group, opts.share_prefix) for group in groups]


class Batch(NamedTuple):
    """One rank's share of a step, or of an evaluation."""

    packs: list[Any]
    prompts: list[Any]  # to generate from; in evaluation only
    rows: list[Row]
    skipped: list[Skip]


def encode_rows(samples: Iterable[Sample], encode: Callable[[Sample], Row]) -> tuple[list[Row], list[Skip]]:
    rows, skipped = [], []
    for sample in samples:
        try:
            rows.append(encode(sample))
        except BadRow as error:
            skipped.append(Skip(sample.file, sample.row, str(error)))
    return rows, skipped


def collate(samples: list[Sample], encode: Callable[[Sample], Row], opts: Any, training: bool) -> Batch:
    """Encode and pack samples, and in evaluation their distinct questions too."""
    rows, skipped = encode_rows(samples, encode)
    size = opts.batch_size if training else opts.eval_batch_size
    distinct = {row.sample.question: row.prompt() for row in rows if not training and opts.max_new_tokens}
    packs, questions = pack_rows(rows, opts, size), pack_rows([*distinct.values()], opts, size, stretch=2)
    return Batch(packs, questions, rows, skipped)


class Result(NamedTuple):
    sample: Sample
    loss: float  # summed over its supervised tokens
    tokens: int
    prediction: str

    def as_record(self) -> dict[str, Any]:
        prompt, reference = (turn.content for turn in self.sample.turns[-2:])
        texts = {"images": self.sample.images, "prompt": prompt, "reference": reference, "prediction": self.prediction}
        return texts | {"loss": self.loss / self.tokens, "tokens": self.tokens}


def results(pack: Any, losses: Tensor, answers: dict[Any, str]) -> list[Result]:
    """Deal a pack's token losses, and the answers to its questions, out to its samples."""
    rows = zip(pack.samples, losses.cpu().split(pack.counts), strict=True)
    return [Result(sample, own.sum().item(), len(own), answers.get(sample.question, "")) for sample, own in rows]


def group_by_image(samples: Sequence[Sample]) -> list[list[int]]:
    groups = defaultdict(list)
    for index, sample in enumerate(samples):
        groups[sample.images or index].append(index)
    return list(groups.values())


def step_order(samples: Sequence[Sample], opts: Options, rows: int, steps: range) -> Iterator[list[int]]:
    """This rank's samples in each step of `rows` rows. The steps depend on the seed alone, not on the ranks."""
    groups, per_epoch = group_by_image(samples), math.ceil(len(samples) / rows)
    for step in steps:
        epoch, at = divmod(step, per_epoch)
        if step == steps.start or at == 0:
            rng = random.Random(f"{opts.seed} {epoch}")
            mixed = (rng.sample(group, len(group)) if len(group) > 1 else group for group in groups)
            parts = [group[i : i + opts.group_size] for group in mixed for i in range(0, len(group), opts.group_size)]
            rng.shuffle(parts)
            order = list(itertools.chain.from_iterable(parts))
        yield np.array_split(order[at * rows : (at + 1) * rows], world_size())[rank()].tolist()


def eval_order(samples: Sequence[Sample], opts: Options, shuffle: bool = False) -> list[list[int]]:
    """This rank's batches. Every sample is in exactly one batch of one rank."""
    order, size = list(itertools.chain.from_iterable(group_by_image(samples))), opts.eval_batch_size
    order = random.Random(0).sample(order, len(order)) if shuffle else order
    return [order[i : i + size] for i in range(0, len(order), size)][rank() :: world_size()]


def ignore_signals(_worker: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the training process has to finish its step and save first
        signal.signal(number, signal.SIG_IGN)


def load(samples: Any, order: Iterable[list[int]], prepare: Callable[[list[Any]], Any], opts: Options) -> Iterator[Any]:
    """Yield `prepare` of each batch of samples, from worker processes if there are any."""
    try:
        yield from torch.utils.data.DataLoader(
            samples,
            batch_sampler=order,
            collate_fn=prepare,
            num_workers=opts.workers or 0,
            pin_memory=opts.device.startswith("cuda"),
            worker_init_fn=ignore_signals,
            generator=torch.Generator(),  # or the loader would draw from the training's random numbers
        )
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # frees the loader, which stops its workers
        raise


def train_batches(samples: Sequence[Sample], prepare: Any, opts: Options, rows: int, steps: range) -> Iterator[Batch]:
    return load(samples, step_order(samples, opts, rows, steps), partial(prepare, training=True), opts)


def eval_batches(samples: Sequence[Sample], prepare: Any, opts: Options, shuffle: bool = False) -> Iterable[Batch]:
    order = eval_order(samples, opts, shuffle)
    batches = load(samples, order, partial(prepare, training=False), opts)
    return tqdm(batches, "evaluating", len(order), leave=False, disable=rank() > 0, delay=2)


def every(step: int, period: int) -> bool:
    return period > 0 and step % period == 0


def cosine_schedule(step: int, steps: int, warmup: float) -> float:
    """The share of the peak rate at a step, counted from 0: up in a line, then down half a cosine."""
    rising = math.ceil(warmup * steps)
    return (step + 1) / rising if step < rising else (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


def pick_tokens(logits: Tensor, opts: Options) -> Tensor:
    """The next token of each row of (rows, vocabulary) logits."""
    if not opts.temperature:
        return logits.argmax(-1)
    logits, ids = logits.float().topk(min(opts.top_k or logits.shape[-1], logits.shape[-1]))
    chances = ((logits - logits[:, :1]) / opts.temperature).softmax(-1)
    chances = chances * (chances.cumsum(-1) - chances <= opts.top_p)
    return ids.gather(-1, chances.multinomial(1))[:, 0]


class Answers:
    """Collects each row's generated tokens, up to a stop token or the limit."""

    def __init__(self, rows: int, stops: Collection[int], limit: int) -> None:
        self.ids: list[list[int]] = [[] for _ in range(rows)]
        self.open, self.stops, self.limit = [limit > 0] * rows, stops, limit

    def add(self, tokens: Tensor) -> bool:
        """Take one token for each row. Returns whether any row goes on."""
        for row, token in enumerate(tokens.tolist()):
            if self.open[row] and token not in self.stops:
                self.ids[row].append(token)
            self.open[row] &= token not in self.stops and len(self.ids[row]) < self.limit
        return any(self.open)


@contextmanager
def inference(opts: Options) -> Iterator[None]:
    """Evaluation's precision. It runs uncompiled, as a KV cache would make every layer compile again."""
    autocast = torch.autocast(torch.device(opts.device).type, DTYPES[opts.dtype], enabled=opts.dtype != "fp32")
    with torch.no_grad(), autocast, torch.compiler.set_stance("force_eager") if opts.compile else ExitStack():
        yield


# ------------------------------------------------------------------------------------------------------------ processes


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def say(text: str) -> None:
    if rank() == 0:
        tqdm.write(text)


def gather(value: Any) -> list[Any]:
    """Every rank's value, on every rank."""
    values = [value] * world_size()
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def all_reduce(tensor: Tensor) -> Tensor:
    """Sum over the ranks, in place."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def seed(*numbers: int) -> None:
    """Seeding each step from its number means that no random state has to be saved, or can be disturbed."""
    torch.manual_seed(zlib.crc32(repr(numbers).encode()))


def set_up(opts: Options) -> None:
    """Resolve --device, --dtype and --workers, and join the other ranks under torchrun."""
    transformers.logging.set_verbosity_error()  # its loading report is replaced by strict loading
    transformers.logging.disable_progress_bar()
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer that the terminal cannot show must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    if opts.device == "auto" or opts.mode in ("export", "check"):
        best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        opts.device = "cpu" if opts.mode in ("export", "check") else best
    opts.device += f":{os.environ.get('LOCAL_RANK', 0)}" if opts.device == "cuda" else ""
    try:
        device = torch.empty(0, device=opts.device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        fail(f"--device {opts.device} is not available ({str(error).splitlines()[0][:150]}); try --device cpu")
    if device.index is not None and device.type != "mps":
        torch.accelerator.set_device_index(device.index)
    if opts.dtype == "auto" and opts.mode != "export":  # an export keeps the stored type
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        opts.dtype = "fp32" if device.type == "cpu" else "bf16" if native else "fp16"
    if opts.workers is None:
        opts.workers = 4 if device.type == "cuda" else 0
    with suppress(ImportError, ValueError):  # each tensor that a worker hands over takes a file descriptor
        resource = importlib.import_module("resource")
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        if opts.mode not in ("train", "eval"):
            fail(f"--mode {opts.mode} takes one process; run it with python, not torchrun")
        backend = dist.get_default_backend_for_device(device)  # Python objects go by gloo, and wait for no GPU
        dist.init_process_group("gloo" if backend == "gloo" else f"cpu:gloo,{device.type}:{backend}")
        gather(None)  # no rank writes to --out before all have looked at it
    seed(opts.seed)


class StopSignal:
    """Notes Ctrl-C or SIGTERM, for the loop to save and leave. A second Ctrl-C leaves at once."""

    def __init__(self) -> None:
        self.number = 0
        self.before = {number: signal.signal(number, self.note) for number in (signal.SIGINT, signal.SIGTERM)}

    def note(self, number: int, _frame: object) -> None:
        if self.number == number == signal.SIGINT and world_size() == 1:
            raise KeyboardInterrupt
        self.number = number

    def requested(self) -> bool:
        return any(gather(self.number))

    def release(self, step: int) -> None:
        """Call after the last save: puts the earlier handlers back, and exits if any rank was signalled."""
        received = max(gather(self.number))
        for number, handler in self.before.items():
            signal.signal(number, handler)
        if received:
            say(f"stopped and saved after step {step}; go on with --resume")
            raise SystemExit(128 + received)


def flat_gradients(parameters: Sequence[nn.Parameter]) -> Tensor:
    """Make all gradients views of one buffer: one all-reduce, no second copy, and zeros where nothing flowed."""
    buffer = parameters[0].new_zeros(sum(p.numel() for p in parameters))
    for parameter, part in zip(parameters, buffer.split([p.numel() for p in parameters]), strict=True):
        parameter.grad = part.view_as(parameter)
    return buffer


def gather_moments(optimizer: Any) -> dict[int, dict[str, Tensor]]:
    """An optimiser's state by parameter number, on rank 0. Shards come a tensor at a time, and through no GPU."""
    local, moments = getattr(optimizer, "optim", optimizer), {}
    for number, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
        shares = [{name: tensor.cpu() for name, tensor in local.state.get(parameter, {}).items()}] * world_size()
        if local is not optimizer:
            dist.gather_object(shares[0], shares if rank() == 0 else None)
        if rank() == 0 and any(shares):
            moments[number] = max(shares, key=len)
    return moments


def load_moments(optimizer: Any, moments: dict[int, dict[str, Tensor]]) -> None:
    """Give this rank its share. A sharded optimiser's own loader keeps two copies, and its step counts on the CPU."""
    local = getattr(optimizer, "optim", optimizer)
    numbers = {p: number for number, p in enumerate(p for group in optimizer.param_groups for p in group["params"])}
    own = [numbers[parameter] for group in local.param_groups for parameter in group["params"]]
    local.load_state_dict(local.state_dict() | {"state": {i: moments[n] for i, n in enumerate(own) if n in moments}})


def parameter_groups(model: nn.Module, part_of: Callable[[str], str], lr: Any, **rates: float | None) -> list[Any]:
    """Print what trains, and group it by part, each with its `peak` rate. Norms and biases do not decay."""
    groups: dict[tuple[str, bool], dict[str, Any]] = {}
    trained, total = Counter[str](), Counter[str]()
    for name, parameter in model.named_parameters():
        part, packed = part_of(name), getattr(parameter, "quant_state", None)  # 4-bit weights come two to a byte
        total[part] += math.prod((packed or parameter).shape)
        if parameter.requires_grad:
            trained[part] += parameter.numel()
            group: dict[str, Any] = {"params": [], "peak": lr if rates.get(part) is None else rates[part]}
            group |= {} if parameter.ndim > 1 else {"weight_decay": 0.0}
            groups.setdefault((part, parameter.ndim > 1), group)["params"].append(parameter)
    say("trainable parameters: " + "; ".join(f"{part} {trained[part]:,} of {total[part]:,}" for part in total))
    return list(groups.values()) or fail("nothing would train; add --train-projector, or choose another --tune")


# ---------------------------------------------------------------------------------------------------------------- files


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
    except RuntimeError as error:  # torch.save hides the disk's error behind its own
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, *values: Any) -> None:
    """One value to a .json file, or a line for each to a .jsonl file."""
    with atomic(path) as file:
        file.writelines(json_line(value, 2 if path.suffix == ".json" else None) for value in values)


def json_line(value: Any, indent: int | None = None) -> bytes:
    if isinstance(value, dict):  # JSON has no NaN
        value = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in value.items()}
    text = json.dumps(value, ensure_ascii=False, indent=indent, default=sorted)
    return re.sub("[\x85\u2028\u2029]", lambda m: f"\\u{ord(m[0]):04x}", text).encode(errors="backslashreplace") + b"\n"


def model_folder(name: str, revision: str | None = None, weights: bool = False) -> Path:
    """A local folder as it is, or a hub model's files: the small ones, or with `weights` the weights too."""
    folder = Path(name)
    if not folder.is_dir():
        download = partial(huggingface_hub.snapshot_download, name, revision=revision, ignore_patterns="*/*")
        try:
            folder = Path(download(allow_patterns=["*.json", "*.txt", "*.model", "*.py", "*.jinja", "*.md", "LICEN*"]))
            for pattern in ("*.safetensors", "pytorch_model*.bin") if weights else ():
                if any(Path(download(allow_patterns=pattern)).glob(pattern)):
                    break
        except Exception as error:  # the hub client has many
            fail(f"{name} is no folder, and could not be downloaded ({type(error).__name__}); check the name and "
                 "the network, or download it elsewhere and give its folder")  # fmt: skip
    if not (folder / "config.json").is_file():
        cure = "give a run as --init" if (folder / "adapter_config.json").exists() else "give the release's own folder"
        fail(f"{name} has no config.json; {cure}")
    if weights:
        weight_files(folder)
    return folder


def sentence_pieces(file: Path) -> Any:
    try:
        return sentencepiece.SentencePieceProcessor(model_file=str(file))
    except (OSError, RuntimeError):
        fail(f"cannot load the tokenizer {file}; copy it again, and use any sentencepiece but 0.2.2")


def weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{name}.index.json"
        names = [name] if (folder / name).exists() else index.exists() and read_mapping(index)["weight_map"].values()
        files = sorted({folder / Path(name).name for name in names or []})
        if any(file.exists() for file in files):
            for file in files:
                if not file.exists():
                    fail(f"the shard {file} is missing; download or copy the model again")
            return files
    fail(f"{folder} has no weights (model.safetensors, pytorch_model.bin or their shards); download or copy it again")


def read_tensors(*files: Path) -> dict[str, Any]:
    """Tensors that are mapped from their files, not copied. Pickles may hold nothing but data."""
    tensors: dict[str, Any] = {}
    for file in files:
        try:
            mapped = partial(torch.load, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
            tensors |= (safetensors.torch.load_file if file.suffix == ".safetensors" else mapped)(file)
        except Exception as error:  # each format has its own errors
            fail(f"{file} is damaged, or holds more than tensors ({type(error).__name__}); download or copy it again")
    return tensors


def require_match(source: object, missing: Collection[Any], left_over: Collection[Any], wrong: Collection[Any]) -> None:
    """Loading is strict."""
    for problem, names in (("missing", missing), ("left over", left_over), ("of the wrong shape", wrong)):
        if names:
            fail(f"{source} does not fit the model: {len(names)} tensors are {problem}, such as {min(names)}; "
                 "check --model and the options that shape it")  # fmt: skip


def load_pretrained(cls: Any, folder: Path | None, opts: Options, dtype: Any, quantize: str | None = None,
                    keep: Sequence[str] = (), spare: str = "$^", **how: Any) -> Any:  # fmt: skip
    """A strict from_pretrained. `keep` names modules not to quantise; `spare` matches tensors that may go unused."""
    if dtype == "auto":  # as stored, which is not always what the config says
        stored = read_tensors(*weight_files(folder)) if folder else how["state_dict"]
        dtype = max(stored.values(), key=Tensor.numel).dtype
    if quantize:
        linear_class(quantize)  # says so if bitsandbytes is missing
        how["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=quantize == "4bit",
            load_in_8bit=quantize == "8bit",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=list(keep),
        )
    how = {"attn_implementation": "sdpa", "device_map": opts.device, "ignore_mismatched_sizes": True} | how
    model, report = cls.from_pretrained(folder, dtype=dtype, output_loading_info=True, **how)
    left_over = [name for name in report["unexpected_keys"] if not re.search(spare, name)]
    wrong = [name for name, *_ in report["mismatched_keys"]]
    require_match(folder or "the checkpoint", report["missing_keys"], left_over, wrong)
    for module in model.modules() if quantize else ():
        module.support_avx512bf16_for_cpu = False  # or one evaluation repacks 4-bit weights for inference only
    return model


def load_strictly(module: nn.Module, tensors: dict[str, Tensor], source: object) -> None:
    own = module.state_dict()
    wrong = [name for name in own.keys() & tensors.keys() if own[name].shape != tensors[name].shape]
    require_match(source, own.keys() - tensors.keys(), tensors.keys() - own.keys(), wrong)
    module.load_state_dict(tensors)


def load_shards(model: nn.Module, folder: Path, opts: Options, dtype: Any, spare: str) -> None:
    """Fill a model on the meta device, strictly, a shard at a time. Norms and biases are small, and stay in fp32."""
    empty, left_over, wrong = dict(model.named_parameters()), [], []
    for file in weight_files(folder):
        for name, tensor in read_tensors(file).items():
            if name not in empty:
                left_over += [] if re.search(spare, name) else [name]
            elif empty.pop(name).shape != tensor.shape:
                wrong.append(name)
            else:
                kind = torch.float32 if tensor.ndim < 2 else tensor.dtype if dtype == "auto" else dtype
                module, _, own = name.rpartition(".")
                tensor = tensor.to(kind, copy=tensor.ndim < 2)  # or one small tensor keeps its whole shard mapped
                put_weight(model.get_submodule(module), own, tensor, opts.device)
    require_match(folder, empty, left_over, wrong)


def put_weight(module: nn.Module, name: str, tensor: Tensor, device: str) -> None:
    """A bitsandbytes layer has its own kind of parameter, which is quantised on its way to the device."""
    kind = type(getattr(module, name))
    more = {"quant_type": "nf4", "module": module} if kind.__name__ == "Params4bit" else {}
    weight = kind(tensor, requires_grad=False, **more).to(device)
    setattr(module, name, weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, requires_grad=False))


def linear_class(quantize: str | None) -> Callable[..., Any]:
    """nn.Linear, or its 4-bit or 8-bit counterpart."""
    if not quantize:
        return nn.Linear
    layers = require("bitsandbytes").nn
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # 8-bit layers warn at every product
    if quantize == "8bit":
        return partial(layers.Linear8bitLt, has_fp16_weights=False, threshold=6.0)

    def four_bit(*sizes: int, bias: bool = True) -> nn.Module:
        layer = layers.Linear4bit(*sizes, bias=bias, quant_type="nf4")
        layer.support_avx512bf16_for_cpu = False  # or one evaluation repacks the weight for inference only
        return layer

    return four_bit


def part_config(name: str) -> Any:
    """The config of a model that transformers has a class for."""
    folder = model_folder(name)
    if (kind := read_mapping(folder / "config.json").get("model_type")) not in transformers.CONFIG_MAPPING:
        fail(f"{name} is a {kind} model, which needs remote code; choose one that transformers supports")
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def pixel_statistics(folder: Path) -> dict[str, list[float]]:
    file = folder / "preprocessor_config.json"
    pixels = read_mapping(file) if file.exists() else {}
    return {"mean": pixels.get("image_mean", [0.5] * 3), "std": pixels.get("image_std", [0.5] * 3)}


def tower_config(name: str) -> tuple[Any, dict[str, list[float]]]:
    """The config of a --vision-model, and the mean and std of its pixels."""
    config = part_config(name)
    config = getattr(config, "vision_config", config)
    if not re.fullmatch("dinov2.*|vit|(clip|siglip)_vision_model", config.model_type):
        fail(f"--vision-model {name} is a {config.model_type} model; choose a DINOv2, ViT, CLIP or SigLIP")
    return config, pixel_statistics(model_folder(name))


def load_tower(config: Any, folder: Path | None, opts: Options, dtype: Any, **how: Any) -> Any:
    """A vision encoder, less the classifier, pooler or text half that may be stored with it."""
    how |= {"add_pooling_layer": False} if config.model_type == "vit" else {}
    spare = "^(classifier|pooler|text_|visual_projection|logit_)" if folder else "$^"
    kind = getattr(transformers, type(config).__name__.replace("Config", "Model"))
    return load_pretrained(kind, folder, opts, dtype, spare=spare, config=config, **how)


def run_tower(tower: Any, pixels: Tensor) -> Tensor:
    """A vision encoder's last hidden states, (images, tokens, width), at any image size."""
    asks = "interpolate_pos_encoding" in inspect.signature(tower.forward).parameters  # the others do it unasked
    return tower(pixels.to(tower.dtype), **{"interpolate_pos_encoding": True} if asks else {}).last_hidden_state


def read_run(init: str | None, **changes: Any) -> tuple[dict[str, Any], Any]:
    """The tensors of a run or a peft folder under the model's own names; and its adapter's config, with `changes`."""
    if not init:
        return {}, None
    folder = Path(init, "weights") if Path(init, "weights").is_dir() else Path(init)
    names = ["adapter_model.safetensors", "adapter_model.bin", "trained.safetensors"]
    file = next((file for file in [folder, *(folder / name for name in names)] if file.is_file()), None)
    tensors = read_tensors(file or fail(f"--init {init} holds no trained weights; a whole model goes in --model"))
    tensors = {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()}
    if (folder / "tensors.json").exists():
        require_match(folder, read_mapping(folder / "tensors.json").keys() - tensors.keys(), [], [])
    if not (folder / "adapter_config.json").exists():
        return tensors, None
    adapter = peft.LoraConfig.from_pretrained(str(folder))
    vars(adapter).update(changes, modules_to_save=None, inference_mode=False)  # whole modules are restored in place
    return tensors, adapter


def match_layers(model: nn.Module, within: str, targets: Sequence[str]) -> str:
    """A pattern for peft: the linear layers with these short names, or all, whose full name starts like `within`."""
    linear = [name for name, module in model.named_modules() if re.search("Linear|Conv1D", type(module).__name__)]
    layers = [name for name in linear if re.match(within, name)]
    known = list(dict.fromkeys(name.rpartition(".")[2] for name in layers))
    for target in targets:
        if not any(name.endswith(f".{target}") for name in layers):
            fail(f"--lora-targets: the language model has no layer {target!r}; it has {' '.join(known)}")
    return rf"{within}(.*\.)?({'|'.join(map(re.escape, targets or known))})"


def merge_adapters(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "lora_A"):
            module.merge()  # type: ignore[operator]


def named_weights(model: nn.Module, tied: bool = False) -> dict[str, nn.Parameter]:
    """Parameters by the names they are saved under: without the words that peft's wrappers put in."""
    parameters = model.named_parameters(remove_duplicate=not tied)
    return {re.sub(r"\.(default|base_layer)(?=\.)", "", name): parameter for name, parameter in parameters}


def restore(model: nn.Module, tensors: dict[str, Tensor], source: object) -> dict[str, nn.Parameter]:
    """Put trained tensors into a model. Returns all that trains or has trained, which is kept in fp32."""
    weights = named_weights(model)
    adapter = {name for name in weights if ".lora_" in name} if any(".lora_" in name for name in tensors) else set()
    fits = [n for n, p in weights.items() if n in tensors and p.shape == tensors[n].shape and p.is_floating_point()]
    require_match(source, adapter - tensors.keys(), tensors.keys() - weights.keys(), tensors.keys() - fits)
    tuned = {name: weight for name, weight in weights.items() if weight.requires_grad or name in tensors}
    for name, weight in tuned.items():
        weight.data = tensors.get(name, weight.data).to(weight.device, torch.float32, copy=True).contiguous()
    return tuned


def save_run(opts: Options, tuned: dict[str, nn.Parameter], adapter: Any, state: dict[str, Any]) -> None:
    """Write checkpoint/, then weights/. With an `adapter` config, weights/ is also a peft adapter folder."""
    tensors, folder = {name: weight.detach().cpu() for name, weight in tuned.items()}, Path(opts.out, "weights")
    with atomic(Path(opts.out, "checkpoint/state.pt")) as file:
        torch.save(state | {"weights": tensors}, file)
    write_json(folder / "tensors.json", {name: list(tensor.shape) for name, tensor in tensors.items()})
    if adapter:
        whole = sorted({name.rpartition(".")[0] for name in tensors if ".lora_" not in name})
        write_json(folder / "adapter_config.json", adapter.to_dict() | {"modules_to_save": whole or None})
        tensors = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    with atomic(folder / ("adapter_model.safetensors" if adapter else "trained.safetensors")) as file:
        file.write(safetensors.torch.save(tensors, {"format": "pt"}))


@lru_cache
def versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in ("torch", "transformers", "peft", "pillow")}


def open_run(opts: Options, samples: Sequence[Sample], rows: int) -> dict[str, Any]:
    """The checkpoint to resume from, if any, after checking that it is of the same data and recipe."""
    digest = hashlib.sha1()
    for sample in samples:
        digest.update(repr(([os.path.basename(name) for name in sample.images], sample.turns, sample.caption)).encode())
    now = asdict(opts) | {"rows_per_step": rows, "data_digest": digest.hexdigest()[:12]}
    now |= {"family": Path(type(opts).out).name, "format_version": FORMAT_VERSION, "versions": versions()}
    if not (opts.resume and Path(opts.out, "checkpoint/state.pt").exists()):
        return {"config": now}
    before = read_config(Path(opts.out), type(opts))
    free = asdict(Options()).keys() - {"seed", "dtype", "group_size", "revision", "init"}
    free |= {"batch_size", "grad_accum", "versions", "format_version"}
    labels = {"rows_per_step": "--batch-size x --grad-accum x ranks", "data_digest": "the digest of the --data rows"}
    changed = [name for name in now if name not in free and before.get(name, now[name]) != now[name]]
    if changed:
        what = "; ".join(f"{labels.get(name, flag(name))} was {before[name]} and is {now[name]}" for name in changed)
        fail(f"cannot resume {opts.out}: {what}.\nUndo that, or train on from it with --init and a new --out")
    return read_tensors(Path(opts.out, "checkpoint/state.pt")) | {"config": now}


@contextmanager
def staged(out: str) -> Iterator[Path]:
    """A folder to export into, which takes the name `out` only once it is whole."""
    folder = Path(os.path.abspath(out) + f".partial-{os.getpid()}")
    folder.mkdir(parents=True)
    try:
        yield folder
        folder.replace(os.path.abspath(out))
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    say(f"exported to {out}")


def write_release(opts: Any, tensors: dict[str, Any], added: Iterable[str] = (), **settings: Any) -> None:
    """Copy --model to --out, with these tensors for its own and the `added` ones. `settings` go in config.json."""
    source = model_folder(opts.model, opts.revision)
    dtype, files, places, size = DTYPES.get(opts.dtype), weight_files(source), dict[str, str](), 0
    with staged(opts.out) as out:
        for file in source.iterdir():
            if file.is_file() and not re.search(r"\.(safetensors|bin|pth?|h5|msgpack|index\.json)$", file.name):
                shutil.copyfile(file, out / file.name)
        for file in files:
            stored = read_tensors(file)
            new = [name for name in added if file == files[-1] and name not in places | stored]
            stored |= dict.fromkeys(new, max(stored.values(), key=Tensor.numel))  # whose type they take
            kinds = {name: dtype if dtype and old.is_floating_point() else old.dtype for name, old in stored.items()}
            shard = {n: tensors.get(n, old).detach().to(kinds[n], copy=True).contiguous() for n, old in stored.items()}
            save: Any = partial(safetensors.torch.save_file, metadata={"format": "pt"})
            (save if file.suffix == ".safetensors" else torch.save)(shard, out / file.name)
            places, size = places | dict.fromkeys(shard, file.name), size + sum(t.nbytes for t in shard.values())
        if (whole := re.sub(r"-\d+-of-\d+", "", files[0].name)) != files[0].name:
            write_json(out / f"{whole}.index.json", {"metadata": {"total_size": size}, "weight_map": places})
        if settings or dtype:
            text = json.dumps(read_mapping(source / "config.json") | settings, indent=2)
            stored_type = rf'\1"{str(dtype).removeprefix("torch.")}"' if dtype else r"\g<0>"
            (out / "config.json").write_text(re.sub(r'("(?:torch_)?dtype": )"\w+"', stored_type, text))


# ----------------------------------------------------------------------------------------------------------------- logs


def read_log(path: Path) -> list[dict[str, Any]]:
    """The lines of a .jsonl file in a run folder, less a last one that a crash cut short."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def peak_memory_gb(device: str) -> float:
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated() / 1e9
    if sys.platform == "win32":
        return math.nan
    unit = 1 if sys.platform == "darwin" else 1024
    return importlib.import_module("resource").getrusage(0).ru_maxrss * unit / 1e9


class RunLog(ExitStack):
    """The screen and the run folder's text files. Every rank keeps count; rank 0 writes."""

    def __init__(self, opts: Options) -> None:
        super().__init__()
        self.opts, self.out = opts, Path(opts.out)
        self.skipped: dict[Skip, None] = {}
        self.writers: list[Callable[[dict[str, Any], int], object]] = []
        if (self.out / "checkpoint").exists():  # a run's own list is added to, never replaced
            self.skipped = {Skip(**line): None for line in read_log(self.out / "skipped.jsonl")}

    def skip(self, skipped: Sequence[Skip], among: int = 0) -> None:
        """Record bad rows, and stop if they are most of `among` rows."""
        new = [skip for skip in skipped if skip not in self.skipped]
        self.skipped |= dict.fromkeys(new)
        path, first = self.out / "skipped.jsonl", "".join("{}, row {}: {}".format(*s) for s in (new or skipped)[:1])
        if rank() == 0 and (new or not skipped):
            write_json(path, *(skip._asdict() for skip in self.skipped))
        if among and len(skipped) > among / 2:
            fail(f"{len(skipped)} of {among} rows are unusable, and listed in {path}. For one:\n{first}")
        if new:
            say(f"skipped {len(self.skipped)} rows so far, listed in {path}; for one, {first}")

    def start(self, config: dict[str, Any], step: int, steps: int, rows: int) -> None:
        """Begin or resume at a step. Lines logged after the checkpoint are dropped, as those steps will run again."""
        self.per_epoch = math.ceil(rows / config["rows_per_step"])
        self.enough = min(rows, 200, steps * config["rows_per_step"])  # rows to see before judging that most are bad
        self.totals, self.bad, self.failures = Counter[str](), list[Skip](), 0
        self.bar = self.enter_context(tqdm(total=steps, initial=step, unit="step", disable=rank() > 0))
        self.mark, self.profiler = (time.perf_counter(), Counter[str]()), None
        if rank() > 0:
            return
        path = self.out / "log.jsonl"
        lines = read_log(path) if step else []
        write_json(path, *(line for line in lines if line["step"] < step or line["step"] == step and "lr" in line))
        write_json(self.out / "config.json", config)
        if "tensorboard" in self.opts.report_to:
            writer = require("tensorboard", "torch.utils.tensorboard").SummaryWriter
            board = self.enter_context(writer(self.out / "tensorboard", purge_step=step + 1 if step else None))
            self.writers.append(lambda values, at: [board.add_scalar(k, v, at) for k, v in values.items()])
        if "wandb" in self.opts.report_to:
            run = require("wandb").init(project="vltune", name=self.out.name, dir=self.out, config=config)
            self.writers.append(self.enter_context(run).log)
        if self.opts.profile and step < steps:
            schedule = torch.profiler.schedule(wait=0, warmup=int(steps - step > 1), active=3, repeat=1)
            trace = methodcaller("export_chrome_trace", str(self.out / "trace.json"))
            self.profiler = self.enter_context(torch.profiler.profile(schedule=schedule, on_trace_ready=trace))

    def count(self, batch: Batch) -> int:
        """Add up a step's rows over all ranks. Returns its number of supervised tokens."""
        tokens, supervised = sum(len(row.ids) for row in batch.rows), sum(sum(pack.counts) for pack in batch.packs)
        shares = gather((Counter(rows=len(batch.rows), tokens=tokens, supervised=supervised), batch.skipped))
        step, skipped = sum((counts for counts, _ in shares), Counter[str]()), [s for _, bad in shares for s in bad]
        self.totals, self.bad = self.totals + step, self.bad + skipped
        seen = self.totals["rows"] + len(self.bad)
        if skipped or len(self.bad) > seen / 2:
            self.skip(self.bad, seen if seen >= self.enough else 0)
        return step["supervised"]

    def step(self, step: int, **values: Any) -> None:
        """Note a finished step. One whose loss or gradient is not finite was skipped, and a run of those is fatal."""
        loss = values["loss"] or 0.0  # None if the step had no usable row
        self.failures = 0 if math.isfinite(loss + values["grad_norm"]) else self.failures + 1
        if self.failures:
            say(f"step {step} skipped: its loss or gradient is not finite")
        seconds, done = time.perf_counter() - self.mark[0], self.totals - self.mark[1]
        values |= {"samples_per_s": done["rows"] / seconds, "tokens_per_s": done["tokens"] / seconds}
        if step % self.opts.log_every == 0 or step in (1, self.bar.total):
            self.write(step, epoch=step / self.per_epoch, **values, peak_memory_gb=peak_memory_gb(self.opts.device))
            self.mark = time.perf_counter(), self.totals
        self.bar.set_postfix_str(f"loss {loss:.3f}, {values['samples_per_s']:.1f} samples/s", refresh=False)
        self.bar.update()
        if self.profiler:
            self.profiler.step()
        if self.failures >= (20 if self.opts.dtype == "fp16" else 5):  # fp16 takes a few tries to find its scale
            fail(f"{self.failures} steps in a row were not finite (NaN); lower --lr, or use --dtype bf16 or fp32")

    def write(self, step: int, **values: Any) -> None:
        if rank() == 0:
            with (self.out / "log.jsonl").open("ab") as file:
                file.write(json_line({"step": step} | values))
            for writer in self.writers:
                writer({name: value for name, value in values.items() if isinstance(value, int | float)}, step)

    def evaluation(self, step: int | None, results: list[Result], skipped: list[Skip], **more: float) -> list[Result]:
        """Score every rank's results and return them; write the metrics and predictions, and show a few."""
        shares = gather((results, skipped))
        results = sorted((result for share, _ in shares for result in share), key=lambda result: result.sample.index)
        skipped = [skip for _, share in shares for skip in share]
        self.skip(skipped, among=0 if results else len(skipped))
        metrics, lines = summarise(results, self.opts) | more, [result.as_record() for result in results]
        say(f"{len(lines)} rows evaluated: " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
        for line in lines[:: math.ceil(len(lines) / 3)] if self.opts.max_new_tokens else []:
            say(f"  {line['prompt'][-80:]!r} -> {line['prediction'][:120]!r}, reference {line['reference'][:120]!r}")
        if step is None:
            say(f"metrics.json and predictions.jsonl are in {self.out}")
        if rank() == 0:
            write_json(self.out / "predictions.jsonl", *lines)
            write_json(self.out / "metrics.json", metrics)
        if step is not None:
            self.write(step, **{f"val_{name}": value for name, value in metrics.items()})
            self.mark = time.perf_counter(), self.totals  # speeds are of training alone
        return results


def check(samples: Sequence[Sample], encode: Callable[[Sample], Row], decode: Callable[..., str], log: RunLog) -> None:
    """--mode check: open and tokenise every row, write the usable ones, and show the first."""
    usable, lengths, bad = [], [], list[Skip]()
    for sample in tqdm(samples, unit="row", desc="checking"):
        rows, skipped = encode_rows([sample], encode)
        usable += [row.sample for row in rows]
        bad += skipped
        lengths += [len(row.ids) for row in rows]
    log.skip(bad, among=0 if usable else len(bad))
    path = log.out / "samples.jsonl"
    is_input = path.exists() and any(map(path.samefile, {sample.file for sample in samples}))
    if not is_input:
        with atomic(path) as file:
            file.writelines(json_line(sample.as_record()) for sample in usable)
    where = f"{path} is the input, and is left as it was" if is_input else f"they are in {path}"
    say(f"{len(usable)} usable rows of {min(lengths)} to {max(lengths)} tokens; {where}")
    reasons = Counter(re.sub(r"\S*[\d/.]\S*", "_", re.split("[:;]", skip.reason)[0]) for skip in log.skipped)
    say(f"{len(log.skipped)} skipped" + "".join(f"\n  {count} x {why}" for why, count in reasons.most_common(10)))
    row, shown = encode(usable[0]), "The first row, with its supervised tokens in [[ ]]:\n"
    runs = itertools.groupby(zip(row.ids, row.labels, strict=True), lambda pair: (pair[0] < 0, pair[1] != IGNORE))
    for (image, supervised), run in runs:
        ids = [token for token, _ in run]
        shown += f"<{len(ids)} image tokens>" if image else f"[[{decode(ids)}]]" if supervised else decode(ids)
    say(shown)


# --------------------------------------------------------------------------------------------------------------- scores

UNSPACED = re.compile("([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff])")


def words(text: str) -> list[str]:
    """Runs of letters and digits in any script, or single characters in scripts that are written without spaces."""
    text = unicodedata.normalize("NFC", text).lower()
    kept = "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text)
    return UNSPACED.sub(r" \1 ", kept).split() or list("".join(text.split()))


def plain(text: str) -> str:
    """What has to be equal in an exact match: the text up to case, spacing and a final full stop."""
    return " ".join(text.lower().split()).rstrip(".。 ")


def longest_common_subsequence(a: list[str], b: list[str]) -> int:
    above = [0] * (len(b) + 1)
    for word in a:
        line = [0]
        for j, other in enumerate(b):
            line.append(above[j] + 1 if word == other else max(above[j + 1], line[j]))
        above = line
    return above[-1]


def score(prediction: str, references: Sequence[str]) -> dict[str, float]:
    """ROUGE F1 without stemming, and exact match, each against the reference that suits it best."""
    best, ours = dict.fromkeys(["rouge1", "rouge2", "rougeL", "exact_match"], 0.0), words(prediction)
    for reference in references:
        theirs = words(reference)
        found = {"rougeL": 2 * longest_common_subsequence(ours, theirs) / max(1, len(ours) + len(theirs))}
        for n in (1, 2):
            a, b = (Counter(tuple(w[i : i + n]) for i in range(len(w) - n + 1)) for w in (ours, theirs))
            found[f"rouge{n}"] = 2 * (a & b).total() / max(1, a.total() + b.total())
        found["exact_match"] = float(plain(prediction) == plain(reference))
        best = {name: max(value, found[name]) for name, value in best.items()}
    return best


def summarise(results: Sequence[Result], opts: Options) -> dict[str, float]:
    """The loss over all tokens, and the mean of each score if answers were generated."""
    scores = [score(r.prediction, r.sample.answers or [r.sample.turns[-1].content]) for r in results]
    means = {name: sum(row[name] for row in scores) / len(scores) for name in scores[0] if opts.max_new_tokens}
    return {"loss": sum(result.loss for result in results) / sum(result.tokens for result in results)} | means
