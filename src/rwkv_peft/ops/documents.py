"""Runs a torch reference, which knows only rows, over the documents of a packed row."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

# (activations [B, T, ...], first state [B, ...]) -> (outputs [B, T, ...], last state [B, ...])
Recurrence = Callable[[Sequence[Tensor], Tensor], tuple[Tensor, Tensor]]


def document_count(activation: Tensor, bounds: Tensor | None) -> int:
    """How many states go in and come out: one per document of a packed row, else one per row."""
    return activation.shape[0] if bounds is None else bounds.shape[0] - 1


def over_documents(
    recurrence: Recurrence, activations: Sequence[Tensor], state: Tensor, bounds: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Give each document its own state. Reads `bounds` on the host: a CUDA graph cannot hold it.

    The recurrence never sees an empty document; its state passes through.
    """
    if bounds is None:
        return recurrence(activations, state)
    lengths = [end - start for start, end in pairwise(bounds.tolist())]
    documents = zip(*(x.split(lengths, dim=1) for x in activations), strict=True)
    outputs, states = [], []
    for document, last, length in zip(documents, state.split(1), lengths, strict=True):
        if length:
            output, last = recurrence(document, last)
            outputs.append(output)
        states.append(last)
    return torch.cat(outputs, dim=1), torch.cat(states)
