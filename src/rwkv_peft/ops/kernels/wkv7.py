"""Launches the Triton kernels of RWKV-7 and gives them a gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rwkv_peft.ops.documents import document_count
from rwkv_peft.ops.kernels.chunks import slot_count
from rwkv_peft.ops.kernels.wkv7_keys import wkv7_key_gradient_kernel
from rwkv_peft.ops.kernels.wkv7_scan import wkv7_scan_kernel, wkv7_transition_kernel
from rwkv_peft.ops.kernels.wkv7_values import wkv7_output_kernel, wkv7_value_gradient_kernel
from rwkv_peft.ops.wkv7 import Wkv7Inputs, Wkv7Parameters

X = dict(o={}, v={}, t={}, k={}, s={})


class _Ends(NamedTuple):
    """The fp32 [documents, H, N, N] state, or gradient, that a pass starts from and arrives at."""

    source: Tensor | None
    target: Tensor | None


class _Saved(NamedTuple):
    """What backward needs beside the inputs. With heads of 64, each is as large as one input."""

    states: Tensor  # [slots, H, value, key] before each chunk
    inverses: Tensor  # [slots, H, chunk, chunk]


class _Maps(NamedTuple):
    decay: Tensor  # [slots, H, key]
    mix: Tensor  # [slots, H, key, key]
    add: Tensor  # [slots, H, value, key]


class _Relay(NamedTuple):
    """From the value gradient kernel to the key gradient kernel."""

    d_states: Tensor  # [slots, H, value, key]
    u: Tensor  # [B, T, H, value]
    du: Tensor
    shrink: Tensor  # [B, T, H]
    radial: Tensor


class _ParameterShares(NamedTuple):
    """Each chunk's share of the gradients, [slots, H, N]. Adding them later needs no atomics."""

    w0: Tensor | None = None
    a0: Tensor | None = None
    k_k: Tensor | None = None
    k_a: Tensor | None = None
    r_k: Tensor | None = None


def _splits_documents(r: Tensor, bounds: Tensor | None, chunk: int) -> bool:
    """Whether chunks run side by side: a third more work, which pays unless heads fill the card."""
    rows, length, heads, _ = r.shape
    if length <= chunk:
        return False
    if bounds is not None or not r.is_cuda:
        return True
    return rows * heads < 1.5 * torch.cuda.get_device_properties(r.device).multi_processor_count


