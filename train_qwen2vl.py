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

# Read train_smolvlm.py first. vltune/api.py documents the library that both scripts use.
# The core of this file is Attention, Layer, Model, Prompter.row, token_losses and train.

# Import common first, because it says what to install if a dependency is missing.
if not __package__:
    import common
else:  # as vltune.train_qwen2vl, in a program that may have a `common` of its own
    import vltune.common as common  # type: ignore[no-redef]

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import peft
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from vltune import api, ranks
from vltune.api import (
    NonNegativeFloat,
    PositiveInt,
    Fraction,
    FromInit,
    Grid,
    Pack,
    Row,
    Sample,
    Saved,
    Tree,
)
from vltune.data import boxes
from vltune.model import processors
from vltune.tree.varlen import VarlenAttention

# ------------------------------------------------------------------------------------------ options

SYSTEM = "You are a helpful assistant."
PROJECTIONS = "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"


@dataclass
class Options(api.Options):
    """configs/qwen.yaml has the authors' hyperparameters. --help also lists the shared options."""

    model: str = "Qwen/Qwen2-VL-2B-Instruct"  # a Hugging Face id, or a folder
    out: str = "runs/qwen2vl"
    # enlarge images to at least this area (default: the checkpoint's)
    min_pixels: Saved[PositiveInt | None] = None
    # shrink images to at most this area (default: the checkpoint's, but at most 1,024 tokens)
    max_pixels: Saved[PositiveInt | None] = None
    # how boxes are written (default: tokens for Qwen2-VL, and json for Qwen2.5-VL)
    box_style: Saved[Literal["tokens", "json"] | None] = None

    tune: Literal["lora", "moelora", "full", "frozen"] = "lora"  # how the language model trains
    lora_rank: PositiveInt = 16  # the LoRA rank
    # rows per device (default: 16, or without --max-steps 8 or 4 for a small dataset)
    batch_size: PositiveInt | None = None
    # the peak learning rate (default: 3e-4, or 3e-5 for --tune full)
    lr: NonNegativeFloat | None = None
    warmup: Fraction = 0.03  # the fraction of the steps that is learning rate warmup
    weight_decay: NonNegativeFloat = 0.0  # AdamW weight decay, on matrices only
    grad_clip: NonNegativeFloat = 1.0  # the maximum gradient norm; 0 turns it off

    experts: FromInit[PositiveInt] = 4  # MoE-LoRA: the number of experts, which share the LoRA rank
    # MoE-LoRA: what the experts' router depends on
    gate: FromInit[Literal["task", "token"]] = "task"
    # MoE-LoRA: the task whose gate is used outside training, as a name or a number from 0
    task: str | None = None
    # the names of the tasks (default: those of the --data files)
    task_names: FromInit[list[str]] = api.listed()
    # continual learning: train on the --data files in turn, and score all --val-data after each
    continual: api.ForTraining[bool] = False
    # with --continual, replay rows of earlier tasks, as this fraction of the current task's rows
    replay: api.ForTraining[Fraction] = 0.0

    family = "qwen2vl"
    model_types = ("qwen2_vl", "qwen2_5_vl")
    image_flags = ("max_pixels",)
    reads = ("objects",)

    def resolve_defaults(self) -> None:
        """Fill in the defaults that depend on the checkpoint, and refuse another architecture."""
        folder, config, _ = self.checkpoint
        text = config.text_config
        self.require(
            hidden_act=(text.hidden_act, "silu"),
            rope_type=(text.rope_parameters["rope_type"].replace("mrope", "default"), "default"),
            use_sliding_window=(bool(getattr(text, "use_sliding_window", False)), False),
            tower_act=(config.vision_config.hidden_act, "silu" if is_2_5(config) else "quick_gelu"),
        )

        if self.system is None:
            self.system = SYSTEM
        if self.lr is None:
            self.lr = 3e-5 if self.tune == "full" else 3e-4
            if self.train_vision and self.vision_lr is None:
                self.vision_lr = 3e-5  # full fine-tuning takes a tenth of LoRA's learning rate
        if self.lora_targets is None:
            self.lora_targets = PROJECTIONS.split()
        if self.box_style is None:
            self.box_style = "json" if is_2_5(config) else "tokens"

        area = token_side(config) ** 2
        limits = processors.pixel_limits(folder, self.min_pixels, self.max_pixels, area)
        self.min_pixels, self.max_pixels = limits
        resolve_tasks(self)

    def without_effect(self) -> dict[str, str]:
        reasons = super().without_effect()
        if self.tune != "moelora":
            reasons |= dict.fromkeys(["experts", "gate"], "without --tune moelora")
        if not self.task_names:
            reasons["task"] = "without the task gates of --tune moelora"
        return reasons


