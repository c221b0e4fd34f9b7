"""Formats for frozen matrices: int8 and fp8 with a scale a row, nf4 and fp4 with a scale per 64.

The 4-bit formats are bitsandbytes'. Quantizing uses only correctly rounded operations, so a merge
on the CPU finds the very codes that a run on a GPU trained with; bitsandbytes does not promise it.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK = 64

_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))
# The value of each 4-bit code.
_LEVELS = {"nf4": _NF4, "fp4": _FP4}
# The stored dtype and its largest value.
_ROW_FORMATS = {"int8": (torch.int8, 127.0), "fp8": (torch.float8_e4m3fn, 448.0)}
_SMALLEST_SCALE = 1e-30
# Cells per unit: so many that none holds two midpoints between levels.
_CELLS = 512


@dataclass(frozen=True)
class WeightFormat:
    """int8 and fp8: packed `[out, in]`, scales `[out]`. nf4 and fp4: packed uint8 `[blocks, 32]`
    with the earlier value in the high half of a byte, scales `[blocks]`.

    Scales are fp32, but a block's is the size of one of its weights, and a 16-bit matrix
    keeps it exactly in its own dtype.
    """

    name: str
    fused: bool = False

    def empty(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Uninitialised (packed, scales) for a matrix of this shape, dtype and device."""
        scale_dtype = torch.float32
        if self.name in _LEVELS:
            packed = like.new_empty(-(-like.numel() // BLOCK), BLOCK // 2, dtype=torch.uint8)
            scale_dtype = like.dtype if like.element_size() == 2 else scale_dtype
        else:
            packed = like.new_empty(like.shape, dtype=_ROW_FORMATS[self.name][0])
        return packed, like.new_empty(len(packed), dtype=scale_dtype)

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        packed, scales = self.empty(weight)
        self.quantize_into(weight, packed, scales)
        return packed, scales

    def quantize_into(self, weight: Tensor, packed: Tensor, scales: Tensor) -> None:
        """Fill `packed` and `scales`, moving `weight` to their device a few rows at a time."""
        done = 0
        for rows in row_slices(weight.shape, packed.device):
            values = weight[rows].to(packed.device).float()
            codes, sizes = (self._pack_blocks if self.name in _LEVELS else self._pack_rows)(values)
            packed[done : done + len(sizes)] = codes
            scales[done : done + len(sizes)] = sizes
            done += len(sizes)

    def dequantize(
        self, packed: Tensor, scales: Tensor, shape: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        """The dense `[out, in]` matrix. If `fused`, it is one Triton launch and no temporary."""
        levels = _levels(self.name, packed.device) if self.name in _LEVELS else None
        if self.fused:
            from rwkv_peft.ops.kernels.quantized import dequantize

            return dequantize(packed, scales, levels, shape, dtype)
        if levels is None:
            return packed.float().mul_(scales[:, None]).to(dtype)
        pairs = _level_pairs(self.name, packed.device).index_select(0, packed.view(-1).int())
        values = pairs.view(torch.float32).view(-1, BLOCK).mul_(scales[:, None])
        return values.view(-1)[: math.prod(shape)].view(*shape).to(dtype)

    def _pack_rows(self, values: Tensor) -> tuple[Tensor, Tensor]:
        dtype, largest = _ROW_FORMATS[self.name]
        scales = values.abs().amax(1).mul_(1 / largest).clamp_(min=_SMALLEST_SCALE)
        scaled = (values / scales[:, None]).clamp_(-largest, largest)
        return (scaled if dtype.is_floating_point else scaled.round_()).to(dtype), scales

    def _pack_blocks(self, values: Tensor) -> tuple[Tensor, Tensor]:
        if missing := -values.numel() % BLOCK:
            values = torch.nn.functional.pad(values.reshape(-1), (0, missing))
        blocks = values.reshape(-1, BLOCK)
        scales = blocks.abs().amax(1)
        scaled = blocks * scales.clamp(min=_SMALLEST_SCALE).reciprocal()[:, None]
        codes = _nearest_codes(self.name, scaled.view(-1)).view(-1, BLOCK)
        return codes[:, 0::2] << 4 | codes[:, 1::2], scales


def row_slices(shape: Sequence[int], device: torch.device) -> Iterator[slice]:
    """Cut a matrix into pieces of whole rows and whole blocks, to bound temporaries.

    On the CPU a piece stays in the cache. On a GPU it is large enough to hide the launches.
    """
    width = math.prod(shape[1:])
    multiple = BLOCK // math.gcd(BLOCK, width)
    values = 2**18 if device.type == "cpu" else 2**22
    rows = max(1, values // (width * multiple)) * multiple
    return (slice(start, start + rows) for start in range(0, shape[0], rows))


def _nearest_codes(name: str, values: Tensor) -> Tensor:
    """The uint8 code of the level nearest to each value in [-1, 1].

    A value's cell leaves two candidates. On the CPU that is several times faster than a search.
    """
    midpoints, codes = _cells(name, values.device)
    cells = (values * _CELLS).floor_().int().clamp_(-_CELLS, _CELLS).add_(_CELLS)
    above = values > midpoints.index_select(0, cells)
    return codes.index_select(0, cells.mul_(2).add_(above))


@functools.cache
def _cells(name: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each cell, the first midpoint from its lower edge on, and the codes on its two sides."""
    levels, codes = torch.tensor(_LEVELS[name], dtype=torch.float32).sort(stable=True)
    midpoints = (levels[1:] + levels[:-1]) / 2
    edges = torch.arange(-_CELLS, _CELLS + 1, dtype=torch.float32) / _CELLS
    first = torch.bucketize(edges, midpoints).clamp_(max=len(midpoints) - 1)
    sides = torch.stack([codes[first], codes[first + 1]], dim=1)
    return midpoints[first].to(device), sides.view(-1).to(device, torch.uint8)


@functools.cache
def _levels(name: str, device: torch.device) -> Tensor:
    return torch.tensor(_LEVELS[name], dtype=torch.float32, device=device)


@functools.cache
def _level_pairs(name: str, device: torch.device) -> Tensor:
    """For each byte, its two fp32 levels as one int64: one look-up unpacks both."""
    levels = _levels(name, device)
    return torch.cartesian_prod(levels, levels).contiguous().view(torch.int64).view(-1)
