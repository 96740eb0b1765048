"""Fine-tune VisualGLM-6B. This file implements the model, with its checkpoint's tensor names.

python train_visualglm.py --data train.json
torchrun --nproc-per-node 8 train_visualglm.py --data train.json --quantize 4bit
python train_visualglm.py --data train.json --config configs/mindformers.yaml
python train_visualglm.py --mode check --data train.json
python train_visualglm.py --mode eval --init runs/visualglm --data test.json --out runs/test
python train_visualglm.py --mode predict --init runs/visualglm --data photos/ --out answers
python train_visualglm.py --mode ask --init runs/visualglm --image photo.jpg --prompt "这是什么？"
python train_visualglm.py --mode export --init runs/visualglm --out merged
"""

# Read train_smolvlm.py first. vltune/api.py documents the library that both scripts use.

# Import common first, because it says what to install if a dependency is missing.
if not __package__:
    import common
else:  # as vltune.train_visualglm, in a program that may have a `common` of its own
    import vltune.common as common  # type: ignore[no-redef]

import math
import re
from collections.abc import Callable, Sequence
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

from vltune import api, ranks
from vltune.api import NonNegativeFloat, PositiveInt, Fraction, Grid, Pack, Row, Sample, Tree
from vltune.model import vocabulary

# ------------------------------------------------------------------------------------------ options


@dataclass
class Options(api.Options):
    """A standard LoRA with the authors' optimizer settings. --help lists the shared options too."""

    model: str = "THUDM/visualglm-6b"  # a Hugging Face id, or a folder
    out: str = "runs/visualglm"
    # the question for an image without one; a question that all training rows share replaces this
    prompt: str = "描述这张图片。"
    max_length: PositiveInt = 2048  # skip rows with more tokens than this

    tune: Literal["lora", "full", "frozen"] = "lora"  # how the language model trains
    lora_rank: PositiveInt = 16  # the LoRA rank
    # the layers that get LoRA adapters
    lora_targets: list[str] = field(default_factory=lambda: ["query_key_value", "dense"])
    # the decoder layers that get LoRA adapters, counted from 0 (default: all)
    lora_layers: api.ForTraining[list[api.NonNegativeInt]] = api.listed()
    batch_size: PositiveInt = 4  # rows per device; to save memory, lower --pack-tokens instead
    # the peak learning rate (default: 1e-4, or 1e-5 for --tune full)
    lr: NonNegativeFloat | None = None
    # the learning rate schedule; annealing is MindFormers' AnnealingLR
    schedule: api.ForTraining[Literal["cosine", "annealing"]] = "cosine"
    warmup: Fraction = 0.02  # the fraction of the steps that is learning rate warmup
    weight_decay: NonNegativeFloat = 0.01  # AdamW weight decay, on matrices only
    grad_clip: NonNegativeFloat = 0.1  # the maximum gradient norm; 0 turns it off

    family = "visualglm"

    def __post_init__(self) -> None:
        if Path(self.model, "model_config.json").exists() or self.model.endswith("model_states.pt"):
            api.fail(
                f"{self.model} is a SAT checkpoint, which has a different weight layout; "
                "use THUDM/visualglm-6b"
            )

    @property
    def checkpoint(self) -> api.Checkpoint:
        """Read the config directly, because transformers has no class for it."""
        config = SimpleNamespace(**self.stored_config)
        if not getattr(config, "eva_config", None):
            self.refuse_model("VisualGLM")
        config.eva_config = SimpleNamespace(**config.eva_config)
        config.qformer_config = SimpleNamespace(**config.qformer_config)
        return api.Checkpoint(self.model_folder, config, processor={})

    def resolve_defaults(self) -> None:
        """Fill in the defaults that depend on the checkpoint."""
        depth = self.checkpoint.config.num_layers
        if self.lr is None:
            self.lr = 1e-5 if self.tune == "full" else 1e-4
        if any(layer >= depth for layer in self.lora_layers):
            api.fail(f"--lora-layers go from 0 to {depth - 1}")


# -------------------------------------------------------------------------------------------- model
# A ViT encodes an image's patches. A Q-Former compresses them into 32 vectors, which replace 32
# token embeddings of the ChatGLM-6B decoder. `width` means the hidden size.


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    """Unmasked attention for the ViT and the Q-Former. All tensors are (images, tokens, width)."""
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in (q, k, v))
    attn_out = F.scaled_dot_product_attention(q, k, v)  # (images, heads, tokens, head_dim)
    return attn_out.transpose(1, 2).flatten(2)


