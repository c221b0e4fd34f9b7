"""A layer's base matrix in any storage format, and its products with activations."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from rwkv_peft.ops.parameters import Gradient, add_product, in_dtype
from rwkv_peft.ops.streams import alongside

if TYPE_CHECKING:
    from rwkv_peft.ops.quantized import WeightFormat


class Packing(NamedTuple):
    """What turns a packed weight back into a matrix of `shape` `(out, in)`."""

    format: "WeightFormat"
    scales: Tensor
    shape: tuple[int, int]


class Matrix(NamedTuple):
    """`weight` is `[out, in]`, or `[in, out]` if `transposed`, or packed."""

    weight: Tensor
    packing: Packing | None = None
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        """`(out, in)`."""
        if self.packing is not None:
            return self.packing.shape
        rows, columns = self.weight.shape
        return (columns, rows) if self.transposed else (rows, columns)

    def dense(self, dtype: torch.dtype) -> Tensor:
        """`[out, in]`. A dequantized matrix lives only as long as the product that needs it."""
        if self.packing is not None:
            weight_format, scales, shape = self.packing
            return weight_format.dequantize(self.weight, scales, shape, dtype)
        weight = in_dtype(self.weight, dtype)
        return weight.t() if self.transposed else weight

    def multiplies_in_fp8(self, x: Tensor) -> bool:
        """Whether the card multiplies this matrix as it is stored."""
        return (
            self.packing is not None
            and self.packing.format.fused
            and self.weight.dtype == torch.float8_e4m3fn
            and x.is_cuda
            and x.dtype == torch.bfloat16
            and all(size % 16 == 0 for size in self.weight.shape)
            and torch.cuda.get_device_capability(x.device) >= (8, 9)
        )

    def product(self, x: Tensor, backward: bool = False) -> Tensor:
        """`x @ W^T` for `x` `[..., in]`, or `x @ W` if `backward`."""
        if self.packing is not None and self.multiplies_in_fp8(x):
            from rwkv_peft.ops.kernels.fp8 import fp8_product

            rows = fp8_product(x.flatten(0, -2), self.weight, self.packing.scales, backward)
            return rows.view(*x.shape[:-1], -1)
        if self.weight.dtype == x.dtype and self.transposed != backward:
            return x @ self.weight  # Generation feels even the cost of transposing twice.
        dense = self.dense(x.dtype)
        return x @ dense if backward else F.linear(x, dense)

    def start_gradient(self, x: Tensor, d_out: Tensor) -> Callable[[], Tensor | None]:
        """Starts the weight's gradient from rows; the function returned gives it to autograd.

        It runs beside the input's gradient: each fills the other's last wave, and they share
        `d_out` in the cache.
        """
        gradient = Gradient(self.weight)
        left, right = (x, d_out) if self.transposed else (d_out, x)
        join = alongside(x.device, lambda: add_product(gradient.buffer, left.t(), right))

        def finish() -> Tensor | None:
            join()
            return gradient.result

        return finish
