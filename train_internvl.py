"""Fine-tune InternVL 2, 2.5, 3 or 3.5, or its design with any vision encoder and language model.

python train_internvl.py --data train.jsonl --image-size 224 --image a.jpg b.jpg
torchrun --nproc-per-node 8 train_internvl.py --data train.jsonl --model OpenGVLab/InternVL2_5-8B
python train_internvl.py --data train.jsonl --vision-model facebook/dinov2-small \\
    --text-model HuggingFaceTB/SmolLM2-135M-Instruct
python train_internvl.py --mode check --data train.jsonl
python train_internvl.py --mode eval --init runs/internvl --data test.jsonl --out runs/test
python train_internvl.py --mode predict --init runs/internvl --data photos/ --out answers
python train_internvl.py --mode ask --init runs/internvl --image a.jpg b.jpg c.jpg --weights 1 1 -1
python train_internvl.py --mode export --init runs/internvl --out merged
"""

# train_smolvlm.py is the script to read first, and vltune/api.py explains all that this inherits.
# The vision encoder and language model are transformers' classes, run by vltune/model/any_model.py.

# Import common first, because it says what to install if a dependency is missing.
if not __package__:
    import common
else:  # as vltune.train_internvl, in a program that may have a `common` of its own
    import vltune.common as common  # type: ignore[no-redef]

import json
import math
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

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
    Picture,
    Row,
    Sample,
    Saved,
)
from vltune.api import Tree, fail
from vltune.data import boxes
from vltune.model import any_model, processors, pretrained, vocabulary
from vltune.run import migrate

# ------------------------------------------------------------------------------------------ options

Weight = Annotated[float, -1e9, 1e9]
PROBING = api.Modes("train ask")
JOINED = "vltune_joined"  # the model_type of an export with a --vision-model or --text-model


@dataclass
class Options(api.Options):
    """configs/internvl.yaml has the authors' recipe. --help also lists what all scripts share."""

    # a Hugging Face id or a folder, in the original or the -hf layout
    model: str = "OpenGVLab/InternVL2-4B"
    # use this DINOv2, ViT, CLIP or SigLIP as the vision encoder, and train a new projector
    vision_model: FromInit[str | None] = None
    # use this causal language model as the decoder, and train a new projector
    text_model: FromInit[str | None] = None
    out: str = "runs/internvl"
    # the chat template, one of the script's TEMPLATES (default: the checkpoint's)
    template: Saved[str | None] = None
    # the side of a tile in pixels (default: the checkpoint's)
    image_size: Saved[PositiveInt | None] = None
    # the most tiles in a row, not counting thumbnails (default: at most 6)
    max_tiles: Saved[PositiveInt | None] = None
    pool: Saved[bool | None] = None  # reduce each image to one token by mean pooling
    max_length: PositiveInt = 4096  # skip rows with more tokens than this

    # the images to ask about in --mode ask, or at each evaluation in training
    image: api.Free[Annotated[list[str], PROBING]] = api.listed()
    # ask about the sum of the images' features, with these weights
    weights: Annotated[list[Weight], PROBING] = api.listed()

    tune: Literal["lora", "full", "frozen"] = "lora"  # how the language model trains
    lora_rank: PositiveInt = 16  # the LoRA rank
    # the layers that get LoRA adapters (default: all the decoder's projections)
    lora_targets: list[str] = api.listed()
    # rows per device (default: 16, or without --max-steps 8 or 4 for a small dataset)
    batch_size: PositiveInt | None = None
    # the peak learning rate (default: 3e-4, or 3e-5 for --tune full, or 5e-4 for a new projector)
    lr: NonNegativeFloat | None = None
    warmup: Fraction = 0.03  # the fraction of the steps that is learning rate warmup
    weight_decay: NonNegativeFloat = 0.01  # AdamW weight decay, on matrices only
    grad_clip: NonNegativeFloat = 1.0  # the maximum gradient norm; 0 turns it off

    family = "internvl"
    model_types = ("internvl_chat", "internvl", JOINED)
    image_flags = ("max_tiles", "image_size")
    reads = ("objects",)

    @property
    def base_model(self) -> str | None:
        return None if self.vision_model and self.text_model else self.model

    @property
    def checkpoint(self) -> api.Checkpoint:
        """Its folder is the one that holds the tokenizer."""
        config = load_config(self)
        folder = pretrained.model_folder(self.text_model) if self.text_model else self.model_folder
        pixels = {f"image_{name}": config.settings[name] for name in ("mean", "std")}
        return api.Checkpoint(folder, config, pixels)

    def resolve_defaults(self) -> None:
        """Fill in the defaults that depend on the checkpoint."""
        folder, config, _ = self.checkpoint
        if self.train_vision and self.lr is None and self.vision_lr is None:
            self.vision_lr = 3e-5  # full fine-tuning takes a tenth of LoRA's learning rate
        if self.vision_model or self.text_model:
            resolve_joined(self, folder, config)
        if self.lr is None:
            self.lr = 3e-5 if self.tune == "full" else 3e-4

        for name in ("template", "image_size", "max_tiles", "pool"):
            if getattr(self, name) is None:
                setattr(self, name, config.settings[name])
        if self.template not in TEMPLATES:
            fail(f"unknown template {self.template}; choose a --template of {' '.join(TEMPLATES)}")
        if self.system is None:
            self.system = config.settings["system"] or TEMPLATES[self.template][0]

        side = token_side(config)
        if (self.image_size or 0) % side:
            fail(f"--image-size must be a multiple of {side}, which is twice the patch size")
        if self.weights and len(self.weights) != len(self.image):
            fail(f"--weights needs one number for each --image, {len(self.image)} in all")


