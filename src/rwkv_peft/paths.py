"""Paths as users type them."""

import os
from pathlib import Path


def user_path(text: str | Path) -> Path:
    """With ~ expanded. `Path.expanduser` would fail on a file called ~notes.txt."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
