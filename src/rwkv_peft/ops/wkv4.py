"""The recurrence of RWKV-4.

Per channel, with q = exp(-exp(time_decay)):

    y = (a + exp(time_first + k) v) / (b + exp(time_first + k))
    a = q a + exp(k) v;    b = q b + exp(k)

exp(k) overflows, so a and b are held divided by exp(p), where p is the largest exponent in them.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from rwkv_peft.ops.backend import Backend
from rwkv_peft.ops.cuda_wkv import cuda_wkv
from rwkv_peft.ops.documents import document_count, over_documents

EMPTY_EXPONENT = -1e30


def wkv4(
    k: Tensor,
    v: Tensor,
    time_decay: Tensor,
    time_first: Tensor,
    *,
    state: Tensor | None = None,
    bounds: Tensor | None = None,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    """Return y and the last state.

    k, v, y: contiguous [B, T, D] in one dtype.
    time_decay, time_first: [D] in any float dtype.
    bounds: as for `wkv6`.
    state: fp32 [S, 3, D] holding a, b and p; empty if None. The last state's p is only a scale:
        the whole gradient flows through its a and b.
    """
    inputs = (k, v, time_decay, time_first, state, bounds)
    if backend == "torch":
        return _reference(*inputs)
    if backend == "cuda":
        y, _, last = cuda_wkv(4, {"k": k, "v": v}, (time_decay, time_first), state, bounds)
        return y, last
    from rwkv_peft.ops.kernels.wkv4 import Wkv4

    tensors = (None if x is None else x.contiguous() for x in inputs)
    y, last = Wkv4.apply(*tensors)
    return y, last


def _reference(
    k: Tensor,
    v: Tensor,
    time_decay: Tensor,
    time_first: Tensor,
    state: Tensor | None,
    bounds: Tensor | None,
) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(k.dtype, torch.float32)
    if state is None:
        state = k.new_zeros(document_count(k, bounds), 3, k.shape[2], dtype=dtype)
        state[:, 2] = EMPTY_EXPONENT
    rows = partial(_rows, -torch.exp(time_decay.to(dtype)), time_first.to(dtype))
    y, state = over_documents(rows, (k.to(dtype), v.to(dtype)), state.to(dtype), bounds)
    return y.to(k.dtype), state


def _rows(
    log_decay: Tensor, first: Tensor, activations: Sequence[Tensor], state: Tensor
) -> tuple[Tensor, Tensor]:
    k, v = activations
    tokens = torch.stack((v, torch.ones_like(v), k), dim=2)
    states = _scan(torch.cat((state[:, None], tokens), dim=1), log_decay)
    a, b, _ = _merge(states[:, :-1], tokens, -first).unbind(2)
    return a / b, states[:, -1].clone()


def _merge(earlier: Tensor, later: Tensor, log_decay: Tensor) -> Tensor:
    """exp(log_decay) * earlier + later, for sums held as [B, T, 3, D]."""
    sums, p = earlier.split(2, dim=2)
    later_sums, later_p = later.split(2, dim=2)
    top = torch.maximum(p + log_decay, later_p).detach()
    # Subtracting first keeps a slow decay that p + log_decay would round away.
    sums = sums * torch.exp(p - top + log_decay) + later_sums * torch.exp(later_p - top)
    return torch.cat((sums, top), dim=2)


def _scan(terms: Tensor, log_decay: Tensor) -> Tensor:
    """The running decayed sums of [B, T, 3, D]: scan the pairs, then fill in between them."""
    length = terms.shape[1]
    if length == 1:
        return terms
    odd = _scan(_merge(terms[:, :-1:2], terms[:, 1::2], log_decay), 2 * log_decay)
    sums = terms.clone()
    sums[:, 1::2] = odd
    if length > 2:
        sums[:, 2::2] = _merge(odd[:, : (length - 1) // 2], terms[:, 2::2], log_decay)
    return sums
