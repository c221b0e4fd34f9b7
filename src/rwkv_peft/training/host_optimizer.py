"""AdamW for MEFT's tables: masters, gradients and moments in host memory, updated row by row."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from rwkv_peft.methods.build import Tuned
from rwkv_peft.methods.meft import is_table
from rwkv_peft.ops.adamw import AdamBuffers
from rwkv_peft.ops.host_rows import Outbox, RowGradient, adamw_rows_, host_like
from rwkv_peft.training.flat import Layout
from rwkv_peft.training.groups import Group
from rwkv_peft.training.guard import Totals, Verdict
from rwkv_peft.training.optimizer import FlatAdamW
from rwkv_peft.training.strategies import Placement


class SparseAdamW(FlatAdamW):
    """A row without a gradient in a step keeps its weights and moments, as in torch's SparseAdam.

    Tuned states, if there are any, train in the flat buffers, under the same clipping.
    """

    def __init__(
        self, module: nn.Module, tuned: Tuned, layout: Layout, placement: Placement
    ) -> None:
        super().__init__(module, tuned, layout, placement)
        tables = {name: p for name, p in tuned.model.named_parameters() if is_table(name)}
        self._outbox = Outbox()
        self._steps = torch.zeros(1, dtype=torch.int64, device=placement.device)
        sizes = [len(table) for table in tables.values()]
        self.row_norms = torch.zeros(sum(sizes), device=placement.device)
        self._norms = dict(zip(tables, self.row_norms.split(sizes), strict=True))
        self._tables = {name: self._attach(name, table) for name, table in tables.items()}
        self._refresh()

    def _attach(self, name: str, table: nn.Parameter) -> AdamBuffers:
        def room(dtype: torch.dtype = torch.float32) -> Tensor:
            if table.is_cuda:
                return torch.empty_like(table, dtype=dtype)
            return host_like(table, self._placement.device, dtype)

        working = None if self._layout.dtype == table.dtype else room(self._layout.dtype)
        buffers = AdamBuffers(table.detach(), room(), room().zero_(), room().zero_(), working)
        gradient = RowGradient(buffers.grad, self._norms[name])
        vars(table)["send_gradient"] = partial(self._outbox.send, gradient)
        if working is not None:
            vars(table)["working"] = working
        return buffers

    def _refresh(self) -> None:
        for buffers in self._tables.values():
            if buffers.working is not None:
                buffers.working.copy_(buffers.weight)

    def _is_flat(self, name: str) -> bool:
        return not is_table(name)

    def _gradients(self) -> list[Tensor]:
        """The norm of the rows' norms is that of the tables."""
        return [*super()._gradients(), self.row_norms]

    def backward(self, loss: Tensor) -> None:
        super().backward(loss)
        self._outbox.flush()

    def update(self, totals: Totals, lr: float, weight_decay: float) -> Verdict:
        verdict, grouping = super().update(totals, lr, weight_decay), self._layout.grouping
        self._steps += verdict.apply
        controls = verdict.controls(self._steps[0], grouping.settings)
        rates = grouping.rates(Group(1.0, decays=True), lr, weight_decay)
        self.row_norms.masked_fill_(~verdict.apply, 0)
        for name, buffers in self._tables.items():
            adamw_rows_(buffers, self._norms[name], rates, controls, fused=self._tuned.model.fused)
        return verdict

    def _settle(self) -> None:
        """The card writes the tables, and torch does not know to wait before the host uses them."""
        if self._placement.device.type == "cuda":
            torch.cuda.synchronize(self._placement.device)

    def trained(self) -> dict[str, Tensor]:
        self._settle()
        return super().trained()

    def _live_state(self) -> Iterator[tuple[str, Tensor]]:
        self._settle()
        yield from super()._live_state()
        yield "steps/meft", self._steps
        for name, buffers in self._tables.items():
            for field in ("weight", "exp_avg", "exp_avg_sq"):
                yield f"{field}/{name}", getattr(buffers, field)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        super().load_state_dict(state)
        self._refresh()
