"""The kernel for `ops.head_loss.score_rows`: one program reads a row twice, the second from cache."""

import triton
import triton.language as tl
from torch import Tensor, float32

from rwkv_peft.ops.head_loss import IGNORED, L2WRAP
from rwkv_peft.ops.kernels.tiling import padded

_IGNORED, _L2WRAP = tl.constexpr(IGNORED), tl.constexpr(L2WRAP)


@triton.jit
def score_rows_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    weight: tl.tensor,
    scores: tl.tensor,
    stride: int,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * stride
    target = tl.load(targets + row).to(tl.int32)
    counted = target != _IGNORED
    chosen = tl.load(logits + target, counted, 0).to(tl.float32)
    largest, likeliest, total = -float("inf"), 0, 0.0
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits + columns, columns < VOCABULARY, -float("inf")).to(tl.float32)
        best, where = tl.max(x, 0, return_indices=True)
        likeliest = tl.where(best > largest, start + where, likeliest)
        raised = tl.maximum(largest, best)
        total = total * tl.exp(largest - raised) + tl.sum(tl.exp(x - raised))
        largest = raised
    normaliser = largest + tl.log(total)
    tl.store(scores + row, tl.where(counted, normaliser - chosen, 0))
    tl.store(scores + tl.num_programs(0) + row, (likeliest == target).to(tl.float32))
    if weight is not None:
        factor = tl.load(weight)
        for start in range(0, VOCABULARY, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            x = tl.load(logits + columns, columns < VOCABULARY, 0).to(tl.float32)
            gradient = tl.exp(x - normaliser) - (columns == target).to(tl.float32)
            gradient += tl.where(columns == likeliest, largest * _L2WRAP, 0)
            tl.store(
                logits + columns, tl.where(counted, gradient * factor, 0), columns < VOCABULARY
            )


def score_rows(logits: Tensor, targets: Tensor, weight: Tensor | None) -> Tensor:
    rows, vocabulary = logits.shape
    scores = logits.new_empty(2, rows, dtype=float32)
    block = min(padded(vocabulary), 16384)
    score_rows_kernel[(rows,)](
        logits,
        targets.contiguous(),
        weight,
        scores,
        logits.stride(0),
        vocabulary,
        block,
        num_warps=max(block // 1024, 1),
    )
    return scores
