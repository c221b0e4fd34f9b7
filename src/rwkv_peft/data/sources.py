"""From what the user typed to the files to read, each with its format."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from rwkv_peft.data.token_files import binidx_paths
from rwkv_peft.errors import UserError
from rwkv_peft.paths import EPOCH_LOG, INIT_FILE, METRICS, user_path

logger = logging.getLogger(__name__)


class Format(Enum):
    JSON = "json"
    CSV = "csv"
    PARQUET = "parquet"
    TEXT = "text"
    DUMMY = "dummy"
    BINIDX = "binidx"
    NUMPY = "numpy"
    UINT16 = "uint16"


RECORDS = frozenset({Format.JSON, Format.CSV, Format.PARQUET})
TOKENS = frozenset({Format.BINIDX, Format.NUMPY, Format.UINT16})

_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), Format.JSON),
    **dict.fromkeys((".csv", ".tsv"), Format.CSV),
    **dict.fromkeys((".txt", ".text", ".md"), Format.TEXT),
    **dict.fromkeys((".bin", ".idx"), Format.BINIDX),
    ".parquet": Format.PARQUET,
    ".npy": Format.NUMPY,
}
_BY_DATA_TYPE = {
    "utf-8": Format.TEXT,
    "utf-16le": Format.TEXT,
    "binidx": Format.BINIDX,
    "numpy": Format.NUMPY,
    "uint16": Format.UINT16,
}
# What comes with a repository or a download, and the lock files of Excel.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|dataset_(infos?|dict))\.\w+|~\$.*"
    r"|(readme[._-][\w-]+|changelog|requirements)\.(md|txt)",
    re.IGNORECASE,
)
# A run's folder may lie within its data.
_RUN_FILES = re.compile(
    rf"{re.escape(EPOCH_LOG)}|{re.escape(METRICS)}|(rwkv-.*|vocab|tokenizer.*)\.json"
)
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
}


@dataclass(frozen=True)
class Source:
    path: Path  # for binidx, the prefix
    format: Format
    encoding: str | None = None  # of running text, if --data_type names it

    @property
    def files(self) -> tuple[Path, ...]:
        if self.format is Format.BINIDX:
            return binidx_paths(self.path)
        return () if self.format is Format.DUMMY else (self.path,)


def find_sources(
    names: Sequence[str], data_type: str | None, splits: Sequence[str]
) -> list[Source]:
    """In a folder that is divided into splits, only the first of `splits` that it has is read."""
    if data_type == "dummy":
        return [Source(Path("dummy"), Format.DUMMY)]
    if not names or not all(names):
        raise UserError("There is no data to read. Add --data_file with a file or a folder.")
    sources = []
    for name in names:
        path = user_path(name)
        if _means_folder(name, data_type):
            sources += _in_folder(path, data_type, splits)
        else:
            sources.append(_source(path, data_type))
    # Both halves of a binidx, or a file and its folder, name one source twice.
    return list({source.path.resolve(): source for source in sources}.values())


def _means_folder(name: str, data_type: str | None) -> bool:
    """A binidx made from a folder may have the folder's name as its prefix."""
    path = user_path(name)
    if not path.is_dir() or name.endswith("/") or not binidx_paths(path)[1].is_file():
        return path.is_dir()
    if data_type is None:
        raise UserError(
            f"{path} is a folder and also the prefix of a binidx. Write {path}/ for the folder, "
            f"or {path}.idx for the binidx."
        )
    return data_type != "binidx"


def _source(path: Path, data_type: str | None) -> Source:
    is_prefix = not path.is_file() and any(file.is_file() for file in binidx_paths(path))
    if not is_prefix and not path.is_file():
        raise UserError(_missing(path))
    by_name = Format.BINIDX if is_prefix else _BY_SUFFIX.get(path.suffix.lower())
    if data_type in ("jsonl", "sft"):
        format = by_name if by_name in RECORDS else Format.JSON
    elif data_type:
        format = _BY_DATA_TYPE[data_type]
    elif by_name in (None, Format.TEXT):
        format = Format.JSON if _begins_like_json(path) else Format.TEXT
    else:
        format = by_name
    if by_name and not _agree(format, by_name, is_prefix):
        raise UserError(
            f"--data_type {data_type} does not fit {path}, which is {by_name.value} by its name. "
            "Leave --data_type out: each file is then read as what it is."
        )
    if format is Format.BINIDX:
        return _binidx(path if is_prefix or by_name is None else path.with_suffix(""))
    return Source(path, format, data_type if format is Format.TEXT else None)


