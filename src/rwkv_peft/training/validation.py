"""Held-out loss and a sample of text, in the middle of a run."""

import itertools

from rwkv_peft.config.inference import SamplingSettings, with_line_breaks
from rwkv_peft.data.samples import Evaluation
from rwkv_peft.inference.evaluate import Scores, evaluate
from rwkv_peft.inference.generate import generate
from rwkv_peft.models.rwkv import RWKV
from rwkv_peft.training.metrics import Row
from rwkv_peft.training.plan import RunPlan
from rwkv_peft.training.ranks import Ranks
from rwkv_peft.training.step import Stepper

# The same seed each time: what changes between samples is the model.
_SAMPLING = SamplingSettings(max_tokens=100, seed=0)
_FEWEST_BATCH_TOKENS, _MOST_BATCH_TOKENS = 1024, 8192


def validate(plan: RunPlan, stepper: Stepper, ranks: Ranks) -> Row:
    """The figures for a row of metrics; none if the run asks for neither. Every rank calls it."""
    data, prompt = plan.data, with_line_breaks(plan.settings.run.sample_prompt)
    row: Row = {}
    if data.validation is None and not prompt:
        return row
    with stepper.evaluating() as model:
        if data.validation is not None:
            # No more at once than a training batch, for which there is memory.
            rows, length = data.train.largest_batch
            tokens = min(max(rows * length, _FEWEST_BATCH_TOKENS), _MOST_BATCH_TOKENS)
            if stepper.sharded:
                scores = evaluate(model, data.validation.batches(tokens))
            else:
                scores = _shared_scores(model, data.validation, tokens, ranks)
            row["val_loss"] = scores.loss
            row["val_perplexity"] = scores.perplexity
            row["val_accuracy"] = scores.accuracy
        if prompt and data.tokenizer is not None and (ranks.rank == 0 or stepper.sharded):
            graph = plan.settings.hardware.cuda_graph and not stepper.sharded
            row["sample"] = prompt + "".join(
                generate(model, data.tokenizer, prompt, _SAMPLING, graph)
            )
    return row


def _shared_scores(model: RWKV, data: Evaluation, tokens: int, ranks: Ranks) -> Scores:
    own = evaluate(model, itertools.islice(data.batches(tokens), ranks.rank, None, ranks.count))
    count = own.tokens
    sums = [own.loss * count, own.accuracy * count, count] if count else [0, 0, 0]
    loss, correct, counted = ranks.sums(sums)
    return Scores.from_sums(loss, correct, int(counted))
