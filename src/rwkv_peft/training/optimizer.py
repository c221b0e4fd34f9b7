"""AdamW on one device, or replicated over several (DDP)."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import torch
from torch import Tensor, nn

from rwkv_peft.methods.build import Tuned
from rwkv_peft.ops.adamw import squared_norm
from rwkv_peft.training.flat import Cohort, Layout
from rwkv_peft.training.guard import Totals, Verdict
from rwkv_peft.training.strategies import Placement

ALWAYS = "always"


class Updater(Protocol):
    """Owns the gradients and the optimizer's state. On several ranks, all ranks make each call."""

    module: nn.Module

    def backward(self, loss: Tensor) -> None:
        """Add to the step's gradient, which is the sum over calls and ranks."""

    def update(self, totals: Totals, lr: float, weight_decay: float) -> Verdict:
        """Apply the gradient if it is sound, and clear it."""

    def follow_selection(self) -> None:
        """Train exactly what has `requires_grad` from now on."""

    def trained(self) -> dict[str, Tensor]:
        """The most exact value of everything that ever trains."""

    def state_dict(self) -> dict[str, Tensor]:
        """Keys are "weight/NAME", "exp_avg/NAME", "exp_avg_sq/NAME" and "steps/COHORT"."""

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None: ...

    def evaluating(self) -> AbstractContextManager[object]:
        """Within it, the model can be called directly."""


class FlatAdamW:
    """An `Updater` over flat buffers. Ranks exchange one all-reduce of each buffer per step.

    Each of LISA's layers is a cohort. One that leaves the draw loses its moments, and its fp32
    weights wait on the host, so that updates too small for the model's dtype are not lost.
    """

    def __init__(
        self, module: nn.Module, tuned: Tuned, layout: Layout, placement: Placement
    ) -> None:
        self.module = module
        self._tuned = tuned
        self._layout = layout
        self._placement = placement
        self._cohorts: dict[str, Cohort] = {}
        self._parked: dict[str, Tensor] = {}
        self.follow_selection()
        if placement.world_size > 1:
            for cohort in self._cohorts.values():
                torch.distributed.broadcast(cohort.weight, src=0)
                cohort.refresh()

    def backward(self, loss: Tensor) -> None:
        self._placement.fabric.backward(loss)

    def update(self, totals: Totals, lr: float, weight_decay: float) -> Verdict:
        norm = torch.stack([squared_norm(grad) for grad in self._gradients()]).sum().sqrt()
        verdict = totals.judge(norm, self._layout.grouping.settings.grad_clip)
        for cohort in self._cohorts.values():
            cohort.update(verdict, lr, weight_decay, self._placement.hardware.backend)
        return verdict

    def _gradients(self) -> list[Tensor]:
        return [self._placement.add_up(cohort.grad) for cohort in self._cohorts.values()]

    def _is_flat(self, name: str) -> bool:
        return True

    def follow_selection(self) -> None:
        wanted: dict[str, dict[str, nn.Parameter]] = {}
        for name, parameter in self._tuned.model.named_parameters():
            if parameter.requires_grad and self._is_flat(name):
                key = ".".join(name.split(".")[:2]) if name in self._tuned.switched else ALWAYS
                wanted.setdefault(key, {})[name] = parameter
        for key in self._cohorts.keys() - wanted.keys():
            for name, parameter in self._cohorts.pop(key).parameters.items():
                self._park(name, parameter.detach())
        # A fixed order, whatever the history: the norm's sum must round the same after a resume.
        self._cohorts = {key: self._cohorts.get(key) or self._admit(wanted[key]) for key in wanted}

    def _park(self, name: str, master: Tensor) -> None:
        self._parked[name] = master.to("cpu", copy=True)
        parameter = self._tuned.model.get_parameter(name)
        parameter.grad = None
        vars(parameter).pop("grad_sink", None)
        vars(parameter).pop("working", None)
        parameter.data = master.to(parameter.device, self._layout.dtype, copy=True)

    def _admit(self, parameters: dict[str, nn.Parameter]) -> Cohort:
        cohort = Cohort(parameters, self._layout, self._placement.device)
        for name in parameters.keys() & self._parked.keys():
            parameters[name].detach().copy_(self._parked.pop(name))
        cohort.refresh()
        return cohort

    def trained(self) -> dict[str, Tensor]:
        return self._tuned.trained() | self._parked

    def _live_state(self) -> Iterator[tuple[str, Tensor]]:
        for key, cohort in self._cohorts.items():
            yield f"steps/{key}", cohort.steps
            for name, parameter in cohort.parameters.items():
                yield f"weight/{name}", parameter.detach()
            yield from cohort.state()

    def state_dict(self) -> dict[str, Tensor]:
        parked = {f"weight/{name}": master for name, master in self._parked.items()}
        return dict(self._live_state()) | parked

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for key, tensor in self._live_state():
            tensor.copy_(state[key])
        for cohort in self._cohorts.values():
            cohort.refresh()
        for name in self._tuned.switched:
            resting = not self._tuned.model.get_parameter(name).requires_grad
            if resting and f"weight/{name}" in state:
                self._park(name, state[f"weight/{name}"])

    def evaluating(self) -> AbstractContextManager[object]:
        return nullcontext()
