"""The training loop. The host stays a step ahead of the card, except to validate or save."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from rwkv_peft.data.batch import Batch
from rwkv_peft.errors import UserError
from rwkv_peft.training.clock import StepClock
from rwkv_peft.training.folder import FINAL, checkpoint_name
from rwkv_peft.training.health import Health
from rwkv_peft.training.metrics import Row
from rwkv_peft.training.reports import Reports
from rwkv_peft.training.saving import Saver
from rwkv_peft.training.signals import StopRequest, deferred_signals
from rwkv_peft.training.step import StepResult
from rwkv_peft.training.validation import validate

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Queued:
    """A step that the card may still be working on."""

    step: int
    rate: float
    result: StepResult
    seconds: Callable[[], float]
    tokens: tuple[int, int]  # this rank's: real, and counted


class Loop:
    """`reports` is None on every rank but the first."""

    def __init__(self, saver: Saver, device: torch.device, reports: Reports | None) -> None:
        self.plan, self.stepper, self.position = saver.plan, saver.stepper, saver.position
        self.saver, self.reports = saver, reports
        self.exit_status = 0
        self.data_fault = ""  # why a batch could not be made
        self._ranks = saver.ranks
        self._schedule = self.plan.schedule
        self._clock = StepClock(device)
        self._state_written = time.monotonic()
        self.health = Health(
            self.plan.model.shape.vocab_size, self.plan.model.untrained, self._schedule.steps
        )

    def run(self, until: int | None = None) -> None:
        """Train to the end of the run, or until that many steps are done.

        A signal, a string of bad steps or a bad token ends it early, with the resume state written.
        """
        first, end = self.position.step, min(until or self._schedule.steps, self._schedule.steps)
        showing = self.reports.showing(first) if self.reports else nullcontext()
        with deferred_signals() as signals, showing:
            if first == 0 and (figures := validate(self.plan, self.stepper, self._ranks)):
                self._report(self._place(0, self._schedule.epoch(0)) | figures)
            self._clock.restart()
            previous = None
            batches = self._batches(first, end)
            if fault := self._ranks.first_text(self.data_fault):
                raise UserError(fault)
            for step in range(first, end):
                current = self._queue(step, batches)
                batches = self._batches(step + 1, end)
                if previous is not None:
                    self._report(self._read(previous))
                previous = current
                stop, state_due = self._agree(signals)
                if state_due or self._schedule.validates(step) or step + 1 == end:
                    self._settle(current, state_due)
                    previous = None
                    if stop and step + 1 < self._schedule.steps:
                        self.exit_status = signals.exit_status
                    if self.exit_status or self.health.failed:
                        return
                    self._clock.restart()

    def _batches(self, step: int, end: int) -> list[Batch]:
        """Made while the card runs the step before, so that on a fault all ranks stop after it."""
        samples, seed = self.plan.data.train, self.plan.start.origin.seed
        shares = self._schedule.micro_batches(step, self._ranks.rank) if step < end else []
        try:
            return [samples.batch(indices, seed) for indices in shares]
        except UserError as error:
            self.data_fault = str(error)
            return []

    def _queue(self, step: int, batches: list[Batch]) -> _Queued:
        plan, schedule = self.plan, self._schedule
        rate = schedule.learning_rate(step)
        result = self.stepper.step(
            batches, rate, schedule.weight_decay(step, plan.settings.optimizer)
        )
        tokens = sum(batch.real_tokens for batch in batches)
        counted = sum(batch.counted for batch in batches)
        return _Queued(step, rate, result, self._clock.lap(), (tokens, counted))

    def _agree(self, signals: StopRequest) -> tuple[bool, bool]:
        """Whether any rank has to stop, and whether the resume state is due."""
        minutes = (time.monotonic() - self._state_written) / 60
        late = minutes >= self.plan.settings.run.resume_minutes
        signalled, faults, due = self._ranks.sums([signals.number, bool(self.data_fault), late])
        if faults:
            self.data_fault = self._ranks.first_text(self.data_fault)
        stop = signalled or faults
        return bool(stop), bool(stop or due or self.health.failed)

    def _read(self, queued: _Queued) -> Row:
        """Wait for this step alone, and count it as done."""
        outcome, seconds = queued.result.read(), queued.seconds()
        tokens, counted = map(int, self._ranks.sums(queued.tokens))
        position = self.position
        position.step, position.epoch = queued.step + 1, self._schedule.epoch(queued.step)
        row = self._place(position.step, position.epoch)
        self.health.note(row["step"], outcome, counted)
        if counted and not outcome.skipped:
            position.epoch_loss_sum += outcome.loss
            position.epoch_loss_steps += 1
        row |= {
            "loss": outcome.loss,
            "lr": queued.rate,
            "grad_norm": outcome.grad_norm,
            "tokens": tokens,
            "counted_tokens": counted,
            "tokens_per_s": round(tokens / seconds, 1),
            "seconds": round(seconds, 6),
        }
        return row | {"skipped": True} if outcome.skipped or not counted else row

    def _settle(self, queued: _Queued, state_due: bool) -> None:
        """Let the card finish, then validate and save whatever is due after this step."""
        schedule, step = self._schedule, queued.step
        row = self._read(queued)
        if schedule.validates(step):
            row |= validate(self.plan, self.stepper, self._ranks)
        self._report(row)
        if schedule.logs_epoch(step):
            self._end_epoch(row)
        names = [checkpoint_name(row["epoch"])] * schedule.saves_epoch(step)
        names += [FINAL] * schedule.saves_final(step)
        for name in names:
            self.saver.checkpoint(name, row.get("val_loss"))
        if names or state_due or self.health.failed:
            self.saver.state()
            self._state_written = time.monotonic()
        for name in names:
            logger.info("Saved %s", self.plan.folder.path / name)

    def _end_epoch(self, row: Row) -> None:
        position = self.position
        steps = position.epoch_loss_steps
        loss = position.epoch_loss_sum / steps if steps else math.nan
        position.epoch_loss_sum, position.epoch_loss_steps = 0.0, 0
        if self.reports is not None:
            earlier = row["epoch"] - self._schedule.epoch(0)
            self.reports.files.add_epoch(row["epoch"], loss, row["lr"], earlier)
            logger.info("Epoch %d: mean loss %.4f", row["epoch"], loss)

    def _place(self, done: int, epoch: int) -> Row:
        """Steps are numbered from 1, after any that earlier epochs left in the folder's log."""
        return {"step": self.plan.start.origin.logged_steps + done, "epoch": epoch}

    def _report(self, row: Row) -> None:
        if self.reports is not None:
            self.reports.add(row)
