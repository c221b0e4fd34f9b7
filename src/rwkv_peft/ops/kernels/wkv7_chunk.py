"""What the RWKV-7 kernels compute for one chunk of one head. Tiles are [token, channel].

With a = -kk and b = kk * alpha, a step is S = S diag(decay) + (S a) b^T + v k^T. A trailing
underscore marks an operand that carries the decay since the chunk's start: r_ and a_ are multiplied
by it, k_ and b_ are divided by it. 64 steps keep that factor within e^39, which fits bf16.
"""

import math

import triton
import triton.language as tl

from rwkv_peft.ops.kernels.wkv7_tiles import (
    dot,
    load_keys,
    load_parameter,
    narrow,
    triangle,
    triangle_of_ones,
    widen,
)
from rwkv_peft.ops.wkv7 import MAX_LOG_DECAY

LOG2_E = tl.constexpr(math.log2(math.e))
MAX_HALVINGS = tl.constexpr(MAX_LOG_DECAY * math.log2(math.e))


@triton.jit
def load_raw(inputs, tile):
    """w, k, a and r. Past the last token they leave the state as it is."""
    return (
        load_keys(inputs.w, tile, float("-inf")),
        load_keys(inputs.k, tile),
        load_keys(inputs.a, tile),
        load_keys(inputs.r, tile),
    )


@triton.jit
def _sigmoid(x, bias, SCALE: tl.constexpr):
    """SCALE * sigmoid(x + bias). A squared rsqrt is two instructions where a division is six."""
    odds = tl.exp2(widen(x) * -LOG2_E + load_parameter(bias, x.shape[1]) * -LOG2_E)
    root = tl.rsqrt(odds * (1 / SCALE) + 1 / SCALE)
    return root * root


@triton.jit
def halvings(w, w0):
    """-log2 of each step's decay, and its running sum."""
    step = _sigmoid(w, w0, MAX_HALVINGS)
    if w.dtype != tl.float32:
        step = narrow(step, tl.float16)
    return step, dot(triangle_of_ones(step, "le"), step)


@triton.jit
def key_gates(a, p, channel):
    """alpha, and the factor that it puts on k."""
    alpha = _sigmoid(a, p.a0 + channel, 1.0)
    k_a = load_parameter(p.k_a + channel, a.shape[1])
    return alpha, alpha * k_a + (1.0 - k_a)


@triton.jit
def operands(raw, p, head, OPERAND: tl.constexpr):
    """(r_, a_, k_, b_), the whole chunk's decay [1, N], the bonus [C], and 1 / |k * k_k| [C]."""
    w, k, a, r = raw
    N: tl.constexpr = k.shape[1]
    step, total = halvings(w, p.w0 + head * N)
    k = widen(k)
    kk = k * load_parameter(p.k_k + head * N, N)
    shrink = tl.rsqrt(tl.maximum(tl.sum(kk * kk, 1), 1e-24))
    kk *= shrink[:, None]
    a_ = narrow(-kk * tl.exp2(step.to(tl.float32) - total), OPERAND)
    alpha, k_scale = key_gates(a, p, head * N)
    k *= k_scale
    undone = tl.exp2(total)
    b_ = narrow(kk * alpha * undone, OPERAND)
    k_ = narrow(k * undone, OPERAND)
    r = widen(r)
    bonus = tl.sum(r * k * load_parameter(p.r_k + head * N, N), 1)
    r_ = narrow(r * tl.exp2(-total), OPERAND)
    return (r_, a_, k_, b_), tl.exp2(-tl.max(total, 0))[None, :], bonus, shrink


@triton.jit
def pairs(x, y, KEEP: tl.constexpr):
    """One triangle of x y^T, as an operand."""
    return triangle(dot(x, tl.trans(y)).to(x.dtype), KEEP)


@triton.jit
def invert(a_, b_):
    """(I - L)^-1, where L is a_ b_^T below the diagonal, by doubling the diagonal blocks.

    Every intermediate is a block of the answer, so nothing grows when keys repeat. Powers of L
    would reach 1e17.
    """
    token = tl.arange(0, a_.shape[0])
    i, j = token[:, None], token[None, :]
    links = dot(a_, tl.trans(b_))
    inverse = tl.where(i == j, 1.0, tl.where((i ^ 1 == j) & (j < i), links, 0.0))
    links = triangle(links.to(a_.dtype), "lt")
    for level in tl.static_range(1, 6):
        if 1 << level < a_.shape[0]:
            blocks = inverse.to(a_.dtype)
            corners = dot(dot(blocks, links).to(a_.dtype), blocks)
            inverse = tl.where((i >> level) ^ 1 == j >> level, corners, inverse)
    return inverse.to(a_.dtype)


@triton.jit
def reads(a_, k_, v, inverse, before):
    """u = S a at each step, [token, value], from the chunk's first state (None for zero)."""
    direct = dot(pairs(a_, k_, "lt"), v)
    if before is not None:
        direct = dot(a_, tl.trans(before), direct)
    return dot(inverse, direct.to(v.dtype)).to(v.dtype)


@triton.jit
def read_gradients(r_, b_, dy, inverse, d_after):
    """The whole gradient of u, from those of y and of the last state before its decay."""
    direct = dot(pairs(b_, r_, "ge"), dy)
    if d_after is not None:
        direct = dot(b_, tl.trans(d_after), direct)
    return dot(tl.trans(inverse), direct.to(dy.dtype)).to(dy.dtype)
