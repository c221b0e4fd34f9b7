"""How operators read parameters and hand back their gradients.

What trains is stored in fp32. An optimizer may attach two things to such a parameter:
`working`, a copy in the compute dtype that it keeps fresh, and `grad_sink`, an fp32 buffer that
operators add gradients into. Both only save passes over memory; nothing requires them.
"""

import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    """`x` in at least fp32."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def in_dtype(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """The parameter's value in `dtype`, for use inside an autograd function."""
    if parameter.dtype == dtype:
        return parameter
    working: Tensor | None = getattr(parameter, "working", None)
    return working if working is not None and working.dtype == dtype else parameter.to(dtype)


class Gradient:
    """One parameter's gradient during a backward call: add into `buffer`, return `result`."""

    def __init__(self, parameter: Tensor) -> None:
        sink: Tensor | None = getattr(parameter, "grad_sink", None)
        self.result: Tensor | None = None
        if sink is None or not parameter.requires_grad:
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            sink = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
            self.result = sink if parameter.requires_grad else None
        self.buffer = sink


class Gradients:
    """The gradients of parameters that one kernel computes together, or not at all."""

    def __init__(self, *parameters: Tensor) -> None:
        wanted = any(parameter.requires_grad for parameter in parameters)
        gradients = [Gradient(parameter) for parameter in parameters] if wanted else []
        self.buffers = tuple(gradient.buffer for gradient in gradients) or None
        self.results = [gradient.result for gradient in gradients] or [None] * len(parameters)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, without rounding the product to the operands' dtype on the card."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.add_(left @ right)
