"""Finds the state at every chunk of RWKV-7, so that the chunks can run side by side.

A chunk maps S to S diag(decay) + S mix + add. One kernel finds these maps in parallel, and a light
one applies them in order. Going back, the same two apply the adjoint maps to the state's gradient.
"""

import triton
import triton.language as tl

from rwkv_peft.ops.kernels.chunks import chunk_span, document_span
from rwkv_peft.ops.kernels.products import dot
from rwkv_peft.ops.kernels.wkv7_cancellation import record_overlap
from rwkv_peft.ops.kernels.wkv7_chunk import (
    chunk_decay,
    gates,
    inverse_norm,
    invert,
    load_raw,
    operands,
    read_gradients,
    reads,
    with_chunk,
)
from rwkv_peft.ops.kernels.wkv7_tiles import load_state, load_values, locate, square, store_state


@triton.jit(do_not_specialize=["documents", "length", "H"])
def wkv7_transition_kernel(
    x: tl.tuple,
    p: tl.tuple,
    dy: tl.tensor,
    inverses: tl.tensor,
    maps: tl.tuple,
    overlaps: tl.tensor,
    bounds: tl.tensor,
    documents: int,
    length: int,
    H: int,
    S: tl.tuple,
) -> None:
    """Forward, dy is None and `inverses` and `overlaps` are written."""
    OPERAND: tl.constexpr = inverses.dtype.element_ty
    cell = tl.program_id(0)
    start, count = chunk_span(cell // H, bounds, documents, length, S.C)
    if count == 0:
        return
    tile = locate((start * H + cell % H) * S.N, count, H * S.N, S.C, S.N)
    raw = load_raw(x, p, tile, cell % H * S.N)
    if dy is None:
        v = load_values(x.v, tile).to(OPERAND)
    else:
        d_out = load_values(dy, tile).to(OPERAND)
        inverse = tl.load(square(inverses, cell, S.C))

    step, total, alpha = gates(raw)
    r_, a_, k_, b_ = operands(raw, step, total, alpha, inverse_norm(raw)[:, None], OPERAND)
    decay = chunk_decay(total)
    if dy is None:
        inverse, overlap = invert(a_, b_)
        record_overlap(overlaps, cell, overlap)
        u = reads(r_, a_, k_, v, inverse, None)[0]
        add = with_chunk(None, v, k_, u, b_) * decay
    else:
        du = read_gradients(r_, k_, b_, d_out, inverse, None)[0]
        add = with_chunk(None, d_out, r_, du, a_)
    mix = dot(tl.trans(dot(inverse, a_).to(OPERAND)), b_) * decay

    tl.store(maps.decay + cell.to(tl.int64) * S.N + tl.arange(0, S.N)[None, :], decay)
    tl.store(square(maps.mix, cell, S.N), mix.to(OPERAND))
    tl.store(square(maps.add, cell, S.N), add.to(OPERAND))
    if dy is None:
        tl.store(square(inverses, cell, S.C), inverse)


@triton.jit(do_not_specialize=["length", "H"])
def wkv7_scan_kernel(
    maps: tl.tuple,
    ends: tl.tuple,
    states: tl.tensor,
    bounds: tl.tensor,
    length: int,
    H: int,
    S: tl.tuple,
    BACKWARD: tl.constexpr,
) -> None:
    """Store the state before each chunk, or the gradient of the state before its closing decay."""
    program = tl.program_id(0)
    _, tokens, slot = document_span(program // H, bounds, length, S.C)
    state = load_state(ends.source, program, S.N)
    chunks = tl.cdiv(tokens, S.C)
    for done in tl.range(chunks, num_stages=S.STAGES):
        cell = (slot + (chunks - 1 - done if BACKWARD else done)) * H + program % H
        mix = tl.load(square(maps.mix, cell, S.N))
        add = tl.load(square(maps.add, cell, S.N))
        decayed = state * tl.load(maps.decay + cell * S.N + tl.arange(0, S.N)[None, :])
        tl.store(square(states, cell, S.N), (decayed if BACKWARD else state).to(mix.dtype))
        state = dot(state.to(mix.dtype), tl.trans(mix) if BACKWARD else mix, decayed + add)
    store_state(ends.target, program, state)
