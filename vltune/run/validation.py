"""Splits the data into training and validation rows, and notes any caveats for the scores."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from vltune.data import dataset, overview, splits
from vltune.data.dataset import Part
from vltune.data.samples import Sample, Skip, Turn, shared_question, shared_system
from vltune.data.skips import Skips
from vltune.data.sources import Reader, Source, sources_in
from vltune.data.splits import Identities, Quota, Subjects
from vltune.errors import fail
from vltune.model import pretrained
from vltune.options import Options
from vltune.ranks import print0
from vltune.run import runs, weights
from vltune.scores import scoring

USUAL_FRACTION = 0.05  # of the images, held out unless the data has a validation split
FEWEST_ROWS = 100  # a smaller dataset gets no automatic validation split
FEWEST_IMAGES = 20  # to hold out, provided that 80% of the images remain for training
MOST_HELD = 0.3  # the largest fraction of rows to hold out, unless --val-fraction is given
MOST_LABELS = 50
MOST_ROWS = 1000  # in a validation set that was chosen automatically
USUAL_SPLITS = {
    "train": ["train"],
    "eval": ["test", "val", "train"],
    "check": ["train", "val", "test"],
}

RowsByClass = list[tuple[str, set[tuple[str, int]]]]  # each class, with its rows as (file, row)


@dataclass
class Scored:
    """Rows to evaluate on, with the name and the notes that are reported beside their scores."""

    samples: list[Sample] = field(default_factory=list)
    name: str = ""  # printed after the row count, as in "held-out rows of train.jsonl"
    notes: list[str] = field(default_factory=list)
    classes: RowsByClass = field(default_factory=list)  # of the evaluated and the training rows

    def notes_with(self, skipped: Iterable[Skip]) -> list[str]:
        """Return the notes, plus those on the rows and classes that were skipped."""
        skipped_rows = {(skip.file, skip.row) for skip in skipped}
        notes = list(self.notes)
        if skipped_rows:
            notes.append(
                f"Skipped rows of the data: {len(skipped_rows)}. The reasons are in skipped.jsonl."
            )
        if lost := dict.fromkeys(name for name, rows in self.classes if rows <= skipped_rows):
            names = ", ".join(map(repr, lost))
            notes.append(
                f"The scores say nothing about the class {names}, whose rows were skipped."
            )
        return notes

    def shuffled(self, subjects: Subjects, seed: int, spare: Sequence[Sample] = ()) -> "Scored":
        samples = splits.with_wrong_images(self.samples, subjects, seed, spare)
        return replace(self, samples=samples, name=f"{self.name}, with shuffled images")


@dataclass
class Data:
    train: list[Sample]
    val: Scored
    skips: Skips
    control: Scored = field(default_factory=Scored)  # `val` with its images shuffled
    trained_on: set[str] = field(default_factory=set)  # image digests, of this run and --init
    held_out: set[str] = field(default_factory=set)  # image digests of the automatic splits
    damaged: set[str] = field(default_factory=set)  # the paths of images that cannot be decoded
    as_read: list[Sample] = field(default_factory=list)  # `train` before `Prompter.training_rows`
    identity: dict[str, object] = field(default_factory=dict)  # see preparing.begin
    is_one_task: bool = False  # a task of --continual, whose run ends without a verdict


def name_of(parts: Sequence[Part]) -> str:
    names = []
    for part in parts:
        name = part.source.path if "://" in part.source.path else Path(part.source.path).name
        names.append(f"{name} ({part.split})" if part.others else name)
    return ", ".join(dict.fromkeys(names))


def classes_of(train: Sequence[Sample], val: Sequence[Sample]) -> list[str]:
    """Return the class labels, each in its commonest spelling, or [] if not classification."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for sample in train:
        answer = sample.turns[-1].content
        spellings[scoring.plain(answer)][answer] += 1
        is_rich = sample.objects or sample.thoughts or sample.calls or sample.answers
        if len(spellings) > MOST_LABELS or len(answer) > 60 or "</think>" in answer or is_rich:
            return []

    covers_val = all(scoring.plain(sample.turns[-1].content) in spellings for sample in val)
    if not (covers_val and 2 <= len(spellings) <= len(train) / 4):
        return []
    return sorted(counts.most_common(1)[0][0] for counts in spellings.values())


