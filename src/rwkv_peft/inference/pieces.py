"""Running a model over text of any length in bounded memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from rwkv_peft.models.rwkv import RWKV, State

# Enough tokens at once to keep a card busy; their activations take under 1 GiB at 7B.
PIECE_TOKENS = 4096

NOT_FINITE = (
    "The model's output is NaN or infinite: its weights are broken, or they overflow "
    "--precision fp16. Try --precision fp32, or an earlier checkpoint."
)


@contextmanager
def without_dropout(model: RWKV) -> Iterator[None]:
    """Evaluation mode, leaving a model that is in the middle of training as it was."""
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)


def in_pieces(
    model: RWKV, tokens: Tensor, state: State | None = None
) -> Iterator[tuple[slice, Tensor, State]]:
    """For consecutive pieces of tokens [B, T]: their positions, hidden states and the new state."""
    rows, length = tokens.shape
    step = max(1, PIECE_TOKENS // rows)
    for start in range(0, length, step):
        positions = slice(start, start + step)
        hidden, state = model(tokens[:, positions].contiguous(), state)
        yield positions, hidden, state
