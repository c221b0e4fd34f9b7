"""The products that RWKV-7's forward and backward walks make of a chunk's operands.

docs/kernels.md derives them.
"""

import triton
import triton.language as tl

from rwkv_peft.ops.kernels.products import dot, when_needed
from rwkv_peft.ops.kernels.wkv7_halves import (
    HALF,
    block_diagonal,
    by_row,
    diagonal_blocks,
    join_columns,
    regroup_columns,
    regroup_rows,
    split_columns,
    split_rows,
)
from rwkv_peft.ops.kernels.wkv7_operands import decay_of
from rwkv_peft.ops.kernels.wkv7_tiles import narrow, two_parts, widen
from rwkv_peft.ops.kernels.wkv7_triangles import block_indices, triangle


@triton.jit
def _whole(near: tl.tensor, decay: tl.tuple, READS: tl.constexpr) -> tl.tensor:
    far = narrow(widen(near) * decay.crossing, near.dtype)
    return by_row(near, far) if READS else by_row(far, near)


@triton.jit
def _products(rows: tl.tuple, by_key: tl.tensor) -> tl.tuple:
    by_key = when_needed(by_key)
    return [dot(z, by_key).to(z.dtype) for z in rows]


@triton.jit
def pair_up(near: tl.tuple, sums: tl.tuple, BACK: tl.constexpr) -> tl.tuple:
    """The chunk's `Decay`, its operands as `whole`, and the triangles of their products.

    Those are r_ b_^T, r_ k_^T, a_ b_^T and a_ k_^T, or going BACK, b_ r_^T, b_ a_^T, k_ r_^T and
    k_ a_^T. A half of the columns meets `near` rows if no token of the other half can pair with it.
    """
    r_, a_, k_, b_ = near
    rows, columns = ((b_, k_), (r_, a_)) if BACK else ((r_, a_), (b_, k_))
    if r_.shape[0] > HALF:
        by_key = [tl.trans(z) for z in regroup_rows(*columns)]
        inner = _products(rows, by_key[0 if BACK else 1])
        decay = decay_of(sums)
        whole = [_whole(near[i], decay, i < 2) for i in (0, 1, 2, 3)]
        outer = _products((whole[3], whole[2]) if BACK else whole[:2], by_key[1 if BACK else 0])
        early, late = (inner, outer) if BACK else (outer, inner)
        products = [regroup_columns(early[i], late[i]) for i in (0, 1)]
    else:
        decay, whole = decay_of(sums), near
        first, second = [_products(rows, tl.trans(z)) for z in columns]
        products = [(first[i], second[i]) for i in (0, 1)]
    flat = products[0] + products[1]
    KEPT: tl.constexpr = ("ge", "gt", "ge", "gt") if BACK else ("le", "le", "lt", "lt")
    return decay, whole, [triangle(flat[i], KEPT[i]) for i in (0, 1, 2, 3)]


@triton.jit
def invert(links: tl.tensor) -> tl.tuple:
    """(I - L)^-1, and each row's sum of squares of L, which is a_ b_^T below the diagonal.

    The diagonal blocks are doubled. Every intermediate is a block of the answer, so nothing grows
    when keys repeat. Powers of L would reach 1e17.
    """
    C: tl.constexpr = links.shape[0]
    OPERAND: tl.constexpr = links.dtype
    overlap = tl.sum(widen(links) * widen(links), 1)
    i, j = block_indices(C)
    inside = diagonal_blocks(links)
    inverse = tl.where(i == j, 1.0, tl.where(i ^ 1 == j, widen(inside), 0.0))
    for level in tl.static_range(1, 5):
        if 1 << level < C:
            blocks = narrow(inverse, OPERAND)
            reached = narrow(dot(block_diagonal(blocks), inside), OPERAND)
            corners = dot(block_diagonal(reached), blocks)
            inverse = tl.where((i >> level) ^ 1 == j >> level, corners, inverse)
    inverse = narrow(inverse, OPERAND)
    if C > HALF:
        reached = dot(block_diagonal(inverse), split_columns(links)[0]).to(OPERAND)
        corner = dot(reached, split_rows(inverse)[0]).to(OPERAND)
        inverse = join_columns(by_row(inverse, corner), by_row(tl.zeros_like(inverse), inverse))
    return inverse, overlap


@triton.jit
def recall(
    weights: tl.tuple, given: tl.tensor, queries: tl.tuple, by_key: tl.tensor, units: tl.tuple
) -> tl.tuple:
    """What two sets of queries get from v or dy, and from the transposed state.

    Products that share a right operand stand together, which before Hopper halves the time that it
    occupies registers.
    """
    by_key = when_needed(by_key)
    from_state = [dot(z, by_key) * (units.state / units.solved) for z in queries]
    return [dot(weights[i], given, from_state[i]) for i in (0, 1)]


@triton.jit
def solve(inverse: tl.tensor, direct: tl.tensor) -> tl.tensor:
    """u = S a at each step, from what a_ recalls.

    Where a token repeats, the inverse takes differences of sums that grow along the chunk, so
    those need two parts.
    """
    if inverse.dtype == tl.float32:
        return dot(inverse, direct)
    else:
        high, low = two_parts(direct, inverse.dtype)
        return dot(inverse, low, dot(inverse, high)).to(inverse.dtype)


@triton.jit
def solve_back(transposed_inverse: tl.tensor, direct: tl.tensor, b_unit: tl.tensor) -> tl.tensor:
    """du, from what b_ recalls."""
    OPERAND: tl.constexpr = transposed_inverse.dtype
    return (dot(when_needed(transposed_inverse), direct.to(OPERAND)) * b_unit).to(OPERAND)


@triton.jit
def with_chunk(
    state: tl.tensor, by_token: tl.tensor, given_keys: tl.tensor, solved: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """state + v^T k_ + u^T b_, or going back, d_state + dy^T r_ + du^T a_. None is zero.

    `by_token` is v^T or dy^T.
    """
    return dot(tl.trans(solved), keys, dot(when_needed(by_token), given_keys, state))
