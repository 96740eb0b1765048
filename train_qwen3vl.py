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

# A *row* is one chat as token ids, with negative ids in its images' slots. A *pack* is one forward
# pass: several rows in one sequence, without padding or a batch axis. A start that rows share, such
# as an image, is there only once, so a pack is a *tree*, and each token sees only its own row.
# A *batch* is one rank's packs in a step.
#
# For a first reading: Attention, Layer and Model; Prompter.row; token_losses; and train.

# common comes first, as it says what to install if something is missing.
if not __package__:
    import common
else:  # as vltune.train_qwen3vl, in a program that may have a `common` of its own
    import vltune.common as common  # type: ignore[no-redef]

import fractions
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from vltune.data import boxes, video
from vltune.data.samples import Sample, Span
from vltune.errors import fail
from vltune.model import adapters, chatml, devices, memory, processors, prompting, quantizing
from vltune.model import release, sharding, tuning, vocabulary
from vltune.model.tuning import Tuned
from vltune.modes import cards, evaluating, exporting, merging
from vltune.options import DTYPES, Amount, Count, Fraction
from vltune.ranks import say
from vltune.run import recalling, weights
from vltune.run.protocol import Run
from vltune.scores import scoring
from vltune.tree import packing, recurrence
from vltune.tree.answers import Answer, Reply
from vltune.transfers import upload
from vltune.tree.generation import Tips
from vltune.tree.packing import SLOT, Pack, Picture, Row
from vltune.tree.passes import Passes
from vltune.tree.trees import Tree
from vltune.tree.windows import Windows

# ------------------------------------------------------------------------------------------ options

SYSTEM = None  # the default of --system; these models have none of their own


@dataclass
class Options(options.Options):
    """configs/qwen.yaml has the authors' recipe. --help also lists what all scripts share."""

    model: str = "Qwen/Qwen3-VL-2B-Instruct"  # hub id or folder, as released
    out: str = "runs/qwen3vl"  # the run folder
    prompt: str = "Describe this image."  # for an image without a question; by default the data's
    min_pixels: Count | None = None  # smaller images grow; by default the checkpoint's limit
    max_pixels: Count | None = None  # larger ones shrink; by default that too, up to 1024 tokens
    max_frames: Count | None = None  # taken from a video, at two a second; by default up to 128
    max_video_pixels: Count | None = None  # in all of a video's frames; by default 4096 tokens
    video: list[str] = field(default_factory=list)  # the videos to ask about
    thinking: bool | None = None  # think before answering; by default if most rows reason
    max_length: Count = 8192  # longer rows are skipped

    tune: Literal["lora", "full", "frozen"] = "lora"  # how the language model trains
    train_vision: bool = False  # unfreeze the tower
    train_projector: bool = False  # unfreeze the merger between tower and language model
    lora_vision: bool = False  # put adapters on the tower too
    lora_rank: Count = 16  # width of the adapters
    lora_alpha: Amount | None = None  # adapters are scaled by alpha / rank; by default 2 x rank
    lora_dropout: Fraction = 0.0  # on the adapters' input
    lora_targets: list[str] | None = None  # layer names; by default all the decoder's projections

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
    family = "qwen3vl"
    image_flags = ("max_pixels",)
    reads = ("objects", "videos", "reasoning", "tools")  # in a row, besides images and text

    # An export keeps the `exported` options as its defaults. --init also brings the `recalled`.
    limits = ("min_pixels", "max_pixels", "max_frames", "max_video_pixels", "max_length")
    exported = ("prompt", "system", "thinking", *limits)
    recalled = ("model", "revision", "quantize", "tune", "train_vision", "train_projector")

    def settle(self) -> None:
        """Fill in the defaults that depend on the checkpoint."""
        config = load_config(self)
        recalling.recall_export(self)
        if self.system is None:
            self.system = SYSTEM
        if self.lr is None:
            self.lr = 1e-6 if self.tune == "full" else 1e-4
        if self.lora_targets is None:
            names = {name.rpartition(".")[2] for name, _ in skeleton(config).named_modules()}
            self.lora_targets = [name for name in PROJECTIONS.split() if name in names]
        if config.model_type.endswith("_moe") and (self.tune == "full" or self.quantize):
            fail(
                f"{self.model} has experts, which can be neither tuned nor quantised here; "
                "use --tune lora without --quantize, and --shard if it does not fit"
            )

        # The releases allow more tokens for an image or a video than a row has room for.
        folder = release.model_folder(self.model, self.revision)
        area = token_side(config) ** 2
        limits = processors.pixel_limits(folder, self.min_pixels, self.max_pixels, area)
        self.min_pixels, self.max_pixels = limits

        released = processors.video_settings(folder)
        volume = config.vision_config.temporal_patch_size * area
        if self.max_frames is None:
            self.max_frames = min(released.most_frames, 128)
        if self.max_video_pixels is None:
            self.max_video_pixels = min(released.most_pixels, 4096 * volume)
        if self.max_frames < 2 or self.max_video_pixels < volume:
            fail(f"--max-frames must be at least 2, and --max-video-pixels {volume} (one token)")

    def settle_on(self, rows: Sequence[Sample]) -> None:
        """Fill in those that depend on the data: the model thinks if most rows reason."""
        habits = chatml.habits_of(load_template(self))
        if "thinking" not in self.given and (self.thinking is None or self.mode == "train"):
            most_reason = sum(map(chatml.reasons, rows)) > len(rows) / 2
            self.thinking = habits.must_think or (habits.can_think and most_reason)
        if self.thinking and not habits.can_think:
            fail(f"{self.model} has no --thinking; use a Thinking release, or Qwen3.5 or later")
        if habits.must_think and not self.thinking:
            fail(f"{self.model} always thinks; leave out --no-thinking, or use an Instruct model")

        is_usual = self.max_new_tokens == Options.max_new_tokens
        if self.thinking and is_usual and "max_new_tokens" not in self.given:
            self.max_new_tokens = 2048  # the thoughts count too


