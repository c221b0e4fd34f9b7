"""wkv6's output: one program per head and chunk."""

import triton
import triton.language as tl

from rwkv_peft.ops.kernels.chunks import chunk_span
from rwkv_peft.ops.kernels.products import dot, held_back
from rwkv_peft.ops.kernels.wkv6_tiles import (
    FROM_START,
    TO_MIDDLE,
    after_loads,
    decay_over,
    load,
    load_log_decay,
    load_mask,
    matrix_at,
    meet,
    store,
    tile_of,
)


@triton.jit
def _scores(
    r: tl.tensor, k: tl.tensor, u: tl.tensor, g: tl.tensor, masks: tl.tensor, S: tl.tuple
) -> tl.tensor:
    """The weight of each token (column) in each output (row). Junk above the diagonal."""
    row, column = tl.arange(0, S.C)[:, None], tl.arange(0, S.C)[None, :]
    # Neighbours have no decay between them. Each level then replaces the pairs further apart.
    scores = tl.where(column < row, dot(r, tl.trans(k)), dot(r * u, tl.trans(k)))
    for level in tl.range(1, S.LEVELS, num_stages=3):
        met = meet(r, k, decay_over(load_mask(masks, TO_MIDDLE + 2 * level, S), g), level)[0]
        scores = tl.where(column < row >> level << level, dot(met, tl.trans(met)), scores)
    return scores


@triton.jit(do_not_specialize=["documents", "length"])
def wkv6_output_kernel(
    x: tl.tuple,
    masks: tl.tensor,
    states: tl.tensor,
    saved_scores: tl.tensor,
    y: tl.tensor,
    bounds: tl.tensor,
    documents: int,
    length: int,
    S: tl.tuple,
) -> None:
    dtype: tl.constexpr = masks.dtype.element_ty
    program = tl.program_id(0)
    head, token, value = program % S.H, tl.arange(0, S.C), tl.arange(0, S.N)
    start, count = chunk_span(program // S.H, bounds, documents, length, S.C)
    if count == 0:
        return
    values = tile_of(start, count, head, value, S)
    v = load(x.v, values, dtype)
    scores, total = tl.zeros((S.C, S.C), tl.float32), tl.zeros((S.C, S.N), tl.float32)
    for block in range(0, S.N, S.KEYS):
        key = block + tl.arange(0, S.KEYS)
        keys = tile_of(start, count, head, key, S)
        r, k = load(x.r, keys, dtype), load(x.k, keys, dtype)
        state = tl.load(matrix_at(states, program, value, key, S.N))
        g = load_log_decay(x, keys, head * S.N + key, dtype)
        from_start = load_mask(masks, FROM_START, S)
        u = tl.load(x.u + head * S.N + key).to(dtype)[None, :]
        r, k = after_loads(r, count), after_loads(k, count)
        scores += _scores(r, k, u, g, masks, S)
        total = dot(r * decay_over(from_start, g), tl.trans(held_back(state)), total)
    causal = tl.where(token[None, :] <= token[:, None], scores, 0.0).to(dtype)
    store(y, values, dot(causal, v, total))
    tl.store(matrix_at(saved_scores, program, token, token, S.C), causal)
