"""The passes over a layer's input that its low-rank branch needs, with dropout on the way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.dropout import Dropout
from rwkv_peft.ops.kernels.dropout import dropout_key, kept, mask_arguments
from rwkv_peft.ops.kernels.gates import slope_at_square
from rwkv_peft.ops.kernels.products import dot
from rwkv_peft.ops.kernels.tiling import Tiling, is_hopper, padded

FORWARD = Tiling(32, 128, stages=3, programs=256)
BACKWARD = Tiling(32, 64, stages=3, programs=512)
SQUARED_BACKWARD = Tiling(32, 64, stages=3, programs=1024)
DOWN_ONLY_BACKWARD = Tiling(64, 64, stages=4, programs=256)
# For ranks above 128 on Hopper.
WIDE_FORWARD = Tiling(64, 32, stages=4, programs=128)
WIDE_BACKWARD = Tiling(32, 64, stages=3, programs=256)


@triton.jit(do_not_specialize=["salt", "threshold", "rows"])
def low_rank_down_kernel(
    inputs: tl.tensor,
    down: tl.tensor,
    low: tl.tensor,
    scale: float,
    seed: tl.tensor,
    salt: int,
    threshold: int,
    rows: int,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes this turn's part of `scale * dropout(x) @ down^T`."""
    turn = tl.program_id(0)
    tokens = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    ranks = tl.arange(0, RANKS)
    if seed is not None:
        key = dropout_key(seed, salt)
    total = tl.zeros((ROWS, RANKS), tl.float32)
    for tile in range(turn, tl.cdiv(WIDTH, COLUMNS), tl.num_programs(0)):
        columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        at, inside = tokens * WIDTH + columns, (tokens < rows) & (columns < WIDTH)
        x = tl.load(inputs + at, inside, 0)
        down_inside = (ranks[:, None] < RANK) & (columns < WIDTH)
        down_tile = tl.load(down + ranks[:, None] * WIDTH + columns, down_inside, 0)
        if seed is not None:
            x = tl.where(kept(key, tokens, columns, threshold), x, tl.zeros_like(x))
        total = dot(x, tl.trans(down_tile), total)
    low += (turn.to(tl.int64) * rows + tokens) * RANK + ranks[None, :]
    tl.store(low, total * scale, (tokens < rows) & (ranks[None, :] < RANK))


@triton.jit(do_not_specialize=["salt", "threshold", "rows", "run"])
def low_rank_backward_kernel(
    inputs: tl.tensor,
    down: tl.tensor,
    d_low: tl.tensor,
    d_inputs: tl.tensor,
    d_down: tl.tensor,
    seed: tl.tensor,
    salt: int,
    threshold: int,
    rows: int,
    run: int,
    ADD: tl.constexpr,
    SQUARES: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes the branch's part of `d_inputs`, or with `ADD` completes it, and adds to `d_down`."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    ranks = tl.arange(0, RANKS)
    down_at = ranks[:, None] * WIDTH + columns
    down_inside = (ranks[:, None] < RANK) & (columns < WIDTH)
    down_tile = tl.load(down + down_at, down_inside, 0)
    if seed is not None:
        key = dropout_key(seed, salt)
    total = tl.zeros((RANKS, COLUMNS), tl.float32)
    start = tl.program_id(1).to(tl.int64) * run
    for offset in range(0, tl.minimum(run, rows - start), ROWS):
        tokens = start + offset + tl.arange(0, ROWS)[:, None]
        at, inside = tokens * WIDTH + columns, (tokens < rows) & (columns < WIDTH)
        x = tl.load(inputs + at, inside, 0)
        low_inside = (tokens < rows) & (ranks[None, :] < RANK)
        gradient = tl.load(d_low + tokens * RANK + ranks[None, :], low_inside, 0)
        d_x, seen = dot(gradient, down_tile), x
        if seed is not None:
            keep = kept(key, tokens, columns, threshold)
            d_x, seen = tl.where(keep, d_x, 0), tl.where(keep, x, tl.zeros_like(x))
        total = dot(tl.trans(gradient), seen, total)
        if d_inputs is not None:
            d_x = d_x.to(x.dtype)
            if ADD:
                d_x = d_x.to(tl.float32) + tl.load(d_inputs + at, inside, 0)
            if SQUARES:
                d_x *= slope_at_square(x)
            tl.store(d_inputs + at, d_x, inside)
    if d_down is not None:
        tl.atomic_add(d_down + down_at, total, down_inside, sem="relaxed")


def _fitted(tiling: Tiling, wide: Tiling, down: Tensor) -> tuple[Tiling, dict[str, Any]]:
    """Smaller tiles for large ranks and for fp32, to stay within registers and shared memory."""
    rank, width = down.shape
    row_bytes = padded(rank) * down.element_size()
    if row_bytes > 256 and down.dtype != torch.float32 and is_hopper(down.device):
        tiling = wide
    elif row_bytes > 256:
        tiling = tiling._replace(columns=32, warps=8, stages=2)
    elif row_bytes > 128 or down.dtype == torch.float32:
        tiling = tiling._replace(columns=64, stages=2)
    return tiling, {"WIDTH": width, "RANK": rank, "RANKS": padded(rank), **tiling.options}


def project_down(x: Tensor, down: Tensor, scale: float, dropout: Dropout | None) -> Tensor:
    """`scale * x @ down^T` `[rows, r]`, without the dropped elements of `x`."""
    tiling, options = _fitted(FORWARD, WIDE_FORWARD, down)
    grid = tiling.column_turns(*x.shape)
    low = x.new_empty(grid[0], len(x), len(down))
    low_rank_down_kernel[grid](x, down, low, scale, *mask_arguments(dropout), len(x), **options)
    return low.sum(0) if len(low) > 1 else low[0]


def project_down_backward(
    tensors: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    dropout: Dropout | None,
    add: bool = False,
    squares: bool = False,
) -> None:
    """`tensors` are the input, `down`, and the gradients of `low` (scaled), input and `down`.

    If the input is `squares`, its gradient is that of what they were made from.
    """
    x, down, _, d_x, _ = tensors
    tiling = DOWN_ONLY_BACKWARD if d_x is None else SQUARED_BACKWARD if squares else BACKWARD
    tiling, options = _fitted(tiling, WIDE_BACKWARD, down)
    grid, run = tiling.row_runs(*x.shape)
    low_rank_backward_kernel[grid](
        *tensors, *mask_arguments(dropout), len(x), run, add, squares, **options
    )
