"""Rounding for export."""

import torch
from torch import Tensor

from rwkv_peft.errors import UserError


def rounded(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy in `dtype`, refusing values that another program would get as infinite."""
    result = tensor.to(dtype).contiguous()
    if all(extreme.isfinite() for extreme in result.aminmax()):
        return result
    if all(extreme.isfinite() for extreme in tensor.aminmax()):
        raise UserError(
            f"{name} has values too large for fp16. Use --dtype bf16 or fp32; Ai00 has neither."
        )
    raise UserError(f"The model has NaN or infinity in {name}. Use an earlier checkpoint.")
