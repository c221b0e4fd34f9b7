"""One optimizer step: from this rank's batches to updated weights, with no wait for the device."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rwkv_peft.config.train import TrainSettings
from rwkv_peft.data.batch import Batch
from rwkv_peft.methods.build import Tuned
from rwkv_peft.models.rwkv import RWKV
from rwkv_peft.ops.graph import GraphRunner, Tensors
from rwkv_peft.training.flat import Layout
from rwkv_peft.training.guard import LossScale, Totals
from rwkv_peft.training.host_optimizer import SparseAdamW
from rwkv_peft.training.long_context import ChunkedPass
from rwkv_peft.training.module import RWKVModule
from rwkv_peft.training.optimizer import FlatAdamW, Updater
from rwkv_peft.training.strategies import Placement


class Outcome(NamedTuple):
    """The same on all ranks.

    `skipped`: the loss or gradient was not finite, and nothing changed. `rescaled`: the cause was
    an fp16 overflow, which is routine while the loss scale settles.
    """

    loss: float
    grad_norm: float
    skipped: bool
    rescaled: bool


class StepResult:
    """An `Outcome` on its way from the device."""

    def __init__(self, values: Sequence[Tensor]) -> None:
        stacked = torch.stack([value.float() for value in values])
        self._values = stacked.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if stacked.is_cuda else None

    def read(self) -> Outcome:
        """Waits for this step only, not for the ones queued after it."""
        if self._arrived is not None:
            self._arrived.synchronize()
        loss, grad_norm, skipped, rescaled = self._values.tolist()
        return Outcome(loss, grad_norm, bool(skipped), bool(rescaled))


class Stepper:
    """Trains `tuned`. On several ranks, every rank makes every call, with as many batches."""

    def __init__(
        self, tuned: Tuned, placement: Placement, settings: TrainSettings, seed: int
    ) -> None:
        hardware = placement.hardware
        self._tuned = tuned
        self._placement = placement
        self._seed = seed
        self._steps = 0
        self._updater = _make_updater(tuned, placement, settings)
        self._scale = LossScale(hardware.precision == "fp16", placement.device)
        # DeepSpeed communicates from hooks inside the passes, which a replay would not call.
        capturable = tuned.model.capturable and not hardware.zero_stage
        self.graphs = GraphRunner(placement.device, settings.hardware.cuda_graph and capturable)
        self._chunked = None
        if settings.hardware.long_context:
            updater = self._updater
            self._chunked = ChunkedPass(updater.module, updater.backward, self.graphs, settings)

    @property
    def sharded(self) -> bool:
        """Whether each call of the model needs all ranks (ZeRO 3)."""
        return self._placement.hardware.zero_stage == 3

    def step(self, batches: Sequence[Batch], lr: float, weight_decay: float) -> StepResult:
        """Every counted token of all batches and ranks has the same weight."""
        self._select(self._steps)
        if not self._tuned.model.training:
            self._tuned.model.train()
        placement, scale = self._placement, self._scale.value
        counted = torch.full_like(scale, sum(batch.counted for batch in batches))
        weight = scale / placement.add_up(counted).clamp(min=1)
        loss = torch.zeros_like(scale)
        for index, batch in enumerate(batches):
            loss += self._accumulate(batch, index, weight)
        totals = Totals(placement.add_up(loss), counted, scale)
        verdict = self._updater.update(totals, lr, weight_decay)
        mean_loss = loss / scale
        rescaled = self._scale.update(totals, verdict)
        self._steps += 1
        self.graphs.start_capturing()
        return StepResult([mean_loss, verdict.grad_norm, ~verdict.finite, rescaled])

    def _select(self, step: int) -> None:
        if self._tuned.select(step):
            self.graphs.release(warm_up_again=True)
            self._updater.follow_selection()

    def _accumulate(self, batch: Batch, index: int, weight: Tensor) -> Tensor:
        if self._chunked is None:
            self._reseed(index, 0)
            # The torch operators read the bounds of packed documents on the host.
            capturable = batch.bounds is None or self._tuned.model.backend != "torch"
            run = self.graphs if capturable else self.graphs.directly
            return run(self._learn, batch.tokens, batch.targets, weight, batch.bounds)[0]
        chunks = self._chunked.chunks_needed(batch)
        if self._placement.hardware.zero_stage and self._placement.world_size > 1:
            # ZeRO's ranks meet in every pass, so they must all make as many.
            most = torch.tensor(chunks, device=self._placement.device)
            torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
            chunks = int(most)
        return self._chunked(batch, chunks, weight, partial(self._reseed, index))

    def _learn(
        self, tokens: Tensor, targets: Tensor, weight: Tensor, bounds: Tensor | None
    ) -> Tensors:
        loss, _ = self._updater.module(tokens, targets, weight, bounds)
        self._updater.backward(loss)
        return (loss.detach(),)

    def _reseed(self, batch: int, chunk: int) -> None:
        """Dropout is a function of the place in the run, so there is no random state to save."""
        place = [self._seed, self._steps, self._placement.rank, batch, chunk]
        seed = int(np.random.SeedSequence(place).generate_state(1)[0])
        if self._placement.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    @contextmanager
    def evaluating(self) -> Iterator[RWKV]:
        """The model, for validation or sampling, in the memory that training has just given up."""
        self.graphs.release()
        with self._updater.evaluating(), torch.no_grad():
            yield self._tuned.model.eval()
        self.graphs.release()

    def trained(self) -> dict[str, Tensor]:
        """What `Tuned.save` writes. As with `state_dict`, the tensors may be live views."""
        return self._updater.trained()

    def state_dict(self) -> dict[str, Tensor]:
        """By parameter name, and the same for any strategy and number of ranks.

        Under ZeRO only rank 0 gets the weights and moments. Write them before the next step.
        """
        own = {"step": torch.tensor([self._steps]), "loss_scale": self._scale.state}
        return own | self._updater.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._steps = int(state["step"])
        self._select(max(self._steps - 1, 0))
        self._scale.state.copy_(state["loss_scale"])
        self._updater.load_state_dict(state)


def _make_updater(tuned: Tuned, placement: Placement, settings: TrainSettings) -> Updater:
    layout = Layout.of(tuned.model, settings, tuned.model.recomputed_blocks)
    module = RWKVModule(tuned.model)
    if placement.hardware.zero_stage:
        from rwkv_peft.training.zero import ZeroAdamW

        return ZeroAdamW(module, layout.grouping, placement)
    updater = SparseAdamW if tuned.plan.layout.meft else FlatAdamW
    return updater(module, tuned, layout, placement)