def class_of(sample: Sample) -> list[str]:
    """Return a row's classes: its short answer, or the labels of its boxes."""
    if sample.objects:
        return list(sample.objects.names)
    answer = sample.turns[-1].content
    return [scoring.plain(answer)] if len(answer) <= 60 else []


def has_classes(samples: Sequence[Sample]) -> bool:
    """Whether `class_of` gives class labels, however many, rather than free-form answers."""
    names = Counter(name for sample in samples for name in class_of(sample))
    if not 0 < len(names) <= names.total() / 2:
        return False
    has_boxes = any(sample.objects for sample in samples)
    is_short = all(len(name.split()) <= scoring.SHORT_ANSWER for name in names)
    return has_boxes or len(names) <= MOST_LABELS or (is_short and bool(shared_question(samples)))


def rows_by_class(samples: Sequence[Sample], parts: Sequence[Part]) -> RowsByClass:
    """Return the rows of each class, including those of `parts` that were skipped on reading."""
    rows = defaultdict(set)
    for sample in samples:
        for name in class_of(sample):
            rows[name].add((sample.file, sample.row))
    for skip, answer in (lost for part in parts for lost in part.lost):
        rows[scoring.plain(answer)].add((skip.file, skip.row))
    return list(rows.items())


def earlier_split(opts: Options) -> tuple[set[str], set[str]]:
    """Return the image digests that --init and an exported --model trained on, and held out."""
    folders = []
    if opts.base_model:
        folders.append(pretrained.model_folder(opts.base_model, opts.revision))
    if run := weights.run_of(opts.init) if opts.init else None:
        folders.append(run.parent if run.name == "best" else run)

    def listed(file: Path) -> set[str]:
        return set(file.read_text().split()) if file.exists() else set()

    trained_on = {digest for folder in folders for digest in listed(folder / runs.TRAINED_ON)}
    held_out = {digest for folder in folders for digest in listed(folder / runs.HELD_OUT)}
    if run and not (folders[-1] / runs.HELD_OUT).exists():
        held_out |= runs.migrations().held_out_by(folders[-1])
    return trained_on, held_out - trained_on


def subjects_of(samples: list[Sample], opts: Options) -> Subjects:
    """Group the rows for the split. A resumed run keeps the rules of the format it began in."""
    if 0 < opts.began_in_format < runs.FORMAT_VERSION:
        return Subjects(samples, None, runs.migrations().identities(samples, opts.began_in_format))

    column = opts.split_by
    is_inherited = "split_by" in opts.inherited
    if column and is_inherited and not any(splits.column_value(row, column) for row in samples):
        print0(f"these rows have no {column!r}, so the --split-by of {opts.init} is ignored")
        column = None
    return Subjects(samples, column)


def finish(scored: Scored, subjects: Subjects, trained_on: set[str]) -> None:
    """Set each row's group for the confidence intervals, and note any leakage from training."""
    for sample in scored.samples:
        sample.group = "+".join(dict.fromkeys(subjects.of(sample)))

    all_subjects = {subject for sample in scored.samples for subject in subjects.of(sample)}
    kind = f"values of {subjects.column}" if subjects.column else "images"
    with_media = [sample for sample in scored.samples if sample.media or subjects.column]
    if leaked := len(subjects.marked(with_media, trained_on)):
        scored.notes.append(f"{leaked} of their {len(all_subjects)} {kind} were also trained on.")
    note_unscored_calls(scored)


def note_unscored_calls(val: Scored) -> None:
    if count := sum(any(sample.calls[:-1]) for sample in val.samples):
        val.notes.append(
            f"{count} have tool calls before their last answer, which alone is scored."
        )


