"""Finds the state at every chunk of RWKV-7, so that the chunks can run side by side.

A chunk maps S to S diag(decay) + S mix + add. One kernel finds these maps in parallel, and a light
one applies them in order. Going back, the same two apply the adjoint maps to the state's gradient.
"""

import triton
import triton.language as tl

from rwkv_peft.ops.kernels.chunks import chunk_span, document_span
from rwkv_peft.ops.kernels.products import dot
from rwkv_peft.ops.kernels.wkv7_cancellation import record_overlap
from rwkv_peft.ops.kernels.wkv7_chunk import invert, pair_up, solve, solve_back, with_chunk
from rwkv_peft.ops.kernels.wkv7_halves import for_state
from rwkv_peft.ops.kernels.wkv7_operands import (
    inverse_norm,
    load_raw,
    measure,
    operands,
    rate,
    running_sums,
)
from rwkv_peft.ops.kernels.wkv7_tiles import (
    load_per_token,
    load_state,
    load_values,
    locate,
    scaled,
    square,
    store_per_token,
    store_state,
)
from rwkv_peft.ops.kernels.wkv7_units import (
    backward_units,
    load_units,
    peaks,
    store_units,
    with_state,
)


@triton.jit
def _store_factor(x: tl.tensor, cell: tl.tensor, factor: tl.tensor) -> None:
    """One of a factor's equal rows."""
    N: tl.constexpr = factor.shape[1]
    row = tl.arange(0, factor.shape[0])[:, None]
    tl.store(x + cell.to(tl.int64) * N + (row * N + tl.arange(0, N)[None, :]), factor, row == 0)


@triton.jit(do_not_specialize=["documents", "length", "H"])
def wkv7_transition_kernel(
    x: tl.tuple,
    p: tl.tuple,
    dy: tl.tensor,
    saved: tl.tuple,
    maps: tl.tuple,
    overlaps: tl.tensor,
    bounds: tl.tensor,
    documents: int,
    length: int,
    H: int,
    S: tl.tuple,
) -> None:
    """Forward, dy is None, and the inverses, norms and overlaps are written."""
    OPERAND: tl.constexpr = saved.inverses.dtype.element_ty
    cell = tl.program_id(0)
    start, count = chunk_span(cell // H, bounds, documents, length, S.C)
    if count == 0:
        return
    place = start * H + cell % H
    tile = locate(place * S.N, count, H * S.N, S.C, S.N)
    raw = load_raw(x, p, tile, cell % H * S.N)
    if dy is None:
        given, alpha = load_values(x.v, tile), rate(raw)
        shrink = inverse_norm(raw)
        forward = measure(raw, alpha, given, None)
        store_per_token(saved.shrink + place, count, H, shrink)
        units, shrink = forward, shrink[:, None]
    else:
        given = load_values(dy, tile)
        inverse = tl.load(square(saved.inverses, cell, S.C))
        shrink = load_per_token(saved.shrink + place, count, H, S.C)
        forward = load_units(saved.units, cell)
        inverse_t, alpha = tl.trans(inverse), rate(raw)
        units = backward_units(forward, given, None)
    store_units(maps.units, cell, units)

    given = scaled(given, 1 / units.given, OPERAND)
    given_t = tl.trans(given)
    sums = running_sums(raw, OPERAND)
    b_unit = 1.0 if dy is None else units.rates
    near = operands(raw, sums, alpha, shrink, (forward.queries, forward.keys, b_unit))
    decay, whole, pairs = pair_up(near, sums, dy is not None)
    r_, a_, k_, b_ = whole
    opening, crossing, closing = for_state(decay, S.N)
    _store_factor(maps.decay, cell, opening * crossing * closing)
    _store_factor(maps.entry, cell, opening if dy is None else closing)
    if dy is None:
        _, _, ab, ak = pairs
        inverse, overlap = invert(ab)
        record_overlap(overlaps, cell, overlap)
        u = solve(inverse, dot(ak, given))
        add = with_chunk(None, given_t, k_, u, b_) * closing
    else:
        br, _, _, _ = pairs
        du = solve_back(inverse_t, dot(br, given), b_unit)
        add = with_chunk(None, given_t, r_, du, a_) * opening
    from_start = (dot(inverse, a_) * decay.opening).to(OPERAND)
    mix = dot(tl.trans(from_start), b_) * (closing * b_unit)

    tl.store(square(maps.mix, cell, S.N), mix.to(OPERAND))
    tl.store(square(maps.add, cell, S.N), add.to(OPERAND))
    if dy is None:
        tl.store(square(saved.inverses, cell, S.C), inverse)


@triton.jit(do_not_specialize=["length", "H"])
def wkv7_scan_kernel(
    maps: tl.tuple,
    ends: tl.tuple,
    states: tl.tensor,
    completed: tl.tensor,
    bounds: tl.tensor,
    length: int,
    H: int,
    S: tl.tuple,
    BACKWARD: tl.constexpr,
) -> None:
    """Store the state, or gradient, that enters each chunk, and the units that include it."""
    program = tl.program_id(0)
    _, tokens, slot = document_span(program // H, bounds, length, S.C)
    state = load_state(ends.source, program, S.N)
    chunks = tl.cdiv(tokens, S.C)
    for done in tl.range(chunks, num_stages=S.STAGES):
        cell = (slot + (chunks - 1 - done if BACKWARD else done)) * H + program % H
        mix = tl.load(square(maps.mix, cell, S.N))
        add = tl.load(square(maps.add, cell, S.N))
        key = cell * S.N + tl.arange(0, S.N)[None, :]
        decay, entry = tl.load(maps.decay + key), tl.load(maps.entry + key)
        written = load_units(maps.units, cell)
        units = with_state(written, peaks((state,))[0])
        store_units(completed, cell, units)
        inside = state * (1 / units.state)
        tl.store(square(states, cell, S.N), (inside * entry).to(mix.dtype))
        mixed = dot(inside.to(mix.dtype), tl.trans(mix) if BACKWARD else mix)
        state = state * decay + add.to(tl.float32) * written.solved + mixed * units.state
    store_state(ends.target, program, state)
