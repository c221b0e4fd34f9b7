"""Moves the RWKV-7 kernels' tiles between memory and tensor cores in few instructions.

In a tensor-core tile a thread owns columns 2q and 2q + 1 of every 8, while a wide load hands it 8
neighbours. The order of the key channels is free as long as every tile agrees, so the kernels
permute them within each group of 32 until the two coincide. Key tiles then go from memory to the
products and back without a trip through shared memory. Value channels keep their order, and
wkv7_halves gives that of the tokens.

Operands are fp16, or fp32 for fp32 inputs. Each branch that uses PTX has a plain one beside it,
which Triton's interpreter runs.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from rwkv_peft.ops.kernels.wkv7_halves import token_of

# Tiles go past the first-level cache, which leaves it to spilled registers.
_PAST_L1 = tl.constexpr(".cg")


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """x.to(DTYPE) for an fp32 tile, two values an instruction even if they are widened again.

    Marked impure, or before Hopper Triton computes x anew in the layout of each product.
    """
    if tl.float32 == DTYPE or not is_cuda():
        return x.to(DTYPE)
    else:
        pack: tl.constexpr = "cvt.rn.bf16x2.f32" if tl.bfloat16 == DTYPE else "cvt.rn.f16x2.f32"
        return tl.inline_asm_elementwise(
            pack + " $0, $2, $1;", "=r,f,f", [x], DTYPE.value, is_pure=False, pack=2
        )


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """x.to(tl.float32), one instruction a value."""
    if x.dtype == tl.bfloat16 and is_cuda():
        unpack: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return tl.inline_asm_elementwise(unpack, "=&r,=r,r", [x], tl.float32, is_pure=True, pack=2)
    else:
        return x.to(tl.float32)


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """|x| in fp32. It shares nothing with `widen`, whose result would then wait in registers."""
    if x.dtype == tl.bfloat16 and is_cuda():
        low: tl.constexpr = "and.b32 $0, $2, 0x7fff; shl.b32 $0, $0, 16;"
        unpack: tl.constexpr = low + " and.b32 $1, $2, 0x7fff0000;"
        return tl.inline_asm_elementwise(unpack, "=&r,=r,r", [x], tl.float32, is_pure=True, pack=2)
    else:
        return tl.abs(x.to(tl.float32))


@triton.jit
def two_parts(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """An fp32 tile rounded to 16 bits, and what that rounding left over."""
    high = narrow(x, DTYPE)
    return high, narrow(x - widen(high), DTYPE)


@triton.jit
def scaled(x: tl.tensor, factor: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A tile from memory as an operand."""
    return narrow(widen(x) * factor, DTYPE)


@triton.jit
def key_order(KEYS: tl.constexpr) -> tl.tensor:
    """The channel that each column of a key tile holds."""
    column = tl.arange(0, KEYS)
    if KEYS >= 32:
        column = (column & ~30) | (column << 2 & 24) | (column >> 2 & 6)
    return column


