"""RWKV-4's time mix: a decaying weighted average of values in each channel."""

from torch import Tensor

from rwkv_peft.models.context import Context
from rwkv_peft.models.parts import TimeMix
from rwkv_peft.ops.gates import sigmoid_gate
from rwkv_peft.ops.token_mix import Shifted
from rwkv_peft.ops.wkv4 import wkv4


class TimeMix4(TimeMix):
    time_decay: Tensor
    time_first: Tensor

    def forward(
        self, x: Shifted, state: Tensor | None, _: None, context: Context
    ) -> tuple[Tensor, Tensor, None]:
        for_key, for_value, for_receptance = self.mixed(x, "kvr", context)
        y, state = wkv4(
            self.key(for_key, context),
            self.value(for_value, context),
            self.time_decay,
            self.time_first,
            state=state,
            bounds=context.bounds,
            backend=context.backend,
        )
        gated = sigmoid_gate(y, self.receptance(for_receptance, context), fused=context.fused)
        return self.output(gated, context), state, None
