"""Image files: what their headers tell, and their pixels."""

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
    """Whether the file holds further pictures, and not just smaller copies of its first."""
    if file.format not in ("TIFF", "GIF", "PNG", "WEBP") or not getattr(file, "is_animated", False):
        return False
    if file.format != "TIFF":
        return True
    file.seek(1)
    is_reduced_copy = file.getexif().get(254, 0) & 1  # the tag NewSubfileType
    file.seek(0)
    return not is_reduced_copy


def open_any(stream: io.BufferedReader) -> Image.Image:
    """Pillow reads a phone's HEIC photos only with an extra."""
    if stream.peek(12)[4:11] in (b"ftyphei", b"ftyphev"):
        if not importlib.util.find_spec("pillow_heif"):
            raise ValueError("it is a HEIC photo, which needs: pip install pillow-heif")
        importlib.import_module("pillow_heif").register_heif_opener()
    return Image.open(stream)


def is_base64(text: str) -> bool:
    """Whether a cell holds an image itself, with no data: before it."""
    return len(text) > 60 and bool(BASE64_IMAGE.fullmatch(text))


@contextmanager
def open_header(path: str) -> Iterator[Image.Image]:
    """An image whose pixels are not read yet. Whatever goes wrong with it makes a bad row."""
    try:
        # Given a name, Pillow maps some TIFFs into memory, and scrambles those that are rotated.
        with (
            open(path, "rb") as stream,
            warnings.catch_warnings(action="ignore"),
            open_any(stream) as file,
        ):
            if file.width * file.height > MAX_PIXELS:
                size = f"{file.width} x {file.height}"
                raise ValueError(f"{size} is over the limit of {MAX_PIXELS:,} pixels")
            if has_more_pages(file):
                raise ValueError("it has several pages or frames; save each as an image of its own")
            yield file
    except MemoryError:
        raise  # the machine's fault, not the image's
    except Image.DecompressionBombError:  # Pillow's own guard, which stays as the host has set it
        limit = min(MAX_PIXELS, 2 * int(Image.MAX_IMAGE_PIXELS or 0))
        raise BadRow(
            f"cannot read image {path}: it is over the limit of {limit:,} pixels"
        ) from None
    except Image.UnidentifiedImageError:
        if path.lower().endswith(VIDEO_TYPES):
            raise BadRow(
                f"{path} is a video and no image; only train_qwen3vl.py takes a `video`"
            ) from None
        raise BadRow(f"cannot read image {path}: it is damaged, or no kind of image") from None
    except Exception as error:  # each decoder has its own errors
        if "out of memory" in str(error):
            raise MemoryError from None
        raise BadRow(f"cannot read image {path}: {error}") from None


def upright_size(path: str) -> tuple[int, int]:
    """Width and height, once the image is turned as its EXIF says."""
    with open_header(path) as file:
        is_on_its_side = file.getexif().get(ORIENTATION, 1) in (5, 6, 7, 8)
        if is_on_its_side and file.format != "TIFF":  # Pillow gives those their upright size
            return file.height, file.width
        return file.size


def some_sizes(paths: Sequence[str], most: int) -> list[tuple[int, int]]:
    """The stored sizes of a fixed sample of the images. A bad one is left for its row to report."""
    distinct = list(dict.fromkeys(paths))
    sizes = []
    for path in random.Random(0).sample(distinct, min(most, len(distinct))):
        with suppress(BadRow), open_header(path) as file:
            sizes.append(file.size)
    return sizes


def open_image(path: str, blend: bool = True, at_least: int = 0) -> Image.Image:
    """An upright RGB image. With `at_least`, a JPEG is decoded faster, at that side or more."""
    with open_header(path) as file:
        if at_least:
            file.draft(None, (at_least, at_least))
        image = ImageOps.exif_transpose(file)
    return as_rgb(image, blend)


def as_rgb(image: Image.Image, blend: bool = True) -> Image.Image:
    """With any transparency on white, or on black if that would hide the image.

    Without `blend` only wholly transparent pixels turn white, and the others keep their colour.
    """
    # Scans with more than 8 bits are stretched over 0 to 255.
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
            return Image.composite(image, Image.new("RGBA", image.size, "black"), alpha).convert(
                "RGB"
            )
        image = on_white
    return image if image.mode == "RGB" else image.convert("RGB")


def standardise(pixels: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """From bytes of shape (..., 3, height, width) to what a tower expects."""
    channels = zip(pixels.unbind(-3), mean, std, strict=True)
    return torch.stack([(channel / 255 - m) / s for channel, m, s in channels], dim=-3)
