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

from rwkv_peft.ops.kernels.products import dot, when_needed
from rwkv_peft.ops.kernels.wkv7_halves import (
    HALF,
    Decay,
    block_diagonal,
    by_row,
    diagonal_blocks,
    join_columns,
    regroup_columns,
    regroup_rows,
    split_columns,
    split_rows,
    spread_halves,
)
from rwkv_peft.ops.kernels.wkv7_tiles import (
    block_indices,
    block_triangles,
    filled_blocks,
    load_keys,
    load_parameter,
    magnitude,
    narrow,
    triangle,
    two_parts,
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
def inverse_norm(raw: tl.tuple) -> tl.tensor:
    """What gives k * k_k unit length, [C]. Like F.normalize, it leaves a zero key at zero."""
    kk = magnitude(raw.k) * raw.k_k.to(tl.float32)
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
        halves = dot(block_diagonal(filled_blocks(step, -0.5)), step)
        opening, closing = spread_halves(tl.exp2(halves))
        return Decay(opening, opening * closing, closing)
    else:
        # The running sum only grows, so its largest row is its last.
        either = tl.exp2(-tl.max(total, 0, keep_dims=True))
        return Decay(either, tl.full(either.shape, 1.0, tl.float32), either)


@triton.jit
def operands(
    raw: tl.tuple, sums: tl.tuple, alpha: tl.tensor, shrink: tl.tensor, units: tl.tuple
) -> tl.tuple:
    """r_, a_, k_ and b_ as `near`, in the given units of r, k and b. `shrink` is [C, 1]."""
    r_unit, k_unit, b_unit = units
    step, total = sums
    kk = unit_keys(raw, shrink)
    a_ = narrow(-kk * tl.exp2(step.to(tl.float32) - total), step.dtype)
    undone = tl.exp2(total)
    b_ = narrow(kk * alpha * undone * (1 / b_unit), step.dtype)
    k_ = narrow(widen(raw.k) * key_scale(alpha, raw.k_a, 1 / k_unit) * undone, step.dtype)
    return narrow(widen(raw.r) * tl.exp2(-tl.log2(r_unit) - total), step.dtype), a_, k_, b_


@triton.jit
def _whole(near: tl.tensor, decay: tl.tuple, READS: tl.constexpr) -> tl.tensor:
    far = narrow(widen(near) * decay.crossing, near.dtype)
    return by_row(near, far) if READS else by_row(far, near)


@triton.jit
def _products(rows: tl.tuple, by_key: tl.tensor) -> tl.tuple:
    by_key = when_needed(by_key)
    return [dot(z, by_key).to(z.dtype) for z in rows]


@triton.jit
def pair_up(near: tl.tuple, sums: tl.tuple, BACK: tl.constexpr) -> tl.tuple:
    """The chunk's `Decay`, its operands as `whole`, and the triangles of their products.

    Those are ((r_ b_^T, r_ k_^T), (a_ b_^T, a_ k_^T)), or going BACK, the transposes of the same:
    ((b_ r_^T, b_ a_^T), (k_ r_^T, k_ a_^T)).
    """
    r_, a_, k_, b_ = near
    rows, columns = ((b_, k_), (r_, a_)) if BACK else ((r_, a_), (b_, k_))
    if r_.shape[0] > HALF:
        by_key = [tl.trans(z) for z in regroup_rows(*columns)]
        inner = _products(rows, by_key[0 if BACK else 1])
        decay = decay_of(sums)
        whole = [_whole(near[i], decay, i < 2) for i in (0, 1, 2, 3)]
        outer = _products((whole[3], whole[2]) if BACK else whole[:2], by_key[1 if BACK else 0])
        early, late = (inner, outer) if BACK else (outer, inner)
        products = [regroup_columns(early[i], late[i]) for i in (0, 1)]
    else:
        decay, whole = decay_of(sums), near
        first, second = [_products(rows, tl.trans(z)) for z in columns]
        products = [(first[i], second[i]) for i in (0, 1)]
    flat = products[0] + products[1]
    return decay, whole, [triangle(flat[i], ("ge", "gt", "ge", "gt")[i] if BACK else ("le", "le", "lt", "lt")[i]) for i in (0, 1, 2, 3)]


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
def recall(weights: tl.tuple, given: tl.tensor, queries: tl.tuple, by_key: tl.tensor) -> tl.tuple:
    """What two sets of queries get from v or dy, and from the transposed state if there is one.

    Products that share a right operand stand together, which before Hopper halves the time that it
    occupies registers.
    """
    answers = [dot(z, given) for z in weights]
    if by_key is not None:
        by_key = when_needed(by_key)
        answers = [dot(queries[i], by_key, answers[i]) for i in (0, 1)]
    return answers


@triton.jit
def solve(inverse: tl.tensor, direct: tl.tensor) -> tl.tensor:
    """u = S a at each step, from what a_ recalls.

    Where a token repeats, the inverse takes differences of sums that grow along the chunk, so
    those need two parts.
    """
    if inverse.dtype == tl.float32:
        return dot(inverse, direct)
    else:
        high, low = two_parts(direct, inverse.dtype)
        return dot(inverse, low, dot(inverse, high)).to(inverse.dtype)


@triton.jit
def solve_back(transposed_inverse: tl.tensor, direct: tl.tensor, b_unit: tl.tensor) -> tl.tensor:
    """du, from what b_ recalls."""
    OPERAND: tl.constexpr = transposed_inverse.dtype
    return (dot(when_needed(transposed_inverse), direct.to(OPERAND)) * b_unit).to(OPERAND)


@triton.jit
def with_chunk(
    state: tl.tensor, by_token: tl.tensor, given_keys: tl.tensor, solved: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """state + v^T k_ + u^T b_, or going back, d_state + dy^T r_ + du^T a_. None is zero."""
    return dot(tl.trans(solved), keys, dot(when_needed(by_token), given_keys, state))
