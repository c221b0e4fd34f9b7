"""The documents of a source that holds text, a block at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from rwkv_peft.data import text_files
from rwkv_peft.data.json_files import read_json
from rwkv_peft.data.records import RecordError, RecordParser
from rwkv_peft.data.sources import Format, Source
from rwkv_peft.data.tables import read_csv, read_parquet
from rwkv_peft.data.text_files import Progress
from rwkv_peft.errors import UserError
from rwkv_peft.progress_bar import tqdm

_BLOCK_DOCUMENTS = 4096
_BAR_DELAY_SECONDS = 1


class Block(NamedTuple):
    """Documents by column, because plain lists pass quickly between processes."""

    texts: list[str]
    answers: list[Sequence[int] | None]
    lines: list[int]  # where each starts in its file; a row's number in Parquet
    closed: bool = True  # False for a part of running text that goes on in the next block


def place(source: Source, line: int) -> str:
    return f"{source.path}, {'row' if source.format is Format.PARQUET else 'line'} {line}"


class _LateBar(tqdm):  # type: ignore[type-arg]
    """tqdm draws a bar again after each message, even one that is not due and would never end."""

    def refresh(self, *args: Any, **kwargs: Any) -> None:
        if self.format_dict["elapsed"] >= _BAR_DELAY_SECONDS:
            super().refresh(*args, **kwargs)


@contextmanager
def progress_bar(
    sources: Sequence[Source], task: str
) -> Iterator[Iterator[tuple[Source, Progress]]]:
    """Gives each source with its share of one bar, which shows only after a second."""
    sizes = [sum(path.stat().st_size for path in source.files) for source in sources]

    def advance(before: int, done: int) -> None:
        bar.update(before + done - bar.n)

    with _LateBar(
        desc=task,
        total=sum(sizes),
        unit="B",
        unit_scale=True,
        delay=_BAR_DELAY_SECONDS,
        mininterval=0.5,
    ) as bar:
        shares = (partial(advance, before) for before in accumulate(sizes, initial=0))
        yield zip(sources, shares, strict=False)
        advance(0, sum(sizes))


def read_documents(source: Source, sft_field: Sequence[str], progress: Progress) -> Iterator[Block]:
    if source.format is Format.DUMMY:
        yield Block([text_files.dummy_text()], [None], [1])
    elif source.format is Format.TEXT:
        text = ""
        for text in text_files.read_blocks(source.path, source.encoding, progress):
            yield Block([text], [None], [1], closed=False)
        if text:
            yield Block([""], [None], [1])
    else:
        yield from _record_blocks(source, RecordParser(sft_field), progress)


def _record_blocks(source: Source, parser: RecordParser, progress: Progress) -> Iterator[Block]:
    if source.format is Format.JSON:
        records = read_json(source.path, progress)
    else:
        read = read_csv if source.format is Format.CSV else read_parquet
        records = read(source.path, parser, progress)
    block, size = Block([], [], []), 0
    for line, record in records:
        try:
            text, answers = parser.parse(record)
            if not text.isascii():
                text.encode()
        except RecordError as error:
            raise UserError(f"{place(source, line)}: {error}") from None
        except UnicodeEncodeError as error:
            raise UserError(
                f"{place(source, line)}: {error.object[error.start]!a} is half of a character, "
                "such as an emoji that was cut in two. Remove it."
            ) from None
        if len(text) > text_files.MAX_RECORD_CHARACTERS:
            raise text_files.too_long(place(source, line))
        block.texts.append(text)
        block.answers.append(answers)
        block.lines.append(line)
        size += len(text)
        if size >= text_files.BLOCK_CHARACTERS or len(block.lines) == _BLOCK_DOCUMENTS:
            yield block
            block, size = Block([], [], []), 0
    if block.texts:
        yield block
