"""Fine-tune Qwen2-VL or Qwen2.5-VL.

python train_qwen2vl.py --data train.jsonl
torchrun --nproc-per-node 8 train_qwen2vl.py --data train.jsonl --model Qwen/Qwen2-VL-7B-Instruct
python train_qwen2vl.py --data a b --val-data a_test b_test --continual --tune moelora --replay 0.1
python train_qwen2vl.py --mode check --data train.jsonl
python train_qwen2vl.py --mode eval --init runs/qwen2vl --data test.jsonl --out runs/test
python train_qwen2vl.py --mode predict --init runs/qwen2vl --data photos/ --out answers
python train_qwen2vl.py --mode ask --init runs/qwen2vl --image photo.jpg --prompt "What is this?"
python train_qwen2vl.py --mode export --init runs/qwen2vl --out merged
"""

# A *row* is one chat as token ids, with negative ids in its images' slots. A *pack* is one forward
# pass: several rows in one sequence, without padding or a batch axis. A start that rows share, such
# as an image, is there only once, so a pack is a *tree*, and each token sees only its own row.
# A *batch* is one rank's packs in a step.
#
# For a first reading: Attention, Layer and Model; Prompter.row; token_losses; and train.

# common comes first, as it says what to install if something is missing.
if not __package__:
    import common
else:  # as vltune.train_qwen2vl, in a program that may have a `common` of its own
    import vltune.common as common  # type: ignore[no-redef]

import gc
import math
import random
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import peft
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from vltune import cli, files, options, ranks
from vltune.data import boxes
from vltune.data.boxes import Scale
from vltune.data.samples import Sample, with_system
from vltune.errors import fail
from vltune.model import adapters, devices, memory, processors, prompting, quantizing, release
from vltune.model import sharding, tuning, vocabulary
from vltune.model.tuning import Tuned
from vltune.modes import cards, evaluating, exporting, merging
from vltune.options import DTYPES, Amount, Count, Fraction
from vltune.ranks import say
from vltune.run import checkpoints, recalling, runs, weights
from vltune.run.protocol import Run
from vltune.run.runlog import RunLog
from vltune.run.validation import Data, Scored
from vltune.scores import scoring
from vltune.tree import packing
from vltune.tree.answers import Answer, Reply
from vltune.transfers import upload
from vltune.tree.generation import Tips
from vltune.tree.packing import Pack, Picture, Row
from vltune.tree.passes import Passes
from vltune.tree.trees import Tree
from vltune.tree.windows import Windows

# ------------------------------------------------------------------------------------------ options

SYSTEM = "You are a helpful assistant."


@dataclass
class Options(options.Options):
    """configs/qwen.yaml has the authors' recipe. --help also lists what all scripts share."""

    model: str = "Qwen/Qwen2-VL-2B-Instruct"  # hub id or folder, as released
    out: str = "runs/qwen2vl"  # the run folder
    prompt: str = "Describe this image."  # for an image without a question; by default the data's
    min_pixels: Count | None = None  # smaller images grow; by default the checkpoint's limit
    max_pixels: Count | None = None  # larger ones shrink; by default that too, up to 1024 tokens
    box_style: Literal["tokens", "json"] | None = None  # by default as the model's authors do
    max_length: Count = 8192  # longer rows are skipped

    tune: Literal["lora", "moelora", "full", "frozen"] = "lora"  # how the language model trains
    train_vision: bool = False  # unfreeze the tower
    train_projector: bool = False  # unfreeze the merger between tower and language model
    lora_vision: bool = False  # put adapters on the tower too
    lora_rank: Count = 16  # width of the adapters
    lora_alpha: Amount | None = None  # adapters are scaled by alpha / rank; by default 2 x rank
    lora_dropout: Fraction = 0.0  # on the adapters' input
    lora_targets: list[str] | None = None  # layer names; by default all the decoder's projections

    experts: Count = 4  # MoE-LoRA: how many experts share an adapter's rank
    gate: Literal["task", "token"] = "task"  # MoE-LoRA: what the experts' weights depend on
    task: str | None = None  # whose task gate to use outside training: a name, or a number from 0
    task_names: list[str] = field(default_factory=list)  # by default the --data files' names
    continual: bool = False  # train on the --data files in turn, scoring all --val-data after each
    replay: Fraction = 0.0  # with --continual, add earlier tasks' rows: this share of a task's own

    quantize: Literal["4bit", "8bit"] | None = None  # QLoRA: the frozen language model's bits
    epochs: Count | None = None  # passes over the data; by default several for a small set
    max_steps: Count | None = None  # or this many steps, cycling the data
    batch_size: Count = 16  # rows per device; it is --pack-tokens that bounds the memory
    grad_accum: Count = 1  # multiplies the rows in a step; its packs are what accumulates
    lr: Amount | None = None  # peak rate; by default 1e-4, or 1e-6 for --tune full
    vision_lr: Amount | None = None  # by default --lr
    projector_lr: Amount | None = None  # by default --lr
    warmup: Fraction = 0.03  # share of the steps
    weight_decay: Amount = 0.0  # on matrices only
    grad_clip: Amount = 1.0  # largest gradient norm; 0 for no limit

    # These are no flags. They tell vltune/ about this script.
    family = "qwen2vl"
    image_flags = ("max_pixels",)
    reads = ("objects",)  # what a row may hold besides images and text
    only_in = {"train": "continual replay"}

    # An export keeps the `exported` options as its defaults. --init also brings the `recalled`.
    exported = ("prompt", "system", "min_pixels", "max_pixels", "box_style", "max_length")
    trained = ("quantize", "tune", "train_vision", "train_projector", "experts", "gate")
    recalled = (*trained, "task_names", "model", "revision")

    def settle(self) -> None:
        """Fill in the defaults that depend on the checkpoint."""
        config = load_config(self)
        recalling.recall_export(self)
        if self.system is None:
            self.system = SYSTEM
        if self.lr is None:
            self.lr = 1e-6 if self.tune == "full" else 1e-4
        if self.lora_targets is None:
            self.lora_targets = PROJECTIONS.split()
        if self.box_style is None:
            self.box_style = "json" if is_2_5(config) else "tokens"

        folder = release.model_folder(self.model, self.revision)
        area = token_side(config) ** 2
        limits = processors.pixel_limits(folder, self.min_pixels, self.max_pixels, area)
        self.min_pixels, self.max_pixels = limits
        settle_tasks(self)


