"""RWKV-7's time mix: a matrix of state in each head, updated by a generalised delta rule."""

import torch
from torch import Tensor

from rwkv_peft.models.context import Context
from rwkv_peft.models.parts import TimeMix, project
from rwkv_peft.ops.gates import sigmoid_blend
from rwkv_peft.ops.norms import gated_head_norm
from rwkv_peft.ops.token_mix import Shifted
from rwkv_peft.ops.wkv7 import Wkv7Parameters, wkv7


class TimeMix7(TimeMix):
    w0: Tensor
    w1: Tensor
    w2: Tensor
    a0: Tensor
    a1: Tensor
    a2: Tensor
    v0: Tensor
    v1: Tensor
    v2: Tensor
    g1: Tensor
    g2: Tensor
    k_k: Tensor
    k_a: Tensor
    r_k: Tensor

    def forward(
        self, x: Shifted, state: Tensor | None, first_values: Tensor | None, context: Context
    ) -> tuple[Tensor, Tensor, Tensor]:
        for_r, for_w, for_k, for_v, for_a, for_g, for_share = self.mixed(x, "rwkvagv", context)
        r = self.receptance(for_r, context)
        w = project(torch.tanh(project(for_w, self.w1, context)), self.w2, context)
        k = self.key(for_k, context)
        a = project(project(for_a, self.a1, context), self.a2, context)
        gate = project(torch.sigmoid(project(for_g, self.g1, context)), self.g2, context)
        v = self.value(for_v, context)
        if first_values is None:
            first_values = v_for_bonus = v
        else:
            share = project(project(for_share, self.v1, context), self.v2, context)
            v, v_for_bonus, first_values = sigmoid_blend(
                v, first_values, share, self.v0, fused=context.fused
            )
        r, w, k, v, a = map(self.heads, (r, w, k, v, a))
        y, bonus, state = wkv7(
            r,
            w,
            k,
            v,
            a,
            Wkv7Parameters(*map(self.per_head, (self.w0, self.a0, self.k_k, self.k_a, self.r_k))),
            state=self.starting_state(state, context),
            bounds=context.bounds,
            backend=context.backend,
        )
        bonus_term = (bonus, self.heads(v_for_bonus))
        gated = gated_head_norm(y, self.ln_x.affine, gate, bonus_term, fused=context.fused)
        return self.output(gated, context), state, first_values