# --------------------------------------------------------------------------------- model: the tower
# A ViT over images of any size, whose patches lie end to end. A merger then makes each 2 x 2
# patches into one token of the decoder. All modules have the release's own tensor names.


def frequencies(theta: float, count: int, device: torch.device) -> Tensor:
    """How fast each pair of a head's numbers turns with the position, from fast to slow."""
    return 1 / theta ** (torch.arange(count, device=device) / count)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding turns a head's numbers in pairs. Qwen3.5 leaves the `rest` unturned."""
    pairs = cos.shape[-1]
    a, b, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)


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

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, windows: Windows) -> Tensor:
        fused = self.attn.qkv(self.norm1(x)).unflatten(1, (3, self.heads, -1))
        q, k, v = fused.unbind(1)  # each (patches, heads, size)
        seen = windows.attend(rotate(q, cos, sin), rotate(k, cos, sin), v)  # within each image
        x = x + self.attn.proj(seen.flatten(1))

        inner = F.gelu(self.mlp.linear_fc1(self.norm2(x)), approximate="tanh")
        return x + self.mlp.linear_fc2(inner)


class Merger(nn.Module):
    """From four patches to one token of the decoder. It norms `normed` numbers at a time."""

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

        # Deepstack: Qwen3-VL also hands over the output of a few earlier blocks.
        self.deep = list(getattr(config, "deepstack_visual_indexes", []))
        self.deepstack_merger_list = nn.ModuleList(Merger(config, self.joined) for _ in self.deep)

    def in_patch_order(self, grid: Tensor) -> Tensor:
        """From (numbers, rows, columns) to (patches, numbers), with a token's patches together."""
        merge = self.config.spatial_merge_size
        blocks = grid.unflatten(2, (-1, merge)).unflatten(1, (-1, merge))
        return blocks.permute(1, 3, 2, 4, 0).flatten(0, 3)

    def forward(self, patches: Tensor, grids: list[tuple[int, int]], opts: Options) -> list[Tensor]:
        """`grids` has the rows and columns of patches in each image, or each two frames of a video.

        Returns the last block's output, not yet merged, and then Deepstack's, merged.
        """
        config = self.config
        side = math.isqrt(config.num_position_embeddings)
        table = self.pos_embed.weight.T.reshape(1, -1, side, side).float()

        # A patch learns where it is twice: from a square table, stretched over its image, ...
        learnt, places = [], []
        for grid in grids:
            stretched = F.interpolate(table, grid, mode="bilinear", align_corners=True)
            learnt.append(self.in_patch_order(stretched[0]))
            places.append(self.in_patch_order(torch.tensor(np.indices(grid))))
        x = common.embed_patches(self.patch_embed.proj, patches)  # (patches, width)
        x = x + torch.cat(learnt).to(x.dtype)

        # ... and from a rotary embedding, in which half the pairs go by row and half by column.
        rates = frequencies(10000, config.hidden_size // config.num_heads // 4, x.device)
        angles = upload(torch.cat(places), x.device)[:, :, None] * rates
        angles = angles.flatten(1)[:, None]  # (patches, 1, pairs)
        cos, sin = angles.cos(), angles.sin()

        windows = Windows([rows * columns for rows, columns in grids], opts)
        deepstack = []
        for depth, block in enumerate(self.blocks):
            x = windows.run(block, x, cos, sin)
            if depth in self.deep:
                merger = self.deepstack_merger_list[self.deep.index(depth)]
                deepstack.append(merger(x.view(-1, self.joined)))
        return [x.view(-1, self.joined), *deepstack]


# ------------------------------------------------------------------------------- model: the decoder
# Qwen3-VL's layers are Attention and an MLP. From Qwen3.5 on, three layers in four have a
# GatedDeltaNet in place of Attention. The largest releases have Experts in place of the MLP.
# A layer learns of other tokens only through its `tree`, which keeps a pack's rows apart.


def is_3_5(config: Any) -> bool:
    return config.model_type.startswith("qwen3_5")


class RMSNorm(nn.Module):
    """Qwen3.5 stores its gain less one."""

    def __init__(self, width: int, config: Any, less_one: bool | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps = config.rms_norm_eps
        self.less_one = is_3_5(config) if less_one is None else less_one

    def forward(self, x: Tensor) -> Tensor:
        gain = 1 + self.weight if self.less_one else self.weight
        return F.rms_norm(x.float(), gain.shape, gain, self.eps).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.size = config.head_dim
        self.is_gated = is_3_5(config)  # then half of each query head's numbers gate its output
        width, bias = config.hidden_size, config.attention_bias
        queries = config.num_attention_heads * self.size
        keys = config.num_key_value_heads * self.size
        self.q_proj = nn.Linear(width, 2 * queries if self.is_gated else queries, bias)
        self.k_proj = nn.Linear(width, keys, bias)
        self.v_proj = nn.Linear(width, keys, bias)
        self.o_proj = nn.Linear(queries, width, bias)
        self.q_norm = RMSNorm(self.size, config)
        self.k_norm = RMSNorm(self.size, config)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, tree: Tree) -> Tensor:
        q = self.q_proj(x).unflatten(1, (-1, self.size))  # (tokens, heads, size)
        k = self.k_proj(x).unflatten(1, (-1, self.size))
        v = self.v_proj(x).unflatten(1, (-1, self.size))
        if self.is_gated:
            q, gate = q[:, 0::2], q[:, 1::2]

        q = rotate(self.q_norm(q), cos, sin)
        k = rotate(self.k_norm(k), cos, sin)

        # softmax(q k^T / sqrt(size)) v, over each token and those before it in its own row.
        seen = tree.attend(self, q, k, v)
        if self.is_gated:
            seen = seen * gate.sigmoid()
        return self.o_proj(seen.flatten(1))


class GatedDeltaNet(nn.Module):
    """A head's memory is one matrix from keys to values. Each token fades it, then writes to it."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.key_heads, self.heads = config.linear_num_key_heads, config.linear_num_value_heads
        self.taps = config.linear_conv_kernel_dim
        width = config.hidden_size
        keys = self.key_heads * config.linear_key_head_dim
        values = self.heads * config.linear_value_head_dim
        self.widths = [keys, keys, values]
        channels = sum(self.widths)

        self.in_proj_qkv = nn.Linear(width, channels, bias=False)
        self.in_proj_z = nn.Linear(width, values, bias=False)
        self.in_proj_a = nn.Linear(width, self.heads, bias=False)
        self.in_proj_b = nn.Linear(width, self.heads, bias=False)
        self.A_log = nn.Parameter(torch.empty(self.heads))
        self.dt_bias = nn.Parameter(torch.empty(self.heads))
        self.conv1d = nn.Conv1d(channels, channels, self.taps, groups=channels, bias=False)
        self.norm = RMSNorm(config.linear_value_head_dim, config, less_one=False)
        self.out_proj = nn.Linear(values, width, bias=False)

    def as_heads(self, x: Tensor) -> Tensor:
        """Queries and keys have length 1, and each serves several heads."""
        x = x.unflatten(1, (self.key_heads, -1))
        length = (x.float().square().sum(-1, keepdim=True) + 1e-6).sqrt()
        return (x / length).to(x.dtype).repeat_interleave(self.heads // self.key_heads, dim=1)

    def forward(self, x: Tensor, tree: Tree) -> Tensor:
        # A convolution mixes each token's query, key and value with the last few in its row.
        recent = tree.recent(self, self.in_proj_qkv(x), self.taps)
        weights = self.conv1d.weight[:, 0].float().T  # (taps, channels)
        mixed: Any = sum(tap * weight for tap, weight in zip(recent, weights, strict=True))
        q, k, v = F.silu(mixed).to(recent[0].dtype).split(self.widths, dim=1)
        q, k = self.as_heads(q), self.as_heads(k)  # (tokens, heads, size)
        v = v.unflatten(1, (self.heads, -1))

        log_fade = -self.A_log.exp() * F.softplus(self.in_proj_a(x).float() + self.dt_bias)
        strength = self.in_proj_b(x).sigmoid()  # (tokens, heads)
        read = tree.delta_rule(self, q / math.sqrt(q.shape[-1]), k, v, log_fade, strength)

        gate = F.silu(self.in_proj_z(x)).view_as(read)
        return self.out_proj((self.norm(read) * gate).flatten(1))


class MLP(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner, bias=False)
        self.up_proj = nn.Linear(width, inner, bias=False)
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Experts(nn.Module):
    """Many small MLPs, of which a gate picks a few for each token. Qwen3.5 adds one for all."""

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
        scores, picks = self.gate(x).float().topk(self.picked)  # (tokens, picked)

        # Sorted by expert, the picks are one stretch of rows for each.
        experts, order = picks.flatten().sort()
        stops = torch.searchsorted(experts, torch.arange(self.count, device=x.device), right=True)
        rows = x.index_select(0, order // self.picked)
        gate, up = common.grouped_linear(rows, self.experts.gate_up_proj, stops).chunk(2, dim=1)
        rows = common.grouped_linear(F.silu(gate) * up, self.experts.down_proj, stops)

        outputs = rows.index_select(0, order.argsort()).unflatten(0, picks.shape)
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


class Model(nn.Module):
    passes: Passes  # runs `decoder`, with --compile as CUDA graphs

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = text = config.text_config
        language_model = common.Group(
            embed_tokens=nn.Embedding(text.vocab_size, text.hidden_size),
            layers=nn.ModuleList(Layer(text, depth) for depth in range(text.num_hidden_layers)),
            norm=RMSNorm(text.hidden_size, text),
        )
        self.model = common.Group(visual=Tower(config.vision_config), language_model=language_model)
        self.lm_head = nn.Linear(text.hidden_size, text.vocab_size, bias=False)

    def angles(self, positions: Tensor) -> Tensor:
        """M-RoPE, from (tokens, 3) positions to (tokens, 1, pairs).

        A head's pairs are interleaved: time, row, column, time, and so on. The last all go by time.
        """
        rope = self.config.rope_parameters
        pairs = int(self.config.head_dim * rope.get("partial_rotary_factor", 1)) // 2
        _, by_row, by_column = rope["mrope_section"]
        per_pair = positions[:, :1].repeat(1, pairs)
        per_pair[:, 1 : 3 * by_row : 3] = positions[:, 1:2]
        per_pair[:, 2 : 3 * by_column : 3] = positions[:, 2:3]
        return (per_pair * frequencies(rope["rope_theta"], pairs, positions.device))[:, None]

    @sharding.one_forward
    def decoder(self, tree: Tree, x: Tensor, positions: Tensor, *deepstack: Tensor) -> Tensor:
        """From embeddings to the input of the head, both (tokens, width)."""
        angles = self.angles(positions)
        cos, sin = angles.cos(), angles.sin()
        for depth, layer in enumerate(self.model.language_model.layers):
            x = tree.run(layer, x, cos, sin)  # layer(...), perhaps checkpointed or compiled
            if depth < len(deepstack):
                x = x + deepstack[depth]
        return self.model.language_model.norm(x)


# ----------------------------------------------------------------------------------- model: loading

TOWER = "model.visual.blocks."
DECODER = "model.language_model."
EMBEDDINGS = "model.language_model.embed_tokens"
HEAD = "lm_head"
PROJECTIONS = (
    "q_proj k_proj v_proj o_proj in_proj_qkv in_proj_z out_proj gate_proj up_proj down_proj"
)


def load_config(opts: Options) -> Any:
    folder = release.model_folder(opts.model, opts.revision)
    kind = files.read_mapping(folder / "config.json").get("model_type")
    if str(kind).startswith("qwen4"):
        fail(f"{opts.model} is a Qwen4 model ({kind}), which is not supported; use Qwen3.5")
    if kind not in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"):
        script = "train_qwen2vl.py" if "qwen2" in str(kind) else "the script of its family"
        fail(f"{opts.model} is a {kind} model, not Qwen3-VL or Qwen3.5; use {script}")
    config = release.read_config(folder)
    release.require_as_written(opts, config, tower_activation="gelu_pytorch_tanh")
    return config


def token_side(config: Any) -> int:
    """An image token stands for a square of 2 x 2 patches, with this many pixels to a side."""
    return config.vision_config.patch_size * config.vision_config.spatial_merge_size


def part_of(name: str) -> str:
    """The part of the model that a weight belongs to. Each part trains or not, at its own rate."""
    if ".visual." in name:  # Deepstack's own mergers go with the tower, as the authors have it
        if ".merger." in name:
            return "projector"
        return "vision adapter" if ".lora_" in name else "vision"
    return "adapter" if ".lora_" in name else "language"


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
    image_tokens = (opts.max_pixels or 0) // token_side(config) ** 2
    width = (1 + len(model.model.visual.deep)) * config.text_config.hidden_size
    found = memory.Sizes.of(model, part_of, image_tokens, feature_width=width)

    # The heads' norms keep their input for the backward pass, in fp32 and in half: 6 bytes.
    normed = [a for a in found.decoder.linears if a.name.endswith(("q_proj", "k_proj", "qkv"))]
    found.also_kept = 6 * sum(linear.outputs for linear in normed)

    # Each expert that a token picks keeps its gate, up, activation and output, in half precision.
    for own in model.modules():
        if isinstance(own, Experts):
            _, outputs, inner = own.experts.down_proj.shape
            found.also_kept += 2 * own.picked * (3 * inner + outputs)
    return found


def load_model(opts: Options) -> tuple[Model, Tuned]:
    """The model, and what a run has to save of it."""
    config = load_config(opts)
    learnt = weights.read_run(opts)
    is_training = opts.mode == "train"

    # The release, in half precision or fewer bits. Qwen3.5's draft head goes unused.
    model = skeleton(config)
    stored = release.stored_tensors(opts)
    release.stack_experts(stored, model)
    if release.is_tied(config, stored, EMBEDDINGS, HEAD):
        model.lm_head.weight = model.model.language_model.embed_tokens.weight
    if opts.quantize:
        quantizing.replace_layers(model, DECODER, opts.quantize)
    release.fill(model, stored, opts, spare=r"^mtp\.")
    adapters.untie(model, learnt, EMBEDDINGS, HEAD)  # only if --init trained them apart

    # LoRA: the adapter that --init brings, or a new one.
    adapter = learnt.adapter
    targets = []
    if opts.tune == "lora":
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

    # What trains.
    trains = {
        "vision": opts.train_vision,
        "vision adapter": not opts.frozen_tower,
        "projector": opts.train_projector,
        "language": opts.tune == "full",
        "adapter": opts.tune == "lora",
    }
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(is_training and trains[part_of(name)])

    # Put in what --init has learnt. That, and all that trains now, is `tuned` and kept in fp32.
    if opts.shard:
        tuned = sharding.spread(model, model.model.language_model.layers, learnt, opts)
    else:
        tuned = tuning.restore(model, learnt)
    model.passes = Passes(model, model.decoder, opts, is_recurrent=is_3_5(config))
    return model.eval(), Tuned(tuned, adapter, part_of)


# -------------------------------------------------------------------------------- prompt and labels

# Functions from an image to an image, for training alone. With any, features are not cached.
# A row's boxes do not move with its image.
AUGMENTATIONS: list[Callable[[Image.Image], Image.Image]] = []

# Typed by a user, the control tokens stay text. Other added tokens, such as <think>, stay whole.
CONTROL = r"<\|(im_\w+|endoftext|vision_\w+|image_pad|video_pad|audio_\w+)\|>|<tts_\w+>"
NO_THOUGHT = "<think>\n\n</think>\n\n"


def rotary_positions(length: int, grids: list[tuple[int, int, int]]) -> np.ndarray:
    """(3, tokens): time, row and column. `grids` has each image's start, rows and columns.

    Text counts up on all three axes. An image spreads over two, and takes up its longer side.
    In a video, each pair of frames counts as an image.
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
        self.pair = config.vision_config.temporal_patch_size  # frames in a token
        self.statistics = release.pixel_statistics(self.folder, release.CLIP_MEAN, release.CLIP_STD)
        self.video_settings = processors.video_settings(self.folder)
        self.template = load_template(opts)
        self.habits = chatml.habits_of(self.template)  # how this release treats thoughts and space
        self.box_scale = boxes.thousandths

        # Each branch of a tree costs a recurrent layer a whole chunk.
        self.least_shared = recurrence.CHUNK if is_3_5(config) else 0

        self.tokenizer = vocabulary.load_tokenizer(self.folder, config.text_config.vocab_size)
        self.special = self.tokenizer.get_added_vocab()
        self.added = vocabulary.Added(vocabulary.special_tokens(self.tokenizer), CONTROL)
        self.stops = [self.special["<|im_end|>"], self.special["<|endoftext|>"]]

    def encode(self, text: str) -> list[int]:
        as_text = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self.added.encode(text, partial(self.tokenizer.encode, **as_text))

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    @packing.once_per_batch
    def picture(self, path: str, training: bool = False) -> tuple[Picture, int, int]:
        """An image's cached features or else its pixels, and its rows and columns of tokens."""
        key = self.cache.key(path)
        features = self.cache.get(key)
        if features is not None:
            _, rows, columns, _ = features.shape
            return Picture(key, rows * columns, None, features), rows, columns

        image = common.open_image(path)
        for augment in AUGMENTATIONS if training else []:
            image = augment(image)
        limits = self.opts.min_pixels, self.opts.max_pixels
        width, height = common.fitted_size(*image.size, self.side, *limits)
        rows, columns = height // self.side, width // self.side
        pixels = common.resize(image, width, height)
        return Picture(key, rows * columns, pixels, None), rows, columns

    @property
    def video_pixels(self) -> tuple[int, int]:
        """The limits on the area of all of a video's frames together."""
        most = self.opts.max_video_pixels
        return min(self.video_settings.least_pixels, most), most

    @packing.once_per_batch
    def clip(self, path: str, span: Span) -> tuple[Picture, int, int, list[str]]:
        """As `picture`, for a video, and with the text that goes before each pair of frames."""
        clip = video.open_clip(path)
        rate, fewest = self.video_settings.rate, self.video_settings.fewest_frames
        numbers = video.choose_frames(clip, span, rate, fewest, self.opts.max_frames)
        pairs = np.pad(numbers, (0, -len(numbers) % self.pair), "edge").reshape(-1, self.pair)
        stamps = [f"<{seconds:.1f} seconds>" for seconds in clip.seconds[pairs].mean(1)]

        # A frame's share of the limits is a fraction, which rounds as the authors' formula does.
        limits = [fractions.Fraction(limit, pairs.size) for limit in self.video_pixels]
        key = self.cache.video_key(path, pairs.tolist(), limits)
        features = self.cache.get(key)
        if features is not None:
            _, rows, columns, _ = features.shape
            return Picture(key, len(pairs) * rows * columns, None, features), rows, columns, stamps

        frames: list[Tensor] = []
        for frame in video.read_frames(clip, pairs.flat):
            if not frames:
                width, height = common.fitted_size(*frame.size, self.side, *limits)
            frames.append(common.resize(frame, width, height))
        rows, columns = height // self.side, width // self.side
        pixels = torch.stack(frames)  # (frames, 3, height, width)
        return Picture(key, len(pairs) * rows * columns, pixels, None), rows, columns, stamps

    def as_written(self, sample: Sample) -> Sample:
        """With boxes and tool calls in the model's own words, and thoughts apart from answers."""
        sample = boxes.fill(sample, boxes.as_qwen_json, boxes.thousandths)
        if self.habits.can_think:
            sample = chatml.with_thoughts_apart(sample)
        return chatml.with_tools_written(sample, self.template)

    def system_text(self, sample: Sample) -> str:
        """The row's own system prompt, or else --system."""
        text = self.opts.system or ""
        if sample.turns[0].role == "system":
            text = sample.turns[0].content
        if sample.tools:
            return chatml.system_with_tools(self.template, text, sample.tools, self.opts.thinking)
        if self.habits.trims_space:
            text = text.strip()
        if self.opts.thinking and self.habits.effort:
            text = f"{self.habits.effort}\n\n{text}".strip()
        return text

    def answer_text(self, sample: Sample, turn: int) -> tuple[str, str]:
        """An answer in two parts: what is given to the model, and what it learns to say."""
        content = sample.turns[turn].content
        thought = sample.thoughts[turn].strip("\n") if sample.thoughts else ""
        if self.habits.trims_space:
            content, thought = content.strip(), thought.strip()

        is_current = all(later.role != "user" for later in sample.turns[turn:])
        if not (self.habits.can_think and (is_current or self.habits.keeps_thoughts)):
            return "", content
        content = content.lstrip("\n")
        if not thought:
            return NO_THOUGHT, content
        return "", f"<think>\n{thought}\n</think>\n\n{content}"

    def row(self, sample: Sample, training: bool = False) -> Row:
        """A chat as ChatML, in which only the answers, their reasoning and calls are supervised."""
        chatml.require_place_for_thoughts(sample, self.habits)
        sample = self.as_written(sample)
        row = Row(sample, least_shared=self.least_shared)
        start = [self.special["<|im_start|>"]]
        end = [self.special["<|im_end|>"], *self.encode("\n")]  # the authors supervise both
        markers = "(<image>|<video>)" if sample.videos else "(<image>)"
        images, clips = iter(sample.images), iter(sample.clips)
        grids = []

        if system := self.system_text(sample):
            row.add(start + self.encode(f"system\n{system}") + end)
        for turn, (role, content, supervised) in enumerate(sample.turns):
            if role == "assistant":
                row.add(start + self.encode("assistant\n"))
                row.prompt_length = len(row.ids)  # generation cuts the row here
                given, said = self.answer_text(sample, turn)
                row.add(self.encode(given))
                row.add(self.encode(said) + end, supervised)
            elif role in ("user", "tool"):
                # "a <image> b" becomes ["a", "<image>", "b"]. The authors strip a user's pieces.
                pieces = re.split(markers, content)
                first, *rest = [piece.strip() if role == "user" else piece for piece in pieces]
                row.add(start)
                text = f"user\n{first}"
                for marker, piece in zip(rest[::2], rest[1::2], strict=True):
                    if marker == "<image>":
                        picture, rows, columns = self.picture(next(images), training)
                        stamps = [""]
                    else:
                        picture, rows, columns, stamps = self.clip(*next(clips))
                    row.pictures.append(picture)

                    # The first stamp is encoded with the text before it: they may share a token.
                    for words in [text + stamps[0], *stamps[1:]]:
                        row.add([*self.encode(words), self.special["<|vision_start|>"]])
                        grids.append((len(row.ids), rows, columns))
                        row.add([SLOT] * rows * columns + [self.special["<|vision_end|>"]])
                    text = piece
                row.add(self.encode(text) + end)

        # A prompt opens the think block for the model, or with thinking off gives it an empty one.
        if self.habits.can_think:
            row.opening = self.encode("<think>\n" if self.opts.thinking else NO_THOUGHT)
        row.positions = rotary_positions(len(row.ids), grids)
        return row.checked(self.opts.max_length)

    def save(self, folder: Path) -> None:
        """Write the release's processor with this run's settings as its own."""
        opts = self.opts
        processors.copy_processor(self.folder, folder, self.tokenizer)
        processors.write_pixel_limits(folder, opts.min_pixels, opts.max_pixels)
        processors.write_video_limits(folder, *self.video_pixels, opts.max_frames)

        thinking = f"{{%- set enable_thinking = enable_thinking | default({opts.thinking}) -%}}"
        template = thinking + END_OF_DEFAULTS + self.template
        processors.write_template(folder, processors.with_default_system(template, opts.system))


# --------------------------------------------------------------------------------------------- loss


def encode_images(model: Model, prompter: Prompter, images: list[Any]) -> list[Tensor]:
    """From bytes to features. If the merger trains, this stops before it, as that can be cached."""
    opts, tower = prompter.opts, model.model.visual
    merge, patch = tower.config.spatial_merge_size, tower.config.patch_size

    # The patches of a token lie together, and each spans two frames. A still image is given twice.
    shapes, grids, patches = [], [], []
    for image in images:
        rows, columns = image.shape[-2] // prompter.side, image.shape[-1] // prompter.side
        pixels = common.standardise(upload(image, opts.device), **prompter.statistics)
        if pixels.ndim == 3:
            pixels = pixels.expand(prompter.pair, -1, -1, -1)  # (frames, 3, height, width)
        pixels = pixels.reshape(-1, prompter.pair, 3, rows, merge, patch, columns, merge, patch)
        pixels = pixels.permute(0, 3, 6, 4, 7, 2, 1, 5, 8)  # (pairs, rows, columns, 2, 2, 3, ...)
        patches.append(pixels.flatten(0, 4))  # (patches, 3, 2, patch, patch)
        shapes.append((len(pixels), rows, columns))
        grids += [(rows * merge, columns * merge)] * len(pixels)

    last, *deepstack = tower(torch.cat(patches), grids, opts)
    if not opts.train_projector:
        last = tower.merger(last)
    features = torch.cat([last, *deepstack], dim=1)  # (tokens, all levels' widths)
    parts = features.to(DTYPES[opts.dtype]).split([math.prod(shape) for shape in shapes])
    return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]


