"""What a step or an evaluation is given, and how rows of tokens are laid out in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rwkv_peft.data.corpus import Example, Ints
from rwkv_peft.ops.targets import IGNORED


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # int64 [B, T]
    targets: Tensor  # int64 [B, T]; IGNORED where the token does not count
    bounds: Tensor | None  # int32 [S + 1] when packed (B = 1); the last document is the filler
    counted: int  # targets that count
    real_tokens: int  # inputs that are not padding

    def to(self, device: torch.device | str) -> "Batch":
        bounds = None if self.bounds is None else self.bounds.to(device)
        return replace(
            self, tokens=self.tokens.to(device), targets=self.targets.to(device), bounds=bounds
        )


def padded(examples: Sequence[Example], shape: tuple[int, int]) -> Batch:
    """One example a row. Nothing counts in the padding, or in rows left over."""
    return _lay_out(examples, np.arange(len(examples)) * shape[1], shape, None)


def packed(examples: Sequence[Example], length: int, slots: int) -> Batch:
    """The examples back to back in `[1, length]`. `bounds` has `slots` documents and the filler."""
    sizes = [len(example.tokens) for example in examples] + [0] * (slots - len(examples))
    bounds = np.append(np.cumsum([0, *sizes]), length).astype(np.int32)
    return _lay_out(examples, bounds[: len(examples)], (1, length), torch.from_numpy(bounds))


def _lay_out(
    examples: Sequence[Example], starts: Ints, shape: tuple[int, int], bounds: Tensor | None
) -> Batch:
    # Padding repeats the text. A long run of one token would send RWKV-7 down its slow, exact path.
    text = np.concatenate([np.zeros(1, np.int64), *(example.tokens for example in examples)])
    tokens = np.resize(text, shape[0] * shape[1])
    targets = np.full_like(tokens, IGNORED)
    for example, start in zip(examples, starts, strict=True):
        place = slice(start, start + len(example.tokens))
        tokens[place], targets[place] = example
    return Batch(
        tokens=torch.from_numpy(tokens.reshape(shape)),
        targets=torch.from_numpy(targets.reshape(shape)),
        bounds=bounds,
        counted=int(np.count_nonzero(targets != IGNORED)),
        real_tokens=sum(len(example.tokens) for example in examples),
    )
