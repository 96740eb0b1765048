"""Fine-tune SmolVLM or SmolVLM2. The smallest model trains on a laptop.

python train_smolvlm.py --data train.jsonl
torchrun --nproc-per-node 8 train_smolvlm.py --data train.jsonl --tune full --shard
python train_smolvlm.py --mode check --data train.jsonl
python train_smolvlm.py --mode eval --init runs/smolvlm --data test.jsonl --out runs/test
python train_smolvlm.py --mode predict --init runs/smolvlm --data photos/ --out answers
python train_smolvlm.py --mode ask --init runs/smolvlm --image photo.jpg --prompt "What is this?"
python train_smolvlm.py --mode export --init runs/smolvlm --out merged
"""

# This is the script to read first, and to copy. vltune/api.py documents the library that it uses.
#
# A *row* is one chat as token ids, with negative ids in the slots for image tokens. A *pack* is one
# forward pass: several rows in one sequence, with no padding or batch axis. A prefix that rows
# share, such as an image, appears once, so a pack is a *tree*. A token attends only within its row.

# Import common first, because it says what to install if a dependency is missing.
if not __package__:
    import common
else:  # as vltune.train_smolvlm, in a program that may have a `common` of its own
    import vltune.common as common  # type: ignore[no-redef]

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import peft
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vltune import api, ranks
from vltune.api import (
    SLOT,
    NonNegativeFloat,
    PositiveInt,
    Fraction,
    Grid,
    Pack,
    Row,
    Sample,
    Saved,
    Tree,
)

# ------------------------------------------------------------------------------------------ options

Edge = Annotated[int, 1, 4096]  # 4096 pixels is the limit of the authors' image processor


@dataclass
class Options(api.Options):
    """This script's options. --help also lists those that all scripts share."""

    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct"  # a Hugging Face id, or a folder
    out: str = "runs/smolvlm"
    # resize images to this longest side before tiling (default: enough for 90% of the images,
    # and half as much again for JSON answers)
    longest_edge: Saved[Edge | None] = None

    tune: Literal["lora", "full", "frozen"] = "lora"  # how the language model trains
    lora_rank: PositiveInt = 16  # the LoRA rank
    # rows per device (default: 16, or without --max-steps 8 or 4 for a small dataset)
    batch_size: PositiveInt | None = None
    # the peak learning rate (default: 1e-3, or 1e-4 for --tune full)
    lr: NonNegativeFloat | None = None
    warmup: Fraction = 0.03  # the fraction of the steps that is learning rate warmup
    weight_decay: NonNegativeFloat = 0.0  # AdamW weight decay, on matrices only
    grad_clip: NonNegativeFloat = 1.0  # the maximum gradient norm; 0 turns it off

    family = "smolvlm"  # rename this if your copy of the script changes the prompt or the model
    model_types = ("smolvlm", "idefics3")
    image_flags = ("longest_edge",)

    def resolve_defaults(self) -> None:
        """Fill in the defaults that depend on other options, and refuse another architecture."""
        if self.lr is None:
            self.lr = 1e-4 if self.tune == "full" else 1e-3
            if self.train_vision and self.vision_lr is None:
                self.vision_lr = 1e-4  # full fine-tuning takes a tenth of LoRA's learning rate

        _, config, processor = self.checkpoint
        self.require_template("<|im_start|>", "Assistant", "<end_of_utterance>")
        self.require(
            decoder=(config.text_config.model_type, "llama"),
            hidden_act=(config.text_config.hidden_act, "silu"),
            rope_type=(config.text_config.rope_parameters["rope_type"], "default"),
            tower_act=(config.vision_config.hidden_act, "gelu_pytorch_tanh"),
            tile=(processor["max_image_size"]["longest_edge"], config.vision_config.image_size),
        )

    def resolve_data_defaults(self, rows: Sequence[Sample]) -> None:
        """Choose the smallest --longest-edge, in whole tiles, that 90% of the images fit within.

        The authors' processor upscales every image to its limit, so even a thumbnail is 17 tiles.
        """
        if self.longest_edge is not None:
            return
        _, config, processor = self.checkpoint
        tile = config.vision_config.image_size
        limit = processor["size"]["longest_edge"]
        if not processor.get("do_image_splitting", True):
            limit = tile

        edges = [max(size) for size in api.image_sizes(rows)]
        edge = np.quantile(edges, 0.9, method="inverted_cdf") if edges else limit
        if api.has_documents(rows):  # the model reads small print much better when it is enlarged
            edge *= 1.5
        self.longest_edge = min(tile * math.ceil(edge / tile), limit)


