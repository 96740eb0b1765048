"""Fine-tune InternVL 2, 2.5 or 3, or join any vision encoder and language model in its manner.

python train_internvl.py --data train.jsonl --val-fraction 0.05 --image-size 224 --image a.jpg b.jpg
torchrun --nproc-per-node 8 train_internvl.py --data train.jsonl --model OpenGVLab/InternVL2_5-8B
python train_internvl.py --data train.jsonl --vision-model facebook/dinov2-small --text-model openai-community/gpt2
python train_internvl.py --mode eval --init runs/internvl --data test.jsonl --out runs/test
python train_internvl.py --mode ask --init runs/internvl --image a.jpg b.jpg c.jpg --weights 1 1 -1
python train_internvl.py --mode export --init runs/internvl --out merged
"""

import inspect
import math
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import peft
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.checkpoint import checkpoint
from transformers.models.internvl.modeling_internvl import InternVLMultiModalProjector

import common
from common import Count, Fraction, Pack, Picture, Row, Sample

# -------------------------------------------------------------------------------------------------------------- options


@dataclass
class Options(common.Options):
    """The defaults are the authors' recipe. Paths, devices, logging and sampling are in common.Options."""

    model: str = "OpenGVLab/InternVL2-4B"  # hub id or folder, as released or in the -hf layout
    vision_model: str | None = None  # use this DINOv2, ViT, CLIP or SigLIP as the tower, with a fresh projector
    text_model: str | None = None  # use this causal language model, with a fresh projector
    out: str = "runs/internvl"  # the run folder
    prompt: str = "Describe this image."  # the question for caption rows, probes and --mode ask
    template: str | None = None  # one of the script's TEMPLATES; by default the checkpoint's
    image_size: Count | None = None  # side of a tile; by default the checkpoint's
    max_tiles: Count | None = None  # in a row, besides thumbnails; by default the checkpoint's, up to 6
    pool: bool = False  # reduce each image to one token, the mean
    weights: list[Annotated[float, -1e9, 1e9]] = field(default_factory=list)  # ask about this sum of the --image
    max_length: Count = 4096  # longer rows are skipped
    tune: Literal["lora", "full", "frozen"] = "lora"  # how the language model trains
    train_vision: bool = False  # unfreeze the tower
    train_projector: bool = False  # unfreeze the MLP between tower and language model; a fresh one always trains
    lora_rank: Count = 16  # width of the adapters
    lora_alpha: float | None = None  # adapters are scaled by alpha / rank; by default twice the rank
    lora_dropout: Fraction = 0.05  # on the adapters' input
    lora_targets: list[str] = field(default_factory=list)  # layer names; by default every projection
    quantize: Literal["4bit", "8bit"] | None = None  # QLoRA: store the frozen language model in fewer bits
    epochs: Count = 1  # passes over the data
    max_steps: Count | None = None  # or this many steps, cycling the data
    batch_size: Count = 16  # rows per device per micro-step; memory is bounded by --pack-tokens
    grad_accum: Count = 1  # micro-steps in a step
    lr: float | None = None  # peak rate; by default 4e-5, or 5e-4 with a fresh projector
    vision_lr: float | None = None  # by default --lr
    projector_lr: float | None = None  # by default --lr
    schedule: Literal["cosine"] = "cosine"  # the rate after the warm-up
    warmup: Fraction = 0.03  # share of the steps
    weight_decay: float = 0.01  # on matrices only
    grad_clip: float = 1.0  # largest gradient norm; 0 for no limit

    recalled = ("model", "revision", "vision_model", "text_model", "prompt", "template", "image_size", "max_tiles",
                "pool", "max_length", "tune", "train_vision", "train_projector", "quantize")  # fmt: skip


# ---------------------------------------------------------------------------------------------------------------- model

