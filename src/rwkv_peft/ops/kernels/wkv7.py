"""Launches the Triton kernels of RWKV-7 and gives them a gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from rwkv_peft.ops.documents import document_count
from rwkv_peft.ops.kernels.chunks import slot_count
from rwkv_peft.ops.kernels.tiling import is_hopper, multiprocessors
from rwkv_peft.ops.kernels.wkv7_guard import Findings, Guard, needs_guard
from rwkv_peft.ops.kernels.wkv7_keys import wkv7_key_gradient_kernel
from rwkv_peft.ops.kernels.wkv7_scan import wkv7_scan_kernel, wkv7_transition_kernel
from rwkv_peft.ops.kernels.wkv7_units import UNIT_PLACES
from rwkv_peft.ops.kernels.wkv7_values import wkv7_output_kernel, wkv7_value_gradient_kernel
from rwkv_peft.ops.wkv7 import Wkv7Inputs, Wkv7Parameters


class _Sizes(NamedTuple):
    """Compile-time constants. The number of heads is not one, so all models share the binaries."""

    N: tl.constexpr  # head size
    C: tl.constexpr  # tokens per chunk
    KEYS: tl.constexpr  # channels per program of the key gradient kernel
    SPLIT: tl.constexpr  # see _splits_documents
    STAGES: tl.constexpr  # chunks that the scan has in flight


class _Ends(NamedTuple):
    """The fp32 [documents, H, N, N] state, or gradient, that a pass starts from and arrives at."""

    source: Tensor | None
    target: Tensor | None


class _Saved(NamedTuple):
    """What backward needs beside the inputs, the first state and u."""

    states: Tensor  # [slots, H, value, key] before each chunk
    inverses: Tensor  # [slots, H, chunk, chunk]
    units: Tensor  # [slots, H, UNIT_PLACES]
    shrink: Tensor  # [B, T, H]: 1 / |k * k_k|


class _Maps(NamedTuple):
    decay: Tensor  # [slots, H, key]
    entry: Tensor  # [slots, H, key]: the part of it that a stored state carries
    mix: Tensor  # [slots, H, key, key]
    add: Tensor  # [slots, H, value, key]
    units: Tensor  # as if the chunk's first state were zero


class _Relay(NamedTuple):
    """The incoming gradients, u, and what the value gradient kernel hands to the key one."""

    dy: Tensor
    d_bonus: Tensor
    d_states: Tensor  # [slots, H, value, key]
    units: Tensor
    u: Tensor  # [B, T, H, value]
    du: Tensor


class _ParameterShares(NamedTuple):
    """Each chunk's share of the gradients, [slots, H, N]. Adding them later needs no atomics."""

    w0: Tensor | None = None
    a0: Tensor | None = None
    k_k: Tensor | None = None
    k_a: Tensor | None = None
    r_k: Tensor | None = None


def _options(warps: int, registers: int = 255) -> dict[str, int]:
    # Left to itself, ptxas may spill half the registers to raise occupancy.
    return {"num_warps": warps, "maxnreg": registers}


def _dense(state: Tensor | None) -> Tensor | None:
    """A tuned state comes expanded over the documents, and is saved that way."""
    return None if state is None else state.contiguous()


def _chunk_length(r: Tensor) -> int:
    """Hopper's fastest products need 64 rows. Larger heads, fp32 or other cards lack the registers.

    Smaller heads stay off those products too: ptxas 12.8 miscompiles them there.
    """
    if r.dtype == torch.float32:
        return 16
    return 64 if r.shape[-1] == 64 and is_hopper(r.device) else 32


def _can_carry_state(r: Tensor) -> bool:
    """Heads of 128 leave too few registers otherwise: sm_86 spills 1.7 KB a thread in a walk."""
    return r.shape[-1] <= 64 or (r.dtype != torch.float32 and is_hopper(r.device))


