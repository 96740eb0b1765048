"""Finding the images that are resized or recompressed copies of each other.

Each image's thumbnail nominates its nearest neighbours. Those are then compared in detail, so that
two scans of one form, which differ only in a few words, stay different images.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFilter

from vltune import files
from vltune.data.images import open_image
from vltune.errors import BadRow
from vltune.progress import Bar

SIDE = 8  # of a thumbnail
DETAIL = 512  # the longest side at which two images are compared
NEIGHBOURS = 8
MOST_MISSES = 2  # detailed comparisons of one image that may fail, which bounds their number
LEAF = 1024  # so many images are compared all with all
TREES = 4

# The most that a pixel of a copy may differ, as a fraction of the image's contrast.
THUMBNAIL_TOLERANCE = 0.12
DETAIL_TOLERANCE = 0.1


class Thumbnail(NamedTuple):
    pixels: bytes  # SIDE x SIDE, in RGB
    contrast: int  # from the darkest to the brightest value of any one channel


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
    """The pairs of near neighbours whose thumbnails agree, the nearest first."""
    raw = np.frombuffer(b"".join(thumbnail.pixels for thumbnail in thumbnails), dtype=np.uint8)
    points = torch.tensor(raw.reshape(len(thumbnails), -1)).float()
    contrasts = torch.tensor([thumbnail.contrast for thumbnail in thumbnails])

    found: dict[Any, float] = {}  # from a pair to its squared distance
    generator = torch.Generator().manual_seed(0)
    for _ in range(TREES if len(points) > LEAF else 1):
        for leaf in leaves(points, torch.arange(len(points)), generator):
            centred = points[leaf] - points[leaf].mean(0)
            distances = torch.cdist(centred, centred).fill_diagonal_(torch.inf)
            nearest = distances.topk(min(NEIGHBOURS, len(leaf) - 1), largest=False).indices
            a, b = leaf.repeat_interleave(nearest.shape[1]), leaf[nearest.flatten()]

            gaps = points[a] - points[b]
            allowed = THUMBNAIL_TOLERANCE * torch.minimum(contrasts[a], contrasts[b])
            agree = gaps.abs().amax(1) <= allowed
            pairs = torch.stack([a, b], dim=1)[agree].sort(1).values.tolist()
            found.update(zip(map(tuple, pairs), gaps[agree].square().sum(1).tolist(), strict=True))
    return sorted(found, key=lambda pair: (found[pair], pair))


def look_alike(a: Image.Image, b: Image.Image) -> bool:
    """Whether two grey images agree everywhere, once blurring has removed compression artifacts."""
    width, height = min(a.width, b.width), min(a.height, b.height)  # a copy may be stretched
    scale = min(1 / 2, DETAIL / max(width, height))
    size = max(1, round(scale * width)), max(1, round(scale * height))
    blurred = [
        x.resize(size, Image.Resampling.BILINEAR).filter(ImageFilter.BoxBlur(1)) for x in (a, b)
    ]
    first, second = (np.asarray(image, dtype=np.int16) for image in blurred)
    gaps = np.abs(first - second)
    contrast = min(np.ptp(np.asarray(image)) for image in (a, b))

    # Artifacts lie along all edges of an image. One changed word is a spot that stands out.
    slopes = np.abs(first - np.roll(first, 1, 0)) + np.abs(first - np.roll(first, 1, 1))
    usual_gap = np.quantile(gaps[slopes >= slopes.mean()], 0.9)
    faint_mark = np.ptp(first) / 5  # on a blank page, blurring leaves little of a small mark
    return gaps.max() <= min(DETAIL_TOLERANCE * contrast, 3 + 4 * usual_gap, faint_mark)


def find(paths: Sequence[str]) -> list[tuple[str, str]]:
    """Pairs of copies among some images, enough to connect all copies of each."""
    found = files.of_each_file(thumbnail_of, paths, "comparing image")
    readable = [path for path in paths if found[path]]
    if len(readable) < 2:
        return []

    @lru_cache(16)
    def grey(place: int) -> Image.Image:
        return open_image(readable[place], at_least=2 * DETAIL).convert("L")

    pairs = candidates([found[path] for path in readable])
    copies = []
    joined = Clusters()
    misses = Counter[int]()
    with Bar("comparing similar pair", len(pairs)) as bar:
        for a, b in pairs:
            bar.update()
            if joined.root(a) == joined.root(b) or min(misses[a], misses[b]) >= MOST_MISSES:
                continue
            with suppress(BadRow):
                if look_alike(grey(a), grey(b)):
                    joined.join(a, b)
                    copies.append((readable[a], readable[b]))
                    continue
            misses.update((a, b))
    return copies


class Clusters:
    """Disjoint sets (union-find). Each is named by its least member."""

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
