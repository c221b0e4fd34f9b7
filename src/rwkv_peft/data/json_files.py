"""Streams the records of JSON Lines, a JSON array, or objects one after another."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from rwkv_peft.data import text_files
from rwkv_peft.data.text_files import Progress, open_text, too_long
from rwkv_peft.errors import UserError

# Numbers stay as they were written: an answer of 1.50 is not 1.5. Whole numbers stay numbers.
_DECODER = json.JSONDecoder(parse_float=str)
_VISIBLE = re.compile(r"[^ \t\n\ufeff]")  # files that were joined have byte-order marks inside


def read_json(path: Path, progress: Progress) -> Iterator[tuple[int, object]]:
    """Each record, after the line on which it starts."""
    with open_text(path) as file:
        scanner = _Scanner(file, path, progress)
        while first := scanner.peek():
            if first == "[":
                yield from _array(scanner)
            else:
                yield scanner.line, scanner.value()


def _array(scanner: "_Scanner") -> Iterator[tuple[int, object]]:
    scanner.skip()
    while (first := scanner.peek()) != "]":
        if not first:
            raise scanner.broken("the file ends inside the array, so it may be truncated")
        yield scanner.line, scanner.value()
        after = scanner.peek()
        if after == ",":
            scanner.skip()
        elif after not in ("]", ""):
            raise scanner.broken("expecting ',' or ']' after the record before")
    scanner.skip()


class _Scanner:
    """Holds a block of the file, or one record if that is longer."""

    def __init__(self, file: TextIO, path: Path, progress: Progress) -> None:
        self._file, self._path, self._progress = file, path, progress
        self._text, self._position = "", 0
        self.line = 1

    def peek(self) -> str:
        """Moves to the next character that is not blank, and gives it; "" at the end."""
        while not (found := _VISIBLE.search(self._text, self._position)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found.group()

    def skip(self) -> None:
        self._position += 1

    def value(self) -> object:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                # A line break after the fault shows that more of the file would not mend it.
                if self._text.find("\n", error.pos) >= 0 or not self._read_more():
                    raise self.broken(self._describe(error)) from None
            except (RecursionError, ValueError):
                raise self.broken("it is nested too deeply or has too long a number") from None
            else:
                self._move(end)
                return value

    def broken(self, cause: str) -> UserError:
        return UserError(
            f"{self._path}, line {self.line}: broken JSON ({cause}). Fix or remove that record."
        )

    def _describe(self, error: json.JSONDecodeError) -> str:
        line = self.line + self._text.count("\n", self._position, error.pos)
        cause = error.msg.removesuffix(" at")
        if line != self.line:
            return f"{cause} at line {line}"
        return f"{cause} at character {error.pos - self._position + 1} of the record"

    def _move(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        held = len(self._text) - self._position
        room = text_files.MAX_RECORD_CHARACTERS - held
        if room <= 0:
            raise too_long(f"{self._path}, line {self.line}")
        # Doubling keeps the retries on a long record linear in its length.
        more = self._file.read(min(max(held, text_files.BLOCK_CHARACTERS), room))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
            self._progress(self._file.buffer.tell())
        return bool(more)
