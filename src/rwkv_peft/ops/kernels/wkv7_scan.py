"""Finds the state at every chunk of RWKV-7, so that the chunks can run side by side.

A chunk maps S to S diag(decay) + S mix + add. One kernel finds these maps in parallel, and a light
one applies them in order. Going back, the same two apply the adjoint maps to the state's gradient.
"""

import triton
import triton.language as tl

from rwkv_peft.ops.kernels.chunks import chunk_span, document_span
from rwkv_peft.ops.kernels.wkv7_chunk import invert, load_raw, operands, read_gradients, reads
from rwkv_peft.ops.kernels.wkv7_tiles import (
    dot,
    load_state,
    load_values,
    locate,
    square,
    store_state,
)


@triton.jit(do_not_specialize=["documents", "length", "H"])
def wkv7_transition_kernel(
    inputs, p, dy, inverses, maps, bounds, documents, length, H,
    N: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """Forward, dy is None and `inverses` is written. Backward, it is read."""
    OPERAND: tl.constexpr = inverses.dtype.element_ty
    cell = tl.program_id(0)
    head = cell % H
    start, count = chunk_span(cell // H, bounds, documents, length, C)
    if count == 0:
        return
    tile = locate((start * H + head) * N, count, H * N, C, N)
    raw = load_raw(inputs, tile)
    if dy is None:
        v = load_values(inputs.v, tile).to(OPERAND)
    else:
        d_out = load_values(dy, tile).to(OPERAND)
        inverse = tl.load(square(inverses, cell, C))
    decayed, decay, _, _ = operands(raw, p, head, OPERAND)
    r_, a_, k_, b_ = decayed
    tl.store(maps.decay + cell.to(tl.int64) * N + tl.arange(0, N)[None, :], decay)
    if dy is None:
        inverse = invert(a_, b_)
        tl.store(square(inverses, cell, C), inverse)
        u = reads(a_, k_, v, inverse, None)
        add = dot(tl.trans(u), b_, dot(tl.trans(v), k_)) * decay
    else:
        du = read_gradients(r_, b_, d_out, inverse, None)
        add = dot(tl.trans(du), a_, dot(tl.trans(d_out), r_))
    tl.store(square(maps.add, cell, N), add.to(OPERAND))
    mix = dot(tl.trans(dot(inverse, a_).to(OPERAND)), b_) * decay
    tl.store(square(maps.mix, cell, N), mix.to(OPERAND))


@triton.jit(do_not_specialize=["length", "H"])
def wkv7_scan_kernel(
    maps, ends, states, bounds, length, H,
    N: tl.constexpr, C: tl.constexpr, BACKWARD: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Store the state before each chunk, or the gradient of the state before its closing decay."""
    program = tl.program_id(0)
    _, tokens, slot = document_span(program // H, bounds, length, C)
    state = load_state(ends.source, program, N)
    chunks = tl.cdiv(tokens, C)
    for step in tl.range(chunks, num_stages=STAGES):
        cell = (slot + (chunks - 1 - step if BACKWARD else step)) * H + program % H
        mix = tl.load(square(maps.mix, cell, N))
        add = tl.load(square(maps.add, cell, N))
        decayed = state * tl.load(maps.decay + cell * N + tl.arange(0, N)[None, :])
        tl.store(square(states, cell, N), (decayed if BACKWARD else state).to(mix.dtype))
        state = dot(state.to(mix.dtype), tl.trans(mix) if BACKWARD else mix, decayed + add)
    store_state(ends.target, program, state)
