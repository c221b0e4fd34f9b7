"""The mask of `ops.dropout.dropped`, inside kernels."""

import triton
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.dropout import MULTIPLIERS, SALT_STRIDE, Dropout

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
def kept(key: tl.tensor, tokens: tl.tensor, columns: tl.tensor, threshold: int) -> tl.tensor:
    row_hashes = _hash(key + 2 * tokens.to(tl.int32)) | 1
    return row_hashes * (_hash(key + 2 * columns + 1) | 1) >= threshold


def mask_arguments(dropout: Dropout | None) -> tuple[Tensor | None, int, int]:
    """A kernel's `seed`, `salt` and `threshold`. Scaling up what is kept is left to the caller."""
    return (None, 0, 0) if dropout is None else (dropout.seed, dropout.salt, dropout.threshold)
