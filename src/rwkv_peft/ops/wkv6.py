"""The recurrence of RWKV-5 and RWKV-6.

Per head, with the state S as [value, key] and decay = exp(-exp(w + w_bias)) along the keys:

    y = (S + v (u * k)^T) r;    S = S diag(decay) + v k^T
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from rwkv_peft.ops.backend import Backend
from rwkv_peft.ops.cuda_wkv import cuda_wkv
from rwkv_peft.ops.documents import document_count, over_documents

_CHUNK = 32
# From here on the decay and its gradient are zero even in fp64. exp(w) must not reach infinity.
_SATURATED = 10.0


def wkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor | None,
    w_bias: Tensor,
    u: Tensor,
    *,
    state: Tensor | None = None,
    bounds: Tensor | None = None,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    """Return y and the last state.

    r, k, v, w, y: contiguous [B, T, H, N] in one dtype. w is None for version 5.
    w_bias, u: [H, N] in any float dtype.
    bounds: int32 [S + 1], with B = 1. Document s is tokens bounds[s]:bounds[s + 1]. Without it
        the S = B rows are the documents.
    state: fp32 [S, H, value, key], zero if None.
    """
    if backend == "torch":
        return _reference(r, k, v, w, w_bias, u, state, bounds)
    if backend == "cuda":
        activations = {"r": r, "k": k, "v": v, "w": w}
        y, _, last = cuda_wkv(5 if w is None else 6, activations, (w_bias, u), state, bounds)
        return y, last
    from rwkv_peft.ops.kernels.wkv6 import Wkv6

    inputs = (None if x is None else x.contiguous() for x in (state, bounds, r, k, v, w, w_bias, u))
    y, last = Wkv6.apply(*inputs)
    return y, last


def _reference(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor | None,
    w_bias: Tensor,
    u: Tensor,
    state: Tensor | None,
    bounds: Tensor | None,
) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(r.dtype, torch.float32)
    heads, size = r.shape[2:]
    if state is None:
        state = r.new_zeros(document_count(r, bounds), heads, size, size, dtype=dtype)
    raw = w_bias.to(dtype) if w is None else w.to(dtype) + w_bias.to(dtype)
    decay = torch.exp(-torch.exp(raw.clamp(max=_SATURATED))).expand(r.shape)
    activations = (r.to(dtype), k.to(dtype), v.to(dtype), decay)
    y, state = over_documents(partial(_rows, u.to(dtype)), activations, state.to(dtype), bounds)
    return y.to(r.dtype).contiguous(), state


def _rows(u: Tensor, activations: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    r, k, v, decay = activations
    length = r.shape[1]
    bonus = (r * u * k).sum(-1, keepdim=True) * v
    if length == 1:
        y = (r[:, 0, :, None] @ state.mT).view_as(r) + bonus
        return y, (state * decay[:, 0, :, None]).addcmul_(v[:, 0, ..., None], k[:, 0, :, None])

    chunk = min(_CHUNK, 1 << (length - 1).bit_length())
    r, k, v = (_chunks(x, chunk, 0.0) for x in (r, k, v))
    scores, r, k, decay = _within_chunks(r, k, _chunks(decay, chunk, 1.0))
    states = [state]
    for written, kept in zip((v.mT @ k).unbind(2), decay.unbind(2), strict=True):
        states.append(torch.addcmul(written, states[-1], kept))
    y = scores @ v + r @ torch.stack(states[:-1], dim=2).mT
    return bonus + y.flatten(2, 3)[:, :, :length].transpose(1, 2), states[-1]


def _chunks(x: Tensor, chunk: int, filler: float) -> Tensor:
    """[B, T, H, N] to [B, H, chunks, chunk, N]."""
    padded = F.pad(x.transpose(1, 2), (0, 0, 0, -x.shape[1] % chunk), value=filler)
    return torch.unflatten(padded, 2, (-1, chunk)).contiguous()


def _within_chunks(r: Tensor, k: Tensor, decay: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Score each token against the earlier ones of its chunk, merging blocks of 1, 2, 4... tokens.

    Throughout, r is decayed from its block's start, k is decayed to its block's end, and `decay`
    is the product over each block. Decays are only ever multiplied, so none is too strong.
    Returns the scores [..., chunk, chunk], and those three for the whole chunk.
    """
    chunk = r.shape[-2]
    token = torch.arange(chunk, device=r.device)
    scores = r.new_zeros(())
    for level in range(chunk.bit_length() - 1):
        block = token >> level
        siblings = (block[:, None] == block + 1) & (block % 2 == 0)
        scores = torch.where(siblings, r @ k.mT, scores)
        left, right = decay.unflatten(-2, (-1, 2)).unbind(-2)
        one = torch.ones_like(left)
        r, k = _scale_blocks(r, one, left), _scale_blocks(k, right, one)
        decay = left * right
    return scores, r, k, decay


def _scale_blocks(x: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Scale the two halves of each block of x [..., chunk, N] by [..., blocks, N] each."""
    scales = torch.stack((left, right), dim=-2).unsqueeze(-2)
    return (torch.unflatten(x, -2, (left.shape[-2], 2, -1)) * scales).flatten(-4, -2)
