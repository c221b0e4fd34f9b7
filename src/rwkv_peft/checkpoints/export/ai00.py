"""The fp16 safetensors files of Ai00 and web-rwkv: models, LoRAs and states."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from rwkv_peft.checkpoints.atomic import atomic_path
from rwkv_peft.checkpoints.export.precision import rounded
from rwkv_peft.checkpoints.write import write_safetensors

_RENAMED = {
    "time_faaaa": "time_first",
    "time_maa": "time_mix",
    "lora_A": "lora.0",
    "lora_B": "lora.1",
}
_LOW_RANK = r"att\.(time_(maa|decay)_w|[wavg])[12]"
_TRANSPOSED = re.compile(rf".*\.({_LOW_RANK}|time_state|lora_A)")
# From a LoRA file the loader replaces vectors, but adds these to the base's.
_ADDED = re.compile(rf".*\.({_LOW_RANK}|r_k)")
# Its shader reads four ranks at a time.
_RANK_MULTIPLE = 4


def write_ai00(path: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write tensors that have our names and shapes."""
    with atomic_path(path) as partial:
        write_safetensors(partial, (_converted(name, tensor) for name, tensor in tensors))


def as_ai00_lora(
    lora: Mapping[str, Tensor], base: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """What to write so that the loader, given the LoRA's alpha, makes the tuned model."""
    for name, tensor in lora.items():
        if name.endswith(".lora_A"):
            tensor = _padded(tensor)
        elif name.endswith(".lora_B"):
            up = _padded(tensor.t()).t()
            tensor = up * (up.shape[1] / tensor.shape[1])  # the loader divides by the new rank
        elif _ADDED.fullmatch(name):
            tensor = tensor.float() - base[name].float()
        yield name, tensor


def _padded(rows: Tensor) -> Tensor:
    return torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % _RANK_MULTIPLE))


def _converted(name: str, tensor: Tensor) -> tuple[str, Tensor]:
    tensor = rounded(name, tensor.mT if _TRANSPOSED.fullmatch(name) else tensor, torch.float16)
    for ours, theirs in _RENAMED.items():
        name = name.replace(ours, theirs)
    return name, tensor
