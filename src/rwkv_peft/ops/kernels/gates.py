"""Kernels for `ops.gates`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.parameters import Gradient

_BLOCK = tl.constexpr(1024)


@triton.jit
def square_positive(x: tl.tensor) -> tl.tensor:
    positive = tl.maximum(x.to(tl.float32), 0, propagate_nan=tl.PropagateNan.ALL)
    return (positive * positive).to(x.dtype)


@triton.jit
def slope_at_square(square: tl.tensor) -> tl.tensor:
    """The derivative of `square_positive`, from its output: the input need not be kept."""
    return 2 * tl.sqrt(square.to(tl.float32))


@triton.jit
def _place(WIDTH: tl.constexpr) -> tl.tuple:
    """Offsets, columns and mask of this program's piece of a row. Pieces go in memory order."""
    pieces: tl.constexpr = (WIDTH + _BLOCK - 1) // _BLOCK
    columns = tl.program_id(0) % pieces * _BLOCK + tl.arange(0, _BLOCK)
    return (tl.program_id(0) // pieces).to(tl.int64) * WIDTH + columns, columns, columns < WIDTH


def _launch(kernel: Any, *tensors: Tensor | None) -> None:
    assert tensors[0] is not None
    *rows, width = tensors[0].shape
    kernel[(torch.Size(rows).numel() * triton.cdiv(width, _BLOCK.value),)](*tensors, width)


@triton.jit
def squared_relu_kernel(x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr) -> None:
    at, _, inside = _place(WIDTH)
    tl.store(out + at, square_positive(tl.load(x + at, inside)), inside)


@triton.jit
def squared_relu_backward_kernel(
    out: tl.tensor, d_out: tl.tensor, d_x: tl.tensor, WIDTH: tl.constexpr
) -> None:
    at, _, inside = _place(WIDTH)
    slope = slope_at_square(tl.load(out + at, inside, 0))
    tl.store(d_x + at, slope * tl.load(d_out + at, inside).to(tl.float32), inside)


class SquaredRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        _launch(squared_relu_kernel, x, out)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        (out,) = ctx.saved_tensors
        d_x = torch.empty_like(out)
        _launch(squared_relu_backward_kernel, out, d_out.contiguous(), d_x)
        return d_x


@triton.jit
def _opening_and_value(
    values: tl.tensor, gates: tl.tensor, bases: tl.tensor, bias: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """With a bias this is `sigmoid_blend`, where the value replaces a share of the base."""
    at, columns, inside = _place(WIDTH)
    value = tl.load(values + at, inside).to(tl.float32)
    gate = tl.load(gates + at, inside).to(tl.float32)
    if bias is not None:
        gate += tl.load(bias + columns, inside).to(tl.float32)
        value -= tl.load(bases + at, inside).to(tl.float32)
    return tl.sigmoid(gate), value


@triton.jit
def sigmoid_gate_kernel(
    values: tl.tensor,
    gates: tl.tensor,
    bases: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    at, _, inside = _place(WIDTH)
    opening, value = _opening_and_value(values, gates, bases, bias, WIDTH)
    result = opening * value
    if bases is not None:
        result += tl.load(bases + at, inside).to(tl.float32)
    tl.store(out + at, result, inside)


@triton.jit
def sigmoid_gate_backward_kernel(
    values: tl.tensor,
    gates: tl.tensor,
    bases: tl.tensor,
    bias: tl.tensor,
    d_out: tl.tensor,
    d_values: tl.tensor,
    d_gates: tl.tensor,
    d_bases: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    at, _, inside = _place(WIDTH)
    gradient = tl.load(d_out + at, inside).to(tl.float32)
    opening, value = _opening_and_value(values, gates, bases, bias, WIDTH)
    tl.store(d_values + at, gradient * opening, inside)
    tl.store(d_gates + at, gradient * value * opening * (1 - opening), inside)
    if bias is not None:
        tl.store(d_bases + at, gradient * (1 - opening), inside)


class SigmoidGate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, value: Tensor, gate: Tensor, base: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        out = torch.empty_like(value)
        _launch(sigmoid_gate_kernel, value, gate, base, bias, out)
        ctx.save_for_backward(value, gate, None if bias is None else base)
        ctx.bias = bias
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        value, gate, base = ctx.saved_tensors
        d_out, d_value, d_gate = d_out.contiguous(), torch.empty_like(value), torch.empty_like(gate)
        d_base = d_out if base is None else torch.empty_like(base)
        inputs = (value, gate, base, ctx.bias)
        _launch(sigmoid_gate_backward_kernel, *inputs, d_out, d_value, d_gate, d_base)
        d_bias = None
        if ctx.needs_input_grad[3]:
            gradient = Gradient(ctx.bias)
            gradient.buffer.add_(d_gate.sum((0, 1), dtype=torch.float32))
            d_bias = gradient.result
        return d_value, d_gate, d_base if ctx.needs_input_grad[2] else None, d_bias
