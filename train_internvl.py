"""Fine-tune InternVL 2, 2.5, 3 or 3.5, or join any vision encoder and language model in its manner.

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

# A first reading needs four functions: Prompter.row, hidden_states, token_losses and train.
#
# A *row* is one chat as token ids, with negative ids in its images' slots. A *pack* is one forward
# pass: several rows in one sequence, without padding or a batch axis. A start that rows share, such
# as an image, is there only once, so a pack is a *tree*, and each token sees only its own row.
# A *batch* is one rank's packs in a step.

# common comes first, as it says what to install if something is missing.
if not __package__:
    import common
else:  # as vltune.train_internvl, in a program that may have a `common` of its own
    import vltune.common as common  # type: ignore[no-redef]

import json
import math
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import peft
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor, nn

from vltune import cli, files, options, ranks
from vltune.data import boxes
from vltune.data.samples import Sample, question, with_system
from vltune.errors import BadRow, fail
from vltune.model import adapters, any_model, devices, memory, processors, prompting, quantizing
from vltune.model import release, sharding, tensor_files, tuning, vocabulary
from vltune.model.tuning import Learnt, Tuned
from vltune.modes import cards, evaluating, exporting, merging
from vltune.modes.asking import Asker
from vltune.transfers import upload
from vltune.options import DTYPES, Amount, Count, Fraction
from vltune.ranks import say
from vltune.run import migrate, recalling, weights
from vltune.run.protocol import Run
from vltune.scores import scoring
from vltune.tree import packing
from vltune.tree.answers import Answer, Reply
from vltune.tree.generation import Tips
from vltune.tree.packing import Pack, Picture, Row
from vltune.tree.passes import Passes
from vltune.tree.trees import Tree

# ------------------------------------------------------------------------------------------ options

Weight = Annotated[float, -1e9, 1e9]


@dataclass
class Options(options.Options):
    """configs/internvl.yaml has the authors' recipe. --help also lists what all scripts share."""

    model: str = "OpenGVLab/InternVL2-4B"  # hub id or folder, as released or in the -hf layout
    vision_model: str | None = None  # use this DINOv2, ViT, CLIP or SigLIP, with a fresh projector
    text_model: str | None = None  # use this causal language model, with a fresh projector
    out: str = "runs/internvl"  # the run folder
    prompt: str = "Describe this image."  # for an image without a question; by default the data's
    template: str | None = None  # one of the script's TEMPLATES; by default the checkpoint's
    image_size: Count | None = None  # side of a tile; by default the checkpoint's
    max_tiles: Count | None = None  # in a row, plus thumbnails; by default as released, up to 6
    pool: bool | None = None  # reduce each image to one token, the mean
    weights: list[Weight] = field(default_factory=list)  # ask about this sum of the --image
    max_length: Count = 4096  # longer rows are skipped

    tune: Literal["lora", "full", "frozen"] = "lora"  # how the language model trains
    train_vision: bool = False  # unfreeze the tower
    train_projector: bool = False  # unfreeze the MLP after the tower; a fresh one always trains
    lora_vision: bool = False  # put adapters on the tower too
    lora_rank: Count = 16  # width of the adapters
    lora_alpha: Amount | None = None  # adapters are scaled by alpha / rank; by default 2 x rank
    lora_dropout: Fraction = 0.0  # on the adapters' input
    lora_targets: list[str] = field(default_factory=list)  # layer names; by default all projections

    quantize: Literal["4bit", "8bit"] | None = None  # QLoRA: the frozen language model's bits
    epochs: Count | None = None  # passes over the data; by default several for a small set
    max_steps: Count | None = None  # or this many steps, cycling the data
    batch_size: Count = 16  # rows per device; it is --pack-tokens that bounds the memory
    grad_accum: Count = 1  # multiplies the rows in a step; its packs are what accumulates
    # peak rate; by default 1e-4, or 4e-5 for --tune full, and 5e-4 for a fresh projector
    lr: Amount | None = None
    vision_lr: Amount | None = None  # by default --lr
    projector_lr: Amount | None = None  # by default --lr
    warmup: Fraction = 0.03  # share of the steps
    weight_decay: Amount = 0.01  # on matrices only
    grad_clip: Amount = 1.0  # largest gradient norm; 0 for no limit

    family = "internvl"
    image_flags = ("max_tiles", "image_size")
    reads = ("objects",)  # what a row may hold besides images and text
    only_in = {"train ask": "image weights"}

    # An export keeps the `exported` options as its defaults. --init also brings the `recalled`.
    exported = ("prompt", "system", "template", "image_size", "max_tiles", "pool", "max_length")
    trained = ("quantize", "tune", "train_vision", "train_projector")
    recalled = (*trained, "model", "revision", "vision_model", "text_model")

    def settle(self) -> None:
        """Fill in the defaults that depend on the checkpoint."""
        config = load_config(self)
        if self.vision_model or self.text_model:
            settle_joined(self, config)
        else:
            recalling.recall_export(self)
        if self.lr is None:
            self.lr = 4e-5 if self.tune == "full" else 1e-4

        for name in ("template", "image_size", "max_tiles", "pool"):
            if getattr(self, name) is None:
                setattr(self, name, config.settings[name])
        if self.template not in TEMPLATES:
            fail(f"{self.template} is no template; give a --template of {' '.join(TEMPLATES)}")
        if self.system is None:
            self.system = config.settings["system"] or TEMPLATES[self.template][0]

        side = token_side(config)
        if (self.image_size or 0) % side:
            fail(f"--image-size must be a multiple of twice the patch size, so of {side}")
        if self.weights and len(self.weights) != len(self.image):
            fail(f"--weights needs one number for each --image, so {len(self.image)}")


