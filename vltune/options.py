"""The options that all scripts share, and how flags and config files become values."""

import argparse
import copy
import enum
import inspect
import math
import os
import re
import sys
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

from vltune.errors import fail
from vltune.files import read_settings

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# Numbers with their ranges. A plain int or float may be any finite number.
Count = Annotated[int, 1, math.inf]
Whole = Annotated[int, 0, math.inf]
Amount = Annotated[float, 0, math.inf]
Fraction = Annotated[float, 0, 1]

Mode = Literal["train", "eval", "predict", "ask", "export", "check"]
BoxFormat = Literal["xyxy", "xywh", "cxcywh"]
Dashboard = Literal["tensorboard", "wandb", "none"]


class Tag(enum.Enum):
    """What a field's type may say of it. A script that restates the field need not repeat it."""

    SAVED = "with the weights, so that it is the default of --init and of an export"
    FROM_INIT = "it comes with --init, but not with an export"
    RECIPE = "it comes with --init, if that run trains on in the same way"
    FREE = "it may change on --resume. Any other option is fixed"
    DECODING = "the same, unless generated answers are the result, as in predict and GRPO"
    LOCAL = "it is of the machine or the place, so --resume does not recall it"


class Modes(str):
    """The tag for the modes in which an option is of use. Without one, it is in all."""


T = TypeVar("T")
Saved = Annotated[T, Tag.SAVED]
FromInit = Annotated[T, Tag.FROM_INIT]
Recipe = Annotated[T, Tag.RECIPE]
Free = Annotated[T, Tag.FREE]
Decoding = Annotated[T, Tag.DECODING, Modes("train eval predict ask")]
Local = Annotated[T, Tag.LOCAL, Tag.FREE]
ForTraining = Annotated[T, Modes("train")]
ForScoring = Annotated[T, Modes("train eval")]
ForRows = Annotated[T, Modes("train eval predict")]
ForRunning = Annotated[T, Modes("train eval predict ask")]
ForAsking = Annotated[T, Modes("ask")]


def listed() -> Any:
    """The default of an option that takes several values."""
    return field(default_factory=list)


