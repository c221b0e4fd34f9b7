"""The two halves of an RWKV-7 chunk of 64 tokens. Shorter chunks are in one piece.

A channel can halve 56 times in 64 tokens, and fp16 spans 30 halvings. So a `near` operand measures
its decay from the middle of its token's own half, where half of that half's halvings have passed.
A `whole` one measures it from one middle for both, the one that makes the other half shrink: the
first for r_ and a_, the last for k_ and b_.

The rows of a tile take 8 tokens from each half in turn. A thread then holds both, in registers that
are known at compile time, and a choice between the halves costs nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

HALF = tl.constexpr(32)


class Decay(NamedTuple):
    """A chunk's decay in three factors. Each is [1, key], or has more rows that are all equal."""

    opening: tl.tensor  # up to the middle of the first half
    crossing: tl.tensor  # from there to the middle of the last half
    closing: tl.tensor


@triton.jit
def token_of(row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The token that a row, or a column of a [token, token] tile, holds."""
    return (row & 7) | (row >> 1 & 24) | (row << 2 & 32) if C > HALF else row


@triton.jit
def by_row(early: tl.tensor, late: tl.tensor) -> tl.tensor:
    """The rows of the first half from one tile, and those of the second from another."""
    return tl.where((tl.arange(0, 2 * HALF) & 8 != 0)[:, None], late, early)


@triton.jit
def across(decay: tl.tuple, LATE: tl.constexpr) -> tl.tensor:
    """The decay between the middles in the rows of one half, and 1 in the others."""
    crossing = decay.crossing
    if crossing.shape[0] > HALF:
        crossing = by_row(1.0, crossing) if LATE else by_row(crossing, 1.0)
    return crossing


@triton.jit
def split_rows(x: tl.tensor) -> tl.tuple:
    halves = x.reshape(HALF // 8, 2, 8, x.shape[1]).permute(0, 2, 3, 1).split()
    return [z.reshape(HALF, x.shape[1]) for z in halves]


@triton.jit
def split_columns(x: tl.tensor) -> tl.tuple:
    halves = x.reshape(x.shape[0], HALF // 8, 2, 8).permute(0, 1, 3, 2).split()
    return [z.reshape(x.shape[0], HALF) for z in halves]


@triton.jit
def join_columns(early: tl.tensor, late: tl.tensor) -> tl.tensor:
    both = tl.join(early, late).reshape(early.shape[0], HALF // 8, 8, 2)
    return both.permute(0, 1, 3, 2).reshape(early.shape[0], 2 * HALF)


@triton.jit
def regroup_rows(x: tl.tensor, y: tl.tensor) -> tl.tuple:
    """The early rows of both tiles as one tile, and the late ones as another."""
    return by_row(x, spread_halves(y)[0]), by_row(spread_halves(x)[1], y)


@triton.jit
def regroup_columns(x: tl.tensor, y: tl.tensor) -> tl.tuple:
    of_x, of_y = split_columns(x), split_columns(y)
    return [join_columns(of_x[half], of_y[half]) for half in (0, 1)]


@triton.jit
def diagonal_blocks(x: tl.tensor) -> tl.tensor:
    """Of a [token, token] tile, the columns of each row's own half."""
    return by_row(*split_columns(x)) if x.shape[0] > HALF else x


@triton.jit
def block_diagonal(blocks: tl.tensor) -> tl.tensor:
    """The [token, token] tile that has these `diagonal_blocks`, and zeros beside them."""
    if blocks.shape[0] > HALF:
        zeros = tl.zeros_like(blocks)
        blocks = join_columns(by_row(blocks, zeros), by_row(zeros, blocks))
    return blocks


@triton.jit
def spread_halves(x: tl.tensor) -> tl.tuple:
    """Each half of a tile, copied over the other."""
    doubled = [tl.join(z, z).reshape(HALF // 8, 8, x.shape[1], 2) for z in split_rows(x)]
    return [z.permute(0, 3, 1, 2).reshape(x.shape) for z in doubled]


@triton.jit
def for_state(decay: tl.tuple, N: tl.constexpr) -> tl.tuple:
    """The factors in a shape that fits a state of N rows."""
    if decay.opening.shape[0] == 1 or decay.opening.shape[0] == N:
        return decay
    else:
        return Decay(*[tl.max(z, 0, keep_dims=True) for z in decay])
