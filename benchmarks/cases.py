"""The named training cases, and random weights of the released models' sizes."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from rwkv_peft.models.initialise import initial_tensor
from rwkv_peft.models.shape import ModelShape

VOCABULARY = 65536

MODELS = {
    "4-1.5B": ModelShape.fresh("4", 24, 2048, VOCABULARY),
    "5-1.5B": ModelShape.fresh("5.2", 24, 2048, VOCABULARY),
    "6-1.6B": ModelShape.fresh("6", 24, 2048, VOCABULARY),
    "6-3B": ModelShape.fresh("6", 32, 2560, VOCABULARY),
    "6-7B": ModelShape.fresh("6", 32, 4096, VOCABULARY),
    "6-14B": ModelShape.fresh("6", 61, 4096, VOCABULARY),
    "7-0.1B": ModelShape.fresh("7", 12, 768, VOCABULARY),
    "7-1.5B": ModelShape("7", 24, 2048, 2048, 8192, VOCABULARY, 64, 0, 96, 96, 64, 256),
}


@dataclass(frozen=True)
class Case:
    """`flags` are those of `train.py`. The targets are in ms and GiB."""

    model: str
    micro_bsz: int
    ctx_len: int
    flags: dict[str, Any] = field(default_factory=dict)
    target_ms: float | None = None
    target_gib: float | None = None
    chats: bool = False  # conversations of about 200 tokens instead of full rows


def lora(parts: str = "att,ffn,time,ln", rank: int = 64, **flags: Any) -> dict[str, Any]:
    sizes = {"lora_r": rank, "lora_alpha": 2 * rank}
    return {"peft": "lora", "lora_parts": tuple(parts.split(",")), **sizes, **flags}


STATE = {"train_type": "state"}
LORA_7 = lora("att,ffn")

STEP_CASES = {
    "v6-lora": Case("6-1.6B", 8, 1024, lora(), 130, 21),
    "v6-lora-b1": Case("6-1.6B", 1, 1024, lora(), 28),
    "v7-lora": Case("7-1.5B", 8, 1024, LORA_7, 135),
    "v7-lora-b1": Case("7-1.5B", 1, 1024, LORA_7, 30),
    "v5-lora": Case("5-1.5B", 8, 1024, lora(), 120),
    "v6-state": Case("6-1.6B", 8, 1024, STATE, 105),
    "v7-state": Case("7-1.5B", 8, 1024, STATE, 110),
    "v6-nf4": Case("6-1.6B", 8, 1024, lora(quant="nf4"), 140),
    "v6-lora-cp": Case("6-1.6B", 8, 1024, lora(grad_cp="1"), 180),
    "v6-7b-nf4-cp": Case("6-7B", 8, 1024, lora(quant="nf4", grad_cp="1"), 760),
    "v6-infctx": Case("6-1.6B", 1, 16384, lora(train_type="infctx", chunk_ctx=2048), 520),
    "v7-full": Case("7-1.5B", 8, 1024, {}, 175),
    "v7-full-small": Case("7-0.1B", 16, 512, {}, 28),
}

# Nothing was tuned on these.
OTHER_CASES = {
    "v6-lora-no-dropout": Case("6-1.6B", 8, 1024, lora(lora_dropout=0)),
    "v6-lora-chats": Case("6-1.6B", 40, 1024, lora(), chats=True),
    "v6-fp8": Case("6-1.6B", 8, 1024, lora(quant="fp8")),
    "v6-lora-r8": Case("6-1.6B", 8, 1024, lora(rank=8)),
    "v6-lora-r256": Case("6-1.6B", 8, 1024, lora(rank=256)),
    "v6-lora-odd": Case("6-1.6B", 3, 777, lora()),
    "v6-3b-lora": Case("6-3B", 4, 1024, lora()),
    "v6-miss": Case("6-1.6B", 8, 1024, {"peft": "miss", "lora_r": 64}),
    "v6-lisa": Case("6-1.6B", 8, 1024, {"peft": "lisa"}),
    "v6-full-24gb": Case(
        "6-1.6B", 4, 1024, {"optimizer": "adamw8bit", "gpu_memory": 24}, None, 23.5
    ),
    "v4-lora": Case("4-1.5B", 8, 1024, lora()),
    "v7-lora-small": Case("7-0.1B", 16, 512, LORA_7),
}

_MEMORY_METHODS = {
    "lora": lora(),
    "nf4-lora": lora(quant="nf4"),
    "state": STATE,
    "int8-state": STATE | {"quant": "int8"},
    "nf4-state": STATE | {"quant": "nf4"},
}
_MEMORY_TARGETS = {
    "1.6B": (5.0, 3.0, 3.7, 2.5, 1.8),
    "3B": (8.5, 4.9, 6.6, 4.2, 2.8),
    "7B": (19.5, 10.0, 15.4, 9.0, 5.8),
    "14B": (None, 18.5, None, 15.5, 9.5),
}
MEMORY_CASES = {
    f"{size.lower()}-{method}": Case(f"6-{size}", 1, 1024, flags | {"grad_cp": "1"}, None, target)
    for size, targets in _MEMORY_TARGETS.items()
    for (method, flags), target in zip(_MEMORY_METHODS.items(), targets, strict=True)
    if target
}
MEMORY_CASES |= {
    name.replace("lora", "pissa"): replace(case, flags=case.flags | {"peft": "pissa"})
    for name, case in MEMORY_CASES.items()
    if name in ("1.6b-lora", "1.6b-nf4-lora", "7b-nf4-lora")
}

TABLES = {"steps": STEP_CASES, "others": OTHER_CASES, "memory": MEMORY_CASES}
CASES = STEP_CASES | OTHER_CASES | MEMORY_CASES


class RandomWeights(Mapping[str, Tensor]):
    """bf16 weights made as they are read: a new model's vectors, and noise for matrices.

    No matrix is zero, because tensor cores multiply zeros faster than real weights.
    """

    def __init__(self, shape: ModelShape, device: str) -> None:
        self.shape, self.device, self.shapes = shape, device, shape.tensor_shapes()

    def __getitem__(self, name: str) -> Tensor:
        dims = self.shapes[name]
        if not (name.endswith(("weight", "1", "2")) and len(dims) > 1):
            return initial_tensor(name, dims, self.shape).to(self.device, torch.bfloat16)
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        matrix = torch.empty(dims, dtype=torch.bfloat16, device=self.device)
        return matrix.normal_(std=0.5 / max(dims[-2:]) ** 0.5, generator=generator)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)
