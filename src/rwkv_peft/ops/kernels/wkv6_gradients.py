"""wkv6's gradients: one program per head, chunk and block of channels.

dg is the gradient of each token's natural log-decay. It collects only the paths that pass through
that token's decay, so it is as small as they are. The usual running sum of r dr - k dk would leave
rounding noise there, which the decay's own derivative multiplies by up to thousands.
"""

import math

import triton
import triton.language as tl

from rwkv_peft.ops.kernels.chunks import chunk_span
from rwkv_peft.ops.kernels.products import dot, held_back
from rwkv_peft.ops.kernels.wkv6_tiles import (
    FROM_START,
    OWN,
    SIBLINGS,
    TO_END,
    TO_MIDDLE,
    after_loads,
    chunk_decay,
    decay_over,
    load,
    load_log_decay,
    load_mask,
    matrix_at,
    meet,
    store,
    tile_of,
)

_LN_2 = tl.constexpr(math.log(2))


@triton.jit
def _sum_tokens(tile: tl.tensor) -> tl.tensor:
    """On tensor cores, which is quicker than tl.sum across the warps. All 16 columns are equal."""
    return tl.max(dot(tl.trans(tile), tl.full((tile.shape[0], 16), 1.0, tile.dtype)), 1)


@triton.jit
def _value_gradient(
    x: tl.tuple,
    masks: tl.tensor,
    given: tl.tuple,
    chunk: tl.tuple,
    scores: tl.tensor,
    value: tl.tensor,
    S: tl.tuple,
) -> tl.tensor:
    dtype: tl.constexpr = masks.dtype.element_ty
    program, start, count = chunk
    head, key = program % S.H, tl.arange(0, S.N)
    keys = tile_of(start, count, head, key, S)
    dy = load(given.dy, tile_of(start, count, head, value, S), dtype)
    d_state = tl.load(matrix_at(given.d_states, program, value, key, S.N))
    k, g = load(x.k, keys, dtype), load_log_decay(x, keys, head * S.N + key, dtype)
    to_end = load_mask(masks, TO_END, S)
    written = after_loads(k, count) * decay_over(to_end, g)
    return dot(written, tl.trans(held_back(d_state)), dot(tl.trans(held_back(scores)), dy))


@triton.jit
def _across_chunks(
    tiles: tl.tuple, state: tl.tensor, d_state: tl.tensor, from_start: tl.tensor, to_end: tl.tensor
) -> tl.tuple:
    """dr, dk and dg along the paths that leave the chunk, enter it, or cross all of it."""
    r, k, v, g, dy = tiles
    dk = dot(v, d_state).to(g.dtype) * decay_over(to_end, g)
    dg = chunk_decay(g, g.shape[0]) * dot(tl.full(v.shape, 1.0, g.dtype), state * d_state)
    dg = dot(tl.trans(held_back(to_end)), dk * k, dg)
    dr = dot(dy, state).to(g.dtype) * decay_over(from_start, g)
    return dr, dk, dot(tl.trans(held_back(from_start)), dr * r, dg)


@triton.jit
def _within_chunk(
    tiles: tl.tuple, u: tl.tensor, gradients: tl.tuple, masks: tl.tensor, S: tl.tuple
) -> tl.tuple:
    """Add the paths between the chunk's own tokens to dr, dk and dg. Also each token's du."""
    r, k, v, g, dy = tiles
    dr, dk, dg = gradients
    row, column = tl.arange(0, S.C)[:, None], tl.arange(0, S.C)[None, :]
    # Mirrored about the diagonal, so that one product per level serves both r and k.
    below, above = dot(dy, tl.trans(held_back(v))), dot(v, tl.trans(held_back(dy)))
    d_scores = tl.where(column < row, below, above)
    d_bonus = tl.sum(tl.where(column == row, d_scores, 0.0), 1)[:, None].to(g.dtype)
    d_scores = d_scores.to(g.dtype)
    neighbours, is_r, is_k = meet(r, k, 1.0, 0)
    d_neighbours = dot(d_scores * load_mask(masks, SIBLINGS, S), neighbours).to(g.dtype)
    dr += d_bonus * u * k + is_r * d_neighbours
    dk += d_bonus * u * r + is_k * d_neighbours
    for level in tl.range(1, S.LEVELS, num_stages=3):
        to_middle = load_mask(masks, TO_MIDDLE + 2 * level, S)
        met, r_factor, k_factor = meet(r, k, decay_over(to_middle, g), level)
        d_met = dot(d_scores * load_mask(masks, SIBLINGS + 2 * level, S), met).to(g.dtype)
        dg = dot(tl.trans(to_middle), d_met * met, dg)
        dr += r_factor * d_met
        dk += k_factor * d_met
    return dr, dk, dg, d_bonus * r * k


@triton.jit(do_not_specialize=["documents", "length"])
def wkv6_gradient_kernel(
    x: tl.tuple,
    masks: tl.tensor,
    given: tl.tuple,
    dx: tl.tuple,
    bounds: tl.tensor,
    documents: int,
    length: int,
    S: tl.tuple,
) -> None:
    dtype: tl.constexpr = masks.dtype.element_ty
    key = tl.program_id(0) % (S.N // S.KEYS) * S.KEYS + tl.arange(0, S.KEYS)
    program = tl.program_id(0) // (S.N // S.KEYS)
    head, token, value = program % S.H, tl.arange(0, S.C), tl.arange(0, S.N)
    start, count = chunk_span(program // S.H, bounds, documents, length, S.C)
    if count == 0:
        return
    chunk = (program, start, count)
    keys, values = tile_of(start, count, head, key, S), tile_of(start, count, head, value, S)
    scores = tl.load(matrix_at(given.scores, program, token, token, S.C))
    # dv reads every key. If the rest reads only some, it goes first, while registers are free.
    if S.KEYS < S.N:
        store(dx.v, keys, _value_gradient(x, masks, given, chunk, scores, key, S))
    v, dy = load(x.v, values, dtype), load(given.dy, values, dtype)
    r, k = load(x.r, keys, dtype), load(x.k, keys, dtype)
    state = tl.load(matrix_at(given.states, program, value, key, S.N))
    d_state = tl.load(matrix_at(given.d_states, program, value, key, S.N))
    g = load_log_decay(x, keys, head * S.N + key, dtype)
    u = tl.load(x.u + head * S.N + key).to(dtype)[None, :]
    to_end, from_start = load_mask(masks, TO_END, S), load_mask(masks, FROM_START, S)
    tiles = (after_loads(r, count), after_loads(k, count), v, g, dy)
    # Otherwise it shares the loads above.
    if S.KEYS == S.N:
        store(dx.v, keys, _value_gradient(x, masks, given, chunk, scores, key, S))

    across = _across_chunks(tiles, state, d_state, from_start, to_end)
    dr, dk, dg, du = _within_chunk(tiles, u, across, masks, S)
    # The identity hands g over in dg's layout; Triton would otherwise compute it a second time.
    dw = (dg * _LN_2 * dot(load_mask(masks, OWN, S), g)).to(dtype)
    if dx.shares is not None:
        sums = (_sum_tokens(du), _sum_tokens(dw))
        for index in tl.static_range(2):
            tl.store(dx.shares + (program.to(tl.int64) * 2 + index) * S.N + key, sums[index])
    store(dx.r, keys, dr)
    store(dx.k, keys, dk)
    if dx.w is not None:
        store(dx.w, keys, dw)
