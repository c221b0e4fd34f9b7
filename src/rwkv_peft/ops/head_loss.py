"""The head and the loss together, a few rows at a time, so that the full logits never exist."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rwkv_peft.ops.parameters import add_product, in_dtype, widened
from rwkv_peft.ops.targets import IGNORED

L2WRAP = 1e-4

# Rows of 65536 logits held at once: few for a small batch, whose memory they would dominate,
# and enough for full-speed products in a large one.
_MIN_ROWS, _MAX_ROWS = 512, 2048
# On the CPU, so many stay in the cache through all the passes over them.
_CACHED_LOGITS = 2**20


class HeadLoss(NamedTuple):
    """The weighted sum of the counted tokens' losses, and how many were the likeliest token."""

    loss: Tensor
    correct: Tensor


def head_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, weight: float | Tensor, *, fused: bool = False
) -> HeadLoss:
    """Cross entropy of `hidden @ head^T` against `targets`, where those are not `IGNORED`.

    `hidden` is `[B, T, D]` and `head` `[V, D]`. The gradient includes L2Wrap: each counted
    position's largest logit gets `weight * L2WRAP * that logit`.
    """
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    if hidden.device.type == "cpu" and not fused:
        # On the card, shapes must not depend on the data.
        counted = targets != IGNORED
        hidden, targets = hidden[counted], targets[counted]
    if not isinstance(weight, Tensor):
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        weight = torch.full((), weight, dtype=dtype, device=hidden.device)
    return HeadLoss(*_HeadLoss.apply(hidden, head, targets, weight, fused, torch.is_grad_enabled()))


def rows_at_once(rows: int, vocab_size: int) -> int:
    """How many rows of logits exist together."""
    return min(max(rows // 4, _MIN_ROWS), _MAX_ROWS) * max(65536 // vocab_size, 1)


def score_rows(logits: Tensor, targets: Tensor, weight: Tensor | None) -> Tensor:
    """`[2, rows]`: each row's loss and whether it is correct.

    Given `weight`, it also replaces `logits` with the gradient of the weighted loss.
    """
    if logits.is_cpu and len(logits) > 1 and logits.numel() > _CACHED_LOGITS:
        rows = max(1, _CACHED_LOGITS // logits.shape[1])
        pieces = zip(logits.split(rows), targets.split(rows), strict=True)
        return torch.cat([score_rows(*piece, weight) for piece in pieces], dim=1)
    counted = targets != IGNORED
    chosen = targets.clamp(min=0)[:, None]
    largest, likeliest = widened(logits).max(dim=1, keepdim=True)
    log_probabilities = torch.log_softmax(logits, dim=1, dtype=largest.dtype)
    scores = torch.cat([-log_probabilities.gather(1, chosen), likeliest == chosen], dim=1)
    if weight is not None:
        gradient = log_probabilities.exp_()
        gradient.scatter_add_(1, chosen, torch.full_like(largest, -1))
        gradient.scatter_add_(1, likeliest, largest * L2WRAP)
        torch.mul(gradient, counted[:, None] * weight, out=logits)
    return scores.t() * counted


class _HeadLoss(torch.autograd.Function):
    """Computes the gradients while each piece of logits is at hand; backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        weight: Tensor,
        fused: bool,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        score = score_rows
        if fused:
            from rwkv_peft.ops.kernels.head_loss import score_rows as score
        training = training and (hidden.requires_grad or head.requires_grad)
        matrix = in_dtype(head, hidden.dtype)
        d_hidden = torch.empty_like(hidden) if training else None
        d_head = weight.new_zeros(head.shape) if training and head.requires_grad else None
        rows, vocab_size = len(hidden), len(head)
        step = rows_at_once(rows, vocab_size)
        # Rows start on 16 bytes even for an odd vocabulary, or cuBLAS takes a far slower kernel.
        scratch = hidden.new_empty(min(step, rows), -(-vocab_size // 16) * 16)
        scores = weight.new_empty(2, rows)
        for start in range(0, rows, step):
            piece = slice(start, start + step)
            logits = scratch[: len(hidden[piece]), :vocab_size]
            torch.mm(hidden[piece], matrix.t(), out=logits)
            scores[:, piece] = score(logits, targets[piece], weight if training else None)
            if d_hidden is not None:
                torch.mm(logits, matrix, out=d_hidden[piece])
            if d_head is not None:
                add_product(d_head, logits.t(), hidden[piece])
        ctx.save_for_backward(d_hidden, d_head)
        ctx.head = head
        loss, correct = scores.sum(dim=1).unbind()
        correct = correct.long()
        ctx.mark_non_differentiable(correct)
        return loss * weight, correct

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_head = ctx.saved_tensors
        sink = getattr(ctx.head, "grad_sink", None)
        if d_head is not None and sink is not None:
            sink.addcmul_(d_head, d_loss)
            d_head = None
        d_head = None if d_head is None else d_head * d_loss
        return d_hidden * d_loss, d_head, None, None, None, None
