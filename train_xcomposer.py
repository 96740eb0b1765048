"""Fine-tune InternLM-XComposer2, whose decoder is written out here under its checkpoint's names.

python train_xcomposer.py --data train.json
torchrun --nproc-per-node 8 train_xcomposer.py --data train.json --tune plora --train-projector
python train_xcomposer.py --data train.json --caption-loss 0.01 --vision-cross --pad-square
python train_xcomposer.py --mode check --data train.json
python train_xcomposer.py --mode eval --init runs/xcomposer --data test.json --out runs/test
python train_xcomposer.py --mode predict --init runs/xcomposer --data photos/ --out answers
python train_xcomposer.py --mode ask --init runs/xcomposer --image photo.jpg --prompt "What is it?"
python train_xcomposer.py --mode export --init runs/xcomposer --out merged
"""

# train_smolvlm.py is the script to read first, and vltune/api.py explains all that this inherits.

# common comes first, as it says what to install if something is missing.
if not __package__:
    import common
else:  # as vltune.train_xcomposer, in a program that may have a `common` of its own
    import vltune.common as common  # type: ignore[no-redef]

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import peft
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor, nn

from vltune import api, files, ranks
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
from vltune.model import any_model, pretrained, vocabulary
from vltune.tree import attention

# ------------------------------------------------------------------------------------------ options


@dataclass
class Options(api.Options):
    """The authors' recipe, but for the epochs. --help also lists what all scripts share."""

    model: str = "internlm/internlm-xcomposer2-vl-7b"  # a Hugging Face id, or a folder
    out: str = "runs/xcomposer"  # the output folder
    # the side of an image (default: the checkpoint's); another interpolates the position embeddings
    image_size: Saved[PositiveInt | None] = None
    pad_square: Saved[bool] = False  # pad images to a square with black, and do not stretch them
    max_length: PositiveInt = 4096  # skip rows with more tokens than this

    # how the language model trains; plora trains its Partial-LoRA adapters and its head
    tune: Literal["lora", "plora", "full", "frozen"] = "lora"
    lora_rank: PositiveInt = 64  # the LoRA rank
    # LoRA's output is scaled by alpha / rank (default: the rank)
    lora_alpha: NonNegativeFloat | None = None
    lora_dropout: Fraction = 0.05  # dropout on the input of LoRA and of Partial-LoRA
    # the layers that get LoRA adapters
    lora_targets: list[str] = field(default_factory=lambda: ["wqkv", "wo", "w1", "w2", "w3"])
    # which biases train, as in peft; all includes the vision encoder's
    lora_bias: api.ForTraining[Literal["none", "lora_only", "all"]] = "none"
    batch_size: PositiveInt = 8  # rows per device; to save memory, lower --pack-tokens instead
    # the peak learning rate (default: 5e-5, or 1e-5 for --tune full)
    lr: NonNegativeFloat | None = None
    warmup: Fraction = 0.01  # the fraction of the steps that is learning rate warmup
    weight_decay: NonNegativeFloat = 0.1  # AdamW weight decay, on matrices only
    grad_clip: NonNegativeFloat = 1.0  # the maximum gradient norm; 0 turns it off

    # the weight of ImageGuard's image-caption loss, which also trains projector and embeddings
    caption_loss: FromInit[NonNegativeFloat] = 0.0
    # a caption's vector: the mean of its tokens' embeddings, or the embedding of its largest id
    caption_pool: FromInit[Literal["mean", "eot"]] = "mean"
    vision_cross: FromInit[bool] = False  # add ImageGuard's text-to-image attention to every layer

    family = "xcomposer"
    image_flags = ("image_size",)

    @property
    def checkpoint(self) -> api.Checkpoint:
        return api.Checkpoint(self.model_folder, load_config(self), processor={})

    def resolve_defaults(self) -> None:
        """Fill in the defaults that depend on the checkpoint."""
        config = self.checkpoint.config
        if self.lr is None:
            self.lr = 1e-5 if self.tune == "full" else 5e-5

        if self.image_size is None:
            self.image_size = config.img_size
        if self.image_size % config.tower.patch_size:
            patch = config.tower.patch_size
            api.fail(f"--image-size must be a multiple of the patch size, {patch}")
        if config.pad_square and "pad_square" not in self.given:  # an export records it
            self.pad_square = True

    def without_effect(self) -> dict[str, str]:
        idle = super().without_effect()
        idle.pop("lora_dropout", None)  # Partial-LoRA is always there
        if not self.caption_loss:
            idle["caption_pool"] = "without --caption-loss"
        return idle

    @property
    def reads(self) -> tuple[str, ...]:  # type: ignore[override]
        """What a row may hold besides images and text."""
        return ("captions",) if self.caption_loss else ()

    def trains(self, name: str) -> bool:
        """Whether the weight of this name trains."""
        if self.tune == "plora" and (".Plora_" in name or name == "output.weight"):
            return True
        if self.caption_loss and name.startswith(("vision_proj.", "model.tok_embeddings.")):
            return True
        if self.tune == "lora" and name.endswith(".bias"):
            is_adapted = ".base_layer." in name
            if self.lora_bias == "all" or (self.lora_bias == "lora_only" and is_adapted):
                return True

        parts = {
            "vision": self.train_vision,
            "vision adapter": self.train_vision or self.lora_vision,
            "projector": self.train_projector,
            "language": self.tune == "full",
            "adapter": self.tune == "lora",
            "imageguard": True,
            "added": True,
        }
        return parts[Model.part_of(name)]

    # One bias stands for its part here: if any weight of the part trains, that bias does.

    @property
    def frozen_tower(self) -> bool:
        return not (self.lora_vision or self.trains(f"{CLIP}.pre_layrnorm.bias"))

    @property
    def frozen_projector(self) -> bool:
        return not self.trains("vision_proj.0.bias")


