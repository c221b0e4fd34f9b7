"""The mask of `ops.dropout.dropped`, inside kernels."""

import triton
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.dropout import MULTIPLIERS, SALT_STRIDE, Dropout
from rwkv_peft.ops.kernels.products import opaque

_FIRST, _SECOND = map(tl.constexpr, MULTIPLIERS)
_SALT_STRIDE = tl.constexpr(SALT_STRIDE)


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    x *= _FIRST
    x ^= (x >> 15) & 0x1FFFF
    x *= _SECOND
    return x ^ ((x >> 15) & 0x1FFFF)


@triton.jit
def dropout_key(seed: tl.tensor, salt: int) -> tl.tensor:
    return _hash(tl.load(seed) + salt * _SALT_STRIDE)


@triton.jit
def _row_hashes(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return _hash(key + 2 * tokens.to(tl.int32)) | 1


@triton.jit
def _column_hashes(key: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return _hash(key + 2 * columns + 1) | 1


@triton.jit
def kept(key: tl.tensor, tokens: tl.tensor, columns: tl.tensor, threshold: int) -> tl.tensor:
    return _row_hashes(key, tokens) * _column_hashes(key, columns) >= threshold


@triton.jit
def kept_in_tile(
    key: tl.tensor, corner: tl.tuple, threshold: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """`kept` for a tile on tensor cores, where each thread would hash a quarter of the columns.

    An opaque move has them hashed once and shared.
    """
    hashes = opaque(_column_hashes(key, corner[1] + tl.arange(0, COLUMNS)))
    return _row_hashes(key, corner[0] + tl.arange(0, ROWS))[:, None] * hashes[None, :] >= threshold


def mask_arguments(dropout: Dropout | None) -> tuple[Tensor | None, int, int]:
    """A kernel's `seed`, `salt` and `threshold`. Scaling up what is kept is left to the caller."""
    return (None, 0, 0) if dropout is None else (dropout.seed, dropout.salt, dropout.threshold)
