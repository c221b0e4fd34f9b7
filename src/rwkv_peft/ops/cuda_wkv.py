"""The recurrences on the CUDA kernels in cuda/. docs/kernels.md says how they work.

Only the inputs are saved: the backward pass walks the tokens again for the states that it needs.
"""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rwkv_peft.ops.cuda_build import CHUNK, Kernels, load_library
from rwkv_peft.ops.documents import document_count

# The kernels load this many bytes at a time.
_ALIGNMENT = 16

_Fields = Mapping[str, Tensor | None]


class _Job(ctypes.Structure):
    """The Job of cuda/job.cuh, which describes the fields."""

    _fields_ = (
        *((size, ctypes.c_int64) for size in ("documents", "length", "heads", "slots")),
        *(
            (tensor, ctypes.c_void_p)
            for group in (
                "bounds parameters r w k v a dy y dr dw dk dv da first d_last last d_first",
                "bonus d_bonus states d_states reads d_reads d_parameters",
            )
            for tensor in group.split()
        ),
    )


def cuda_wkv(
    version: int,
    activations: _Fields,
    parameters: Sequence[Tensor],
    state: Tensor | None,
    bounds: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return y, the bonus (empty before version 7) and the last state.

    The arguments are those of `wkv4`, `wkv6` or `wkv7`, with the activations by name.
    """
    first = None if state is None else state.float()
    tensors = (torch.stack(tuple(parameters)).float(), first, bounds, *activations.values())
    names = ("parameters", "first", "bounds", *activations)
    y, bonus, last = _Recurrence.apply(version, names, *tensors)
    return y, bonus, last


class _Call:
    """The sizes of one call, its buffers and its launch."""

    def __init__(self, version: int, inputs: _Fields) -> None:
        v = inputs["v"]
        assert v is not None
        self.v, self.inputs = v, inputs
        rows, self.length, self.heads = v.shape[:3]
        self.documents = document_count(v, inputs["bounds"])
        self.slots = rows * self.length // CHUNK + self.documents
        self.kernels = Kernels(version, v.dtype, 1 if version == 4 else v.shape[3])

    def floats(self, *shape: int) -> Tensor:
        return self.v.new_empty(shape, dtype=torch.float32)

    def state(self) -> Tensor:
        size = self.kernels.head_size
        shape = (3, self.heads) if self.kernels.version == 4 else (self.heads, size, size)
        return self.floats(self.documents, *shape)

    def workspace(self) -> dict[str, Tensor]:
        """What the backward kernels pass to each other."""
        if self.kernels.version == 4:
            return {"states": self.floats(self.slots, 3, self.heads)}
        quads = -(-self.kernels.head_size // 4)
        checkpoints = (self.slots, self.heads, quads, self.kernels.padded_size, 4)
        buffers = {name: self.floats(*checkpoints) for name in ("states", "d_states")}
        if self.kernels.version == 7:
            buffers |= {name: self.floats(*self.v.shape) for name in ("reads", "d_reads")}
        return buffers

    def launch(self, entry: str, fields: _Fields) -> None:
        if self.v.is_meta:  # The memory planner only wants the allocations.
            return
        tensors = {
            name: _dense(x) for name, x in {**self.inputs, **fields}.items() if x is not None
        }
        pointers = {name: x.data_ptr() for name, x in tensors.items()}
        job = _Job(self.documents, self.length, self.heads, self.slots, **pointers)
        _launch(self.kernels, entry, job, self.v.device)


def _dense(x: Tensor) -> Tensor:
    x = x.contiguous()
    return x.clone() if x.data_ptr() % _ALIGNMENT else x


def _launch(kernels: Kernels, entry: str, job: _Job, device: torch.device) -> None:
    function = getattr(load_library(kernels, torch.cuda.get_device_capability(device)), entry)
    function.restype = ctypes.c_char_p
    with torch.cuda.device(device):
        error = function(
            ctypes.byref(job), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        )
    if error:
        raise RuntimeError(f"A CUDA kernel of RWKV-{kernels.version} failed: {error.decode()}")


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, version: int, names: Sequence[str], *tensors: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        call = _Call(version, dict(zip(names, tensors, strict=True)))
        y, last = call.v.new_empty(call.v.shape), call.state()
        bonus = call.floats(*y.shape[:3]) if version == 7 else call.floats(0)
        call.launch("wkv_forward", {"y": y, "bonus": bonus, "last": last})
        ctx.version, ctx.names = version, names
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return y, bonus, last

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, dy: Tensor | None, d_bonus: Tensor | None, d_last: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors  # A recomputed block gives them only once.
        call = _Call(ctx.version, dict(zip(ctx.names, tensors, strict=True)))
        parameters, _, _, *activations = tensors
        train_parameters, train_first = ctx.needs_input_grad[2:4]
        shares = parameters.new_zeros(call.slots, *parameters.shape) if train_parameters else None
        d_first = call.state() if train_first else None
        gradients = {
            f"d{name}": None if x is None else x.new_empty(x.shape)
            for name, x in zip(ctx.names[3:], activations, strict=True)
        }
        dy = torch.zeros_like(call.v) if dy is None else dy
        incoming = {"dy": dy, "d_bonus": d_bonus, "d_last": d_last}
        outgoing = {"d_parameters": shares, "d_first": d_first, **gradients}
        call.launch("wkv_backward", {**incoming, **outgoing, **call.workspace()})
        d_parameters = None if shares is None else shares.sum(0)
        return None, None, d_parameters, d_first, None, *gradients.values()
