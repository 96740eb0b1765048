"""Fine-tune VisualGLM-6B, which is written out here under its checkpoint's own tensor names.

python train_visualglm.py --data train.json --val-fraction 0.05
torchrun --nproc-per-node 8 train_visualglm.py --data train.json --quantize 4bit
python train_visualglm.py --data train.json --config docs/mindformers.yaml
python train_visualglm.py --mode eval --init runs/visualglm --data test.json --out runs/test
python train_visualglm.py --mode ask --init runs/visualglm --image photo.jpg --prompt "图里有什么？"
python train_visualglm.py --mode export --init runs/visualglm --out merged
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import peft
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.checkpoint import checkpoint

import common
from common import Count, Fraction, Pack, Picture, Row, Sample

# -------------------------------------------------------------------------------------------------------------- options


@dataclass
class Options(common.Options):
    """An ordinary LoRA with the authors' optimiser. Paths, devices, logging and sampling are in common.Options."""

    model: str = "THUDM/visualglm-6b"  # hub id or folder, as released
    out: str = "runs/visualglm"  # the run folder
    prompt: str = "描述这张图片。"  # the question for caption rows and for --mode ask
    max_length: Count = 2048  # longer rows are skipped
    tune: Literal["lora", "full", "frozen"] = "lora"  # how the language model trains
    train_vision: bool = False  # unfreeze the tower
    train_projector: bool = False  # unfreeze the Q-Former and its projection
    lora_rank: Count = 16  # width of the adapters
    lora_alpha: float | None = None  # adapters are scaled by alpha / rank; by default twice the rank
    lora_dropout: Fraction = 0.0  # on the adapters' input
    lora_targets: list[str] = field(default_factory=lambda: ["query_key_value", "dense"])  # layer names
    lora_layers: list[int] = field(default_factory=list)  # the decoder layers to adapt, from 0; by default all
    quantize: Literal["4bit", "8bit"] | None = None  # QLoRA: store the frozen language model in fewer bits
    epochs: Count = 1  # passes over the data
    max_steps: Count | None = None  # or this many steps, cycling the data
    batch_size: Count = 4  # rows per device per micro-step; memory is bounded by --pack-tokens
    grad_accum: Count = 1  # micro-steps in a step
    lr: float | None = None  # peak rate; by default 1e-4, or 1e-5 for --tune full
    vision_lr: float | None = None  # by default --lr
    projector_lr: float | None = None  # by default --lr
    schedule: Literal["cosine", "annealing"] = "cosine"  # annealing is the AnnealingLR of MindFormers
    warmup: Fraction = 0.02  # share of the steps
    weight_decay: float = 0.01  # on matrices only
    grad_clip: float = 0.1  # largest gradient norm; 0 for no limit

    recalled = ("model", "revision", "prompt", "max_length", "tune", "train_vision", "train_projector", "quantize")


# ---------------------------------------------------------------------------------------------------------------- model


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in (q, k, v))  # (images, heads, tokens, size)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class Group(nn.Module):
    """Modules under one name, as the checkpoint nests them."""

    def __init__(self, **modules: nn.Module) -> None:
        super().__init__()
        self._modules.update(modules)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Layer(Group):
    """The weights that the layers of all three transformers have in common."""

    def __init__(self, config: Any, linear: Callable[..., nn.Module] = nn.Linear) -> None:
        width = config.hidden_size
        inner = getattr(config, "inner_hidden_size", None) or 4 * width
        super().__init__(
            input_layernorm=nn.LayerNorm(width, config.layernorm_epsilon),
            attention=Group(query_key_value=linear(width, 3 * width), dense=linear(width, width)),
            post_attention_layernorm=nn.LayerNorm(width, config.layernorm_epsilon),
            mlp=Group(dense_h_to_4h=linear(width, inner), dense_4h_to_h=linear(inner, width)),
        )
        self.heads = config.num_attention_heads

    def self_attention(self, x: Tensor) -> Tensor:
        q, k, v = self.attention.query_key_value(x).chunk(3, -1)
        return self.attention.dense(attend(q, k, v, self.heads))

    def feed_forward(self, x: Tensor, approximate: str = "none") -> Tensor:
        return self.mlp.dense_4h_to_h(F.gelu(self.mlp.dense_h_to_4h(x), approximate=approximate))


class ViTLayer(Layer):
    def forward(self, x: Tensor) -> Tensor:
        x = x + self.self_attention(self.input_layernorm(x))
        return x + self.feed_forward(self.post_attention_layernorm(x))


