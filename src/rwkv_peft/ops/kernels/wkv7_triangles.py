"""Masks and constants for the [token, token] tiles of the RWKV-7 kernels."""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from rwkv_peft.ops.kernels.wkv7_halves import (
    HALF,
    by_row,
    diagonal_blocks,
    join_columns,
    split_columns,
    token_of,
)


@triton.jit
def block_indices(C: tl.constexpr) -> tl.tuple:
    """The row and column within its half of each element of `diagonal_blocks`."""
    row = token_of(tl.arange(0, C), C) & (HALF - 1)
    return row[:, None], tl.arange(0, min(C, HALF))[None, :]


@triton.jit
def block_triangles(x: tl.tensor, KEEP: tl.constexpr) -> tl.tensor:
    """Zero `diagonal_blocks` except where the column is "lt", "le", "ge" or "gt" the row."""
    BASE: tl.constexpr = 0x4000
    row, column = block_indices(x.shape[0])
    if x.dtype != tl.float32 and is_cuda():
        # Offset by BASE, the indices are ordinary fp16 numbers, which compare two at a time.
        # Bits 1 and 2 of a column depend on the thread. Without them it is a constant.
        return tl.inline_asm_elementwise(
            "{.reg .b32 keep; set." + KEEP + ".u32.f16x2 keep, $2, $3; and.b32 $0, $1, keep;}",
            "=r,r,r,r",
            [x, ((column & ~6) + BASE).to(tl.int16), (row - (column & 6) + BASE).to(tl.int16)],
            x.dtype,
            is_pure=True,
            pack=2,
        )
    elif KEEP == "lt" or KEEP == "le":
        return tl.where(column < row + (KEEP == "le"), x, tl.zeros_like(x))
    else:
        return tl.where(column > row - (KEEP == "ge"), x, tl.zeros_like(x))


@triton.jit
def triangle(x: tl.tensor, KEEP: tl.constexpr) -> tl.tensor:
    """Zero x except where its column's token is "lt", "le", "ge" or "gt" its row's."""
    if x.shape[0] > HALF:
        early, late = split_columns(x)
        blocks, zeros = block_triangles(by_row(early, late), KEEP), tl.zeros_like(early)
        if KEEP == "lt" or KEEP == "le":
            return join_columns(by_row(blocks, early), by_row(zeros, blocks))
        else:
            return join_columns(by_row(blocks, zeros), by_row(late, blocks))
    else:
        return block_triangles(x, KEEP)


@triton.jit
def filled_for(right: tl.tensor, VALUE: tl.constexpr) -> tl.tensor:
    """A constant [token, token] tile, from which to make the left operand of a sum over tokens."""
    C: tl.constexpr = right.shape[0]
    filled = tl.full((C, C), VALUE, tl.float32).to(right.dtype)
    if right.shape[1] * 2 == C:
        right = tl.join(right, right).permute(0, 2, 1).reshape(C, C)
    if right.dtype != tl.float32 and right.shape[1] == C and is_cuda():
        # The unused operand lends its layout. Triton would build `filled` in shared memory.
        filled = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r,r", [filled, right], right.dtype, is_pure=True, pack=2
        )
    return filled


@triton.jit
def filled_blocks(right: tl.tensor, VALUE: tl.constexpr) -> tl.tensor:
    return diagonal_blocks(filled_for(right, VALUE))
