"""The front door: all that a script inherits from vltune/ or is handed by it, on one page.

A script writes three classes (`Options`, a `VLM` and a `Prompter`) and three functions
(`load_model`, `token_losses` and `train`). `Script` makes a command of those. Nothing here holds a
layer, a template, a loss or a step.

The data comes to a script in five forms. In order:

Sample   One chat, whatever file it came from.
    .images          The paths of its images. Each has an <image> marker in a user's turn. A marker
                     that the data did not place stands at the start, with a newline after it.
    .turns           (role, content, supervised) for each turn. The roles are an optional "system",
                     and then "user" and "assistant" in turn. The last answer is empty if it is
                     still to be generated.

Row      One chat as token ids. `Prompter.row` builds it, from `Row(sample)`.
    .add(ids, supervised=False)   Append ids. The loss is on those that are supervised.
    .pictures        Its images, from `Prompter.picture`. Their features fill, in order, the places
                     where the id is `SLOT`, so a row has as many of those as they have tokens.
    .add_picture(picture)         Append one image and all its slots.
    .ids             The ids so far.
    .prompt_length   Set it to where the last answer begins, before any space that opens it.
                     Generation goes on from there.
    .positions       (axes, tokens), if the positions are not just 0, 1, 2, ...
    .prefix_lm_length             So many tokens at its start all see each other. The others see
                     only backwards.
    .checked(max_length)          The row. One that is too long, or has no loss, raises `BadRow`,
                     and is then skipped and listed. A script may raise `BadRow("why")` too.

Pack     One forward pass: several rows as one sequence, with no padding and no batch axis. A start
         that rows share, such as an image, is there only once.
    .ids             (tokens,), negative in the images' slots.
    .positions       (axes, tokens), as each row would have had them alone. As a rule axes is 1.
    .pictures        Its distinct images, for `VLM.image_features`.
    .fill(x, features)            The embeddings x, with the images' features in their slots.
    .logit_positions (supervised,): the places of the tokens whose output predicts ...
    .targets         (supervised,): ... these ids. So the labels are shifted already.
    .counts          How many of those each row has. They lie row after row.
    .samples         Each row's sample.
    .to(device)      The pack with its tensors on a device.

Batch    One rank's part of a step.
    .packs           Its packs, of up to --pack-tokens each. There may be none.

Tree     All that a decoder's layer can learn of other tokens. It keeps a pack's rows apart, and in
         generation it is the KV cache. So one `forward` serves training and generation.
    .attend(layer, q, k, v)       Softmax attention, scaled by 1 / sqrt(size), over each token and
                     those before it in its row. From (tokens, heads, size) to the same. k and v
                     may have fewer heads. `layer` is the module that asks, and names its cache.
    .run(layer, *inputs)          `layer(*inputs, tree=tree)`, checkpointed or compiled if asked.

From common.py a script takes a few plain functions, which say what they do where they are called.
`common.Group(name=module, ...)` is an `nn.Module` that nests others, or parameters, as files do.

Two more things are handed to it:

Run      What a loop asks for its batches. It resumes, evaluates, saves and logs, and runs no step.
    .batches(model, optimizer, scaler)
                     Each step that is left, counted from 0, and its batch. The model is in training
                     mode. With --resume it first restores all three. It evaluates before the first
                     step, every --eval-every, and after the last, and then prints the scores.
    .end_step(batch, loss=, lr=, grad_norm=, ...)
                     Log these numbers and any others, and save if it is time. It ends the program
                     after Ctrl-C, and after several steps in a row that were not finite.
    .steps           The number of steps in the whole run.
    .prompter, .data.train        The prompter, and the samples to train on.
                     A recipe, which has its own batches, calls the three parts of `batches` itself.
                     recipes/dpo.py shows how.

Script   `Script(Options, Model, Prompter, load_model, token_losses, train)` has the six modes.
    load_model(opts)              The model, by the four steps under "loading" in `VLM`.
    token_losses(model, pack, temperature=1.0)
                     (supervised,): the loss of each of `pack.targets`. Evaluation, --labels and the
                     recipes call it too, and there `model.training` is false. Only GRPO gives a
                     temperature.
    train(opts, run)              The loop.
    .main(argv=None)              Run a command. Returns the folder that it wrote to.
    .load(folder, **options)      A function `ask(image, question)`, for a run or an export.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import torch
from PIL import Image
from torch import Tensor, nn

from vltune import options
from vltune.cli import Script
from vltune.data import coordinates, images
from vltune.data.samples import Sample, Turn, question, with_system
from vltune.errors import BadRow, fail
from vltune.files import read_mapping
from vltune.kernels import full_attention, rms_norm
from vltune.model import tuning, processors, prompting, quantizing, pretrained, sharding
from vltune.model import vocabulary
from vltune.model.devices import inference
from vltune.model.feature_cache import FeatureCache
from vltune.model.fusion import FusedMatmul, linear
from vltune.model.memory import Sizes
from vltune.model.pretrained import CLIP
from vltune.modes import evaluating, exporting
from vltune.modes.cards import Card
from vltune.modes.exporting import write_generation_config
from vltune.options import DTYPES, Amount, Count, Fraction, Whole
from vltune.options import ForAsking, ForScoring, ForTraining, Free, FromInit, Modes, Saved, listed
from vltune.run.protocol import Run
from vltune.run.weights import load_init_state
from vltune.scores.scoring import Evaluation, metric
from vltune.transfers import upload
from vltune.tree import answers
from vltune.tree.answers import Generation, Completion
from vltune.tree.generation import Scheduler
from vltune.tree.packing import SLOT, Batch, Pack, Picture, Row, once_per_batch
from vltune.tree.decoder_runner import DecoderRunner
from vltune.tree.trees import Tree

__all__ = [
    "Sample",
    "Row",
    "SLOT",
    "BadRow",
    "Pack",
    "Batch",
    "Tree",
    "Run",
    "Script",
    # For a model's layers. These are torch's sums, but faster.
    "full_attention",  # (q, k, v), in which all see all. Each is (images, patches, heads, size)
    "FusedMatmul",  # a module: `q, k, v = fused(x, q_proj, k_proj, v_proj)` as one matmul
    "linear",  # (layer, x, gelu=""): `layer(x)`, and then perhaps a GELU, "tanh" or "none" (exact)
    "rms_norm",  # (x, gain, eps), computed in fp32
    # The types of options, and tags to put around them, as in `Saved[Count]`.
    "Count",  # a whole number from 1 up
    "Whole",  # ... from 0 up
    "Amount",  # a number from 0 up
    "Fraction",  # ... from 0 to 1
    "Saved",  # it goes with the weights, and is the default of --init and of an export
    "FromInit",  # it comes with --init only
    "Free",  # it may change on --resume
    "ForTraining",  # it is refused in other modes
    "ForScoring",  # ... in all but train and eval
    "ForAsking",  # ... in all but ask
    "Modes",  # the same for other modes, as in `Annotated[int, Modes("train ask")]`
    "listed",  # (): the default of a list
    # Small things.
    "fail",  # `fail("the cause; the cure")` ends a command on a user's mistake, with no traceback
    "metric",  # a decorator: `def name(prediction, references) -> float` becomes --metrics name
    "question",  # (images, text): a Sample whose answer is still to be generated
    "upload",  # (tensor or list, device), without waiting for the device
    "inference",  # (opts): a context with the run's autocast, and without gradients
    "once_per_batch",  # a decorator for a prompter's method, whose equal calls then share a result
    "CLIP",  # the mean and std of OpenAI's CLIP, for `VLM.STATISTICS`
]

# ------------------------------------------------------------------------------------------ options


class Checkpoint(NamedTuple):
    """What the small files of --model say. They are fetched before any weights."""

    folder: Path
    config: Any  # transformers' config, with its `text_config` and `vision_config`
    processor: dict[str, Any]  # the settings of its image processor, as its JSON has them


@dataclass
class Options(options.Options):
    """Each field is a flag, and the remark at it is its --help, which lists all that there are.

    A script restates those that are its recipe, and may add its own. One that shapes the model's
    input should be `Saved`. None can change once the run has begun. Of the others it may read:

    mode, seed, device, dtype       The last is "bf16", "fp16" or "fp32".
    prompt, system, max_length      For an image without a question; for a row without a system
                                    turn; and the most tokens in a row.
    train_vision, train_projector, lora_vision        What trains besides the language model.
    lora_alpha, lora_dropout, vision_lr, projector_lr Each is None or 0 unless it is given.

    .is_training     Whether --mode is train, or check, which plans the same run.
    .frozen_tower    True unless the tower or its adapters train. `.frozen_projector` is alike.
    .checkpoints(patches=n)   Whether a tower has to recompute its activations for so many patches:
                     with --grad-checkpointing, or if they are more than the memory was planned for.
    """

    # These are no flags. A script sets them.
    family = ""  # as in train_FAMILY.py. A run opens only in a script of its family
    model_types: ClassVar[tuple[str, ...]] = ()  # of config.json. Any other --model is refused
    image_flags: ClassVar[tuple[str, ...]] = ()  # the options that set an image's size
    reads: ClassVar[tuple[str, ...]] = ()  # what else a row may hold, such as "objects" (boxes)

    def settle(self) -> None:
        """Fill in the defaults that depend on the checkpoint or on other options."""

    def settle_on(self, rows: Sequence[Sample]) -> None:
        """And those that depend on the data. load() and an export have no rows."""

    @property
    def model_folder(self) -> Path:
        return pretrained.model_folder(self.model, self.revision)

    @property
    def stored_config(self) -> dict[str, Any]:
        """The config.json of --model as it stands."""
        config = read_mapping(self.model_folder / "config.json")
        if self.model_types and config.get("model_type") not in self.model_types:
            self.refuse_model(" or ".join(self.model_types))
        return config

    def refuse_model(self, wanted: str) -> NoReturn:
        kind = read_mapping(self.model_folder / "config.json").get("model_type")
        fail(f"{self.model} is a {kind} model, not {wanted}; {pretrained.script_for(kind)}")

    @property
    def checkpoint(self) -> Checkpoint:
        """A script whose config transformers cannot read has its own."""
        folder, _ = self.model_folder, self.stored_config
        processor = pretrained.processor_settings(folder)
        if not processor:
            fail(f"{self.model} has no preprocessor_config.json; copy it from the release")
        return Checkpoint(folder, pretrained.read_config(folder), processor)

    def require(self, **choices: tuple[object, object]) -> None:
        """Refuse a checkpoint with other layers than the script's: name=(its value, ours)."""
        for name, (found, written) in choices.items():
            if found != written:
                fail(f"{self.model} has {name} {found}, and the script is written for {written}")


