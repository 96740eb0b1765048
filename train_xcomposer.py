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

# A first reading needs four functions: Prompter.row, hidden_states, token_losses and train.
#
# A *row* is one chat as token ids, with negative ids in its images' slots. A *pack* is one forward
# pass: several rows in one sequence, without padding or a batch axis. A start that rows share, such
# as an image, is there only once, so a pack is a *tree*, and each token sees only its own row.
# A *batch* is one rank's packs in a step.

# common comes first, as it says what to install if something is missing.
if not __package__:
    import common
else:  # as vltune.train_xcomposer, in a program that may have a `common` of its own
    import vltune.common as common  # type: ignore[no-redef]

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

import peft
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor, nn

from vltune import cli, files, options, ranks
from vltune.data import loader
from vltune.data.samples import Sample, with_system
from vltune.errors import fail
from vltune.model import adapters, any_model, devices, memory, prompting, quantizing, release
from vltune.model import sharding, tuning, vocabulary
from vltune.model.tuning import Learnt, Tuned
from vltune.modes import cards, evaluating, exporting, merging
from vltune.transfers import upload
from vltune.options import DTYPES, Amount, Count, Fraction
from vltune.ranks import say
from vltune.run import recalling, weights
from vltune.run.protocol import Run
from vltune.scores import scoring
from vltune.tree import attention, packing
from vltune.tree.answers import Answer, Reply
from vltune.tree.generation import Tips
from vltune.tree.packing import Pack, Picture, Row
from vltune.tree.passes import Passes
from vltune.tree.trees import Tree

# ------------------------------------------------------------------------------------------ options

SYSTEM = None  # the authors train without one


@dataclass
class Options(options.Options):
    """The authors' recipe, but for the epochs. --help also lists what all scripts share."""

    model: str = "internlm/internlm-xcomposer2-vl-7b"  # hub id or folder, as released
    out: str = "runs/xcomposer"  # the run folder
    prompt: str = "Describe this image."  # for an image without a question; by default the data's
    image_size: Count | None = None  # by default the checkpoint's; others interpolate positions
    pad_square: bool = False  # pad images to a square with black, and do not stretch them
    max_length: Count = 4096  # longer rows are skipped

    # how the language model trains; plora trains its adapters for image tokens, and its head
    tune: Literal["lora", "plora", "full", "frozen"] = "lora"
    train_vision: bool = False  # unfreeze the tower
    train_projector: bool = False  # unfreeze the MLP between tower and language model

    # the weight of ImageGuard's image-caption loss, which also trains projector and embeddings
    caption_loss: Amount = 0.0
    # a caption's vector: the mean of its tokens' embeddings, or the embedding of its largest id
    caption_pool: Literal["mean", "eot"] = "mean"
    vision_cross: bool = False  # add ImageGuard's gated text-to-image attention to every layer

    lora_vision: bool = False  # put adapters on the tower too
    lora_rank: Count = 64  # width of the adapters
    lora_alpha: Amount | None = None  # adapters are scaled by alpha / rank; by default the rank
    lora_dropout: Fraction = 0.05  # on the adapters' input, Partial-LoRA's too
    # the names of the layers that get adapters
    lora_targets: list[str] = field(default_factory=lambda: ["wqkv", "wo", "w1", "w2", "w3"])
    lora_bias: Literal["none", "lora_only", "all"] = "none"  # biases that train; all is the tower's

    quantize: Literal["4bit", "8bit"] | None = None  # QLoRA: the frozen language model's bits
    epochs: Count | None = None  # passes over the data; by default several for a small set
    max_steps: Count | None = None  # or this many steps, cycling the data
    batch_size: Count = 8  # rows per device; it is --pack-tokens that bounds the memory
    grad_accum: Count = 1  # multiplies the rows in a step; its packs are what accumulates
    lr: Amount | None = None  # peak rate; by default 5e-5, or 1e-5 for --tune full
    vision_lr: Amount | None = None  # by default --lr
    projector_lr: Amount | None = None  # by default --lr
    warmup: Fraction = 0.01  # share of the steps
    weight_decay: Amount = 0.1  # on matrices only
    grad_clip: Amount = 1.0  # largest gradient norm; 0 for no limit

    family = "xcomposer"
    image_flags = ("image_size",)
    only_in = {"train": "lora_bias"}

    # An export keeps the `exported` options as its defaults. --init also brings the `recalled`.
    exported = ("prompt", "system", "image_size", "pad_square", "max_length")
    trained = ("quantize", "tune", "train_vision", "train_projector", "vision_cross")
    recalled = (*trained, "caption_loss", "caption_pool", "model", "revision")

    def settle(self) -> None:
        """Fill in the defaults that depend on the checkpoint."""
        config = load_config(self)
        recalling.recall_export(self)
        if self.system is None:
            self.system = SYSTEM
        if self.lr is None:
            self.lr = 1e-5 if self.tune == "full" else 5e-5

        if self.image_size is None:
            self.image_size = config.img_size
        if self.image_size % config.tower.patch_size:
            patch = config.tower.patch_size
            fail(f"--image-size must be a multiple of the patch size, {patch}")
        if config.pad_square and "pad_square" not in self.given:  # an export records it
            self.pad_square = True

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
            "added": True,
        }
        return parts[part_of(name)]

    # One bias stands for its part here: if any weight of the part trains, that bias does.

    @property
    def frozen_tower(self) -> bool:
        return not (self.lora_vision or self.trains(f"{TOWER}.pre_layrnorm.bias"))

    @property
    def frozen_projector(self) -> bool:
        return not self.trains("vision_proj.0.bias")