# -------------------------------------------------------------------------------------------- model
# CLIP and an MLP turn each patch of an image into a token of InternLM2, which is much like Llama.
# Each linear layer of that decoder has a Partial-LoRA: an adapter that acts on image tokens only.
# In the code, `image` is (tokens, 1) and true at those tokens, or None if there are none.

CLIP = "vit.vision_tower.vision_model"
POSITIONS = f"{CLIP}.embeddings.position_embedding.weight"


def partial_lora(inputs: int, outputs: int, config: Any, bias: bool = False) -> nn.Module:
    """A linear layer that carries a Partial-LoRA for `project` to apply."""
    layer = nn.Linear(inputs, outputs, bias=bias)
    layer.Plora_A = nn.Linear(inputs, config.plora_rank, bias=False)
    layer.Plora_B = nn.Linear(config.plora_rank, outputs, bias=False)
    layer.plora_dropout = nn.Dropout(config.plora_dropout)
    return layer


def add_partial_lora(output: Tensor, layer: Any, x: Tensor, image: Tensor | None) -> Tensor:
    """From a layer's output W x to W x + B A x, at the image tokens only."""
    if image is None:
        return output
    base = getattr(layer, "base_layer", layer)  # under peft's wrapper
    low_rank = base.Plora_A(base.plora_dropout(x))  # (tokens, rank)
    return output + base.Plora_B(low_rank * image)


def project(layer: Any, x: Tensor, image: Tensor | None) -> Tensor:
    return add_partial_lora(api.linear(layer, x), layer, x, image)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """The rotary embedding, which pairs each number in a head's first half with its second."""
    a, b = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


class RMSNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return api.rms_norm(x, self.weight.float(), self.eps)


class Attention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.groups = config.num_key_value_heads
        self.size = width // config.num_attention_heads
        fused = width + 2 * self.groups * self.size
        self.wqkv = partial_lora(width, fused, config, config.bias)
        self.wo = partial_lora(width, width, config, config.bias)

    def forward(self, x: Tensor, image: Tensor | None, angles: Tensor, tree: Tree) -> Tensor:
        # Each group of heads is stored as its queries, then its one key and its one value.
        fused = project(self.wqkv, x, image).view(len(x), self.groups, -1, self.size)
        q = rotate(fused[:, :, :-2].flatten(1, 2), angles)  # (tokens, heads, size)
        k = rotate(fused[:, :, -2], angles)  # (tokens, groups, size)
        v = fused[:, :, -1]
        attn_out = tree.attend(self, q, k, v)
        return project(self.wo, attn_out.flatten(1), image)


