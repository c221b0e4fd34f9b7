"""RWKV-7 again, a token at a time in fp32, for the documents that wkv7_cancellation picks.

A program holds one head's state. Vectors along the keys are [COPIES, N], along the values [N, 1].

A CUDA graph cannot allocate for only those documents, so backward keeps few states: one for every
SPAN tokens, and within the span at hand one for every RUN. Inside a run it undoes the steps, which
magnifies fp32's rounding by at most e^(0.61 RUN).
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.kernels.chunks import document_span
from rwkv_peft.ops.kernels.prefetch import prefetch_rows
from rwkv_peft.ops.kernels.wkv7_keys import store_input_gradients
from rwkv_peft.ops.kernels.wkv7_operands import (
    Raw,
    halvings,
    inverse_norm,
    key_scale,
    rate,
    unit_keys,
)
from rwkv_peft.ops.kernels.wkv7_tiles import load_state, square, swap_keys

SPAN, RUN = tl.constexpr(128), tl.constexpr(16)


class Kept(NamedTuple):
    """What the gradients of a document are redone from, in fp32."""

    before_spans: Tensor  # [spans, H, value, key]
    after_runs: Tensor  # [programs, runs of a span, value, key]
    us: Tensor  # [programs, tokens of a span, value]


@triton.jit
def _keys(x: tl.tensor, place: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """[COPIES, N]. That many rows give every thread four keys, as it has of the state."""
    COPIES: tl.constexpr = min(N, max(512 // N, 8))
    return x + place * N + tl.arange(0, N)[None, :] + tl.zeros((COPIES, 1), tl.int32)


@triton.jit
def _store_keys(x: tl.tensor, place: tl.tensor, keys: tl.tensor) -> None:
    first_copy = tl.arange(0, keys.shape[0])[:, None] == 0
    tl.store(_keys(x, place, keys.shape[1]), keys, first_copy)


@triton.jit
def _for_each_value(keys: tl.tensor) -> tl.tensor:
    """[N, N] from [COPIES, N], moving nothing between threads."""
    COPIES: tl.constexpr = keys.shape[0]
    N: tl.constexpr = keys.shape[1]
    return keys.reshape(1, COPIES, N).broadcast_to(N // COPIES, COPIES, N).reshape(N, N)


@triton.jit
def _values(x: tl.tensor, place: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return x + place * N + tl.arange(0, N)[:, None]


@triton.jit
def _prefetch(
    tensors: tl.tuple, first: tl.tensor, tokens: tl.tensor, H: int, N: tl.constexpr
) -> None:
    """A span. Each step would otherwise wait for memory."""
    prefetch_rows(tensors, first * N, tokens, H * N, SPAN, N)


@triton.jit
def _load_token(x: tl.tuple, place: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """w, k, a, r and v. Loops load a token ahead, and use nothing of it until its turn."""
    return [tl.load(_keys(z, place, N)) for z in (x.w, x.k, x.a, x.r)], tl.load(
        _values(x.v, place, N)
    )


@triton.jit
def _load_going_back(
    x: tl.tuple,
    incoming: tl.tuple,
    us: tl.tensor,
    first: tl.tensor,
    t: tl.tensor,
    H: int,
    N: tl.constexpr,
) -> tl.tuple:
    """`_load_token` for token t, and its dy, u and d_bonus."""
    dy, d_bonus = incoming
    place = first + t * H
    values = tl.load(_values(dy, place, N)), tl.load(_values(us, t, N))
    return _load_token(x, place, N) + values + (tl.load(d_bonus + place),)


@triton.jit
def _prepare(token: tl.tuple, parameters: tl.tuple) -> tl.tuple:
    """The token as `Raw`, its alpha and `inverse_norm`, and the step's r, decay, k, kk and b."""
    w, k, a, r = [z.to(tl.float32) for z in token]
    raw = Raw(w, k, a, r, *parameters)
    alpha, shrink = rate(raw), inverse_norm(raw)[:, None]
    kk = unit_keys(raw, shrink)
    step = r, tl.exp2(-halvings(raw)), k * key_scale(alpha, raw.k_a), kk, kk * alpha
    return raw, alpha, shrink, [_for_each_value(z) for z in step]


