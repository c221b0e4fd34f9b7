"""Launches the kernels that find the documents where bf16 is too coarse, and do them again.

The choice stays on the card: every launch happens each time, and most end at once.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.kernels.chunks import slot_count
from rwkv_peft.ops.kernels.wkv7_cancellation import RULES, Watch, wkv7_verdict_kernel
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


def needs_guard(r: Tensor) -> bool:
    """Within a single token, nothing cancels."""
    return r.dtype != torch.float32 and r.shape[1] > 1


def blank_sums(like: Tensor, bounds: Tensor | None, *shape: int) -> Tensor:
    """Zeros for packed rows, which leave some slots unused."""
    return (like.new_empty if bounds is None else like.new_zeros)(shape, dtype=torch.float32)


class Guard:
    """For one pass. The chunk kernels fill `overlaps` going forward, and the `watches`."""

    def __init__(
        self,
        inputs: Wkv7Inputs,
        p: Wkv7Parameters,
        overlaps: Tensor,
        results: tuple[str, ...],
        layout: tuple[Any, ...],
    ) -> None:
        self._inputs, self._p, self._overlaps, self._layout = inputs, p, overlaps, layout
        self.watches = tuple(
            Watch(
                blank_sums(overlaps, layout[0], *overlaps.shape, 2),
                *map(tl.constexpr, RULES[result]),
            )
            for result in results
        )

    def verdict(self) -> Tensor:
        """Which documents to do again."""
        redo = self._overlaps.new_empty(self._layout[1], dtype=torch.bool)
        v, overlaps = self._inputs.v, self._overlaps
        wkv7_verdict_kernel[redo.shape](
            v, overlaps, self.watches, redo, overlaps.numel(), len(v), *self._layout, num_warps=16
        )
        return redo

    def redo_output(self, ends: Tensors, y: Tensor, options: dict[str, int]) -> None:
        redo = self.verdict()
        wkv7_redo_output_kernel[(len(redo) * y.shape[2],)](
            self._inputs, self._p, redo, ends, y, *self._layout, **options
        )

    def redo_gradients(
        self,
        ends: Tensors,
        states: Tensor,
        incoming: tuple[Tensor, Tensor],
        outgoing: tuple[Wkv7Inputs, Tensors],
        options: dict[str, int],
    ) -> None:
        """`incoming` is dy and d_bonus; `outgoing` the inputs' gradients and the parameters'."""
        redo, r = self.verdict(), self._inputs.r
        heads, size = r.shape[2:]
        programs = min(len(redo), max(_REDO_PROGRAMS // heads, 1)) * heads
        kept = Kept(
            self._overlaps.new_empty(slot_count(r, self._layout[0], SPAN.value), heads, size, size),
            self._overlaps.new_empty(programs, SPAN.value // RUN.value, size, size),
            self._overlaps.new_empty(programs, SPAN.value, size),
        )
        wkv7_redo_gradient_kernel[(programs,)](
            self._inputs,
            self._p,
            redo,
            ends,
            states,
            kept,
            incoming,
            *outgoing,
            *self._layout,
            **options,
        )
