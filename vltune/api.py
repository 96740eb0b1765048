"""What a training script uses of vltune/, explained on one page.

A script defines the options, the model's layers, the prompt, the loss and the training loop.
This library reads data, packs it into batches, loads and saves weights, generates and scores.
A script also uses `ranks`, whose all-reduces do nothing in a single process, and common.py.

THE DATA, in the order in which a script meets it

Sample   One chat, whatever file it came from: one row of the data.
    .index           Its number, which is unique among the samples of one evaluation.
    .images          The paths of its images. Each has an <image> marker in a user turn. A marker
                     that the data did not place stands at the start, followed by a newline.
    .turns           (role, content, supervised) for each turn: an optional "system" turn, and then
                     "user" and "assistant" in turn. An answer that is yet to be generated is empty.
    .columns         A dict of the columns that the chat ignores, such as a head's label, or None.

Picture  One image, as `Prompter.picture` returns it.
    .tokens, .grid   How many tokens it becomes, and its (rows, columns) of tiles or of tokens.
    .pixels, .features   One of them is None: an image comes as features if those are cached.
    .key, .source    The first is equal for equal pixels, and the second for the same image file.

Row      One chat as token ids. `Prompter.row` builds it, starting from `Row(sample)`.
    .add(ids, supervised=False)   Append ids. The loss is taken on the supervised ones.
    .pictures        Its images. Their features replace, in order, the ids that are `SLOT`.
    .add_picture(picture)         Append one image and all its slots.
    .ids, .labels    The ids so far, and their labels, which are -100 where there is no loss.
    .prompt_length   Set it to where the last answer begins. Generation continues from there.
    .opening         Ids that follow the prompt only in generation, such as those of "<think>".
    .positions       (axes, tokens), if the position ids are not just 0, 1, 2, ...
    .prefix_lm_length   So many tokens at its start attend to each other in both directions.
    .kind            A row is packed only with rows of an equal kind.
    .least_shared    Rows share the text after their images only if it has so many tokens.
    .checked(max_length)   Returns the row. One that is too long or has no loss raises `BadRow`,
                     and is skipped and listed. A script may raise `BadRow("the reason")` too.

Pack     One forward pass: several rows as one sequence, with no padding and no batch axis.
         A prefix that rows share, such as an image, is there only once, so a pack is a tree.
    .ids             (tokens,), negative in the image slots.
    .positions       (axes, tokens), as each row would have had them alone. Usually axes is 1.
    .pictures        Its distinct images, for `VLM.image_features`.
    .fill(x, features)   The embeddings x, with the image features in their slots.
    .logit_positions (supervised,): the indices of the tokens whose outputs predict ...
    .targets         (supervised,): ... these ids. So the labels are already shifted.
    .counts          A list of how many of those belong to each row. The rows are in order, so a
                     row's first logit position is the token just before its first answer.
    .samples         Each row's sample.
    .to(device)      The pack with its tensors on a device.

Batch    One rank's part of an optimizer step.
    .packs           Its packs, of up to --pack-tokens each. There may be none.
    .rows            The rows in those packs.
    .prompts         Outside training: packs of the prompts alone, also of unanswered questions.

Tree     What a decoder layer is given in place of an attention mask. In generation it is the KV
         cache, so one `forward` serves both training and generation.
    .attend(layer, q, k, v)   Causal attention within each row, scaled by 1 / sqrt(head_dim).
                     All are (tokens, heads, head_dim), and k and v may have fewer heads.
                     `layer` is the calling module, which identifies its KV cache.
    .run(layer, *inputs)      `layer(*inputs, tree=tree)`, perhaps checkpointed or compiled.
    .recent, .delta_rule      A causal convolution's inputs and Gated DeltaNet, for Qwen3.5.
    .mask(), .notes  The whole attention mask, and a dict that lasts from a prompt to its answer.

THE RUN, in the order of a script's `main` and `train`

parse_options(Options, argv)   The options, from the flags, --config, --init and the defaults.
command(opts)        A context that chooses the device and dtype, joins the other ranks, calls
                     `Options.resolve_defaults` and locks --out. A user's mistake inside it ends
                     with a short message, and any other error keeps its traceback.
read_data(opts, prompter)      Returns `Data`, whose `.train` and `.val.samples` are lists of
                     samples. It also fills in the defaults that depend on them, such as --epochs.
plan_memory(opts, Model, prompter)   On a GPU, chooses --pack-tokens and --grad-checkpointing.

Run(opts, data, model, prompter, optimizer, scaler, evaluate)
         The run folder. With --resume, it restores the weights, the optimizer and the scaler.
    .step, .steps    The number of optimizer steps that are done, and that of the whole run. After
                     the update, `.step` is one more than the loop's `step`.
    .cache_features()   Encode the images that are read more than once, if the encoder is frozen.
    .batches()       Yields each remaining step, counted from 0, and its `Batch`. It puts the model
                     in training mode, and fails after several non-finite steps in a row.
    .log(step, loss=, lr=, grad_norm=, ...)   Log these numbers and any others.
    .is_due(period)  True after every `period` steps, unless that is 0, and after the last step.
    .save()          Write the weights and a checkpoint.
    .evaluate()      Save, then score the validation set with the script's `evaluate`, log the
                     scores, and apply --best. It may be called after any step.
    .evaluate(loss_only=True)   Only log the validation loss, perhaps of a sample of the rows.
    .val_loss_every  The period for that call which gives a short run a validation curve, or 0.
    .should_stop()   True after Ctrl-C or SIGTERM, or when --patience has run out.
    .report()        The last evaluation, the control with shuffled images, and the verdict. If the
                     script never calls `.evaluate()`, this evaluates nothing either.
    .logger.write(step, name=value)   Add a line of your own to log.jsonl.
    .first_epoch, .computed_once      For a recipe; recipes/dpo.py shows them.

evaluate(model, prompter, samples, token_losses)
         Returns an `Evaluation`: each sample's loss and generated answer as `.results`, and an
         empty dict `.scores`. A script may add its own there, or for single rows with
         `.add_row_scores({sample.index: {name: value}})`. Each rank gives those of its own
         rows, and the mean is over all ranks. Higher counts as better, unless the name ends in
         _loss, _mse, _rmse or _mae. The model is in eval mode.

Script(Options, Model, Prompter, load_model, token_losses, evaluate)
         The parts of a script that the other modes and the recipes call.
    .run_mode(opts)  Run --mode check, eval, predict, ask or export.
    .load(folder, **options)   Loads a run or an export. The result is callable, as in
                     `ask(image, question)`, and has the attributes `.model` and `.prompter`.
    load_model(opts)           Returns the model; see "loading" in `VLM`.
    token_losses(model, pack, temperature=1.0)   (supervised,): the loss of each of `pack.targets`.
                     Evaluation, --labels and the recipes call it too, with `model.training` false.
         An unusual model also gives any of these three by keyword.
    model_sizes(model, prompter)      `Sizes` for the memory estimate, from a model on meta.
    export(model, prompter, folder)   Writes the export with modes/exporting.py; returns a `Card`.
    ask(model, prompter)              What --mode ask prints, or None for the usual answer.
"""

