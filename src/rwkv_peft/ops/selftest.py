"""Runs each recurrence, forward and backward, to show that a backend works on this machine."""

import torch
from torch import Tensor

from rwkv_peft.ops.backend import Backend
from rwkv_peft.ops.wkv4 import wkv4
from rwkv_peft.ops.wkv6 import wkv6
from rwkv_peft.ops.wkv7 import Wkv7Parameters, wkv7

HEAD_SIZE = 64
# Well above bf16's rounding, and far below what a miscompiled kernel gives.
TOLERANCE = 3e-2

_HEADS, _TOKENS = 2, 70


def backend_error(
    backend: Backend, version: int, device: torch.device, dtype: torch.dtype
) -> float:
    """The largest relative RMS error of the output and the gradients, against the CPU in fp64."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(5, 1, _TOKENS, _HEADS, HEAD_SIZE, generator=generator).to(dtype)
    parameters = 0.5 * torch.randn(5, _HEADS, HEAD_SIZE, generator=generator)
    expected = _results("torch", version, inputs.double(), parameters.double())
    actual = _results(backend, version, inputs.to(device), parameters.to(device))
    errors = [
        (got.cpu().double() - wanted).norm() / wanted.norm()
        for got, wanted in zip(actual, expected, strict=True)
    ]
    return float(torch.stack(errors).max())


def _results(
    backend: Backend, version: int, inputs: Tensor, parameters: Tensor
) -> tuple[Tensor, Tensor]:
    """The output, and the gradient of its sum of squares for the stacked inputs."""
    inputs = inputs.detach().requires_grad_()
    r, w, k, v, a = inputs
    first, second = parameters[:2]
    if version == 4:
        y = wkv4(k.flatten(2), v.flatten(2), first.flatten(), second.flatten(), backend=backend)[0]
    elif version == 7:
        y = wkv7(r, w, k, v, a, Wkv7Parameters(*parameters), backend=backend)[0]
    else:
        y = wkv6(r, k, v, w if version == 6 else None, first, second, backend=backend)[0]
    (gradient,) = torch.autograd.grad(y, inputs, y.detach())
    return y.detach(), gradient