def image_features(model: Model, prompter: Prompter, pictures: list[Picture]) -> list[Tensor]:
    """The vectors that fill the pictures' slots, then Deepstack's: each is (slots, width)."""
    opts, tower = prompter.opts, model.model.visual
    encode = partial(encode_images, model, prompter)
    if opts.frozen_tower:
        parts = prompter.cache.features(pictures, encode, opts.device)
    else:
        parts = encode([picture.pixels for picture in pictures])

    width = model.config.hidden_size
    widths = [tower.joined if opts.train_projector else width] + [width] * len(tower.deep)
    last, *deepstack = torch.cat([part.flatten(0, 2) for part in parts]).split(widths, dim=1)
    if opts.train_projector:
        last = tower.merger(last)
    return [last, *deepstack]


def hidden_states(model: Model, prompter: Prompter, pack: Pack, tree: Tree | None = None) -> Tensor:
    """The decoder's output at each token of a pack, (tokens, width). Generation brings a `tree`."""
    x = model.model.language_model.embed_tokens(pack.ids.clamp(min=0))  # slots are below 0
    deepstack = []
    if pack.pictures:
        features, *levels = image_features(model, prompter, pack.pictures)
        x = pack.fill(x, features)
        deepstack = [pack.fill(torch.zeros_like(x), level) for level in levels]

    # This calls model.decoder, with the pack's tree.
    return model.passes.run(pack, x, pack.positions.T, *deepstack, tree=tree)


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
            tips.advance(model.model.language_model.embed_tokens(tips.ids), tips.positions)