def read_to_score(opts: Options, skips: Skips) -> Scored:
    """Read the rows of --mode eval."""
    sources = [replace(src, split=src.split or opts.split) for src in sources_in(opts.data, opts)]
    parts = dataset.read_parts(sources, Reader(opts), USUAL_SPLITS["eval"], skips, strict=False)
    scored = Scored(dataset.samples_of(parts), f"rows of {name_of(parts)}")
    if has_classes(scored.samples):
        scored.classes = rows_by_class(scored.samples, parts)

    subjects = subjects_of(scored.samples, opts)
    finish(scored, subjects, earlier_split(opts)[0])
    return scored.shuffled(subjects, opts.seed) if opts.shuffle_images else scored


def validation_sources(opts: Options, parts: Sequence[Part]) -> list[Source]:
    """Return the datasets given for validation, or else those that have a validation split."""
    if opts.val_data or opts.val_split:
        sources = sources_in(opts.val_data or opts.data, opts)
        return [replace(source, split=opts.val_split or source.split) for source in sources]
    if opts.val_fraction is None:
        return [replace(part.source, split="val") for part in parts if "val" in part.others]
    return []


def asking_as_trained(sources: list[Source], train: list[Sample], opts: Options) -> list[Source]:
    """Give rows without a question the one that all training rows share, as inference does."""
    question = shared_question(train)
    if question in (None, opts.question):
        return sources
    asked = {"prompt": question, "is_prompted": True}
    return [src if src.is_prompted else replace(src, **asked) for src in sources]  # type: ignore[arg-type]


