"""Folders of derived files, each built once under a lock and dropped when long unused."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from rwkv_peft.errors import UserError
from rwkv_peft.paths import user_path

MAX_BYTES = 20 << 30
MAX_ENTRIES = 64
MAX_AGE_SECONDS = 30 * 24 * 3600
_PARTIAL = ".partial"


def cache_folder() -> Path:
    if chosen := os.environ.get("RWKV_PEFT_CACHE"):
        return user_path(chosen) / "tokens"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rwkv-peft" / "tokens"


@contextmanager
def cache_entry(key: str, build: Callable[[Path], None]) -> Iterator[Path]:
    """The folder for a SHA-256 `key`, which `build` fills if it is not there.

    Other processes wait, then find it built. It cannot be evicted inside the `with`, and files
    that were mapped there outlive their names.
    """
    root = cache_folder()
    entry = root / key
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds the user's data
        with _lock(entry):
            if not _is_whole(entry):
                _build(entry, build)
                _evict(root, keep=entry)
            os.utime(entry)
            yield entry
    except OSError as error:
        raise UserError(
            f"The token cache in {root} could not be made ({error}). Free some space, or set "
            "RWKV_PEFT_CACHE to a folder that you can write to."
        ) from error


def _lock(entry: Path, timeout: float = -1) -> FileLock:
    # A lock file cannot be removed safely, so entries share 256 of them.
    return FileLock(entry.parent / f"{entry.name[:2]}.lock", timeout=timeout)


def _listing(entry: Path) -> str:
    files = sorted(file for file in entry.iterdir() if file.name != "sizes")
    return "".join(f"{file.name} {file.stat().st_size}\n" for file in files)


def _is_whole(entry: Path) -> bool:
    sizes = entry / "sizes"
    return sizes.is_file() and sizes.read_bytes() == _listing(entry).encode()


def _build(entry: Path, build: Callable[[Path], None]) -> None:
    partial = entry.with_suffix(_PARTIAL)
    for leftover in (entry, partial):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    try:
        build(partial)
        for file in partial.iterdir():
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
        (partial / "sizes").write_bytes(_listing(partial).encode())
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _evict(root: Path, keep: Path) -> None:
    """Drops what killed runs left, and the least recently used entries beyond the limits."""
    entries = []
    for entry in root.glob("[0-9a-f]" * 64 + "*"):
        with suppress(OSError):  # another process may be evicting too
            size = sum(file.stat().st_size for file in entry.iterdir())
            entries.append((entry.stat().st_mtime, size, entry))
    total = 0
    for count, (used, size, entry) in enumerate(sorted(entries, reverse=True), 1):
        total += size
        over = total > MAX_BYTES or count > MAX_ENTRIES or time.time() - used > MAX_AGE_SECONDS
        if entry != keep and (over or entry.suffix == _PARTIAL):
            with suppress(OSError), _lock(entry, timeout=0):  # a held lock: it is in use
                shutil.rmtree(entry)
