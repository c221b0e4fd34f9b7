"""Trained parameters as views of a few flat buffers, so that a step costs a few kernels."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rwkv_peft.config.train import TrainSettings
from rwkv_peft.models.rwkv import RWKV
from rwkv_peft.ops.adamw import AdamBuffers, AdamRates, adamw_
from rwkv_peft.ops.backend import Backend
from rwkv_peft.training.groups import Group, Grouping, is_vector
from rwkv_peft.training.guard import Verdict

# Elements. Every slice is aligned for tensor cores, and starts one of bitsandbytes' blocks.
ALIGNMENT = 256
# bitsandbytes counts elements in 32 bits.
_LARGEST_8BIT_CALL = 2**30
_SMALLEST_8BIT = 4096


class Kind(NamedTuple):
    """Parameters of one kind lie side by side, in the same order on all ranks."""

    group: Group
    multiplied: bool
    eight_bit: bool


@dataclass(frozen=True)
class Layout:
    """How the parameters of a model that computes in `dtype` are stored and updated."""

    grouping: Grouping
    dtype: torch.dtype
    working_copies: bool

    @classmethod
    def of(cls, model: RWKV, settings: TrainSettings, recomputed_blocks: int) -> "Layout":
        """Working copies buy speed with memory, so a run that recomputes every block has none."""
        grouping = Grouping(settings.optimizer, settings.run.my_pile_stage)
        return cls(grouping, model.dtype, recomputed_blocks < model.shape.n_layer)

    def kind(self, name: str, parameter: Tensor) -> Kind:
        # The embedding is looked up, not multiplied, and its rare rows need exact moments.
        matrix = not is_vector(parameter) and name != "emb.weight"
        return Kind(
            self.grouping.group(name, parameter),
            multiplied=matrix and not name.endswith("time_state"),
            eight_bit=matrix
            and self.grouping.settings.optimizer == "adamw8bit"
            and parameter.numel() >= _SMALLEST_8BIT,
        )

    def has_working_copy(self, kind: Kind) -> bool:
        return kind.multiplied and self.working_copies and self.dtype != torch.float32

    def bytes_of(self, name: str, parameter: Tensor) -> int:
        """Of a trained parameter's master, gradient, moments and working copy."""
        kind = self.kind(name, parameter)
        moments = 2 + 8 / ALIGNMENT if kind.eight_bit else 8
        working = self.has_working_copy(kind) * self.dtype.itemsize
        return int(_padded(parameter) * (8 + moments + working))


