"""Pre-train BLIP-2. Stage 1 aligns its Q-Former with captions, and stage 2 feeds a language model.

python train_blip2.py --data captions.csv --best i2t_r1
torchrun --nproc-per-node 8 train_blip2.py --data captions.csv --init blip2_pretrained.pth
python train_blip2.py --data captions.csv --vision-model facebook/dinov2-small --qformer-layers 4
python train_blip2.py --stage 2 --init runs/blip2 --text-model google/flan-t5-small \\
    --data questions.jsonl --out runs/two
python train_blip2.py --mode check --data captions.csv
python train_blip2.py --mode eval --init runs/blip2 --data test.csv --rerank 128 --out runs/test
python train_blip2.py --mode predict --init runs/blip2 --data photos/ --out captions
python train_blip2.py --mode ask --init runs/blip2 --image slide.jpg --prompt "healthy" "a tumour"
python train_blip2.py --mode export --init runs/blip2 --out merged
"""

# The two stages have a story each, from a row to its own loop, and neither needs the other.
# Read `Model` and `qformer`, which they share, and then the sections "stage 1" or "stage 2".
# The rest of the section "model" only finds each part's weights, and can wait.
# train_smolvlm.py is the script to read first, and vltune/api.py explains all that this inherits.

# common comes first, as it says what to install if something is missing.
if not __package__:
    import common
else:  # as vltune.train_blip2, in a program that may have a `common` of its own
    import vltune.common as common  # type: ignore[no-redef]

import inspect
import math
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import peft
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.models.blip_2.modeling_blip_2 import Blip2TextEmbeddings

from vltune import api, files, ranks
from vltune.api import (
    NonNegativeFloat,
    Generation,
    BadRow,
    PositiveInt,
    Fraction,
    FromInit,
    Grid,
    Picture,
    Completion,
    Row,
)
from vltune.api import Sample, Saved, NonNegativeInt, fail, upload
from vltune.model import any_model, feature_cache, processors, pretrained, vocabulary
from vltune.scores import scoring
from vltune.tree import answers

# ------------------------------------------------------------------------------------------ options

RELEASES = {1: "Salesforce/blip2-itm-vit-g", 2: "Salesforce/blip2-opt-2.7b"}
BERT = "google-bert/bert-base-uncased"
IGNORE = -100  # the label of a token that is not supervised


@dataclass
class Options(api.Options):
    """The defaults suit continued pre-training. --help also lists those that all scripts share."""

    # the training stage (default: 1, or 2 if --model has a language model)
    stage: FromInit[Literal[1, 2] | None] = None
    # a Hugging Face id or a folder (default: blip2-itm-vit-g, or blip2-opt-2.7b in stage 2)
    model: str = ""
    # use this DINOv2, ViT, CLIP or SigLIP as the vision encoder, and train a new Q-Former
    vision_model: FromInit[str | None] = None
    # stage 1: the same as --bert-model; stage 2: the language model
    text_model: FromInit[str | None] = None
    bert_model: FromInit[str | None] = None  # the BERT that a new Q-Former starts from
    # the number of queries of a new Q-Former (default: 32)
    queries: FromInit[PositiveInt | None] = None
    # the number of layers of a new Q-Former (default: all of BERT's)
    qformer_layers: FromInit[PositiveInt | None] = None
    out: str = "runs/blip2"  # the output folder

    # stage 1: texts for --mode ask to rank; stage 2: the question for rows that have none
    prompt: list[str] = api.listed()  # type: ignore[assignment]
    system: api.Free[str | None] = None  # BLIP-2 has no system prompt, so this is refused
    # the side of an image (default: the vision encoder's, but at most 224 for a --vision-model)
    image_size: Saved[PositiveInt | None] = None
    # apply the authors' random crop and flip, which turns the feature cache off
    augment: api.ForTraining[bool] = False
    # in tokens: truncate longer captions, and skip longer chats (default: only skip, above 512)
    max_length: PositiveInt | None = None  # type: ignore[assignment]
    # truncate only captions, to this many tokens; LAVIS uses 32
    caption_length: Saved[PositiveInt | None] = None
    # in retrieval, reorder this many best matches with the matching head
    rerank: api.ForScoring[NonNegativeInt] = 0

    tune: Literal["frozen", "lora", "full"] = "frozen"  # how the language model of stage 2 trains
    # train the Q-Former, and all else between the vision encoder and the language model
    train_projector: api.ForTraining[bool] = True
    # dropout in the Q-Former and the language model (default: the checkpoint's)
    dropout: Fraction | None = None
    lora_dropout: Fraction = 0.05  # dropout on the input of the LoRA adapters
    # the layers that get LoRA adapters (default: all linear layers)
    lora_targets: list[str] = api.listed()
    epochs: PositiveInt = 20  # passes over the data
    # rows per device and micro-batch; stage 1 contrasts those of all ranks
    batch_size: PositiveInt = 36
    # gradient accumulation steps, which do not enlarge the contrastive batch
    grad_accum: PositiveInt = 1
    lr: NonNegativeFloat = 2e-5  # the peak learning rate
    warmup: Fraction = 0.1  # the fraction of the steps that is learning rate warmup
    weight_decay: NonNegativeFloat = 1e-4  # AdamW weight decay, on matrices only
    grad_clip: NonNegativeFloat = 1.0  # the maximum gradient norm; 0 turns it off
    group_size: PositiveInt = 1  # shuffle up to this many rows about one image as a group
    # steps between evaluations; 0 evaluates only before and after training
    eval_every: NonNegativeInt = 1000
    # steps between checkpoints; 0 saves only at evaluations and at the end
    save_every: NonNegativeInt = 1000
    max_new_tokens: NonNegativeInt = 30  # the longest generated answer; 0 evaluates only the loss

    family = "blip2"
    model_types = ("blip-2", "vltune-blip-2")
    image_flags = ("image_size",)
    frozen_projector = False  # even then, the cache keeps the tower's own patches
    less_memory = "--grad-checkpointing, or a lower --batch-size, --eval-batch-size or --image-size"

    @property
    def base_model(self) -> str | None:
        """A new language model goes on the release of stage 1."""
        usual = RELEASES[2 if self.stage == 2 and not self.text_model else 1]
        return None if self.vision_model else self.model or usual

    @property
    def checkpoint(self) -> api.Checkpoint:
        """Its folder is that of the tokenizer: BERT's in stage 1, and else the language model's."""
        config = load_config(self)
        part = self.bert_model if self.stage == 1 else self.text_model
        folder = pretrained.model_folder(part) if part else self.model_folder
        pixels = {f"image_{name}": value for name, value in config.pixels.items()}
        return api.Checkpoint(folder, config, pixels)

    def without_effect(self) -> dict[str, str]:
        idle = super().without_effect()
        idle |= dict.fromkeys(
            ["pack_tokens", "share_prefix", "attention"], "on BLIP-2's padded rows"
        )
        if self.stage == 1:
            reason = "in stage 1, which has no language model"
            idle |= dict.fromkeys(["tune", "quantize", "lora_targets"], reason)
        else:
            idle["rerank"] = "in stage 2, which does no retrieval"
        if not self.train_projector:
            idle["projector_lr"] = "with --no-train-projector"
        return idle

    @property
    def own_scores(self) -> tuple[str, ...]:  # type: ignore[override]
        """What --best can take besides the metrics of all scripts."""
        return RECALLS if self.stage == 1 else ()

    @property
    def longest_caption(self) -> int | None:
        """In tokens. Captions train whole unless one of two options says otherwise."""
        return self.caption_length or self.max_length

    def resolve_data_defaults(self, rows: Sequence[Sample]) -> None:
        if self.stage == 1 and rows:  # it only writes captions, whatever its rows ask
            self.classes, self.prompt_needed = (), False
            self.prompt = self.prompt if "prompt" in self.given else []

    def __post_init__(self) -> None:
        if self.shard:
            fail(
                "BLIP-2 has no --shard, as what it mostly trains is the small Q-Former; "
                "for a large language model, use --quantize 4bit"
            )

    def resolve_defaults(self) -> None:
        """Fill in the defaults that depend on the checkpoint."""
        if self.system and "system" in self.given:
            fail("BLIP-2 has no system turn, so it takes no --system; use the question itself")
        self.model = self.base_model or self.model

        config = release_config(self)
        has_language_model = not config.qformer_config.use_qformer_text_input
        if self.stage is None:
            self.stage = 2 if has_language_model else 1
        if self.stage == 1 and self.text_model:  # there, the text model is the Q-Former's BERT
            self.bert_model, self.text_model = self.text_model, None
        if self.vision_model and not self.bert_model:
            self.bert_model = BERT

        if (self.queries or self.qformer_layers) and not self.bert_model:
            cure = "add --bert-model, or --vision-model"
            fail(f"--queries and --qformer-layers shape a fresh Q-Former; {cure}")
        if self.stage == 1 and has_language_model and not self.bert_model:
            cure = f"use --stage 2, or --model {RELEASES[1]}"
            fail(f"{self.model} has no text branch for stage 1; {cure}")
        if self.stage == 2 and not has_language_model and not self.text_model:
            cure = "add --text-model, such as google/flan-t5-small"
            fail(f"stage 2 needs a language model; {cure}")
        if self.stage == 1 and self.labels:
            fail("stage 1 takes no --labels; --mode ask ranks the texts of --prompt")
        if self.stage == 1 and self.is_training and self.batch_size * ranks.world_size() < 2:
            fail("stage 1 contrasts the rows of a micro-step; raise --batch-size to at least 2")

        tower = config.vision_config
        if self.image_size is None and self.vision_model:
            self.image_size = min(tower.image_size, 224)
        elif self.image_size is None:
            self.image_size = getattr(config, "image_size", tower.image_size)  # an export has one
        if self.image_size < tower.patch_size:
            fail(f"--image-size must be at least {tower.patch_size}, one patch of the tower")


