"""Which rows a command trains on and which it scores, with what has to be said about those."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from vltune.data import dataset, splits
from vltune.data.dataset import Part
from vltune.data.samples import Sample, Turn, shared_question, shared_system
from vltune.data.skips import Skips
from vltune.data.sources import Reader, Source, sources_in
from vltune.data.splits import Identities
from vltune.errors import fail
from vltune.options import Options
from vltune.ranks import print0
from vltune.run import migrate, runs, weights
from vltune.scores import scoring

USUAL_FRACTION = 0.05  # of the images, held out unless the data has a validation split
FEWEST_ROWS = 100  # smaller data trains whole
FEWEST_IMAGES = 20  # held out, if that leaves four fifths to train on
MOST_LABELS = 50
MOST_ROWS = 1000  # of a validation set that nobody asked for
USUAL_SPLITS = {
    "train": ["train"],
    "eval": ["test", "val", "train"],
    "check": ["train", "val", "test"],
}


@dataclass
class Scored:
    """Rows to evaluate on. Every score of them goes with their name and the notes."""

    samples: list[Sample] = field(default_factory=list)
    name: str = ""  # as it follows a number: "held-out rows of train.jsonl"
    notes: list[str] = field(default_factory=list)

    def shuffled(self, known: Identities, seed: int, spare: Sequence[Sample] = ()) -> "Scored":
        samples = splits.with_wrong_images(self.samples, known, seed, spare)
        return Scored(samples, f"{self.name}, with shuffled images", self.notes)


@dataclass
class Data:
    train: list[Sample]
    val: Scored
    skips: Skips
    control: Scored = field(default_factory=Scored)  # the same rows, each with another's images
    trained_on: set[str] = field(default_factory=set)  # the images of this run and of --init
    as_read: list[Sample] = field(default_factory=list)  # `train` before `Prompter.training_rows`
    identity: dict[str, object] = field(default_factory=dict)  # see runs.begin
    is_one_task: bool = False  # of --continual, so that its run ends without a verdict


def name_of(parts: Sequence[Part]) -> str:
    names = []
    for part in parts:
        name = part.source.path if "://" in part.source.path else Path(part.source.path).name
        names.append(f"{name} ({part.split})" if part.others else name)
    return ", ".join(dict.fromkeys(names))


def classes_of(train: Sequence[Sample], val: Sequence[Sample]) -> list[str]:
    """If the answers are a few short classes that recur, each in its commonest spelling."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for sample in train:
        answer = sample.turns[-1].content
        spellings[scoring.plain(answer)][answer] += 1
        is_more = sample.objects or sample.thoughts or sample.calls or sample.answers
        if len(spellings) > MOST_LABELS or len(answer) > 60 or "</think>" in answer or is_more:
            return []

    covers_val = all(scoring.plain(sample.turns[-1].content) in spellings for sample in val)
    if not (covers_val and 2 <= len(spellings) <= len(train) / 4):
        return []
    return sorted(own.most_common(1)[0][0] for own in spellings.values())


def trained_on_before(init: str | None) -> set[str]:
    run = weights.run_of(init) if init else None
    if run and run.name == "best":
        run = run.parent
    file = run / runs.TRAINED_ON if run else None
    return set(file.read_text().split()) if file and file.exists() else set()


def note_seen_images(val: Scored, known: Identities, trained_on: set[str]) -> None:
    images = {known[path] for sample in val.samples for path in sample.media}
    if seen := len(images & trained_on):
        val.notes.append(f"{seen} of their {len(images)} images were also trained on.")


def note_unscored_calls(val: Scored) -> None:
    if count := sum(any(sample.calls[:-1]) for sample in val.samples):
        val.notes.append(
            f"{count} have tool calls before their last answer, which alone is scored."
        )


def read_to_score(opts: Options, skips: Skips) -> Scored:
    """The rows of --mode eval."""
    sources = [replace(own, split=own.split or opts.split) for own in sources_in(opts.data, opts)]
    parts = dataset.read_parts(sources, Reader(opts), USUAL_SPLITS["eval"], skips, strict=False)
    scored = Scored(dataset.samples_of(parts), f"rows of {name_of(parts)}")
    note_unscored_calls(scored)

    trained_on = trained_on_before(opts.init)
    if trained_on or opts.shuffle_images:
        known = splits.identities(scored.samples)
        note_seen_images(scored, known, trained_on)
        if opts.shuffle_images:
            scored = scored.shuffled(known, opts.seed)
    return scored


def validation_sources(opts: Options, parts: Sequence[Part]) -> list[Source]:
    """The sets that the user names for validation, or else those that have a split for it."""
    if opts.val_data or opts.val_split:
        sources = sources_in(opts.val_data or opts.data, opts)
        return [replace(source, split=opts.val_split or source.split) for source in sources]
    if opts.val_fraction is None:
        return [replace(part.source, split="val") for part in parts if "val" in part.others]
    return []


def asking_as_trained(sources: list[Source], train: list[Sample], opts: Options) -> list[Source]:
    """Rows without a question are asked the one that all training rows share, as they are later."""
    question = shared_question(train)
    if question in (None, opts.question):
        return sources
    asked = {"prompt": question, "is_prompted": True}
    return [own if own.is_prompted else replace(own, **asked) for own in sources]  # type: ignore[arg-type]


