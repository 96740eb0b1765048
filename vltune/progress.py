"""Progress and time remaining: a bar on a terminal, or an occasional line in a log file."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self, TypeVar

from tqdm import tqdm

from vltune.ranks import print0, rank

FIRST_LINE = 10  # seconds before the first log line, so a shorter phase prints nothing
BETWEEN_LINES = 30

Item = TypeVar("Item")


compile_seconds = 0.0
open_bars: list["Bar"] = []


def clock() -> float:
    """Monotonic seconds, excluding compilation, which would distort the estimate of time left."""
    return time.monotonic() - compile_seconds


@contextmanager
def compilation() -> Iterator[None]:
    global compile_seconds
    began = clock()
    try:
        yield
    finally:
        compile_seconds += clock() - began


def heartbeat() -> None:
    """Refresh the innermost bar to show that work continues, although no item has finished."""
    if open_bars:
        open_bars[-1].update(0)


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    if seconds < 48 * 3600:
        return f"{seconds / 3600:.1f} hours"
    return f"{seconds / 86400:.0f} days"


class Bar:
    """Counts up to `total`, as in "encoding image 120 of 1,680, 22 min left". Rank 0 shows it."""

    def __init__(self, label: str, total: float, done: float = 0, warms_up: bool = False) -> None:
        """With `warms_up`, the first item is slower than the others, and is not timed."""
        self.label = label
        self.total = total
        self.done = done
        self.done_before = done
        self.status = ""
        self.warms_up = warms_up

        self.worked = 0.0  # seconds
        self.mark = clock()
        self.next_line = self.mark + FIRST_LINE
        self.drawn = tqdm(
            total=total,
            initial=done,
            bar_format="{desc} |{bar}|",
            leave=False,
            delay=1,
            miniters=0,
            disable=rank() > 0 or not total or not sys.stderr.isatty(),
        )

    def __enter__(self) -> Self:
        open_bars.append(self)
        return self

    def __exit__(self, *_error: object) -> None:
        open_bars.remove(self)
        self.close()

    def close(self) -> None:
        self.drawn.close()

    def __str__(self) -> str:
        text = f"{self.label} {self.done:,.0f} of {self.total:,.0f}"
        if self.done_before < self.done < self.total:
            text += f", {in_words(self.seconds_left)} left"
        return f"{text}: {self.status}" if self.status else text

    @property
    def seconds_left(self) -> float:
        counted = self.done - self.done_before
        return self.worked / counted * (self.total - self.done) if counted else 0

    def resume(self) -> None:
        """Exclude the time since the last update, which was spent on something else."""
        self.mark = clock()

    def update(self, count: float = 1) -> None:
        now = clock()
        self.worked += now - self.mark
        self.mark = now
        count = min(count, self.total - self.done)
        self.done += count
        if self.warms_up and count:
            self.warms_up, self.worked, self.done_before = False, 0.0, self.done

        if not self.drawn.disable:
            self.drawn.set_description_str(str(self), refresh=False)
            self.drawn.update(count)
        elif now >= self.next_line and self.done < self.total:
            self.next_line = now + BETWEEN_LINES
            print0(str(self))

    def skip(self, count: float) -> None:
        """Count items that were already done, without using them to estimate the time left."""
        self.done_before += min(count, self.total - self.done)
        self.resume()
        self.update(count)

    def over(self, items: Sequence[Item], worth: float) -> Iterator[Item]:
        """Yield each item, and advance the bar by `worth` over all of them."""
        if not items:
            self.update(worth)
        for item in items:
            yield item
            self.update(worth / len(items))
