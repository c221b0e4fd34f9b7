"""Which rate and which decay each parameter trains with."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from rwkv_peft.config.optimizer import OptimizerSettings
from rwkv_peft.ops.adamw import AdamRates

_LOW_RANK = re.compile(r".*_w[12]|[wavg][12]|r_k")
_RATE_SCALES = {"time_decay": 2.0, "w0": 2.0, "time_first": 3.0}
_FAST_IN_STAGE_2 = ("time_mix", "time_maa", "time_decay", "time_faaaa", "time_first")


class Group(NamedTuple):
    lr_scale: float
    decays: bool


def is_vector(tensor: Tensor) -> bool:
    """Checkpoints store per-channel vectors as `[D]` or `[1, 1, D]`."""
    return tensor.ndim == 1 or (tensor.ndim == 3 and tensor.shape[:2] == (1, 1))


@dataclass(frozen=True)
class Grouping:
    """The optimizer's rules. `pile_stage` is --my_pile_stage."""

    settings: OptimizerSettings
    pile_stage: int = 0

    def group(self, name: str, parameter: Tensor) -> Group:
        leaf = name.rpartition(".")[2]
        if _LOW_RANK.fullmatch(leaf):
            return Group(1.0, decays=False)
        spared = is_vector(parameter) or leaf in ("time_decay", "time_faaaa")
        return Group(self._lr_scale(leaf), decays=not spared)

    def _lr_scale(self, leaf: str) -> float:
        if not self.settings.layerwise_lr:
            return 1.0
        if self.pile_stage == 2 and leaf.startswith(_FAST_IN_STAGE_2):
            return 5.0
        return _RATE_SCALES.get(leaf, 1.0)

    def rates(self, group: Group, lr: float, weight_decay: float) -> AdamRates:
        settings = self.settings
        decay = weight_decay if group.decays else 0.0
        return AdamRates(
            lr * group.lr_scale, decay, settings.beta1, settings.beta2, settings.adam_eps
        )

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """What trains, as `torch.optim` takes it. The key "group" holds each one's `Group`."""
        groups: dict[Group, list[nn.Parameter]] = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                groups.setdefault(self.group(name, parameter), []).append(parameter)
        return [{"params": params, "group": group} for group, params in groups.items()]