class _Launcher:
    """The grids, buffers and launches for one set of inputs."""

    def __init__(self, inputs: Wkv7Inputs, p: Wkv7Parameters, bounds: Tensor | None) -> None:
        r = inputs.r
        self.inputs, self.p, self.bounds = inputs, p, bounds
        _, self.length, self.heads, self.size = r.shape
        wide = r.dtype == torch.float32
        # fp16 lacks the range for decayed operands.
        self.operand = torch.float32 if wide else torch.bfloat16
        self.chunk = X.get("chunk", 16 if wide else 64 if self.size == 64 else 32)
        self.split = X.get("split", _splits_documents(r, bounds, self.chunk))
        self.documents = document_count(r, bounds)
        self.slots = slot_count(r, bounds, self.chunk)
        self.grid = ((self.slots if self.split else self.documents) * self.heads,)
        self.tokens = (bounds, self.documents, self.length)
        # Left to itself, ptxas sometimes spills most registers to raise occupancy.
        self.sizes = {"H": self.heads, "N": self.size, "C": self.chunk, "maxnreg": 255}
        self.options = self.sizes | {"num_warps": X.get("warps", 8 if self.size > 64 else 4)}

    def forward(
        self, state: Tensor | None, save: bool
    ) -> tuple[Tensor, Tensor, Tensor, _Saved | None]:
        y, bonus, last = torch.empty_like(self.inputs.r), self._per_token(), self.per_document()
        ends, saved = _Ends(state, last), None
        if save or self.split:
            saved = _Saved(self._per_chunk(self.size), self._per_chunk(self.chunk))
            if self.split:
                self._scan(None, saved.inverses, ends, saved.states)
        wkv7_output_kernel[self.grid](
            self.inputs,
            self.p,
            ends,
            saved,
            y,
            bonus,
            *self.tokens,
            **self.options | X["o"],
            SPLIT=self.split,
        )
        return y, bonus, last, saved

    def backward(
        self, saved: _Saved, dy: Tensor, d_bonus: Tensor, ends: _Ends, shares: _ParameterShares
    ) -> Wkv7Inputs:
        d_states = self._per_chunk(self.size)
        if self.split:
            self._scan(dy, saved.inverses, ends, d_states)
        u, du = (torch.empty_like(dy, dtype=self.operand) for _ in range(2))
        relay = _Relay(d_states, u, du, self._per_token(), self._per_token())
        d_inputs = Wkv7Inputs(*(torch.empty_like(x) for x in self.inputs))
        wkv7_value_gradient_kernel[self.grid](
            self.inputs,
            self.p,
            ends,
            saved,
            dy,
            d_inputs.v,
            relay,
            *self.tokens,
            **self.options | X["v"],
            SPLIT=self.split,
        )
        keys = min(self.size, X.get("keys", 32))
        wkv7_key_gradient_kernel[(self.slots * self.heads * self.size // keys,)](
            self.inputs,
            self.p,
            saved.states,
            dy,
            d_bonus,
            relay,
            d_inputs,
            shares,
            *self.tokens,
            **self.sizes | X["k"],
            KEYS=keys,
        )
        return d_inputs

    def _scan(self, dy: Tensor | None, inverses: Tensor, ends: _Ends, states: Tensor) -> None:
        decay = inverses.new_empty(self.slots, self.heads, self.size, dtype=torch.float32)
        maps = _Maps(decay, self._per_chunk(self.size), self._per_chunk(self.size))
        wkv7_transition_kernel[self.grid](
            self.inputs, self.p, dy, inverses, maps, *self.tokens, **self.options | X["t"]
        )
        stages = X.get("stages", 3 if states[0, 0].nbytes <= 8192 else 1)
        wkv7_scan_kernel[(self.documents * self.heads,)](
            maps,
            ends,
            states,
            self.bounds,
            self.length,
            **self.options | X["s"],
            BACKWARD=dy is not None,
            STAGES=stages,
        )

    def _per_token(self) -> Tensor:
        return self.inputs.r.new_empty(self.inputs.r.shape[:3], dtype=torch.float32)

    def _per_chunk(self, side: int) -> Tensor:
        return self.inputs.r.new_empty(self.slots, self.heads, side, side, dtype=self.operand)

    def per_document(self) -> Tensor:
        shape = (self.documents, self.heads, self.size, self.size)
        return self.inputs.r.new_empty(shape, dtype=torch.float32)


class _Wkv7(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, state: Tensor | None, bounds: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        launcher = _Launcher(Wkv7Inputs(*tensors[:5]), Wkv7Parameters(*tensors[5:]), bounds)
        y, bonus, last, saved = launcher.forward(state, save=True)
        assert saved is not None
        ctx.save_for_backward(bounds, *saved, *tensors)
        ctx.set_materialize_grads(False)
        return y, bonus, last

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, dy: Tensor | None, d_bonus: Tensor | None, d_last: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        bounds, states, inverses, *tensors = ctx.saved_tensors
        inputs, p = Wkv7Inputs(*tensors[:5]), Wkv7Parameters(*tensors[5:])
        launcher = _Launcher(inputs, p, bounds)
        if dy is None:
            dy = torch.zeros_like(inputs.r)
        if d_bonus is None:
            d_bonus = dy.new_zeros(dy.shape[:3], dtype=torch.float32)
        ends = _Ends(
            None if d_last is None else d_last.contiguous(),
            launcher.per_document() if ctx.needs_input_grad[0] else None,
        )
        # Zeros, because packed rows leave some slots unused.
        trained = any(ctx.needs_input_grad[-len(p) :])
        shares = d_bonus.new_zeros(len(p) if trained else 0, *states.shape[:3])
        d_inputs = launcher.backward(
            _Saved(states, inverses),
            dy.contiguous(),
            d_bonus.contiguous(),
            ends,
            _ParameterShares(*shares),
        )
        return ends.target, None, *d_inputs, *(shares.sum(1) if trained else [None] * len(p))


def wkv7_triton(
    inputs: Wkv7Inputs, p: Wkv7Parameters, state: Tensor | None, bounds: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    tensors = [x.contiguous() for x in (*inputs, *p)]
    if state is not None:
        state = state.float().contiguous()
    if torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (state, *tensors)
    ):
        outputs: tuple[Tensor, Tensor, Tensor] = _Wkv7.apply(state, bounds, *tensors)
        return outputs
    launcher = _Launcher(Wkv7Inputs(*tensors[:5]), Wkv7Parameters(*tensors[5:]), bounds)
    return launcher.forward(state, save=False)[:3]
