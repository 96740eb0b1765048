"""Fine-tune InternLM-XComposer2. This file implements its decoder, and uses transformers' CLIP.

python train_xcomposer.py --data train.json
torchrun --nproc-per-node 8 train_xcomposer.py --data train.json --tune plora --train-projector
python train_xcomposer.py --data train.json --caption-loss 0.01 --vision-cross --pad-square
python train_xcomposer.py --mode check --data train.json
python train_xcomposer.py --mode eval --init runs/xcomposer --data test.json --out runs/test
python train_xcomposer.py --mode predict --init runs/xcomposer --data photos/ --out answers
python train_xcomposer.py --mode ask --init runs/xcomposer --image photo.jpg --prompt "What is it?"
python train_xcomposer.py --mode export --init runs/xcomposer --out merged
"""

# Read train_smolvlm.py first. vltune/api.py documents the library that both scripts use.

# Import common first, because it says what to install if a dependency is missing.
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
    """The authors' hyperparameters, except for --epochs. --help also lists the shared options."""

    model: str = "internlm/internlm-xcomposer2-vl-7b"  # a Hugging Face id, or a folder
    out: str = "runs/xcomposer"
    # image side in pixels (default: the checkpoint's); position embeddings are interpolated to fit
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
        if config.pad_square and "pad_square" not in self.given:  # saved by an export
            self.pad_square = True

    def without_effect(self) -> dict[str, str]:
        reasons = super().without_effect()
        reasons.pop("lora_dropout", None)  # it always applies, to Partial-LoRA
        if not self.caption_loss:
            reasons["caption_pool"] = "without --caption-loss"
        return reasons

    @property
    def reads(self) -> tuple[str, ...]:  # type: ignore[override]
        """What a row may hold besides images and text."""
        return ("captions",) if self.caption_loss else ()

    def trains(self, name: str) -> bool:
        """Whether the parameter with this name is trainable."""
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

    # Each of these tests a single bias, which trains whenever any base weight of its part does.

    @property
    def frozen_tower(self) -> bool:
        return not (self.lora_vision or self.trains(f"{CLIP}.pre_layrnorm.bias"))

    @property
    def frozen_projector(self) -> bool:
        return not self.trains("vision_proj.0.bias")


# -------------------------------------------------------------------------------------------- model
# CLIP's vision encoder and an MLP turn each image patch into a token for InternLM2, a Llama-like
# decoder. Each of its linear layers has a Partial-LoRA: an adapter that acts only on image tokens.
# `image` is a (tokens, 1) mask of those tokens, or None without any. `width` is the hidden size.

CLIP = "vit.vision_tower.vision_model"
POSITIONS = f"{CLIP}.embeddings.position_embedding.weight"


def partial_lora(inputs: int, outputs: int, config: Any, bias: bool = False) -> nn.Module:
    """Build a linear layer with Partial-LoRA weights, which `project` applies."""
    layer = nn.Linear(inputs, outputs, bias=bias)
    layer.Plora_A = nn.Linear(inputs, config.plora_rank, bias=False)
    layer.Plora_B = nn.Linear(config.plora_rank, outputs, bias=False)
    layer.plora_dropout = nn.Dropout(config.plora_dropout)
    return layer


def add_partial_lora(output: Tensor, layer: Any, x: Tensor, image: Tensor | None) -> Tensor:
    """Add the update B A x to a layer's output W x, at the image tokens only."""
    if image is None:
        return output
    base = getattr(layer, "base_layer", layer)  # peft may have wrapped the layer
    low_rank = base.Plora_A(base.plora_dropout(x))  # (tokens, rank)
    return output + base.Plora_B(low_rank * image)