class Layer(common.Group):
    """The base class for the layers of the ViT, the Q-Former and the decoder."""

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
        inner = F.gelu(api.linear(self.mlp.dense_h_to_4h, x), approximate=approximate)
        return api.linear(self.mlp.dense_4h_to_h, inner)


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
        self.crosses = crosses  # whether this layer cross-attends to the image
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
    """Apply GLM's 2-D RoPE: each half of a head is rotated by one of a token's two position ids."""
    a, b = x.unflatten(-1, (2, 2, -1)).unbind(-2)  # each (tokens, heads, 2, head_dim / 4)
    cos, sin = angles.cos(), angles.sin()
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-2)
    return rotated.flatten(-3).to(x.dtype)


class GLMLayer(Layer):
    """A post-norm layer as in DeepNet: the residual is the normalised input times `gain`."""

    def masked_attention(self, x: Tensor, angles: Tensor, tree: Tree) -> Tensor:
        # Unlike in the ViT and the Q-Former, each head's query, key and value are stored together.
        fused = api.linear(self.attention.query_key_value, x).view(len(x), self.heads, 3, -1)
        q, k, v = fused.unbind(2)  # each (tokens, heads, head_dim)
        attn_out = tree.attend(self, rotate(q, angles), rotate(k, angles), v)
        return api.linear(self.attention.dense, attn_out.flatten(1))

    def forward(self, x: Tensor, angles: Tensor, gain: float, tree: Tree) -> Tensor:
        x = self.input_layernorm(x)  # (tokens, width)
        x = gain * x + self.masked_attention(x, angles, tree)
        x = self.post_attention_layernorm(x)
        return gain * x + self.feed_forward(x, "tanh")


def image_encoder(config: Any) -> common.Group:
    """Build the ViT, the Q-Former and the projection to the decoder."""
    eva, qformer = config.eva_config, config.qformer_config
    patch_conv = nn.Conv2d(3, eva.hidden_size, eva.patch_size, stride=eva.patch_size)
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
        patch_embedding=common.Group(proj=patch_conv),
        cls=common.Group(ln_vision=nn.LayerNorm(eva.hidden_size, eps=1e-5)),
    )
    return common.Group(
        vit=common.Group(mixins=mixins, transformer=vit),
        qformer=common.Group(transformer=queries),
        glm_proj=nn.Linear(qformer.hidden_size, config.hidden_size),
    )


class Model(api.VLM):
    TOWER = "image_encoder.vit.transformer.layers"
    LAYERS = "transformer.layers"
    EMBEDDINGS = "transformer.word_embeddings"
    UNUSED = r"\.inv_freq$"
    STATISTICS = api.CLIP
    NESTED = True

    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        config, width = self.config, self.config.hidden_size
        self.half_head = width // config.num_attention_heads // 2
        self.transformer = common.Group(
            word_embeddings=nn.Embedding(config.vocab_size, width),
            layers=nn.ModuleList(GLMLayer(config) for _ in range(config.num_layers)),
            final_layernorm=nn.LayerNorm(width, config.layernorm_epsilon),
        )
        self.image_encoder = image_encoder(config)
        self.lm_head = nn.Linear(width, config.vocab_size, bias=False)

    @staticmethod
    def part_of(name: str) -> str:
        """A parameter's part of the model, which decides if it trains and at what learning rate."""
        if not name.startswith(("image_encoder.", "transformer.", "lm_head.")):
            return "added"  # a module of your own, which the checkpoint lacks
        if ".lora_" in name:
            return "vision adapter" if ".vit." in name else "adapter"
        if name.startswith("image_encoder."):
            return "vision" if ".vit." in name else "projector"
        return "language"

    def run(self, layers: nn.ModuleList, x: Tensor, *inputs: Any) -> Tensor:
        """Run the layers of the ViT or the Q-Former, with gradient checkpointing if it is on."""
        for layer in layers:
            if self.opts.grad_checkpointing and torch.is_grad_enabled():
                x = checkpoint(layer, x, *inputs, use_reentrant=False)
            else:
                x = layer(x, *inputs)
        return x

    def encode_images(self, images: list[Tensor]) -> list[Tensor]:
        """Run the ViT, which encodes each image to (1 + patches, width)."""
        mixins = self.image_encoder.vit.mixins
        vit = self.image_encoder.vit.transformer
        x = mixins.patch_embedding.proj(torch.stack(images))
        x = x.flatten(2).mT  # (images, patches, width)
        class_token = vit.word_embeddings.weight.expand(len(x), 1, -1).to(x.dtype)
        x = torch.cat([class_token, x], dim=1) + vit.position_embeddings.weight
        return list(mixins.cls.ln_vision(self.run(vit.layers, x)))

    def project(self, features: Tensor) -> Tensor:
        """Run the Q-Former, which turns each image's patch features into its decoder tokens."""
        patches = features.unflatten(0, (-1, self.config.eva_config.max_sequence_length))
        qformer = self.image_encoder.qformer.transformer
        queries = qformer.word_embeddings.weight.expand(len(patches), -1, -1)
        x = qformer.final_layernorm(self.run(qformer.layers, queries, patches))
        return self.image_encoder.glm_proj(x).flatten(0, 1)  # (images x queries, decoder's width)

    def decoder(self, tree: Tree, x: Tensor, positions: Tensor) -> Tensor:
        """Map the input embeddings to the final hidden states. `positions` is (tokens, 2)."""
        layers = self.transformer.layers
        gain = math.sqrt(2 * len(layers))

        exponents = torch.arange(0, self.half_head, 2, device=x.device) / self.half_head
        inv_freq = (1 / 10000**exponents).half().float()  # the authors' code rounds these to fp16
        angles = positions[:, None, :, None] * inv_freq  # (tokens, 1, 2, head_dim / 4)

        for layer in layers:
            x = tree.run(layer, x, angles, gain)
        return self.transformer.final_layernorm(x)

    def forward(self, pack: Pack, tree: Tree | None = None) -> Tensor:
        """Return a pack's final hidden states. Generation passes its KV cache as `tree`."""
        x = self.transformer.word_embeddings(pack.ids.clamp(min=0))  # image slots are < 0
        if pack.pictures:
            x = pack.fill(x, self.image_features(pack.pictures))
        return self.run_decoder(pack, x, pack.positions.T, tree=tree)

    def is_tied(self, _stored: dict[str, Tensor]) -> bool:
        """The head is always tied to the embeddings, although the checkpoint stores a copy."""
        return True

    def load_init_state(self) -> Any:
        init_state = super().load_init_state()
        adapts_embeddings = any(".lora_embedding_" in name for name in init_state.tensors)
        if adapts_embeddings or init_state.parts_ways(self.EMBEDDINGS, self.HEAD):
            api.fail(
                f"{self.opts.init} changes word_embeddings or lm_head alone, and VisualGLM ties "
                "them; use an adapter of the layers only"
            )
        return init_state

    def peft_name(self, name: str) -> str | None:
        """Only the decoder's LoRA weights are known to load into the authors' model class."""
        return name if name.startswith("transformer.layers.") and ".lora_" in name else None


