"""The options that all scripts share, and how flags and config files become values."""

import argparse
import copy
import inspect
import math
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from pathlib import Path
from types import NoneType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    Self,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
)

import torch
import yaml

from vltune.errors import fail
from vltune.files import open_text

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# Numbers with their ranges. A plain int or float may be any finite number.
Count = Annotated[int, 1, math.inf]
Whole = Annotated[int, 0, math.inf]
Amount = Annotated[float, 0, math.inf]
Fraction = Annotated[float, 0, 1]

Mode = Literal["train", "eval", "predict", "ask", "export", "check"]
BoxFormat = Literal["xyxy", "xywh", "cxcywh"]
Dashboard = Literal["tensorboard", "wandb", "none"]


@dataclass
class Options:
    """Each script adds its model and its recipe. The remark after a field is its --help."""

    mode: Mode = "train"  # what to do
    config: str | None = None  # YAML or JSON file of these options; flags win
    data: list[str] = field(default_factory=list)  # files, folders or hf://datasets/ORG/NAME
    split: str | None = None  # the split to read from a --data file that holds several
    image_root: str | None = None  # the folder that image paths start from
    columns: list[str] = field(default_factory=list)  # unusual names, as in: image=photo
    box_format: BoxFormat | None = None  # of boxes in a file that does not say
    check_coordinates: bool = True  # stop if typed ones seem not to be in the model's scale
    answers_locate: bool = False  # take bare numbers in answers for boxes; by default as rows do
    system: str | None = None  # the system prompt of rows that have none
    prompt_needed: bool = False  # refuse an image without a question; by default if rows ask many
    image: list[str] = field(default_factory=list)  # the images to ask about

    revision: str | None = None  # hub branch, tag or commit of --model
    out: str = "runs"  # the run folder
    init: str | None = None  # start from the weights of this run, or of a peft adapter folder
    resume: bool = False  # go on with the run in --out, or start it if there is none
    seed: Whole = 0  # of the data order, new weights, dropout and sampling

    val_data: list[str] = field(default_factory=list)  # like --data, to evaluate on while training
    val_split: str | None = None  # the split to evaluate on, from --val-data or else from --data
    # or hold out this share of the images; by default the data's validation split, or else 0.05
    val_fraction: Fraction | None = None
    val_rows: Count | None = None  # while training, evaluate on a fixed sample of this size
    eval_every: Whole = 500  # steps between evaluations; 0 for only before and after
    eval_batch_size: Count = 32  # rows that are prepared together, and on a CPU answered together
    shuffle_images: bool = False  # the control: evaluate each row with another row's images
    metrics: list[str] = field(default_factory=list)  # cider bleu4 vqa anls relaxed json iou map
    best: str | None = None  # keep the weights that score best on this metric in OUT/best
    patience: Count | None = None  # stop after this many evaluations without a gain

    # answer with the likeliest of these; in validation by default the data's classes, or `none`
    labels: list[str] = field(default_factory=list)
    # longest generated answer; by default room for the data's longest; 0 evaluates the loss alone
    max_new_tokens: Whole = 128
    temperature: Amount = 0.0  # 0 is greedy
    top_k: Whole = 0  # sample among the k likeliest tokens; 0 for all
    top_p: Fraction = 1.0  # sample among the likeliest tokens that add up to p

    device: str = "auto"  # any torch device; auto is cuda, else mps, else cpu
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"  # auto is the fastest on the device
    compile: bool | None = None  # the fast path: compiled layers, replayed as CUDA graphs
    grad_checkpointing: bool = False  # recompute activations; by default if memory is short
    pack_tokens: Count | None = None  # tokens in a forward pass; by default what fits the GPU
    share_prefix: bool = True  # compute the common start of rows once
    group_size: Count = 8  # rows of one image that stay together in the shuffle
    attention: Literal["auto", "dense"] = "auto"  # auto skips the pairs that the tree hides
    shard: bool = False  # under torchrun, split the decoder's layers over the ranks
    shard_ranks: Count | None = None  # ranks that share a copy; by default a node's, if it fits
    workers: Whole | None = None  # loading processes; up to 8 on a GPU, none on a CPU
    cache_gb: Amount = 20.0  # disk space for a frozen tower's features; 0 turns the cache off
    cache_dir: str | None = None  # where to keep them; by default in --out

    log_every: Count = 10  # steps between lines of log.jsonl
    save_every: Whole = 500  # steps between checkpoints; 0 for only at evaluations and the end
    report_to: list[Dashboard] = field(default_factory=list)  # log to tensorboard or wandb too
    profile: bool = False  # write a trace of the first steps to trace.json

    # Every script states these again, with its own defaults. They stand here for the shared code.
    model: str = ""
    prompt: str | list[str] = ""
    tune: str = "lora"
    train_vision: bool = False
    train_projector: bool = False
    lora_vision: bool = False
    lora_rank: Count = 16
    lora_dropout: Fraction = 0.0
    lora_targets: list[str] | None = None
    quantize: str | None = None
    epochs: Count | None = None
    max_steps: Count | None = None
    batch_size: Count = 16
    grad_accum: Count = 1
    lr: Amount | None = None

    family: ClassVar[str] = ""  # names the script in the runs that it writes
    objective: ClassVar[str] = "supervised"  # a recipe has another
    reads: ClassVar[tuple[str, ...]] = ()  # what rows may hold besides images and text
    exported: ClassVar[tuple[str, ...]] = ()  # what an export and weights/ keep as their defaults
    recalled: ClassVar[tuple[str, ...]] = ()  # what --init brings besides those
    image_flags: ClassVar[tuple[str, ...]] = ()  # those that set an image's size
    decisive: ClassVar[tuple[str, ...]] = ()  # shared options that --resume must not change
    own_scores: ClassVar[tuple[str, ...]] = ()  # what --best may name besides the usual metrics
    only_in: ClassVar[dict[str, str]] = {}  # the modes of a script's own flags, as in ONLY_IN

    given = frozenset[str]()  # the options that the user set, now or when the run began
    inherited = frozenset[str]()  # those that came with --init or an export
    fast = False  # whether --compile, or its default, comes to the fast path
    planned_tokens = math.inf  # in the longest pack that is known to fit without checkpointing
    planned_patches = math.inf  # the same for a tower that trains
    began_in_format = 0  # of the run that --resume goes on with
    is_settled = False

    def settle(self) -> None:
        """A script fills in here the defaults that depend on the checkpoint."""

    def settle_on(self, rows: Sequence[Any]) -> None:
        """And here its own that depend on the data. run/defaults.py has those of all scripts."""

    def __setattr__(self, name: str, value: Any) -> None:
        if self.is_settled:
            raise AttributeError(f"the options are settled; set {name} in Options.settle")
        super().__setattr__(name, value)

    def but(self, **changes: Any) -> Self:
        """A copy with some options changed, which is not settled anew."""
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def checkpoints(self, tokens: int = 0, patches: int = 0) -> bool:
        """Whether a pass over so many tokens, or patches in the tower, recomputes activations."""
        is_long = tokens > self.planned_tokens or patches > self.planned_patches
        return self.grad_checkpointing or is_long

    @property
    def question(self) -> str:
        """--prompt as one text. BLIP-2 takes several."""
        return self.prompt if isinstance(self.prompt, str) else " ".join(self.prompt)

    @property
    def frozen_tower(self) -> bool:
        return not (self.train_vision or self.lora_vision)

    @property
    def travelling(self) -> tuple[str, ...]:
        """The options that go wherever the weights go."""
        return (*self.exported, "prompt_needed", "answers_locate", "max_new_tokens")


