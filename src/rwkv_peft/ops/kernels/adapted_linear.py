"""Kernels for `ops.linear.adapted_linear` on a frozen base.

Each direction reads the layer's input once for the low-rank branch, applying the activation and the
dropout on the way. The branch's result seeds the base product's accumulator, so adding is free.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.dropout import MULTIPLIERS, SALT_STRIDE, Dropout
from rwkv_peft.ops.kernels.gates import slope_at_square, square_positive
from rwkv_peft.ops.kernels.products import dot
from rwkv_peft.ops.kernels.tiling import Tiling, is_hopper, padded
from rwkv_peft.ops.matrix import Matrix
from rwkv_peft.ops.parameters import Gradient, in_dtype
from rwkv_peft.ops.remake import claim_remake

FORWARD = Tiling(32, 128, stages=3, programs=256)
BACKWARD = Tiling(32, 64, stages=3, programs=512)
SQUARED_BACKWARD = Tiling(32, 64, stages=3, programs=1024)
# For ranks above 128 on Hopper.
WIDE_FORWARD = Tiling(64, 32, stages=4, programs=128)
WIDE_BACKWARD = Tiling(32, 64, stages=3, programs=256)

_FIRST, _SECOND = map(tl.constexpr, MULTIPLIERS)
_SALT_STRIDE = tl.constexpr(SALT_STRIDE)


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    x *= _FIRST
    x ^= (x >> 15) & 0x1FFFF
    x *= _SECOND
    return x ^ ((x >> 15) & 0x1FFFF)


@triton.jit
def _dropout_key(seed: tl.tensor, salt: int) -> tl.tensor:
    return _hash(tl.load(seed) + salt * _SALT_STRIDE)


@triton.jit
def _kept(key: tl.tensor, tokens: tl.tensor, columns: tl.tensor, threshold: int) -> tl.tensor:
    """The mask of `ops.dropout.dropped`."""
    row_hashes = _hash(key + 2 * tokens.to(tl.int32)) | 1
    return row_hashes * (_hash(key + 2 * columns + 1) | 1) >= threshold


@triton.jit(do_not_specialize=["salt", "threshold", "rows"])
def low_rank_down_kernel(
    inputs: tl.tensor,
    squares: tl.tensor,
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
        key = _dropout_key(seed, salt)
    total = tl.zeros((ROWS, RANKS), tl.float32)
    for tile in range(turn, tl.cdiv(WIDTH, COLUMNS), tl.num_programs(0)):
        columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        at, inside = tokens * WIDTH + columns, (tokens < rows) & (columns < WIDTH)
        x = tl.load(inputs + at, inside, 0)
        down_inside = (ranks[:, None] < RANK) & (columns < WIDTH)
        down_tile = tl.load(down + ranks[:, None] * WIDTH + columns, down_inside, 0)
        if squares is not None:
            x = square_positive(x)
            tl.store(squares + at, x, inside)
        if seed is not None:
            x = tl.where(_kept(key, tokens, columns, threshold), x, tl.zeros_like(x))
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
    scale: float,
    seed: tl.tensor,
    salt: int,
    threshold: int,
    rows: int,
    run: int,
    ADD: tl.constexpr,
    SQUARED: tl.constexpr,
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
        key = _dropout_key(seed, salt)
    total = tl.zeros((RANKS, COLUMNS), tl.float32)
    start = tl.program_id(1).to(tl.int64) * run
    for offset in range(0, tl.minimum(run, rows - start), ROWS):
        tokens = start + offset + tl.arange(0, ROWS)[:, None]
        at, inside = tokens * WIDTH + columns, (tokens < rows) & (columns < WIDTH)
        x = tl.load(inputs + at, inside, 0)
        low_inside = (tokens < rows) & (ranks[None, :] < RANK)
        gradient = tl.load(d_low + tokens * RANK + ranks[None, :], low_inside, 0)
        d_x, seen = dot(gradient, down_tile) * scale, x
        if seed is not None:
            kept = _kept(key, tokens, columns, threshold)
            d_x, seen = tl.where(kept, d_x, 0), tl.where(kept, x, tl.zeros_like(x))
        total = dot(tl.trans(gradient), seen, total)
        d_x = d_x.to(x.dtype)
        if ADD:
            d_x = d_x.to(tl.float32) + tl.load(d_inputs + at, inside, 0)
        if SQUARED:
            d_x *= slope_at_square(x)
        tl.store(d_inputs + at, d_x, inside)
    if d_down is not None:
        tl.atomic_add(d_down + down_at, total * scale, down_inside, sem="relaxed")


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


def _scale_and_mask(scale: float, dropout: Dropout | None) -> tuple[float, Tensor | None, int, int]:
    if dropout is None:
        return float(scale), None, 0, 0
    return scale / (1 - dropout.probability), dropout.seed, dropout.salt, dropout.threshold


def project_down(
    x: Tensor, down: Tensor, scale: float, dropout: Dropout | None, squared: bool
) -> tuple[Tensor, Tensor]:
    """The activated input `[rows, in]`, and the branch's scaled `[rows, r]`."""
    tiling, options = _fitted(FORWARD, WIDE_FORWARD, down)
    grid = tiling.column_turns(*x.shape)
    squares = torch.empty_like(x) if squared else None
    low = x.new_empty(grid[0], len(x), len(down))
    low_rank_down_kernel[grid](
        x, squares, down, low, *_scale_and_mask(scale, dropout), len(x), **options
    )
    return x if squares is None else squares, low.sum(0) if len(low) > 1 else low[0]


