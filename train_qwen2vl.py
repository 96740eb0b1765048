"""Fine-tune Qwen2-VL or Qwen2.5-VL.

python train_qwen2vl.py --data train.jsonl --val-fraction 0.05
torchrun --nproc-per-node 8 train_qwen2vl.py --data train.jsonl --model Qwen/Qwen2-VL-7B-Instruct
python train_qwen2vl.py --data a b c --val-data a_test b_test c_test --continual --tune moelora --replay 0.1
python train_qwen2vl.py --mode check --data train.jsonl
python train_qwen2vl.py --mode eval --init runs/qwen2vl --data test.jsonl --out runs/test
python train_qwen2vl.py --mode ask --init runs/qwen2vl --image photo.jpg --prompt "What is this?"
python train_qwen2vl.py --mode export --init runs/qwen2vl --out merged
"""

import gc
import math
import random
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import peft
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.checkpoint import checkpoint
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize
from transformers.vision_utils import get_vision_position_ids, get_vision_window_index

import common
from common import Count, Fraction, Pack, Picture, Row, Sample

# -------------------------------------------------------------------------------------------------------------- options


@dataclass
class Options(common.Options):
    """The defaults are the authors' recipe. Paths, devices, logging and sampling are in common.Options."""

    model: str = "Qwen/Qwen2-VL-2B-Instruct"  # hub id or folder, as released
    out: str = "runs/qwen2vl"  # the run folder
    prompt: str = "Describe this image."  # the question for caption rows and for --mode ask
    min_pixels: Count | None = None  # smaller images are enlarged; by default the checkpoint's limit
    max_pixels: Count | None = None  # larger ones shrink; by default the checkpoint's limit, up to 1024 tokens
    max_length: Count = 8192  # longer rows are skipped
    tune: Literal["lora", "moelora", "full", "frozen"] = "lora"  # how the language model trains
    train_vision: bool = False  # unfreeze the tower
    train_projector: bool = False  # unfreeze the merger between tower and language model
    lora_rank: Count = 64  # width of the adapters
    lora_alpha: float | None = None  # adapters are scaled by alpha / rank; by default twice the rank
    lora_dropout: Fraction = 0.05  # on the adapters' input
    lora_targets: list[str] = field(default_factory=lambda: ["q_proj", "k_proj", "v_proj", "o_proj"])  # layer names
    experts: Count = 4  # MoE-LoRA: how many experts share an adapter's rank
    gate: Literal["task", "token"] = "task"  # MoE-LoRA: what the experts' weights depend on
    task: str | None = None  # whose task gate to use in eval, ask and export: its name, or its number from 0
    task_names: list[str] = field(default_factory=list)  # by default the names of the --data files
    continual: bool = False  # train on the --data files in turn, and score on all of --val-data after each
    replay: Fraction = 0.0  # with --continual, add rows of earlier tasks: this share of the task's own number
    quantize: Literal["4bit", "8bit"] | None = None  # QLoRA: store the frozen language model in fewer bits
    epochs: Count = 1  # passes over the data
    max_steps: Count | None = None  # or this many steps, cycling the data
    batch_size: Count = 16  # rows per device per micro-step; memory is bounded by --pack-tokens
    grad_accum: Count = 1  # micro-steps in a step
    lr: float | None = None  # peak rate; by default 1e-5, or 1e-6 for --tune full
    vision_lr: float | None = None  # by default --lr
    projector_lr: float | None = None  # by default --lr
    schedule: Literal["cosine"] = "cosine"  # the rate after the warm-up
    warmup: Fraction = 0.03  # share of the steps
    weight_decay: float = 0.0  # on matrices only
    grad_clip: float = 1.0  # largest gradient norm; 0 for no limit

    recalled = ("model", "revision", "prompt", "min_pixels", "max_pixels", "max_length", "tune", "train_vision",
                "train_projector", "experts", "gate", "task_names", "quantize")  # fmt: skip


# ---------------------------------------------------------------------------------------------------------------- model


def load_config(opts: Options) -> Any:
    folder = common.model_folder(opts.model, opts.revision)
    kind = common.read_mapping(folder / "config.json").get("model_type")
    if kind not in ("qwen2_vl", "qwen2_5_vl"):
        cure = "Qwen3-VL is not supported yet" if "qwen3" in str(kind) else "use the script of its family"
        common.fail(f"{opts.model} is a {kind} model, and this script takes Qwen2-VL and Qwen2.5-VL; {cure}")
    return transformers.AutoConfig.from_pretrained(folder)


