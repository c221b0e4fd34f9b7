"""Triton kernels of wkv4. Each thread walks one chunk of a few channels in registers.

Both directions take three launches: sum up each chunk alone, scan those sums along each document,
then walk every chunk again from the sums that enter it.

A sum is a tuple (a, b, p) that stands for a exp(p) and b exp(p). The gradients of the true a and b
decay just as they do, backwards in time, and are held the same way.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.documents import document_count
from rwkv_peft.ops.kernels.chunks import chunk_span, document_span, slot_count

CHUNK = 16
_CHANNELS = {"BLOCK": 256, "num_warps": 4}
_SCAN_CHANNELS = {"BLOCK": 64, "num_warps": 2}
_STAGES = tl.constexpr(4)
_EMPTY = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _empty(channel: tl.tensor) -> tl.tuple:
    zero = tl.zeros(channel.shape, tl.float32)
    return zero, zero, zero + _EMPTY


@triton.jit
def _load_sum(sums: tl.tensor, index: tl.tensor, channel: tl.tensor, D: tl.constexpr) -> tl.tuple:
    at = sums + index.to(tl.int64) * (3 * D) + channel
    inside = channel < D
    return tl.load(at, inside, 0.0), tl.load(at + D, inside, 1.0), tl.load(at + 2 * D, inside, 0.0)


@triton.jit
def _store_sum(
    sums: tl.tensor, index: tl.tensor, channel: tl.tensor, value: tl.tuple, D: tl.constexpr
) -> None:
    for part in tl.static_range(3):
        tl.store(sums + (index.to(tl.int64) * 3 + part) * D + channel, value[part], channel < D)


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """tl.exp spends three more instructions on subnormal results."""
    return tl.exp2(x * _LOG2_E)


@triton.jit
def _merge(earlier: tl.tuple, log_decay: tl.tensor, later: tl.tuple) -> tl.tuple:
    """exp(log_decay) * earlier + later."""
    top = tl.maximum(earlier[2] + log_decay, later[2])
    # Subtracting first keeps a slow decay that the sum above rounds away.
    old, new = _exp(earlier[2] - top + log_decay), _exp(later[2] - top)
    return old * earlier[0] + new * later[0], old * earlier[1] + new * later[1], top


@triton.jit
def _load_token(activations: tl.tuple, at: tl.tensor, inside: tl.tensor) -> tl.tuple:
    return [tl.load(x + at, inside, 0.0).to(tl.float32) for x in activations]


@triton.jit
def _locate(
    bounds: tl.tensor,
    documents: int,
    length: int,
    D: tl.constexpr,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """This program's slot, its channels, their offsets at its first token, and its length."""
    slot = tl.program_id(0) // triton.cdiv(D, BLOCK)
    channel = tl.program_id(0) % triton.cdiv(D, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    start, count = chunk_span(slot, bounds, documents, length, C)
    return slot, channel, start * D + channel, count


@triton.jit
def _load_parameters(parameters: tl.tuple, channel: tl.tensor, D: tl.constexpr) -> tl.tuple:
    """The log of the decay, and time_first."""
    time_decay = tl.load(parameters[0] + channel, channel < D, 0.0).to(tl.float32)
    return -tl.exp(time_decay), tl.load(parameters[1] + channel, channel < D, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["length"])
def wkv4_scan_kernel(
    alone: tl.tensor,
    entering: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    parameters: tl.tuple,
    bounds: tl.tensor,
    length: int,
    D: tl.constexpr,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """From the sum of each chunk alone, the sum that enters it."""
    document = tl.program_id(0) // triton.cdiv(D, BLOCK)
    channel = tl.program_id(0) % triton.cdiv(D, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    _, tokens, slot = document_span(document, bounds, length, C)
    log_decay, _first = _load_parameters(parameters, channel, D)
    state = _empty(channel) if first is None else _load_sum(first, document, channel, D)
    chunks = tl.cdiv(tokens, C)
    for step in tl.range(chunks, num_stages=8):
        chunk = chunks - 1 - step if BACKWARD else step
        own = _load_sum(alone, slot + chunk, channel, D)
        _store_sum(entering, slot + chunk, channel, state, D)
        state = _merge(state, tl.minimum(tokens - chunk * C, C) * log_decay, own)
    _store_sum(last, document, channel, state, D)


@triton.jit(do_not_specialize=["documents", "length"])
def wkv4_forward_kernel(
    activations: tl.tuple,
    parameters: tl.tuple,
    sums: tl.tensor,
    y: tl.tensor,
    bounds: tl.tensor,
    documents: int,
    length: int,
    D: tl.constexpr,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Without y, write the sum of each chunk alone. With it, start from the sums that enter."""
    slot, channel, at, count = _locate(bounds, documents, length, D, C, BLOCK)
    log_decay, first = _load_parameters(parameters, channel, D)
    state = _empty(channel) if y is None else _load_sum(sums, slot, channel, D)
    for t in tl.range(count, num_stages=_STAGES):
        k, v = _load_token(activations, at + t * D, channel < D)
        if y is not None:
            read = _merge(state, -first, (v, 1.0, k))
            tl.store(y + at + t * D, read[0] / read[1], channel < D)
        state = _merge(state, log_decay, (v, 1.0, k))
    if y is None:
        _store_sum(sums, slot, channel, state, D)


@triton.jit
def _read_back(state: tl.tuple, first: tl.tensor, token: tl.tuple) -> tl.tuple:
    """What one output sends back: to the state that it read, and directly to its own k and v."""
    k, v, dy = token
    a, b, top = _merge(state, -first, (v, 1.0, k))
    inverse = 1 / b
    y, da = a * inverse, dy * inverse
    dv = da * _exp(k - top)
    return (da, -da * y, -top - first), dv * (v - y), dv


@triton.jit(do_not_specialize=["documents", "length"])
def wkv4_send_back_kernel(
    activations: tl.tuple,
    parameters: tl.tuple,
    states: tl.tensor,
    alone: tl.tensor,
    bounds: tl.tensor,
    documents: int,
    length: int,
    D: tl.constexpr,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write what each chunk alone sends back to the state that enters it. Reads k, v and dy."""
    slot, channel, at, count = _locate(bounds, documents, length, D, C, BLOCK)
    log_decay, first = _load_parameters(parameters, channel, D)
    state, d_state = _load_sum(states, slot, channel, D), _empty(channel)
    for t in tl.range(count, num_stages=_STAGES):
        token = _load_token(activations, at + t * D, channel < D)
        d_state = _merge(_read_back(state, first, token)[0], t * log_decay, d_state)
        state = _merge(state, log_decay, (token[1], 1.0, token[0]))
    _store_sum(alone, slot, channel, d_state, D)


@triton.jit(do_not_specialize=["documents", "length"])
def wkv4_gradient_kernel(
    activations: tl.tuple,
    parameters: tl.tuple,
    states: tl.tensor,
    d_states: tl.tensor,
    gradients: tl.tuple,
    bounds: tl.tensor,
    documents: int,
    length: int,
    D: tl.constexpr,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write dk, dv and each slot's share [slots, 2, D] of the parameters' gradients.

    The walk is unrolled, so that the state before each token stays in registers for the way back.
    """
    slot, channel, at, count = _locate(bounds, documents, length, D, C, BLOCK)
    log_decay, first = _load_parameters(parameters, channel, D)
    state, d_state = _load_sum(states, slot, channel, D), _load_sum(d_states, slot, channel, D)
    walked: tl.tuple = ()
    for t in tl.static_range(C):
        token = _load_token(activations, at + t * D, channel < tl.where(t < count, D, 0))
        walked += ((state, token),)
        state = _merge(state, log_decay, (token[1], 1.0, token[0]))
    d_decay, d_first = _empty(channel)[:2]
    for t in tl.static_range(C - 1, -1, -1):
        if t < count:
            a, b, p = walked[t][0]
            k, v = walked[t][1][:2]
            da, db, dp = d_state
            sent, dk, dv = _read_back(walked[t][0], first, walked[t][1])
            d_first += dk
            d_decay += _exp(p + dp + log_decay) * (a * da + b * db)
            weight = _exp(k + dp)
            tl.store(gradients[0] + at + t * D, dk + weight * (da * v + db), channel < D)
            tl.store(gradients[1] + at + t * D, dv + weight * da, channel < D)
            d_state = _merge(d_state, log_decay, sent)
    share = gradients[2] + slot.to(tl.int64) * (2 * D) + channel
    tl.store(share, d_decay * log_decay, channel < D)
    tl.store(share + D, d_first, channel < D)


class _Launcher:
    """The launches for one shape."""

    def __init__(self, k: Tensor, parameters: tuple[Tensor, Tensor], bounds: Tensor | None) -> None:
        self.k, self.parameters, self.bounds = k, parameters, bounds
        self.slots, self.documents = slot_count(k, bounds, CHUNK), document_count(k, bounds)
        self.length, self.width = k.shape[1:]

    def buffer(self, *rows: int) -> Tensor:
        return self.k.new_empty(*rows, self.width, dtype=torch.float32)

    def each_chunk(self, kernel: Any, *tensors: Any) -> None:
        grid = (self.slots * triton.cdiv(self.width, _CHANNELS["BLOCK"]),)
        kernel[grid](
            *tensors, self.bounds, self.documents, self.length, self.width, CHUNK, **_CHANNELS
        )

    def scan(self, alone: Tensor, first: Tensor | None, *, backward: bool) -> tuple[Tensor, Tensor]:
        entering, last = torch.empty_like(alone), self.buffer(self.documents, 3)
        grid = (self.documents * triton.cdiv(self.width, _SCAN_CHANNELS["BLOCK"]),)
        wkv4_scan_kernel[grid](
            *(alone, entering, first, last, self.parameters, self.bounds, self.length),
            D=self.width,
            C=CHUNK,
            BACKWARD=backward,
            **_SCAN_CHANNELS,
        )
        return entering, last


class Wkv4(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        k: Tensor,
        v: Tensor,
        time_decay: Tensor,
        time_first: Tensor,
        first: Tensor | None,
        bounds: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        parameters = (time_decay, time_first)
        launch = _Launcher(k, parameters, bounds)
        alone, y = launch.buffer(launch.slots, 3), torch.empty_like(v)
        launch.each_chunk(wkv4_forward_kernel, (k, v), parameters, alone, None)
        states, last = launch.scan(alone, first, backward=False)
        launch.each_chunk(wkv4_forward_kernel, (k, v), parameters, states, y)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(k, v, time_decay, time_first, first, bounds, states, last)
        return y, last

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, d_last: Tensor | None) -> tuple[Tensor | None, ...]:
        k, v, time_decay, time_first, first, bounds, states, last = ctx.saved_tensors
        parameters = (time_decay, time_first)
        launch = _Launcher(k, parameters, bounds)
        inputs = (
            (k, v, torch.zeros_like(v) if dy is None else dy.contiguous()),
            parameters,
            states,
        )
        if d_last is not None:
            d_last = torch.cat((d_last[:, :2], -last[:, 2:]), dim=1)
        alone, shares = launch.buffer(launch.slots, 3), launch.buffer(launch.slots, 2)
        dk, dv = torch.empty_like(k), torch.empty_like(v)
        launch.each_chunk(wkv4_send_back_kernel, *inputs, alone)
        d_states, sent = launch.scan(alone, d_last, backward=True)
        launch.each_chunk(wkv4_gradient_kernel, *inputs, d_states, (dk, dv, shares))
        d_parameters = shares.sum(0).unbind() if any(ctx.needs_input_grad[2:4]) else (None, None)
        d_first = _first_gradient(first, sent) if ctx.needs_input_grad[4] else None
        return dk, dv, *d_parameters, d_first, None


def _first_gradient(first: Tensor, sent: Tensor) -> Tensor:
    """From the gradient of the true a and b to that of the (a, b, p) that held them."""
    d_sums = sent[:, :2] * torch.exp(sent[:, 2:] + first[:, 2:])
    return torch.cat((d_sums, (d_sums * first[:, :2]).sum(1, keepdim=True)), dim=1)
