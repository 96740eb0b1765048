"""Fine-tune InternLM-XComposer2, whose decoder is written out here under its checkpoint's own tensor names.

python train_xcomposer.py --data train.json --val-fraction 0.05
torchrun --nproc-per-node 8 train_xcomposer.py --data train.json --tune plora --train-projector
python train_xcomposer.py --data train.json --caption-loss 0.01 --vision-cross --pad-square
python train_xcomposer.py --mode eval --init runs/xcomposer --data test.json --out runs/test
python train_xcomposer.py --mode ask --init runs/xcomposer --image photo.jpg --prompt "What is this?"
python train_xcomposer.py --mode export --init runs/xcomposer --out merged
"""

import math
import re
from collections.abc import Callable, Sequence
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
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.checkpoint import checkpoint

import common
from common import Count, Fraction, Pack, Picture, Row, Sample

# -------------------------------------------------------------------------------------------------------------- options


@dataclass
class Options(common.Options):
    """The defaults are the authors' recipe. Paths, devices, logging and sampling are in common.Options."""

    model: str = "internlm/internlm-xcomposer2-vl-7b"  # hub id or folder, as released
    out: str = "runs/xcomposer"  # the run folder
    prompt: str = "Describe this image."  # the question for caption rows and for --mode ask
    image_size: Count | None = None  # by default the checkpoint's; any other interpolates the position grid
    pad_square: bool = False  # pad images to a square with black, and do not stretch them
    max_length: Count = 4096  # longer rows are skipped
    tune: Literal["lora", "plora", "full", "frozen"] = "lora"  # plora is the image-token adapters and the head
    train_vision: bool = False  # unfreeze the tower
    train_projector: bool = False  # unfreeze the MLP between tower and language model
    caption_loss: float = 0.0  # weight of ImageGuard's contrastive loss between an image and its row's caption
    caption_pool: Literal["mean", "eot"] = "mean"  # a caption's vector: its mean embedding, or that of its largest id
    vision_cross: bool = False  # add ImageGuard's gated text-to-image attention to every layer
    lora_rank: Count = 64  # width of the adapters
    lora_alpha: float | None = None  # adapters are scaled by alpha / rank; by default the rank
    lora_dropout: Fraction = 0.05  # on the adapters' input, Partial-LoRA's too
    lora_targets: list[str] = field(default_factory=lambda: ["wqkv", "wo", "w1", "w2", "w3"])  # layer names
    lora_bias: Literal["none", "lora_only", "all"] = "none"  # biases to train too; all includes the tower's
    quantize: Literal["4bit", "8bit"] | None = None  # QLoRA: store the frozen language model in fewer bits
    epochs: Count = 1  # passes over the data
    max_steps: Count | None = None  # or this many steps, cycling the data
    batch_size: Count = 8  # rows per device per micro-step; memory is bounded by --pack-tokens
    grad_accum: Count = 1  # micro-steps in a step
    lr: float | None = None  # peak rate; by default 5e-5, or 1e-5 for --tune full
    vision_lr: float | None = None  # by default --lr
    projector_lr: float | None = None  # by default --lr
    schedule: Literal["cosine"] = "cosine"  # the rate after the warm-up
    warmup: Fraction = 0.01  # share of the steps
    weight_decay: float = 0.1  # on matrices only
    grad_clip: float = 1.0  # largest gradient norm; 0 for no limit

    recalled = ("model", "revision", "prompt", "image_size", "pad_square", "max_length", "tune", "train_vision",
                "train_projector", "caption_loss", "caption_pool", "vision_cross", "quantize")  # fmt: skip

    def trains(self, name: str) -> bool:
        """Whether the tensor of this name trains."""
        parts = {"vision": self.train_vision, "projector": self.train_projector, "added": True}
        parts |= {"language": self.tune == "full", "adapter": self.tune == "lora"}
        biases = {"none": (), "lora_only": (".base_layer.bias",), "all": (".bias",)}[self.lora_bias]
        return (
            parts[part_of(name)]
            or (self.tune == "plora" and (".Plora_" in name or name == "output.weight"))
            or (self.caption_loss > 0 and name.startswith(("vision_proj.", "model.tok_embeddings.")))
            or (self.tune == "lora" and name.endswith(biases))
        )

    @property
    def frozen_tower(self) -> bool:
        """If anything in the tower trains, its biases do. So one of them answers for it, and for the projector."""
        return not self.trains(f"{TOWER}.pre_layrnorm.bias")

    @property
    def frozen_projector(self) -> bool:
        return not self.trains("vision_proj.0.bias")


