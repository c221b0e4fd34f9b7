"""Bytes that a forward and backward pass takes. Tests hold these counts to the real operators."""

from typing import NamedTuple

from rwkv_peft.models.rwkv import RWKV
from rwkv_peft.ops.head_loss import rows_at_once


class Activations(NamedTuple):
    """`block`: kept by one block. `recomputed`: kept by a recomputed one. `rest`: at the peak."""

    block: int
    recomputed: int
    rest: int


def activations(model: RWKV, rows: int, length: int) -> Activations:
    shape, tokens, size = model.shape, rows * length, model.dtype.itemsize
    block = tokens * size * (14 * shape.n_embd + shape.dim_ffn)
    logits = min(tokens, rows_at_once(tokens, shape.vocab_size)) * shape.vocab_size * size
    return Activations(block, tokens * size * shape.n_embd, logits)
