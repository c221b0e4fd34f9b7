"""Kernels for `ops.gates`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.parameters import Gradients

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


def _launch(kernel: Any, first: Tensor, *others: object) -> None:
    width = first.size(-1)
    kernel[(first.numel() // width * triton.cdiv(width, _BLOCK.value),)](first, *others, width)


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


def square_(x: Tensor) -> Tensor:
    """`relu(x)^2` in place."""
    _launch(squared_relu_kernel, x, x)
    return x


def times_slope(d_out: Tensor, squares: Tensor) -> Tensor:
    """The gradient of what `squares` were made from."""
    d_x = torch.empty_like(squares)
    _launch(squared_relu_backward_kernel, squares, d_out, d_x)
    return d_x


class SquaredRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        _launch(squared_relu_kernel, x, out)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        return times_slope(d_out.contiguous(), *ctx.saved_tensors)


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
    d_outputs: tl.tuple,
    d_inputs: tl.tuple,
    WIDTH: tl.constexpr,
) -> None:
    """`d_inputs` belong to the values and the gates, and in a blend to the bases as well."""
    at, _, inside = _place(WIDTH)
    gradient, d_value = tl.load(d_outputs[0] + at, inside).to(tl.float32), 0.0
    opening, value = _opening_and_value(values, gates, bases, bias, WIDTH)
    if bias is not None:
        gradient += tl.load(d_outputs[1] + at, inside).to(tl.float32)
        d_value = tl.load(d_outputs[2] + at, inside).to(tl.float32)
        tl.store(d_inputs[2] + at, gradient * (1 - opening), inside)
    tl.store(d_inputs[0] + at, d_value + gradient * opening, inside)
    tl.store(d_inputs[1] + at, gradient * value * opening * (1 - opening), inside)


class SigmoidGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gate: Tensor, base: Tensor | None) -> Tensor:
        out = torch.empty_like(value)
        _launch(sigmoid_gate_kernel, value, gate, base, None, out)
        ctx.save_for_backward(value, gate)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        value, gate = ctx.saved_tensors
        d_inputs = (torch.empty_like(value), torch.empty_like(gate))
        d_outputs = (d_out.contiguous(),)
        _launch(sigmoid_gate_backward_kernel, value, gate, None, None, d_outputs, d_inputs)
        return *d_inputs, d_out if ctx.needs_input_grad[2] else None


class SigmoidBlend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, value: Tensor, gate: Tensor, base: Tensor, bias: Tensor
    ) -> tuple[Tensor, ...]:
        out = torch.empty_like(value)
        _launch(sigmoid_gate_kernel, value, gate, base, bias, out)
        ctx.save_for_backward(value, gate, base)
        ctx.bias = bias
        return out, out.detach(), value

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        value, gate, base = ctx.saved_tensors
        d_outputs = tuple(gradient.contiguous() for gradient in d_outputs)
        d_inputs = tuple(map(torch.empty_like, (value, gate, base)))
        _launch(sigmoid_gate_backward_kernel, value, gate, base, ctx.bias, d_outputs, d_inputs)
        d_bias = Gradients(ctx.bias)
        if d_bias.buffers:
            d_bias.buffers[0].add_(d_inputs[1].sum((0, 1), dtype=torch.float32))
        return *d_inputs, *d_bias.results