import hashlib
import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, Self

import torch
from PIL import Image
from torch import Tensor, nn

from vltune import options
from vltune.cli import Script, command, parse_options
from vltune.data import images
from vltune.data.samples import Sample, Turn, question, with_system
from vltune.errors import BadRow, fail
from vltune.files import read_mapping
from vltune.kernels import full_attention, rms_norm
from vltune.model import added, pretrained, processors, prompting, tuning
from vltune.model import vocabulary
from vltune.model.cache_key import open_cache
from vltune.model.devices import inference
from vltune.model.feature_cache import FeatureCache
from vltune.model.fusion import FusedMatmul, linear
from vltune.model.pretrained import CLIP
from vltune.modes.evaluating import answer, evaluate
from vltune.options import DTYPES, Fraction, NonNegativeFloat, NonNegativeInt, PositiveInt
from vltune.options import ForAsking, ForScoring, ForTraining, Free, FromInit, Modes, Saved, listed
from vltune.run.defaults import has_documents
from vltune.run.preparing import plan_memory, read_data
from vltune.run.protocol import Run
from vltune.run.validation import Data
from vltune.scores.scoring import Evaluation, metric
from vltune.transfers import upload
from vltune.tree import answers
from vltune.tree.answers import Completion, Generation
from vltune.tree.decoder_runner import DecoderRunner
from vltune.tree.generation import Scheduler
from vltune.tree.packing import SLOT, Batch, Pack, Picture, Row, once_per_batch
from vltune.tree.trees import Tree