def load_model(opts: Options) -> Model:
    model = Model.load(opts)
    layer_regex = "|".join(map(str, opts.lora_layers)) if opts.lora_layers else r"\d+"
    lora = peft.LoraConfig(
        r=opts.lora_rank,
        lora_alpha=2 * opts.lora_rank if opts.lora_alpha is None else opts.lora_alpha,
        lora_dropout=opts.lora_dropout,
    )
    model.add_lora(lora, within=rf"transformer\.layers\.({layer_regex})\.")
    if model.adapter:  # peft matches by name suffix, which would also select the ViT and Q-Former
        model.adapter.exclude_modules = r"image_encoder\..*"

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

# The tokenizer turns full-width punctuation into ASCII. The authors restore it beside Chinese text.
NARROWED = re.compile("(?<=[一-鿿])[,!:;?]|[,!:;?](?=[一-鿿])")
WIDE = str.maketrans(",!:;?", "，！：；？")


def without_marker(text: str) -> str:
    """Remove <image>, since the image precedes the chat. At either end, strip whitespace too."""
    before, marker, after = text.partition("<image>")
    if marker and not before.strip():
        return after.lstrip()
    if marker and not after.strip():
        return before.rstrip()
    return before + after


def two_positions(length: int, gmask: int) -> np.ndarray:
    """GLM's 2-D position ids, (2, tokens). The answer fills the blank at [gMASK]'s position.

    tokens  a  b  [gMASK]  <sop>  c  d
    first   0  1  2        2      2  2
    second  0  0  0        1      2  3
    """
    index = np.arange(length)
    first = index.clip(max=gmask)
    return np.stack([first, index - first])


