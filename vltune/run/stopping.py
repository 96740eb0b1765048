"""Defers Ctrl-C and SIGTERM until the run has saved a checkpoint."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from vltune.ranks import all_reduce_ints, print0, world_size


class StopSignal:
    """Records Ctrl-C or SIGTERM so that the loop can save and exit. A second Ctrl-C exits now."""

    def __init__(self) -> None:
        self.number = 0
        self.saved_step: int | None = None  # set while there is no unsaved work
        self.before = {}
        if threading.current_thread() is threading.main_thread():  # only it can handle signals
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
        """A context to enter after a save, in which a signal exits immediately."""
        if self.requested():
            self.release(step)
        self.saved_step = step
        try:
            yield
        finally:
            self.saved_step = None

    def release(self, step: int) -> None:
        """After the last save, exit if any rank got a signal, and restore the signal handlers."""
        if self.requested():
            self.leave(step, self.number or signal.SIGTERM)
        self.restore_handlers()

    def restore_handlers(self) -> None:
        for number, handler in self.before.items():
            signal.signal(number, handler)

    def leave(self, step: int, number: int) -> None:
        self.restore_handlers()
        print0(f"stopped and saved after step {step}; continue with --resume")
        raise SystemExit(128 + number)