def project_down_backward(
    tensors: tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None],
    scale: float,
    dropout: Dropout | None,
    add: bool,
    squared: bool,
) -> None:
    """`tensors` are the activated input, `down`, and the gradients of `low`, input and `down`."""
    x, down = tensors[:2]
    tiling, options = _fitted(SQUARED_BACKWARD if squared else BACKWARD, WIDE_BACKWARD, down)
    grid, run = tiling.row_runs(*x.shape)
    low_rank_backward_kernel[grid](
        *tensors, *_scale_and_mask(scale, dropout), len(x), run, add, squared, **options
    )


class AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        down: Tensor,
        up: Tensor,
        matrix: Matrix,
        scale: float,
        dropout: Dropout | None,
        squared: bool,
    ) -> Tensor:
        down_matrix, up_matrix = in_dtype(down, x.dtype).contiguous(), in_dtype(up, x.dtype)
        rows, low = project_down(x.flatten(0, -2), down_matrix, scale, dropout, squared)
        if matrix.multiplies_in_fp8(rows):
            out = matrix.product(rows).addmm_(low, up_matrix.t())
        else:
            out = (low @ up_matrix.t()).addmm_(rows, matrix.dense(x.dtype).t())
        ctx.remake = None if squared else claim_remake(x)
        ctx.save_for_backward(None if ctx.remake else rows, low)
        ctx.layer = (down, up, matrix, scale, dropout, squared)
        return out.view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, low = ctx.saved_tensors
        down, up, matrix, scale, dropout, squared = ctx.layer
        leading, d_out = d_out.shape[:-1], d_out.flatten(0, -2)
        d_up = Matrix(up).start_gradient(low, d_out) if up.requires_grad else None
        d_low = d_out @ in_dtype(up, low.dtype)
        if ctx.remake:
            x, ctx.remake = ctx.remake().flatten(0, -2), None
        # The base product comes last, adding as it goes, unless it cannot.
        base_first = squared or matrix.multiplies_in_fp8(x)
        d_x = matrix.product(d_out, backward=True) if base_first else torch.empty_like(x)
        d_down = Gradient(down) if down.requires_grad else None
        tensors = (
            x,
            in_dtype(down, x.dtype).contiguous(),
            d_low,
            d_x,
            d_down.buffer if d_down else None,
        )
        project_down_backward(tensors, scale, dropout, base_first, squared)
        if not base_first and ctx.needs_input_grad[0]:
            d_x.addmm_(d_out, matrix.dense(x.dtype))
        d_factors = (d_down.result if d_down else None, d_up() if d_up else None)
        return d_x.unflatten(0, leading), *d_factors, None, None, None, None