class FeedForward(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.w1 = partial_lora(width, inner, config)
        self.w3 = partial_lora(width, inner, config)
        self.w2 = partial_lora(inner, width, config)
        self.gate_up = api.FusedMatmul()
        self.has_dropout = config.plora_dropout > 0

    def forward(self, x: Tensor, image: Tensor | None) -> Tensor:
        if self.training and self.has_dropout:  # each adapter then reads its own masked x
            gate = project(self.w1, x, image)
            up = project(self.w3, x, image)
        else:
            gate, up = self.gate_up(x, self.w1, self.w3)  # as one matmul
            gate = add_partial_lora(gate, self.w1, x, image)
            up = add_partial_lora(up, self.w3, x, image)
        return project(self.w2, F.silu(gate) * up, image)


class Layer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.feed_forward = FeedForward(config)
        self.attention_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.ffn_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.vision_crossattn = VisionCross(config) if config.stored_cross else None

    def forward(self, x: Tensor, image: Tensor | None, angles: Tensor, tree: Tree) -> Tensor:
        h = self.attention_norm(x)  # (tokens, width)
        if self.vision_crossattn is not None:
            h = self.vision_crossattn(h, image, tree)
        x = x + self.attention(h, image, angles, tree)
        return x + self.feed_forward(self.ffn_norm(x), image)


class Model(api.VLM):
    TOWER = f"{CLIP}.encoder.layers"
    LAYERS = "model.layers"
    EMBEDDINGS = "model.tok_embeddings"
    HEAD = "output"
    UNUSED = r"\.post_layernorm\.|\.position_ids$|\.inv_freq$|^logit_scale$"
    STATISTICS = api.CLIP
    QUANTISED = r"model\.layers\.\d+\.(attention|feed_forward)\.\w+$"
    NESTED = True
    PRETRAINED_PARTS = (*api.VLM.PRETRAINED_PARTS, "imageguard")

    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        config, width = self.config, self.config.hidden_size
        self.why_not_compiled = "--vision-cross reads the whole mask" if config.crosses else ""
        self.size = width // config.num_attention_heads
        self.theta = config.rope_theta

        clip = transformers.CLIPVisionModel(config.tower)
        clip.post_layernorm = nn.Identity()  # the authors take the last layer's output as it is
        self.vit = nn.ModuleDict({"vision_tower": nn.ModuleDict({"vision_model": clip})})
        self.vision_proj = nn.Sequential(
            nn.Linear(config.tower.hidden_size, width), nn.GELU(), nn.Linear(width, width)
        )

        self.model: Any = nn.Module()
        self.model.tok_embeddings = nn.Embedding(config.vocab_size, width)
        layers = [Layer(config) for _ in range(config.num_hidden_layers)]
        self.model.layers = nn.ModuleList(layers)
        self.model.norm = RMSNorm(width, config.rms_norm_eps)
        self.output = nn.Linear(width, config.vocab_size, bias=False)

    @staticmethod
    def part_of(name: str) -> str:
        """The part that a parameter belongs to, which decides whether and how fast it trains."""
        if ".lora_" in name:
            return "vision adapter" if name.startswith("vit.") else "adapter"
        if is_cross(name) or name == "logit_scale":
            return "imageguard"
        if name.startswith("vit."):
            return "vision"
        if name.startswith("vision_proj."):
            return "projector"
        if not name.startswith(("model.", "output.")):
            return "added"  # a module of your own, which the checkpoint lacks
        return "language"

    def encode_images(self, images: list[Tensor]) -> list[Tensor]:
        """From each image to (patches, tower's width), without the class token."""
        output = self.get_submodule(CLIP)(torch.stack(images)).last_hidden_state
        return list(output[:, 1:])

    def project(self, features: Tensor) -> Tensor:
        return self.vision_proj(features)  # (tokens, width)

    def decoder(
        self, tree: Tree, x: Tensor, positions: Tensor, image: Tensor | None = None
    ) -> Tensor:
        """From embeddings to the input of the head, both (tokens, width)."""
        exponents = torch.arange(0, self.size, 2, device=x.device) / self.size
        angles = positions[:, None] / self.theta**exponents  # (tokens, 1, size / 2)
        for layer in self.model.layers:
            x = tree.run(layer, x, image, angles)
        return self.model.norm(x)

    def forward(self, pack: Pack, tree: Tree | None = None) -> Tensor:
        """The decoder's output at each token of a pack. Generation brings a `tree`."""
        x = self.model.tok_embeddings(pack.ids.clamp(min=0))  # slots are below 0
        if pack.pictures:
            x = pack.fill(x, self.image_features(pack.pictures))

        # Text alone skips Partial-LoRA, unless the layers are sharded: all ranks must use the same.
        if not (pack.pictures or self.opts.shard):
            return self.run_decoder(pack, x, pack.positions.T, tree=tree)
        return self.run_decoder(pack, x, pack.positions.T, pack.ids[:, None] < 0, tree=tree)

    def is_tied(self, _stored: dict[str, Tensor]) -> bool:
        return False

    def load_init_state(self) -> Any:
        init_state = super().load_init_state()
        if init_state.adapter and init_state.adapter.use_dora and init_state.is_foreign:
            api.fail(
                f"{self.opts.init} uses DoRA, which in peft also scales Partial-LoRA and here does "
                "not; use a plain LoRA adapter"
            )
        return init_state

    def load_weights(self) -> None:
        super().load_weights()
        opts, tower = self.opts, self.get_submodule(CLIP)
        resize_positions(tower, opts)
        if opts.grad_checkpointing:
            any_model.checkpoint_layers(tower)

        if opts.caption_loss or "logit_scale" in self.init_state.tensors:
            scale = pretrained.stored_tensors(opts).get("logit_scale", math.log(1 / 0.07))
            self.logit_scale = nn.Parameter(torch.tensor(float(scale), device=opts.device))

    def peft_name(self, name: str) -> str | None:
        """Only these are sure to load into the authors' class."""
        is_lora = name.endswith((".lora_A.weight", ".lora_B.weight")) and not is_cross(name)
        return name if is_lora or self.part_of(name) == "projector" else None


def model_sizes(model: Model, prompter: "Prompter") -> api.Sizes:
    """For the memory estimate."""
    opts, config = prompter.opts, prompter.config
    add_cross_attention(model)
    cached = config.hidden_size if opts.frozen_projector else config.tower.hidden_size
    sizes = api.Sizes.of(model, model.part_of, prompter.side**2, patches=1, feature_width=cached)

    sizes.also_kept = sum(linear.inputs for linear in sizes.decoder.linears)  # dropout's masks
    for name, weight in model.named_parameters():
        if opts.trains(name) and model.part_of(name) == "language" and opts.tune != "full":
            sizes.also_trained += weight.numel()
    return sizes


def load_config(opts: Options) -> Any:
    """The release's config, and from its tensors' shapes the sizes that the config leaves out."""
    folder, settings = opts.model_folder, opts.stored_config
    if "xcomposer2" not in str(settings.get("architectures", settings.get("model_type"))).lower():
        opts.refuse_model("XComposer2")
    defaults = {"bias": False, "rope_theta": 1e4, "pad_square": False}
    defaults["num_key_value_heads"] = settings["num_attention_heads"]
    config = SimpleNamespace(**defaults | settings)

    # A check downloads no weights, and then goes by the 7B's sizes.
    is_downloaded = any(folder.glob("*.bin")) or any(folder.glob("*.safetensors"))
    shapes = {}
    if is_downloaded or opts.mode != "check":
        shapes = {name: tensor.shape for name, tensor in pretrained.stored_tensors(opts).items()}
    if not shapes:
        width, inner, depth, patch = 1024, 4096, 24, 14  # CLIP ViT-L/14
        side = config.img_size // patch
        rank = 256
    else:

        def shape(name: str) -> Sequence[int]:
            pretrained.require_match(opts.model, {name} - shapes.keys(), [], [])
            return shapes[name]

        width, _, patch, _ = shape(f"{CLIP}.embeddings.patch_embedding.weight")
        inner, _ = shape(f"{CLIP}.encoder.layers.0.mlp.fc1.weight")
        depth = sum(name.endswith(".mlp.fc1.weight") for name in shapes)
        side = math.isqrt(shape(POSITIONS)[0])
        rank, _ = shape("model.layers.0.attention.wo.Plora_A.weight")

    config.tower = transformers.CLIPVisionConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=depth,
        num_attention_heads=16,  # as CLIP ViT-L has; no shape tells
        patch_size=patch,
        image_size=side * patch,
    )
    config.plora_rank = rank
    config.plora_dropout = opts.lora_dropout

    # ImageGuard's cross-attention comes with an export, with --init, or new.
    config.stored_cross = any(map(is_cross, shapes))
    learnt_cross = any(map(is_cross, api.load_init_state(opts).tensors))
    config.crosses = config.stored_cross or learnt_cross or opts.vision_cross
    return config


