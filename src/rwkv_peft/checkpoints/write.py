"""Writing tensors one at a time."""

import io
import pickle
import struct
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from rwkv_peft.checkpoints.atomic import atomic_path
from rwkv_peft.checkpoints.read import load_pickle

_STORAGE_TYPES = {
    torch.bfloat16: torch.BFloat16Storage,
    torch.float16: torch.HalfStorage,
    torch.float32: torch.FloatStorage,
    torch.float64: torch.DoubleStorage,
    torch.uint8: torch.ByteStorage,
    torch.int8: torch.CharStorage,
    torch.int32: torch.IntStorage,
    torch.int64: torch.LongStorage,
}
ROOT = "archive"
_ALIGNMENT = 64
_LOCAL_HEADER_BYTES = 30
_ZIP64_FIELD_BYTES = 20
_FIELD_HEADER = struct.Struct("<2sH")
_PIECE_BYTES = 2**20


def write_tensors(
    path: Path, tensors: Iterable[tuple[str, Tensor]], *, durable: bool = True, root: str = ROOT
) -> None:
    """Write a .safetensors file if `path` ends so, else a .pth. Holds two tensors at a time.

    `root` is the folder inside a .pth. Readers take any, as `torch.save` uses the file's name.
    """
    with atomic_path(path, durable=durable) as partial:
        if path.suffix == ".safetensors":
            write_safetensors(partial, tensors)
        else:
            write_pth(partial, tensors, root)


def write_pth(path: Path, tensors: Iterable[tuple[str, Tensor]], root: str = ROOT) -> None:
    """The archive that `torch.save` makes of a dict, but without needing the dict. Not atomic.

    A thread writes each tensor while the next is being made.
    """
    index: dict[str, _StoredTensor] = {}
    with (
        path.open("wb") as file,
        zipfile.ZipFile(file, "w") as archive,
        ThreadPoolExecutor(max_workers=1) as writer,
    ):
        written: Future[None] = writer.submit(lambda: None)
        for name, tensor in tensors:
            storage = _Storage(str(len(index)), tensor.dtype, tensor.numel())
            index[name] = _StoredTensor(storage, tuple(tensor.shape))
            data = tensor.detach().contiguous().view(-1).cpu().view(torch.uint8).numpy().data
            written.result()
            written = writer.submit(_add_entry, archive, file, f"{root}/data/{storage.key}", data)
        written.result()
        pickled = io.BytesIO()
        _IndexPickler(pickled, protocol=2).dump(index)
        _add_entry(archive, file, f"{root}/data.pkl", pickled.getbuffer())
        _add_entry(archive, file, f"{root}/byteorder", memoryview(sys.byteorder.encode()))
        _add_entry(archive, file, f"{root}/version", memoryview(b"3\n"))


def write_safetensors(path: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """The format starts with every tensor's size, so they wait in a mapped file beside it."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    waiting = path.with_suffix(".pth.partial")
    try:
        write_pth(waiting, tensors)
        save_file(load_pickle(waiting), path, {"format": "pt"})
        path.chmod(waiting.stat().st_mode)  # The library ignores the umask.
    except SafetensorError as error:
        raise OSError(str(error)) from error
    finally:
        waiting.unlink(missing_ok=True)


def _add_entry(archive: zipfile.ZipFile, file: IO[bytes], name: str, data: memoryview) -> None:
    """Store `data` at an aligned offset, as mapping it needs, by padding the entry's header."""
    entry = zipfile.ZipInfo(name)
    large = len(data) >= 2**31 - 1
    header = _LOCAL_HEADER_BYTES + len(entry.filename) + _FIELD_HEADER.size
    padding = -(file.tell() + header + (_ZIP64_FIELD_BYTES if large else 0)) % _ALIGNMENT
    entry.extra = _FIELD_HEADER.pack(b"FB", padding) + bytes(padding)
    with archive.open(entry, "w", force_zip64=large) as stream:
        # In pieces, so that the checksum leaves each one in the cache for the write.
        for offset in range(0, len(data), _PIECE_BYTES):
            stream.write(data[offset : offset + _PIECE_BYTES])


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: torch.dtype
    numel: int


@dataclass(frozen=True)
class _StoredTensor:
    """Pickles as the contiguous tensor whose values are in the archive."""

    storage: _Storage
    shape: tuple[int, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        stride = torch.empty(self.shape, device="meta").stride()
        arguments: tuple[Any, ...] = (self.storage, 0, self.shape, stride, False, OrderedDict())
        return torch._utils._rebuild_tensor_v2, arguments


class _IndexPickler(pickle.Pickler):
    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, _Storage):
            return ("storage", _STORAGE_TYPES[obj.dtype], obj.key, "cpu", obj.numel)
        return None
