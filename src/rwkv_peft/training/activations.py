"""Measure what a forward and backward pass allocates, by running the real operators on no data.

One block of each kind runs on the meta device, with kernel launches left out and every allocation
counted. The other blocks are copies of those, so a pass over any model takes a moment.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rwkv_peft.models.rwkv import RWKV

# The torch operators loop over the sequence in Python. Longer rows are scaled from this.
_LONGEST_TORCH_PROBE = 128


class Allocations(TorchDispatchMode):
    """Counts the bytes of the tensors that are made while it is active and are still alive."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    storages = [leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    return {id(storage): storage for storage in storages}


class _Pass(NamedTuple):
    """`kept`: what each block holds until its backward. `rest`: the peak, less all of that."""

    kept: Sequence[float]
    rest: float


@dataclass(frozen=True)
class Activations:
    stored: _Pass
    recomputed: _Pass

    def peak(self, recomputed_blocks: int) -> int:
        """Bytes, when that many of the first blocks are recomputed."""
        below = sum(self.recomputed.kept[:recomputed_blocks])
        above = self.stored.kept[recomputed_blocks:]
        at_the_head = sum(above) + self.stored.rest if above else 0
        in_a_recomputation = self.recomputed.rest if recomputed_blocks else 0
        return int(below + max(at_the_head, in_a_recomputation))


def measure_activations(skeleton: RWKV, rows: int, length: int) -> Activations:
    """For a batch of `[rows, length]`. `skeleton` is on the meta device, and is used up."""
    # Below the first block that trains, nothing is kept.
    trains = (any(p.requires_grad for p in block.parameters()) for block in skeleton.blocks)
    kinds = list(zip(map(_kind, skeleton.blocks), accumulate(trains, max), strict=True))
    samples = sorted({kinds.index(kind) for kind in kinds})
    skeleton.blocks = nn.ModuleList(skeleton.blocks[layer] for layer in samples)
    for parameter in skeleton.parameters():
        if parameter.requires_grad:
            vars(parameter)["grad_sink"] = parameter.grad = torch.empty_like(parameter)
    probed = min(length, _LONGEST_TORCH_PROBE) if skeleton.backend == "torch" else length
    scale, passes = length / probed, []
    with _without_launches() if skeleton.fused else contextlib.nullcontext():
        head = _probe_head(skeleton, rows, length)
        for skeleton.recomputed_blocks in (0, len(samples)):
            kept, rest = _probe_blocks(skeleton, rows, probed)
            by_layer = [scale * kept[samples.index(kinds.index(kind))] for kind in kinds]
            passes.append(_Pass(by_layer, max(scale * rest, head)))
    return Activations(*passes)


def _kind(block: nn.Module) -> list[tuple[str, bool]]:
    return [(name, parameter.requires_grad) for name, parameter in block.named_parameters()]


def _probe_blocks(model: RWKV, rows: int, length: int) -> _Pass:
    tokens = torch.empty(rows, length, dtype=torch.int64, device="meta")
    marks: list[int] = []
    with contextlib.ExitStack() as hooks, Allocations() as allocations:
        for module in (*model.blocks, model.ln_out):
            hook = module.register_forward_pre_hook(lambda *_: marks.append(allocations.live))
            hooks.enter_context(hook)
        model(tokens, carry=False)[0].sum().backward()
    kept = [after - before for before, after in pairwise(marks)]
    return _Pass(kept, allocations.peak - sum(kept))


def _probe_head(model: RWKV, rows: int, length: int) -> int:
    targets = torch.empty(rows, length, dtype=torch.int64, device="meta")
    with Allocations() as allocations:
        x = targets.new_empty(rows, length, model.shape.n_embd, dtype=model.dtype)
        model.loss(model.ln_out(x.requires_grad_()), targets).loss.backward()
    return int(allocations.peak)


@contextlib.contextmanager
def _without_launches() -> Iterator[None]:
    """`kernel[grid](...)` does nothing, and launchers that ask are told of some card."""
    with (
        patch("triton.runtime.KernelInterface.__getitem__", lambda *_: lambda *_, **__: None),
        patch("torch.cuda.get_device_capability", lambda *_: (8, 9)),
    ):
        yield
