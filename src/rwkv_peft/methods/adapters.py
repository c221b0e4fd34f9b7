"""Adapters of a linear layer: their tensors, their part in the forward pass, and how they fold."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rwkv_peft.models.linear import Linear
from rwkv_peft.ops.linear import LowRank

# (up [out, k], down [k, in]): their product is a change to a weight.
Factors = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Lora:
    """y += (alpha / rank) B A x. PiSSA is this with alpha = rank, on a residual."""

    rank: int
    alpha: float
    dropout: float = 0.0

    def shapes(self, rows: int, columns: int) -> dict[str, tuple[int, int]]:
        return {"lora_A": (self.rank, columns), "lora_B": (rows, self.rank)}

    def initial(self, rows: int, columns: int, generator: torch.Generator) -> dict[str, Tensor]:
        bound = columns**-0.5
        down = torch.empty(self.rank, columns).uniform_(-bound, bound, generator=generator)
        return {"lora_A": down, "lora_B": torch.zeros(rows, self.rank)}

    def computing_in(self, dtype: torch.dtype) -> "Lora":
        return self

    def low_rank(self, linear: Linear) -> LowRank:
        down, up = linear.get_parameter("lora_A"), linear.get_parameter("lora_B")
        return LowRank(down, up, self.alpha / self.rank, self.dropout)

    def factors(self, tensors: Mapping[str, Tensor], linear: str, columns: int) -> Factors:
        up, down = tensors[f"{linear}.lora_B"].float(), tensors[f"{linear}.lora_A"].float()
        return up * (self.alpha / self.rank), down


@dataclass(frozen=True)
class Miss:
    """y += (the sum of x's consecutive groups of `rank` features) @ disha."""

    rank: int
    dtype: torch.dtype = torch.float32

    def shapes(self, rows: int, columns: int) -> dict[str, tuple[int, int]]:
        return {"disha": (self.rank, rows)}

    def initial(self, rows: int, columns: int, generator: torch.Generator) -> dict[str, Tensor]:
        return {"disha": torch.zeros(self.rank, rows)}

    def computing_in(self, dtype: torch.dtype) -> "Miss":
        return Miss(self.rank, dtype)

    def low_rank(self, linear: Linear) -> LowRank:
        disha = linear.get_parameter("disha")
        down = _group_sums(self.rank, linear.in_features, disha.device, self.dtype)
        return LowRank(down, disha.t(), 1.0, 0.0)

    def factors(self, tensors: Mapping[str, Tensor], linear: str, columns: int) -> Factors:
        disha = tensors[f"{linear}.disha"].float()
        return disha.t(), _group_sums(self.rank, columns, disha.device, disha.dtype)


Adapter = Lora | Miss


@functools.cache
@torch.inference_mode(False)
def _group_sums(rank: int, columns: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The constant `[rank, columns]` matrix that adds feature j into sum j mod rank."""
    sums = torch.arange(rank, device=device)[:, None]
    return (torch.arange(columns, device=device) % rank == sums).to(dtype)
