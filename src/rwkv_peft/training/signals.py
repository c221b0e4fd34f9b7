"""SIGTERM and Ctrl-C, put off until the run can stop without losing anything."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from rwkv_peft.training.hardware import is_first_rank

# Launchers pass on a Ctrl-C that the terminal has already delivered. That is not a second one.
_ECHO_SECONDS = 1.0


@dataclass
class StopRequest:
    """`number` is the first signal received, or 0."""

    number: int = 0
    received: float = 0.0

    def receive(self, number: int, frame: FrameType | None) -> None:
        if not self.number:
            self.number, self.received = number, time.monotonic()
            if number == signal.SIGINT and is_first_rank() and os.isatty(2):
                # Not through sys.stderr: the code that was interrupted may be writing to it.
                os.write(2, b"\nFinishing the step and saving. Ctrl-C again stops at once.\n")
        elif number == signal.SIGINT and time.monotonic() - self.received > _ECHO_SECONDS:
            raise KeyboardInterrupt

    @property
    def exit_status(self) -> int:
        """What shells report for the signal. A rank that got none stops with the others."""
        return 128 + (self.number or signal.SIGTERM)


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Note the signals instead of dying of them. A second Ctrl-C still interrupts at once."""
    request = StopRequest()
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, request.receive) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
