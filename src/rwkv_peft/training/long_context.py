"""Train on samples of any length in the GPU memory of one chunk.

The exact gradient takes two sweeps. The first runs forward without gradients and keeps the state
at each boundary. The second goes from the last chunk to the first, runs each again from its state,
and hands the gradient of that state to the chunk before.
"""

from collections.abc import Callable, Sequence

import psutil
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from rwkv_peft.config.train import TrainSettings
from rwkv_peft.data.batch import Batch
from rwkv_peft.errors import UserError
from rwkv_peft.models.rwkv import LayerState
from rwkv_peft.models.shape import ModelShape
from rwkv_peft.ops.graph import GraphRunner, Tensors
from rwkv_peft.ops.targets import IGNORED

# Boundary states beyond this many bytes wait on the host.
DEVICE_STATE_BYTES = 2**28

# A state, or its gradient, travels as one `[layers, ...]` tensor per field of `LayerState`.
_NO_STATE = (None,) * len(LayerState._fields)
_Stacked = Sequence[Tensor | None]


def chunk_length(settings: TrainSettings) -> int:
    return min(settings.hardware.chunk_ctx, settings.data.ctx_len)


def state_bytes(shape: ModelShape, rows: int) -> int:
    """Of one state of all layers."""
    wkv = shape.dim_att * (3 if shape.major == 4 else shape.head_size)
    return 4 * rows * shape.n_layer * (wkv + 2 * shape.n_embd)


def boundary_bytes(shape: ModelShape, settings: TrainSettings) -> int:
    """Of all the states that the longest micro-batch keeps."""
    if settings.hardware.truncate_grad:
        return 0
    boundaries = (settings.data.ctx_len - 1) // chunk_length(settings)
    return boundaries * state_bytes(shape, settings.run.micro_bsz)


def check_host_memory(shape: ModelShape, settings: TrainSettings, ranks_here: int) -> None:
    needed, available = (
        ranks_here * boundary_bytes(shape, settings),
        psutil.virtual_memory().available,
    )
    if needed > available:
        raise UserError(
            f"Long context keeps {needed / 2**30:.1f} GiB of states in host memory, and "
            f"{available / 2**30:.1f} GiB are free. Raise --chunk_ctx, lower --micro_bsz or "
            "--ctx_len, or keep no states with --truncate_grad."
        )


def _stack(state: list[LayerState]) -> Tensors:
    return tuple(torch.stack(field) for field in zip(*state, strict=True))


def _unstack(stacked: _Stacked) -> list[LayerState] | None:
    fields = [field for field in stacked if field is not None]
    return [LayerState(*layer) for layer in zip(*fields, strict=True)] or None


class ChunkedPass:
    """Forward and backward of one micro-batch. All chunks have one shape, and so share graphs."""

    def __init__(
        self,
        module: nn.Module,
        backward: Callable[[Tensor], None],
        run: GraphRunner,
        settings: TrainSettings,
    ) -> None:
        self._module = module
        self._backward = backward
        self._run = run
        self._length = chunk_length(settings)
        self._truncate = settings.hardware.truncate_grad

    def chunks_needed(self, batch: Batch) -> int:
        """Nothing after the last counted token has any effect."""
        counted = (batch.targets != IGNORED).any(0).nonzero()
        return int(counted[-1]) // self._length + 1 if len(counted) else 1

    def __call__(
        self, batch: Batch, chunks: int, weight: Tensor, reseed: Callable[[int], None]
    ) -> Tensor:
        """Returns the weighted loss. `reseed(chunk)` fixes that chunk's dropout masks."""
        length, given = chunks * self._length, batch.tokens.shape[1]
        # As in a batch, padding repeats the text.
        tokens = batch.tokens.repeat(1, -(-length // given))[:, :length].split(self._length, dim=1)
        targets = pad(batch.targets, (0, length - given), value=IGNORED).split(self._length, dim=1)
        total = torch.zeros_like(weight)
        carried: _Stacked = _NO_STATE
        if self._truncate:
            for chunk in range(chunks):
                reseed(chunk)
                inputs = tokens[chunk], targets[chunk], weight
                loss, *carried = self._run(self._learn_onward, *inputs, *carried)
                total += loss
            return total
        states = self._boundary_states(tokens, reseed)
        for chunk in reversed(range(chunks)):
            reseed(chunk)
            inputs = tokens[chunk], targets[chunk], weight
            loss, *carried = self._run(self._learn_back, *inputs, *states.pop(), *carried)
            total += loss
        return total

    def _boundary_states(
        self, tokens: Sequence[Tensor], reseed: Callable[[int], None]
    ) -> list[_Stacked]:
        """The state before each chunk."""
        state: _Stacked = _NO_STATE
        states = [state]
        for chunk, piece in enumerate(tokens[:-1]):
            reseed(chunk)
            # Two empty places put the state where the other passes have it, to share its buffer.
            state = after = self._run(self._advance, piece, None, None, *state)
            many = (len(tokens) - 1) * sum(field.nbytes for field in after) > DEVICE_STATE_BYTES
            states.append([field.to("cpu" if many else field.device, copy=True) for field in after])
        return states

    @torch.no_grad()
    def _advance(self, tokens: Tensor, *rest: Tensor | None) -> Tensors:
        _, after = self._module(tokens, state=_unstack(rest[2:]), carry=True)
        return _stack(after)

    def _learn_onward(
        self, tokens: Tensor, targets: Tensor, weight: Tensor, *before: Tensor | None
    ) -> Tensors:
        loss, after = self._module(tokens, targets, weight, state=_unstack(before), carry=True)
        with torch.no_grad():
            stacked = _stack(after)
        self._backward(loss)
        return loss.detach(), *stacked

    def _learn_back(
        self, tokens: Tensor, targets: Tensor, weight: Tensor, *rest: Tensor | None
    ) -> Tensors:
        """`rest` is the state before the chunk, then the gradient of the state after it."""
        state, grads = rest[: len(_NO_STATE)], rest[len(_NO_STATE) :]
        before = [field.detach().requires_grad_() for field in state if field is not None]
        loss, after = self._module(tokens, targets, weight, state=_unstack(before), carry=True)
        objective = loss
        # One scalar, as DeepSpeed needs: its gradient for each field is exactly `grad`.
        for field, grad in zip(_stack(after), grads, strict=True):
            if grad is not None:
                objective = objective + (field * grad).sum()
        self._backward(objective)
        return loss.detach(), *(field.grad for field in before if field.grad is not None)