def image_sizes(rows: Sequence[Sample]) -> list[tuple[int, int]]:
    """For `settle_on`: the width and height, as stored, of up to 1,000 of the rows' images."""
    return images.some_sizes([path for sample in rows for path in sample.images], most=1000)


# -------------------------------------------------------------------------------- prompt and labels


class Grid(NamedTuple):
    """How a model cuts an image up. One that takes all images at one size has 1 x 1."""

    rows: int
    columns: int
    tokens: int  # its slots in a row


class Prompter(prompting.Prompter):
    """Turns samples into rows, in the loading processes. A script writes the first four methods.

    .opts, .config, .folder      The options, and the checkpoint's config and folder.
    .tokenizer       The checkpoint's, from transformers.
    .special         From the name of each added token to its id.
    .stops           The ids of `STOPS`.
    .box_scale       For a model that knows boxes: from an image's size to what it counts them in.
    """

    STOPS: tuple[str, ...]  # the tokens that end an answer
    # A regex for the tokens that mark roles and images. Typed by a user they stay text, and they
    # are dropped from answers.
    CONTROL: str
    AUGMENTATIONS: Sequence[Callable[[Image.Image], Image.Image]] = ()  # any turns the cache off
    BLENDS_ALPHA = True  # or a pixel that is half transparent keeps its own colour

    def grid(self, width: int, height: int) -> Grid:
        """What becomes of an image of this size."""
        raise NotImplementedError

    def pixels(self, image: Image.Image, grid: Grid) -> Tensor:
        """From an upright RGB image to uint8 of (..., 3, height, width), for `encode_images`."""
        raise NotImplementedError

    def row(self, sample: Sample, training: bool = False) -> Row:
        """The template and the label mask. `training` is to be passed on to `picture`."""
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        """Write what other software prompts with, by `save_processor`: for weights/ and exports."""
        raise NotImplementedError

    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        self.folder, self.config, _ = opts.checkpoint
        self.load_tokenizer()

    def encode(self, text: str) -> list[int]:
        """The ids of a user's text, in which control tokens stay text. It adds no start token."""
        return self.added.encode(text, self.encode_plain)

    def markup(self, text: str) -> list[int]:
        """The ids of the template's own text, in which control tokens count. Never for a user's."""
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def turns(self, sample: Sample) -> tuple[Turn, ...]:
        """A sample's turns, after --system if it has no system turn of its own."""
        return with_system(sample.turns, self.opts.system)

    @once_per_batch
    def picture(self, path: str, training: bool = False, **how: Any) -> Picture:
        """An image for a row: its cached features, or else its `pixels`.

        Its `.tokens` and its `.grid`, as (rows, columns), are what `grid` gave, which gets `how`.
        """
        key = self.cache.key(path, how)
        if cached := self.cache.picture(key):
            return cached

        image = images.open_image(path, self.BLENDS_ALPHA)
        for augment in self.AUGMENTATIONS if training else ():
            image = augment(image)
        grid = self.grid(*image.size, **how)
        return Picture(key, grid.tokens, self.pixels(image, grid), None, (grid.rows, grid.columns))

    def save_processor(self, folder: Path, template: str, **settings: Any) -> None:
        """The checkpoint's tokenizer and processor, with this Jinja chat template and --system.

        `settings` replace those of its image processor.
        """
        processors.copy_processor(self.folder, folder, self.tokenizer)
        processors.update_processor(folder, **settings)
        template = processors.with_default_system(template, self.opts.system)
        processors.write_template(folder, template)

    # An unusual model replaces some of the rest.

    def load_tokenizer(self) -> None:
        """Set `tokenizer`, `stops`, and `added`, which tells control tokens from the others."""
        self.tokenizer = vocabulary.load_tokenizer(self.folder, self.config.text_config.vocab_size)
        self.added = vocabulary.Added(vocabulary.special_tokens(self.tokenizer), self.CONTROL)
        self.special = self.tokenizer.get_added_vocab()
        if missing := [name for name in self.STOPS if name not in self.special]:
            cure = "copy it from the release"
            fail(f"the tokenizer of {self.opts.model} has no {missing[0]}; {cure}")
        self.stops = [self.special[name] for name in self.STOPS]

    def encode_plain(self, text: str) -> list[int]:
        """The ids of one piece of text. Replace it if the tokenizer puts a space before each."""
        as_text = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self.tokenizer.encode(text, **as_text)

    def shown(self, ids: list[int]) -> str:
        """Generated ids as the user gets them."""
        return self.decode(self.added.shown(ids)).strip()

    def reply(self, sample: Sample, ids: Generation, thought_tokens: int = 0) -> Completion:
        """The text after any thoughts, with whatever it locates in the image's own pixels."""
        text = self.shown(ids[thought_tokens:])
        reply = Completion.of(text.lstrip("\n") if thought_tokens else text, ids, thought_tokens)
        if self.box_scale:
            reply.found = coordinates.find(text, sample, self.box_scale, self.opts.answers_locate)
        return reply


