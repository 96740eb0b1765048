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
    .prompt_length   Set it to where the last answer begins. Generation goes on from there.
    .positions       (axes, tokens), if the positions are not just 0, 1, 2, ...
    .two_way         So many tokens at its start all see each other. The others see only backwards.
    .checked(max_length)          The row. One that is too long, or has no loss, raises `BadRow`,
                     and is then skipped and listed. A script may raise `BadRow("why")` too.

Pack     One forward pass: several rows as one sequence, with no padding and no batch axis. A start
         that rows share, such as an image, is there only once.
    .ids             (tokens,), negative in the images' slots.
    .positions       (axes, tokens), as each row would have had them alone. As a rule axes is 1.
    .pictures        Its distinct images, for `VLM.image_features`.
    .fill(x, features)            The embeddings x, with the images' features in their slots.
    .sources         (supervised,): the places of the tokens whose output predicts ...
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
"""

import inspect
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor, nn

from vltune import cli, options
from vltune.data import images
from vltune.data.samples import Sample, Turn, with_system
from vltune.errors import BadRow, fail
from vltune.files import read_mapping
from vltune.kernels import full_attention, linear, rms_norm
from vltune.model import adapters, devices, memory, processors, prompting, quantizing, release
from vltune.model import sharding, tuning, vocabulary
from vltune.model.feature_cache import FeatureCache
from vltune.modes import cards, evaluating, exporting, merging
from vltune.transfers import upload
from vltune.options import DTYPES, Amount, Count, Fraction
from vltune.ranks import say
from vltune.run import protocol, recalling, weights
from vltune.scores.scoring import Evaluation, metric
from vltune.tree import answers, packing
from vltune.tree.answers import Reply
from vltune.tree.generation import Tips
from vltune.tree.packing import SLOT, Batch, Pack, Picture, Row
from vltune.tree.passes import Passes
from vltune.tree.trees import Tree

__all__ = [
    "Sample",
    "Row",
    "SLOT",
    "BadRow",
    "Pack",
    "Batch",
    "Tree",
    "full_attention",  # (q, k, v), in which all see all. Each is (images, patches, heads, size)
    "linear",  # (layer, x, gelu=""): `layer(x)`, and then perhaps a GELU, "tanh" or "none" (exact)
    "rms_norm",  # (x, gain, eps), computed in fp32. These three are torch's sums, but faster
    "Count",  # the type of an option that is a whole number from 1 up
    "Amount",  # ... a number from 0 up
    "Fraction",  # ... a number from 0 to 1
    "fail",  # `fail("the cause; the cure")` ends a command on a user's mistake, with no traceback
    "metric",  # a decorator: `def name(prediction, references) -> float` becomes --metrics name
]

# ------------------------------------------------------------------------------------------ options


class Checkpoint(NamedTuple):
    """What the small files of --model say. They are fetched before any weights."""

    folder: Path
    config: Any  # transformers' config, with its `text_config` and `vision_config`
    processor: dict[str, Any]  # the settings of its image processor, as its JSON has them


@dataclass
class Options(options.Options):
    """Each field is a flag, and the remark after it is its --help, which lists all that there are.

    A script restates those that are its recipe, and may add its own. Of the others it may read:
    `mode`, `seed`, `system`, `device`, `dtype` ("bf16", "fp16" or "fp32"), `train_vision`,
    `train_projector`, `lora_vision`, `lora_dropout`, and `frozen_tower`, which is true unless the
    tower or its adapters train. None can change once the run has begun.

    .checkpoints(patches=n)   Whether a tower has to recompute its activations for so many patches:
                     with --grad-checkpointing, or if they are more than the memory was planned for.
    """

    prompt: str = "Describe this image."  # for an image without a question; by default the data's
    max_length: Count = 8192  # longer rows are skipped
    train_vision: bool = False  # unfreeze the tower
    train_projector: bool = False  # unfreeze what is between tower and language model
    lora_vision: bool = False  # put adapters on the tower too
    lora_alpha: Amount | None = None  # adapters are scaled by alpha / rank; by default 2 x rank
    lora_dropout: Fraction = 0.0  # on the adapters' input
    lora_targets: list[str] | None = None  # layer names; by default all the decoder's projections
    quantize: Literal["4bit", "8bit"] | None = None  # QLoRA: the frozen language model's bits
    epochs: Count | None = None  # passes over the data; by default several for a small set
    max_steps: Count | None = None  # or this many steps, cycling the data
    grad_accum: Count = 1  # multiplies the rows in a step; its packs are what accumulates
    vision_lr: Amount | None = None  # by default --lr
    projector_lr: Amount | None = None  # by default --lr

    # These are no flags. A script sets them.
    family = ""  # as in train_FAMILY.py. A run opens only in a script of its family
    model_types: ClassVar[tuple[str, ...]] = ()  # of config.json. Any other --model is refused
    image_flags: ClassVar[tuple[str, ...]] = ()  # the options that set an image's size
    exported: ClassVar[tuple[str, ...]] = ()  # any others of its own that go with the weights

    recalled = ("model", "revision", "quantize", "tune", "train_vision", "train_projector")

    def settle(self) -> None:
        """Extend this to fill in defaults that depend on the checkpoint or on other options."""
        recalling.recall_export(self)

    def settle_on(self, rows: Sequence[Sample]) -> None:
        """And this for those that depend on the data. load() and an export have no rows."""

    @property
    def checkpoint(self) -> Checkpoint:
        return open_checkpoint(self.model, self.revision, self.model_types)

    def require(self, **choices: tuple[object, object]) -> None:
        """Refuse a checkpoint with other layers than the script's: name=(its value, ours)."""
        for name, (found, written) in choices.items():
            if found != written:
                fail(f"{self.model} has {name} {found}, and the script is written for {written}")

    @property
    def travelling(self) -> tuple[str, ...]:
        """All options that are saved with the weights, and are an export's defaults."""
        return ("prompt", "system", "max_length", *self.image_flags, *super().travelling)


