"""Timing steps where they run, without making the host wait for them."""

import time
from collections.abc import Callable

import torch


class StepClock:
    """Measures laps on the card's own timeline, idle gaps included, or on the host's."""

    def __init__(self, device: torch.device) -> None:
        self._on_card = device.type == "cuda"
        self.restart()

    def restart(self) -> None:
        """Leave the time since the last lap out of the next."""
        self._time = time.perf_counter()
        if self._on_card:
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def lap(self) -> Callable[[], float]:
        """End a lap after the work queued so far. The result waits for it, and gives seconds."""
        if not self._on_card:
            started = self._time
            self.restart()
            elapsed = self._time - started
            return lambda: elapsed
        start = self._event
        self.restart()
        end = self._event

        def seconds() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) / 1000

        return seconds