# -------------------------------------------------------------------------------------------- model
# The model is a vision encoder, an MLP projector and a language model. Pretrained checkpoints come
# in the authors' original layout, or in the -hf layout with transformers' tensor names.

RENAMES = {  # from the original names to ours
    r"^vision_model\.encoder\.layers": "vision_tower.encoder.layer",
    r"^vision_model(.*)class_embedding": r"vision_tower\1cls_token",
    r"^vision_model(.*)position_embedding": r"vision_tower\1position_embeddings",
    r"^vision_model(.*)patch_embedding": r"vision_tower\1patch_embeddings.projection",
    r"\.attn\.proj": ".attention.projection_layer",
    r"\.attn\.([qk]_norm)": r".attention.\1",  # in the larger vision encoder, of 26B models and up
    r"\.norm1": ".layernorm_before",
    r"\.norm2": ".layernorm_after",
    r"\.ls(\d)": r".lambda_\1",
    r"^mlp1\.0": "multi_modal_projector.layer_norm",
    r"^mlp1\.1": "multi_modal_projector.linear_1",
    r"^mlp1\.3": "multi_modal_projector.linear_2",
    # InternLM2 is Llama under other names.
    r"tok_embeddings": "embed_tokens",
    r"^language_model\.output": "language_model.lm_head",
    r"attention\.wo": "self_attn.o_proj",
    r"feed_forward\.w1": "mlp.gate_proj",
    r"feed_forward\.w2": "mlp.down_proj",
    r"feed_forward\.w3": "mlp.up_proj",
    r"attention_norm": "input_layernorm",
    r"ffn_norm": "post_attention_layernorm",
}
PARTS = ("vision_tower", "multi_modal_projector", "language_model")
PIXELS = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "thumbnail": True}


class Projector(nn.Module):
    """An MLP from a token's 2 x 2 concatenated patches to the language model's hidden size."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        in_width, width = 4 * config.vision_config.hidden_size, config.text_config.hidden_size
        self.layer_norm = nn.LayerNorm(in_width)
        self.linear_1 = nn.Linear(in_width, width)
        self.linear_2 = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer_norm(x.to(self.layer_norm.weight.dtype))
        return self.linear_2(F.gelu(self.linear_1(x)))


def native_rows(name: str, rows: int, text: Any) -> dict[str, Tensor | slice]:
    """Map an original tensor to {our name: its rows}. A fused qkv is split into q, k and v."""
    for old, new in RENAMES.items():
        name = re.sub(old, new, name)

    if ".attn.qkv." in name:  # all q, all k, all v
        name = name.replace("attn.qkv", "attention.{}_proj")
        q, k, v = torch.arange(rows).chunk(3)
    elif ".wqkv." in name:  # for each key-value head: its query heads, its key, its value
        name = name.replace("attention.wqkv", "self_attn.{}_proj")
        head_dim = text.hidden_size // text.num_attention_heads
        index = torch.arange(rows).view(text.num_key_value_heads, -1, head_dim)
        q, k, v = (part.flatten() for part in (index[:, :-2], index[:, -2], index[:, -1]))
    else:
        return {name: slice(None)}
    return {name.format("q"): q, name.format("k"): k, name.format("v"): v}


def is_stock(opts: Options) -> bool:
    """Whether transformers' InternVL class can load this model. It reads only the -hf layout."""
    if opts.vision_model or opts.text_model or opts.pool:
        return False
    raw = opts.stored_config
    return raw["model_type"] == "internvl" and "architectures" in raw


def places(name: str, rows: int, config: Any) -> dict[str, Tensor | slice]:
    """Map a stored tensor to {our name: its rows}. Both loading and exporting use this mapping."""
    if config.original:
        return native_rows(name, rows, config.text_config)
    return {Model.current_name(name): slice(None)}


def native_configs(vision: dict[str, Any], text: dict[str, Any]) -> tuple[Any, Any]:
    """Convert an original checkpoint's vision and text configs to transformers' format."""
    unchanged = ["hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"]
    unchanged += ["image_size", "patch_size", "layer_norm_eps"]
    is_large = vision.get("qk_normalization", False)
    tower = {name: vision[name] for name in unchanged}
    tower["attention_bias"] = vision["qkv_bias"]
    tower["use_qk_norm"] = is_large
    tower["norm_type"] = vision.get("norm_type", "rms_norm" if is_large else "layer_norm")

    unused = ("auto_map", "attn_implementation", "torch_dtype")
    text = {name: value for name, value in text.items() if name not in unused}
    text["model_type"] = text["model_type"].replace("internlm2", "llama")
    text["tie_word_embeddings"] = False  # the authors store a head, whatever their config says
    if text["model_type"] == "phi3" and text.get("rope_scaling"):  # transformers 5.17 needs this
        name = "original_max_position_embeddings"
        text["rope_scaling"] = {name: text[name]} | text["rope_scaling"]
    return tower, text


