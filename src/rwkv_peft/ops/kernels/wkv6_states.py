"""The sequential part of wkv6: the state, or its gradient, from chunk to chunk."""

import triton
import triton.language as tl

from rwkv_peft.ops.kernels.chunks import document_span
from rwkv_peft.ops.kernels.products import dot
from rwkv_peft.ops.kernels.wkv6_tiles import (
    FROM_START,
    TO_END,
    chunk_decay,
    decay_over,
    load,
    load_log_decay,
    load_mask,
    matrix_at,
    tile_of,
)


@triton.jit
def _carry(
    x: tl.tuple,
    masks: tl.tensor,
    walk: tl.tuple,
    bounds: tl.tensor,
    length: int,
    S: tl.tuple,
    BACKWARD: tl.constexpr,
) -> None:
    """Walk one head of one document for a block of keys, and write what enters each chunk."""
    dtype: tl.constexpr = masks.dtype.element_ty
    key = tl.program_id(0) % (S.N // S.KEYS) * S.KEYS + tl.arange(0, S.KEYS)
    program = tl.program_id(0) // (S.N // S.KEYS)
    head, value = program % S.H, tl.arange(0, S.N)
    start, tokens, slot = document_span(program // S.H, bounds, length, S.C)
    if walk.first is None:
        state = tl.zeros((S.N, S.KEYS), tl.float32)
    else:
        state = tl.load(matrix_at(walk.first, program, value, key, S.N))
    to_exit = load_mask(masks, FROM_START if BACKWARD else TO_END, S)
    chunks = tl.cdiv(tokens, S.C)
    for step in range(chunks):
        chunk = chunks - 1 - step if BACKWARD else step
        tl.store(matrix_at(walk.states, (slot + chunk) * S.H + head, value, key, S.N), state)
        keys = tile_of(start + chunk * S.C, tokens - chunk * S.C, head, key, S)
        values = tile_of(start + chunk * S.C, tokens - chunk * S.C, head, value, S)
        g = load_log_decay(x, keys, head * S.N + key, dtype)
        written = load(x.r if BACKWARD else x.k, keys, dtype) * decay_over(to_exit, g)
        kept = chunk_decay(g, S.N)
        state = dot(tl.trans(load(walk.v, values, dtype)), written, state * kept)
    if walk.last is not None:
        tl.store(matrix_at(walk.last, program, value, key, S.N), state)


@triton.jit(do_not_specialize=["length"])
def wkv6_state_kernel(
    x: tl.tuple,
    masks: tl.tensor,
    forward: tl.tuple,
    backward: tl.tuple,
    bounds: tl.tensor,
    length: int,
    S: tl.tuple,
    BOTH: tl.constexpr,
) -> None:
    """Carry the state forward and, on a second row of programs, its gradient back."""
    if tl.program_id(1) == 0:
        _carry(x, masks, forward, bounds, length, S, False)
    elif BOTH:
        _carry(x, masks, backward, bounds, length, S, True)
