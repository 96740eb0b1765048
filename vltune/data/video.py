"""Chosen frames of a video file, without decoding the rest. This needs the extra `av`."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from vltune.data.images import as_rgb, open_image
from vltune.data.samples import Span
from vltune.errors import BadRow, fail, require
from vltune.files import content_digest, json_line, write_by_content

# MP4, MOV, MKV and WebM. In others, such as AVI and MPEG-TS, a jump may land on another frame than
# it was meant to, so they are decoded from the start.
EXACT_TIMES = ("mov", "matroska")
FRAME_LIST = ".frames"


class Clip(NamedTuple):
    """A video's table of contents."""

    path: str
    seconds: np.ndarray  # (frames,): when each is shown, in order, from the first at 0
    length: float  # in seconds
    times: np.ndarray  # the same in the stream's own ticks
    keyframes: np.ndarray  # the times of the frames that decoding can start from


@contextmanager
def open_stream(path: str) -> Iterator[Any]:
    """A file's video stream. Whatever goes wrong with it makes a bad row."""
    av = require("av")
    if int(av.__version__.partition(".")[0]) < 17:  # which first lists a stream's frames
        fail(f"video needs av 17 or later, and this is {av.__version__}: pip install -U av")
    local = {"protocol_whitelist": "file"}  # a playlist could name an address to fetch
    try:
        with av.open(os.path.abspath(path), options=local, metadata_errors="ignore") as file:
            stream = file.streams.best("video")
            if stream is None:
                raise ValueError("it has no pictures")
            yield stream
    except MemoryError:
        raise  # the machine's fault, not the clip's
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadRow(f"cannot read video {path}: {reason}") from None


def open_clip(path: str) -> Clip:
    if path.endswith(FRAME_LIST):
        listed = json.loads(Path(path).read_text())
        numbers = np.arange(len(listed["frames"]))
        return Clip(path, numbers / listed["rate"], len(numbers) / listed["rate"], numbers, numbers)
    changed = os.stat(path).st_mtime_ns if os.path.exists(path) else None
    return list_frames(path, changed)


def write_frame_list(frames: Sequence[str], rate: float, out: str) -> str:
    """Images that are one clip become one small file, so that everything else deals in paths."""
    digests = [content_digest(frame) for frame in frames]
    content = json_line({"frames": frames, "rate": rate, "digests": digests})
    return write_by_content(content, Path(out, "images"), FRAME_LIST)


def choose_frames(clip: Clip, span: Span, rate: float, fewest: int, most: int) -> np.ndarray:
    """The numbers of frames that are evenly spaced over a span, about `rate` to a second."""
    start = span[0] or 0.0
    stop = clip.length if span[1] is None else min(span[1], clip.length)
    if start >= stop:
        raise BadRow(
            f"the span from {start:g} s is outside its video, which lasts {clip.length:.1f} s"
        )

    # A still screen may have no frame of its own within the span. Then the one before is showing.
    first = min(int(clip.seconds.searchsorted(start - 1e-6)), len(clip.seconds) - 1)
    last = max(int(clip.seconds.searchsorted(stop + 1e-6)) - 1, 0)
    first = min(first, last)
    count = int(round((stop - start) * rate, 6))
    count = len(clip.seconds) if clip.path.endswith(FRAME_LIST) else max(count, fewest)
    count = min(count, most, last - first + 1)
    moments = np.linspace(clip.seconds[first], clip.seconds[last], count)
    places = np.interp(moments, clip.seconds, np.arange(len(clip.seconds)))
    return places.round(6).round().astype(int)


