"""The progress display: a bar in a terminal, and a plain line now and then in a log file."""

import logging
import math
import sys
import time
from collections import deque
from statistics import fmean, median

from rwkv_peft.progress_bar import tqdm
from rwkv_peft.training.metrics import Row

logger = logging.getLogger(__name__)

_LINE_SECONDS = 30.0
_RECENT_STEPS = 20


class Progress:
    """Shows the mean loss and the speed of the last few steps."""

    def __init__(self, done: int, total: int) -> None:
        self._done, self._total = done, total
        self._recent: deque[Row] = deque(maxlen=_RECENT_STEPS)
        self._validation = ""
        self._last_line = -math.inf
        self._bar = tqdm(
            total=total,
            initial=done,
            file=sys.stderr,
            disable=None,  # unless it is a terminal
            bar_format="{n}/{total} |{bar}| {desc}",
            dynamic_ncols=True,
            miniters=1,
            leave=False,
        )

    def show(self, row: Row) -> None:
        if "val_loss" in row:
            self._validation = f"val {row['val_loss']:.3f}"
        if "loss" not in row:
            return
        self._done += 1
        self._recent.append(row)
        if not self._bar.disable:
            self._bar.set_description_str(self._figures(), refresh=False)
            self._bar.update()
        elif time.monotonic() - self._last_line >= _LINE_SECONDS or self._done == self._total:
            self._last_line = time.monotonic()
            logger.info("Step %d/%d  %s", self._done, self._total, self._figures())

    def close(self) -> None:
        self._bar.close()

    def _figures(self) -> str:
        losses = [row["loss"] for row in self._recent if "skipped" not in row]
        # Medians, because the first step of each shape also compiles and captures it.
        speed = median(row["tokens_per_s"] for row in self._recent)
        left = median(row["seconds"] for row in self._recent) * (self._total - self._done)
        figures = (
            f"epoch {self._recent[-1]['epoch']}",
            f"loss {fmean(losses):.3f}" if losses else "",
            self._validation,
            f"{tqdm.format_sizeof(speed)} tokens/s",
            # A first step says little about the others.
            f"{tqdm.format_interval(left)} left" if len(self._recent) > 1 else "",
        )
        return "  ".join(filter(None, figures))
