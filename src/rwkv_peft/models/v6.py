"""RWKV-6's time mix: version 5's, with a token shift and a decay that depend on the token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rwkv_peft.models.context import Context
from rwkv_peft.models.parts import project
from rwkv_peft.models.v5 import TimeMix5
from rwkv_peft.ops.token_mix import Shifted, dynamic_token_mix


class TimeMix6(TimeMix5):
    time_maa_x: Tensor
    time_maa_w1: Tensor
    time_maa_w2: Tensor
    time_decay_w1: Tensor
    time_decay_w2: Tensor

    def inputs(self, x: Shifted, context: Context) -> tuple[Tensor | None, Sequence[Tensor]]:
        for_decay, *others = dynamic_token_mix(
            x,
            self.time_maa_x,
            self.mix_amounts("wkvrg"),
            self.time_maa_w1,
            self.time_maa_w2,
            fused=context.fused,
        )
        change = project(
            torch.tanh(project(for_decay, self.time_decay_w1, context)), self.time_decay_w2, context
        )
        return self.heads(change), others