def project(layer: Any, x: Tensor, image: Tensor | None) -> Tensor:
    return add_partial_lora(api.linear(layer, x), layer, x, image)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Apply RoPE in its rotate-half form."""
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
        # Grouped-query attention: each group is stored as its queries, one key and one value.
        fused = project(self.wqkv, x, image).view(len(x), self.groups, -1, self.size)
        q = rotate(fused[:, :, :-2].flatten(1, 2), angles)  # (tokens, heads, head_dim)
        k = rotate(fused[:, :, -2], angles)  # (tokens, groups, head_dim)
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
        if self.training and self.has_dropout:  # each adapter then has its own dropout mask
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
        self.why_not_compiled = "--vision-cross needs the dense mask" if config.crosses else ""
        self.size = width // config.num_attention_heads
        self.theta = config.rope_theta

        clip = transformers.CLIPVisionModel(config.tower)
        clip.post_layernorm = nn.Identity()  # the authors skip CLIP's final LayerNorm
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
        """A parameter's part of the model, which decides if it trains and at what learning rate."""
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
        """Encode each image to (patches, the encoder's width), without the class token."""
        output = self.get_submodule(CLIP)(torch.stack(images)).last_hidden_state
        return list(output[:, 1:])

    def project(self, features: Tensor) -> Tensor:
        return self.vision_proj(features)  # (tokens, width)

    def decoder(
        self, tree: Tree, x: Tensor, positions: Tensor, image: Tensor | None = None
    ) -> Tensor:
        """Map the input embeddings to the final hidden states. Both are (tokens, width)."""
        exponents = torch.arange(0, self.size, 2, device=x.device) / self.size
        angles = positions[:, None] / self.theta**exponents  # (tokens, 1, head_dim / 2)
        for layer in self.model.layers:
            x = tree.run(layer, x, image, angles)
        return self.model.norm(x)

    def forward(self, pack: Pack, tree: Tree | None = None) -> Tensor:
        """Return a pack's final hidden states. Generation passes its KV cache as `tree`."""
        x = self.model.tok_embeddings(pack.ids.clamp(min=0))  # image slots are < 0
        if pack.pictures:
            x = pack.fill(x, self.image_features(pack.pictures))

        # Text-only packs skip Partial-LoRA, except with --shard, where all ranks must run it alike.
        if not (pack.pictures or self.opts.shard):
            return self.run_decoder(pack, x, pack.positions.T, tree=tree)
        return self.run_decoder(pack, x, pack.positions.T, pack.ids[:, None] < 0, tree=tree)

    def is_tied(self, _stored: dict[str, Tensor]) -> bool:
        return False

    def load_init_state(self) -> Any:
        init_state = super().load_init_state()
        if init_state.adapter and init_state.adapter.use_dora and init_state.is_foreign:
            api.fail(
                f"{self.opts.init} uses DoRA, which rescales Partial-LoRA in peft but not in this "
                "script; use a plain LoRA adapter"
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
        """Only LoRA and projector weights are known to load into the authors' model class."""
        is_lora = name.endswith((".lora_A.weight", ".lora_B.weight")) and not is_cross(name)
        return name if is_lora or self.part_of(name) == "projector" else None


def model_sizes(model: Model, prompter: "Prompter") -> api.Sizes:
    """Sizes for the memory estimate."""
    opts, config = prompter.opts, prompter.config
    add_cross_attention(model)
    width = config.hidden_size if opts.frozen_projector else config.tower.hidden_size
    sizes = api.Sizes.of(model, model.part_of, prompter.side**2, patches=1, feature_width=width)

    sizes.also_kept = sum(linear.inputs for linear in sizes.decoder.linears)  # dropout masks
    for name, weight in model.named_parameters():
        if opts.trains(name) and model.part_of(name) == "language" and opts.tune != "full":
            sizes.also_trained += weight.numel()
    return sizes


def load_config(opts: Options) -> Any:
    """Read the checkpoint's config, and infer the sizes that it omits from the tensors' shapes."""
    folder, settings = opts.model_folder, opts.stored_config
    if "xcomposer2" not in str(settings.get("architectures", settings.get("model_type"))).lower():
        opts.refuse_model("XComposer2")
    defaults = {"bias": False, "rope_theta": 1e4, "pad_square": False}
    defaults["num_key_value_heads"] = settings["num_attention_heads"]
    config = SimpleNamespace(**defaults | settings)

    # --mode check downloads no weights. Without them, it assumes the sizes of the 7B model.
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
        num_attention_heads=16,  # as in CLIP ViT-L; this cannot be inferred from a shape
        patch_size=patch,
        image_size=side * patch,
    )
    config.plora_rank = rank
    config.plora_dropout = opts.lora_dropout

    # ImageGuard's cross-attention can come from an export or --init, or be new with --vision-cross.
    config.stored_cross = any(map(is_cross, shapes))
    init_cross = any(map(is_cross, api.load_init_state(opts).tensors))
    config.crosses = config.stored_cross or init_cross or opts.vision_cross
    return config