class Prompter(api.Prompter):
    CONTROL = r"</?s>|</?img>|<(unk|pad|sop|eop)>|\[[gs]?MASK\]"
    AUGMENTATIONS = AUGMENTATIONS
    BLENDS_ALPHA = False  # the authors drop the alpha channel

    def load_tokenizer(self) -> None:
        vocab_size = self.config.vocab_size
        self.tokenizer, self.added = vocabulary.load_pieces(
            self.folder / "ice_text.model", self.CONTROL, vocab_size
        )
        self.stops = [self.config.eos_token_id]  # <eop>

    def encode_plain(self, text: str) -> list[int]:
        """SentencePiece would collapse whitespace, so the authors replace it with tokens."""
        text = re.sub(" {2,80}", lambda spaces: f"<|blank_{len(spaces[0])}|>", text)
        text = text.replace("\n", "<n>").replace("\t", "<|tab|>")
        return self.tokenizer.encode(text)

    def decode(self, ids: list[int]) -> str:
        def plain(ids: list[int]) -> str:
            text = vocabulary.text_of(self.tokenizer, ids)
            text = re.sub(r"<\|blank_(\d\d?)\|>", lambda blank: " " * int(blank[1]), text)
            return text.replace("<n>", "\n").replace("<|tab|>", "\t")

        return self.added.decode(ids, plain)

    def shown(self, ids: list[int]) -> str:
        return NARROWED.sub(lambda mark: mark[0].translate(WIDE), super().shown(ids))

    def grid(self, _width: int, _height: int) -> Grid:
        return Grid(1, 1, tokens=self.config.image_length)

    def pixels(self, image: Image.Image, _grid: Grid) -> Tensor:
        return common.resize(image, *self.config.eva_config.image_size)

    def row(self, sample: Sample, training: bool = False) -> Row:
        """<img> image </img> chat [gMASK] <sop> answer <eop>, supervised from <sop> on.

        The chat has bidirectional attention, so the earlier answers in it cannot be supervised.
        """
        if len(sample.images) > 1:
            count = len(sample.images)
            raise api.BadRow(f"VisualGLM takes at most one image in a row, not {count}")
        *earlier, last = self.turns(sample)
        chat = ""
        for role, content, _ in earlier:
            if role == "user":
                chat += f"问：{without_marker(content)}\n答："
            else:
                chat += f"{content}\n"

        # Each call of `encode` prepends a space, so split the text exactly where the authors do.
        row = Row(sample)
        if sample.images:
            row.add(self.encode("<img>"))
            row.add_picture(self.picture(sample.images[0], training))
            chat = "</img>" + chat
        row.add(self.encode(chat))

        # The prompt is bidirectional (a prefix LM), so rows can share only a whole, equal prompt.
        gmask = len(row.ids)
        row.add([self.config.gmask_token_id])
        row.prefix_lm_length = len(row.ids)
        row.add([self.config.bos_token_id], last.loss)  # <sop>
        row.prompt_length = len(row.ids)
        row.add(self.encode(last.content) + self.stops, last.loss)

        row.positions = two_positions(len(row.ids), gmask)
        return row.checked(self.opts.max_length)

    def training_rows(self, samples: list[Sample]) -> list[Sample]:
        """Only a row's last answer is supervised, so make one row for each answer in a chat."""
        expanded = []
        for sample in samples:
            for end, turn in enumerate(sample.turns[:-1], 1):
                if turn.role == "assistant" and turn.loss:
                    expanded.append(replace(sample, turns=sample.turns[:end]))
            expanded.append(sample)
        return expanded

    def save(self, folder: Path) -> None:
        """Write nothing, because the pretrained checkpoint has no processor files."""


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


def annealing_schedule(step: int, steps: int, warmup: float) -> float:
    """MindFormers' AnnealingLR schedule, as a fraction of the peak learning rate."""
    warmup_steps = max(1, round(warmup * steps))
    if step < 100:  # capped at 5% for the first 100 steps, after which it jumps
        return min(0.05, step / warmup_steps)
    if step <= warmup_steps:
        return step / warmup_steps
    return 0.1 + 0.45 * (1 + math.cos(math.pi * (step - warmup_steps) / steps))  # towards 10%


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
    adamw = partial(torch.optim.AdamW, betas=(0.9, 0.95))
    optimizer = adamw(groups, weight_decay=opts.weight_decay, fused=device.type != "mps")
    gradients = common.flat_gradients(parameters)

    # The run folder. With --resume, this restores the weights, the optimizer and the step.
    run = api.Run(opts, data, model, prompter, optimizer, scaler, evaluate)
    run.cache_features()
    run.evaluate()  # the baseline

    for step, batch in run.batches():
        common.seed(opts.seed, step, ranks.rank())

        # Set this step's learning rate.
        schedule = annealing_schedule if opts.schedule == "annealing" else common.cosine_schedule
        lr_scale = schedule(step, run.steps, opts.warmup)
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


def export(model: Model, prompter: Prompter, folder: Path) -> Any:
    from vltune.modes import exporting  # only this mode needs it

    exporting.write_merged(model, folder)
    exporting.write_generation_config(folder, prompter)
    if not model.opts.system:
        return exporting.Card()
    limit = (
        "The authors' chat() does not accept the system prompt that this model was trained with. "
        "Build the prompt yourself, with the system prompt as a line before the first question."
    )
    return exporting.Card(limits=[limit])


# --------------------------------------------------------------------------------------------- main

# The other modes and the recipes use these parts of the script.
SCRIPT = api.Script(Options, Model, Prompter, load_model, token_losses, evaluate, export=export)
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