@triton.jit
def swap_keys(x: tl.tensor) -> tl.tensor:
    """Apply `key_order`, which is its own inverse, to the columns."""
    if x.shape[1] >= 32:
        groups = x.reshape(x.shape[0], x.shape[1] // 32, 4, 4, 2)
        x = groups.permute(0, 1, 3, 2, 4).reshape(x.shape)
    return x


@triton.jit
def locate(
    first: tl.tensor, count: tl.tensor, stride: int, C: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """A [C, WIDTH] tile with `count` real rows. The zeros only carry the shape."""
    return first, count, stride, tl.zeros((C, WIDTH), tl.int1)


@triton.jit
def _rows(x: tl.tensor, tile: tl.tuple) -> tl.tuple:
    first, count, stride, shape = tile
    token = token_of(tl.arange(0, shape.shape[0]), shape.shape[0])[:, None]
    return x + first + (token * stride + tl.arange(0, shape.shape[1])[None, :]), token < count


@triton.jit
def _lines(x: tl.tensor, tile: tl.tuple) -> tl.tuple:
    """A tile of 64 tokens as lines of 32 channels, dealt to warps as the tensor cores deal them."""
    first, count, stride, shape = tile
    line = tl.arange(0, 2 * shape.shape[1])[:, None]
    token = token_of((line & 7) | (line >> 2 & 8) | (line << 1 & 48), 64)
    return x + first + (token * stride + line // 64 * 32 + tl.arange(0, 32)[None, :]), token < count


@triton.jit
def load_values(x: tl.tensor, tile: tl.tuple) -> tl.tensor:
    pointers, real = _rows(x, tile)
    return tl.load(pointers, real, 0.0, cache_modifier=_PAST_L1)


@triton.jit
def store_values(x: tl.tensor, tile: tl.tuple, values: tl.tensor) -> None:
    pointers, real = _rows(x, tile)
    tl.store(pointers, values.to(x.dtype.element_ty), real)


@triton.jit
def load_keys(x: tl.tensor, tile: tl.tuple, FILLER: tl.constexpr = 0.0) -> tl.tensor:
    WIDTH: tl.constexpr = tile[3].shape[1]
    if tile[3].shape[0] == 64 and WIDTH >= 32:
        pointers, real = _lines(x, tile)
        bits = tl.load(pointers, real, FILLER, cache_modifier=_PAST_L1).reshape(
            WIDTH // 32, 2, 4, 8, 4, 4, 2
        )
        return bits.permute(2, 1, 3, 0, 5, 4, 6).reshape(64, WIDTH)
    else:
        pointers, real = _rows(x, tile)
        return swap_keys(tl.load(pointers, real, FILLER, cache_modifier=_PAST_L1))


@triton.jit
def store_keys(x: tl.tensor, tile: tl.tuple, keys: tl.tensor) -> None:
    WIDTH: tl.constexpr = keys.shape[1]
    if keys.shape[0] == 64 and WIDTH >= 32:
        pointers, real = _lines(x, tile)
        bits = keys.to(x.dtype.element_ty).reshape(4, 2, 8, WIDTH // 32, 4, 4, 2)
        tl.store(pointers, bits.permute(3, 1, 0, 2, 5, 4, 6).reshape(2 * WIDTH, 32), real)
    else:
        store_values(x, tile, swap_keys(keys.to(x.dtype.element_ty)))


@triton.jit
def load_parameter(x: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """[1, KEYS]."""
    return swap_keys(tl.load(x + tl.arange(0, KEYS)[None, :]))


@triton.jit
def load_per_token(x: tl.tensor, count: tl.tensor, H: int, C: tl.constexpr) -> tl.tensor:
    """[C, 1] from a [tokens, H] tensor."""
    token = token_of(tl.arange(0, C), C)[:, None]
    return tl.load(x + token * H, token < count, 0.0)


@triton.jit
def store_per_token(x: tl.tensor, count: tl.tensor, H: int, values: tl.tensor) -> None:
    token = token_of(tl.arange(0, values.shape[0]), values.shape[0])
    tl.store(x + token * H, values, token < count)


@triton.jit
def columns(x: tl.tensor, index: tl.tensor, SIDE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Pointers to the first columns of a matrix in a [..., SIDE, SIDE] buffer."""
    inside = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, WIDTH)[None, :]
    return x + index.to(tl.int64) * (SIDE * SIDE) + inside


@triton.jit
def square(x: tl.tensor, index: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    return columns(x, index, SIDE, SIDE)


@triton.jit
def load_state(x: tl.tensor, index: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """One of the caller's [..., value, key] states, or zeros if there are none."""
    if x is None:
        return tl.zeros((N, N), tl.float32)
    else:
        return swap_keys(tl.load(square(x, index, N)))


@triton.jit
def store_state(x: tl.tensor, index: tl.tensor, state: tl.tensor) -> None:
    if x is not None:
        tl.store(square(x, index, state.shape[0]), swap_keys(state))