def answer(
    model: Model, prompter: Prompter, packs: Iterable[Pack], rows: int
) -> Iterator[tuple[Sample, Reply]]:
    """The same as text, apart from its thoughts."""
    with devices.inference(prompter.opts):
        for sample, ids in generate(model, prompter, packs, rows):
            # With thinking on, all is thought up to </think>. An answer may never get past that.
            cut = 0
            if prompter.habits.can_think and (closing := prompter.encode("</think>")[-1]) in ids:
                cut = ids.index(closing) + 1
            elif prompter.opts.thinking:
                cut = len(ids)
            thought = prompter.decode(prompter.added.shown(ids[:cut]))
            text = prompter.decode(prompter.added.shown(ids[cut:]))

            reply = prompter.reply(sample, text.lstrip("\n") if cut else text, ids, cut)
            reply.thinking = thought.removesuffix("</think>").rpartition("<think>")[2].strip("\n")
            yield sample, reply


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

# For a checkpoint that has lost its chat template: Qwen3-VL Instruct's rules, or Qwen3.5's.
# It is for other software to prompt with. What trains is written by `Prompter.row`.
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
    """The checkpoint's chat template, less the defaults that an export has put before it."""
    template = processors.read_template(release.model_folder(opts.model, opts.revision))
    if not template:
        return f"{{%- set thinks = {is_3_5(load_config(opts))} -%}}{CHATML}"
    return template.rpartition(END_OF_DEFAULTS)[2]