def _padded(parameter: Tensor) -> int:
    return -(-parameter.numel() // ALIGNMENT) * ALIGNMENT


def _view(flat: Tensor, start: int, like: Tensor) -> Tensor:
    return flat[start : start + like.numel()].view(like.shape)


def _placed(parameters: dict[str, nn.Parameter]) -> Iterator[tuple[str, nn.Parameter, int]]:
    start = 0
    for name, parameter in parameters.items():
        yield name, parameter, start
        start += _padded(parameter)


class _Segment:
    """The parameters of one kind: their stretch of a cohort's buffers, and their moments."""

    def __init__(
        self,
        kind: Kind,
        parameters: dict[str, nn.Parameter],
        stretch: tuple[Tensor, Tensor],
        layout: Layout,
    ) -> None:
        self.kind = kind
        self._parameters = parameters
        weight, grad = stretch
        moment_dtype = torch.uint8 if kind.eight_bit else torch.float32
        exp_avg, exp_avg_sq = (torch.zeros_like(weight, dtype=moment_dtype) for _ in range(2))
        working = weight.to(layout.dtype) if layout.has_working_copy(kind) else None
        self.buffers = AdamBuffers(weight, grad, exp_avg, exp_avg_sq, working)
        for _, parameter, start in _placed(parameters):
            parameter.grad = _view(grad, start, parameter)
            vars(parameter)["grad_sink"] = parameter.grad
            if working is not None:
                vars(parameter)["working"] = _view(working, start, parameter)

    def update(self, rates: AdamRates, controls: Tensor, steps: Tensor, backend: Backend) -> None:
        adamw_(self.buffers, rates, controls, backend)

    def refresh(self) -> None:
        if self.buffers.working is not None:
            self.buffers.working.copy_(self.buffers.weight)

    def state(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter, start in _placed(self._parameters):
            for field in ("exp_avg", "exp_avg_sq"):
                yield f"{field}/{name}", _view(getattr(self.buffers, field), start, parameter)


class _EightBitSegment(_Segment):
    """Moments in bitsandbytes' blockwise format. Its kernel takes host numbers, so we wait."""

    def __init__(
        self,
        kind: Kind,
        parameters: dict[str, nn.Parameter],
        stretch: tuple[Tensor, Tensor],
        layout: Layout,
    ) -> None:
        from bitsandbytes.functional import create_dynamic_map

        super().__init__(kind, parameters, stretch, layout)
        weight = self.buffers.weight
        self._codes = [create_dynamic_map(signed).to(weight.device) for signed in (True, False)]
        self._ranges = [weight.new_zeros(len(weight) // ALIGNMENT) for _ in range(2)]

    def update(self, rates: AdamRates, controls: Tensor, steps: Tensor, backend: Backend) -> None:
        apply, grad_factor = controls[:2].tolist()
        if apply:
            pieces = [tensor.split(_LARGEST_8BIT_CALL) for tensor in self.buffers[:4]]
            pieces += [tensor.split(_LARGEST_8BIT_CALL // ALIGNMENT) for tensor in self._ranges]
            for piece in zip(*pieces, strict=True):
                self._update_piece(piece, rates, grad_factor, int(steps))
            self.refresh()
        self.buffers.grad.zero_()

    def _update_piece(
        self, piece: tuple[Tensor, ...], rates: AdamRates, grad_factor: float, step: int
    ) -> None:
        from bitsandbytes.functional import optimizer_update_8bit_blockwise

        weight, grad, exp_avg, exp_avg_sq, *ranges = piece
        optimizer_update_8bit_blockwise(
            *("adam", grad, weight, exp_avg, exp_avg_sq),
            *(rates.beta1, rates.beta2, 0.0, 0.0, rates.eps, step, rates.lr),
            *self._codes,
            *ranges,
            weight_decay=rates.weight_decay,
            gnorm_scale=grad_factor,
        )

    def state(self) -> Iterator[tuple[str, Tensor]]:
        yield from super().state()
        for name, parameter, start in _placed(self._parameters):
            blocks = slice(start // ALIGNMENT, (start + _padded(parameter)) // ALIGNMENT)
            yield f"exp_avg_range/{name}", self._ranges[0][blocks]
            yield f"exp_avg_sq_range/{name}", self._ranges[1][blocks]


class Cohort:
    """Parameters that start and stop training together, and so share Adam's count of steps."""

    def __init__(
        self, parameters: dict[str, nn.Parameter], layout: Layout, device: torch.device
    ) -> None:
        kinds = {name: layout.kind(name, parameter) for name, parameter in parameters.items()}
        self.parameters = {name: parameters[name] for name in sorted(kinds, key=kinds.__getitem__)}
        self._grouping = layout.grouping
        self.steps = torch.zeros(1, dtype=torch.int64, device=device)
        # The old tensors are freed before the other buffers exist, so the peak is the final size.
        self.weight = torch.zeros(sum(map(_padded, parameters.values())), device=device)
        for _, parameter, start in _placed(self.parameters):
            parameter.data = _view(self.weight, start, parameter).copy_(parameter.detach())
        torch.cuda.empty_cache()
        self.grad = torch.zeros_like(self.weight)
        self._segments: list[_Segment] = []
        start = 0
        for kind, names in groupby(self.parameters, key=kinds.__getitem__):
            members = {name: parameters[name] for name in names}
            end = start + sum(map(_padded, members.values()))
            stretch = self.weight[start:end], self.grad[start:end]
            segment = _EightBitSegment if kind.eight_bit else _Segment
            self._segments.append(segment(kind, members, stretch, layout))
            start = end

    def update(self, verdict: Verdict, lr: float, weight_decay: float, backend: Backend) -> None:
        self.steps += verdict.apply
        controls = verdict.controls(self.steps[0], self._grouping.settings)
        for segment in self._segments:
            rates = self._grouping.rates(segment.kind.group, lr, weight_decay)
            segment.update(rates, controls, self.steps, backend)

    def refresh(self) -> None:
        """Bring the working copies up to date after the weights were set from outside."""
        for segment in self._segments:
            segment.refresh()

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Live views of the moments, by parameter name."""
        for segment in self._segments:
            yield from segment.state()
