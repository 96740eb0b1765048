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
PositiveInt = Annotated[int, 1, math.inf]
NonNegativeInt = Annotated[int, 0, math.inf]
NonNegativeFloat = Annotated[float, 0, math.inf]
Fraction = Annotated[float, 0, 1]

Mode = Literal["train", "eval", "predict", "ask", "export", "check"]
BoxFormat = Literal["xyxy", "xywh", "cxcywh"]
Dashboard = Literal["tensorboard", "wandb", "none"]


class Tag(enum.Enum):
    """Annotations on an option's type. A script that restates the option need not repeat them."""

    SAVED = "saved with the weights, and so the default under --init and in an export"
    FROM_INIT = "inherited through --init, but not through an export"
    RECIPE = "inherited through --init, if the same parts of the model train"
    FREE = "may change on --resume, unlike all other options"
    DECODING = "may change on --resume, unless generated answers are the result, as in GRPO"
    LOCAL = "describes the machine or a location, so --resume does not restore it"


class Modes(str):
    """The modes that use an option. An option without this annotation is used in all."""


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
    """The options of all scripts. The comments here are the text of --help, with its headings."""

    # --- Command
    # train a model, evaluate it, answer many rows (predict) or one (ask), export it, or check data
    mode: Free[Mode] = "train"
    config: Free[str | None] = None  # a YAML or JSON file of these options; flags override it
    model: FromInit[str] = ""  # the pretrained checkpoint: a Hugging Face id or a folder
    revision: FromInit[str | None] = None  # the branch, tag or commit of --model
    # the output folder. Without it, eval and predict write to a subfolder of the --init run
    out: Local[Annotated[str, Modes("train eval predict export")]] = "runs"
    init: str | None = None  # load the trained weights of this run folder, or of a peft adapter
    # load --init although --model has other weights than those it was trained on
    allow_other_base: Free[bool] = False
    # continue the interrupted run in --out, or start it if there is none
    resume: Free[Annotated[bool, Modes("train predict")]] = False
    seed: ForRunning[NonNegativeInt] = 0  # seeds the data order, new weights, dropout and sampling

    # --- Data
    data: Free[ForRows[list[str]]] = listed()  # files, folders, or hf://datasets/ORG/NAME
    split: Free[ForRows[str | None]] = None  # the split to read from --data, if it has several
    image_root: Free[ForRows[str | None]] = None  # the folder that image paths are relative to
    # which column holds which field, as in: --columns image=photo answer=label
    columns: Free[ForRows[list[str]]] = listed()
    # the format of bounding boxes, for a file that does not state it
    box_format: Free[ForRows[BoxFormat | None]] = None
    # stop if box coordinates in the answers' text are outside the range that the model uses
    check_coordinates: Free[ForRows[bool]] = True
    # parse bare numbers in generated answers as boxes (default: on if training answers have boxes)
    answers_locate: Free[Saved[bool]] = False
    # where a question's images and text (`{}`) stand, for an export's client and tiling (default:
    # as in most training rows)
    question_layout: Free[Saved[Annotated[str, Modes("train export")]]] = "<image>\n{}"
    image: Free[ForAsking[list[str]]] = listed()  # the images to ask about in --mode ask

    # --- Prompt
    # the question for an image without one. Unless you give it, the default is replaced by the
    # question that all training rows share, if there is one
    prompt: Saved[str] = "Describe this image."
    # refuse an image without a question (default: on if the training questions differ)
    prompt_needed: Free[Saved[bool]] = False
    system: Saved[str | None] = None  # the system prompt for rows that have none
    max_length: Saved[PositiveInt] = 8192  # skip rows with more tokens than this

    # --- What trains
    tune: FromInit[str] = "lora"  # how the language model trains
    train_vision: FromInit[bool] = False  # train all weights of the vision encoder
    # also train the projector, which maps image features to the language model's embeddings
    train_projector: FromInit[bool] = False
    lora_vision: ForTraining[bool] = False  # add LoRA adapters to the vision encoder too
    lora_rank: ForTraining[PositiveInt] = 16  # the LoRA rank
    # LoRA's output is scaled by alpha / rank (default: 2 x rank)
    lora_alpha: ForTraining[NonNegativeFloat | None] = None
    lora_dropout: ForTraining[Fraction] = 0.0  # dropout on the input of the LoRA adapters
    # the layers that get LoRA adapters, such as q_proj (default: all the decoder's projections)
    lora_targets: ForTraining[list[str] | None] = None
    # QLoRA: quantize the frozen language model. The value `none` undoes what --init inherits
    quantize: FromInit[Literal["4bit", "8bit"] | None] = None

    # --- Optimization
    # passes over the data (default: 1 from 10,000 rows on, and up to 10 for a small dataset; half
    # as many for JSON answers)
    epochs: ForTraining[PositiveInt | None] = None
    max_steps: ForTraining[PositiveInt | None] = None  # optimizer steps, in place of --epochs
    # rows per device (default: 16, or without --max-steps 8 or 4 for a small dataset)
    batch_size: Free[ForTraining[PositiveInt | None]] = None
    # gradient accumulation steps. They save no memory, unlike a lower --pack-tokens. The effective
    # batch size is --batch-size x devices x this
    grad_accum: Free[ForTraining[PositiveInt]] = 1
    # when shuffling, keep up to this many rows about one image together, to share its tokens
    group_size: ForTraining[PositiveInt] = 8
    lr: Recipe[ForTraining[NonNegativeFloat | None]] = None  # the peak learning rate
    # the vision encoder's learning rate (default: --lr if you give that, and otherwise the script's
    # learning rate for full fine-tuning or for LoRA)
    vision_lr: Recipe[ForTraining[NonNegativeFloat | None]] = None
    # the projector's learning rate (default: --lr)
    projector_lr: Recipe[ForTraining[NonNegativeFloat | None]] = None
    warmup: ForTraining[Fraction] = 0.03  # the fraction of the steps that is learning rate warmup
    weight_decay: ForTraining[NonNegativeFloat] = 0.0  # AdamW weight decay, on matrices only
    grad_clip: ForTraining[NonNegativeFloat] = 1.0  # the maximum gradient norm; 0 turns it off

    # --- Evaluation
    val_data: Free[ForTraining[list[str]]] = listed()  # validation data, in any form of --data
    # the split to validate on, from --val-data or else from --data
    val_split: Free[ForTraining[str | None]] = None
    # hold out this fraction of the images (default: the data's validation split, or else 0.05)
    val_fraction: Free[ForTraining[Fraction | None]] = None
    # keep rows with the same value in this column, such as a patient's id, on one side of the
    # split, and count them as one unit in the confidence intervals
    split_by: FromInit[ForScoring[str | None]] = None
    # validate on a fixed sample of this many rows
    val_rows: Free[ForTraining[PositiveInt | None]] = None
    # steps between evaluations; 0 evaluates only before and after training. Unless you give it, a
    # short run also logs the validation loss a few times
    eval_every: Free[ForTraining[NonNegativeInt]] = 500
    # rows per evaluation batch; on a CPU, also the rows that are decoded together
    eval_batch_size: Free[ForRunning[PositiveInt]] = 32
    # in --mode eval, give each row another row's images, to test whether the model uses them
    shuffle_images: Free[Annotated[bool, Modes("eval")]] = False
    # metrics besides loss, ROUGE and exact match: cider, bleu4, cer, vqa, anls, relaxed, json, iou,
    # map. The final comparisons use --best, or else the first here. `none` drops those of --init
    metrics: Recipe[Free[ForRows[list[str]]]] = listed()
    # keep the weights that are best in this metric in OUT/best
    best: ForTraining[str | None] = None
    # early stopping: stop after this many evaluations without an improvement
    patience: Free[ForTraining[PositiveInt | None]] = None

    # --- Generation
    # classify: answer with the most probable of these labels. If the training answers are a few
    # classes, validation also scores those as labels; `none` turns that off
    labels: Decoding[list[str]] = listed()
    # the longest generated answer; it is raised to fit the data's answers unless you give it.
    # 0 evaluates only the loss
    max_new_tokens: Saved[Annotated[NonNegativeInt, Tag.DECODING]] = 128
    temperature: Decoding[NonNegativeFloat] = 0.0  # the sampling temperature; 0 is greedy decoding
    top_k: Decoding[NonNegativeInt] = 0  # sample from the k most probable tokens; 0 for all
    top_p: Decoding[Fraction] = 1.0  # nucleus sampling: the probability mass to sample from

    # --- Hardware and speed
    device: Local[str] = "auto"  # a torch device; auto takes cuda, else mps, else cpu
    # the dtype of mixed precision; auto takes the fastest one on the device
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    # use torch.compile and CUDA graphs (default: on a recent GPU, for 150 steps or more)
    compile: Free[ForRunning[bool | None]] = None
    # recompute activations in the backward pass (default: on if GPU memory is short)
    grad_checkpointing: Free[ForTraining[bool]] = False
    # a batch is split into forward passes of at most this many tokens, which sets the activation
    # memory (default: what fits the GPU)
    pack_tokens: Free[ForRunning[PositiveInt | None]] = None
    # compute a prefix that several rows share, such as an image, only once
    share_prefix: Free[ForRunning[bool]] = True
    # auto skips the masked blocks of attention; dense computes them all
    attention: Free[ForRunning[Literal["auto", "dense"]]] = "auto"
    shard: Free[ForRows[bool]] = False  # under torchrun, shard the decoder's layers with FSDP
    # ranks that share one copy of the model (default: those of one node, if it fits there)
    shard_ranks: Local[ForRows[PositiveInt | None]] = None
    # DataLoader workers (default: up to 8 with a GPU, and otherwise none)
    workers: Local[ForRows[NonNegativeInt | None]] = None
    # disk space for the cached features of a frozen vision encoder; 0 turns the cache off
    cache_gb: Free[ForRunning[NonNegativeFloat]] = 20.0
    # the folder of the feature cache (default: OUT/cache in training; other modes have none)
    cache_dir: Free[ForRunning[str | None]] = None

    # --- Logging and checkpoints
    log_every: Free[ForTraining[PositiveInt]] = 10  # steps between lines of log.jsonl
    # steps between checkpoints; 0 saves only at evaluations and at the end
    save_every: Free[ForTraining[NonNegativeInt]] = 500
    report_to: Free[ForTraining[list[Dashboard]]] = listed()  # also log to tensorboard or wandb
    # write a PyTorch profiler trace of the first steps to trace.json
    profile: Free[ForTraining[bool]] = False

    family: ClassVar[str] = ""  # names the script in the runs that it writes
    objective: ClassVar[str] = "supervised"  # a recipe has another
    reads: ClassVar[tuple[str, ...]] = ()  # what rows may hold besides images and text
    image_flags: ClassVar[tuple[str, ...]] = ()  # the options that set an image's size
    own_scores: ClassVar[tuple[str, ...]] = ()  # what --best may name besides the usual metrics
    trains_on_its_answers: ClassVar[bool] = False

    given = frozenset[str]()  # the options that the user set, now or when the run began
    typed = frozenset[str]()  # those that are new flags of this command
    inherited = frozenset[str]()  # those that came with --init or an export
    classes = tuple[str, ...]()  # the data's classes, which validation ranks
    fast = False  # whether this command compiles, because of --compile or by default
    planned_tokens = math.inf  # the longest pack that fits without gradient checkpointing
    planned_patches = math.inf  # the same for a vision encoder that trains
    spare_layer_bytes = 3e7  # memory that each decoder layer may use beyond what was planned
    began_in_format = 0  # of the run that --resume continues
    is_frozen = False

    def resolve_defaults(self) -> None:
        """Fill in the defaults that depend on the checkpoint or on other options."""

    def resolve_data_defaults(self, rows: Sequence[Any]) -> None:
        """Fill in those that depend on the data. run/defaults.py has the ones of all scripts."""

    def without_effect(self) -> dict[str, str]:
        """The options that have no effect beside the others, and why. To type one is an error."""
        idle: dict[str, str] = {}
        if not self.has_lora:
            names = [option.name for option in fields(self) if option.name.startswith("lora_")]
            for_the_tower = ("lora_vision", "lora_rank", "lora_alpha", "lora_dropout")
            names = [name for name in names if not (self.lora_vision and name in for_the_tower)]
            idle |= dict.fromkeys(names, f"with --tune {self.tune}")
        if self.frozen_tower:
            idle["vision_lr"] = "without --train-vision or --lora-vision"
        elif self.is_training:
            idle["cache_dir"] = "while the vision encoder trains"
        if self.frozen_projector:
            idle["projector_lr"] = "without --train-projector"
        if self.val_fraction and (self.val_data or self.val_split):
            idle["val_fraction"] = "beside --val-data or --val-split"
        if not self.temperature:
            idle |= dict.fromkeys(["top_k", "top_p"], "without a --temperature")
        if not self.init:
            idle["allow_other_base"] = "without --init"
        if not self.shard:
            idle["shard_ranks"] = "without --shard"
        if "WORLD_SIZE" not in os.environ and self.mode != "check":
            idle["shard"] = "without torchrun"
        return idle

    def __setattr__(self, name: str, value: Any) -> None:
        if self.is_frozen:
            raise AttributeError(f"the run has begun; set {name} in Options.resolve_defaults")
        super().__setattr__(name, value)

    def but(self, **changes: Any) -> Self:
        """A copy with some options changed. Its defaults are not resolved again."""
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def began_in_format_before(self, version: int) -> bool:
        """Whether this resumes an older run, which keeps the rules that it began with."""
        return 0 < self.began_in_format < version

    def checkpoints(self, tokens: int = 0, patches: int = 0) -> bool:
        """Whether a pass over so many tokens, or image patches, uses gradient checkpointing."""
        is_long = tokens > self.planned_tokens or patches > self.planned_patches
        return self.grad_checkpointing or is_long

    @property
    def question(self) -> str:
        """--prompt as one text. BLIP-2 takes several."""
        return self.prompt if isinstance(self.prompt, str) else " ".join(self.prompt)

    @property
    def usual_question(self) -> str:
        """The question with its image markers, as a client of an export should ask it."""
        if self.prompt_needed:
            return self.question_layout.replace("{}", "YOUR QUESTION")
        question = self.question.replace("<video>", "")
        if "<image>" in question:
            return question
        return "<image>\n" * self.question_layout.count("<image>") + question

    @property
    def script_file(self) -> Path:
        """The file that defines these options, which may be an edited copy of a script."""
        owner = next(cls for cls in type(self).__mro__ if "family" in vars(cls))
        return Path(getattr(sys.modules[owner.__module__], "__file__", "a notebook"))

    @property
    def script(self) -> str:
        return self.script_file.name

    @property
    def base_model(self) -> str | None:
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
        return [name for name, found in tags_of(cls).items() if any(tag in found for tag in tags)]


