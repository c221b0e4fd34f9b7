"""A matrix product for Hopper that adds the low-rank branch and applies the activation itself.

It multiplies as fast as cuBLAS there, and saves the passes over the result that would follow.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rwkv_peft.ops.dropout import Dropout
from rwkv_peft.ops.kernels.dropout import dropout_key, kept_in_tile, mask_arguments
from rwkv_peft.ops.kernels.gates import slope_at_square, square_positive
from rwkv_peft.ops.kernels.tiling import Tiling, is_hopper, multiprocessors

TILING = Tiling(128, 256, 8, 3)
# Of the card, over all waves of tiles. Below it, cuBLAS has more tile shapes to fill it with.
_LEAST_FILL = 0.9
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
    out: tl.tensor, corner: tl.tuple, total: tl.tensor, squares: tl.tensor, SQUARE: tl.constexpr
) -> None:
    """By halves, which is what shared memory has room for."""
    HALF: tl.constexpr = total.shape[1] // 2
    halves = tl.split(total.reshape(total.shape[0], 2, HALF).permute(0, 2, 1))
    for half in tl.static_range(2):
        result, place = halves[half], [corner[0], corner[1] + half * HALF]
        if SQUARE:
            result = square_positive(result)
        if squares is not None:
            result *= slope_at_square(squares.load(place))
        out.store(place, result.to(out.dtype))


@triton.jit(do_not_specialize=["salt", "threshold", "rows", "width", "depth"])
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
    BRANCH_STEPS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    SQUARE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One loop takes the steps of all its tiles, so that loads run on from one tile to the next.

    A tile's first steps are the branch's. Triton's own `flatten` would store the result of the
    branch that masks, and ptxas then waits after every product.
    """
    if seed is not None:
        key = dropout_key(seed, salt)
    tiles, stride = tl.cdiv(rows, ROWS) * tl.cdiv(width, COLUMNS), tl.num_programs(0)
    last = BRANCH_STEPS + tl.cdiv(depth, _DEPTH) - 1
    # Loading is ahead of multiplying, so each counts the tiles for itself.
    loading, multiplying = tl.program_id(0), tl.program_id(0)
    step, row, column = last, 0, 0
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(tl.cdiv(tiles - loading, stride) * (last + 1)):
        step = tl.where(step == last, 0, step + 1)
        if step == 0:
            row, column = _corner(loading, rows, width, ROWS, COLUMNS)
            loading += stride
        left, right, at = x, matrix, (step - BRANCH_STEPS) * _DEPTH
        if BRANCH_STEPS > 0:  # noqa: SIM102
            if step < BRANCH_STEPS:
                left, right, at = low, factor, step * _DEPTH
        right_tile = right.load([column, at]).T if TRANSPOSED else right.load([at, column])
        total = tl.dot(left.load([row, at]), right_tile, total)
        if step == last:
            _store(out, _corner(multiplying, rows, width, ROWS, COLUMNS), total, squares, SQUARE)
            multiplying += stride
            total = tl.zeros_like(total)
        elif seed is not None:  # noqa: SIM102
            if step == BRANCH_STEPS - 1:
                corner = _corner(multiplying, rows, width, ROWS, COLUMNS)
                total = tl.where(kept_in_tile(key, corner, threshold, ROWS, COLUMNS), total, 0)


def suits_matmul(x: Tensor, width: int, rank: int) -> bool:
    """Whether to leave cuBLAS for `x` `[rows, depth]` times `[depth, width]`."""
    rows, depth = x.shape
    aligned = all(size * x.element_size() % _ALIGNMENT == 0 for size in (depth, width, rank))
    if not (aligned and rows and x.element_size() == 2 and is_hopper(x.device)):
        return False
    programs, (down, across) = multiprocessors(x.device), TILING.grid(rows, width)
    tiles = triton.cdiv(down * across, programs) * programs
    return bool(rows * width >= _LEAST_FILL * tiles * TILING.rows * TILING.columns)


def _in_blocks(tensor: Tensor, rows: int, columns: int) -> TensorDescriptor:
    # DeepSpeed packs the parameters that it gathers with no regard for alignment.
    tensor = tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor
    return TensorDescriptor(tensor.contiguous(), tensor.shape, [tensor.size(1), 1], [rows, columns])


def matmul(
    x: Tensor,
    matrix: Tensor,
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
        block = (_DEPTH.value, TILING.columns)
        right, block = (right.t(), block[::-1]) if transposed else (right, block)
        return _in_blocks(left, TILING.rows, _DEPTH.value), _in_blocks(right, *block)

    half = (TILING.rows, TILING.columns // 2)
    down, across = TILING.grid(rows, width)
    matmul_kernel[(min(down * across, multiprocessors(x.device)),)](
        *operands(x, matrix),
        *(operands(branch.low, branch.factor) if branch else (None, None)),
        None if squares is None else _in_blocks(squares, *half),
        _in_blocks(out, *half),
        *mask_arguments(branch.dropout if branch else None),
        rows,
        width,
        depth,
        triton.cdiv(len(branch.factor), _DEPTH.value) if branch else 0,
        transposed,
        square,
        **TILING.options,
    )
    return out