@dataclass
class Options:
    """Each script adds its model and its recipe. The remark at a field is its --help."""

    mode: Free[Mode] = "train"  # what to do
    config: Free[str | None] = None  # YAML or JSON file of these options; flags win
    model: FromInit[str] = ""  # hub id or folder, as released
    revision: FromInit[str | None] = None  # hub branch, tag or commit of --model
    out: Local[Annotated[str, Modes("train eval predict export")]] = "runs"  # the run folder
    init: str | None = None  # start from the weights of this run, or of a peft adapter folder
    # go on with the run in --out, or start it if there is none
    resume: Free[Annotated[bool, Modes("train predict")]] = False
    seed: ForRunning[Whole] = 0  # of the data order, new weights, dropout and sampling

    data: Free[ForRows[list[str]]] = listed()  # files, folders or hf://datasets/ORG/NAME
    split: Free[ForRows[str | None]] = None  # the split to read from --data, if it holds several
    image_root: Free[ForRows[str | None]] = None  # the folder that image paths start from
    columns: Free[ForRows[list[str]]] = listed()  # unusual names, as in: image=photo
    box_format: Free[ForRows[BoxFormat | None]] = None  # of boxes in a file that does not say
    check_coordinates: Free[ForRows[bool]] = True  # stop if typed ones seem to be of another scale
    # take bare numbers in answers for boxes; by default as rows do
    answers_locate: Free[Saved[bool]] = False
    image: Free[ForAsking[list[str]]] = listed()  # the images to ask about

    # for an image without a question; by default the data's
    prompt: Saved[str] = "Describe this image."
    # refuse an image without a question; by default if rows ask many
    prompt_needed: Free[Saved[bool]] = False
    system: Saved[str | None] = None  # the system prompt of rows that have none
    max_length: Saved[Count] = 8192  # longer rows are skipped

    tune: FromInit[str] = "lora"  # how the language model trains
    train_vision: FromInit[bool] = False  # unfreeze the tower
    train_projector: FromInit[bool] = False  # unfreeze what is between tower and language model
    lora_vision: ForTraining[bool] = False  # put adapters on the tower too
    lora_rank: ForTraining[Count] = 16  # width of the adapters
    # adapters are scaled by alpha / rank; by default 2 x rank
    lora_alpha: ForTraining[Amount | None] = None
    lora_dropout: ForTraining[Fraction] = 0.0  # on the adapters' input
    # layer names; by default all the decoder's projections
    lora_targets: ForTraining[list[str] | None] = None
    # QLoRA: the frozen language model's bits
    quantize: FromInit[Literal["4bit", "8bit"] | None] = None

    # passes over the data; by default several for a small set
    epochs: ForTraining[Count | None] = None
    max_steps: ForTraining[Count | None] = None  # or this many steps, cycling the data
    # rows per device; by default 16, and fewer for a small set
    batch_size: Free[ForTraining[Count | None]] = None
    # multiplies the rows in a step; its packs are what accumulates
    grad_accum: Free[ForTraining[Count]] = 1
    group_size: ForTraining[Count] = 8  # rows of one image that stay together in the shuffle
    lr: Recipe[ForTraining[Amount | None]] = None  # peak rate
    # by default --lr; without that, some scripts give a tower that trains whole a lower one
    vision_lr: Recipe[ForTraining[Amount | None]] = None
    projector_lr: Recipe[ForTraining[Amount | None]] = None  # by default --lr
    warmup: ForTraining[Fraction] = 0.03  # fraction of the steps
    weight_decay: ForTraining[Amount] = 0.0  # on matrices only
    grad_clip: ForTraining[Amount] = 1.0  # largest gradient norm; 0 for no limit

    val_data: Free[ForTraining[list[str]]] = listed()  # like --data, to evaluate on while training
    # the split to evaluate on, from --val-data or else from --data
    val_split: Free[ForTraining[str | None]] = None
    # or hold out this fraction of the images; by default the data's validation split, or else 0.05
    val_fraction: Free[ForTraining[Fraction | None]] = None
    val_rows: Free[ForTraining[Count | None]] = None  # evaluate on a fixed sample of this size
    # steps between evaluations; 0 for only before and after
    eval_every: Free[ForTraining[Whole]] = 500
    # rows that are prepared together, and on a CPU answered together
    eval_batch_size: Free[ForRunning[Count]] = 32
    # the control: evaluate each row with another row's images
    shuffle_images: Free[Annotated[bool, Modes("eval")]] = False
    # cider bleu4 cer vqa anls relaxed json iou map, or `none` for none of those of --init
    metrics: Recipe[Free[ForRows[list[str]]]] = listed()
    # keep the weights that score best on this metric in OUT/best
    best: ForTraining[str | None] = None
    patience: Free[ForTraining[Count | None]] = None  # stop after so many evaluations without gain

    # answer with the likeliest of these; `none` also keeps validation from ranking the classes
    labels: Decoding[list[str]] = listed()
    # longest generated answer; by default room for the data's longest; 0 evaluates the loss alone
    max_new_tokens: Saved[Annotated[Whole, Tag.DECODING]] = 128
    temperature: Decoding[Amount] = 0.0  # 0 is greedy
    top_k: Decoding[Whole] = 0  # sample among the k likeliest tokens; 0 for all
    top_p: Decoding[Fraction] = 1.0  # sample among the likeliest tokens that add up to p

    device: Local[str] = "auto"  # any torch device; auto is cuda, else mps, else cpu
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"  # auto is the fastest on the device
    compile: Free[ForRunning[bool | None]] = None  # the fast path: compiled layers, as CUDA graphs
    # recompute activations; by default if memory is short
    grad_checkpointing: Free[ForTraining[bool]] = False
    # tokens in a forward pass; by default what fits the GPU
    pack_tokens: Free[ForRunning[Count | None]] = None
    share_prefix: Free[ForRunning[bool]] = True  # compute the common start of rows once
    # auto skips the pairs that the tree hides
    attention: Free[ForRunning[Literal["auto", "dense"]]] = "auto"
    shard: Free[ForRows[bool]] = False  # under torchrun, split the decoder's layers over the ranks
    # ranks that hold one copy between them; by default a node's, if it fits
    shard_ranks: Local[ForRows[Count | None]] = None
    workers: Local[ForRows[Whole | None]] = None  # loading processes; up to 8 on a GPU, else none
    # disk space for a frozen tower's features; 0 turns the cache off
    cache_gb: Free[ForScoring[Amount]] = 20.0
    cache_dir: Free[ForScoring[str | None]] = None  # where to keep them; by default in --out

    log_every: Free[ForTraining[Count]] = 10  # steps between lines of log.jsonl
    # steps between checkpoints; 0 for only at evaluations and the end
    save_every: Free[ForTraining[Whole]] = 500
    report_to: Free[ForTraining[list[Dashboard]]] = listed()  # log to tensorboard or wandb too
    profile: Free[ForTraining[bool]] = False  # write a trace of the first steps to trace.json

    family: ClassVar[str] = ""  # names the script in the runs that it writes
    objective: ClassVar[str] = "supervised"  # a recipe has another
    reads: ClassVar[tuple[str, ...]] = ()  # what rows may hold besides images and text
    image_flags: ClassVar[tuple[str, ...]] = ()  # those that set an image's size
    own_scores: ClassVar[tuple[str, ...]] = ()  # what --best may name besides the usual metrics
    trains_on_its_answers: ClassVar[bool] = False

    given = frozenset[str]()  # the options that the user set, now or when the run began
    typed = frozenset[str]()  # those that are new flags of this command
    inherited = frozenset[str]()  # those that came with --init or an export
    classes = tuple[str, ...]()  # of the data, which validation ranks besides generating
    fast = False  # whether --compile, or its default, comes to the fast path
    planned_tokens = math.inf  # in the longest pack that is known to fit without checkpointing
    planned_patches = math.inf  # the same for a tower that trains
    spare_layer_bytes = 3e7  # memory that each decoder layer may use beyond what was planned
    began_in_format = 0  # of the run that --resume goes on with
    is_settled = False

    def settle(self) -> None:
        """A script fills in here the defaults that depend on the checkpoint."""

    def settle_on(self, rows: Sequence[Any]) -> None:
        """And here its own that depend on the data. run/defaults.py has those of all scripts."""

    def without_effect(self) -> dict[str, str]:
        """The options that others leave with nothing to do, and why. To type one is an error."""
        idle: dict[str, str] = {}
        if not self.has_lora:
            names = [own.name for own in fields(self) if own.name.startswith("lora_")]
            for_the_tower = ("lora_vision", "lora_rank", "lora_alpha", "lora_dropout")
            names = [name for name in names if not (self.lora_vision and name in for_the_tower)]
            idle |= dict.fromkeys(names, f"with --tune {self.tune}")
        if self.frozen_tower:
            idle["vision_lr"] = "without --train-vision or --lora-vision"
        if self.frozen_projector:
            idle["projector_lr"] = "without --train-projector"
        if self.val_fraction and (self.val_data or self.val_split):
            idle["val_fraction"] = "beside --val-data or --val-split"
        if not self.temperature:
            idle |= dict.fromkeys(["top_k", "top_p"], "without a --temperature")
        if not self.shard:
            idle["shard_ranks"] = "without --shard"
        return idle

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
    def script(self) -> str:
        """The name of the file that these options are of, which may be an edited copy."""
        owner = next(cls for cls in type(self).__mro__ if "family" in vars(cls))
        return Path(getattr(sys.modules[owner.__module__], "__file__", "a notebook")).name

    @property
    def release(self) -> str | None:
        """The model to read, or None if other options name all of its parts."""
        return self.model

    @property
    def is_training(self) -> bool:
        """--mode check plans the same run as --mode train."""
        return self.mode in ("train", "check")

    @property
    def has_lora(self) -> bool:
        """Whether adapters train in the language model."""
        return self.tune in ("lora", "moelora")

    @property
    def frozen_tower(self) -> bool:
        return not (self.train_vision or self.lora_vision)

    @property
    def frozen_projector(self) -> bool:
        return not self.train_projector

    @property
    def less_memory(self) -> str:
        """What to suggest when memory runs out."""
        lower = " or ".join(map(flag, [*self.image_flags, "pack_tokens"]))
        return f"--grad-checkpointing, --quantize 4bit, or a lower {lower}"

    @classmethod
    def tagged(cls, *tags: Tag) -> list[str]:
        """The options that have any of these tags."""
        return [name for name, own in tags_of(cls).items() if any(tag in own for tag in tags)]


