"""A conversation in the format that training uses."""

from collections.abc import Iterable, Iterator

from rwkv_peft.data.chat import ASSISTANT, SYSTEM, TURN_SEPARATOR, USER, Turn, render_prompt
from rwkv_peft.data.tokenizers import Tokenizer
from rwkv_peft.inference.decoder import Decoder
from rwkv_peft.inference.generate import continuation, until_stop

# An answer may hold blank lines. It ends where the model starts another turn.
_NEXT_TURN = tuple(f"{TURN_SEPARATOR}{role}:" for role in (USER, ASSISTANT, SYSTEM))


class Conversation:
    """Each prompt is the whole conversation; the decoder reads only what is new in it."""

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer, system: str = "") -> None:
        self._decoder, self._tokenizer = decoder, tokenizer
        self._opening = [Turn(SYSTEM, system)] if system.strip() else []
        self.turns = list(self._opening)

    @property
    def was_cut_short(self) -> bool:
        """Whether the last answer used all of `max_tokens`."""
        return self._decoder.written == self._decoder.sampling.max_tokens

    def reset(self) -> None:
        self.turns = list(self._opening)

    def take_back(self) -> str | None:
        """Forgets the last exchange, and returns the user's part of it if there was one."""
        if self.turns == self._opening:
            return None
        question = self.turns[-2].content
        del self.turns[-2:]
        return question

    def reply(self, message: str) -> Iterator[str]:
        """Streams the answer. What has been given of it counts, even if the caller stops early."""
        self._tokenizer.encode(message)  # refuses what a terminal sent in another encoding
        asked = [*self.turns, Turn(USER, message)]
        text = continuation(self._decoder, self._tokenizer, render_prompt(asked))
        answer = ""
        for piece in _stripped(until_stop(text, _NEXT_TURN + self._decoder.sampling.stop)):
            answer += piece
            self.turns = [*asked, Turn(ASSISTANT, answer)]
            yield piece
        self.turns = [*asked, Turn(ASSISTANT, answer)]


def _stripped(pieces: Iterable[str]) -> Iterator[str]:
    """`str.strip` for a stream."""
    held, started = "", False
    for piece in pieces:
        held = held + piece if started else piece.lstrip()
        if visible := held.rstrip():
            yield visible
            held, started = held[len(visible) :], True
