"""What the RWKV-7 kernels compute for one chunk of one head. Tiles are [token, channel].

With a = -kk and b = kk * alpha, a step is S = S diag(decay) + (S a) b^T + v k^T. A trailing
underscore marks an operand that carries the running decay: r_ and a_ are multiplied by it, k_ and
b_ are divided by it. wkv7_halves and wkv7_units keep all operands within the range of fp16.

`x` is the operator's inputs, `p` its parameters and `S` the compile-time sizes.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from rwkv_peft.ops.kernels.products import dot, held_back
from rwkv_peft.ops.kernels.wkv7_halves import (
    HALF,
    Decay,
    Decayed,
    block_diagonal,
    by_row,
    diagonal_blocks,
    join_columns,
    join_rows,
    row_parts,
    split_columns,
    split_rows,
    spread_halves,
)
from rwkv_peft.ops.kernels.wkv7_tiles import (
    block_indices,
    block_triangles,
    filled_blocks,
    joined_triangle,
    load_keys,
    load_parameter,
    narrow,
    widen,
)
from rwkv_peft.ops.wkv7 import MAX_LOG_DECAY

LOG2_E = tl.constexpr(math.log2(math.e))
MAX_HALVINGS = tl.constexpr(MAX_LOG_DECAY * math.log2(math.e))


class Raw(NamedTuple):
    """A chunk's [token, key] inputs and its [1, key] parameters, as they lie in memory."""

    w: tl.tensor
    k: tl.tensor
    a: tl.tensor
    r: tl.tensor
    w0: tl.tensor
    a0: tl.tensor
    k_k: tl.tensor
    k_a: tl.tensor
    r_k: tl.tensor


@triton.jit
def load_raw(x: tl.tuple, p: tl.tuple, tile: tl.tuple, channel: tl.tensor) -> tl.tuple:
    """Past the last token, the inputs are such as leave the state alone.

    Kernels start every load before they use any: a barrier between two costs a trip to memory.
    """
    KEYS: tl.constexpr = tile[3].shape[1]
    return Raw(
        load_keys(x.w, tile, float("-inf")),
        load_keys(x.k, tile),
        load_keys(x.a, tile),
        load_keys(x.r, tile),
        load_parameter(p.w0 + channel, KEYS),
        load_parameter(p.a0 + channel, KEYS),
        load_parameter(p.k_k + channel, KEYS),
        load_parameter(p.k_a + channel, KEYS),
        load_parameter(p.r_k + channel, KEYS),
    )