RENAMES = {  # from the original releases to transformers' classes, which give the same numbers
    r"^vision_model\.encoder\.layers": "vision_tower.encoder.layer",
    r"^vision_model(.*)class_embedding": r"vision_tower\1cls_token",
    r"^vision_model(.*)position_embedding": r"vision_tower\1position_embeddings",
    r"^vision_model(.*)patch_embedding": r"vision_tower\1patch_embeddings.projection",
    r"\.attn\.proj": ".attention.projection_layer",
    r"\.norm1": ".layernorm_before",
    r"\.norm2": ".layernorm_after",
    r"\.ls(\d)": r".lambda_\1",
    r"^mlp1\.0": "multi_modal_projector.layer_norm",
    r"^mlp1\.1": "multi_modal_projector.linear_1",
    r"^mlp1\.3": "multi_modal_projector.linear_2",
    r"tok_embeddings": "embed_tokens",  # InternLM2 is Llama under other names
    r"^language_model\.output": "language_model.lm_head",
    r"attention\.wo": "self_attn.o_proj",
    r"feed_forward\.w1": "mlp.gate_proj",
    r"feed_forward\.w2": "mlp.down_proj",
    r"feed_forward\.w3": "mlp.up_proj",
    r"attention_norm": "input_layernorm",
    r"ffn_norm": "post_attention_layernorm",
}


def native_rows(name: str, rows: int, text: Any) -> dict[str, Tensor | slice]:
    """Where the rows of an original tensor belong. Loading reads this one way, and exporting the other."""
    for old, new in RENAMES.items():
        name = re.sub(old, new, name)
    if ".attn.qkv." in name:  # all q, all k, all v
        fused, split, parts = "attn.qkv", "attention", torch.arange(rows).chunk(3)
    elif ".wqkv." in name:  # for each key-value head: its query heads, its key, its value
        index = torch.arange(rows).view(text.num_key_value_heads, -1, text.hidden_size // text.num_attention_heads)
        fused, split, parts = "attention.wqkv", "self_attn", (index[:, :-2], index[:, -2], index[:, -1])
    else:
        return {name: slice(None)}
    return {name.replace(fused, f"{split}.{kind}_proj"): parts[i].flatten() for i, kind in enumerate("qkv")}


def places(name: str, rows: int, config: Any) -> dict[str, Tensor | slice]:
    if config.original:
        return native_rows(name, rows, config.text_config)
    newer = {"model.language_model.": "language_model.model.", "model.": "", "lm_head.": "language_model.lm_head."}
    return {re.sub(r"^(model\.(language_model\.)?|lm_head\.)", lambda match: newer[match[0]], name): slice(None)}


def release_config(opts: Options) -> Any:
    """The release's config for transformers' classes, with `settings` for what those have no place for."""
    raw = common.read_mapping(common.model_folder(opts.model, opts.revision) / "config.json")
    if raw.get("model_type") not in ("internvl_chat", "internvl"):
        common.fail(f"{opts.model} is a {raw.get('model_type')} model, not InternVL; use the script of its family")
    original, vision, text = "llm_config" in raw, raw["vision_config"], raw.get("llm_config") or raw["text_config"]
    if vision.get("qk_normalization") or vision.get("use_qk_norm") or vision.get("norm_type") == "rms_norm":
        common.fail(f"{opts.model} has the larger tower of InternVL 26B and up, which is not supported; use 1B to 14B")
    usual = {"downsample_ratio": 0.5, "select_layer": -1, "vision_feature_layer": -1, "ps_version": "v2"}
    if odd := [key for key, value in usual.items() if raw.get(key, value) != value]:
        common.fail(f"{opts.model} has an unusual {odd[0]}, which is not supported; use InternVL 2, 2.5 or 3")
    if original:
        kept = "hidden_size intermediate_size num_attention_heads num_hidden_layers image_size patch_size"
        vision = {k: vision[k] for k in [*kept.split(), "layer_norm_eps"]} | {"attention_bias": vision["qkv_bias"]}
        text = {key: value for key, value in text.items() if key not in ("auto_map", "attn_implementation")}
        text |= {"model_type": text["model_type"].replace("internlm2", "llama"), "tie_word_embeddings": False}
    if "dynamic" in str(text.get("rope_scaling")):  # idle at the lengths allowed here, but it waits for the GPU
        text["rope_scaling"] = None
    config = transformers.InternVLConfig(text_config=text)
    config.vision_config = transformers.AutoConfig.for_model(**{"model_type": "internvl_vision"} | vision)
    config.original, config.settings = original, {
        "template": raw.get("template", "phi3-chat" if text["model_type"] == "phi3" else "internvl2_5"),
        "system": raw.get("system_message"),
        "image_size": raw.get("force_image_size") or int(torch.tensor(config.vision_config.image_size).max()),
        "max_tiles": min(raw.get("max_dynamic_patch", 6), 6) if raw.get("dynamic_image_size", True) else 1,
        "thumbnail": raw.get("use_thumbnail", True),
    } | raw.get("vltune", {})  # fmt: skip
    return config


def load_config(opts: Options) -> Any:
    """The release's config, with either half replaced if that is asked for."""
    if opts.vision_model and opts.text_model:
        config = transformers.InternVLConfig(original=False, settings={})
    else:
        config = release_config(opts)
    if opts.vision_model:
        config.vision_config, pixels = common.tower_config(opts.vision_model)
        side = 2 * config.vision_config.patch_size
        config.settings |= pixels | {"image_size": min(config.vision_config.image_size, 448) // side * side}
        config.settings |= {"max_tiles": 1, "thumbnail": True}
    if opts.text_model:
        config.text_config = common.part_config(opts.text_model)
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config.text_config), None)
        if not (kind and kind._supports_sdpa and "position_ids" in inspect.signature(kind.forward).parameters):
            common.fail(f"--text-model {opts.text_model} is not a causal language model with SDPA and position ids")
        config.settings |= {"template": None, "system": None}
    return config