OptionsT = TypeVar("OptionsT", bound=Options)

# The modes in which a flag has any effect. `check` takes those of `train`, whose run it plans.
# Any that are not named here shape the model or its input, and count in all modes.
ONLY_IN = {
    "train": "val_data val_split val_fraction val_rows eval_every best patience log_every "
    "save_every report_to profile group_size grad_checkpointing "
    "lora_vision lora_rank lora_alpha lora_dropout lora_targets epochs max_steps batch_size "
    "grad_accum lr vision_lr projector_lr warmup weight_decay grad_clip",
    "train eval": "shuffle_images cache_gb cache_dir",
    "train predict": "resume",
    "train eval predict": "data split image_root columns box_format check_coordinates metrics "
    "shard shard_ranks workers",
    "train eval predict ask": "labels temperature top_k top_p seed eval_batch_size compile "
    "pack_tokens share_prefix attention",
    "train eval predict export": "out",
    "ask": "image video",
}
PATHS = re.compile(r"(val_)?data|image(_root)?|video|init|\w*model")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def kinds_of(cls: type[Options]) -> dict[str, Any]:
    """Each field's type, also in a script that has its annotations as text."""
    hints = get_type_hints(cls, include_extras=True)
    return {option.name: hints[option.name] for option in fields(cls)}


