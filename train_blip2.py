"""Pre-train BLIP-2: stage 1 aligns its Q-Former with captions, and stage 2 feeds a language model with it.

torchrun --nproc-per-node 8 train_blip2.py --data captions.csv --val-fraction 0.01 --init blip2_pretrained.pth
python train_blip2.py --data captions.csv --vision-model facebook/dinov2-small --qformer-layers 4 --queries 8
python train_blip2.py --stage 2 --init runs/blip2 --text-model google/flan-t5-small --data qa.jsonl --out runs/two
python train_blip2.py --mode eval --init runs/blip2 --data test.csv --rerank 128 --out runs/test
python train_blip2.py --mode ask --init runs/blip2 --image slide.jpg --prompt "normal tissue" "a tumour"
python train_blip2.py --mode export --init runs/blip2 --out merged
"""

import math
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import peft
import torch
import torch.distributed.nn
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers.models.blip_2.modeling_blip_2 import Blip2TextEmbeddings

import common
from common import IGNORE, Count, Fraction, Picture, Row, Sample

# -------------------------------------------------------------------------------------------------------------- options

RELEASES = {1: "Salesforce/blip2-itm-vit-g", 2: "Salesforce/blip2-opt-2.7b"}
BERT = "google-bert/bert-base-uncased"


@dataclass
class Options(common.Options):
    """The defaults suit continued pre-training. Paths, devices, logging and sampling are in common.Options."""

    stage: Literal[1, 2] | None = None  # by default 1, or 2 if --model has a language model
    model: str = ""  # hub id or folder; by default Salesforce/blip2-itm-vit-g, or blip2-opt-2.7b in stage 2
    vision_model: str | None = None  # use this DINOv2, ViT, CLIP or SigLIP as the tower, with a fresh Q-Former
    text_model: str | None = None  # stage 1: the same as --bert-model; stage 2: the language model to feed
    bert_model: str | None = None  # the BERT that a fresh Q-Former starts from
    queries: Count | None = None  # of a fresh Q-Former; by default 32
    qformer_layers: Count | None = None  # of a fresh Q-Former; by default all of BERT's
    out: str = "runs/blip2"  # the run folder
    prompt: list[str] = field(default_factory=list)  # stage 1: texts for --mode ask to rank; stage 2: the question
    image_size: Count | None = None  # by default the tower's, or 224 if that is smaller and the Q-Former fresh
    augment: bool = False  # the authors' random crop and flip, in place of the cache
    max_length: Count | None = None  # text tokens; by default captions are cut at 32, and questions skipped over 512
    rerank: int = 0  # in retrieval, reorder this many best matches with the matching head
    tune: Literal["frozen", "lora", "full"] = "frozen"  # how the language model of stage 2 trains
    train_vision: bool = False  # unfreeze the tower
    train_projector: bool = True  # train the Q-Former and all else between tower and language model
    dropout: Fraction | None = None  # in Q-Former and language model; by default as their configs say
    lora_rank: Count = 16  # width of the adapters
    lora_alpha: float | None = None  # adapters are scaled by alpha / rank; by default twice the rank
    lora_dropout: Fraction = 0.05  # on the adapters' input
    lora_targets: list[str] = field(default_factory=list)  # layer names; by default every projection
    quantize: Literal["4bit", "8bit"] | None = None  # QLoRA: store the frozen language model in fewer bits
    epochs: Count = 20  # passes over the data
    max_steps: Count | None = None  # or this many steps, cycling the data
    batch_size: Count = 36  # rows per device per micro-step; those of all ranks are the contrastive batch
    grad_accum: Count = 1  # micro-steps in a step, which do not enlarge the contrastive batch
    lr: float = 2e-5  # peak rate
    vision_lr: float | None = None  # by default --lr
    projector_lr: float | None = None  # by default --lr
    schedule: Literal["cosine"] = "cosine"  # the rate after the warm-up
    warmup: Fraction = 0.1  # share of the steps
    weight_decay: float = 1e-4  # on matrices only
    grad_clip: float = 1.0  # largest gradient norm; 0 for no limit
    group_size: Count = 1  # rows of one image that stay together in the shuffle; 1 is a plain row shuffle
    eval_every: int = 1000  # steps between evaluations; 0 for only before and after
    save_every: int = 1000  # steps between checkpoints; 0 for only at the end
    max_new_tokens: int = 30  # longest generated answer; 0 generates none

    recalled = ("stage", "model", "revision", "vision_model", "text_model", "bert_model", "queries", "qformer_layers",
                "prompt", "image_size", "max_length", "tune", "train_vision", "quantize")  # fmt: skip


# ---------------------------------------------------------------------------------------------------------------- model

RENAMES = {  # from LAVIS's file, from BERT's and from transformers' layout, to the names here
    r"^vision_model\.post_layernorm": "ln_vision",
    r"^(Qformer\.|bert\.)+": "",
    r"LayerNorm\.gamma": "LayerNorm.weight",
    r"LayerNorm\.beta": "LayerNorm.bias",
    r"^embeddings\.LayerNorm": "qformer.layernorm",
    r"^encoder\.": "qformer.encoder.",
    r"attention\.self\.": "attention.attention.",
    r"^(vision|text)_proj\.": r"\1_projection.",
    r"^cls\.predictions\.transform\.dense": "caption_head.0",
    r"^cls\.predictions\.transform\.LayerNorm": "caption_head.2",
    r"^cls\.predictions\.bias": "caption_bias",
}
SPARE = r"^cls\.|position_ids$|^visual_encoder\."  # copies of tied tensors, a buffer, and LAVIS's name for the tower
STAGE_1_ONLY = r"^(embeddings|vision_proj|text_proj|itm_head|caption_|temp)|^qformer.*\d\.(intermediate|output)\."
HEAD_FILE = "caption_head.pt"  # in an export: what stage 1 trains and transformers' class has no place for


