"""The layer norm of the residual stream, and the per-head norm that ends a time mix."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from rwkv_peft.ops.parameters import widened

LAYER_NORM_EPS = 1e-5
HEAD_NORM_EPS = 64e-5


class Affine(NamedTuple):
    """A norm's per-channel scale and offset."""

    weight: Tensor
    bias: Tensor

    def apply(self, standardised: Tensor) -> Tensor:
        """The norm's output, in at least fp32."""
        return torch.addcmul(self.bias, widened(standardised), self.weight)


def standardise(
    x: Tensor, branch: Tensor | None = None, *, fused: bool = False
) -> tuple[Tensor, Tensor]:
    """`x + branch` `[B, T, D]`, and the same with each token at zero mean and unit variance.

    The affine part of the layer norm is left to the consumer. That way one stored tensor serves
    the backward pass of both.
    """
    if fused:
        from rwkv_peft.ops.kernels.standardise import Standardise

        outputs: tuple[Tensor, Tensor] = Standardise.apply(x, branch)
        return outputs
    if branch is not None:
        x = x + branch
    return x, F.layer_norm(x, x.shape[-1:], eps=LAYER_NORM_EPS)


def layer_norm(x: Tensor, affine: Affine) -> Tensor:
    """A whole layer norm, in the dtype of `x`."""
    weight, bias = (parameter.to(x.dtype) for parameter in affine)
    return F.layer_norm(x, x.shape[-1:], weight, bias, LAYER_NORM_EPS)


def gated_head_norm(
    y: Tensor,
    affine: Affine,
    gate: Tensor | None,
    bonus: tuple[Tensor, Tensor] | None = None,
    *,
    fused: bool = False,
) -> Tensor:
    """Normalises each head of `y` `[B, T, H, N]` and gates it; returns `[B, T, H * N]`.

    Versions 5 and 6: `norm(y) * silu(gate)`. Version 7 passes `bonus`, a strength `[B, T, H]`
    and values like `y`: `(norm(y) + strength * values) * gate`.
    """
    if fused and gate is not None:
        from rwkv_peft.ops.kernels.head_norm import GatedHeadNorm

        out: Tensor = GatedHeadNorm.apply(*affine, y, gate, *(bonus or ()))
        return out
    out = affine.apply(F.layer_norm(widened(y), y.shape[-1:], eps=HEAD_NORM_EPS).flatten(2))
    if bonus is not None:
        out = out + (bonus[0][..., None] * bonus[1]).flatten(2)
    if gate is not None:
        out = out * (gate if bonus is not None else F.silu(gate))
    return out.to(y.dtype)