def convert_option(name: str, kind: Any, value: Any) -> Any:
    """Check a value from the command line or a file against the annotation of its field."""
    inner = get_args(kind)
    values = list(value) if isinstance(value, list | tuple) else [value]

    if NoneType in inner:
        if value is None or (values == ["none"] and inner[0] is not str):
            return None
        return convert_option(name, inner[0], value)

    if get_origin(kind) is list:
        return [convert_option(name, inner[0], item) for item in values]

    if get_origin(kind) is tuple:
        kinds = [inner[0]] * len(values) if inner[-1] is ... else inner
        if len(values) != len(kinds):
            fail(f"{flag(name)} takes {len(kinds)} values, not {len(values)}")
        pairs = zip(kinds, values, strict=True)
        return tuple(convert_option(name, own, item) for own, item in pairs)

    if kind is bool or get_origin(kind) is Literal:
        choices = {str(choice).lower(): choice for choice in inner}
        if kind is bool:
            choices = {"true": True, "yes": True, "on": True}
            choices |= {"false": False, "no": False, "off": False}
        if str(value).lower() not in choices:
            fail(f"{flag(name)} must be one of {', '.join(choices)}, not {value!r}")
        return choices[str(value).lower()]

    if kind in (str, Path):
        if not isinstance(value, str | int | float | Path):
            fail(f"{flag(name)} must be text, not {value!r}")
        return Path(str(value)).expanduser() if kind is Path else str(value)

    kind, low, high = inner or (kind, -math.inf, math.inf)
    with suppress(ValueError, OverflowError):
        number = kind(str(value))
        if low <= number <= high and abs(number) < 2**63:
            return number
    wanted = "a whole number" if kind is int else "a number"
    if low > -math.inf:
        wanted += f" from {low} up" if high == math.inf else f" from {low} to {high}"
    fail(f"{flag(name)} must be {wanted}, not {value!r}")


class TextLoader(yaml.SafeLoader):
    """YAML whose values stay the text they were typed as: `No` is no boolean, `010` not octal."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [(tag, rule) for tag, rule in rules if tag.endswith((":null", ":merge"))]
        for start, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        names = [str(key.value).replace("-", "_") for key, _ in node.value]
        for name in names:
            if names.count(name) > 1:
                raise yaml.YAMLError(f"{name} is given twice; keep one")
        return super().construct_mapping(node, deep)


def read_settings(path: Path) -> Any:
    """A YAML or JSON file that a person typed."""
    try:
        with open_text(path) as file:
            text = file.read()
        if path.suffix.lower() == ".json":
            text = text.replace("\t", " ")  # apart from tabs, JSON is YAML
        return yaml.load(text, TextLoader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        fail(f"cannot read {path} as names and values: {' '.join(str(error).split())}")


@cache
def help_remarks(classes: tuple[type, ...]) -> dict[str, str]:
    """The comment after each field in these classes' source, or else the one above it."""
    remarks = {}
    for cls in reversed(classes):
        with suppress(OSError, TypeError):  # a class typed into a notebook has no source
            source = inspect.getsource(cls)
            for remark, name in re.findall(r"^ +# (.*)\n +(\w+): ", source, re.MULTILINE):
                remarks[name] = remark
            remarks.update(re.findall(r"^ +(\w+): .*?  # (.*)$", source, re.MULTILINE))
    return remarks


