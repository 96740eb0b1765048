"""Splits the data into training and validation sets, keeping near-duplicate images together."""

import hashlib
import math
import os
import random
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from vltune import files
from vltune.data import copies
from vltune.data.images import VIDEO_TYPES
from vltune.data.samples import Sample, Skip
from vltune.errors import BadRow, fail
from vltune.ranks import print0

LARGE = 2**24  # bytes; a larger video is identified by its size and its first and last bytes
GROUP = "-"  # the prefix of a --split-by value's digest, which makes it sort before any image's
Identities = dict[str, str]  # from a file's path to a short digest of its contents


def identity(path: str, reads_large_images: bool = True) -> str:
    """A short digest of a file's contents."""
    try:
        is_read = reads_large_images and not path.lower().endswith(VIDEO_TYPES)
        if is_read or os.path.getsize(path) < LARGE:
            return files.content_digest(path)[:16]
    except (OSError, BadRow):
        return digest_of(path)  # its row will be skipped
    return digest_of((os.path.getsize(path), files.fingerprint(path)))


def digest_of(value: object) -> str:
    return hashlib.sha1(repr(value).encode()).hexdigest()[:16]


def thumbnails_of(digests: Identities) -> dict[str, copies.Thumbnail | None]:
    """A thumbnail of each distinct image, or None if it is damaged. A lone image needs none."""
    distinct = {digest: path for path, digest in digests.items()}
    images = [distinct[digest] for digest in sorted(distinct)]
    images = [path for path in images if not path.lower().endswith(VIDEO_TYPES)]
    if len(images) < 2:
        return {}
    return files.of_each_file(copies.thumbnail_of, images, "comparing image")


def merge_copies(digests: Identities, thumbnails: dict[str, Any]) -> Identities:
    """Map each path to the smallest content digest in its cluster of near-duplicate images."""
    clusters = copies.Clusters()
    for a, b in copies.find(thumbnails):
        clusters.join(digests[a], digests[b])
    return {path: clusters.root(digest) for path, digest in digests.items()}


def identities(paths: Iterable[str]) -> Identities:
    digests = files.of_each_file(identity, paths)
    return merge_copies(digests, thumbnails_of(digests))


def column_value(sample: Sample, column: str) -> str:
    """A sample's value in a column, ignoring case and whitespace in both the name and the value."""

    def plain(text: object) -> str:
        return " ".join(unicodedata.normalize("NFC", str(text)).casefold().split())

    for name, value in (sample.columns or {}).items():
        if plain(name) == plain(column) and value is not None:
            return plain(int(value) if isinstance(value, float) and value.is_integer() else value)
    return ""


class Subjects:
    """Groups rows by subject, so that no subject is in both the training and validation sets.

    A row's subjects are its images, or its prompt if it has none. With --split-by, rows with equal
    values in that column share one subject, as does any other row that has one of their images.
    """

    def __init__(self, samples: Sequence[Sample], column: str | None, known: Any = None) -> None:
        paths = (path for sample in samples for path in sample.media)
        self.digests = known or files.of_each_file(identity, paths)
        thumbnails = thumbnails_of(self.digests)
        self.known: Identities = known or merge_copies(self.digests, thumbnails)

        unreadable = {self.digests[path] for path, small in thumbnails.items() if not small}
        self.damaged = {path for path, digest in self.digests.items() if digest in unreadable}

        self.column = column
        self.groups = copies.Clusters()
        if not column:
            return

        for sample in samples:
            if marks := self.column_marks(sample):
                for subject in self.shown(sample):
                    self.groups.join(marks[0], subject)
        if blank := sum(not self.column_marks(sample) for sample in samples):
            if blank == len(samples):
                names = list({name: None for sample in samples for name in sample.columns or ()})
                fail(f"--split-by {column} is not one of the data's extra columns, {names[:20]}")
            print0(f"{blank} rows have no value for {column!r}, so they are split by image only")

    def shown(self, sample: Sample) -> list[str]:
        return [self.known[path] for path in sample.media] or [digest_of(sample.turns[:-1])]

    def column_marks(self, sample: Sample) -> list[str]:
        value = column_value(sample, self.column) if self.column else ""
        return [GROUP + digest_of(value)] if value else []

    def of(self, sample: Sample) -> list[str]:
        """The digests of a sample's subjects, which also serve as stable random numbers."""
        return [self.groups.root(name).removeprefix(GROUP) for name in self.shown(sample)]

    def marks(self, samples: Iterable[Sample]) -> set[str]:
        """The digests by which a later run recognises these rows' files and values."""
        digests: set[str] = set()
        for sample in samples:
            digests.update(self.digests[path] for path in sample.media)
            digests.update(self.shown(sample), self.column_marks(sample))
        return digests

    def marked(self, samples: Iterable[Sample], marks: set[str]) -> set[str]:
        """The subjects of these rows that an earlier run's `marks` belong to."""
        subjects: set[str] = set()
        for sample in samples if marks else ():
            for path, subject in zip(sample.media or [""], self.of(sample), strict=True):
                names = [self.digests.get(path), self.known.get(path), *self.column_marks(sample)]
                if subject in marks or not marks.isdisjoint(names):
                    subjects.add(subject)
        return subjects


