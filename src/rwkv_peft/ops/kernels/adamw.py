"""The whole optimizer step in one pass over memory. `ops.adamw` has the reference."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def adamw_tile(
    pointers: tl.tuple, at: tl.tensor, inside: tl.tensor, sizes: tl.tuple, HAS_WORKING: tl.constexpr
) -> None:
    weight_ptr, grad_ptr, exp_avg_ptr, exp_avg_sq_ptr, working_ptr, controls_ptr = pointers
    lr, shrink, blend1, blend2, eps = sizes
    grad = tl.load(grad_ptr + at, inside) * tl.load(controls_ptr + 1)
    exp_avg = tl.load(exp_avg_ptr + at, inside)
    exp_avg_sq = tl.load(exp_avg_sq_ptr + at, inside)
    weight = tl.load(weight_ptr + at, inside)
    exp_avg += (grad - exp_avg) * blend1
    exp_avg_sq += (grad * grad - exp_avg_sq) * blend2
    denominator = tl.sqrt(exp_avg_sq) * tl.load(controls_ptr + 3) + eps
    weight = weight * shrink - lr * tl.load(controls_ptr + 2) * exp_avg / denominator
    tl.store(exp_avg_ptr + at, exp_avg, inside)
    tl.store(exp_avg_sq_ptr + at, exp_avg_sq, inside)
    tl.store(weight_ptr + at, weight, inside)
    if HAS_WORKING:
        tl.store(working_ptr + at, weight.to(working_ptr.dtype.element_ty), inside)


@triton.jit
def adamw_kernel(
    weight_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    exp_avg_ptr: tl.tensor,
    exp_avg_sq_ptr: tl.tensor,
    working_ptr: tl.tensor,
    controls_ptr: tl.tensor,
    size: int,
    lr: float,
    shrink: float,
    blend1: float,
    blend2: float,
    eps: float,
    HAS_WORKING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    if tl.load(controls_ptr) > 0:
        pointers = weight_ptr, grad_ptr, exp_avg_ptr, exp_avg_sq_ptr, working_ptr, controls_ptr
        adamw_tile(pointers, at, inside, (lr, shrink, blend1, blend2, eps), HAS_WORKING)
    # Should the compiler give this store to other threads than the load, it must not overtake it.
    tl.debug_barrier()
    tl.store(grad_ptr + at, tl.zeros([BLOCK], tl.float32), inside)


def step_sizes(rates: tuple[float, float, float, float, float]) -> tuple[float, ...]:
    """`AdamRates` as `adamw_tile` takes them."""
    lr, weight_decay, beta1, beta2, eps = map(float, rates)
    return lr, 1 - lr * weight_decay, 1 - beta1, 1 - beta2, eps


def launch_adamw(
    weight: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    working: Tensor | None,
    controls: Tensor,
    rates: tuple[float, float, float, float, float],
) -> None:
    size = weight.numel()
    adamw_kernel[(triton.cdiv(size, BLOCK),)](
        *(weight, grad, exp_avg, exp_avg_sq, weight if working is None else working, controls),
        *(size, *step_sizes(rates)),
        HAS_WORKING=working is not None,
        BLOCK=BLOCK,
        num_warps=8,  # 4 elements a thread in either dtype, so none changes threads
    )