OptionsT = TypeVar("OptionsT", bound=Options)
PATHS = re.compile(r"(val_)?data|image(_root)?|video|init|\w*model")
IS_A_PATH = re.compile(f"{PATHS.pattern}|config|out|cache_dir")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def split_tags(hint: Any) -> tuple[Any, list[Tag | Modes]]:
    """Split a field's annotation into its type and its tags."""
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
            if stated := split_tags(hint)[1]:
                tags[name] = stated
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
        return tuple(convert_option(name, kind, item) for kind, item in pairs)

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
def help_texts(cls: type[Options]) -> tuple[dict[str, str], dict[str, str]]:
    """Each option's help, which is the comment beside or above it, and its heading in --help."""
    texts: dict[str, str] = {}
    headings: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        try:
            lines = inspect.getsource(base).splitlines()
        except (OSError, TypeError):  # a class typed into a notebook has no source
            continue

        heading, above = "Options of this script", []
        for line in lines:
            code, _, comment = line.partition("  # ")
            comment = comment.partition("type: ignore")[0].strip(" #")
            if comment.startswith("--- "):
                heading = comment.removeprefix("--- ")
            elif comment and not code.strip():
                above.append(comment)
                continue
            elif declared := re.match(r"    (\w+): ", code):
                headings.setdefault(declared[1], heading)
                if comment or above:
                    texts[declared[1]] = comment or " ".join(above)
            above = []
    return texts, headings