def open_checkpoint(name: str, revision: str | None, model_types: tuple[str, ...]) -> Checkpoint:
    folder = release.model_folder(name, revision)
    kind = read_mapping(folder / "config.json").get("model_type")
    if kind not in model_types:
        fail(f"{name} is a {kind} model, not {' or '.join(model_types)}; use its family's script")
    processor = release.processor_settings(folder)
    if not processor:
        fail(f"{name} has no preprocessor_config.json; copy it from the release")
    return Checkpoint(folder, release.read_config(folder), processor)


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

    .opts, .config   The options, and the checkpoint's config.
    .tokenizer       The checkpoint's, from transformers.
    .stops           The ids of `STOPS`.
    """

    STOPS: tuple[str, ...]  # the tokens that end an answer
    CONTROL: str  # a regex for the tokens that mark roles and images. Typed by a user they are text
    AUGMENTATIONS: Sequence[Callable[[Image.Image], Image.Image]] = ()  # any turns the cache off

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
        self.tokenizer = vocabulary.load_tokenizer(self.folder, self.config.text_config.vocab_size)
        self.added = vocabulary.Added(vocabulary.special_tokens(self.tokenizer), self.CONTROL)
        self.special = self.tokenizer.get_added_vocab()
        if missing := [name for name in self.STOPS if name not in self.special]:
            fail(f"the tokenizer of {opts.model} has no {missing[0]}; copy it from the release")
        self.stops = [self.special[name] for name in self.STOPS]

    def encode(self, text: str) -> list[int]:
        """The ids of a user's text, in which control tokens stay text. It adds no start token."""
        as_text = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self.added.encode(text, partial(self.tokenizer.encode, **as_text))

    def markup(self, text: str) -> list[int]:
        """The ids of the template's own text, in which control tokens count. Never for a user's."""
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def turns(self, sample: Sample) -> tuple[Turn, ...]:
        """A sample's turns, after --system if it has no system turn of its own."""
        return with_system(sample.turns, self.opts.system)

    @packing.once_per_batch
    def picture(self, path: str, training: bool = False) -> Picture:
        """An image for a row: its cached features, or else its `pixels`.

        Its `.tokens` and its `.grid`, as (rows, columns), are what `grid` gave.
        """
        key = self.cache.key(path)
        if cached := self.cache.picture(key):
            return cached

        image = images.open_image(path)
        for augment in self.AUGMENTATIONS if training else ():
            image = augment(image)
        grid = self.grid(*image.size)
        return Picture(key, grid.tokens, self.pixels(image, grid), None, (grid.rows, grid.columns))

    def save_processor(self, folder: Path, template: str, **settings: Any) -> None:
        """The checkpoint's tokenizer and processor, with this Jinja chat template and --system.

        `settings` replace those of its image processor.
        """
        processors.copy_processor(self.folder, folder, self.tokenizer)
        processors.update_processor(folder, **settings)
        template = processors.with_default_system(template, self.opts.system)
        processors.write_template(folder, template)


# -------------------------------------------------------------------------------------------- model


