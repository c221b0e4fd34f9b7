"""Reading tensors: memory-mapped, and without running anything that a file contains."""

import os
import pickle
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rwkv_peft.checkpoints.fingerprint import fingerprint
from rwkv_peft.checkpoints.hub import download
from rwkv_peft.checkpoints.huggingface import read_folder
from rwkv_peft.errors import UserError
from rwkv_peft.models.shape import ModelShape
from rwkv_peft.paths import user_path

_PREFIXES = ("_forward_module.", "model.")
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int32, torch.int64)
_RWKV_NAMES = ("blocks.", "emb.", "head.", "ln_out.")
_PICKLE_START = b"\x80"
_ZIP_START = b"PK\x03\x04"


@dataclass(frozen=True)
class ModelFile:
    """A whole model. `tensors` may be any lazy mapping; nobody changes its values in place."""

    path: Path
    shape: ModelShape
    tensors: Mapping[str, Tensor]
    linear_dtype: torch.dtype = torch.float32  # holds every block's linear layers exactly

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.tensors)


def open_model(spec: str | Path) -> ModelFile:
    """Map the model that `--load_model` names, and check every tensor's name and shape."""
    path = locate(spec)
    tensors = read_folder(path, read_tensors) if path.is_dir() else read_tensors(path)
    if not _holds_matrices(tensors) and all(name.startswith(_RWKV_NAMES) for name in tensors):
        raise UserError(
            f"{path} holds an adapter or states, not a whole RWKV model. Give the base model here, "
            "and this file to --adapter or --lora_load."
        )
    if "emb.weight" not in tensors:
        raise UserError(
            f"{path} is not an RWKV model: it has no emb.weight. Use a checkpoint with BlinkDL's "
            "tensor names."
        )
    try:
        shape = ModelShape.from_tensors({name: tuple(t.shape) for name, t in tensors.items()})
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    weights = (t for n, t in tensors.items() if n.startswith("blocks.") and n.endswith(".weight"))
    dtypes = (weight.dtype for weight in weights if weight.ndim == 2)
    return ModelFile(path, shape, tensors, reduce(torch.promote_types, dtypes))


def holds_model(tensors: Mapping[str, Tensor]) -> bool:
    """Whether these are a model's own weights. An adapter may hold the embedding too."""
    return "emb.weight" in tensors and _holds_matrices(tensors)


def _holds_matrices(tensors: Mapping[str, Tensor]) -> bool:
    return any(name.endswith((".key.weight", ".value.weight")) for name in tensors)


def locate(spec: str | Path) -> Path:
    """The local path of a file, downloading it first if it is `hf://OWNER/REPO/FILE`."""
    if str(spec).startswith("hf://"):
        return download(str(spec))
    return user_path(spec)


def read_tensors(path: Path, *, integers: bool = False) -> dict[str, Tensor]:
    """The tensors of a .pth or .safetensors file, in its order and without wrappers' prefixes.

    Weights are floats, so integer tensors are refused unless `integers` is set.
    """
    _check_file(path)
    try:
        contents = _load_safetensors(path) if path.suffix == ".safetensors" else load_pickle(path)
    except UserError:
        raise
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror or error}. Check the file and its permissions."
        ) from None
    except Exception as error:  # Damaged bytes raise almost any type in the libraries' parsers.
        raise _damaged(path) from error
    return _flat_tensors(path, contents, _FLOATS + _INTEGERS if integers else _FLOATS)


def _check_file(path: Path) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give the .pth or .safetensors file in it.")
    if not path.is_file():
        with_suffix = Path(f"{path}.pth")
        fix = f"Did you mean {with_suffix}?" if with_suffix.is_file() else "Check the path."
        raise UserError(f"{path} does not exist. {fix}")


def _damaged(path: Path) -> UserError:
    return UserError(
        f"{path} is truncated, damaged or not a checkpoint ({path.stat().st_size:,} bytes). "
        "Download or copy it again, and check that it is the file itself, not a link or a page."
    )


def _load_safetensors(path: Path) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    with _utf8_name(path) as name:
        return load_file(name)


def load_pickle(path: Path) -> Any:
    """What `torch.save` wrote, if it is only tensors and plain values. Mapped where possible."""
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(b"GGUF"):
        raise UserError(f"{path} is GGUF, which only llama.cpp reads. Use the model's .pth file.")
    if not start.startswith((_ZIP_START, _PICKLE_START)):
        if start.endswith(b"\0\0{"):
            raise UserError(f"{path} holds safetensors. End its name in .safetensors.")
        raise _damaged(path)
    try:
        with warnings.catch_warnings(action="ignore"), _utf8_name(path) as name:
            mappable = start.startswith(_ZIP_START) and _is_uncompressed(path)
            return torch.load(name, map_location="cpu", mmap=mappable, weights_only=True)
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):
            raise UserError(
                f"{path} is damaged, or in the format of torch before 1.6, which could run code "
                "under this torch. Load it with weights_only=True in torch 2.14, and save it again."
            ) from error
        raise UserError(
            f"{path} is damaged, or holds Python objects that could run code, so it was not "
            "loaded. Use a file that holds only tensors."
        ) from error


@contextmanager
def _utf8_name(path: Path) -> Iterator[str]:
    """torch maps a file by its name in UTF-8, which under another locale is not its real name."""
    if os.name == "nt" or os.fsencode(path) == str(path).encode(errors="replace"):
        yield str(path)
    else:
        with path.open("rb") as file:
            yield f"/dev/fd/{file.fileno()}"


def _is_uncompressed(path: Path) -> bool:
    """torch would map a compressed archive's bytes as if they were the values."""
    with zipfile.ZipFile(path) as archive:
        return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())


def _flat_tensors(
    path: Path, contents: object, dtypes: tuple[torch.dtype, ...]
) -> dict[str, Tensor]:
    if not isinstance(contents, dict) or not contents:
        raise UserError(f"{path} holds no named tensors. Use a model's or an adapter's state dict.")
    tensors = {}
    for key, value in contents.items():
        if not isinstance(key, str) or not _is_dense(value) or value.dtype not in dtypes:
            raise UserError(
                f"{path} holds {key!r}, which is not a tensor of 16, 32 or 64-bit floats. "
                "Use a flat state dict, not a trainer's checkpoint or a quantized conversion."
            )
        name = key
        for prefix in _PREFIXES:
            name = name.removeprefix(prefix)
        if name in tensors:
            raise UserError(f"{path} holds {name} twice, under different prefixes. Remove one.")
        tensors[name] = value.detach()
    return tensors


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