# -------------------------------------------------------------------------------------------- model
# The model is a tower, a projector and a language model. The first and the last are transformers'.
# Releases come in the authors' original layout, or in the -hf layout with transformers' names.

Model = Any  # a ModuleDict of the three PARTS

RENAMES = {  # from the original names to ours
    r"^vision_model\.encoder\.layers": "vision_tower.encoder.layer",
    r"^vision_model(.*)class_embedding": r"vision_tower\1cls_token",
    r"^vision_model(.*)position_embedding": r"vision_tower\1position_embeddings",
    r"^vision_model(.*)patch_embedding": r"vision_tower\1patch_embeddings.projection",
    r"\.attn\.proj": ".attention.projection_layer",
    r"\.attn\.([qk]_norm)": r".attention.\1",  # in the larger tower, of 26B and up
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
DECODER = r"language_model\.\w+\."
JOINED = "vltune_joined"  # the model type of an export that has another tower or language model
PIXELS = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "thumbnail": True}


class Projector(nn.Module):
    """From the 2 x 2 patches of a token, side by side, to the language model's width."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        joined, width = 4 * config.vision_config.hidden_size, config.text_config.hidden_size
        self.layer_norm = nn.LayerNorm(joined)
        self.linear_1 = nn.Linear(joined, width)
        self.linear_2 = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer_norm(x.to(self.layer_norm.weight.dtype))
        return self.linear_2(F.gelu(self.linear_1(x)))


def native_rows(name: str, rows: int, text: Any) -> dict[str, Tensor | slice]:
    """Where the rows of an original tensor belong. It may hold q, k and v, which we keep apart."""
    for old, new in RENAMES.items():
        name = re.sub(old, new, name)

    if ".attn.qkv." in name:  # all q, all k, all v
        name = name.replace("attn.qkv", "attention.{}_proj")
        q, k, v = torch.arange(rows).chunk(3)
    elif ".wqkv." in name:  # for each key-value head: its query heads, its key, its value
        name = name.replace("attention.wqkv", "self_attn.{}_proj")
        head_size = text.hidden_size // text.num_attention_heads
        index = torch.arange(rows).view(text.num_key_value_heads, -1, head_size)
        q, k, v = (part.flatten() for part in (index[:, :-2], index[:, -2], index[:, -1]))
    else:
        return {name: slice(None)}
    return {name.format("q"): q, name.format("k"): k, name.format("v"): v}


def current_name(name: str) -> str:
    """Our name for a tensor of the -hf class, or of an adapter that was made on it."""
    name = re.sub(r"^model\.language_model\.", "language_model.model.", name)
    name = re.sub(r"^lm_head\.", "language_model.lm_head.", name)
    return name.removeprefix("model.")


def is_stock(opts: Options) -> bool:
    """Whether transformers' own class is this model. It loads only the -hf layout."""
    if opts.vision_model or opts.text_model or opts.pool:
        return False
    raw = files.read_mapping(release.model_folder(opts.model, opts.revision) / "config.json")
    return raw["model_type"] == "internvl" and "architectures" in raw


def peft_name(opts: Options, name: str) -> str | None:
    """The other way: what stock peft calls a trained tensor, if it can load this run's model."""
    if not is_stock(opts):
        return None
    if name.startswith("language_model.lm_head."):
        return name.removeprefix("language_model.")
    return "model." + name.replace("language_model.model.", "language_model.")


def places(name: str, rows: int, config: Any) -> dict[str, Tensor | slice]:
    """Our names for a stored tensor's rows. Loading reads this one way, and exporting the other."""
    if config.original:
        return native_rows(name, rows, config.text_config)
    return {current_name(name): slice(None)}


def native_configs(vision: dict[str, Any], text: dict[str, Any]) -> tuple[Any, Any]:
    """An original release's two configs, in transformers' words."""
    same = ["hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"]
    same += ["image_size", "patch_size", "layer_norm_eps"]
    is_large = vision.get("qk_normalization", False)
    tower = {name: vision[name] for name in same}
    tower["attention_bias"] = vision["qkv_bias"]
    tower["use_qk_norm"] = is_large
    tower["norm_type"] = vision.get("norm_type", "rms_norm" if is_large else "layer_norm")

    unused = ("auto_map", "attn_implementation", "torch_dtype")
    text = {name: value for name, value in text.items() if name not in unused}
    text["model_type"] = text["model_type"].replace("internlm2", "llama")
    text["tie_word_embeddings"] = False  # the authors store a head, whatever their config says
    if text["model_type"] == "phi3" and text.get("rope_scaling"):  # transformers 5.17 looks there
        name = "original_max_position_embeddings"
        text["rope_scaling"] = {name: text[name]} | text["rope_scaling"]
    return tower, text