# -------------------------------------------------------------------------------------------- model


class VLM(nn.Module):
    """A tower, a projector and a decoder. A script names the parts, and writes five methods.

    Its `__init__(self, opts)` calls this one, and then makes the modules. That happens on the meta
    device, so it may make no buffers. Each parameter is then filled from the checkpoint's tensor of
    the same name, and no tensor may be left over. Matrices are in --dtype, and vectors in fp32.
    Every pass runs under autocast. The capitals below may also be set in `__init__`.

    .opts, .config   The options, and the checkpoint's config.
    """

    TOWER: str  # the name of the tower's list of blocks, where --lora-vision puts adapters
    LAYERS: str  # that of the decoder's list of layers, which are adapted, quantised and sharded
    EMBEDDINGS: str  # that of the table of tokens
    HEAD = "lm_head"  # that of the layer that gives logits. It is tied if the config says so
    UNUSED = "$^"  # a regex, searched for in `current_name`s of stored tensors that may go unused
    STATISTICS = pretrained.HALVES  # the pixels' "mean" and "std", if the processor states none

    @staticmethod
    def part_of(name: str) -> str:
        """The part that a parameter belongs to: "vision", "projector" or "language".

        A name with ".lora_" in it is a "vision adapter" in the tower, and else an "adapter".
        """
        raise NotImplementedError

    def encode_images(self, images: list[Tensor]) -> list[Tensor]:
        """The tower: from each image's `pixels`, normalised, to what `project` takes of it."""
        raise NotImplementedError

    def project(self, features: Tensor) -> Tensor:
        """The projector: from several images' (tokens, any width) to (tokens, width)."""
        raise NotImplementedError

    def decoder(self, tree: Tree, x: Tensor, positions: Tensor) -> Tensor:
        """From embeddings to the head's input, both (tokens, width). Positions are (tokens, axes).

        It runs each layer by `tree.run`. Generation calls it with one new token for each row.
        """
        raise NotImplementedError

    def forward(self, pack: Pack, tree: Tree | None = None) -> Tensor:
        """Embed a pack, fill in its `image_features`, and give that to `run_decoder`."""
        raise NotImplementedError

    @staticmethod
    def current_name(name: str) -> str:
        """The model's name for a stored tensor. An export keeps the stored names, and all tensors.

        Name modules as transformers does in memory, so that stock peft can load an adapter.
        """
        return name

    def __init__(self, opts: Options) -> None:
        super().__init__()
        self.opts: Any = opts
        _, self.config, processor = opts.checkpoint
        usual = self.STATISTICS.items()
        self.statistics = {name: processor.get(f"image_{name}", own) for name, own in usual}
        self.cache = FeatureCache()  # a run puts its own here

    def image_features(self, pictures: list[Picture]) -> Tensor:
        """`encode_images` and `project`, as (all their tokens, width). What is frozen is cached."""
        opts = self.opts

        def encode(some: list[Picture]) -> list[Tensor]:
            moved = [upload(picture.pixels, opts.device) for picture in some]
            parts = self.encode_images([images.standardise(x, **self.statistics) for x in moved])
            joined = torch.cat(parts)
            features = self.project(joined) if opts.frozen_projector else joined
            counts = [len(part) * len(features) // len(joined) for part in parts]
            return list(features.to(DTYPES[opts.dtype]).split(counts))

        if opts.frozen_tower:
            features = torch.cat(self.cache.features(pictures, encode, opts.device))
        else:
            features = torch.cat(encode(pictures))
        return features if opts.frozen_projector else self.project(features)

    def run_decoder(self, pack: Pack, *inputs: Tensor, tree: Tree | None = None) -> Tensor:
        """`decoder(tree, *inputs)`, sharded or compiled if asked. By default on the pack's tree."""
        return self.runner.run(pack, *inputs, tree=tree)

    # -------------------------------------------------------------------------------------- loading
    # `load_model` calls `load` and `add_lora`, sets each `requires_grad`, and returns `ready()`.
    # --mode check does the same without weights, and so refuses what training would.

    @classmethod
    def load(cls, opts: Options) -> Self:
        """The checkpoint, in half precision or fewer bits."""
        pretrained.storage(opts)  # for what it refuses
        model = cls.skeleton(opts)
        if opts.mode != "check":
            model.load_weights(model.init_state)
        return model

    def add_lora(self, config: Any, within: str = "") -> None:
        """The adapter that --init brings, or a new one if the options ask for it.

        `config` is peft's, less its targets. `within` is a regex for fewer modules than `LAYERS`.
        """
        opts, targets = self.opts, []
        if opts.has_lora and self.LAYERS:
            names = opts.lora_targets or []
            targets.append(tuning.match_layers(self, within or self.LAYERS, names))
        if opts.lora_vision:
            targets.append(tuning.match_layers(self, self.TOWER, []))

        self.adapter = self.init_state.adapter
        if opts.is_training and targets and not self.adapter:
            self.adapter = config
            self.adapter.target_modules = "|".join(targets)
        if self.adapter:
            tuning.inject(self.adapter, self, opts)

    def ready(self) -> Self:
        """With what --init has learnt. That and all that trains is in fp32, and a run saves it."""
        opts = self.opts
        if opts.is_training:
            tuning.require_trainable(self, self.part_of, opts)
        if opts.mode == "check":
            return self

        if opts.shard:
            trainable = sharding.apply_fsdp(self, self.decoder_layers(), self.init_state, opts)
        else:
            trainable = tuning.restore(self, self.init_state)
        del self.init_state
        self.trainable = tuning.TrainableState(
            trainable, self.adapter, self.part_of, self.peft_name
        )
        decoder = partial(sharding.one_forward(type(self).decoder), self)
        self.runner = DecoderRunner(self, decoder, opts, self.is_recurrent, self.why_not_compiled)
        return self.eval()

    # ------------------------------------------------------------------------ for an unusual model
    # The modes call the rest. A plain model, such as SmolVLM, replaces none of it.

    QUANTISED = ""  # a regex for the modules that --quantize acts on, if they are not all `LAYERS`
    NESTED = False  # whether the scales of 4-bit weights are quantised in turn
    is_recurrent = False  # whether layers call `tree.recent` and `tree.delta_rule`
    why_not_compiled = ""  # why --compile cannot compile the layers
    loss_function: Callable[..., Tensor]  # the script's `token_losses`

    @classmethod
    def skeleton(cls, opts: Options) -> Self:
        """The model without weights."""
        with torch.device("meta"):
            return cls(opts)

    @cached_property
    def init_state(self) -> tuning.InitState:
        return self.load_init_state()

    def load_init_state(self) -> tuning.InitState:
        """What --init brings: `.tensors` by the model's names, and peft's config as `.adapter`."""
        return load_init_state(self.opts, self.current_name)

    def stored_tensors(self) -> dict[str, Tensor]:
        """Those of --model by the model's names, mapped from their files."""
        stored = pretrained.stored_tensors(self.opts)
        return {self.current_name(name): tensor for name, tensor in stored.items()}

    def is_tied(self, stored: dict[str, Tensor]) -> bool:
        return pretrained.is_tied(self.config, stored, self.EMBEDDINGS, self.HEAD)

    def tie(self, stored: dict[str, Tensor]) -> None:
        if self.is_tied(stored):
            self.get_submodule(self.HEAD).weight = self.get_submodule(self.EMBEDDINGS).weight

    def load_weights(self, init_state: tuning.InitState) -> None:
        """Fill the skeleton, strictly."""
        opts, stored = self.opts, self.stored_tensors()
        pretrained.stack_experts(stored, self)
        self.tie(stored)
        if opts.quantize:
            quantizing.replace_layers(
                self, self.QUANTISED or self.LAYERS, opts.quantize, self.NESTED
            )
        pretrained.load_weights(self, stored, opts, spare=self.UNUSED)
        tuning.untie(self, init_state, self.EMBEDDINGS, self.HEAD)  # if --init trained them apart

    def decoder_layers(self) -> Any:
        return self.get_submodule(self.LAYERS)

    def peft_name(self, name: str) -> str | None:
        """What stock peft calls a trained tensor, or None if it could not load it."""
        return name

    def train(self, mode: bool = True) -> Self:
        """A frozen tower stays without dropout, as its features are cached."""
        super().train(mode)
        for name, module in self.named_modules() if mode and self.opts.frozen_tower else ():
            if self.part_of(f"{name}.weight").startswith("vision"):
                module.training = False
        return self

    @classmethod
    def sizes(cls, prompter: Any) -> Sizes:
        """For the estimates of memory and time. The tower runs on a large image, on meta."""
        opts = prompter.opts.but(device="meta", fast=False)
        model = cls.skeleton(opts)
        model.tie({})

        grid = prompter.grid(8192, 8192)
        pixels = prompter.pixels(Image.new("RGB", (64, 64)), grid).to("meta", torch.float32)
        shapes = []
        first_block = next(model.get_submodule(cls.TOWER).children())
        first_block.register_forward_pre_hook(lambda _block, given: shapes.append(given[0].shape))
        with torch.no_grad():
            (features,) = model.encode_images([pixels])
            cached = model.project(features) if opts.frozen_projector else features
        patches = sum(shape[:-1].numel() for shape in shapes) / grid.tokens
        return Sizes.of(model, cls.part_of, grid.tokens, patches, cached.numel() // grid.tokens)

    def cache_settings(self) -> object:
        """What features may depend on, besides weights and code: the script's own options."""
        shared = {option.name for option in fields(Options)}
        own = [option.name for option in fields(self.opts) if option.name not in shared]
        return self.config, {name: getattr(self.opts, name) for name in own}

    def open_cache(self, prompter: Prompter) -> None:
        """Keep a frozen tower's features, under a name for all that they may depend on."""
        opts = self.opts
        if not opts.frozen_tower or prompter.AUGMENTATIONS:
            return
        parts = ["vision", "vision adapter"]
        if opts.frozen_projector:
            parts.append("projector")
        frozen = [own for name, own in self.named_parameters() if self.part_of(name) in parts]

        script = sys.modules[type(self).__module__]
        code = [inspect.getfile(own) for own in (script, getattr(script, "common", script))]
        prompter.cache.open(opts, frozen, code, self.statistics, self.cache_settings())

    def logits(self, hidden: Tensor) -> Tensor:
        return self.get_submodule(self.HEAD)(hidden)

    def token_inputs(self, ids: Tensor, positions: Tensor, _sample: Sample) -> Sequence[Tensor]:
        """What `decoder` takes for the newest token of each row. It gets one row's sample too."""
        return self.get_submodule(self.EMBEDDINGS)(ids), positions

    def generate(
        self, prompter: Prompter, packs: Iterable[Pack], rows: int
    ) -> Iterator[tuple[Sample, Generation]]:
        """The ids of about so many answers. As rows end, those of later packs join."""
        opts = prompter.opts
        scheduler = Scheduler(self.runner, packs, rows, opts, prompter.stops, prompter.reach)
        while scheduler.unfinished():
            for pack, tree in scheduler.prefills():  # read new prompts into the KV cache
                scheduler.add_prefill(tree, self(pack, tree))
            logits = self.logits(scheduler.hidden)  # (rows, vocabulary)
            yield from scheduler.append_tokens(
                logits, answers.pick_tokens(logits, scheduler.answers, opts)
            )
            if scheduler.running:
                scheduler.decode_step(
                    *self.token_inputs(
                        scheduler.ids, scheduler.positions, scheduler.running[0].sample
                    )
                )

    def answer(
        self, prompter: Prompter, packs: Iterable[Pack], rows: int
    ) -> Iterator[tuple[Sample, Completion]]:
        """The same as text."""
        with inference(prompter.opts):
            for sample, ids in self.generate(prompter, packs, rows):
                yield sample, prompter.reply(sample, ids)

    def ask(self, prompter: Any) -> str | None:
        """What --mode ask prints, if that is not the answer to --prompt."""
        return None

    def token_losses(self, pack: Any, *temperature: float) -> Tensor:
        return self.loss_function(self, pack, *temperature)

    def evaluate(
        self, prompter: Any, samples: list[Sample], prepare: Any = None, losses: Any = None
    ) -> Evaluation:
        """Each row's loss and answer, and `.scores` to add to. A recipe has its own two ways."""
        self.eval()
        batches = prompter.eval_batches(list(map(prompter.to_score, samples)), prepare)
        return evaluating.evaluate(
            batches, len(samples), prompter, self, losses or self.token_losses
        )

    def merger(self) -> exporting.LoraMerger:
        """What --init has learnt, ready to be merged into stored tensors."""
        quantised = quantizing.linear_layers(self, self.QUANTISED or self.LAYERS)
        return exporting.LoraMerger(self.init_state, self.opts, quantised, self.NESTED)

    def places(self, name: str, _tensor: Tensor) -> dict[str, Any]:
        """The model's names for the rows of a stored tensor, which may be several fused."""
        return {self.current_name(name): slice(None)}

    def write_merged(
        self, folder: Path, merger: exporting.LoraMerger, added: dict[str, Tensor]
    ) -> None:
        """Copy the checkpoint with the training merged in, and with `added` in place of its own."""
        tied = (self.EMBEDDINGS, self.HEAD) if self.is_tied(self.stored_tensors()) else None
        exporting.write_merged(folder, merger, self.places, added, tied)

    def export(self, prompter: Any, folder: Path) -> Card:
        """On a skeleton: write all of an export but its model card, and return what that says."""
        self.write_merged(folder, self.merger(), added={})
        prompter.save(folder)
        write_generation_config(folder, prompter.stops)
        return Card(is_served=True)