class QFormerLayer(Layer):
    """A post-norm BERT layer, except that its last norm is stored as the next layer's first."""

    def __init__(self, config: Any, crosses: bool) -> None:
        super().__init__(config)
        width, self.crosses = config.hidden_size, crosses
        if crosses:
            query, key_value = nn.Linear(width, width), nn.Linear(config.cross_attn_hidden_size, 2 * width)
            self.cross_attention = Group(query=query, key_value=key_value, dense=nn.Linear(width, width))
            self.post_cross_attention_layernorm = nn.LayerNorm(width, config.layernorm_epsilon)

    def forward(self, x: Tensor, patches: Tensor) -> Tensor:
        x = self.input_layernorm(x)
        x = self.post_attention_layernorm(x + self.self_attention(x))
        if self.crosses:
            k, v = self.cross_attention.key_value(patches).chunk(2, -1)
            seen = self.cross_attention.dense(attend(self.cross_attention.query(x), k, v, self.heads))
            x = self.post_cross_attention_layernorm(x + seen)
        return x + self.feed_forward(x)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Each half of a head is a rotary embedding of its own, for one of the two positions."""
    a, b = x.unflatten(-1, (2, 2, -1)).unbind(-2)  # each (heads, tokens, 2, size / 4)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -2).flatten(-3).to(x.dtype)


class GLMLayer(Layer):
    def forward(self, x: Tensor, angles: Tensor, mask: Tensor, gain: float, past: Any) -> Tensor:
        x = self.input_layernorm(x)  # (tokens, width). The skip path carries the normalised value, times a gain
        q, k, v = self.attention.query_key_value(x).view(len(x), self.heads, 3, -1).permute(2, 1, 0, 3)
        q, k = rotate(q, angles), rotate(k, angles)  # (heads, tokens, size)
        if past is not None:  # the KV cache: a dict with an entry for each layer
            keys, values = past.get(self, (k[:, :0], v[:, :0]))
            k, v = past[self] = torch.cat([keys, k], 1), torch.cat([values, v], 1)
        seen = F.scaled_dot_product_attention(q[None], k[None], v[None], mask)[0].transpose(0, 1).flatten(1)
        x = self.post_attention_layernorm(gain * x + self.attention.dense(seen))
        return gain * x + self.feed_forward(x, "tanh")


class VisualGLM(Group):
    def __init__(self, config: Any, linear: Callable[..., nn.Module] = nn.Linear) -> None:
        eva, qformer, width = config.eva_config, config.qformer_config, config.hidden_size
        patches = Group(proj=nn.Conv2d(3, eva.hidden_size, eva.patch_size, eva.patch_size))
        vit = Group(
            word_embeddings=nn.Embedding(1, eva.hidden_size),  # the class token
            position_embeddings=nn.Embedding(eva.max_sequence_length, eva.hidden_size),
            layers=nn.ModuleList(ViTLayer(eva) for _ in range(eva.num_layers)),
        )
        queries = Group(
            word_embeddings=nn.Embedding(config.image_length, qformer.hidden_size),
            layers=nn.ModuleList(QFormerLayer(qformer, crosses) for crosses in qformer.is_decoder),
            final_layernorm=nn.LayerNorm(qformer.hidden_size, qformer.layernorm_epsilon),
        )
        mixins = Group(patch_embedding=patches, cls=Group(ln_vision=nn.LayerNorm(eva.hidden_size, 1e-5)))
        super().__init__(
            transformer=Group(
                word_embeddings=nn.Embedding(config.vocab_size, width),
                layers=nn.ModuleList(GLMLayer(config, linear) for _ in range(config.num_layers)),
                final_layernorm=nn.LayerNorm(width, config.layernorm_epsilon),
            ),
            image_encoder=Group(
                vit=Group(mixins=mixins, transformer=vit),
                qformer=Group(transformer=queries),
                glm_proj=nn.Linear(qformer.hidden_size, width),
            ),
        )
        self.half_head, self.checkpointing = width // config.num_attention_heads // 2, False

    def run(self, layers: nn.ModuleList, x: Tensor, *inputs: Any) -> Tensor:
        for layer in layers:
            again = self.checkpointing and torch.is_grad_enabled()
            x = checkpoint(layer, x, *inputs, use_reentrant=False) if again else layer(x, *inputs)
        return x

    def tower(self, pixels: Tensor) -> Tensor:
        mixins, vit = self.image_encoder.vit.mixins, self.image_encoder.vit.transformer
        x = mixins.patch_embedding.proj(pixels).flatten(2).transpose(1, 2)  # (images, patches, width)
        x = torch.cat([vit.word_embeddings.weight.expand(len(x), 1, -1).to(x.dtype), x], 1)
        return mixins.cls.ln_vision(self.run(vit.layers, x + vit.position_embeddings.weight))

    def projector(self, patches: Tensor) -> Tensor:
        qformer = self.image_encoder.qformer.transformer
        x = self.run(qformer.layers, qformer.word_embeddings.weight.expand(len(patches), -1, -1), patches)
        return self.image_encoder.glm_proj(qformer.final_layernorm(x))  # (images, queries, text width)

    def decoder(self, x: Tensor, positions: Tensor, mask: Tensor, past: Any) -> Tensor:
        exponents = torch.arange(0, self.half_head, 2, device=x.device) / self.half_head
        angles = positions.T[..., None] * (1 / 10000**exponents).half().float()  # the release rounds these to fp16
        gain = math.sqrt(2 * len(self.transformer.layers))
        return self.transformer.final_layernorm(self.run(self.transformer.layers, x, angles, mask, gain, past))

    def lm_head(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.transformer.word_embeddings.weight)  # tied, though the release stores a copy


def load_config(opts: Options) -> Any:
    if any(Path(opts.model).glob("model_config.json")) or opts.model.endswith("model_states.pt"):
        common.fail(f"{opts.model} is a SAT checkpoint, which orders its weights otherwise; use THUDM/visualglm-6b")
    raw = common.read_mapping(common.model_folder(opts.model, opts.revision) / "config.json")
    if not raw.get("eva_config"):
        common.fail(f"{opts.model} is a {raw.get('model_type')} model, not VisualGLM; use the script of its family")
    return SimpleNamespace(**raw | {name: SimpleNamespace(**raw[name]) for name in ("eva_config", "qformer_config")})


def part_of(name: str) -> str:
    if ".lora_" in name:
        return "adapter"
    return "vision" if ".vit." in name else "projector" if name.startswith("image_encoder") else "language"


def load_model(opts: Options) -> tuple[Any, dict[str, nn.Parameter], Any]:
    """The model; the weights that train or have trained, in fp32; and the config of its adapter, if it has one."""
    learnt, adapter = common.read_run(opts.init, lora_dropout=opts.lora_dropout)
    folder = common.model_folder(opts.model, opts.revision, weights=True)
    dtype = common.DTYPES.get(opts.dtype, "auto")
    quantize = opts.quantize if opts.mode != "export" else None  # adapters merge into the unquantised weights
    if quantize and opts.tune == "full":
        common.fail("quantised weights cannot train; give --quantize none, or use --tune lora")
    with torch.device("meta"):
        model: Any = VisualGLM(load_config(opts), common.linear_class(quantize))
    common.load_shards(model, folder, opts, dtype, spare=r"^lm_head\.weight$|\.inv_freq$")
    model.is_loaded_in_4bit, model.is_loaded_in_8bit = quantize == "4bit", quantize == "8bit"  # for peft

    if not adapter and opts.tune == "lora" and opts.mode == "train":
        if any(layer >= len(model.transformer.layers) for layer in opts.lora_layers):
            common.fail(f"--lora-layers go from 0 to {len(model.transformer.layers) - 1}")
        layers = "|".join(map(str, opts.lora_layers)) or r"\d+"
        adapter = peft.LoraConfig(
            r=opts.lora_rank,
            lora_alpha=2 * opts.lora_rank if opts.lora_alpha is None else opts.lora_alpha,
            lora_dropout=opts.lora_dropout,
            target_modules=common.match_layers(model, rf"transformer\.layers\.({layers})\.", opts.lora_targets),
        )
    if adapter:
        peft.inject_adapter_in_model(adapter, model)
    trains = {"vision": opts.train_vision, "projector": opts.train_projector}
    trains |= {"language": opts.tune == "full", "adapter": opts.tune == "lora"}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(opts.mode == "train" and trains[part_of(name)])
    tuned = common.restore(model, learnt, opts.init)

    model.checkpointing = opts.grad_checkpointing
    if opts.compile:
        for layer in model.transformer.layers:
            layer.compile(dynamic=True)
    return model.eval(), tuned, adapter


# ---------------------------------------------------------------------------------------------------- prompt and labels


class Prompter:
    """Turns samples into rows, in the loading processes, and tokens back into text."""

    def __init__(self, opts: Options, config: Any) -> None:
        self.opts, self.config, self.cache = opts, config, common.FeatureCache()
        self.tokenizer = common.sentence_pieces(common.model_folder(opts.model, opts.revision) / "ice_text.model")
        self.stops = [config.eos_token_id]  # <eop>
        opts.share_prefix = False  # a prefix sees its own question, so no two rows have the same one

    def encode(self, text: str) -> list[int]:
        text = re.sub(" {2,80}", lambda spaces: f"<|blank_{len(spaces[0])}|>", text)
        return self.tokenizer.encode(text.replace("\n", "<n>").replace("\t", "<|tab|>"))

    def decode(self, ids: list[int]) -> str:
        text = self.tokenizer.decode([i for i in ids if i < self.tokenizer.vocab_size()])
        text = re.sub(r"<\|blank_(\d\d?)\|>", lambda blank: " " * int(blank[1]), text)
        return text.replace("<n>", "\n").replace("<|tab|>", "\t")

    def picture(self, path: str) -> Picture:
        key = self.cache.key(path)
        if (features := self.cache.get(key)) is not None:
            return Picture(key, self.config.image_length, None, features)
        image = common.open_image(path, blend=False)  # the authors drop alpha
        return Picture(key, self.config.image_length, common.resize(image, *self.config.eva_config.image_size), None)

    def row(self, sample: Sample) -> Row:
        """Everything up to the last answer is one prefix. Only that answer can be supervised: the rest is in view."""
        if len(sample.images) > 1:
            raise common.BadRow(f"VisualGLM takes at most one image in a row, not {len(sample.images)}")
        row, text = Row(sample), ""
        for role, content, _ in sample.turns[:-1]:
            question = re.sub(r"^\s*<image>\s*|\s*<image>\s*$|<image>", "", content)
            text += f"问：{question}\n答：" if role == "user" else f"{content}\n"
        for path in sample.images:
            row.add(self.encode("<img>"))
            row.add_picture(self.picture(path))
            text = "</img>" + text
        row.add([*self.encode(text), self.config.gmask_token_id])
        last, row.prompt_length = len(row.ids) - 1, len(row.ids) + 1
        row.add([self.config.bos_token_id, *self.encode(sample.turns[-1].content), *self.stops], sample.turns[-1].loss)
        index = np.arange(len(row.ids))
        row.positions = np.stack([index.clip(max=last), (index - last).clip(min=0)])  # in the prefix; in the answer
        return row.checked(self.opts.max_length)

    def batch(self, samples: list[Sample], training: bool) -> common.Batch:
        return common.collate(samples, self.row, self.opts, training)


def one_per_turn(samples: list[Sample]) -> list[Sample]:
    return [
        sample if end == len(sample.turns) else replace(sample, turns=sample.turns[:end])
        for sample in samples
        for end, turn in enumerate(sample.turns, 1)
        if turn.role == "assistant" and (turn.loss or end == len(sample.turns))
    ]


# ----------------------------------------------------------------------------------------------------------------- loss

LOSS_CHUNK = 1024  # supervised tokens whose logits exist at one time


def encode_images(model: Any, prompter: Prompter, images: list[Any]) -> Tensor:
    """Run the tower on images of bytes, and the projector too unless it trains."""
    opts = prompter.opts
    pixels = torch.stack([image.to(opts.device, non_blocking=True) for image in images])
    patches = model.tower(common.standardise(pixels, common.CLIP_MEAN, common.CLIP_STD))
    return (patches if opts.train_projector else model.projector(patches)).to(common.DTYPES[opts.dtype])


def image_features(model: Any, prompter: Prompter, pictures: list[Picture]) -> Tensor:
    """The vectors that fill the pictures' slots, (slots, width)."""
    opts, encode = prompter.opts, partial(encode_images, model, prompter)
    if opts.train_vision:
        features = encode([picture.pixels for picture in pictures])
    else:
        features = torch.stack(prompter.cache.features(pictures, encode, opts.device))
    return (model.projector(features) if opts.train_projector else features).flatten(0, 1)


