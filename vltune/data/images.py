"""Reads image files: their headers, and their pixels as RGB."""

import importlib.util
import io
import random
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from vltune.errors import BadRow

MAX_PIXELS = 160_000_000
ORIENTATION = 0x0112  # the EXIF tag
IMAGE_TYPES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
RARER_IMAGE_TYPES = (".jfif", ".jpe", ".avif", ".heic", ".heif", ".jp2", ".ppm", ".pgm", ".tga")
VIDEO_TYPES = (".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv", ".flv")
BASE64_IMAGE = re.compile(
    r"(/9j/|iVBORw0KGg|R0lGOD|UklGR|Qk[0-3]|SUkqA|TU0AK)[A-Za-z0-9+/\s]++=*+\s*+"
)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_TYPES + RARER_IMAGE_TYPES)


def has_more_pages(file: Image.Image) -> bool:
    """Whether the file has more pages or frames, not counting thumbnails of the first."""
    if file.format not in ("TIFF", "GIF", "PNG", "WEBP") or not getattr(file, "is_animated", False):
        return False
    if file.format != "TIFF":
        return True
    file.seek(1)
    is_reduced_copy = file.getexif().get(254, 0) & 1  # the tag NewSubfileType
    file.seek(0)
    return not is_reduced_copy


def open_any(stream: io.BufferedReader) -> Image.Image:
    """Open an image. HEIC photos from phones need the optional pillow-heif plugin."""
    if stream.peek(12)[4:11] in (b"ftyphei", b"ftyphev"):
        if not importlib.util.find_spec("pillow_heif"):
            raise ValueError("it is a HEIC photo, which needs: pip install pillow-heif")
        importlib.import_module("pillow_heif").register_heif_opener()
    return Image.open(stream)


def is_base64(text: str) -> bool:
    """Whether the text is a base64-encoded image without a `data:` prefix."""
    return len(text) > 60 and bool(BASE64_IMAGE.fullmatch(text))


@contextmanager
def open_header(path: str) -> Iterator[Image.Image]:
    """Open an image without decoding its pixels. An error in reading it is raised as `BadRow`."""
    try:
        # Given a path instead of a stream, Pillow memory-maps some TIFFs and garbles rotated ones.
        with (
            open(path, "rb") as stream,
            warnings.catch_warnings(action="ignore"),
            open_any(stream) as file,
        ):
            if file.width * file.height > MAX_PIXELS:
                size = f"{file.width} x {file.height}"
                raise ValueError(f"{size} is over the limit of {MAX_PIXELS:,} pixels")
            if has_more_pages(file):
                raise ValueError("it has several pages or frames; save each as a separate image")
            yield file
    except MemoryError:
        raise  # running out of memory does not mean that the image is bad
    except Image.DecompressionBombError:  # Pillow's global limit, which we leave unchanged
        limit = min(MAX_PIXELS, 2 * int(Image.MAX_IMAGE_PIXELS or 0))
        problem = f"it is over the limit of {limit:,} pixels"
        raise BadRow(f"cannot read image {path}: {problem}") from None
    except Image.UnidentifiedImageError:
        if path.lower().endswith(VIDEO_TYPES):
            hint = "only train_qwen3vl.py supports videos"
            raise BadRow(f"{path} is a video, not an image; {hint}") from None
        raise BadRow(f"cannot read image {path}: it is corrupt or in an unknown format") from None
    except Exception as error:  # each decoder has its own errors
        if "out of memory" in str(error):
            raise MemoryError from None
        raise BadRow(f"cannot read image {path}: {error}") from None


def upright_size(path: str) -> tuple[int, int]:
    """The image's width and height after EXIF rotation."""
    with open_header(path) as file:
        is_on_its_side = file.getexif().get(ORIENTATION, 1) in (5, 6, 7, 8)
        if is_on_its_side and file.format != "TIFF":  # Pillow already swaps a TIFF's sides
            return file.height, file.width
        return file.size


def some_sizes(paths: Sequence[str], most: int) -> list[tuple[int, int]]:
    """The header sizes of a fixed random subset of images. Unreadable ones are reported later."""
    distinct = list(dict.fromkeys(paths))
    sizes = []
    for path in random.Random(0).sample(distinct, min(most, len(distinct))):
        with suppress(BadRow), open_header(path) as file:
            sizes.append(file.size)
    return sizes


def open_image(path: str, blend: bool = True, at_least: int = 0) -> Image.Image:
    """Load as RGB with EXIF rotation. `at_least` lets a JPEG decode faster, down to that size."""
    with open_header(path) as file:
        if at_least:
            file.draft(None, (at_least, at_least))
        image = ImageOps.exif_transpose(file)
    return as_rgb(image, blend)


def as_rgb(image: Image.Image, blend: bool = True) -> Image.Image:
    """Convert to RGB, compositing transparency onto white, or black if white would hide the image.

    Without `blend`, only fully transparent pixels turn white, and the others keep their colour.
    """
    # Images with more than 8 bits per pixel, such as scans, are min-max scaled to 0-255.
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        low, high = values.min(), values.max()
        if low == high:
            low, high = 0, 65535
        stretched = (values - low) / (high - low) * 255
        image = Image.fromarray(stretched.round().clip(0, 255).astype(np.uint8))

    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
        if not blend:
            alpha = alpha.point(lambda value: 255 if value else 0)
        on_white = Image.composite(image, Image.new("RGBA", image.size, "white"), alpha)
        if on_white.convert("L").getextrema()[0] == 255 and alpha.getbbox():  # a white icon
            on_black = Image.composite(image, Image.new("RGBA", image.size, "black"), alpha)
            return on_black.convert("RGB")
        image = on_white
    return image if image.mode == "RGB" else image.convert("RGB")


def standardise(pixels: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Normalise uint8 pixels of shape (..., 3, height, width) for the vision encoder."""
    channels = zip(pixels.unbind(-3), mean, std, strict=True)
    return torch.stack([(channel / 255 - m) / s for channel, m, s in channels], dim=-3)
