"""Turns a chunk of RWKV-7's inputs into operands for the tensor cores. Tiles are [token, channel].

With a = -kk and b = kk * alpha, a step is S = S diag(decay) + (S a) b^T + v k^T. A trailing
underscore marks an operand that carries the running decay: r_ and a_ are multiplied by it, k_ and
b_ are divided by it. wkv7_halves and wkv7_units keep them within the range of fp16.

`x` is the operator's inputs, `p` its parameters and `S` the compile-time sizes.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from rwkv_peft.ops.kernels.products import dot
from rwkv_peft.ops.kernels.wkv7_halves import HALF, Decay, block_diagonal, spread_halves
from rwkv_peft.ops.kernels.wkv7_tiles import load_keys, load_parameter, magnitude, narrow, widen
from rwkv_peft.ops.kernels.wkv7_triangles import block_triangles, filled_blocks
from rwkv_peft.ops.kernels.wkv7_units import forward_units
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
def measure(raw: tl.tuple, alpha: tl.tensor, v: tl.tensor, state: tl.tensor) -> tl.tuple:
    """The forward pass's `Units`. `state` is None for zero."""
    k = magnitude(raw.k) * key_scale(alpha, raw.k_a)
    return forward_units((magnitude(raw.r), k, magnitude(v), alpha), state)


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
