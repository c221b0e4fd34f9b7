"""Decide on the device whether a step is applied, how it is clipped, and the fp16 loss scale."""

from typing import NamedTuple

import torch
from torch import Tensor

from rwkv_peft.config.optimizer import OptimizerSettings

# The largest power of two for which the gradient of a single token's logits fits in fp16.
_FIRST_SCALE = 2.0**15
_STEPS_TO_DOUBLE = 1000


class Verdict(NamedTuple):
    """0-dim tensors. Multiplying the gradient by `grad_factor` unscales and clips it."""

    apply: Tensor
    grad_factor: Tensor
    grad_norm: Tensor
    finite: Tensor

    def controls(self, steps: Tensor, settings: OptimizerSettings) -> Tensor:
        """What `adamw_` takes. `steps` counts the updates, this one included."""
        steps = steps.clamp(min=1).double()
        first = 1 / (1 - settings.beta1**steps)
        second = torch.rsqrt(1 - settings.beta2**steps)
        return torch.stack([self.apply.double(), self.grad_factor.double(), first, second]).float()


class Totals(NamedTuple):
    """Of a whole step over all ranks, 0-dim. `loss` and the gradients carry the loss `scale`."""

    loss: Tensor
    counted: Tensor
    scale: Tensor

    def judge(self, scaled_norm: Tensor, grad_clip: float) -> Verdict:
        norm = scaled_norm / self.scale
        finite = norm.isfinite() & self.loss.isfinite()
        factor = 1 / self.scale
        if grad_clip > 0:
            factor = factor * (grad_clip / (norm + 1e-6)).clamp(max=1)
        # With nothing to learn from, momentum and decay must not move the weights either.
        return Verdict(finite & (self.counted > 0), factor, norm, finite)


class LossScale:
    """Halves when fp16 gradients overflow and doubles while they do not. 1 in other precisions."""

    def __init__(self, enabled: bool, device: torch.device) -> None:
        self._enabled = enabled
        self.state = torch.tensor([_FIRST_SCALE if enabled else 1.0, 0.0], device=device)
        self.value, self._good_steps = self.state

    def update(self, totals: Totals, verdict: Verdict) -> Tensor:
        """Returns whether the step only overflowed, so that a lower scale may be the cure."""
        if not self._enabled:
            return torch.zeros_like(verdict.finite)
        overflowed: Tensor = ~verdict.finite & totals.loss.isfinite() & (self.value > 1)
        self._good_steps.copy_((self._good_steps + verdict.apply) * verdict.finite)
        grow = self._good_steps >= _STEPS_TO_DOUBLE
        self._good_steps.mul_(~grow)
        self.value.mul_(torch.where(overflowed, 0.5, torch.where(grow, 2.0, 1.0)))
        return overflowed
