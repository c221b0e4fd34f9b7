"""The RWKV-7 kernels that produce [token, value] tiles: y going forward, u, du and dv going back.

With SPLIT a program does one chunk, given its states by wkv7_scan. Otherwise it walks a whole
document and carries the state itself, which is less work when there are enough heads to fill
the card.
"""

import triton
import triton.language as tl

from rwkv_peft.ops.kernels.chunks import chunk_span, document_span
from rwkv_peft.ops.kernels.wkv7_chunk import (
    invert,
    load_raw,
    operands,
    pairs,
    read_gradients,
    reads,
)
from rwkv_peft.ops.kernels.wkv7_tiles import (
    dot,
    load_state,
    load_values,
    locate,
    square,
    store_state,
    store_values,
    widen,
)


@triton.jit
def _span(index, bounds, documents, length, C: tl.constexpr, SPLIT: tl.constexpr):
    """The first token, number of tokens and first slot of a chunk or of a document."""
    if SPLIT:
        start, tokens = chunk_span(index, bounds, documents, length, C)
        return start, tokens, index.to(tl.int64)
    else:
        return document_span(index, bounds, length, C)


@triton.jit
def _store_per_token(x, count, values, H):
    token = tl.arange(0, values.shape[0])
    tl.store(x + token * H, values, token < count)


@triton.jit(do_not_specialize=["documents", "length", "H"])
def wkv7_output_kernel(
    inputs, p, ends, saved, y, bonus, bounds, documents, length, H,
    N: tl.constexpr, C: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    OPERAND: tl.constexpr = tl.float32 if y.dtype.element_ty == tl.float32 else tl.bfloat16
    program = tl.program_id(0)
    head = program % H
    start, tokens, slot = _span(program // H, bounds, documents, length, C, SPLIT)
    if not SPLIT:
        state = load_state(ends.source, program, N)
    for chunk in tl.range(tl.cdiv(tokens, C), num_stages=1, disable_licm=True):
        place, count = (start + chunk * C) * H + head, tokens - chunk * C
        tile, cell = locate(place * N, count, H * N, C, N), (slot + chunk) * H + head
        raw = load_raw(inputs, tile)
        v = load_values(inputs.v, tile).to(OPERAND)
        if SPLIT:
            inverse = tl.load(square(saved.inverses, cell, C))
            before = tl.load(square(saved.states, cell, N))
        decayed, decay, chunk_bonus, _ = operands(raw, p, head, OPERAND)
        r_, a_, k_, b_ = decayed
        _store_per_token(bonus + place, count, chunk_bonus, H)
        if not SPLIT:
            inverse, before = invert(a_, b_), state.to(OPERAND)
            if saved is not None:
                tl.store(square(saved.inverses, cell, C), inverse)
                tl.store(square(saved.states, cell, N), before)

        u = reads(a_, k_, v, inverse, before)
        on_v, on_u = pairs(r_, k_, "le"), pairs(r_, b_, "le")
        store_values(y, tile, dot(on_u, u, dot(on_v, v, dot(r_, tl.trans(before)))))
        if not SPLIT:
            state = dot(tl.trans(u), b_, dot(tl.trans(v), k_, state)) * decay
    if not SPLIT:
        store_state(ends.target, program, state)


@triton.jit(do_not_specialize=["documents", "length", "H"])
def wkv7_value_gradient_kernel(
    inputs, p, ends, saved, dy, dv, relay, bounds, documents, length, H,
    N: tl.constexpr, C: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """Write dv, and in `relay` what the key gradients need."""
    OPERAND: tl.constexpr = saved.states.dtype.element_ty
    program = tl.program_id(0)
    head = program % H
    start, tokens, slot = _span(program // H, bounds, documents, length, C, SPLIT)
    if not SPLIT:
        d_state = load_state(ends.source, program, N)
    chunks = tl.cdiv(tokens, C)
    for step in tl.range(chunks, num_stages=1, disable_licm=True):
        chunk = chunks - 1 - step
        place, count = (start + chunk * C) * H + head, tokens - chunk * C
        tile, cell = locate(place * N, count, H * N, C, N), (slot + chunk) * H + head
        raw = load_raw(inputs, tile)
        v = load_values(inputs.v, tile).to(OPERAND)
        d_out = load_values(dy, tile).to(OPERAND)
        inverse = tl.load(square(saved.inverses, cell, C))
        before = tl.load(square(saved.states, cell, N))
        if SPLIT:
            d_after = tl.load(square(relay.d_states, cell, N))
        decayed, decay, _, shrink = operands(raw, p, head, OPERAND)
        r_, a_, k_, b_ = decayed
        _store_per_token(relay.shrink + place, count, shrink, H)
        if not SPLIT:
            d_state *= decay
            d_after = d_state.to(OPERAND)
            tl.store(square(relay.d_states, cell, N), d_after)

        u = reads(a_, k_, v, inverse, before)
        store_values(relay.u, tile, u)
        du = read_gradients(r_, b_, d_out, inverse, d_after)
        store_values(relay.du, tile, du)
        # kk . d_kk over the whole head: a . da and b . db both equal u . du.
        _store_per_token(relay.radial + place, count, 2.0 * tl.sum(widen(u) * widen(du), 1), H)
        on_dy, on_du = pairs(k_, r_, "ge"), pairs(k_, a_, "gt")
        store_values(dv, tile, dot(on_du, du, dot(on_dy, d_out, dot(k_, tl.trans(d_after)))))
        if not SPLIT:
            d_state = dot(tl.trans(du), a_, dot(tl.trans(d_out), r_, d_state))
    if not SPLIT:
        store_state(ends.target, program, d_state)