def build(config: Any, opts: Options, dtype: Any, quantize: str | None) -> Any:
    """Tower, projector and language model, under the names of the -hf layout."""
    parts: dict[str, dict[str, Tensor]] = {"vision_tower": {}, "multi_modal_projector": {}, "language_model": {}}
    if not (opts.vision_model and opts.text_model):
        folder, release = common.model_folder(opts.model, opts.revision, weights=True), release_config(opts)
        for name, tensor in common.read_tensors(*common.weight_files(folder)).items():
            for place, rows in places(name, len(tensor), release).items():
                parts.setdefault(place.partition(".")[0], {})[place.partition(".")[2]] = tensor[rows]
        common.require_match(folder, [], list(parts)[3:], [])

    def source(name: str | None, part: str) -> dict[str, Any]:
        where = {"folder": common.model_folder(name, weights=True)} if name else {"state_dict": parts[part]}
        return {"folder": None, "opts": opts, "dtype": dtype} | where

    model, text = nn.ModuleDict(), transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config.text_config)]
    model["vision_tower"] = common.load_tower(config.vision_config, **source(opts.vision_model, "vision_tower"))
    how: Any = source(opts.text_model, "language_model") | {"quantize": quantize, "keep": ["lm_head", "embed_out"]}
    model["language_model"] = common.load_pretrained(text, config=config.text_config, **how)
    projector = model["multi_modal_projector"] = InternVLMultiModalProjector(config)
    if not (opts.vision_model or opts.text_model):
        common.load_strictly(projector, parts["multi_modal_projector"], opts.model)
    projector.to(opts.device, None if opts.train_projector or dtype == "auto" else dtype)
    return model


def part_of(name: str) -> str:
    if ".lora_" in name:
        return "adapter"
    return {"vision_tower": "vision", "multi_modal_projector": "projector"}.get(name.partition(".")[0], "language")


