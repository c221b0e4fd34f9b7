"""Which sample comes at each index: a function of the seed and the index alone."""

from math import isqrt, sqrt

import numpy as np
from numpy.typing import NDArray

from rwkv_peft.data.corpus import Ints
from rwkv_peft.errors import UserError

STAGED_EPOCH_SAMPLES = 40320
_ROUNDS = 6


def shuffled(indices: Ints, count: int, seed: int) -> Ints:
    """Index i is in pass i // count, and each pass is its own permutation of range(count).

    A Feistel network permutes without a table, so a pass may have billions of samples.
    """
    passes, values = np.divmod(indices.astype(np.uint64), np.uint64(count))
    keys = _mix(_mix(np.array([seed % 2**64], np.uint64)) + passes)
    half_bits = max(2, ((count - 1).bit_length() + 1) // 2)
    # The network permutes a power of four. Values that land beyond `count` go through it again.
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = _feistel(values[pending], keys[pending], np.uint64(half_bits))
        pending = pending[values[pending] >= count]
    return np.asarray(values, np.int64)


def _feistel(
    values: NDArray[np.uint64], keys: NDArray[np.uint64], half_bits: np.uint64
) -> NDArray[np.uint64]:
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    left, right = values >> half_bits, values & mask
    for _ in range(_ROUNDS):
        keys = keys + np.uint64(0x9E3779B97F4A7C15)
        left, right = right, left ^ (_mix(right ^ keys) & mask)
    return np.asarray((left << half_bits) | right, np.uint64)


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def cubic(indices: Ints, prime: int) -> Ints:
    """The order of staged pre-training. Cubing permutes the residues of a prime 3n + 2."""
    factor = int(prime * ((sqrt(5) - 1) / 2))
    return np.array([factor * (index + 1) ** 3 % prime for index in indices.tolist()], np.int64)


def largest_magic_prime(tokens: int, ctx_len: int) -> int | None:
    """The largest prime 3n + 2 below tokens / ctx_len - 1."""
    return next(filter(_is_magic, range((tokens - 1) // ctx_len - 1, 1, -1)), None)


def choose_magic_prime(given: int | None, tokens: int, ctx_len: int) -> int:
    computed = largest_magic_prime(tokens, ctx_len)
    if computed is None:
        raise UserError(
            f"{tokens:,} tokens are too few for staged pre-training, which needs more than three "
            f"windows of --ctx_len {ctx_len}. Lower --ctx_len or add data."
        )
    if not given or given == computed:
        return computed
    if not (0.99 * tokens <= given * ctx_len <= tokens and _is_magic(given)):
        raise UserError(
            f"--magic_prime {given} is not a prime of the form 3n + 2 within 1% below "
            f"{tokens} tokens / ctx_len {ctx_len}. Leave the flag out, or give {computed}."
        )
    return given


def _is_magic(number: int) -> bool:
    return number % 3 == 2 and all(number % divisor for divisor in range(2, isqrt(number) + 1))
