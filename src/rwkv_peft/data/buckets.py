"""The few lengths that packed batches are rounded up to. Each one costs a CUDA graph."""

import numpy as np

from rwkv_peft.data.corpus import Ints

MAX_BUCKETS = 6
_ALIGNMENT = 64
_MAX_CANDIDATES = 512

# Capturing a graph takes about as long as this many steps. A bucket must save more than that.
_CAPTURE_STEPS = 3


def aligned(length: int) -> int:
    return max(1, -(-length // _ALIGNMENT)) * _ALIGNMENT


def choose_buckets(totals: Ints) -> tuple[int, ...]:
    """Ascending lengths that hold batches of `totals` tokens in the least time."""
    step = aligned(int(totals.max() - totals.min()) // _MAX_CANDIDATES)
    rounded = np.minimum(-(-totals // step) * step, aligned(int(totals.max())))
    lengths, batches = np.unique(rounded, return_counts=True)

    # span[i, j]: the tokens run if bucket lengths[j] takes the batches of lengths[i : j + 1].
    through = np.cumsum(batches)
    taken = through[None, :] - (through - batches)[:, None]
    span = np.where(taken > 0, (taken + _CAPTURE_STEPS) * lengths[None, :], np.inf)

    # cost[j]: the best for lengths[: j + 1]; firsts[n][j]: where its last bucket then begins.
    cost = np.full(len(lengths), np.inf)
    firsts = []
    for _ in range(MAX_BUCKETS):
        options = np.concatenate([[0], cost[:-1]])[:, None] + span
        firsts.append(options.argmin(axis=0))
        cost = options.min(axis=0)

    chosen, last = [], len(lengths) - 1
    while last >= 0:
        chosen.append(int(lengths[last]))
        last = int(firsts.pop()[last]) - 1
    return tuple(reversed(chosen))
