"""One token's product with a matrix on the CPU, whose time is that of reading the matrix."""

import torch
from torch import Tensor
from torch.nn import functional as F


def is_one_token(x: Tensor, dense: Tensor) -> bool:
    """Whether `x` `[..., in]` is a single fp32 token on the CPU, and `dense` lies by columns."""
    by_columns = dense.stride() == (1, dense.shape[0]) and x.dtype == dense.dtype == torch.float32
    return by_columns and x.is_cpu and x.numel() == x.shape[-1]


def token_product(x: Tensor, dense: Tensor, mostly_zero: bool) -> Tensor:
    """`x @ dense^T`. Each thread sums a share of the columns: MKL may leave them all to one.

    With `mostly_zero`, as after a ReLU, the columns that a zero multiplies are not read.
    """
    columns, shares = dense.t(), torch.get_num_threads()
    if mostly_zero:
        values = x.flatten()
        (used,) = values.nonzero(as_tuple=True)
        starts = torch.tensor([share * len(used) // shares for share in range(shares)])
        sums = F.embedding_bag(used, columns, starts, mode="sum", per_sample_weights=values[used])
    else:
        while len(columns) % shares:
            shares -= 1
        if shares == 1:
            return x @ columns
        sums = torch.bmm(x.view(shares, 1, -1), columns.view(shares, -1, len(dense)))
    return sums.sum(0).view(*x.shape[:-1], -1)
