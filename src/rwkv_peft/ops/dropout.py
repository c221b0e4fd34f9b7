"""Dropout whose mask is a function of a seed, so that it is rebuilt instead of stored.

An element is kept if the product of its row's and its column's odd hashes is large enough. That
is pairwise independent, and one multiplication inside a kernel.
"""

from typing import NamedTuple

import torch
from torch import Tensor

SALT_STRIDE = 0x1E3779B9
MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)


class Dropout(NamedTuple):
    """`seed` is one int32 on the device; `salt` tells apart the places that share it."""

    probability: float
    seed: Tensor
    salt: int

    @property
    def threshold(self) -> int:
        """The smallest int32 that keeps an element."""
        return int(self.probability * 2**32) - 2**31


def draw_seed(device: torch.device) -> Tensor:
    """A seed from torch's generator for `device`, which CUDA graphs advance at each replay."""
    return torch.randint(2**31 - 1, (1,), dtype=torch.int32, device=device)


def _hash(x: Tensor) -> Tensor:
    for multiplier in MULTIPLIERS:
        x = x * multiplier
        x = x ^ ((x >> 15) & 0x1FFFF)
    return x


def dropped(x: Tensor, dropout: Dropout | None) -> Tensor:
    """`x` `[..., D]` with some elements zeroed and the rest scaled up to keep the mean."""
    if dropout is None:
        return x
    key = _hash(dropout.seed + torch.full_like(dropout.seed, dropout.salt) * SALT_STRIDE)
    rows, columns = (
        _hash(key + torch.arange(side, 2 * size, 2, dtype=torch.int32, device=x.device)) | 1
        for side, size in enumerate((x.shape[:-1].numel(), x.shape[-1]))
    )
    keep = (rows[:, None] * columns >= dropout.threshold).view(x.shape)
    return x * keep / (1 - dropout.probability)