def choose_held(
    samples: list[Sample], known: Identities, trained_on: set[str], opts: Options
) -> set[str]:
    """Enough images for a score to say something, of every class, and no more than are scored."""
    rows = Counter(subject for own in samples for subject in set(splits.subjects(own, known)))
    fraction = opts.val_fraction or USUAL_FRACTION
    if migrate.is_before_format_4(opts.began_in_format):
        return migrate.held_by_bytes(set(rows), fraction, trained_on)

    classes = defaultdict(set)
    for sample in samples if classes_of(samples, []) else ():
        classes[scoring.plain(sample.turns[-1].content)].update(splits.subjects(sample, known))

    is_ours = not (opts.val_fraction or opts.val_rows)
    fewest = min(FEWEST_IMAGES, len(rows) // 5) if is_ours else 1
    most_rows = opts.val_rows or (MOST_ROWS if is_ours else math.inf)
    candidates = list(rows.keys() - trained_on or rows)
    return splits.held_subjects(candidates, rows, classes.values(), fraction, fewest, most_rows)


def hold_out(
    samples: list[Sample], known: Identities, trained_on: set[str], opts: Options, skips: Skips
) -> tuple[list[Sample], list[Sample]]:
    """Split by image, so that none is on both sides."""
    fraction = opts.val_fraction or USUAL_FRACTION
    if migrate.splits_by_name(opts.began_in_format):
        train, val, between = migrate.hold_out_by_name(samples, fraction, opts.seed)
    else:
        held = choose_held(samples, known, trained_on, opts)
        train, val, between = splits.hold_out(samples, partial(splits.subjects, known=known), held)

    if opts.val_fraction is None and len(train) < 0.7 * len(samples):
        print0("there is no validation: holding any image out would cost too many of the rows")
        return samples, []
    skips.add(between)
    if not train:
        cure = "lower it, or give --val-data"
        fail(f"--val-fraction {fraction} leaves no image to train on; {cure}")
    print0(f"validation holds out {len(val)} rows, and leaves {len(train)} to train on")
    return train, val


def without_training_rows(
    val: Scored, train: list[Sample], known: Identities, opts: Options
) -> None:
    unseen = splits.unseen_rows(val.samples, train, known)
    doubles = len(val.samples) - len(unseen)

    # A stored run that compares its scores has to go on with the rows that it began with.
    compares = opts.best or opts.patience or getattr(opts, "continual", False)
    must_keep = compares and migrate.splits_by_name(opts.began_in_format)
    if doubles and not unseen:
        val.name = f"training {val.name.removeprefix('validation ')}"
        val.notes.append("All of them are training rows, so they say nothing about new data.")
    elif doubles and must_keep:
        val.notes.append(f"{doubles} of them are also training rows.")
    elif doubles:
        val.samples = unseen
        val.notes.append(f"{doubles} more are also training rows, and are left out of the scores.")


def read_to_train(opts: Options, skips: Skips) -> Data:
    """The rows of --mode train, or of its check."""
    reader, strict = Reader(opts), opts.mode == "train"
    sources = [replace(own, split=own.split or opts.split) for own in sources_in(opts.data, opts)]
    parts = dataset.read_parts(sources, reader, USUAL_SPLITS[opts.mode], skips, strict)
    train = dataset.samples_of(parts)

    val = Scored()
    sources = validation_sources(opts, parts)
    if sources:
        sources = asking_as_trained(sources, train, opts)
        given = dataset.read_parts(sources, reader, ["val", "test", "train"], skips, strict)
        val = Scored(dataset.samples_of(given), f"validation rows of {name_of(given)}")
    is_older = migrate.is_before_format_4(opts.began_in_format)
    known = (migrate.identities_by_bytes if is_older else splits.identities)([*train, *val.samples])
    trained_on = trained_on_before(opts.init)

    is_unasked = opts.val_fraction is None and not (opts.val_data or opts.val_split)
    if val.samples:
        without_training_rows(val, train, known, opts)
    elif opts.val_fraction or (is_unasked and len(train) >= FEWEST_ROWS):
        train, held = hold_out(train, known, trained_on, opts, skips)
        val = Scored(held, f"held-out rows of {name_of(parts)}")
    train = dataset.repeated(parts, train, opts.seed)

    # Our own split holds out no more than is scored. The data's may be of any size.
    is_capped = is_unasked and (bool(sources) or is_older)
    if size := opts.val_rows or (MOST_ROWS if is_capped else None):
        val.samples = splits.fixed_sample(val.samples, size, opts.seed)

    # Rows without a system prompt are evaluated with the one that all training rows share.
    if (system := shared_system(train)) is not None:
        for sample in val.samples:
            if sample.turns[0].role != "system":
                sample.turns = (Turn("system", system), *sample.turns)
                sample.thoughts = sample.thoughts and ("", *sample.thoughts)
                sample.calls = sample.calls and ("", *sample.calls)

    trained_on |= {known[path] for sample in train for path in sample.media}
    note_seen_images(val, known, trained_on)
    note_unscored_calls(val)
    if val.notes:
        print0(f"{len(val.samples)} {val.name}. {' '.join(val.notes)}")

    control = val.shuffled(known, opts.seed, train)
    if all(a.media == b.media for a, b in zip(val.samples, control.samples, strict=True)):
        control = Scored()  # there is no image, or no other
    return Data(train, val, skips, control, trained_on)
