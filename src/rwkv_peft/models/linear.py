"""The linear layer of the blocks: any base format under any adapter."""

from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor, nn

from rwkv_peft.models.context import Context
from rwkv_peft.ops.linear import LowRank, adapted_linear
from rwkv_peft.ops.matrix import Matrix, Packing

if TYPE_CHECKING:
    from rwkv_peft.ops.quantized import WeightFormat

# A recomputed block keeps its adapters' products if their rank is at most 1/32 of its width.
# Eight of them then add at most a quarter to the input that it keeps anyway.
_MEMO_RATIO = 32


class Adapter(Protocol):
    """Reads its parameters, which sit on the layer itself so that names match the files."""

    def low_rank(self, linear: "Linear") -> LowRank: ...


class Linear(nn.Module):
    """`weight` is `[out, in]`, or packed in `format` with `scales`."""

    scales: Tensor | None

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(torch.empty(out_features, in_features, device="meta"))
        self.register_buffer("scales", None, persistent=False)
        self.format: WeightFormat | None = None
        self.adapter: Adapter | None = None
        self.dropout_salt = 0

    def matrix(self) -> Matrix:
        if self.format is None or self.scales is None:
            return Matrix(self.weight)
        shape = (self.out_features, self.in_features)
        return Matrix(self.weight, Packing(self.format, self.scales, shape))

    def forward(
        self, x: Tensor, context: Context, activate: bool = False, activated: bool = False
    ) -> Tensor:
        """`[B, T, in]` to `[B, T, out]`. The flags are those of `adapted_linear`."""
        low_rank = dropout = None
        if self.adapter is not None:
            low_rank = self.adapter.low_rank(self)
            dropout = context.dropout(low_rank.dropout, self.dropout_salt)
            if context.memos is not None and self._is_narrow(low_rank):
                low_rank = low_rank._replace(memo=context.memos.setdefault(self, []))
        return adapted_linear(
            x,
            self.matrix(),
            low_rank,
            dropout,
            activate=activate,
            activated=activated,
            fused=context.fused,
        )

    def _is_narrow(self, low_rank: LowRank) -> bool:
        return len(low_rank.down) * _MEMO_RATIO <= min(self.in_features, self.out_features)
