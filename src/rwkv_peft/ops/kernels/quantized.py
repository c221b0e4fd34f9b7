"""Dequantizing in one pass over memory. The formats and their reference are in ops/quantized.py."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_WORDS = 512
_COLUMNS = 2048


@triton.jit
def unpack_blocks_kernel(words, scales, levels, out, count, WORDS: tl.constexpr):  # type: ignore[no-untyped-def]
    """A thread turns a 32-bit word into 8 values, which is one 16-byte store in bf16."""
    word = tl.program_id(0) * WORDS + tl.arange(0, WORDS)[:, None]
    place = tl.arange(0, 8)[None, :]
    inside = word < count
    bits = tl.load(words + word, mask=inside, other=0)
    scale = tl.load(scales + word // 8, mask=inside, other=0.0).to(tl.float32)
    # Bytes are little-endian, and the earlier value is in a byte's high half.
    code = (bits >> ((place ^ 1) * 4)) & 15
    values = tl.load(levels + code) * scale
    tl.store(out + word * 8 + place, values.to(out.dtype.element_ty), mask=inside)


@triton.jit
def scale_rows_kernel(packed, scales, out, width, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < width
    values = tl.load(packed + row * width + column, mask=inside).to(tl.float32)
    values *= tl.load(scales + row)
    tl.store(out + row * width + column, values.to(out.dtype.element_ty), mask=inside)


def dequantize(
    packed: Tensor, scales: Tensor, levels: Tensor | None, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """`levels` holds the 16 values of a 4-bit format, and is None for int8 and fp8."""
    if levels is None:
        out = torch.empty(*shape, dtype=dtype, device=packed.device)
        grid = (shape[0], triton.cdiv(shape[1], _COLUMNS))
        scale_rows_kernel[grid](packed, scales, out, shape[1], COLUMNS=_COLUMNS, num_warps=8)
        return out
    words = packed.view(torch.int32)
    count = words.numel()
    out = torch.empty(count * 8, dtype=dtype, device=packed.device)
    unpack_blocks_kernel[(triton.cdiv(count, _WORDS),)](
        words, scales, levels, out, count, WORDS=_WORDS
    )
    return out[: math.prod(shape)].view(*shape)
