"""A matrix product for Hopper that adds the low-rank branch and applies the activation itself.

It multiplies as fast as cuBLAS there, and saves the passes over the result that would follow.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rwkv_peft.ops.dropout import Dropout
from rwkv_peft.ops.kernels.dropout import dropout_key, kept, mask_arguments
from rwkv_peft.ops.kernels.gates import slope_at_square, square_positive
from rwkv_peft.ops.kernels.tiling import Tiling, is_hopper, multiprocessors

# With the share of full speed that each reaches.
TILINGS = {Tiling(128, 256, 8, 3): 1.0, Tiling(128, 128, 8, 4): 0.85}
# cuBLAS has more tile shapes to fill the card with, and wins below these shares of full speed.
_WORTHWHILE_ALONE, _WORTHWHILE_FUSED = 0.9, 0.6
# In bytes. The copy engine reads only rows that start on a multiple of it.
_ALIGNMENT = 16

_DEPTH = tl.constexpr(64)
# Programs that run together cover this many tiles of rows, to share their operands in the cache.
_BAND = tl.constexpr(8)


class Branch(NamedTuple):
    """The term `low @ factor`, less the elements that `dropout` drops. Nothing is scaled up."""

    low: Tensor
    factor: Tensor
    dropout: Dropout | None = None


@triton.jit
def _corner(
    tile: tl.tensor, rows: int, width: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    in_a_band = _BAND * tl.cdiv(width, COLUMNS)
    first = tile // in_a_band * _BAND
    height = tl.minimum(tl.cdiv(rows, ROWS) - first, _BAND)
    return (first + tile % in_a_band % height) * ROWS, tile % in_a_band // height * COLUMNS


@triton.jit
def _store(
    out: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    total: tl.tensor,
    squares: tl.tensor,
    SQUARE: tl.constexpr,
) -> None:
    """By halves, which is what shared memory has room for."""
    HALF: tl.constexpr = total.shape[1] // 2
    halves = tl.split(total.reshape(total.shape[0], 2, HALF).permute(0, 2, 1))
    for half in tl.static_range(2):
        result, corner = halves[half], [row, column + half * HALF]
        if SQUARE:
            result = square_positive(result)
        if squares is not None:
            result *= slope_at_square(squares.load(corner))
        out.store(corner, result.to(out.dtype))


@triton.jit(do_not_specialize=["salt", "threshold", "rows", "width", "depth", "rank"])
def matmul_kernel(
    x: tl.tensor,
    matrix: tl.tensor,
    low: tl.tensor,
    factor: tl.tensor,
    squares: tl.tensor,
    out: tl.tensor,
    seed: tl.tensor,
    salt: int,
    threshold: int,
    rows: int,
    width: int,
    depth: int,
    rank: int,
    TRANSPOSED: tl.constexpr,
    SQUARE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One loop takes every step of a program's tiles, so that loads run ahead into the next tile.

    A tile's first steps are the branch's.
    """
    if seed is not None:
        key = dropout_key(seed, salt)
    branch_steps = tl.cdiv(rank, _DEPTH)
    steps = branch_steps + tl.cdiv(depth, _DEPTH)
    tiles, stride = tl.cdiv(rows, ROWS) * tl.cdiv(width, COLUMNS), tl.num_programs(0)
    # Loading is ahead of summing, so each counts the tiles for itself.
    loading, summing = tl.program_id(0), tl.program_id(0)
    step, row, column = -1, 0, 0
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(tl.cdiv(tiles - loading, stride) * steps):
        step = tl.where(step == steps - 1, 0, step + 1)
        if step == 0:
            row, column = _corner(loading, rows, width, ROWS, COLUMNS)
            loading += stride
        left, right, at = x, matrix, (step - branch_steps) * _DEPTH
        if low is not None:  # noqa: SIM102
            if step < branch_steps:
                left, right, at = low, factor, step * _DEPTH
        right_tile = right.load([column, at]).T if TRANSPOSED else right.load([at, column])
        total = tl.dot(left.load([row, at]), right_tile, total)
        last = step == steps - 1
        # Triton waits for the product only in the first `if` that reads it, so there is just one.
        if last if seed is None else last | (step == branch_steps - 1):
            top, edge = _corner(summing, rows, width, ROWS, COLUMNS)
            if seed is not None:
                tokens, columns = top + tl.arange(0, ROWS), edge + tl.arange(0, COLUMNS)
                limit = tl.where(last, -(2**31), threshold)
                total = tl.where(kept(key, tokens[:, None], columns[None, :], limit), total, 0)
            if last:
                _store(out, top, edge, total, squares, SQUARE)
                total = tl.zeros_like(total)
                summing += stride


def choose_tiling(x: Tensor, width: int, rank: int, activation: bool) -> Tiling | None:
    """For `x` `[rows, depth]` times `[depth, width]`. None if cuBLAS should do it."""
    rows, depth = x.shape
    aligned = all(size * x.element_size() % _ALIGNMENT == 0 for size in (depth, width, rank))
    if not (aligned and rows and x.element_size() == 2 and is_hopper(x.device)):
        return None
    programs = multiprocessors(x.device)

    def share_of_full_speed(tiling: Tiling) -> float:
        down, across = tiling.grid(rows, width)
        covered = triton.cdiv(down * across, programs) * programs * tiling.rows * tiling.columns
        return float(TILINGS[tiling] * rows * width / covered)

    best = max(TILINGS, key=share_of_full_speed)
    enough = _WORTHWHILE_FUSED if rank or activation else _WORTHWHILE_ALONE
    return best if share_of_full_speed(best) >= enough else None


def _in_blocks(tensor: Tensor, rows: int, columns: int) -> TensorDescriptor:
    # DeepSpeed packs the parameters that it gathers with no regard for alignment.
    tensor = tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor
    return TensorDescriptor(tensor.contiguous(), tensor.shape, [tensor.size(1), 1], [rows, columns])


def matmul(
    x: Tensor,
    matrix: Tensor,
    tiling: Tiling,
    branch: Branch | None = None,
    *,
    square: bool = False,
    squares: Tensor | None = None,
) -> Tensor:
    """`x @ matrix` plus the branch; then `relu^2` of that, or that times the slope at `squares`."""
    (rows, depth), width = x.shape, matrix.size(1)
    transposed = not matrix.is_contiguous()
    out = x.new_empty(rows, width)

    def operands(left: Tensor, right: Tensor) -> tuple[TensorDescriptor, TensorDescriptor]:
        block = (_DEPTH.value, tiling.columns)
        right, block = (right.t(), block[::-1]) if transposed else (right, block)
        return _in_blocks(left, tiling.rows, _DEPTH.value), _in_blocks(right, *block)

    half = (tiling.rows, tiling.columns // 2)
    down, across = tiling.grid(rows, width)
    matmul_kernel[(min(down * across, multiprocessors(x.device)),)](
        *operands(x, matrix),
        *(operands(branch.low, branch.factor) if branch else (None, None)),
        None if squares is None else _in_blocks(squares, *half),
        _in_blocks(out, *half),
        *mask_arguments(branch.dropout if branch else None),
        rows,
        width,
        depth,
        len(branch.factor) if branch else 0,
        transposed,
        square,
        **tiling.options,
    )
    return out
