"""RWKV-5's time mix: a matrix of state in each head, with a constant decay."""

from collections.abc import Sequence

from torch import Tensor

from rwkv_peft.models.context import Context
from rwkv_peft.models.parts import TimeMix
from rwkv_peft.ops.norms import gated_head_norm
from rwkv_peft.ops.parameters import widened
from rwkv_peft.ops.token_mix import Shifted
from rwkv_peft.ops.wkv6 import wkv6


class TimeMix5(TimeMix):
    time_decay: Tensor
    time_faaaa: Tensor
    time_first: Tensor

    def forward(
        self, x: Shifted, state: Tensor | None, _: None, context: Context
    ) -> tuple[Tensor, Tensor, None]:
        decay_change, (for_key, for_value, for_receptance, *for_gate) = self.inputs(x, context)
        y, state = wkv6(
            self.heads(self.receptance(for_receptance, context)),
            self.heads(self.key(for_key, context)),
            self.heads(self.value(for_value, context)),
            decay_change,
            *self.decay_and_bonus(),
            state=self.starting_state(state, context),
            bounds=context.bounds,
            backend=context.backend,
        )
        gate = self.gate(*for_gate, context) if for_gate else None
        gated = gated_head_norm(y, self.ln_x.affine, gate, fused=context.fused)
        return self.output(gated, context), state, None

    def inputs(self, x: Shifted, context: Context) -> tuple[Tensor | None, Sequence[Tensor]]:
        """Each token's change to the raw decay, and the inputs of key, value, receptance, gate."""
        return None, self.mixed(x, "kvr" if self.shape.version == "5.0" else "kvrg", context)

    def decay_and_bonus(self) -> tuple[Tensor, Tensor]:
        """Both `[H, N]`. Before 5.2 each is one number for a head, and the bonus a logarithm."""
        if self.shape.version in ("5.0", "5.1"):
            decay, bonus = (
                per_head[:, None].repeat(1, self.shape.head_size)
                for per_head in (self.time_decay, widened(self.time_first).exp())
            )
            return decay, bonus
        return self.per_head(self.time_decay), self.time_faaaa
