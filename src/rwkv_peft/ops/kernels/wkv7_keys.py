"""The RWKV-7 gradients along the key axis: those of r, w, k, a and the parameters.

A program takes S.KEYS channels of one chunk. With all 64, the tiles do not fit in registers.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from rwkv_peft.ops.kernels.chunks import chunk_span
from rwkv_peft.ops.kernels.prefetch import prefetch_for_later_program
from rwkv_peft.ops.kernels.products import dot, held_back, multiplies_from_registers, when_needed
from rwkv_peft.ops.kernels.wkv7_cancellation import record_squares
from rwkv_peft.ops.kernels.wkv7_chunk import (
    LOG2_E,
    MAX_HALVINGS,
    decay_of,
    halvings,
    key_scale,
    load_raw,
    operands,
    rate,
    running_sums,
    unit_keys,
)
from rwkv_peft.ops.kernels.wkv7_halves import HALF, across, diagonal_blocks, for_state, regroup_columns, regroup_rows
from rwkv_peft.ops.kernels.wkv7_tiles import (
    block_indices,
    columns,
    filled_for,
    key_order,
    load_per_token,
    load_values,
    locate,
    scaled,
    store_keys,
    triangle,
    two_parts,
    widen,
)
from rwkv_peft.ops.kernels.wkv7_units import load_units, peaks, refitted


@triton.jit
def _add_sums_to_end(total: tl.tensor, x: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """Add the sum of x from each token on. Its terms nearly cancel, so it takes two bf16 parts."""
    if tl.float32 == OPERAND or not is_cuda():
        return dot(triangle(filled_for(x, 1.0), "ge"), x, total)
    else:
        parts = tl.join(*two_parts(x, tl.bfloat16)).permute(0, 2, 1)
        wide = parts.reshape(x.shape[0], 2 * x.shape[1])
        sums = dot(triangle(filled_for(wide, 1.0), "ge"), wide)
        return total + tl.sum(sums.reshape(parts.shape), 1)


@triton.jit
def _sum_rows(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Of both tiles. One reduction is quicker, where there are the registers for it."""
    if x.shape[0] == y.shape[0] and not multiplies_from_registers():
        return tl.sum(x + y, 0)
    else:
        return tl.sum(x, 0) + tl.sum(y, 0)


@triton.jit
def _diagonal(x: tl.tensor) -> tl.tensor:
    """[C, 1]."""
    row, column = block_indices(x.shape[0])
    return tl.sum(tl.where(row == column, diagonal_blocks(x), 0.0), 1, keep_dims=True)


@triton.jit
def _by_half(x: tl.tensor, y: tl.tensor) -> tl.tuple:
    return regroup_rows(x, y) if x.shape[0] > HALF else (x, y)


@triton.jit
def _add_pairs(
    totals: tl.tuple, weights: tl.tuple, rows: tl.tuple, decay: tl.tuple, READERS: tl.constexpr
) -> tl.tuple:
    """Add weights[i][j] @ rows[j] to totals[i], where j is a half of the tokens if there are two.

    `totals` come from the state, which has the decay of `whole`. Products that share a right
    operand stand together. Before Hopper that nearly halves the time.
    """
    FAR: tl.constexpr = 0 if READERS else 1
    totals = [dot(weights[i][FAR], rows[FAR], totals[i]) for i in (0, 1)]
    # Apart, because ptxas serialises every product if half an accumulator is changed.
    own = [dot(z[1 - FAR], rows[1 - FAR]) for z in weights]
    return [tl.fma(totals[i], across(decay, READERS), own[i]) for i in (0, 1)]