def renamed(tensors: dict[str, Any]) -> dict[str, Tensor]:
    for old, new in RENAMES.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    return {name: tensor for name, tensor in tensors.items() if not re.search(SPARE, name)}


class Blip2(nn.Module):
    """What stands between the tower and the language model, in fp32. Those two are attached once loaded."""

    vision_model: Any
    language_model: Any

    def __init__(self, config: Any, stage: int | None) -> None:
        super().__init__()
        qformer, width = config.qformer_config, config.qformer_config.hidden_size
        self.ln_vision = nn.LayerNorm(qformer.encoder_hidden_size, config.vision_config.layer_norm_eps)
        self.query_tokens = nn.Parameter(0.02 * torch.randn(1, config.num_query_tokens, width))
        self.qformer = transformers.Blip2QFormerModel._from_config(qformer, dtype=torch.float32)
        if stage == 2:
            text = config.text_config
            self.language_projection = nn.Linear(width, getattr(text, "word_embed_proj_dim", text.hidden_size))
            return
        self.embeddings = Blip2TextEmbeddings(qformer)
        nn.init.normal_(self.embeddings.word_embeddings.weight, std=0.02)
        self.vision_projection = nn.Linear(width, config.image_text_hidden_size)
        self.text_projection = nn.Linear(width, config.image_text_hidden_size)
        self.itm_head = nn.Linear(width, 2)
        self.caption_head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, 1e-12))
        self.caption_bias = nn.Parameter(torch.zeros(qformer.vocab_size))
        self.temp = nn.Parameter(torch.tensor(0.07))


def load_config(opts: Options) -> Any:
    """The release's config, with any part replaced that is asked for. Settles --stage, --model and --image-size."""
    config, raw = transformers.Blip2Config(), dict[str, Any]()
    if not opts.vision_model:
        opts.model = opts.model or RELEASES[2 if opts.stage == 2 and not opts.text_model else 1]
        folder = common.model_folder(opts.model, opts.revision)
        raw = common.read_mapping(folder / "config.json")
        if raw.get("model_type") not in ("blip-2", "vltune-blip-2"):
            common.fail(f"{opts.model} is a {raw.get('model_type')} model, not BLIP-2; use the script of its family")
        config = transformers.Blip2Config(**{k: v for k, v in raw.items() if k not in ("model_type", "tower")})
        if "tower" in raw:
            config.vision_config = transformers.AutoConfig.for_model(**raw["tower"])
        config.pixels = common.pixel_statistics(folder)
    speaks = bool(raw) and not config.qformer_config.use_qformer_text_input
    opts.stage = opts.stage or (2 if speaks else 1)
    if opts.stage == 1 and opts.text_model:
        opts.bert_model, opts.text_model = opts.text_model, None
    if opts.vision_model:
        config.vision_config, config.pixels = common.tower_config(opts.vision_model)
        opts.bert_model = opts.bert_model or BERT
        opts.image_size = opts.image_size or min(config.vision_config.image_size, 224)
    if opts.bert_model:
        bert = common.part_config(opts.bert_model)
        if bert.model_type != "bert" or (opts.qformer_layers or 0) > bert.num_hidden_layers:
            common.fail(f"a Q-Former starts from a BERT of at least --qformer-layers layers, not {opts.bert_model}")
        sizes = {name: getattr(bert, name) for name in ("hidden_size", "intermediate_size", "num_attention_heads")}
        sizes |= {"vocab_size": bert.vocab_size + 1, "max_position_embeddings": bert.max_position_embeddings}
        sizes |= {"num_hidden_layers": opts.qformer_layers or bert.num_hidden_layers}
        config.qformer_config = transformers.Blip2QFormerConfig(**sizes)
        config.num_query_tokens = opts.queries or 32
    elif opts.queries or opts.qformer_layers:
        common.fail("--queries and --qformer-layers shape a fresh Q-Former; add --vision-model or --text-model")
    elif opts.stage == 1 and speaks:
        common.fail(f"{opts.model} has no text branch for stage 1; use --stage 2, or --model {RELEASES[1]}")
    if opts.text_model:
        config.text_config = common.part_config(opts.text_model)
    elif opts.stage == 2 and not speaks:
        common.fail("stage 2 needs a language model; add --text-model, such as google/flan-t5-small")
    config.qformer_config.encoder_hidden_size = config.vision_config.hidden_size
    config.qformer_config.use_qformer_text_input = opts.stage == 1
    config.use_decoder_only_language_model = not config.text_config.is_encoder_decoder
    opts.image_size = opts.image_size or raw.get("image_size") or config.vision_config.image_size
    if opts.dropout is not None:
        for part in (config.qformer_config, config.text_config):
            part.update({k: opts.dropout for k, v in part.to_dict().items() if re.search("dropout|pdrop", k) and v})
    return config


def from_bert(name: str, own: dict[str, Tensor]) -> dict[str, Tensor]:
    """BERT's tensors for those of ours that it has. Queries start with the text's feed-forward; [DEC] stays new."""
    bert = renamed(common.read_tensors(*common.weight_files(common.model_folder(name, weights=True))))
    taken = {key: bert[source] for key in own if (source := key.replace("_query.", ".")) in bert}
    return {key: torch.cat([tensor, own[key][len(tensor) :]]) for key, tensor in taken.items()}


