"""Launches the kernels that find the documents where fp16 is too coarse, and do them again.

The choice stays on the card: every launch happens each time, and most end at once.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rwkv_peft.ops.kernels.chunks import slot_count
from rwkv_peft.ops.kernels.wkv7_cancellation import Squares, wkv7_verdict_kernel
from rwkv_peft.ops.kernels.wkv7_redo import (
    RUN,
    SPAN,
    Kept,
    wkv7_redo_gradient_kernel,
    wkv7_redo_output_kernel,
)
from rwkv_peft.ops.wkv7 import Wkv7Inputs, Wkv7Parameters

# Programs that redo gradients: two on each multiprocessor of an H100.
_REDO_PROGRAMS = 264

type Tensors = tuple[Tensor | None, ...]


class Findings(NamedTuple):
    """What the forward pass hands to the backward one."""

    overlaps: Tensor  # [slots, H]
    redone: Tensor  # [documents]


def needs_guard(r: Tensor) -> bool:
    """Within a single token, nothing cancels."""
    return r.dtype != torch.float32 and r.shape[1] > 1


class Guard:
    """For one pass. The chunk kernels fill `overlaps` going forward, and `squares` going back."""

    def __init__(
        self,
        inputs: Wkv7Inputs,
        p: Wkv7Parameters,
        layout: tuple[Any, ...],
        slots: int,
        forward: Findings | None,
    ) -> None:
        """`forward` is None for the forward pass itself."""
        self._inputs, self._p, self._layout = inputs, p, layout
        # Packed rows leave some slots unused.
        blank = inputs.r.new_empty if layout[0] is None else inputs.r.new_zeros
        sums = partial(blank, slots, inputs.r.shape[2], dtype=torch.float32)
        self.overlaps = forward.overlaps if forward else sums()
        self._redone = forward.redone if forward else None
        self.squares = Squares(sums(), sums()) if forward else None

    def verdict(self) -> Tensor:
        """Which documents to do again."""
        redo = self.overlaps.new_empty(self._layout[1], dtype=torch.bool)
        found = self.overlaps, self.squares, self._redone
        sizes = self.overlaps.numel(), len(self._inputs.r)
        wkv7_verdict_kernel[redo.shape](
            self._inputs, *found, redo, *sizes, *self._layout, num_warps=16
        )
        return redo

    def redo_output(self, ends: Tensors, y: Tensor, options: dict[str, int]) -> Findings:
        redo = self.verdict()
        wkv7_redo_output_kernel[(len(redo) * y.shape[2],)](
            self._inputs, self._p, redo, ends, y, *self._layout, **options
        )
        return Findings(self.overlaps, redo)

    def redo_gradients(
        self,
        ends: Tensors,
        first_state: Tensor | None,
        incoming: tuple[Tensor, Tensor],
        outgoing: tuple[Wkv7Inputs, Tensors],
        options: dict[str, int],
    ) -> None:
        """`incoming` is dy and d_bonus; `outgoing` the inputs' gradients and the parameters'."""
        redo, r = self.verdict(), self._inputs.r
        heads, size = r.shape[2:]
        programs = min(len(redo), max(_REDO_PROGRAMS // heads, 1)) * heads
        kept = Kept(
            self.overlaps.new_empty(slot_count(r, self._layout[0], SPAN.value), heads, size, size),
            self.overlaps.new_empty(programs, SPAN.value // RUN.value, size, size),
            self.overlaps.new_empty(programs, SPAN.value, size),
        )
        wkv7_redo_gradient_kernel[(programs,)](
            self._inputs,
            self._p,
            redo,
            ends,
            first_state,
            kept,
            incoming,
            *outgoing,
            *self._layout,
            **options,
        )
