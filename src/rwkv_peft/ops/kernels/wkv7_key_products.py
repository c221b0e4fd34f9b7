"""The products behind RWKV-7's gradients along the key axis. docs/kernels.md derives them."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from rwkv_peft.ops.kernels.products import dot, held_back, multiplies_from_registers, when_needed
from rwkv_peft.ops.kernels.wkv7_halves import (
    HALF,
    across,
    diagonal_blocks,
    for_state,
    regroup_columns,
    regroup_rows,
)
from rwkv_peft.ops.kernels.wkv7_operands import decay_of
from rwkv_peft.ops.kernels.wkv7_tiles import two_parts, widen
from rwkv_peft.ops.kernels.wkv7_triangles import block_indices, filled_for, triangle


class Rescaling(NamedTuple):
    """What takes each tile from its stored unit to the `refitted` unit of u or du."""

    u: tl.tensor
    before: tl.tensor
    du: tl.tensor
    d_after: tl.tensor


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
    """The rows of both tiles in two groups that each share a middle."""
    return regroup_rows(x, y) if x.shape[0] > HALF else (x, y)


@triton.jit
def _add_pairs(
    totals: tl.tuple, weights: tl.tuple, rows: tl.tuple, decay: tl.tuple, READERS: tl.constexpr
) -> tl.tuple:
    """Add weights[i][j] @ rows[j] to totals[i], where j counts as `_by_half` does.

    `totals` come from the state, which has the decay of `whole`. Products that share a right
    operand stand together. Before Hopper that nearly halves the time.
    """
    FAR: tl.constexpr = 0 if READERS else 1
    totals = [dot(weights[i][FAR], rows[FAR], totals[i]) for i in (0, 1)]
    # Kept apart by tl.fma: ptxas serialises every product if half an accumulator is changed.
    own = [dot(z[1 - FAR], rows[1 - FAR]) for z in weights]
    return [tl.fma(totals[i], across(decay, READERS), own[i]) for i in (0, 1)]


@triton.jit
def _pair_gradients(values: tl.tuple, rescaling: tl.tuple) -> tl.tuple:
    """The gradients of `pair_up`'s triangles, as weights for `_add_pairs`, and kk . d_kk.

    The first weights are for r_ and a_, and the second, their transposes, for b_ and k_.
    """
    v, dy, u, du = values
    by_value = tl.trans(held_back(u))
    d_rb = triangle((dot(dy, by_value) * rescaling.u).to(u.dtype), "le")
    d_ab = dot(du, by_value) * (rescaling.u * rescaling.du)
    # Over the whole head, a . da and b . db both equal u . du.
    radial = 2.0 * _diagonal(d_ab)
    d_ab = triangle(d_ab.to(u.dtype), "lt")
    of_b = [tl.trans(z) for z in _by_half(d_rb, d_ab)]
    by_value = tl.trans(held_back(v))
    d_rk = triangle(dot(dy, by_value).to(u.dtype), "le")
    d_ak = triangle((dot(du, by_value) * rescaling.du).to(u.dtype), "lt")
    of_k = [tl.trans(z) for z in _by_half(d_rk, d_ak)]
    of_readers = (d_rb, d_rk), (d_ab, d_ak)
    if u.shape[0] > HALF:
        of_readers = regroup_columns(d_rb, d_rk), regroup_columns(d_ab, d_ak)
    return of_readers, (of_b, of_k), radial


@triton.jit
def operand_gradients(
    near: tl.tuple, sums: tl.tuple, values: tl.tuple, states: tl.tuple, rescaling: tl.tuple
) -> tl.tuple:
    """The gradients of r_, a_, k_, b_ and each step's log-decay, and kk . d_kk.

    The log-decay's uses the rounded operands, so that terms which should cancel between tokens do.
    """
    r_, a_, k_, b_ = near
    v, dy, u, du = values
    before, d_after = states
    readers, writers = _by_half(r_, a_), _by_half(b_, k_)
    of_readers, of_writers, radial = _pair_gradients(values, rescaling)
    decay = decay_of(sums)
    dr_ = dot(dy, before) * rescaling.before
    da_ = dot(du, before) * (rescaling.du * rescaling.before)
    dr_, da_ = _add_pairs((dr_, da_), of_readers, writers, decay, True)

    db_ = dot(u, d_after) * (rescaling.u * rescaling.d_after)
    dk_ = dot(v, d_after) * rescaling.d_after
    written = (widen(b_) * db_ + widen(k_) * dk_) * across(decay, False)
    crossing = for_state(decay, before.shape[0]).crossing * (rescaling.before * rescaling.d_after)
    d_closing = _sum_rows(written, widen(before) * widen(d_after) * crossing)
    of_writers = [(when_needed(z[0]), when_needed(z[1])) for z in of_writers]
    db_, dk_ = _add_pairs((db_, dk_), of_writers, readers, decay, False)

    # a_ carries the decay of the earlier steps only, so a token's own share is taken out again.
    own = widen(a_) * da_
    d_running = own + widen(r_) * dr_ - widen(b_) * db_ - widen(k_) * dk_
    d_log_decay = _add_sums_to_end(d_closing[None, :] - own, d_running, r_.dtype)
    return dr_, da_, dk_, db_, d_log_decay, radial
