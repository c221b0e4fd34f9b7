"""Choosing the next token, on the model's device and with no host synchronisation."""

import torch
from torch import Tensor


def sample(logits: Tensor, draw: Tensor, temperature: float, top_p: float) -> Tensor:
    """The token [1] that a uniform `draw` [1] in [0, 1) picks from `logits` [vocabulary].

    Candidates are the likeliest tokens after `temperature`, as few as reach `top_p` together.
    The draw comes from outside, so that sampling leaves torch's generators to training.
    """
    if temperature == 0 or top_p == 0:
        return logits.argmax(0, keepdim=True)
    logits = logits.float()
    # Shifted first, a tiny temperature cannot overflow.
    probabilities = torch.softmax((logits - logits.max()) / temperature, 0)
    probabilities, tokens = probabilities.sort(descending=True)
    mass = probabilities.cumsum(0)
    last = (mass[:-1] < top_p * mass[-1]).sum(0, keepdim=True)
    chosen = (mass[:-1] < draw * mass.gather(0, last)).sum(0, keepdim=True)
    return tokens.gather(0, chosen)
