"""The product of two tiles."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq, is_cuda


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """total + a @ b in fp32. fp32 operands keep their precision, which plain tf32 would cut."""
    return tl.dot(a, b, total, input_precision="tf32x3" if a.dtype == tl.float32 else None)


@triton.constexpr_function
def multiplies_from_registers() -> bool:
    """Only Hopper and the data-centre Blackwells, sm_90 to sm_110, read shared memory instead."""
    return bool(is_cuda() and (cuda_capability_geq(12) or not cuda_capability_geq(9)))


@triton.jit
def opaque(x: tl.tensor) -> tl.tensor:
    """The same values, through a move that Triton can neither see through nor repeat."""
    if is_cuda():
        PACK: tl.constexpr = 32 // x.dtype.primitive_bitwidth
        x = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=PACK
        )
    return x


@triton.jit
def held_back(tile: tl.tensor) -> tl.tensor:
    """The same tile, for a product that transposes it long after it was made.

    Triton transposes a tile where it is made. As a right operand it is then whole in every warp,
    64 registers a thread, until its product. An opaque move delays that.
    """
    if multiplies_from_registers() and tile.dtype != tl.float32:
        tile = opaque(tile)
    return tile


@triton.jit
def when_needed(transposed: tl.tensor) -> tl.tensor:
    """A tile that was transposed early, which on Hopper frees its registers, for a product now."""
    if multiplies_from_registers():
        transposed = tl.trans(held_back(tl.trans(transposed)))
    return transposed