def _agree(format: Format, by_name: Format, is_prefix: bool) -> bool:
    if format is Format.UINT16:
        return by_name is Format.BINIDX and not is_prefix  # bare tokens are often called .bin
    return format is by_name or not {format, by_name} & (TOKENS | {Format.PARQUET})


def _binidx(prefix: Path) -> Source:
    for file in binidx_paths(prefix):
        if not file.is_file():
            raise UserError(
                f"{file} is missing: binidx is a .bin and an .idx with one prefix. Put them side "
                "by side. A .bin of bare tokens needs --data_type uint16 --my_sample_len N."
            )
    return Source(prefix, Format.BINIDX)


def _begins_like_json(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[^"]*"\s*:', file.read(4096)))


def _missing(path: Path) -> str:
    if path.exists():
        return f"The data {path} is not an ordinary file. Save it to one first."
    if path.is_symlink():
        return f"The data {path} is a link to a file that does not exist. Mend or remove it."
    similar = (
        sorted(file for file in path.parent.iterdir() if file.name.startswith(path.stem))
        if path.parent.is_dir()
        else []
    )
    fix = f"Did you mean {similar[0]}?" if similar else "Check the path."
    return f"The data {path} does not exist, as a file, a folder or a binidx prefix. {fix}"


def _in_folder(folder: Path, data_type: str | None, splits: Sequence[str]) -> list[Source]:
    files = sorted(
        file
        for file in folder.rglob("*")
        if (file.is_file() or file.is_symlink())
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    )
    runs = {file.parent for file in files if file.name in (EPOCH_LOG, INIT_FILE)}
    known = [
        file
        for file in files
        if file.suffix.lower() in _BY_SUFFIX
        and not _NOT_DATA.fullmatch(file.name)
        and not (file.parent in runs and _RUN_FILES.fullmatch(file.name))
    ]
    if not known:
        raise UserError(
            f"The folder {folder} has no data. Put files there that end in "
            f"{', '.join(_BY_SUFFIX)}, or name the files themselves."
        )
    chosen = _of_split(folder, known, splits)
    if left := sorted(set(files) - set(chosen)):
        listed = ", ".join(str(file.relative_to(folder)) for file in left[:5])
        more = f" and {len(left) - 5} more" if len(left) > 5 else ""
        logger.warning("Not read from %s (not data, or another split): %s%s.", folder, listed, more)
    sources = [_source(file, data_type) for file in chosen]
    if len({source.format in TOKENS for source in sources}) > 1:
        logger.warning("%s has both text and tokens. If one is a copy, it is read twice.", folder)
    return sources


def _of_split(folder: Path, files: list[Path], splits: Sequence[str]) -> list[Path]:
    """A folder is divided if a name in it has the word train: its test files must not train."""

    found = {file: _split_of(file.relative_to(folder)) for file in files}
    divided = "train" in found.values()
    for split in splits:
        wanted = _SPLIT_NAMES.get(split.lower())
        if wanted == "train":
            return [file for file in files if not divided or found[file] in ("train", None)]
        if wanted:
            chosen = [file for file in files if found[file] == wanted]
        else:
            named = (file for file in files if _words(split) in _words(file.relative_to(folder)))
            chosen = [file for file in named if found[file] in (_split_of(split) or "train", None)]
        if chosen:
            return chosen
    if not divided and len(splits) > 1:
        return files
    raise UserError(
        f"The folder {folder} has no file of the split {' or '.join(splits)}. "
        "Name the files to read."
    )


def _split_of(name: str | Path) -> str | None:
    words = reversed(_words(name).split())
    return next((_SPLIT_NAMES[word] for word in words if word in _SPLIT_NAMES), None)


def _words(name: str | Path) -> str:
    """Its words and numbers, each between spaces."""
    return " ".join(["", *re.findall(r"[^\W\d_]+|\d+", str(name).lower()), ""])
