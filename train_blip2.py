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

# The two stages are independent. Each has separate sections, from building a row to its loop.
# Read `Model` and `qformer`, which they share, and then the sections "stage 1" or "stage 2".
# The rest of the section "model" only loads each part's weights, and can be skipped at first.
# train_smolvlm.py is the script to read first, and vltune/api.py explains all that this inherits.

# Import common first, because it says what to install if a dependency is missing.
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
from vltune.data import documents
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
    out: str = "runs/blip2"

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
    frozen_projector = False  # the cache holds patch features, even if the Q-Former is frozen
    less_memory = "--grad-checkpointing, or a lower --batch-size, --eval-batch-size or --image-size"

    @property
    def base_model(self) -> str | None:
        """With --text-model, stage 2 starts from the stage 1 checkpoint by default."""
        default = RELEASES[2 if self.stage == 2 and not self.text_model else 1]
        return None if self.vision_model else self.model or default

    @property
    def checkpoint(self) -> api.Checkpoint:
        """Its folder holds the tokenizer: BERT's in stage 1, the language model's in stage 2."""
        config = load_config(self)
        part = self.bert_model if self.stage == 1 else self.text_model
        folder = pretrained.model_folder(part) if part else self.model_folder
        pixels = {f"image_{name}": value for name, value in config.pixels.items()}
        return api.Checkpoint(folder, config, pixels)

    def without_effect(self) -> dict[str, str]:
        reasons = super().without_effect()
        reason = "on BLIP-2's padded rows"
        reasons |= dict.fromkeys(["pack_tokens", "share_prefix", "attention"], reason)
        if self.stage == 1:
            reason = "in stage 1, which has no language model"
            reasons |= dict.fromkeys(["tune", "quantize", "lora_targets"], reason)
        else:
            reasons["rerank"] = "in stage 2, which does no retrieval"
        if not self.train_projector:
            reasons["projector_lr"] = "with --no-train-projector"
        return reasons

    @property
    def own_scores(self) -> tuple[str, ...]:  # type: ignore[override]
        """The scores that --best accepts in addition to the shared metrics."""
        return RECALLS if self.stage == 1 else ()

    @property
    def longest_caption(self) -> int | None:
        """The length in tokens at which captions are truncated. By default they are not."""
        return self.caption_length or self.max_length

    def resolve_data_defaults(self, rows: Sequence[Sample]) -> None:
        if self.stage == 1 and rows:  # stage 1 only generates captions, and ignores questions
            self.classes, self.prompt_needed = (), False
            self.prompt = self.prompt if "prompt" in self.given else []

    def __post_init__(self) -> None:
        if self.shard:
            fail(
                "BLIP-2 does not support --shard, as it mostly trains only the small Q-Former; "
                "for a large language model, use --quantize 4bit"
            )

    def resolve_defaults(self) -> None:
        """Fill in the defaults that depend on the checkpoint."""
        if self.system and "system" in self.given:
            fail("BLIP-2 has no system prompt; put the text of --system in the question instead")
        self.model = self.base_model or self.model

        config = release_config(self)
        has_language_model = not config.qformer_config.use_qformer_text_input
        if self.stage is None:
            self.stage = 2 if has_language_model else 1
        if self.stage == 1 and self.text_model:  # in stage 1, that is the Q-Former's BERT
            self.bert_model, self.text_model = self.text_model, None
        if self.vision_model and not self.bert_model:
            self.bert_model = BERT

        if (self.queries or self.qformer_layers) and not self.bert_model:
            cure = "add --bert-model, or --vision-model"
            fail(f"--queries and --qformer-layers apply only to a new Q-Former; {cure}")
        if self.stage == 1 and has_language_model and not self.bert_model:
            cure = f"use --stage 2, or --model {RELEASES[1]}"
            fail(f"{self.model} has no text branch for stage 1; {cure}")
        if self.stage == 2 and not has_language_model and not self.text_model:
            cure = "add --text-model, such as google/flan-t5-small"
            fail(f"stage 2 needs a language model; {cure}")
        if self.stage == 1 and self.labels:
            fail("stage 1 takes no --labels; --mode ask ranks the texts of --prompt")
        if self.stage == 1 and self.is_training and self.batch_size * ranks.world_size() < 2:
            fail("stage 1's contrastive loss needs negatives; raise --batch-size to at least 2")

        tower = config.vision_config
        if self.image_size is None and self.vision_model:
            self.image_size = min(tower.image_size, 224)
        elif self.image_size is None:
            self.image_size = getattr(config, "image_size", tower.image_size)  # an export has one
        if self.image_size < tower.patch_size:
            fail(f"--image-size must be at least {tower.patch_size}, the size of one patch")


# -------------------------------------------------------------------------------------------- model
# A frozen vision encoder turns an image into patch features. The Q-Former is a BERT whose input
# starts with a few learned queries, which summarize the image by cross-attending to the patches.

