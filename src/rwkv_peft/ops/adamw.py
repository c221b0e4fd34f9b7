"""AdamW in place on flat fp32 buffers, steered by scalars on the device so the host never waits."""

from typing import NamedTuple

import torch
from torch import Tensor

from rwkv_peft.ops.backend import Backend, fuses

# The torch path works in pieces, so that its temporaries stay small.
_CPU_PIECE = 2**20
_GPU_PIECE = 2**24


class AdamBuffers(NamedTuple):
    """Contiguous `[n]` tensors, fp32 except for `working`, a copy of the weights to keep fresh."""

    weight: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    working: Tensor | None = None


class AdamRates(NamedTuple):
    lr: float
    weight_decay: float
    beta1: float
    beta2: float
    eps: float


def squared_norm(grad: Tensor) -> Tensor:
    """Of a flat tensor, as a 0-dim tensor."""
    if grad.is_cuda:
        squared: Tensor = torch.linalg.vector_norm(grad).square()
        return squared
    # On CPU, vector_norm adds up in order and loses digits; sum does not.
    return torch.stack([piece.square().sum() for piece in grad.split(_CPU_PIECE)]).sum()


def adamw_(buffers: AdamBuffers, rates: AdamRates, controls: Tensor, backend: Backend) -> None:
    """Scale the gradient, update weights and moments, refresh `working` and zero the gradient.

    `controls` is fp32 `[4]`: 1 to update or 0 to skip, the gradient's factor, and the bias
    corrections 1 / (1 - beta1^t) and 1 / sqrt(1 - beta2^t). A skip only zeroes the gradient.
    """
    if fuses(backend):
        from rwkv_peft.ops.kernels.adamw import launch_adamw

        launch_adamw(*buffers, controls, rates)
        return
    piece = _GPU_PIECE if buffers.weight.is_cuda else _CPU_PIECE
    for parts in zip(*(tensor.split(piece) for tensor in buffers[:4]), strict=True):
        _update(AdamBuffers(*parts), rates, controls)
    if buffers.working is not None:
        buffers.working.copy_(buffers.weight)


def _update(buffers: AdamBuffers, rates: AdamRates, controls: Tensor) -> None:
    weight, grad, exp_avg, exp_avg_sq, _ = buffers
    apply, grad_factor, first, second = controls
    scaled = torch.where(apply > 0, grad * grad_factor, 0)
    grad.zero_()
    exp_avg.lerp_(scaled, apply * (1 - rates.beta1))
    exp_avg_sq.lerp_(scaled.square_(), apply * (1 - rates.beta2))
    denominator = exp_avg_sq.sqrt().mul_(second).add_(rates.eps)
    weight.mul_(1 - apply * (rates.lr * rates.weight_decay))
    weight.addcdiv_(exp_avg * (apply * first), denominator, value=-rates.lr)