def hidden_states(model: Any, prompter: Prompter, pack: Pack, past: Any = None) -> Tensor:
    embeddings = model.transformer.word_embeddings(pack.ids.clamp(min=0))  # (tokens, width)
    if pack.pictures:
        embeddings = pack.fill(embeddings, image_features(model, prompter, pack.pictures))
    own_prefix = (pack.ends[:, None] == pack.ends) & (pack.positions[1] == 0)  # all of a row sees all of its prefix
    return model.decoder(embeddings, pack.positions, pack.mask() | own_prefix, past)


def token_losses(model: Any, prompter: Prompter, pack: Pack) -> Tensor:
    """The loss of each supervised token. No other position gets logits, and many get them a chunk at a time."""

    def loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model.lm_head(hidden).float(), targets, reduction="none")

    hidden = hidden_states(model, prompter, pack).index_select(0, pack.sources)  # (supervised, width)
    if len(hidden) <= LOSS_CHUNK:
        return loss(hidden, pack.targets)
    chunks = zip(hidden.split(LOSS_CHUNK), pack.targets.split(LOSS_CHUNK), strict=True)
    return torch.cat([checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks])


# ----------------------------------------------------------------------------------------------------------- evaluation


def generate(model: Any, prompter: Prompter, pack: Pack) -> list[list[int]]:
    """Answer all of a pack's rows at once: each round adds one token to each."""
    opts, past = prompter.opts, dict[Any, Any]()
    hidden = hidden_states(model, prompter, pack, past)[pack.last]  # (rows, width)
    mask, positions = pack.mask()[pack.last], pack.positions[:, pack.last]
    itself = torch.eye(len(hidden), dtype=torch.bool, device=hidden.device)
    answers = common.Answers(len(hidden), prompter.stops, opts.max_new_tokens)
    while answers.add(tokens := common.pick_tokens(model.lm_head(hidden), opts)):
        mask, positions = torch.cat([mask, itself], 1), torch.stack([positions[0], positions[1] + 1])
        hidden = model.decoder(model.transformer.word_embeddings(tokens), positions, mask, past)
    return answers.ids