@triton.jit
def _walk(
    x: tl.tuple,
    parameters: tl.tuple,
    state: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    H: int,
    y: tl.tensor = None,
    us: tl.tensor = None,
) -> tl.tensor:
    """The state after `tokens`, at least one, from the place `first`. Stores y or u if asked."""
    N: tl.constexpr = state.shape[0]
    ahead = _load_token(x, first, N)
    for t in tl.range(tokens, num_stages=1):
        keys, v = ahead
        ahead = _load_token(x, first + tl.minimum(t + 1, tokens - 1) * H, N)
        r, decay, k, kk, b = _prepare(keys, parameters)[3]
        v = v.to(tl.float32)
        u = -tl.sum(state * kk, 1, keep_dims=True)
        state = state * decay + u * b + v * k
        if y is not None:
            tl.store(_values(y, first + t * H, N), tl.sum(state * r, 1, keep_dims=True))
        if us is not None:
            tl.store(_values(us, t, N), u)
    return state


@triton.jit
def _walk_back(
    x: tl.tuple,
    parameters: tl.tuple,
    incoming: tl.tuple,
    dx: tl.tuple,
    state: tl.tensor,
    carried: tl.tuple,
    first: tl.tensor,
    tokens: tl.tensor,
    H: int,
    us: tl.tensor,
) -> tl.tuple:
    """Undo a run from its last `state`. `carried` is the gradient of the state and parameters."""
    N: tl.constexpr = state.shape[0]
    d_state, shares = carried
    ahead = _load_going_back(x, incoming, us, first, tokens - 1, H, N)
    for done in tl.range(tokens, num_stages=1):
        t = tokens - 1 - done
        place = first + t * H
        keys, v, dy, u, d_bonus = ahead
        ahead = _load_going_back(x, incoming, us, first, tl.maximum(t - 1, 0), H, N)
        raw, alpha, shrink, step = _prepare(keys, parameters)
        r, decay, k, kk, b = step
        v, dy = v.to(tl.float32), dy.to(tl.float32)
        read = state * dy
        state = (state - u * b - v * k) * _for_each_value(tl.exp2(halvings(raw)))
        d_state += dy * r
        du, dv = tl.sum(d_state * b, 1, keep_dims=True), tl.sum(d_state * k, 1, keep_dims=True)
        dr, da, dk, db, d_decay = [
            tl.sum(z.reshape(N // shrink.shape[0], shrink.shape[0], N), 0)
            for z in (read, state * du, d_state * v, d_state * u, d_state * state)
        ]
        left, right = tl.sum(tl.join(tl.join(dr, da), tl.join(dk, db)), 0, keep_dims=True).split()
        dr, da = left.split()
        dk, db = right.split()
        d_decay = tl.sum(d_decay, 0, keep_dims=True)
        d_state = d_state * decay - du * kk
        radial = tl.sum((db * alpha - da) * unit_keys(raw, shrink), 1, keep_dims=True)
        of_step = dr, da, dk, db, d_decay * tl.exp2(-halvings(raw))
        added, _ = store_input_gradients(
            raw, alpha, shrink, of_step, radial, d_bonus, _store_keys, dx, place
        )
        tl.store(_values(dx.v, place, N), dv)
        shares = [shares[i] + added[i] for i in (0, 1, 2, 3, 4)]
    return d_state, shares


@triton.jit
def _load_parameters(p: tl.tuple, head: tl.tensor, N: tl.constexpr) -> tl.tuple:
    return [tl.load(_keys(z, head, N)).to(tl.float32) for z in p]


@triton.jit(do_not_specialize=["documents", "length", "H"])
def wkv7_redo_output_kernel(
    x: tl.tuple,
    p: tl.tuple,
    redo: tl.tensor,
    ends: tl.tuple,
    y: tl.tensor,
    bounds: tl.tensor,
    documents: int,
    length: int,
    H: int,
    S: tl.tuple,
) -> None:
    """Overwrite y and the last state."""
    N: tl.constexpr = S.N
    program = tl.program_id(0)
    document, head = program // H, program % H
    if tl.load(redo + document):
        start, tokens, _ = document_span(document, bounds, length, SPAN)
        state = swap_keys(load_state(ends.source, program, N))
        parameters = _load_parameters(p, head, N)
        for t in range(0, tokens, SPAN):
            first, count = (start + t) * H + head, tl.minimum(tokens - t, SPAN)
            _prefetch(x, first, count, H, N)
            state = _walk(x, parameters, state, first, count, H, y=y)
        tl.store(square(ends.target, program, N), state)


@triton.jit(do_not_specialize=["documents", "length", "H"])
def wkv7_redo_gradient_kernel(
    x: tl.tuple,
    p: tl.tuple,
    redo: tl.tensor,
    ends: tl.tuple,
    first_states: tl.tensor,
    kept: tl.tuple,
    incoming: tl.tuple,
    dx: tl.tuple,
    dp: tl.tuple,
    bounds: tl.tensor,
    documents: int,
    length: int,
    H: int,
    S: tl.tuple,
) -> None:
    """Overwrite dx, dp and ends.target. A program takes one head of several documents in turn."""
    program = tl.program_id(0)
    head, at_once = program % H, tl.num_programs(0) // H
    for passed in range(0, documents - program // H, at_once):
        document = program // H + passed
        if tl.load(redo + document):
            start, tokens, slot = document_span(document, bounds, length, S.C)
            first, spans = start * H + head, tl.cdiv(tokens, SPAN)
            span_cell = document_span(document, bounds, length, SPAN)[2] * H + head
            parameters = _load_parameters(p, head, S.N)

            state = swap_keys(load_state(first_states, document * H + head, S.N))
            for span in range(spans):
                tl.store(square(kept.before_spans, span_cell + span * H, S.N), state)
                if span < spans - 1:
                    _prefetch((x.w, x.k, x.v, x.a), first + span * SPAN * H, SPAN, H, S.N)
                    state = _walk(x, parameters, state, first + span * SPAN * H, SPAN, H)

            d_state = swap_keys(load_state(ends.source, document * H + head, S.N))
            carried = d_state, (tl.zeros_like(parameters[0]),) * 5
            us = kept.us + program * SPAN * S.N
            for span in range(spans - 1, -1, -1):
                begin, count = first + span * SPAN * H, tl.minimum(tokens - span * SPAN, SPAN)
                runs, run_cell = tl.cdiv(count, RUN), program * (SPAN // RUN)
                _prefetch((x.r, x.w, x.k, x.v, x.a, incoming[0]), begin, count, H, S.N)
                tl.debug_barrier()
                state = tl.load(square(kept.before_spans, span_cell + span * H, S.N))
                for run in range(runs):
                    t = run * RUN
                    size = tl.minimum(count - t, RUN)
                    state = _walk(x, parameters, state, begin + t * H, size, H, us=us + t * S.N)
                    tl.store(square(kept.after_runs, run_cell + run, S.N), state)
                tl.debug_barrier()
                for run in range(runs - 1, -1, -1):
                    t = run * RUN
                    size = tl.minimum(count - t, RUN)
                    state = tl.load(square(kept.after_runs, run_cell + run, S.N))
                    carried = _walk_back(
                        x,
                        parameters,
                        incoming,
                        dx,
                        state,
                        carried,
                        begin + t * H,
                        size,
                        H,
                        us + t * S.N,
                    )

            d_state, shares = carried
            if ends.target is not None:
                tl.store(square(ends.target, document * H + head, S.N), d_state)
            if dp.w0 is not None:
                for chunk in range(tl.cdiv(tokens, S.C)):
                    for i in tl.static_range(5):
                        share = tl.where(chunk == 0, shares[i], 0.0)
                        _store_keys(dp[i], (slot + chunk) * H + head, share)
