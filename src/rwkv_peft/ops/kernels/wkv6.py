"""Triton kernels of wkv6. docs/kernels.md derives them.

One kernel carries the state from chunk to chunk; the others then work on all chunks at once.
Within a chunk, two tokens meet at the level where they first share a block of 2, 4, 8... tokens,
and each is decayed to that block's middle. Every exponent is a sum of log-decays over a span of
tokens, taken as a product with a 0/1 matrix. None is positive and nothing is subtracted, so
neither the outputs nor the decay's gradient depend on how strong the decay is.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.documents import document_count
from rwkv_peft.ops.kernels.chunks import chunk_span, document_span, slot_count

_LOG2_E = tl.constexpr(math.log2(math.e))
_LOG2_LOG2_E = tl.constexpr(math.log2(math.log2(math.e)))
_LN_2 = tl.constexpr(math.log(2))
# Where `_span_table` keeps the spans that reach a chunk's ends.
_FROM_START, _TO_END = tl.constexpr(0), tl.constexpr(1)


class Inputs(NamedTuple):
    r: Tensor
    k: Tensor
    v: Tensor
    w: Tensor | None
    w_bias: Tensor
    u: Tensor


class Sizes(NamedTuple):
    """Compile-time sizes: heads, head size, tokens per chunk and its log, keys per tile."""

    H: tl.constexpr
    N: tl.constexpr
    C: tl.constexpr
    LEVELS: tl.constexpr
    KEYS: tl.constexpr


@cache
def _span_table(chunk: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """0/1 matrices whose row t marks the tokens whose decay applies to token t.

    First those from the chunk's start to t, then from t to its end, then for each level from 1
    those between t and the middle of its block. At level 0 tokens are neighbours and none does.
    """
    token = torch.arange(chunk, device="cpu")
    halves = [1 << level for level in range(1, chunk.bit_length() - 1)]
    edges = torch.stack([0 * token, 0 * token + chunk, *((token & -h) | h for h in halves)])
    low, high = torch.minimum(token + 1, edges), torch.maximum(token, edges)
    return ((low[..., None] <= token) & (token < high[..., None])).to(device, dtype)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(a, b, total, input_precision="tf32x3" if a.dtype == tl.float32 else None)


@triton.jit
def _tile(rows: tl.tensor, stride: tl.constexpr, columns: tl.tensor) -> tl.tensor:
    return rows[:, None] * stride + columns[None, :]


@triton.jit
def _load_span(spans: tl.tensor, index: int, C: tl.constexpr) -> tl.tensor:
    token = tl.arange(0, C)
    return tl.load(spans + index * C * C + _tile(token, C, token))


@triton.jit
def _decay(span: tl.tensor, g: tl.tensor) -> tl.tensor:
    return tl.exp2(_dot(span, g)).to(g.dtype)


@triton.jit
def _place(
    start: tl.tensor, count: tl.tensor, head: tl.tensor, column: tl.tensor, S: tl.tuple
) -> tl.tuple:
    """A [C, columns] tile of an activation: its int64 corner, its offsets and its mask."""
    token = tl.arange(0, S.C)
    return (start * S.H + head) * S.N, _tile(token, S.H * S.N, column), token[:, None] < count


@triton.jit
def _load(x: tl.tensor, place: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(x + place[0] + place[1], place[2], 0.0).to(dtype)


@triton.jit
def _store(x: tl.tensor, place: tl.tuple, value: tl.tensor) -> None:
    tl.store(x + place[0] + place[1], value, place[2])


@triton.jit
def _load_log_decay(
    x: tl.tuple, place: tl.tuple, channel: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """log2 of the decay, which is 0 beyond the document's end."""
    bias = tl.load(x.w_bias + channel).to(tl.float32) * _LOG2_E + _LOG2_LOG2_E
    raw = tl.where(place[2], bias[None, :], -float("inf"))
    if x.w is not None:
        raw += _load(x.w, place, tl.float32) * _LOG2_E
    # A decay of 2^-32768 is already zero; infinity would turn the spans' zeros into NaN.
    return (-tl.exp2(tl.minimum(raw, 15.0))).to(dtype)