RENAMES = {  # from the tensor names of LAVIS, BERT and transformers to ours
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
SPARE = r"^cls\.|position_ids$|^visual_encoder\."  # ignored: tied copies, a buffer, LAVIS's ViT
LAST_NORM = "vision_model.post_layernorm"  # the ViT's final norm, which trains here as ln_vision

# The modules between the vision encoder and the language model.
BRIDGE = (
    *("ln_vision", "query_tokens", "qformer", "language_projection", "embeddings", "temp"),
    *("vision_projection", "text_projection", "itm_head", "caption_head", "caption_bias"),
)
UNQUANTISED = ["lm_head", r".*\.wo"]  # T5's wo may have to run in fp32; see `keep_t5_finite`
NOT_IN_TRANSFORMERS = r"^(caption_|temp)"  # stage 1 trains these, but transformers lacks them
HEAD_FILE = "caption_head.pt"  # the file in which an export stores those tensors
STAGE_1_ONLY = (
    r"^(embeddings|vision_proj|text_proj|itm_head|caption_|temp)"
    r"|^qformer.*\d\.(intermediate|output)\."
)


class Model(api.VLM):
    """BLIP-2 runs on padded batches instead of packs, so it has separate generation code."""

    TOWER = any_model.tower_blocks("vision_model")
    LAYERS = r"language_model\.\w+\."  # the whole language model except its LM head
    QUANTISED = rf"{LAYERS}(?!.*\.wo$)"

    KEEPS_VECTORS_IN_FP32 = False

    has_plain_head = False  # whether the logits are the LM head's output, with no scale or soft cap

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
        """Create the modules between the vision encoder and the language model, in fp32."""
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
        """A parameter's part of the model, which decides if it trains and at what learning rate."""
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
        """Return each image's patch features, (patches, width), before ln_vision."""
        return list(any_model.run_tower(self.vision_model, torch.stack(images)))

    def project(self, features: Tensor) -> Tensor:
        """The identity, because each stage runs the Q-Former differently."""
        return features

    def image_features(self, pictures: list[Picture]) -> Tensor:
        """Return the vision encoder's output as (images, patches, width)."""
        return super().image_features(pictures).unflatten(0, (len(pictures), -1))

    def generate(
        self, prompter: Any, packs: Iterable[Any], _rows: int
    ) -> Iterator[tuple[Sample, Generation]]:
        generate = stage_1_generate if self.opts.stage == 1 else stage_2_generate
        for pairs in packs:
            generations = generate(self, prompter, pairs.to(self.opts.device))
            yield from zip(pairs.samples, generations, strict=True)

    def load_init_state(self) -> Any:
        """Read this stage's tensors from --init, which may be LAVIS's blip2_pretrained.pth."""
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
        """A tensor has a peft name only if no part is replaced and transformers' class has it."""
        opts = self.opts
        is_stock = has_own_tower(self.config) and not (opts.bert_model or opts.text_model)
        if not is_stock or re.search(NOT_IN_TRANSFORMERS, name):
            return None
        return stock_name(self.config, name)


def model_sizes(model: Model, prompter: "Prompter") -> api.Sizes:
    """A forward pass is a whole micro-batch. Without --max-length, the text length is a guess."""
    opts, config = prompter.opts, prompter.config
    tower, queries = config.vision_config, config.num_query_tokens
    tokens = queries + (opts.longest_caption or 64)
    patches = 1 + (opts.image_size // tower.patch_size) ** 2

    sizes = api.Sizes.of(model, model.part_of, queries, patches / tokens)
    sizes.is_padded = True
    sizes.row_tokens = opts.batch_size * tokens
    sizes.feature_width = 0 if opts.augment else patches * tower.hidden_size // queries

    # In stage 1 each row goes through the Q-Former four times with its image, and once without.
    qformer_tokens = 5 * tokens - queries if opts.stage == 1 else queries
    layers = sizes.tower.of(model, lambda name: name.startswith("qformer."))
    sizes.bridge = layers, opts.batch_size * qformer_tokens
    return sizes


def release_config(opts: Options) -> Any:
    """The config of --model, or a new one for --vision-model. `.pixels` has the mean and std."""
    if opts.vision_model:
        config = transformers.Blip2Config(qformer_config={"use_qformer_text_input": True})
        config.vision_config, config.pixels = any_model.tower_config(opts.vision_model)
        return config

    settings = opts.stored_config
    del settings["model_type"]
    tower = settings.pop("tower", None)  # set in an export whose vision encoder was replaced
    config = transformers.Blip2Config(**settings)
    if tower:
        config.vision_config = transformers.AutoConfig.for_model(**tower)

    config.pixels = pretrained.pixel_statistics(opts.model_folder, api.CLIP)
    return config


def new_qformer_config(name: str, layers: int | None) -> Any:
    bert = pretrained.part_config(name)
    if bert.model_type != "bert" or (layers or 0) > bert.num_hidden_layers:
        fail(f"a new Q-Former needs a BERT with at least --qformer-layers layers, not {name}")
    return transformers.Blip2QFormerConfig(
        hidden_size=bert.hidden_size,
        intermediate_size=bert.intermediate_size,
        num_attention_heads=bert.num_attention_heads,
        num_hidden_layers=layers or bert.num_hidden_layers,
        max_position_embeddings=bert.max_position_embeddings,
        vocab_size=bert.vocab_size + 1,  # for [DEC], which starts a caption
    )


def load_config(opts: Options) -> Any:
    """The checkpoint's config, with the parts that the options replace, and --dropout applied."""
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


def from_bert(name: str, ours: dict[str, Tensor]) -> dict[str, Tensor]:
    """Initial values from a pretrained BERT, for each of our tensors that has a counterpart."""
    paths = pretrained.weight_files(pretrained.model_folder(name, weights=True))
    bert = renamed(pretrained.read_tensors(*paths))
    loaded = {}
    for key, fresh in ours.items():
        source = bert.get(key.replace("_query.", "."))  # the query MLP copies the text MLP
        if source is not None:
            loaded[key] = torch.cat([source, fresh[len(source) :]])  # [DEC]'s row stays random
    return loaded


def missing_head(fresh: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers' checkpoint has no caption head, so use BERT's MLM head if the shapes match."""
    head, origin = only(NOT_IN_TRANSFORMERS, fresh), "untrained"
    if fresh["embeddings.word_embeddings.weight"].shape == (30523, 768):  # BERT-base, plus [DEC]
        with suppress(SystemExit):  # the download fails when offline
            head |= from_bert(BERT, head)
            origin = f"from {BERT}"
    cure = "to use LAVIS's trained head, add --init blip2_pretrained.pth"
    ranks.print0(f"this checkpoint has no caption head, so it starts {origin}; {cure}")
    return head


def take_part(name: str | None, prefix: str, stored: dict[str, Tensor]) -> dict[str, Any]:
    """Pop a part's tensors from `stored`. Return arguments that load them, or the model `name`."""
    keys = [key for key in stored if key.startswith(prefix)]
    tensors = {key.removeprefix(prefix): stored.pop(key) for key in keys}
    if name:
        return {"folder": pretrained.model_folder(name, weights=True)}
    return {"folder": None, "state_dict": tensors}


def load_parts(model: Model, initial: dict[str, Tensor]) -> None:
    """Load each part's pretrained weights, from --model or from the model that replaces it.

    `stored` tensors come from --model, `initial` ones from --init, and `fresh` ones are random.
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

    # The Q-Former, with its embeddings, projections and heads.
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

    # The vision encoder. BLIP-2's ViT leaves its final norm to ln_vision, so that it can be cached.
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
    """Map a tensor name of transformers' class to ours. `stock_name` is the inverse."""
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

# Image transforms that apply only in training. Adding one turns the feature cache off.
AUGMENTATIONS: list[Callable[[Image.Image], Image.Image]] = []

# If a user types one of these, or the tokenizer's BOS, EOS or padding token, it is encoded as
# plain text. Other added tokens stay single tokens.
CONTROL = r"<image>|<extra_id_\d+>|<\|(im_\w+|endoftext)\|>"


def clean(caption: str, whole: re.Pattern[str] | None = None) -> str:
    """Normalize a caption as LAVIS does, except for the added tokens that `whole` matches."""
    pieces = whole.split(caption) if whole else [caption]
    pieces[::2] = [re.sub(r'[.!"()*#:;~]', " ", piece.lower()) for piece in pieces[::2]]
    return " ".join("".join(pieces).split())


def require_words(prompter: "Prompter", caption: str) -> None:
    if caption.strip() and not clean(caption, prompter.whole):
        raise BadRow("empty answer, once punctuation is removed")


def crop_and_flip(image: Image.Image) -> Image.Image:
    """Randomly crop to 50-100% of the area and an aspect ratio of 3:4 to 4:3, and randomly flip."""
    area = image.width * image.height * random.uniform(0.5, 1)
    ratio = (4 / 3) ** random.uniform(-1, 1)
    width = min(image.width, math.ceil((area * ratio) ** 0.5))
    height = min(image.height, math.ceil((area / ratio) ** 0.5))
    left = random.randint(0, image.width - width)
    top = random.randint(0, image.height - height)
    image = image.crop((left, top, left + width, top + height))
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return image


class Pairs(NamedTuple):
    """A micro-batch. Texts are short and attention is not always causal, so rows are padded."""

    ids: Tensor  # (rows, tokens); -1 in image slots
    keep: Tensor  # (rows, tokens): the attention mask, which is false at padding
    answers: Tensor  # (rows, answer tokens), for the decoder of a T5
    logit_positions: Tensor  # (supervised,): the flat indices of the tokens that predict ...
    targets: Tensor  # (supervised,): ... these ids
    which: Tensor  # (images,): for each image of each row, its index in `pictures`
    counts: list[int]  # the number of supervised tokens in each row
    pictures: list[Picture]
    samples: list[Sample]

    def to(self, device: torch.device | str) -> "Pairs":
        parts = [upload(p, device) if isinstance(p, Tensor) else p for p in self]
        return Pairs._make(parts)


def pad(rows: Sequence[list[int]], value: int = 0, side: str = "right") -> tuple[Tensor, Tensor]:
    """Pad rows of ids into one tensor. Also return a mask that is false at the padding."""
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
        text_config = config.qformer_config if opts.stage == 1 else config.text_config
        self.positions = getattr(text_config, "max_position_embeddings", math.inf)

        # transformers' processor adds <image> even if it has no embedding. We never use that token.
        ids = without("^<image>$", self.tokenizer.get_vocab()).values()
        vocabulary.require_rows(folder, int(max(ids)) + 1, text_config.vocab_size)
        special = [t for t in self.tokenizer.special_tokens_map.values() if isinstance(t, str)]
        control = "|".join([CONTROL, *map(re.escape, special)])
        self.added = vocabulary.Added(vocabulary.special_tokens(self.tokenizer), control)
        self.whole = vocabulary.Added(self.tokenizer.get_added_vocab(), control).pattern

        if opts.stage == 1:
            self.stops = [self.tokenizer.sep_token_id]
        elif text_config.model_type == "opt":
            self.stops = self.encode("\n")  # BLIP-2's OPT checkpoints end an answer with a newline
        else:
            self.stops = [self.tokenizer.eos_token_id]
        if None in self.stops:
            fail(f"the tokenizer in {folder} has no token to end a text; set its eos_token")

    def grid(self, _width: int, _height: int) -> Grid:
        return Grid(1, 1, tokens=self.config.num_query_tokens)

    def pixels(self, image: Image.Image, _grid: Grid) -> Tensor:
        return common.resize(image, self.opts.image_size, self.opts.image_size)

    def caption(self, text: str, extra: int = 0) -> list[int]:
        """The Q-Former's text input: [CLS], the normalized and truncated caption, and [SEP]."""
        ids = self.encode(clean(text, self.whole))
        max_length = (self.opts.longest_caption or math.inf) + extra
        if self.positions < min(max_length, len(ids) + 2):
            ranks.warn_once(f"truncating a caption to the Q-Former's {self.positions} positions")
        ids = ids[: max(0, int(min(max_length, self.positions)) - 2)]
        return [self.tokenizer.cls_token_id, *ids, *self.stops]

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
        indices = {key: index for index, key in enumerate(pictures)}
        return Pairs(
            ids=ids,
            keep=keep,
            answers=labels.clamp(min=0),
            logit_positions=supervised.flatten().nonzero()[:, 0],
            targets=labels[supervised],
            which=torch.tensor([indices[picture.key] for row in rows for picture in row.pictures]),
            counts=supervised.sum(1).tolist(),
            pictures=list(pictures.values()),
            samples=[row.sample for row in rows],
        )

    def packed(
        self, rows: list[Row], size: int, to_generate: bool = False, together: int = 1
    ) -> list[Any]:
        """Split rows into micro-batches. For generation, prompts are padded on the left."""
        side = "left" if to_generate else "right"
        size = min(size, max(self.opts.batch_size, self.opts.eval_batch_size))
        return [self.pairs(rows[start : start + size], side) for start in range(0, len(rows), size)]

    def new_answers(self, pairs: Pairs, lengths: list[int]) -> list[Generation]:
        """Start an empty answer for each row, limited to the positions left after `lengths`."""
        limits = [min(self.opts.max_new_tokens, self.positions - length) for length in lengths]
        rows = zip(pairs.samples, limits, strict=True)
        return [Generation(sample, self.stops, limit, self.opts.seed) for sample, limit in rows]

    def save(self, folder: Path) -> None:
        """Save the checkpoint's processor with this run's image size, unless a part is replaced."""
        opts = self.opts
        if not (opts.vision_model or opts.bert_model or opts.text_model):
            processors.copy_processor(self.folder, folder)
            write_pixel_settings(self, folder)


# ----------------------------------------------------------------------------- what both stages use


def qformer(
    model: Any, patches: Any, ids: Any = None, keep: Any = None, causal: bool = False
) -> tuple[Tensor, Tensor]:
    """Run the Q-Former, and return its query and text outputs. No `patches` means no queries.

    Attention is bidirectional over the queries and the text. With `causal`, queries attend only to
    queries, and a text token attends to all queries and to the text up to itself.
    """
    queries, image, num_queries = None, None, 0
    if patches is not None:
        queries = model.query_tokens.expand(len(patches), -1, -1)  # (rows, queries, width)
        image = model.ln_vision(patches.float())
        num_queries = queries.shape[1]

    x, mask = queries, None
    if ids is not None:
        x = model.embeddings(ids, query_embeds=queries)  # (rows, queries + tokens, width)
        mask = F.pad(keep, (num_queries, 0), value=True)[:, None, None]
        if causal:
            index = torch.arange(x.shape[1], device=x.device)
            mask = mask & ((index < num_queries) | (index <= index[:, None]))

    hidden = model.qformer(x, num_queries, mask, encoder_hidden_states=image).last_hidden_state
    return hidden[:, :num_queries], hidden[:, num_queries:]


# ------------------------------------------------------------------------------ stage 1: the losses
# The Q-Former trains without a language model, on three losses: image-text contrastive (ITC),
# image-text matching (ITM), and captioning (LM).

SMOOTHING = 0.1  # label smoothing, in the contrastive and captioning losses


def stage_1_row(prompter: Prompter, sample: Sample, picture: Callable[[str], Picture]) -> Row:
    """A row of one image and its caption, which is the sample's last answer."""
    if len(sample.images) != 1:
        raise BadRow(f"stage 1 takes one image in a row, not {len(sample.images)}")
    require_words(prompter, sample.turns[-1].content)
    row = Row(sample, pictures=[picture(sample.images[0])], prompt_length=1)
    row.add(prompter.caption(sample.turns[-1].content), supervised=True)
    return row


def image_keys(pairs: Pairs) -> list[str]:
    """A key for each row's image, equal for the same file even if it is cached or augmented."""
    return [pairs.pictures[i].source for i in pairs.which.tolist()]


def text_vectors(model: Any, ids: Tensor, keep: Tensor) -> Tensor:
    _, hidden = qformer(model, None, ids, keep)
    at_cls = hidden[:, 0]
    return F.normalize(model.text_projection(at_cls).float(), dim=-1)  # (texts, width)


def image_vectors(model: Any, queries: Tensor) -> Tensor:
    return F.normalize(model.vision_projection(queries).float(), dim=-1)  # (images, queries, width)


def similarity(images: Tensor, texts: Tensor) -> Tensor:
    """(images, texts): the max cosine over queries. In fp32, as the temperature magnifies error."""
    with common.without_autocast(images):
        return (images @ texts.T).amax(1)


def matching_logits(model: Any, patches: Tensor, ids: Tensor, keep: Tensor) -> Tensor:
    queries, _ = qformer(model, patches, ids, keep)
    return model.itm_head(queries).float().mean(1)  # (pairs, 2), where class 1 is a match


def caption_logits(model: Any, hidden: Tensor) -> Tensor:
    embeddings = model.embeddings.word_embeddings.weight
    return F.linear(model.caption_head(hidden), embeddings, model.caption_bias).float()


def hard_negatives(logits: Tensor, same: Tensor) -> Tensor:
    """For each row, sample a column of a different image from the softmax of the logits."""
    gumbel_noise = -torch.empty_like(logits).exponential_().log()
    return (logits.detach() + gumbel_noise).masked_fill(same, -math.inf).argmax(1)


class SumOverRanks(torch.autograd.Function):
    """A differentiable all-reduce. The built-in one of torch 2.11 is deprecated in 2.13."""

    @staticmethod
    def forward(_context: Any, tensor: Tensor) -> Tensor:
        return ranks.all_reduce(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(_context: Any, *gradients: Tensor) -> Tensor:
        return SumOverRanks.apply(*gradients)


def from_all_ranks(rows: Tensor, keys: list[list[str]]) -> Tensor:
    """A differentiable all-gather of `rows`, to which rank r contributes `len(keys[r])`."""
    if len(keys) == 1:
        return rows

    # Pad with zeros for the other ranks' rows and sum, so that the ranks' batch sizes may differ.
    counts, rank = [len(rank_keys) for rank_keys in keys], ranks.rank()
    before = rows.new_zeros(sum(counts[:rank]), *rows.shape[1:])
    after = rows.new_zeros(sum(counts[rank + 1 :]), *rows.shape[1:])
    return SumOverRanks.apply(torch.cat([before, rows[: counts[rank]], after]))


def stage_1_losses(
    model: Any, prompter: Any, pairs: Pairs, keys: list[list[str]]
) -> tuple[Tensor, Tensor]:
    """Return the ITC, ITM and LM losses as one tensor, and the loss of each caption token.

    `keys[r][i]` identifies the image in row i of rank r. It also gives each rank's batch size.
    """
    patches = model.image_features(pairs.pictures).index_select(0, pairs.which)
    ids, keep = pairs.ids, pairs.keep

    # LM loss, with [DEC] in place of [CLS]. The queries see no text, so ITC reuses their outputs.
    input_ids = F.pad(ids[:, 1:], (1, 0), value=prompter.tokenizer.bos_token_id)
    queries, hidden = qformer(model, patches, input_ids, keep, causal=True)
    logits = caption_logits(model, hidden.flatten(0, 1).index_select(0, pairs.logit_positions))
    lm_losses = F.cross_entropy(logits, pairs.targets, label_smoothing=SMOOTHING, reduction="none")

    # Rows with the same image are positives for each other, and never negatives.
    all_keys = [key for rank_keys in keys for key in rank_keys]
    local_keys = keys[ranks.rank()] if len(keys) > 1 else all_keys
    if not local_keys:  # this rank has no rows, and runs `stand_in`
        local_keys = all_keys[:1]
    same = torch.tensor([[a == b for b in all_keys] for a in local_keys])  # (rows, all rows)
    same = upload(same, ids.device)

    # ITC loss, against the rows of all ranks. As in LAVIS, the candidates are detached, even this
    # rank's, so image-to-text trains only the image side and text-to-image only the text side.
    images = image_vectors(model, queries)
    texts = text_vectors(model, ids, keep)
    i2t = similarity(images, from_all_ranks(texts.detach(), keys)) / model.temp  # (rows, all rows)
    t2i = similarity(from_all_ranks(images.detach(), keys), texts).T / model.temp
    positives = same / same.sum(1, keepdim=True)
    contrast = partial(F.cross_entropy, target=positives, label_smoothing=SMOOTHING)
    itc = (contrast(i2t) + contrast(t2i)) / 2

    # To be all-gathered, the texts must be padded to the same length on all ranks.
    if len(keys) > 1:
        padding = (0, max(ranks.all_gather_object(ids.shape[1])) - ids.shape[1])
        ids, keep = F.pad(ids, padding), F.pad(keep, padding)

    # ITM loss, on the true pairs and on a hard negative for each text and for each image.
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
    negatives = torch.where(same.all(1), IGNORE, 0)  # a batch of one image has no negatives
    labels = torch.cat([torch.ones_like(negatives), negatives, negatives])  # 1 is a match
    itm = F.cross_entropy(logits, labels)
    return torch.stack([itc, itm, lm_losses.mean()]), lm_losses


# ------------------------------------------------------------------------------ stage 1: evaluation

RECALLS = ("i2t_r1", "i2t_r5", "i2t_r10", "t2i_r1", "t2i_r5", "t2i_r10")


def stage_1_generate(model: Any, prompter: Prompter, pairs: Pairs) -> list[Generation]:
    """Generate captions. The queries do not attend to text, so they are computed only once."""
    layers = model.qformer.encoder.layer
    patches = model.image_features(pairs.pictures).index_select(0, pairs.which)
    image = model.ln_vision(patches.float())
    x = model.qformer.layernorm(model.query_tokens).expand(len(image), -1, -1)
    history = []  # each layer's inputs so far, (rows, queries + tokens, width)
    for layer in layers:
        history.append(x)
        x = layer(x, None, image, query_length=x.shape[1])

    generations = unfinished = prompter.new_answers(pairs, [0] * len(x))
    ids = torch.full_like(pairs.ids[:, :1], prompter.tokenizer.bos_token_id)
    while True:
        x = model.qformer.layernorm(model.embeddings(ids)[:, -1:])  # (rows, 1, width)
        for i, layer in enumerate(layers):  # self-attention only, with `history` as keys and values
            history[i] = torch.cat([history[i], x], dim=1)
            x = layer.feed_forward_chunk(layer.attention(x, encoder_hidden_states=history[i]))
        logits = caption_logits(model, x[:, 0])
        tokens = answers.pick_tokens(logits, unfinished, prompter.opts)
        ids = torch.cat([ids, tokens[:, None]], dim=1)

        running = answers.extend(unfinished, logits, tokens)
        if not running:
            return generations
        unfinished = [unfinished[index] for index in running]
        if len(running) < len(ids):
            ids = ids[running]
            history = [inputs[running] for inputs in history]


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
    """The top-k cosines and indices, first for image-to-text and then for text-to-image."""

    def nearest(vectors: Tensor, others: Tensor, cosines: Any) -> tuple[Tensor, Tensor]:
        block_size = max(1, 2**25 // (len(others) * images.shape[1]))  # a block of about 128 MB
        tops = [cosines(block).topk(min(k, len(others))) for block in vectors.split(block_size)]
        values, indices = zip(*tops, strict=True)
        return torch.cat(values).cpu(), torch.cat(indices).cpu()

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

    # Each image is read once, on one rank, for its top-k texts and the texts that retrieved it.
    for i in range(ranks.rank(), len(paths), ranks.world_size()):
        top_texts = near_texts[i, :k].tolist()
        is_candidate = near_images[:, :k] == i
        texts = [captions[j] for j in top_texts + is_candidate.nonzero()[:, 0].tolist()]
        logits = match_scores(model, prompter, paths[i], texts)[:, 1].cpu()
        i2t_logits[i] = logits[: len(top_texts)]
        t2i_logits[is_candidate] = logits[len(top_texts) :]

    for (cosines, near), logits in zip(matches, (i2t_logits, t2i_logits), strict=True):
        order = (cosines[:, :k] + ranks.all_reduce(logits)).argsort(descending=True)
        near[:, :k] = near.gather(1, order)


def recalls(
    model: Any, prompter: Prompter, samples: list[Sample], vectors: dict[str, Tensor]
) -> dict[int, dict[str, float]]:
    """Each sample's recall@k. An image's best caption counts, and is scored at its first sample."""
    opts = prompter.opts
    paths = sorted(vectors)
    images = torch.stack([vectors[path] for path in paths]).to(opts.device)

    # As in LAVIS, the length limit for retrieval is three tokens more than in training.
    captions = [prompter.caption(sample.turns[-1].content, extra=3) for sample in samples]
    texts = torch.cat([text_vectors(model, *batch) for batch in text_batches(opts, captions)])
    matches = best_matches(images, texts, max(10, opts.rerank))
    if opts.rerank:
        rerank(model, prompter, paths, captions, matches)

    (_, near_texts), (_, near_images) = matches
    indices = {path: index for index, path in enumerate(paths)}
    owners = torch.tensor([indices[sample.images[0]] for sample in samples])  # each text's image
    hits = {
        "i2t": owners[near_texts] == torch.arange(len(paths))[:, None],
        "t2i": near_images == owners[:, None],
    }
    first_samples = {sample.images[0]: sample for sample in reversed(samples)}
    scored = {"i2t": [first_samples[path] for path in paths], "t2i": samples}
    scores: dict[int, dict[str, float]] = {sample.index: {} for sample in samples}
    for name in RECALLS:
        way, top = name.split("_r")
        for sample, hit in zip(scored[way], hits[way][:, : int(top)].any(1).tolist(), strict=True):
            scores[sample.index][name] = float(hit)
    return scores


def describe_images(
    model: Any, prompter: Prompter, samples: list[Sample]
) -> tuple[dict[str, Completion], dict[str, Tensor]]:
    """Compute each image's generated caption and query vectors, and gather them from all ranks."""
    opts = prompter.opts
    captions: dict[str, Completion] = {}
    arrays: dict[str, Any] = {}  # NumPy, as pickling a tensor's row would copy the whole batch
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
    """Compute the three losses, a caption for each image, and the retrieval recalls."""
    opts = prompter.opts
    if opts.mode == "eval":  # evaluation reads each image several times
        api.open_cache(model, prompter)

    # The losses. Rows are shuffled, so that a batch has different images to use as negatives.
    results, skipped, sums = [], [], torch.zeros(3)
    for batch in prompter.eval_batches(samples, shuffle=True):
        for pairs in batch.packs:
            common.seed(opts.seed, pairs.samples[0].index)  # the same negatives every time
            keys = [image_keys(pairs)]
            with api.inference(opts):
                losses, lm_losses = stage_1_losses(model, prompter, pairs.to(opts.device), keys)
            sums += losses.cpu() * len(pairs.ids)
            results += scoring.results(pairs, lm_losses)
        skipped += batch.skipped

    gathered = [result for of_rank in ranks.all_gather_object(results) for result in of_rank]
    gathered.sort(key=lambda result: result.sample.index)
    if not gathered:
        return api.Evaluation(results, skipped, {})  # the log says why
    itc, itm, _ = (ranks.all_reduce(sums) / len(gathered)).tolist()
    lm = sum(result.loss for result in gathered) / sum(result.tokens for result in gathered)
    scores = {"loss": itc + itm + lm, "loss_itc": itc, "loss_itm": itm, "loss_lm": lm}

    # Captions and retrieval need each image once.
    usable = [result.sample for result in gathered]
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
    """For --mode ask: rank the --prompt texts by their probability in the contrastive softmax."""
    opts = prompter.opts
    pictures = prompter.row(api.question(opts.image, "")).pictures
    captions = [prompter.caption(text) for text in opts.prompt]
    with api.inference(opts):
        queries, _ = qformer(model, model.image_features(pictures))
        texts = torch.cat([text_vectors(model, *batch) for batch in text_batches(opts, captions)])
        (cosines,) = similarity(image_vectors(model, queries), texts)
        probabilities = (cosines / model.temp).softmax(0)
        matches = match_scores(model, prompter, opts.image[0], captions).softmax(1)[:, 1]

    lines = []
    for i in cosines.argsort(descending=True).tolist():
        scores = f"{probabilities[i]:.3f}  cosine {cosines[i]:.3f}  match {matches[i]:.3f}"
        lines.append(f"{scores}  {opts.prompt[i]}")
    return "\n".join(lines)


# -------------------------------------------------------------------------------- stage 1: training


def stand_in(prompter: Any) -> Pairs:
    """A dummy micro-batch, with which a rank that has no rows still joins the collectives."""
    side: Any = prompter.opts.image_size
    pixels = torch.zeros(3, side, side, dtype=torch.uint8)
    black = Picture(key=feature_cache.ONCE, tokens=0, pixels=pixels, features=None)
    return prompter.pairs([Row(Sample((), ()), ids=[0, 0], labels=[0, 0], pictures=[black])])


def micro_steps(prompter: Any, batch: api.Batch) -> Iterator[tuple[Pairs, Any, float]]:
    """Yield each micro-batch, all ranks' image keys for that micro-step, and its loss weight."""
    images = ranks.all_gather_object([image_keys(pairs) for pairs in batch.packs])
    for micro in range(max(map(len, images))):
        keys: list[list[str]] = [packs[micro] if micro < len(packs) else [] for packs in images]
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

        # As in LAVIS, the loss is a mean of the micro-batches' mean losses, over all ranks.
        (micro_batches,) = ranks.all_reduce_ints(len(batch.packs))

        # Accumulate gradients, with all ranks in lockstep. Nothing here synchronizes with the GPU.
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
        model.temp.data.clamp_(0.001, 0.5)  # as in BLIP-1; a healthy run never reaches these limits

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
# The projected query outputs are prepended to the text, as a soft prompt for a language model. That
# is decoder-only, such as OPT, or an encoder-decoder such as Flan-T5, which is called a T5 here.

QUESTION = "Question: {} Answer:"


def stage_2_row(prompter: Prompter, sample: Sample, picture: Callable[[str], Picture]) -> Row:
    """The images, and then a caption or a chat. The text in brackets is supervised.

    Decoder-only  image <s> Question: What is it? Answer: [a cat </s>]
    T5            image Question: What is it? Answer: </s>, and in its decoder [a cat </s>]
    """
    row = Row(sample)
    for path in sample.images:
        row.add_picture(picture(path))
    slots = len(row.ids)

    # A decoder-only model's text starts with BOS. A T5's prompt ends with EOS.
    bos = prompter.tokenizer.bos_token_id
    start = [] if prompter.t5 or bos is None else [bos]
    prompt_end = prompter.stops if prompter.t5 else []

    texts = []
    for role, content, _ in sample.turns:
        text = content.replace("<image>", " ") if role == "user" else content
        texts.append(" ".join(text.split()))  # a newline is OPT's stop token

    # As in LAVIS, a caption's BOS is supervised too, and truncation may drop its stop token.
    is_caption = not any(texts[:-1])
    if is_caption:
        require_words(prompter, texts[-1])
        row.add(start, supervised=True)
        row.add(prompt_end)
        row.prompt_length = len(row.ids)
        if documents.is_document(texts[-1]) and not prompter.opts.began_in_format_before(5):
            raise BadRow("a caption loses its punctuation; to train on JSON, add a --prompt")
        cleaned = clean(texts[-1], prompter.whole)
        caption = prompter.encode(cleaned)
        prompter.require_round_trip(cleaned, caption)
        caption += prompter.stops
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
                answer = prompter.encode(f" {text}")
                if turn.loss:
                    prompter.require_round_trip(turn.content, answer)
                row.add(answer + prompter.stops, turn.loss)
        row.checked(slots + (prompter.opts.max_length or 512))

    if len(row.ids) > prompter.positions:
        limit = f"the language model has {prompter.positions} positions"
        raise BadRow(f"too long: {len(row.ids)} tokens; shorten the row, as {limit}")
    return row.checked(math.inf)


def prompt_embeddings(model: Any, pairs: Pairs) -> Tensor:
    """The input embeddings, (rows, tokens, width), with the image features in their slots."""
    x = model.language_model.get_input_embeddings()(pairs.ids.clamp(min=0))
    if not pairs.pictures:
        return x
    queries, _ = qformer(model, model.image_features(pairs.pictures))
    features = model.language_projection(queries).index_select(0, pairs.which)
    features = features.flatten(0, 1).to(x.dtype)  # (slots, width)

    # The k-th slot takes the k-th vector. Boolean indexing would synchronize with the GPU.
    is_slot = pairs.ids < 0
    indices = is_slot.flatten().cumsum(0).view_as(is_slot) - 1
    return torch.where(is_slot[..., None], F.embedding(indices.clamp(min=0), features), x)


def padding_arguments(language: Any, keep: Tensor) -> dict[str, Tensor]:
    """The language model's keyword arguments that mask out right padding.

    Unless it is given a 4D mask, transformers synchronizes with the GPU to check for padding. So
    we build that mask for T5 and OPT, the two models of the pretrained BLIP-2 checkpoints.
    """
    index = torch.arange(keep.shape[1], device=keep.device)
    if language.config.model_type == "t5":
        return {"attention_mask": keep[:, None, None]}
    if language.config.model_type == "opt":
        mask = (index <= index[:, None]) & keep[:, None, None]  # (rows, 1, tokens, tokens)
        return {"attention_mask": mask, "position_ids": index.expand_as(keep)}
    return {"attention_mask": keep}


def token_losses(model: Any, pairs: Pairs) -> Tensor:
    """The loss of each supervised token. With `has_plain_head`, only those tokens get logits."""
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
    """Generate from left-padded prompts. Finished rows leave the batch and the KV cache."""
    language = model.language_model
    keyword = any_model.cache_keyword(language)
    accepted = inspect.signature(language.forward).parameters
    x, keep = prompt_embeddings(model, pairs), pairs.keep.long()
    if prompter.t5:
        encoded = language.get_encoder()(inputs_embeds=x, attention_mask=keep).last_hidden_state
        tokens = torch.full_like(keep[:, 0], language.config.decoder_start_token_id)
    lengths = [1] * len(x) if prompter.t5 else keep.sum(1).tolist()
    generations = unfinished = prompter.new_answers(pairs, lengths)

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

        running = answers.extend(unfinished, logits, tokens)
        if not running:
            return generations
        unfinished = [unfinished[index] for index in running]
        if len(running) < len(tokens):
            past.reorder_cache(torch.tensor(running, device=tokens.device))
            tokens, keep = tokens[running], keep[running]
            if prompter.t5:
                encoded = encoded[running]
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
            if loss.requires_grad:  # false for text-only rows if only the Q-Former trains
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
    """Evaluation runs eagerly, as each new sequence length would otherwise be compiled."""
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
    """Copy --model with these tensors swapped in. Each must be stored under one of its names."""
    from vltune.modes import exporting

    stored = pretrained.stored_tensors(opts)
    added = only(f"^{POSITION_TABLE}$|^language_model.lm_head.weight$", tensors)  # may be new
    placed = {id(tensors[name]) for name in stored.keys() & tensors.keys()}
    added = {name: t for name, t in added.items() if name in stored or id(t) not in placed}
    for name, tensor in tensors.items():
        if id(tensor) not in placed and name not in added:
            fail(f"{opts.model} has no tensor {name} to replace; use the run with --init instead")
    exporting.copy_release(opts, folder, tensors.get, added)


def write_joined(prompter: Prompter, folder: Path, tensors: dict[str, Tensor]) -> None:
    """Write a model that was assembled from parts, and so has no checkpoint layout to copy."""
    from vltune.modes import exporting

    opts, config = prompter.opts, prompter.config
    dtype = common.DTYPES.get(opts.dtype)
    settings = without("^pixels$", config.to_dict())
    cls = "Blip2ForImageTextRetrieval" if opts.stage == 1 else "Blip2ForConditionalGeneration"
    overrides: dict[str, Any] = {
        "architectures": [cls],
        "dtype": str(dtype or torch.float32).removeprefix("torch."),
    }
    if not has_own_tower(config):  # transformers cannot load it, so use a different model_type
        overrides = {"architectures": None, "dtype": None, "model_type": "vltune-blip-2"}
        overrides["tower"] = settings.pop("vision_config")
    exporting.write_joined(folder, tensors, settings | overrides, dtype)
    prompter.tokenizer.save_pretrained(folder)


def with_image_token(prompter: Prompter, folder: Path) -> Any:
    """The export's tokenizer, with the <image> placeholder that transformers' processor needs.

    transformers looks up its embedding. If no embedding row is spare, adding one would change
    every loss, so <image> replaces a token that no text is ever encoded to.
    """
    tokenizer = vocabulary.load_tokenizer(folder)
    tokens = tokenizer.get_vocab()
    vocab_size = prompter.config.text_config.vocab_size
    if "<image>" not in tokens and len(tokenizer) >= vocab_size:
        controls = [prompter.added.names[i] for i in sorted(prompter.added.hidden)]
        spare = [name for name in controls if name not in tokenizer.special_tokens_map.values()]
        for name in ("ÿ", "<0xFF>"):  # two names for the byte 0xFF, which never occurs in UTF-8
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
    """Make transformers use stage 2's prompt and stop token. Return any limitations that remain."""
    from vltune.modes import exporting

    tokenizer = with_image_token(prompter, folder)
    image_token = tokenizer.convert_tokens_to_ids("<image>")

    # The processor adds the tokenizer's special tokens. With no prompt, it uses bos_token_id.
    prompt_ids = prompter.row(api.question([], "?")).prompt().ids
    is_t5, bos = prompter.t5, prompter.tokenizer.bos_token_id
    if tokenizer.encode(QUESTION.format("?")) != prompt_ids:
        tokenizer.add_bos_token = not is_t5 and bos is not None
        tokenizer.add_eos_token = is_t5
    if tokenizer.get_vocab() != prompter.tokenizer.get_vocab() or prompter.opts.text_model:
        tokenizer.save_pretrained(folder)

    (stop, *_), text = prompter.stops, files.read_mapping(folder / "config.json")["text_config"]
    text |= {"bos_token_id": stop if is_t5 else bos, "eos_token_id": stop}
    files.update_json(folder / "config.json", image_token_index=image_token, text_config=text)
    queries = prompter.config.num_query_tokens
    files.update_json(folder / "processor_config.json", num_query_tokens=queries)
    exporting.write_generation_config(folder, prompter)

    language = prompter.config.text_config
    if image_token >= language.vocab_size:
        return ["Stock transformers cannot use it: its vocabulary has no room for <image>."]
    if is_t5 and type(language) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return [f"Stock transformers cannot load it: it treats {language.model_type} as a decoder."]
    if vocabulary.load_tokenizer(folder).encode(QUESTION.format("?")) != prompt_ids:
        return ["In stock transformers, its tokenizer adds different BOS or EOS tokens."]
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
    """Write the model with the trained weights merged in, and the run's settings as defaults."""
    from vltune.modes import exporting  # only this mode needs it

    opts, config, side = prompter.opts, prompter.config, prompter.opts.image_size
    model.load_weights()

    # The `BRIDGE` modules are built in fp32, so their dtypes are taken from the stored tensors.
    stored = {}
    if not (opts.vision_model or opts.bert_model or opts.text_model):
        stored = {current_name(config, n): t for n, t in pretrained.stored_tensors(opts).items()}
    named = exporting.LoraMerger(model).merged_model(model, stored)
    tensors = {stock_name(config, name): tensor for name, tensor in named.items()}

    # transformers interpolates position embeddings only on request, so they are stored resized.
    if has_own_tower(config):
        grid = side // config.vision_config.patch_size
        table = pretrained.resize_position_table(tensors[POSITION_TABLE][0], grid)
        tensors[POSITION_TABLE] = table[None]

    if opts.bert_model or opts.text_model:
        write_joined(prompter, folder, without(NOT_IN_TRANSFORMERS, tensors))
    else:
        write_as_released(opts, folder, without(NOT_IN_TRANSFORMERS, tensors))

    # The image size, and the pixel mean and std.
    files.update_json(folder / "config.json", image_size=side)
    if has_own_tower(config):
        tower = files.read_mapping(folder / "config.json").get("vision_config") or {}
        tower["image_size"] = side
        files.update_json(folder / "config.json", vision_config=tower)
    write_pixel_settings(prompter, folder)

    if opts.stage == 1:
        with files.atomic(folder / HEAD_FILE) as file:
            torch.save(only(NOT_IN_TRANSFORMERS, named), file)
        limits = [f"Stock transformers ignores {HEAD_FILE}, so it cannot generate captions."]
    else:
        table = model.language_model.get_input_embeddings().weight
        head = model.language_model.get_output_embeddings().weight
        if head is not table and not prompter.t5:
            exporting.untie_config(folder)
        limits = write_prompt_settings(prompter, folder)
    if not has_own_tower(config):
        kind = config.vision_config.model_type
        limits = [f"Only vltune loads it: transformers' BLIP-2 cannot use a {kind} vision encoder."]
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
