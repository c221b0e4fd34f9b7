"""What the RWKV-7 kernels compute for one chunk of one head. Tiles are [token, channel].

With a = -kk and b = kk * alpha, a step is S = S diag(decay) + (S a) b^T + v k^T. A trailing
underscore marks an operand that carries the decay since the chunk's start: r_ and a_ are multiplied
by it, k_ and b_ are divided by it. 64 steps keep that factor within e^39, which fits bf16.

`x` is the operator's inputs, `p` its parameters and `S` the compile-time sizes.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from rwkv_peft.ops.kernels.products import dot, held_back
from rwkv_peft.ops.kernels.wkv7_tiles import (
    load_keys,
    load_parameter,
    narrow,
    triangle,
    triangle_of_ones,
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
def key_scale(alpha: tl.tensor, k_a: tl.tensor) -> tl.tensor:
    return alpha * k_a.to(tl.float32) + (1.0 - k_a.to(tl.float32))


@triton.jit
def inverse_norm(raw: tl.tuple) -> tl.tensor:
    """What gives k * k_k unit length, [C]. Like F.normalize, it leaves a zero key at zero."""
    kk = widen(raw.k) * raw.k_k.to(tl.float32)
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
def gates(raw: tl.tuple) -> tl.tuple:
    """`halvings` as an operand, their running sum, and alpha."""
    step = narrow(halvings(raw), tl.float32 if raw.w.dtype == tl.float32 else tl.float16)
    return step, dot(triangle_of_ones(step, "le"), step), rate(raw)


@triton.jit
def operands(
    raw: tl.tuple,
    step: tl.tensor,
    total: tl.tensor,
    alpha: tl.tensor,
    shrink: tl.tensor,
    OPERAND: tl.constexpr,
) -> tl.tuple:
    """r_, a_, k_ and b_, from the results of `gates` and of `inverse_norm` as [C, 1]."""
    kk = unit_keys(raw, shrink)
    a_ = narrow(-kk * tl.exp2(step.to(tl.float32) - total), OPERAND)
    undone = tl.exp2(total)
    b_ = narrow(kk * alpha * undone, OPERAND)
    k_ = narrow(widen(raw.k) * key_scale(alpha, raw.k_a) * undone, OPERAND)
    return narrow(widen(raw.r) * tl.exp2(-total), OPERAND), a_, k_, b_


@triton.jit
def chunk_decay(total: tl.tensor) -> tl.tensor:
    """[1, key]. The running sum only grows, so its largest row is its last."""
    return tl.exp2(-tl.max(total, 0))[None, :]


@triton.jit
def pairs(x: tl.tensor, y: tl.tensor, KEEP: tl.constexpr) -> tl.tensor:
    """One triangle of x y^T, as an operand."""
    return triangle(dot(x, tl.trans(y)).to(x.dtype), KEEP)


@triton.jit
def invert(a_: tl.tensor, b_: tl.tensor) -> tl.tuple:
    """(I - L)^-1, and each row's sum of squares of L, which is a_ b_^T below the diagonal.

    The diagonal blocks are doubled. Every intermediate is a block of the answer, so nothing grows
    when keys repeat. Powers of L would reach 1e17.
    """
    token = tl.arange(0, a_.shape[0])
    i, j = token[:, None], token[None, :]
    links = dot(a_, tl.trans(b_))
    inverse = tl.where(i == j, 1.0, tl.where((i ^ 1 == j) & (j < i), links, 0.0))
    links = triangle(links.to(a_.dtype), "lt", ALONE=True)
    overlap = tl.sum(widen(links) * widen(links), 1)
    for level in tl.static_range(1, 6):
        if 1 << level < a_.shape[0]:
            blocks = inverse.to(a_.dtype)
            corners = dot(dot(blocks, links).to(a_.dtype), blocks)
            inverse = tl.where((i >> level) ^ 1 == j >> level, corners, inverse)
    return inverse.to(a_.dtype), overlap


@triton.jit
def _recall(
    solved: tl.tensor,
    other: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    inverse: tl.tensor,
    state: tl.tensor,
    SOLVED: tl.constexpr,
    OTHER: tl.constexpr,
    TWO_PARTS: tl.constexpr,
) -> tl.tuple:
    """What two sets of queries get from the state (None for zero) and from the chunk's values.

    The first answer is solved for. Products that share a right operand stand together, which
    before Hopper halves the time that it occupies registers.
    """
    solved_pairs, other_pairs = pairs(solved, keys, SOLVED), pairs(other, keys, OTHER)
    direct, answer = dot(solved_pairs, values), dot(other_pairs, values)
    if state is not None:
        by_key = tl.trans(held_back(state))
        direct, answer = dot(solved, by_key, direct), dot(other, by_key, answer)
    if TWO_PARTS and values.dtype != tl.float32:
        high, low = two_parts(direct, values.dtype)
        return dot(inverse, low, dot(inverse, high)).to(values.dtype), answer
    else:
        return dot(inverse, direct.to(values.dtype)).to(values.dtype), answer


@triton.jit
def reads(
    r_: tl.tensor, a_: tl.tensor, k_: tl.tensor, v: tl.tensor, inverse: tl.tensor, before: tl.tensor
) -> tl.tuple:
    """u = S a at each step, and the part of y that does not come through u.

    Where a token repeats, the inverse takes differences of sums that grow along the chunk, so
    those need two bf16 parts.
    """
    return _recall(a_, r_, k_, v, inverse, before, "lt", "le", True)


@triton.jit
def with_chunk(
    state: tl.tensor, given: tl.tensor, given_keys: tl.tensor, solved: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """state + v^T k_ + u^T b_, or going back, d_state + dy^T r_ + du^T a_. None is zero."""
    return dot(tl.trans(solved), keys, dot(tl.trans(held_back(given)), given_keys, state))


@triton.jit
def read_gradients(
    r_: tl.tensor,
    k_: tl.tensor,
    b_: tl.tensor,
    dy: tl.tensor,
    inverse: tl.tensor,
    d_after: tl.tensor,
) -> tl.tuple:
    """The mirror of `reads`: du, and the part of dv that does not come through du.

    d_after is the gradient of the chunk's last state before its closing decay.
    """
    return _recall(b_, k_, r_, dy, tl.trans(held_back(inverse)), d_after, "ge", "ge", False)