@lru_cache(maxsize=64)
def list_frames(path: str, _changed: int | None) -> Clip:
    """Go through the packets undecoded. A header may have no count, and the rate may vary."""
    times, keyframes = [], []
    with open_stream(path) as stream:
        file = stream.container
        packets = 0
        end = 0.0  # in seconds; the sound may outlast the pictures
        for packet in file.demux():
            if not packet.size:
                continue
            time = packet.dts if packet.pts is None else packet.pts
            if time is not None:
                end = max(end, (time + (packet.duration or 0)) * float(packet.time_base))
            if packet.stream.index != stream.index:
                continue

            if time is None:
                raise ValueError("its frames have no times; save it as MP4")
            if packet.is_corrupt:
                raise ValueError("it is damaged or cut short")
            packets += 1
            if packet.is_keyframe:
                keyframes.append(time)
            if not packet.is_discard:  # a trimmed clip keeps some frames only to decode others
                times.append(time)

        # In a clip that was cut by copying, what comes before the first keyframe cannot be decoded.
        first = min(keyframes, default=-math.inf)
        times = [time for time in times if time >= first]
        if not times:
            raise ValueError("it has no frames")
        ends_early = "matroska" in file.format.name and end + 1 < (file.duration or 0) / 1e6
        if ends_early or packets < len(stream.index_entries):
            raise ValueError("it is damaged or cut short")
        ticks = np.sort(times)
        seconds = (ticks - ticks[0]) * float(stream.time_base)
        is_mpg = file.format.name == "mpeg"
        rate = float(stream.average_rate or stream.guessed_rate or 1)

    # Containers round their times. Where the stated rate fits them all, it is the more exact.
    # An .mpg leaves some frames' times out, and what is filled in may be a few frames off.
    even = np.arange(len(ticks)) / rate
    if np.abs(seconds - even).max() < (4 if is_mpg else 0.25) / rate:
        return Clip(path, even, len(ticks) / rate, ticks, np.sort(keyframes))
    return Clip(path, seconds, seconds[-1] + np.median(np.diff(seconds)), ticks, np.sort(keyframes))


def read_frames(clip: Clip, numbers: Iterable[int]) -> Iterator[Image.Image]:
    """The frames with these rising numbers, upright, and one at a time."""
    if clip.path.endswith(FRAME_LIST):
        paths = json.loads(Path(clip.path).read_text())["frames"]
        for number in numbers:
            yield open_image(paths[number])
        return

    with open_stream(clip.path) as stream:
        file = stream.container
        can_jump = file.format.name.startswith(EXACT_TIMES)
        decoded = file.decode(stream)
        reached = -1  # the number of the last frame decoded
        frame: Any = None
        for number in numbers:
            # Jump only if a keyframe lies on the way. Otherwise going on from here is shorter.
            starts = clip.keyframes[clip.keyframes <= clip.times[number]]
            if can_jump and len(starts) and starts[-1] > clip.times[max(reached, 0)]:
                file.seek(int(starts[-1]), stream=stream)
                decoded = file.decode(stream)

            while reached < number:
                frame = next(decoded, None)
                if frame is None or frame.is_corrupt:
                    raise ValueError(f"it is damaged at or before frame {number}")
                reached += 1
                if can_jump:
                    reached = int(clip.times.searchsorted(frame.pts, "right")) - 1
            if reached > number:
                raise ValueError(f"frame {number} is missing")
            yield upright(frame)


def upright(frame: Any) -> Image.Image:
    """Phones store their frames turned, and some mirrored. A matrix says how to show them."""
    if frame.format.name.startswith("gray16"):  # a scan uses only a part of that range
        image = as_rgb(Image.fromarray(frame.to_ndarray(format="gray16le")))
    else:
        image = frame.to_image()

    stated = frame.side_data.get("DISPLAYMATRIX")
    if stated is None:
        return image

    # It takes x, y to ax + cy, bx + dy.
    a, b, _, c, d, *_ = np.frombuffer(bytes(stated), dtype=np.int32).tolist()
    if abs(b) > abs(a):
        image = image.transpose(Image.Transpose.TRANSPOSE)
        a, d = c, b
    if a < 0:
        image = ImageOps.mirror(image)
    return ImageOps.flip(image) if d < 0 else image
