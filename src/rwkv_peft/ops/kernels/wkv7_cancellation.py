"""Finds the documents of RWKV-7 for which 16-bit operands are too coarse.

A step writes v k^T and erases along kk. Where keys are alike, the two nearly cancel, and their
rounding outweighs what is left. Where tokens repeat, so do their roundings, which then add up.
docs/kernels.md tells how the limits were chosen.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.kernels.chunks import document_span

# The overlap is the sum of squares of a row of L, averaged over the batch's tokens and heads.
MOST_OVERLAP = tl.constexpr(8.0)
# Of (1 + overlap) * part / whole, for the sums of squares in `Squares`.
MOST_CANCELLED = tl.constexpr(16.0)

# So many tokens of a document are compared with those at so many lags, up to the longest.
_SAMPLES, _LAGS, _LONGEST_LAG = tl.constexpr(32), tl.constexpr(32), tl.constexpr(64)
# Squared distances, as shares of the squared size, and how many samples may be that near.
_SIMILAR, _MOST_IN_A_CYCLE = tl.constexpr(0.25), tl.constexpr(12)
_SAME, _MOST_WITH_TWINS = tl.constexpr(0.05), tl.constexpr(27)
_CELLS_AT_ONCE = tl.constexpr(8192)


class Squares(NamedTuple):
    """Sums of squares, each [slots, H]: of k's gradient through b, and of all k's gradient."""

    part: Tensor
    whole: Tensor


@triton.jit
def record_overlap(overlaps: tl.tensor, cell: tl.tensor, by_token: tl.tensor) -> None:
    if overlaps is not None:
        tl.store(overlaps + cell, tl.sum(by_token))


@triton.jit
def _add_both(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    """Two sums in one reduction share its barriers."""
    return a + c, b + d


@triton.jit
def record_squares(squares: tl.tuple, cell: tl.tensor, part: tl.tensor, whole: tl.tensor) -> None:
    if squares is not None:
        rows = tl.sum(part * part, 1), tl.sum(whole * whole, 1)
        of_part, of_whole = tl.reduce(rows, 0, _add_both)
        tl.store(squares.part + cell, of_part)
        tl.store(squares.whole + cell, of_whole)


@triton.jit
def _total(x: tl.tensor, cells: int) -> tl.tensor:
    sums = tl.zeros((_CELLS_AT_ONCE,), tl.float32)
    for first in range(0, cells, _CELLS_AT_ONCE):
        cell = first + tl.arange(0, _CELLS_AT_ONCE)
        sums += tl.load(x + cell, cell < cells, 0)
    return tl.sum(sums)


@triton.jit
def _near(
    x: tl.tensor, start: tl.tensor, tokens: tl.tensor, H: int, N: tl.constexpr, SHARE: tl.constexpr
) -> tl.tensor:
    """[sample, lag]: 1 where a later token is near the sample, in the first channels of a head."""
    longest = tl.minimum(tokens // 2, _LONGEST_LAG)
    sample = tl.arange(0, _SAMPLES)[:, None, None]
    lag = longest - tl.arange(0, _LAGS)[None, :, None]
    token = start + (tokens - longest).to(tl.int64) * sample // _SAMPLES
    pointers = x + (token * H + sample % H) * N + tl.arange(0, min(N, 32))[None, None, :]
    early = tl.load(pointers, longest > 0, 0.0).to(tl.float32)
    # A short document has fewer lags. The rest load zeros, which are never near.
    change = tl.load(pointers + lag * H * N, lag > 0, 0.0).to(tl.float32) - early
    return (tl.sum(change * change, 2) < SHARE * tl.sum(early * early, 2)).to(tl.int32)


@triton.jit
def _repeats(
    x: tl.tuple, start: tl.tensor, tokens: tl.tensor, H: int, N: tl.constexpr
) -> tl.tensor:
    """Whether many of a document's values run in a cycle, or nearly all its keys come again."""
    in_a_cycle = tl.max(tl.sum(_near(x.v, start, tokens, H, N, _SIMILAR), 0))
    with_twins = tl.sum(tl.max(_near(x.k, start, tokens, H, N, _SAME), 1))
    return (in_a_cycle > _MOST_IN_A_CYCLE) | (with_twins > _MOST_WITH_TWINS)


@triton.jit(do_not_specialize=["cells", "rows", "documents", "length", "H"])
def wkv7_verdict_kernel(
    x: tl.tuple,
    overlaps: tl.tensor,
    squares: tl.tuple,
    redone: tl.tensor,
    redo: tl.tensor,
    cells: int,
    rows: tl.tensor,
    bounds: tl.tensor,
    documents: int,
    length: int,
    H: int,
    S: tl.tuple,
) -> None:
    """Set `redo` for a document. Only backward has `squares`, and forward's verdict, `redone`."""
    document = tl.program_id(0)
    start, tokens, _ = document_span(document, bounds, length, S.C)
    overlap = _total(overlaps, cells) / (rows.to(tl.float32) * length * H)
    if squares is None:
        coarse = (overlap > MOST_OVERLAP) | _repeats(x, start, tokens, H, S.N)
    else:
        part, whole = _total(squares.part, cells), _total(squares.whole, cells)
        coarse = ((1 + overlap) * part > MOST_CANCELLED * whole) | tl.load(redone + document)
    tl.store(redo + document, coarse & (tokens > 0))