# -------------------------------------------------------------------------------------------- model
# A SigLIP vision encoder (`Tower`) encodes each tile of an image. A pixel shuffle and a linear
# layer turn each square of patches into one token for a Llama decoder. The modules are named as in
# the pretrained checkpoint, and `width` means the hidden size.


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.heads = config.num_attention_heads
        self.layer_norm1 = nn.LayerNorm(width, config.layer_norm_eps)
        self.layer_norm2 = nn.LayerNorm(width, config.layer_norm_eps)
        names = ("q_proj", "k_proj", "v_proj", "out_proj")
        self.self_attn = common.Group(**{name: nn.Linear(width, width) for name in names})
        self.mlp = common.Group(fc1=nn.Linear(width, inner), fc2=nn.Linear(inner, width))

    def forward(self, x: Tensor) -> Tensor:
        attention, normed = self.self_attn, self.layer_norm1(x)  # (tiles, patches, width)
        q = api.linear(attention.q_proj, normed).unflatten(2, (self.heads, -1))
        k = api.linear(attention.k_proj, normed).unflatten(2, (self.heads, -1))
        v = api.linear(attention.v_proj, normed).unflatten(2, (self.heads, -1))
        attn_out = api.full_attention(q, k, v)  # within each tile
        x = x + api.linear(attention.out_proj, attn_out.flatten(2))

        inner = api.linear(self.mlp.fc1, self.layer_norm2(x), gelu="tanh")
        return x + api.linear(self.mlp.fc2, inner)