@triton.jit(do_not_specialize=["length"])
def wkv6_state_kernel(
    x: tl.tuple,
    spans: tl.tensor,
    first: tl.tensor,
    states: tl.tensor,
    last: tl.tensor,
    bounds: tl.tensor,
    length: int,
    S: tl.tuple,
    BACKWARD: tl.constexpr,
) -> None:
    """Write the state that enters each chunk. Backward, x.v is dy and the state is a gradient."""
    dtype: tl.constexpr = spans.dtype.element_ty
    key = tl.program_id(0) % (S.N // S.KEYS) * S.KEYS + tl.arange(0, S.KEYS)
    program = tl.program_id(0) // (S.N // S.KEYS)
    head, value = program % S.H, tl.arange(0, S.N)
    start, tokens, slot = document_span(program // S.H, bounds, length, S.C)
    cell = _tile(value, S.N, key)
    if first is None:
        state = tl.zeros((S.N, S.KEYS), tl.float32)
    else:
        state = tl.load(first + program.to(tl.int64) * S.N * S.N + cell)
    span = _load_span(spans, _FROM_START if BACKWARD else _TO_END, S.C)
    chunks = tl.cdiv(tokens, S.C)
    for step in range(chunks):
        chunk = chunks - 1 - step if BACKWARD else step
        tl.store(states + ((slot + chunk) * S.H + head) * S.N * S.N + cell, state)
        keys = _place(start + chunk * S.C, tokens - chunk * S.C, head, key, S)
        values = _place(start + chunk * S.C, tokens - chunk * S.C, head, value, S)
        g = _load_log_decay(x, keys, head * S.N + key, dtype)
        written = _load(x.r if BACKWARD else x.k, keys, dtype) * _decay(span, g)
        kept = tl.exp2(_dot(tl.full((S.N, S.C), 1.0, dtype), g))
        state = _dot(tl.trans(_load(x.v, values, dtype)), written, state * kept)
    if last is not None:
        tl.store(last + program.to(tl.int64) * S.N * S.N + cell, state)


@triton.jit
def _scores(
    r: tl.tensor, k: tl.tensor, u: tl.tensor, g: tl.tensor, spans: tl.tensor, S: tl.tuple
) -> tl.tensor:
    """The weight of each token in each other's output, mirrored about the diagonal."""
    token = tl.arange(0, S.C)
    apart = token[:, None] ^ token[None, :]
    met = tl.where((token & 1)[:, None] != 0, r, k)
    scores = tl.where(apart == 0, _dot(r * u, tl.trans(k)), _dot(met, tl.trans(met)))
    for level in range(1, S.LEVELS):
        decay = _decay(_load_span(spans, level + 1, S.C), g)
        met = tl.where((token >> level & 1)[:, None] != 0, r * decay, k * decay)
        scores = tl.where(apart >= 1 << level, _dot(met, tl.trans(met)), scores)
    return scores


@triton.jit(do_not_specialize=["documents", "length"])
def wkv6_output_kernel(
    x: tl.tuple,
    spans: tl.tensor,
    states: tl.tensor,
    y: tl.tensor,
    bounds: tl.tensor,
    documents: int,
    length: int,
    S: tl.tuple,
    BACKWARD: tl.constexpr,
) -> None:
    """Write y. Backward, x.v is dy, the states are gradients and y is dv."""
    dtype: tl.constexpr = spans.dtype.element_ty
    program = tl.program_id(0)
    head, token, value = program % S.H, tl.arange(0, S.C), tl.arange(0, S.N)
    start, count = chunk_span(program // S.H, bounds, documents, length, S.C)
    if count == 0:
        return
    values = _place(start, count, head, value, S)
    v = _load(x.v, values, dtype)
    seen = token[:, None] <= token[None, :] if BACKWARD else token[:, None] >= token[None, :]
    total = tl.zeros((S.C, S.N), tl.float32)
    for block in range(0, S.N, S.KEYS):
        key = block + tl.arange(0, S.KEYS)
        keys = _place(start, count, head, key, S)
        r, k = _load(x.r, keys, dtype), _load(x.k, keys, dtype)
        state = tl.load(states + program.to(tl.int64) * S.N * S.N + _tile(value, S.N, key))
        g = _load_log_decay(x, keys, head * S.N + key, dtype)
        u = tl.load(x.u + head * S.N + key).to(dtype)[None, :]
        scores = tl.where(seen, _scores(r, k, u, g, spans, S), 0.0).to(dtype)
        decay = _decay(_load_span(spans, _TO_END if BACKWARD else _FROM_START, S.C), g)
        total = _dot((k if BACKWARD else r) * decay, tl.trans(state), _dot(scores, v, total))
    _store(y, values, total)


@triton.jit(do_not_specialize=["documents", "length"])
def wkv6_gradient_kernel(
    x: tl.tuple,
    dy_ptr: tl.tensor,
    spans: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    dx: tl.tuple,
    bounds: tl.tensor,
    documents: int,
    length: int,
    S: tl.tuple,
) -> None:
    """Write the gradients along the keys. dx.w_bias and dx.u take each slot's share, or are None."""
    dtype: tl.constexpr = spans.dtype.element_ty
    key = tl.program_id(0) % (S.N // S.KEYS) * S.KEYS + tl.arange(0, S.KEYS)
    program = tl.program_id(0) // (S.N // S.KEYS)
    head, token, value = program % S.H, tl.arange(0, S.C), tl.arange(0, S.N)
    start, count = chunk_span(program // S.H, bounds, documents, length, S.C)
    if count == 0:
        return
    keys, values = _place(start, count, head, key, S), _place(start, count, head, value, S)
    v, dy = _load(x.v, values, dtype), _load(dy_ptr, values, dtype)
    r, k = _load(x.r, keys, dtype), _load(x.k, keys, dtype)
    corner, cell = program.to(tl.int64) * S.N * S.N, _tile(value, S.N, key)
    state, d_state = tl.load(states + corner + cell), tl.load(d_states + corner + cell)
    g = _load_log_decay(x, keys, head * S.N + key, dtype)
    u = tl.load(x.u + head * S.N + key).to(dtype)[None, :]
    share = program.to(tl.int64) * S.N + key

    # Paths through the whole chunk, into it, and out of it.
    kept = tl.exp2(_dot(tl.full((S.C, S.C), 1.0, dtype), g))
    dg = kept * _dot(tl.full((S.C, S.N), 1.0, dtype), state * d_state)
    span = _load_span(spans, _FROM_START, S.C)
    dr = _dot(dy, state).to(dtype) * _decay(span, g)
    dg = _dot(tl.trans(span), dr * r, dg)
    span = _load_span(spans, _TO_END, S.C)
    dk = _dot(v, d_state).to(dtype) * _decay(span, g)
    dg = _dot(tl.trans(span), dk * k, dg)

    # Paths within it. d_scores is mirrored, so one product serves both r and k.
    apart = token[:, None] ^ token[None, :]
    d_scores = _dot(dy, tl.trans(v))
    d_bonus = tl.sum(tl.where(apart == 0, d_scores, 0.0), 1)[:, None].to(dtype)
    d_scores = tl.where(token[:, None] > token[None, :], d_scores, _dot(v, tl.trans(dy))).to(dtype)
    if dx.u is not None:
        tl.store(dx.u + share, tl.sum((d_bonus * r * k).to(tl.float32), 0))
    later = (token & 1)[:, None] != 0
    d_met = _dot(tl.where(apart == 1, d_scores, 0.0), tl.where(later, r, k)).to(dtype)
    dr += d_bonus * u * k + later.to(dtype) * d_met
    dk += d_bonus * u * r + (~later).to(dtype) * d_met
    for level in range(1, S.LEVELS):
        span = _load_span(spans, level + 1, S.C)
        decay = _decay(span, g)
        later = (token >> level & 1)[:, None] != 0
        met = tl.where(later, r * decay, k * decay)
        d_met = _dot(tl.where(apart >> level == 1, d_scores, 0.0), met).to(dtype)
        dg = _dot(tl.trans(span), d_met * met, dg)
        dr += later.to(dtype) * (d_met * decay)
        dk += (~later).to(dtype) * (d_met * decay)

    dw = (dg * _LN_2).to(dtype) * g
    _store(dx.r, keys, dr)
    _store(dx.k, keys, dk)
    if dx.w is not None:
        _store(dx.w, keys, dw)
    if dx.w_bias is not None:
        tl.store(dx.w_bias + share, tl.sum(dw.to(tl.float32), 0))


class _Launcher:
    """The launches for one shape."""

    def __init__(self, r: Tensor, bounds: Tensor | None) -> None:
        self.length, self.heads, self.size = r.shape[1:]
        exact = r.dtype == torch.float32
        self.chunk = 32 if exact else 64
        # fp16 is multiplied in bf16 too: states and scaled gradients outgrow its range.
        self.spans = _span_table(self.chunk, r.dtype if exact else torch.bfloat16, r.device)
        self.bounds = bounds
        self.slots, self.documents = slot_count(r, bounds, self.chunk), document_count(r, bounds)

    def _sizes(self, keys: int) -> Sizes:
        levels = self.chunk.bit_length() - 1
        return Sizes(*map(tl.constexpr, (self.heads, self.size, self.chunk, levels, keys)))

    def states(
        self, x: Inputs, first: Tensor | None, last: Tensor | None, backward: bool
    ) -> Tensor:
        states = self.spans.new_empty(self.slots, self.heads, self.size, self.size)
        keys = min(self.size, 32)
        wkv6_state_kernel[(self.documents * self.heads * self.size // keys,)](
            x,
            self.spans,
            first,
            states,
            last,
            self.bounds,
            self.length,
            self._sizes(keys),
            backward,
        )
        return states

    def output(self, x: Inputs, states: Tensor, backward: bool) -> Tensor:
        y = torch.empty_like(x.v)
        wkv6_output_kernel[(self.slots * self.heads,)](
            *(x, self.spans, states, y, self.bounds, self.documents, self.length),
            self._sizes(min(self.size, self.chunk)),
            backward,
            num_stages=1,
        )
        return y

    def gradients(self, x: Inputs, dy: Tensor, states: Tensor, d_states: Tensor, dx: Any) -> None:
        keys = min(self.size, self.chunk)
        wkv6_gradient_kernel[(self.slots * self.heads * self.size // keys,)](
            *(x, dy, self.spans, states, d_states, dx, self.bounds, self.documents, self.length),
            self._sizes(keys),
            num_stages=1,
        )

    def new_state(self) -> Tensor:
        shape = (self.documents, self.heads, self.size, self.size)
        return self.spans.new_empty(shape, dtype=torch.float32)


class Wkv6(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, first: Tensor | None, bounds: Tensor | None, *inputs: Any
    ) -> tuple[Tensor, Tensor]:
        x = Inputs(*inputs)
        launch = _Launcher(x.r, bounds)
        last = launch.new_state()
        states = launch.states(x, first, last, backward=False)
        ctx.set_materialize_grads(False)
        # States that are larger than an input are computed again.
        ctx.save_for_backward(first, bounds, states if launch.size <= launch.chunk else None, *x)
        return launch.output(x, states, backward=False), last

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, d_last: Tensor | None) -> tuple[Tensor | None, ...]:
        first, bounds, states, *inputs = ctx.saved_tensors
        x = Inputs(*inputs)
        launch = _Launcher(x.r, bounds)
        if states is None:
            states = launch.states(x, first, launch.new_state(), backward=False)
        dy = torch.zeros_like(x.v) if dy is None else dy.contiguous()
        d_last = None if d_last is None else d_last.contiguous()
        d_first = launch.new_state() if ctx.needs_input_grad[0] else None
        d_states = launch.states(x._replace(v=dy), d_last, d_first, backward=True)
        dv = launch.output(x._replace(v=dy), d_states, backward=True)
        dr, dk, dw = (None if y is None else torch.empty_like(y) for y in (x.r, x.k, x.w))
        shares = None
        if any(ctx.needs_input_grad[-2:]):
            shares = dy.new_zeros(2, launch.slots, *x.u.shape, dtype=torch.float32)
        dx = Inputs(dr, dk, dv, dw, *((None, None) if shares is None else shares))
        launch.gradients(x, dy, states, d_states, dx)
        return d_first, None, dr, dk, dv, dw, *((None, None) if shares is None else shares.sum(1))
