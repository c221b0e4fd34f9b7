"""Files that hold tokens already: binidx, `.npy`, and bare rows of uint16."""

import struct
from pathlib import Path

import numpy as np

from rwkv_peft.data.corpus import Corpus, Ints, map_array, release
from rwkv_peft.errors import UserError

# Magic, version, dtype code, items, document boundaries.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_COPY_TOKENS = 1 << 22
_AGAIN = "Copy it again, or make it anew with `rwkv-peft data --output`."


def binidx_paths(prefix: Path) -> tuple[Path, Path]:
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


def read_binidx(prefix: Path) -> tuple[Ints, Ints]:
    """The mapped tokens, and where each document starts."""
    bin_path, idx_path = binidx_paths(prefix)
    dtype, starts = _read_index(idx_path)
    size, expected = bin_path.stat().st_size, int(starts[-1]) * dtype.itemsize
    if size != expected:
        raise UserError(
            f"{bin_path} has {size:,} bytes, but {idx_path.name} describes {expected:,}: it is "
            f"truncated, or the two do not belong together. {_AGAIN}"
        )
    return map_array(bin_path, dtype), starts


def _read_index(path: Path) -> tuple[np.dtype[np.generic], Ints]:
    content = map_array(path, np.uint8)
    if not _MAGIC.startswith(content[: len(_MAGIC)].tobytes()):
        raise UserError(f"{path} is not a binidx index: it does not begin with MMIDIDX. {_AGAIN}")
    if len(content) < _HEADER.size:
        raise UserError(f"{path} is truncated: it has only {len(content)} bytes. {_AGAIN}")
    _, version, code, items, boundaries = _HEADER.unpack(content[: _HEADER.size].tobytes())
    if version != _VERSION or code not in _DTYPES:
        raise UserError(
            f"{path} has version {version} and token type {code}; only version {_VERSION} with "
            f"integer tokens is known. {_AGAIN}"
        )
    expected = _HEADER.size + 12 * items + 8 * boundaries
    if len(content) < expected:
        raise UserError(f"{path} is truncated: {len(content):,} bytes of {expected:,}. {_AGAIN}")

    dtype = np.dtype(_DTYPES[code])
    lengths = np.frombuffer(content, "<i4", items, _HEADER.size)
    offsets = np.frombuffer(content, "<i8", items, _HEADER.size + 4 * items)
    firsts = np.frombuffer(content, "<i8", boundaries, _HEADER.size + 12 * items)
    starts = np.zeros(items + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=starts[1:])
    if lengths.min(initial=0) < 0 or not np.array_equal(starts[:-1] * dtype.itemsize, offsets):
        raise UserError(f"{path} is damaged: its lengths and offsets disagree. {_AGAIN}")
    # Megatron's tools may group items (sentences) into documents. Others list no groups.
    grouped = 1 < boundaries <= items and firsts[0] == 0 and firsts[-1] == items
    return dtype, starts[firsts] if grouped and (np.diff(firsts) >= 0).all() else starts


def token_dtype(vocab_size: int) -> np.dtype[np.generic]:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<i4")


def write_binidx(corpus: Corpus, documents: range, bin_path: Path, idx_path: Path) -> None:
    starts = corpus.starts[documents.start : documents.stop + 1]
    lengths = np.diff(starts)
    if lengths.max() > np.iinfo(np.int32).max:
        raise UserError(
            f"{corpus.name} has a document of {lengths.max():,} tokens, and binidx holds at most "
            "2^31 - 1 in one. Split the text into several files."
        )
    dtype = token_dtype(corpus.vocab_size)
    code = next(code for code, name in _DTYPES.items() if dtype == name)
    stop = int(starts[-1])
    with bin_path.open("wb") as file:
        for start in range(starts[0], stop, _COPY_TOKENS):
            block = corpus.checked(start, min(start + _COPY_TOKENS, stop))
            file.write(block.astype(dtype).tobytes())
            release(corpus.tokens)
    with idx_path.open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, _VERSION, code, len(lengths), len(starts)))
        file.write(lengths.astype("<i4").tobytes())
        file.write(((starts[:-1] - starts[0]) * dtype.itemsize).astype("<i8").tobytes())
        file.write(np.arange(len(starts), dtype="<i8").tobytes())


def read_numpy(path: Path) -> tuple[Ints, Ints]:
    """A vector is one stream of tokens. Each row of a matrix is a document."""
    fix = "Save a vector of integer tokens with numpy.save."
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is truncated or is not a .npy file of numbers. {fix}") from error
    if not isinstance(array, np.ndarray):
        raise UserError(f"{path} is an archive of arrays. {fix}")
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or array.size == 0:
        raise UserError(f"{path} holds {array.dtype} of shape {array.shape}. {fix}")
    return np.asarray(array).reshape(-1), np.arange(0, array.size + 1, array.shape[-1])


def read_uint16(path: Path, row_length: int) -> tuple[Ints, Ints]:
    size = path.stat().st_size
    if size % (2 * row_length):
        raise UserError(
            f"{path} has {size:,} bytes, which is not a whole number of rows of {row_length} "
            "uint16 tokens. Check --my_sample_len, and that the file is not truncated."
        )
    return map_array(path, "<u2"), np.arange(0, size // 2 + 1, row_length)
