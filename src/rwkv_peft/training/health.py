"""Watching the steps for a run that is going nowhere."""

import logging
import math
from collections import deque
from statistics import fmean

from rwkv_peft.training.step import Outcome

logger = logging.getLogger(__name__)

BAD_STEPS_IN_A_ROW = 5

# A pretrained model predicts even strange text far better than chance from its first step, but a
# new one needs a while.
_STEPS_TO_JUDGE_LOADED = 10
_STEPS_TO_JUDGE_NEW = 100
_NEAR_CHANCE = 0.9
_LOSSES_AVERAGED = 5


class Health:
    """`failed` is set once several steps in a row, or all of a short run's, were not finite."""

    def __init__(self, vocab_size: int, new_model: bool, steps: int) -> None:
        self.failed = False
        self._chance = math.log(vocab_size)
        self._new_model = new_model
        self._judged_step = _STEPS_TO_JUDGE_NEW if new_model else min(_STEPS_TO_JUDGE_LOADED, steps)
        self._bad_limit = min(BAD_STEPS_IN_A_ROW, steps)
        self._bad_steps = 0
        self._losses: deque[float] = deque(maxlen=_LOSSES_AVERAGED)

    def note(self, number: int, outcome: Outcome, counted: int) -> None:
        """Take in the outcome of step `number`, counted from 1."""
        if not outcome.skipped:
            self._bad_steps = 0
            if counted:
                self._losses.append(outcome.loss)
        elif outcome.rescaled:
            logger.info("Step %d overflowed fp16 and was skipped; the loss scale falls.", number)
        else:
            logger.warning("Step %d was skipped: its loss or gradient was not finite.", number)
            self._bad_steps += 1
            self.failed |= self._bad_steps >= self._bad_limit
        if number == self._judged_step and self._losses:
            self._warn_if_guessing(number, fmean(self._losses))

    def _warn_if_guessing(self, number: int, loss: float) -> None:
        if loss < _NEAR_CHANCE * self._chance:
            return
        logger.warning(
            "After %d steps the loss is %.2f, and guessing tokens at random scores %.2f "
            "(ln of the vocabulary). %s",
            number,
            loss,
            self._chance,
            "The model is not learning: check --lr_init and the data."
            if self._new_model
            else "Probably the data has another tokenizer than the model, or the weights are "
            "broken: check --tokenizer, and try the model with `rwkv-peft generate`.",
        )