# ---------------------------------------------------------------------------------------------------------------- model

TOWER = "vit.vision_tower.vision_model"


def partial_lora(linear: Callable[..., Any], inputs: int, outputs: int, config: Any, bias: bool = False) -> nn.Module:
    """A linear layer that carries a low-rank pair for image tokens, which `project` applies."""
    layer = linear(inputs, outputs, bias=bias)
    layer.Plora_A = nn.Linear(inputs, config.plora_rank, bias=False)
    layer.Plora_B = nn.Linear(config.plora_rank, outputs, bias=False)
    layer.plora_dropout = nn.Dropout(config.plora_dropout)
    return layer


def project(layer: Any, x: Tensor, image: Tensor | None) -> Tensor:
    own = getattr(layer, "base_layer", layer)  # under peft's wrapper
    return layer(x) if image is None else layer(x) + own.Plora_B(own.Plora_A(own.plora_dropout(x)) * image)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """From (heads, tokens, size) to (tokens, width). The fast kernels for a mask need as many key heads as queries."""
    k, v = (part.repeat_interleave(len(q) // len(part), 0) for part in (k, v))
    return F.scaled_dot_product_attention(q[None], k[None], v[None], mask)[0].transpose(0, 1).flatten(1)


class Attention(nn.Module):
    def __init__(self, config: Any, linear: Callable[..., Any]) -> None:
        super().__init__()
        width, self.groups = config.hidden_size, config.num_key_value_heads
        self.size = width // config.num_attention_heads
        self.wqkv = partial_lora(linear, width, width + 2 * self.groups * self.size, config, config.bias)
        self.wo = partial_lora(linear, width, width, config, config.bias)

    def forward(self, x: Tensor, image: Tensor | None, angles: Tensor, mask: Tensor, past: Any) -> Tensor:
        fused = project(self.wqkv, x, image).view(len(x), self.groups, -1, self.size)  # a group: queries, key, value
        q, k, v = (part.transpose(0, 1) for part in (fused[:, :, :-2].flatten(1, 2), fused[:, :, -2], fused[:, :, -1]))
        q, k = rotate(q, angles), rotate(k, angles)  # (heads, tokens, size)
        if past is not None:  # the KV cache: a dict with an entry for each layer
            keys, values = past.get(self, (k[:, :0], v[:, :0]))
            k, v = past[self] = torch.cat([keys, k], 1), torch.cat([values, v], 1)
        return project(self.wo, attend(q, k, v, mask), image)


class VisionCross(nn.Module):
    """Text attends to the image tokens before it, through a gate that starts closed."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.alpha_attn = nn.Parameter(torch.zeros(()))
        for layer in (self.wq, self.wk, self.wv, self.wo):
            nn.init.normal_(layer.weight, std=0.02)

    def split(self, x: Tensor) -> Tensor:
        return x.view(len(x), self.heads, -1).transpose(0, 1)

    def forward(self, x: Tensor, image: Tensor | None, mask: Tensor, past: Any) -> Tensor:
        past = {} if past is None else past
        if image is not None:
            past[self] = self.split(self.wk(x)), self.split(self.wv(x)), image.T  # generated tokens read these too
        if self not in past:
            return x
        k, v, images = past[self]
        sees = mask[:, : images.shape[1]] & images
        blind = ~sees.any(1, keepdim=True)  # text before the image: in the original, masking all gives a plain mean
        change = self.alpha_attn * self.wo(attend(self.split(self.wq(x) * ~blind), k, v, sees | (blind & images)))
        return x + (change if image is None else change * ~image)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float()).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, config: Any, linear: Callable[..., Any]) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        sizes = {"w1": (width, inner), "w3": (width, inner), "w2": (inner, width)}  # gate, up, down
        self.attention = Attention(config, linear)
        self.feed_forward = nn.ModuleDict({name: partial_lora(linear, *size, config) for name, size in sizes.items()})
        self.attention_norm, self.ffn_norm = RMSNorm(width, config.rms_norm_eps), RMSNorm(width, config.rms_norm_eps)
        self.vision_crossattn = VisionCross(config) if config.stored_cross else None

    def forward(self, x: Tensor, image: Tensor | None, angles: Tensor, mask: Tensor, past: Any) -> Tensor:
        h, mlp = self.attention_norm(x), self.feed_forward
        h = self.vision_crossattn(h, image, mask, past) if self.vision_crossattn else h
        x = x + self.attention(h, image, angles, mask, past)
        h = self.ffn_norm(x)
        return x + project(mlp["w2"], F.silu(project(mlp["w1"], h, image)) * project(mlp["w3"], h, image), image)


class XComposer(nn.Module):
    def __init__(self, config: Any, linear: Callable[..., Any] = nn.Linear) -> None:
        super().__init__()
        width, clip = config.hidden_size, transformers.CLIPVisionModel(config.tower)
        clip.post_layernorm = nn.Identity()  # unused
        self.vit = nn.ModuleDict({"vision_tower": nn.ModuleDict({"vision_model": clip})})
        self.vision_proj = nn.Sequential(nn.Linear(config.tower.hidden_size, width), nn.GELU(), nn.Linear(width, width))
        self.model: Any = nn.ModuleDict({"tok_embeddings": nn.Embedding(config.vocab_size, width)})
        self.model.layers = nn.ModuleList(Layer(config, linear) for _ in range(config.num_hidden_layers))
        self.model.norm = RMSNorm(width, config.rms_norm_eps)
        self.output = nn.Linear(width, config.vocab_size, bias=False)
        self.size, self.theta, self.checkpointing = width // config.num_attention_heads, config.rope_theta, False

    def decoder(self, x: Tensor, image: Tensor | None, positions: Tensor, mask: Tensor, past: Any) -> Tensor:
        """`image` is (tokens, 1), true in image slots. It is an input of each layer, so a recomputed one has it too."""
        angles = positions.T / self.theta ** (torch.arange(0, self.size, 2, device=x.device) / self.size)
        for layer in self.model.layers:
            again, inputs = self.checkpointing and torch.is_grad_enabled(), (x, image, angles, mask, past)
            x = checkpoint(layer, *inputs, use_reentrant=False) if again else layer(*inputs)
        return self.model.norm(x)


def load_config(opts: Options, shapes: dict[str, Any] | None = None) -> Any:
    """The release's config, and from its tensors' shapes the sizes that the config leaves out."""
    folder = common.model_folder(opts.model, opts.revision)
    raw = common.read_mapping(folder / "config.json")
    if "xcomposer2" not in str(raw.get("architectures", raw.get("model_type"))).lower():
        common.fail(f"{opts.model} is a {raw.get('model_type')} model, not XComposer2; use the script of its family")
    defaults = {"bias": False, "num_key_value_heads": raw["num_attention_heads"], "rope_theta": 1e4}
    config = SimpleNamespace(**defaults | raw)
    opts.image_size = opts.image_size or config.img_size
    opts.pad_square |= raw.get("pad_square", False)  # an export records it
    if opts.mode != "check" or any(folder.glob("*.bin")):  # a check downloads no weights
        files = common.weight_files(common.model_folder(opts.model, opts.revision, weights=True))
        shapes = {name: tensor.shape for name, tensor in common.read_tensors(*files).items()}
    config.tower = transformers.CLIPVisionConfig(patch_size=14)
    if shapes:
        names = [f"{TOWER}.{name}.weight" for name in ("embeddings.patch_embedding", "embeddings.position_embedding")]
        names += [f"{TOWER}.encoder.layers.0.mlp.fc1.weight", "model.layers.0.attention.wo.Plora_A.weight"]
        common.require_match(opts.model, set(names) - shapes.keys(), [], [])
        (width, _, patch, _), (positions, _), (inner, _), (config.plora_rank, _) = (shapes[name] for name in names)
        layers = sum(name.startswith(TOWER) and name.endswith("fc1.weight") for name in shapes)
        sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "patch_size": patch}
        sizes |= {"image_size": math.isqrt(positions) * patch, "num_attention_heads": 16}  # as CLIP ViT-L has
        config.tower = transformers.CLIPVisionConfig(**sizes)
        config.stored_cross, config.plora_dropout = any("vision_crossattn" in n for n in shapes), opts.lora_dropout
    return config


def resize_positions(tower: Any, size: int) -> None:
    """The authors' resize_pos: the grid is interpolated, and the class token's row is kept."""
    embeddings, side = tower.embeddings, size // tower.config.patch_size
    table = embeddings.position_embedding.weight.data
    if side**2 + 1 != len(table):
        grid = table[1:].float().T.unflatten(1, (math.isqrt(len(table)), -1))  # (width, side, side)
        grid = F.interpolate(grid[None], (side, side), mode="bicubic", align_corners=False)[0]
        embeddings.position_embedding.weight.data = torch.cat([table[:1], grid.flatten(1).T.to(table.dtype)])
    embeddings.image_size, embeddings.position_ids = size, torch.arange(side**2 + 1, device=table.device)[None]


def part_of(name: str) -> str:
    if ".lora_" in name:
        return "adapter"
    if "vision_crossattn" in name or name == "logit_scale":
        return "added"
    return {"vit": "vision", "vision_proj": "projector"}.get(name.partition(".")[0], "language")


def load_model(opts: Options) -> tuple[Any, dict[str, nn.Parameter], Any]:
    """The model; the weights that train or have trained, in fp32; and the config of its adapter, if it has one."""
    learnt, adapter = common.read_run(opts.init, lora_dropout=opts.lora_dropout)
    folder = common.model_folder(opts.model, opts.revision, weights=True)
    dtype = common.DTYPES.get(opts.dtype, "auto")
    quantize = opts.quantize if opts.mode != "export" else None  # adapters merge into the unquantised weights
    if quantize and opts.tune == "full":
        common.fail("quantised weights cannot train; give --quantize none, or use --tune lora")
    config = load_config(opts)
    with torch.device("meta"):
        model: Any = XComposer(config, common.linear_class(quantize))
    common.load_shards(model, folder, opts, dtype, spare=r"\.post_layernorm\.|\.position_ids$|\.inv_freq$")
    model.is_loaded_in_4bit, model.is_loaded_in_8bit = quantize == "4bit", quantize == "8bit"  # for peft
    resize_positions(model.get_submodule(TOWER), opts.image_size or 0)
    opts.vision_cross |= config.stored_cross or any("vision_crossattn" in name for name in learnt)
    if opts.vision_cross and not config.stored_cross:
        for layer in model.model.layers:
            layer.vision_crossattn = VisionCross(config).to(opts.device)
    if opts.caption_loss or "logit_scale" in learnt:
        model.logit_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07), device=opts.device))

    if not adapter and opts.tune == "lora" and opts.mode == "train":
        adapter = peft.LoraConfig(
            r=opts.lora_rank,
            lora_alpha=opts.lora_rank if opts.lora_alpha is None else opts.lora_alpha,
            lora_dropout=opts.lora_dropout,
            target_modules=common.match_layers(model, r"model\.layers\.\d+\.(?!vision_cross)", opts.lora_targets),
        )
    if adapter:
        peft.inject_adapter_in_model(adapter, model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(opts.mode == "train" and opts.trains(name))
    tuned = common.restore(model, learnt, opts.init)

    if opts.grad_checkpointing:
        model.checkpointing = True
        model.get_submodule(TOWER).activation_checkpointing_enable()
    if opts.compile:
        for layer in model.model.layers:
            layer.compile(dynamic=True)
    return model.eval(), tuned, adapter


# ---------------------------------------------------------------------------------------------------- prompt and labels

START, END = "[UNUSED_TOKEN_146]", "[UNUSED_TOKEN_145]"  # of a turn


class Prompter:
    """Turns samples into rows, in the loading processes, and tokens back into text."""

    def __init__(self, opts: Options, config: Any) -> None:
        self.opts, self.cache, self.size = opts, common.FeatureCache(), opts.image_size or 0
        self.tokenizer = common.sentence_pieces(common.model_folder(opts.model, opts.revision) / "tokenizer.model")
        self.special = {name: self.tokenizer.piece_to_id(name) for name in (START, END)}
        self.stops = [self.special[END], self.tokenizer.eos_id()]
        self.patch_size = config.tower.patch_size
        if self.size % self.patch_size:
            common.fail(f"--image-size must be a multiple of the patch size, {self.patch_size}")

    def encode(self, text: str) -> list[int]:
        """A turn's start or end that is typed in the text is encoded in two halves, and so stays text."""
        pieces = re.split(r"(?<=\[UNUSED_TOKEN_14[56])(?=\])", text)
        return [i for piece in pieces for i in self.tokenizer.encode(piece)]

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode([i for i in ids if i < self.tokenizer.vocab_size()])

    def picture(self, path: str) -> Picture:
        key, tokens = self.cache.key(path), (self.size // self.patch_size) ** 2
        if (features := self.cache.get(key)) is not None:
            return Picture(key, tokens, None, features)
        image = common.open_image(path)
        if self.opts.pad_square:
            image.thumbnail((8192, 8192))  # or a long strip would become a huge square
            square = Image.new("RGB", (max(image.size),) * 2)
            square.paste(image, ((square.width - image.width) // 2, (square.height - image.height) // 2))
            image = square
        return Picture(key, tokens, common.resize(image, self.size, self.size), None)

    def row(self, sample: Sample) -> Row:
        row, paths, trunk = Row(sample), iter(sample.images), 0
        row.add([self.tokenizer.bos_id()])
        for turn, (role, content, loss) in enumerate(sample.turns, 1):
            row.add([self.special[START]])
            if role == "assistant":
                row.add(self.encode("assistant\n"))
                row.prompt_length = len(row.ids)
                row.add([*self.encode(content.strip()), self.special[END]], supervised=loss)
            else:
                first, *rest = content.strip().split("<image>") if role == "user" else [content.strip()]
                row.add(self.encode(f"{role}\n{first}"))
                for piece in rest:
                    row.add_picture(self.picture(next(paths)))
                    trunk = len(row.ids)
                    row.add(self.encode(piece))
                row.add([self.special[END]])
            last = turn == len(sample.turns)  # the authors supervise only the last newline, and the end of text
            row.add(self.encode("\n") + [self.tokenizer.eos_id()] * last, supervised=last and loss)
        if self.opts.vision_cross:  # text before an image depends on it, so rows must agree up to their last image
            row.kind = (sample.images, row.ids[:trunk]) if self.opts.share_prefix else object()  # or stay alone
        return row.checked(self.opts.max_length)

    def batch(self, samples: list[Sample], training: bool) -> common.Batch:
        return common.collate(samples, self.row, self.opts, training)


# ----------------------------------------------------------------------------------------------------------------- loss

LOSS_CHUNK = 1024  # supervised tokens whose logits exist at one time


def encode_images(model: Any, prompter: Prompter, images: list[Any]) -> Tensor:
    """Run the tower on images of bytes, and the projector too unless it trains."""
    opts = prompter.opts
    pixels = torch.stack([image.to(opts.device, non_blocking=True) for image in images])
    pixels = common.standardise(pixels, common.CLIP_MEAN, common.CLIP_STD)
    patches = model.get_submodule(TOWER)(pixels).last_hidden_state[:, 1:]  # (images, patches, width)
    return (model.vision_proj(patches) if opts.frozen_projector else patches).to(common.DTYPES[opts.dtype])


def image_features(model: Any, prompter: Prompter, pictures: list[Picture]) -> Tensor:
    """The vectors that fill the pictures' slots, (images, slots, width)."""
    opts, encode = prompter.opts, partial(encode_images, model, prompter)
    if opts.frozen_tower:
        features = torch.stack(prompter.cache.features(pictures, encode, opts.device))
    else:
        features = encode([picture.pixels for picture in pictures])
    return features if opts.frozen_projector else model.vision_proj(features)


def hidden_states(model: Any, prompter: Prompter, pack: Pack, past: Any = None) -> Tensor:
    embeddings, image = model.model.tok_embeddings(pack.ids.clamp(min=0)), None  # (tokens, width)
    if pack.pictures:
        embeddings = pack.fill(embeddings, image_features(model, prompter, pack.pictures).flatten(0, 1))
        image = pack.ids[:, None] < 0
    return model.decoder(embeddings, image, pack.positions, pack.mask(), past)


def caption_batches(opts: Options, rows: list[Row], size: int) -> list[list[Row]]:
    rows = [row for row in rows if opts.caption_loss and len(row.pictures) == 1]
    return [rows[i : i + size] for i in range(0, len(rows), size)]


def caption_loss(model: Any, prompter: Prompter, rows: list[Row]) -> Tensor:
    """ImageGuard's contrast of pooled image tokens with pooled caption embeddings. Neither passes the decoder."""
    opts, texts = prompter.opts, []
    images = [image_features(model, prompter, row.pictures)[0, 1:].float().mean(0) for row in rows]  # it skips a patch
    for row, image in zip(rows, images, strict=True):
        ids = prompter.encode(row.sample.caption)
        ids = sorted(ids)[-1:] if opts.caption_pool == "eot" else ids
        pooled = torch.tensor(ids).to(opts.device, non_blocking=True)
        texts.append(model.model.tok_embeddings(pooled).float().mean(0) if ids else image.detach())
    logits = model.logit_scale * F.normalize(torch.stack(images)) @ F.normalize(torch.stack(texts)).T  # scale not exp()
    targets = torch.arange(len(rows), device=logits.device)
    return (F.cross_entropy(logits.float(), targets) + F.cross_entropy(logits.float().T, targets)) / 2


def token_losses(model: Any, prompter: Prompter, pack: Pack) -> Tensor:
    """The loss of each supervised token. No other position gets logits, and many get them a chunk at a time."""

    def loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model.output(hidden).float(), targets, reduction="none")

    hidden = hidden_states(model, prompter, pack).index_select(0, pack.sources)  # (supervised, width)
    if len(hidden) <= LOSS_CHUNK:
        return loss(hidden, pack.targets)
    chunks = zip(hidden.split(LOSS_CHUNK), pack.targets.split(LOSS_CHUNK), strict=True)
    return torch.cat([checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks])


# ----------------------------------------------------------------------------------------------------------- evaluation


def generate(model: Any, prompter: Prompter, pack: Pack) -> list[list[int]]:
    """Answer all of a pack's rows at once: each round adds one token to every branch of the tree."""
    opts, past = prompter.opts, dict[Any, Any]()
    hidden = hidden_states(model, prompter, pack, past)[pack.last]  # (rows, width)
    mask, positions = pack.mask()[pack.last], pack.positions[:, pack.last]
    itself = torch.eye(len(hidden), dtype=torch.bool, device=hidden.device)
    answers = common.Answers(len(hidden), prompter.stops, opts.max_new_tokens)
    while answers.add(tokens := common.pick_tokens(model.output(hidden), opts)):
        mask, positions = torch.cat([mask, itself], 1), positions + 1
        hidden = model.decoder(model.model.tok_embeddings(tokens), None, positions, mask, past)
    return answers.ids


def answer(model: Any, prompter: Prompter, pack: Pack) -> list[str]:
    with common.inference(prompter.opts):
        answers = generate(model, prompter, pack.to(prompter.opts.device))
    return [prompter.decode(ids).strip() for ids in answers]


def evaluate(model: Any, prompter: Prompter, samples: list[Sample], log: common.RunLog, step: int | None) -> Any:
    opts, results, skipped, contrasts = prompter.opts, [], [], []
    model.eval()
    for batch in common.eval_batches(samples, prompter.batch, opts):
        answers: dict[Any, str] = {}
        for pack in batch.prompts:
            answers |= zip([sample.question for sample in pack.samples], answer(model, prompter, pack), strict=True)
        for pack in batch.packs:
            with common.inference(opts):
                results += common.results(pack, token_losses(model, prompter, pack.to(opts.device)), answers)
        for rows in caption_batches(opts, batch.rows, opts.eval_batch_size):
            with common.inference(opts):
                contrasts.append(caption_loss(model, prompter, rows).item())
        skipped += batch.skipped
    contrasts = [value for share in common.gather(contrasts) for value in share]
    more = {"loss_caption": sum(contrasts) / len(contrasts)} if contrasts else {}
    return log.evaluation(step, results, skipped, **more)


# ------------------------------------------------------------------------------------------------------------- training


def open_cache(model: Any, prompter: Prompter) -> None:
    """Name all that `encode_images` depends on, besides the image."""
    opts = prompter.opts
    if opts.frozen_tower:
        frozen = [*model.vit.parameters(), *(model.vision_proj.parameters() if opts.frozen_projector else ())]
        prompter.cache.open(opts, frozen, opts.image_size, opts.pad_square)


def train(opts: Options, prompter: Prompter, data: list[Sample], val: list[Sample], log: common.RunLog) -> None:
    rows = opts.batch_size * opts.grad_accum * common.world_size()  # in one step
    steps = opts.max_steps or opts.epochs * math.ceil(len(data) / rows)
    state = common.open_run(opts, data, rows)
    model, tuned, adapter = load_model(opts)
    device, dtype = torch.device(opts.device), common.DTYPES[opts.dtype]

    groups = common.parameter_groups(model, part_of, opts.lr, vision=opts.vision_lr, projector=opts.projector_lr)
    parameters = [parameter for group in groups for parameter in group["params"]]
    sharded = opts.tune == "full" and common.world_size() > 1  # each rank keeps its share of Adam's moments
    adamw: Any = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW) if sharded else torch.optim.AdamW
    optimizer = adamw(groups, betas=(0.9, 0.95), weight_decay=opts.weight_decay, fused=device.type in ("cuda", "cpu"))
    scaler = torch.amp.GradScaler(device.type, enabled=opts.dtype == "fp16")  # does nothing unless fp16
    step = state.get("step", 0)
    if step:
        common.restore(model, state.pop("weights"), opts.out)
        common.load_moments(optimizer, state.pop("optimizer"))
        scaler.load_state_dict(state["scaler"])
    gradients = common.flat_gradients(parameters)
    open_cache(model, prompter)
    if opts.caption_loss and opts.batch_size == 1:
        common.say("warning: the caption loss contrasts the rows of a micro-step, so at --batch-size 1 it is zero")
    if opts.caption_loss and not any(sample.caption for sample in data):
        common.say("warning: no row has a `caption`, so the caption loss only contrasts each image with itself")

    def save() -> None:
        progress = {"step": step, "optimizer": common.gather_moments(optimizer), "scaler": scaler.state_dict()}
        if common.rank() == 0:
            common.save_run(opts, tuned, adapter, progress)

    log.start(state["config"], step, steps, len(data))
    stop = common.StopSignal()
    for batch in common.train_batches(data, prompter.batch, opts, rows, range(step, steps)):
        if val and (step == 0 or common.every(step, opts.eval_every)):
            evaluate(model, prompter, val, log, step)
        model.train()
        model.vit.train(not opts.frozen_tower)
        common.seed(opts.seed, step, common.rank())
        share = common.cosine_schedule(step, steps, opts.warmup)
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * share

        # Dividing by the supervised tokens of the whole step, on all ranks, makes any split of its rows equivalent.
        supervised = log.count(batch)
        total = scaler.scale(torch.zeros((), device=device))  # also starts the scaler on a rank that has no rows
        for pack in batch.packs:
            # Autocast's cache would hand a weight that it cast without gradient to a later use that needs one.
            with torch.autocast(device.type, dtype, enabled=opts.dtype != "fp32", cache_enabled=False):
                loss = token_losses(model, prompter, pack.to(device)).sum() / supervised
            if loss.requires_grad:  # rows without images do not reach a tower or projector that trains alone
                scaler.scale(loss).backward()
            total += loss.detach()
        micro_steps, contrast = caption_batches(opts, batch.rows, opts.batch_size), torch.zeros_like(total)
        everywhere = sum(common.gather(len(micro_steps)))
        for some in micro_steps:
            with torch.autocast(device.type, dtype, enabled=opts.dtype != "fp32", cache_enabled=False):
                loss = caption_loss(model, prompter, some) / everywhere
            scaler.scale(opts.caption_loss * loss).backward()
            contrast += loss.detach()

        common.all_reduce(gradients)
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(parameters, opts.grad_clip or math.inf)
        losses = common.all_reduce(torch.stack([total + opts.caption_loss * contrast, contrast]))
        step_loss, step_contrast, grad_norm = torch.cat([losses, norm[None]]).tolist()  # the step's one wait
        if supervised and math.isfinite(step_loss + grad_norm):
            optimizer.step()
        scaler.update()
        gradients.zero_()

        step += 1
        more = {"loss_caption": step_contrast} if opts.caption_loss else {}
        log.step(step, loss=step_loss if supervised else None, **more, lr=(opts.lr or 0) * share, grad_norm=grad_norm)
        if step == steps or stop.requested():
            break
        if common.every(step, opts.save_every):
            save()
    save()
    stop.release(step)
    if val:
        evaluate(model, prompter, val, log, step)
    common.say(f"trained for {step} steps; use the weights with --init {opts.out}")


# ---------------------------------------------------------------------------------------------------------------- modes


def export(opts: Options) -> None:
    model = load_model(opts)[0]
    common.merge_adapters(model)
    tensors = common.named_weights(model)
    added = [name for name in tensors if "vision_crossattn" in name]
    settings = {"img_size": opts.image_size} | ({"pad_square": True} if opts.pad_square else {})
    common.write_release(opts, tensors, added, **settings)


def main(argv: Sequence[str] | None = None) -> None:
    opts = common.parse_options(Options, argv, __doc__)
    if opts.lr is None:
        opts.lr = 1e-5 if opts.tune == "full" else 5e-5
    memory = "--grad-checkpointing, --quantize 4bit, or a lower --image-size, --pack-tokens or --batch-size"
    with common.clear_errors(memory), common.RunLog(opts) as log:
        common.set_up(opts)
        data, val = common.load_data(opts, opts.prompt, log) if opts.mode not in ("ask", "export") else ([], [])
        prompter = Prompter(opts, load_config(opts))
        if opts.mode == "train":
            train(opts, prompter, data, val, log)
        elif opts.mode == "eval":
            evaluate(load_model(opts)[0], prompter, data, log, None)
        elif opts.mode == "ask":
            pack = common.merge_rows([prompter.row(common.question(opts.image, opts.prompt)).prompt()])
            print(answer(load_model(opts)[0], prompter, pack)[0])
        elif opts.mode == "export":
            export(opts)
        else:
            common.check(data, prompter.row, prompter.decode, log)


if __name__ == "__main__":
    main()
