"""Fine-tune VisualGLM-6B, which is written out here under its checkpoint's own tensor names.

python train_visualglm.py --data train.json
torchrun --nproc-per-node 8 train_visualglm.py --data train.json --quantize 4bit
python train_visualglm.py --data train.json --config configs/mindformers.yaml
python train_visualglm.py --mode check --data train.json
python train_visualglm.py --mode eval --init runs/visualglm --data test.json --out runs/test
python train_visualglm.py --mode predict --init runs/visualglm --data photos/ --out answers
python train_visualglm.py --mode ask --init runs/visualglm --image photo.jpg --prompt "这是什么？"
python train_visualglm.py --mode export --init runs/visualglm --out merged
"""

# A first reading needs four functions: Prompter.row, hidden_states, token_losses and train.
#
# A *row* is one chat as token ids, with negative ids in its images' slots. A *pack* is one forward
# pass: several rows in one sequence, without padding or a batch axis, where each token sees only
# its own row. A *batch* is one rank's packs in a step.

# common comes first, as it says what to install if something is missing.
if not __package__:
    import common
else:  # as vltune.train_visualglm, in a program that may have a `common` of its own
    import vltune.common as common  # type: ignore[no-redef]

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import peft
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vltune import cli, files, options, ranks
from vltune.data.samples import Sample, with_system
from vltune.errors import BadRow, fail
from vltune.model import adapters, devices, memory, prompting, quantizing, release, sharding
from vltune.model import tuning, vocabulary
from vltune.model.tuning import Learnt, Tuned
from vltune.modes import cards, evaluating, exporting, merging
from vltune.transfers import upload
from vltune.options import DTYPES, Amount, Count, Fraction, Whole
from vltune.ranks import say
from vltune.run import recalling, weights
from vltune.run.protocol import Run
from vltune.scores import scoring
from vltune.tree import packing
from vltune.tree.answers import Answer, Reply
from vltune.tree.generation import Tips
from vltune.tree.packing import Pack, Picture, Row
from vltune.tree.passes import Passes
from vltune.tree.trees import Tree

# ------------------------------------------------------------------------------------------ options

SYSTEM = None  # the model has no role for one, so it would be a plain line before the chat


@dataclass
class Options(options.Options):
    """An ordinary LoRA with the authors' optimiser. --help also lists what all scripts share."""

    model: str = "THUDM/visualglm-6b"  # hub id or folder, as released
    out: str = "runs/visualglm"  # the run folder
    prompt: str = "描述这张图片。"  # for an image without a question; by default the data's
    max_length: Count = 2048  # longer rows are skipped

    tune: Literal["lora", "full", "frozen"] = "lora"  # how the language model trains
    train_vision: bool = False  # unfreeze the tower
    train_projector: bool = False  # unfreeze the Q-Former and its projection
    lora_vision: bool = False  # put adapters on the tower too
    lora_rank: Count = 16  # width of the adapters
    lora_alpha: Amount | None = None  # adapters are scaled by alpha / rank; by default 2 x rank
    lora_dropout: Fraction = 0.0  # on the adapters' input
    # the names of the layers that get adapters
    lora_targets: list[str] = field(default_factory=lambda: ["query_key_value", "dense"])
    # the decoder's layers to adapt, from 0; by default all
    lora_layers: list[Whole] = field(default_factory=list)

    quantize: Literal["4bit", "8bit"] | None = None  # QLoRA: the frozen language model's bits
    epochs: Count | None = None  # passes over the data; by default several for a small set
    max_steps: Count | None = None  # or this many steps, cycling the data
    batch_size: Count = 4  # rows per device; it is --pack-tokens that bounds the memory
    grad_accum: Count = 1  # multiplies the rows in a step; its packs are what accumulates
    lr: Amount | None = None  # peak rate; by default 1e-4, or 1e-5 for --tune full
    vision_lr: Amount | None = None  # by default --lr
    projector_lr: Amount | None = None  # by default --lr
    schedule: Literal["cosine", "annealing"] = "cosine"  # annealing is MindFormers' AnnealingLR
    warmup: Fraction = 0.02  # share of the steps
    weight_decay: Amount = 0.01  # on matrices only
    grad_clip: Amount = 0.1  # largest gradient norm; 0 for no limit

    family = "visualglm"
    only_in = {"train": "schedule lora_layers"}

    # An export keeps the `exported` options as its defaults. --init also brings the `recalled`.
    exported = ("prompt", "system", "max_length")
    trained = ("quantize", "tune", "train_vision", "train_projector")
    recalled = (*trained, "model", "revision")

    def settle(self) -> None:
        """Fill in the defaults that depend on the checkpoint."""
        depth = load_config(self).num_layers
        recalling.recall_export(self)
        if self.system is None:
            self.system = SYSTEM
        if self.lr is None:
            self.lr = 1e-5 if self.tune == "full" else 1e-4
        if any(layer >= depth for layer in self.lora_layers):
            fail(f"--lora-layers go from 0 to {depth - 1}")


