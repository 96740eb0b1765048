"""Keeping validation apart from training. An image is its pixels, whatever its name or format."""

import hashlib
import os
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from vltune import files
from vltune.data.images import VIDEO_TYPES, open_header, open_image
from vltune.data.samples import Sample, Skip
from vltune.errors import BadRow

LARGE = 2**24  # a larger video is known by its size and its two ends
DECODED_FILES, DECODED_BYTES = 5000, 2**28  # a set of no more is decoded whole, in seconds
Identities = dict[str, str]  # from a file's path to a short digest of its contents


def identity(path: str, reads_large_images: bool = True) -> str:
    """Of a file's bytes."""
    try:
        is_read = reads_large_images and not path.lower().endswith(VIDEO_TYPES)
        if is_read or os.path.getsize(path) < LARGE:
            return files.content_digest(path)[:16]
    except (OSError, BadRow):
        return digest_of(path)  # its row will be skipped
    return digest_of((os.path.getsize(path), files.fingerprint(path)))


def pixel_digest(path: str) -> str:
    with suppress(BadRow):
        image = open_image(path)
        return digest_of((image.size, hashlib.sha1(image.tobytes()).digest()))
    return path


def possible_twins(paths: Collection[str]) -> list[str]:
    """The images to decode: all of a small set, and else those with one name in several formats."""
    if len(paths) <= DECODED_FILES:
        size = sum(os.path.getsize(path) for path in paths if os.path.exists(path))
        if size <= DECODED_BYTES:
            return list(paths)

    names = {path: os.path.splitext(os.path.basename(path)) for path in paths}
    formats = Counter(stem for stem, _ in set(names.values()))
    return [path for path, (stem, _) in names.items() if formats[stem] > 1]


def digest_of(value: object) -> str:
    return hashlib.sha1(repr(value).encode()).hexdigest()[:16]


def identities(samples: Sequence[Sample]) -> Identities:
    """Files with the same pixels all get the least of their bytes' digests."""
    known = files.of_each_file(identity, (path for sample in samples for path in sample.media))
    images = dict.fromkeys(path for sample in samples for path in sample.images)
    pixels = files.of_each_file(pixel_digest, possible_twins(images))

    least: dict[str, str] = {}
    for path in sorted(pixels, key=known.__getitem__):
        least.setdefault(pixels[path], known[path])
    twins = {known[path]: least[digest] for path, digest in pixels.items()}
    return {path: twins.get(name, name) for path, name in known.items()}


def subjects(sample: Sample, known: Identities) -> list[str]:
    """What a row is about: its images, or else its words."""
    return [known[path] for path in sample.media] or [digest_of(sample.turns[:-1])]


def held_subjects(
    candidates: list[str],
    rows: Counter[str],
    classes: Iterable[set[str]],
    fraction: float,
    fewest: int,
    most_rows: float,
) -> set[str]:
    """Which images to hold out, given the `rows` about each, and those of each class.

    A digest is a random number that stays with its image. So the least are taken, and an image
    tends to keep its side in a later run on a part of the data.
    """
    candidates = sorted(candidates)
    may_go = set(candidates)
    held = {min(own & may_go) for own in classes if len(own) > 1 and own & may_go}
    count = sum(rows[subject] for subject in held)

    for subject in candidates:
        if subject in held:
            continue
        is_wanted = int(subject, 16) < fraction * 16**16 and count + rows[subject] <= most_rows
        is_enough = len(held) >= fewest and not is_wanted
        if held and (is_enough or len(held) == len(rows) - 1):
            break
        held.add(subject)
        count += rows[subject]
    return held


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
        more = sample.objects, sample.spans, sample.calls
        return *(known[path] for path in sample.media), *said, *more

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
