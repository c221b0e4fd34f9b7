"""One block: a time mix, then a channel mix, each added to the residual stream."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rwkv_peft.models.context import Context
from rwkv_peft.models.meft import Lookup, MeftBranch
from rwkv_peft.models.parts import HalfBlock, Norm
from rwkv_peft.models.shape import ModelShape
from rwkv_peft.models.v4 import TimeMix4
from rwkv_peft.models.v5 import TimeMix5
from rwkv_peft.models.v6 import TimeMix6
from rwkv_peft.models.v7 import TimeMix7
from rwkv_peft.ops.dropout import dropped
from rwkv_peft.ops.gates import sigmoid_gate
from rwkv_peft.ops.norms import layer_norm, standardise
from rwkv_peft.ops.token_mix import Shifted

_TIME_MIXES = {4: TimeMix4, 5: TimeMix5, 6: TimeMix6, 7: TimeMix7}


class LayerState(NamedTuple):
    """What one block remembers, all in fp32: each half's last input `[B, D]`, and the wkv state."""

    att_shift: Tensor
    wkv: Tensor
    ffn_shift: Tensor


class ChannelMix(HalfBlock):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__(shape, shape.channel_mix_shapes())
        self.meft: MeftBranch | None = None

    def forward(
        self, x: Shifted, residual: Tensor, context: Context, lookup: Lookup | None = None
    ) -> Tensor:
        """The residual stream with this branch added."""
        gated = self.shape.major < 7
        for_key, *for_receptance = self.mixed(x, "kr" if gated else "k", context)
        if lookup is not None:
            lookup.search(for_key)
        neurons = self.key(for_key, context, activate=True)
        del for_key  # The next product is where a recomputed block's memory peaks.
        value: Tensor = self.value(neurons, context, activated=True)
        del neurons
        if lookup is not None:
            value = value + lookup.output().view_as(value)
        if not gated:
            return residual + value
        gate = self.receptance(*for_receptance, context)
        return sigmoid_gate(value, gate, residual, fused=context.fused)


class Block(nn.Module):
    def __init__(self, shape: ModelShape, layer: int, dtype: torch.dtype, dropout: float) -> None:
        super().__init__()
        self.layer, self.dtype, self.dropout = layer, dtype, dropout
        if layer == 0:
            self.ln0 = Norm(shape.n_embd)
        self.ln1, self.ln2 = Norm(shape.n_embd), Norm(shape.n_embd)
        self.att = _TIME_MIXES[shape.major](shape, layer)
        self.ffn = ChannelMix(shape)

    def forward(
        self,
        x: Tensor,
        first_values: Tensor | None,
        state: LayerState | None,
        context: Context,
        recompute: bool,
    ) -> tuple[Tensor, Tensor | None, LayerState | None]:
        """With `recompute`, only the inputs are kept, and backward runs the block again."""
        if self.layer == 0:
            x = self._dropped(layer_norm(x, self.ln0.affine).to(self.dtype), context, 0)
        if not recompute:
            return self._mix(x, first_values, state, context)
        outputs: tuple[Tensor, Tensor | None, LayerState | None] = checkpoint(
            self._mix,
            x,
            first_values,
            state,
            replace(context, remake=False, memos={}),
            use_reentrant=False,
            preserve_rng_state=False,
        )
        return outputs

    def _mix(
        self, x: Tensor, first_values: Tensor | None, state: LayerState | None, context: Context
    ) -> tuple[Tensor, Tensor | None, LayerState | None]:
        att_shift, wkv, ffn_shift = state or (None, None, None)
        lookup = None if self.ffn.meft is None else Lookup(self.ffn.meft, x, context.fused)
        x, standardised = standardise(x, fused=context.fused)
        for_att = Shifted(standardised, self.ln1.affine, context.first, att_shift, context.remake)
        branch, wkv, first_values = self.att(for_att, wkv, first_values, context)
        if self.dropout:
            x, branch = self._dropped(x + branch, context, 1), None
        x, standardised = standardise(x, branch, fused=context.fused)
        del branch
        # Making the channel mix's one or two inputs again would save too little for its cost.
        for_ffn = Shifted(standardised, self.ln2.affine, context.first, ffn_shift)
        x = self._dropped(self.ffn(for_ffn, x, context, lookup), context, 2)
        state = LayerState(for_att.last(), wkv, for_ffn.last()) if context.carry else None
        return x, first_values, state

    def _dropped(self, x: Tensor, context: Context, place: int) -> Tensor:
        # Linear layers take the salts from 0 upwards.
        return dropped(x, context.dropout(self.dropout, -1 - 3 * self.layer - place))
