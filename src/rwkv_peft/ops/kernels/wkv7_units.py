"""The powers of two that bring an RWKV-7 chunk into the range of fp16.

The recurrence is linear in each of r, k and v, so a chunk is computed in units of its own, and its
results are multiplied back. Going back, dy and r write to the state's gradient as v and k do to the
state.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

# Inputs stay under this many units. Times the 2^14 of a half's decay, that still fits.
_INPUT = tl.constexpr(4.0)
# And the state under this many, which leaves room for a chunk's writes to pile up.
_STATE = tl.constexpr(16.0)
# The product of two units must be a normal fp32 number.
_SMALLEST = tl.constexpr(2.0**-50)
FIELDS = tl.constexpr(4)


class Units(NamedTuple):
    """Of one chunk and head, in one pass."""

    queries: tl.tensor  # r, or going back, the scaled k
    keys: tl.tensor  # the scaled k, or r
    given: tl.tensor  # v, or dy
    state: tl.tensor  # the state and u, or their gradients. At least keys * given


@triton.jit
def _larger_of_both(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    return tl.maximum(a, c), tl.maximum(b, d)


@triton.jit
def _magnitudes(x: tl.tensor) -> tl.tensor:
    """The bits of bf16 sort like those of fp16, which compares two at a time."""
    if x.dtype == tl.bfloat16:
        x = x.to(tl.float16, bitcast=True)
    return tl.abs(x)


@triton.jit
def peak(x: tl.tensor) -> tl.tensor:
    return tl.max(tl.abs(x.to(tl.float32)))


@triton.jit
def peaks(x: tl.tensor, y: tl.tensor) -> tl.tuple:
    """The largest magnitude in each tile. One reduction for both shares its barriers."""
    if y is None:
        return peak(x), tl.zeros((), tl.float32)
    elif is_cuda() and x.numel == y.numel:
        of_x, of_y = tl.reduce((_magnitudes(x), _magnitudes(y)), None, _larger_of_both)
        of_x, of_y = of_x.to(x.dtype, bitcast=True), of_y.to(y.dtype, bitcast=True)
        return of_x.to(tl.float32), of_y.to(tl.float32)
    else:
        return peak(x), peak(y)


@triton.jit
def _power_above(x: tl.tensor) -> tl.tensor:
    """Even once x is rounded. Zero for zero."""
    return ((x * 2.02).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def input_unit(largest: tl.tensor) -> tl.tensor:
    return tl.maximum(_power_above(largest) * (1 / _INPUT), _SMALLEST)


@triton.jit
def with_state(
    queries: tl.tensor, keys: tl.tensor, given: tl.tensor, largest_state: tl.tensor
) -> tl.tuple:
    state = tl.maximum(_power_above(largest_state) * (1 / _STATE), keys * given)
    return Units(queries, keys, given, state)


@triton.jit
def forward_units(r: tl.tensor, k: tl.tensor, v: tl.tensor, state: tl.tensor) -> tl.tuple:
    """`state` is None for zero."""
    of_r, of_v = peaks(r, v)
    of_k, of_state = peaks(k, state)
    return with_state(input_unit(of_r), input_unit(of_k), input_unit(of_v), of_state)


@triton.jit
def backward_units(forward: tl.tuple, dy: tl.tensor, d_state: tl.tensor) -> tl.tuple:
    of_dy, of_state = peaks(dy, d_state)
    return with_state(forward.keys, forward.queries, input_unit(of_dy), of_state)


@triton.jit
def refitted(units: tl.tuple, largest_solved: tl.tensor) -> tl.tuple:
    """Units for products of v or u with dy or du, given the peak of u or du in the old unit.

    Such products have half the range to spare, so `state` now fits u alone. It equals
    keys * given, and where the writes are small beside u, the keys shrink before v vanishes.
    """
    largest = tl.maximum(largest_solved, 2.0**-8) * units.state
    state = with_state(units.queries, units.keys, units.given, largest).state
    given = tl.minimum(state / units.keys, units.given * 2.0**7)
    return Units(units.queries, state / given, given, state)


@triton.jit
def load_units(x: tl.tensor, cell: tl.tensor) -> tl.tuple:
    return Units(*[tl.load(x + cell.to(tl.int64) * FIELDS + i) for i in (0, 1, 2, 3)])


@triton.jit
def store_units(x: tl.tensor, cell: tl.tensor, units: tl.tuple) -> None:
    for i in tl.static_range(FIELDS):
        tl.store(x + cell.to(tl.int64) * FIELDS + i, units[i])