# -------------------------------------------------------------------------------------------- model
# A frozen tower turns an image into patches. The Q-Former is a BERT whose input starts with a few
# learnt queries, which attend to the patches and so sum the image up.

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
SPARE = r"^cls\.|position_ids$|^visual_encoder\."  # tied copies, a buffer, and LAVIS's tower
LAST_NORM = "vision_model.post_layernorm"  # of BLIP-2's own tower. It trains, as ln_vision

# The modules between the vision encoder and the language model.
BRIDGE = (
    *("ln_vision", "query_tokens", "qformer", "language_projection", "embeddings", "temp"),
    *("vision_projection", "text_projection", "itm_head", "caption_head", "caption_bias"),
)
UNQUANTISED = ["lm_head", r".*\.wo"]  # any_model.keep_t5_finite says why T5's wo is
NOT_IN_TRANSFORMERS = r"^(caption_|temp)"  # what stage 1 trains and the stock class lacks
HEAD_FILE = "caption_head.pt"  # where an export keeps those
STAGE_1_ONLY = (
    r"^(embeddings|vision_proj|text_proj|itm_head|caption_|temp)"
    r"|^qformer.*\d\.(intermediate|output)\."
)


class Model(api.VLM):
    """It pads its rows and has no token tree, so it generates and evaluates by itself."""

    TOWER = any_model.tower_blocks("vision_model")
    LAYERS = r"language_model\.\w+\."  # all of it but the head
    QUANTISED = rf"{LAYERS}(?!.*\.wo$)"

    KEEPS_VECTORS_IN_FP32 = False

    has_plain_head = False  # whether the language model's logits are just its head's output

    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        tower, text = self.config.vision_config, self.config.text_config
        self.make_bridge(self.config, opts.stage)
        self.vision_model = any_model.tower_class(tower)(tower)
        if opts.stage == 2:
            self.language_model = any_model.language_class(text)(text)
        else:
            self.LAYERS = ""

    def make_bridge(self, config: Any, stage: int | None) -> None:
        """What stands between the tower and the language model, in fp32."""
        tower, bert = config.vision_config, config.qformer_config
        width = bert.hidden_size
        self.ln_vision = nn.LayerNorm(bert.encoder_hidden_size, tower.layer_norm_eps)
        self.query_tokens = nn.Parameter(0.02 * torch.randn(1, config.num_query_tokens, width))
        self.qformer = transformers.Blip2QFormerModel._from_config(bert, dtype=torch.float32)

        if stage == 2:
            text = config.text_config
            text_width = getattr(text, "word_embed_proj_dim", text.hidden_size)
            self.language_projection = nn.Linear(width, text_width)
            return

        # In stage 1 the Q-Former reads text too, and has a head for each of the three losses.
        self.embeddings = Blip2TextEmbeddings(bert)
        nn.init.normal_(self.embeddings.word_embeddings.weight, std=0.02)
        self.vision_projection = nn.Linear(width, config.image_text_hidden_size)
        self.text_projection = nn.Linear(width, config.image_text_hidden_size)
        self.itm_head = nn.Linear(width, 2)
        self.caption_head = nn.Sequential(
            nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, 1e-12)
        )
        self.caption_bias = nn.Parameter(torch.zeros(bert.vocab_size))
        self.temp = nn.Parameter(torch.tensor(0.07))

    @staticmethod
    def part_of(name: str) -> str:
        """The part that a parameter belongs to, which decides whether and how fast it trains."""
        if name.startswith("vision_model."):
            return "vision adapter" if ".lora_" in name else "vision"
        if ".lora_" in name:
            return "adapter"
        if name.startswith("language_model."):
            return "language"
        if name.partition(".")[0] not in BRIDGE:
            return "added"  # a module of your own, which the checkpoint lacks
        return "projector"

    def encode_images(self, images: list[Tensor]) -> list[Tensor]:
        """From each image to (patches, width), before ln_vision."""
        return list(any_model.run_tower(self.vision_model, torch.stack(images)))

    def project(self, features: Tensor) -> Tensor:
        """Nothing yet. Each stage runs the Q-Former in its own way."""
        return features

    def image_features(self, pictures: list[Picture]) -> Tensor:
        """(images, patches, width)."""
        return super().image_features(pictures).unflatten(0, (len(pictures), -1))

    def generate(
        self, prompter: Any, packs: Iterable[Any], _rows: int
    ) -> Iterator[tuple[Sample, Generation]]:
        generate = stage_1_generate if self.opts.stage == 1 else stage_2_generate
        for pairs in packs:
            written = generate(self, prompter, pairs.to(self.opts.device))
            yield from zip(pairs.samples, written, strict=True)

    def load_init_state(self) -> Any:
        """What --init brings for this stage. It may be LAVIS's blip2_pretrained.pth."""
        init_state = api.load_init_state(self.opts, partial(current_name, self.config))
        is_from_lavis = "model" in init_state.tensors
        tensors = renamed(init_state.tensors["model"]) if is_from_lavis else init_state.tensors
        if self.opts.stage == 2:
            tensors = without(STAGE_1_ONLY, tensors)
        if is_from_lavis:
            needed = only(f"^({'|'.join(BRIDGE)})", dict(self.named_parameters()))
            needed = without("^language", needed)
            pretrained.require_match(self.opts.init, needed.keys() - tensors.keys(), [], [])
        return init_state._replace(tensors=tensors)

    def load_weights(self) -> None:
        load_parts(self, self.init_state.tensors)
        if self.opts.stage == 2:
            any_model.untie_head(self, self.init_state)

    def peft_name(self, name: str) -> str | None:
        """Only if --model is a whole model, with a place for the tensor."""
        opts = self.opts
        is_stock = has_own_tower(self.config) and not (opts.bert_model or opts.text_model)
        if not is_stock or re.search(NOT_IN_TRANSFORMERS, name):
            return None
        return stock_name(self.config, name)