def export(opts: Options, prompter: Prompter) -> None:
    """Write the release again with the training merged in, and the run's settings as its own."""
    config = load_config(opts)
    quantised = quantizing.linear_layers(skeleton(config), DECODER)
    trained = merging.Trained(weights.read_run(opts), opts, quantised)
    is_tied = release.is_tied(config, release.stored_tensors(opts), EMBEDDINGS, HEAD)

    with exporting.staged(opts.out) as folder:
        merging.write_merged(opts, folder, trained, tied=(EMBEDDINGS, HEAD) if is_tied else None)
        prompter.save(folder)
        exporting.write_generation_config(folder, prompter.stops)
        serving = cards.serving_commands(folder, opts, *vllm_flags(opts, prompter))
        cards.write_card(folder, opts, serving=serving)


def vllm_flags(opts: Options, prompter: Prompter) -> list[str]:
    """What vLLM does not read from an export."""
    # Its reader for Qwen3-VL takes the limit as max_frames, and its general one as num_frames.
    rate = prompter.video_settings.rate
    frames = {"num_frames": opts.max_frames, "max_frames": opts.max_frames, "fps": rate}
    flags = ["--media-io-kwargs", json.dumps({"video": frames})]

    # Without a parser it refuses a request with tools. From 3.5 on, calls are in XML.
    if "tool_call" in prompter.template:
        parser = "qwen3_coder" if "<function=" in prompter.template else "hermes"
        flags += ["--enable-auto-tool-choice", "--tool-call-parser", parser]

    if opts.thinking:  # it would take the whole answer of any other model for a thought
        flags += ["--reasoning-parser", "qwen3"]
    return flags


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
    train=train,
    export=export,
    description=__doc__,
    less_memory="--grad-checkpointing, --quantize 4bit, or a lower --max-pixels or --pack-tokens",
)
main = SCRIPT.main  # a command, also from Python: `folder = main(["--data", "train.jsonl"])`
load = SCRIPT.load  # `ask = load(folder)`, and then `ask("photo.jpg", "What is this?")`

if __name__ == "__main__":
    main()