if TYPE_CHECKING:
    from vltune.model.sizes import Sizes, model_sizes

# fmt: off
__all__ = [
    # Explained above.
    "Sample", "Picture", "Row", "SLOT", "BadRow", "Pack", "Batch", "Tree", "parse_options",
    "command", "read_data", "Data", "plan_memory", "Run", "evaluate", "Evaluation", "Script",
    "model_sizes", "Sizes",

    # Defined below.
    "Options", "Checkpoint", "image_sizes", "load_init_state", "Grid", "Prompter", "VLM",

    # For a model's layers. Each computes what plain torch would, but faster.
    "FusedMatmul",  # a module without weights: `q, k, v = fused(x, q_proj, k_proj, v_proj)`
    "linear",  # (layer, x, gelu=""): `layer(x)`, and then a GELU if `gelu` is "tanh" or "none"
    "full_attention",  # (q, k, v), without a mask. Each is (images, patches, heads, head_dim)
    "rms_norm",  # (x, weight, eps), computed in fp32

    # The types of options, and annotations to put around them, as in `Saved[PositiveInt]`.
    "PositiveInt",  # a whole number from 1 up
    "NonNegativeInt",  # a whole number from 0 up
    "NonNegativeFloat",  # a number from 0 up
    "Fraction",  # a number from 0 to 1
    "Saved",  # it is saved with the weights, and so is the default under --init and in an export
    "FromInit",  # it is inherited through --init, but not through an export
    "Free",  # it may change on --resume
    "ForTraining",  # it is refused in other modes
    "ForScoring",  # it is refused outside --mode train and eval
    "ForAsking",  # it is refused outside --mode ask
    "Modes",  # the same for any modes, as in `Annotated[int, Modes("train ask")]`
    "listed",  # (): the default of an option that is a list

    # For generating an answer yourself.
    "question",  # (images, prompt): a Sample whose answer is yet to be generated
    "answer",  # (model, prompter, packs, rows): yields each prompt's sample and `Completion`
    "Generation",  # a list of generated ids
    "Completion",  # a generated answer: a str, with `.ids`, `.confidence`, `.fields` and more
    "inference",  # (opts): a context with the run's autocast, and without gradients

    # Small helpers.
    "fail",  # `fail("the cause; the cure")` ends a command on a user's mistake, with no traceback
    "metric",  # a decorator: `def name(prediction, references) -> float` becomes --metrics name
    "has_documents",  # (rows): whether most of their answers are JSON objects with several keys
    "upload",  # (tensor or list, device): a host-to-device copy that does not synchronize
    "open_cache",  # (model, prompter): turn the feature cache on outside `Run.cache_features`
    "once_per_batch",  # a decorator for a prompter's method, whose equal calls then share a result
    "CLIP",  # the pixel mean and std of OpenAI's CLIP, for `VLM.STATISTICS`
]
# fmt: on


def __getattr__(name: str) -> Any:
    """Only a GPU and --mode check need the memory estimate, so it is imported on use."""
    if name not in ("Sizes", "model_sizes"):
        raise AttributeError(f"vltune.api has no {name}")
    return getattr(importlib.import_module("vltune.model.sizes"), name)


# ------------------------------------------------------------------------------------------ options


class Checkpoint(NamedTuple):
    """What the small files of --model say. They are downloaded before any weights."""

    folder: Path
    config: Any  # transformers' config, with its `text_config` and `vision_config`
    processor: dict[str, Any]  # the settings of its image processor, as its JSON has them