def resize_positions(tower: Any, opts: Any) -> None:
    """Interpolate CLIP's position embeddings to --image-size, like the authors' resize_pos."""
    embeddings, size = tower.embeddings, opts.image_size
    if opts.shard:  # the table still has its stored dtype, to which the result would be rounded
        embeddings.position_embedding.to(common.DTYPES[opts.dtype])
    table = embeddings.position_embedding.weight
    table.data = pretrained.resize_position_table(table.data, size // tower.config.patch_size)
    embeddings.position_ids = torch.arange(len(table), device=table.device)[None]
    embeddings.image_size = size


def load_model(opts: Options) -> Model:
    model = Model.load(opts)
    add_cross_attention(model)

    # This LoRA acts on all tokens, in addition to Partial-LoRA.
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

# Image transforms that apply only in training. Adding one turns the feature cache off.
AUGMENTATIONS: list[Callable[[Image.Image], Image.Image]] = []

START, END = "[UNUSED_TOKEN_146]", "[UNUSED_TOKEN_145]"  # the tokens that start and end a turn


def pad_to_square(image: Image.Image) -> Image.Image:
    image.thumbnail((8192, 8192))  # otherwise a long, thin image would become a huge square
    side = max(image.size)
    square = Image.new("RGB", (side, side), "black")
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square


class Prompter(api.Prompter):
    CONTROL = r"</?s>|<unk>|<ImageHere>|\[UNUSED_TOKEN_14[56]\]|<\|im_(start|end)\|>"
    AUGMENTATIONS = AUGMENTATIONS

    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        self.size = opts.image_size or 0  # the side of an image, in pixels
        self.side = self.size // self.config.tower.patch_size  # the side of an image, in tokens

    def load_tokenizer(self) -> None:
        file, vocab_size = self.folder / "tokenizer.model", self.config.vocab_size
        self.tokenizer, self.added = vocabulary.load_pieces(file, self.CONTROL, vocab_size)
        self.special = {name: self.tokenizer.piece_to_id(name) for name in (START, END)}
        if self.tokenizer.unk_id() in self.special.values():
            api.fail(f"the tokenizer in {self.folder} lacks {START} or {END}; copy the original")
        self.stops = [self.special[END], self.tokenizer.eos_id()]

    def encode_plain(self, text: str) -> list[int]:
        """Split any START or END in the text, which SentencePiece would make a control token."""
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
        """Tokenize a chat in the authors' training format. Only the answers are supervised."""
        start, end = [self.special[START]], [self.special[END]]
        newline = self.encode("\n")
        paths = iter(sample.images)
        row = Row(sample)
        row.add([self.tokenizer.bos_id()])
        after_images = 0

        turns = self.turns(sample)
        for turn, (role, content, supervised) in enumerate(turns):
            content = content.strip()
            if turn > 0:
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

        # The authors supervise the newline after the last turn only, and then the EOS token.
        row.add([*newline, self.tokenizer.eos_id()], turns[-1].loss)

        # With cross-attention, even the text before an image depends on it. So rows may share a
        # pack only if they are equal up to their last image, which an equal `kind` ensures.
        if self.config.crosses and self.opts.share_prefix:
            row.kind = sample.images, row.ids[:after_images]
        elif self.config.crosses:
            row.kind = object()  # a unique kind, so the row is packed alone
        return row.checked(self.opts.max_length)

    def save(self, folder: Path) -> None:
        """Write nothing, because the pretrained checkpoint has no processor files."""


# --------------------------------------------------------------------------------------------- loss


def token_losses(model: Model, pack: Pack, temperature: float = 1.0) -> Tensor:
    """Return the cross-entropy of each supervised token. No other logits are computed.

    The labels are already shifted: `pack.logit_positions[i]` predicts `pack.targets[i]`.
    Evaluation calls this too, so put a change that is only for training under `if model.training`.
    """

    def loss(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = model.output(hidden).float()  # (supervised, vocabulary)
        if temperature != 1:  # GRPO trains on the distribution that it samples from
            logits = logits / temperature
        return F.cross_entropy(logits, targets, reduction="none")

    hidden = model(pack).index_select(0, pack.logit_positions)
    return common.in_chunks(loss, hidden, pack.targets)


def evaluate(model: Model, prompter: Prompter, samples: list[Sample]) -> api.Evaluation:
    """Return each sample's loss and generated answer, from which the metrics are computed."""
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
    """Write the checkpoint with the trained weights merged in. Partial-LoRA cannot be merged."""
    from vltune.modes import exporting  # only this mode needs it

    opts, config, merger = model.opts, model.config, exporting.LoraMerger(model)

    # Collect the tensors that the pretrained checkpoint lacks, or has at another size.
    added = {name: t for name, t in merger.tensors.items() if model.part_of(name) == "imageguard"}
    table = pretrained.stored_tensors(opts)[POSITIONS].float()
    added[POSITIONS] = pretrained.resize_position_table(table, prompter.side)
    added = {name: merger.merged(name, tensor) for name, tensor in added.items()}
    exporting.write_merged(model, folder, merger, added)
    exporting.write_generation_config(folder, prompter)

    released_size = getattr(config, "released_img_size", config.img_size)
    sizes = {"img_size": prompter.size, "released_img_size": released_size}
    files.update_json(folder / "config.json", **sizes, pad_square=opts.pad_square)

    limits = []
    if prompter.size != released_size:
        limits.append(
            f"The authors' code builds its vision encoder for {released_size} pixels. To load this "
            f"one, which is for {prompter.size}, change new_size in their build_mlp.py."
        )
    if config.stored_cross or any(map(is_cross, added)):
        limits.append(
            "The authors' code loads this model without its vision_crossattn tensors, "
            "and so gives different answers. Use train_xcomposer.py."
        )
    if opts.pad_square:
        limits.append("The authors' code stretches images; pad them to a black square first.")
    if opts.system:
        limits.append("Give the authors' chat() the system prompt as its meta_instruction.")
    return exporting.Card(limits)


# ------------------------------------------------------------- optional: ImageGuard's two additions
# This section has no effect without --vision-cross or --caption-loss. docs/models.md explains both.


class VisionCross(nn.Module):
    """Cross-attention from text to the image tokens before it, with a zero-initialised gate."""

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
        return x.view(len(x), self.heads, -1)  # (tokens, heads, head_dim)

    def forward(self, x: Tensor, image: Tensor | None, tree: Any) -> Tensor:
        # Cache the prompt's keys and values, so that generated tokens attend to the image too.
        if image is not None:
            tree.notes[self] = self.split(self.wk(x)), self.split(self.wv(x)), image.T
        if self not in tree.notes:
            return x
        k, v, is_image = tree.notes[self]
        has_image = is_image.any()  # with --shard, text-only packs get here too

        # In ImageGuard, text before the image has every key masked, which gives uniform attention.
        # A query of zeros has the same effect.
        mask = is_image.expand(len(x), -1) if image is None else tree.mask() & is_image
        sees_no_image = ~mask.any(1, keepdim=True)
        mask = mask | (sees_no_image & is_image) | ~has_image  # an empty mask would give NaN
        q = self.split(self.wq(x) * ~sees_no_image)

        update = self.alpha_attn * has_image * self.wo(attention.by_mask(q, k, v, mask).flatten(1))
        if image is not None:
            update = update * ~image  # only text tokens are updated
        return x + update


def is_cross(name: str) -> bool:
    return ".vision_crossattn." in name


def add_cross_attention(model: Model) -> None:
    """Add `VisionCross` to each decoder layer, if it is needed and the checkpoint has none."""
    if model.config.crosses and not model.config.stored_cross:
        device = model.model.norm.weight.device
        with torch.device("meta" if device.type == "meta" else "cpu"):
            for layer in model.model.layers:
                layer.vision_crossattn = VisionCross(model.config).to(device)


def warn_of_idle_captions(opts: Options, data: list[Sample]) -> None:
    if opts.batch_size == 1:
        ranks.print0(
            "warning: the caption loss contrasts the rows of a batch; at --batch-size 1 it is 0"
        )
    if not any(sample.caption for sample in data):
        ranks.print0("warning: no row has a `caption`, so each image is used as its own caption")


def caption_batches(opts: Options, rows: list[Row], size: int) -> list[list[Row]]:
    """Split the rows that have exactly one image into batches for the contrastive loss."""
    if not opts.caption_loss:
        return []
    rows = [row for row in rows if len(row.pictures) == 1]
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def caption_loss(model: Model, prompter: Any, rows: list[Row]) -> Tensor:
    """CLIP's contrastive loss between mean image features and pooled caption embeddings."""
    opts = prompter.opts
    images, texts = [], []
    for row in rows:
        tokens = model.image_features(row.pictures)  # (slots, width)
        images.append(tokens[1:].float().mean(0))  # ImageGuard skips the first patch

        ids = prompter.encode(row.sample.caption)
        if not ids:
            texts.append(images[-1].detach())
            continue
        if opts.caption_pool == "eot":
            ids = [max(ids)]
        pooled = api.upload(ids, opts.device)
        texts.append(model.model.tok_embeddings(pooled).float().mean(0))

    # Unlike CLIP, ImageGuard does not exponentiate its logit scale.
    image_vectors = F.normalize(torch.stack(images))
    text_vectors = F.normalize(torch.stack(texts))
    scale = model.get_parameter("logit_scale")
    logits = (scale * image_vectors @ text_vectors.T).float()  # (rows, rows)
    targets = torch.arange(len(rows), device=logits.device)
    return (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2


def score_captions(model: Model, prompter: Prompter, samples: list[Sample]) -> dict[str, float]:
    opts = prompter.opts
    local_losses = []
    for batch in prompter.eval_batches(samples):
        for rows in caption_batches(opts, batch.rows, opts.eval_batch_size):
            with api.inference(opts):
                local_losses.append(caption_loss(model, prompter, rows).item())
    losses = [loss for rank_losses in ranks.all_gather_object(local_losses) for loss in rank_losses]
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
