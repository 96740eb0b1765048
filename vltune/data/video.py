"""Decodes selected frames of a video, skipping the rest where possible. Requires PyAV (`av`)."""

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

# Seeking is exact in MP4, MOV, MKV and WebM. In other containers, such as AVI and MPEG-TS, it may
# land on the wrong frame, so those are decoded from the start.
EXACT_TIMES = ("mov", "matroska")
FRAME_LIST = ".frames"


class Clip(NamedTuple):
    """An index of a video's frames."""

    path: str
    seconds: np.ndarray  # (frames,): sorted timestamps in seconds, starting at 0
    length: float  # in seconds
    times: np.ndarray  # the timestamps in units of the stream's time base
    keyframes: np.ndarray  # the timestamps of the keyframes, in the same units


@contextmanager
def open_stream(path: str) -> Iterator[Any]:
    """Open a file's video stream. An error in reading it is raised as `BadRow`."""
    av = require("av")
    version = tuple(map(int, av.__version__.split(".")[:2]))
    if version < (17, 1):  # 17.0 added `stream.index_entries`, but crashes on MPEG files
        fail(f"video needs av 17.1 or later, but found {av.__version__}; run pip install -U av")

    local = {"protocol_whitelist": "file"}  # otherwise a playlist could make FFmpeg fetch a URL
    # A title may not be UTF-8. Version 19 accepts that by default, and has no option for it.
    any_title = {"metadata_errors": "ignore"} if version < (19, 0) else {}
    try:
        with av.open(os.path.abspath(path), options=local, **any_title) as file:
            stream = file.streams.best("video")
            if stream is None:
                raise ValueError("it has no video stream")
            yield stream
    except MemoryError:
        raise  # running out of memory does not mean that the video is bad
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadRow(f"cannot read video {path}: {reason}") from None


def open_clip(path: str) -> Clip:
    if path.endswith(FRAME_LIST):
        listed = json.loads(Path(path).read_text())
        numbers = np.arange(len(listed["frames"]))
        return Clip(path, numbers / listed["rate"], len(numbers) / listed["rate"], numbers, numbers)
    mtime = os.stat(path).st_mtime_ns if os.path.exists(path) else None
    return list_frames(path, mtime)


def write_frame_list(frames: Sequence[str], rate: float, out: str) -> str:
    """Write a clip's list of frames to a small file, so that every video has a single path."""
    digests = [content_digest(frame) for frame in frames]
    content = json_line({"frames": frames, "rate": rate, "digests": digests})
    return write_by_content(content, Path(out, "images"), FRAME_LIST)


def choose_frames(clip: Clip, span: Span, rate: float, fewest: int, most: int) -> np.ndarray:
    """The indices of evenly spaced frames within `span`, at about `rate` frames per second."""
    start = span[0] or 0.0
    stop = clip.length if span[1] is None else min(span[1], clip.length)
    if start >= stop:
        raise BadRow(f"`start` is {start:g} s, but the video lasts {clip.length:.1f} s")

    # A static recording may have no frame within the span, in which case the previous one is used.
    first = min(int(clip.seconds.searchsorted(start - 1e-6)), len(clip.seconds) - 1)
    last = max(int(clip.seconds.searchsorted(stop + 1e-6)) - 1, 0)
    first = min(first, last)
    count = int(round((stop - start) * rate, 6))
    count = len(clip.seconds) if clip.path.endswith(FRAME_LIST) else max(count, fewest)
    count = min(count, most, last - first + 1)
    timestamps = np.linspace(clip.seconds[first], clip.seconds[last], count)
    indices = np.interp(timestamps, clip.seconds, np.arange(len(clip.seconds)))
    return indices.round(6).round().astype(int)


@lru_cache(maxsize=64)
def list_frames(path: str, _changed: int | None) -> Clip:
    """Demux without decoding, as the header may lack a frame count and the frame rate may vary."""
    times, keyframes = [], []
    with open_stream(path) as stream:
        file = stream.container
        packets = 0
        end = 0.0  # in seconds; the audio may be longer than the video
        for packet in file.demux():
            if not packet.size:
                continue
            time = packet.dts if packet.pts is None else packet.pts
            if time is not None:
                end = max(end, (time + (packet.duration or 0)) * float(packet.time_base))
            if packet.stream.index != stream.index:
                continue

            if time is None:
                raise ValueError("its frames have no timestamps; convert it to MP4")
            if packet.is_corrupt:
                raise ValueError("it is damaged or cut short")
            packets += 1
            if packet.is_keyframe:
                keyframes.append(time)
            if not packet.is_discard:  # a trimmed clip keeps some frames only to decode others
                times.append(time)

        # If a clip was cut by stream copy, the frames before its first keyframe cannot be decoded.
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

    # Containers round timestamps, so the stated frame rate is more exact if it fits all of them.
    # An .mpg omits some timestamps, and the interpolated ones may be off by a few frames.
    even = np.arange(len(ticks)) / rate
    if np.abs(seconds - even).max() < (4 if is_mpg else 0.25) / rate:
        return Clip(path, even, len(ticks) / rate, ticks, np.sort(keyframes))
    return Clip(path, seconds, seconds[-1] + np.median(np.diff(seconds)), ticks, np.sort(keyframes))


def read_frames(clip: Clip, numbers: Iterable[int]) -> Iterator[Image.Image]:
    """Yield the frames at these ascending indices, in their display orientation."""
    if clip.path.endswith(FRAME_LIST):
        paths = json.loads(Path(clip.path).read_text())["frames"]
        for number in numbers:
            yield open_image(paths[number])
        return

    with open_stream(clip.path) as stream:
        file = stream.container
        can_seek = file.format.name.startswith(EXACT_TIMES)
        decoded = file.decode(stream)
        reached = -1  # the index of the last decoded frame
        frame: Any = None
        for number in numbers:
            # Seek only if there is a keyframe on the way. Otherwise it is faster to keep decoding.
            starts = clip.keyframes[clip.keyframes <= clip.times[number]]
            if can_seek and len(starts) and starts[-1] > clip.times[max(reached, 0)]:
                file.seek(int(starts[-1]), stream=stream)
                decoded = file.decode(stream)

            while reached < number:
                frame = next(decoded, None)
                if frame is None or frame.is_corrupt:
                    raise ValueError(f"it is damaged at or before frame {number}")
                reached += 1
                if can_seek:
                    reached = int(clip.times.searchsorted(frame.pts, "right")) - 1
            if reached > number:
                raise ValueError(f"frame {number} is missing")
            yield upright(frame)


def upright(frame: Any) -> Image.Image:
    """Apply the frame's display matrix, as phones store frames rotated and sometimes mirrored."""
    if frame.format.name.startswith("gray16"):  # scans use only part of the 16-bit range
        image = as_rgb(Image.fromarray(frame.to_ndarray(format="gray16le")))
    else:
        image = frame.to_image()

    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return image

    # The matrix maps (x, y) to (ax + cy, bx + dy).
    a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), dtype=np.int32).tolist()
    if abs(b) > abs(a):
        image = image.transpose(Image.Transpose.TRANSPOSE)
        a, d = c, b
    if a < 0:
        image = ImageOps.mirror(image)
    return ImageOps.flip(image) if d < 0 else image