def release_config(opts: Options) -> Any:
    """The config of --model in transformers' format. `.settings` holds what that format lacks."""
    raw = opts.stored_config
    supported = {"downsample_ratio": 0.5, "select_layer": -1, "ps_version": "v2"}
    supported |= {"vision_feature_layer": -1, "projector_hidden_act": "gelu"}
    for name, value in supported.items():
        if raw.get(name, value) != value:
            fail(f"{opts.model} has an unsupported {name}; use InternVL 2, 2.5, 3 or 3.5")

    is_original = "llm_config" in raw
    try:
        vision, text = raw["vision_config"], raw["llm_config" if is_original else "text_config"]
        if is_original:
            vision, text = native_configs(vision, text)
    except KeyError as missing:
        fail(f"the config.json of {opts.model} lacks {missing}; copy it from the original model")
    if raw.get("tie_word_embeddings") and not is_original:
        text["tie_word_embeddings"] = True
    if text["model_type"] not in transformers.CONFIG_MAPPING:
        fail(f"{opts.model} has a {text['model_type']} decoder, which transformers lacks")
    if "dynamic" in str(text.get("rope_scaling")):  # a no-op at our lengths, but it syncs the GPU
        text["rope_scaling"] = None

    config = transformers.InternVLConfig(text_config=text)
    vision.setdefault("model_type", "internvl_vision")
    config.vision_config = transformers.AutoConfig.for_model(**vision)
    config.original = is_original
    config.joined = raw["model_type"] == JOINED or migrate.is_joined_export(raw)

    max_tiles = raw.get("max_dynamic_patch", 6) if raw.get("dynamic_image_size", True) else 1
    default_template = "phi3-chat" if text["model_type"] == "phi3" else "internvl2_5"
    config.settings = PIXELS | {
        "template": raw.get("template", default_template),
        "system": raw.get("system_message"),
        "image_size": raw.get("force_image_size") or side_of(config.vision_config.image_size),
        "max_tiles": min(max_tiles, 6),  # as in the authors' fine-tuning scripts
        "thumbnail": raw.get("use_thumbnail", True),
        "pool": False,
    }
    if is_original and raw["llm_config"]["model_type"] in ("phi3", "internlm2"):
        config.settings["pieces"] = True
    config.settings |= raw.get("vltune", {})  # the settings that an export recorded
    return config


def load_config(opts: Options) -> Any:
    config = joined_config(opts) if opts.vision_model or opts.text_model else release_config(opts)
    any_model.class_of(config.text_config, opts.text_model or opts.model)  # fails if unsupported
    return config


def side_of(square: int | Sequence[int]) -> int:
    """The side of a square, which a config gives as one number or as a pair."""
    return square if isinstance(square, int) else max(square)


def token_side(config: Any) -> int:
    """The side in pixels of the 2 x 2 patches that one image token covers."""
    return 2 * side_of(config.vision_config.patch_size)


def read_parts(opts: Options) -> dict[str, dict[str, Tensor]]:
    """Read the tensors of --model, as one state dict for each of the three parts."""
    config = release_config(opts)
    stored = pretrained.stored_tensors(opts)
    pretrained.require_match(opts.model, [], [name for name in stored if ".lora_" in name], [])

    parts: dict[str, dict[str, Tensor]] = {part: {} for part in PARTS}
    for name, tensor in stored.items():
        for our_name, rows in places(name, len(tensor), config).items():
            part, _, key = our_name.partition(".")
            if part not in parts:
                pretrained.require_match(opts.model, [], [name], [])
            parts[part][key] = tensor[rows]
    return parts


