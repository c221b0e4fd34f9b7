"""The tile product of the wkv kernels."""

import triton
import triton.language as tl


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """total + a @ b in fp32. fp32 operands keep their precision, which plain tf32 would cut."""
    return tl.dot(a, b, total, input_precision="tf32x3" if a.dtype == tl.float32 else None)
