"""The embedding lookup."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rwkv_peft.ops.parameters import Gradient


def embedding(tokens: Tensor, weight: Tensor) -> Tensor:
    """`[B, T]` to `[B, T, D]`, in the weight's dtype."""
    out: Tensor = _Embedding.apply(tokens, weight)
    return out


class _Embedding(torch.autograd.Function):
    """Adds rows into the gradient's sink; autograd would first build a whole second table."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        ctx.tokens, ctx.weight = tokens, weight
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        gradient = Gradient(ctx.weight)
        rows = d_out.flatten(0, 1).to(gradient.buffer.dtype)
        gradient.buffer.index_add_(0, ctx.tokens.flatten(), rows)
        return None, gradient.result