# ------------------------------------------------------------------------ model: the vision encoder
# A ViT takes images of any size as one sequence of patches. A merger then turns each group of 2 x 2
# patches into one decoder token. Qwen2.5-VL's ViT uses RMSNorm, SwiGLU and, in most blocks, window
# attention. The modules are named as in transformers, and `width` means the hidden size.


def is_2_5(config: Any) -> bool:
    return config.model_type.startswith("qwen2_5")


def token_side(config: Any) -> int:
    """The side, in pixels, of the square of 2 x 2 patches that one image token covers."""
    return config.vision_config.patch_size * config.vision_config.spatial_merge_size


def frequencies(theta: float, count: int, device: torch.device) -> Tensor:
    """RoPE's inverse frequencies (`inv_freq`), from the highest to the lowest."""
    return 1 / theta ** (torch.arange(count, device=device) / count)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE in its rotate-half form."""
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


class RMSNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return api.rms_norm(x, self.weight, self.eps)


class MLP(nn.Module):
    def __init__(self, width: int, inner: int, bias: bool) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner, bias)
        self.up_proj = nn.Linear(width, inner, bias)
        self.down_proj = nn.Linear(inner, width, bias)
        self.gate_up = api.FusedMatmul()

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x, self.gate_proj, self.up_proj)
        return api.linear(self.down_proj, F.silu(gate) * up)


class QuickMLP(nn.Module):
    """An MLP with CLIP's QuickGELU activation."""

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

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, windows: VarlenAttention) -> Tensor:
        fused = self.attn.qkv(self.norm1(x)).unflatten(1, (3, self.heads, -1))
        q, k, v = fused.unbind(1)  # each (patches, heads, head_dim)
        attn_out = windows.attend(rotate(q, cos, sin), rotate(k, cos, sin), v)
        x = x + self.attn.proj(attn_out.flatten(1))
        return x + self.mlp(self.norm2(x))


