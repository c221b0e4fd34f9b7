"""The RWKV-7 gradients along the key axis: those of r, w, k, a and the parameters.

A program takes KEYS channels of one chunk. With all 64, the tiles do not fit in registers.
"""

import triton
import triton.language as tl

from rwkv_peft.ops.kernels.chunks import chunk_span
from rwkv_peft.ops.kernels.wkv7_chunk import (
    LOG2_E,
    MAX_HALVINGS,
    halvings,
    key_gates,
    load_raw,
    pairs,
)
from rwkv_peft.ops.kernels.wkv7_tiles import (
    dot,
    key_order,
    load_keys,
    load_parameter,
    load_values,
    locate,
    narrow,
    store_keys,
    triangle_of_ones,
    widen,
)


@triton.jit
def _add_sums_to_end(total, x, OPERAND: tl.constexpr):
    """Add the sum of x from each token on. Its terms nearly cancel, so bf16 takes two parts."""
    high = narrow(x, OPERAND)
    if tl.float32 == OPERAND:
        return dot(triangle_of_ones(high, "ge"), high, total)
    else:
        parts = tl.join(high, narrow(x - widen(high), OPERAND)).permute(0, 2, 1)
        wide = parts.reshape(x.shape[0], 2 * x.shape[1])
        return total + tl.sum(dot(triangle_of_ones(wide, "ge"), wide).reshape(parts.shape), 1)


@triton.jit
def _add_pair_gradients(d_pairs, x, y, dx, dy):
    """Backpropagate through x y^T."""
    return dot(d_pairs, y, dx), dot(tl.trans(d_pairs), x, dy)


@triton.jit
def _load_per_token(x, count, H, C: tl.constexpr):
    token = tl.arange(0, C)[:, None]
    return tl.load(x + token * H, token < count, 0.0)


@triton.jit
def _store_token_sum(sums, first, x):
    if sums is not None:
        tl.store(sums + first + key_order(x.shape[1]), tl.sum(x, 0))


@triton.jit(do_not_specialize=["documents", "length", "H"])
def wkv7_key_gradient_kernel(
    inputs, p, states, dy, d_bonus, relay, d_inputs, d_p, bounds, documents, length, H,
    N: tl.constexpr, C: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """d_p takes each chunk's share of the parameters' gradients, [slots, H, N]."""
    OPERAND: tl.constexpr = states.dtype.element_ty
    cell = tl.program_id(0) // (N // KEYS)
    key = tl.program_id(0) % (N // KEYS) * KEYS
    start, count = chunk_span(cell // H, bounds, documents, length, C)
    if count == 0:
        return
    place, channel, share = start * H + cell % H, cell % H * N + key, cell.to(tl.int64) * N + key
    keys = locate(place * N + key, count, H * N, C, KEYS)
    values = locate(place * N, count, H * N, C, N)
    columns = cell.to(tl.int64) * (N * N) + key
    state = tl.arange(0, N)[:, None] * N + tl.arange(0, KEYS)[None, :]

    w, k, a, r = load_raw(inputs, keys)
    shrink = _load_per_token(relay.shrink + place, count, H, C)
    v = load_values(inputs.v, values).to(OPERAND)
    d_out = load_values(dy, values).to(OPERAND)
    u, du = load_values(relay.u, values), load_values(relay.du, values)
    before, d_after = tl.load(states + columns + state), tl.load(relay.d_states + columns + state)

    step, total = halvings(w, p.w0 + channel)
    alpha, k_scale = key_gates(a, p, channel)
    kk = widen(k) * load_parameter(p.k_k + channel, KEYS) * shrink
    kept, undone = tl.exp2(-total), tl.exp2(total)
    r_ = narrow(widen(r) * kept, OPERAND)
    a_ = narrow(-kk * tl.exp2(step.to(tl.float32) - total), OPERAND)
    k_, b_ = narrow(widen(k) * k_scale * undone, OPERAND), narrow(kk * alpha * undone, OPERAND)

    after = dot(tl.trans(u), b_, dot(tl.trans(v), k_, widen(before)))
    d_closing = tl.sum(after * widen(d_after), 0)[None, :]
    dr_, db_ = _add_pair_gradients(
        pairs(d_out, u, "le"), r_, b_, dot(d_out, before), dot(u, d_after)
    )
    da_, db_ = _add_pair_gradients(pairs(du, u, "lt"), a_, b_, dot(du, before), db_)
    dr_, dk_ = _add_pair_gradients(pairs(d_out, v, "le"), r_, k_, dr_, dot(v, d_after))
    da_, dk_ = _add_pair_gradients(pairs(du, v, "lt"), a_, k_, da_, dk_)

    # d_total is the gradient of the running log-decay. It uses the rounded operands, so that the
    # terms which should cancel between tokens do.
    # a_ carries the decay of the earlier steps only, so a token's own share is taken out again.
    own = widen(a_) * da_
    d_total = own + widen(r_) * dr_ - widen(b_) * db_ - widen(k_) * dk_
    d_log_decay = _add_sums_to_end(d_closing - own, d_total, OPERAND)
    step = step.to(tl.float32)
    dw = d_log_decay * step * (step * (1 / (LOG2_E * MAX_HALVINGS)) - 1 / LOG2_E)
    store_keys(d_inputs.w, keys, dw)

    k, r = widen(load_keys(inputs.k, keys)), widen(load_keys(inputs.r, keys))
    radial = _load_per_token(relay.radial + place, count, H, C)
    d_bonuses = _load_per_token(d_bonus + place, count, H, C)
    k_k, k_a = load_parameter(p.k_k + channel, KEYS), load_parameter(p.k_a + channel, KEYS)
    pull = d_bonuses * load_parameter(p.r_k + channel, KEYS)
    kk, k_scale = k * k_k * shrink, alpha * k_a + (1.0 - k_a)
    root = tl.rsqrt(undone)
    kept = root * root
    store_keys(d_inputs.r, keys, dr_ * kept + pull * (k * k_scale))
    d_scaled, db = dk_ * undone + pull * r, db_ * undone
    da = (db * kk + d_scaled * k * k_a) * (alpha - alpha * alpha)
    store_keys(d_inputs.a, keys, da)
    d_unscaled_kk = (db * alpha - da_ * kept * tl.exp2(step) - kk * radial) * shrink
    store_keys(d_inputs.k, keys, d_unscaled_kk * k_k + d_scaled * k_scale)

    _store_token_sum(d_p.w0, share, dw)
    _store_token_sum(d_p.a0, share, da)
    _store_token_sum(d_p.k_k, share, d_unscaled_kk * k)
    _store_token_sum(d_p.k_a, share, d_scaled * k * (alpha - 1.0))
    _store_token_sum(d_p.r_k, share, d_bonuses * r * (k * k_scale))
