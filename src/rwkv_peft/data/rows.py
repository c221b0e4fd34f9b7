"""Cuts a corpus into the ranges of tokens that samples are made of."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rwkv_peft.data.corpus import PROMPT, Corpus, Ints, release

_DOCUMENTS_AT_ONCE = 4096


@dataclass(frozen=True)
class Rows:
    """Row i is tokens starts[i]:stops[i]. Each token after the first is a target."""

    starts: Ints
    stops: Ints

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, chosen: Ints) -> "Rows":
        return Rows(self.starts[chosen], self.stops[chosen])

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(map(int, self.starts), map(int, self.stops), strict=True)

    @property
    def lengths(self) -> Ints:
        return self.stops - self.starts - 1


@dataclass(frozen=True)
class Windows:
    """Full rows along tokens start:stop. The last reaches back into the one before it."""

    start: int
    stop: int
    ctx_len: int

    def __len__(self) -> int:
        return -(-(self.stop - self.start - 1) // self.ctx_len)

    def __getitem__(self, chosen: Ints) -> Rows:
        starts = np.minimum(self.start + chosen * self.ctx_len, self.stop - self.ctx_len - 1)
        return Rows(starts, starts + self.ctx_len + 1)


def document_rows(corpus: Corpus, documents: range) -> Rows:
    """Each document whole."""
    starts = corpus.starts[documents.start : documents.stop + 1]
    return Rows(starts[:-1], starts[1:])


def counted_targets(corpus: Corpus, rows: Rows) -> Ints:
    """How many targets count in each row. The rows are in the corpus's order."""
    if not corpus.is_masked:
        return np.maximum(rows.lengths, 0)
    counted = np.zeros(len(rows), np.int64)
    for first in range(0, len(rows), _DOCUMENTS_AT_ONCE):
        group = slice(first, first + _DOCUMENTS_AT_ONCE)
        starts, stops = rows.starts[group], rows.stops[group]
        base = int(starts[0])
        runs = _runs(corpus, base, int(stops[-1]))
        counted[group] = _before(runs, stops) - _before(runs, np.minimum(starts + 1, stops))
        release(corpus.marks)
    return counted


def _runs(corpus: Corpus, start: int, stop: int) -> Ints:
    """`[runs, 2]`: where each run of counted tokens starts and stops."""
    edges = np.flatnonzero(np.diff(corpus.counts(start, stop), prepend=False, append=False))
    return edges.reshape(-1, 2) + start


def _before(runs: Ints, positions: Ints) -> Ints:
    """How many tokens of the runs lie before each position."""
    begun = np.searchsorted(runs[:, 0], positions)
    sizes = np.cumsum(np.append(0, runs[:, 1] - runs[:, 0]))
    overhang = np.maximum(np.append(0, runs[:, 1])[begun] - positions, 0)
    return np.asarray(sizes[begun] - overhang, np.int64)


def split_documents(corpus: Corpus, documents: Rows, ctx_len: int) -> Rows:
    """Rows of at most `ctx_len` inputs in which each counted token is a target once."""
    is_long = documents.lengths > ctx_len
    if not is_long.any():
        return documents
    if corpus.marks is None:
        return split_evenly(documents, ctx_len)
    pieces = [
        piece
        for start, stop in documents[np.flatnonzero(is_long)]
        for piece in _split_at_turns(corpus, start, stop, ctx_len)
    ]
    starts, stops = np.array(pieces, np.int64).reshape(-1, 2).T
    rows = Rows(
        np.append(documents.starts[~is_long], starts), np.append(documents.stops[~is_long], stops)
    )
    return rows[np.argsort(rows.starts)]


def split_evenly(documents: Rows, ctx_len: int) -> Rows:
    """A row continues from the last token of the row before it."""
    pieces = -(-documents.lengths // ctx_len)
    within = np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)
    starts = np.repeat(documents.starts, pieces) + within * ctx_len
    return Rows(starts, np.minimum(starts + ctx_len + 1, np.repeat(documents.stops, pieces)))


def _split_at_turns(
    corpus: Corpus, start: int, stop: int, ctx_len: int
) -> Iterator[tuple[int, int]]:
    """Each row ends where an answer ends, unless one exchange alone is too long."""
    assert corpus.marks is not None
    is_prompt = corpus.marks[start:stop] == PROMPT
    turns = np.flatnonzero(is_prompt[1:] & ~is_prompt[:-1]) + start + 1
    runs = _runs(corpus, start + 1, stop)
    while (run := int(np.searchsorted(runs[:, 1], start + 1, side="right"))) < len(runs):
        first, end = runs[run].tolist()
        if first > start + ctx_len:
            # A row of prompt alone teaches nothing. Keep the part that is nearest its answer.
            start = min(end - 1 - ctx_len, first - max(1, ctx_len // 2))
        cut = min(start + ctx_len + 1, stop)
        turn = int(np.searchsorted(turns, cut, side="right")) - 1
        at_turn = cut < stop and turn >= 0 and turns[turn] > max(first, start + 1)
        if at_turn:
            cut = int(turns[turn])
        yield start, cut
        # The token at the cut needs one before it only if it is a target.
        start = cut if at_turn and not corpus.prompts_count else cut - 1