@triton.jit
def _sigmoid(x: tl.tensor, bias: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """SCALE * sigmoid(x + bias). A squared rsqrt is two instructions where a division is six."""
    odds = tl.exp2(widen(x) * -LOG2_E + bias.to(tl.float32) * -LOG2_E)
    root = tl.rsqrt(odds * (1 / SCALE) + 1 / SCALE)
    return root * root


@triton.jit
def key_scale(alpha: tl.tensor, k_a: tl.tensor, factor: tl.tensor = 1.0) -> tl.tensor:
    """What multiplies k, times `factor`."""
    slope = k_a.to(tl.float32) * factor
    return alpha * slope + (factor - slope)


@triton.jit
def key_sizes(raw: tl.tuple) -> tl.tensor:
    """|k|, for measuring. What is made from k itself would wait in registers for the operands."""
    return widen(tl.abs(raw.k))


@triton.jit
def inverse_norm(raw: tl.tuple) -> tl.tensor:
    """What gives k * k_k unit length, [C]. Like F.normalize, it leaves a zero key at zero."""
    kk = key_sizes(raw) * raw.k_k.to(tl.float32)
    return tl.rsqrt(tl.maximum(tl.sum(kk * kk, 1), 1e-24))


@triton.jit
def halvings(raw: tl.tuple) -> tl.tensor:
    """-log2 of each step's decay."""
    return _sigmoid(raw.w, raw.w0, MAX_HALVINGS)


@triton.jit
def rate(raw: tl.tuple) -> tl.tensor:
    """alpha: how much of what lies along kk a step erases."""
    return _sigmoid(raw.a, raw.a0, 1.0)


@triton.jit
def unit_keys(raw: tl.tuple, shrink: tl.tensor) -> tl.tensor:
    """kk, given `inverse_norm` as [C, 1]."""
    return widen(raw.k) * raw.k_k.to(tl.float32) * shrink


@triton.jit
def running_sums(raw: tl.tuple, OPERAND: tl.constexpr) -> tl.tuple:
    """`halvings` as an operand, and their running sum from the middle of each token's half."""
    step = narrow(halvings(raw), OPERAND)
    signs = block_triangles(filled_blocks(step, 1.0), "le") - filled_blocks(step, 0.5)
    return step, dot(block_diagonal(signs), step)


@triton.jit
def decay_of(sums: tl.tuple) -> tl.tuple:
    """From the results of `running_sums`."""
    step, total = sums
    if step.shape[0] > HALF:
        halves = dot(block_diagonal(filled_blocks(step, 0.5)), step)
        opening, closing = spread_halves(tl.exp2(-halves))
        return Decay(opening, opening * closing, closing)
    else:
        # The running sum only grows, so its largest row is its last.
        either = tl.exp2(-tl.max(total, 0, keep_dims=True))
        return Decay(either, tl.full(either.shape, 1.0, tl.float32), either)


@triton.jit
def operands(
    raw: tl.tuple,
    sums: tl.tuple,
    alpha: tl.tensor,
    shrink: tl.tensor,
    r_unit: tl.tensor,
    k_unit: tl.tensor,
) -> tl.tuple:
    """r_, a_, k_ and b_ as `near`. `shrink` is `inverse_norm` as [C, 1]."""
    step, total = sums
    kk = unit_keys(raw, shrink)
    a_ = narrow(-kk * tl.exp2(step.to(tl.float32) - total), step.dtype)
    undone = tl.exp2(total)
    b_ = narrow(kk * alpha * undone, step.dtype)
    k_ = narrow(widen(raw.k) * key_scale(alpha, raw.k_a, 1 / k_unit) * undone, step.dtype)
    return narrow(widen(raw.r) * (1 / r_unit) * tl.exp2(-total), step.dtype), a_, k_, b_


@triton.jit
def _all_forms(near: tl.tensor, decay: tl.tuple, READS: tl.constexpr) -> tl.tuple:
    by_key, whole = [tl.trans(z) for z in row_parts(near)], near
    if near.shape[0] > HALF:
        early, late = split_rows(near)
        far = narrow(widen(late if READS else early) * split_rows(decay.crossing)[0], near.dtype)
        whole = join_rows(early, far) if READS else join_rows(far, late)
    return Decayed(near, whole, by_key)


@triton.jit
def in_all_forms(near: tl.tuple, decay: tl.tuple) -> tl.tuple:
    """The results of `operands` as `Decayed`."""
    return [_all_forms(near[i], decay, i < 2) for i in (0, 1, 2, 3)]


@triton.jit
def pairs(x: tl.tuple, y: tl.tuple, KEEP: tl.constexpr) -> tl.tensor:
    """One triangle of x y^T as an operand: that in which no token reads a later one."""
    X_READS: tl.constexpr = KEEP == "lt" or KEEP == "le"
    if y.near.shape[0] > HALF:
        early = dot(x.whole if X_READS else x.near, y.by_key[0]).to(x.near.dtype)
        late = dot(x.near if X_READS else x.whole, y.by_key[1]).to(x.near.dtype)
        return joined_triangle(early, late, KEEP)
    else:
        return block_triangles(dot(x.near, y.by_key[0]).to(x.near.dtype), KEEP)


@triton.jit
def invert(links: tl.tensor) -> tl.tuple:
    """(I - L)^-1, and each row's sum of squares of L, which is a_ b_^T below the diagonal.

    The diagonal blocks are doubled. Every intermediate is a block of the answer, so nothing grows
    when keys repeat. Powers of L would reach 1e17.
    """
    C: tl.constexpr = links.shape[0]
    OPERAND: tl.constexpr = links.dtype
    overlap = tl.sum(widen(links) * widen(links), 1)
    i, j = block_indices(C)
    inside = diagonal_blocks(links)
    inverse = tl.where(i == j, 1.0, tl.where(i ^ 1 == j, widen(inside), 0.0))
    for level in tl.static_range(1, 5):
        if 1 << level < C:
            blocks = narrow(inverse, OPERAND)
            reached = narrow(dot(block_diagonal(blocks), inside), OPERAND)
            corners = dot(block_diagonal(reached), blocks)
            inverse = tl.where((i >> level) ^ 1 == j >> level, corners, inverse)
    inverse = narrow(inverse, OPERAND)
    if C > HALF:
        reached = dot(block_diagonal(inverse), split_columns(links)[0]).to(OPERAND)
        corner = dot(reached, split_rows(inverse)[0]).to(OPERAND)
        inverse = join_columns(by_row(inverse, corner), by_row(tl.zeros_like(inverse), inverse))
    return inverse, overlap


@triton.jit
def _recall(
    solved: tl.tuple,
    other: tl.tuple,
    keys: tl.tuple,
    values: tl.tensor,
    inverse: tl.tensor,
    state: tl.tensor,
    SOLVED: tl.constexpr,
    OTHER: tl.constexpr,
) -> tl.tuple:
    """What two sets of queries get from the state (None for zero) and from the chunk's values.

    The first answer is solved for. Products that share a right operand stand together, which
    before Hopper halves the time that it occupies registers.
    """
    solved_pairs, other_pairs = pairs(solved, keys, SOLVED), pairs(other, keys, OTHER)
    direct, answer = dot(solved_pairs, values), dot(other_pairs, values)
    if state is not None:
        by_key = state
        direct, answer = dot(solved.whole, by_key, direct), dot(other.whole, by_key, answer)
    return dot(inverse, direct.to(values.dtype)).to(values.dtype), answer


@triton.jit
def reads(
    r_: tl.tuple, a_: tl.tuple, k_: tl.tuple, v: tl.tensor, inverse: tl.tensor, before: tl.tensor
) -> tl.tuple:
    """u = S a at each step, and the part of y that does not come through u.

    `before` is the chunk's first state times its opening decay.
    """
    return _recall(a_, r_, k_, v, inverse, before, "lt", "le")


@triton.jit
def with_chunk(
    state: tl.tensor, given: tl.tensor, given_keys: tl.tuple, solved: tl.tensor, keys: tl.tuple
) -> tl.tensor:
    """state + v^T k_ + u^T b_, or going back, d_state + dy^T r_ + du^T a_. None is zero."""
    written = dot(given, given_keys.whole, state)
    return dot(tl.trans(solved), keys.whole, written)


@triton.jit
def read_gradients(
    r_: tl.tuple, k_: tl.tuple, b_: tl.tuple, dy: tl.tensor, inverse: tl.tensor, d_after: tl.tensor
) -> tl.tuple:
    """The mirror of `reads`: du, and the part of dv that does not come through du.

    d_after is the gradient of the chunk's last state times its closing decay.
    """
    return _recall(b_, k_, r_, dy, inverse, d_after, "ge", "ge")
