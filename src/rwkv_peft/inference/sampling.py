"""Choosing the next token, on the model's device and with no host synchronisation."""

import numpy as np
import torch
from torch import Tensor

# Below this only the likeliest token has a chance, and dividing could give NaN.
_COLDEST = 1e-6


def sample(logits: Tensor, draw: Tensor, temperature: float, top_p: float) -> Tensor:
    """The token [1] that a uniform `draw` [1] in [0, 1) picks from `logits` [vocabulary].

    Candidates are the likeliest tokens after `temperature`, as few as reach `top_p` together,
    and any that tie with those. The draw is given, which leaves torch's generators to training.
    """
    if temperature < _COLDEST or top_p == 0:
        return logits.argmax(0, keepdim=True)
    probabilities = torch.softmax(logits.float() / temperature, 0)
    ascending = _sorted(probabilities)
    mass = ascending.cumsum(0)
    dropped = (mass[:-1] <= (1 - top_p) * mass[-1]).sum(0, keepdim=True)
    kept = probabilities >= ascending.gather(0, dropped)
    reached = (probabilities * kept).cumsum(0) * kept
    return (kept & (reached >= draw * reached.max())).byte().argmax(0, keepdim=True)


def _sorted(values: Tensor) -> Tensor:
    if values.is_cpu:  # NumPy sorts 65536 floats in 0.3 ms, and torch in 6
        return torch.from_numpy(np.sort(values.numpy()))
    return values.sort().values