def answer(model: Any, prompter: Prompter, pack: Pack) -> list[str]:
    with common.inference(prompter.opts):
        answers = generate(model, prompter, pack.to(prompter.opts.device))
    narrow = re.compile("(?<=[一-鿿])[,!:;?]|[,!:;?](?=[一-鿿])")  # the tokenizer has no full-width punctuation
    return [narrow.sub(lambda mark: chr(ord(mark[0]) + 0xFEE0), prompter.decode(ids)).strip() for ids in answers]


def evaluate(model: Any, prompter: Prompter, samples: list[Sample], log: common.RunLog, step: int | None) -> Any:
    opts, results, skipped = prompter.opts, [], []
    model.eval()
    for batch in common.eval_batches(samples, prompter.batch, opts):
        answers: dict[Any, str] = {}
        for pack in batch.prompts:
            answers |= zip([sample.question for sample in pack.samples], answer(model, prompter, pack), strict=True)
        for pack in batch.packs:
            with common.inference(opts):
                results += common.results(pack, token_losses(model, prompter, pack.to(opts.device)), answers)
        skipped += batch.skipped
    return log.evaluation(step, results, skipped)


# ------------------------------------------------------------------------------------------------------------- training


def annealing_schedule(step: int, steps: int, warmup: float) -> float:
    """MindFormers' AnnealingLR: at most 5% for 100 steps, any warm-up that is left, then a cosine down to 10%."""
    rising = max(1, round(warmup * steps))
    if step < 100 or step <= rising:
        return min(0.05 if step < 100 else 1, step / rising)
    return 0.1 + 0.45 * (1 + math.cos(math.pi * (step - rising) / steps))


