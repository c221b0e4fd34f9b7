"""A stream of tokens, the documents in it, and which tokens count."""

import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rwkv_peft.errors import UserError
from rwkv_peft.ops.targets import IGNORED

Ints = NDArray[np.integer[Any]]


# What a token is. Plain text is zero, so that a file of marks can be left sparse.
PLAIN, ANSWER, PROMPT = 0, 1, 2

# Token files are scanned whole up to this size. Larger ones are probed in even steps, so that
# they open at once, and every example is checked again as it is read.
_PROBES, _PROBE_TOKENS = 256, 1 << 18


class Example(NamedTuple):
    """Inputs, and the token after each (IGNORED where it does not count)."""

    tokens: Ints
    targets: Ints


@dataclass(frozen=True)
class Corpus:
    name: str  # for messages
    tokens: Ints
    starts: Ints  # int64 [documents + 1]; the last is len(tokens)
    vocab_size: int
    marks: Ints | None = None  # one of PLAIN, ANSWER, PROMPT per token; None if all are PLAIN
    prompts_count: bool = False

    @property
    def documents(self) -> int:
        return len(self.starts) - 1

    @property
    def is_masked(self) -> bool:
        return self.marks is not None and not self.prompts_count

    def counts(self, start: int, stop: int) -> NDArray[np.bool_]:
        """For each token of the range, whether it counts when it is a target."""
        if self.marks is None or self.prompts_count:
            return np.ones(stop - start, np.bool_)
        return np.not_equal(self.marks[start:stop], PROMPT)

    def example(self, start: int, stop: int) -> Example:
        """Every token of the range after its first is a target."""
        tokens = self.checked(start, stop).astype(np.int64)
        return Example(tokens[:-1], np.where(self.counts(start + 1, stop), tokens[1:], IGNORED))

    def check_vocabulary(self) -> None:
        limits = np.iinfo(self.tokens.dtype)
        if limits.min < 0 or limits.max >= self.vocab_size:
            for probe in probes(len(self.tokens)):
                self.checked(probe.start, probe.stop)
                release(self.tokens)

    def checked(self, start: int, stop: int) -> Ints:
        """The tokens of the range, which must be in the vocabulary."""
        tokens = self.tokens[start:stop]
        if int(tokens.min()) < 0 or int(tokens.max()) >= self.vocab_size:
            wide = tokens.astype(np.int64)
            first = int(np.argmax((wide < 0) | (wide >= self.vocab_size)))
            raise UserError(
                f"{self.name}: token {wide[first]} at position {start + first:,} is beyond the "
                f"model's vocabulary of {self.vocab_size}. Tokenize the data with this model's "
                "tokenizer or, for a new model, raise --vocab_size."
            )
        return tokens


def probes(length: int) -> list[slice]:
    """Slices that cover a short array, and sample a long one evenly."""
    step = max(_PROBE_TOKENS, -(-length // _PROBES))
    return [slice(start, start + _PROBE_TOKENS) for start in range(0, length, step)]


def release(array: Ints | None) -> None:
    """Unloads the pages of a mapped array, so that a sweep over a file does not gather them all."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)


def map_array(path: Path, dtype: DTypeLike) -> Ints:
    """A file of bare numbers, mapped read-only."""
    if path.stat().st_size == 0:  # mmap refuses empty files
        return np.zeros(0, dtype)
    return np.asarray(np.memmap(path, dtype, mode="r"))
