"""Near-duplicate detection: finds images that are resized or recompressed copies of each other.

Candidates are the nearest neighbours among thumbnails. They are then compared at higher resolution,
so that two scans of one form that differ in only a few words are not counted as duplicates.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFilter

from vltune.data.images import open_image
from vltune.errors import BadRow
from vltune.progress import Bar

SIDE = 8  # a thumbnail's width and height
DETAIL = 512  # the longest side at which two images are compared
NEIGHBOURS = 8
MOST_MISSES = 2  # failed comparisons allowed per image, which bounds the total work
LEAF = 1024  # the largest number of images that are compared pairwise
TREES = 4

# The largest allowed pixel difference between duplicates, as a fraction of the image's contrast.
THUMBNAIL_TOLERANCE = 0.12
DETAIL_TOLERANCE = 0.1


class Thumbnail(NamedTuple):
    pixels: bytes  # SIDE x SIDE, in RGB
    contrast: int  # the largest max - min of any one channel


def thumbnail_of(path: str) -> Thumbnail | None:
    with suppress(BadRow):  # its row will be skipped
        image = open_image(path, at_least=16 * SIDE)
        contrast = max(high - low for low, high in image.getextrema())  # type: ignore[misc]
        pixels = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=8).tobytes()
        return Thumbnail(pixels, contrast)
    return None


def leaves(
    points: torch.Tensor, places: torch.Tensor, generator: torch.Generator
) -> Iterator[torch.Tensor]:
    """A random projection tree: close points mostly end up in the same leaf."""
    if len(places) <= LEAF:
        yield places
        return
    direction = torch.randn(points.shape[1], generator=generator)
    order = (points[places] @ direction).argsort(stable=True)
    for half in places[order].chunk(2):
        yield from leaves(points, half, generator)


def candidates(thumbnails: Sequence[Thumbnail]) -> list[tuple[int, int]]:
    """The pairs of nearest neighbours whose thumbnails are within tolerance, closest first."""
    raw = np.frombuffer(b"".join(thumbnail.pixels for thumbnail in thumbnails), dtype=np.uint8)
    points = torch.tensor(raw.reshape(len(thumbnails), -1)).float()
    contrasts = torch.tensor([thumbnail.contrast for thumbnail in thumbnails])

    pair_distances: dict[Any, float] = {}  # squared Euclidean distances
    generator = torch.Generator().manual_seed(0)
    for _ in range(TREES if len(points) > LEAF else 1):
        for leaf in leaves(points, torch.arange(len(points)), generator):
            centred = points[leaf] - points[leaf].mean(0)
            distances = torch.cdist(centred, centred).fill_diagonal_(torch.inf)
            nearest = distances.topk(min(NEIGHBOURS, len(leaf) - 1), largest=False).indices
            a, b = leaf.repeat_interleave(nearest.shape[1]), leaf[nearest.flatten()]

            diffs = points[a] - points[b]
            allowed = THUMBNAIL_TOLERANCE * torch.minimum(contrasts[a], contrasts[b])
            agree = diffs.abs().amax(1) <= allowed
            pairs = torch.stack([a, b], dim=1)[agree].sort(1).values.tolist()
            squared = diffs[agree].square().sum(1).tolist()
            pair_distances.update(zip(map(tuple, pairs), squared, strict=True))
    return sorted(pair_distances, key=lambda pair: (pair_distances[pair], pair))


def look_alike(a: Image.Image, b: Image.Image) -> bool:
    """Whether two greyscale images match everywhere, after blurring out compression artifacts."""
    width, height = min(a.width, b.width), min(a.height, b.height)  # a copy may be stretched
    scale = min(1 / 2, DETAIL / max(width, height))
    size = max(1, round(scale * width)), max(1, round(scale * height))
    blurred = [
        x.resize(size, Image.Resampling.BILINEAR).filter(ImageFilter.BoxBlur(1)) for x in (a, b)
    ]
    first, second = (np.asarray(image, dtype=np.int16) for image in blurred)
    diffs = np.abs(first - second)
    contrast = min(np.ptp(np.asarray(image)) for image in (a, b))

    # Compression artifacts appear along every edge, whereas a changed word is a local outlier.
    edges = np.abs(first - np.roll(first, 1, 0)) + np.abs(first - np.roll(first, 1, 1))
    edge_noise = np.quantile(diffs[edges >= edges.mean()], 0.9)
    faint_mark = np.ptp(first) / 5  # on a blank page, blurring leaves little of a small mark
    return diffs.max() <= min(DETAIL_TOLERANCE * contrast, 3 + 4 * edge_noise, faint_mark)


def find(thumbnails: dict[str, Any]) -> list[tuple[str, str]]:
    """Pairs of near-duplicate paths, enough to connect each cluster of duplicates."""
    readable = [path for path, thumbnail in thumbnails.items() if thumbnail]
    if len(readable) < 2:
        return []

    @lru_cache(16)
    def grey(index: int) -> Image.Image:
        return open_image(readable[index], at_least=2 * DETAIL).convert("L")

    pairs = candidates([thumbnails[path] for path in readable])
    copies = []
    clusters = Clusters()
    misses = Counter[int]()
    with Bar("comparing similar pair", len(pairs)) as bar:
        for a, b in pairs:
            bar.update()
            if clusters.root(a) == clusters.root(b) or min(misses[a], misses[b]) >= MOST_MISSES:
                continue
            with suppress(BadRow):
                if look_alike(grey(a), grey(b)):
                    clusters.join(a, b)
                    copies.append((readable[a], readable[b]))
                    continue
            misses.update((a, b))
    return copies


class Clusters:
    """Disjoint sets (union-find). A set's root is its smallest member."""

    def __init__(self) -> None:
        self.parents: dict[Any, Any] = {}

    def root(self, member: Any) -> Any:
        path = []
        while member in self.parents:
            path.append(member)
            member = self.parents[member]
        self.parents.update(dict.fromkeys(path, member))
        return member

    def join(self, a: Any, b: Any) -> None:
        least, other = sorted((self.root(a), self.root(b)))
        if least != other:
            self.parents[other] = least
