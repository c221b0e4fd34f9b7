"""Loss and accuracy of a model on held-out batches."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from rwkv_peft.data.batch import Batch
from rwkv_peft.inference import pieces
from rwkv_peft.models.rwkv import RWKV


@dataclass(frozen=True)
class Scores:
    """Means over the `tokens` targets that count. With none, the means are NaN."""

    loss: float
    perplexity: float
    accuracy: float
    tokens: int

    @classmethod
    def from_sums(cls, loss: float, correct: float, tokens: int) -> "Scores":
        if tokens == 0:
            return cls(math.nan, math.nan, math.nan, 0)
        mean = loss / tokens
        # math.exp raises on overflow, and a diverged model gets that far.
        perplexity = torch.tensor(mean, dtype=torch.float64).exp().item()
        return cls(mean, perplexity, correct / tokens, tokens)


@torch.no_grad()
def evaluate(model: RWKV, batches: Iterable[Batch]) -> Scores:
    """Scores every document of `batches` (on the CPU) from a fresh state, without dropout."""
    device = model.device
    sums = torch.zeros(2, dtype=torch.float64, device=device)  # read once, at the end
    tokens = 0
    with pieces.without_dropout(model):
        for batch in batches:
            tokens += batch.counted
            for hidden, targets in _hidden_states(model, batch, device):
                head = model.loss(hidden, targets.contiguous(), 1.0)
                sums[0] += head.loss
                sums[1] += head.correct
    loss, correct = sums.tolist()
    return Scores.from_sums(loss, correct, tokens)


def _hidden_states(
    model: RWKV, batch: Batch, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """Hidden states [B, T, D] with their targets [B, T], a bounded number of tokens at a time."""
    placed = batch.to(device)
    length = batch.tokens.shape[1]
    if batch.bounds is not None and length <= pieces.PIECE_TOKENS:
        yield model(placed.tokens, bounds=placed.bounds)[0], placed.targets
        return
    # A packed row carries no state, so one that is too long goes a document at a time.
    edges = [0, length] if batch.bounds is None else batch.bounds.tolist()
    for start, end in itertools.pairwise(edges):
        targets = placed.targets[:, start:end]
        for positions, hidden, _ in pieces.in_pieces(model, placed.tokens[:, start:end]):
            yield hidden, targets[:, positions]