class Experts(nn.Module):
    """MoE-LoRA. Experts of rank r / N, mixed by a gate, are one adapter of rank r whose channels the gate scales."""

    def __init__(self, opts: Options, layer: Any) -> None:
        super().__init__()
        self.task, self.rank = 0, opts.lora_rank // opts.experts
        self.tasks = nn.Embedding(len(opts.task_names), 64) if opts.gate == "task" else None
        self.gate = nn.Linear(64 if self.tasks else layer.in_features, opts.experts, bias=False)

    def scales(self, x: Any) -> Tensor:
        weights = self.gate(self.tasks.weight[self.task] if self.tasks else x).softmax(-1)
        return weights.repeat_interleave(self.rank, -1)  # (rank,), or (..., rank) for a token gate

    def forward(self, layer: Any, active_adapter: str, x: Tensor, result: Tensor, **_: Any) -> Tensor:
        a, b, dropout = (part[active_adapter] for part in (layer.lora_A, layer.lora_B, layer.lora_dropout))
        return result + layer.scaling[active_adapter] * b(a(dropout(x)) * self.scales(x))


def task_of(opts: Options, own: int) -> int:
    """Whose gate a row takes: that of --task, or in training that of the file it came from."""
    names = opts.task_names
    known = {str(number): number for number in range(len(names))} | {name: i for i, name in enumerate(names)}
    by_file = opts.mode == "train" and len(opts.data) == len(names) == len(opts.val_data or names)
    task = opts.task or (str(own) if by_file else "0" if len(names) == 1 else "")
    if names and task not in known:
        common.fail(f"this adapter has a gate for each task; choose one with --task {'|'.join(names)}")
    return known.get(task, 0)


def name_tasks(paths: list[str]) -> list[str]:
    """The files' names, or else their folders', or else numbers."""
    namings = [Path(p).stem for p in paths], [Path(p).parent.name for p in paths], list(map(str, range(len(paths))))
    return next(names for names in namings if len(set(names)) == len(paths))


def add_experts(model: Any, opts: Options) -> None:
    if opts.lora_rank % opts.experts:
        common.fail(f"--experts {opts.experts} must divide --lora-rank {opts.lora_rank}")
    for layer in [module for module in model.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]:
        nn.init.normal_(layer.lora_A["default"].weight, std=0.01)
        layer.lora_experts = layer.lora_variant["default"] = Experts(opts, layer).to(opts.device)  # peft calls it
        model.experts.append(layer.lora_experts)


def part_of(name: str) -> str:
    if ".lora_" in name:
        return "adapter"
    return "projector" if ".merger." in name else "vision" if ".visual." in name else "language"


def load_model(opts: Options) -> tuple[Any, dict[str, nn.Parameter], Any]:
    """The model; the weights that train or have trained, in fp32; and the config of its adapter, if it has one."""
    learnt, adapter = common.read_run(opts.init, lora_dropout=opts.lora_dropout)
    folder = common.model_folder(opts.model, opts.revision, weights=True)
    dtype = common.DTYPES.get(opts.dtype, "auto")
    quantize = opts.quantize if opts.mode != "export" else None  # adapters merge into the unquantised weights
    if quantize and opts.tune == "full":
        common.fail("quantised weights cannot train; give --quantize none, or use --tune lora")
    loader = transformers.AutoModelForImageTextToText
    model = common.load_pretrained(loader, folder, opts, dtype, quantize, keep=["model.visual", "lm_head"])

    patches = model.model.visual.patch_embed  # a Conv3d over whole patches is a matrix product, with faster kernels
    patches.forward = lambda pixels: F.linear(pixels.to(patches.proj.weight.dtype), patches.proj.weight.flatten(1))

    mixture = any(".lora_experts." in name for name in learnt) or (opts.tune == "moelora" and opts.mode == "train")
    if not adapter and "lora" in opts.tune and opts.mode == "train":
        adapter = peft.LoraConfig(
            r=opts.lora_rank,
            lora_alpha=2 * opts.lora_rank if opts.lora_alpha is None else opts.lora_alpha,
            lora_dropout=opts.lora_dropout,
            target_modules=common.match_layers(model, r"model\.language_model\.", opts.lora_targets),
        )
    if adapter:
        peft.inject_adapter_in_model(adapter, model)
    model.experts = []
    if mixture:
        add_experts(model, opts)
    trains = {"vision": opts.train_vision, "projector": opts.train_projector}
    trains |= {"language": opts.tune == "full", "adapter": "lora" in opts.tune}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(opts.mode == "train" and trains[part_of(name)])
    old_names = partial(re.sub, r"^model\.(?=layers|embed|norm)", "model.language_model.")  # before transformers 4.52
    learnt = {re.sub(r"^visual\.", "model.visual.", old_names(name)): tensor for name, tensor in learnt.items()}
    tuned = common.restore(model, learnt, opts.init)

    if opts.grad_checkpointing:
        model.activation_checkpointing_enable()
    if opts.compile:
        for layer in model.model.language_model.layers:
            layer.compile(dynamic=True)
    return model.eval(), tuned, adapter


