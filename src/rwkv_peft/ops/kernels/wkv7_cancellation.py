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

_CELLS_AT_ONCE = tl.constexpr(512)
# Repeats are looked for at this distance, which the shortest cycles divide, in so many places.
_LAG, _SAMPLES = tl.constexpr(12), tl.constexpr(32)
# Two values are the same if their squared distance is under this share of their squared size.
_SAME = tl.constexpr(0.05)


class Rule(NamedTuple):
    """Too coarse is where (overlap^2 + floor) * part sums to more than limit * whole does.

    The overlap is the sum of squares of a row of L, averaged over the chunk's tokens.
    """

    floor: float
    limit: float


# docs/kernels.md tells how these were chosen.
RULES = {"y": Rule(0, 10), "dv": Rule(0, 4), "da": Rule(1, 1.3)}


class Watch(NamedTuple):
    """The sums of squares for one result, and its rule."""

    squares: Tensor  # [slots, H, 2]: of the part and of the whole
    FLOOR: tl.constexpr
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
def _excess(watch: tl.tuple, overlap: tl.tensor, cells: tl.tensor, real: tl.tensor) -> tl.tensor:
    part, whole = tl.load(
        watch.squares + cells[:, None] * 2 + tl.arange(0, 2), real[:, None], 0
    ).split()
    return (overlap * overlap + watch.FLOOR) * part - watch.LIMIT * whole


@triton.jit
def _repeats(
    v: tl.tensor, start: tl.tensor, tokens: tl.tensor, H: int, N: tl.constexpr
) -> tl.tensor:
    """Whether most of a document is one short cycle. Its roundings then add up, chunk on chunk."""
    sample = tl.arange(0, _SAMPLES)[:, None]
    token = tl.maximum(tokens - _LAG, 0).to(tl.int64) * sample // _SAMPLES
    real = token + _LAG < tokens
    pointers = v + ((start + token) * H + sample % H) * N + tl.arange(0, N)
    early = tl.load(pointers, real, 0.0).to(tl.float32)
    change = tl.load(pointers + _LAG * H * N, real, 0.0).to(tl.float32) - early
    same = tl.sum(change * change - _SAME * early * early, 1) < 0
    return tl.sum(same.to(tl.int32)) > _SAMPLES // 2


@triton.jit(do_not_specialize=["documents", "length", "H"])
def wkv7_verdict_kernel(
    v: tl.tensor,
    overlaps: tl.tensor,
    watches: tl.tuple,
    redo: tl.tensor,
    bounds: tl.tensor,
    documents: int,
    length: int,
    H: int,
    S: tl.tuple,
) -> None:
    """Set `redo` for a document, from all its chunks and heads."""
    document = tl.program_id(0)
    start, tokens, slot = document_span(document, bounds, length, S.C)
    too_coarse = _repeats(v, start, tokens, H, S.N)
    count = tl.cdiv(tokens, S.C) * H
    excesses = (tl.zeros((_CELLS_AT_ONCE,), tl.float32),) * len(watches)
    for first in range(0, count, _CELLS_AT_ONCE):
        index = first + tl.arange(0, _CELLS_AT_ONCE)
        cells, real = slot * H + index, index < count
        chunk_tokens = tl.clamp((tokens - index // H * S.C).to(tl.float32), 1, S.C)
        overlap = tl.load(overlaps + cells, real, 0) / chunk_tokens
        added: tl.tuple = ()
        for i in tl.static_range(len(watches)):
            added += (excesses[i] + _excess(watches[i], overlap, cells, real),)
        excesses = added
    for i in tl.static_range(len(watches)):
        too_coarse |= tl.sum(excesses[i]) > 0
    tl.store(redo + document, too_coarse)
