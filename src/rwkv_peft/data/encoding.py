"""Tokenizes documents whole, and marks their answers by byte offsets."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from rwkv_peft.data.chat import Document
from rwkv_peft.data.corpus import ANSWER, PLAIN, PROMPT, Ints
from rwkv_peft.data.documents import Block
from rwkv_peft.data.tokenizers import Tokenizer


class Chunk(NamedTuple):
    """A stretch of a corpus."""

    tokens: Ints
    ends: Ints  # where documents end within it
    marks: Ints | None = None


def encode(block: Block, tokenizer: Tokenizer) -> Chunk:
    encoded = tokenizer.encode_batch(block.texts)
    ends = np.cumsum(np.fromiter(map(len, encoded), np.int64, len(encoded)))
    tokens = np.concatenate(encoded, dtype=np.int32)
    if not block.closed:
        return Chunk(tokens, ends[:0])
    if tokenizer.end_token is not None:
        tokens = np.insert(tokens, ends, tokenizer.end_token)
        ends += np.arange(1, len(ends) + 1)
    if all(answers is None for answers in block.answers):
        return Chunk(tokens, ends)
    return Chunk(tokens, ends, _marks(block, tokens, ends, tokenizer))


def _marks(block: Block, tokens: Ints, ends: Ints, tokenizer: Tokenizer) -> Ints:
    """A token is part of an answer if any of its bytes is."""
    starts = np.append(0, ends[:-1])
    offsets = np.zeros(len(tokens) + 1, np.int64)
    np.cumsum(tokenizer.piece_lengths[tokens], out=offsets[1:])

    edge_counts = [len(answers or ()) for answers in block.answers]
    owners = np.repeat(np.arange(len(ends)), edge_counts)
    edges = np.fromiter(chain.from_iterable(filter(None, block.answers)), np.int64)
    # SentencePiece begins a text with a space that is not in it.
    sizes = [len(text) if text.isascii() else len(text.encode()) for text in block.texts]
    surplus = offsets[ends] - offsets[starts] - sizes
    for index in np.flatnonzero(surplus == 1):
        first = tokenizer.pieces[tokens[starts[index]]]
        surplus[index] -= first.startswith(b" ") and not block.texts[index].startswith(" ")
    positions = edges + (offsets[ends] - sizes)[owners]
    spans = np.empty_like(edges)
    spans[0::2] = np.searchsorted(offsets, positions[0::2], side="right") - 1
    spans[1::2] = np.minimum(np.searchsorted(offsets, positions[1::2]), ends[owners[1::2]])

    # Where the tokens do not spell the text, the tokenizer has normalised it and offsets are void.
    for index in np.flatnonzero(surplus):
        document = Document(block.texts[index], block.answers[index])
        whole = tokens[starts[index] : ends[index]]
        spans[owners == index] = starts[index] + _by_prefixes(document, whole, tokenizer)

    is_plain = [answers is None for answers in block.answers]
    marks = np.repeat(np.where(is_plain, PLAIN, PROMPT).astype(np.uint8), ends - starts)
    for start, stop in spans.reshape(-1, 2).tolist():
        marks[start:stop] = ANSWER
    return marks


def _by_prefixes(document: Document, tokens: Ints, tokenizer: Tokenizer) -> Ints:
    """Finds each edge among the tokens by tokenizing the text before it."""
    text = document.text.encode()
    edges = document.answers or ()
    found = np.full(len(edges), len(tokens))
    prefixes = (text[:edge].decode() for edge in edges if edge <= len(text))
    for index, prefix in enumerate(prefixes):
        ours = np.array(tokenizer.encode(prefix)[: len(tokens)], np.int64)
        same = int(np.append(ours == tokens[: len(ours)], False).argmin())
        if index % 2:
            # The answer's last tokens merge with what follows: take those that spell as much.
            lengths = tokenizer.piece_lengths
            spelled = np.cumsum(np.append(0, lengths[tokens[same:]]))
            same += int(np.searchsorted(spelled, lengths[ours[same:]].sum()))
        found[index] = min(same, len(tokens))
    return found
