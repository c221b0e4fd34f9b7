"""Training batches by sample index, and evaluation batches by length."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice

import numpy as np

from rwkv_peft.data import order
from rwkv_peft.data.batch import Batch, packed, padded
from rwkv_peft.data.buckets import aligned, choose_buckets
from rwkv_peft.data.corpus import Corpus, Ints
from rwkv_peft.data.rows import Rows, Windows, counted_targets

# Beyond this many samples, `planned` stops looking and allows for the longest batch possible.
_PLANNED_SAMPLES = 1 << 21


@dataclass(frozen=True)
class Samples:
    """Sample i is in pass i // len(self). A pass has each row once."""

    corpus: Corpus
    rows: Rows | Windows
    tokens: int  # in one pass
    micro_bsz: int
    row_length: int  # no row has more inputs
    ragged: bool = False  # pad to the batch's longest row, not to `row_length`
    buckets: tuple[int, ...] = ()  # lengths of packed batches, ascending; none if not packed
    shuffle: bool = True
    magic_prime: int | None = None  # if set, the order is that of staged pre-training

    def __len__(self) -> int:
        return self.magic_prime or len(self.rows)

    @property
    def packed(self) -> bool:
        return bool(self.buckets)

    @property
    def largest_batch(self) -> tuple[int, int]:
        return (1, self.buckets[-1]) if self.packed else (self.micro_bsz, self.row_length)

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """Every `(B, T)` that occurs, largest first; none if lengths vary freely."""
        if self.packed:
            return tuple((1, length) for length in reversed(self.buckets))
        return () if self.ragged else (self.largest_batch,)

    def batch(self, indices: Sequence[int], seed: int) -> Batch:
        """At most `micro_bsz` samples. With fewer, the batch keeps a usual shape."""
        rows = self._rows_at(np.asarray(indices, np.int64), seed)
        examples = [self.corpus.example(start, stop) for start, stop in rows]
        if self.packed:
            total = int(rows.lengths.sum())
            lengths = (*self.buckets, aligned(total))  # the last is for a batch outside the plan
            length = lengths[bisect_left(self.buckets, total)]
            return packed(examples, length, self.micro_bsz)
        length = int(rows.lengths.max(initial=1)) if self.ragged else self.row_length
        return padded(examples, (self.micro_bsz, length))

    def planned(self, seed: int, batches: Iterable[range]) -> "Samples":
        """The same samples, with packed lengths fitted to the micro-batches of one run.

        The longest of them is usually far below `micro_bsz * ctx_len`, and memory need only hold
        that one.
        """
        if not self.packed:
            return self
        batches = iter(batches)
        first = list(islice(batches, max(1, _PLANNED_SAMPLES // self.micro_bsz)))
        indices = np.fromiter(chain.from_iterable(first), np.int64)
        ends = np.cumsum([0, *map(len, first)])
        totals = np.diff(np.append(0, self._rows_at(indices, seed).lengths.cumsum())[ends])
        if not first or next(batches, None) is not None:
            totals = np.append(totals, self.micro_bsz * self.row_length)
        return replace(self, buckets=choose_buckets(np.maximum(totals, 1)))

    def _rows_at(self, indices: Ints, seed: int) -> Rows:
        if self.magic_prime:
            return self.rows[order.cubic(indices, self.magic_prime)]
        if self.shuffle:
            return self.rows[order.shuffled(indices, len(self), seed)]
        return self.rows[indices % len(self)]


@dataclass(frozen=True)
class Evaluation:
    """Rows that are each scored from a fresh state."""

    corpus: Corpus
    rows: Rows

    @cached_property
    def counted(self) -> int:
        return int(counted_targets(self.corpus, self.rows).sum())

    def batches(self, max_tokens: int = 8192) -> Iterator[Batch]:
        """Padded batches of at most `max_tokens`. A longer row comes alone, and whole.

        Rows go by length, so that little is padding.
        """
        group: list[tuple[int, int]] = []
        longest = 0
        for start, stop in self.rows[np.argsort(self.rows.lengths, kind="stable")]:
            length = stop - start - 1
            if group and (len(group) + 1) * max(longest, length) > max_tokens:
                yield self._batch(group, longest)
                group, longest = [], 0
            group.append((start, stop))
            longest = max(longest, length)
        if group:
            yield self._batch(group, longest)

    def _batch(self, group: list[tuple[int, int]], length: int) -> Batch:
        return padded([self.corpus.example(*row) for row in group], (len(group), length))