# ---------------------------------------------------------------------------------------------------- prompt and labels

SYSTEM = "You are a helpful assistant."
GROUNDING = re.compile(r"(<\|(?:object_ref|box|quad)_(?:start|end)\|>)")


class Prompter:
    """Turns samples into rows, in the loading processes, and tokens back into text."""

    def __init__(self, opts: Options, config: Any) -> None:
        folder = common.model_folder(opts.model, opts.revision)
        self.opts, self.cache = opts, common.FeatureCache()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.special = self.tokenizer.get_added_vocab()
        self.stops = [self.special["<|im_end|>"], self.special["<|endoftext|>"]]
        self.processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        self.side = config.vision_config.patch_size * config.vision_config.spatial_merge_size  # pixels of one token
        limits = self.processor.size
        opts.max_pixels = opts.max_pixels or max(min(limits.longest_edge, 1024 * self.side**2), opts.min_pixels or 0)
        opts.min_pixels = opts.min_pixels or min(limits.shortest_edge, opts.max_pixels)
        if not opts.min_pixels <= opts.max_pixels >= self.side**2:
            common.fail(f"--max-pixels must be at least --min-pixels, and at least {self.side**2} (one token)")

    def encode(self, text: str) -> list[int]:
        """Of the special tokens, only the grounding ones can be typed. The others stay text."""
        plain = partial(self.tokenizer.encode, add_special_tokens=False, split_special_tokens=True, verbose=False)
        pieces = GROUNDING.split(text)
        return [i for p in pieces for i in ([self.special[p]] if GROUNDING.fullmatch(p) else plain(p))]

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def picture(self, path: str) -> tuple[Picture, int, int]:
        """The image, and its rows and columns of tokens."""
        key = self.cache.key(path)
        if (features := self.cache.get(key)) is not None:
            rows, columns, _ = features.shape
            return Picture(key, rows * columns, None, features), rows, columns
        image = common.open_image(path)
        shortest = math.ceil(max(image.size) / 200)  # the authors refuse thinner images; here they are stretched
        size = max(image.height, shortest), max(image.width, shortest)
        height, width = smart_resize(*size, self.side, self.opts.min_pixels, self.opts.max_pixels)
        rows, columns = height // self.side, width // self.side
        return Picture(key, rows * columns, common.resize(image, width, height), None), rows, columns

    def row(self, sample: Sample) -> Row:
        row, paths, grids = Row(sample), iter(sample.images), []
        row.kind = sample.task if self.opts.task_names else None  # a forward pass has one task's gate
        start, end, newline = [self.special["<|im_start|>"]], [self.special["<|im_end|>"]], self.encode("\n")
        system = [] if sample.turns[0].role == "system" else [common.Turn("system", SYSTEM)]
        for role, content, loss in [*system, *sample.turns]:
            if role == "assistant":
                row.add(start + self.encode("assistant\n"))
                row.prompt_length = len(row.ids)
                row.add(self.encode(content) + end + newline, supervised=loss)  # the authors supervise the newline too
                continue
            first, *rest = [piece.strip() for piece in content.split("<image>")] if role == "user" else [content]
            row.add(start + self.encode(f"{role}\n{first}"))
            for piece in rest:
                picture, rows, columns = self.picture(next(paths))
                row.add([self.special["<|vision_start|>"]])
                grids.append((len(row.ids), rows, columns))
                row.add_picture(picture)
                row.add([self.special["<|vision_end|>"], *self.encode(piece)])
            row.add(end + newline)

        # Positions are (time, row, column). Text counts up on all three; an image spans its longer side.
        row.positions = np.tile(np.arange(len(row.ids)), (3, 1))
        for at, rows, columns in grids:
            after = at + rows * columns
            row.positions[:, at:after] = row.positions[0, at] + np.indices((1, rows, columns)).reshape(3, -1)
            row.positions[:, after:] -= rows * columns - max(rows, columns)
        return row.checked(self.opts.max_length)

    def batch(self, samples: list[Sample], training: bool) -> common.Batch:
        return common.collate(samples, self.row, self.opts, training)