# -------------------------------------------------------------------------------------------- model
# CLIP and an MLP turn each patch of an image into a token of InternLM2, which is much like Llama.
# Each linear layer of that decoder has a Partial-LoRA: an adapter that acts on image tokens only.
# In the code, `image` is (tokens, 1) and true at those tokens, or None if there are none.

TOWER = "vit.vision_tower.vision_model"
QUANTISED = r"model\.layers\.\d+\.(attention|feed_forward)\.\w+$"
POSITIONS = f"{TOWER}.embeddings.position_embedding.weight"


def partial_lora(inputs: int, outputs: int, config: Any, bias: bool = False) -> nn.Module:
    """A linear layer that carries a Partial-LoRA for `project` to apply."""
    layer = nn.Linear(inputs, outputs, bias=bias)
    layer.Plora_A = nn.Linear(inputs, config.plora_rank, bias=False)
    layer.Plora_B = nn.Linear(config.plora_rank, outputs, bias=False)
    layer.plora_dropout = nn.Dropout(config.plora_dropout)
    return layer


def project(layer: Any, x: Tensor, image: Tensor | None) -> Tensor:
    """W x, and at the image tokens W x + B A x."""
    output = layer(x)
    if image is None:
        return output
    own = getattr(layer, "base_layer", layer)  # under peft's wrapper
    middle = own.Plora_A(own.plora_dropout(x))  # (tokens, rank)
    return output + own.Plora_B(middle * image)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """The rotary embedding, which pairs each number in a head's first half with its second."""
    a, b = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """In fp32, whatever the types of the input and the weight."""
        output = F.rms_norm(x.float(), self.normalized_shape, self.weight.float(), self.eps)
        return output.to(x.dtype)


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
        seen = tree.attend(self, q, k, v)
        return project(self.wo, seen.flatten(1), image)