def choose_held(
    samples: list[Sample], subjects: Subjects, earlier: tuple[set[str], set[str]], opts: Options
) -> set[str]:
    """Choose the images to hold out: enough to score, of every class, and within the row limit."""
    rows = Counter(subject for sample in samples for subject in set(subjects.of(sample)))
    fraction = opts.val_fraction or USUAL_FRACTION
    trained, held = (subjects.marked(samples, digests) for digests in earlier)
    if opts.began_in_format == 3:
        return runs.migrations().held_by_bytes(set(rows), fraction, trained)

    classes = defaultdict(set)
    are_labels = bool(classes_of(samples, []))
    for sample in samples if are_labels or has_classes(samples) else ():
        for name in class_of(sample):
            classes[name].update(subjects.of(sample))
    to_validate = list(classes.values()) if are_labels else []

    is_default = not (opts.val_fraction or opts.val_rows)
    most_rows = opts.val_rows or (MOST_ROWS if is_default else math.inf)
    candidates = rows.keys() - trained
    if opts.began_in_format == 4:
        quota = Quota(fraction, min(FEWEST_IMAGES, len(rows) // 5) if is_default else 1, most_rows)
        return splits.held_subjects(candidates or set(rows), rows, quota, (), to_validate)

    held -= trained
    if is_default and len(samples) < FEWEST_ROWS:  # then only an earlier run's split is kept
        return held
    fewest = min(FEWEST_IMAGES, len(held) + len(candidates - held) // 5) if is_default else 1
    limit = math.inf if opts.val_fraction else MOST_HELD * len(samples)
    quota = Quota(fraction, fewest, most_rows, limit)
    return splits.held_subjects(candidates, rows, quota, held, to_validate, classes.values())


def hold_out(
    samples: list[Sample],
    subjects: Subjects,
    earlier: tuple[set[str], set[str]],
    opts: Options,
    skips: Skips,
) -> tuple[list[Sample], list[Sample]]:
    """Split by image, or by --split-by, so that no image or value is on both sides."""
    fraction = opts.val_fraction or USUAL_FRACTION
    if opts.began_in_format in (1, 2):
        train, val, straddling = runs.migrations().hold_out_by_name(samples, fraction, opts.seed)
    else:
        held = choose_held(samples, subjects, earlier, opts)
        train, val, straddling = splits.hold_out(samples, subjects.of, held)

    is_too_costly = opts.val_fraction is None and len(train) < (1 - MOST_HELD) * len(samples)
    if not val or (is_too_costly and not subjects.marked(val, earlier[1])):
        all_subjects = {subject for sample in samples for subject in subjects.of(sample)}
        cause = "each image is the last of its class, or has too large a share of the rows"
        if subjects.marked(samples, earlier[0]) == all_subjects:
            cause = "the weights that this run starts from have trained on all of its images"
        if opts.val_fraction or len(samples) >= FEWEST_ROWS:
            print0(f"there is no validation, as {cause}; give --val-data")
        return samples, []

    skips.add(straddling)
    if not train and subjects.marked(val, earlier[1]):
        fail("an earlier run held out all these images; to train on them, give --val-fraction 0")
    if not train:
        fail(f"--val-fraction {fraction} leaves no image to train on; lower it, or give --val-data")
    print0(f"validation holds out {len(val)} rows, and leaves {len(train)} to train on")
    return train, val


def without_training_rows(
    val: Scored, train: list[Sample], known: Identities, opts: Options
) -> None:
    unseen = splits.unseen_rows(val.samples, train, known)
    overlap = len(val.samples) - len(unseen)

    # A resumed run that compares scores across steps must keep its original validation rows.
    compares = opts.best or opts.patience or getattr(opts, "continual", False)
    must_keep = compares and opts.began_in_format in (1, 2)
    if overlap and not unseen:
        val.name = f"training {val.name.removeprefix('validation ')}"
        val.notes.append("All of them are training rows, so they say nothing about new data.")
    elif overlap and must_keep:
        val.notes.append(f"{overlap} of them are also training rows.")
    elif overlap:
        val.samples = unseen
        val.notes.append(f"{overlap} more are also training rows, and are left out of the scores.")


def read_to_train(opts: Options, skips: Skips) -> Data:
    """Read and split the rows for --mode train or --mode check."""
    reader = Reader(opts)
    sources = [replace(src, split=src.split or opts.split) for src in sources_in(opts.data, opts)]
    parts = dataset.read_parts(sources, reader, USUAL_SPLITS[opts.mode], skips, strict=True)
    train = dataset.samples_of(parts)
    overview.require_images(train, opts)

    val = Scored()
    val_parts: list[Part] = []
    sources = validation_sources(opts, parts)
    if sources:
        sources = asking_as_trained(sources, train, opts)
        val_parts = dataset.read_parts(
            sources, reader, ["val", "test", "train"], skips, strict=True
        )
        val = Scored(dataset.samples_of(val_parts), f"validation rows of {name_of(val_parts)}")
    subjects = subjects_of([*train, *val.samples], opts)
    trained_on, held_out = earlier_split(opts)
    is_old_format = 0 < opts.began_in_format < 4
    if 0 < opts.began_in_format < 5:
        held_out = set()

    is_automatic = opts.val_fraction is None and not (opts.val_data or opts.val_split)
    if val.samples:
        without_training_rows(val, train, subjects.known, opts)
    elif opts.val_fraction or (is_automatic and (len(train) >= FEWEST_ROWS or held_out)):
        train, held = hold_out(train, subjects, (trained_on, held_out), opts, skips)
        val = Scored(held, f"held-out rows of {name_of(parts)}")
        held_out |= subjects.marks(held)
    train = dataset.repeated(parts, train, opts.seed)

    # The automatic split is already capped, but a dataset's validation split may be of any size.
    is_capped = is_automatic and (bool(sources) or is_old_format)
    if size := opts.val_rows or (MOST_ROWS if is_capped else None):
        val.samples = splits.fixed_sample(val.samples, size, opts.seed)

    # Rows without a system prompt are evaluated with the one that all training rows share.
    if (system := shared_system(train)) is not None:
        for sample in val.samples:
            if sample.turns[0].role != "system":
                sample.turns = (Turn("system", system), *sample.turns)
                sample.thoughts = sample.thoughts and ("", *sample.thoughts)
                sample.calls = sample.calls and ("", *sample.calls)

    trained_on |= subjects.marks(train)
    finish(val, subjects, trained_on)
    if has_classes([*train, *val.samples]):
        val.classes = rows_by_class(val.samples, val_parts) + rows_by_class(train, parts)
    if val.notes:
        print0(f"{len(val.samples)} {val.name}. {' '.join(val.notes)}")

    control = val.shuffled(subjects, opts.seed, train)
    if all(a.media == b.media for a, b in zip(val.samples, control.samples, strict=True)):
        control = Scored()  # there is no image, or no other
    return Data(train, val, skips, control, trained_on, held_out - trained_on, subjects.damaged)