# -------------------------------------------------------------------------------------------- model
# A ViT turns an image into patches. A Q-Former sums those up in 32 vectors, which take the place
# of 32 tokens in ChatGLM-6B.

TOWER = "image_encoder.vit.transformer.layers."
DECODER = "transformer.layers."
EMBEDDINGS = "transformer.word_embeddings"
HEAD = "lm_head"


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    """Attention without a mask, on the image side. All are (images, tokens, width)."""
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in (q, k, v))
    seen = F.scaled_dot_product_attention(q, k, v)  # (images, heads, tokens, size)
    return seen.transpose(1, 2).flatten(2)


class Layer(common.Group):
    """The weights that the layers of all three transformers have in common."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        inner = getattr(config, "inner_hidden_size", None) or 4 * width
        self.heads = config.num_attention_heads
        self.input_layernorm = nn.LayerNorm(width, config.layernorm_epsilon)
        self.attention = common.Group(
            query_key_value=nn.Linear(width, 3 * width), dense=nn.Linear(width, width)
        )
        self.post_attention_layernorm = nn.LayerNorm(width, config.layernorm_epsilon)
        self.mlp = common.Group(
            dense_h_to_4h=nn.Linear(width, inner), dense_4h_to_h=nn.Linear(inner, width)
        )

    def self_attention(self, x: Tensor) -> Tensor:
        q, k, v = self.attention.query_key_value(x).chunk(3, -1)
        return self.attention.dense(attend(q, k, v, self.heads))

    def feed_forward(self, x: Tensor, approximate: str = "none") -> Tensor:
        inner = F.gelu(self.mlp.dense_h_to_4h(x), approximate=approximate)
        return self.mlp.dense_4h_to_h(inner)


class ViTLayer(Layer):
    """An ordinary pre-norm layer."""

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.self_attention(self.input_layernorm(x))
        return x + self.feed_forward(self.post_attention_layernorm(x))


class QFormerLayer(Layer):
    """A post-norm BERT layer, except that its last norm is stored as the next layer's first."""

    def __init__(self, config: Any, crosses: bool) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.crosses = crosses  # whether this layer looks at the image
        if crosses:
            self.cross_attention = common.Group(
                query=nn.Linear(width, width),
                key_value=nn.Linear(config.cross_attn_hidden_size, 2 * width),
                dense=nn.Linear(width, width),
            )
            self.post_cross_attention_layernorm = nn.LayerNorm(width, config.layernorm_epsilon)

    def look_at(self, x: Tensor, patches: Tensor) -> Tensor:
        q = self.cross_attention.query(x)
        k, v = self.cross_attention.key_value(patches).chunk(2, -1)
        return self.cross_attention.dense(attend(q, k, v, self.heads))

    def forward(self, x: Tensor, patches: Tensor) -> Tensor:
        x = self.input_layernorm(x)
        x = self.post_attention_layernorm(x + self.self_attention(x))
        if self.crosses:
            x = self.post_cross_attention_layernorm(x + self.look_at(x, patches))
        return x + self.feed_forward(x)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Each half of a head is a rotary embedding of its own, for one of a token's two positions."""
    a, b = x.unflatten(-1, (2, 2, -1)).unbind(-2)  # each (tokens, heads, 2, size / 4)
    cos, sin = angles.cos(), angles.sin()
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-2)
    return rotated.flatten(-3).to(x.dtype)


class GLMLayer(Layer):
    """A post-norm layer as in DeepNet: the skip path carries the normalised value, times a gain."""

    def masked_attention(self, x: Tensor, angles: Tensor, tree: Tree) -> Tensor:
        # Unlike the image side, the checkpoint keeps each head's query, key and value together.
        fused = self.attention.query_key_value(x).view(len(x), self.heads, 3, -1)
        q, k, v = fused.unbind(2)  # each (tokens, heads, size)
        seen = tree.attend(self, rotate(q, angles), rotate(k, angles), v)
        return self.attention.dense(seen.flatten(1))

    def forward(self, x: Tensor, angles: Tensor, gain: float, tree: Tree) -> Tensor:
        x = self.input_layernorm(x)  # (tokens, width)
        x = gain * x + self.masked_attention(x, angles, tree)
        x = self.post_attention_layernorm(x)
        return gain * x + self.feed_forward(x, "tanh")


