"""Streams the records of CSV and Parquet files."""

import csv
import json
import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from rwkv_peft.data.records import RecordParser, field_name
from rwkv_peft.data.text_files import MAX_RECORD_CHARACTERS, Progress, limited_lines, open_text
from rwkv_peft.errors import UserError

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 20
_LIST_COLUMNS = ("messages", "conversations", "conversation", "history")
_PARQUET_ROWS = 256


def read_csv(path: Path, parser: RecordParser, progress: Progress) -> Iterator[tuple[int, object]]:
    """Each record, after the line on which it starts. Cells stay the text that they are."""
    line, delimiter, header = _find_header(path, parser)
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    with open_text(path) as file:
        lines = islice(limited_lines(file, path, progress), line, None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        header_line, line = line, line + 1
        try:
            for row in reader:
                if any(map(str.strip, row)) and list(map(field_name, row)) != header:
                    yield line, _csv_record(header, row, f"{path}, line {line}")
                line = header_line + reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{path}, line {line}: broken CSV ({error}). Close every quoted cell, and double "
                "each quotation mark inside one."
            ) from error


def _find_header(path: Path, parser: RecordParser) -> tuple[int, str, list[str]]:
    """The line and delimiter under which the columns have names that we know."""
    with open_text(path) as file:
        lines = list(islice(limited_lines(file, path, lambda _: None), _HEADER_WITHIN_LINES))
    tried = []
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True))
            header = list(map(field_name, cells))
            if parser.shape(header):
                _check_header(path, number, header, parser)
                if any(line.strip(f"{_DELIMITERS} \n") for line in lines[: number - 1]):
                    logger.info(
                        "%s: the header is line %d; what is above is not read.", path, number
                    )
                return number, delimiter, header
            tried.append((number, [name for name in header if name]))
    number, names = max(tried, key=lambda t: (bool(t[1]), -t[0], len(t[1])), default=(1, []))
    raise UserError(f"{path}, line {number}: {parser.describe_missing(names)}")


def _check_header(path: Path, line: int, header: list[str], parser: RecordParser) -> None:
    for name in parser.columns(header):
        if header.count(name) > 1:
            raise UserError(f"{path}, line {line}: two columns are called {name!r}. Rename one.")


def _csv_record(header: list[str], row: list[str], where: str) -> dict[str, object]:
    named = len(header) - next(i for i, name in enumerate(reversed(header)) if name)
    if any(map(str.strip, row[len(header) :])) or len(row) < named:
        raise UserError(
            f"{where}: the row has {len(row)} cells and the header {named}. Give each row every "
            "column, with quotation marks around a cell that has the delimiter or a line break."
        )
    record: dict[str, object] = dict(zip(header, row, strict=False))
    for name in _LIST_COLUMNS:
        if name in record:
            try:
                record[name] = json.loads(str(record[name]).strip() or "null")
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{where}: the cell {name!r} is broken JSON ({error}). Write it as a JSON list."
                ) from error
    return record


def read_parquet(
    path: Path, parser: RecordParser, progress: Progress
) -> Iterator[tuple[int, object]]:
    """Each record, after its row's number."""
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError as error:
        raise UserError(
            f"Reading {path} needs pyarrow. Install it: pip install 'rwkv-peft[parquet]'"
        ) from error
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