def load_model(opts: Options) -> tuple[Any, dict[str, nn.Parameter], Any]:
    """The model; the weights that train or have trained, in fp32; and the config of its adapter, if it has one."""
    learnt, adapter = common.read_run(opts.init, lora_dropout=opts.lora_dropout)
    dtype = common.DTYPES.get(opts.dtype, "auto")
    quantize = opts.quantize if opts.mode != "export" else None  # adapters merge into the unquantised weights
    if quantize and opts.tune == "full":
        common.fail("quantised weights cannot train; give --quantize none, or use --tune lora")
    model = build(load_config(opts), opts, dtype, quantize)

    if not adapter and opts.tune == "lora" and opts.mode == "train":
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
        for half in (model.vision_tower, model.language_model):
            half.activation_checkpointing_enable()
    if opts.compile:
        for layer in model.language_model.modules():
            if isinstance(layer, transformers.GradientCheckpointingLayer):
                layer.compile(dynamic=True)
    return model.eval(), tuned, adapter


# ---------------------------------------------------------------------------------------------------- prompt and labels

SYSTEM_2 = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。"
)
SYSTEM_2_5 = (
    "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)
TEMPLATES = {  # the system text; a turn's first token, its header, its last token, and the text after that
    "phi3-chat": (SYSTEM_2, "<|{role}|>", "", "<|end|>", ""),
    "internlm2-chat": (SYSTEM_2, "<|im_start|>", "{role}\n", "<|im_end|>", ""),
    "Hermes-2": (SYSTEM_2, "<|im_start|>", "{role}\n", "<|im_end|>", ""),
    "internvl2_5": (SYSTEM_2_5, "<|im_start|>", "{role}\n", "<|im_end|>", "\n"),
    "chatml": ("", "<|im_start|>", "{role}\n", "<|im_end|>", "\n"),  # for a --text-model that has these tokens
    "plain": ("", "", "{role}:\n", "", "\n"),  # for any other: answers end with its own end token
}
GROUNDING = re.compile(r"(</?(?:ref|box|quad)>)")


def tile_grid(width: int, height: int, most: int, size: int) -> tuple[int, int]:
    """The columns and rows nearest in shape to the image. Of equals, a larger grid wins if the image half fills it."""
    best, error = (1, 1), math.inf
    for columns, rows in sorted(((c, r) for c in range(1, most + 1) for r in range(1, most // c + 1)), key=math.prod):
        off = abs(width / height - columns / rows)
        if off < error or (off == error and width * height > size * size * columns * rows / 2):
            best, error = (columns, rows), off
    return best


class Prompter:
    """Turns samples into rows, in the loading processes, and tokens back into text."""

    def __init__(self, opts: Options, config: Any) -> None:
        self.opts, self.cache, text = opts, common.FeatureCache(), config.text_config
        self.settings = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]} | config.settings
        folder = common.model_folder(opts.text_model or opts.model, None if opts.text_model else opts.revision)
        self.folder, listing = folder, folder / "tokenizer_config.json"
        added = common.read_mapping(listing).get("added_tokens_decoder") if listing.exists() else None
        self.pieces = bool(added and (folder / "tokenizer.model").exists())
        self.pieces &= self.settings["template"] not in (None, "chatml", "plain")
        if added and self.pieces:  # transformers' conversions of these two tokenizers give other ids
            self.tokenizer = common.sentence_pieces(folder / "tokenizer.model")
            self.special = {token["content"]: int(i) for i, token in added.items()}
            self.start = [self.tokenizer.bos_id()]
        else:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=text, trust_remote_code=False)
            self.special = self.tokenizer.get_added_vocab()
            self.start = [i for i in self.tokenizer.encode("a")[:1] if i == self.tokenizer.bos_token_id]

        fallback = "chatml" if "<|im_end|>" in self.special else "plain"
        opts.template = opts.template or self.settings["template"] or fallback
        if opts.template not in TEMPLATES or TEMPLATES[opts.template][3] not in ("", *self.special):
            common.fail(f"the template {opts.template} does not fit; choose a --template of {', '.join(TEMPLATES)}")
        self.stops = [self.special[end] if (end := TEMPLATES[opts.template][3]) else self.tokenizer.eos_token_id]
        if opts.template == "phi3-chat" and self.pieces:  # a lone space, which the authors' old tokenizer left there
            self.start.append(self.tokenizer.piece_to_id("▁"))
        self.reserved = {i for name, i in self.special.items() if name[0] in "<[" and name != "<unk>"}

        for name in ("image_size", "max_tiles", "pool"):
            setattr(opts, name, getattr(opts, name) or self.settings.get(name, False))
        self.size, self.tiles = opts.image_size or 0, opts.max_tiles or 0
        self.side, rest = divmod(self.size, 2 * int(torch.tensor(config.vision_config.patch_size).max()))  # in tokens
        if rest:
            common.fail(f"--image-size must be a multiple of twice the patch size, {config.vision_config.patch_size}")
        limits = [getattr(text, name, None) or math.inf for name in ("max_position_embeddings", "sliding_window")]
        self.longest = min(opts.max_length, *limits)
        rope = getattr(text, "rope_parameters", None) or {}
        self.long_rope = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf

    def plain(self, text: str) -> list[int]:
        if not self.pieces:
            return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        if self.opts.template == "phi3-chat":  # the first two ids take up the space that sentencepiece puts in front
            return self.tokenizer.encode("\n" + text)[2:]
        return self.tokenizer.encode(text)

    def encode(self, text: str) -> list[int]:
        """Of the special tokens, only the grounding ones can be typed. The others stay text."""
        ids = []
        for piece in GROUNDING.split(text):
            if piece in self.special and GROUNDING.fullmatch(piece):
                ids.append(self.special[piece])
                continue
            for i in self.plain(piece):  # InternLM2's role tokens are also pieces, named [UNUSED_TOKEN_n]
                ids += [j for c in self.tokenizer.decode([i]) for j in self.plain(c)] if i in self.reserved else [i]
        return ids

    def decode(self, ids: list[int]) -> str:
        if not self.pieces:
            return self.tokenizer.decode(ids)
        names, text, run = {i: name for name, i in self.special.items()}, "", self.plain("a")
        for i in [*ids, -1]:  # each run of pieces starts with an "a", or it would lose its first space
            if i in names or i < 0:
                text, run = text + self.tokenizer.decode(run)[1:] + names.get(i, ""), self.plain("a")
            elif i < self.tokenizer.vocab_size():
                run.append(i)
        return text

    def tag(self, name: str) -> list[int]:
        return [self.special[name]] if name in self.special else []

    def picture(self, path: str, most: int, like: str | None = None) -> Picture:
        """The image in at most so many tiles and a thumbnail, cut as the image `like` would be."""
        key = self.cache.key(path, most, like and self.cache.key(like))
        if (features := self.cache.get(key)) is not None:
            return Picture(key, 1 if self.opts.pool else len(features), None, features)
        image, size = common.open_image(path, blend=False), self.size  # the authors drop alpha
        columns, rows = tile_grid(*(common.open_image(like) if like else image).size, most, size)
        tiles = common.resize(image, columns * size, rows * size).reshape(3, rows, size, columns, size)
        tiles = tiles.permute(1, 3, 0, 2, 4).flatten(0, 1)  # (tiles, 3, size, size)
        if len(tiles) > 1 and self.settings["thumbnail"]:
            tiles = torch.cat([tiles, common.resize(image, size, size)[None]])
        return Picture(key, 1 if self.opts.pool else len(tiles) * self.side**2, tiles, None)

    def row(self, sample: Sample) -> Row:
        row, paths, template = Row(sample), iter(sample.images), self.opts.template or ""
        system, start, header, end, after = TEMPLATES[template]
        system = self.settings.get("system") or system
        turns = [common.Turn("system", system)] if system and sample.turns[0].role != "system" else []
        row.add(self.start)
        for role, content, loss in [*turns, *sample.turns]:
            content = {"phi3-chat": content.lstrip(), "internlm2-chat": content.strip()}.get(template, content)
            row.add(self.tag(start.format(role=role)))
            if role == "assistant":
                row.add(self.encode(header.format(role=role)))
                row.prompt_length = len(row.ids)
                row.add(self.encode(content) + self.stops, supervised=loss)
            else:
                first, *rest = content.split("<image>") if role == "user" else [content]
                row.add(self.encode(header.format(role=role) + first))
                for piece in rest:
                    row.add(self.tag("<img>"))
                    row.add_picture(self.picture(next(paths), max(1, self.tiles // len(sample.images))))
                    row.add(self.tag("</img>") + self.encode(piece))
                row.add(self.tag(end))
            row.add(self.encode(after))
        # One position past this limit switches Phi-3's rotary frequencies for everything in the same forward pass.
        if max(len(row.ids), row.prompt_length + self.opts.max_new_tokens) > self.long_rope:
            row.kind = object()
        return row.checked(self.longest)

    def batch(self, samples: list[Sample], training: bool) -> common.Batch:
        return common.collate(samples, self.row, self.opts, training)


# ----------------------------------------------------------------------------------------------------------------- loss

LOSS_CHUNK = 1024  # supervised tokens whose logits exist at one time


def encode_images(model: Any, prompter: Prompter, images: list[Any]) -> list[Tensor]:
    """Run the tower on each image's tiles of bytes, and the projector too unless it trains."""
    opts, side, tower = prompter.opts, prompter.side, model.vision_tower
    pixels = torch.cat([tiles.to(opts.device, non_blocking=True) for tiles in images])
    pixels = common.standardise(pixels, prompter.settings["mean"], prompter.settings["std"])
    patches = common.run_tower(tower, pixels)[:, -4 * side**2 :]  # (tiles, patches, width), less any class token
    blocks = patches.reshape(len(pixels), side, 2, side, 2, -1).transpose(2, 3)  # the pixel shuffle: 2 x 2 become one
    features = blocks.reshape(len(pixels) * side**2, -1)  # (tokens, 4 x width)
    features = features if opts.train_projector else model.multi_modal_projector(features)
    return list(features.to(common.DTYPES[opts.dtype]).split([len(tiles) * side**2 for tiles in images]))


def image_features(model: Any, prompter: Prompter, pictures: list[Picture]) -> Tensor:
    """The vectors that fill the pictures' slots, (slots, width)."""
    opts, encode = prompter.opts, partial(encode_images, model, prompter)
    if opts.train_vision:
        parts = encode([picture.pixels for picture in pictures])
    else:
        parts = prompter.cache.features(pictures, encode, opts.device)
    features = model.multi_modal_projector(torch.cat(parts)) if opts.train_projector else torch.cat(parts)
    return torch.stack([part.mean(0) for part in features.split([len(p) for p in parts])]) if opts.pool else features


def hidden_states(model: Any, prompter: Prompter, pack: Pack, past: Any = None, features: Any = None) -> Tensor:
    embeddings = model.language_model.get_input_embeddings()(pack.ids.clamp(min=0))  # (tokens, width)
    if pack.pictures:
        features = image_features(model, prompter, pack.pictures) if features is None else features
        embeddings = pack.fill(embeddings, features)
    return decoder(model, embeddings, pack.positions, pack.mask(), past)


def decoder(model: Any, embeddings: Tensor, positions: Tensor, mask: Tensor, past: Any) -> Tensor:
    inputs = {"inputs_embeds": embeddings[None], "position_ids": positions, "attention_mask": mask[None, None]}
    return model.language_model.base_model(**inputs, cache=past, use_cache=past is not None).last_hidden_state[0]


def head(model: Any, hidden: Tensor) -> Tensor:
    logits = model.language_model.get_output_embeddings()(hidden).float()
    cap = getattr(model.language_model.config, "final_logit_softcapping", None)  # Gemma 2 as a --text-model
    return cap * torch.tanh(logits / cap) if cap else logits


def token_losses(model: Any, prompter: Prompter, pack: Pack) -> Tensor:
    """The loss of each supervised token. No other position gets logits, and many get them a chunk at a time."""

    def loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(head(model, hidden), targets, reduction="none")

    hidden = hidden_states(model, prompter, pack).index_select(0, pack.sources)  # (supervised, width)
    if len(hidden) <= LOSS_CHUNK:
        return loss(hidden, pack.targets)
    chunks = zip(hidden.split(LOSS_CHUNK), pack.targets.split(LOSS_CHUNK), strict=True)
    return torch.cat([checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks])


# ----------------------------------------------------------------------------------------------------------- evaluation


def generate(model: Any, prompter: Prompter, pack: Pack, features: Any = None) -> list[list[int]]:
    """Answer all of a pack's rows at once: each round adds one token to every branch of the tree."""
    opts, past = prompter.opts, transformers.DynamicCache()
    hidden = hidden_states(model, prompter, pack, past, features)[pack.last]  # (rows, width)
    mask, positions = pack.mask()[pack.last], pack.positions[:, pack.last]
    itself = torch.eye(len(hidden), dtype=torch.bool, device=hidden.device)
    answers = common.Answers(len(hidden), prompter.stops, opts.max_new_tokens)
    while answers.add(tokens := common.pick_tokens(head(model, hidden), opts)):
        mask, positions = torch.cat([mask, itself], 1), positions + 1
        hidden = decoder(model, model.language_model.get_input_embeddings()(tokens), positions, mask, past)
    return answers.ids


def answer(model: Any, prompter: Prompter, pack: Pack, features: Any = None) -> list[str]:
    hidden = prompter.reserved - {i for name, i in prompter.special.items() if GROUNDING.fullmatch(name)}
    with common.inference(prompter.opts):
        answers = generate(model, prompter, pack.to(prompter.opts.device), features)
    return [prompter.decode([i for i in ids if i not in hidden]).strip() for ids in answers]


def ask(model: Any, prompter: Prompter, images: list[str], weights: Sequence[float] = ()) -> str:
    """Answer --prompt about the images, or about their weighted sum, for which all are cut like the first."""
    opts, features = prompter.opts, None
    pack = common.merge_rows([prompter.row(common.question(images[:1] if weights else images, opts.prompt)).prompt()])
    if weights:
        pictures = [prompter.picture(path, prompter.tiles, None if opts.pool else images[0]) for path in images]
        with common.inference(opts):
            features = sum(w * image_features(model, prompter, [p]) for w, p in zip(weights, pictures, strict=True))
    return answer(model, prompter, pack, features)[0]


def probe(model: Any, prompter: Prompter, log: common.RunLog, step: int) -> None:
    opts, probes = prompter.opts, []
    for images, weights in [([path], []) for path in opts.image] + [(opts.image, opts.weights)] * bool(opts.weights):
        text = ask(model, prompter, images, weights)
        probes.append({"images": images, "weights": weights, "prompt": opts.prompt, "answer": text})
        common.say(f"  probe {' '.join(Path(path).name for path in images)} {weights or ''} -> {text!r}")
    log.write(step, probes=probes)


def evaluate(model: Any, prompter: Prompter, samples: list[Sample], log: common.RunLog, step: int | None) -> Any:
    opts, results, skipped = prompter.opts, [], []
    model.eval()
    if opts.image and step is not None and common.rank() == 0:
        probe(model, prompter, log, step)
    for batch in common.eval_batches(samples, prompter.batch, opts):
        answers: dict[Any, str] = {}
        for pack in batch.prompts:
            answers |= zip([sample.question for sample in pack.samples], answer(model, prompter, pack), strict=True)
        for pack in batch.packs:
            with common.inference(opts):
                results += common.results(pack, token_losses(model, prompter, pack.to(opts.device)), answers)
        skipped += batch.skipped
    return log.evaluation(step, results, skipped) if samples else {}


# ------------------------------------------------------------------------------------------------------------- training


def open_cache(model: Any, prompter: Prompter) -> None:
    """Name all that `encode_images` depends on, besides the image."""
    opts, parts = prompter.opts, [*model.vision_tower.parameters(), *model.multi_modal_projector.parameters()]
    if not opts.train_vision:
        frozen = [parameter for parameter in parts if not parameter.requires_grad]
        prompter.cache.open(opts, frozen, model.vision_tower.config.to_dict(), prompter.size, prompter.settings)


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
        if (val or opts.image) and (step == 0 or common.every(step, opts.eval_every)):
            evaluate(model, prompter, val, log, step)
        model.train()
        model.vision_tower.train(opts.train_vision)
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
    if val or opts.image:
        evaluate(model, prompter, val, log, step)
    common.say(f"trained for {step} steps; use the weights with --init {opts.out}")


# ---------------------------------------------------------------------------------------------------------------- modes


def export(opts: Options, prompter: Prompter) -> None:
    model, config = load_model(opts)[0], load_config(opts)
    common.merge_adapters(model)
    tensors = common.named_weights(model, tied=True)
    chosen = {name: getattr(opts, name) for name in ("template", "image_size", "max_tiles", "pool")}
    if opts.vision_model or opts.text_model:  # no release to follow, so it takes the -hf layout
        stored = {n: t.detach() for n, t in common.named_weights(model).items() if ".lora_" not in n}
        halves = {name: getattr(config, name).to_dict() for name in ("vision_config", "text_config")}
        with common.staged(opts.out) as folder:
            for file in prompter.folder.iterdir():
                if re.match("tokenizer|vocab|merges|added_tokens|special_tokens", file.name):
                    shutil.copyfile(file, folder / file.name)
            save_file({n: t.to(common.DTYPES.get(opts.dtype)) for n, t in stored.items()}, folder / "model.safetensors")
            settings = {"model_type": "internvl", "vltune": prompter.settings | chosen}
            common.write_json(folder / "config.json", settings | halves)
        return
    folder, renamed = common.model_folder(opts.model, opts.revision), {}
    for name, old in common.read_tensors(*common.weight_files(folder)).items():
        renamed[name] = torch.empty_like(old, dtype=common.DTYPES.get(opts.dtype))
        for place, rows in places(name, len(old), config).items():
            renamed[name][rows] = tensors[place].detach().to(renamed[name].dtype)
    changed = {name: value for name, value in chosen.items() if value != config.settings.get(name, False)}
    settings = {"vltune": prompter.settings | chosen, "force_image_size": opts.image_size, "template": opts.template}
    common.write_release(opts, renamed, **settings if changed else {})


def main(argv: Sequence[str] | None = None) -> None:
    opts = common.parse_options(Options, argv, __doc__)
    joined = bool(opts.vision_model or opts.text_model)
    fresh = joined and "projector" not in map(part_of, common.read_run(opts.init)[0])  # it has not trained yet
    opts.train_projector |= fresh
    if opts.lr is None:
        opts.lr = 5e-4 if fresh else 4e-5
    if opts.weights and len(opts.weights) != len(opts.image):
        common.fail(f"--weights needs one number for each --image: {len(opts.image)}, not {len(opts.weights)}")
    memory = "--grad-checkpointing, --quantize 4bit, or a lower --max-tiles, --image-size or --pack-tokens"
    with common.clear_errors(memory), common.RunLog(opts) as log:
        common.set_up(opts)
        data, val = common.load_data(opts, opts.prompt, log) if opts.mode not in ("ask", "export") else ([], [])
        prompter = Prompter(opts, load_config(opts))
        if opts.mode == "train":
            for path in opts.image:  # a bad probe is better found before the weights load
                prompter.row(common.question([path], opts.prompt))
            train(opts, prompter, data, val, log)
        elif opts.mode == "eval":
            evaluate(load_model(opts)[0], prompter, data, log, None)
        elif opts.mode == "ask":
            print(ask(load_model(opts)[0], prompter, opts.image, opts.weights))
        elif opts.mode == "export":
            export(opts, prompter)
        else:
            common.check(data, prompter.row, prompter.decode, log)


if __name__ == "__main__":
    main()
