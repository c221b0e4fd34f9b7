"""metrics.jsonl and train_log.txt. Nothing here needs torch."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, TextIO

from rwkv_peft.errors import UserError
from rwkv_peft.paths import EPOCH_LOG, METRICS

Row = dict[str, Any]

_LARGEST_EXPONENT = 700


def read_metrics(path: Path) -> Iterator[Row]:
    """The rows of a metrics.jsonl. Its last line may be unfinished: its run is live, or died."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if row := _row(line):
                yield row
            elif line.strip() and line.endswith(b"\n"):
                raise UserError(
                    f"{path}, line {number}, is not a JSON object with a step and an epoch. Use "
                    "the metrics.jsonl that a run wrote, or remove that line."
                )


def steps_before(folder: Path, epoch: int) -> int:
    """The last step that earlier runs in `folder` logged before `epoch`, or 0."""
    rows = filter(None, map(_row, _lines(folder / METRICS)))
    return max((row["step"] for row in rows if row["epoch"] < epoch), default=0)


def foreign_logs(folder: Path) -> list[Path]:
    """A metrics.jsonl that another program wrote: it has whole lines, and none is a step."""
    path = folder / METRICS
    has_lines = any(line.strip() and line.endswith(b"\n") for line in _lines(path))
    return [path] if has_lines and not any(map(_row, _lines(path))) else []


def logs_epochs(folder: Path, first: int) -> bool:
    """Whether train_log.txt has lines that a run from that epoch would drop."""
    return any(_epoch_of(line) >= first for line in _lines(folder / EPOCH_LOG))


def rewound(folder: Path, epoch: int, step: int | None) -> dict[str, str]:
    """Each log's text by file name, up to the start of `epoch` or up to `step` within it."""

    def step_stays(line: bytes) -> bool:
        row = _row(line)
        return row is not None and (row["epoch"] < epoch if step is None else row["step"] <= step)

    return {
        METRICS: _filtered(folder / METRICS, step_stays),
        EPOCH_LOG: _filtered(folder / EPOCH_LOG, lambda line: _epoch_of(line) < epoch),
    }


class LogFiles:
    """Appends a line at a time, each in one write."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add_step(self, row: Mapping[str, Any]) -> None:
        """JSON has no NaN or infinity, so those become null."""
        finite = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in row.items()
        }
        with self._appending(METRICS) as file:
            file.write(json.dumps(finite) + "\n")

    def add_epoch(self, epoch: int, loss: float, rate: float, epochs_before: int) -> None:
        """The original's columns: epoch, loss, perplexity, rate, date, time, epoch of this run."""
        perplexity = math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)
        now = f"{datetime.now():%Y-%m-%d %H:%M:%S.%f}"
        with self._appending(EPOCH_LOG) as file:
            file.write(f"{epoch} {loss:.6f} {perplexity:.4f} {rate:.8f} {now} {epochs_before}\n")

    def sync(self) -> None:
        """Put the logs on disk, so that a resume state is never ahead of them."""
        for name in (METRICS, EPOCH_LOG):
            with self._appending(name) as file:
                os.fsync(file.fileno())

    @contextmanager
    def _appending(self, name: str) -> Iterator[TextIO]:
        path = self._folder / name
        try:
            with path.open("a", encoding="utf-8") as file:
                yield file
        except OSError as error:
            raise UserError(
                f"Cannot write {path}: {error.strerror or error}. Earlier checkpoints are intact. "
                "Check the free space on its disk, then continue with --resume."
            ) from error


def _row(line: bytes) -> Row | None:
    try:
        row = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    numbered = isinstance(row, dict) and all(type(row.get(key)) is int for key in ("step", "epoch"))
    return row if numbered else None


def _epoch_of(line: bytes) -> int:
    """-1 for a line that is no epoch's, such as the original's headers."""
    number = line.partition(b" ")[0]
    return int(number) if number.isdigit() else -1


def _lines(path: Path) -> Iterator[bytes]:
    if path.exists():
        with path.open("rb") as file:
            yield from file


def _filtered(path: Path, stays: Callable[[bytes], bool]) -> str:
    kept = (line for line in _lines(path) if line.endswith(b"\n") and stays(line))
    return b"".join(kept).decode(errors="replace")