def image_encoder(config: Any) -> common.Group:
    """The weights of the ViT, the Q-Former and the projection."""
    eva, qformer = config.eva_config, config.qformer_config
    patches = nn.Conv2d(3, eva.hidden_size, eva.patch_size, stride=eva.patch_size)
    vit = common.Group(
        word_embeddings=nn.Embedding(1, eva.hidden_size),  # the class token
        position_embeddings=nn.Embedding(eva.max_sequence_length, eva.hidden_size),
        layers=nn.ModuleList(ViTLayer(eva) for _ in range(eva.num_layers)),
    )
    queries = common.Group(
        word_embeddings=nn.Embedding(config.image_length, qformer.hidden_size),
        layers=nn.ModuleList(QFormerLayer(qformer, crosses) for crosses in qformer.is_decoder),
        final_layernorm=nn.LayerNorm(qformer.hidden_size, qformer.layernorm_epsilon),
    )
    mixins = common.Group(
        patch_embedding=common.Group(proj=patches),
        cls=common.Group(ln_vision=nn.LayerNorm(eva.hidden_size, eps=1e-5)),
    )
    return common.Group(
        vit=common.Group(mixins=mixins, transformer=vit),
        qformer=common.Group(transformer=queries),
        glm_proj=nn.Linear(qformer.hidden_size, config.hidden_size),
    )


class Model(common.Group):
    passes: Passes  # runs `decoder`, with --compile as CUDA graphs

    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.half_head = width // config.num_attention_heads // 2
        self.checkpointing = False
        self.transformer = common.Group(
            word_embeddings=nn.Embedding(config.vocab_size, width),
            layers=nn.ModuleList(GLMLayer(config) for _ in range(config.num_layers)),
            final_layernorm=nn.LayerNorm(width, config.layernorm_epsilon),
        )
        self.image_encoder = image_encoder(config)

    def run(self, layers: nn.ModuleList, x: Tensor, *inputs: Any) -> Tensor:
        """The layers of the image side."""
        for layer in layers:
            if self.checkpointing and torch.is_grad_enabled():
                x = checkpoint(layer, x, *inputs, use_reentrant=False)
            else:
                x = layer(x, *inputs)
        return x

    def tower(self, pixels: Tensor) -> Tensor:
        mixins = self.image_encoder.vit.mixins
        vit = self.image_encoder.vit.transformer
        x = mixins.patch_embedding.proj(pixels).flatten(2).mT  # (images, patches, width)
        class_token = vit.word_embeddings.weight.expand(len(x), 1, -1).to(x.dtype)
        x = torch.cat([class_token, x], dim=1) + vit.position_embeddings.weight
        return mixins.cls.ln_vision(self.run(vit.layers, x))

    def projector(self, patches: Tensor) -> Tensor:
        qformer = self.image_encoder.qformer.transformer
        queries = qformer.word_embeddings.weight.expand(len(patches), -1, -1)
        x = qformer.final_layernorm(self.run(qformer.layers, queries, patches))
        return self.image_encoder.glm_proj(x)  # (images, queries, decoder's width)

    @sharding.one_forward
    def decoder(self, tree: Tree, x: Tensor, positions: Tensor) -> Tensor:
        """From embeddings to the input of the head. `positions` is (tokens, 2)."""
        layers = self.transformer.layers
        gain = math.sqrt(2 * len(layers))

        exponents = torch.arange(0, self.half_head, 2, device=x.device) / self.half_head
        frequencies = (1 / 10000**exponents).half().float()  # the release rounds them to fp16
        angles = positions[:, None, :, None] * frequencies  # (tokens, 1, 2, size / 4)

        for layer in layers:
            x = tree.run(layer, x, angles, gain)
        return self.transformer.final_layernorm(x)

    def lm_head(self, hidden: Tensor) -> Tensor:
        """The head is tied to the embeddings, though the release stores a copy."""
        return F.linear(hidden, self.transformer.word_embeddings.weight)


