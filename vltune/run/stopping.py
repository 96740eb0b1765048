"""Ctrl-C and SIGTERM end a run only once its work is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from vltune.ranks import all_reduce_ints, print0, world_size


class StopSignal:
    """Notes Ctrl-C or SIGTERM, for the loop to save and leave. A second Ctrl-C leaves at once."""

    def __init__(self) -> None:
        self.number = 0
        self.saved_step: int | None = None  # set while there is no unsaved work
        self.before = {}
        if threading.current_thread() is threading.main_thread():  # no other gets signals
            self.before = {n: signal.signal(n, self.note) for n in (signal.SIGINT, signal.SIGTERM)}

    def note(self, number: int, _frame: object) -> None:
        if self.saved_step is not None:
            self.leave(self.saved_step, number)
        if self.number == number == signal.SIGINT and world_size() == 1:
            raise KeyboardInterrupt
        self.number = number

    def requested(self) -> bool:
        return all_reduce_ints(self.number) != [0]

    @contextmanager
    def at_once(self, step: int) -> Iterator[None]:
        """Enter this after a save. Within it, a signal ends the program without waiting."""
        if self.requested():
            self.release(step)
        self.saved_step = step
        try:
            yield
        finally:
            self.saved_step = None

    def release(self, step: int) -> None:
        """Call this after the last save. It exits if any rank was signalled."""
        if self.requested():
            self.leave(step, self.number or signal.SIGTERM)
        self.restore_handlers()

    def restore_handlers(self) -> None:
        for number, handler in self.before.items():
            signal.signal(number, handler)

    def leave(self, step: int, number: int) -> None:
        self.restore_handlers()
        print0(f"stopped and saved after step {step}; go on with --resume")
        raise SystemExit(128 + number)