def resize_positions(tower: Any, opts: Any) -> None:
    """The authors' resize_pos: fit the tower's table of positions to --image-size."""
    embeddings, size = tower.embeddings, opts.image_size
    if opts.shard:  # it is still as stored, and would be rounded to that type again
        embeddings.position_embedding.to(common.DTYPES[opts.dtype])
    table = embeddings.position_embedding.weight
    table.data = pretrained.resize_position_table(table.data, size // tower.config.patch_size)
    embeddings.position_ids = torch.arange(len(table), device=table.device)[None]
    embeddings.image_size = size


def load_model(opts: Options) -> Model:
    model = Model.load(opts)
    add_cross_attention(model)

    # LoRA acts on all tokens, beside Partial-LoRA.
    lora = peft.LoraConfig(
        r=opts.lora_rank,
        lora_alpha=opts.lora_rank if opts.lora_alpha is None else opts.lora_alpha,
        lora_dropout=opts.lora_dropout,
    )
    model.add_lora(lora, within=r"model\.layers\.\d+\.(?!vision_cross)")

    for name, parameter in model.named_parameters():
        parameter.requires_grad_(opts.is_training and opts.trains(name))
    return model.ready()


# -------------------------------------------------------------------------------- prompt and labels

# Functions from an image to an image, for training alone. With any, features are not cached.
AUGMENTATIONS: list[Callable[[Image.Image], Image.Image]] = []

START, END = "[UNUSED_TOKEN_146]", "[UNUSED_TOKEN_145]"  # of a turn


def pad_to_square(image: Image.Image) -> Image.Image:
    image.thumbnail((8192, 8192))  # or a long strip would become a huge square
    side = max(image.size)
    square = Image.new("RGB", (side, side), "black")
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square


class Prompter(api.Prompter):
    CONTROL = r"</?s>|<unk>|<ImageHere>|\[UNUSED_TOKEN_14[56]\]|<\|im_(start|end)\|>"
    AUGMENTATIONS = AUGMENTATIONS

    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        self.size = opts.image_size or 0  # of an image, in pixels
        self.side = self.size // self.config.tower.patch_size  # the same in tokens

    def load_tokenizer(self) -> None:
        file, rows = self.folder / "tokenizer.model", self.config.vocab_size
        self.tokenizer, self.added = vocabulary.load_pieces(file, self.CONTROL, rows)
        self.special = {name: self.tokenizer.piece_to_id(name) for name in (START, END)}
        if self.tokenizer.unk_id() in self.special.values():
            api.fail(f"the tokenizer in {self.folder} lacks {START} or {END}; copy the release's")
        self.stops = [self.special[END], self.tokenizer.eos_id()]

    def encode_plain(self, text: str) -> list[int]:
        """sentencepiece would find a typed START or END, so those are cut in two."""
        pieces = re.split(r"(?<=\[UNUSED_TOKEN_14[56])(?=\])", text)
        return [i for piece in pieces for i in self.tokenizer.encode(piece)]

    def decode(self, ids: list[int]) -> str:
        return self.added.decode(ids, partial(vocabulary.text_of, self.tokenizer))

    def grid(self, _width: int, _height: int) -> Grid:
        return Grid(1, 1, tokens=self.side**2)

    def pixels(self, image: Image.Image, _grid: Grid) -> Tensor:
        if self.opts.pad_square:
            image = pad_to_square(image)
        return common.resize(image, self.size, self.size)

    def row(self, sample: Sample, training: bool = False) -> Row:
        """A chat as the authors train on it, in which only the answers are supervised."""
        start, end = [self.special[START]], [self.special[END]]
        newline = self.encode("\n")
        paths = iter(sample.images)
        row = Row(sample)
        row.add([self.tokenizer.bos_id()])
        after_images = 0

        turns = self.turns(sample)
        for number, (role, content, supervised) in enumerate(turns):
            content = content.strip()
            if number > 0:
                row.add(newline)
            if role == "system":
                row.add(start + self.encode(f"system\n{content}") + end)
            elif role == "assistant":
                row.add(start + self.encode("assistant\n"))
                row.prompt_length = len(row.ids)
                row.add(self.encode(content) + end, supervised)
            else:
                first, *rest = content.split("<image>")
                row.add(start + self.encode(f"user\n{first}"))
                for piece in rest:
                    row.add_picture(self.picture(next(paths), training))
                    after_images = len(row.ids)
                    row.add(self.encode(piece))
                row.add(end)

        # Of the newlines after turns the authors supervise only the last, and then the end token.
        row.add([*newline, self.tokenizer.eos_id()], turns[-1].loss)

        # With cross-attention, text before an image depends on it. Then rows must agree up to their
        # last image to share a pack, which only rows of equal `kind` do.
        if self.config.crosses and self.opts.share_prefix:
            row.kind = sample.images, row.ids[:after_images]
        elif self.config.crosses:
            row.kind = object()  # equal to no other
        return row.checked(self.opts.max_length)

    def save(self, folder: Path) -> None:
        """The release has no processor."""


# --------------------------------------------------------------------------------------------- loss


def token_losses(model: Model, pack: Pack, temperature: float = 1.0) -> Tensor:
    """The loss of each supervised token. No other position gets logits.

    The labels are shifted already: `pack.logit_positions[i]` predicts `pack.targets[i]`.
    Evaluation calls this too, so test `model.training` for a change to training alone.
    """

    def loss(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = model.output(hidden).float()  # (supervised, vocabulary)
        if temperature != 1:  # GRPO trains on the distribution that it samples from
            logits = logits / temperature
        return F.cross_entropy(logits, targets, reduction="none")

    hidden = model(pack).index_select(0, pack.logit_positions)
    return common.in_chunks(loss, hidden, pack.targets)


def evaluate(model: Model, prompter: Prompter, samples: list[Sample]) -> api.Evaluation:
    """Each sample's loss and generated answer, from which the metrics are computed."""
    evaluation = api.evaluate(model, prompter, samples, token_losses)
    if model.opts.caption_loss:
        evaluation.scores.update(score_captions(model, prompter, samples))
    return evaluation


# ----------------------------------------------------------------------------------------- training


def train(opts: Options) -> None:
    prompter = Prompter(opts)
    data = api.read_data(opts, prompter)  # also splits it, and fills in defaults such as --epochs
    if opts.caption_loss:
        warn_of_idle_captions(opts, data.train)
    api.plan_memory(opts, Model, prompter, model_sizes)  # on a GPU, chooses --pack-tokens
    model = load_model(opts)

    # Mixed precision: trained weights stay in fp32, and the scaler keeps fp16 from underflowing.
    device, dtype = torch.device(opts.device), common.DTYPES[opts.dtype]
    scaler = common.grad_scaler(opts)

    learning_rates = {"vision": opts.vision_lr, "projector": opts.projector_lr}
    groups = common.parameter_groups(model, model.part_of, opts.lr, **learning_rates)
    parameters = [parameter for group in groups for parameter in group["params"]]
    adamw = partial(torch.optim.AdamW, betas=(0.9, 0.95))
    optimizer = adamw(groups, weight_decay=opts.weight_decay, fused=device.type != "mps")
    gradients = common.flat_gradients(parameters)

    # The run folder. With --resume, this restores the weights, the optimizer and the step.
    run = api.Run(opts, data, model, prompter, optimizer, scaler, evaluate)
    run.cache_features(reads_twice=opts.caption_loss > 0)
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

        # --caption-loss is a mean over groups of --batch-size rows. Without it there are none.
        caption_groups = caption_batches(opts, batch.rows, opts.batch_size)
        (all_groups,) = ranks.all_reduce_ints(len(caption_groups))
        contrast = torch.zeros_like(total)
        for rows in caption_groups:
            with torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False):
                loss = caption_loss(model, prompter, rows) / all_groups
            scaler.scale(opts.caption_loss * loss).backward()
            contrast += loss.detach()
        total += opts.caption_loss * contrast

        # All-reduce in place of DDP, and clip. Reading the result is the step's only GPU sync.
        ranks.all_reduce(gradients)
        total, contrast = ranks.all_reduce(torch.stack([total, contrast]))
        scaler.unscale_(optimizer)
        norm = common.clip(gradients, parameters, opts.grad_clip)
        step_loss, step_contrast, grad_norm = torch.stack([total, contrast, norm]).tolist()

        # Skip the update if the loss or gradient is not finite. Several such steps end the run.
        if supervised and math.isfinite(step_loss + grad_norm):
            optimizer.step()
        scaler.update()
        optimizer.zero_grad(set_to_none=False)  # the gradients stay views of the flat buffer

        losses = {"loss": step_loss}
        if opts.caption_loss:
            losses["loss_caption"] = step_contrast
        run.log(step, **losses, lr=(opts.lr or 0) * lr_scale, grad_norm=grad_norm)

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


def export(model: Model, prompter: Any, folder: Path) -> Any:
    """Write the release again with the training merged in. Partial-LoRA cannot be, and stays."""
    from vltune.modes import exporting  # only this mode needs it

    opts, config, merger = model.opts, model.config, exporting.LoraMerger(model)

    # What the release lacks, or has at another size.
    added = {name: t for name, t in merger.tensors.items() if model.part_of(name) == "imageguard"}
    table = pretrained.stored_tensors(opts)[POSITIONS].float()
    added[POSITIONS] = pretrained.resize_position_table(table, prompter.side)
    added = {name: merger.merged(name, tensor) for name, tensor in added.items()}
    exporting.write_merged(model, folder, merger, added)
    exporting.write_generation_config(folder, prompter.stops)

    released_size = getattr(config, "released_img_size", config.img_size)
    sizes = {"img_size": prompter.size, "released_img_size": released_size}
    files.update_json(folder / "config.json", **sizes, pad_square=opts.pad_square)

    limits = []
    if prompter.size != released_size:
        limits.append(
            f"The authors' code builds its tower for {released_size} pixels, so it cannot load "
            f"this one for {prompter.size} until new_size in its build_mlp.py is changed."
        )
    if config.stored_cross or any(map(is_cross, added)):
        limits.append(
            "The authors' code loads this without its vision_crossattn tensors, "
            "and then gives other answers. Use train_xcomposer.py."
        )
    if opts.pad_square:
        limits.append("The authors' code stretches images; pad them to a black square first.")
    if opts.system:
        limits.append("Give the authors' chat() the system prompt as its meta_instruction.")
    return exporting.Card(limits)


# ------------------------------------------------------------- optional: ImageGuard's two additions
# They have no effect without --vision-cross or --caption-loss. docs/models.md has the method.


class VisionCross(nn.Module):
    """Text attends to the image tokens before it, through a gate that starts closed."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads = config.num_attention_heads
        self.wq = nn.Linear(width, width, bias=False)
        self.wk = nn.Linear(width, width, bias=False)
        self.wv = nn.Linear(width, width, bias=False)
        self.wo = nn.Linear(width, width, bias=False)
        self.alpha_attn = nn.Parameter(torch.zeros(()))
        for layer in (self.wq, self.wk, self.wv, self.wo):
            nn.init.normal_(layer.weight, std=0.02)

    def split(self, x: Tensor) -> Tensor:
        return x.view(len(x), self.heads, -1)  # (tokens, heads, size)

    def forward(self, x: Tensor, image: Tensor | None, tree: Any) -> Tensor:
        # The prompt's keys and values are kept, so that generated tokens read the image too.
        if image is not None:
            tree.notes[self] = self.split(self.wk(x)), self.split(self.wv(x)), image.T
        if self not in tree.notes:
            return x
        k, v, is_image = tree.notes[self]
        has_image = is_image.any()  # under --shard, text alone comes here too

        # In the original, text before the image has every key masked, which gives their plain mean.
        # A query of zeros does the same.
        sees = is_image.expand(len(x), -1) if image is None else tree.mask() & is_image
        is_blind = ~sees.any(1, keepdim=True)
        sees = sees | (is_blind & is_image) | ~has_image  # no key at all would give NaN
        q = self.split(self.wq(x) * ~is_blind)

        change = self.alpha_attn * has_image * self.wo(attention.by_mask(q, k, v, sees).flatten(1))
        if image is not None:
            change = change * ~image  # only text changes
        return x + change


def is_cross(name: str) -> bool:
    return ".vision_crossattn." in name


def add_cross_attention(model: Model) -> None:
    """Put it in beside each layer's other weights, if it is wanted and the checkpoint has none."""
    if model.config.crosses and not model.config.stored_cross:
        device = model.model.norm.weight.device
        with torch.device("meta" if device.type == "meta" else "cpu"):
            for layer in model.model.layers:
                layer.vision_crossattn = VisionCross(model.config).to(device)


def warn_of_idle_captions(opts: Options, data: list[Sample]) -> None:
    if opts.batch_size == 1:
        ranks.print0(
            "warning: the caption loss contrasts a micro-step's rows; at --batch-size 1 it is 0"
        )
    if not any(sample.caption for sample in data):
        ranks.print0("warning: no row has a `caption`, so each image stands in for its own")


def caption_batches(opts: Options, rows: list[Row], size: int) -> list[list[Row]]:
    """The rows that have one image, in the groups within which they are contrasted."""
    if not opts.caption_loss:
        return []
    rows = [row for row in rows if len(row.pictures) == 1]
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def caption_loss(model: Model, prompter: Any, rows: list[Row]) -> Tensor:
    """CLIP's loss, between each image's mean token and its caption's pooled embeddings."""
    opts = prompter.opts
    images, texts = [], []
    for row in rows:
        tokens = model.image_features(row.pictures)  # (slots, width)
        images.append(tokens[1:].float().mean(0))  # the original skips the first patch

        ids = prompter.encode(row.sample.caption)
        if not ids:
            texts.append(images[-1].detach())
            continue
        if opts.caption_pool == "eot":
            ids = [max(ids)]
        pooled = api.upload(ids, opts.device)
        texts.append(model.model.tok_embeddings(pooled).float().mean(0))

    # Unlike CLIP, the original does not exponentiate its scale.
    image_vectors = F.normalize(torch.stack(images))
    text_vectors = F.normalize(torch.stack(texts))
    scale = model.get_parameter("logit_scale")
    logits = (scale * image_vectors @ text_vectors.T).float()  # (rows, rows)
    targets = torch.arange(len(rows), device=logits.device)
    return (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2


def score_captions(model: Model, prompter: Prompter, samples: list[Sample]) -> dict[str, float]:
    opts = prompter.opts
    own = []
    for batch in prompter.eval_batches(samples):
        for rows in caption_batches(opts, batch.rows, opts.eval_batch_size):
            with api.inference(opts):
                own.append(caption_loss(model, prompter, rows).item())
    losses = [loss for of_rank in ranks.all_gather_object(own) for loss in of_rank]
    return {"loss_caption": sum(losses) / len(losses)} if losses else {}


# --------------------------------------------------------------------------------------------- main

# The other modes and the recipes use these parts of the script.
SCRIPT = api.Script(
    Options, Model, Prompter, load_model, token_losses, evaluate, model_sizes, export
)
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