@triton.jit
def _operand_gradients(
    decayed: tl.tuple, sums: tl.tuple, values: tl.tuple, states: tl.tuple, state_scales: tl.tuple
) -> tl.tuple:
    """The gradients of r_, a_, k_ and b_, and that of the log-decay of each step.

    The last uses the rounded operands, so that the terms which should cancel between tokens do.
    """
    r_, a_, k_, b_ = decayed
    v, dy, u, du = values
    before, d_after = states
    scale, d_scale = state_scales
    both = scale * d_scale
    of_readers, of_writers = _by_half(r_, a_), _by_half(b_, k_)
    by_value = tl.trans(held_back(u))
    d_rb = triangle((dot(dy, by_value) * scale).to(u.dtype), "le")
    d_ab = dot(du, by_value) * both
    # kk . d_kk over the whole head: a . da and b . db both equal u . du.
    radial = 2.0 * _diagonal(d_ab)
    d_ab = triangle(d_ab.to(u.dtype), "lt")
    of_b = [tl.trans(z) for z in _by_half(d_rb, d_ab)]
    by_value = tl.trans(held_back(v))
    d_rk = triangle(dot(dy, by_value).to(u.dtype), "le")
    d_ak = triangle((dot(du, by_value) * d_scale).to(u.dtype), "lt")
    of_k = [tl.trans(z) for z in _by_half(d_rk, d_ak)]
    decay = decay_of(sums)
    from_state = dot(dy, before) * scale, dot(du, before) * both
    weights = (d_rb, d_rk), (d_ab, d_ak)
    if u.shape[0] > HALF:
        weights = [regroup_columns(*z) for z in weights]
    dr_, da_ = _add_pairs(from_state, weights, of_writers, decay, True)

    db_, dk_ = dot(u, d_after) * both, dot(v, d_after) * d_scale
    written = (widen(b_) * db_ + widen(k_) * dk_) * across(decay, False)
    crossing = for_state(decay, before.shape[0]).crossing * both
    d_closing = _sum_rows(written, widen(before) * widen(d_after) * crossing)
    weights = [when_needed(z) for z in of_b], [when_needed(z) for z in of_k]
    db_, dk_ = _add_pairs((db_, dk_), weights, of_readers, decay, False)

    # a_ carries the decay of the earlier steps only, so a token's own share is taken out again.
    own = widen(a_) * da_
    d_running = own + widen(r_) * dr_ - widen(b_) * db_ - widen(k_) * dk_
    d_log_decay = _add_sums_to_end(d_closing[None, :] - own, d_running, r_.dtype)
    return dr_, da_, dk_, db_, d_log_decay, radial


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
    saved: tl.tuple,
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

    u, du = load_values(relay.u, values), load_values(relay.du, values)
    v, dy = load_values(x.v, values), load_values(relay.dy, values)
    raw = load_raw(x, p, keys, channel)
    matrices = saved.states, relay.d_states
    states = [tl.load(columns(z + key, cell, S.N, S.KEYS)) for z in matrices]
    shrink = load_per_token(saved.shrink + place, count, H, S.C)
    d_bonus = load_per_token(relay.d_bonus + place, count, H, S.C)
    stored, d_stored = load_units(saved.units, cell), load_units(relay.units, cell)

    largest_u, largest_du = peaks((u, du))
    units, d_units = refitted(stored, largest_u), refitted(d_stored, largest_du)
    scale, d_scale = stored.state / units.state, d_stored.state / d_units.state
    v, dy = scaled(v, 1 / units.given, u.dtype), scaled(dy, 1 / d_units.given, u.dtype)
    unit = units.state * d_units.state

    sums, alpha = running_sums(raw, u.dtype), rate(raw)
    decayed = operands(raw, sums, alpha, shrink, (d_units.keys, units.keys, 1.0))
    loaded = x.r, x.w, x.k, x.a, x.v, relay.dy, relay.u, relay.du
    layout = bounds, documents, length, H
    prefetch_for_later_program(loaded, matrices, start, layout, S, S.N // S.KEYS)
    dr_, da_, dk_, db_, d_log_decay, radial = _operand_gradients(
        decayed, sums, (v, dy, u, du), states, (scale, d_scale)
    )

    # Loading these again, and inverting `undone`, keeps six tiles out of the registers above.
    # Without the barrier, Triton would reuse the first loads.
    tl.debug_barrier()
    raw = load_raw(x, p, keys, channel)
    undone = tl.exp2(sums[1])
    kept = tl.rsqrt(undone) * tl.rsqrt(undone)
    plain = (
        dr_ * kept * (units.state * d_units.given),
        da_ * kept * tl.exp2(halvings(raw)) * unit,
        dk_ * undone * (units.given * d_units.state),
        db_ * undone * unit,
        d_log_decay * unit,
    )
    shares, watched = store_input_gradients(
        raw, alpha, shrink, plain, radial * unit, d_bonus, store_keys, dx, keys
    )
    if dp.w0 is not None:
        share = cell.to(tl.int64) * S.N + key + key_order(S.KEYS)
        for i in tl.static_range(5):
            tl.store(dp[i] + share, tl.sum(shares[i], 0))
    if key == 0:  # the first block of keys is sample enough
        record_squares(squares, cell, *watched)
