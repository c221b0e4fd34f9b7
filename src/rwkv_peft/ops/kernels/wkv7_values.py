"""The RWKV-7 kernels that produce [token, value] tiles: y and u forward, du and dv going back.

With S.SPLIT a program does one chunk, given its states by wkv7_scan. Otherwise it walks a whole
document and carries the state itself, which is less work when there are enough heads to fill
the card.
"""

import triton
import triton.language as tl

from rwkv_peft.ops.kernels.chunks import chunk_span, document_span
from rwkv_peft.ops.kernels.prefetch import prefetch_for_later_program, prefetch_next_chunk
from rwkv_peft.ops.kernels.products import dot, opaque
from rwkv_peft.ops.kernels.wkv7_cancellation import record_overlap
from rwkv_peft.ops.kernels.wkv7_chunk import invert, pair_up, recall, solve, solve_back, with_chunk
from rwkv_peft.ops.kernels.wkv7_halves import for_state
from rwkv_peft.ops.kernels.wkv7_operands import (
    inverse_norm,
    key_scale,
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
    store_values,
    widen,
)
from rwkv_peft.ops.kernels.wkv7_units import backward_units, load_units, store_units


@triton.jit
def _span(
    index: tl.tensor, bounds: tl.tensor, documents: int, length: int, S: tl.tuple
) -> tl.tuple:
    """The first token, number of tokens and first slot of a chunk or of a document."""
    if S.SPLIT:
        start, tokens = chunk_span(index, bounds, documents, length, S.C)
        return start, tokens, index.to(tl.int64)
    else:
        return document_span(index, bounds, length, S.C)


@triton.jit
def _afresh(chunk: tl.tensor, S: tl.tuple) -> tl.tensor:
    """Hides that a walk counts. The compiler would carry every address along, and spill them."""
    return chunk if S.SPLIT else opaque(chunk)


@triton.jit
def _bonus(raw: tl.tuple, alpha: tl.tensor, units: tl.tuple) -> tl.tensor:
    """From the factors that `operands` has at hand."""
    k = widen(raw.k) * key_scale(alpha, raw.k_a, 1 / units.keys)
    return tl.sum(k * widen(raw.r) * raw.r_k.to(tl.float32), 1) * units.keys