# --------------------------------------------------------------------------------- model: the tower
# A ViT over images of any size, whose patches lie end to end. A merger then makes each 2 x 2
# patches into one token of the decoder. Qwen2.5-VL's has the decoder's kind of norm and MLP, and in
# most of its blocks a patch sees only its own window. All modules have transformers' tensor names.


def is_2_5(config: Any) -> bool:
    return config.model_type.startswith("qwen2_5")


def frequencies(theta: float, count: int, device: torch.device) -> Tensor:
    """How fast each pair of a head's numbers turns with the position, from fast to slow."""
    return 1 / theta ** (torch.arange(count, device=device) / count)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding, which turns a head's numbers in pairs: one from each of two halves."""
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """In fp32, whatever the type of the input."""
        return F.rms_norm(x.float(), self.normalized_shape, self.weight, self.eps).to(x.dtype)


class MLP(nn.Module):
    def __init__(self, width: int, inner: int, bias: bool) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner, bias)
        self.up_proj = nn.Linear(width, inner, bias)
        self.down_proj = nn.Linear(inner, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class QuickMLP(nn.Module):
    """With CLIP's quick approximation of GELU."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, inner)
        self.fc2 = nn.Linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        inner = self.fc1(x)
        return self.fc2(inner * (1.702 * inner).sigmoid())


class Block(nn.Module):
    def __init__(self, config: Any, width: int, norm: type[nn.Module]) -> None:
        super().__init__()
        self.heads = config.num_heads
        self.norm1 = norm(width, eps=1e-6)
        self.norm2 = norm(width, eps=1e-6)
        self.attn = common.Group(qkv=nn.Linear(width, 3 * width), proj=nn.Linear(width, width))
        if is_2_5(config):
            self.mlp: nn.Module = MLP(width, config.intermediate_size, bias=True)
        else:
            self.mlp = QuickMLP(width, int(width * config.mlp_ratio))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, windows: Windows) -> Tensor:
        fused = self.attn.qkv(self.norm1(x)).unflatten(1, (3, self.heads, -1))
        q, k, v = fused.unbind(1)  # each (patches, heads, size)
        seen = windows.attend(rotate(q, cos, sin), rotate(k, cos, sin), v)
        x = x + self.attn.proj(seen.flatten(1))
        return x + self.mlp(self.norm2(x))


class Merger(nn.Module):
    """From (tokens, 4 x tower's width) to the decoder's width."""

    def __init__(self, width: int, joined: int, output: int, norm: type[nn.Module]) -> None:
        super().__init__()
        self.ln_q: Any = norm(width, eps=1e-6)
        self.mlp = nn.Sequential(nn.Linear(joined, joined), nn.GELU(), nn.Linear(joined, output))

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.ln_q(x.reshape(-1, *self.ln_q.normalized_shape)).view_as(x))


class Tower(nn.Module):
    def __init__(self, config: Any, output: int) -> None:
        super().__init__()
        self.config = config
        self.width = width = config.hidden_size if is_2_5(config) else config.embed_dim
        norm = RMSNorm if is_2_5(config) else nn.LayerNorm
        patch = config.temporal_patch_size, config.patch_size, config.patch_size
        self.patch_embed = common.Group(proj=nn.Conv3d(3, width, patch, stride=patch, bias=False))
        self.blocks = nn.ModuleList(Block(config, width, norm) for _ in range(config.depth))
        self.merger = Merger(width, width * config.spatial_merge_size**2, output, norm)

    def layout(self, grids: list[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
        """For images of so many rows and columns of tokens: where each patch is, and its window.

        Returns (tokens, 4, 2) rows and columns of patches, and (tokens,) numbers of windows.
        """
        config, merge = self.config, self.config.spatial_merge_size
        places, windows = [], []
        first = 0  # the number of each image's first window
        for rows, columns in grids:
            tokens = np.indices((rows, columns)).reshape(2, -1).T
            places.append(tokens[:, None] * merge + np.indices((merge, merge)).reshape(2, -1).T)

            side = max(rows, columns)  # of a window, in tokens
            if is_2_5(config):
                side = config.window_size // (merge * config.patch_size)
            windows.append(first + tokens[:, 0] // side * columns + tokens[:, 1] // side)
            first += rows * columns
        return np.concatenate(places), np.concatenate(windows)

    def forward(self, patches: Tensor, grids: list[tuple[int, int]], opts: Options) -> Tensor:
        """Returns (tokens, 4 x width), not yet merged."""
        config, merged = self.config, self.config.spatial_merge_size**2

        # Sort the tokens so that each window's lie together. Each image's still do.
        places, numbers = self.layout(grids)
        order = numbers.argsort(kind="stable")
        images = Windows([merged * rows * columns for rows, columns in grids], opts)
        windows = Windows((merged * np.unique(numbers, return_counts=True)[1]).tolist(), opts)
        x = common.embed_patches(self.patch_embed.proj, patches).view(len(order), -1)
        x = x.index_select(0, upload(order, x.device)).view(-1, self.width)  # (patches, width)

        # In the rotary embedding, half of a head's pairs go by row and half by column.
        rates = frequencies(10000, self.width // config.num_heads // 4, x.device)
        rows_and_columns = upload(places[order].reshape(-1, 2), x.device)
        angles = rows_and_columns[:, :, None] * rates
        angles = angles.flatten(1)[:, None]  # (patches, 1, size / 2)
        cos, sin = angles.cos(), angles.sin()

        for depth, block in enumerate(self.blocks):
            sees_all = not is_2_5(config) or depth in config.fullatt_block_indexes
            x = (images if sees_all else windows).run(block, x, cos, sin)
        return x.view(len(order), -1).index_select(0, upload(order.argsort(), x.device))


# ------------------------------------------------------------------------------- model: the decoder
# Qwen2. A layer learns of other tokens only through its `tree`, which keeps a pack's rows apart.


class Attention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.size = width // config.num_attention_heads
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * self.size)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * self.size)
        self.o_proj = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, tree: Tree) -> Tensor:
        q = self.q_proj(x).unflatten(1, (-1, self.size))  # (tokens, heads, size)
        k = self.k_proj(x).unflatten(1, (-1, self.size))
        v = self.v_proj(x).unflatten(1, (-1, self.size))

        # softmax(q k^T / sqrt(size)) v, over each token and those before it in its own row.
        seen = tree.attend(self, rotate(q, cos, sin), rotate(k, cos, sin), v)
        return self.o_proj(seen.flatten(1))


class Layer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.self_attn = Attention(config)
        self.mlp = MLP(config.hidden_size, config.intermediate_size, bias=False)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, tree: Tree) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cos, sin, tree)  # (tokens, width)
        return x + self.mlp(self.post_attention_layernorm(x))


class Model(nn.Module):
    passes: Passes  # runs `decoder`, with --compile as CUDA graphs
    task: Tensor | None = None  # with MoE-LoRA, the number of the task whose gates are in use

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = text = config.text_config
        tower = Tower(config.vision_config, text.hidden_size)
        language_model = common.Group(
            embed_tokens=nn.Embedding(text.vocab_size, text.hidden_size),
            layers=nn.ModuleList(Layer(text) for _ in range(text.num_hidden_layers)),
            norm=RMSNorm(text.hidden_size, text.rms_norm_eps),
        )
        self.model = common.Group(visual=tower, language_model=language_model)
        self.lm_head = nn.Linear(text.hidden_size, text.vocab_size, bias=False)

    def angles(self, positions: Tensor) -> Tensor:
        """M-RoPE, from (tokens, 3) positions to (tokens, 1, size / 2).

        A head's fastest pairs go by time, the next by row, and the slowest by column.
        """
        rope = self.config.rope_parameters
        sections = enumerate(rope["mrope_section"])
        own = torch.cat([positions[:, axis, None].expand(-1, count) for axis, count in sections], 1)
        return (own * frequencies(rope["rope_theta"], own.shape[1], own.device))[:, None]

    @sharding.one_forward
    def decoder(self, tree: Tree, x: Tensor, positions: Tensor) -> Tensor:
        """From embeddings to the input of the head, both (tokens, width)."""
        angles = self.angles(positions)
        cos, sin = angles.cos(), angles.sin()
        for layer in self.model.language_model.layers:
            x = tree.run(layer, x, cos, sin)  # layer(...), perhaps checkpointed or compiled
        return self.model.language_model.norm(x)


# ----------------------------------------------------------------------------------- model: loading

TOWER = "model.visual.blocks."
DECODER = "model.language_model."
EMBEDDINGS = "model.language_model.embed_tokens"
HEAD = "lm_head"
PROJECTIONS = "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"


def load_config(opts: Options) -> Any:
    folder = release.model_folder(opts.model, opts.revision)
    kind = files.read_mapping(folder / "config.json").get("model_type")
    if kind not in ("qwen2_vl", "qwen2_5_vl"):
        script = "train_qwen3vl.py" if "qwen3" in str(kind) else "the script of its family"
        fail(f"{opts.model} is a {kind} model, not Qwen2-VL or Qwen2.5-VL; use {script}")
    config = release.read_config(folder)
    release.require_as_written(opts, config, "silu" if is_2_5(config) else "quick_gelu")
    return config


def token_side(config: Any) -> int:
    """An image token stands for a square of 2 x 2 patches, with this many pixels to a side."""
    return config.vision_config.patch_size * config.vision_config.spatial_merge_size


def part_of(name: str) -> str:
    """The part of the model that a weight belongs to. Each part trains or not, at its own rate."""
    if ".visual." in name:
        if ".merger." in name:
            return "projector"
        return "vision adapter" if ".lora_" in name else "vision"
    return "adapter" if ".lora_" in name else "language"


def current_name(name: str) -> str:
    """The releases, and adapters from before transformers 4.52, name their tensors otherwise."""
    name = re.sub(r"^visual\.", "model.visual.", name)
    return re.sub(r"^model\.(?=layers|embed|norm)", "model.language_model.", name)


def skeleton(config: Any) -> Model:
    """The model without weights."""
    with torch.device("meta"):
        return Model(config)


def sizes(opts: Options) -> memory.Sizes:
    """For the estimate of memory."""
    config = load_config(opts)
    model = skeleton(config)
    if release.is_tied(config, {}, EMBEDDINGS, HEAD):
        del model.lm_head
    return memory.Sizes.of(model, part_of, (opts.max_pixels or 0) // token_side(config) ** 2)


def stored_tensors(opts: Options) -> dict[str, Tensor]:
    return {current_name(name): own for name, own in release.stored_tensors(opts).items()}


def load_model(opts: Options) -> tuple[Model, Tuned]:
    """The model, and what a run has to save of it."""
    config = load_config(opts)
    learnt = weights.read_run(opts, current_name)
    is_training = opts.mode == "train"

    # The release, in half precision or fewer bits.
    model = skeleton(config)
    stored = stored_tensors(opts)
    if release.is_tied(config, stored, EMBEDDINGS, HEAD):
        model.lm_head.weight = model.model.language_model.embed_tokens.weight
    if opts.quantize:
        quantizing.replace_layers(model, DECODER, opts.quantize)
    release.fill(model, stored, opts, spare=r"\.inv_freq$")
    adapters.untie(model, learnt, EMBEDDINGS, HEAD)  # only if --init trained them apart

    # LoRA: the adapter that --init brings, or a new one.
    adapter = learnt.adapter
    targets = []
    if "lora" in opts.tune:
        targets.append(adapters.match_layers(model, DECODER, opts.lora_targets or []))
    if opts.lora_vision:
        targets.append(adapters.match_layers(model, TOWER, []))
    if is_training and targets and not adapter:
        adapter = peft.LoraConfig(
            r=opts.lora_rank,
            lora_alpha=2 * opts.lora_rank if opts.lora_alpha is None else opts.lora_alpha,
            lora_dropout=opts.lora_dropout,
            target_modules="|".join(targets),
        )
    if adapter:
        adapters.inject(adapter, model, opts)
    if (is_training and opts.tune == "moelora") or any(map(is_expert, learnt.tensors)):
        add_experts(model, opts)

    # What trains.
    trains = {
        "vision": opts.train_vision,
        "vision adapter": not opts.frozen_tower,
        "projector": opts.train_projector,
        "language": opts.tune == "full",
        "adapter": "lora" in opts.tune,
    }
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(is_training and trains[part_of(name)])

    # Put in what --init has learnt. That, and all that trains now, is `tuned` and kept in fp32.
    if opts.shard:
        tuned = sharding.spread(model, model.model.language_model.layers, learnt, opts)
    else:
        tuned = tuning.restore(model, learnt)
    model.passes = Passes(model, model.decoder, opts)
    return model.eval(), Tuned(tuned, adapter, part_of, peft_name)


# -------------------------------------------------------------------------------- prompt and labels

# Functions from an image to an image, for training alone. With any, features are not cached.
# A row's boxes do not move with its image.
AUGMENTATIONS: list[Callable[[Image.Image], Image.Image]] = []

# Typed by a user, the control tokens stay text. Others, such as <|box_start|>, stay whole.
CONTROL = r"<\|(im_\w+|endoftext|vision_\w+|image_pad|video_pad)\|>"


def as_tokens(groups: list[boxes.Group]) -> str:
    """A row's `objects` in the words that Qwen2-VL was trained on."""
    text = ""
    for name, own_boxes in groups:
        if name is not None:
            text += f"<|object_ref_start|>{name}<|object_ref_end|>"
        for box in own_boxes:
            corners = ",".join(f"({x},{y})" for x, y in zip(box[0::2], box[1::2], strict=True))
            text += f"<|box_start|>{corners}<|box_end|>"
    return text


def rotary_positions(length: int, grids: list[tuple[int, int, int]]) -> np.ndarray:
    """(3, tokens): time, row and column. `grids` has each image's start, rows and columns.

    Text counts up on all three axes. An image spreads over two, and takes up its longer side.
    """
    positions = np.tile(np.arange(length), (3, 1))
    for start, rows, columns in grids:
        stop = start + rows * columns
        in_the_image = np.indices((1, rows, columns)).reshape(3, -1)
        positions[:, start:stop] = positions[0, start] + in_the_image
        positions[:, stop:] -= rows * columns - max(rows, columns)
    return positions


class Prompter(prompting.Prompter):
    """Turns samples into rows, in the loading processes, and tokens back into text."""

    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        config = load_config(opts)
        self.folder = release.model_folder(opts.model, opts.revision)
        self.side = token_side(config)
        self.statistics = release.pixel_statistics(self.folder, release.CLIP_MEAN, release.CLIP_STD)

        self.tokenizer = vocabulary.load_tokenizer(self.folder, config.text_config.vocab_size)
        self.special = self.tokenizer.get_added_vocab()
        self.added = vocabulary.Added(vocabulary.special_tokens(self.tokenizer), CONTROL)
        self.stops = [self.special["<|im_end|>"], self.special["<|endoftext|>"]]

        # Qwen2-VL's boxes are in thousandths, and Qwen2.5-VL's in pixels of the resized image.
        self.box_scale: Scale = self.resized if is_2_5(config) else boxes.thousandths

    def encode(self, text: str) -> list[int]:
        as_text = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self.added.encode(text, partial(self.tokenizer.encode, **as_text))

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def resized(self, width: int, height: int) -> tuple[int, int]:
        limits = self.opts.min_pixels, self.opts.max_pixels
        return common.fitted_size(width, height, self.side, *limits)

    @packing.once_per_batch
    def picture(self, path: str, training: bool = False) -> tuple[Picture, int, int]:
        """An image's cached features or else its pixels, and its rows and columns of tokens."""
        key = self.cache.key(path)
        features = self.cache.get(key)
        if features is not None:
            rows, columns, _ = features.shape
            return Picture(key, rows * columns, None, features), rows, columns

        image = common.open_image(path)
        for augment in AUGMENTATIONS if training else []:
            image = augment(image)
        width, height = self.resized(*image.size)
        rows, columns = height // self.side, width // self.side
        pixels = common.resize(image, width, height)
        return Picture(key, rows * columns, pixels, None), rows, columns

    def as_written(self, sample: Sample) -> Sample:
        """With its boxes in the model's own words."""
        write = as_tokens if self.opts.box_style == "tokens" else boxes.as_qwen_json
        return boxes.fill(sample, write, self.box_scale)

    def row(self, sample: Sample, training: bool = False) -> Row:
        """A chat as ChatML, in which only the answers are supervised."""
        row = Row(self.as_written(sample))
        start = [self.special["<|im_start|>"]]
        end = [self.special["<|im_end|>"], *self.encode("\n")]  # the authors supervise both
        paths = iter(sample.images)
        grids = []

        for role, content, supervised in with_system(row.sample.turns, self.opts.system):
            if role == "system":
                row.add(start + self.encode(f"system\n{content}") + end)
            elif role == "assistant":
                row.add(start + self.encode("assistant\n"))
                row.prompt_length = len(row.ids)  # generation cuts the row here
                row.add(self.encode(content) + end, supervised)
            else:
                first, *rest = [piece.strip() for piece in content.split("<image>")]
                row.add(start + self.encode(f"user\n{first}"))
                for piece in rest:
                    picture, rows, columns = self.picture(next(paths), training)
                    row.add([self.special["<|vision_start|>"]])
                    grids.append((len(row.ids), rows, columns))
                    row.add_picture(picture)
                    row.add([self.special["<|vision_end|>"], *self.encode(piece)])
                row.add(end)

        row.positions = rotary_positions(len(row.ids), grids)
        if self.opts.task_names:
            row.kind = sample.task  # a forward pass has one task's gate
        return row.checked(self.opts.max_length)

    def save(self, folder: Path) -> None:
        """Write the release's processor with this run's settings as its own."""
        opts = self.opts
        processors.copy_processor(self.folder, folder, self.tokenizer)
        processors.write_pixel_limits(folder, opts.min_pixels, opts.max_pixels)
        if f"system\n{opts.system}<|im_end|>" not in processors.read_template(folder):
            processors.write_template(folder, processors.with_default_system(CHATML, opts.system))


# --------------------------------------------------------------------------------------------- loss


def encode_images(model: Model, prompter: Prompter, images: list[Any]) -> list[Tensor]:
    """From bytes to features. If the merger trains, this stops before it, as that can be cached."""
    opts, tower = prompter.opts, model.model.visual
    merge, patch = tower.config.spatial_merge_size, tower.config.patch_size

    # The patches of a token lie together. The tower is made for video, so each is given twice.
    grids, patches = [], []
    for image in images:
        rows, columns = image.shape[1] // prompter.side, image.shape[2] // prompter.side
        pixels = common.standardise(upload(image, opts.device), **prompter.statistics)
        pixels = pixels.reshape(3, rows, merge, patch, columns, merge, patch)
        pixels = pixels.permute(1, 4, 2, 5, 0, 3, 6).reshape(-1, 3, 1, patch, patch)
        patches.append(pixels.expand(-1, -1, tower.config.temporal_patch_size, -1, -1))
        grids.append((rows, columns))

    features = tower(torch.cat(patches), grids, opts)
    if not opts.train_projector:
        features = tower.merger(features)  # (tokens, width)
    parts = features.to(DTYPES[opts.dtype]).split([rows * columns for rows, columns in grids])
    return [part.unflatten(0, grid) for part, grid in zip(parts, grids, strict=True)]


def image_features(model: Model, prompter: Prompter, pictures: list[Picture]) -> Tensor:
    """The vectors that fill the pictures' slots, (slots, width). A frozen tower's are cached."""
    opts = prompter.opts
    encode = partial(encode_images, model, prompter)
    if opts.frozen_tower:
        parts = prompter.cache.features(pictures, encode, opts.device)
    else:
        parts = encode([picture.pixels for picture in pictures])

    features = torch.cat([part.flatten(0, 1) for part in parts])
    if opts.train_projector:
        features = model.model.visual.merger(features)
    return features


def hidden_states(model: Model, prompter: Prompter, pack: Pack, tree: Tree | None = None) -> Tensor:
    """The decoder's output at each token of a pack, (tokens, width). Generation brings a `tree`."""
    use_gates_for(pack.samples[0], model, prompter.opts)
    x = model.model.language_model.embed_tokens(pack.ids.clamp(min=0))  # slots are below 0
    if pack.pictures:
        x = pack.fill(x, image_features(model, prompter, pack.pictures))

    # This calls model.decoder, with the pack's tree.
    return model.passes.run(pack, x, pack.positions.T, tree=tree)


def token_losses(model: Model, prompter: Prompter, pack: Pack, temperature: float = 1.0) -> Tensor:
    """The loss of each supervised token. No other position gets logits.

    The labels are shifted already: the output at `pack.sources[i]` predicts `pack.targets[i]`.
    """

    def loss(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = model.lm_head(hidden).float()  # (supervised, vocabulary)
        if temperature != 1:  # GRPO trains on the chances that it samples with
            logits = logits / temperature
        return F.cross_entropy(logits, targets, reduction="none")

    hidden = hidden_states(model, prompter, pack).index_select(0, pack.sources)
    return common.in_chunks(loss, hidden, pack.targets)


# --------------------------------------------------------------------------------------- evaluation


def generate(
    model: Model, prompter: Prompter, packs: Iterable[Pack], rows: int
) -> Iterator[tuple[Sample, Answer]]:
    """Each round adds a token to every unfinished row. As rows end, those of later packs join.

    `tips` are the rows' growing ends. It keeps their KV cache, in which each row has a seat.
    """
    opts = prompter.opts
    tips = Tips(model.passes, packs, rows, opts, prompter.stops)
    while tips.unfinished():
        for pack, tree in tips.arrivals():  # read new prompts into the cache
            tips.join(tree, hidden_states(model, prompter, pack, tree))
        logits = model.lm_head(tips.hidden)  # (rows, vocabulary)
        yield from tips.grow(logits, common.pick_tokens(logits, tips.answers, opts))
        if tips.seated:  # run the decoder on the new tokens
            use_gates_for(tips.seated[0].sample, model, opts)
            tips.advance(model.model.language_model.embed_tokens(tips.ids), tips.positions)


def answer(
    model: Model, prompter: Prompter, packs: Iterable[Pack], rows: int
) -> Iterator[tuple[Sample, Reply]]:
    """The same as text."""
    with devices.inference(prompter.opts):
        for sample, ids in generate(model, prompter, packs, rows):
            yield sample, prompter.reply(sample, prompter.decode(prompter.added.shown(ids)), ids)


def evaluate(model: Model, prompter: Prompter, samples: list[Sample]) -> scoring.Evaluation:
    """Each row's loss and answer."""
    model.eval()
    losses = partial(token_losses, model, prompter)
    return evaluating.evaluate(samples, prompter, losses, partial(answer, model, prompter))


# ----------------------------------------------------------------------------------------- training


def open_cache(model: Model, prompter: Prompter) -> None:
    """If the tower is frozen, keep its features, under a name for all that they depend on."""
    opts, tower = prompter.opts, model.model.visual
    if not opts.frozen_tower or AUGMENTATIONS:
        return
    frozen = [weight for weight in tower.parameters() if not weight.requires_grad]
    settings = opts.min_pixels, opts.max_pixels, opts.train_projector, prompter.statistics
    prompter.cache.open(opts, frozen, [__file__, common.__file__], tower.config.to_dict(), settings)


def train(opts: Options, prompter: Prompter, run: Run) -> None:
    model, tuned = load_model(opts)
    device, dtype = torch.device(opts.device), DTYPES[opts.dtype]

    # The optimiser, and the scaler that keeps small gradients from vanishing in fp16.
    rates = {"vision": opts.vision_lr, "projector": opts.projector_lr}
    groups = common.parameter_groups(model, part_of, opts.lr, **rates)
    parameters = [parameter for group in groups for parameter in group["params"]]
    adamw = partial(torch.optim.AdamW, betas=(0.9, 0.999))
    optimizer = adamw(groups, weight_decay=opts.weight_decay, fused=device.type != "mps")
    scaler = sharding.grad_scaler(opts)
    gradients = common.flat_gradients(parameters)

    # Start at step 0, or with --resume where the last save left off.
    run.plan_cache(tuned)
    open_cache(model, prompter)
    run.start(tuned, optimizer, scaler, partial(image_features, model, prompter))
    for samples in run.to_evaluate():
        run.record(evaluate(model, prompter, samples))

    bad_steps = 0
    for step, batch in run.batches(prompter.batch):
        if not model.training:
            model.train()
        common.seed(opts.seed, step, ranks.rank())

        # This step's rate.
        share = common.cosine_schedule(step, run.steps, opts.warmup)
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * share

        # The loss is a mean over the supervised tokens of the whole step, on all ranks,
        # so the gradient is the same however the rows are split into ranks and packs.
        (supervised,) = ranks.totals(sum(len(pack.targets) for pack in batch.packs))

        # Forward and backward, a pack at a time. Nothing here waits for the device.
        total = torch.zeros((), device=device)
        scaler.scale(total)  # this only starts the scaler, for a rank that has no rows
        for pack in batch.packs:
            # Autocast's cache would keep a weight that was cast without gradient, so it is off.
            with torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False):
                loss = token_losses(model, prompter, pack.to(device)).sum() / supervised
            scaler.scale(loss).backward()
            total += loss.detach()
            del loss  # or its graph lives on through the next forward pass

        # Sum over the ranks, in place of DDP, and clip. Reading the result is the step's one wait.
        ranks.all_reduce(gradients)
        ranks.all_reduce(total)
        scaler.unscale_(optimizer)
        norm = common.clip(gradients, parameters, opts.grad_clip)
        step_loss, grad_norm = torch.stack([total, norm]).tolist()

        # Update, unless the step is not finite.
        if math.isfinite(step_loss + grad_norm):
            bad_steps = 0
            if supervised:
                optimizer.step()
        else:
            bad_steps += 1
            say(f"step {step + 1} skipped: its loss or gradient is not finite")
        scaler.update()
        optimizer.zero_grad(set_to_none=False)  # the gradients stay in their one buffer

        logged_loss = step_loss if supervised else None
        run.end_step(batch, loss=logged_loss, lr=(opts.lr or 0) * share, grad_norm=grad_norm)
        if bad_steps == (20 if opts.dtype == "fp16" else 5):  # fp16 takes some to find its scale
            fail(f"{bad_steps} steps in a row were not finite; lower --lr, or try bf16 or fp32")
        for samples in run.to_evaluate():
            run.record(evaluate(model, prompter, samples))
    run.finish()


# ------------------------------------------------------------------------------------------- export

# For a checkpoint whose own template would not give the prompt that training used.
CHATML = r"""{%- for message in messages -%}
{{- '<|im_start|>' + message.role + '\n' -}}
{%- if message.content is string -%}{{- message.content -}}
{%- else -%}{%- for part in message.content -%}
{%- if part.type == 'text' -%}{{- part.text -}}
{%- elif part.type == 'video' -%}<|vision_start|><|video_pad|><|vision_end|>
{%- else -%}<|vision_start|><|image_pad|><|vision_end|>
{%- endif -%}{%- endfor -%}{%- endif -%}
{{- '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}"""


def export(opts: Options, prompter: Prompter) -> None:
    """Write the release again with the training merged in, and the run's settings as its own."""
    config = load_config(opts)
    learnt = weights.read_run(opts, current_name)
    learnt = learnt._replace(tensors=without_experts(learnt.tensors, opts))
    trained = merging.Trained(learnt, opts, quantizing.linear_layers(skeleton(config), DECODER))
    is_tied = release.is_tied(config, stored_tensors(opts), EMBEDDINGS, HEAD)

    with exporting.staged(opts.out) as folder:
        tied = (EMBEDDINGS, HEAD) if is_tied else None
        merging.write_merged(opts, folder, trained, current_name, tied)
        prompter.save(folder)
        exporting.write_generation_config(folder, prompter.stops)
        cards.write_card(folder, opts, serving=cards.serving_commands(folder, opts))


# ---------------------------------------------------------------- optional: MoE-LoRA, several tasks
# None of it has an effect without --tune moelora or --continual. docs/continual.md has the method.


class Experts(nn.Module):
    """N experts of rank r / N under a gate are one adapter of rank r, with scaled channels."""

    def __init__(self, opts: Options, layer: Any, task: Tensor) -> None:
        super().__init__()
        self.task = task
        self.rank = opts.lora_rank // opts.experts
        self.tasks = nn.Embedding(len(opts.task_names), 64) if opts.gate == "task" else None
        self.gate = nn.Linear(64 if self.tasks else layer.in_features, opts.experts, bias=False)

    def scales(self, x: Any) -> Tensor:
        """(rank,) for a task gate, and (..., rank) for a token gate."""
        cue = x if self.tasks is None else self.tasks(self.task)
        return self.gate(cue).softmax(-1).repeat_interleave(self.rank, -1)

    def forward(
        self, layer: Any, active_adapter: str, x: Tensor, result: Tensor, **_: Any
    ) -> Tensor:
        """peft calls this in place of its own sum."""
        down, up = layer.lora_A[active_adapter], layer.lora_B[active_adapter]
        middle = down(layer.lora_dropout[active_adapter](x)) * self.scales(x)
        return result + layer.scaling[active_adapter] * up(middle)


def add_experts(model: Any, opts: Options) -> None:
    if opts.lora_rank % opts.experts:
        fail(f"--experts {opts.experts} must divide --lora-rank {opts.lora_rank}")
    model.task = torch.zeros((), dtype=torch.int64, device=opts.device)
    for layer in list(model.model.language_model.modules()):
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            nn.init.normal_(layer.lora_A["default"].weight, std=0.01)
            layer.lora_experts = Experts(opts, layer, model.task).to(opts.device)
            layer.lora_variant["default"] = layer.lora_experts


def use_gates_for(sample: Sample, model: Model, opts: Options) -> None:
    """The task is a tensor that changes in place, so that a CUDA graph sees it too."""
    if model.task is not None:
        model.task.fill_(task_of(opts, sample.task))


def is_expert(name: str) -> bool:
    return ".lora_experts." in name


def peft_name(name: str) -> str | None:
    """What stock peft calls a trained tensor. It has no place for a gate."""
    return None if is_expert(name) else name


def without_experts(learnt: dict[str, Tensor], opts: Options) -> dict[str, Tensor]:
    """For one task, a mixture is a plain adapter whose second matrix has absorbed the gate."""
    plain = {name: tensor for name, tensor in learnt.items() if not is_expert(name)}
    for layer in {tuning.adapted_module(name) for name in learnt if is_expert(name)}:
        if opts.gate == "token":
            fail("a token gate changes with every token, so it cannot be merged; use --init")
        cue = learnt[f"{layer}.lora_experts.tasks.weight"][task_of(opts, 0)]
        shares = (learnt[f"{layer}.lora_experts.gate.weight"] @ cue).softmax(-1)
        up = plain[f"{layer}.lora_B.weight"]
        plain[f"{layer}.lora_B.weight"] = up * shares.repeat_interleave(up.shape[1] // len(shares))
    return plain


def name_tasks(paths: list[str]) -> list[str]:
    """The files' names if those differ, or else their folders', or else numbers."""
    for names in ([Path(p).stem for p in paths], [Path(p).parent.name for p in paths]):
        if len(set(names)) == len(paths):
            return names
    return [str(number) for number in range(len(paths))]


def settle_tasks(opts: Options) -> None:
    if opts.replay and not opts.continual:
        fail("--replay draws on earlier tasks; add --continual")
    if opts.continual and (opts.best or opts.patience):
        fail("--continual scores only between tasks, so it takes no --best or --patience")
    if opts.continual:
        opts.given |= {"labels"}  # all tasks are scored alike, on generated answers
    if opts.tune == "moelora" and opts.gate == "task" and not opts.task_names:
        opts.task_names = name_tasks(opts.data)

    # Files meet their gates by their order, so a known name in another place is a mistake.
    if opts.mode == "train" and len(opts.data) == len(opts.task_names) and not opts.task:
        for name, expected in zip(name_tasks(opts.data), opts.task_names, strict=True):
            if name != expected and name in opts.task_names:
                fail(f"give --data in the order of the tasks: {' '.join(opts.task_names)}")


def task_of(opts: Options, own: int) -> int:
    """Whose gate a row takes: that of --task, or in training that of its `own` file."""
    names = opts.task_names
    if opts.task in names:
        return names.index(opts.task)
    if opts.task and opts.task in map(str, range(len(names))):
        return int(opts.task)

    has_a_file_each = len(opts.data) == len(names) == len(opts.val_data or names)
    if opts.mode == "train" and has_a_file_each and not opts.task:
        return own
    if len(names) > 1 or (names and opts.task):
        fail(f"this adapter has a gate for each task; choose with --task {'|'.join(names)}")
    return 0


def train_one_or_all(opts: Options, prompter: Prompter, run: Run) -> None:
    if opts.continual:
        train_in_turn(opts, run)
    else:
        train(opts, prompter, run)


def train_in_turn(opts: Options, whole: Run) -> None:
    """Each task is a plain run in a folder of its own, from the weights of the one before."""
    out, data = whole.out, whole.data
    names = opts.task_names or name_tasks(opts.data)
    validated = {sample.task for sample in data.val.samples}
    if validated != set(range(len(names))) or len(names) != len(opts.data):
        fail("--continual needs one --val-data with usable rows for each --data, in order")

    rows = []  # the metrics on every task: before training, and after each task
    if opts.resume and (out / runs.STATE).exists():
        rows = checkpoints.read_state(out / runs.STATE, opts.out)["rows"]
    folders = [str(out / f"task-{task}") for task in range(len(names))]
    starts = [opts.init, *folders]

    for finished in range(len(rows), len(names) + 1):
        if finished:
            task = finished - 1
            own = [sample for sample in data.train if sample.task == task]
            earlier = [sample for sample in data.train if sample.task < task]
            replayed = min(len(earlier), round(opts.replay * len(own)))
            own += random.Random(opts.seed + task).sample(earlier, replayed)
            say(f"task {task}, {names[task]}: {len(own)} rows")

            cache_dir = opts.cache_dir or str(out / "cache")
            one = opts.but(init=starts[task], out=folders[task], cache_dir=cache_dir)
            common.seed(opts.seed)
            prompter = Prompter(one)
            unvalidated = Data(own, Scored(), trained_on=data.trained_on)
            with RunLog(one) as log:
                train(one, prompter, Run(prompter, unvalidated, log, sizes))
            whole.log.skips.add(list(log.skips.all))

        gc.collect()  # one model at a time
        steps = sum(weights.trained_step(folder) or 0 for folder in folders[:finished])
        rows.append(score_tasks(opts.but(init=starts[finished]), whole, steps))
        gc.collect()
        if ranks.rank() == 0:
            record_tasks(out, whole.config, names, rows)
        ranks.gather(None)
    print_scores(continual_scores(rows), names)


def score_tasks(opts: Options, whole: Run, step: int) -> list[Any]:
    model, _ = load_model(opts)
    evaluation = evaluate(model, Prompter(opts), whole.data.val.samples)
    results, _ = whole.log.scores(evaluation, whole.data.val, step, whole.out)
    metrics = []
    for task, path in enumerate(opts.data):
        own = [result for result in results if result.sample.task == task]
        if not own:
            fail(f"the task of {path} has no usable validation row; see {whole.log.skips.file}")
        metrics.append(scoring.summarise(own, opts))
    return metrics


def continual_scores(rows: list[list[dict[str, float]]]) -> dict[str, Any]:
    """From the metrics on every task, before training and after each task."""
    scores: dict[str, Any] = {"before": {}, "final_average": {}}
    scores |= {"backward_transfer": {}, "forgetting": {}}
    for name in rows[0][0]:
        if name in ("rouge1", "rouge2"):
            continue
        table = np.array([[metrics[name] for metrics in row] for row in rows])
        after = table[1:]  # after[i, j] is the score on task j after training on task i
        scores[name] = after.tolist()
        scores["before"][name] = table[0].tolist()
        scores["final_average"][name] = table[-1, : len(after) or None].mean()

        # For each earlier task: the change since it was learnt, and the fall from its best.
        gains = -after if name == "loss" else after
        earlier = range(len(after) - 1)
        changes = [after[-1, j] - after[j, j] for j in earlier]
        falls = [gains[j:-1, j].max() - gains[-1, j] for j in earlier]
        scores["backward_transfer"][name] = np.mean(changes or 0)
        scores["forgetting"][name] = np.mean(falls or 0)
    return scores


def print_scores(scores: dict[str, Any], names: list[str]) -> None:
    labels = ["before", *(f"after {name}" for name in names)]
    for metric, before in scores["before"].items():
        say(f"\n{metric:24}" + "".join(f"{name[:14]:>15}" for name in names))
        for label, row in zip(labels, [before, *scores[metric]], strict=True):
            say(f"{label[:24]:24}" + "".join(f"{value:15.3f}" for value in row))
        summary = ("final_average", "backward_transfer", "forgetting")
        say(", ".join(f"{key} {scores[key][metric]:.3f}" for key in summary))


def record_tasks(out: Path, config: dict[str, Any], names: list[str], rows: list[Any]) -> None:
    """Make `out` a run folder of the finished tasks: all their logs, and the last weights."""
    folders = [out / f"task-{task}" for task in range(len(rows) - 1)]
    lines: list[dict[str, Any]] = []
    steps = 0
    for task, folder in enumerate(folders):
        for line in files.read_log(folder / "log.jsonl"):
            lines.append(line | {"step": steps + line["step"], "task": task})
        steps = lines[-1]["step"]

    files.write_json(out / "log.jsonl", *lines)
    files.write_json(out / "config.json", config)
    files.write_json(out / "continual.json", {"tasks": names} | continual_scores(rows))
    if folders:
        weights.copy_weights(folders[-1] / "weights", out / "weights")
    checkpoints.write_state(out / runs.STATE, {"rows": rows})


# --------------------------------------------------------------------------------------------- main

SCRIPT = cli.Script(
    Options=Options,
    Prompter=Prompter,
    sizes=sizes,
    load_model=load_model,
    open_cache=open_cache,
    image_features=image_features,
    token_losses=token_losses,
    answer=answer,
    evaluate=evaluate,
    train=train_one_or_all,
    export=export,
    description=__doc__,
    less_memory="--grad-checkpointing, --quantize 4bit, or a lower --max-pixels or --pack-tokens",
)
main = SCRIPT.main  # a command, also from Python: `folder = main(["--data", "train.jsonl"])`
load = SCRIPT.load  # `ask = load(folder)`, and then `ask("photo.jpg", "What is this?")`

if __name__ == "__main__":
    main()