@dataclass
class Options(options.Options):
    """Each field is a flag, and the comment beside it is its help. --help lists all of them.

    A script restates the options whose defaults it changes, and may add its own. One that shapes
    the model's input should be `Saved`. None can change once the run has begun. Besides the flags:

    .is_training     Whether --mode is train, or check, which plans the same run.
    .has_lora        Whether --tune puts adapters in the language model.
    .frozen_tower    True unless the vision encoder or its adapters train. Also `.frozen_projector`.
    .given           The names of the options that the user set.
    .base_model      --model, or None if other options name all of the model's parts.
    .checkpoints(patches=n)   Whether the vision encoder needs gradient checkpointing for n patches.
    .without_effect()         The options that others make useless, each with the reason. To type
                     one of those is an error, and a script may add to them.
    """

    # These are no flags. A script sets them.
    family = ""  # as in train_FAMILY.py. A run opens only in a script of its family
    model_types: ClassVar[tuple[str, ...]] = ()  # of config.json. Any other --model is refused
    image_flags: ClassVar[tuple[str, ...]] = ()  # the options that set an image's size
    reads: ClassVar[tuple[str, ...]] = ()  # what else a row may hold, such as "objects" (boxes)
    own_scores: ClassVar[tuple[str, ...]] = ()  # those of `Evaluation.scores` that --best may name

    def resolve_defaults(self) -> None:
        """Fill in the defaults that depend on the checkpoint or on other options."""

    def resolve_data_defaults(self, rows: Sequence[Sample]) -> None:
        """Fill in those that depend on the data. In load() and an export, `rows` is empty."""

    @property
    def model_folder(self) -> Path:
        return pretrained.model_folder(self.model, self.revision)

    @property
    def stored_config(self) -> dict[str, Any]:
        """The config.json of --model, unchanged."""
        config = read_mapping(self.model_folder / "config.json")
        if self.model_types and config.get("model_type") not in self.model_types:
            self.refuse_model(" or ".join(self.model_types))
        return config

    def refuse_model(self, wanted: str) -> NoReturn:
        kind = read_mapping(self.model_folder / "config.json").get("model_type")
        fail(f"{self.model} is a {kind} model, not {wanted}; {pretrained.script_for(kind)}")

    @property
    def checkpoint(self) -> Checkpoint:
        """A script overrides this if transformers cannot read its model's config."""
        folder, _ = self.model_folder, self.stored_config
        processor = pretrained.processor_settings(folder)
        if not processor:
            fail(f"{self.model} has no preprocessor_config.json; copy it from the original model")
        return Checkpoint(folder, pretrained.read_config(folder), processor)

    def require(self, **choices: tuple[object, object]) -> None:
        """Refuse a checkpoint of another architecture: name=(its value, the script's value)."""
        for name, (found, written) in choices.items():
            if found != written:
                cause = f"{self.model} has {name} {found}, and the script is written for {written}"
                fail(f"{cause}; choose another --model, or adapt a copy of the script")

    def require_template(self, *markers: str) -> None:
        """Refuse a checkpoint whose chat template, or else vocabulary, lacks any of these texts."""
        folder = self.model_folder
        stated = processors.read_template(folder)
        if not stated and (folder / "tokenizer.json").exists():
            stated = (folder / "tokenizer.json").read_text("utf-8-sig")
            markers = tuple(marker for marker in markers if marker.startswith("<"))

        # A run that was trained with the script's template has to keep it.
        missing = [marker for marker in markers if marker not in stated]
        if stated and missing and not (self.init or self.began_in_format):
            cause = f"{self.model} has another chat template than the script, without {missing[0]}"
            fail(f"{cause}; choose another --model, or adapt `Prompter` in a copy of the script")


def image_sizes(rows: Sequence[Sample]) -> list[tuple[int, int]]:
    """The stored width and height of up to 1,000 of the rows' images."""
    return images.some_sizes([path for sample in rows for path in sample.images], most=1000)


# -------------------------------------------------------------------------------- prompt and labels


class Grid(NamedTuple):
    """How a model cuts an image up. A model that takes all images at one size has 1 x 1."""

    rows: int
    columns: int
    tokens: int  # the number of its slots in a row