def open_cache(model: Any, prompter: Prompter) -> None:
    """Name all that `encode_images` depends on, besides the image."""
    opts, config = prompter.opts, prompter.config
    if not opts.train_vision:
        frozen = [parameter for parameter in model.image_encoder.parameters() if not parameter.requires_grad]
        prompter.cache.open(opts, frozen, config.eva_config, config.qformer_config)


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
        common.seed(opts.seed, step, common.rank())
        schedule = annealing_schedule if opts.schedule == "annealing" else common.cosine_schedule
        share = schedule(step, steps, opts.warmup)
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

        common.all_reduce(gradients)
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(parameters, opts.grad_clip or math.inf)
        step_loss, grad_norm = torch.stack([common.all_reduce(total), norm]).tolist()  # the step's one wait
        if supervised and math.isfinite(step_loss + grad_norm):
            optimizer.step()
        scaler.update()
        gradients.zero_()

        step += 1
        log.step(step, loss=step_loss if supervised else None, lr=(opts.lr or 0) * share, grad_norm=grad_norm)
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
    tensors["lm_head.weight"] = tensors["transformer.word_embeddings.weight"]
    common.write_release(opts, tensors)


def main(argv: Sequence[str] | None = None) -> None:
    opts = common.parse_options(Options, argv, __doc__)
    if opts.lr is None:
        opts.lr = 1e-5 if opts.tune == "full" else 1e-4
    memory = "--grad-checkpointing, --quantize 4bit, or a lower --pack-tokens or --batch-size"
    with common.clear_errors(memory), common.RunLog(opts) as log:
        common.set_up(opts)
        data, val = common.load_data(opts, opts.prompt, log) if opts.mode not in ("ask", "export") else ([], [])
        prompter = Prompter(opts, load_config(opts))
        if opts.mode == "train":
            train(opts, prompter, one_per_turn(data), val, log)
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