def release_config(opts: Options) -> Any:
    """transformers' config of --model, with `settings` for what that has no place for."""
    raw = files.read_mapping(release.model_folder(opts.model, opts.revision) / "config.json")
    kind = raw.get("model_type")
    if kind not in ("internvl_chat", "internvl", JOINED):
        fail(f"{opts.model} is a {kind} model, not InternVL; use the script of its family")
    usual = {"downsample_ratio": 0.5, "select_layer": -1, "ps_version": "v2"}
    usual |= {"vision_feature_layer": -1, "projector_hidden_act": "gelu"}
    for name, value in usual.items():
        if raw.get(name, value) != value:
            fail(f"{opts.model} has an unusual {name}; use InternVL 2, 2.5, 3 or 3.5")

    is_original = "llm_config" in raw
    try:
        vision, text = raw["vision_config"], raw["llm_config" if is_original else "text_config"]
        if is_original:
            vision, text = native_configs(vision, text)
    except KeyError as missing:
        fail(f"the config.json of {opts.model} lacks {missing}; copy it from the release")
    if raw.get("tie_word_embeddings") and not is_original:
        text["tie_word_embeddings"] = True
    if text["model_type"] not in transformers.CONFIG_MAPPING:
        fail(f"{opts.model} has a {text['model_type']} decoder, which transformers lacks")
    if "dynamic" in str(text.get("rope_scaling")):  # idle at our lengths, but it waits for the GPU
        text["rope_scaling"] = None

    config = transformers.InternVLConfig(text_config=text)
    vision.setdefault("model_type", "internvl_vision")
    config.vision_config = transformers.AutoConfig.for_model(**vision)
    config.original = is_original
    config.joined = kind == JOINED or migrate.is_joined_export(raw)

    most_tiles = raw.get("max_dynamic_patch", 6) if raw.get("dynamic_image_size", True) else 1
    usual_template = "phi3-chat" if text["model_type"] == "phi3" else "internvl2_5"
    config.settings = PIXELS | {
        "template": raw.get("template", usual_template),
        "system": raw.get("system_message"),
        "image_size": raw.get("force_image_size") or side_of(config.vision_config.image_size),
        "max_tiles": min(most_tiles, 6),  # as the authors fine-tune
        "thumbnail": raw.get("use_thumbnail", True),
        "pool": False,
    }
    if is_original and raw["llm_config"]["model_type"] in ("phi3", "internlm2"):
        config.settings["pieces"] = True
    config.settings |= raw.get("vltune", {})  # an export's own
    return config


def load_config(opts: Options) -> Any:
    config = joined_config(opts) if opts.vision_model or opts.text_model else release_config(opts)
    any_model.class_of(config.text_config, opts.text_model or opts.model)  # or it is refused
    return config


def side_of(square: int | Sequence[int]) -> int:
    """Configs give a square as one number or as two."""
    return square if isinstance(square, int) else max(square)


def token_side(config: Any) -> int:
    """An image token stands for a square of 2 x 2 patches, with this many pixels to a side."""
    return 2 * side_of(config.vision_config.patch_size)


def part_of(name: str) -> str:
    """The part of the model that a weight belongs to. Each part trains or not, at its own rate."""
    if name.startswith("vision_tower."):
        return "vision adapter" if ".lora_" in name else "vision"
    if name.startswith("multi_modal_projector."):
        return "projector"
    return "adapter" if ".lora_" in name else "language"


def skeleton(config: Any) -> nn.Module:
    """The model without weights."""
    model = nn.ModuleDict()
    with torch.device("meta"):
        model["vision_tower"] = any_model.tower_class(config.vision_config)(config.vision_config)
        model["multi_modal_projector"] = Projector(config)
        model["language_model"] = transformers.AutoModelForCausalLM.from_config(config.text_config)
    return model


