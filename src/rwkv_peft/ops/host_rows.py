"""Tables `[rows, width]` that stay in host memory, of which only some rows cross the bus.

With `fused`, the card itself reads and writes the pinned table. The torch paths wait for the card
to learn the rows, and then work on the host.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rwkv_peft.ops.adamw import AdamBuffers, AdamRates, adamw_

# Gradients that may be on their way out at once: a layer's values and keys.
GRADIENTS_IN_FLIGHT = 2
# The host updates this many values at a time, so that they stay in its caches.
_HOST_PIECE = 2**19


def host_like(table: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Room for a table in host memory that `device` can reach."""
    return torch.empty(table.shape, dtype=dtype or table.dtype, pin_memory=device.type == "cuda")


class Transfer:
    """Runs `work` beside the current stream, after all that is queued there.

    `tensor`, and what `work` refers to, belong to the current stream. They are held here, so that
    their memory is not reused before `wait`.
    """

    def __init__(self, tensor: Tensor, work: Callable[[], object], direction: str) -> None:
        self._tensor, self._work = tensor, work
        self._done = None
        if tensor.is_cuda:
            stream = _stream(tensor.device, direction)
            stream.wait_stream(torch.cuda.current_stream(tensor.device))
            with torch.cuda.stream(stream):
                work()
            self._done = stream.record_event()
        else:
            work()

    def wait(self) -> Tensor:
        """Orders the current stream after the work. The host does not wait."""
        if self._done is not None:
            torch.cuda.current_stream(self._tensor.device).wait_event(self._done)
        return self._tensor


@functools.cache
def _stream(device: torch.device, direction: str) -> torch.cuda.Stream:
    """The bus carries both directions at once, so each has a stream."""
    return torch.cuda.Stream(device, priority=-1)


def fetch_rows(
    table: Tensor, wanted: Tensor | None, like: Tensor, *, fused: bool
) -> Callable[[], Tensor]:
    """Starts to bring the `wanted` rows (bool `[rows]`, or None for all) to `like`'s device.

    Returns a function, which must be called, that gives `[rows, width]` in `like`'s dtype. Rows
    that were not wanted are zero, unless the table is on the card already.
    """
    source: Tensor = getattr(table, "working", table).detach()
    if source.is_cuda or (wanted is None and like.is_cpu):
        return lambda: source.to(like.dtype)
    out = like.new_empty(table.shape)

    def work() -> None:
        if wanted is None or like.is_meta:
            out.copy_(source, non_blocking=True)
        elif fused:
            from rwkv_peft.ops.kernels.host_rows import launch_fetch_rows

            launch_fetch_rows(source, wanted, out)
        else:
            rows = wanted.nonzero()[:, 0]
            out.zero_().index_copy_(0, rows, source[rows.cpu()].to(out))

    return Transfer(out, work, "in").wait


class RowGradient(NamedTuple):
    """A table's gradient: fp32 `total` beside the table, and each row's `norms` on the device.

    A row whose norm is 0 has no gradient, whatever `total` holds there, so nothing is cleared.
    """

    total: Tensor
    norms: Tensor


def add_rows_(gradient: RowGradient, addend: Tensor, *, fused: bool) -> None:
    """Adds the rows of fp32 `addend` that are not zero."""
    total, norms = gradient
    if fused:
        from rwkv_peft.ops.kernels.host_rows import launch_add_rows

        launch_add_rows(total, norms, addend)
        return
    rows = addend.norm(dim=1).nonzero()[:, 0]
    there = rows.to(total.device)
    earlier = torch.where(norms[rows, None].to(total.device) != 0, total[there], 0)
    summed = earlier + addend[rows].to(total.device)
    total[there] = summed
    norms[rows] = summed.norm(dim=1).to(norms.device)


class Outbox:
    """Sends gradients to their tables while the backward pass goes on."""

    def __init__(self) -> None:
        self._in_flight: deque[Transfer] = deque()

    def send(self, gradient: RowGradient, addend: Tensor, *, fused: bool) -> None:
        self.flush(GRADIENTS_IN_FLIGHT - 1)
        work = functools.partial(add_rows_, gradient, addend, fused=fused)
        self._in_flight.append(Transfer(addend, work, "out"))

    def flush(self, leaving: int = 0) -> None:
        while len(self._in_flight) > leaving:
            self._in_flight.popleft().wait()


def adamw_rows_(
    buffers: AdamBuffers, norms: Tensor, rates: AdamRates, controls: Tensor, *, fused: bool
) -> None:
    """`adamw_` on the rows of `[rows, width]` buffers that have a gradient, which it then drops.

    The other rows keep their weights and moments exactly.
    """
    if fused:
        from rwkv_peft.ops.kernels.host_rows import launch_adamw_rows

        launch_adamw_rows(buffers, norms, rates, controls)
    else:
        weight, grad, exp_avg, exp_avg_sq, working = buffers
        touched, controls = norms.nonzero()[:, 0].to(weight.device), controls.to(weight.device)
        for rows in touched.split(max(1, _HOST_PIECE // weight.shape[1])):
            piece = [table.index_select(0, rows) for table in (weight, grad, exp_avg, exp_avg_sq)]
            adamw_(AdamBuffers(*(part.view(-1) for part in piece)), rates, controls, "torch")
            weight[rows], _, exp_avg[rows], exp_avg_sq[rows] = piece
            if working is not None:
                working[rows] = piece[0].to(working.dtype)
    norms.zero_()
