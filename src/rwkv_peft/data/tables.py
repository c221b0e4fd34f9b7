"""Streams the records of CSV and Parquet files."""

import csv
import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rwkv_peft.data.records import RecordParser, field_name
from rwkv_peft.data.text_files import MAX_RECORD_CHARACTERS, Progress, limited_lines, open_text
from rwkv_peft.errors import UserError

logger = logging.getLogger(__name__)

_HEADER_WITHIN_LINES = 20
_HEADER_CHARACTERS = 65536
_PARQUET_ROWS = 256


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # typed with a space after each delimiter


def read_csv(path: Path, parser: RecordParser, progress: Progress) -> Iterator[tuple[int, object]]:
    """Each record, after the line on which it starts. Cells stay the text that they are."""
    header = _find_header(path, parser)
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    with open_text(path) as file:
        lines = islice(limited_lines(file, path, progress), header.line, None)
        reader = csv.reader(
            lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
        )
        line = header.line + 1
        try:
            for row in reader:
                if [cell.strip().casefold() for cell in row] == header.names:
                    logger.warning("%s, line %d repeats the header, and is not read.", path, line)
                elif any(map(str.strip, row)):
                    yield line, _csv_record(header.names, row, f"{path}, line {line}")
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{path}, line {line}: broken CSV ({error}). Close every quoted cell, and double "
                "each quotation mark inside one."
            ) from error


def _find_header(path: Path, parser: RecordParser) -> _Header:
    """The first line whose cells, under some delimiter, are names that we know."""
    # The header of a single column fits them all.
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    with open_text(path) as file:
        lines = islice(limited_lines(file, path, lambda _: None), _HEADER_WITHIN_LINES)
        tried = [
            _as_header(number, line[:_HEADER_CHARACTERS], delimiter)
            for number, line in enumerate(lines, 1)
            for delimiter in delimiters
        ]
    for header in tried:
        above = [
            _width(other)
            for other in tried
            if other.line < header.line and other.delimiter == header.delimiter
        ]
        # Titles are narrower than the table. Otherwise this is a row that happens to look right.
        if parser.shape(header.names) and max(above, default=0) < max(2, _width(header)):
            _check_header(path, header, parser)
            if any(above):
                logger.warning(
                    "%s: the lines above the header, line %d, are not read.", path, header.line
                )
            return header
    widest = max(tried, key=_width, default=_Header(1, [], ",", False))
    raise UserError(f"{path}, line {widest.line}: {parser.describe_missing(widest.names)}")


def _as_header(number: int, line: str, delimiter: str) -> _Header:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return _Header(number, list(map(field_name, cells)), delimiter, f"{delimiter} " in line)


def _width(header: _Header) -> int:
    return sum(map(bool, header.names))


def _check_header(path: Path, header: _Header, parser: RecordParser) -> None:
    for name in parser.columns(header.names):
        if header.names.count(name) > 1:
            raise UserError(
                f"{path}, line {header.line}: two columns are called {name!r}. Rename one."
            )


def _csv_record(names: list[str], row: list[str], where: str) -> dict[str, str]:
    width = max(column for column, name in enumerate(names, 1) if name)
    if any(map(str.strip, row[width:])) or len(row) < width:
        raise UserError(
            f"{where}: the row has {len(row)} cells and the header {width}. Give each row every "
            "column, with quotation marks around a cell that has the delimiter or a line break."
        )
    return dict(zip(names, row, strict=False))


def read_parquet(
    path: Path, parser: RecordParser, progress: Progress
) -> Iterator[tuple[int, object]]:
    """Each record, after its row's number."""
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError as error:
        raise UserError(f"Reading {path} needs pyarrow. Install it: pip install pyarrow") from error
    try:
        with ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            known = list(map(field_name, names))
            if not parser.shape(known):
                raise UserError(f"{path}: {parser.describe_missing(known)}")
            needed = parser.columns(known)
            columns = [name for name in names if field_name(name) in needed]
            row, size = 0, path.stat().st_size
            for batch in file.iter_batches(_PARQUET_ROWS, columns=columns):
                yield from enumerate(batch.to_pylist(), row + 1)
                row += len(batch)
                progress(size * row // file.metadata.num_rows)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"{path} is truncated or is not Parquet ({error}). Copy or export it again."
        ) from error
