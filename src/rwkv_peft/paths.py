"""Paths as users type them, and the names that mark a run's folder."""

import os
from pathlib import Path

METRICS = "metrics.jsonl"
EPOCH_LOG = "train_log.txt"
INIT_FILE = "rwkv-init.pth"


def user_path(text: str | Path) -> Path:
    """With ~ expanded. `Path.expanduser` would fail on a file called ~notes.txt."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