def load_config(opts: Options) -> Any:
    if Path(opts.model, "model_config.json").exists() or opts.model.endswith("model_states.pt"):
        fail(
            f"{opts.model} is a SAT checkpoint, which orders its weights otherwise; "
            "use THUDM/visualglm-6b"
        )
    folder = release.model_folder(opts.model, opts.revision)
    settings = files.read_mapping(folder / "config.json")
    if not settings.get("eva_config"):
        kind = settings.get("model_type")
        fail(f"{opts.model} is a {kind} model, not VisualGLM; use the script of its family")

    config = SimpleNamespace(**settings)
    config.eva_config = SimpleNamespace(**config.eva_config)
    config.qformer_config = SimpleNamespace(**config.qformer_config)
    return config


def part_of(name: str) -> str:
    """The part of the model that a weight belongs to. Each part trains or not, at its own rate."""
    if ".lora_" in name:
        return "vision adapter" if ".vit." in name else "adapter"
    if name.startswith("image_encoder."):
        return "vision" if ".vit." in name else "projector"
    return "language"


def peft_name(name: str) -> str | None:
    """What peft calls a trained tensor in the authors' class. Only the decoder's LoRA is sure."""
    return name if name.startswith("transformer.layers.") and ".lora_" in name else None


def skeleton(config: Any) -> Model:
    """The model without weights."""
    with torch.device("meta"):
        return Model(config)


def sizes(opts: Options) -> memory.Sizes:
    """For the estimate of memory."""
    config = load_config(opts)
    model = skeleton(config)
    patches = config.eva_config.max_sequence_length / config.image_length
    cached = round(patches * config.eva_config.hidden_size) if opts.train_projector else None
    return memory.Sizes.of(model, part_of, config.image_length, patches, cached)


def read_trained(opts: Options) -> Learnt:
    """What --init brings."""
    learnt = weights.read_run(opts)
    adapts_a_table = any(".lora_embedding_" in name for name in learnt.tensors)
    if adapts_a_table or adapters.parts_ways(learnt, EMBEDDINGS, HEAD):
        fail(
            f"{opts.init} changes word_embeddings or {HEAD} alone, and VisualGLM ties them; "
            "use an adapter of the layers only"
        )
    return learnt


def load_model(opts: Options) -> tuple[Model, Tuned]:
    """The model, and what a run has to save of it."""
    learnt = read_trained(opts)
    is_training = opts.mode == "train"

    # The release, in half precision or fewer bits.
    model = skeleton(load_config(opts))
    model.checkpointing = opts.grad_checkpointing
    if opts.quantize:
        quantizing.replace_layers(model, DECODER, opts.quantize, nested=True)
    release.fill(model, release.stored_tensors(opts), opts, spare=r"^lm_head\.weight$|\.inv_freq$")

    # LoRA: the adapter that --init brings, or a new one.
    adapter = learnt.adapter
    targets = []
    if opts.tune == "lora":
        numbers = "|".join(map(str, opts.lora_layers)) if opts.lora_layers else r"\d+"
        within = rf"transformer\.layers\.({numbers})\."
        targets.append(adapters.match_layers(model, within, opts.lora_targets or []))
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
        # Saved, it names its layers. peft goes by a name's end, and the image side's end alike.
        adapter.exclude_modules = r"image_encoder\..*"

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
        tuned = sharding.spread(model, model.transformer.layers, learnt, opts)
    else:
        tuned = tuning.restore(model, learnt)
    model.passes = Passes(model, model.decoder, opts)
    return model.eval(), Tuned(tuned, adapter, part_of, peft_name)


# -------------------------------------------------------------------------------- prompt and labels

# Functions from an image to an image, for training alone. With any, features are not cached.
AUGMENTATIONS: list[Callable[[Image.Image], Image.Image]] = []

# Typed by a user, the control tokens stay text. Tokens that a user added stay whole.
CONTROL = r"</?s>|</?img>|<(unk|pad|sop|eop)>|\[[gs]?MASK\]"


def without_marker(text: str) -> str:
    """The image always goes before the chat. At an end of the text, its marker's spaces go too."""
    before, marker, after = text.partition("<image>")
    if marker and not before.strip():
        return after.lstrip()
    if marker and not after.strip():
        return before.rstrip()
    return before + after


def two_positions(length: int, gmask: int) -> np.ndarray:
    """(2, tokens). The answer fills the blank at [gMASK], so it stays there and counts on its own.

    tokens  a  b  [gMASK]  <sop>  c  d
    first   0  1  2        2      2  2
    second  0  0  0        1      2  3
    """
    index = np.arange(length)
    first = index.clip(max=gmask)
    return np.stack([first, index - first])