def _splits_documents(r: Tensor, bounds: Tensor | None, chunk: int, backward: bool) -> bool:
    """Whether chunks run side by side: more work, which pays unless the heads fill the card.

    The walk back has no inverse to find, so fewer heads are enough for it. In 16-bit heads of 64,
    both walks are quick enough to leave some of the card idle.
    """
    rows, length, heads, size = r.shape
    if length <= chunk:
        return False
    if bounds is not None or not r.is_cuda:
        return True
    enough = 0.7 if size == 64 and r.dtype != torch.float32 else 0.9 if backward else 1.5
    return rows * heads < enough * multiprocessors(r.device)


class _Launcher:
    """The grids, buffers and launches for one set of inputs, in one direction."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        bounds: Tensor | None,
        backward: bool,
        findings: Findings | None = None,
    ) -> None:
        self.inputs, self.p = Wkv7Inputs(*tensors[:5]), Wkv7Parameters(*tensors[5:])
        r, self.bounds = self.inputs.r, bounds
        _, self.length, self.heads, self.size = r.shape
        # Terms cancel, and fp16 rounds them to an eighth of bf16's error.
        self.operand = torch.float32 if r.dtype == torch.float32 else torch.float16
        self.chunk = _chunk_length(r)
        self.split = _splits_documents(r, bounds, self.chunk, backward) or not _can_carry_state(r)
        self.documents = document_count(r, bounds)
        self.slots = slot_count(r, bounds, self.chunk)
        self.grid = ((self.slots if self.split else self.documents) * self.heads,)
        self.warps = 8 if self.size > 64 else 4
        self.options = _options(self.warps)
        self.keys = min(self.size, 64 if self.chunk == 32 or self.size > 64 else 32)
        stages = 3 if self.size**2 * self.operand.itemsize <= 8192 else 1
        self.sizes = _Sizes(
            *map(tl.constexpr, (self.size, self.chunk, self.keys, self.split, stages))
        )
        self.layout = (bounds, self.documents, self.length, self.heads, self.sizes)
        self.findings, self.guard, self.overlaps = findings, None, None
        if needs_guard(r):
            self.guard = Guard(self.inputs, self.p, self.layout, self.slots, findings)
            self.overlaps = self.guard.overlaps

    def forward(
        self, state: Tensor | None, u: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, _Saved | None]:
        """Given `u` to fill, it keeps what backward needs."""
        y, bonus, last = torch.empty_like(self.inputs.r), self._per_token(), self.per_document()
        ends, saved = _Ends(_dense(state), last), None
        if u is not None or self.split:
            matrices = self._per_chunk(self.size), self._per_chunk(self.chunk)
            saved = _Saved(*matrices, self._units(), self._per_token())
            if self.split:
                self._scan(None, saved, ends, saved.states, saved.units)
        results = u, y, bonus, self.overlaps
        wkv7_output_kernel[self.grid](
            self.inputs, self.p, ends, saved, *results, *self.layout, **self.options
        )
        if self.guard:
            self.findings = self.guard.redo_output(ends, y, self.options)
        return y, bonus, last, saved

    def backward(
        self,
        saved: _Saved,
        first_state: Tensor | None,
        u: Tensor,
        dy: Tensor,
        d_bonus: Tensor,
        ends: _Ends,
        shares: _ParameterShares,
    ) -> Wkv7Inputs:
        d_states, units = self._per_chunk(self.size), self._units()
        if self.split:
            self._scan(dy, saved, ends, d_states, units)
        relay = _Relay(dy, d_bonus, d_states, units, u, torch.empty_like(u))
        dx = Wkv7Inputs(*map(torch.empty_like, self.inputs))
        wkv7_value_gradient_kernel[self.grid](
            self.inputs, self.p, ends, saved, dx.v, relay, *self.layout, **self.options
        )
        wkv7_key_gradient_kernel[(self.slots * self.heads * self.size // self.keys,)](
            self.inputs,
            self.p,
            saved,
            relay,
            dx,
            shares,
            self.guard.squares if self.guard else None,
            *self.layout,
            **_options(4),
        )
        if self.guard:
            del relay, d_states  # makes room for the guard's states
            gradients = (dy, d_bonus), (dx, shares)
            self.guard.redo_gradients(ends, _dense(first_state), *gradients, self.options)
        return dx

    def _scan(
        self, dy: Tensor | None, saved: _Saved, ends: _Ends, states: Tensor, units: Tensor
    ) -> None:
        decay, entry = (units.new_empty(self.slots, self.heads, self.size) for _ in range(2))
        matrices = self._per_chunk(self.size), self._per_chunk(self.size)
        maps = _Maps(decay, entry, *matrices, self._units())
        # With its operands in shared memory, Hopper has room for a third program on each processor.
        registers = 168 if self.chunk == 64 else 255
        wkv7_transition_kernel[self.grid](
            self.inputs,
            self.p,
            dy,
            saved,
            maps,
            self.overlaps,
            *self.layout,
            **_options(self.warps, registers),
        )
        wkv7_scan_kernel[(self.documents * self.heads,)](
            maps,
            ends,
            states,
            units,
            self.bounds,
            self.length,
            self.heads,
            self.sizes,
            dy is not None,
            **self.options,
        )

    def _per_token(self) -> Tensor:
        return self.inputs.r.new_empty(self.inputs.r.shape[:3], dtype=torch.float32)

    def _per_chunk(self, side: int) -> Tensor:
        return self.inputs.r.new_empty(self.slots, self.heads, side, side, dtype=self.operand)

    def _units(self) -> Tensor:
        shape = (self.slots, self.heads, UNIT_PLACES.value)
        return self.inputs.r.new_empty(shape, dtype=torch.float32)

    def per_document(self) -> Tensor:
        shape = (self.documents, self.heads, self.size, self.size)
        return self.inputs.r.new_empty(shape, dtype=torch.float32)


class _Wkv7(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, state: Tensor | None, bounds: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        launcher = _Launcher(tensors, bounds, backward=False)
        u = torch.empty_like(launcher.inputs.v, dtype=launcher.operand)
        y, bonus, last, saved = launcher.forward(state, u)
        assert saved is not None
        findings = launcher.findings or (None, None)
        ctx.save_for_backward(state, bounds, *findings, *saved, u, *tensors)
        ctx.set_materialize_grads(False)
        return y, bonus, last

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, dy: Tensor | None, d_bonus: Tensor | None, d_last: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        state, bounds, overlaps, redone, states, inverses, units, shrink, u, *tensors = (
            ctx.saved_tensors
        )
        launcher = _Launcher(tensors, bounds, backward=True, findings=Findings(overlaps, redone))
        inputs, p = launcher.inputs, launcher.p
        if dy is None:
            dy = torch.zeros_like(inputs.r)
        if d_bonus is None:
            d_bonus = dy.new_zeros(dy.shape[:3], dtype=torch.float32)
        ends = _Ends(
            None if d_last is None else d_last.contiguous(),
            launcher.per_document() if ctx.needs_input_grad[0] else None,
        )
        trained = any(ctx.needs_input_grad[-len(p) :])
        # Zeros, because packed rows leave some slots unused.
        shares = d_bonus.new_zeros(len(p) if trained else 0, *states.shape[:3])
        d_inputs = launcher.backward(
            _Saved(states, inverses, units, shrink),
            state,
            u,
            dy.contiguous(),
            d_bonus.contiguous(),
            ends,
            _ParameterShares(*shares),
        )
        return ends.target, None, *d_inputs, *(shares.sum(1) if trained else [None] * len(p))


def wkv7_triton(
    inputs: Wkv7Inputs, p: Wkv7Parameters, state: Tensor | None, bounds: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    # Parameters are all bf16 or all fp32, so that there are few enough binaries to check them all.
    common = torch.bfloat16 if all(x.dtype == torch.bfloat16 for x in p) else torch.float32
    tensors = [x.contiguous() for x in (*inputs, *(x.to(common) for x in p))]
    if state is not None:
        state = state.float()
    needs_gradient = any(x is not None and x.requires_grad for x in (state, *tensors))
    if needs_gradient and torch.is_grad_enabled():
        outputs: tuple[Tensor, Tensor, Tensor] = _Wkv7.apply(state, bounds, *tensors)
        return outputs
    return _Launcher(tensors, bounds, backward=False).forward(state, None)[:3]