class Model(api.VLM):
    TOWER = any_model.tower_blocks("vision_tower")
    LAYERS = r"language_model\.\w+\."
    EMBEDDINGS = "language_model.model.embed_tokens"
    HEAD = "language_model.lm_head"
    KEEPS_VECTORS_IN_FP32 = False

    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        tower, text = self.config.vision_config, self.config.text_config
        self.vision_tower = any_model.tower_class(tower)(tower)
        self.language_model = transformers.AutoModelForCausalLM.from_config(text)
        self.multi_modal_projector = Projector(self.config)
        self.side = (opts.image_size or 0) // token_side(self.config)  # a tile's side, in tokens

    @staticmethod
    def part_of(name: str) -> str:
        """A parameter's part of the model, which decides if it trains and at what learning rate."""
        if name.partition(".")[0] not in PARTS:
            return "added"  # a module of your own, which the checkpoint lacks
        if name.startswith("vision_tower."):
            return "vision adapter" if ".lora_" in name else "vision"
        if name.startswith("multi_modal_projector."):
            return "projector"
        return "adapter" if ".lora_" in name else "language"

    @staticmethod
    def current_name(name: str) -> str:
        """Our name for a tensor of the -hf class, or of an adapter that was trained on it."""
        name = re.sub(r"^model\.language_model\.", "language_model.model.", name)
        name = re.sub(r"^lm_head\.", "language_model.lm_head.", name)
        return name.removeprefix("model.")

    def encode_images(self, images: list[Tensor]) -> list[Tensor]:
        """Encode each image's tiles to (tokens, 4 x the vision encoder's hidden size)."""
        side = self.side
        patches = any_model.run_tower(self.vision_tower, torch.cat(images))
        patches = patches[:, -((2 * side) ** 2) :]  # (tiles, patches, width), without a class token

        # Pixel shuffle: each 2 x 2 block of patches is concatenated into one token.
        blocks = patches.reshape(len(patches), side, 2, side, 2, -1).transpose(2, 3)
        features = blocks.reshape(len(patches) * side**2, -1)
        return list(features.split([len(tiles) * side**2 for tiles in images]))

    def project(self, features: Tensor) -> Tensor:
        return self.multi_modal_projector(features)  # (tokens, width)

    def image_features(self, pictures: list[Picture]) -> Tensor:
        """With --pool, each image becomes one token, which is the mean of its features."""
        encode = super().image_features
        if pictures[0].key == SUM:
            return pictures[0].features  # type: ignore[return-value]
        if self.opts.pool:
            return torch.stack([encode([picture]).mean(0) for picture in pictures])
        return encode(pictures)

    def decoder(self, tree: Tree, x: Tensor, *positions: Tensor) -> Tensor:
        """From embeddings and their positions to the final hidden states, (tokens, width)."""
        return any_model.decoder(self.language_model, tree, x, *positions)

    def forward(self, pack: Pack, tree: Tree | None = None) -> Tensor:
        """The final hidden state of each token of a pack. In generation, `tree` is the KV cache."""
        text = self.language_model
        x = text.get_input_embeddings()(pack.ids.clamp(min=0))  # image slots have negative ids
        if pack.pictures:
            x = pack.fill(x, self.image_features(pack.pictures))
        return self.run_decoder(pack, *any_model.inputs(text, x, pack.positions.T), tree=tree)

    def token_inputs(self, ids: Tensor, positions: Tensor, _sample: Sample) -> Sequence[Tensor]:
        text = self.language_model
        return any_model.inputs(text, text.get_input_embeddings()(ids), positions)

    def logits(self, hidden: Tensor) -> Tensor:
        return any_model.logits(self.language_model, hidden)

    def decoder_layers(self) -> list[nn.Module]:
        return any_model.layers_of(self.language_model)

    def load_weights(self) -> None:
        """Load each part from --model, unless --vision-model or --text-model replaces it."""
        opts, config = self.opts, load_config(self.opts)
        dtype, quantize = pretrained.storage(opts)
        parts = read_parts(opts) if opts.base_model else {}

        def source(replacement: str | None, part: str) -> dict[str, Any]:
            args = {"opts": opts, "dtype": dtype}
            if replacement:
                return args | {"folder": pretrained.model_folder(replacement, weights=True)}
            return args | {"folder": None, "state_dict": parts[part]}

        args = source(opts.vision_model, "vision_tower")
        self.vision_tower = any_model.load_tower(config.vision_config, **args)

        args = source(opts.text_model, "language_model")
        args["is_known"] = config.text_config.model_type in any_model.ALIKE and not config.joined
        self.language_model = any_model.load_decoder(config.text_config, quantize=quantize, **args)
        self.why_not_compiled = any_model.why_not_compiled(self.language_model)
        if opts.mode != "export":
            any_model.untie_head(self, self.init_state)

        projector = Projector(config)
        if not (opts.vision_model or opts.text_model):
            pretrained.load_strictly(projector, parts["multi_modal_projector"], opts.model)
        if dtype != "auto" and not opts.train_projector:
            projector.to(dtype)
        self.multi_modal_projector = projector.to(opts.device)

        if opts.grad_checkpointing:
            any_model.checkpoint_layers(self.vision_tower)
            if self.why_not_compiled:  # otherwise `tree.run` checkpoints the layers
                any_model.checkpoint_layers(self.language_model)

    def is_tied(self, _stored: dict[str, Tensor]) -> bool:
        return self.config.text_config.tie_word_embeddings

    def peft_name(self, name: str) -> str | None:
        """The inverse of `current_name`, if transformers' class can load this run's model."""
        if not is_stock(self.opts):
            return None
        if name.startswith("language_model.lm_head."):
            return name.removeprefix("language_model.")
        return "model." + name.replace("language_model.model.", "language_model.")


def model_sizes(model: Model, prompter: "Prompter") -> api.Sizes:
    """The sizes from which GPU memory is estimated."""
    tiles = prompter.tiles
    if tiles > 1:
        tiles += 1  # the thumbnail
    width = 4 * model.config.vision_config.hidden_size if model.opts.train_projector else None
    return api.Sizes.of(model, model.part_of, tiles * prompter.side**2, feature_width=width)


def load_model(opts: Options) -> Model:
    model = Model.load(opts)
    lora = peft.LoraConfig(
        r=opts.lora_rank,
        lora_alpha=2 * opts.lora_rank if opts.lora_alpha is None else opts.lora_alpha,
        lora_dropout=opts.lora_dropout,
    )
    model.add_lora(lora)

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
    any_model.freeze_unused(model.vision_tower)
    return model.ready()


# -------------------------------------------------------------------------------- prompt and labels

# Image transforms that apply only in training. Adding one turns the feature cache off.
# Bounding boxes are not transformed along with the image.
AUGMENTATIONS: list[Callable[[Image.Image], Image.Image]] = []