class Prompter(prompting.Prompter):
    """The processor and collator, which runs in DataLoader workers. A script writes four methods.

    .opts, .config, .folder   The options, and the checkpoint's config and folder.
    .tokenizer       The checkpoint's, from transformers.
    .special         From the name of each added token to its id.
    .stops           The ids of `STOPS`.
    .batch(samples, training)   A `Batch`. `.eval_batches(samples)` yields this rank's in order.
    .but(temperature=0.0)       A copy with other decoding options.

    An unusual model also sets or overrides some of these.

    .box_scale       From an image's size to the range of the model's box coordinates.
    .reach           The most tokens that the model can take, with a generated answer.
    .as_written(sample)       The sample with its boxes and tool calls in the model's own syntax.
    .training_rows(samples)   What the samples train as, if that is not one row each.
    .vllm_flags(), .text_parts(question)   For the server and the client in a model card.
    .packed(rows, size)       Forward passes of up to `size` rows, if those are not `Pack`s.
    """

    STOPS: tuple[str, ...]  # the tokens that end an answer
    # A regex for the tokens that mark roles and images. If a user types one it stays plain text,
    # and if the model generates one it is dropped from the answer.
    CONTROL: str
    AUGMENTATIONS: Sequence[Callable[[Image.Image], Image.Image]] = ()  # any turns the cache off
    BLENDS_ALPHA = True  # if false, a partly transparent pixel keeps its own colour

    def grid(self, width: int, height: int) -> Grid:
        """How an image of this size is cut up, and how many tokens it becomes."""
        raise NotImplementedError

    def pixels(self, image: Image.Image, grid: Grid) -> Tensor:
        """From an upright RGB image to uint8 of (..., 3, height, width), for `encode_images`."""
        raise NotImplementedError

    def row(self, sample: Sample, training: bool = False) -> Row:
        """The chat template and the label mask. Pass `training` on to `picture`."""
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        """Write the processor's files for other software, usually with `save_processor`."""
        raise NotImplementedError

    def __init__(self, opts: Options) -> None:
        super().__init__(opts)
        self.folder, self.config, _ = opts.checkpoint
        self.load_tokenizer()

    def encode(self, text: str) -> list[int]:
        """Tokenise a user's text, in which control tokens stay text. No start token is added."""
        return self.added.encode(text, self.encode_plain)

    def markup(self, text: str) -> list[int]:
        """Tokenise the template's own text, in which control tokens count. Never a user's text."""
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def turns(self, sample: Sample) -> tuple[Turn, ...]:
        """A sample's turns, after --system if it has no system turn of its own.

        An answer that the tokenizer cannot represent raises `BadRow`.
        """
        for role, content, supervised in sample.turns:
            if role == "assistant" and supervised:
                self.require_round_trip(content, self.encode(content))
        return with_system(sample.turns, self.opts.system)

    def require_round_trip(self, answer: str, ids: list[int]) -> None:
        """Raise `BadRow` unless `ids` decode to `answer`, since the model could never give it."""
        if not self.opts.began_in_format_before(5):
            vocabulary.require_same_text(answer, self.decode(ids))

    @once_per_batch
    def picture(self, path: str, training: bool = False, **how: Any) -> Picture:
        """An image for a row: its cached features, or else its `pixels`. `grid` gets `how`."""
        key = self.cache.key(path, how)
        if cached := self.cache.picture(key):
            return cached

        image = images.open_image(path, self.BLENDS_ALPHA)
        if training and self.AUGMENTATIONS:
            for augment in self.AUGMENTATIONS:
                image = augment(image)
            key += f"+{image.size}{hashlib.sha1(image.tobytes()).hexdigest()}"

        grid = self.grid(*image.size, **how)
        return Picture(key, grid.tokens, self.pixels(image, grid), None, (grid.rows, grid.columns))

    def save_processor(self, folder: Path, template: str, **settings: Any) -> None:
        """Write the checkpoint's tokenizer and processor, with this Jinja template and --system.

        `settings` replace those of its image processor.
        """
        processors.copy_processor(self.folder, folder, self.tokenizer)
        processors.update_processor(folder, **settings)
        template = processors.with_default_system(template, self.opts.system)
        processors.write_template(folder, template)

    # A model with an unusual tokenizer overrides some of the rest.

    def load_tokenizer(self) -> None:
        """Set `tokenizer`, `stops`, and `added`, which tells control tokens from the others."""
        self.tokenizer = vocabulary.load_tokenizer(self.folder, self.config.text_config.vocab_size)
        self.added = vocabulary.Added(vocabulary.special_tokens(self.tokenizer), self.CONTROL)
        self.special = self.tokenizer.get_added_vocab()
        if missing := [name for name in self.STOPS if name not in self.special]:
            cure = "copy it from the original model"
            fail(f"the tokenizer of {self.opts.model} has no {missing[0]}; {cure}")
        self.stops = [self.special[name] for name in self.STOPS]

    def encode_plain(self, text: str) -> list[int]:
        """Tokenise one piece of text. Override it if the tokenizer puts a space before each."""
        as_text = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self.tokenizer.encode(text, **as_text)

    def shown(self, ids: list[int]) -> str:
        """Generated ids as the text that the user gets."""
        return self.decode(self.added.shown(ids)).strip()

    def reply(self, sample: Sample, ids: Generation, thought_tokens: int = 0) -> Completion:
        """The text after any reasoning, with its boxes converted to the image's own pixels."""
        reply = Completion.of(ids, self.shown, thought_tokens)
        reply.found = self.boxes_in(reply, sample)
        return reply