def missing_head(own: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers' release has neither caption head nor temperature. BERT's head stands in where it fits."""
    head, start = {n: t for n, t in own.items() if re.match("caption_|temp", n)}, "untrained"
    if own["embeddings.word_embeddings.weight"].shape == (30523, 768):  # bert-base-uncased's, and [DEC]
        with suppress(SystemExit):  # offline
            head, start = head | from_bert(BERT, head), f"from {BERT}"
    common.say(f"this checkpoint has no caption head, so it starts {start}; --init blip2_pretrained.pth has LAVIS's")
    return head


def build(config: Any, opts: Options, dtype: Any, quantize: str | None, learnt: dict[str, Tensor]) -> Blip2:
    model, stored = Blip2(config, opts.stage), dict[str, Tensor]()
    if not opts.vision_model:
        folder = common.model_folder(opts.model, opts.revision, weights=True)
        stored = renamed(common.read_tensors(*common.weight_files(folder), *folder.glob(HEAD_FILE)))

    def source(name: str | None, prefix: str) -> dict[str, Any]:
        tensors = {key.removeprefix(prefix): stored.pop(key) for key in list(stored) if key.startswith(prefix)}
        where = {"folder": common.model_folder(name, weights=True)} if name else {"folder": None, "state_dict": tensors}
        return where | {"opts": opts, "dtype": dtype}

    tower, text = source(opts.vision_model, "vision_model."), source(opts.text_model, "language_model.")
    own = model.state_dict()
    if opts.bert_model:
        stored = own | {n: t for n, t in stored.items() if "ln_vision" in n} | from_bert(opts.bert_model, own)
    elif opts.stage == 1 and "temp" not in stored:
        stored |= {n: t for n, t in learnt.items() if re.match("caption_|temp", n)} or missing_head(own)
    if opts.stage == 2:
        stored = {name: tensor for name, tensor in stored.items() if not re.search(STAGE_1_ONLY, name)}
        stored |= {name: own[name] for name in own if opts.text_model and "language_projection" in name}
    common.load_strictly(model.to(opts.device), stored, opts.model)

    eva = config.vision_config.model_type == "blip_2_vision_model"  # its last norm is ln_vision, which trains
    if eva:
        tower["state_dict"] |= model.ln_vision.state_dict(prefix="post_layernorm.")
    model.vision_model = common.load_tower(config.vision_config, **tower)
    if eva:
        model.vision_model.post_layernorm = nn.Identity()
    if opts.stage == 2:
        kinds = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        kind = kinds[config.text_config.is_encoder_decoder].get(type(config.text_config), None)
        kind = kind or common.fail(f"--text-model {opts.text_model} cannot generate text; choose an OPT or a Flan-T5")
        text["keep"] = ["lm_head", r".*\.wo"]  # T5's last feed-forward layer overflows in few bits
        model.language_model = common.load_pretrained(kind, quantize=quantize, config=config.text_config, **text)
    return model


def part_of(name: str) -> str:
    if ".lora_" in name:
        return "adapter"
    return {"vision_model": "vision", "language_model": "language"}.get(name.partition(".")[0], "projector")


def load_model(opts: Options) -> tuple[Any, dict[str, nn.Parameter], Any]:
    """The model; the weights that train or have trained, in fp32; and the config of its adapter, if it has one."""
    learnt, adapter = common.read_run(opts.init, lora_dropout=opts.lora_dropout)
    lavis = "model" in learnt  # its blip2_pretrained.pth
    learnt = renamed(learnt["model"]) if lavis else learnt
    learnt = {name: tensor for name, tensor in learnt.items() if opts.stage == 1 or not re.search(STAGE_1_ONLY, name)}
    dtype = common.DTYPES.get(opts.dtype, "auto")
    quantize = opts.quantize if opts.mode != "export" else None  # adapters merge into the unquantised weights
    if quantize and opts.tune == "full":
        common.fail("quantised weights cannot train; give --quantize none, or use --tune lora")
    model = build(load_config(opts), opts, dtype, quantize, learnt)
    if lavis:
        needed = {name for name, _ in model.named_parameters() if not name.startswith(("vision_model", "language"))}
        common.require_match(opts.init, needed - learnt.keys(), [], [])

    if not adapter and opts.tune == "lora" and opts.mode == "train" and opts.stage == 2:
        adapter = peft.LoraConfig(
            r=opts.lora_rank,
            lora_alpha=2 * opts.lora_rank if opts.lora_alpha is None else opts.lora_alpha,
            lora_dropout=opts.lora_dropout,
            target_modules=common.match_layers(model, r"language_model\.\w+\.", opts.lora_targets),
        )
    if adapter:
        peft.inject_adapter_in_model(adapter, model)
    trains = {"vision": opts.train_vision, "projector": opts.train_projector}
    trains |= {"language": opts.tune == "full", "adapter": opts.tune == "lora"}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(opts.mode == "train" and trains[part_of(name)])
    tuned = common.restore(model, learnt, opts.init)

    if opts.grad_checkpointing:
        for part in model.children():
            if isinstance(part, transformers.PreTrainedModel):
                part.activation_checkpointing_enable()
    if opts.compile:
        for name, layer in model.named_modules():
            if isinstance(layer, transformers.GradientCheckpointingLayer) and part_of(name) != "vision":
                layer.compile(dynamic=True)
    return model.eval(), tuned, adapter


# ---------------------------------------------------------------------------------------------------- prompt and labels


def clean(caption: str) -> str:
    """What LAVIS does to every caption."""
    return " ".join(re.sub(r'[.!"()*#:;~]', " ", caption.lower()).split()[:50])


def crop_and_flip(image: Image.Image) -> Image.Image:
    """A random half or more of the image, between 3:4 and 4:3 in shape if it fits, and mirrored half of the time."""
    area, shape = image.width * image.height * random.uniform(0.5, 1), (4 / 3) ** random.uniform(-1, 1)
    width = min(image.width, math.ceil((area * shape) ** 0.5))
    height = min(image.height, math.ceil((area / shape) ** 0.5))
    left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
    image = image.crop((left, top, left + width, top + height))
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image


class Pairs(NamedTuple):
    """A micro-batch. Texts are short and attention is not always causal, so rows are padded and not packed."""

    ids: Tensor  # (rows, tokens); -1 in image slots
    keep: Tensor  # (rows, tokens): false at padding
    answers: Tensor  # (rows, answer tokens), for the decoder of a T5
    sources: Tensor  # (supervised,): the tokens, counted row after row, that predict ...
    targets: Tensor  # (supervised,): ... these ids
    which: Tensor  # (images,): for each image of each row, its place in `pictures`
    counts: list[int]  # supervised tokens in each row
    pictures: list[Picture]
    samples: list[Sample]

    def to(self, device: torch.device | str) -> "Pairs":
        return Pairs._make(part.to(device, non_blocking=True) if isinstance(part, Tensor) else part for part in self)


def pad(rows: Sequence[list[int]], value: int = 0, side: str = "right") -> tuple[Tensor, Tensor]:
    tensors = [torch.tensor(row, dtype=torch.int64) for row in rows]
    return pad_sequence(tensors, True, value, side), pad_sequence([t > -math.inf for t in tensors], True, False, side)


class Prompter:
    """Turns samples into rows and batches, in the loading processes, and tokens back into text."""

    def __init__(self, opts: Options, config: Any) -> None:
        self.opts, self.config, self.cache = opts, config, common.FeatureCache()
        part = opts.bert_model if opts.stage == 1 else opts.text_model
        folder = common.model_folder(part or opts.model, None if part else opts.revision)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.t5 = opts.stage == 2 and config.text_config.is_encoder_decoder
        if opts.stage == 1:
            self.tokenizer.add_special_tokens({"bos_token": "[DEC]"})
            self.stops = [self.tokenizer.sep_token_id]
        else:  # the OPT releases learnt to end with a newline
            self.stops = self.encode("\n") if config.text_config.model_type == "opt" else [self.tokenizer.eos_token_id]

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def decode(self, ids: list[int], **how: bool) -> str:
        return self.tokenizer.decode(ids, **how)

    def picture(self, path: str, augment: bool = False) -> Picture:
        key, size = self.cache.key(path), self.opts.image_size or 0
        if (features := self.cache.get(key)) is not None:
            return Picture(key, self.config.num_query_tokens, None, features)
        image = crop_and_flip(common.open_image(path)) if augment else common.open_image(path)
        return Picture(key, self.config.num_query_tokens, common.resize(image, size, size), None)

    def caption(self, text: str, extra: int = 0) -> list[int]:
        """[CLS], the caption cut to length, and [SEP]."""
        longest = min((self.opts.max_length or 32) + extra, self.config.qformer_config.max_position_embeddings)
        return [self.tokenizer.cls_token_id, *self.encode(clean(text))[: max(0, longest - 2)], *self.stops]

    def row(self, sample: Sample, augment: bool = False) -> Row:
        texts = [turn.content.replace("<image>", " ") if turn.role == "user" else turn.content for turn in sample.turns]
        row, texts = Row(sample), [" ".join(text.split()) for text in texts]  # a newline would end an OPT's answer
        if texts[-1] and not clean(texts[-1]):
            raise common.BadRow("empty answer, once punctuation is removed")
        if self.opts.stage == 1:
            if len(sample.images) != 1:
                raise common.BadRow(f"stage 1 takes one image in a row, not {len(sample.images)}")
            row.pictures, row.prompt_length = [self.picture(sample.images[0], augment)], 1
            row.add(self.caption(texts[-1]), supervised=True)
            return row
        for path in sample.images:
            row.add_picture(self.picture(path, augment))
        slots, bos = len(row.ids), self.tokenizer.bos_token_id
        start = [] if self.t5 or bos is None else [bos]
        if not any(texts[:-1]):  # a caption. The authors supervise its start token too, and their cut may lose its end
            row.add(self.stops if self.t5 else start, supervised=not self.t5)
            row.prompt_length = len(row.ids)
            row.add((self.encode(clean(texts[-1])) + self.stops)[: (self.opts.max_length or 32) - len(start)], True)
            return row.checked(len(row.ids))
        row.add(start)
        for i, (turn, text) in enumerate(zip(sample.turns, texts, strict=True), 1):
            if turn.role != "assistant":
                row.add(self.encode(f"Question: {text} Answer:" if turn.role == "user" else f"{text}\n"))
            elif self.t5 and i < len(texts):  # its encoder reads the earlier answers
                row.add(self.encode(text))
            else:
                row.add(self.stops if self.t5 else [])
                row.prompt_length = len(row.ids)
                row.add(self.encode(f" {text}") + self.stops, supervised=turn.loss)
        positions = getattr(self.config.text_config, "max_position_embeddings", math.inf)
        return row.checked(min(slots + (self.opts.max_length or 512), positions))

    def pairs(self, rows: Sequence[Row], side: str = "right") -> Pairs:
        ids, keep = pad([row.ids[: row.prompt_length] if self.t5 else row.ids for row in rows], side=side)
        shifted = [row.labels[row.prompt_length :] if self.t5 else [*row.labels[1:], IGNORE] for row in rows]
        labels, pictures = pad(shifted, IGNORE)[0], {p.key: p for row in rows for p in row.pictures}
        sources, counts = (labels != IGNORE).flatten().nonzero()[:, 0], (labels != IGNORE).sum(1).tolist()
        which = torch.tensor([list(pictures).index(picture.key) for row in rows for picture in row.pictures])
        tensors = ids, keep, labels.clamp(min=0), sources, labels.flatten()[sources], which
        return Pairs(*tensors, counts, list(pictures.values()), [row.sample for row in rows])

    def batch(self, samples: list[Sample], training: bool) -> common.Batch:
        random.seed(repr([sample.index for sample in samples]))  # so that a resumed run makes the same crops
        rows, skipped = common.encode_rows(samples, partial(self.row, augment=training and self.opts.augment))
        size = self.opts.batch_size if training else self.opts.eval_batch_size
        packs = [self.pairs(rows[i : i + size]) for i in range(0, len(rows), size)]
        asked = {row.sample.question: row.prompt() for row in rows if not training and self.opts.stage == 2}
        prompts = [self.pairs([*asked.values()], "left")] if asked and self.opts.max_new_tokens else []
        return common.Batch(packs, prompts, rows, skipped)


# ----------------------------------------------------------------------------------------------------------------- loss

LOSS_CHUNK = 1024  # supervised tokens whose logits exist at one time
SMOOTHING = 0.1  # of the labels of the contrastive and the captioning loss


def encode_images(model: Any, prompter: Prompter, images: list[Any]) -> Tensor:
    pixels = torch.stack([image.to(prompter.opts.device, non_blocking=True) for image in images])
    patches = common.run_tower(model.vision_model, common.standardise(pixels, **prompter.config.pixels))
    return patches.to(common.DTYPES[prompter.opts.dtype])  # (images, patches, width), before ln_vision


def image_features(model: Any, prompter: Prompter, pictures: list[Picture]) -> Tensor:
    opts, encode = prompter.opts, partial(encode_images, model, prompter)
    if opts.train_vision:
        return encode([picture.pixels for picture in pictures])
    return torch.stack(prompter.cache.features(pictures, encode, opts.device))


def qformer(model: Any, patches: Any, ids: Any = None, keep: Any = None, causal: bool = False) -> tuple[Tensor, Tensor]:
    """The outputs at the queries and at the text. With `causal`, queries see no text, and text none that is to come."""
    queries = None if patches is None else model.query_tokens.expand(len(patches), -1, -1)
    count, inputs, mask = 0 if queries is None else queries.shape[1], queries, None
    if ids is not None:
        inputs, mask = model.embeddings(ids, query_embeds=queries), F.pad(keep, (count, 0), value=True)[:, None, None]
        index = torch.arange(inputs.shape[1], device=ids.device)
        mask = mask & ((index < count) | (index <= index[:, None])) if causal else mask
    image = None if patches is None else model.ln_vision(patches.float())
    hidden = model.qformer(inputs, count, mask, encoder_hidden_states=image).last_hidden_state
    return hidden[:, :count], hidden[:, count:]


def text_vectors(model: Any, ids: Tensor, keep: Tensor) -> Tensor:
    return F.normalize(model.text_projection(qformer(model, None, ids, keep)[1][:, 0]).float(), dim=-1)


def image_vectors(model: Any, queries: Tensor) -> Tensor:
    return F.normalize(model.vision_projection(queries).float(), dim=-1)  # (images, queries, width)


def similarity(images: Tensor, texts: Tensor) -> Tensor:
    """(images, texts): the cosine of the best query. It is in fp32, as the temperature magnifies any rounding."""
    with torch.autocast(images.device.type.replace("meta", "cpu"), enabled=False):
        return (images @ texts.T).amax(1)


def matching_logits(model: Any, patches: Tensor, ids: Tensor, keep: Tensor) -> Tensor:
    return model.itm_head(qformer(model, patches, ids, keep)[0]).float().mean(1)  # (pairs, no match or match)


def caption_logits(model: Any, hidden: Tensor) -> Tensor:
    return F.linear(model.caption_head(hidden), model.embeddings.word_embeddings.weight, model.caption_bias).float()


def hard_negatives(logits: Tensor, same: Tensor) -> Tensor:
    """For each row one column of another image, drawn by the softmax of the logits (the Gumbel-max way)."""
    return (logits.detach() - torch.empty_like(logits).exponential_().log()).masked_fill(same, -math.inf).argmax(1)


def from_all_ranks(rows: Tensor, keys: list[list[str]]) -> Tensor:
    """Every rank's rows, of which each has as many as it has keys. Gradients flow back to their rank."""
    if len(keys) == 1:
        return rows
    before, own, total = sum(map(len, keys[: common.rank()])), len(keys[common.rank()]), sum(map(len, keys))
    return torch.distributed.nn.all_reduce(F.pad(rows[:own], (0, 0) * (rows.ndim - 1) + (before, total - before - own)))


def stage_1_losses(model: Any, prompter: Prompter, pairs: Pairs, keys: list[list[str]]) -> tuple[Tensor, Tensor]:
    """The contrastive, matching and captioning losses, and each token's. `keys` name the images of each rank's rows."""
    patches = image_features(model, prompter, pairs.pictures).index_select(0, pairs.which)
    ids, keep, rows = pairs.ids, pairs.keep, len(pairs.ids)

    # Captioning. Its queries see no text, so they serve the contrastive loss too.
    decoding = F.pad(ids[:, 1:], (1, 0), value=prompter.tokenizer.bos_token_id)  # [DEC] in place of [CLS]
    queries, hidden = qformer(model, patches, decoding, keep, causal=True)
    logits = caption_logits(model, hidden.flatten(0, 1).index_select(0, pairs.sources))
    tokens = F.cross_entropy(logits, pairs.targets, label_smoothing=SMOOTHING, reduction="none")

    # Contrast with all ranks' rows. LAVIS detaches those, so each direction trains one side.
    images, texts = image_vectors(model, queries), text_vectors(model, ids, keep)
    i2t = similarity(images, from_all_ranks(texts.detach(), keys)) / model.temp  # (rows, all rows)
    t2i = similarity(from_all_ranks(images.detach(), keys), texts).T / model.temp
    everyone = [key for own in keys for key in own]
    mine = keys[common.rank() if len(keys) > 1 else 0] or everyone[:1]
    same = torch.tensor([[a == b for b in everyone] for a in mine]).to(ids.device, non_blocking=True)
    contrast = partial(F.cross_entropy, target=same / same.sum(1, keepdim=True), label_smoothing=SMOOTHING)
    itc = (contrast(i2t) + contrast(t2i)) / 2

    # Matching: the true pairs, each text with a hard wrong image, and each image with a hard wrong text.
    if len(keys) > 1:  # ranks must agree on a length
        ids, keep = (F.pad(part, (0, (prompter.opts.max_length or 32) - part.shape[1])) for part in (ids, keep))
    wrong_image, wrong_text = hard_negatives(t2i, same), hard_negatives(i2t, same)
    patches = torch.cat([patches, from_all_ranks(patches, keys).index_select(0, wrong_image), patches])
    ids, keep = (torch.cat([t, t, from_all_ranks(t, keys)[wrong_text]]) for t in (ids, keep.long()))
    true = torch.arange(3 * rows, device=ids.device) < rows
    labels = torch.where(true | ~same.all(1).repeat(3), true.long(), IGNORE)  # one image alone has no negatives
    itm = F.cross_entropy(matching_logits(model, patches, ids, keep.bool()), labels)
    return torch.stack([itc, itm, tokens.mean()]), tokens


def prompt_embeddings(model: Any, prompter: Prompter, pairs: Pairs) -> Tensor:
    embeddings = model.language_model.get_input_embeddings()(pairs.ids.clamp(min=0))  # (rows, tokens, width)
    if not pairs.pictures:
        return embeddings
    features = model.language_projection(qformer(model, image_features(model, prompter, pairs.pictures))[0])
    features = features.index_select(0, pairs.which).to(embeddings.dtype)  # (images, queries, width)
    return embeddings.masked_scatter(pairs.ids[..., None] < 0, features)


def token_losses(model: Any, prompter: Prompter, pairs: Pairs) -> Tensor:
    """Stage 2: the loss of each supervised token. No other gets logits, and many get them a chunk at a time."""
    language, inputs = model.language_model, {"attention_mask": pairs.keep, "use_cache": False}
    inputs["inputs_embeds"] = prompt_embeddings(model, prompter, pairs)

    def loss(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = hidden if prompter.t5 else language.get_output_embeddings()(hidden)  # a T5 has applied its head
        return F.cross_entropy(logits.float(), targets, reduction="none")

    if prompter.t5:
        shifted = F.pad(pairs.answers[:, :-1], (1, 0), value=language.config.decoder_start_token_id)
        hidden = language(**inputs, decoder_input_ids=shifted).logits
    else:
        hidden = language.base_model(**inputs).last_hidden_state
    hidden = hidden.flatten(0, 1).index_select(0, pairs.sources)  # (supervised, width)
    if len(hidden) <= LOSS_CHUNK:
        return loss(hidden, pairs.targets)
    chunks = zip(hidden.split(LOSS_CHUNK), pairs.targets.split(LOSS_CHUNK), strict=True)
    return torch.cat([checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks])


def micro_steps(prompter: Prompter, batch: common.Batch, supervised: int) -> Iterator[tuple[Pairs, Any, float]]:
    """Each micro-step's rows, the keys of all ranks' images, and the weight of its losses in the step's."""
    opts, side = prompter.opts, prompter.opts.image_size or 0
    if opts.stage == 2:  # dividing by the whole step's supervised tokens makes any split of its rows equivalent
        yield from ((pairs, None, 1 / supervised) for pairs in batch.packs)
        return
    ranks = common.gather([[pairs.pictures[i].key for i in pairs.which] for pairs in batch.packs])
    for micro in range(max(map(len, ranks))):
        keys: list[list[str]] = [own[micro] if micro < len(own) else [] for own in ranks]
        if keys[common.rank()]:
            yield batch.packs[micro], keys, 1 / sum(map(len, ranks))
        else:  # a rank with no rows still has to take part in the exchanges, with a row that counts for nothing
            blank = Picture("", 0, torch.zeros(3, side, side, dtype=torch.uint8), None)
            yield prompter.pairs([Row(Sample((), ()), [0, 0], [0, 0], [blank])]), keys, 0


# ----------------------------------------------------------------------------------------------------------- evaluation


def generate(model: Any, prompter: Prompter, pairs: Pairs) -> list[list[int]]:
    opts, ids = prompter.opts, torch.full_like(pairs.ids[:, :1], prompter.tokenizer.bos_token_id or 0)
    if opts.stage == 1:  # the Q-Former is small and captions are short, so there is no KV cache
        patches = image_features(model, prompter, pairs.pictures).index_select(0, pairs.which)
        longest = min(opts.max_new_tokens, prompter.config.qformer_config.max_position_embeddings)
        answers = common.Answers(len(ids), prompter.stops, longest)
        while any(answers.open):
            hidden = qformer(model, patches, ids, ids >= 0, causal=True)[1][:, -1]
            answers.add(tokens := common.pick_tokens(caption_logits(model, hidden), opts))
            ids = torch.cat([ids, tokens[:, None]], 1)
        return answers.ids
    language, stop = model.language_model, prompter.stops[0]
    sampling = {"do_sample": True, "temperature": opts.temperature, "top_k": opts.top_k, "top_p": opts.top_p}
    settings = {"max_new_tokens": max(1, opts.max_new_tokens), "eos_token_id": stop, "pad_token_id": stop}
    settings["decoder_start_token_id"] = getattr(language.config, "decoder_start_token_id", None)
    language.generation_config = transformers.GenerationConfig(**settings, **sampling if opts.temperature else {})
    embeddings = prompt_embeddings(model, prompter, pairs)
    output = language.generate(inputs_embeds=embeddings, attention_mask=pairs.keep.long())
    return [[i for i in row[prompter.t5 :] if i != stop] for row in output.tolist()]  # a T5 starts with a filler


def answer(model: Any, prompter: Prompter, pairs: Pairs) -> list[str]:
    with common.inference(prompter.opts):
        answers = generate(model, prompter, pairs.to(prompter.opts.device))
    return [prompter.decode(ids, skip_special_tokens=True).strip() for ids in answers]


def match_scores(model: Any, prompter: Prompter, path: str, texts: list[list[int]]) -> Tensor:
    """The matching head's logits for one image and many texts."""
    patches, size = image_features(model, prompter, [prompter.picture(path)]), prompter.opts.eval_batch_size
    batches = [[part.to(patches.device) for part in pad(texts[i : i + size])] for i in range(0, len(texts), size)]
    return torch.cat([matching_logits(model, patches.expand(len(ids), -1, -1), ids, keep) for ids, keep in batches])


def best_matches(images: Tensor, texts: Tensor, k: int) -> list[tuple[Tensor, Tensor]]:
    """The cosines and indices of each image's k nearest texts, then the reverse, in blocks of about 128 MB."""
    some = [max(1, 2**25 // (len(others) * images.shape[1])) for others in (texts, images)]
    i2t = [similarity(block, texts).topk(min(k, len(texts))) for block in images.split(some[0])]
    t2i = [similarity(images, block).T.topk(min(k, len(images))) for block in texts.split(some[1])]
    return [(torch.cat([b.values for b in way]).cpu(), torch.cat([b.indices for b in way]).cpu()) for way in (i2t, t2i)]


def recalls(model: Any, prompter: Prompter, samples: list[Sample], vectors: dict[str, Tensor]) -> dict[str, float]:
    """Recall both ways. An image counts its best caption. As in LAVIS, texts get three tokens more than in training."""
    opts, paths, k = prompter.opts, {path: i for i, path in enumerate(sorted(vectors))}, prompter.opts.rerank
    captions = [prompter.caption(sample.turns[-1].content, extra=3) for sample in samples]
    batches = (pad(captions[i : i + opts.eval_batch_size]) for i in range(0, len(captions), opts.eval_batch_size))
    texts = torch.cat([text_vectors(model, ids.to(opts.device), keep.to(opts.device)) for ids, keep in batches])
    images, owner = torch.stack([vectors[path] for path in paths]), torch.tensor([paths[s.images[0]] for s in samples])
    (i2t, near_texts), (t2i, near_images) = best_matches(images.to(opts.device), texts, max(10, k))
    logits = [torch.zeros_like(i2t[:, :k]), torch.zeros_like(t2i[:, :k])]
    for path, i in list(paths.items())[common.rank() :: common.world_size()] if k else []:  # each image is read once
        own, asking = near_texts[i, :k].tolist(), near_images[:, :k] == i
        scores = match_scores(model, prompter, path, [captions[j] for j in own + asking.nonzero()[:, 0].tolist()])
        logits[0][i], logits[1][asking] = scores[: len(own), 1].cpu(), scores[len(own) :, 1].cpu()
    for cosines, near, own_logits in zip((i2t, t2i), (near_texts, near_images), logits, strict=True):
        near[:, :k] = near.gather(1, (cosines[:, :k] + common.all_reduce(own_logits)).argsort(descending=True))
    hits = {"i2t": owner[near_texts] == torch.arange(len(paths))[:, None], "t2i": near_images == owner[:, None]}
    return {f"{way}_r{n}": hit[:, :n].any(1).double().mean().item() for way, hit in hits.items() for n in (1, 5, 10)}


def describe_images(model: Any, prompter: Prompter, samples: list[Sample]) -> tuple[dict[str, str], dict[str, Tensor]]:
    """A generated caption and the query vectors of each sample's image, from all ranks."""
    opts, captions, vectors = prompter.opts, dict[str, str](), dict[str, Any]()
    for batch in common.eval_batches(samples, prompter.batch, opts):
        for pairs in batch.packs:
            paths = [sample.images[0] for sample in pairs.samples]
            captions |= zip(paths, answer(model, prompter, pairs), strict=True)
            with common.inference(opts):
                queries = qformer(model, image_features(model, prompter, pairs.pictures))[0]
                vectors |= zip(paths, image_vectors(model, queries).cpu()[pairs.which].numpy(), strict=True)
    for more_captions, more_vectors in common.gather((captions, vectors)):
        captions, vectors = captions | more_captions, vectors | more_vectors
    return captions, {path: torch.tensor(vector) for path, vector in vectors.items()}


def evaluate(model: Any, prompter: Prompter, samples: list[Sample], log: common.RunLog, step: int | None) -> Any:
    opts, results, skipped, losses = prompter.opts, [], [], []
    answers: dict[Any, str] = {}
    model.eval()
    for batch in common.eval_batches(samples, prompter.batch, opts, shuffle=opts.stage == 1):  # images to contrast
        skipped += batch.skipped
        for pairs in batch.prompts:
            answers |= zip([sample.question for sample in pairs.samples], answer(model, prompter, pairs), strict=True)
        for pairs in batch.packs:
            with common.inference(opts):
                if opts.stage == 2:
                    results += common.results(pairs, token_losses(model, prompter, pairs.to(opts.device)), answers)
                    continue
                common.seed(opts.seed, pairs.samples[0].index)  # the same negatives at every evaluation
                keys = [[pairs.pictures[i].key for i in pairs.which]]
                three, tokens = stage_1_losses(model, prompter, pairs.to(opts.device), keys)
                losses.append(three.cpu() * len(pairs.ids))
                results += common.results(pairs, tokens, {})
    everyone = sorted((result for share in common.gather(results) for result in share), key=lambda r: r.sample.index)
    if opts.stage == 2 or not everyone:
        return log.evaluation(step, results, skipped)

    scored = [result.sample for result in everyone]
    captions, vectors = describe_images(model, prompter, list({s.images: s for s in scored}.values()))
    with common.inference(opts):
        scores = recalls(model, prompter, scored, vectors)
    itc, itm, _ = (common.all_reduce(sum(losses, torch.zeros(3))) / len(everyone)).tolist()
    lm = sum(result.loss for result in everyone) / sum(result.tokens for result in everyone)
    results = [result._replace(prediction=captions[result.sample.images[0]]) for result in results]
    return log.evaluation(step, results, skipped, loss=itc + itm + lm, loss_itc=itc, loss_itm=itm, loss_lm=lm, **scores)


def ask(opts: Options, prompter: Prompter) -> None:
    """Caption or answer; or in stage 1 rank the texts, each with its share of the contrastive softmax."""
    if opts.stage == 2 and len(opts.prompt) > 1:
        common.fail("stage 2 answers one --prompt; put it in quotes")
    row = prompter.row(common.question(opts.image, "".join(opts.prompt) if opts.stage == 2 else ""))
    model, texts = load_model(opts)[0], [prompter.caption(text) for text in opts.prompt if opts.stage == 1]
    if not texts:
        print(answer(model, prompter, prompter.pairs([row.prompt()]))[0])
        return
    with common.inference(opts):
        image = image_vectors(model, qformer(model, image_features(model, prompter, row.pictures))[0])
        cosines = similarity(image, text_vectors(model, *(part.to(opts.device) for part in pad(texts))))[0]
        shares = (cosines / model.temp).softmax(0)
        matches = match_scores(model, prompter, opts.image[0], texts).softmax(1)
    for i in cosines.argsort(descending=True).tolist():
        print(f"{shares[i]:.3f}  cosine {cosines[i]:.3f}  match {matches[i, 1]:.3f}  {opts.prompt[i]}")


# ------------------------------------------------------------------------------------------------------------- training


def open_cache(model: Any, prompter: Prompter) -> None:
    """Name all that `encode_images` depends on, besides the image."""
    opts, config = prompter.opts, prompter.config
    if not (opts.train_vision or opts.augment):
        frozen = model.vision_model.parameters()
        prompter.cache.open(opts, frozen, config.vision_config.to_dict(), config.pixels, opts.image_size)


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
    stop, names = common.StopSignal(), ["loss_itc", "loss_itm", "loss_lm"] if opts.stage == 1 else ["loss_lm"]
    for batch in common.train_batches(data, prompter.batch, opts, rows, range(step, steps)):
        if val and (step == 0 or common.every(step, opts.eval_every)):
            evaluate(model, prompter, val, log, step)
        model.train()
        model.vision_model.train(opts.train_vision)
        common.seed(opts.seed, step, common.rank())
        share = common.cosine_schedule(step, steps, opts.warmup)
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * share

        supervised = log.count(batch)
        total = scaler.scale(torch.zeros(len(names), device=device))  # also starts the scaler on a rank with no rows
        for pairs, keys, weight in micro_steps(prompter, batch, supervised):
            # Autocast's cache would hand a weight that it cast without gradient to a later use that needs one.
            with torch.autocast(device.type, dtype, enabled=opts.dtype != "fp32", cache_enabled=False):
                if opts.stage == 1:
                    losses = weight * stage_1_losses(model, prompter, pairs.to(device), keys)[0]
                else:
                    losses = weight * token_losses(model, prompter, pairs.to(device)).sum(0, keepdim=True)
            if losses.requires_grad:  # rows without images do not reach a Q-Former that trains alone
                scaler.scale(losses.sum()).backward()
            total += losses.detach()

        common.all_reduce(gradients)
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(parameters, opts.grad_clip or math.inf)
        *parts, grad_norm = torch.cat([common.all_reduce(total), norm[None]]).tolist()  # the step's one wait
        if supervised and math.isfinite(sum(parts) + grad_norm):
            optimizer.step()
        scaler.update()
        gradients.zero_()
        if opts.stage == 1:
            model.temp.data.clamp_(0.001, 0.5)  # BLIP-1's guard, which a healthy run never meets

        step += 1
        each = dict(zip(names, parts, strict=True))
        log.step(step, loss=sum(parts) if supervised else None, **each, lr=opts.lr * share, grad_norm=grad_norm)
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


def export(opts: Options, prompter: Prompter) -> None:
    model, config = load_model(opts)[0], prompter.config
    common.merge_adapters(model)
    eva, whole = config.vision_config.model_type == "blip_2_vision_model", not (opts.bert_model or opts.text_model)
    weights = {n: t.detach() for n, t in common.named_weights(model, tied=whole).items() if ".lora_" not in n}
    head = {name: weights.pop(name) for name in list(weights) if re.match("caption_|temp", name)}
    tensors = {n.replace("ln_vision", "vision_model.post_layernorm") if eva else n: t for n, t in weights.items()}
    side, dtype = opts.image_size, common.DTYPES.get(opts.dtype)
    size: Any = {"image_size": side} if side != config.vision_config.image_size else {}
    if whole:
        common.write_release(opts, tensors, **size)
    else:  # no release to follow. transformers' classes take it if the tower is BLIP-2's own
        kind = "Blip2ForImageTextRetrieval" if opts.stage == 1 else "Blip2ForConditionalGeneration"
        settings = config.to_dict() | size | {"architectures": [kind], "dtype": None}
        settings |= {"image_token_index": config.text_config.vocab_size - 1 if opts.stage == 2 else None}
        settings |= {} if eva else {"model_type": "vltune-blip-2", "tower": settings.pop("vision_config")}
        pixels = {f"image_{name}": value for name, value in settings.pop("pixels").items()}
        pixels |= {"image_processor_type": "BlipImageProcessor", "size": {"height": side, "width": side}}
        with common.staged(opts.out) as folder:
            save_file({name: tensor.to(dtype) for name, tensor in tensors.items()}, folder / "model.safetensors")
            common.write_json(folder / "config.json", settings)
            common.write_json(folder / "preprocessor_config.json", pixels)
            prompter.tokenizer.save_pretrained(folder)
    if head:
        torch.save(head, Path(opts.out, HEAD_FILE))


def main(argv: Sequence[str] | None = None) -> None:
    opts = common.parse_options(Options, argv, __doc__)
    memory = "--grad-checkpointing, or a lower --batch-size, --eval-batch-size or --image-size"
    with common.clear_errors(memory), common.RunLog(opts) as log:
        common.set_up(opts)
        prompter, prompt = Prompter(opts, load_config(opts)), " ".join(opts.prompt)
        data, val = common.load_data(opts, prompt, log) if opts.mode not in ("ask", "export") else ([], [])
        if opts.mode == "train":
            if opts.stage == 1 and opts.batch_size * common.world_size() < 2:
                common.fail("stage 1 contrasts the rows of a micro-step; raise --batch-size to at least 2")
            train(opts, prompter, data, val, log)
        elif opts.mode == "eval":
            model = load_model(opts)[0]
            open_cache(model, prompter)  # retrieval reads each image several times
            evaluate(model, prompter, data, log, None)
        elif opts.mode == "ask":
            ask(opts, prompter)
        elif opts.mode == "export":
            export(opts, prompter)
        else:
            common.check(data, prompter.row, prompter.decode, log)


if __name__ == "__main__":
    main()
