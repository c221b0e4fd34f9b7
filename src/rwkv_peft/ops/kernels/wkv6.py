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
# Places in `_span_table`. Level l is at _LEVEL_0 + l, and level 0 needs no span.
_OWN, _FROM_START, _TO_END, _LEVEL_0 = (tl.constexpr(index) for index in (0, 1, 2, 2))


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
    """0/1 matrices [chunk, chunk] whose row t marks a span of tokens.

    First t alone. Then the tokens before t, those after t, and for each level from 1 those between
    t and the middle of its block. Loading them is quicker than building them from indices.
    """
    token = torch.arange(chunk, device="cpu")
    halves = [1 << level for level in range(1, chunk.bit_length() - 1)]
    edges = torch.stack([0 * token, 0 * token + chunk, *((token & -h) | h for h in halves)])
    low, high = torch.minimum(token + 1, edges), torch.maximum(token, edges)
    between = (low[..., None] <= token) & (token < high[..., None])
    return torch.cat(((token[:, None] == token)[None], between)).to(device, dtype)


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


@triton.jit
def _load_state(
    states: tl.tensor, index: tl.tensor, value: tl.tensor, key: tl.tensor, S: tl.tuple
) -> tl.tensor:
    return tl.load(states + index.to(tl.int64) * S.N * S.N + _tile(value, S.N, key))


