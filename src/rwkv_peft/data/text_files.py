"""Opens users' text files, and reads running text in blocks."""

import codecs
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from rwkv_peft.errors import UserError

# Told how many bytes of the file have been read so far.
Progress = Callable[[int], object]

MAX_RECORD_CHARACTERS = 64_000_000
BLOCK_CHARACTERS = 1 << 20

# Places where tokenizers begin a token whatever came before, best first: after a single line
# break, before the space between two words, after any line break.
_CUTS = [re.compile(cut) for cut in (r"(?<=\S\n)(?=\w)", r"(?<=\w)(?= \w)", r"(?<=\n)(?=\w)")]


def too_long(where: str) -> UserError:
    return UserError(
        f"{where}: the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        "Put one record on each line, or save so long a document as a text file."
    )


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Drops a byte-order mark and turns every line ending into `\\n`. The default is UTF-8."""
    encoding = encoding or _refuse_binary(path)
    try:
        with path.open(encoding=encoding) as file:
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path}, line {_undecodable_line(path, encoding)}: the text is not {encoding.upper()} "
            f"({error.reason}). Save the file with the encoding UTF-8."
        ) from error


def _refuse_binary(path: Path) -> str:
    """UTF-16 without a byte-order mark would pass for UTF-8 with a zero after each letter."""
    with path.open("rb") as file:
        if b"\0" in file.read(4096):
            raise UserError(
                f"{path}, line 1: the file has zero bytes, so its encoding is not UTF-8. It may be "
                "UTF-16, an archive or a workbook: unpack it, or save it as UTF-8 text, CSV or "
                "JSON. Running text in UTF-16 is read by --data_type utf-16le."
            )
    return "utf-8"


def _undecodable_line(path: Path, encoding: str) -> int:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with path.open("rb") as file:
        while block := file.read(BLOCK_CHARACTERS):
            try:
                line += decoder.decode(block).count("\n")
            except UnicodeDecodeError as error:
                return line + error.object[: error.start].decode(encoding).count("\n")
    return line


def limited_lines(file: TextIO, path: Path, progress: Progress) -> Iterator[str]:
    """The file's lines, never holding one that is beyond the limit on a record."""
    number = 0
    while line := file.readline(MAX_RECORD_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_RECORD_CHARACTERS:
            raise too_long(f"{path}, line {number}")
        if number % 256 == 0:
            progress(file.buffer.tell())
        yield line


def read_blocks(path: Path, encoding: str | None, progress: Progress) -> Iterator[str]:
    """The text in blocks that give the same tokens apart as together."""
    with open_text(path, encoding) as file:
        text = file.read(BLOCK_CHARACTERS)
        if encoding == "utf-16le":
            _refuse_utf8(path)
        while more := file.read(BLOCK_CHARACTERS):
            matches = (cut.search(text, len(text) // 2) for cut in _CUTS)
            cut = next((match.start() for match in matches if match), len(text))
            yield text[:cut]
            text = text[cut:] + more
            progress(file.buffer.tell())
        yield text


def _refuse_utf8(path: Path) -> None:
    """Nearly any bytes decode as UTF-16, so the decoder does not notice this mistake."""
    with path.open("rb") as file:
        start = file.read(4096)
    if b"\0" not in start and "\ufffd" not in start.decode(errors="replace")[:-1]:
        raise UserError(f"{path}, line 1: the text is UTF-8, not UTF-16. Leave --data_type out.")


def dummy_text() -> str:
    """Sums to learn, for trying a set-up without data."""
    pairs = ((i % 10000, i * i % 10000) for i in range(100000))
    return "".join(f".{a}+{b}={a + b}." for a, b in pairs)
