"""Tokens in, tokens out: reading a prompt, then one step of the model per token."""

import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from rwkv_peft.config.inference import SamplingSettings
from rwkv_peft.inference.pieces import NOT_FINITE, in_pieces, without_dropout
from rwkv_peft.inference.sampling import sample
from rwkv_peft.models.rwkv import RWKV, LayerState, State
from rwkv_peft.ops.graph import GraphRunner

logger = logging.getLogger(__name__)


class Decoder:
    """Continues prompts, one at a time. The weights must not change while it is in use.

    The step keeps its state in fixed tensors, so that a card can replay it as a CUDA graph:
    launching its hundreds of small kernels from Python takes far longer than they run.
    """

    def __init__(self, model: RWKV, sampling: SamplingSettings, graphs: GraphRunner) -> None:
        self.sampling, self.graphs = sampling, graphs
        self.written = 0  # tokens since the last prompt
        self._model = model
        self._random = random.Random(sampling.seed)
        self._state: State = []
        # The last prompt and the state after it, which a conversation's next turn extends.
        self._prompt: list[int] = []
        self._prompt_state: State | None = None

    def tokens(self, prompt: Sequence[int]) -> Iterator[int]:
        """The endless continuation of a prompt of at least one token."""
        token = self._read(list(prompt))
        self.written = 0
        while True:
            self.written += 1
            yield int(token)
            (token,) = self.graphs(self._step, token, self._draw())
            self.graphs.start_capturing()  # the first step has compiled the kernels

    def _draw(self) -> Tensor:
        return torch.full((1,), self._random.random(), device=self._model.device)

    @torch.no_grad()
    def _read(self, prompt: list[int]) -> Tensor:
        known = len(self._prompt)
        if known >= len(prompt) or prompt[:known] != self._prompt:
            known, self._prompt, self._prompt_state = 0, [], None
        unread = torch.tensor([prompt[known:]], device=self._model.device)
        for piece in in_pieces(self._model, unread, self._prompt_state):
            _, hidden, state = piece
        self._prompt, self._prompt_state = prompt, state
        if not hidden.isfinite().all():
            logger.warning("%s", NOT_FINITE)
        if not self._state:
            self._state = [LayerState(*map(_contiguous_like, layer)) for layer in state]
        return self._advance(hidden[:, -1:], state, self._draw())

    @torch.no_grad()
    def _step(self, token: Tensor, draw: Tensor) -> tuple[Tensor]:
        hidden, state = self._model(token, self._state)
        return (self._advance(hidden, state, draw),)

    def _advance(self, hidden: Tensor, state: State, draw: Tensor) -> Tensor:
        """Keeps `state`, and samples the next token [1, 1] from `hidden` [1, 1, D]."""
        kept, new = ([part for layer in each for part in layer] for each in (self._state, state))
        torch._foreach_copy_(kept, new)
        logits = self._model.logits(hidden).flatten()
        return sample(logits, draw, self.sampling.temperature, self.sampling.top_p)[None]


def _contiguous_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


@contextmanager
def decoding(model: RWKV, sampling: SamplingSettings, cuda_graph: bool = True) -> Iterator[Decoder]:
    """A decoder for the length of the block, after which the card has its memory back."""
    graphs = GraphRunner(model.device, cuda_graph and model.capturable)
    try:
        with without_dropout(model):
            yield Decoder(model, sampling, graphs)
    finally:
        graphs.release()
