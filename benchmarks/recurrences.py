"""The inputs of the operator benchmark, and each way to run a recurrence on them."""

import os
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rwkv_peft.ops.backend import Backend
from rwkv_peft.ops.wkv4 import EMPTY_EXPONENT, wkv4
from rwkv_peft.ops.wkv6 import wkv6
from rwkv_peft.ops.wkv7 import MAX_LOG_DECAY, Wkv7Parameters, wkv7


@dataclass(frozen=True)
class Shape:
    rows: int
    length: int
    width: int = 2048
    head_size: int = 64
    packed: bool = False
    repeated: bool = False  # one token fills each row


@dataclass(frozen=True)
class Problem:
    version: int
    activations: list[Tensor]  # [B, T, H, N], in the operator's order; these get gradients
    parameters: list[Tensor]  # [H, N], frozen
    dy: Tensor
    bounds: Tensor | None

    def first_heads_in_fp64(self, heads: int) -> "Problem":
        return replace(
            self,
            activations=[x[:, :, :heads].double().contiguous() for x in self.activations],
            parameters=[x[:heads].double() for x in self.parameters],
            dy=self.dy[:, :, :heads].double(),
        )


def draw(version: int, shape: Shape, device: str, dtype: torch.dtype) -> Problem:
    """Normal activations, and decays spread over the channels as in a trained model.

    The biases of w and a are zero, because the peer adds them in its linear layers.
    """
    torch.manual_seed(0)
    head = (shape.width // shape.head_size, shape.head_size)

    def normal(count: int) -> list[Tensor]:
        size = (shape.rows, shape.length, *head)
        return [torch.randn(size, device=device, dtype=dtype) for _ in range(count)]

    def uniform(low: float, high: float) -> Tensor:
        return torch.empty(head, device=device, dtype=dtype).uniform_(low, high)

    decay, zero = uniform(-6, 1), uniform(0, 0)
    if version == 4:
        activations, parameters = normal(2), [decay, uniform(-1, 1)]
    elif version == 5:
        activations, parameters = normal(3), [decay, uniform(-1, 1)]
    elif version == 6:
        activations, parameters = normal(4), [zero, uniform(-1, 1)]
        activations[3] += decay
    else:
        activations = normal(5)
        activations[1] += decay
        parameters = [zero, zero, uniform(0.5, 1), uniform(0.9, 1.1), uniform(-0.1, 0.1)]
    if shape.repeated:
        activations = [x[:, :1].expand_as(x).contiguous() for x in activations]
    bounds = _short_documents(shape.length).to(device) if shape.packed else None
    return Problem(version, activations, parameters, normal(1)[0], bounds)


def _short_documents(length: int) -> Tensor:
    """Bounds of documents of 20 to 200 tokens."""
    lengths = random.Random(0).choices(range(20, 201), k=length // 20)
    ends = [end for end in accumulate(lengths) if end < length]
    return torch.tensor([0, *ends, length], dtype=torch.int32)


def ours(backend: Backend, problem: Problem, *x: Tensor) -> Tensor:
    p, common = problem.parameters, {"bounds": problem.bounds, "backend": backend}
    if problem.version == 4:
        return wkv4(*(z.flatten(-2) for z in (*x, *p)), **common)[0].view_as(x[0])
    if problem.version == 7:
        return wkv7(*x, Wkv7Parameters(*p), **common)[0]
    return wkv6(*x[:3], x[3] if problem.version == 6 else None, *p, **common)[0]


@dataclass(frozen=True)
class Peer:
    """flash-linear-attention, called as its own layers call it: `core(*gates(*activations))`."""

    gates: Callable[..., tuple[Tensor, ...]]
    core: Callable[..., Tensor]


def peer(problem: Problem) -> Peer | None:
    """None for packed rows in version 4, which it cannot do."""
    # Its stored autotuning results would also store those of a rehearsal.
    os.environ["FLA_CACHE_RESULTS"] = "0"
    packing: dict[str, Any] = {}
    if problem.bounds is not None:
        packing = {
            "cu_seqlens": problem.bounds.long(),
            "cu_seqlens_cpu": problem.bounds.long().cpu(),
        }
    if problem.version == 4:
        return None if packing else _peer4(problem)
    return _peer7(problem, packing) if problem.version == 7 else _peer6(problem, packing)


def _peer4(problem: Problem) -> Peer:
    from fla.ops.rwkv4 import fused_recurrent_rwkv4

    decay, first = (x.flatten() for x in problem.parameters)
    state = decay.new_zeros(len(problem.dy), 3, 1, len(decay))
    state[:, 2] = EMPTY_EXPONENT

    def core(k: Tensor, v: Tensor) -> Tensor:
        return fused_recurrent_rwkv4(decay, first, k.flatten(2), v.flatten(2), state)[0].view_as(k)

    return Peer(lambda k, v: (k, v), core)


def _peer6(problem: Problem, packing: dict[str, Any]) -> Peer:
    from fla.ops.rwkv6 import chunk_rwkv6

    bias, u = problem.parameters
    # It has no version 5, so that gets its constant decay ready-made for every token.
    constant = None if problem.version == 6 else (-bias.exp()).expand_as(problem.dy).contiguous()

    def gates(r: Tensor, k: Tensor, v: Tensor, w: Tensor | None = None) -> tuple[Tensor, ...]:
        return (r, k, v) if w is None else (r, k, v, -w.exp())

    def core(r: Tensor, k: Tensor, v: Tensor, log_decay: Tensor | None = constant) -> Tensor:
        return chunk_rwkv6(r, k, v, log_decay, u, scale=1.0, **packing)[0]

    return Peer(gates, core)


def _peer7(problem: Problem, packing: dict[str, Any]) -> Peer:
    from fla.modules.norm.l2norm import l2_norm
    from fla.ops.rwkv7 import chunk_rwkv7
    from fla.ops.rwkv7.fused_k_update import fused_k_rwkv7

    p = Wkv7Parameters(*problem.parameters)

    def gates(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor) -> tuple[Tensor, ...]:
        alpha, kk = a.sigmoid(), l2_norm(k * p.k_k)
        scaled = fused_k_rwkv7(k.flatten(2), alpha.flatten(2), p.k_a.flatten()).view_as(k)
        return r, -MAX_LOG_DECAY * w.sigmoid(), scaled, v, -kk, kk * alpha

    def core(*x: Tensor) -> Tensor:
        # Its fast path: chunks of 64 on tensor cores, given the bound on the decay.
        return chunk_rwkv7(*x, lower_bound=-0.61, **packing)[0]

    return Peer(gates, core)