def model_sizes(model: Model, prompter: "Prompter") -> api.Sizes:
    """A pass is a whole micro-batch. Without --max-length, its rows' length is a guess."""
    opts, config = prompter.opts, prompter.config
    tower, queries = config.vision_config, config.num_query_tokens
    tokens = queries + (opts.longest_caption or 64)
    patches = 1 + (opts.image_size // tower.patch_size) ** 2

    sizes = api.Sizes.of(model, model.part_of, queries, patches / tokens)
    sizes.is_padded = True
    sizes.row_tokens = opts.batch_size * tokens
    sizes.feature_width = 0 if opts.augment else patches * tower.hidden_size // queries

    # In stage 1 each row goes through the Q-Former four times with its image, and once without.
    in_qformer = 5 * tokens - queries if opts.stage == 1 else queries
    layers = sizes.tower.of(model, lambda name: name.startswith("qformer."))
    sizes.bridge = layers, opts.batch_size * in_qformer
    return sizes


def release_config(opts: Options) -> Any:
    """The config of --model, or one around --vision-model. `pixels` has their mean and std."""
    if opts.vision_model:
        config = transformers.Blip2Config(qformer_config={"use_qformer_text_input": True})
        config.vision_config, config.pixels = any_model.tower_config(opts.vision_model)
        return config

    settings = opts.stored_config
    del settings["model_type"]
    tower = settings.pop("tower", None)  # in an export with another tower than BLIP-2's own
    config = transformers.Blip2Config(**settings)
    if tower:
        config.vision_config = transformers.AutoConfig.for_model(**tower)

    config.pixels = pretrained.pixel_statistics(opts.model_folder, api.CLIP)
    return config


def new_qformer_config(name: str, layers: int | None) -> Any:
    bert = pretrained.part_config(name)
    if bert.model_type != "bert" or (layers or 0) > bert.num_hidden_layers:
        fail(f"a Q-Former starts from a BERT of at least --qformer-layers layers, not {name}")
    return transformers.Blip2QFormerConfig(
        hidden_size=bert.hidden_size,
        intermediate_size=bert.intermediate_size,
        num_attention_heads=bert.num_attention_heads,
        num_hidden_layers=layers or bert.num_hidden_layers,
        max_position_embeddings=bert.max_position_embeddings,
        vocab_size=bert.vocab_size + 1,  # for [DEC], which starts a caption
    )


def load_config(opts: Options) -> Any:
    """The release's config, with any part replaced that the options name."""
    config = release_config(opts)
    if opts.bert_model:
        config.qformer_config = new_qformer_config(opts.bert_model, opts.qformer_layers)
        config.num_query_tokens = opts.queries or 32
    if opts.text_model:
        config.text_config = pretrained.part_config(opts.text_model)
        any_model.require_language_model(config.text_config, opts.text_model)
    config.qformer_config.encoder_hidden_size = config.vision_config.hidden_size
    config.qformer_config.use_qformer_text_input = opts.stage == 1
    config.use_decoder_only_language_model = not config.text_config.is_encoder_decoder

    for part in (config.qformer_config, config.text_config):
        for name, value in part.to_dict().items():
            if opts.dropout is not None and value and re.search("dropout|pdrop", name):
                setattr(part, name, opts.dropout)
    return config


def has_own_tower(config: Any) -> bool:
    return config.vision_config.model_type == "blip_2_vision_model"


def renamed(tensors: dict[str, Any]) -> dict[str, Tensor]:
    for old, new in RENAMES.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    return without(SPARE, tensors)


def only(pattern: str, tensors: dict[str, Any]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if re.search(pattern, name)}


def without(pattern: str, tensors: dict[str, Any]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not re.search(pattern, name)}


def from_bert(name: str, own: dict[str, Tensor]) -> dict[str, Tensor]:
    """BERT's tensors for those of ours that it has."""
    paths = pretrained.weight_files(pretrained.model_folder(name, weights=True))
    bert = renamed(pretrained.read_tensors(*paths))
    taken = {}
    for key, fresh in own.items():
        source = bert.get(key.replace("_query.", "."))  # queries start with the text's feed-forward
        if source is not None:
            taken[key] = torch.cat([source, fresh[len(source) :]])  # the row of [DEC] stays new
    return taken


def missing_head(own: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers' release has no caption head. BERT's stands in, where it fits."""
    head, start = only(NOT_IN_TRANSFORMERS, own), "untrained"
    if own["embeddings.word_embeddings.weight"].shape == (30523, 768):  # BERT's, and [DEC]
        with suppress(SystemExit):  # offline
            head |= from_bert(BERT, head)
            start = f"from {BERT}"
    cure = "--init blip2_pretrained.pth has LAVIS's"
    ranks.print0(f"this checkpoint has no caption head, so it starts {start}; {cure}")
    return head


def take_part(name: str | None, prefix: str, stored: dict[str, Tensor]) -> dict[str, Any]:
    """Take a part's tensors out of `stored`. It loads from those, unless `name` replaces it."""
    keys = [key for key in stored if key.startswith(prefix)]
    tensors = {key.removeprefix(prefix): stored.pop(key) for key in keys}
    if name:
        return {"folder": pretrained.model_folder(name, weights=True)}
    return {"folder": None, "state_dict": tensors}


def load_parts(model: Model, initial: dict[str, Tensor]) -> None:
    """The model before any training: each part from the release, or from what replaces it.

    Tensors that are `stored` come from the release, `initial` ones from --init; `fresh` are new.
    """
    opts, config = model.opts, load_config(model.opts)
    dtype, quantize = pretrained.storage(opts)
    model.vision_model = nn.Identity()  # placeholders, while the rest is loaded
    if opts.stage == 2:
        model.language_model = nn.Identity()
    model.make_bridge(config, opts.stage)
    fresh = model.state_dict()
    stored = {}
    if not opts.vision_model:
        folder = pretrained.model_folder(opts.model, opts.revision, weights=True)
        paths = [*pretrained.weight_files(folder), *folder.glob(HEAD_FILE)]
        stored = pretrained.read_tensors(*paths)
        stored = {current_name(config, name): tensor for name, tensor in stored.items()}
    tower = take_part(opts.vision_model, "vision_model.", stored)
    text = take_part(opts.text_model, "language_model.", stored)

    # The Q-Former and what is around it.
    stored = renamed(stored)
    if opts.bert_model:
        stored = fresh | only("^ln_vision", stored) | from_bert(opts.bert_model, fresh)
    elif opts.stage == 1 and "temp" not in stored:
        stored |= only(NOT_IN_TRANSFORMERS, initial) or missing_head(fresh)
    if opts.stage == 2:
        stored = without(STAGE_1_ONLY, stored)
    if opts.text_model:
        stored |= only("^language_projection", fresh)
    stored |= {name: tensor for name, tensor in fresh.items() if model.part_of(name) == "added"}
    pretrained.load_strictly(model.to(opts.device), stored, opts.model)

    # The tower. BLIP-2's own gives up its last norm, so that all which is left can be cached.
    if has_own_tower(config):
        tower["state_dict"] |= model.ln_vision.state_dict(prefix="post_layernorm.")
    model.vision_model = any_model.load_tower(config.vision_config, opts=opts, dtype=dtype, **tower)
    if has_own_tower(config):
        model.vision_model.post_layernorm = nn.Identity()

    if opts.stage == 2:
        text |= {"config": config.text_config, "keep": UNQUANTISED}
        loader = any_model.language_class(config.text_config)
        text |= {"opts": opts, "dtype": dtype, "quantize": quantize}
        model.language_model = any_model.load_pretrained(loader, **text)
        model.has_plain_head = any_model.has_plain_head(model.language_model)


def current_name(config: Any, name: str) -> str:
    """Our name for a tensor of transformers' class."""
    return name.replace(LAST_NORM, "ln_vision") if has_own_tower(config) else name


def stock_name(config: Any, name: str) -> str:
    return name.replace("ln_vision", LAST_NORM) if has_own_tower(config) else name


def load_model(opts: Options) -> Model:
    model = Model.load(opts)
    lora = peft.LoraConfig(
        r=opts.lora_rank,
        lora_alpha=2 * opts.lora_rank if opts.lora_alpha is None else opts.lora_alpha,
        lora_dropout=opts.lora_dropout,
    )
    model.add_lora(lora)
    if opts.stage == 2 and opts.dtype == "fp16":
        any_model.keep_t5_finite(model.language_model)

    # What trains.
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
    any_model.freeze_unused(model.vision_model)

    for part in model.children():
        if opts.grad_checkpointing and getattr(part, "supports_gradient_checkpointing", False):
            any_model.checkpoint_layers(part)
    for name, module in model.named_modules():
        is_layer = isinstance(module, transformers.GradientCheckpointingLayer)
        if opts.compile and opts.is_training and is_layer and model.part_of(name) != "vision":
            module.compile(dynamic=True)
    return model.ready()


# ------------------------------------------------------------------------------- images and batches

# Functions from an image to an image, for training alone. With any, features are not cached.
AUGMENTATIONS: list[Callable[[Image.Image], Image.Image]] = []

# Typed by a user, these stay text, as do the tokenizer's start, end and padding tokens.
# Other added tokens stay whole.
CONTROL = r"<image>|<extra_id_\d+>|<\|(im_\w+|endoftext)\|>"


def clean(caption: str, whole: re.Pattern[str] | None = None) -> str:
    """What LAVIS does to every caption. Added tokens, which `whole` finds, stay as they are."""
    pieces = whole.split(caption) if whole else [caption]
    pieces[::2] = [re.sub(r'[.!"()*#:;~]', " ", piece.lower()) for piece in pieces[::2]]
    return " ".join("".join(pieces).split())


def require_words(prompter: "Prompter", caption: str) -> None:
    if caption.strip() and not clean(caption, prompter.whole):
        raise BadRow("empty answer, once punctuation is removed")


def crop_and_flip(image: Image.Image) -> Image.Image:
    """A random half or more of the image, of a shape between 3:4 and 4:3, and perhaps mirrored."""
    area = image.width * image.height * random.uniform(0.5, 1)
    shape = (4 / 3) ** random.uniform(-1, 1)
    width = min(image.width, math.ceil((area * shape) ** 0.5))
    height = min(image.height, math.ceil((area / shape) ** 0.5))
    left = random.randint(0, image.width - width)
    top = random.randint(0, image.height - height)
    image = image.crop((left, top, left + width, top + height))
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return image


class Pairs(NamedTuple):
    """A micro-batch. Texts are short and attention is not always causal, so rows are padded."""

    ids: Tensor  # (rows, tokens); -1 in image slots
    keep: Tensor  # (rows, tokens): false at padding
    answers: Tensor  # (rows, answer tokens), for the decoder of a T5
    logit_positions: Tensor  # (supervised,): the tokens, counted row after row, that predict ...
    targets: Tensor  # (supervised,): ... these ids
    which: Tensor  # (images,): for each image of each row, its place in `pictures`
    counts: list[int]  # supervised tokens in each row
    pictures: list[Picture]
    samples: list[Sample]

    def to(self, device: torch.device | str) -> "Pairs":
        parts = [upload(p, device) if isinstance(p, Tensor) else p for p in self]
        return Pairs._make(parts)


def pad(rows: Sequence[list[int]], value: int = 0, side: str = "right") -> tuple[Tensor, Tensor]:
    """Rows of ids as one tensor, and a mask that is false at the padding."""
    ids = [torch.tensor(row, dtype=torch.int64) for row in rows]
    keep = [torch.ones(len(row), dtype=torch.bool) for row in rows]
    stack = partial(pad_sequence, batch_first=True, padding_side=side)
    return stack(ids, padding_value=value), stack(keep, padding_value=False)


class Prompter(api.Prompter):
    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        self.t5 = opts.stage == 2 and self.config.text_config.is_encoder_decoder
        self.AUGMENTATIONS = [crop_and_flip, *AUGMENTATIONS] if opts.augment else AUGMENTATIONS

    def load_tokenizer(self) -> None:
        opts, config, folder = self.opts, self.config, self.folder
        self.tokenizer = vocabulary.load_tokenizer(folder)
        if opts.stage == 1:
            self.tokenizer.add_special_tokens({"bos_token": "[DEC]"})
        reader = config.qformer_config if opts.stage == 1 else config.text_config
        self.positions = getattr(reader, "max_position_embeddings", math.inf)

        # transformers' processor adds <image> even where it has no embedding. We never use it.
        ids = without("^<image>$", self.tokenizer.get_vocab()).values()
        vocabulary.require_rows(folder, int(max(ids)) + 1, reader.vocab_size)
        named = [t for t in self.tokenizer.special_tokens_map.values() if isinstance(t, str)]
        control = "|".join([CONTROL, *map(re.escape, named)])
        self.added = vocabulary.Added(vocabulary.special_tokens(self.tokenizer), control)
        self.whole = vocabulary.Added(self.tokenizer.get_added_vocab(), control).pattern

        if opts.stage == 1:
            self.stops = [self.tokenizer.sep_token_id]
        elif reader.model_type == "opt":
            self.stops = self.encode("\n")  # the OPT releases learnt to end with a newline
        else:
            self.stops = [self.tokenizer.eos_token_id]
        if None in self.stops:
            fail(f"the tokenizer in {folder} has no token to end a text; set its eos_token")

    def grid(self, _width: int, _height: int) -> Grid:
        return Grid(1, 1, tokens=self.config.num_query_tokens)

    def pixels(self, image: Image.Image, _grid: Grid) -> Tensor:
        return common.resize(image, self.opts.image_size, self.opts.image_size)

    def caption(self, text: str, extra: int = 0) -> list[int]:
        """For the Q-Former: [CLS], the caption cut to length, and [SEP]."""
        words = self.encode(clean(text, self.whole))
        longest = (self.opts.longest_caption or math.inf) + extra
        if self.positions < min(longest, len(words) + 2):
            ranks.warn_once(f"a caption is cut at {self.positions} tokens, all that a Q-Former has")
        words = words[: max(0, int(min(longest, self.positions)) - 2)]
        return [self.tokenizer.cls_token_id, *words, *self.stops]

    def row(self, sample: Sample, training: bool = False) -> Row:
        make_row = stage_1_row if self.opts.stage == 1 else stage_2_row
        return make_row(self, sample, partial(self.picture, training=training))

    def pairs(self, rows: Sequence[Row], side: str = "right") -> Pairs:
        if self.t5:  # its encoder reads the prompt, and its decoder writes the answer
            inputs = [row.ids[: row.prompt_length] for row in rows]
            outputs = [row.labels[row.prompt_length :] for row in rows]
        else:  # each token predicts the next
            inputs = [row.ids for row in rows]
            outputs = [[*row.labels[1:], IGNORE] for row in rows]
        ids, keep = pad(inputs, side=side)
        labels, _ = pad(outputs, IGNORE)
        supervised = labels != IGNORE

        pictures = {picture.key: picture for row in rows for picture in row.pictures}
        places = {key: place for place, key in enumerate(pictures)}
        return Pairs(
            ids=ids,
            keep=keep,
            answers=labels.clamp(min=0),
            logit_positions=supervised.flatten().nonzero()[:, 0],
            targets=labels[supervised],
            which=torch.tensor([places[picture.key] for row in rows for picture in row.pictures]),
            counts=supervised.sum(1).tolist(),
            pictures=list(pictures.values()),
            samples=[row.sample for row in rows],
        )

    def packed(
        self, rows: list[Row], size: int, to_generate: bool = False, together: int = 1
    ) -> list[Any]:
        """Micro-batches. Prompts are padded on the left, so that their answers start together."""
        side = "left" if to_generate else "right"
        size = min(size, max(self.opts.batch_size, self.opts.eval_batch_size))
        return [self.pairs(rows[start : start + size], side) for start in range(0, len(rows), size)]

    def new_answers(self, pairs: Pairs, lengths: list[int]) -> list[Generation]:
        """`lengths` are the positions that each row has used. None may outgrow the model's."""
        limits = [min(self.opts.max_new_tokens, self.positions - length) for length in lengths]
        rows = zip(pairs.samples, limits, strict=True)
        return [Generation(sample, self.stops, limit, self.opts.seed) for sample, limit in rows]

    def save(self, folder: Path) -> None:
        """Write the release's processor with this run's size of image, if transformers has it."""
        opts = self.opts
        if not (opts.vision_model or opts.bert_model or opts.text_model):
            processors.copy_processor(self.folder, folder)
            write_pixel_settings(self, folder)


# ----------------------------------------------------------------------------- what both stages use


def qformer(
    model: Any, patches: Any, ids: Any = None, keep: Any = None, causal: bool = False
) -> tuple[Tensor, Tensor]:
    """The outputs at the queries and at the text. Without `patches` there are no queries.

    Queries and text see each other. With `causal`, queries see only queries, and a text token sees
    them and the text up to itself.
    """
    queries, image, count = None, None, 0
    if patches is not None:
        queries = model.query_tokens.expand(len(patches), -1, -1)  # (rows, queries, width)
        image = model.ln_vision(patches.float())
        count = queries.shape[1]

    x, mask = queries, None
    if ids is not None:
        x = model.embeddings(ids, query_embeds=queries)  # (rows, queries + tokens, width)
        mask = F.pad(keep, (count, 0), value=True)[:, None, None]
        if causal:
            index = torch.arange(x.shape[1], device=x.device)
            mask = mask & ((index < count) | (index <= index[:, None]))

    hidden = model.qformer(x, count, mask, encoder_hidden_states=image).last_hidden_state
    return hidden[:, :count], hidden[:, count:]


# ------------------------------------------------------------------------------ stage 1: the losses
# The Q-Former alone learns from captions, in three ways: to bring an image near its caption (itc),
# to tell whether a pair matches (itm), and to write the caption (lm).

SMOOTHING = 0.1  # of the labels of the contrastive and the captioning loss


def stage_1_row(prompter: Prompter, sample: Sample, picture: Callable[[str], Picture]) -> Row:
    """An image and its caption, which is the row's last answer."""
    if len(sample.images) != 1:
        raise BadRow(f"stage 1 takes one image in a row, not {len(sample.images)}")
    require_words(prompter, sample.turns[-1].content)
    row = Row(sample, pictures=[picture(sample.images[0])], prompt_length=1)
    row.add(prompter.caption(sample.turns[-1].content), supervised=True)
    return row


def image_keys(pairs: Pairs) -> list[str]:
    """A name for each row's image, equal for equal images whether or not they are cached."""
    return [pairs.pictures[i].source for i in pairs.which.tolist()]


def text_vectors(model: Any, ids: Tensor, keep: Tensor) -> Tensor:
    _, hidden = qformer(model, None, ids, keep)
    at_cls = hidden[:, 0]
    return F.normalize(model.text_projection(at_cls).float(), dim=-1)  # (texts, width)


def image_vectors(model: Any, queries: Tensor) -> Tensor:
    return F.normalize(model.vision_projection(queries).float(), dim=-1)  # (images, queries, width)


def similarity(images: Tensor, texts: Tensor) -> Tensor:
    """(images, texts): the best query's cosine. In fp32, as the temperature magnifies rounding."""
    with common.without_autocast(images):
        return (images @ texts.T).amax(1)


def matching_logits(model: Any, patches: Tensor, ids: Tensor, keep: Tensor) -> Tensor:
    queries, _ = qformer(model, patches, ids, keep)
    return model.itm_head(queries).float().mean(1)  # (pairs, no match or match)


def caption_logits(model: Any, hidden: Tensor) -> Tensor:
    words = model.embeddings.word_embeddings.weight
    return F.linear(model.caption_head(hidden), words, model.caption_bias).float()


def hard_negatives(logits: Tensor, same: Tensor) -> Tensor:
    """For each row, a column of another image, drawn by the softmax of the logits."""
    gumbel_noise = -torch.empty_like(logits).exponential_().log()
    return (logits.detach() + gumbel_noise).masked_fill(same, -math.inf).argmax(1)


class SumOverRanks(torch.autograd.Function):
    """An all-reduce with a gradient. The one in torch 2.11 is deprecated in 2.13."""

    @staticmethod
    def forward(_context: Any, tensor: Tensor) -> Tensor:
        return ranks.all_reduce(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(_context: Any, *gradients: Tensor) -> Tensor:
        return SumOverRanks.apply(*gradients)


def from_all_ranks(rows: Tensor, keys: list[list[str]]) -> Tensor:
    """Every rank's rows, of which each has as many as it has keys. Gradients flow back."""
    if len(keys) == 1:
        return rows

    # Each rank leaves zeros where the others' rows go, so that their numbers may differ.
    counts, rank = [len(own) for own in keys], ranks.rank()
    before = rows.new_zeros(sum(counts[:rank]), *rows.shape[1:])
    after = rows.new_zeros(sum(counts[rank + 1 :]), *rows.shape[1:])
    return SumOverRanks.apply(torch.cat([before, rows[: counts[rank]], after]))


def stage_1_losses(
    model: Any, prompter: Any, pairs: Pairs, keys: list[list[str]]
) -> tuple[Tensor, Tensor]:
    """The three losses, and that of each caption token.

    `keys[r][i]` names the image in row i of rank r. It also tells how many rows each rank has.
    """
    patches = model.image_features(pairs.pictures).index_select(0, pairs.which)
    ids, keep = pairs.ids, pairs.keep

    # Captioning. Its queries see no text, so they serve the contrastive loss too.
    decoding = F.pad(ids[:, 1:], (1, 0), value=prompter.tokenizer.bos_token_id)  # [DEC] for [CLS]
    queries, hidden = qformer(model, patches, decoding, keep, causal=True)
    logits = caption_logits(model, hidden.flatten(0, 1).index_select(0, pairs.logit_positions))
    tokens = F.cross_entropy(logits, pairs.targets, label_smoothing=SMOOTHING, reduction="none")

    # Rows with the same image are all right answers for each other, and never negatives.
    everyone = [key for own in keys for key in own]
    mine = keys[ranks.rank()] if len(keys) > 1 else everyone
    if not mine:  # this rank has no rows, and runs `stand_in`
        mine = everyone[:1]
    same = torch.tensor([[a == b for b in everyone] for a in mine])  # (rows, all rows)
    same = upload(same, ids.device)

    # Contrast with all ranks' rows. As in LAVIS those candidates are detached, this rank's too,
    # so i2t trains the image side and t2i the text side.
    images = image_vectors(model, queries)
    texts = text_vectors(model, ids, keep)
    i2t = similarity(images, from_all_ranks(texts.detach(), keys)) / model.temp  # (rows, all rows)
    t2i = similarity(from_all_ranks(images.detach(), keys), texts).T / model.temp
    right = same / same.sum(1, keepdim=True)
    contrast = partial(F.cross_entropy, target=right, label_smoothing=SMOOTHING)
    itc = (contrast(i2t) + contrast(t2i)) / 2

    # To exchange texts, the ranks must agree on their length.
    if len(keys) > 1:
        padding = (0, max(ranks.all_gather_object(ids.shape[1])) - ids.shape[1])
        ids, keep = F.pad(ids, padding), F.pad(keep, padding)

    # Matching: the true pairs, each text with a hard wrong image, each image with such a text.
    wrong_image = hard_negatives(t2i, same)
    wrong_text = hard_negatives(i2t, same)
    other_patches = from_all_ranks(patches, keys).index_select(0, wrong_image)
    other_ids = from_all_ranks(ids, keys).index_select(0, wrong_text)
    other_keep = from_all_ranks(keep.long(), keys).index_select(0, wrong_text).bool()
    logits = matching_logits(
        model,
        torch.cat([patches, other_patches, patches]),
        torch.cat([ids, ids, other_ids]),
        torch.cat([keep, keep, other_keep]),
    )
    zeros = torch.where(same.all(1), IGNORE, 0)  # a batch of one image has no negatives
    labels = torch.cat([torch.ones_like(zeros), zeros, zeros])  # 1 is a match
    itm = F.cross_entropy(logits, labels)
    return torch.stack([itc, itm, tokens.mean()]), tokens


# ------------------------------------------------------------------------------ stage 1: evaluation

RECALLS = ("i2t_r1", "i2t_r5", "i2t_r10", "t2i_r1", "t2i_r5", "t2i_r10")


def stage_1_generate(model: Any, prompter: Prompter, pairs: Pairs) -> list[Generation]:
    """Write captions. Queries see no text, so they and the image go through the layers once."""
    layers = model.qformer.encoder.layer
    patches = model.image_features(pairs.pictures).index_select(0, pairs.which)
    image = model.ln_vision(patches.float())
    x = model.qformer.layernorm(model.query_tokens).expand(len(image), -1, -1)
    seen = []  # each layer's inputs so far, (rows, queries + tokens, width)
    for layer in layers:
        seen.append(x)
        x = layer(x, None, image, query_length=x.shape[1])

    everyone = unfinished = prompter.new_answers(pairs, [0] * len(x))
    ids = torch.full_like(pairs.ids[:, :1], prompter.tokenizer.bos_token_id)
    while True:
        x = model.qformer.layernorm(model.embeddings(ids)[:, -1:])  # (rows, 1, width)
        for i, layer in enumerate(layers):  # self-attention only, with `seen` as keys and values
            seen[i] = torch.cat([seen[i], x], dim=1)
            x = layer.feed_forward_chunk(layer.attention(x, encoder_hidden_states=seen[i]))
        logits = caption_logits(model, x[:, 0])
        tokens = answers.pick_tokens(logits, unfinished, prompter.opts)
        ids = torch.cat([ids, tokens[:, None]], dim=1)

        going = answers.extend(unfinished, logits, tokens)
        if not going:
            return everyone
        unfinished = [unfinished[place] for place in going]
        if len(going) < len(ids):
            ids = ids[going]
            seen = [inputs[going] for inputs in seen]


def text_batches(opts: Options, texts: list[list[int]]) -> Iterator[tuple[Tensor, Tensor]]:
    for start in range(0, len(texts), opts.eval_batch_size):
        ids, keep = pad(texts[start : start + opts.eval_batch_size])
        yield ids.to(opts.device), keep.to(opts.device)


def match_scores(model: Any, prompter: Prompter, path: str, texts: list[list[int]]) -> Tensor:
    """The matching head's logits for one image and many texts."""
    patches = model.image_features([prompter.picture(path)])
    logits = []
    for ids, keep in text_batches(prompter.opts, texts):
        logits.append(matching_logits(model, patches.expand(len(ids), -1, -1), ids, keep))
    return torch.cat(logits)


def best_matches(images: Tensor, texts: Tensor, k: int) -> list[tuple[Tensor, Tensor]]:
    """The cosines and numbers of each image's k nearest texts, and then of each text's images."""

    def nearest(own: Tensor, others: Tensor, cosines: Any) -> tuple[Tensor, Tensor]:
        size = max(1, 2**25 // (len(others) * images.shape[1]))  # a block of about 128 MB
        tops = [cosines(block).topk(min(k, len(others))) for block in own.split(size)]
        values, numbers = zip(*tops, strict=True)
        return torch.cat(values).cpu(), torch.cat(numbers).cpu()

    i2t = nearest(images, texts, lambda block: similarity(block, texts))
    t2i = nearest(texts, images, lambda block: similarity(images, block).T)
    return [i2t, t2i]


def rerank(
    model: Any, prompter: Prompter, paths: list[str], captions: list[list[int]], matches: Any
) -> None:
    """Reorder the first --rerank of `best_matches` in place, by cosine plus the matching logit."""
    k = prompter.opts.rerank
    (i2t, near_texts), (t2i, near_images) = matches
    i2t_logits, t2i_logits = torch.zeros_like(i2t[:, :k]), torch.zeros_like(t2i[:, :k])

    # Each image is read once, on one rank: for its own candidates, and the texts that it is one of.
    for i in range(ranks.rank(), len(paths), ranks.world_size()):
        own = near_texts[i, :k].tolist()
        is_candidate = near_images[:, :k] == i
        texts = [captions[j] for j in own + is_candidate.nonzero()[:, 0].tolist()]
        logits = match_scores(model, prompter, paths[i], texts)[:, 1].cpu()
        i2t_logits[i] = logits[: len(own)]
        t2i_logits[is_candidate] = logits[len(own) :]

    for (cosines, near), logits in zip(matches, (i2t_logits, t2i_logits), strict=True):
        order = (cosines[:, :k] + ranks.all_reduce(logits)).argsort(descending=True)
        near[:, :k] = near.gather(1, order)


def recalls(
    model: Any, prompter: Prompter, samples: list[Sample], vectors: dict[str, Tensor]
) -> dict[int, dict[str, float]]:
    """Each sample's recall both ways. An image counts its best caption, at its first sample."""
    opts = prompter.opts
    paths = sorted(vectors)
    images = torch.stack([vectors[path] for path in paths]).to(opts.device)

    # As in LAVIS, texts get three tokens more than in training.
    captions = [prompter.caption(sample.turns[-1].content, extra=3) for sample in samples]
    texts = torch.cat([text_vectors(model, *batch) for batch in text_batches(opts, captions)])
    matches = best_matches(images, texts, max(10, opts.rerank))
    if opts.rerank:
        rerank(model, prompter, paths, captions, matches)

    (_, near_texts), (_, near_images) = matches
    numbers = {path: number for number, path in enumerate(paths)}
    owners = torch.tensor([numbers[sample.images[0]] for sample in samples])  # each text's image
    hits = {
        "i2t": owners[near_texts] == torch.arange(len(paths))[:, None],
        "t2i": near_images == owners[:, None],
    }
    first_samples = {sample.images[0]: sample for sample in reversed(samples)}
    asking = {"i2t": [first_samples[path] for path in paths], "t2i": samples}
    scores: dict[int, dict[str, float]] = {sample.index: {} for sample in samples}
    for name in RECALLS:
        way, top = name.split("_r")
        for sample, hit in zip(asking[way], hits[way][:, : int(top)].any(1).tolist(), strict=True):
            scores[sample.index][name] = float(hit)
    return scores


def describe_images(
    model: Any, prompter: Prompter, samples: list[Sample]
) -> tuple[dict[str, Completion], dict[str, Tensor]]:
    """A generated caption and the query vectors of each sample's image, from all ranks."""
    opts = prompter.opts
    captions: dict[str, Completion] = {}
    arrays: dict[str, Any] = {}  # a tensor would take its whole batch along to the other ranks
    for batch in prompter.eval_batches(samples):
        for pairs in batch.packs:
            paths = [sample.images[0] for sample in pairs.samples]
            if opts.max_new_tokens:
                for sample, reply in api.answer(model, prompter, [pairs], len(paths)):
                    captions[sample.images[0]] = reply
            with api.inference(opts):
                queries, _ = qformer(model, model.image_features(pairs.pictures))
                vectors = image_vectors(model, queries).cpu()
            arrays.update(zip(paths, vectors[pairs.which].numpy(), strict=True))

    for their_captions, their_arrays in ranks.all_gather_object((captions, arrays)):
        captions |= their_captions
        arrays |= their_arrays
    return captions, {path: torch.tensor(array) for path, array in arrays.items()}


def stage_1_evaluate(model: Any, prompter: Prompter, samples: list[Sample]) -> api.Evaluation:
    """The three losses, a caption for each image, and recall."""
    opts = prompter.opts
    if opts.mode == "eval":  # it reads each image several times
        api.open_cache(model, prompter)

    # The losses, on shuffled rows, so that a batch has several images to contrast.
    results, skipped, sums = [], [], torch.zeros(3)
    for batch in prompter.eval_batches(samples, shuffle=True):
        for pairs in batch.packs:
            common.seed(opts.seed, pairs.samples[0].index)  # the same negatives every time
            keys = [image_keys(pairs)]
            with api.inference(opts):
                losses, tokens = stage_1_losses(model, prompter, pairs.to(opts.device), keys)
            sums += losses.cpu() * len(pairs.ids)
            results += scoring.results(pairs, tokens)
        skipped += batch.skipped

    everyone = [result for of_rank in ranks.all_gather_object(results) for result in of_rank]
    everyone.sort(key=lambda result: result.sample.index)
    if not everyone:
        return api.Evaluation(results, skipped, {})  # the log says why
    itc, itm, _ = (ranks.all_reduce(sums) / len(everyone)).tolist()
    lm = sum(result.loss for result in everyone) / sum(result.tokens for result in everyone)
    scores = {"loss": itc + itm + lm, "loss_itc": itc, "loss_itm": itm, "loss_lm": lm}

    # Captions and retrieval need each image once.
    usable = [result.sample for result in everyone]
    one_for_each_image = list({sample.images: sample for sample in usable}.values())
    captions, vectors = describe_images(model, prompter, one_for_each_image)
    with api.inference(opts):
        row_scores = recalls(model, prompter, usable, vectors)
    for i, result in enumerate(results):
        results[i] = result._replace(
            prediction=captions.get(result.sample.images[0], Completion(""))
        )
    evaluation = api.Evaluation(results, skipped, scores)
    evaluation.add_row_scores(row_scores)
    return evaluation


def rank_texts(model: Any, prompter: Prompter) -> str:
    """--mode ask with texts: each one's chance in the contrastive softmax, the nearest first."""
    opts = prompter.opts
    pictures = prompter.row(api.question(opts.image, "")).pictures
    captions = [prompter.caption(text) for text in opts.prompt]
    with api.inference(opts):
        queries, _ = qformer(model, model.image_features(pictures))
        texts = torch.cat([text_vectors(model, *batch) for batch in text_batches(opts, captions)])
        (cosines,) = similarity(image_vectors(model, queries), texts)
        chances = (cosines / model.temp).softmax(0)
        matches = match_scores(model, prompter, opts.image[0], captions).softmax(1)[:, 1]

    lines = []
    for i in cosines.argsort(descending=True).tolist():
        scores = f"{chances[i]:.3f}  cosine {cosines[i]:.3f}  match {matches[i]:.3f}"
        lines.append(f"{scores}  {opts.prompt[i]}")
    return "\n".join(lines)


# -------------------------------------------------------------------------------- stage 1: training


def stand_in(prompter: Any) -> Pairs:
    """A rank without rows still takes part in the exchanges, with one that counts for nothing."""
    side: Any = prompter.opts.image_size
    pixels = torch.zeros(3, side, side, dtype=torch.uint8)
    black = Picture(key=feature_cache.ONCE, tokens=0, pixels=pixels, features=None)
    return prompter.pairs([Row(Sample((), ()), ids=[0, 0], labels=[0, 0], pictures=[black])])


def micro_steps(prompter: Any, batch: api.Batch) -> Iterator[tuple[Pairs, Any, float]]:
    """Each micro-batch, the keys of all ranks' images beside it, and its weight in the loss."""
    images = ranks.all_gather_object([image_keys(pairs) for pairs in batch.packs])
    for micro in range(max(map(len, images))):
        keys: list[list[str]] = [own[micro] if micro < len(own) else [] for own in images]
        if micro < len(batch.packs):
            yield batch.packs[micro], keys, 1 / sum(map(len, images))
        else:
            yield stand_in(prompter), keys, 0


def stage_1_train(opts: Options) -> None:
    prompter = Prompter(opts)
    data = api.read_data(opts, prompter)  # also splits it, and fills in defaults such as --epochs
    api.plan_memory(opts, Model, prompter, model_sizes)  # on a GPU, chooses checkpointing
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

    for step, batch in run.batches():
        common.seed(opts.seed, step, ranks.rank())

        # Set this step's learning rate.
        lr_scale = common.cosine_schedule(step, run.steps, opts.warmup)
        for group in optimizer.param_groups:
            group["lr"] = group["base_lr"] * lr_scale

        # As in LAVIS, each micro-batch of each rank takes its own means, and all count alike.
        (micro_batches,) = ranks.all_reduce_ints(len(batch.packs))

        # Forward and backward, with all ranks in step. Nothing here waits for the device.
        total = torch.zeros(3, device=device)
        scaler.scale(total)  # this only initialises the scaler, for a step that has no rows
        for pairs, keys, weight in micro_steps(prompter, batch):
            # The cast cache is off, as it could keep a weight that was cast under no_grad.
            with torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False):
                losses, _ = stage_1_losses(model, prompter, pairs.to(device), keys)
            scaler.scale((weight * losses).sum()).backward()
            total += weight * losses.detach()

        # All-reduce in place of DDP, and clip. Reading the result is the step's only GPU sync.
        ranks.all_reduce(gradients)
        ranks.all_reduce(total)
        scaler.unscale_(optimizer)
        norm = common.clip(gradients, parameters, opts.grad_clip)
        itc, itm, lm, grad_norm = torch.cat([total, norm[None]]).tolist()
        step_loss = itc + itm + lm

        # Skip the update if the loss or gradient is not finite. Several such steps end the run.
        if micro_batches and math.isfinite(step_loss + grad_norm):
            optimizer.step()
        scaler.update()
        optimizer.zero_grad(set_to_none=False)  # the gradients stay views of the flat buffer
        model.temp.data.clamp_(0.001, 0.5)  # BLIP-1's guard, which a healthy run never meets

        means = {"loss": step_loss, "loss_itc": itc, "loss_itm": itm, "loss_lm": lm}
        run.log(step, **means, lr=opts.lr * lr_scale, grad_norm=grad_norm)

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


# -------------------------------------------------------------------- stage 2: prompt, labels, loss
# The queries' outputs, projected, stand before the text as tokens of a language model. That is a
# decoder such as OPT, or an encoder and a decoder such as Flan-T5, called a T5 here.

QUESTION = "Question: {} Answer:"


def stage_2_row(prompter: Prompter, sample: Sample, picture: Callable[[str], Picture]) -> Row:
    """The images, and then a caption or a chat. What is in brackets is supervised.

    A decoder  image <s> Question: What is it? Answer: [a cat </s>]
    A T5       image Question: What is it? Answer: </s>, and in its decoder [a cat </s>]
    """
    row = Row(sample)
    for path in sample.images:
        row.add_picture(picture(path))
    slots = len(row.ids)

    # A decoder's text has a start token. A T5's prompt has an end token.
    bos = prompter.tokenizer.bos_token_id
    start = [] if prompter.t5 or bos is None else [bos]
    prompt_end = prompter.stops if prompter.t5 else []

    texts = []
    for role, content, _ in sample.turns:
        text = content.replace("<image>", " ") if role == "user" else content
        texts.append(" ".join(text.split()))  # a newline would end an OPT's answer

    # A caption. The authors supervise its start token too, and their cut may lose its end.
    is_caption = not any(texts[:-1])
    if is_caption:
        require_words(prompter, texts[-1])
        row.add(start, supervised=True)
        row.add(prompt_end)
        row.prompt_length = len(row.ids)
        caption = prompter.encode(clean(texts[-1], prompter.whole)) + prompter.stops
        if prompter.opts.longest_caption:
            longest = min(prompter.opts.longest_caption, prompter.positions - slots)
            caption = caption[: max(0, int(longest) - len(start))]
        row.add(caption, supervised=True)
    else:
        row.add(start)
        for number, (turn, text) in enumerate(zip(sample.turns, texts, strict=True), 1):
            if turn.role == "system":
                row.add(prompter.encode(f"{text}\n"))
            elif turn.role == "user":
                row.add(prompter.encode(QUESTION.format(text)))
            elif prompter.t5 and number < len(texts):  # its encoder reads the earlier answers
                row.add(prompter.encode(text))
            else:
                row.add(prompt_end)
                row.prompt_length = len(row.ids)
                row.add(prompter.encode(f" {text}") + prompter.stops, turn.loss)
        row.checked(slots + (prompter.opts.max_length or 512))

    if len(row.ids) > prompter.positions:
        limit = f"the language model has {prompter.positions} positions"
        raise BadRow(f"too long: {len(row.ids)} tokens; shorten the row, as {limit}")
    return row.checked(math.inf)


def prompt_embeddings(model: Any, pairs: Pairs) -> Tensor:
    """The language model's input, (rows, tokens, width), with the images in their slots."""
    x = model.language_model.get_input_embeddings()(pairs.ids.clamp(min=0))
    if not pairs.pictures:
        return x
    queries, _ = qformer(model, model.image_features(pairs.pictures))
    features = model.language_projection(queries).index_select(0, pairs.which)
    features = features.flatten(0, 1).to(x.dtype)  # (slots, width)

    # The k-th slot takes the k-th vector. Indexing by a mask would wait for a GPU.
    is_slot = pairs.ids < 0
    numbers = is_slot.flatten().cumsum(0).view_as(is_slot) - 1
    return torch.where(is_slot[..., None], F.embedding(numbers.clamp(min=0), features), x)


def padding_arguments(language: Any, keep: Tensor) -> dict[str, Tensor]:
    """What hides the padding at the rows' ends.

    transformers waits for the GPU to see whether a batch has any, unless it is given the finished
    mask. We know the masks of the releases' two models.
    """
    index = torch.arange(keep.shape[1], device=keep.device)
    if language.config.model_type == "t5":
        return {"attention_mask": keep[:, None, None]}
    if language.config.model_type == "opt":
        mask = (index <= index[:, None]) & keep[:, None, None]  # (rows, 1, tokens, tokens)
        return {"attention_mask": mask, "position_ids": index.expand_as(keep)}
    return {"attention_mask": keep}


def token_losses(model: Any, pairs: Pairs) -> Tensor:
    """The loss of each supervised token. Under a plain head, no other position gets logits."""
    language = model.language_model
    inputs: dict[str, Any] = padding_arguments(language, pairs.keep)
    inputs["inputs_embeds"] = prompt_embeddings(model, pairs)
    if language.config.is_encoder_decoder:
        start = language.config.decoder_start_token_id
        inputs["decoder_input_ids"] = F.pad(pairs.answers[:, :-1], (1, 0), value=start)

    if model.has_plain_head:
        head = language.get_output_embeddings()
        hidden = language.base_model(**inputs, use_cache=False).last_hidden_state
    else:
        head = nn.Identity()
        hidden = language(**inputs, use_cache=False).logits
    hidden = hidden.flatten(0, 1).index_select(0, pairs.logit_positions)  # (supervised, width)

    def loss(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = head(hidden).float()  # (supervised, vocabulary)
        return F.cross_entropy(logits, targets, reduction="none")

    return common.in_chunks(loss, hidden, pairs.targets)


# ------------------------------------------------------------------------------ stage 2: evaluation


def stage_2_generate(model: Any, prompter: Prompter, pairs: Pairs) -> list[Generation]:
    """Answer prompts that are padded on the left. Finished rows leave the batch and the cache."""
    language = model.language_model
    keyword = any_model.cache_keyword(language)
    accepted = inspect.signature(language.forward).parameters
    x, keep = prompt_embeddings(model, pairs), pairs.keep.long()
    if prompter.t5:
        encoded = language.get_encoder()(inputs_embeds=x, attention_mask=keep).last_hidden_state
        tokens = torch.full_like(keep[:, 0], language.config.decoder_start_token_id)
    lengths = [1] * len(x) if prompter.t5 else keep.sum(1).tolist()
    everyone = unfinished = prompter.new_answers(pairs, lengths)

    past = None
    while True:
        if prompter.t5:
            inputs = {"encoder_outputs": (encoded,), "decoder_input_ids": tokens[:, None]}
        else:
            positions = (keep.cumsum(1) - 1).clamp(min=0)[:, -x.shape[1] :]
            inputs = {"inputs_embeds": x, "position_ids": positions, "logits_to_keep": 1}
        inputs = {name: value for name, value in inputs.items() if name in accepted}
        output = language(**inputs, **{keyword: past}, attention_mask=keep, use_cache=True)
        past = output[keyword]
        logits = output.logits[:, -1]
        tokens = answers.pick_tokens(logits, unfinished, prompter.opts)

        going = answers.extend(unfinished, logits, tokens)
        if not going:
            return everyone
        unfinished = [unfinished[place] for place in going]
        if len(going) < len(tokens):
            past.reorder_cache(torch.tensor(going, device=tokens.device))
            tokens, keep = tokens[going], keep[going]
            if prompter.t5:
                encoded = encoded[going]
        if not prompter.t5:
            x = language.get_input_embeddings()(tokens[:, None])
            keep = F.pad(keep, (0, 1), value=1)


# -------------------------------------------------------------------------------- stage 2: training


def stage_2_train(opts: Options) -> None:
    prompter = Prompter(opts)
    data = api.read_data(opts, prompter)  # also splits it, and fills in defaults such as --epochs
    api.plan_memory(opts, Model, prompter, model_sizes)  # on a GPU, chooses checkpointing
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
            if loss.requires_grad:  # rows without images have none when only the Q-Former trains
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

        means = {"loss": step_loss, "loss_lm": step_loss}
        run.log(step, **means, lr=opts.lr * lr_scale, grad_norm=grad_norm)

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


# ------------------------------------------------------------------------------------- either stage


def train(opts: Options) -> None:
    if opts.stage == 1:
        stage_1_train(opts)
    else:
        stage_2_train(opts)


def evaluate(model: Model, prompter: Prompter, samples: list[Sample]) -> api.Evaluation:
    """It runs eagerly, or each length of answer would be compiled."""
    with torch.compiler.set_stance("force_eager"):
        if model.opts.stage == 1:
            return stage_1_evaluate(model.eval(), prompter, samples)
        return api.evaluate(model, prompter, samples, token_losses)


def ask(model: Model, prompter: Prompter) -> str | None:
    """In stage 1, --mode ask ranks the texts of --prompt."""
    opts = model.opts
    if opts.stage == 1 and opts.prompt:
        return rank_texts(model, prompter)
    if len(opts.prompt) > 1:
        fail("stage 2 answers one --prompt; put it in quotes")
    return None


# ------------------------------------------------------------------------------------------- export

POSITION_TABLE = "vision_model.embeddings.position_embedding"


def write_as_released(opts: Options, folder: Path, tensors: dict[str, Tensor]) -> None:
    """Copy --model with these tensors for its own. Each must be there, under one of its names."""
    from vltune.modes import exporting

    stored = pretrained.stored_tensors(opts)
    added = only(f"^{POSITION_TABLE}$|^language_model.lm_head.weight$", tensors)  # may be new
    placed = {id(tensors[name]) for name in stored.keys() & tensors.keys()}
    added = {name: own for name, own in added.items() if name in stored or id(own) not in placed}
    for name, tensor in tensors.items():
        if id(tensor) not in placed and name not in added:
            fail(f"{name} has no place in {opts.model}; go on using the run with --init")
    exporting.copy_release(opts, folder, tensors.get, added)


def write_joined(prompter: Prompter, folder: Path, tensors: dict[str, Tensor]) -> None:
    """Write a model that was made of parts, and so has no release to follow."""
    from vltune.modes import exporting

    opts, config = prompter.opts, prompter.config
    dtype = common.DTYPES.get(opts.dtype)
    settings = without("^pixels$", config.to_dict())
    kind = "Blip2ForImageTextRetrieval" if opts.stage == 1 else "Blip2ForConditionalGeneration"
    more: dict[str, Any] = {
        "architectures": [kind],
        "dtype": str(dtype or torch.float32).removeprefix("torch."),
    }
    if not has_own_tower(config):  # then it must not claim to be what transformers can load
        more = {"architectures": None, "dtype": None, "model_type": "vltune-blip-2"}
        more["tower"] = settings.pop("vision_config")
    exporting.write_joined(folder, tensors, settings | more, dtype)
    prompter.tokenizer.save_pretrained(folder)


def with_image_token(prompter: Prompter, folder: Path) -> Any:
    """The export's tokenizer with the <image> that transformers' processor puts in the slots.

    transformers looks up its embedding. Where there is no row to spare, a new one would change
    every loss, so <image> takes the place of a token that no text gives.
    """
    tokenizer = vocabulary.load_tokenizer(folder)
    tokens = tokenizer.get_vocab()
    rows = prompter.config.text_config.vocab_size
    if "<image>" not in tokens and len(tokenizer) >= rows:
        controls = [prompter.added.names[number] for number in sorted(prompter.added.hidden)]
        spare = [name for name in controls if name not in tokenizer.special_tokens_map.values()]
        for name in ("ÿ", "<0xFF>"):  # two names for a byte that UTF-8 never has
            if name in tokens and tokenizer.decode([tokens[name]]) == "\ufffd":
                spare.append(name)
        for file in folder.glob("*.json") if spare else []:
            if re.search("token|vocab", file.name):
                text = file.read_text("utf-8").replace(f'"{spare[-1]}"', '"<image>"')
                file.write_text(text, "utf-8")
        tokenizer = vocabulary.load_tokenizer(folder)
    tokenizer.add_tokens([transformers.AddedToken("<image>", normalized=False)], True)
    return tokenizer


def write_prompt_settings(prompter: Prompter, folder: Path) -> list[str]:
    """Make transformers prompt and stop as stage 2 did. Returns what keeps it from that."""
    from vltune.modes import exporting

    tokenizer = with_image_token(prompter, folder)
    image_token = tokenizer.convert_tokens_to_ids("<image>")

    # Around a text, the processor puts what the tokenizer adds, and without one bos_token_id.
    around = prompter.row(api.question([], "?")).prompt().ids
    is_t5, bos = prompter.t5, prompter.tokenizer.bos_token_id
    if tokenizer.encode(QUESTION.format("?")) != around:
        tokenizer.add_bos_token = not is_t5 and bos is not None
        tokenizer.add_eos_token = is_t5
    if tokenizer.get_vocab() != prompter.tokenizer.get_vocab() or prompter.opts.text_model:
        tokenizer.save_pretrained(folder)

    (stop, *_), text = prompter.stops, files.read_mapping(folder / "config.json")["text_config"]
    text |= {"bos_token_id": stop if is_t5 else bos, "eos_token_id": stop}
    files.update_json(folder / "config.json", image_token_index=image_token, text_config=text)
    queries = prompter.config.num_query_tokens
    files.update_json(folder / "processor_config.json", num_query_tokens=queries)
    exporting.write_generation_config(folder, prompter.stops)

    language = prompter.config.text_config
    if image_token >= language.vocab_size:
        return ["Stock transformers cannot use it: its vocabulary has no place for <image>."]
    if is_t5 and type(language) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return [f"Stock transformers cannot load it: it takes {language.model_type} for a decoder."]
    if vocabulary.load_tokenizer(folder).encode(QUESTION.format("?")) != around:
        return ["In stock transformers, its tokenizer starts or ends a prompt otherwise."]
    return []


def write_pixel_settings(prompter: Prompter, folder: Path) -> None:
    side, pixels = prompter.opts.image_size, prompter.config.pixels
    processors.update_processor(
        folder,
        image_processor_type="BlipImageProcessor",
        processor_class="Blip2Processor",
        size={"height": side, "width": side},
        image_mean=pixels["mean"],
        image_std=pixels["std"],
    )


def export(model: Model, prompter: Prompter, folder: Path) -> Any:
    """Write the model with the training merged in, and the run's settings as its own."""
    from vltune.modes import exporting  # only this mode needs it

    opts, config, side = prompter.opts, prompter.config, prompter.opts.image_size
    model.load_weights()

    # What is between tower and language model is built in fp32, whatever the release stores.
    stored = {}
    if not (opts.vision_model or opts.bert_model or opts.text_model):
        stored = {current_name(config, n): t for n, t in pretrained.stored_tensors(opts).items()}
    named = exporting.LoraMerger(model).merged_model(model, stored)
    tensors = {stock_name(config, name): tensor for name, tensor in named.items()}

    # transformers interpolates the tower's positions only when asked to, so we do it for good.
    if has_own_tower(config):
        grid = side // config.vision_config.patch_size
        table = pretrained.resize_position_table(tensors[POSITION_TABLE][0], grid)
        tensors[POSITION_TABLE] = table[None]

    if opts.bert_model or opts.text_model:
        write_joined(prompter, folder, without(NOT_IN_TRANSFORMERS, tensors))
    else:
        write_as_released(opts, folder, without(NOT_IN_TRANSFORMERS, tensors))

    # The size and the statistics of the pixels.
    files.update_json(folder / "config.json", image_size=side)
    if has_own_tower(config):
        tower = files.read_mapping(folder / "config.json").get("vision_config") or {}
        tower["image_size"] = side
        files.update_json(folder / "config.json", vision_config=tower)
    write_pixel_settings(prompter, folder)

    if opts.stage == 1:
        with files.atomic(folder / HEAD_FILE) as file:
            torch.save(only(NOT_IN_TRANSFORMERS, named), file)
        limits = [f"Stock transformers does not read {HEAD_FILE}, so it writes no captions."]
    else:
        table = model.language_model.get_input_embeddings().weight
        head = model.language_model.get_output_embeddings().weight
        if head is not table and not prompter.t5:
            exporting.untie_config(folder)
        limits = write_prompt_settings(prompter, folder)
    if not has_own_tower(config):
        kind = config.vision_config.model_type
        limits = [f"Only vltune loads it: transformers' BLIP-2 cannot hold a {kind} tower."]
    return exporting.Card(limits)


# --------------------------------------------------------------------------------------------- main

# The other modes and the recipes use these parts of the script.
SCRIPT = api.Script(
    Options, Model, Prompter, load_model, token_losses, evaluate, model_sizes, export, ask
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