@triton.jit(do_not_specialize=["documents", "length", "H"])
def wkv7_output_kernel(
    x: tl.tuple,
    p: tl.tuple,
    ends: tl.tuple,
    saved: tl.tuple,
    saved_u: tl.tensor,
    y: tl.tensor,
    bonus: tl.tensor,
    overlaps: tl.tensor,
    bounds: tl.tensor,
    documents: int,
    length: int,
    H: int,
    S: tl.tuple,
) -> None:
    OPERAND: tl.constexpr = tl.float32 if y.dtype.element_ty == tl.float32 else tl.float16
    program = tl.program_id(0)
    head = program % H
    start, tokens, slot = _span(program // H, bounds, documents, length, S)
    if not S.SPLIT:
        state = load_state(ends.source, program, S.N)
    for done in tl.range(tl.cdiv(tokens, S.C), num_stages=1, disable_licm=True):
        chunk = _afresh(done, S)
        place, count = (start + chunk * S.C) * H + head, tokens - chunk * S.C
        tile, cell = locate(place * S.N, count, H * S.N, S.C, S.N), (slot + chunk) * H + head
        raw = load_raw(x, p, tile, head * S.N)
        v = load_values(x.v, tile)
        if S.SPLIT:
            inverse = tl.load(square(saved.inverses, cell, S.C))
            before = tl.load(square(saved.states, cell, S.N))
            units = load_units(saved.units, cell)
            shrink = load_per_token(saved.shrink + place, count, H, S.C)
            by_key = tl.trans(before)

        alpha = rate(raw)
        if not S.SPLIT:
            shrink = inverse_norm(raw)
            units = measure(raw, alpha, v, state)
            if saved is not None:
                store_per_token(saved.shrink + place, count, H, shrink)
                store_units(saved.units, cell, units)
            shrink = shrink[:, None]
        v = scaled(v, units.keys / units.solved, OPERAND)
        v_t = tl.trans(v)
        sums = running_sums(raw, OPERAND)
        near = operands(raw, sums, alpha, shrink, (units.queries, units.keys, 1.0))
        store_per_token(bonus + place, count, H, _bonus(raw, alpha, units))
        if S.SPLIT:
            matrices = saved.states, saved.inverses
            prefetch_for_later_program(x, matrices, start, (bounds, documents, length, H), S)
        decay, whole, pairs = pair_up(near, sums, False)
        r_, a_, k_, b_ = whole
        rb, rk, ab, ak = pairs
        if not S.SPLIT:
            opening, crossing, closing = for_state(decay, S.N)
            state *= opening * (1 / units.state)
            before = state.to(OPERAND)
            by_key = tl.trans(before)
            state *= crossing * (units.state / units.solved)
            if saved is not None:
                tl.store(square(saved.states, cell, S.N), before)
            prefetch_next_chunk(x, (), place + S.C * H, cell + H, count - S.C, H, S)
            inverse, overlap = invert(ab)
            record_overlap(overlaps, cell, overlap)
            if saved is not None:
                tl.store(square(saved.inverses, cell, S.C), inverse)

        for_u, direct = recall((ak, rk), v, (a_, r_), by_key, units)
        u = solve(inverse, for_u)
        if saved_u is not None:
            store_values(saved_u, tile, u)
        store_values(y, tile, dot(rb, u, direct) * (units.queries * units.solved))
        if not S.SPLIT:
            state = with_chunk(state, v_t, k_, u, b_) * (closing * units.solved)
    if not S.SPLIT:
        store_state(ends.target, program, state)


@triton.jit(do_not_specialize=["documents", "length", "H"])
def wkv7_value_gradient_kernel(
    x: tl.tuple,
    p: tl.tuple,
    ends: tl.tuple,
    saved: tl.tuple,
    dv: tl.tensor,
    relay: tl.tuple,
    bounds: tl.tensor,
    documents: int,
    length: int,
    H: int,
    S: tl.tuple,
) -> None:
    """Write dv, and in `relay` what the key gradients need."""
    OPERAND: tl.constexpr = saved.inverses.dtype.element_ty
    program = tl.program_id(0)
    head = program % H
    start, tokens, slot = _span(program // H, bounds, documents, length, S)
    if not S.SPLIT:
        d_state = load_state(ends.source, program, S.N)
    chunks = tl.cdiv(tokens, S.C)
    for done in tl.range(chunks, num_stages=1, disable_licm=True):
        chunk = _afresh(chunks - 1 - done, S)
        place, count = (start + chunk * S.C) * H + head, tokens - chunk * S.C
        tile, cell = locate(place * S.N, count, H * S.N, S.C, S.N), (slot + chunk) * H + head
        raw = load_raw(x, p, tile, head * S.N)
        dy = load_values(relay.dy, tile)
        inverse = tl.load(square(saved.inverses, cell, S.C))
        shrink = load_per_token(saved.shrink + place, count, H, S.C)
        units = load_units(relay.units if S.SPLIT else saved.units, cell)
        if S.SPLIT:
            d_after = tl.load(square(relay.d_states, cell, S.N))
        else:
            units = backward_units(units, dy, d_state)
            store_units(relay.units, cell, units)

        dy = scaled(dy, units.keys / units.solved, OPERAND)
        inverse_t = tl.trans(inverse)
        if S.SPLIT:
            d_by_key = tl.trans(d_after)
        dy_t = tl.trans(dy)
        sums = running_sums(raw, OPERAND)
        near = operands(raw, sums, rate(raw), shrink, (units.keys, units.queries, units.rates))
        loaded = x.r, x.w, x.k, x.a, relay.dy
        if S.SPLIT:
            matrices = saved.inverses, relay.d_states
            prefetch_for_later_program(loaded, matrices, start, (bounds, documents, length, H), S)
        else:
            inverses = (saved.inverses,)
            prefetch_next_chunk(loaded, inverses, place - S.C * H, cell - H, chunk * S.C, H, S)
        decay, whole, pairs = pair_up(near, sums, True)
        r_, a_, k_, b_ = whole
        br, _, kr, ka = pairs
        if not S.SPLIT:
            opening, crossing, closing = for_state(decay, S.N)
            d_state *= closing * (1 / units.state)
            d_after = d_state.to(OPERAND)
            d_by_key = tl.trans(d_after)
            d_state *= crossing * (units.state / units.solved)
            tl.store(square(relay.d_states, cell, S.N), d_after)

        for_du, direct = recall((br, kr), dy, (b_, k_), d_by_key, units)
        du = solve_back(inverse_t, for_du, units.rates)
        store_values(relay.du, tile, du)
        store_values(dv, tile, dot(ka, du, direct) * (units.queries * units.solved))
        if not S.SPLIT:
            d_state = with_chunk(d_state, dy_t, r_, du, a_) * (opening * units.solved)
    if not S.SPLIT:
        store_state(ends.target, program, d_state)
