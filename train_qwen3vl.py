"""Fine-tune Qwen3-VL, or Qwen3.5, 3.6 or 3.8, on images and video.

python train_qwen3vl.py --data train.jsonl
torchrun --nproc-per-node 8 train_qwen3vl.py --data train.jsonl --model Qwen/Qwen3.5-4B
python train_qwen3vl.py --data train.jsonl --config configs/qwen.yaml
python train_qwen3vl.py --mode check --data train.jsonl
python train_qwen3vl.py --mode eval --init runs/qwen3vl --data test.jsonl --out runs/test
python train_qwen3vl.py --mode predict --init runs/qwen3vl --data photos/ --out answers
python train_qwen3vl.py --mode ask --init runs/qwen3vl --image photo.jpg --prompt "What is this?"
python train_qwen3vl.py --mode ask --init runs/qwen3vl --video clip.mp4 --prompt "What happens?"
python train_qwen3vl.py --mode export --init runs/qwen3vl --out merged
"""

# Read train_smolvlm.py first. vltune/api.py documents the library that both scripts use.
# The core of this file is Attention, Layer, Model, Prompter.row, token_losses and train.

# Import common first, because it says what to install if a dependency is missing.
if not __package__:
    import common
else:  # as vltune.train_qwen3vl, in a program that may have a `common` of its own
    import vltune.common as common  # type: ignore[no-redef]

import fractions
import json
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
    SLOT,
    NonNegativeFloat,
    PositiveInt,
    Fraction,
    Grid,
    Pack,
    Picture,
    Row,
    Sample,
    Saved,
    Tree,
)
from vltune.data import boxes, video
from vltune.model import chatml, processors
from vltune.tree.varlen import VarlenAttention

# ------------------------------------------------------------------------------------------ options

PROJECTIONS = (
    "q_proj k_proj v_proj o_proj in_proj_qkv in_proj_z out_proj gate_proj up_proj down_proj"
)


@dataclass
class Options(api.Options):
    """configs/qwen.yaml has the authors' hyperparameters. --help also lists the shared options."""

    model: str = "Qwen/Qwen3-VL-2B-Instruct"  # a Hugging Face id, or a folder
    out: str = "runs/qwen3vl"
    # enlarge images to at least this area (default: the checkpoint's)
    min_pixels: Saved[PositiveInt | None] = None
    # shrink images to at most this area (default: the checkpoint's, but at most 1,024 tokens)
    max_pixels: Saved[PositiveInt | None] = None
    # the most frames of a video, which is sampled at 2 fps (default: at most 128)
    max_frames: Saved[PositiveInt | None] = None
    # the most pixels in all frames of a video together (default: 4,096 tokens)
    max_video_pixels: Saved[PositiveInt | None] = None
    video: api.ForAsking[list[str]] = api.listed()  # the videos to ask about in --mode ask
    # reason before answering (default: if most training rows have reasoning)
    thinking: Saved[bool | None] = None

    tune: Literal["lora", "full", "frozen"] = "lora"  # how the language model trains
    lora_rank: PositiveInt = 16  # the LoRA rank
    # rows per device (default: 16, or without --max-steps 8 or 4 for a small dataset)
    batch_size: PositiveInt | None = None
    # the peak learning rate (default: 3e-4, or 3e-5 for --tune full)
    lr: NonNegativeFloat | None = None
    warmup: Fraction = 0.03  # the fraction of the steps that is learning rate warmup
    weight_decay: NonNegativeFloat = 0.0  # AdamW weight decay, on matrices only
    grad_clip: NonNegativeFloat = 1.0  # the maximum gradient norm; 0 turns it off

    family = "qwen3vl"
    model_types = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    image_flags = ("max_pixels",)
    reads = ("objects", "videos", "reasoning", "tools")

    def resolve_defaults(self) -> None:
        """Fill in the defaults that depend on the checkpoint, and refuse another architecture."""
        folder, config, _ = self.checkpoint
        text = config.text_config
        self.require(
            hidden_act=(text.hidden_act, "silu"),
            rope_type=(text.rope_parameters["rope_type"].replace("mrope", "default"), "default"),
            use_sliding_window=(bool(getattr(text, "use_sliding_window", False)), False),
            tower_act=(config.vision_config.hidden_act, "gelu_pytorch_tanh"),
        )

        if self.lr is None:
            self.lr = 3e-5 if self.tune == "full" else 3e-4
            if self.train_vision and self.vision_lr is None:
                self.vision_lr = 3e-5  # full fine-tuning takes a tenth of LoRA's learning rate
        if self.lora_targets is None:
            with torch.device("meta"):
                names = {name.rpartition(".")[2] for name, _ in Model(self).named_modules()}
            self.lora_targets = [name for name in PROJECTIONS.split() if name in names]
        if config.model_type.endswith("_moe") and (self.tune == "full" or self.quantize):
            api.fail(
                f"{self.model} has experts, which this script cannot fine-tune or quantize; "
                "use --tune lora without --quantize, and --shard if it does not fit"
            )

        # The pretrained checkpoints allow more tokens per image or video than fit in a row.
        area = token_side(config) ** 2
        limits = processors.pixel_limits(folder, self.min_pixels, self.max_pixels, area)
        self.min_pixels, self.max_pixels = limits

        video_defaults = processors.video_settings(folder)
        per_token = config.vision_config.temporal_patch_size * area
        if self.max_frames is None:
            self.max_frames = min(video_defaults.most_frames, 128)
        if self.max_video_pixels is None:
            self.max_video_pixels = min(video_defaults.most_pixels, 4096 * per_token)
        if self.max_frames < 2 or self.max_video_pixels < per_token:
            api.fail(
                f"--max-frames must be at least 2, and --max-video-pixels {per_token} (one token)"
            )

    def resolve_data_defaults(self, rows: Sequence[Sample]) -> None:
        """Fill in the defaults that depend on the data: --thinking if most rows have reasoning."""
        traits = chatml.probe_template(load_template(self))
        if "thinking" not in self.given and (self.thinking is None or self.mode == "train"):
            most_have_reasoning = sum(map(chatml.reasons, rows)) > len(rows) / 2
            self.thinking = traits.must_think or (traits.can_think and most_have_reasoning)
        if self.thinking and not traits.can_think:
            api.fail(f"{self.model} has no --thinking; use a Thinking model, or Qwen3.5 or later")
        if traits.must_think and not self.thinking:
            api.fail(
                f"{self.model} always thinks; leave out --no-thinking, or use an Instruct model"
            )

        is_default = self.max_new_tokens == Options.max_new_tokens
        if self.thinking and is_default and "max_new_tokens" not in self.given:
            self.max_new_tokens = 2048  # reasoning tokens count towards the limit


