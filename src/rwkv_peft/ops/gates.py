"""Pointwise activations and gates on `[B, T, D]` tensors."""

import torch
from torch import Tensor

from rwkv_peft.ops.parameters import widened


def squared_relu(x: Tensor, *, fused: bool = False) -> Tensor:
    """`relu(x)^2`."""
    if fused:
        from rwkv_peft.ops.kernels.gates import SquaredRelu

        out: Tensor = SquaredRelu.apply(x)
        return out
    positive = torch.relu(x)
    return positive * positive


def sigmoid_gate(
    value: Tensor, gate: Tensor, base: Tensor | None = None, *, fused: bool = False
) -> Tensor:
    """`base + value * sigmoid(gate)`."""
    if fused:
        from rwkv_peft.ops.kernels.gates import SigmoidGate

        out: Tensor = SigmoidGate.apply(value, gate, base)
        return out
    opening = torch.sigmoid(gate)
    return value * opening if base is None else torch.addcmul(base, value, opening)


def sigmoid_blend(
    base: Tensor, value: Tensor, gate: Tensor, bias: Tensor, *, fused: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """`base + (value - base) * sigmoid(gate + bias)` twice, then `value`. `bias` has D elements.

    Give each later use its own output: the kernel then adds their gradients as it reads them.
    """
    if fused:
        from rwkv_peft.ops.kernels.gates import SigmoidBlend

        outputs: tuple[Tensor, Tensor, Tensor] = SigmoidBlend.apply(value, gate, base, bias)
        return outputs
    out = torch.lerp(base, value, torch.sigmoid(widened(gate) + bias).to(base.dtype))
    return out, out, value
