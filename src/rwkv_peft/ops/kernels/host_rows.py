"""Kernels that read and write pinned host memory over the bus. `ops.host_rows` has the references.

Which rows travel is decided on the card, so the host never waits and a CUDA graph can replay it.
"""

import triton
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.adamw import AdamBuffers, AdamRates
from rwkv_peft.ops.kernels.adamw import adamw_tile, step_sizes

# These fill PCIe 5.0 (16 reach 75% of it), and leave the other multiprocessors to the model.
BUS_PROGRAMS = 32
_WARPS = 8


@triton.jit
def fetch_rows_kernel(
    table_ptr: tl.tensor,
    wanted_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * WIDTH + columns
        values = tl.zeros([BLOCK], out_ptr.dtype.element_ty)
        if tl.load(wanted_ptr + row) != 0:
            values = tl.load(table_ptr + at, columns < WIDTH).to(out_ptr.dtype.element_ty)
        tl.store(out_ptr + at, values, columns < WIDTH)


@triton.jit
def add_rows_kernel(
    total_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * WIDTH + columns
        grad = tl.load(grad_ptr + at, inside, other=0.0)
        if tl.sum(grad * grad) != 0:
            if tl.load(norms_ptr + row) != 0:
                grad += tl.load(total_ptr + at, inside, other=0.0)
            tl.store(total_ptr + at, grad, inside)
            # Every thread has read the old norm before one of them writes the new.
            tl.debug_barrier()
            tl.store(norms_ptr + row, tl.sqrt(tl.sum(grad * grad)))


@triton.jit
def adamw_rows_kernel(
    weight_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    exp_avg_ptr: tl.tensor,
    exp_avg_sq_ptr: tl.tensor,
    working_ptr: tl.tensor,
    controls_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    lr: float,
    shrink: float,
    blend1: float,
    blend2: float,
    eps: float,
    HAS_WORKING: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    if tl.load(norms_ptr + row) != 0:
        pointers = weight_ptr, grad_ptr, exp_avg_ptr, exp_avg_sq_ptr, working_ptr, controls_ptr
        at = row.to(tl.int64) * WIDTH + columns
        adamw_tile(pointers, at, columns < WIDTH, (lr, shrink, blend1, blend2, eps), HAS_WORKING)


def _sizes(table: Tensor) -> dict[str, int]:
    width = table.shape[1]
    return {"WIDTH": width, "BLOCK": triton.next_power_of_2(width), "num_warps": _WARPS}


def _grid(table: Tensor) -> tuple[int]:
    return (len(table) if table.is_cuda else min(len(table), BUS_PROGRAMS),)


def launch_fetch_rows(table: Tensor, wanted: Tensor, out: Tensor) -> None:
    fetch_rows_kernel[_grid(table)](table, wanted, out, len(table), **_sizes(table))


def launch_add_rows(total: Tensor, norms: Tensor, grad: Tensor) -> None:
    add_rows_kernel[_grid(total)](total, norms, grad, len(total), **_sizes(total))


def launch_adamw_rows(
    buffers: AdamBuffers, norms: Tensor, rates: AdamRates, controls: Tensor
) -> None:
    weight, working = buffers.weight, buffers.working
    adamw_rows_kernel[(len(weight),)](
        *(*buffers[:4], weight if working is None else working, controls, norms),
        *step_sizes(rates),
        HAS_WORKING=working is not None,
        **_sizes(weight),
    )
