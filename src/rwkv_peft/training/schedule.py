"""What each optimizer step reads, and at which rate. Steps count from 0 here."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from rwkv_peft.config.optimizer import OptimizerSettings
from rwkv_peft.config.run import RunSettings

_LONGEST_DEFAULT_WARMUP = 20
_WSD_FALLING_SHARE = 0.2


@dataclass(frozen=True)
class Schedule:
    """A run's length, epochs and rates. No step reaches across the end of an epoch.

    `goal_samples` is set when a token count, not `epoch_count`, ends the run. `earlier_steps` is
    the length that a run had before it was extended: its rate has fallen by then.
    """

    run: RunSettings
    world_size: int
    epoch_samples: int
    goal_samples: int | None = None
    earlier_steps: int | None = None

    @property
    def step_samples(self) -> int:
        return self.run.micro_bsz * self.run.accumulate_grad_batches * self.world_size

    @property
    def epoch_length(self) -> int:
        """Optimizer steps in an epoch."""
        return _ceil(self.epoch_samples, self.step_samples)

    @property
    def full_steps(self) -> int:
        """The run's length if `my_exit` does not cut it short."""
        if self.goal_samples is None:
            return self.run.epoch_count * self.epoch_length
        epochs, rest = divmod(self.goal_samples, self.epoch_samples)
        whole = (epochs - self.run.epoch_begin) * self.epoch_length
        return max(0, whole + _ceil(rest, self.step_samples))

    @property
    def steps(self) -> int:
        if self.run.my_exit is None:
            return self.full_steps
        epochs = max(0, self.run.my_exit + 1 - self.run.epoch_begin)
        return min(self.full_steps, epochs * self.epoch_length)

    @property
    def decay_steps(self) -> int:
        """The steps that warm-up and the fall of the rate span."""
        return self.earlier_steps or self.full_steps

    @property
    def warmup_steps(self) -> int:
        if self.run.warmup_steps >= 0:
            return self.run.warmup_steps
        return min(_LONGEST_DEFAULT_WARMUP, self.decay_steps // 10)

    @property
    def curve(self) -> str:
        """exp, linear, cos or wsd."""
        name = self.run.lr_schedule or ("exp" if self.goal_samples is None else "cos")
        if name == "exp" and 0 in (self.run.lr_init, self.run.lr_final):
            return "linear"
        return name.removesuffix("_decay")

    @property
    def samples(self) -> int:
        """Samples that the whole run reads."""
        return self._first_sample(self.steps) - self._first_sample(0)

    def epoch(self, step: int) -> int:
        return self.run.epoch_begin + step // self.epoch_length

    def ends_epoch(self, step: int) -> bool:
        return (step + 1) % self.epoch_length == 0

    def logs_epoch(self, step: int) -> bool:
        """Whether train_log.txt gets a line now. A token count can end an epoch early."""
        return self.ends_epoch(step) or self.saves_final(step)

    def micro_batches(self, step: int, rank: int) -> list[range]:
        """A rank's sample indices. In an epoch's last step the last may be short, or empty."""
        size = self.run.micro_bsz
        end = self._first_sample(step + 1)
        rounds = range(self._first_sample(step), end, size * self.world_size)
        firsts = (start + rank * size for start in rounds)
        return [range(min(first, end), min(first + size, end)) for first in firsts]

    def all_micro_batches(self) -> Iterator[range]:
        for step in range(self.full_steps):
            for rank in range(self.world_size):
                yield from self.micro_batches(step, rank)

    def saves_epoch(self, step: int) -> bool:
        """Whether rwkv-<epoch>.pth follows this step."""
        every = self.run.epoch_save
        regular = every > 0 and step // self.epoch_length % every == 0
        return self.ends_epoch(step) and (regular or step + 1 == self.steps)

    def saves_final(self, step: int) -> bool:
        """Whether rwkv-final.pth follows this step."""
        return self.goal_samples is not None and step + 1 == self.full_steps

    def checkpoint_count(self, first_step: int) -> int:
        """How many checkpoints the steps from `first_step` on will write."""
        if first_step >= self.steps:
            return 0
        last, every = self.steps - 1, self.run.epoch_save
        # The epochs that end before the last step.
        first, stop = first_step // self.epoch_length, last // self.epoch_length
        regular = _ceil(stop, every) - _ceil(first, every) if every else 0
        return regular + self.saves_epoch(last) + self.saves_final(last)

    def validates(self, step: int) -> bool:
        """Whether validation follows this step. It precedes every checkpoint, to rank them."""
        interval = self.run.val_check_interval
        if isinstance(interval, float) and interval <= 1:
            interval = max(1, round(interval * self.epoch_length))
        regular = interval is not None and (step + 1) % interval == 0
        return regular or self.ends_epoch(step) or step + 1 == self.steps

    def learning_rate(self, step: int) -> float:
        first, last = self.run.lr_init, self.run.lr_final
        if step >= self.decay_steps:
            return last
        fallen = self._progress(step)
        if self.curve == "exp":
            rate = _geometric(first, last, fallen)
        else:
            if self.curve == "cos":
                fallen = (1 - math.cos(math.pi * fallen)) / 2
            elif self.curve == "wsd":
                fallen = max(0.0, 1 - (1 - fallen) / _WSD_FALLING_SHARE)
            rate = first * (1 - fallen) + last * fallen
        if step < self.warmup_steps:
            rate *= 0.2 + 0.8 * step / self.warmup_steps
        return rate

    def weight_decay(self, step: int, optimizer: OptimizerSettings) -> float:
        first, last = optimizer.weight_decay, optimizer.weight_decay_final
        return _geometric(first, last, self._progress(step)) if last > 0 else first

    def _first_sample(self, step: int) -> int:
        within = step % self.epoch_length * self.step_samples
        return self.epoch(step) * self.epoch_samples + within

    def _progress(self, step: int) -> float:
        """0 at the end of warm-up and 1 at the last step."""
        if step >= self.decay_steps:
            return 1.0
        # A token count includes the epochs before `epoch_begin`: a stage carries the curve on.
        before = 0 if self.goal_samples is None else self.run.epoch_begin * self.epoch_length
        span = before + self.decay_steps - 1 - self.warmup_steps
        return max(0.0, (before + step - self.warmup_steps) / span) if span > 0 else 0.0


def _geometric(first: float, last: float, share: float) -> float:
    return last if share == 1 else first * math.pow(last / first, share)


def _ceil(count: int, size: int) -> int:
    return -(-count // size)