class VLM(nn.Module):
    """A tower, a projector and a decoder. A script names the parts, and writes five methods.

    Its `__init__(self, opts)` calls this one, and then makes the modules. That happens on the meta
    device, so it may make no buffers. Each parameter is then filled from the checkpoint's tensor of
    the same name, and no tensor may be left over. Matrices are in --dtype, and vectors in fp32.
    Every pass runs under autocast.

    .opts, .config   The options, and the checkpoint's config.
    """

    TOWER: str  # the name of the tower's list of blocks, where --lora-vision puts adapters
    LAYERS: str  # that of the decoder's list of layers, which are adapted, quantised and sharded
    EMBEDDINGS: str  # that of the table of tokens
    HEAD = "lm_head"  # that of the layer that gives logits. It is tied if the config says so
    UNUSED = "$^"  # a regex for stored tensors that no parameter takes

    @staticmethod
    def part_of(name: str) -> str:
        """The part that a parameter belongs to: "vision", "projector" or "language".

        A name with ".lora_" in it is a "vision adapter" in the tower, and else an "adapter".
        """
        raise NotImplementedError

    def encode_images(self, images: list[Tensor]) -> list[Tensor]:
        """The tower: from each image's `pixels`, normalised, to its (tokens, tower's width)."""
        raise NotImplementedError

    def project(self, features: Tensor) -> Tensor:
        """The projector: from (tokens, tower's width) to (tokens, width)."""
        raise NotImplementedError

    def decoder(self, tree: Tree, x: Tensor, positions: Tensor) -> Tensor:
        """From embeddings to the head's input, both (tokens, width). Positions are (tokens, axes).

        It runs each layer by `tree.run`. Generation calls it with one new token for each row.
        """
        raise NotImplementedError

    def forward(self, pack: Pack, tree: Tree | None = None) -> Tensor:
        """Embed a pack, fill in its `image_features`, and give that to `run_decoder`."""
        raise NotImplementedError

    def __init__(self, opts: Options) -> None:
        super().__init__()
        self.opts: Any = opts
        self.config = opts.checkpoint.config
        self.statistics = release.pixel_statistics(opts.checkpoint.folder)
        self.cache = FeatureCache()  # a run puts its own here

    def image_features(self, pictures: list[Picture]) -> Tensor:
        """`encode_images` and `project`, as (all their tokens, width). What is frozen is cached."""
        opts = self.opts

        def encode(pixels: list[Any]) -> list[Tensor]:
            moved = [upload(own, opts.device) for own in pixels]
            parts = self.encode_images([images.standardise(x, **self.statistics) for x in moved])
            if not opts.train_projector:
                parts = [self.project(part) for part in parts]
            return [part.to(DTYPES[opts.dtype]) for part in parts]

        if opts.frozen_tower:
            features = torch.cat(self.cache.features(pictures, encode, opts.device))
        else:
            features = torch.cat(encode([picture.pixels for picture in pictures]))
        return self.project(features) if opts.train_projector else features

    def run_decoder(self, pack: Pack, *inputs: Tensor, tree: Tree | None = None) -> Tensor:
        """`decoder(tree, *inputs)`, sharded or compiled if asked. By default on the pack's tree."""
        return self.passes.run(pack, *inputs, tree=tree)

    @classmethod
    def load(cls, opts: Options, lora: Any, trains: dict[str, bool]) -> Self:
        """The checkpoint on the device, quantised or sharded if asked, with what --init has learnt.

        `lora` is peft's config for a new adapter, less its targets. `trains` says of each part
        whether it trains. All that does is kept in fp32, and is what a run saves.
        """
        learnt = weights.read_run(opts)
        is_training = opts.mode == "train"

        model, stored = cls.skeleton(opts), release.stored_tensors(opts)
        if release.is_tied(model.config, stored, cls.EMBEDDINGS, cls.HEAD):
            model.get_submodule(cls.HEAD).weight = model.get_submodule(cls.EMBEDDINGS).weight
        if opts.quantize:
            quantizing.replace_layers(model, cls.LAYERS, opts.quantize)
        release.fill(model, stored, opts, spare=cls.UNUSED)
        adapters.untie(model, learnt, cls.EMBEDDINGS, cls.HEAD)  # only if --init trained them apart

        # The adapter that --init brings, or a new one.
        adapter, targets = learnt.adapter, []
        if opts.tune == "lora":
            targets.append(adapters.match_layers(model, cls.LAYERS, opts.lora_targets or []))
        if opts.lora_vision:
            targets.append(adapters.match_layers(model, cls.TOWER, []))
        if is_training and targets and not adapter:
            adapter = lora
            adapter.target_modules = "|".join(targets)
        if adapter:
            adapters.inject(adapter, model, opts)

        for name, parameter in model.named_parameters():
            parameter.requires_grad_(is_training and trains[cls.part_of(name)])
        if opts.shard:
            layers: Any = model.get_submodule(cls.LAYERS)
            tuned = sharding.spread(model, layers, learnt, opts)
        else:
            tuned = tuning.restore(model, learnt)
        model.tuned = tuning.Tuned(tuned, adapter, cls.part_of)
        model.passes = Passes(model, partial(sharding.one_forward(cls.decoder), model), opts)
        return model.eval()

    # A script calls none of the rest. The modes do.

    tuned: tuning.Tuned
    passes: Passes

    @classmethod
    def skeleton(cls, opts: Options) -> Self:
        with torch.device("meta"):
            return cls(opts)

    @classmethod
    def sizes(cls, prompter: Prompter) -> memory.Sizes:
        """For the estimates of memory and time. The tower runs on a large image, on meta."""
        model = cls.skeleton(prompter.opts)
        if release.is_tied(model.config, {}, cls.EMBEDDINGS, cls.HEAD):
            model.get_submodule(cls.HEAD).weight = model.get_submodule(cls.EMBEDDINGS).weight

        grid = prompter.grid(8192, 8192)
        pixels = prompter.pixels(Image.new("RGB", (64, 64)), grid).to("meta", torch.float32)
        shapes = []
        first_block = next(model.get_submodule(cls.TOWER).children())
        first_block.register_forward_pre_hook(lambda _block, given: shapes.append(given[0].shape))
        with torch.no_grad():
            (features,) = model.encode_images([pixels])
            cached = features if prompter.opts.train_projector else model.project(features)
        patches = sum(shape[:-1].numel() for shape in shapes) / grid.tokens
        return memory.Sizes.of(model, cls.part_of, grid.tokens, patches, cached.shape[-1])

    def open_cache(self, prompter: Prompter) -> None:
        """Keep a frozen tower's features, under a name for all that they may depend on."""
        opts = self.opts
        if not opts.frozen_tower or prompter.AUGMENTATIONS:
            return
        parts = ["vision", "vision adapter"]
        if not opts.train_projector:
            parts.append("projector")
        frozen = [own for name, own in self.named_parameters() if self.part_of(name) in parts]

        script = sys.modules[type(self).__module__]
        code = [inspect.getfile(own) for own in (script, getattr(script, "common", script))]
        settings = {name: getattr(opts, name) for name in own_options(script.Options)}
        prompter.cache.open(opts, frozen, code, self.config.to_dict(), self.statistics, settings)

    def answer(
        self, prompter: Prompter, packs: Iterable[Pack], rows: int
    ) -> Iterator[tuple[Sample, Reply]]:
        """Each round adds a token to every unfinished row. As rows end, later ones join."""
        opts = prompter.opts
        embed, head = self.get_submodule(self.EMBEDDINGS), self.get_submodule(self.HEAD)
        with devices.inference(opts):
            tips = Tips(self.passes, packs, rows, opts, prompter.stops)
            while tips.unfinished():
                for pack, tree in tips.arrivals():  # read new prompts into the KV cache
                    tips.join(tree, self(pack, tree))
                logits = head(tips.hidden)  # (rows, vocabulary)
                tokens = answers.pick_tokens(logits, tips.answers, opts)
                for sample, ids in tips.grow(logits, tokens):
                    text = prompter.decode(prompter.added.shown(ids)).strip()
                    yield sample, prompter.reply(sample, text, ids)
                if tips.seated:
                    tips.advance(embed(tips.ids), tips.positions)

    @classmethod
    def export(cls, opts: Options, prompter: Prompter) -> None:
        """Write the checkpoint again with the training merged in, and the run's settings."""
        quantised = quantizing.linear_layers(cls.skeleton(opts), cls.LAYERS)
        trained = merging.Trained(weights.read_run(opts), opts, quantised)
        ends = cls.EMBEDDINGS, cls.HEAD
        is_tied = release.is_tied(prompter.config, release.stored_tensors(opts), *ends)
        with exporting.staged(opts.out) as folder:
            merging.write_merged(opts, folder, trained, tied=ends if is_tied else None)
            prompter.save(folder)
            exporting.write_generation_config(folder, prompter.stops)
            cards.write_card(folder, opts, serving=cards.serving_commands(folder, opts))