SYSTEM_2 = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，"
    "英文名叫InternVL, 是一个有用无害的人工智能助手。"
)
SYSTEM_2_5 = (
    "你是书生·万象，英文名是InternVL，"
    "是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)

# Each is (system prompt, a turn's start token, its header, its end token, the text after a turn).
TEMPLATES = {
    "phi3-chat": (SYSTEM_2, "<|{role}|>", "", "<|end|>", ""),
    "internlm2-chat": (SYSTEM_2, "<|im_start|>", "{role}\n", "<|im_end|>", ""),
    "Hermes-2": (SYSTEM_2, "<|im_start|>", "{role}\n", "<|im_end|>", ""),
    "internvl2_5": (SYSTEM_2_5, "<|im_start|>", "{role}\n", "<|im_end|>", "\n"),
    "chatml": ("", "<|im_start|>", "{role}\n", "<|im_end|>", "\n"),  # for a ChatML --text-model
    "plain": ("", "", "{role}:\n", "", "\n"),  # for any other --text-model; answers end with EOS
}

# Control tokens that a user types stay plain text. Other added tokens, such as <box>, stay tokens.
CONTROL = (
    r"<\|(im_\w+|end|endoftext|system|user|assistant|placeholder\d|action_\w+|plugin|interpreter"
    r"|vision_\w+|image_pad|video_pad|eo[tm]_id|\w+_header_id|\w+_of_role)\|>"
    r"|</?(s|img|video|IMG_CONTEXT|unk|pad|\w+_of_turn|\w+_of_image|image_soft_token)>|\[/?INST\]"
)
GROUNDING = re.compile(r"(</?(?:ref|box|quad)>)")


def write_boxes(groups: list[boxes.Group]) -> str:
    """Format a sample's `objects` in the grounding syntax that InternVL was trained on."""
    text = ""
    for name, shapes in groups:
        if name is not None:
            text += f"<ref>{name}</ref>"
        for tag, length in (("box", 4), ("point", 2)):
            if listed := [box for box in shapes if len(box) == length]:
                text += f"<{tag}>{listed}</{tag}>"  # [[left, top, right, bottom], ...]
    return text


def tile_grid(width: int, height: int, most: int, size: int) -> tuple[int, int]:
    """The (columns, rows) of up to `most` tiles whose aspect ratio is closest to the image's."""
    counts = range(1, most + 1)
    grids = [(across, down) for across in counts for down in counts if across * down <= most]
    best, least_error = (1, 1), math.inf
    for columns, rows in sorted(grids, key=math.prod):
        error = abs(width / height - columns / rows)
        is_half_filled = width * height > size * size * columns * rows / 2
        if error < least_error or (error == least_error and is_half_filled):
            best, least_error = (columns, rows), error
    return best


class Prompter(api.Prompter):
    AUGMENTATIONS = AUGMENTATIONS
    BLENDS_ALPHA = False  # the authors' preprocessing drops the alpha channel

    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        config = self.config
        self.box_scale = boxes.thousandths
        self.size = opts.image_size or 0  # a tile's side, in pixels
        self.side = self.size // token_side(config)  # a tile's side, in tokens
        self.tiles = opts.max_tiles or 1
        self.has_thumbnail = config.settings["thumbnail"]
        self.reach = any_model.longest(config.text_config)
        self.long_rope = any_model.long_rope_limit(config.text_config)

    def load_tokenizer(self) -> None:
        opts, config = self.opts, self.config
        self.settings = config.settings

        # Phi-3 and InternLM2 use sentencepiece directly, as transformers gives different ids.
        self.pieces = self.settings.get("pieces")
        if self.pieces is None:
            self.pieces = migrate.had_sentence_pieces(self.folder, self.settings["template"])
        eos = self.load_pieces() if self.pieces else self.load_other(config)
        self.reserved = {i for name, i in self.special.items() if re.fullmatch(CONTROL, name)}
        self.reserved |= self.added.hidden
        self.reserved.discard(self.special.get("<unk>", -1))

        # Gemma 3 lists an image token that its text models have no embedding for.
        ids = [i for name, i in self.special.items() if name != "<image_soft_token>"]
        vocab_size = config.text_config.vocab_size
        vocabulary.require_rows(self.folder, max(ids, default=0) + 1, vocab_size)

        self.template = TEMPLATES[str(opts.template)]
        end = self.template[3]
        stop = self.special.get(end) if end else eos
        if stop is None:
            fail(
                f"the template {opts.template} does not fit, as the tokenizer has no "
                f"{end or 'end token'}; give another --template of {' '.join(TEMPLATES)}"
            )
        self.stops = [stop]

    def load_pieces(self) -> int | None:
        """Load the sentencepiece tokenizer of Phi-3 or InternLM2, and return its EOS id."""
        self.tokenizer = vocabulary.sentence_pieces(self.folder / "tokenizer.model")
        self.special = vocabulary.added_to_pieces(self.folder)
        for token in files.read_optional(self.folder / "tokenizer.json").get("added_tokens", []):
            self.special[token["content"]] = token["id"]  # transformers 5 saves them only there
        self.added = vocabulary.Added(self.special, CONTROL)

        self.start = [self.tokenizer.bos_id()]
        if self.opts.template == "phi3-chat":  # the authors' tokenizer puts a lone space after BOS
            self.start.append(self.tokenizer.piece_to_id("▁"))
        return self.tokenizer.eos_id()

    def load_other(self, config: Any) -> int | None:
        """Load any other tokenizer through transformers, and return its EOS id."""
        tokenizer = vocabulary.load_tokenizer(self.folder, config=config.text_config)
        self.tokenizer = tokenizer
        vocabulary.require_rows(self.folder, tokenizer.vocab_size, config.text_config.vocab_size)
        self.special = tokenizer.get_added_vocab()
        special = filter(None, [tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token])
        control = "|".join([CONTROL, *map(re.escape, special)])
        self.added = vocabulary.Added(vocabulary.special_tokens(tokenizer), control)

        self.start = [i for i in tokenizer.encode("a")[:1] if i == tokenizer.bos_token_id]
        return tokenizer.eos_token_id

    def encode_plain(self, text: str) -> list[int]:
        if not self.pieces:
            return super().encode_plain(text)
        if self.opts.template == "phi3-chat":  # drop the "\n" and sentencepiece's dummy prefix
            return self.tokenizer.encode("\n" + text)[2:]
        return self.tokenizer.encode(text)

    def encode(self, text: str) -> list[int]:
        ids = []
        for piece in GROUNDING.split(text):
            for token in super().encode(piece):
                if token not in self.reserved:
                    ids.append(token)
                    continue
                # InternLM2's role tokens are also ordinary pieces, such as [UNUSED_TOKEN_145].
                for letter in self.tokenizer.decode([token]):
                    ids += self.encode_plain(letter)
        return ids

    def decode(self, ids: list[int]) -> str:
        if not self.pieces:
            return self.tokenizer.decode(ids)

        def between_added_tokens(run: list[int]) -> str:
            prefixed = self.encode_plain("a") + run  # or a leading space would be dropped
            return vocabulary.text_of(self.tokenizer, prefixed)[1:]

        return self.added.decode(ids, between_added_tokens)

    def shown(self, ids: list[int]) -> str:
        return self.decode([token for token in ids if token not in self.reserved]).strip()

    def tag(self, name: str) -> list[int]:
        """A control token's id as a list, which is empty if the vocabulary lacks the token."""
        return [self.special[name]] if name in self.special else []

    def tiles_each(self, images: int) -> int:
        """A row's images share --max-tiles."""
        return max(1, self.tiles // images)

    def grid(self, width: int, height: int, most: int = 1, like: Any = None) -> Grid:
        """Up to `most` tiles and a thumbnail. If given, the size `like` decides the tiling."""
        width, height = like or (width, height)
        columns, rows = tile_grid(width, height, most, self.size)
        tiles = rows * columns
        if tiles > 1 and self.has_thumbnail:
            tiles += 1
        return Grid(rows, columns, tokens=1 if self.opts.pool else tiles * self.side**2)

    def pixels(self, image: Image.Image, grid: Grid) -> Tensor:
        size = self.size
        pixels = common.resize(image, grid.columns * size, grid.rows * size)
        tiles = pixels.reshape(3, grid.rows, size, grid.columns, size).permute(1, 3, 0, 2, 4)
        tiles = tiles.flatten(0, 1)  # (tiles, 3, size, size)
        if len(tiles) > 1 and self.has_thumbnail:
            tiles = torch.cat([tiles, common.resize(image, size, size)[None]])
        return tiles

    def as_written(self, sample: Sample) -> Sample:
        """The sample with its boxes in InternVL's grounding syntax."""
        return boxes.fill(sample, write_boxes, boxes.thousandths)

    def row(self, sample: Sample, training: bool = False) -> Row:
        """Apply the chat template. Only the answers and their end tokens are supervised."""
        row = Row(self.as_written(sample))
        _, start, header, end, after = self.template
        paths = iter(sample.images)

        row.add(self.start)
        for role, content, supervised in self.turns(row.sample):
            if self.opts.template == "phi3-chat":  # its role tokens strip the whitespace after them
                content = content.lstrip()
            elif self.opts.template == "internlm2-chat":
                content = content.strip()

            row.add(self.tag(start.format(role=role)))
            if role == "assistant":
                row.add(self.encode(header.format(role=role)))
                row.prompt_length = len(row.ids)
                row.add(self.encode(content) + self.stops, supervised)
            else:
                first, *rest = content.split("<image>") if role == "user" else [content]
                row.add(self.encode(header.format(role=role) + first))
                for piece in rest:
                    most = self.tiles_each(len(sample.images))
                    row.add(self.tag("<img>"))
                    row.add_picture(self.picture(next(paths), training, most=most))
                    row.add(self.tag("</img>") + self.encode(piece))
                row.add(self.tag(end))
            row.add(self.encode(after))

        # Run a row alone if it triggers Phi-3's LongRoPE, which would apply to its whole pack.
        if max(len(row.ids), row.prompt_length + self.opts.max_new_tokens) > self.long_rope:
            row.kind = object()
        if self.reach < len(row.ids) <= self.opts.max_length:
            raise api.BadRow(
                f"too long: {len(row.ids)} tokens, and the language model sees {self.reach} at "
                "once; lower --max-tiles or --image-size"
            )
        return row.checked(self.opts.max_length)

    @property
    def after_image(self) -> str:
        """What an export's template puts after an image: a newline, if the question has one."""
        return "" if re.search("<image>(?!\n)", self.opts.usual_question) else "\n"

    @property
    def exported_tiles(self) -> int:
        """Other software has a limit for each image, so it gets their share in a usual row."""
        return self.tiles_each(max(1, self.opts.usual_question.count("<image>")))

    def text_parts(self, question: str) -> list[str]:
        return question.split("<image>" + self.after_image)

    def save(self, folder: Path) -> None:
        """Save the checkpoint's processor with this run's settings. A joined model has none."""
        if not self.config.joined:
            processors.copy_processor(self.folder, folder)
            write_processor(self, folder)


# --------------------------------------------------------------------------------------------- loss


def token_losses(model: Model, pack: Pack, temperature: float = 1.0) -> Tensor:
    """Return the cross-entropy of each supervised token. No other logits are computed.

    The labels are already shifted: `pack.logit_positions[i]` predicts `pack.targets[i]`.
    Evaluation calls this too, so put a change that is only for training under `if model.training`.
    """

    def loss(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = model.logits(hidden)  # (supervised, vocabulary)
        if temperature != 1:  # GRPO trains on the distribution that it samples from
            logits = logits / temperature
        return F.cross_entropy(logits, targets, reduction="none")

    hidden = model(pack).index_select(0, pack.logit_positions)
    return common.in_chunks(loss, hidden, pack.targets)


def evaluate(model: Model, prompter: Prompter, samples: list[Sample]) -> api.Evaluation:
    """Return each sample's loss and generated answer, from which the metrics are computed."""
    return api.evaluate(model, prompter, samples, token_losses)


# ----------------------------------------------------------------------------------------- training


def train(opts: Options) -> None:
    prompter = Prompter(opts)
    data = api.read_data(opts, prompter)  # also splits it, and fills in defaults such as --epochs
    api.plan_memory(opts, Model, prompter, model_sizes)  # on a GPU, chooses --pack-tokens
    model = load_model(opts)

    # Mixed precision: trained weights stay in fp32, and the scaler keeps fp16 from underflowing.
    device, dtype = torch.device(opts.device), common.DTYPES[opts.dtype]
    scaler = common.grad_scaler(opts)

    learning_rates = {"vision": opts.vision_lr, "projector": opts.projector_lr}
    groups = common.parameter_groups(model, model.part_of, opts.lr, **learning_rates)
    parameters = [parameter for group in groups for parameter in group["params"]]
    adamw = partial(torch.optim.AdamW, betas=(0.9, 0.999))
    optimizer = adamw(groups, weight_decay=opts.weight_decay, fused=device.type != "mps")
    gradients = common.flat_gradients(parameters)

    # The run folder. With --resume, this restores the weights, the optimizer and the step.
    run = api.Run(opts, data, model, prompter, optimizer, scaler, evaluate)
    run.cache_features()
    run.evaluate()  # the baseline
    probe(model, prompter, run)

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
            probe(model, prompter, run)
        if run.is_due(run.val_loss_every):  # a short run gets a validation curve too
            run.evaluate(loss_only=True)
        if run.should_stop():  # after Ctrl-C or SIGTERM, or when --patience runs out
            break

    run.save()
    run.report()  # the final scores, the control with shuffled images, and the verdict


# ------------------------------------------------------------------------------------------- export

POSITIONS = "vision_tower.embeddings.position_embeddings"

# The Jinja form of `Prompter.row`, for other software. `chat_template` prepends its variables.
CHAT = r"""{%- for message in messages -%}
{{- opening | replace('{role}', message.role) -}}
{%- if message.content is string -%}{{- message.content -}}
{%- else -%}{%- for part in message.content -%}
{%- if part.type == 'text' -%}{{- part.text -}}
{%- elif part.type == 'video' -%}{{- '<video>\n' -}}
{%- else -%}{{- image -}}
{%- endif -%}{%- endfor -%}{%- endif -%}
{{- (stop if message.role == 'assistant' else end) + after -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- opening | replace('{role}', 'assistant') -}}{%- endif -%}"""


def chat_template(prompter: Prompter, config: Any) -> str:
    _, start, header, end, after = prompter.template
    variables = {"opening": start + header, "end": end, "after": after}
    variables["stop"] = prompter.decode(prompter.stops)
    variables["image"] = "<image>" if config.original else "<IMG_CONTEXT>"
    variables["image"] += prompter.after_image
    lines = [f"{{%- set {name} = {json.dumps(text)} -%}}" for name, text in variables.items()]
    if prompter.start:
        lines.append("{{- bos_token -}}")
    return processors.with_default_system("\n".join([*lines, CHAT]), prompter.opts.system)


def write_tensors(model: Model, folder: Path) -> None:
    """Copy the checkpoint one shard at a time, with the trained weights merged in."""
    from vltune.modes import exporting

    def places_of(name: str, tensor: Tensor) -> dict[str, Any]:
        return places(name, len(tensor), model.config)

    stored, trained = pretrained.stored_tensors(model.opts), model.init_state.tensors
    if any(".experts.0." in name for name in stored):
        trained = any_model.experts_apart(trained)
    merger = exporting.LoraMerger(model, trained)

    # Other software takes the tile size from the position embeddings, so they are stored resized.
    (table,) = [tensor for name, tensor in stored.items() if POSITIONS in places_of(name, tensor)]
    table = merger.merged(POSITIONS, table)[0].float()
    table = pretrained.resize_position_table(table, 2 * model.side)
    exporting.write_merged(model, folder, merger, {POSITIONS: table[None]}, places_of)


def write_processor(prompter: Prompter, folder: Path) -> None:
    """Write the chat template and the tiling settings where each layout's processor reads them."""
    size, config = prompter.size, prompter.config
    processors.write_template(folder, chat_template(prompter, config))
    if config.original:
        processors.update_processor(folder, size=size, crop_size=size)
        return

    files.update_json(folder / "processor_config.json", image_seq_length=prompter.side**2)
    pixels = {"image_mean": prompter.settings["mean"], "image_std": prompter.settings["std"]}
    pixels["size"] = {"height": size, "width": size}
    tiles = prompter.exported_tiles
    processors.update_processor(folder, **pixels, crop_to_patches=True, max_patches=tiles)
    if pretrained.processor_settings(folder, "video"):
        processors.update_processor(folder, "video", **pixels)


def write_image_size(prompter: Prompter, file: Path) -> None:
    """Write the tile size and the tiling settings to the model's config.json."""
    size = prompter.size
    vision = files.read_mapping(file)["vision_config"]
    if prompter.config.original:
        files.update_json(file, vision_config=vision | {"image_size": size}, force_image_size=size)
        tiles = prompter.exported_tiles
        files.update_json(file, max_dynamic_patch=tiles, dynamic_image_size=True)
    else:
        files.update_json(file, vision_config=vision | {"image_size": [size, size]})
        files.update_json(file, image_seq_length=prompter.side**2)


def limits_of(opts: Options, config: Any) -> list[str]:
    """An export's limitations in other software, for its model card."""
    if config.joined:
        return ["other software cannot load a joined model; give it to this script as --model"]
    if opts.pool:
        return ["other software cannot load a --pool model, as it would not pool; use this script"]
    if config.original and opts.template in ("chatml", "plain"):
        return [f"the authors' code has no template {opts.template}, and cannot load this"]
    if config.original and opts.system != TEMPLATES[str(opts.template)][0]:
        return ["in the authors' code, set model.system_message to the system prompt"]
    return []


def export(model: Model, prompter: Prompter, folder: Path) -> Any:
    """Write the checkpoint with the trained weights merged in, and with the run's settings."""
    from vltune.modes import exporting  # only this mode needs it

    opts, config = prompter.opts, prompter.config
    if config.joined:
        write_joined(model, prompter, folder)
    else:
        write_tensors(model, folder)
        write_image_size(prompter, folder / "config.json")
        write_processor(prompter, folder)
        exporting.write_generation_config(folder, prompter)

    settings = {name: getattr(opts, name, value) for name, value in prompter.settings.items()}
    settings["pieces"] = prompter.pieces
    updates = {"template": opts.template, "system_message": opts.system, "vltune": settings}
    files.update_json(folder / "config.json", **updates)

    limits = limits_of(opts, config)
    if prompter.tiles > 1 and not (config.joined or opts.pool):
        limits.append(
            f"other software gives each image up to {prompter.exported_tiles} tiles, as the run "
            f"did in most rows, while this script shares {prompter.tiles} among the images of a row"
        )
    return exporting.Card(limits, is_served=is_stock(opts))


# ------------------------------------------------------------- optional: probes, and sums of images

SUM = "sum"  # the key of a `Picture` that holds a weighted sum of already projected features


def ask(model: Model, prompter: Any, images: list[str], weights: Sequence[float] = ()) -> str:
    """Answer --prompt about the images, or about the weighted sum of their features."""
    opts = prompter.opts
    row = prompter.row(api.question(images[:1] if weights else images, opts.prompt))
    if weights:
        like = common.open_image(images[0]).size  # tile all alike, so that their shapes match
        terms = []
        for path, weight in zip(images, weights, strict=True):
            picture = prompter.picture(path, most=prompter.tiles, like=None if opts.pool else like)
            with api.inference(opts):
                terms.append(weight * model.image_features([picture]))
        row.pictures = [Picture(SUM, len(terms[0]), None, torch.stack(terms).sum(0))]
    ((_, reply),) = api.answer(model, prompter, prompter.packed([row.prompt()], 1), 1)
    return reply


def ask_about_sum(model: Model, prompter: Prompter) -> str | None:
    """Answer --mode ask if --weights is given. None selects the default behaviour."""
    opts = model.opts
    return ask(model, prompter, opts.image, opts.weights) if opts.weights else None


def probe(model: Model, prompter: Prompter, run: api.Run) -> None:
    """During training, log the answer for each --image, and for their sum if given --weights."""
    opts = model.opts
    if not (opts.image and (run.step == 0 or run.is_due(opts.eval_every))):
        return
    model.eval()
    cases: list[tuple[list[str], list[float]]] = [([path], []) for path in opts.image]
    if opts.weights:
        cases.append((opts.image, opts.weights))

    probes = []
    for images, weights in cases:
        text = ask(model, prompter, images, weights)
        probes.append({"images": images, "weights": weights, "prompt": opts.prompt, "answer": text})
        names = " ".join(Path(path).name for path in images)
        ranks.print0(f"  probe {names} {weights or ''} -> {text!r}")
    run.logger.write(run.step, probes=probes)


# ----------------------------------------------- optional: another vision encoder or language model
# This section is only for a *joined* model: one built with --vision-model or --text-model.


def joined_config(opts: Options) -> Any:
    """The config of --model with either part replaced. If both are, --model is not read."""
    if opts.vision_model and opts.text_model:
        config = transformers.InternVLConfig(original=False, settings=PIXELS | {"pool": False})
    else:
        config = release_config(opts)
    config.joined = True

    if opts.vision_model:
        config.vision_config, statistics = any_model.tower_config(opts.vision_model)
        side = token_side(config)
        size = min(config.vision_config.image_size, 448) // side * side
        config.settings |= statistics | {"image_size": size, "max_tiles": 1, "thumbnail": True}
    if opts.text_model:
        config.text_config = pretrained.part_config(opts.text_model)
        config.settings |= {"template": None, "system": None, "pieces": False}
    return config


def resolve_joined(opts: Options, folder: Path, config: Any) -> None:
    if opts.text_model and not opts.template:
        tokenizer = vocabulary.load_tokenizer(folder, config=config.text_config)
        opts.template = "chatml" if "<|im_end|>" in tokenizer.get_added_vocab() else "plain"

    trained = api.load_init_state(opts, Model.current_name).tensors
    if "projector" not in map(Model.part_of, trained):  # a new projector has to be trained
        opts.train_projector = True
        if opts.lr is None:
            opts.lr = 5e-4


def write_joined(model: Model, prompter: Prompter, folder: Path) -> None:
    """With no checkpoint layout to copy, save our tensor names under the model_type `JOINED`."""
    from vltune.modes import exporting

    model.load_weights()
    tensors = exporting.LoraMerger(model).merged_model(model)

    config = prompter.config
    configs = {name: getattr(config, name).to_dict() for name in ("vision_config", "text_config")}
    exporting.write_joined(folder, tensors, {"model_type": JOINED} | configs)
    for file in prompter.folder.iterdir():
        if re.match("tokenizer|vocab|merges|spiece|added_tokens|special_tokens", file.name):
            shutil.copyfile(file, folder / file.name)


# --------------------------------------------------------------------------------------------- main

# The other modes and the recipes use these parts of the script.
SCRIPT = api.Script(
    Options, Model, Prompter, load_model, token_losses, evaluate, model_sizes, export, ask_about_sum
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