class Merger(nn.Module):
    """The projector, from (tokens, 4 x the vision encoder's width) to the decoder's width."""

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
        """Return each patch's row and column, (tokens, 4, 2), and each token's window, (tokens,).

        `grids` has the rows and columns of tokens in each image.
        """
        config, merge = self.config, self.config.spatial_merge_size
        coords, window_ids = [], []
        first_window = 0  # the id of the current image's first window
        for rows, columns in grids:
            tokens = np.indices((rows, columns)).reshape(2, -1).T
            coords.append(tokens[:, None] * merge + np.indices((merge, merge)).reshape(2, -1).T)

            side = max(rows, columns)  # the side of a window, in tokens
            if is_2_5(config):
                side = config.window_size // (merge * config.patch_size)
            window_ids.append(first_window + tokens[:, 0] // side * columns + tokens[:, 1] // side)
            first_window += rows * columns
        return np.concatenate(coords), np.concatenate(window_ids)

    def forward(self, patches: Tensor, grids: list[tuple[int, int]], opts: Options) -> Tensor:
        """Return the input of the merger, (tokens, 4 x width)."""
        config, merged = self.config, self.config.spatial_merge_size**2

        # Sort the tokens so that each window is contiguous. Each image stays contiguous too.
        coords, ids = self.layout(grids)  # each token's patch coordinates and window id
        order = ids.argsort(kind="stable")
        images = VarlenAttention([merged * rows * columns for rows, columns in grids], opts)
        windows = VarlenAttention((merged * np.unique(ids, return_counts=True)[1]).tolist(), opts)
        x = common.embed_patches(self.patch_embed.proj, patches).view(len(order), -1)
        x = x.index_select(0, api.upload(order, x.device)).view(-1, self.width)  # (patches, width)

        # 2-D RoPE: half of the frequencies encode a patch's row, and the other half its column.
        inv_freq = frequencies(10000, self.width // config.num_heads // 4, x.device)
        rows_and_columns = api.upload(coords[order].reshape(-1, 2), x.device)
        angles = rows_and_columns[:, :, None] * inv_freq
        angles = angles.flatten(1)[:, None]  # (patches, 1, head_dim / 2)
        cos, sin = angles.cos(), angles.sin()

        for depth, block in enumerate(self.blocks):
            is_full_attention = not is_2_5(config) or depth in config.fullatt_block_indexes
            x = (images if is_full_attention else windows).run(block, x, cos, sin)
        return x.view(len(order), -1).index_select(0, api.upload(order.argsort(), x.device))


# ------------------------------------------------------------------------------- model: the decoder
# The decoder is Qwen2. All attention goes through `tree`, which keeps the rows of a pack apart.


class Attention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.head_dim = width // config.num_attention_heads
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * self.head_dim)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * self.head_dim)
        self.o_proj = nn.Linear(width, width, bias=False)
        self.qkv = api.FusedMatmul()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, tree: Tree) -> Tensor:
        # Project with one fused matmul, and reshape each to (tokens, heads, head_dim).
        q, k, v = self.qkv(x, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (t.unflatten(1, (-1, self.head_dim)) for t in (q, k, v))

        # Causal attention within each row: softmax(q k^T / sqrt(head_dim)) v.
        attn_out = tree.attend(self, rotate(q, cos, sin), rotate(k, cos, sin), v)
        return api.linear(self.o_proj, attn_out.flatten(1))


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


class Model(api.VLM):
    TOWER = "model.visual.blocks"
    LAYERS = "model.language_model.layers"
    EMBEDDINGS = "model.language_model.embed_tokens"
    UNUSED = r"\.inv_freq$"
    STATISTICS = api.CLIP

    task: Tensor | None = None  # with MoE-LoRA, the index of the task whose gates are in use

    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        config, text = self.config, self.config.text_config
        tower = Tower(config.vision_config, text.hidden_size)
        language_model = common.Group(
            embed_tokens=nn.Embedding(text.vocab_size, text.hidden_size),
            layers=nn.ModuleList(Layer(text) for _ in range(text.num_hidden_layers)),
            norm=RMSNorm(text.hidden_size, text.rms_norm_eps),
        )
        self.model = common.Group(visual=tower, language_model=language_model)
        self.lm_head = nn.Linear(text.hidden_size, text.vocab_size, bias=False)

    @staticmethod
    def part_of(name: str) -> str:
        """A parameter's part of the model, which decides if it trains and at what learning rate."""
        if not name.startswith(("model.", "lm_head.")):
            return "added"  # a module of your own, which the checkpoint lacks
        if ".visual." in name:
            if ".merger." in name:
                return "projector"
            return "vision adapter" if ".lora_" in name else "vision"
        return "adapter" if ".lora_" in name else "language"

    @staticmethod
    def current_name(name: str) -> str:
        """Pretrained checkpoints, and adapters from before transformers 4.52, use older names."""
        name = re.sub(r"^visual\.", "model.visual.", name)
        return re.sub(r"^model\.(?=layers|embed|norm)", "model.language_model.", name)

    def encode_images(self, images: list[Tensor]) -> list[Tensor]:
        """Encode each image to the input of the merger, (tokens, 4 x the encoder's width)."""
        config, side = self.config.vision_config, token_side(self.config)
        merge, patch = config.spatial_merge_size, config.patch_size

        # A token's patches are contiguous. The encoder expects two frames, so an image is repeated.
        grids, patches = [], []
        for pixels in images:
            rows, columns = pixels.shape[1] // side, pixels.shape[2] // side
            pixels = pixels.reshape(3, rows, merge, patch, columns, merge, patch)
            pixels = pixels.permute(1, 4, 2, 5, 0, 3, 6).reshape(-1, 3, 1, patch, patch)
            patches.append(pixels.expand(-1, -1, config.temporal_patch_size, -1, -1))
            grids.append((rows, columns))

        features = self.model.visual(torch.cat(patches), grids, self.opts)
        return list(features.split([rows * columns for rows, columns in grids]))

    def project(self, features: Tensor) -> Tensor:
        return self.model.visual.merger(features)  # (tokens, width)

    def angles(self, positions: Tensor) -> Tensor:
        """Map (tokens, 3) position ids to M-RoPE's angles, (tokens, 1, head_dim / 2).

        The highest frequencies encode the time, the next the row, and the lowest the column.
        """
        rope = self.config.text_config.rope_parameters
        sections = enumerate(rope["mrope_section"])
        ids = torch.cat([positions[:, axis, None].expand(-1, count) for axis, count in sections], 1)
        return (ids * frequencies(rope["rope_theta"], ids.shape[1], ids.device))[:, None]

    def decoder(self, tree: Tree, x: Tensor, positions: Tensor) -> Tensor:
        """Map the input embeddings to the final hidden states. Both are (tokens, width)."""
        angles = self.angles(positions)
        cos, sin = angles.cos(), angles.sin()
        for layer in self.model.language_model.layers:
            x = tree.run(layer, x, cos, sin)  # layer(...), perhaps checkpointed or compiled
        return self.model.language_model.norm(x)

    def forward(self, pack: Pack, tree: Tree | None = None) -> Tensor:
        """Return a pack's final hidden states. Generation passes its KV cache as `tree`."""
        self.use_gates_for(pack.samples[0])
        x = self.model.language_model.embed_tokens(pack.ids.clamp(min=0))  # image slots are < 0
        if pack.pictures:
            x = pack.fill(x, self.image_features(pack.pictures))
        return self.run_decoder(pack, x, pack.positions.T, tree=tree)

    # The remaining methods are for MoE-LoRA, which has its own section below.

    def use_gates_for(self, sample: Sample) -> None:
        """Select the sample's task. The tensor is updated in place, so that CUDA graphs see it."""
        if self.task is not None:
            self.task.fill_(task_of(self.opts, sample.task))

    def token_inputs(self, ids: Tensor, positions: Tensor, sample: Sample) -> Sequence[Tensor]:
        self.use_gates_for(sample)
        return super().token_inputs(ids, positions, sample)

    def peft_name(self, name: str) -> str | None:
        """peft cannot load the gates, so they have no name in its format."""
        return None if is_expert(name) else name


def load_model(opts: Options) -> Model:
    model = Model.load(opts)
    lora = peft.LoraConfig(
        r=opts.lora_rank,
        lora_alpha=2 * opts.lora_rank if opts.lora_alpha is None else opts.lora_alpha,
        lora_dropout=opts.lora_dropout,
    )
    model.add_lora(lora)
    had_experts = any(map(is_expert, model.init_state.tensors))
    if had_experts or (opts.is_training and opts.tune == "moelora"):
        add_experts(model, opts)

    # Choose which parts of the model train.
    trains = {
        "vision": opts.train_vision,
        "vision adapter": not opts.frozen_tower,
        "projector": opts.train_projector,
        "language": opts.tune == "full",
        "adapter": opts.has_lora,
        "added": True,
    }
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(opts.is_training and trains[model.part_of(name)])
    return model.ready()


# -------------------------------------------------------------------------------- prompt and labels

# Image transforms that apply only in training. Adding one turns the feature cache off.
# A row's bounding boxes are not transformed with its image.
AUGMENTATIONS: list[Callable[[Image.Image], Image.Image]] = []


def as_tokens(groups: list[boxes.Group]) -> str:
    """Format a row's `objects` with the special box tokens that Qwen2-VL was trained on."""
    text = ""
    for name, group_boxes in groups:
        if name is not None:
            text += f"<|object_ref_start|>{name}<|object_ref_end|>"
        for box in group_boxes:
            corners = ",".join(f"({x},{y})" for x, y in zip(box[0::2], box[1::2], strict=True))
            text += f"<|box_start|>{corners}<|box_end|>"
    return text


def rotary_positions(length: int, grids: list[tuple[int, int, int]]) -> np.ndarray:
    """M-RoPE position ids, (3, tokens): time, row and column. Text counts up on all three axes.

    `grids` has each image's start, rows and columns. An image's tokens are numbered by row and by
    column, and the text after it resumes max(rows, columns) positions after its start.
    """
    positions = np.tile(np.arange(length), (3, 1))
    for start, rows, columns in grids:
        stop = start + rows * columns
        in_the_image = np.indices((1, rows, columns)).reshape(3, -1)
        positions[:, start:stop] = positions[0, start] + in_the_image
        positions[:, stop:] -= rows * columns - max(rows, columns)
    return positions


class Prompter(api.Prompter):
    STOPS = ("<|im_end|>", "<|endoftext|>")
    CONTROL = r"<\|(im_\w+|endoftext|vision_\w+|image_pad|video_pad)\|>"
    AUGMENTATIONS = AUGMENTATIONS

    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        self.side = token_side(self.config)

        # Box coordinates run from 0 to 1000 in Qwen2-VL, and are resized pixels in Qwen2.5-VL.
        self.box_scale: boxes.Scale = self.resized if is_2_5(self.config) else boxes.thousandths

    def resized(self, width: int, height: int) -> tuple[int, int]:
        """Fit an image within the pixel limits in whole tokens, keeping its aspect ratio."""
        limits = self.opts.min_pixels, self.opts.max_pixels
        return common.fitted_size(width, height, self.side, *limits)

    def grid(self, width: int, height: int) -> Grid:
        columns, rows = (pixels // self.side for pixels in self.resized(width, height))
        return Grid(rows, columns, tokens=rows * columns)

    def pixels(self, image: Image.Image, grid: Grid) -> Tensor:
        return common.resize(image, grid.columns * self.side, grid.rows * self.side)

    def as_written(self, sample: Sample) -> Sample:
        """Return the sample with its boxes written in the model's syntax."""
        write = as_tokens if self.opts.box_style == "tokens" else boxes.as_qwen_json
        return boxes.fill(sample, write, self.box_scale)

    def row(self, sample: Sample, training: bool = False) -> Row:
        """Tokenize a chat as ChatML. Only the answers are supervised."""
        row = Row(self.as_written(sample))
        start = [self.special["<|im_start|>"]]
        end = [self.special["<|im_end|>"], *self.encode("\n")]  # the authors train on both tokens
        paths = iter(sample.images)
        grids = []

        for role, content, supervised in self.turns(row.sample):
            if role == "system":
                row.add(start + self.encode(f"system\n{content}") + end)
            elif role == "assistant":
                row.add(start + self.encode("assistant\n"))
                row.prompt_length = len(row.ids)  # generation starts here
                row.add(self.encode(content) + end, supervised)
            else:
                first, *rest = [piece.strip() for piece in content.split("<image>")]
                row.add(start + self.encode(f"user\n{first}"))
                for piece in rest:
                    picture = self.picture(next(paths), training)
                    row.add([self.special["<|vision_start|>"]])
                    grids.append((len(row.ids), *picture.grid))
                    row.add_picture(picture)
                    row.add([self.special["<|vision_end|>"], *self.encode(piece)])
                row.add(end)

        row.positions = rotary_positions(len(row.ids), grids)
        if self.opts.task_names:
            row.kind = sample.task  # a forward pass uses one task's gates, so do not mix tasks
        return row.checked(self.opts.max_length)

    def shown(self, ids: list[int]) -> str:
        return self.decode(self.added.shown(ids))

    def text_parts(self, question: str) -> list[str]:
        """`row` strips the text around an image, and the template that a server uses does not."""
        return [text.strip() for text in question.split("<image>")]

    def save(self, folder: Path) -> None:
        """Write the pretrained checkpoint's processor, with this run's settings as its defaults."""
        opts = self.opts
        processors.copy_processor(self.folder, folder, self.tokenizer)
        processors.write_pixel_limits(folder, opts.min_pixels, opts.max_pixels)
        if f"system\n{opts.system}<|im_end|>" not in processors.read_template(folder):
            processors.write_template(folder, processors.with_default_system(CHATML, opts.system))


# --------------------------------------------------------------------------------------------- loss


def token_losses(model: Model, pack: Pack, temperature: float = 1.0) -> Tensor:
    """Return the cross-entropy of each supervised token. No other logits are computed.

    The labels are already shifted: `pack.logit_positions[i]` predicts `pack.targets[i]`.
    Evaluation calls this too, so put a change that is only for training under `if model.training`.
    """

    def loss(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = model.lm_head(hidden).float()  # (supervised, vocabulary)
        if temperature != 1:  # GRPO trains on the distribution that it samples from
            logits = logits / temperature
        return F.cross_entropy(logits, targets, reduction="none")

    hidden = model(pack).index_select(0, pack.logit_positions)
    return common.in_chunks(loss, hidden, pack.targets)


def evaluate(model: Model, prompter: Prompter, samples: list[Sample]) -> api.Evaluation:
    """Return each sample's loss and generated answer, from which the metrics are computed."""
    return api.evaluate(model, prompter, samples, token_losses)


# ----------------------------------------------------------------------------------------- training


def train(opts: Options, data: api.Data | None = None) -> None:
    """--continual calls this once for each task, with that task's data."""
    prompter = Prompter(opts)
    if data is None:
        data = api.read_data(opts, prompter)  # also splits it, and fills in defaults
    api.plan_memory(opts, Model, prompter)  # on a GPU, chooses --pack-tokens
    model = load_model(opts)

    # Mixed precision: trained weights stay in fp32, and the scaler keeps fp16 from underflowing.
    device, dtype = torch.device(opts.device), common.DTYPES[opts.dtype]
    scaler = common.grad_scaler(opts)

    learning_rates = {"vision": opts.vision_lr, "projector": opts.projector_lr}
    groups = common.parameter_groups(model, model.part_of, opts.lr, **learning_rates)
    parameters = [parameter for group in groups for parameter in group["params"]]
    adamw = partial(torch.optim.AdamW, betas=(0.9, 0.999))
    optimizer = adamw(groups, weight_decay=opts.weight_decay, fused=device.type != "mps")
    gradients = common.flat_gradients(parameters)

    # The run folder. With --resume, this restores the weights, the optimizer and the step.
    run = api.Run(opts, data, model, prompter, optimizer, scaler, evaluate)
    run.cache_features()
    run.evaluate()  # the baseline

    for step, batch in run.batches():
        common.seed(opts.seed, step, ranks.rank())

        # Set this step's learning rate.
        lr_scale = common.cosine_schedule(step, run.steps, opts.warmup)
        for group in optimizer.param_groups:
            group["lr"] = group["base_lr"] * lr_scale

        # The loss is a mean over the supervised tokens of the whole step, on all ranks,
        # so the gradient is the same however the rows are split into ranks and packs.
        (supervised,) = ranks.all_reduce_ints(sum(len(pack.targets) for pack in batch.packs))

        # Accumulate gradients, one pack at a time. Nothing here synchronizes with the GPU.
        total = torch.zeros((), device=device)
        scaler.scale(total)  # this only initialises the scaler, for a rank that has no rows
        for pack in batch.packs:
            # The cast cache is off, as it could keep a weight that was cast under no_grad.
            with torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False):
                loss = token_losses(model, pack.to(device)).sum() / supervised
            scaler.scale(loss).backward()
            total += loss.detach()
            del loss  # or its autograd graph would outlive the next forward pass

        # All-reduce in place of DDP, and clip. Reading the result is the step's only GPU sync.
        ranks.all_reduce(gradients)
        ranks.all_reduce(total)
        scaler.unscale_(optimizer)
        norm = common.clip(gradients, parameters, opts.grad_clip)
        step_loss, grad_norm = torch.stack([total, norm]).tolist()

        # Skip the update if the loss or gradient is not finite. Several such steps end the run.
        if supervised and math.isfinite(step_loss + grad_norm):
            optimizer.step()
        scaler.update()
        optimizer.zero_grad(set_to_none=False)  # the gradients stay views of the flat buffer
        run.log(step, loss=step_loss, lr=(opts.lr or 0) * lr_scale, grad_norm=grad_norm)

        if run.is_due(opts.save_every):
            run.save()
        if run.is_due(opts.eval_every):
            run.evaluate()
        if run.is_due(run.val_loss_every):  # a short run gets a validation curve too
            run.evaluate(loss_only=True)
        if run.should_stop():  # after Ctrl-C or SIGTERM, or when --patience runs out
            break

    run.save()
    run.report()  # the final scores, the control with shuffled images, and the verdict


# ------------------------------------------------------------------------------------------- export

# This chat template replaces the checkpoint's if that one would not reproduce the training prompt.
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


# ---------------------------------------------------------------- optional: MoE-LoRA, several tasks
# This section has no effect without --tune moelora or --continual. docs/continual.md explains both.


class Experts(nn.Module):
    """N experts of rank r / N, computed as one rank-r LoRA whose channels the gate scales."""

    def __init__(self, opts: Options, layer: Any, task: Tensor) -> None:
        super().__init__()
        self.task = task
        self.rank = opts.lora_rank // opts.experts
        self.tasks = nn.Embedding(len(opts.task_names), 64) if opts.gate == "task" else None
        self.gate = nn.Linear(64 if self.tasks else layer.in_features, opts.experts, bias=False)

    def scales(self, x: Any) -> Tensor:
        """Each channel's gate weight: (rank,) for a task gate, or (..., rank) for a token gate."""
        gate_input = x if self.tasks is None else self.tasks(self.task)
        return self.gate(gate_input).softmax(-1).repeat_interleave(self.rank, -1)

    def forward(
        self, layer: Any, active_adapter: str, x: Tensor, result: Tensor, **_: Any
    ) -> Tensor:
        """peft calls this instead of its own code to add the LoRA update to `result`."""
        down, up = layer.lora_A[active_adapter], layer.lora_B[active_adapter]
        low_rank = down(layer.lora_dropout[active_adapter](x)) * self.scales(x)
        return result + layer.scaling[active_adapter] * up(low_rank)


def add_experts(model: Any, opts: Options) -> None:
    if opts.lora_rank % opts.experts:
        api.fail(f"--experts {opts.experts} must divide --lora-rank {opts.lora_rank}")
    model.task = torch.zeros((), dtype=torch.int64, device=opts.device)
    for layer in list(model.model.language_model.modules()):
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            nn.init.normal_(layer.lora_A["default"].weight, std=0.01)
            layer.lora_experts = Experts(opts, layer, model.task).to(opts.device)
            layer.lora_variant["default"] = layer.lora_experts


def is_expert(name: str) -> bool:
    return ".lora_experts." in name


def without_experts(tensors: dict[str, Tensor], opts: Options) -> dict[str, Tensor]:
    """Convert MoE-LoRA to a plain LoRA for one task, by folding the gate weights into lora_B."""
    plain = {name: tensor for name, tensor in tensors.items() if not is_expert(name)}
    for layer in {name.partition(".lora_")[0] for name in tensors if is_expert(name)}:
        if opts.gate == "token":
            api.fail("a token gate changes with every token, so it cannot be merged; use --init")
        task_embedding = tensors[f"{layer}.lora_experts.tasks.weight"][task_of(opts, 0)]
        gate_weights = (tensors[f"{layer}.lora_experts.gate.weight"] @ task_embedding).softmax(-1)
        up = plain[f"{layer}.lora_B.weight"]
        expert_rank = up.shape[1] // len(gate_weights)
        plain[f"{layer}.lora_B.weight"] = up * gate_weights.repeat_interleave(expert_rank)
    return plain


def export(model: Model, prompter: Prompter, folder: Path) -> Any:
    from vltune.modes import exporting  # only this mode needs it

    merger = exporting.LoraMerger(model, without_experts(model.init_state.tensors, model.opts))
    return exporting.export(model, prompter, folder, merger)


def name_tasks(paths: list[str]) -> list[str]:
    """Name the tasks after their files, or else their folders. If neither differ, number them."""
    for names in ([Path(p).stem for p in paths], [Path(p).parent.name for p in paths]):
        if len(set(names)) == len(paths):
            return names
    return [str(number) for number in range(len(paths))]


def resolve_tasks(opts: Options) -> None:
    if opts.replay and not opts.continual:
        api.fail("--replay reuses rows of earlier tasks; add --continual")
    if opts.continual and (opts.best or opts.patience):
        api.fail("--continual evaluates only between tasks; remove --best and --patience")
    if opts.continual and len(opts.val_data) != len(opts.data):
        api.fail("--continual needs one --val-data for each --data, in order")
    if opts.continual:
        opts.given |= {"labels"}  # never infer --labels: score all tasks on generated answers
    if opts.tune == "moelora" and opts.gate == "task" and not opts.task_names:
        opts.task_names = name_tasks(opts.data)

    # Files are matched to gates by position, so a known task name in another position is a mistake.
    if opts.mode == "train" and len(opts.data) == len(opts.task_names) and not opts.task:
        for name, expected in zip(name_tasks(opts.data), opts.task_names, strict=True):
            if name != expected and name in opts.task_names:
                api.fail(f"give --data in the order of the tasks: {' '.join(opts.task_names)}")


def task_of(opts: Options, file_index: int) -> int:
    """The task whose gates a row uses: --task, or in training the index of the row's data file."""
    names = opts.task_names
    if opts.task in names:
        return names.index(opts.task)
    if opts.task and opts.task in map(str, range(len(names))):
        return int(opts.task)

    has_a_file_each = len(opts.data) == len(names) == len(opts.val_data or names)
    if opts.mode == "train" and has_a_file_each and not opts.task:
        return file_index
    if len(names) > 1 or (names and opts.task):
        api.fail(f"this adapter has a gate for each task; choose with --task {'|'.join(names)}")
    return 0


# --------------------------------------------------------------------------------------------- main

# The other modes and the recipes use these parts of the script.
SCRIPT = api.Script(Options, Model, Prompter, load_model, token_losses, evaluate, export=export)
load = SCRIPT.load  # `ask = load(folder)`, and then `ask("photo.jpg", "What is this?")`


def main(argv: Sequence[object] | None = None) -> Path:
    """Run a command, also from Python: `folder = main(["--data", "train.jsonl"])`."""
    opts = api.parse_options(Options, argv)
    with api.command(opts):  # chooses the device, and joins the other ranks under torchrun
        if opts.mode == "train" and opts.continual:
            from vltune.run.continual import train_in_turn

            train_in_turn(opts, opts.task_names or name_tasks(opts.data), SCRIPT, train)
        elif opts.mode == "train":
            train(opts)
        else:
            SCRIPT.run_mode(opts)  # check, eval, predict, ask or export
    return Path(opts.out)


if __name__ == "__main__":
    main()
