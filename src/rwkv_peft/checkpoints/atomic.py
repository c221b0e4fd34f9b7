"""Writing a file whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rwkv_peft.errors import UserError

# What a killed writer leaves behind.
PARTIAL_FILES = f".*.{'[0-9a-f]' * 8}*.partial"


@contextmanager
def atomic_path(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """A temporary path to write to. It becomes `path` only if the block finishes.

    `durable` waits for the disk first, which a file that can be made again need not.
    An OSError in the block, such as a full disk, becomes a UserError that names `path`.
    """
    if path.exists() and not path.is_file():
        raise UserError(f"{path} exists and is not an ordinary file. Choose another name.")
    partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        try:
            yield partial
            if durable:
                with partial.open("rb+") as file:
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Earlier files are intact. "
            "Check the folder, its permissions and the free space on its disk."
        ) from error