class Prompter(prompting.Prompter):
    """Turns samples into rows, in the loading processes, and tokens back into text."""

    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        config = load_config(opts)
        self.config = config

        folder = release.model_folder(opts.model, opts.revision)
        self.tokenizer = vocabulary.sentence_pieces(folder / "ice_text.model")
        self.added = vocabulary.Added(vocabulary.added_to_pieces(folder), CONTROL)
        highest = max([self.tokenizer.vocab_size() - 1, *self.added.ids.values()])
        vocabulary.require_rows(folder, highest + 1, config.vocab_size)
        self.stops = [config.eos_token_id]  # <eop>

    def encode(self, text: str) -> list[int]:
        def plain(text: str) -> list[int]:
            # sentencepiece would fold white space, so the authors spell it out.
            text = re.sub(" {2,80}", lambda spaces: f"<|blank_{len(spaces[0])}|>", text)
            text = text.replace("\n", "<n>").replace("\t", "<|tab|>")
            return self.tokenizer.encode(text)

        return self.added.encode(text, plain)

    def decode(self, ids: list[int]) -> str:
        def plain(ids: list[int]) -> str:
            text = vocabulary.text_of(self.tokenizer, ids)
            text = re.sub(r"<\|blank_(\d\d?)\|>", lambda blank: " " * int(blank[1]), text)
            return text.replace("<n>", "\n").replace("<|tab|>", "\t")

        return self.added.decode(ids, plain)

    @packing.once_per_batch
    def picture(self, path: str, training: bool = False) -> Picture:
        """An image's cached features, or else its pixels."""
        key = self.cache.key(path)
        tokens = self.config.image_length
        features = self.cache.get(key)
        if features is not None:
            return Picture(key, tokens, None, features)

        image = common.open_image(path, blend=False)  # the authors drop alpha
        for augment in AUGMENTATIONS if training else []:
            image = augment(image)
        pixels = common.resize(image, *self.config.eva_config.image_size)
        return Picture(key, tokens, pixels, None)

    def row(self, sample: Sample, training: bool = False) -> Row:
        """<img> image </img> chat [gMASK] <sop> answer <eop>, supervised from <sop> on.

        Earlier answers are part of the chat, which sees itself whole, so they cannot be supervised.
        """
        if len(sample.images) > 1:
            count = len(sample.images)
            raise BadRow(f"VisualGLM takes at most one image in a row, not {count}")
        *earlier, last = with_system(sample.turns, self.opts.system)
        chat = ""
        for role, content, _ in earlier:
            if role == "user":
                chat += f"问：{without_marker(content)}\n答："
            else:
                chat += f"{content}\n"

        # Each call of `encode` puts a space in front, so the text is cut where the authors cut it.
        row = Row(sample)
        if sample.images:
            row.add(self.encode("<img>"))
            row.add_picture(self.picture(sample.images[0], training))
            chat = "</img>" + chat
        row.add(self.encode(chat))

        # The prompt is read in both directions, so rows share tokens only if they share all of it.
        gmask = len(row.ids)
        row.add([self.config.gmask_token_id])
        row.two_way = len(row.ids)
        row.add([self.config.bos_token_id], last.loss)  # <sop>
        row.prompt_length = len(row.ids)
        row.add(self.encode(last.content) + self.stops, last.loss)

        row.positions = two_positions(len(row.ids), gmask)
        return row.checked(self.opts.max_length)

    def training_rows(self, samples: list[Sample]) -> list[Sample]:
        """Only a row's last answer is supervised, so a chat trains once for each answer."""
        shorter = []
        for sample in samples:
            for end, turn in enumerate(sample.turns[:-1], 1):
                if turn.role == "assistant" and turn.loss:
                    shorter.append(replace(sample, turns=sample.turns[:end]))
            shorter.append(sample)
        return shorter


# --------------------------------------------------------------------------------------------- loss


def encode_images(model: Model, prompter: Prompter, images: list[Any]) -> Tensor:
    """From bytes to features: through the tower, and the projector too unless it trains."""
    opts = prompter.opts
    pixels = torch.stack([upload(image, opts.device) for image in images])
    pixels = common.standardise(pixels, release.CLIP_MEAN, release.CLIP_STD)
    features = model.tower(pixels)  # (images, 1 + patches, tower's width)
    if not opts.train_projector:
        features = model.projector(features)  # (images, queries, width)
    return features.to(DTYPES[opts.dtype])


