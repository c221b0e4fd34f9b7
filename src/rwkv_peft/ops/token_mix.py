"""The token shift: each token's input blended with the previous token's, several ways at once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rwkv_peft.ops.norms import Affine

# The released models' largest. Beyond it the kernels' tiles outgrow shared memory.
_MAX_FUSED_RANK = 64


class Shifted(NamedTuple):
    """The input of a half block: `h = affine(standardised)` `[B, T, D]`, and what precedes it.

    `first` `[B, T]` marks the tokens that start a row or a document. Before those comes `before`
    `[B, D]` (then only rows start), or zero. `remake` lets the kernels' outputs be made again in
    backward instead of stored.
    """

    standardised: Tensor
    affine: Affine
    first: Tensor
    before: Tensor | None = None
    remake: bool = False

    def last(self) -> Tensor:
        """`[B, D]`: the `before` of the tokens that follow these."""
        return self.affine.apply(self.standardised[:, -1])


def token_mix(x: Shifted, amounts: Sequence[Tensor], *, fused: bool = False) -> Sequence[Tensor]:
    """`h + (previous - h) * amount` `[B, T, D]` for each amount of D elements.

    Repeat an amount for each use of its output: the kernels write it once, and add the uses'
    gradients as they read them.
    """
    if fused:
        from rwkv_peft.ops.kernels.token_mix import fused_token_mix

        return fused_token_mix(x, amounts)
    h, step = _current_and_step(x)
    dtype = x.standardised.dtype
    mixed = {amount: torch.addcmul(h, step, amount).to(dtype) for amount in dict.fromkeys(amounts)}
    return [mixed[amount] for amount in amounts]


def dynamic_token_mix(
    x: Shifted,
    probe: Tensor,
    amounts: Sequence[Tensor],
    down: Tensor,
    up: Tensor,
    *,
    fused: bool = False,
) -> Sequence[Tensor]:
    """Version 6's `token_mix`, whose amounts depend on the token.

    With `z = tanh(mix(probe) @ down)` cut into one part for each amount, amount `c` grows by
    `z_c @ up[c]`. `down` is `[D, C * r]` and `up` is `[C, r, D]`.
    """
    if fused and up.size(1) <= _MAX_FUSED_RANK:
        from rwkv_peft.ops.kernels.dynamic_mix import fused_dynamic_token_mix

        return fused_dynamic_token_mix(x, probe, amounts, down, up)
    dtype = x.standardised.dtype
    h, step = _current_and_step(x)
    z = torch.tanh(torch.addcmul(h, step, probe).to(dtype) @ down.to(dtype))
    growth = torch.bmm(z.view(-1, *up.shape[:2]).transpose(0, 1), up.to(dtype))
    return [
        torch.addcmul(h, step, amount + extra.view(h.shape).to(h.dtype)).to(dtype)
        for amount, extra in zip(amounts, growth.unbind(), strict=True)
    ]


def _current_and_step(x: Shifted) -> tuple[Tensor, Tensor]:
    h = x.affine.apply(x.standardised)
    if x.before is None:
        previous = h.roll(1, dims=1).masked_fill(x.first[..., None], 0)
    elif h.shape[1] == 1:
        previous = x.before[:, None]
    else:
        previous = torch.cat([x.before[:, None], h[:, :-1]], dim=1)
    return h, previous - h