def sizes(opts: Options) -> memory.Sizes:
    """For the estimate of memory."""
    config = load_config(opts)
    tiles = opts.max_tiles or 1
    if tiles > 1:
        tiles += 1  # the thumbnail
    tokens = tiles * ((opts.image_size or 0) // token_side(config)) ** 2
    width = 4 * config.vision_config.hidden_size if opts.train_projector else None
    return memory.Sizes.of(skeleton(config), part_of, tokens, feature_width=width)


def read_parts(opts: Options) -> dict[str, dict[str, Tensor]]:
    """The tensors of --model, for each of the three parts under its own names."""
    config = release_config(opts)
    stored = release.stored_tensors(opts)
    release.require_match(opts.model, [], [name for name in stored if ".lora_" in name], [])

    parts: dict[str, dict[str, Tensor]] = {part: {} for part in PARTS}
    for name, tensor in stored.items():
        for place, rows in places(name, len(tensor), config).items():
            part, _, own_name = place.partition(".")
            if part not in parts:
                release.require_match(opts.model, [], [name], [])
            parts[part][own_name] = tensor[rows]
    return parts


def build(config: Any, opts: Options, dtype: Any, quantize: str | None) -> Any:
    """The three parts, from --model unless another half is asked for."""
    parts = {} if opts.vision_model and opts.text_model else read_parts(opts)

    def source(other: str | None, part: str) -> dict[str, Any]:
        how = {"opts": opts, "dtype": dtype}
        if other:
            return how | {"folder": release.model_folder(other, weights=True)}
        return how | {"folder": None, "state_dict": parts[part]}

    model = nn.ModuleDict()
    how = source(opts.vision_model, "vision_tower")
    model["vision_tower"] = any_model.load_tower(config.vision_config, **how)

    how = source(opts.text_model, "language_model")
    how["is_known"] = config.text_config.model_type in any_model.ALIKE and not config.joined
    model["language_model"] = any_model.load_decoder(config.text_config, quantize=quantize, **how)

    projector = Projector(config)
    if not (opts.vision_model or opts.text_model):
        release.load_strictly(projector, parts["multi_modal_projector"], opts.model)
    if dtype != "auto" and not opts.train_projector:
        projector.to(dtype)
    model["multi_modal_projector"] = projector.to(opts.device)
    return model


def load_model(opts: Options) -> tuple[Model, Tuned]:
    """The model, and what a run has to save of it."""
    learnt = weights.read_run(opts, current_name)
    is_training = opts.mode == "train"

    # The release, in half precision or fewer bits.
    model = build(load_config(opts), opts, *release.storage(opts))
    text = model.language_model
    names = {module: name for name, module in model.named_modules()}
    embeddings, head = names[text.get_input_embeddings()], names[text.get_output_embeddings()]
    adapters.untie(model, learnt, embeddings, head)  # only if --init trained them apart
    if opts.grad_checkpointing:
        any_model.checkpoint_layers(model.vision_tower)
        if any_model.hindrance(text):  # the others' layers are run by a tree, which does this
            any_model.checkpoint_layers(text)

    # LoRA: the adapter that --init brings, or a new one.
    adapter = learnt.adapter
    targets = []
    if opts.tune == "lora":
        targets.append(adapters.match_layers(model, DECODER, opts.lora_targets or []))
    if opts.lora_vision:
        targets.append(adapters.match_layers(model, any_model.tower_blocks("vision_tower"), []))
    if is_training and targets and not adapter:
        adapter = peft.LoraConfig(
            r=opts.lora_rank,
            lora_alpha=2 * opts.lora_rank if opts.lora_alpha is None else opts.lora_alpha,
            lora_dropout=opts.lora_dropout,
            target_modules="|".join(targets),
        )
    if adapter:
        adapters.inject(adapter, model, opts)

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
    any_model.freeze_unused(model.vision_tower)

    # Put in what --init has learnt. That, and all that trains now, is `tuned` and kept in fp32.
    if opts.shard:
        tuned = sharding.spread(model, any_model.layers_of(text), learnt, opts)
    else:
        tuned = tuning.restore(model, learnt)
    model.passes = Passes(model, partial(decoder, model), opts, hindrance=any_model.hindrance(text))
    return model.eval(), Tuned(tuned, adapter, part_of, partial(peft_name, opts))


@sharding.one_forward
def decoder(model: Model, tree: Tree, *inputs: Tensor) -> Tensor:
    """From embeddings and their positions to the input of the head, (tokens, width)."""
    return any_model.decoder(model.language_model, tree, *inputs)


# -------------------------------------------------------------------------------- prompt and labels

# Functions from an image to an image, for training alone. With any, features are not cached.
# A row's boxes do not move with its image.
AUGMENTATIONS: list[Callable[[Image.Image], Image.Image]] = []

SYSTEM_2 = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，"
    "英文名叫InternVL, 是一个有用无害的人工智能助手。"
)
SYSTEM_2_5 = (
    "你是书生·万象，英文名是InternVL，"
    "是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)

# The system prompt; a turn's first token, its header, its last token, and the text after that.
TEMPLATES = {
    "phi3-chat": (SYSTEM_2, "<|{role}|>", "", "<|end|>", ""),
    "internlm2-chat": (SYSTEM_2, "<|im_start|>", "{role}\n", "<|im_end|>", ""),
    "Hermes-2": (SYSTEM_2, "<|im_start|>", "{role}\n", "<|im_end|>", ""),
    "internvl2_5": (SYSTEM_2_5, "<|im_start|>", "{role}\n", "<|im_end|>", "\n"),
    "chatml": ("", "<|im_start|>", "{role}\n", "<|im_end|>", "\n"),  # for a --text-model with these
    "plain": ("", "", "{role}:\n", "", "\n"),  # for any other: answers end with its own end token
}

# Typed by a user, the control tokens stay text. Other added tokens, such as <box>, stay whole.
CONTROL = (
    r"<\|(im_\w+|end|endoftext|system|user|assistant|placeholder\d|action_\w+|plugin|interpreter"
    r"|vision_\w+|image_pad|video_pad|eo[tm]_id|\w+_header_id|\w+_of_role)\|>"
    r"|</?(s|img|video|IMG_CONTEXT|unk|pad|\w+_of_turn|\w+_of_image|image_soft_token)>|\[/?INST\]"
)
GROUNDING = re.compile(r"(</?(?:ref|box|quad)>)")


def write_boxes(groups: list[boxes.Group]) -> str:
    """A row's `objects` in the words that the model was trained on."""
    text = ""
    for name, own_boxes in groups:
        if name is not None:
            text += f"<ref>{name}</ref>"
        for tag, size in (("box", 4), ("point", 2)):
            if listed := [box for box in own_boxes if len(box) == size]:
                text += f"<{tag}>{listed}</{tag}>"  # [[left, top, right, bottom], ...]
    return text


def tile_grid(width: int, height: int, most: int, size: int) -> tuple[int, int]:
    """The columns and rows of tiles that are nearest in shape to the image."""
    counts = range(1, most + 1)
    grids = [(across, down) for across in counts for down in counts if across * down <= most]
    best, least_error = (1, 1), math.inf
    for columns, rows in sorted(grids, key=math.prod):
        error = abs(width / height - columns / rows)
        is_half_filled = width * height > size * size * columns * rows / 2
        if error < least_error or (error == least_error and is_half_filled):
            best, least_error = (columns, rows), error
    return best


def tokenizer_folder(opts: Options) -> Path:
    if opts.text_model:
        return release.model_folder(opts.text_model)
    return release.model_folder(opts.model, opts.revision)


class Prompter(prompting.Prompter):
    """Turns samples into rows, in the loading processes, and tokens back into text."""

    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        config = load_config(opts)
        self.config = config
        self.settings = config.settings
        self.box_scale = boxes.thousandths
        self.size = opts.image_size or 0  # of a tile, in pixels
        self.side = self.size // token_side(config)  # the same in tokens
        self.tiles = opts.max_tiles or 1
        self.reach = any_model.longest(config.text_config)
        self.long_rope = any_model.long_rope_limit(config.text_config)

        self.folder = tokenizer_folder(opts)

        # For Phi-3 and InternLM2, sentencepiece itself tokenises. transformers gives other ids.
        self.pieces = self.settings.get("pieces")
        if self.pieces is None:
            self.pieces = migrate.had_sentence_pieces(self.folder, self.settings["template"])
        eos = self.load_pieces() if self.pieces else self.load_tokenizer(config)
        self.reserved = {i for name, i in self.special.items() if re.fullmatch(CONTROL, name)}
        self.reserved |= self.added.hidden
        self.reserved.discard(self.special.get("<unk>", -1))

        # Gemma 3 lists an image token that its text models have no embedding for.
        numbers = [i for name, i in self.special.items() if name != "<image_soft_token>"]
        rows = config.text_config.vocab_size
        vocabulary.require_rows(self.folder, max(numbers, default=0) + 1, rows)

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
        """The tokenizer of Phi-3 or InternLM2. Returns its end token."""
        self.tokenizer = vocabulary.sentence_pieces(self.folder / "tokenizer.model")
        self.special = vocabulary.added_to_pieces(self.folder)
        for token in files.read_optional(self.folder / "tokenizer.json").get("added_tokens", []):
            self.special[token["content"]] = token["id"]  # transformers 5 saves them only there
        self.added = vocabulary.Added(self.special, CONTROL)

        self.start = [self.tokenizer.bos_id()]
        if self.opts.template == "phi3-chat":  # the authors' old tokenizer left a lone space there
            self.start.append(self.tokenizer.piece_to_id("▁"))
        return self.tokenizer.eos_id()

    def load_tokenizer(self, config: Any) -> int | None:
        """Any other. Returns its end token."""
        tokenizer = vocabulary.load_tokenizer(self.folder, config=config.text_config)
        self.tokenizer = tokenizer
        vocabulary.require_rows(self.folder, tokenizer.vocab_size, config.text_config.vocab_size)
        self.special = tokenizer.get_added_vocab()
        own = filter(None, [tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token])
        control = "|".join([CONTROL, *map(re.escape, own)])
        self.added = vocabulary.Added(vocabulary.special_tokens(tokenizer), control)

        self.start = [i for i in tokenizer.encode("a")[:1] if i == tokenizer.bos_token_id]
        return tokenizer.eos_token_id

    def plain(self, text: str) -> list[int]:
        if not self.pieces:
            as_text = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
            return self.tokenizer.encode(text, **as_text)
        if self.opts.template == "phi3-chat":  # two ids take up the space that is put in front
            return self.tokenizer.encode("\n" + text)[2:]
        return self.tokenizer.encode(text)

    def encode(self, text: str) -> list[int]:
        ids = []
        for piece in GROUNDING.split(text):
            for number in self.added.encode(piece, self.plain):
                if number not in self.reserved:
                    ids.append(number)
                    continue
                # InternLM2's role tokens are also ordinary pieces, such as [UNUSED_TOKEN_145].
                for letter in self.tokenizer.decode([number]):
                    ids += self.plain(letter)
        return ids

    def decode(self, ids: list[int]) -> str:
        if not self.pieces:
            return self.tokenizer.decode(ids)

        def between_added_tokens(run: list[int]) -> str:
            after_a_letter = self.plain("a") + run  # or a first space would be dropped
            return vocabulary.text_of(self.tokenizer, after_a_letter)[1:]

        return self.added.decode(ids, between_added_tokens)

    def tag(self, name: str) -> list[int]:
        """A control token, or nothing in a vocabulary that lacks it."""
        return [self.special[name]] if name in self.special else []

    @packing.once_per_batch
    def picture(
        self, path: str, most: int, like: str | None = None, training: bool = False
    ) -> Picture:
        """An image's cached features or else its tiles, cut as the image `like` would be."""
        key = self.cache.key(path, most, like and self.cache.key(like))
        features = self.cache.get(key)
        if features is not None:
            return Picture(key, 1 if self.opts.pool else len(features), None, features)

        image = common.open_image(path, blend=False)  # the authors drop alpha
        for augment in AUGMENTATIONS if training else []:
            image = augment(image)
        width, height = common.open_image(like).size if like else image.size
        size = self.size
        columns, rows = tile_grid(width, height, most, size)

        pixels = common.resize(image, columns * size, rows * size)
        tiles = pixels.reshape(3, rows, size, columns, size).permute(1, 3, 0, 2, 4)
        tiles = tiles.flatten(0, 1)  # (tiles, 3, size, size)
        if len(tiles) > 1 and self.settings["thumbnail"]:
            tiles = torch.cat([tiles, common.resize(image, size, size)[None]])
        return Picture(key, 1 if self.opts.pool else len(tiles) * self.side**2, tiles, None)

    def as_written(self, sample: Sample) -> Sample:
        """With its boxes in the model's own words."""
        return boxes.fill(sample, write_boxes, boxes.thousandths)

    def row(self, sample: Sample, training: bool = False) -> Row:
        """A chat in the template, in which only the answers and their end tokens are supervised."""
        row = Row(self.as_written(sample))
        _, start, header, end, after = self.template
        paths = iter(sample.images)

        row.add(self.start)
        for role, content, supervised in with_system(row.sample.turns, self.opts.system):
            if self.opts.template == "phi3-chat":  # its role tokens swallow the space after them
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
                    most = max(1, self.tiles // len(sample.images))  # a row's images share them
                    row.add(self.tag("<img>"))
                    row.add_picture(self.picture(next(paths), most, None, training))
                    row.add(self.tag("</img>") + self.encode(piece))
                row.add(self.tag(end))
            row.add(self.encode(after))

        # A row that switches Phi-3 to its long frequencies would switch its neighbours too.
        if max(len(row.ids), row.prompt_length + self.opts.max_new_tokens) > self.long_rope:
            row.kind = object()
        if self.reach < len(row.ids) <= self.opts.max_length:
            raise BadRow(
                f"too long: {len(row.ids)} tokens, and the language model sees {self.reach} at "
                "once; lower --max-tiles or --image-size"
            )
        return row.checked(self.opts.max_length)

    def save(self, folder: Path) -> None:
        """Write the release's processor with this run's settings as its own, if it has one."""
        if not self.config.joined:
            processors.copy_processor(self.folder, folder)
            write_processor(self, folder)


# --------------------------------------------------------------------------------------------- loss


def encode_images(model: Model, prompter: Prompter, images: list[Any]) -> list[Tensor]:
    """From bytes to features: through the tower, and the projector too unless it trains."""
    opts, side = prompter.opts, prompter.side
    pixels = torch.cat([upload(tiles, opts.device) for tiles in images])
    pixels = common.standardise(pixels, prompter.settings["mean"], prompter.settings["std"])
    patches = any_model.run_tower(model.vision_tower, pixels)
    patches = patches[:, -((2 * side) ** 2) :]  # (tiles, patches, width), less any class token

    # The pixel shuffle: each 2 x 2 patches become one token.
    blocks = patches.reshape(len(pixels), side, 2, side, 2, -1).transpose(2, 3)
    features = blocks.reshape(len(pixels) * side**2, -1)  # (tokens, 4 x tower's width)
    if not opts.train_projector:
        features = model.multi_modal_projector(features)  # (tokens, width)
    counts = [len(tiles) * side**2 for tiles in images]
    return list(features.to(DTYPES[opts.dtype]).split(counts))


def image_features(model: Model, prompter: Prompter, pictures: list[Picture]) -> Tensor:
    """The vectors that fill the pictures' slots, (slots, width). A frozen tower's are cached."""
    opts = prompter.opts
    if pictures[0].key == SUM:
        return pictures[0].features  # type: ignore[return-value]
    encode = partial(encode_images, model, prompter)
    if opts.frozen_tower:
        parts = prompter.cache.features(pictures, encode, opts.device)
    else:
        parts = encode([picture.pixels for picture in pictures])

    features = torch.cat(parts)
    if opts.train_projector:
        features = model.multi_modal_projector(features)
    if opts.pool:
        features = pooled(features, [len(part) for part in parts])
    return features


def hidden_states(model: Model, prompter: Prompter, pack: Pack, tree: Tree | None = None) -> Tensor:
    """The decoder's output at each token of a pack, (tokens, width). Generation brings a `tree`."""
    text = model.language_model
    x = text.get_input_embeddings()(pack.ids.clamp(min=0))  # slots are below 0
    if pack.pictures:
        x = pack.fill(x, image_features(model, prompter, pack.pictures))
    return model.passes.run(pack, *any_model.inputs(text, x, pack.positions.T), tree=tree)


def token_losses(model: Model, prompter: Prompter, pack: Pack, temperature: float = 1.0) -> Tensor:
    """The loss of each supervised token. No other position gets logits.

    The labels are shifted already: the output at `pack.sources[i]` predicts `pack.targets[i]`.
    """

    def loss(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = any_model.logits(model.language_model, hidden)  # (supervised, vocabulary)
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
    opts, text = prompter.opts, model.language_model
    tips = Tips(model.passes, packs, rows, opts, prompter.stops, prompter.reach)
    while tips.unfinished():
        for pack, tree in tips.arrivals():
            tips.join(tree, hidden_states(model, prompter, pack, tree))
        logits = any_model.logits(text, tips.hidden)  # (rows, vocabulary)
        yield from tips.grow(logits, common.pick_tokens(logits, tips.answers, opts))
        if tips.seated:
            x = text.get_input_embeddings()(tips.ids)
            tips.advance(*any_model.inputs(text, x, tips.positions))


def answer(
    model: Model, prompter: Prompter, packs: Iterable[Pack], rows: int
) -> Iterator[tuple[Sample, Reply]]:
    """The same as text."""
    with devices.inference(prompter.opts):
        for sample, ids in generate(model, prompter, packs, rows):
            shown = [number for number in ids if number not in prompter.reserved]
            yield sample, prompter.reply(sample, prompter.decode(shown).strip(), ids)


def evaluate(model: Model, prompter: Prompter, samples: list[Sample]) -> scoring.Evaluation:
    """Each row's loss and answer."""
    model.eval()
    losses = partial(token_losses, model, prompter)
    return evaluating.evaluate(samples, prompter, losses, partial(answer, model, prompter))


# ----------------------------------------------------------------------------------------- training


def open_cache(model: Model, prompter: Prompter) -> None:
    """If the tower is frozen, keep its features, under a name for all that they depend on."""
    opts = prompter.opts
    if not opts.frozen_tower or AUGMENTATIONS:
        return
    frozen = list(model.vision_tower.parameters())
    if not opts.train_projector:
        frozen += model.multi_modal_projector.parameters()
    pixels = prompter.size, [prompter.settings[name] for name in PIXELS]
    code = [__file__, common.__file__]
    prompter.cache.open(opts, frozen, code, model.vision_tower.config.to_dict(), pixels)


def train(opts: Options, prompter: Prompter, run: Run) -> None:
    model, tuned = load_model(opts)
    device, dtype = torch.device(opts.device), DTYPES[opts.dtype]

    # The optimiser, and the scaler that keeps small gradients from vanishing in fp16.
    rates = {"vision": opts.vision_lr, "projector": opts.projector_lr}
    groups = common.parameter_groups(model, part_of, opts.lr, **rates)
    parameters = [parameter for group in groups for parameter in group["params"]]
    adamw = partial(torch.optim.AdamW, betas=(0.9, 0.999))
    optimizer = adamw(groups, weight_decay=opts.weight_decay, fused=device.type != "mps")
    scaler = sharding.grad_scaler(opts)
    gradients = common.flat_gradients(parameters)

    # Start at step 0, or with --resume where the last save left off.
    run.plan_cache(tuned)
    open_cache(model, prompter)
    run.start(tuned, optimizer, scaler, partial(image_features, model, prompter))
    for samples in run.to_evaluate():
        probe(model, prompter, run)
        run.record(evaluate(model, prompter, samples))

    bad_steps = 0
    for step, batch in run.batches(prompter.batch):
        if not model.training:
            model.train()
            model.vision_tower.train(not opts.frozen_tower)
        common.seed(opts.seed, step, ranks.rank())

        # This step's rate.
        share = common.cosine_schedule(step, run.steps, opts.warmup)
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
            probe(model, prompter, run)
            run.record(evaluate(model, prompter, samples))
    run.finish()


# ------------------------------------------------------------------------------------------- export

EMBEDDINGS = "language_model.model.embed_tokens"
HEAD = "language_model.lm_head"
POSITIONS = "vision_tower.embeddings.position_embeddings"

# `Prompter.row` for other software. The lines that `chat_template` puts first set its variables.
CHAT = r"""{%- for message in messages -%}
{{- opening | replace('{role}', message.role) -}}
{%- if message.content is string -%}{{- message.content -}}
{%- else -%}{%- for part in message.content -%}
{%- if part.type == 'text' -%}{{- part.text -}}
{%- elif part.type == 'video' -%}{{- '<video>\n' -}}
{%- else -%}{{- image + '\n' -}}
{%- endif -%}{%- endfor -%}{%- endif -%}
{{- (stop if message.role == 'assistant' else end) + after -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- opening | replace('{role}', 'assistant') -}}{%- endif -%}"""


def chat_template(prompter: Prompter, config: Any) -> str:
    _, start, header, end, after = prompter.template
    words = {"opening": start + header, "end": end, "after": after}
    words["stop"] = prompter.decode(prompter.stops)
    words["image"] = "<image>" if config.original else "<IMG_CONTEXT>"
    lines = [f"{{%- set {name} = {json.dumps(text)} -%}}" for name, text in words.items()]
    if prompter.start:
        lines.append("{{- bos_token -}}")
    return processors.with_default_system("\n".join([*lines, CHAT]), prompter.opts.system)


def write_tensors(prompter: Prompter, config: Any, folder: Path, learnt: Learnt) -> None:
    """Copy the release a shard at a time, with all that trained merged in."""
    opts = prompter.opts
    stored = release.stored_tensors(opts)
    names: dict[str, str] = {}  # from ours to the release's
    for name, tensor in stored.items():
        names |= dict.fromkeys(places(name, len(tensor), config), name)
    if any(".experts.0." in name for name in names):
        learnt = learnt._replace(tensors=any_model.experts_apart(learnt.tensors))
    trained = merging.Trained(learnt, opts, quantizing.linear_layers(skeleton(config), DECODER))

    def merged(name: str, tensor: Tensor) -> Tensor:
        result = torch.empty(tensor.shape)
        for place, rows in places(name, len(tensor), config).items():
            result[rows] = trained.merged(place, tensor[rows]).float()
        return result

    # Other software takes the tile's size from the position table, so that is stored resized.
    table = merged(names[POSITIONS], stored[names[POSITIONS]])[0]
    added = {names[POSITIONS]: release.resize_position_table(table, 2 * prompter.side)[None]}

    # Another trainer's adapter may have changed tied embeddings and head apart.
    is_untied = config.text_config.tie_word_embeddings and not trained.tie(EMBEDDINGS, HEAD)
    if is_untied and f"{HEAD}.weight" not in names:
        added[f"{HEAD}.weight"] = merged(f"{HEAD}.weight", stored[names[f"{EMBEDDINGS}.weight"]])

    def change(name: str, tensor: Tensor) -> Tensor:
        return tensor if name in added else merged(name, tensor)

    exporting.copy_release(opts, folder, change, added)
    trained.require_all_used()
    if is_untied:
        exporting.untie_config(folder)


def write_processor(prompter: Prompter, folder: Path) -> None:
    """Put the template and the tiling where each layout's processor reads them."""
    size, config = prompter.size, prompter.config
    processors.write_template(folder, chat_template(prompter, config))
    if config.original:
        processors.update_processor(folder, size=size, crop_size=size)
        return

    files.update_json(folder / "processor_config.json", image_seq_length=prompter.side**2)
    pixels = {"image_mean": prompter.settings["mean"], "image_std": prompter.settings["std"]}
    pixels["size"] = {"height": size, "width": size}
    processors.update_processor(folder, **pixels, crop_to_patches=True, max_patches=prompter.tiles)
    if release.processor_settings(folder, "video"):
        processors.update_processor(folder, "video", **pixels)


def write_image_size(prompter: Prompter, file: Path) -> None:
    """The same in the model's config.json."""
    size = prompter.size
    vision = files.read_mapping(file)["vision_config"]
    if prompter.config.original:
        files.update_json(file, vision_config=vision | {"image_size": size}, force_image_size=size)
        files.update_json(file, max_dynamic_patch=prompter.tiles, dynamic_image_size=True)
    else:
        files.update_json(file, vision_config=vision | {"image_size": [size, size]})
        files.update_json(file, image_seq_length=prompter.side**2)


def limits_of(opts: Options, config: Any) -> list[str]:
    """What other software will get wrong about an export."""
    if config.joined:
        return ["other software cannot load a joined model; give it to this script as --model"]
    if opts.pool:
        return ["other software cannot load a --pool model, as it would not pool; use this script"]
    if config.original and opts.template in ("chatml", "plain"):
        return [f"the authors' code has no template {opts.template}, and cannot load this"]
    if config.original and opts.system != TEMPLATES[str(opts.template)][0]:
        return ["in the authors' code, set model.system_message to the system prompt"]
    return []


def export(opts: Options, prompter: Prompter) -> None:
    """Write the release again with the training merged in, and the run's settings as its own."""
    config = load_config(opts)
    learnt = weights.read_run(opts, current_name)

    with exporting.staged(opts.out) as folder:
        if config.joined:
            write_joined(prompter, config, folder, learnt)
        else:
            write_tensors(prompter, config, folder, learnt)
            write_image_size(prompter, folder / "config.json")
            write_processor(prompter, folder)
            exporting.write_generation_config(folder, prompter.stops)

        settings = {name: getattr(opts, name, value) for name, value in prompter.settings.items()}
        settings["pieces"] = prompter.pieces
        own = {"template": opts.template, "system_message": opts.system, "vltune": settings}
        files.update_json(folder / "config.json", **own)
        serving = cards.serving_commands(folder, opts) if is_stock(opts) else []
        cards.write_card(folder, opts, *limits_of(opts, config), serving=serving)


# ------------------------------------------------------------- optional: probes, and sums of images

SUM = "sum"  # the key of a picture whose features are finished


def pooled(features: Tensor, counts: list[int]) -> Tensor:
    """With --pool, each image is the mean of its tokens."""
    return torch.stack([part.mean(0) for part in features.split(counts)])


def ask(model: Model, prompter: Prompter, images: list[str], weights: Sequence[float] = ()) -> str:
    """Answer --prompt about the images, or about the weighted sum of their features."""
    opts = prompter.opts
    row = prompter.row(question(images[:1] if weights else images, opts.prompt))
    if weights:
        like = None if opts.pool else images[0]  # to be added up, they need as many tokens each
        terms = []
        for path, weight in zip(images, weights, strict=True):
            picture = prompter.picture(path, prompter.tiles, like)
            with devices.inference(opts):
                terms.append(weight * image_features(model, prompter, [picture]))
        row.pictures = [Picture(SUM, len(terms[0]), None, torch.stack(terms).sum(0))]
    ((_, reply),) = answer(model, prompter, [packing.merge_rows([row.prompt()])], 1)
    return reply


def print_answer(asker: Asker) -> None:
    """--mode ask."""
    opts: Any = asker.opts
    if opts.weights:
        print(ask(asker.model, asker.prompter, opts.image, opts.weights))  # type: ignore[arg-type]
    else:
        cli.print_answer(asker)


def probe(model: Model, prompter: Prompter, run: Run) -> None:
    """During training, ask about each --image, and about their sum if there are --weights."""
    opts = prompter.opts
    if not opts.image or ranks.rank() > 0 or run.scored is not run.data.val:
        return
    model.eval()
    cases: list[tuple[list[str], list[float]]] = [([path], []) for path in opts.image]
    if opts.weights:
        cases.append((opts.image, opts.weights))

    probes = []
    for images, shares in cases:
        text = ask(model, prompter, images, shares)
        probes.append({"images": images, "weights": shares, "prompt": opts.prompt, "answer": text})
        names = " ".join(Path(path).name for path in images)
        say(f"  probe {names} {shares or ''} -> {text!r}")
    run.log.write(run.step, probes=probes)


# -------------------------------------------------------- optional: another tower or language model
# Nothing below runs without --vision-model or --text-model, or an export that was made with them.


def joined_config(opts: Options) -> Any:
    """The config of --model with either half replaced. With both replaced, --model is not read."""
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
        config.text_config = release.part_config(opts.text_model)
        config.settings |= {"template": None, "system": None, "pieces": False}
    return config


def settle_joined(opts: Options, config: Any) -> None:
    if opts.text_model and not opts.template:
        tokenizer = vocabulary.load_tokenizer(tokenizer_folder(opts), config=config.text_config)
        opts.template = "chatml" if "<|im_end|>" in tokenizer.get_added_vocab() else "plain"

    learnt = weights.read_run(opts, current_name).tensors
    if "projector" not in map(part_of, learnt):  # it is fresh, and of no use until it has trained
        opts.train_projector = True
        if opts.lr is None:
            opts.lr = 5e-4


def write_joined(prompter: Prompter, config: Any, folder: Path, learnt: Learnt) -> None:
    """There is no release to follow, so the tensors keep our names, under a type of their own."""
    opts = prompter.opts.but(device="cpu")
    model = build(config, opts, *release.storage(opts))
    trained = merging.Trained(learnt, opts, quantizing.linear_layers(model, DECODER))
    tensors = model.state_dict()
    for name in tuning.named_weights(model, tied=True).keys() - tuning.named_weights(model):
        del tensors[name]  # a tied head

    file = folder / "model.safetensors"
    tensor_files.write_tensors(file, tensors, lambda name: trained.merged(name, tensors[name]))
    trained.require_all_used()

    halves = {name: getattr(config, name).to_dict() for name in ("vision_config", "text_config")}
    files.write_json(folder / "config.json", {"model_type": JOINED} | halves)
    for file in prompter.folder.iterdir():
        if re.match("tokenizer|vocab|merges|spiece|added_tokens|special_tokens", file.name):
            shutil.copyfile(file, folder / file.name)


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
    less_memory="--grad-checkpointing, --quantize 4bit, or a lower --max-tiles or --pack-tokens",
    ask=print_answer,
)
main = SCRIPT.main  # a command, also from Python: `folder = main(["--data", "train.jsonl"])`
load = SCRIPT.load  # `ask = load(folder)`, and then `ask("photo.jpg", "What is this?")`

if __name__ == "__main__":
    main()
