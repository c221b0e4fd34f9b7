"""The kernel for `ops.head_loss.score_rows`: one program reads a row twice."""

import triton
import triton.language as tl
from torch import Tensor, float32

from rwkv_peft.ops.head_loss import L2WRAP
from rwkv_peft.ops.kernels.tiling import Tiling, padded
from rwkv_peft.ops.targets import IGNORED

ROW = Tiling(1, 16384, warps=16)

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
    largest, total = -float("inf"), 0.0
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits + columns, columns < VOCABULARY, -float("inf")).to(tl.float32)
        raised = tl.maximum(largest, tl.max(x))
        total = total * tl.exp(largest - raised) + tl.sum(tl.exp(x - raised))
        largest = raised
    normaliser, likeliest = largest + tl.log(total), VOCABULARY - 1
    if weight is not None:
        factor = tl.where(counted, tl.load(weight), 0)
    # Backwards, because the end of the row is the likeliest to be in the cache still.
    blocks: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK
    for back in range(blocks):
        columns = (blocks - 1 - back) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(logits + columns, columns < VOCABULARY, -float("inf")).to(tl.float32)
        likeliest = tl.minimum(likeliest, tl.min(tl.where(x == largest, columns, VOCABULARY)))
        if weight is not None:
            tl.store(logits + columns, tl.exp(x - normaliser) * factor, columns < VOCABULARY)
    correct = (likeliest == target).to(tl.float32)
    tl.store(scores + row, tl.where(counted, normaliser - chosen, 0))
    tl.store(scores + tl.num_programs(0) + row, correct)
    if weight is not None:
        # Two elements have more to them than the probability. Other threads wrote them above.
        tl.debug_barrier()
        at_largest = tl.exp(largest - normaliser) + largest * _L2WRAP - correct
        tl.store(logits + likeliest, at_largest * factor)
        at_target = tl.exp(chosen - normaliser) - 1
        tl.store(logits + target, at_target * factor, counted & (likeliest != target))


def score_rows(logits: Tensor, targets: Tensor, weight: Tensor | None) -> Tensor:
    rows, vocabulary = logits.shape
    scores = logits.new_empty(2, rows, dtype=float32)
    block = min(padded(vocabulary), ROW.columns)
    score_rows_kernel[(rows,)](
        logits,
        targets.contiguous(),
        weight,
        scores,
        logits.stride(0),
        vocabulary,
        block,
        num_warps=max(ROW.warps * block // ROW.columns, 1),
        maxnreg=64,  # two programs on a multiprocessor
    )
    return scores