OptionsT = TypeVar("OptionsT", bound=Options)
PATHS = re.compile(r"(val_)?data|image(_root)?|video|init|\w*model")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def split_tags(hint: Any) -> tuple[Any, list[Tag | Modes]]:
    """A field's type without its tags, and those."""
    if get_origin(hint) is not Annotated:
        return hint, []
    kind, *notes = get_args(hint)
    tags = [note for note in notes if isinstance(note, Tag | Modes)]
    bounds = [note for note in notes if note not in tags]
    return (Annotated[kind, *bounds] if bounds else kind), tags


def kinds_of(cls: type[Options]) -> dict[str, Any]:
    """Each field's type, also in a script that has its annotations as text."""
    hints = get_type_hints(cls, include_extras=True)
    return {option.name: split_tags(hints[option.name])[0] for option in fields(cls)}


def tags_of(cls: type[Options]) -> dict[str, list[Tag | Modes]]:
    """Each field's tags: those of the last class that states any."""
    tags: dict[str, list[Tag | Modes]] = {option.name: [] for option in fields(cls)}
    for base in reversed(cls.__mro__):
        for name, hint in get_type_hints(base, include_extras=True).items():
            if own := split_tags(hint)[1]:
                tags[name] = own
    return tags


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
    tags = tags_of(cls)
    for name in names:
        for tag in tags[name]:
            modes = (
                tag.replace("train", "train check").split() if isinstance(tag, Modes) else [mode]
            )
            if mode not in modes:
                fail(
                    f"--mode {mode} does not use {flag(name)}, which is for "
                    f"--mode {' or '.join(modes)}; leave it out"
                )


def require_effect(opts: Options) -> None:
    """The same for a flag that another option makes idle. A default or a 0 misleads nobody."""
    defaults = type(opts)()
    for name, reason in opts.without_effect().items():
        if name in opts.typed and getattr(opts, name) not in (getattr(defaults, name), 0):
            fail(f"{flag(name)} has no effect {reason}; leave it out")


def read_flags(
    cls: type[Options], argv: Sequence[object] | None, description: str | None
) -> dict[str, Any]:
    """The options that the user gave, and as `typed` which are flags. Those win over --config."""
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
    return given | {"typed": flags.keys()}