def image_features(model: Model, prompter: Prompter, pictures: list[Picture]) -> Tensor:
    """The vectors that fill the pictures' slots, (slots, width). A frozen tower's are cached."""
    opts = prompter.opts
    encode = partial(encode_images, model, prompter)
    if opts.frozen_tower:
        features = torch.stack(prompter.cache.features(pictures, encode, opts.device))
    else:
        features = encode([picture.pixels for picture in pictures])

    if opts.train_projector:
        features = model.projector(features)
    return features.flatten(0, 1)


def hidden_states(model: Model, prompter: Prompter, pack: Pack, tree: Tree | None = None) -> Tensor:
    """The decoder's output at each token of a pack, (tokens, width). Generation brings a `tree`."""
    x = model.transformer.word_embeddings(pack.ids.clamp(min=0))  # slots are below 0
    if pack.pictures:
        x = pack.fill(x, image_features(model, prompter, pack.pictures))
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

# The tokenizer narrows full-width punctuation. Beside Chinese, the authors widen it again.
NARROWED = re.compile("(?<=[一-鿿])[,!:;?]|[,!:;?](?=[一-鿿])")
WIDE = str.maketrans(",!:;?", "，！：；？")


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
        logits = model.lm_head(tips.hidden)  # (rows, vocabulary)
        yield from tips.grow(logits, common.pick_tokens(logits, tips.answers, opts))
        if tips.seated:
            tips.advance(model.transformer.word_embeddings(tips.ids), tips.positions)


def answer(
    model: Model, prompter: Prompter, packs: Iterable[Pack], rows: int
) -> Iterator[tuple[Sample, Reply]]:
    """The same as text."""
    with devices.inference(prompter.opts):
        for sample, ids in generate(model, prompter, packs, rows):
            text = prompter.decode(prompter.added.shown(ids)).strip()
            text = NARROWED.sub(lambda mark: mark[0].translate(WIDE), text)
            yield sample, prompter.reply(sample, text, ids)


def evaluate(model: Model, prompter: Prompter, samples: list[Sample]) -> scoring.Evaluation:
    """Each row's loss and answer."""
    model.eval()
    losses = partial(token_losses, model, prompter)
    return evaluating.evaluate(samples, prompter, losses, partial(answer, model, prompter))


# ----------------------------------------------------------------------------------------- training


def annealing_schedule(step: int, steps: int, warmup: float) -> float:
    """MindFormers' AnnealingLR, as a share of the peak rate."""
    rising = max(1, round(warmup * steps))
    if step < 100:  # held at 5%, after which it jumps
        return min(0.05, step / rising)
    if step <= rising:
        return step / rising
    return 0.1 + 0.45 * (1 + math.cos(math.pi * (step - rising) / steps))  # down towards 10%


def open_cache(model: Model, prompter: Prompter) -> None:
    """If the tower is frozen, keep its features, under a name for all that they depend on."""
    opts, config = prompter.opts, prompter.config
    if not opts.frozen_tower or AUGMENTATIONS:
        return
    frozen = [weight for weight in model.image_encoder.parameters() if not weight.requires_grad]
    settings = config.eva_config, config.qformer_config, opts.train_projector
    prompter.cache.open(opts, frozen, [__file__, common.__file__], settings)


def train(opts: Options, prompter: Prompter, run: Run) -> None:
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
        common.seed(opts.seed, step, ranks.rank())

        # This step's rate.
        schedule = annealing_schedule if opts.schedule == "annealing" else common.cosine_schedule
        share = schedule(step, run.steps, opts.warmup)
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


def export(opts: Options, _prompter: Prompter) -> None:
    """Write the release again with the training merged in, and the run's settings as its own."""
    quantised = quantizing.linear_layers(skeleton(load_config(opts)), DECODER)
    trained = merging.Trained(read_trained(opts), opts, quantised, nested=True)
    warnings = []
    if opts.system:
        warnings.append(
            "The authors' chat() has no place for the system prompt that this was trained with. "
            "Build the prompt yourself, with it as a line before the first question."
        )

    with exporting.staged(opts.out) as folder:
        merging.write_merged(opts, folder, trained, tied=(EMBEDDINGS, HEAD))
        cards.write_card(folder, opts, *warnings)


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
    less_memory="--grad-checkpointing, --quantize 4bit, or a lower --pack-tokens or --batch-size",
)
main = SCRIPT.main  # a command, also from Python: `folder = main(["--data", "train.jsonl"])`
load = SCRIPT.load  # `ask = load(folder)`, and then `ask("photo.jpg", "What is this?")`

if __name__ == "__main__":
    main()
