"""Products with a weight stored in fp8, on the fp8 tensor cores of sm_89 and later."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.kernels.tiling import Tiling, whole_row

TRANSPOSE = Tiling(128, 128)

_LARGEST = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)


@triton.jit
def fp8_rows_kernel(
    inputs: tl.tensor,
    column_scales: tl.tensor,
    rounded: tl.tensor,
    row_scales: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Scales one row so that its largest element is fp8's largest, and rounds it."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(inputs + row * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    if column_scales is not None:
        x *= tl.load(column_scales + columns, columns < WIDTH, 0)
    scale = tl.maximum(tl.max(tl.abs(x)) / _LARGEST, 1e-30)
    tl.store(rounded + row * WIDTH + columns, (x * (1 / scale)).to(tl.float8e4nv), columns < WIDTH)
    tl.store(row_scales + row, scale)


@triton.jit
def transpose_kernel(
    matrix: tl.tensor,
    out: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < HEIGHT) & (columns < WIDTH)
    tl.store(
        out + columns * HEIGHT + rows, tl.load(matrix + rows * WIDTH + columns, inside), inside
    )


def fp8_product(x: Tensor, weight: Tensor, scales: Tensor, backward: bool) -> Tensor:
    """`x @ W^T`, or `x @ W` if `backward`, for `W = scales[:, None] * weight`."""
    rounded = torch.empty_like(x, dtype=weight.dtype, memory_format=torch.contiguous_format)
    row_scales = x.new_empty(len(x), 1, dtype=torch.float32)
    # In backward the weight's scales lie along the summed axis, so they go into x.
    fp8_rows_kernel[(len(x),)](
        x.contiguous(), scales if backward else None, rounded, row_scales, **whole_row(x.size(1))
    )
    if backward:
        # The tensor cores want the summed axis contiguous in both operands.
        transposed = weight.new_empty(weight.shape[::-1])
        transpose_kernel[TRANSPOSE.grid(*weight.shape)](
            weight.view(torch.uint8),
            transposed.view(torch.uint8),
            *weight.shape,
            **TRANSPOSE.options,
        )
        weight, scales = transposed, scales.new_ones(len(transposed))
    return torch._scaled_mm(
        rounded, weight.t(), row_scales, scales.view(1, -1), out_dtype=x.dtype, use_fast_accum=True
    )
