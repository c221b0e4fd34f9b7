"""Shows documents as the model will see them, and how they fit the context."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from rwkv_peft.data.corpus import Corpus, Ints
from rwkv_peft.data.opening import Opened
from rwkv_peft.data.rows import Rows, Windows, split_documents
from rwkv_peft.data.tokenizers import Tokenizer
from rwkv_peft.terminal import printable

_COLOUR = ("\x1b[32m", "\x1b[0m")
_BRACKETS = ("[[", "]]")
_SHOWN_TOKENS = 2048  # of a document
_SHOWN_CHARACTERS = 400  # of one stretch that counts, or does not
_BAR = 40


def preview(opened: Opened, documents: Rows, samples: int, colour: bool) -> Iterator[str]:
    """The lines to print. `documents` are those in which something counts."""
    corpus = opened.corpus
    opening, closing = _COLOUR if colour else _BRACKETS
    yield f"Tokens that count look {opening}like this{closing}; <end> closes a document."
    chosen = np.unique(np.linspace(0, len(documents) - 1, samples).astype(np.int64))
    for start, stop in documents[chosen]:
        number = np.searchsorted(corpus.starts, start, side="right")
        yield f"\n--- Document {number:,}: {stop - start:,} tokens"
        shown = min(stop, start + _SHOWN_TOKENS)
        stretches = _stretches(corpus, start, shown, opened.vocabulary.tokenizer)
        text = "".join(opening + text + closing if counts else text for text, counts in stretches)
        yield text + " ..." * (shown < stop)
    yield "\nDocuments by length in tokens:"
    yield from _histogram(documents.lengths + 1)
    yield f"\n{_fit(opened, documents)}"


def _stretches(
    corpus: Corpus, start: int, stop: int, tokenizer: Tokenizer | None
) -> Iterator[tuple[str, bool]]:
    """The text of each run of tokens that count, or do not."""
    tokens, counts = corpus.checked(start, stop).tolist(), corpus.counts(start, stop)
    counts[0] = False  # nothing comes before it
    if tokenizer is None:
        texts = [f"{token} " for token in tokens]
    else:
        decoder = tokenizer.stream_decoder()
        texts = ["<end>" if t == tokenizer.end_token else decoder.step(t) for t in tokens]
    for first, last in pairwise([0, *(np.flatnonzero(np.diff(counts)) + 1), len(tokens)]):
        text, half = "".join(texts[first:last]), _SHOWN_CHARACTERS // 2
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[:half]} ... {text[-half:]}"
        yield printable(text), bool(counts[first])


def _histogram(lengths: Ints) -> Iterator[str]:
    """A bar for each power of two."""
    powers = np.ceil(np.log2(lengths)).astype(np.int64)
    counts = np.bincount(powers)
    for power in range(powers.min(), len(counts)):
        bar = "#" * -(-_BAR * counts[power] // counts.max())
        span = f"{2**power // 2 + 1:,} to {2**power:,}"
        yield f"{span:>22} {counts[power]:>11,} {bar}".rstrip()
    median, mean = np.median(lengths), lengths.mean()
    yield f"Median {median:,.0f}, mean {mean:,.0f}, longest {lengths.max():,}."


def _fit(opened: Opened, documents: Rows) -> str:
    ctx_len = opened.recipe.settings.ctx_len
    split = np.count_nonzero(documents.lengths > ctx_len)
    rows = split_documents(opened.corpus, documents, ctx_len)
    text = (
        f"--ctx_len {ctx_len} splits {split:,} of {len(documents):,} documents, "
        f"giving {len(rows):,} rows."
    )
    if split:
        text += f" --ctx_len {documents.lengths.max()} would split none."
    if opened.dataload() != "get":
        return text
    start, stop = opened.stream.start, opened.stream.stop
    windows = len(Windows(start, stop, ctx_len)) if stop - start > ctx_len else 0
    return f"It is read as a stream, in {windows:,} windows. With --dataload pad, {text}"
