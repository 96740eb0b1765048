"""Keeping validation apart from training. An image is its bytes, whatever its name or shard."""

import hashlib
import os
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from vltune import files
from vltune.data.images import open_header
from vltune.data.samples import Sample, Skip
from vltune.errors import BadRow

LARGE = 2**24  # a larger file, as a rule a video, is known by its size and its two ends
Identities = dict[str, str]  # from a file's path to a short digest of its contents


def identity(path: str) -> str:
    try:
        if os.path.getsize(path) < LARGE:
            return files.content_digest(path)[:16]
    except (OSError, BadRow):
        return digest_of(path)  # its row will be skipped
    return digest_of((os.path.getsize(path), files.fingerprint(path)))


def digest_of(value: object) -> str:
    return hashlib.sha1(repr(value).encode()).hexdigest()[:16]


def identities(samples: Iterable[Sample]) -> Identities:
    return files.of_each_file(identity, (path for sample in samples for path in sample.media))


def subjects(sample: Sample, known: Identities) -> list[str]:
    """What a row is about: its images, or else its words."""
    return [known[path] for path in sample.media] or [digest_of(sample.turns[:-1])]


def held_subjects(everything: set[str], fraction: float, trained_on: Collection[str]) -> set[str]:
    """A digest is a random number that stays with its image, and so its side does too."""
    candidates = sorted(everything.difference(trained_on) or everything)
    held = [subject for subject in candidates if int(subject, 16) < fraction * 16**16]
    if len(held) == len(everything):
        held.pop()
    return set(held or candidates[:1])


def hold_out(
    samples: list[Sample], about: Callable[[Sample], Iterable[object]], held: Collection[object]
) -> tuple[list[Sample], list[Sample], list[Skip]]:
    """The rows to train on, those `about` a held subject, and those that would tie the two."""
    val = [sample for sample in samples if any(subject in held for subject in about(sample))]

    # A held-out row may show further images. Those cannot be trained on either.
    shown = {subject for sample in val for subject in about(sample)}
    train, between = [], []
    for sample in samples:
        if shown.isdisjoint(about(sample)):
            train.append(sample)
        elif not any(subject in held for subject in about(sample)):
            reason = "it shares an image with a row that --val-fraction holds out"
            between.append(Skip(sample.file, sample.row, reason))
    return train, val, between


def unseen_rows(val: list[Sample], train: list[Sample], known: Identities) -> list[Sample]:
    """The validation rows that are not also training rows."""

    def essence(sample: Sample) -> object:
        said = [" ".join(turn.content.split()) for turn in sample.turns if turn.role != "system"]
        return *(known[path] for path in sample.media), *said, sample.objects

    doubles = set(map(essence, val)).intersection(map(essence, train))
    return [sample for sample in val if essence(sample) not in doubles]


def fixed_sample(samples: list[Sample], size: int, seed: int) -> list[Sample]:
    """So many samples, with all the captions of an image together where that fits."""
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.question].append(sample)
    shuffled = random.Random(seed).sample(list(groups.values()), len(groups))
    chosen = [sample for group in shuffled for sample in group][:size]
    return sorted(chosen, key=lambda sample: sample.index)


def is_readable(image: str) -> bool:
    with suppress(BadRow), open_header(image):
        return True
    return False


def with_wrong_images(
    samples: list[Sample], known: Identities, seed: int, spare: Sequence[Sample] = ()
) -> list[Sample]:
    """The control: each image and video is swapped for another. A lone one gets a `spare` row's."""
    images = {path for sample in samples for path in sample.images}
    damaged = {path for path in images if not is_readable(path)}
    other = {known[path]: path for path in damaged}  # their rows are skipped, and no others
    for kind in ("images", "videos"):
        paths = {known[path]: path for sample in samples for path in getattr(sample, kind)}
        paths = {name: path for name, path in paths.items() if name not in other}
        for path in (path for sample in spare for path in getattr(sample, kind)):
            if len(paths) != 1:
                break
            paths.setdefault(known[path], path)
        names = list(paths)
        random.Random(seed).shuffle(names)
        for name, after in zip(names, names[1:] + names[:1], strict=True):
            other[name] = paths[after]

    def swapped(paths: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(other[known[path]] for path in paths)

    return [replace(own, images=swapped(own.images), videos=swapped(own.videos)) for own in samples]
