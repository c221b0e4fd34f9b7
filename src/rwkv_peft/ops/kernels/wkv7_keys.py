"""The RWKV-7 gradients along the key axis: those of r, w, k, a and the parameters.

A program takes S.KEYS channels of one chunk. With all 64, the tiles do not fit in registers.
"""

import triton
import triton.language as tl

from rwkv_peft.ops.kernels.chunks import chunk_span
from rwkv_peft.ops.kernels.prefetch import prefetch_for_later_program
from rwkv_peft.ops.kernels.products import dot, held_back, multiplies_from_registers
from rwkv_peft.ops.kernels.wkv7_cancellation import record_squares
from rwkv_peft.ops.kernels.wkv7_chunk import (
    LOG2_E,
    MAX_HALVINGS,
    gates,
    halvings,
    key_scale,
    load_raw,
    operands,
    pairs,
    unit_keys,
)
from rwkv_peft.ops.kernels.wkv7_tiles import (
    key_order,
    load_per_token,
    load_values,
    locate,
    store_keys,
    triangle_of_ones,
    two_parts,
    widen,
)


@triton.jit
def _add_sums_to_end(total: tl.tensor, x: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """Add the sum of x from each token on. Its terms nearly cancel, so bf16 takes two parts."""
    if tl.float32 == OPERAND:
        return dot(triangle_of_ones(x, "ge"), x, total)
    else:
        high, low = two_parts(x, OPERAND)
        parts = tl.join(high, low).permute(0, 2, 1)
        wide = parts.reshape(x.shape[0], 2 * x.shape[1])
        return total + tl.sum(dot(triangle_of_ones(wide, "ge"), wide).reshape(parts.shape), 1)


@triton.jit
def _sum_rows(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Of both tiles. One reduction is quicker, where there are the registers for it."""
    if x.shape[0] == y.shape[0] and not multiplies_from_registers():
        return tl.sum(x + y, 0)
    else:
        return tl.sum(x, 0) + tl.sum(y, 0)


@triton.jit
def _operand_gradients(
    decayed: tl.tuple, values: tl.tuple, before: tl.tensor, d_after: tl.tensor
) -> tl.tuple:
    """The gradients of r_, a_, k_ and b_, and that of the log-decay of each step.

    The last uses the rounded operands, so that the terms which should cancel between tokens do.
    """
    r_, a_, k_, b_ = decayed
    v, dy, u, du = values
    # Products that share a right operand stand together. Before Hopper that nearly halves the time.
    right = held_back(u)
    d_rb, d_ab = pairs(dy, right, "le"), pairs(du, right, "lt")
    right = held_back(v)
    d_rk, d_ak = pairs(dy, right, "le"), pairs(du, right, "lt")
    dr_, da_ = dot(dy, before), dot(du, before)
    dr_, da_ = dot(d_rb, b_, dr_), dot(d_ab, b_, da_)
    dr_, da_ = dot(d_rk, k_, dr_), dot(d_ak, k_, da_)

    db_, dk_ = dot(u, d_after), dot(v, d_after)
    d_closing = _sum_rows(widen(b_) * db_ + widen(k_) * dk_, widen(before) * widen(d_after))
    db_, dk_ = dot(tl.trans(d_rb), r_, db_), dot(tl.trans(d_rk), r_, dk_)
    db_, dk_ = dot(tl.trans(d_ab), a_, db_), dot(tl.trans(d_ak), a_, dk_)

    # a_ carries the decay of the earlier steps only, so a token's own share is taken out again.
    own = widen(a_) * da_
    d_running = own + widen(r_) * dr_ - widen(b_) * db_ - widen(k_) * dk_
    return dr_, da_, dk_, db_, _add_sums_to_end(d_closing[None, :] - own, d_running, r_.dtype)


@triton.jit
def store_input_gradients(
    raw: tl.tuple,
    alpha: tl.tensor,
    shrink: tl.tensor,
    of_step: tl.tuple,
    radial: tl.tensor,
    d_bonus: tl.tensor,
    STORE: tl.constexpr,
    dx: tl.tuple,
    place: tl.tuple,
) -> tl.tuple:
    """Turn the gradients of r, -kk, the scaled k, b and the log-decay into those of the inputs.

    `radial` is kk . d_kk. Returns each token's share of the parameters' gradients, and k's
    gradient as `Squares` has it: through b, and whole.
    """
    dr, d_minus_kk, dk, db, d_log_decay = of_step
    step = halvings(raw)
    dw = d_log_decay * step * (step * (1 / (LOG2_E * MAX_HALVINGS)) - 1 / LOG2_E)
    STORE(dx.w, place, dw)
    k, r = widen(raw.k), widen(raw.r)
    k_k, k_a = raw.k_k.to(tl.float32), raw.k_a.to(tl.float32)
    kk, k_scale = unit_keys(raw, shrink), key_scale(alpha, k_a)
    pull = d_bonus * raw.r_k.to(tl.float32)
    STORE(dx.r, place, dr + pull * (k * k_scale))
    dk += pull * r
    da = (db * kk + dk * k * k_a) * (alpha - alpha * alpha)
    STORE(dx.a, place, da)
    d_raw_kk = (db * alpha - d_minus_kk - kk * radial) * shrink
    d_raw_k = d_raw_kk * k_k + dk * k_scale
    STORE(dx.k, place, d_raw_k)
    shares = dw, da, d_raw_kk * k, dk * k * (alpha - 1.0), d_bonus * r * (k * k_scale)
    return shares, (db * alpha * shrink * k_k, d_raw_k)


@triton.jit(do_not_specialize=["documents", "length", "H"])
def wkv7_key_gradient_kernel(
    x: tl.tuple,
    p: tl.tuple,
    states: tl.tensor,
    relay: tl.tuple,
    dx: tl.tuple,
    dp: tl.tuple,
    squares: tl.tuple,
    bounds: tl.tensor,
    documents: int,
    length: int,
    H: int,
    S: tl.tuple,
) -> None:
    cell = tl.program_id(0) // (S.N // S.KEYS)
    key = tl.program_id(0) % (S.N // S.KEYS) * S.KEYS
    start, count = chunk_span(cell // H, bounds, documents, length, S.C)
    if count == 0:
        return
    place, channel = start * H + cell % H, cell % H * S.N + key
    keys = locate(place * S.N + key, count, H * S.N, S.C, S.KEYS)
    values = locate(place * S.N, count, H * S.N, S.C, S.N)
    columns = locate(cell.to(tl.int64) * S.N * S.N + key, S.N, S.N, S.N, S.KEYS)

    u, du = load_values(relay.u, values), load_values(relay.du, values)
    v, dy = load_values(x.v, values).to(u.dtype), load_values(relay.dy, values).to(u.dtype)
    raw = load_raw(x, p, keys, channel)
    before, d_after = load_values(states, columns), load_values(relay.d_states, columns)
    shrink = load_per_token(relay.shrink + place, count, H, S.C)
    d_bonus = load_per_token(relay.d_bonus + place, count, H, S.C)

    # kk . d_kk over the whole head: a . da and b . db both equal u . du.
    radial = 2.0 * tl.sum(widen(u) * widen(du), 1)[:, None]
    step, total, alpha = gates(raw)
    decayed = operands(raw, step, total, alpha, shrink, u.dtype)
    loaded = x.r, x.w, x.k, x.a, x.v, relay.dy, relay.u, relay.du
    layout = bounds, documents, length, H
    prefetch_for_later_program(loaded, (states, relay.d_states), start, layout, S, S.N // S.KEYS)
    dr_, da_, dk_, db_, d_log_decay = _operand_gradients(decayed, (v, dy, u, du), before, d_after)

    # Loading these again, and inverting `undone`, keeps six tiles out of the registers above.
    # Without the barrier, Triton would reuse the first loads.
    tl.debug_barrier()
    raw = load_raw(x, p, keys, channel)
    undone = tl.exp2(total)
    kept = tl.rsqrt(undone) * tl.rsqrt(undone)
    plain = dr_ * kept, da_ * kept * tl.exp2(halvings(raw)), dk_ * undone, db_ * undone, d_log_decay
    shares, watched = store_input_gradients(
        raw, alpha, shrink, plain, radial, d_bonus, store_keys, dx, keys
    )
    if dp.w0 is not None:
        share = cell.to(tl.int64) * S.N + key + key_order(S.KEYS)
        for i in tl.static_range(5):
            tl.store(dp[i] + share, tl.sum(shares[i], 0))
    if key == 0:  # the first block of keys is sample enough
        record_squares(squares, cell, *watched)