# -------------------------------------------------------------------------------------------- model


def load_init_state(opts: Options, rename: tuning.Rename = str) -> tuning.InitState:
    """What --init brings, as `.tensors` and peft's config `.adapter`."""
    if not opts.init:
        return tuning.InitState({}, None)

    from vltune.run import inheriting

    return inheriting.load_init_state(opts, rename)


class VLM(nn.Module):
    """A vision encoder (`tower` in code), a projector and a decoder. A script writes five methods.

    Its `__init__(self, opts)` calls this one, and then makes the modules. That happens on the meta
    device, so they can have no buffers. Each parameter is then filled from the checkpoint's tensor
    of the same name, and no tensor may be left over. Matrices are in --dtype, vectors are in fp32,
    and every forward pass runs under autocast.

    A module that the checkpoint lacks, such as a regression head, is declared in the same way,
    under a name that `part_of` calls "added". It gets real weights with its usual initialisation,
    trains in fp32, and is saved and exported.

    .opts, .config   The options, and the checkpoint's config.
    """

    TOWER: str  # the name of the vision encoder's list of blocks, where --lora-vision puts adapters
    LAYERS: str  # the name of the decoder's list of layers, for LoRA, quantization and FSDP
    EMBEDDINGS: str  # the name of the token embeddings
    HEAD = "lm_head"  # the name of the layer that gives logits. It is tied if the config says so
    UNUSED = "$^"  # a regex for the checkpoint's tensors that may go unused
    STATISTICS = pretrained.HALVES  # the pixels' "mean" and "std", if the processor states none

    @staticmethod
    def part_of(name: str) -> str:
        """The part that a parameter belongs to: one of `PRETRAINED_PARTS`, or else "added"."""
        raise NotImplementedError

    def encode_images(self, images: list[Tensor]) -> list[Tensor]:
        """The vision encoder: from each image's normalised `pixels` to its input for `project`."""
        raise NotImplementedError

    def project(self, features: Tensor) -> Tensor:
        """The projector: from several images' (tokens, any width) to (tokens, width)."""
        raise NotImplementedError

    def decoder(self, tree: Tree, x: Tensor, positions: Tensor) -> Tensor:
        """From embeddings to the final hidden states, both (tokens, width).

        `positions` is (tokens, axes). Each layer has to be called through `tree.run`.
        """
        raise NotImplementedError

    def forward(self, pack: Pack, tree: Tree | None = None) -> Tensor:
        """Embed a pack, fill in its `image_features`, and pass that to `run_decoder`."""
        raise NotImplementedError

    def __init__(self, opts: Options) -> None:
        super().__init__()
        self.opts: Any = opts
        _, self.config, processor = opts.checkpoint
        usual = self.STATISTICS.items()
        self.statistics = {name: processor.get(f"image_{name}", value) for name, value in usual}

        self.cache = FeatureCache()
        self.init_state = tuning.InitState({}, None)  # what --init brings, until `ready`
        self.adapter: Any = None  # peft's config, if there are adapters
        self.trainable = tuning.TrainableState({}, None, self.part_of)  # what a run saves
        self.runner: Any = None  # `ready` sets it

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
        """`decoder(tree, *inputs)`, perhaps sharded or compiled. By default on the pack's tree."""
        return self.runner.run(pack, *inputs, tree=tree)

    def train(self, mode: bool = True) -> Self:
        """A frozen vision encoder stays in eval mode, as its features are cached."""
        super().train(mode)
        if mode and self.opts.frozen_tower:
            for name, module in self.named_modules():
                if self.part_of(f"{name}.weight").startswith("vision"):
                    module.training = False
        return self

    # -------------------------------------------------------------------------------------- loading
    # `load_model` calls `load` and `add_lora`, sets each `requires_grad`, and returns `ready()`.
    # --mode check does the same without weights, and so refuses what training would.

    @classmethod
    def load(cls, opts: Options, weights: bool = True) -> Self:
        """The model with the checkpoint's weights, or without them on the meta device."""
        pretrained.storage(opts)  # for what it refuses
        model = added.construct(cls, opts)
        model.init_state = model.load_init_state()
        if weights and opts.mode != "check":
            model.load_weights()
            added.restore(model)
        return model

    def add_lora(self, config: Any, within: str = "") -> None:
        """Add the adapter that --init brings, or a new one if the options ask for it.

        `config` is peft's, without its targets. `within` is a regex that narrows `LAYERS` down.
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
        """Load the weights of --init. They and all that trains are kept in fp32, and are saved."""
        opts = self.opts
        if opts.is_training:
            tuning.require_trainable(self, self.part_of, opts)
        if opts.mode == "check":
            return self

        decoder: Any = self.decoder
        if opts.shard:
            from vltune.model.fsdp import apply_fsdp

            weights, decoder = apply_fsdp(self)
        else:
            weights = tuning.restore(self, self.init_state)
        self.init_state = tuning.InitState({}, None)  # which unmaps its files

        def peft_name(name: str) -> str | None:
            return None if added.is_added(self, name) else self.peft_name(name)

        self.trainable = tuning.TrainableState(weights, self.adapter, self.part_of, peft_name)
        self.runner = DecoderRunner(self, decoder, opts, self.is_recurrent, self.why_not_compiled)
        return self.eval()

    # ------------------------------------------------------------------------ for an unusual model
    # A plain model, such as SmolVLM, overrides none of the rest.

    PRETRAINED_PARTS: tuple[str, ...] = (
        *("vision", "projector", "language"),
        *("vision adapter", "adapter"),  # LoRA in the vision encoder, and in the language model
    )
    QUANTISED = ""  # a regex for the modules that --quantize acts on, if they are not all `LAYERS`
    NESTED = False  # whether 4-bit weights use double quantization
    KEEPS_VECTORS_IN_FP32 = True  # false if transformers loads the weights, all in one dtype
    is_recurrent = False  # whether layers call `tree.recent` and `tree.delta_rule`
    why_not_compiled = ""  # the reason, if the layers cannot be compiled

    @staticmethod
    def current_name(name: str) -> str:
        """The model's name for a tensor of the checkpoint. An export keeps the stored names.

        Name modules as transformers does in memory, so that peft itself can load an adapter.
        """
        return name

    def peft_name(self, name: str) -> str | None:
        """What peft calls a trained tensor in transformers' class, or None if it has no place."""
        return name

    def load_init_state(self) -> tuning.InitState:
        return load_init_state(self.opts, self.current_name)

    def is_tied(self, stored: dict[str, Tensor]) -> bool:
        """Whether the head shares its weight with the embeddings, given the stored tensors."""
        return pretrained.is_tied(self.config, stored, self.EMBEDDINGS, self.HEAD)

    def load_weights(self) -> None:
        """Replace the meta parameters by the checkpoint's tensors."""
        opts = self.opts
        stored = {self.current_name(n): t for n, t in pretrained.stored_tensors(opts).items()}
        pretrained.stack_experts(stored, self)
        pretrained.tie_head(self, stored)
        if opts.quantize:
            from vltune.model import quantizing

            within = self.QUANTISED or self.LAYERS
            quantizing.replace_layers(self, within, opts, self.NESTED)
        pretrained.load_weights(self, stored, opts, spare=self.UNUSED)
        tuning.untie(self, self.init_state, self.EMBEDDINGS, self.HEAD)

    def decoder_layers(self) -> Any:
        return self.get_submodule(self.LAYERS)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.get_submodule(self.HEAD)(hidden)

    def token_inputs(self, ids: Tensor, positions: Tensor, _sample: Sample) -> Sequence[Tensor]:
        """What `decoder` takes for the newest token of each row. It gets one row's sample too."""
        return self.get_submodule(self.EMBEDDINGS)(ids), positions

    def generate(
        self, prompter: Prompter, packs: Iterable[Pack], rows: int
    ) -> Iterator[tuple[Sample, Generation]]:
        """Generate about so many answers, with continuous batching."""
        opts = prompter.opts
        scheduler = Scheduler(self.runner, packs, rows, opts, prompter.stops, prompter.reach)
        while scheduler.unfinished():
            for pack, tree in scheduler.prefills():  # read new prompts into the KV cache
                scheduler.add_prefill(tree, self(pack, tree))

            logits = self.logits(scheduler.hidden)  # (rows, vocabulary)
            tokens = answers.pick_tokens(logits, scheduler.answers, opts)
            yield from scheduler.append_tokens(logits, tokens)

            if scheduler.running:
                sample = scheduler.running[0].sample
                scheduler.decode_step(
                    *self.token_inputs(scheduler.ids, scheduler.positions, sample)
                )
