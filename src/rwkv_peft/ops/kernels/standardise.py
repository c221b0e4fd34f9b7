"""Kernels for `ops.norms.standardise`: one program for each token."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.kernels.tiling import whole_row
from rwkv_peft.ops.norms import LAYER_NORM_EPS


@triton.jit
def standardise_kernel(
    x_in: tl.tensor,
    branch: tl.tensor,
    x_out: tl.tensor,
    standardised: tl.tensor,
    inverse_deviations: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    inside = tl.arange(0, BLOCK) < WIDTH
    at = row * WIDTH + tl.arange(0, BLOCK)
    x = tl.load(x_in + at, inside, 0).to(tl.float32)
    if branch is not None:
        x += tl.load(branch + at, inside, 0).to(tl.float32)
        tl.store(x_out + at, x, inside)
    centred = tl.where(inside, x - tl.sum(x) / WIDTH, 0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred) / WIDTH + EPS)
    tl.store(standardised + at, centred * inverse_deviation, inside)
    tl.store(inverse_deviations + row, inverse_deviation)


@triton.jit
def standardise_backward_kernel(
    standardised: tl.tensor,
    inverse_deviations: tl.tensor,
    d_standardised: tl.tensor,
    d_residual: tl.tensor,
    d_x: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    inside = tl.arange(0, BLOCK) < WIDTH
    at = row * WIDTH + tl.arange(0, BLOCK)
    x = tl.load(standardised + at, inside, 0).to(tl.float32)
    gradient = tl.load(d_standardised + at, inside, 0).to(tl.float32)
    residual = tl.load(d_residual + at, inside, 0).to(tl.float32)
    gradient -= (tl.sum(gradient) + x * tl.sum(gradient * x)) / WIDTH
    tl.store(d_x + at, residual + gradient * tl.load(inverse_deviations + row), inside)


class Standardise(torch.autograd.Function):
    """Passes the residual stream through, so that backward adds its gradient in the same kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor | None) -> tuple[Tensor, Tensor]:
        rows = x.shape[:-1].numel()
        out = x if branch is None else torch.empty_like(x)
        standardised = torch.empty_like(x)
        inverse_deviations = x.new_empty(rows, dtype=torch.float32)
        standardise_kernel[(rows,)](
            x,
            branch,
            out,
            standardised,
            inverse_deviations,
            LAYER_NORM_EPS,
            **whole_row(x.size(-1)),
        )
        ctx.save_for_backward(standardised, inverse_deviations)
        return out, standardised

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        standardised, inverse_deviations = ctx.saved_tensors
        d_residual, d_standardised = (gradient.contiguous() for gradient in gradients)
        d_x = torch.empty_like(standardised)
        standardise_backward_kernel[(len(inverse_deviations),)](
            standardised,
            inverse_deviations,
            d_standardised,
            d_residual,
            d_x,
            **whole_row(d_x.size(-1)),
        )
        return d_x, d_x if ctx.needs_input_grad[1] else None
