"""Text in, streamed text out."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence

from rwkv_peft.config.inference import SamplingSettings
from rwkv_peft.data.tokenizers import Tokenizer
from rwkv_peft.inference.decoder import Decoder, decoding
from rwkv_peft.models.rwkv import RWKV


def generate(
    model: RWKV,
    tokenizer: Tokenizer,
    prompt: str,
    sampling: SamplingSettings,
    cuda_graph: bool = True,
) -> Generator[str, None, None]:
    """Pieces of the text that follows `prompt`, as they are made. Safe in the middle of training.

    The text is the model's own: pass it through `terminal.printable` before showing it.
    """
    with decoding(model, sampling, cuda_graph) as decoder:
        yield from until_stop(continuation(decoder, tokenizer, prompt), sampling.stop)


def continuation(decoder: Decoder, tokenizer: Tokenizer, prompt: str) -> Iterator[str]:
    """The text of each token, up to the end of the document or the decoder's `max_tokens`."""
    # With no prompt, the model starts as it would after another document.
    tokens = decoder.tokens(tokenizer.encode(prompt) or [tokenizer.end_token or 0])
    text = tokenizer.stream_decoder()
    for token in itertools.islice(tokens, decoder.sampling.max_tokens):
        if token == tokenizer.end_token:
            break
        yield text.step(token)
    yield text.finish()


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text up to the first stop string, holding back only what may turn out to begin one."""
    held = ""
    for piece in pieces:
        held += piece
        found = [held.index(stop) for stop in stops if stop in held]
        if found:
            held = held[: min(found)]
            break
        safe = next(
            (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in stops)),
            len(held),
        )
        if safe:
            yield held[:safe]
        held = held[safe:]
    if held:
        yield held
