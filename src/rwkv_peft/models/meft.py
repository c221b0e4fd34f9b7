"""MEFT's branch beside a channel mix: `relu(x K^T)^2 V` over each token's own best neurons."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rwkv_peft.models.parts import placeholder
from rwkv_peft.ops.host_rows import fetch_rows
from rwkv_peft.ops.lookup import as_products, best, spread, weighted_rows


@dataclass(frozen=True)
class Meft:
    """`topk` 0 keeps every neuron. `experts` is how many groups a token searches; 0 is all."""

    neurons: int
    topk: int
    experts: int
    layers: tuple[int, ...]
    on_host: bool = True

    @property
    def groups(self) -> int:
        """Neuron n belongs to group n mod this."""
        return round(math.sqrt(self.neurons))

    @property
    def is_dense(self) -> bool:
        """Whether the branch is just more neurons of the channel mix."""
        return not self.experts and not 0 < self.topk < self.neurons

    def table_shapes(self, width: int) -> dict[str, tuple[int, int]]:
        shapes = dict.fromkeys(("key", "value"), (self.neurons, width))
        return shapes | {"router": (self.groups, width)} if self.experts else shapes


class MeftBranch(nn.Module):
    """One layer's tables, with a row for each neuron or group."""

    key: Tensor
    value: Tensor
    router: Tensor

    def __init__(self, meft: Meft, width: int) -> None:
        super().__init__()
        self.meft = meft
        for name, dims in meft.table_shapes(width).items():
            self.register_parameter(name, placeholder(*dims))


class Lookup:
    """One pass through a branch, in three stages, so that the model computes while rows travel.

    It is made before the time mix, `search` comes before the frozen neurons and `output` after.
    """

    def __init__(self, branch: MeftBranch, like: Tensor, fused: bool) -> None:
        self._branch, self._meft, self._fused = branch, branch.meft, fused
        first = branch.router if branch.meft.experts else branch.key
        self._first_table: Callable[[], Tensor] | None = fetch_rows(first, None, like, fused=fused)

    def search(self, x: Tensor) -> None:
        """Chooses the neurons for `x` `[B, T, D]`, and sends for their values."""
        assert self._first_table is not None
        x, table, self._first_table = x.flatten(0, 1), self._first_table(), None
        scores = x.detach() @ table.t()
        if self._meft.experts:
            self._weights = self._routed(x, scores)
        else:
            self._weights = self._activations(x, scores, self._meft.topk or self._meft.neurons)

    def _activations(self, x: Tensor, scores: Tensor, count: int) -> Tensor:
        """`[T, N]` to `[T, count]`."""
        branch, fused = self._branch, self._fused
        scores, self._choice = best(scores, count, floor=0)
        self._values = fetch_rows(branch.value, self._choice.used, x, fused=fused)
        positive = as_products(scores, x, branch.key, self._choice, fused=fused).relu()
        return positive * positive

    def _routed(self, x: Tensor, logits: Tensor) -> Tensor:
        """Searches each token's best groups. Their sigmoids scale the neurons, and so train."""
        branch, meft, fused = self._branch, self._meft, self._fused
        logits, groups = best(logits, meft.experts, floor=-math.inf)
        group_of = torch.arange(meft.neurons, device=x.device) % meft.groups
        keys = fetch_rows(branch.key, groups.used[group_of], x, fused=fused)
        gates = as_products(logits, x, branch.router, groups, fused=fused).sigmoid()
        allowed = spread(torch.ones_like(logits, dtype=torch.bool), groups.rows, meft.groups)
        scores = torch.where(allowed[:, group_of], x.detach() @ keys().t(), 0)
        reach = meft.experts * -(-meft.neurons // meft.groups)
        activations = self._activations(x, scores, min(meft.topk or reach, reach))
        assert groups.rows is not None and self._choice.rows is not None
        # A masked sum, because the gradient of a gather adds up in no fixed order on the card.
        own = group_of[self._choice.rows][..., None] == groups.rows[:, None]
        return activations * torch.where(own, gates[:, None], 0).sum(-1)

    def output(self) -> Tensor:
        """`[B * T, D]`."""
        table = self._branch.value
        return weighted_rows(self._weights, table, self._choice, self._values, fused=self._fused)
