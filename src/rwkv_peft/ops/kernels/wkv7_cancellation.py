"""Finds the documents of RWKV-7 for which bf16 operands are too coarse.

A step writes v k^T and erases along kk. Where keys or tokens repeat, the two nearly cancel, and
their rounding outweighs what is left. So the kernels record sums of squares for each chunk and
head: of the overlaps between its keys, of a result, and of a part of that result.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.kernels.chunks import document_span

_CELLS_AT_ONCE = tl.constexpr(2048)
# Repeats are looked for in so many places, at a distance that the lengths of short cycles divide.
_SAMPLES, _SHORT_LAG, _LONG_LAG = tl.constexpr(32), tl.constexpr(12), tl.constexpr(240)
# Two values are the same if their squared distance is under this share of their squared size.
_SAME = tl.constexpr(0.05)


class Rule(NamedTuple):
    """A batch is too coarse if (1 + overlap)^power * part exceeds limit * whole.

    The overlap is the sum of squares of a row of L, averaged over all tokens and heads.
    """

    power: int
    limit: float


# docs/kernels.md tells how these were chosen.
RULES = {"y": Rule(4, 3500), "dv": Rule(2, 45), "da": Rule(1, 4.5)}


class Watch(NamedTuple):
    """The sums of squares for one result, and its rule."""

    squares: Tensor  # [slots, H, 2]: of the part and of the whole
    POWER: tl.constexpr
    LIMIT: tl.constexpr


@triton.jit
def record_overlap(overlaps: tl.tensor, cell: tl.tensor, by_token: tl.tensor) -> None:
    if overlaps is not None:
        tl.store(overlaps + cell, tl.sum(by_token))


@triton.jit
def _add_both(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    """Two sums in one reduction share its barriers."""
    return a + c, b + d


@triton.jit
def record(watch: tl.tuple, cell: tl.tensor, part: tl.tensor, whole: tl.tensor) -> None:
    if watch is not None:
        rows = tl.sum(part * part, 1), tl.sum(whole * whole, 1)
        of_part, of_whole = tl.reduce(rows, 0, _add_both)
        tl.store(watch.squares + cell * 2, of_part)
        tl.store(watch.squares + cell * 2 + 1, of_whole)


@triton.jit
def _cancels(overlaps: tl.tensor, watches: tl.tuple, cells: int, tokens: tl.tensor) -> tl.tensor:
    """Whether any rule is broken. `tokens` counts each head's."""
    overlap = tl.zeros((_CELLS_AT_ONCE,), tl.float32)
    sums = (tl.zeros((_CELLS_AT_ONCE, 2), tl.float32),) * len(watches)
    for first in range(0, cells, _CELLS_AT_ONCE):
        cell = first + tl.arange(0, _CELLS_AT_ONCE)
        overlap += tl.load(overlaps + cell, cell < cells, 0)
        both, added = cell[:, None] * 2 + tl.arange(0, 2), sums[:0]
        for i in tl.static_range(len(watches)):
            added += (sums[i] + tl.load(watches[i].squares + both, cell[:, None] < cells, 0),)
        sums = added
    growth, broken = tl.log2(1 + tl.sum(overlap) / tokens), False
    for i in tl.static_range(len(watches)):
        part, whole = tl.sum(sums[i], 0).split()
        broken |= tl.exp2(growth * watches[i].POWER) * part > watches[i].LIMIT * whole
    return broken


@triton.jit
def _repeats(
    v: tl.tensor, start: tl.tensor, tokens: tl.tensor, H: int, N: tl.constexpr
) -> tl.tensor:
    """Whether most of a document is one short cycle. Its roundings then add up, chunk on chunk."""
    lag = tl.where(tokens > 2 * _LONG_LAG, _LONG_LAG, _SHORT_LAG)
    sample = tl.arange(0, _SAMPLES)[:, None]
    token = tl.maximum(tokens - lag, 0).to(tl.int64) * sample // _SAMPLES
    real = token + lag < tokens
    pointers = v + ((start + token) * H + sample % H) * N + tl.arange(0, N)
    early = tl.load(pointers, real, 0.0).to(tl.float32)
    change = tl.load(pointers + lag * H * N, real, 0.0).to(tl.float32) - early
    same = tl.sum(change * change - _SAME * early * early, 1) < 0
    return tl.sum(same.to(tl.int32)) > _SAMPLES // 2


@triton.jit(do_not_specialize=["cells", "rows", "documents", "length", "H"])
def wkv7_verdict_kernel(
    v: tl.tensor,
    overlaps: tl.tensor,
    watches: tl.tuple,
    redo: tl.tensor,
    cells: int,
    rows: tl.tensor,
    bounds: tl.tensor,
    documents: int,
    length: int,
    H: int,
    S: tl.tuple,
) -> None:
    """Set `redo` for a document: if it repeats, or if terms cancel in the batch as a whole."""
    document = tl.program_id(0)
    start, tokens, _ = document_span(document, bounds, length, S.C)
    repeats = _repeats(v, start, tokens, H, S.N)
    cancels = _cancels(overlaps, watches, cells, rows.to(tl.float32) * length * H)
    tl.store(redo + document, (repeats | cancels) & (tokens > 0))