@cache
def own_options(cls: type[Options]) -> list[str]:
    """Those of a script's options that no other has, and so may shape its images."""
    usual = {option.name for option in fields(Options)} | {"warmup", "weight_decay", "grad_clip"}
    return [option.name for option in fields(cls) if option.name not in usual]


# ----------------------------------------------------------------------------------------- training


class Run:
    """What a loop asks for its batches. It resumes, evaluates, saves and logs, and runs no step.

    .steps           The number of steps in the whole run.
    """

    def __init__(self, script: "Script", run: protocol.Run) -> None:
        self.script = script
        self.run = run
        self.steps = run.steps
        self.bad_steps = 0

    def batches(self, model: VLM, optimizer: Any, scaler: Any) -> Iterator[tuple[int, Batch]]:
        """Each step that is left, counted from 0, and its batch. The model is in training mode.

        With --resume it first restores weights, optimiser and scaler. It evaluates before the first
        step, every --eval-every, and after the last, and then prints the scores.
        """
        run, prompter = self.run, self.run.prompter
        run.plan_cache(model.tuned)
        self.script.open_cache(model, prompter)
        run.start(model.tuned, optimizer, scaler, bound(model, prompter).image_features)
        self.validate(model)
        for step, batch in run.batches(prompter.batch):
            if not model.training:
                model.train()
            yield step, batch
            self.validate(model)
        run.finish()

    def end_step(self, batch: Batch, loss: float, grad_norm: float, **values: Any) -> None:
        """Log these numbers and any others, and save if it is time. Each step ends with this.

        It ends the program after Ctrl-C, and after several steps in a row that were not finite.
        """
        self.bad_steps = 0 if math.isfinite(loss + grad_norm) else self.bad_steps + 1
        if self.bad_steps:
            say(f"step {self.run.step + 1} skipped: its loss or gradient is not finite")

        is_empty = loss == 0 and grad_norm == 0  # no rank had a usable row
        self.run.end_step(batch, loss=None if is_empty else loss, **values, grad_norm=grad_norm)
        if self.bad_steps == (20 if self.run.opts.dtype == "fp16" else 5):  # fp16 seeks its scale
            fail(
                f"{self.bad_steps} steps in a row were not finite; lower --lr, or try bf16 or fp32"
            )

    def validate(self, model: VLM) -> None:
        for samples in self.run.to_evaluate():
            self.run.record(self.script.evaluate(model, self.run.prompter, samples))


