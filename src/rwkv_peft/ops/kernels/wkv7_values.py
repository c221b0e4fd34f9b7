"""The RWKV-7 kernels that produce [token, value] tiles: y and u forward, du and dv going back.

With S.SPLIT a program does one chunk, given its states by wkv7_scan. Otherwise it walks a whole
document and carries the state itself, which is less work when there are enough heads to fill
the card.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from rwkv_peft.ops.kernels.chunks import chunk_span, document_span
from rwkv_peft.ops.kernels.prefetch import prefetch_for_later_program, prefetch_next_chunk
from rwkv_peft.ops.kernels.products import dot, held_back, opaque
from rwkv_peft.ops.kernels.wkv7_cancellation import record_overlap
from rwkv_peft.ops.kernels.wkv7_chunk import (
    chunk_decay,
    gates,
    inverse_norm,
    invert,
    key_scale,
    load_raw,
    operands,
    pairs,
    read_gradients,
    reads,
    with_chunk,
)
from rwkv_peft.ops.kernels.wkv7_tiles import (
    load_state,
    load_values,
    locate,
    square,
    store_per_token,
    store_state,
    store_values,
    widen,
)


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
    return opaque(chunk) if is_cuda() and not S.SPLIT else chunk


@triton.jit
def _bonus(raw: tl.tuple, alpha: tl.tensor) -> tl.tensor:
    k = widen(raw.k) * key_scale(alpha, raw.k_a)
    return tl.sum(k * widen(raw.r) * raw.r_k.to(tl.float32), 1)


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
    OPERAND: tl.constexpr = tl.float32 if y.dtype.element_ty == tl.float32 else tl.bfloat16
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
        v = load_values(x.v, tile).to(OPERAND)
        if S.SPLIT:
            inverse = tl.load(square(saved.inverses, cell, S.C))
            before = tl.load(square(saved.states, cell, S.N))

        step, total, alpha = gates(raw)
        r_, a_, k_, b_ = operands(raw, step, total, alpha, inverse_norm(raw)[:, None], OPERAND)
        if S.SPLIT:
            prefetch_for_later_program(x, saved, start, (bounds, documents, length, H), S)
        else:
            prefetch_next_chunk(x, (), place + S.C * H, cell + H, count - S.C, H, S)
        # Made early, or ptxas puts off r_ and spills what it is made from.
        through_u = pairs(r_, held_back(b_), "le")
        store_per_token(bonus + place, count, H, _bonus(raw, alpha))
        if not S.SPLIT:
            decay = chunk_decay(total)
            inverse, overlap = invert(a_, b_)
            record_overlap(overlaps, cell, overlap)
            before = state.to(OPERAND)
            if saved is not None:
                tl.store(square(saved.inverses, cell, S.C), inverse)
                tl.store(square(saved.states, cell, S.N), before)

        u, direct = reads(r_, a_, k_, v, inverse, before)
        if saved_u is not None:
            store_values(saved_u, tile, u)
        store_values(y, tile, dot(through_u, u, direct))
        if not S.SPLIT:
            state = with_chunk(state, v, k_, u, b_) * decay
    if not S.SPLIT:
        store_state(ends.target, program, state)


@triton.jit(do_not_specialize=["documents", "length", "H"])
def wkv7_value_gradient_kernel(
    x: tl.tuple,
    p: tl.tuple,
    ends: tl.tuple,
    inverses: tl.tensor,
    dv: tl.tensor,
    relay: tl.tuple,
    bounds: tl.tensor,
    documents: int,
    length: int,
    H: int,
    S: tl.tuple,
) -> None:
    """Write dv, and in `relay` what the key gradients need."""
    OPERAND: tl.constexpr = inverses.dtype.element_ty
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
        dy = load_values(relay.dy, tile).to(OPERAND)
        inverse = tl.load(square(inverses, cell, S.C))
        if S.SPLIT:
            d_after = tl.load(square(relay.d_states, cell, S.N))

        step, total, alpha = gates(raw)
        shrink = inverse_norm(raw)
        r_, a_, k_, b_ = operands(raw, step, total, alpha, shrink[:, None], OPERAND)
        loaded = x.r, x.w, x.k, x.a, relay.dy
        if S.SPLIT:
            matrices = inverses, relay.d_states
            prefetch_for_later_program(loaded, matrices, start, (bounds, documents, length, H), S)
        else:
            prefetch_next_chunk(loaded, (inverses,), place - S.C * H, cell - H, chunk * S.C, H, S)
        store_per_token(relay.shrink + place, count, H, shrink)
        if not S.SPLIT:
            d_state *= chunk_decay(total)
            d_after = d_state.to(OPERAND)
            tl.store(square(relay.d_states, cell, S.N), d_after)

        du, direct = read_gradients(r_, k_, b_, dy, inverse, d_after)
        store_values(relay.du, tile, du)
        store_values(dv, tile, dot(pairs(k_, a_, "gt"), du, direct))
        if not S.SPLIT:
            d_state = with_chunk(d_state, dy, r_, du, a_)
    if not S.SPLIT:
        store_state(ends.target, program, d_state)
