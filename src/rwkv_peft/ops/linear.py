"""A bias-free linear layer on any base format, with an optional low-rank branch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rwkv_peft.ops.dropout import Dropout, dropped
from rwkv_peft.ops.gates import squared_relu
from rwkv_peft.ops.matrix import Matrix
from rwkv_peft.ops.one_token import is_one_token, token_product
from rwkv_peft.ops.remake import claim_remake

# Rank 256 in bf16. Beyond it the kernels' tiles outgrow registers and shared memory.
_MAX_FUSED_RANK_BYTES = 512


class LowRank(NamedTuple):
    """The branch `scale * up @ down @ dropout(x)`, with `down` `[r, in]` and `up` `[out, r]`."""

    down: Tensor
    up: Tensor
    scale: float = 1.0
    dropout: float = 0.0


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
    low_rank: LowRank | None,
    dropout: Dropout | None = None,
    *,
    squared: bool = False,
    fused: bool = False,
) -> Tensor:
    """`linear` plus the low-rank branch. With `squared`, the input is `relu(x)^2`."""
    if (
        fused
        and low_rank is not None
        and len(low_rank.down) * x.element_size() <= _MAX_FUSED_RANK_BYTES
        and not matrix.weight.requires_grad
    ):
        from rwkv_peft.ops.kernels.adapted_linear import AdaptedLinear

        down, up, scale, _ = low_rank
        out: Tensor = AdaptedLinear.apply(x, down, up, matrix, scale, dropout, squared)
        return out
    if squared:
        x = squared_relu(x, fused=fused)
    out = linear(x, matrix, mostly_zero=squared)
    if low_rank is None:
        return out
    low = linear(dropped(x, dropout), Matrix(low_rank.down))
    return out + linear(low * low_rank.scale, Matrix(low_rank.up))


class _Linear(torch.autograd.Function):
    """Autograd's own product would keep a dequantized or cast copy of the weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, matrix: Matrix) -> Tensor:
        ctx.matrix = matrix
        ctx.remake = claim_remake(x) if weight.requires_grad else None
        if weight.requires_grad and ctx.remake is None:
            ctx.save_for_backward(x)
        return matrix.product(x)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_weight = None
        if ctx.needs_input_grad[1]:
            x = ctx.remake() if ctx.remake else ctx.saved_tensors[0]
            ctx.remake = None
            d_weight = ctx.matrix.start_gradient(x.flatten(0, -2), d_out.flatten(0, -2))
        d_x = ctx.matrix.product(d_out, backward=True) if ctx.needs_input_grad[0] else None
        return d_x, d_weight() if d_weight else None, None