class Script(cli.Script):
    """The six modes and load(), from what a script has written.

    load_model(opts)             Calls `Model.load`.
    token_losses(model, pack, temperature=1.0)
                                 (supervised,): the loss of each of `pack.targets`. Evaluation,
                                 --labels and the recipes call it too, and there `model.training` is
                                 false. Only GRPO gives a temperature.
    train(opts, run)             The loop.

    .main(argv=None)             Run a command. Returns the folder that it wrote to.
    .load(folder, **options)     A function `ask(image, question)`, for a run or an export.
    """

    def __init__(
        self,
        options: type[Options],
        model: type[VLM],
        prompter: type[Prompter],
        load_model: Callable[[Any], VLM],
        token_losses: Callable[..., Tensor],
        train: Callable[[Any, Run], None],
    ) -> None:
        def loaded(opts: Options) -> tuple[VLM, tuning.Tuned]:
            own = load_model(opts)
            return own, own.tuned

        def losses(own: VLM, prompter: Prompter, *given: Any) -> Tensor:
            return token_losses(bound(own, prompter), *given)

        def evaluate(own: VLM, prompter: Prompter, samples: list[Sample]) -> Evaluation:
            answer = partial(own.eval().answer, prompter)
            return evaluating.evaluate(samples, prompter, partial(losses, own, prompter), answer)

        smaller = " or ".join([*map(cli.options.flag, options.image_flags), "--pack-tokens"])
        super().__init__(
            Options=options,
            Prompter=prompter,
            sizes=lambda opts: model.sizes(prompter(opts)),
            load_model=loaded,
            open_cache=model.open_cache,
            image_features=lambda own, prompter, some: bound(own, prompter).image_features(some),
            token_losses=losses,
            answer=lambda own, prompter, *given: bound(own, prompter).answer(prompter, *given),
            evaluate=evaluate,
            train=lambda opts, _prompter, run: train(opts, Run(self, run)),
            export=model.export,
            description=sys.modules[options.__module__].__doc__,
            less_memory=f"--grad-checkpointing, --quantize 4bit, or a lower {smaller}",
        )


def bound(model: VLM, prompter: prompting.Prompter) -> VLM:
    """The model, writing to the cache that the prompter reads."""
    model.cache = prompter.cache
    return model
