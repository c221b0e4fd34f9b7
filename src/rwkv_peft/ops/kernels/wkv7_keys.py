"""The RWKV-7 gradients along the key axis: those of r, w, k, a and the parameters.

A program takes S.KEYS channels of one chunk. The tiles of more would not fit in registers.
"""

import triton
import triton.language as tl

from rwkv_peft.ops.kernels.chunks import chunk_span
from rwkv_peft.ops.kernels.prefetch import prefetch_for_later_program
from rwkv_peft.ops.kernels.wkv7_cancellation import record_squares
from rwkv_peft.ops.kernels.wkv7_key_products import Rescaling, operand_gradients
from rwkv_peft.ops.kernels.wkv7_operands import (
    LOG2_E,
    MAX_HALVINGS,
    halvings,
    key_scale,
    load_raw,
    operands,
    rate,
    running_sums,
    unit_keys,
)
from rwkv_peft.ops.kernels.wkv7_tiles import (
    columns,
    key_order,
    load_per_token,
    load_values,
    locate,
    scaled,
    store_keys,
    widen,
)
from rwkv_peft.ops.kernels.wkv7_units import load_units, peaks, refitted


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
    rescaling = Rescaling(
        stored.solved / units.solved,
        stored.state / units.solved,
        d_stored.solved / d_units.solved,
        d_stored.state / d_units.solved,
    )
    v, dy = scaled(v, 1 / units.given, u.dtype), scaled(dy, 1 / d_units.given, u.dtype)
    unit = units.solved * d_units.solved

    sums, alpha = running_sums(raw, u.dtype), rate(raw)
    near = operands(raw, sums, alpha, shrink, (d_units.keys, units.keys, 1.0))
    loaded = x.r, x.w, x.k, x.a, x.v, relay.dy, relay.u, relay.du
    layout = bounds, documents, length, H
    prefetch_for_later_program(loaded, matrices, start, layout, S, S.N // S.KEYS)
    dr_, da_, dk_, db_, d_log_decay, radial = operand_gradients(
        near, sums, (v, dy, u, du), states, rescaling
    )

    # Loading these again, and inverting `undone`, keeps six tiles out of the registers above.
    # Without the barrier, Triton would reuse the first loads.
    tl.debug_barrier()
    raw = load_raw(x, p, keys, channel)
    undone = tl.exp2(sums[1])
    kept = tl.rsqrt(undone) * tl.rsqrt(undone)
    plain = (
        dr_ * kept * (units.solved * d_units.given),
        da_ * kept * tl.exp2(halvings(raw)) * unit,
        dk_ * undone * (units.given * d_units.solved),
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
