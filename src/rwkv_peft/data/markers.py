"""`--loss_mask qa` and `se`: finds the answers in plain text from the bytes of its tokens."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rwkv_peft.data.corpus import ANSWER, PROMPT, Ints, release
from rwkv_peft.data.tokenizers import Tokenizer

_BLOCK_TOKENS = 1 << 18


@dataclass(frozen=True)
class Markers:
    """Counting starts after a match of the group `on`, and stops where any other match begins."""

    pattern: re.Pattern[bytes]
    reach: int  # the most bytes that a match looks at
    labels: bool  # whether a match must begin a turn

    @classmethod
    def turns(cls) -> "Markers":
        return cls(
            re.compile(rb"(?P<on>Assistant:|Response:)|User:|System:|Instruction:"), 16, True
        )

    @classmethod
    def between(cls, on: str, off: str) -> "Markers":
        choices = [b"(?P<on>%s)" % re.escape(on.encode()), re.escape(off.encode())]
        # If one marker begins the other, the longer is tried first.
        pattern = b"|".join(choices if len(on) >= len(off) else reversed(choices))
        return cls(re.compile(pattern), len((on + off).encode()), False)


def find_answers(
    tokens: Ints, starts: Ints, markers: Markers, tokenizer: Tokenizer
) -> Iterator[Ints]:
    """ANSWER or PROMPT for each token, a block at a time. A document begins as a prompt."""
    state = PROMPT
    for start in range(0, len(tokens), _BLOCK_TOKENS):
        stop = min(start + _BLOCK_TOKENS, len(tokens))
        first, last = max(start - markers.reach, 0), stop + markers.reach
        beginnings = starts[np.searchsorted(starts, first) : np.searchsorted(starts, last)]
        switches = _switches(tokens[first:last], beginnings - first, markers, tokenizer)
        inside = sorted(at + first for at in switches if start <= at + first < stop)
        states = [state, *(switches[at - first] for at in inside)]
        yield np.repeat(np.array(states, np.uint8), np.diff([start, *inside, stop]))
        state = states[-1]
        release(tokens)


def _switches(
    tokens: Ints, beginnings: Ints, markers: Markers, tokenizer: Tokenizer
) -> dict[int, int]:
    """The tokens at which the mark changes, and what to."""
    if tokenizer.end_token is not None:  # a stream may have ends that no index lists
        beginnings = np.union1d(beginnings, np.flatnonzero(tokens == tokenizer.end_token) + 1)
    # Ids beyond the tokenizer's spell nothing, like its end token.
    pieces = [*tokenizer.pieces, b""]
    known = np.minimum(tokens.astype(np.int64), tokenizer.vocab_size)
    text = b"".join(map(pieces.__getitem__, known.tolist()))
    offsets = np.cumsum(np.append(0, np.append(tokenizer.piece_lengths, 0)[known]))
    openings = set(offsets[beginnings].tolist())

    switches = {}
    for match in markers.pattern.finditer(text):
        if markers.labels and not _begins_turn(match, openings):
            continue
        if match.lastgroup == "on":
            # The token that holds the byte after the marker, or an end token that comes before it.
            after = int(offsets.searchsorted(match.end()))
            switches[after - int(offsets[after] > match.end())] = ANSWER
        else:
            # The first token that begins within the marker; not an end token before it.
            before = int(offsets.searchsorted(match.start(), side="right")) - 1
            switches[before + int(offsets[before] < match.start())] = PROMPT
    return switches | dict.fromkeys(beginnings.tolist(), PROMPT)


def _begins_turn(match: re.Match[bytes], openings: set[int]) -> bool:
    """People also type chats without blank lines. The other labels are too common for that."""
    start, text = match.start(), match.string
    if start in openings or (start - 1 in openings and text[start - 1] == ord(" ")):
        return True
    is_chat = match.group() in (b"User:", b"Assistant:")
    return text.endswith(b"\n" if is_chat else (b"\n\n", b"\n\r\n"), 0, start)