def placeholder(kind: Any) -> str:
    """What stands for an option's value in --help."""
    if get_origin(kind) is Literal:
        return "{" + ",".join(map(str, get_args(kind))) + "}"
    if get_args(kind):  # a list, a tuple, or a number with its bounds
        return placeholder(get_args(kind)[0])
    return {int: "N", float: "X"}.get(kind, "TEXT")


def make_parser(cls: type[Options], description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage=argparse.SUPPRESS,
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    parser.add_argument("-h", "--help", action="help", help=argparse.SUPPRESS)
    parser.error = lambda message: fail(f"{message}; see --help")  # type: ignore[method-assign]
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # or -1e-3 is taken for a flag

    texts, headings = help_texts(cls)  # type: ignore[arg-type]
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys(headings.values())}
    defaults = asdict(cls())
    for name, kind in kinds_of(cls).items():
        if NoneType in get_args(kind):
            kind = get_args(kind)[0]

        how: dict[str, Any] = {
            "metavar": "PATH" if IS_A_PATH.fullmatch(name) else placeholder(kind)
        }
        if kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif get_origin(kind) is list:
            how |= {"nargs": "+", "action": "extend"}
        elif get_origin(kind) is tuple:
            how |= {"nargs": "+"}

        text = texts.get(name, "")
        if default := defaults[name]:
            shown = " ".join(map(str, default)) if isinstance(default, list | tuple) else default
            text += f" (default: {'on' if default is True else shown})"
        group = groups.get(headings.get(name, ""), parser)
        how |= {"default": argparse.SUPPRESS, "help": text.replace("%", "%%")}
        group.add_argument(flag(name), **how)
    return parser


def with_dashes(word: str) -> str:
    """A flag may be typed as `--batch_size` too."""
    return re.sub(r"^--[\w-]+(?==|$)", lambda name: name[0].replace("_", "-"), word)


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
    """Refuse a flag that has no effect beside the other options, unless it is a default or 0."""
    defaults = type(opts)()
    for name, reason in opts.without_effect().items():
        if name in opts.typed and getattr(opts, name) not in (getattr(defaults, name), 0):
            fail(f"{flag(name)} has no effect {reason}; leave it out")


def require_answers(opts: Options) -> None:
    if not opts.max_new_tokens:
        fail("there would be no answer; raise --max-new-tokens above 0")
    if len(opts.labels) == 1 or len(set(opts.labels)) < len(opts.labels) or "" in opts.labels:
        fail("--labels takes two or more different answers, as in --labels yes no")


def read_flags(
    cls: type[Options], argv: Sequence[object] | None, description: str | None
) -> dict[str, Any]:
    """The options that the user gave, and as `typed` which are flags. Those win over --config."""
    words = [with_dashes(str(word)) for word in (sys.argv[1:] if argv is None else argv)]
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
