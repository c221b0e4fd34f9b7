"""The powers of two that bring an RWKV-7 chunk into the range of fp16.

The recurrence is linear in each of r, k and v, so a chunk is computed in units of its own, and its
results are multiplied back. Going back, dy and r write to the state's gradient as v and k do to the
state.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from rwkv_peft.ops.kernels.wkv7_tiles import magnitude, widen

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
def _larger_of_2(a, b, c, d) -> tl.tuple:
    return tl.maximum(a, c), tl.maximum(b, d)


@triton.jit
def _larger_of_3(a, b, c, d,e,f) -> tl.tuple:
    return tl.maximum(a, d), tl.maximum(b, e), tl.maximum(c,f)


@triton.jit
def _larger_of_4(a, b, c, d,e,f,g,h) -> tl.tuple:
    return tl.maximum(a, e), tl.maximum(b, f), tl.maximum(c,g), tl.maximum(d,h)


@triton.jit
def peaks(tiles: tl.tuple) -> tl.tuple:
    """The largest magnitude in each tile. One reduction for all shares its barriers."""
    sizes = [tl.abs(widen(z)) for z in tiles]
    if is_cuda() and len(tiles) > 1 and tiles[0].numel == tiles[len(tiles) - 1].numel:
        return tl.reduce(sizes, None, (_larger_of_2, _larger_of_3, _larger_of_4)[len(tiles) - 2])
    else:
        return [tl.max(z) for z in sizes]


@triton.jit
def _power_above(x: tl.tensor) -> tl.tensor:
    """Even once x is rounded. Zero for zero."""
    return ((tl.cast(x, tl.float32) * 2.02).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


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
    found = peaks((magnitude(r), k, magnitude(v)) if state is None else (magnitude(r), k, magnitude(v), state))
    return with_state(*[input_unit(z) for z in found[:3]], 0.0 if state is None else found[3])


@triton.jit
def backward_units(forward: tl.tuple, dy: tl.tensor, d_state: tl.tensor) -> tl.tuple:
    found = peaks((dy,) if d_state is None else (dy, d_state))
    largest_state = 0.0 if d_state is None else found[1]
    return with_state(forward.keys, forward.queries, input_unit(found[0]), largest_state)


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
    field, fields = tl.arange(0, FIELDS), tl.zeros((FIELDS,), tl.float32)
    for i in tl.static_range(FIELDS):
        fields = tl.where(field == i, units[i], fields)
    tl.store(x + cell.to(tl.int64) * FIELDS + field, fields)
