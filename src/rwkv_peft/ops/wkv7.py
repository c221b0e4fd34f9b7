"""The RWKV-7 recurrence. docs/kernels.md derives the chunked form.

Per head, with the state S as [value, key]:

    S = S diag(decay) - (S kk) (kk * alpha)^T + v k^T;    y = S r
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rwkv_peft.ops.backend import Backend
from rwkv_peft.ops.cuda_wkv import cuda_wkv
from rwkv_peft.ops.documents import document_count, over_documents

# A step's log-decay lies between minus this and zero.
MAX_LOG_DECAY = math.exp(-0.5)
_CHUNK = 32


class Wkv7Inputs(NamedTuple):
    """The raw activations, each [B, T, H, N]."""

    r: Tensor
    w: Tensor
    k: Tensor
    v: Tensor
    a: Tensor


class Wkv7Parameters(NamedTuple):
    """The per-channel parameters, each [H, N] in any float dtype."""

    w0: Tensor
    a0: Tensor
    k_k: Tensor
    k_a: Tensor
    r_k: Tensor


def wkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    p: Wkv7Parameters,
    *,
    state: Tensor | None = None,
    bounds: Tensor | None = None,
    backend: Backend,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run the recurrence on raw inputs and return (y, bonus, final state).

    r, w, k, v, a and y are [B, T, H, N]. decay = exp(-exp(-0.5) sigmoid(w + w0)),
    alpha = sigmoid(a + a0), kk is k * k_k at unit length, and k is scaled by
    1 + (alpha - 1) k_a. bonus is the fp32 [B, T, H] sum of r * scaled k * r_k.
    States are fp32 [documents, H, value, key]. The documents are the rows or, with B = 1,
    tokens bounds[s]:bounds[s + 1].
    """
    inputs = Wkv7Inputs(r, w, k, v, a)
    if backend == "triton":
        from rwkv_peft.ops.kernels.wkv7 import wkv7_triton

        return wkv7_triton(inputs, p, state, bounds)
    if backend == "cuda":
        return cuda_wkv(7, inputs._asdict(), p, state, bounds)
    return _reference(inputs, p, state, bounds)


def _reference(
    inputs: Wkv7Inputs, p: Wkv7Parameters, state: Tensor | None, bounds: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    exact = torch.promote_types(inputs.r.dtype, torch.float32)
    r, w, k, v, a, w0, a0, k_k, k_a, r_k = (x.to(exact) for x in (*inputs, *p))
    log_decay = -MAX_LOG_DECAY * torch.sigmoid(w + w0)
    alpha = torch.sigmoid(a + a0)
    kk = functional.normalize(k * k_k, dim=-1)
    k = torch.lerp(k, k * alpha, k_a)
    bonus = (r * k * r_k).sum(-1)

    if state is None:
        state = r.new_zeros(document_count(r, bounds), *r.shape[2:], r.shape[3])
    y, state = over_documents(_scan, (r, log_decay, k, v, -kk, kk * alpha), state.to(exact), bounds)
    return y.to(inputs.r.dtype), bonus, state


def _scan(inputs: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    """S = S diag(exp(log_decay)) + (S a) b^T + v k^T over (r, log_decay, k, v, a, b)."""
    rows, length, heads, size = inputs[0].shape
    if length == 1:
        return _step(inputs, state)
    chunk = min(_CHUNK, length)
    # Zeros leave the state as it is. Each becomes [chunks, B, H, chunk, N].
    r, log_decay, k, v, a, b = (
        functional.pad(x, (0, 0, 0, 0, 0, -length % chunk))
        .view(rows, -1, chunk, heads, size)
        .permute(1, 0, 3, 2, 4)
        for x in inputs
    )
    total = log_decay.cumsum(-2)
    kept, undone = total.exp(), (-total).exp()
    r, a, k, b = r * kept, a * (total - log_decay).exp(), k * undone, b * undone

    # u = S a, what each step reads from the state, is reads @ S^T + local.
    reads, local = torch.linalg.solve_triangular(
        -(a @ b.mT), torch.cat([a, (a @ k.mT).tril(-1) @ v], -1), upper=False, unitriangular=True
    ).split(size, -1)
    starts, us = [], []
    steps = zip(reads, local, b, v.mT @ k, kept[..., -1:, :], strict=True)
    for chunk_reads, chunk_local, chunk_b, written, decay in steps:
        starts.append(state)
        us.append(chunk_reads @ state.mT + chunk_local)
        state = (state + us[-1].mT @ chunk_b + written) * decay
    y = r @ torch.stack(starts).mT + (r @ b.mT).tril() @ torch.stack(us) + (r @ k.mT).tril() @ v
    return y.permute(1, 0, 3, 2, 4).reshape(rows, -1, heads, size)[:, :length].contiguous(), state


def _step(inputs: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    r, log_decay, k, v, a, b = (x.transpose(1, 2) for x in inputs)  # [B, H, 1, N]
    # On the CPU, a row times a matrix is several times faster than a matrix times a column.
    state = (state * log_decay.exp()).addcmul_((a @ state.mT).mT, b).addcmul_(v.mT, k)
    return (r @ state.mT).transpose(1, 2), state