# ------------------------------------------------------------------------ model: the vision encoder
# A ViT takes images of any size as one sequence of patches. A merger then turns each group of 2 x 2
# patches into one decoder token. Module names are the checkpoint's, and `width` is the hidden size.


def token_side(config: Any) -> int:
    """The side, in pixels, of the square of 2 x 2 patches that one image token covers."""
    return config.vision_config.patch_size * config.vision_config.spatial_merge_size


def frequencies(theta: float, count: int, device: torch.device) -> Tensor:
    """RoPE's inverse frequencies (`inv_freq`), from the highest to the lowest."""
    return 1 / theta ** (torch.arange(count, device=device) / count)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE in its rotate-half form. Qwen3.5 has partial RoPE, which leaves `rest` as is."""
    pairs = cos.shape[-1]
    a, b, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)


def interpolate(table: Tensor, rows: int, columns: int) -> Tensor:
    """Resize (width, side, side) bilinearly, with aligned corners.

    Two matmuls give the same result as `F.interpolate`, whose GPU kernel is slow on many channels.
    """
    side, device = table.shape[-1], table.device

    def weights(count: int) -> Tensor:
        targets = torch.linspace(0, side - 1, count, device=device, dtype=table.dtype)
        distances = (targets[:, None] - torch.arange(side, device=device)).abs()
        return (1 - distances).clamp(min=0)  # (count, side)

    with common.without_autocast(table):
        return weights(rows) @ table @ weights(columns).T


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.heads = config.num_heads
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.attn = common.Group(qkv=nn.Linear(width, 3 * width), proj=nn.Linear(width, width))
        self.mlp = common.Group(
            linear_fc1=nn.Linear(width, inner), linear_fc2=nn.Linear(inner, width)
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, windows: VarlenAttention) -> Tensor:
        fused = self.attn.qkv(self.norm1(x)).unflatten(1, (3, self.heads, -1))
        q, k, v = fused.unbind(1)  # each (patches, heads, head_dim)
        attn_out = windows.attend(rotate(q, cos, sin), rotate(k, cos, sin), v)  # within each image
        x = x + self.attn.proj(attn_out.flatten(1))

        inner = F.gelu(self.mlp.linear_fc1(self.norm2(x)), approximate="tanh")
        return x + self.mlp.linear_fc2(inner)


class Merger(nn.Module):
    """Project four patches to one decoder token. `normed` is the size of its LayerNorm."""

    def __init__(self, config: Any, normed: int) -> None:
        super().__init__()
        joined = config.hidden_size * config.spatial_merge_size**2
        self.norm = nn.LayerNorm(normed, eps=1e-6)
        self.linear_fc1 = nn.Linear(joined, joined)
        self.linear_fc2 = nn.Linear(joined, config.out_hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x.reshape(-1, *self.norm.normalized_shape)).view_as(x)
        return self.linear_fc2(F.gelu(self.linear_fc1(x)))


class Tower(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        self.joined = width * config.spatial_merge_size**2
        patch = config.temporal_patch_size, config.patch_size, config.patch_size
        self.patch_embed = common.Group(proj=nn.Conv3d(3, width, patch, stride=patch))
        self.pos_embed = nn.Embedding(config.num_position_embeddings, width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.merger = Merger(config, normed=width)

        # DeepStack: Qwen3-VL also feeds the outputs of a few earlier blocks to the decoder.
        self.deep = list(getattr(config, "deepstack_visual_indexes", []))
        self.deepstack_merger_list = nn.ModuleList(Merger(config, self.joined) for _ in self.deep)

    def in_patch_order(self, grid: Tensor) -> Tensor:
        """Flatten (channels, rows, columns) to (patches, channels), grouping a token's patches."""
        merge = self.config.spatial_merge_size
        blocks = grid.unflatten(2, (-1, merge)).unflatten(1, (-1, merge))
        return blocks.permute(1, 3, 2, 4, 0).flatten(0, 3)

    def forward(self, patches: Tensor, grids: list[tuple[int, int]], opts: Options) -> list[Tensor]:
        """Return the last block's output, not yet merged, and then the merged DeepStack features.

        `grids` has the rows and columns of patches in each image, or in each pair of video frames.
        """
        config = self.config
        side = math.isqrt(config.num_position_embeddings)
        table = self.pos_embed.weight.T.reshape(-1, side, side).float()

        # Add the learned position embeddings, interpolated to each image's grid.
        pos_embeds, coords = [], []
        for grid in grids:
            pos_embeds.append(self.in_patch_order(interpolate(table, *grid)))
            coords.append(self.in_patch_order(torch.tensor(np.indices(grid))))
        x = common.embed_patches(self.patch_embed.proj, patches)  # (patches, width)
        x = x + torch.cat(pos_embeds).to(x.dtype)

        # 2-D RoPE: half of the frequencies encode a patch's row, and the other half its column.
        inv_freq = frequencies(10000, config.hidden_size // config.num_heads // 4, x.device)
        angles = api.upload(torch.cat(coords), x.device)[:, :, None] * inv_freq
        angles = angles.flatten(1)[:, None]  # (patches, 1, head_dim / 2)
        cos, sin = angles.cos(), angles.sin()

        windows = VarlenAttention([rows * columns for rows, columns in grids], opts)
        deepstack = []
        for depth, block in enumerate(self.blocks):
            x = windows.run(block, x, cos, sin)
            if depth in self.deep:
                merger = self.deepstack_merger_list[self.deep.index(depth)]
                deepstack.append(merger(x.view(-1, self.joined)))
        return [x.view(-1, self.joined), *deepstack]


# ------------------------------------------------------------------------------- model: the decoder
# Qwen3-VL's layers are Attention and an MLP. From Qwen3.5 on, three layers in four have a
# GatedDeltaNet in place of Attention. The MoE models have Experts in place of the MLP.
# All attention and recurrence goes through `tree`, which keeps the rows of a pack apart.


def is_3_5(config: Any) -> bool:
    return config.model_type.startswith("qwen3_5")


class RMSNorm(nn.Module):
    """Qwen3.5's weights are zero-centered, so it scales by 1 + weight."""

    def __init__(self, width: int, config: Any, less_one: bool | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps = config.rms_norm_eps
        self.less_one = is_3_5(config) if less_one is None else less_one

    def forward(self, x: Tensor) -> Tensor:
        gain = 1 + self.weight if self.less_one else self.weight
        return api.rms_norm(x, gain, self.eps)


class Attention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.is_gated = is_3_5(config)  # if so, half of q_proj's output is an output gate
        width, bias = config.hidden_size, config.attention_bias
        q_width = config.num_attention_heads * self.head_dim
        kv_width = config.num_key_value_heads * self.head_dim
        self.q_proj = nn.Linear(width, 2 * q_width if self.is_gated else q_width, bias)
        self.k_proj = nn.Linear(width, kv_width, bias)
        self.v_proj = nn.Linear(width, kv_width, bias)
        self.o_proj = nn.Linear(q_width, width, bias)
        self.qkv = api.FusedMatmul()
        self.q_norm = RMSNorm(self.head_dim, config)
        self.k_norm = RMSNorm(self.head_dim, config)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, tree: Tree) -> Tensor:
        # Project with one fused matmul, and reshape each to (tokens, heads, head_dim).
        q, k, v = self.qkv(x, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (t.unflatten(1, (-1, self.head_dim)) for t in (q, k, v))
        if self.is_gated:
            q, gate = q[:, 0::2], q[:, 1::2]

        q = rotate(self.q_norm(q), cos, sin)
        k = rotate(self.k_norm(k), cos, sin)

        # Causal attention within each row: softmax(q k^T / sqrt(head_dim)) v.
        attn_out = tree.attend(self, q, k, v)
        if self.is_gated:
            attn_out = attn_out * gate.sigmoid()
        return api.linear(self.o_proj, attn_out.flatten(1))


class GatedDeltaNet(nn.Module):
    """Linear attention. A head's state is a key-value matrix that each token decays and updates."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.key_heads, self.heads = config.linear_num_key_heads, config.linear_num_value_heads
        self.taps = config.linear_conv_kernel_dim
        width = config.hidden_size
        key_width = self.key_heads * config.linear_key_head_dim
        value_width = self.heads * config.linear_value_head_dim
        self.widths = [2 * key_width, value_width]
        channels = sum(self.widths)

        self.in_proj_qkv = nn.Linear(width, channels, bias=False)
        self.in_proj_z = nn.Linear(width, value_width, bias=False)
        self.in_proj_a = nn.Linear(width, self.heads, bias=False)
        self.in_proj_b = nn.Linear(width, self.heads, bias=False)
        self.in_proj = api.FusedMatmul()
        self.A_log = nn.Parameter(torch.empty(self.heads))
        self.dt_bias = nn.Parameter(torch.empty(self.heads))
        self.conv1d = nn.Conv1d(channels, channels, self.taps, groups=channels, bias=False)
        self.norm = RMSNorm(config.linear_value_head_dim, config, less_one=False)
        self.out_proj = nn.Linear(value_width, width, bias=False)

    def queries_and_keys(self, qk: Tensor) -> Sequence[Tensor]:
        """L2-normalise the queries and keys, and repeat their heads to match the value heads."""
        qk = qk.unflatten(1, (2 * self.key_heads, -1))
        qk = (qk * (qk.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(qk.dtype)
        return qk.repeat_interleave(self.heads // self.key_heads, dim=1).chunk(2, dim=1)

    def forward(self, x: Tensor, tree: Tree) -> Tensor:
        projections = self.in_proj_qkv, self.in_proj_a, self.in_proj_b, self.in_proj_z
        qkv, a, b, z = self.in_proj(x, *projections)  # as one matmul

        # A causal depthwise convolution over the last few queries, keys and values in each row.
        recent = tree.recent(self, qkv, self.taps)
        weights = self.conv1d.weight[:, 0].float().T  # (kernel size, channels)
        mixed: Any = sum(tap * weight for tap, weight in zip(recent, weights, strict=True))
        qk, v = F.silu(mixed).to(qkv.dtype).split(self.widths, dim=1)
        q, k = self.queries_and_keys(qk)  # (tokens, heads, head_dim)
        v = v.unflatten(1, (self.heads, -1))

        log_decay = -self.A_log.exp() * F.softplus(a.float() + self.dt_bias)
        beta = b.sigmoid()  # (tokens, heads)
        attn_out = tree.delta_rule(self, q / math.sqrt(q.shape[-1]), k, v, log_decay, beta)

        gate = F.silu(z.contiguous())  # as a view, z would keep the whole fused output alive
        return api.linear(self.out_proj, self.norm(attn_out).flatten(1) * gate)


class MLP(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner, bias=False)
        self.up_proj = nn.Linear(width, inner, bias=False)
        self.down_proj = nn.Linear(inner, width, bias=False)
        self.gate_up = api.FusedMatmul()

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x, self.gate_proj, self.up_proj)
        return api.linear(self.down_proj, F.silu(gate) * up)


class Experts(nn.Module):
    """A mixture of experts (MoE) with top-k routing. Qwen3.5 adds a shared expert."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.count, self.picked = config.num_experts, config.num_experts_per_tok
        width, inner = config.hidden_size, config.moe_intermediate_size
        self.gate = nn.Linear(width, self.count, bias=False)
        self.experts: Any = nn.Module()
        self.experts.gate_up_proj = nn.Parameter(torch.empty(self.count, 2 * inner, width))
        self.experts.down_proj = nn.Parameter(torch.empty(self.count, width, inner))
        self.has_shared = is_3_5(config)
        if self.has_shared:
            self.shared_expert = MLP(width, config.shared_expert_intermediate_size)
            self.shared_expert_gate = nn.Linear(width, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        scores, expert_ids = self.gate(x).float().topk(self.picked)  # (tokens, top-k)

        # Sort the routed tokens by expert, so that each expert's inputs are contiguous.
        experts, order = expert_ids.flatten().sort()
        stops = torch.searchsorted(experts, torch.arange(self.count, device=x.device), right=True)
        rows = x.index_select(0, order // self.picked)
        gate, up = common.grouped_linear(rows, self.experts.gate_up_proj, stops).chunk(2, dim=1)
        rows = common.grouped_linear(F.silu(gate) * up, self.experts.down_proj, stops)

        outputs = rows.index_select(0, order.argsort()).unflatten(0, expert_ids.shape)
        output = (outputs * scores.softmax(1)[:, :, None]).sum(1).to(x.dtype)
        if self.has_shared:
            output = output + self.shared_expert_gate(x).sigmoid() * self.shared_expert(x)
        return output


class Layer(nn.Module):
    def __init__(self, config: Any, depth: int) -> None:
        super().__init__()
        self.is_recurrent = is_3_5(config) and config.layer_types[depth] == "linear_attention"
        if self.is_recurrent:
            self.linear_attn = GatedDeltaNet(config)
        else:
            self.self_attn = Attention(config)

        is_dense = depth in getattr(config, "mlp_only_layers", ())
        is_dense |= (depth + 1) % getattr(config, "decoder_sparse_step", 1) != 0
        if "moe" in config.model_type and (is_3_5(config) or not is_dense):
            self.mlp: nn.Module = Experts(config)
        else:
            self.mlp = MLP(config.hidden_size, config.intermediate_size)
        self.input_layernorm = RMSNorm(config.hidden_size, config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, tree: Tree) -> Tensor:
        normed = self.input_layernorm(x)  # (tokens, width)
        if self.is_recurrent:
            x = x + self.linear_attn(normed, tree)
        else:
            x = x + self.self_attn(normed, cos, sin, tree)
        return x + self.mlp(self.post_attention_layernorm(x))


class Model(api.VLM):
    TOWER = "model.visual.blocks"
    LAYERS = "model.language_model.layers"
    EMBEDDINGS = "model.language_model.embed_tokens"
    UNUSED = r"^mtp\."  # Qwen3.5's multi-token prediction (MTP) head
    STATISTICS = api.CLIP

    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        config, text = self.config, self.config.text_config
        self.is_recurrent = is_3_5(config)
        language_model = common.Group(
            embed_tokens=nn.Embedding(text.vocab_size, text.hidden_size),
            layers=nn.ModuleList(Layer(text, depth) for depth in range(text.num_hidden_layers)),
            norm=RMSNorm(text.hidden_size, text),
        )
        self.model = common.Group(visual=Tower(config.vision_config), language_model=language_model)
        self.lm_head = nn.Linear(text.hidden_size, text.vocab_size, bias=False)

    @staticmethod
    def part_of(name: str) -> str:
        """A parameter's part of the model, which decides if it trains and at what learning rate."""
        if not name.startswith(("model.", "lm_head.")):
            return "added"  # a module of your own, which the checkpoint lacks
        if ".visual." in name:  # DeepStack's mergers count as "vision", as in the authors' code
            if ".merger." in name:
                return "projector"
            return "vision adapter" if ".lora_" in name else "vision"
        return "adapter" if ".lora_" in name else "language"

    def encode_images(self, images: list[Tensor]) -> list[Tensor]:
        """Encode each image or video. A token has the last block's features, then DeepStack's."""
        config, side = self.config.vision_config, token_side(self.config)
        merge, patch = config.spatial_merge_size, config.patch_size
        pair = config.temporal_patch_size

        # A token's patches are contiguous. Each spans two frames, so a still image is repeated.
        counts, grids, patches = [], [], []
        for pixels in images:
            rows, columns = pixels.shape[-2] // side, pixels.shape[-1] // side
            if pixels.ndim == 3:
                pixels = pixels.expand(pair, -1, -1, -1)  # (frames, 3, height, width)
            pixels = pixels.reshape(-1, pair, 3, rows, merge, patch, columns, merge, patch)
            pixels = pixels.permute(0, 3, 6, 4, 7, 2, 1, 5, 8)  # (pairs, rows, columns, 2, 2, ...)
            patches.append(pixels.flatten(0, 4))  # (patches, 3, 2, patch, patch)
            counts.append(len(pixels) * rows * columns)
            grids += [(rows * merge, columns * merge)] * len(pixels)

        levels = self.model.visual(torch.cat(patches), grids, self.opts)
        return list(torch.cat(levels, dim=1).split(counts))

    def project(self, features: Tensor) -> Tensor:
        """Apply the merger to the last block's features. DeepStack's are already merged."""
        tower = self.model.visual
        last, deepstack = features.tensor_split([tower.joined], dim=1)
        merged = tower.merger(last.contiguous())
        return torch.cat([merged, deepstack.to(merged.dtype)], dim=1)

    def angles(self, positions: Tensor) -> Tensor:
        """Map (tokens, 3) position ids to interleaved M-RoPE's angles, (tokens, 1, frequencies).

        The frequencies encode time, row, column, time, and so on. The lowest all encode time.
        """
        text = self.config.text_config
        rope = text.rope_parameters
        pairs = int(text.head_dim * rope.get("partial_rotary_factor", 1)) // 2
        _, row_pairs, column_pairs = rope["mrope_section"]
        per_pair = positions[:, :1].repeat(1, pairs)
        per_pair[:, 1 : 3 * row_pairs : 3] = positions[:, 1:2]
        per_pair[:, 2 : 3 * column_pairs : 3] = positions[:, 2:3]
        return (per_pair * frequencies(rope["rope_theta"], pairs, positions.device))[:, None]

    def decoder(self, tree: Tree, x: Tensor, positions: Tensor, *deepstack: Tensor) -> Tensor:
        """Map the input embeddings to the final hidden states. Both are (tokens, width)."""
        angles = self.angles(positions)
        cos, sin = angles.cos(), angles.sin()
        for depth, layer in enumerate(self.model.language_model.layers):
            x = tree.run(layer, x, cos, sin)  # layer(...), perhaps checkpointed or compiled
            if depth < len(deepstack):
                x = x + deepstack[depth]
        return self.model.language_model.norm(x)

    def forward(self, pack: Pack, tree: Tree | None = None) -> Tensor:
        """Return a pack's final hidden states. Generation passes its KV cache as `tree`."""
        x = self.model.language_model.embed_tokens(pack.ids.clamp(min=0))  # image slots are < 0
        deepstack = []
        if pack.pictures:
            features, *levels = self.image_features(pack.pictures).split(x.shape[1], dim=1)
            x = pack.fill(x, features)
            deepstack = [pack.fill(torch.zeros_like(x), level) for level in levels]
        return self.run_decoder(pack, x, pack.positions.T, *deepstack, tree=tree)


def model_sizes(model: Model, prompter: "Prompter") -> api.Sizes:
    """Sizes for the memory estimate. These layers save more activations than a Llama's."""
    sizes = api.model_sizes(model, prompter)

    # The query and key norms save their input in fp32 and in half precision: 6 bytes per element.
    normed = [a for a in sizes.decoder.linears if a.name.endswith(("q_proj", "k_proj", "qkv"))]
    sizes.also_kept = 6 * sum(linear.outputs for linear in normed)

    # Each of a token's experts saves its gate, up, activation and output tensors in half precision.
    for module in model.modules():
        if isinstance(module, Experts):
            _, outputs, inner = module.experts.down_proj.shape
            sizes.also_kept += 2 * module.picked * (3 * inner + outputs)
    return sizes


def load_model(opts: Options) -> Model:
    model = Model.load(opts)
    lora = peft.LoraConfig(
        r=opts.lora_rank,
        lora_alpha=2 * opts.lora_rank if opts.lora_alpha is None else opts.lora_alpha,
        lora_dropout=opts.lora_dropout,
    )
    model.add_lora(lora)

    # Choose which parts of the model train.
    trains = {
        "vision": opts.train_vision,
        "vision adapter": not opts.frozen_tower,
        "projector": opts.train_projector,
        "language": opts.tune == "full",
        "adapter": opts.tune == "lora",
        "added": True,
    }
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(opts.is_training and trains[model.part_of(name)])
    return model.ready()


# -------------------------------------------------------------------------------- prompt and labels

# Image transforms that apply only in training. Adding one turns the feature cache off.
# A row's bounding boxes are not transformed with its image.
AUGMENTATIONS: list[Callable[[Image.Image], Image.Image]] = []

NO_THOUGHT = "<think>\n\n</think>\n\n"


def rotary_positions(length: int, grids: list[tuple[int, int, int]]) -> np.ndarray:
    """M-RoPE position ids, (3, tokens): time, row and column. Text counts up on all three axes.

    `grids` has each image's start, rows and columns. An image's tokens are numbered by row and by
    column, and the text after it resumes max(rows, columns) positions after its start.
    In a video, each pair of frames counts as an image.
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
    CONTROL = r"<\|(im_\w+|endoftext|vision_\w+|image_pad|video_pad|audio_\w+)\|>|<tts_\w+>"
    AUGMENTATIONS = AUGMENTATIONS

    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        self.side = token_side(self.config)
        self.pair = self.config.vision_config.temporal_patch_size  # the frames per token
        self.video_settings = processors.video_settings(self.folder)
        self.template = load_template(opts)
        self.traits = chatml.probe_template(self.template)  # its rules for reasoning and whitespace
        self.box_scale = boxes.thousandths

        # A recurrent layer spends a 64-token chunk on each branch, so shorter text is not shared.
        self.least_shared = 64 if is_3_5(self.config) else 0

    def grid(self, width: int, height: int) -> Grid:
        """Fit an image within the pixel limits in whole tokens, keeping its aspect ratio."""
        limits = self.opts.min_pixels, self.opts.max_pixels
        width, height = common.fitted_size(width, height, self.side, *limits)
        rows, columns = height // self.side, width // self.side
        return Grid(rows, columns, tokens=rows * columns)

    def pixels(self, image: Image.Image, grid: Grid) -> Tensor:
        return common.resize(image, grid.columns * self.side, grid.rows * self.side)

    @property
    def video_pixels(self) -> tuple[int, int]:
        """The minimum and maximum number of pixels in all of a video's frames together."""
        max_pixels = self.opts.max_video_pixels
        return min(self.video_settings.least_pixels, max_pixels), max_pixels

    @api.once_per_batch
    def clip(self, path: str, span: video.Span) -> tuple[Picture, list[str]]:
        """Like `picture`, for a video. Also returns the timestamp text for each pair of frames."""
        clip = video.open_clip(path)
        fps, min_frames = self.video_settings.rate, self.video_settings.fewest_frames
        indices = video.choose_frames(clip, span, fps, min_frames, self.opts.max_frames)
        pairs = np.pad(indices, (0, -len(indices) % self.pair), "edge").reshape(-1, self.pair)
        timestamps = [f"<{seconds:.1f} seconds>" for seconds in clip.seconds[pairs].mean(1)]

        # The per-frame limits are exact fractions, so that sizes round as in the authors' formula.
        limits = [fractions.Fraction(limit, pairs.size) for limit in self.video_pixels]
        key = self.cache.video_key(path, pairs.tolist(), limits)
        if cached := self.cache.picture(key):
            return cached, timestamps

        frames: list[Tensor] = []
        for frame in video.read_frames(clip, pairs.flat):
            if not frames:
                width, height = common.fitted_size(*frame.size, self.side, *limits)
            frames.append(common.resize(frame, width, height))
        rows, columns = height // self.side, width // self.side
        pixels = torch.stack(frames)  # (frames, 3, height, width)
        return Picture(key, len(pairs) * rows * columns, pixels, None, (rows, columns)), timestamps

    def as_written(self, sample: Sample) -> Sample:
        """Write boxes and tool calls in the model's syntax, and split reasoning from answers."""
        sample = boxes.fill(sample, boxes.as_qwen_json, boxes.thousandths)
        if self.traits.can_think:
            sample = chatml.with_thoughts_apart(sample)
        return chatml.with_tools_written(sample, self.template)

    def system_text(self, sample: Sample) -> str:
        """Return the sample's system prompt, or else --system."""
        text = self.opts.system or ""
        if sample.turns[0].role == "system":
            text = sample.turns[0].content
        if sample.tools:
            return chatml.system_with_tools(self.template, text, sample.tools, self.opts.thinking)
        if self.traits.trims_space:
            text = text.strip()
        if self.opts.thinking and self.traits.effort:
            text = f"{self.traits.effort}\n\n{text}".strip()
        return text

    def answer_text(self, sample: Sample, turn: int) -> tuple[str, str]:
        """Split an answer into an unsupervised prefix and the text that the model trains on."""
        content = sample.turns[turn].content
        reasoning = sample.thoughts[turn].strip("\n") if sample.thoughts else ""
        if self.traits.trims_space:
            content, reasoning = content.strip(), reasoning.strip()

        is_current = all(later.role != "user" for later in sample.turns[turn:])
        if not (self.traits.can_think and (is_current or self.traits.keeps_thoughts)):
            return "", content
        content = content.lstrip("\n")
        if not reasoning:
            return NO_THOUGHT, content
        return "", f"<think>\n{reasoning}\n</think>\n\n{content}"

    def row(self, sample: Sample, training: bool = False) -> Row:
        """Tokenize a chat as ChatML. Only answers, reasoning and tool calls are supervised."""
        chatml.require_place_for_thoughts(sample, self.traits)
        sample = self.as_written(sample)
        row = Row(sample, least_shared=self.least_shared)
        start = [self.special["<|im_start|>"]]
        end = [self.special["<|im_end|>"], *self.encode("\n")]  # the authors train on both tokens
        markers = "(<image>|<video>)" if sample.videos else "(<image>)"
        images, clips = iter(sample.images), iter(sample.clips)
        grids = []

        if system := self.system_text(sample):
            row.add(start + self.encode(f"system\n{system}") + end)
        for turn, (role, content, supervised) in enumerate(sample.turns):
            if role == "assistant":
                row.add(start + self.encode("assistant\n"))
                row.prompt_length = len(row.ids)  # generation starts here
                prefix, answer = self.answer_text(sample, turn)
                ids = self.encode(answer)
                if supervised:
                    self.require_round_trip(answer, ids)
                row.add(self.encode(prefix))
                row.add(ids + end, supervised)
            elif role in ("user", "tool"):
                # "a <image> b" becomes ["a", "<image>", "b"]. The authors strip only user text.
                pieces = re.split(markers, content)
                first, *rest = [piece.strip() if role == "user" else piece for piece in pieces]
                row.add(start)
                text = f"user\n{first}"
                for marker, piece in zip(rest[::2], rest[1::2], strict=True):
                    if marker == "<image>":
                        picture, timestamps = self.picture(next(images), training), [""]
                    else:
                        picture, timestamps = self.clip(*next(clips))
                    row.pictures.append(picture)
                    rows, columns = picture.grid

                    # Encode the first timestamp with the text before it, as they may share a token.
                    for lead_in in [text + timestamps[0], *timestamps[1:]]:
                        row.add([*self.encode(lead_in), self.special["<|vision_start|>"]])
                        grids.append((len(row.ids), rows, columns))
                        row.add([SLOT] * rows * columns + [self.special["<|vision_end|>"]])
                    text = piece
                row.add(self.encode(text) + end)

        # A generation prompt ends with an open think block, or an empty one with --no-thinking.
        if self.traits.can_think:
            row.opening = self.encode("<think>\n" if self.opts.thinking else NO_THOUGHT)
        row.positions = rotary_positions(len(row.ids), grids)
        return row.checked(self.opts.max_length)

    def shown(self, ids: list[int]) -> str:
        return self.decode(self.added.shown(ids))

    def reply(self, sample: Sample, ids: api.Generation, thought_tokens: int = 0) -> api.Completion:
        """Split off the reasoning. With --thinking, output without </think> is all reasoning."""
        if self.traits.can_think and (closing := self.encode("</think>")[-1]) in ids:
            thought_tokens = ids.index(closing) + 1
        elif self.opts.thinking:
            thought_tokens = len(ids)

        reply = super().reply(sample, ids, thought_tokens)
        reasoning = self.shown(ids[:thought_tokens]).removesuffix("</think>")
        reply.thinking = reasoning.rpartition("<think>")[2].strip("\n")
        return reply

    def vllm_flags(self) -> list[str]:
        """Return `vllm serve` flags for the settings that vLLM does not read from an export."""
        opts = self.opts

        # vLLM's Qwen3-VL video loader calls the limit max_frames, and its generic one num_frames.
        fps = self.video_settings.rate
        frames = {"num_frames": opts.max_frames, "max_frames": opts.max_frames, "fps": fps}
        flags = ["--media-io-kwargs", json.dumps({"video": frames})]

        # Without a parser, vLLM rejects requests with tools. From Qwen3.5 on, tool calls are XML.
        if "tool_call" in self.template:
            parser = "qwen3_coder" if "<function=" in self.template else "hermes"
            flags += ["--enable-auto-tool-choice", "--tool-call-parser", parser]

        if opts.thinking:  # without thinking, this parser would treat the whole answer as reasoning
            flags += ["--reasoning-parser", "qwen3"]
        return flags

    def text_parts(self, question: str) -> list[str]:
        """`row` strips the text around an image, and the template that a server uses does not."""
        return [text.strip() for text in question.split("<image>")]

    def save(self, folder: Path) -> None:
        """Write the pretrained checkpoint's processor, with this run's settings as its defaults."""
        opts = self.opts
        processors.copy_processor(self.folder, folder, self.tokenizer)
        processors.write_pixel_limits(folder, opts.min_pixels, opts.max_pixels)
        processors.write_video_limits(folder, *self.video_pixels, opts.max_frames)

        thinking = f"{{%- set enable_thinking = enable_thinking | default({opts.thinking}) -%}}"
        template = thinking + END_OF_DEFAULTS + self.template
        processors.write_template(folder, processors.with_default_system(template, opts.system))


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


def train(opts: Options) -> None:
    prompter = Prompter(opts)
    data = api.read_data(opts, prompter)  # also splits it, and fills in defaults such as --epochs
    api.plan_memory(opts, Model, prompter, model_sizes)  # on a GPU, chooses --pack-tokens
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

# A fallback for a checkpoint without a chat template. It follows Qwen3-VL Instruct or Qwen3.5.
# Other software builds its prompts with it; the training prompt comes from `Prompter.row`.
CHATML = r"""{%- for message in messages -%}
{%- set text -%}
{%- if message.content is string -%}{{- message.content -}}
{%- else -%}{%- for part in message.content -%}
{%- if part.type == 'text' -%}{{- part.text -}}
{%- elif part.type == 'video' -%}<|vision_start|><|video_pad|><|vision_end|>
{%- else -%}<|vision_start|><|image_pad|><|vision_end|>
{%- endif -%}{%- endfor -%}{%- endif -%}
{%- endset -%}
{{- '<|im_start|>' + message.role + '\n' -}}
{%- if thinks and loop.last and message.role == 'assistant' -%}
{{- '<think>\n' + (message.reasoning_content or '') | trim + '\n</think>\n\n' -}}
{%- endif -%}
{{- (text | trim if thinks else text) + '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
{{- '<|im_start|>assistant\n' -}}
{%- if thinks -%}{{- '<think>\n' if enable_thinking else '<think>\n\n</think>\n\n' -}}{%- endif -%}
{%- endif -%}"""
END_OF_DEFAULTS = "{# the end of a fine-tuned model's defaults #}"


def load_template(opts: Options) -> str:
    """Return the checkpoint's chat template, without any defaults that an export prepended."""
    template = processors.read_template(opts.model_folder)
    if not template:
        return f"{{%- set thinks = {is_3_5(opts.checkpoint.config)} -%}}{CHATML}"
    return template.rpartition(END_OF_DEFAULTS)[2]


# --------------------------------------------------------------------------------------------- main

# The other modes and the recipes use these parts of the script.
SCRIPT = api.Script(Options, Model, Prompter, load_model, token_losses, evaluate, model_sizes)
load = SCRIPT.load  # `ask = load(folder)`, and then `ask("photo.jpg", "What is this?")`


def main(argv: Sequence[object] | None = None) -> Path:
    """Run a command, also from Python: `folder = main(["--data", "train.jsonl"])`."""
    opts = api.parse_options(Options, argv)
    with api.command(opts):  # chooses the device, and joins the other ranks under torchrun
        if opts.mode == "train":
            train(opts)
        else:
            SCRIPT.run_mode(opts)  # check, eval, predict, ask or export
    return Path(opts.out)


if __name__ == "__main__":
    main()