@triton.jit
def _carry(
    x: tl.tuple,
    spans: tl.tensor,
    run: tl.tuple,
    bounds: tl.tensor,
    length: int,
    S: tl.tuple,
    BACKWARD: tl.constexpr,
) -> None:
    """Walk one document for a block of keys, and write the state that enters each chunk."""
    dtype: tl.constexpr = spans.dtype.element_ty
    key = tl.program_id(0) % (S.N // S.KEYS) * S.KEYS + tl.arange(0, S.KEYS)
    program = tl.program_id(0) // (S.N // S.KEYS)
    head, value = program % S.H, tl.arange(0, S.N)
    start, tokens, slot = document_span(program // S.H, bounds, length, S.C)
    cell = _tile(value, S.N, key)
    if run.first is None:
        state = tl.zeros((S.N, S.KEYS), tl.float32)
    else:
        state = _load_state(run.first, program, value, key, S)
    span = _load_span(spans, _FROM_START if BACKWARD else _TO_END, S.C)
    chunks = tl.cdiv(tokens, S.C)
    for step in range(chunks):
        chunk = chunks - 1 - step if BACKWARD else step
        tl.store(run.states + ((slot + chunk) * S.H + head) * S.N * S.N + cell, state)
        keys = _place(start + chunk * S.C, tokens - chunk * S.C, head, key, S)
        values = _place(start + chunk * S.C, tokens - chunk * S.C, head, value, S)
        g = _load_log_decay(x, keys, head * S.N + key, dtype)
        written = _load(x.r if BACKWARD else x.k, keys, dtype) * _decay(span, g)
        kept = tl.exp2(_dot(tl.full((S.N, S.C), 1.0, dtype), g))
        state = _dot(tl.trans(_load(run.v, values, dtype)), written, state * kept)
    if run.last is not None:
        tl.store(run.last + program.to(tl.int64) * S.N * S.N + cell, state)


@triton.jit(do_not_specialize=["length"])
def wkv6_state_kernel(
    x: tl.tuple,
    spans: tl.tensor,
    forward: tl.tuple,
    backward: tl.tuple,
    bounds: tl.tensor,
    length: int,
    S: tl.tuple,
    BOTH: tl.constexpr,
) -> None:
    """Carry the state forward and, beside it on a second row of programs, its gradient back."""
    if tl.program_id(1) == 0:
        _carry(x, spans, forward, bounds, length, S, False)
    elif BOTH:
        _carry(x, spans, backward, bounds, length, S, True)


@triton.jit
def _meet(r: tl.tensor, k: tl.tensor, decay: tl.tensor, level: int) -> tl.tuple:
    """r in the later half of each block and k in the earlier, decayed; and the factor of each."""
    later = (tl.arange(0, r.shape[0]) >> level & 1).to(r.dtype)[:, None]
    r_factor = decay * later
    k_factor = decay - r_factor
    return r * r_factor + k * k_factor, r_factor, k_factor


@triton.jit
def _scores(
    r: tl.tensor, k: tl.tensor, u: tl.tensor, g: tl.tensor, spans: tl.tensor, S: tl.tuple
) -> tl.tensor:
    """The weight of each token (column) in each output (row). Junk above the diagonal."""
    token = tl.arange(0, S.C)
    row, column = token[:, None], token[None, :]
    scores = tl.where(column < row, _dot(r, tl.trans(k)), _dot(r * u, tl.trans(k)))
    for level in tl.range(1, S.LEVELS, num_stages=3):
        met = _meet(r, k, _decay(_load_span(spans, _LEVEL_0 + level, S.C), g), level)[0]
        scores = tl.where(column < row >> level << level, _dot(met, tl.trans(met)), scores)
    return scores


@triton.jit(do_not_specialize=["documents", "length"])
def wkv6_output_kernel(
    x: tl.tuple,
    spans: tl.tensor,
    states: tl.tensor,
    saved_scores: tl.tensor,
    y: tl.tensor,
    bounds: tl.tensor,
    documents: int,
    length: int,
    S: tl.tuple,
) -> None:
    dtype: tl.constexpr = spans.dtype.element_ty
    program = tl.program_id(0)
    head, token, value = program % S.H, tl.arange(0, S.C), tl.arange(0, S.N)
    start, count = chunk_span(program // S.H, bounds, documents, length, S.C)
    if count == 0:
        return
    values = _place(start, count, head, value, S)
    v = _load(x.v, values, dtype)
    scores, total = tl.zeros((S.C, S.C), tl.float32), tl.zeros((S.C, S.N), tl.float32)
    for block in range(0, S.N, S.KEYS):
        key = block + tl.arange(0, S.KEYS)
        keys = _place(start, count, head, key, S)
        r, k = _load(x.r, keys, dtype), _load(x.k, keys, dtype)
        state = _load_state(states, program, value, key, S)
        g = _load_log_decay(x, keys, head * S.N + key, dtype)
        u = tl.load(x.u + head * S.N + key).to(dtype)[None, :]
        scores += _scores(r, k, u, g, spans, S)
        total = _dot(r * _decay(_load_span(spans, _FROM_START, S.C), g), tl.trans(state), total)
    causal = tl.where(token[None, :] <= token[:, None], scores, 0.0).to(dtype)
    tl.store(saved_scores + program.to(tl.int64) * S.C * S.C + _tile(token, S.C, token), causal)
    _store(y, values, _dot(causal, v, total))


@triton.jit
def _sum_tokens(x: tl.tensor) -> tl.tensor:
    """On tensor cores: tl.sum across the warps took a seventh of the gradient kernel's time."""
    return tl.max(_dot(tl.trans(x), tl.full((x.shape[0], 16), 1.0, x.dtype)), 1)


@triton.jit
def _value_gradient(
    x: tl.tuple, saved: tl.tuple, spans: tl.tensor, chunk: tl.tuple, value: tl.tensor, S: tl.tuple
) -> tl.tensor:
    dtype: tl.constexpr = spans.dtype.element_ty
    program, start, count = chunk
    head, token, key = program % S.H, tl.arange(0, S.C), tl.arange(0, S.N)
    keys = _place(start, count, head, key, S)
    scores = tl.load(saved.scores + program.to(tl.int64) * S.C * S.C + _tile(token, S.C, token))
    dy = _load(saved.dy, _place(start, count, head, value, S), dtype)
    d_state = _load_state(saved.d_states, program, value, key, S)
    k, g = _load(x.k, keys, dtype), _load_log_decay(x, keys, head * S.N + key, dtype)
    written = k * _decay(_load_span(spans, _TO_END, S.C), g)
    return _dot(written, tl.trans(d_state), _dot(tl.trans(scores), dy))


@triton.jit(do_not_specialize=["documents", "length"])
def wkv6_gradient_kernel(
    x: tl.tuple,
    spans: tl.tensor,
    saved: tl.tuple,
    dx: tl.tuple,
    bounds: tl.tensor,
    documents: int,
    length: int,
    S: tl.tuple,
) -> None:
    """Write a block of channels of every gradient. dx.w_bias and dx.u take each slot's share."""
    dtype: tl.constexpr = spans.dtype.element_ty
    key = tl.program_id(0) % (S.N // S.KEYS) * S.KEYS + tl.arange(0, S.KEYS)
    program = tl.program_id(0) // (S.N // S.KEYS)
    head, token, value = program % S.H, tl.arange(0, S.C), tl.arange(0, S.N)
    start, count = chunk_span(program // S.H, bounds, documents, length, S.C)
    if count == 0:
        return
    keys, values = _place(start, count, head, key, S), _place(start, count, head, value, S)
    v, dy = _load(x.v, values, dtype), _load(saved.dy, values, dtype)
    r, k = _load(x.r, keys, dtype), _load(x.k, keys, dtype)
    state = _load_state(saved.states, program, value, key, S)
    d_state = _load_state(saved.d_states, program, value, key, S)
    g = _load_log_decay(x, keys, head * S.N + key, dtype)
    u = tl.load(x.u + head * S.N + key).to(dtype)[None, :]
    _store(dx.v, keys, _value_gradient(x, saved, spans, (program, start, count), key, S))

    # Paths out of the chunk, into it, and through all of it.
    span = _load_span(spans, _TO_END, S.C)
    dk = _dot(v, d_state).to(dtype) * _decay(span, g)
    kept = tl.exp2(_dot(tl.full((S.C, S.C), 1.0, dtype), g))
    dg = kept * _dot(tl.full((S.C, S.N), 1.0, dtype), state * d_state)
    dg = _dot(tl.trans(span), dk * k, dg)
    span = _load_span(spans, _FROM_START, S.C)
    dr = _dot(dy, state).to(dtype) * _decay(span, g)
    dg = _dot(tl.trans(span), dr * r, dg)

    # Paths within it. d_scores is mirrored, so that one product serves both r and k.
    row, column = token[:, None], token[None, :]
    d_scores = tl.where(column < row, _dot(dy, tl.trans(v)), _dot(v, tl.trans(dy)))
    d_bonus = tl.sum(tl.where(column == row, d_scores, 0.0), 1)[:, None].to(dtype)
    d_scores = d_scores.to(dtype)
    share = program.to(tl.int64) * S.N + key
    if dx.u is not None:
        tl.store(dx.u + share, _sum_tokens(d_bonus * r * k))
    met, r_factor, k_factor = _meet(r, k, 1.0, 0)
    d_met = _dot(tl.where(column == row ^ 1, d_scores, 0.0), met).to(dtype)
    dr += d_bonus * u * k + r_factor * d_met
    dk += d_bonus * u * r + k_factor * d_met
    for level in tl.range(1, S.LEVELS, num_stages=2):
        span = _load_span(spans, _LEVEL_0 + level, S.C)
        met, r_part, k_part = _meet(r, k, _decay(span, g), level)
        siblings = column >> level == row >> level ^ 1
        d_met = _dot(tl.where(siblings, d_scores, 0.0), met).to(dtype)
        dg = _dot(tl.trans(span), d_met * met, dg)
        dr += r_part * d_met
        dk += k_part * d_met

    # The identity hands g over in dg's layout; Triton would otherwise compute it a second time.
    dw = (dg * _LN_2 * _dot(_load_span(spans, _OWN, S.C), g)).to(dtype)
    _store(dx.r, keys, dr)
    _store(dx.k, keys, dk)
    if dx.w is not None:
        _store(dx.w, keys, dw)
    if dx.w_bias is not None:
        tl.store(dx.w_bias + share, _sum_tokens(dw))


class Run(NamedTuple):
    """One direction of the state kernel: v or dy, and fp32 states at a document's two ends."""

    v: Tensor
    first: Tensor | None
    states: Tensor
    last: Tensor | None


class Saved(NamedTuple):
    dy: Tensor
    scores: Tensor
    states: Tensor
    d_states: Tensor


class _Launcher:
    """The launches for one shape."""

    def __init__(self, x: Inputs, bounds: Tensor | None) -> None:
        self.x, self.bounds = x, bounds
        self.length, self.heads, self.size = x.r.shape[1:]
        exact = x.r.dtype == torch.float32
        self.chunk = 32 if exact or self.size < 64 else 64
        # fp16 is multiplied in bf16 too: states and scaled gradients outgrow its range.
        self.spans = _span_table(self.chunk, x.r.dtype if exact else torch.bfloat16, x.r.device)
        self.slots = slot_count(x.r, bounds, self.chunk)
        self.documents = document_count(x.r, bounds)

    def _sizes(self, keys: int) -> Sizes:
        levels = self.chunk.bit_length() - 1
        return Sizes(*map(tl.constexpr, (self.heads, self.size, self.chunk, levels, keys)))

    def per_chunk(self, side: int) -> Tensor:
        return self.spans.new_empty(self.slots, self.heads, side, side)

    def per_document(self) -> Tensor:
        shape = (self.documents, self.heads, self.size, self.size)
        return self.spans.new_empty(shape, dtype=torch.float32)

    def states(self, forward: Run, backward: Run | None = None) -> None:
        keys = min(self.size, 32)
        grid = (self.documents * self.heads * self.size // keys, 2 if backward else 1)
        wkv6_state_kernel[grid](
            *(self.x, self.spans, forward, backward, self.bounds, self.length, self._sizes(keys)),
            BOTH=backward is not None,
        )

    def output(self, states: Tensor) -> tuple[Tensor, Tensor]:
        y, scores = torch.empty_like(self.x.v), self.per_chunk(self.chunk)
        wkv6_output_kernel[(self.slots * self.heads,)](
            *(self.x, self.spans, states, scores, y, self.bounds, self.documents, self.length),
            self._sizes(min(self.size, self.chunk)),
            num_stages=1,
        )
        return y, scores

    def gradients(self, saved: Saved, dx: Inputs) -> None:
        keys = min(self.size, self.chunk)
        wkv6_gradient_kernel[(self.slots * self.heads * self.size // keys,)](
            *(self.x, self.spans, saved, dx, self.bounds, self.documents, self.length),
            self._sizes(keys),
            num_stages=1,
        )


class Wkv6(torch.autograd.Function):
    """Saves the inputs and each chunk's scores, which take as much memory as r in heads of 64."""

    @staticmethod
    def forward(
        ctx: Any, first: Tensor | None, bounds: Tensor | None, *inputs: Any
    ) -> tuple[Tensor, Tensor]:
        x = Inputs(*inputs)
        launch = _Launcher(x, bounds)
        states, last = launch.per_chunk(launch.size), launch.per_document()
        launch.states(Run(x.v, first, states, last))
        y, scores = launch.output(states)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(first, bounds, scores, *x)
        return y, last

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, d_last: Tensor | None) -> tuple[Tensor | None, ...]:
        first, bounds, scores, *inputs = ctx.saved_tensors
        x = Inputs(*inputs)
        launch = _Launcher(x, bounds)
        dy = torch.zeros_like(x.v) if dy is None else dy.contiguous()
        d_last = None if d_last is None else d_last.contiguous()
        d_first = launch.per_document() if ctx.needs_input_grad[0] else None
        states, d_states = launch.per_chunk(launch.size), launch.per_chunk(launch.size)
        launch.states(Run(x.v, first, states, None), Run(dy, d_last, d_states, d_first))

        d_activations: Any = [None if y is None else torch.empty_like(y) for y in x[:4]]
        saved = Saved(dy, scores, states, d_states)
        if not any(ctx.needs_input_grad[-2:]):
            launch.gradients(saved, Inputs(*d_activations, None, None))
            return d_first, None, *d_activations, None, None
        shares = dy.new_zeros(2, launch.slots, *x.u.shape, dtype=torch.float32)
        launch.gradients(saved, Inputs(*d_activations, *shares))
        return d_first, None, *d_activations, *shares.sum(1)