class FeedForward(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.w1 = partial_lora(width, inner, config)
        self.w3 = partial_lora(width, inner, config)
        self.w2 = partial_lora(inner, width, config)

    def forward(self, x: Tensor, image: Tensor | None) -> Tensor:
        gate = F.silu(project(self.w1, x, image))
        up = project(self.w3, x, image)
        return project(self.w2, gate * up, image)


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


class Model(nn.Module):
    passes: Passes  # runs `decoder`, with --compile as CUDA graphs

    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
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

    @sharding.one_forward
    def decoder(
        self, tree: Tree, x: Tensor, positions: Tensor, image: Tensor | None = None
    ) -> Tensor:
        """From embeddings to the input of the head, both (tokens, width)."""
        exponents = torch.arange(0, self.size, 2, device=x.device) / self.size
        angles = positions[:, None] / self.theta**exponents  # (tokens, 1, size / 2)
        for layer in self.model.layers:
            x = tree.run(layer, x, image, angles)
        return self.model.norm(x)


def load_config(opts: Options) -> Any:
    """The release's config, and from its tensors' shapes the sizes that the config leaves out."""
    folder = release.model_folder(opts.model, opts.revision)
    settings = files.read_mapping(folder / "config.json")
    kind = settings.get("model_type")
    if "xcomposer2" not in str(settings.get("architectures", kind)).lower():
        fail(f"{opts.model} is a {kind} model, not XComposer2; use the script of its family")
    defaults = {"bias": False, "rope_theta": 1e4, "pad_square": False}
    defaults["num_key_value_heads"] = settings["num_attention_heads"]
    config = SimpleNamespace(**defaults | settings)

    # A check downloads no weights, and then goes by the 7B's sizes.
    is_downloaded = any(folder.glob("*.bin")) or any(folder.glob("*.safetensors"))
    shapes = {}
    if is_downloaded or opts.mode != "check":
        shapes = {name: tensor.shape for name, tensor in release.stored_tensors(opts).items()}
    if not shapes:
        width, inner, depth, patch = 1024, 4096, 24, 14  # CLIP ViT-L/14
        side = config.img_size // patch
        rank = 256
    else:

        def shape(name: str) -> Sequence[int]:
            release.require_match(opts.model, {name} - shapes.keys(), [], [])
            return shapes[name]

        width, _, patch, _ = shape(f"{TOWER}.embeddings.patch_embedding.weight")
        inner, _ = shape(f"{TOWER}.encoder.layers.0.mlp.fc1.weight")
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
    learnt_cross = any(map(is_cross, read_trained(opts).tensors))
    config.crosses = config.stored_cross or learnt_cross or opts.vision_cross
    return config


def resize_positions(tower: Any, size: int) -> None:
    """The authors' resize_pos: fit the tower's table of positions to images of this size."""
    embeddings = tower.embeddings
    table = embeddings.position_embedding.weight
    table.data = release.resize_position_table(table.data, size // tower.config.patch_size)
    embeddings.position_ids = torch.arange(len(table), device=table.device)[None]
    embeddings.image_size = size


def part_of(name: str) -> str:
    """The part of the model that a weight belongs to. Each part trains or not, at its own rate."""
    if ".lora_" in name:
        return "vision adapter" if name.startswith("vit.") else "adapter"
    if is_cross(name) or name == "logit_scale":
        return "added"  # by ImageGuard
    if name.startswith("vit."):
        return "vision"
    return "projector" if name.startswith("vision_proj.") else "language"


def peft_name(name: str) -> str | None:
    """What peft calls a trained tensor in the authors' class, if it is sure to load there."""
    is_lora = name.endswith((".lora_A.weight", ".lora_B.weight")) and not is_cross(name)
    return name if is_lora or part_of(name) == "projector" else None


def skeleton(config: Any) -> Model:
    """The model without weights."""
    with torch.device("meta"):
        return Model(config)


def sizes(opts: Options) -> memory.Sizes:
    """For the estimate of memory."""
    config = load_config(opts)
    config.stored_cross = config.crosses
    model = skeleton(config)
    tokens = ((opts.image_size or config.img_size) // config.tower.patch_size) ** 2
    cached = config.hidden_size if opts.frozen_projector else config.tower.hidden_size
    found = memory.Sizes.of(model, part_of, tokens, patches=1, feature_width=cached)
    found.also_kept = sum(linear.inputs for linear in found.decoder.linears)  # Partial-LoRA's masks
    found.also_trained = sum(
        weight.numel()
        for name, weight in model.named_parameters()
        if opts.trains(name) and part_of(name) == "language" and opts.tune != "full"
    )
    return found


def read_trained(opts: Options) -> Learnt:
    """What --init brings."""
    learnt = weights.read_run(opts)
    if learnt.adapter and learnt.adapter.use_dora and learnt.is_foreign:
        fail(
            f"{opts.init} uses DoRA, which in peft also scales Partial-LoRA and here does not; "
            "use a plain LoRA adapter"
        )
    return learnt


def load_model(opts: Options) -> tuple[Model, Tuned]:
    """The model, and what a run has to save of it."""
    config = load_config(opts)
    learnt = read_trained(opts)
    is_training = opts.mode == "train"

    # The release, in half precision or fewer bits.
    model = skeleton(config)
    if opts.quantize:
        quantizing.replace_layers(model, QUANTISED, opts.quantize, nested=True)
    spare = r"\.post_layernorm\.|\.position_ids$|\.inv_freq$|^logit_scale$"
    release.fill(model, release.stored_tensors(opts), opts, spare)

    tower: Any = model.get_submodule(TOWER)
    if opts.shard:  # it is still as stored, and would be rounded to that type again
        tower.embeddings.position_embedding.to(DTYPES[opts.dtype])
    resize_positions(tower, opts.image_size or config.img_size)
    if opts.grad_checkpointing:
        any_model.checkpoint_layers(tower)
    add_imageguard(model, opts, config, learnt.tensors)

    # LoRA, on all tokens and beside Partial-LoRA: the adapter that --init brings, or a new one.
    adapter = learnt.adapter
    targets = []
    if opts.tune == "lora":
        within = r"model\.layers\.\d+\.(?!vision_cross)"
        targets.append(adapters.match_layers(model, within, opts.lora_targets or []))
    if opts.lora_vision:
        targets.append(adapters.match_layers(model, any_model.tower_blocks(TOWER), []))
    if is_training and targets and not adapter:
        adapter = peft.LoraConfig(
            r=opts.lora_rank,
            lora_alpha=opts.lora_rank if opts.lora_alpha is None else opts.lora_alpha,
            lora_dropout=opts.lora_dropout,
            target_modules="|".join(targets),
        )
    if adapter:
        adapters.inject(adapter, model, opts)

    # What trains.
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(is_training and opts.trains(name))

    # Put in what --init has learnt. That, and all that trains now, is `tuned` and kept in fp32.
    if opts.shard:
        tuned = sharding.spread(model, model.model.layers, learnt, opts)
    else:
        tuned = tuning.restore(model, learnt)
    hindrance = "--vision-cross reads the whole mask" if config.crosses else ""
    model.passes = Passes(model, model.decoder, opts, hindrance=hindrance)
    return model.eval(), Tuned(tuned, adapter, part_of, peft_name)


# -------------------------------------------------------------------------------- prompt and labels

# Functions from an image to an image, for training alone. With any, features are not cached.
AUGMENTATIONS: list[Callable[[Image.Image], Image.Image]] = []

START, END = "[UNUSED_TOKEN_146]", "[UNUSED_TOKEN_145]"  # of a turn

# Typed by a user, the control tokens stay text. Tokens that a user added stay whole.
CONTROL = r"</?s>|<unk>|<ImageHere>|\[UNUSED_TOKEN_14[56]\]|<\|im_(start|end)\|>"


def pad_to_square(image: Image.Image) -> Image.Image:
    image.thumbnail((8192, 8192))  # or a long strip would become a huge square
    side = max(image.size)
    square = Image.new("RGB", (side, side), "black")
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square


class Prompter(prompting.Prompter):
    """Turns samples into rows, in the loading processes, and tokens back into text."""

    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        config = load_config(opts)
        self.size = opts.image_size or config.img_size
        self.patch_size = config.tower.patch_size
        self.crosses = config.crosses

        folder = release.model_folder(opts.model, opts.revision)
        self.tokenizer = vocabulary.sentence_pieces(folder / "tokenizer.model")
        self.added = vocabulary.Added(vocabulary.added_to_pieces(folder), CONTROL)
        highest = max([self.tokenizer.vocab_size() - 1, *self.added.ids.values()])
        vocabulary.require_rows(folder, highest + 1, config.vocab_size)

        self.special = {name: self.tokenizer.piece_to_id(name) for name in (START, END)}
        if self.tokenizer.unk_id() in self.special.values():
            fail(f"the tokenizer in {folder} lacks {START} or {END}; copy the release's")
        self.stops = [self.special[END], self.tokenizer.eos_id()]

    def encode(self, text: str) -> list[int]:
        def plain(text: str) -> list[int]:
            # sentencepiece would find a typed START or END, so those are cut in two.
            pieces = re.split(r"(?<=\[UNUSED_TOKEN_14[56])(?=\])", text)
            return [i for piece in pieces for i in self.tokenizer.encode(piece)]

        return self.added.encode(text, plain)

    def decode(self, ids: list[int]) -> str:
        return self.added.decode(ids, partial(vocabulary.text_of, self.tokenizer))

    @packing.once_per_batch
    def picture(self, path: str, training: bool = False) -> Picture:
        """An image's cached features, or else its pixels."""
        key = self.cache.key(path)
        tokens = (self.size // self.patch_size) ** 2
        features = self.cache.get(key)
        if features is not None:
            return Picture(key, tokens, None, features)

        image = common.open_image(path)
        for augment in AUGMENTATIONS if training else []:
            image = augment(image)
        if self.opts.pad_square:
            image = pad_to_square(image)
        return Picture(key, tokens, common.resize(image, self.size, self.size), None)

    def row(self, sample: Sample, training: bool = False) -> Row:
        """A chat as the authors train on it, in which only the answers are supervised."""
        start, end = [self.special[START]], [self.special[END]]
        newline = self.encode("\n")
        paths = iter(sample.images)
        row = Row(sample)
        row.add([self.tokenizer.bos_id()])
        after_images = 0

        turns = with_system(sample.turns, self.opts.system)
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
        if self.crosses and self.opts.share_prefix:
            row.kind = sample.images, row.ids[:after_images]
        elif self.crosses:
            row.kind = object()  # equal to no other
        return row.checked(self.opts.max_length)


# --------------------------------------------------------------------------------------------- loss


def encode_images(model: Model, prompter: Prompter, images: list[Any]) -> Tensor:
    """From bytes to features: through the tower, and the projector too unless it trains."""
    opts = prompter.opts
    pixels = torch.stack([upload(image, opts.device) for image in images])
    pixels = common.standardise(pixels, release.CLIP_MEAN, release.CLIP_STD)
    output = model.get_submodule(TOWER)(pixels).last_hidden_state
    features = output[:, 1:]  # (images, patches, tower's width), without the class token
    if opts.frozen_projector:
        features = model.vision_proj(features)
    return features.to(DTYPES[opts.dtype])


def image_features(model: Model, prompter: Prompter, pictures: list[Picture]) -> Tensor:
    """The vectors for the pictures' slots, (images, slots, width). A frozen tower's are cached."""
    opts = prompter.opts
    encode = partial(encode_images, model, prompter)
    if opts.frozen_tower:
        features = torch.stack(prompter.cache.features(pictures, encode, opts.device))
    else:
        features = encode([picture.pixels for picture in pictures])

    if not opts.frozen_projector:
        features = model.vision_proj(features)
    return features


def hidden_states(model: Model, prompter: Prompter, pack: Pack, tree: Tree | None = None) -> Tensor:
    """The decoder's output at each token of a pack, (tokens, width). Generation brings a `tree`."""
    x = model.model.tok_embeddings(pack.ids.clamp(min=0))  # slots are below 0
    if pack.pictures:
        x = pack.fill(x, image_features(model, prompter, pack.pictures).flatten(0, 1))

    # Text alone skips Partial-LoRA, unless ranks share the layers and must use the same weights.
    if not (pack.pictures or prompter.opts.shard):
        return model.passes.run(pack, x, pack.positions.T, tree=tree)
    return model.passes.run(pack, x, pack.positions.T, pack.ids[:, None] < 0, tree=tree)


def token_losses(model: Model, prompter: Prompter, pack: Pack, temperature: float = 1.0) -> Tensor:
    """The loss of each supervised token. No other position gets logits.

    The labels are shifted already: the output at `pack.sources[i]` predicts `pack.targets[i]`.
    """

    def loss(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = model.output(hidden).float()  # (supervised, vocabulary)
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
        for pack, tree in tips.arrivals():
            tips.join(tree, hidden_states(model, prompter, pack, tree))
        logits = model.output(tips.hidden)  # (rows, vocabulary)
        yield from tips.grow(logits, common.pick_tokens(logits, tips.answers, opts))
        if tips.seated:
            tips.advance(model.model.tok_embeddings(tips.ids), tips.positions)


def answer(
    model: Model, prompter: Prompter, packs: Iterable[Pack], rows: int
) -> Iterator[tuple[Sample, Reply]]:
    """The same as text."""
    with devices.inference(prompter.opts):
        for sample, ids in generate(model, prompter, packs, rows):
            text = prompter.decode(prompter.added.shown(ids)).strip()
            yield sample, prompter.reply(sample, text, ids)


def evaluate(model: Model, prompter: Prompter, samples: list[Sample]) -> scoring.Evaluation:
    """Each row's loss and answer."""
    model.eval()
    losses = partial(token_losses, model, prompter)
    evaluation = evaluating.evaluate(samples, prompter, losses, partial(answer, model, prompter))
    if prompter.opts.caption_loss:
        evaluation.scores.update(score_captions(model, prompter, samples))
    return evaluation


# ----------------------------------------------------------------------------------------- training


def open_cache(model: Model, prompter: Prompter) -> None:
    """If the tower is frozen, keep its features, under a name for all that they depend on."""
    opts = prompter.opts
    if not opts.frozen_tower or AUGMENTATIONS:
        return
    if opts.caption_loss:
        prompter.cache.wanted = None  # it reads every image a second time, so all are worth keeping
    frozen = list(model.vit.parameters())
    if opts.frozen_projector:
        frozen += model.vision_proj.parameters()
    prompter.cache.open(opts, frozen, [__file__, common.__file__], opts.image_size, opts.pad_square)


def train(opts: Options, prompter: Prompter, run: Run) -> None:
    if opts.caption_loss:
        warn_of_idle_captions(opts, run.data.train)
    model, tuned = load_model(opts)
    device, dtype = torch.device(opts.device), DTYPES[opts.dtype]

    # The optimiser, and the scaler that keeps small gradients from vanishing in fp16.
    rates = {"vision": opts.vision_lr, "projector": opts.projector_lr}
    groups = common.parameter_groups(model, part_of, opts.lr, **rates)
    parameters = [parameter for group in groups for parameter in group["params"]]
    adamw = partial(torch.optim.AdamW, betas=(0.9, 0.95))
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
            model.vit.train(not opts.frozen_tower)
        common.seed(opts.seed, step, ranks.rank())

        # This step's rate.
        share = common.cosine_schedule(step, run.steps, opts.warmup)
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * share

        # The loss is a mean over the supervised tokens of the whole step, on all ranks,
        # so the gradient is the same however the rows are split into ranks and packs.
        own = sum(len(pack.targets) for pack in batch.packs)
        caption_groups = caption_batches(opts, batch.rows, opts.batch_size)
        supervised, all_groups = ranks.totals(own, len(caption_groups))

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

        # --caption-loss is a mean over groups of --batch-size rows. Without it there are none.
        contrast = torch.zeros_like(total)
        for group_of_rows in caption_groups:
            with torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False):
                loss = caption_loss(model, prompter, group_of_rows) / all_groups
            scaler.scale(opts.caption_loss * loss).backward()
            contrast += loss.detach()
        total += opts.caption_loss * contrast

        # Sum over the ranks, in place of DDP, and clip. Reading the result is the step's one wait.
        ranks.all_reduce(gradients)
        total, contrast = ranks.all_reduce(torch.stack([total, contrast]))
        scaler.unscale_(optimizer)
        norm = common.clip(gradients, parameters, opts.grad_clip)
        step_loss, step_contrast, grad_norm = torch.stack([total, contrast, norm]).tolist()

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
        more = {"loss_caption": step_contrast} if opts.caption_loss else {}
        run.end_step(
            batch, loss=logged_loss, **more, lr=(opts.lr or 0) * share, grad_norm=grad_norm
        )
        if bad_steps == (20 if opts.dtype == "fp16" else 5):  # fp16 takes some to find its scale
            fail(f"{bad_steps} steps in a row were not finite; lower --lr, or try bf16 or fp32")
        for samples in run.to_evaluate():
            run.record(evaluate(model, prompter, samples))
    run.finish()


# ------------------------------------------------------------------------------------------- export


def export(opts: Options, prompter: Prompter) -> None:
    """Write the release again with the training merged in, and the run's settings as its own."""
    config = load_config(opts)
    learnt = read_trained(opts)
    quantised = quantizing.linear_layers(skeleton(config), QUANTISED)
    trained = merging.Trained(learnt, opts, quantised, nested=True)

    # What the release lacks, or has at another size. Partial-LoRA cannot be merged, and stays.
    added = {name: own for name, own in learnt.tensors.items() if part_of(name) == "added"}
    table = release.stored_tensors(opts)[POSITIONS].float()
    added[POSITIONS] = release.resize_position_table(table, prompter.size // prompter.patch_size)

    released_size = getattr(config, "released_img_size", config.img_size)
    warnings = []
    if prompter.size != released_size:
        warnings.append(
            f"The authors' code builds its tower for {released_size} pixels, so it cannot load "
            f"this one for {prompter.size} until new_size in its build_mlp.py is changed."
        )
    if config.stored_cross or any(map(is_cross, added)):
        warnings.append(
            "The authors' code loads this without its vision_crossattn tensors, "
            "and then gives other answers. Use train_xcomposer.py."
        )
    if opts.pad_square:
        warnings.append("The authors' code stretches images; pad them to a black square first.")
    if opts.system:
        warnings.append("Give the authors' chat() the system prompt as its meta_instruction.")

    with exporting.staged(opts.out) as folder:
        exporting.copy_release(opts, folder, trained.merged, added)
        trained.require_all_used()
        files.update_json(
            folder / "config.json",
            img_size=prompter.size,
            released_img_size=released_size,
            pad_square=opts.pad_square,
        )
        exporting.write_generation_config(folder, prompter.stops)
        cards.write_card(folder, opts, *warnings)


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


def add_imageguard(model: Model, opts: Options, config: Any, learnt: dict[str, Tensor]) -> None:
    """Give the model whichever of ImageGuard's weights are wanted and not there yet."""
    if config.crosses and not config.stored_cross:
        for layer in model.model.layers:
            layer.vision_crossattn = VisionCross(config).to("cpu" if opts.shard else opts.device)
    if opts.caption_loss or "logit_scale" in learnt:
        scale = release.stored_tensors(opts).get("logit_scale", math.log(1 / 0.07))
        model.logit_scale = nn.Parameter(torch.tensor(float(scale), device=opts.device))


def warn_of_idle_captions(opts: Options, data: list[Sample]) -> None:
    if opts.batch_size == 1:
        say("warning: the caption loss contrasts a micro-step's rows; at --batch-size 1 it is 0")
    if not any(sample.caption for sample in data):
        say("warning: no row has a `caption`, so each image stands in for its own")


def caption_batches(opts: Options, rows: list[Row], size: int) -> list[list[Row]]:
    """The rows that have one image, in the groups within which they are contrasted."""
    if not opts.caption_loss:
        return []
    rows = [row for row in rows if len(row.pictures) == 1]
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def caption_loss(model: Model, prompter: Prompter, rows: list[Row]) -> Tensor:
    """CLIP's loss, between each image's mean token and its caption's pooled embeddings."""
    opts = prompter.opts
    images, texts = [], []
    for row in rows:
        tokens = image_features(model, prompter, row.pictures)[0]  # (slots, width)
        images.append(tokens[1:].float().mean(0))  # the original skips the first patch

        ids = prompter.encode(row.sample.caption)
        if not ids:
            texts.append(images[-1].detach())
            continue
        if opts.caption_pool == "eot":
            ids = [max(ids)]
        pooled = upload(ids, opts.device)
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
    for batch in loader.eval_batches(samples, prompter.batch, opts):
        for rows in caption_batches(opts, batch.rows, opts.eval_batch_size):
            with devices.inference(opts):
                own.append(caption_loss(model, prompter, rows).item())
    losses = [loss for share in ranks.gather(own) for loss in share]
    return {"loss_caption": sum(losses) / len(losses)} if losses else {}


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
    less_memory="--grad-checkpointing, --quantize 4bit, or a lower --image-size or --pack-tokens",
)
main = SCRIPT.main  # a command, also from Python: `folder = main(["--data", "train.jsonl"])`
load = SCRIPT.load  # `ask = load(folder)`, and then `ask("photo.jpg", "What is this?")`

if __name__ == "__main__":
    main()