class Quota(NamedTuple):
    """How much to hold out."""

    fraction: float  # the fraction of subjects, selected by digest
    fewest: int  # the minimum number of subjects, even if that exceeds the fraction
    most_rows: float  # the most rows that the fraction may select
    limit: float = math.inf  # a hard limit on the number of rows


def held_subjects(
    candidates: set[str],
    rows: Counter[str],
    quota: Quota,
    held_before: Collection[str] = (),
    to_validate: Iterable[set[str]] = (),
    to_train: Iterable[set[str]] = (),
) -> set[str]:
    """Choose the subjects to hold out. `rows` is the number of rows of each subject.

    Each class in `to_validate` gets one if it can spare one, and each in `to_train` keeps one.
    The smallest digests are chosen, so an image tends to stay in its split when the data changes.
    """
    held = set(held_before)
    count = sum(rows[subject] for subject in held)
    classes_of = defaultdict(list)
    for members in to_train:
        remaining = members - held
        for subject in remaining:
            classes_of[subject].append(remaining)

    def hold(subject: str) -> None:
        nonlocal count
        is_the_last = any(len(remaining) == 1 for remaining in classes_of[subject])
        if subject not in held and not is_the_last and count + rows[subject] <= quota.limit:
            held.add(subject)
            count += rows[subject]
            for remaining in classes_of[subject]:
                remaining.remove(subject)

    lacking = [members for members in to_validate if len(members) > 1 and not members & held]
    for subject in sorted(min(members & candidates) for members in lacking if members & candidates):
        hold(subject)

    for subject in sorted(candidates - held):
        is_drawn = int(subject, 16) < quota.fraction * 16**16
        is_wanted = is_drawn and count + rows[subject] <= quota.most_rows
        is_enough = len(held) >= quota.fewest and not is_wanted
        if held and (is_enough or len(held) == len(rows) - 1):
            break
        hold(subject)
    return held


def hold_out(
    samples: list[Sample], about: Callable[[Sample], Iterable[object]], held: Collection[object]
) -> tuple[list[Sample], list[Sample], list[Skip]]:
    """Returns the training rows, the validation rows, and the rows skipped to prevent leakage."""
    val = [sample for sample in samples if any(subject in held for subject in about(sample))]

    # A held-out row may contain other images too, which must not be trained on either.
    shown = {subject for sample in val for subject in about(sample)}
    train, skipped = [], []
    for sample in samples:
        if shown.isdisjoint(about(sample)):
            train.append(sample)
        elif not any(subject in held for subject in about(sample)):
            reason = "it shares an image with a row that --val-fraction holds out"
            skipped.append(Skip(sample.file, sample.row, reason))
    return train, val, skipped


def unseen_rows(val: list[Sample], train: list[Sample], known: Identities) -> list[Sample]:
    """The validation rows that are not also training rows."""

    def essence(sample: Sample) -> object:
        texts = [" ".join(turn.content.split()) for turn in sample.turns if turn.role != "system"]
        extras = sample.objects, sample.spans, sample.calls
        return *(known[path] for path in sample.media), *texts, *extras

    duplicates = set(map(essence, val)).intersection(map(essence, train))
    return [sample for sample in val if essence(sample) not in duplicates]


def fixed_sample(samples: list[Sample], size: int, seed: int) -> list[Sample]:
    """A seeded subset of `size` samples, which keeps an image's captions together if they fit."""
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.question].append(sample)
    shuffled = random.Random(seed).sample(list(groups.values()), len(groups))
    chosen = [sample for group in shuffled for sample in group][:size]
    return sorted(chosen, key=lambda sample: sample.index)


def with_wrong_images(
    samples: list[Sample], subjects: Subjects, seed: int, spare: Sequence[Sample] = ()
) -> list[Sample]:
    """Shuffle images and videos between samples, as a control. With only one, use `spare` too."""
    known = subjects.known
    swaps = {known[path]: path for path in subjects.damaged}  # so that the same rows are skipped
    for kind in ("images", "videos"):
        paths = {known[path]: path for sample in samples for path in getattr(sample, kind)}
        paths = {name: path for name, path in paths.items() if name not in swaps}
        for path in (path for sample in spare for path in getattr(sample, kind)):
            if len(paths) != 1:
                break
            if path not in subjects.damaged:
                paths.setdefault(known[path], path)
        names = list(paths)
        random.Random(seed).shuffle(names)
        for name, next_name in zip(names, names[1:] + names[:1], strict=True):
            swaps[name] = paths[next_name]

    def swapped(paths: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(swaps[known[path]] for path in paths)

    return [replace(row, images=swapped(row.images), videos=swapped(row.videos)) for row in samples]