class Tower(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, patch = config.hidden_size, config.patch_size
        self.embeddings = common.Group(
            patch_embedding=nn.Conv2d(3, width, patch, stride=patch),
            position_embedding=nn.Embedding((config.image_size // patch) ** 2, width),
        )
        blocks = [Block(config) for _ in range(config.num_hidden_layers)]
        self.encoder = common.Group(layers=nn.ModuleList(blocks))
        self.post_layernorm = nn.LayerNorm(width, config.layer_norm_eps)

    def forward(self, tiles: Tensor, opts: Options) -> Tensor:
        x = self.embeddings.patch_embedding(tiles).flatten(2).mT  # (tiles, patches, width)
        x = x.contiguous() + self.embeddings.position_embedding.weight

        checkpointing = opts.checkpoints(patches=x.shape[0] * x.shape[1])
        for block in self.encoder.layers:
            x = checkpoint(block, x, use_reentrant=False) if checkpointing else block(x)
        return self.post_layernorm(x)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE in its rotate-half form. The first half of `sin` is already negated."""
    return x * cos + x.roll(x.shape[-1] // 2, dims=-1) * sin


class RMSNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return api.rms_norm(x, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, self.head_dim = config.hidden_size, config.head_dim
        self.q_proj = nn.Linear(width, config.num_attention_heads * self.head_dim, bias=False)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * self.head_dim, bias=False)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * self.head_dim, bias=False)
        self.o_proj = nn.Linear(config.num_attention_heads * self.head_dim, width, bias=False)
        self.qkv = api.FusedMatmul()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, tree: Tree) -> Tensor:
        qkv = self.qkv(x, self.q_proj, self.k_proj, self.v_proj)  # as one matmul
        q, k, v = (t.unflatten(1, (-1, self.head_dim)) for t in qkv)  # (tokens, heads, head_dim)

        # Causal attention within each row: softmax(q k^T / sqrt(head_dim)) v.
        attn_out = tree.attend(self, rotate(q, cos, sin), rotate(k, cos, sin), v)
        return api.linear(self.o_proj, attn_out.flatten(1))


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


class Layer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.self_attn = Attention(config)
        self.mlp = MLP(config.hidden_size, config.intermediate_size)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, tree: Tree) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cos, sin, tree)  # (tokens, width)
        return x + self.mlp(self.post_attention_layernorm(x))


class Model(api.VLM):
    TOWER = "model.vision_model.encoder.layers"
    LAYERS = "model.text_model.layers"
    EMBEDDINGS = "model.text_model.embed_tokens"

    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        tower, text = self.config.vision_config, self.config.text_config
        token_width = tower.hidden_size * self.config.scale_factor**2
        projection = common.Group(proj=nn.Linear(token_width, text.hidden_size, bias=False))
        self.model = common.Group(
            vision_model=Tower(tower),
            connector=common.Group(modality_projection=projection),
            text_model=common.Group(
                embed_tokens=nn.Embedding(text.vocab_size, text.hidden_size),
                layers=nn.ModuleList(Layer(text) for _ in range(text.num_hidden_layers)),
                norm=RMSNorm(text.hidden_size, text.rms_norm_eps),
            ),
        )
        self.lm_head = nn.Linear(text.hidden_size, text.vocab_size, bias=False)

    @staticmethod
    def part_of(name: str) -> str:
        """A parameter's part of the model, which decides if it trains and at what learning rate."""
        if not name.startswith(("model.", "lm_head.")):
            return "added"  # a module of your own, which the checkpoint lacks
        if ".vision_model." in name:
            return "vision adapter" if ".lora_" in name else "vision"
        if ".connector." in name:
            return "projector"
        return "adapter" if ".lora_" in name else "language"

    def encode_images(self, images: list[Tensor]) -> list[Tensor]:
        """Encode each image's normalised tiles. The result is cached if the encoder is frozen."""
        patches = self.model.vision_model(torch.cat(images), self.opts)

        # Pixel shuffle: concatenate each square of factor x factor patches into one token.
        factor = self.config.scale_factor
        side = math.isqrt(patches.shape[1]) // factor  # the side of a tile, in tokens
        squares = patches.reshape(len(patches), side, factor, side, factor, -1).transpose(2, 3)
        tokens = squares.reshape(len(patches) * side**2, -1)  # (tokens, factor^2 x width)
        return list(tokens.split([len(tiles) * side**2 for tiles in images]))

    def project(self, features: Tensor) -> Tensor:
        return self.model.connector.modality_projection.proj(features)  # (tokens, width)

    def decoder(self, tree: Tree, x: Tensor, positions: Tensor) -> Tensor:
        """Map the input embeddings to the final hidden states. Both are (tokens, width)."""
        text = self.config.text_config
        exponents = torch.arange(0, text.head_dim, 2, device=x.device) / text.head_dim
        inv_freq = 1 / text.rope_parameters["rope_theta"] ** exponents
        angles = positions[:, :, None] * inv_freq  # (tokens, 1, head_dim / 2)
        cos = torch.cat([angles.cos(), angles.cos()], dim=-1).to(x.dtype)
        sin = torch.cat([-angles.sin(), angles.sin()], dim=-1).to(x.dtype)

        for layer in self.model.text_model.layers:
            x = tree.run(layer, x, cos, sin)  # layer(...), perhaps checkpointed or compiled
        return self.model.text_model.norm(x)

    def forward(self, pack: Pack, tree: Tree | None = None) -> Tensor:
        """Return a pack's final hidden states. Generation passes its KV cache as `tree`."""
        x = self.model.text_model.embed_tokens(pack.ids.clamp(min=0))  # image slots are < 0
        if pack.pictures:
            x = pack.fill(x, self.image_features(pack.pictures))
        return self.run_decoder(pack, x, pack.positions.T, tree=tree)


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
AUGMENTATIONS: list[Callable[[Image.Image], Image.Image]] = []

FAKE = "<fake_token_around_image>"
ROLES = {"system": "System:", "user": "User:", "assistant": "Assistant:"}

# The same prompt as `Prompter.row` builds, as a Jinja template for software that loads an export.
# If you change one, change the other too, because nothing checks that they agree.
CHAT_TEMPLATE = f"{{%- set roles = {ROLES} -%}}"
CHAT_TEMPLATE += r"""{{- '<|im_start|>' -}}
{%- for message in messages -%}
    {%- set text -%}
        {%- if message.content is string -%}{{- message.content -}}
        {%- else -%}
            {%- for part in message.content -%}
                {{- part.text if part.type == 'text' else '<image>' -}}
            {%- endfor -%}
        {%- endif -%}
    {%- endset -%}
    {%- set text = text.replace('<image>\n', '<image>') -%}
    {#- The second is llama.cpp's marker for an image. -#}
    {%- set gap = '' if text.startswith('<image>') or text.startswith('<__media') else ' ' -%}
    {{- roles[message.role] + gap + text + '<end_of_utterance>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- roles['assistant'] -}}{%- endif -%}"""


def scaled(width: int, height: int, edge: int, step: int) -> tuple[int, int]:
    """Scale a size so its longer side is `edge`. The shorter rounds up to a multiple of `step`."""
    if width >= height:
        return edge, max(1, math.ceil(int(edge / (width / height)) / step) * step)
    return max(1, math.ceil(int(edge * (width / height)) / step) * step), edge


class Prompter(api.Prompter):
    STOPS = ("<end_of_utterance>",)
    CONTROL = r"<(\|\w+\||end_of_utterance|image|global-img|(fake|row|reserved)_\w+)>"
    AUGMENTATIONS = AUGMENTATIONS

    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        tower = self.config.vision_config
        self.tile = tower.image_size  # in pixels
        self.tile_tokens = (self.tile // tower.patch_size // self.config.scale_factor) ** 2

    def grid(self, width: int, height: int) -> Grid:
        """Scale an image to --longest-edge and stretch it to whole tiles, as the authors do."""
        edge, tile = self.opts.longest_edge, self.tile
        width, height = scaled(width, height, edge, step=2)
        width, height = scaled(width, height, math.ceil(max(width, height) / tile) * tile, tile)
        rows, columns = math.ceil(height / tile), math.ceil(width / tile)

        # A thumbnail of the whole image follows the tiles. A one-tile image has only the thumbnail.
        if rows * columns == 1:
            rows, columns = 0, 0
        return Grid(rows, columns, tokens=(rows * columns + 1) * self.tile_tokens)

    def pixels(self, image: Image.Image, grid: Grid) -> Tensor:
        """Return uint8 of (tiles, 3, tile, tile). Each resize matches the authors' processor."""
        tile, lanczos = self.tile, Image.Resampling.LANCZOS
        image = image.resize(scaled(*image.size, self.opts.longest_edge, step=2), lanczos)
        image = image.resize((max(grid.columns, 1) * tile, max(grid.rows, 1) * tile), lanczos)

        corners = [(x * tile, y * tile) for y in range(grid.rows) for x in range(grid.columns)]
        tiles = [image.crop((x, y, x + tile, y + tile)) for x, y in corners]
        tiles.append(image.resize((tile, tile), lanczos))
        return torch.from_numpy(np.array(tiles)).permute(0, 3, 1, 2)

    def add_image(self, row: Row, path: str, training: bool) -> None:
        """Append each tile's slots, after a tag that gives its position in the image."""
        picture = self.picture(path, training)
        row.pictures.append(picture)
        rows, columns = picture.grid
        slots = [SLOT] * self.tile_tokens
        for y in range(1, rows + 1):
            for x in range(1, columns + 1):
                row.add(self.markup(f"{FAKE}<row_{y}_col_{x}>") + slots)
            row.add(self.markup("\n\n" if y == rows else "\n"))
        row.add(self.markup(f"{FAKE}<global-img>") + slots + self.markup(FAKE))

    def row(self, sample: Sample, training: bool = False) -> Row:
        """Tokenize a chat with this template. The loss is taken on the part in brackets.

        <|im_start|>User:IMAGE What is it?<end_of_utterance>
        Assistant:[ A cat.<end_of_utterance>]
        """
        row = Row(sample)
        paths = iter(sample.images)
        end = self.markup("<end_of_utterance>")

        row.add(self.markup("<|im_start|>"))
        for role, content, supervised in self.turns(sample):
            if role == "assistant":
                row.add(self.markup(ROLES[role]))
                row.prompt_length = len(row.ids)  # generation starts here
                row.add(self.encode(f" {content}") + end, supervised)
            else:
                first, *rest = content.split("<image>") if role == "user" else [content]
                gap = " " if first else ""
                row.add(self.encode(f"{ROLES[role]}{gap}{first}"))
                for text in rest:
                    self.add_image(row, next(paths), training)
                    row.add(self.encode(text.removeprefix("\n")))  # "\n" is part of the marker
                row.add(end)
            row.add(self.markup("\n"))
        return row.checked(self.opts.max_length)

    def save(self, folder: Path) -> None:
        size = {"longest_edge": self.opts.longest_edge}
        self.save_processor(folder, CHAT_TEMPLATE, size=size, do_image_splitting=True)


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


# --------------------------------------------------------------------------------------------- main

# The other modes and the recipes use these parts of the script.
SCRIPT = api.Script(Options, Model, Prompter, load_model, token_losses, evaluate)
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