def make_parser(cls: type[Options], description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.error = lambda message: fail(f"{message}; see --help")  # type: ignore[method-assign]
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # or -1e-3 is taken for a flag

    remarks = help_remarks(cls.__mro__[:-1])
    defaults = asdict(cls())
    for name, kind in kinds_of(cls).items():
        if NoneType in get_args(kind):
            kind = get_args(kind)[0]

        how: dict[str, Any] = {}
        if kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif get_origin(kind) is list:
            how = {"nargs": "+", "action": "extend"}
        elif get_origin(kind) is tuple:
            how = {"nargs": "+"}

        text = remarks.get(name, "")
        if get_origin(kind) is Literal:
            text = "|".join(map(str, get_args(kind))) + ": " + text
        if defaults[name]:
            text += f" [{defaults[name]}]"
        spellings = dict.fromkeys([flag(name), f"--{name}"])
        help_text = text.replace("%", "%%")
        parser.add_argument(*spellings, default=argparse.SUPPRESS, help=help_text, **how)
    return parser


def full_path(name: str) -> str:
    """Absolute, so that a run can be recalled from anywhere. A hub id is left as it is."""
    name = os.path.expanduser(name)
    return os.path.abspath(name) if os.path.exists(name) else name


def convert_options(cls: type[Options], raw: dict[str, Any]) -> dict[str, Any]:
    """Check each value against its field."""
    kinds = kinds_of(cls)
    values = {}
    for name, value in raw.items():
        if name not in kinds:
            fail(f"{raw.get('config', 'the call')} has an unknown option, {name}; see --help")

        value = convert_option(name, kinds[name], value)
        if name in ("out", "cache_dir") and value:
            value = os.path.expanduser(value)
        elif PATHS.fullmatch(name) and isinstance(value, str):
            value = full_path(value)
        elif PATHS.fullmatch(name) and isinstance(value, list):
            value = [full_path(item) for item in value]
        values[name] = value
    return values


def require_used(cls: type[Options], names: Iterable[str], mode: str) -> None:
    """A flag that has no effect would leave its user with another result than they think."""
    modes_of: dict[str, list[str]] = {}
    for modes, listed in [*ONLY_IN.items(), *cls.only_in.items()]:
        modes_of |= dict.fromkeys(listed.split(), modes.replace("train", "train check").split())
    for name in names:
        if mode not in modes_of.get(name, [mode]):
            fail(
                f"--mode {mode} does not use {flag(name)}, which is for "
                f"--mode {' or '.join(modes_of[name])}; leave it out"
            )


def read_flags(
    cls: type[Options], argv: Sequence[object] | None, description: str | None
) -> dict[str, Any]:
    """The options that the user gave. Flags win over --config."""
    words = None if argv is None else [str(word) for word in argv]
    flags = vars(make_parser(cls, description).parse_args(words))
    settings: Any = {}
    if "config" in flags:
        settings = read_settings(Path(flags["config"]).expanduser()) or {}
        if not isinstance(settings, dict):
            fail(f"cannot read {flags['config']} as names and values; write `name: value` lines")
    settings = {str(key).replace("-", "_"): value for key, value in settings.items()}
    given = convert_options(cls, settings | flags)

    # One file of options may serve all modes, so only the flags have to be of use.
    require_used(cls, flags, given.get("mode", "train"))
    return given
