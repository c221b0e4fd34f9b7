"""What the wkv6 kernels share: the table of 0/1 masks, and loading and decaying tiles.

`x` is always the operator's inputs and `S` the compile-time sizes; kernels/wkv6.py defines both.
`g` is a tile [token, key] of log2 of the decay.
"""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.kernels.products import dot

# Places in `mask_table`. Level l has its siblings at SIBLINGS + 2 l and its spans right after.
OWN, FROM_START, TO_END, SIBLINGS, TO_MIDDLE = map(tl.constexpr, range(5))

_LOG2_E = tl.constexpr(math.log2(math.e))
_LOG2_LOG2_E = tl.constexpr(math.log2(math.log2(math.e)))


@cache
def mask_table(chunk: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """0/1 matrices [chunk, chunk] whose row t marks some tokens. Loading beats computing them.

    First t itself, those before it and those after it. Then, for blocks of 2, 4, 8... tokens, the
    other half of t's block, and the tokens between t and that half.
    """
    column = torch.arange(chunk, device="cpu")
    row = column[:, None]
    masks = [column == row, column < row, column > row]
    for level in range(chunk.bit_length() - 1):
        half = row >> level
        towards_middle = torch.where(half % 2 == 1, column < row, column > row)
        masks += [column >> level == half ^ 1, (column >> level == half) & towards_middle]
    return torch.stack(masks).to(device, dtype)


@triton.jit
def matrix_at(
    matrices: tl.tensor, index: tl.tensor, row: tl.tensor, column: tl.tensor, SIDE: tl.constexpr
) -> tl.tensor:
    """Pointers into one of many square matrices."""
    return matrices + index.to(tl.int64) * SIDE * SIDE + (row[:, None] * SIDE + column[None, :])


@triton.jit
def load_mask(masks: tl.tensor, index: int, S: tl.tuple) -> tl.tensor:
    token = tl.arange(0, S.C)
    return tl.load(masks + index * S.C * S.C + (token[:, None] * S.C + token[None, :]))


@triton.jit
def tile_of(
    start: tl.tensor, count: tl.tensor, head: tl.tensor, column: tl.tensor, S: tl.tuple
) -> tl.tuple:
    """A [C, columns] tile of an activation: its int64 corner, its offsets and its real tokens."""
    token = tl.arange(0, S.C)[:, None]
    return (start * S.H + head) * S.N, token * (S.H * S.N) + column[None, :], token < count


@triton.jit
def load(activation: tl.tensor, tile: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(activation + tile[0] + tile[1], tile[2], 0.0).to(dtype)


@triton.jit
def store(activation: tl.tensor, tile: tl.tuple, value: tl.tensor) -> None:
    tl.store(activation + tile[0] + tile[1], value, tile[2])


@triton.jit
def load_log_decay(
    x: tl.tuple, tile: tl.tuple, channel: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """g, which is 0 beyond the document's end."""
    w = 0.0 if x.w is None else load(x.w, tile, tl.float32)
    bias = tl.load(x.w_bias + channel).to(tl.float32) * _LOG2_E + _LOG2_LOG2_E
    raw = tl.where(tile[2], bias[None, :], -float("inf")) + w * _LOG2_E
    # A decay of 2^-32768 is already zero, and infinity would turn a mask's zeros into NaN.
    return (-tl.exp2(tl.minimum(raw, 15.0))).to(dtype)


@triton.jit
def after_loads(tile: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The same tile, made anew once every load is under way.

    Triton changes a tile's layout where the tile is made, behind a barrier that would hold back
    the later loads by a whole trip to memory.
    """
    return tile * (count != 0).to(tile.dtype)


@triton.jit
def decay_over(mask: tl.tensor, g: tl.tensor) -> tl.tensor:
    """For each row of the mask, the product of the marked tokens' decays."""
    return tl.exp2(dot(mask, g)).to(g.dtype)


@triton.jit
def chunk_decay(g: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The decay across the whole chunk, in fp32, in each of ROWS rows."""
    return tl.exp2(dot(tl.full((ROWS, g.shape[0]), 1.0, g.dtype), g))


@triton.jit
def meet(r: tl.tensor, k: tl.tensor, decay: tl.tensor, level: int) -> tl.tuple:
    """r in the later half of each block and k in the earlier, decayed; and the factor of each."""
    later = (tl.arange(0, r.shape[0]) >> level & 1).to(r.dtype)[:, None]
    r_factor = decay * later
    k_factor = decay - r_factor
    return r * r_factor + k * k_factor, r_factor, k_factor
