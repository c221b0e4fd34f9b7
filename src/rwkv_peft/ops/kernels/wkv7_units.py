"""The powers of two that bring an RWKV-7 chunk into the range of fp16.

The recurrence is linear in what it writes and in what reads it, so a chunk is computed in units of
its own, and its results are multiplied back. Going back, dy and r write to the state's gradient as
v and k do to the state, and k reads it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from rwkv_peft.ops.kernels.wkv7_tiles import widen

# Inputs stay under this many units. Times the 2^14 of a half's decay, that still fits.
_INPUT = tl.constexpr(4.0)
# The state stays under this many. With all that a chunk can add, what is read from it fits too.
_STATE = tl.constexpr(512.0)
# For u and du where they are multiplied together.
_SOLVED = tl.constexpr(16.0)
# A unit need not be finer than this, beside another that it is added to.
_NEGLIGIBLE = tl.constexpr(2.0**-12)
# The product of two units must be a normal fp32 number.
_SMALLEST = tl.constexpr(2.0**-50)
# Places for each chunk and head in a buffer of units.
UNIT_PLACES = tl.constexpr(8)


class Units(NamedTuple):
    """Of one chunk and head, in one pass."""

    queries: tl.tensor  # r, or going back, the scaled k
    keys: tl.tensor  # the scaled k, or r
    given: tl.tensor  # v, or dy
    rates: tl.tensor  # alpha. Only du needs this one: it is all in proportion to b
    solved: tl.tensor  # u, or du. At least keys * given, and at least `state`
    state: tl.tensor  # the state that enters, or its gradient


@triton.jit
def _larger(*values: tl.tensor) -> tl.tuple:
    """Of the first half of the arguments and the second, place by place."""
    COUNT: tl.constexpr = len(values) // 2
    larger: tl.tuple = ()
    for i in tl.static_range(COUNT):
        larger += (tl.maximum(values[i], values[COUNT + i]),)
    return larger


@triton.jit
def peaks(tiles: tl.tuple) -> tl.tuple:
    """The largest magnitude in each tile. Only the last may differ in size.

    One reduction for all shares its barriers, but is slow in the interpreter.
    """
    sizes = [tl.abs(widen(z)) for z in tiles]
    if len(tiles) == 1 or not is_cuda():
        return [tl.max(z) for z in sizes]
    elif tiles[0].numel == tiles[len(tiles) - 1].numel:
        return tl.reduce(sizes, None, _larger)
    else:
        return peaks(tiles[:-1]) + peaks(tiles[-1:])


@triton.jit
def _power_above(x: tl.tensor) -> tl.tensor:
    """Even once x is rounded. Zero for zero."""
    return ((tl.cast(x, tl.float32) * 2.02).to(tl.int32, bitcast=True) & 0x7F800000).to(
        tl.float32, bitcast=True
    )


@triton.jit
def _input_unit(largest: tl.tensor) -> tl.tensor:
    return tl.maximum(_power_above(largest) * (1 / _INPUT), _SMALLEST)


@triton.jit
def with_state(units: tl.tuple, largest: tl.tensor) -> tl.tuple:
    """`Units`, from their first four and the peak of the state."""
    queries, keys, given, rates = units[:4]
    written = keys * given
    state = tl.maximum(_power_above(largest) * (1 / _STATE), written * _NEGLIGIBLE)
    return Units(queries, keys, given, rates, tl.maximum(state, written), state)


@triton.jit
def forward_units(inputs: tl.tuple, state: tl.tensor) -> tl.tuple:
    """`inputs` are r, the scaled k, v and alpha. `state` is None for zero."""
    # Triton cannot unpack into a tuple.
    found = peaks(inputs if state is None else inputs + (state,))  # noqa: RUF005
    return with_state([_input_unit(z) for z in found[:4]], 0.0 if state is None else found[4])


@triton.jit
def backward_units(forward: tl.tuple, dy: tl.tensor, d_state: tl.tensor) -> tl.tuple:
    found = peaks((dy,) if d_state is None else (dy, d_state))
    of_inputs = forward.keys, forward.queries, _input_unit(found[0]), forward.rates
    return with_state(of_inputs, 0.0 if d_state is None else found[1])


@triton.jit
def refitted(units: tl.tuple, largest: tl.tensor) -> tl.tuple:
    """Units for products of v or u with dy or du, given the peak of u or du in its old unit.

    Each factor of those has only half the range, so `solved` is now fitted closely. It equals
    keys * given. Where the writes are small beside u, the keys shrink before v vanishes.
    """
    finer = tl.maximum(_power_above(largest) * (1 / _SOLVED), _NEGLIGIBLE)
    solved = tl.maximum(units.solved * finer, units.keys * units.given)
    given = tl.minimum(solved / units.keys, units.given * 2.0**7)
    return Units(units.queries, solved / given, given, units.rates, solved, units.state)


@triton.jit
def load_units(x: tl.tensor, cell: tl.tensor) -> tl.tuple:
    return Units(*[tl.load(x + cell.to(tl.int64) * UNIT_PLACES + i) for i in (0, 1, 2, 3, 4, 5)])


@triton.jit
def store_units(x: tl.tensor, cell: tl.tensor, units: tl.tuple) -> None:
    place, values = tl.arange(0, UNIT_PLACES), tl.zeros((UNIT_PLACES,), tl.float32)
    for i in tl.static_range(len(units)):
        values = tl.where(place == i, units[i], values)
    tl.store(x + cell.to(tl.int64) * UNIT_PLACES + place, values)