# ----------------------------------------------------------------------------------------------------------------- loss

LOSS_CHUNK = 1024  # supervised tokens whose logits exist at one time


def encode_images(model: Any, prompter: Prompter, images: list[Any]) -> list[Tensor]:
    """Run the tower on images of bytes, as far as the merger if the merger alone trains, else through it."""
    tower, config, opts = model.model.visual, model.config.vision_config, prompter.opts
    merge, patch = config.spatial_merge_size, config.patch_size
    shapes, patches = [(image.shape[1] // prompter.side, image.shape[2] // prompter.side) for image in images], []
    for image, (rows, columns) in zip(images, shapes, strict=True):
        pixels = image.to(opts.device, non_blocking=True)
        pixels = common.standardise(pixels, prompter.processor.image_mean, prompter.processor.image_std)
        pixels = pixels.reshape(3, rows, merge, patch, columns, merge, patch).permute(1, 4, 2, 5, 0, 3, 6)
        frames = pixels.reshape(-1, 3, 1, patch, patch).expand(-1, -1, config.temporal_patch_size, -1, -1)
        patches.append(frames.flatten(1))  # (patches, 3 x frames x patch x patch): a still image is a repeated frame
    grid = torch.tensor([(1, rows * merge, columns * merge) for rows, columns in shapes])  # on the CPU: no waiting
    positions = get_vision_position_ids(grid, merge).to(opts.device, non_blocking=True)
    output = tower(torch.cat(patches), grid, position_ids=positions)
    features = output.pooler_output  # (tokens, width)
    if opts.train_projector and not opts.train_vision:
        features = output.last_hidden_state.view(len(features), -1)  # (tokens, merge x merge x tower width)
        if config.model_type.startswith("qwen2_5"):  # its tower leaves them in window order
            features = features[get_vision_window_index(grid, merge, config.window_size, patch)[0].argsort()]
    parts = features.to(common.DTYPES[opts.dtype]).split([rows * columns for rows, columns in shapes])
    return [part.view(*shape, -1) for part, shape in zip(parts, shapes, strict=True)]  # each (rows, columns, width)


def image_features(model: Any, prompter: Prompter, pictures: list[Picture]) -> Tensor:
    """The vectors that fill the pictures' slots, (slots, width)."""
    opts, merger, encode = prompter.opts, model.model.visual.merger, partial(encode_images, model, prompter)
    if opts.train_vision:
        return torch.cat([part.flatten(0, 1) for part in encode([picture.pixels for picture in pictures])])
    features = torch.cat([part.flatten(0, 1) for part in prompter.cache.features(pictures, encode, opts.device)])
    return merger(features.view(-1, len(merger.ln_q.weight))) if opts.train_projector else features


def hidden_states(model: Any, prompter: Prompter, pack: Pack, wanted: Tensor, past: Any = None) -> Tensor:
    for experts in model.experts:
        experts.task = task_of(prompter.opts, pack.samples[0].task)
    embeddings = model.get_input_embeddings()(pack.ids.clamp(min=0))  # (tokens, width)
    if pack.pictures:
        embeddings = pack.fill(embeddings, image_features(model, prompter, pack.pictures))
    return decoder(model, embeddings, pack.positions, pack.mask(), wanted, past)


def decoder(model: Any, x: Tensor, positions: Tensor, mask: Tensor, wanted: Tensor, past: Any) -> Tensor:
    """The output at the `wanted` tokens. Nothing reads the others after the last attention, so they end there."""
    text, x = model.model.language_model, x[None]
    rotary = text.rotary_emb(x, positions[:, None])
    inputs = {"attention_mask": mask[None, None], "position_embeddings": rotary, "cache": past}
    *layers, last = text.layers
    for layer in layers:
        x = layer(x, **inputs)
    x = (x + last.self_attn(last.input_layernorm(x), **inputs)[0])[0].index_select(0, wanted)  # (wanted, width)
    return text.norm(x + last.mlp(last.post_attention_layernorm(x)))


def token_losses(model: Any, prompter: Prompter, pack: Pack) -> Tensor:
    """The loss of each supervised token. No other position gets logits, and many get them a chunk at a time."""

    def loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model.lm_head(hidden).float(), targets, reduction="none")

    hidden = hidden_states(model, prompter, pack, pack.sources)  # (supervised, width)
    if len(hidden) <= LOSS_CHUNK:
        return loss(hidden, pack.targets)
    chunks = zip(hidden.split(LOSS_CHUNK), pack.targets.split(LOSS_CHUNK), strict=True)
    return torch.cat([checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks])


# ----------------------------------------------------------------------------------------------------------- evaluation


def generate(model: Any, prompter: Prompter, pack: Pack) -> list[list[int]]:
    """Answer all of a pack's rows at once: each round adds one token to every branch of the tree."""
    opts, past = prompter.opts, transformers.DynamicCache()
    hidden = hidden_states(model, prompter, pack, pack.last, past)  # (rows, width)
    mask, positions = pack.mask()[pack.last], pack.positions[:, pack.last]
    rows = torch.arange(len(hidden), device=hidden.device)
    answers = common.Answers(len(hidden), prompter.stops, opts.max_new_tokens)
    while answers.add(tokens := common.pick_tokens(model.lm_head(hidden), opts)):
        mask, positions = torch.cat([mask, rows[:, None] == rows], 1), positions + 1
        hidden = decoder(model, model.get_input_embeddings()(tokens), positions, mask, rows, past)
    return answers.ids


def answer(model: Any, prompter: Prompter, pack: Pack) -> list[str]:
    hidden = {i for name, i in prompter.special.items() if name.startswith("<|") and not GROUNDING.fullmatch(name)}
    with common.inference(prompter.opts):
        answers = generate(model, prompter, pack.to(prompter.opts.device))
    return [prompter.decode([i for i in ids if i not in hidden]) for ids in answers]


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


def open_cache(model: Any, prompter: Prompter) -> None:
    """Name all that `encode_images` depends on, besides the image."""
    opts, processor = prompter.opts, prompter.processor
    if not opts.train_vision:
        frozen = [parameter for parameter in model.model.visual.parameters() if not parameter.requires_grad]
        pixels = opts.min_pixels, opts.max_pixels, processor.image_mean, processor.image_std
        prompter.cache.open(opts, frozen, model.config.vision_config.to_dict(), pixels)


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
    optimizer = adamw(groups, weight_decay=opts.weight_decay, fused=device.type in ("cuda", "cpu"))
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
        model.model.visual.train(opts.train_vision)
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


# --------------------------------------------------------------------------------------------------- continual learning


def continual_scores(rows: list[list[dict[str, float]]]) -> dict[str, Any]:
    """From the metrics on every task before training and after each. For the loss, forgetting is a rise."""
    scores: dict[str, Any] = {"before": {}, "final_average": {}, "backward_transfer": {}, "forgetting": {}}
    for name in [name for name in ("loss", "rougeL", "exact_match") if name in rows[0][0]]:
        table = np.array([[metrics[name] for metrics in row] for row in rows])
        after, sign, earlier = table[1:], -1 if name == "loss" else 1, range(len(rows) - 2)
        scores[name], scores["before"][name] = after.tolist(), table[0].tolist()
        scores["final_average"][name] = table[-1, : len(after) or None].mean()
        scores["backward_transfer"][name] = np.mean([after[-1, j] - after[j, j] for j in earlier] or 0)
        scores["forgetting"][name] = np.mean([max(sign * after[j:-1, j]) - sign * after[-1, j] for j in earlier] or 0)
    return scores


def print_scores(scores: dict[str, Any], names: list[str]) -> None:
    for metric, before in scores["before"].items():
        common.say(f"\n{metric:24}" + "".join(f"{name[:14]:>15}" for name in names))
        for label, row in zip(["before", *(f"after {name}" for name in names)], [before, *scores[metric]], strict=True):
            common.say(f"{label[:24]:24}" + "".join(f"{value:15.3f}" for value in row))
        summary = ("final_average", "backward_transfer", "forgetting")
        common.say(", ".join(f"{key} {scores[key][metric]:.3f}" for key in summary))


def train_in_turn(opts: Options, config: Any, data: list[Sample], val: list[Sample], log: common.RunLog) -> None:
    """Each task is a plain run in a folder of its own, which starts from the weights of the one before."""
    names, out = opts.task_names or name_tasks(opts.data), Path(opts.out)
    if {sample.task for sample in val} != set(range(len(names))) or len(names) != len(opts.data):
        common.fail("--continual needs validation rows for each task; give one --val-data for each --data, in order")
    state = common.open_run(opts, data, opts.batch_size * opts.grad_accum * common.world_size())
    rows, runs = state.get("rows", []), [opts.init, *(str(out / f"task-{task}") for task in range(len(names)))]
    cache = opts.cache_dir or str(out / "cache")
    for task in range(len(rows) - 1, len(names)):  # task -1 only scores the starting point
        if task >= 0:
            own, earlier = [s for s in data if s.task == task], [s for s in data if s.task < task]
            own += random.Random(opts.seed + task).sample(earlier, min(len(earlier), round(opts.replay * len(own))))
            one = replace(opts, init=runs[task], out=str(runs[task + 1]), cache_dir=cache)
            common.say(f"task {task}, {names[task]}: {len(own)} rows")
            common.seed(opts.seed)
            with common.RunLog(one) as own_log:
                train(one, Prompter(one, config), own, [], own_log)
            log.skip(list(own_log.skipped))
        gc.collect()  # one model at a time
        now = replace(opts, init=runs[task + 1])
        results = evaluate(load_model(now)[0], Prompter(now, config), val, log, None)
        rows.append([common.summarise([r for r in results if r.sample.task == j], opts) for j in range(len(names))])
        gc.collect()
        if common.rank() == 0:
            record_tasks(out, state["config"], names, rows)
        common.gather(None)
    print_scores(continual_scores(rows), names)


def record_tasks(out: Path, config: dict[str, Any], names: list[str], rows: list[Any]) -> None:
    """Make `out` a run folder of all the finished tasks: their logs end to end, and the latest weights."""
    runs, lines = [out / f"task-{task}" for task in range(len(rows) - 1)], list[dict[str, Any]]()
    for task, run in enumerate(runs):
        steps = lines[-1]["step"] if lines else 0
        lines += [line | {"step": steps + line["step"], "task": task} for line in common.read_log(run / "log.jsonl")]
    common.write_json(out / "log.jsonl", *lines)
    common.write_json(out / "config.json", config)
    common.write_json(out / "continual.json", {"tasks": names} | continual_scores(rows))
    for file in (runs[-1] / "weights").glob("[!.]*") if runs else ():
        with common.atomic(out / "weights" / file.name) as copy, file.open("rb") as original:
            shutil.copyfileobj(original, copy)
    with common.atomic(out / "checkpoint/state.pt") as checkpoint_file:
        torch.save({"rows": rows}, checkpoint_file)


# ---------------------------------------------------------------------------------------------------------------- modes


def export(opts: Options) -> None:
    model = load_model(opts)[0]
    if model.experts and opts.gate == "token":
        common.fail("a token gate weighs its experts anew for every token, so no merged weight equals it; use --init")
    for layer in [module for module in model.modules() if hasattr(module, "lora_experts")]:
        layer.lora_experts.task = task_of(opts, 0)
        layer.lora_B["default"].weight.data *= layer.lora_variant.pop("default").scales(None)
    common.merge_adapters(model)
    tensors = common.named_weights(model, tied=True)
    for name, tensor in list(tensors.items()):  # the releases keep their older names; a copy may have either
        tensors[name.replace("model.visual.", "visual.").replace("model.language_model.", "model.")] = tensor
    common.write_release(opts, tensors)


def main(argv: Sequence[str] | None = None) -> None:
    opts = common.parse_options(Options, argv, __doc__)
    if opts.lr is None:
        opts.lr = 1e-6 if opts.tune == "full" else 1e-5
    if opts.tune == "moelora" and opts.gate == "task":
        opts.task_names = opts.task_names or name_tasks(opts.data)
    if opts.replay and not opts.continual:
        common.fail("--replay draws on earlier tasks; add --continual")
    memory = "--grad-checkpointing, --quantize 4bit, or a lower --max-pixels, --pack-tokens or --batch-size"
    with common.clear_errors(memory), common.RunLog(opts) as log:
        common.set_up(opts)
        data, val = common.load_data(opts, opts.prompt, log) if opts.mode not in ("ask", "export") else ([], [])
        prompter = Prompter(opts, load_config(opts))
        if opts.mode == "train" and opts.continual:
            train_in_turn(opts, load_config(opts), data, val, log)
        elif opts.mode == "train":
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
