"""`ops.linear.adapted_linear` on kernels.

Where `matmul` serves, one product also adds the branch and applies the activation or its slope.
Elsewhere the branch's result seeds the accumulator of cuBLAS.
"""

from typing import Any

import torch
from torch import Tensor

from rwkv_peft.ops.dropout import Dropout
from rwkv_peft.ops.kernels.gates import square_, times_slope
from rwkv_peft.ops.kernels.low_rank import project_down, project_down_backward
from rwkv_peft.ops.kernels.matmul import Branch, matmul, suits_matmul
from rwkv_peft.ops.linear import LowRank
from rwkv_peft.ops.matrix import Matrix
from rwkv_peft.ops.parameters import Gradient, in_dtype
from rwkv_peft.ops.remake import claim_remake


def _uses_matmul(x: Tensor, matrix: Matrix, width: int, branch: Branch | None = None) -> bool:
    rank = len(branch.factor) if branch else 0
    return not matrix.multiplies_in_fp8(x) and suits_matmul(x, width, rank)


def _output(x: Tensor, matrix: Matrix, branch: Branch | None, activate: bool) -> Tensor:
    if _uses_matmul(x, matrix, matrix.shape[0], branch):
        return matmul(x, matrix.dense(x.dtype).t(), branch, square=activate)
    if branch is None:
        out = matrix.product(x)
    elif matrix.multiplies_in_fp8(x):
        out = matrix.product(x).addmm_(branch.low, branch.factor)
    else:
        out = (branch.low @ branch.factor).addmm_(x, matrix.dense(x.dtype).t())
    return square_(out) if activate else out


def input_gradient(d_out: Tensor, matrix: Matrix, squares: Tensor | None = None) -> Tensor:
    """Of the base product alone. If its input was `squares`, that of what they were made from."""
    if _uses_matmul(d_out, matrix, matrix.shape[1]):
        return matmul(d_out, matrix.dense(d_out.dtype), squares=squares)
    d_x = matrix.product(d_out, backward=True)
    return d_x if squares is None else times_slope(d_x, squares)


def _adapted_input_gradient(
    x: Tensor, d_out: Tensor, matrix: Matrix, branch: Branch, d_down: Tensor | None, squares: bool
) -> Tensor:
    """`branch` holds the gradient of `low`, and `down`. Also adds to `d_down`."""
    d_low, down, dropout = branch
    if _uses_matmul(d_out, matrix, x.size(1), branch):
        if d_down is not None:
            project_down_backward((x, down, d_low, None, d_down), dropout)
        return matmul(d_out, matrix.dense(x.dtype), branch, squares=x if squares else None)
    # The base product comes last, adding as it goes, unless it cannot.
    base_first = squares or matrix.multiplies_in_fp8(x)
    d_x = input_gradient(d_out, matrix) if base_first else torch.empty_like(x)
    project_down_backward((x, down, d_low, d_x, d_down), dropout, base_first, squares)
    return d_x if base_first else d_x.addmm_(d_out, matrix.dense(x.dtype))


def _take_over_slope(x: Tensor) -> bool:
    """Whether the layer that made `x` leaves its activation's slope to the caller from now on."""
    producer: Any = x.grad_fn
    if not getattr(producer, "output_slope", False):
        return False
    producer.output_slope = False
    return True


class _FusedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        down: Tensor | None,
        up: Tensor | None,
        matrix: Matrix,
        scale: float,
        dropout: Dropout | None,
        memo: list[Tensor] | None,
        activate: bool,
        activated: bool,
    ) -> Tensor:
        rows, branch = x.flatten(0, -2), None
        if down is not None and up is not None:
            if memo:
                low = memo.pop()
            else:
                low = project_down(rows, in_dtype(down, x.dtype).contiguous(), scale, dropout)
                if memo is not None:
                    memo.append(low)
            branch = Branch(low, in_dtype(up, x.dtype).t())
        out = _output(rows, matrix, branch, activate).view(*x.shape[:-1], -1)
        ctx.output_slope, ctx.input_slope = activate, activated and _take_over_slope(x)
        needs_input = branch is not None or weight.requires_grad or ctx.input_slope
        ctx.remake = claim_remake(x) if needs_input else None
        ctx.save_for_backward(
            rows if needs_input and not ctx.remake else None,
            branch.low if branch else None,
            out if activate else None,
        )
        ctx.layer = (down, up, matrix, scale, dropout)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, low, out = ctx.saved_tensors
        down, up, matrix, scale, dropout = ctx.layer
        if ctx.output_slope:
            d_out = times_slope(d_out.contiguous(), out)
        leading, d_out = d_out.shape[:-1], d_out.flatten(0, -2)
        needs_x, needs_weight, needs_down, needs_up = ctx.needs_input_grad[:4]
        d_up = Matrix(up).start_gradient(low, d_out) if needs_up else None
        if low is not None:
            d_low = torch.addmm(low, d_out, in_dtype(up, low.dtype), beta=0, alpha=scale)
        if ctx.remake:
            x, ctx.remake = ctx.remake().flatten(0, -2), None
        d_weight = matrix.start_gradient(x, d_out) if needs_weight else None
        d_x, d_down = None, Gradient(down) if needs_down else None
        if low is not None:
            branch = Branch(d_low, in_dtype(down, x.dtype).contiguous(), dropout)
            sink = d_down.buffer if d_down else None
            d_x = _adapted_input_gradient(x, d_out, matrix, branch, sink, ctx.input_slope)
        elif needs_x:
            d_x = input_gradient(d_out, matrix, x if ctx.input_slope else None)
        return (
            None if d_x is None else d_x.unflatten(0, leading),
            d_weight() if d_weight else None,
            d_down.result if d_down else None,
            d_up() if d_up else None,
            *[None] * 6,
        )


def fused_linear(
    x: Tensor,
    matrix: Matrix,
    low_rank: LowRank | None,
    dropout: Dropout | None,
    activate: bool,
    activated: bool,
) -> Tensor:
    down, up, scale, _, memo = low_rank or (None, None, 1.0, 0.0, None)
    scale /= 1 - dropout.probability if dropout else 1
    out: Tensor = _FusedLinear.apply(
        x, matrix.weight, down, up, matrix, scale, dropout, memo, activate, activated
    )
    return out
