"""A bias-free linear layer on any base format, with an optional low-rank branch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rwkv_peft.ops.dropout import Dropout, dropped
from rwkv_peft.ops.gates import squared_relu
from rwkv_peft.ops.matrix import Matrix
from rwkv_peft.ops.one_token import is_one_token, token_product

# Rank 256 in bf16. Beyond it the kernels' tiles outgrow registers and shared memory.
_MAX_FUSED_RANK_BYTES = 512


class LowRank(NamedTuple):
    """The branch `scale * up @ down @ dropout(x)`, with `down` `[r, in]` and `up` `[out, r]`.

    `memo` is for a pass that will be repeated exactly. The kernels leave their `[rows, r]` product
    in it, and take that back the next time.
    """

    down: Tensor
    up: Tensor
    scale: float = 1.0
    dropout: float = 0.0
    memo: list[Tensor] | None = None


def linear(x: Tensor, matrix: Matrix, *, mostly_zero: bool = False) -> Tensor:
    """`[..., in]` to `[..., out]`. Keeps `x` for backward only if the matrix trains."""
    if torch.is_grad_enabled() and (x.requires_grad or matrix.weight.requires_grad):
        out: Tensor = _Linear.apply(x, matrix.weight, matrix)
        return out
    if not matrix.transposed and is_one_token(x, matrix.weight):
        return token_product(x, matrix.weight, mostly_zero)
    return matrix.product(x)


def adapted_linear(
    x: Tensor,
    matrix: Matrix,
    low_rank: LowRank | None = None,
    dropout: Dropout | None = None,
    *,
    activate: bool = False,
    activated: bool = False,
    fused: bool = False,
) -> Tensor:
    """`linear` plus the low-rank branch. With `activate`, `relu^2` of that.

    `activated` says that `x` is such a result and has no other use.
    """
    if fused and (not low_rank or len(low_rank.down) * x.element_size() <= _MAX_FUSED_RANK_BYTES):
        from rwkv_peft.ops.kernels.linear import fused_linear

        return fused_linear(x, matrix, low_rank, dropout, activate, activated)
    out = linear(x, matrix, mostly_zero=activated)
    if low_rank is not None:
        low = linear(dropped(x, dropout), Matrix(low_rank.down))
        out = out + linear(low * low_rank.scale, Matrix(low_rank.up))
    return squared_relu(out, fused=fused) if activate else out


class _Linear(torch.autograd.Function):
    """Autograd's own product would keep a dequantized or cast copy of the weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, matrix: Matrix) -> Tensor:
        ctx.matrix = matrix
        if weight.requires_grad:
            ctx.save_for_backward(x)
        return matrix.product(x)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_weight = None
        if ctx.needs_input_grad[1]:
            (x,) = ctx.saved_tensors
            d_weight = ctx.matrix.start_gradient(x.flatten(0, -2), d_out.flatten(0, -2))
        d_x = ctx.matrix.product(d_out, backward=True) if ctx.needs_input_grad[0] else None
        return d_x, d_weight() if d_weight else None, None
