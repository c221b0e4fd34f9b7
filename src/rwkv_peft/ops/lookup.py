"""Products of tokens with the few rows of a host table that each has chosen.

The products are dense, over a table whose other rows are zero: tensor cores do that faster than
a gather for each token. Backward fetches the rows again, so no layer's table stays on the card.

An optimizer may attach `send_gradient(grad, fused=)` to a table. Without it, the table's gradient
is returned whole.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rwkv_peft.ops.host_rows import fetch_rows
from rwkv_peft.ops.parameters import add_product


class Choice(NamedTuple):
    """Each token's `rows` `[T, k]`, or None for all, and which rows `[N]` any token uses."""

    rows: Tensor | None
    used: Tensor


def spread(weights: Tensor, index: Tensor | None, rows: int) -> Tensor:
    """`[T, k]` to `[T, rows]`, with zeros for the rows that were not chosen."""
    if index is None:
        return weights
    return weights.new_zeros(len(weights), rows).scatter_(1, index, weights)


def picked(dense: Tensor, index: Tensor | None) -> Tensor:
    """`[T, rows]` to `[T, k]`."""
    return dense if index is None else dense.gather(1, index)


def best(scores: Tensor, count: int, floor: float) -> tuple[Tensor, Choice]:
    """Each token's `count` highest `scores` `[T, N]`. A row is used where it is above `floor`."""
    rows, index = scores.shape[1], None
    if count < rows:
        scores, index = scores.topk(count, sorted=False)
    return scores, Choice(index, spread(scores > floor, index, rows).any(0))


def as_products(scores: Tensor, x: Tensor, table: Tensor, choice: Choice, *, fused: bool) -> Tensor:
    """Gives `scores` `[T, k]`, found without autograd, the gradient of `x` times those rows."""
    out: Tensor = _Scores.apply(x, table, scores, choice, fused)
    return out


def weighted_rows(
    weights: Tensor, table: Tensor, choice: Choice, fetched: Callable[[], Tensor], *, fused: bool
) -> Tensor:
    """`[T, k]` to `[T, width]`: each token's weighted sum of its rows, which `fetched` gives."""
    out: Tensor = _Sum.apply(weights, table, fetched, choice, fused)
    return out


def _table_gradient(table: Tensor, by_row: Tensor, by_column: Tensor, fused: bool) -> Tensor | None:
    """Sends or returns `by_row^T @ by_column`, for `[T, rows]` and `[T, width]`."""
    grad = by_row.new_zeros(table.shape, dtype=table.dtype)
    add_product(grad, by_row.t(), by_column)
    send = getattr(table, "send_gradient", None)
    if send is None:
        return grad.to(table.device)
    send(grad, fused=fused)
    return None


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, table: Tensor, scores: Tensor, choice: Choice, fused: bool
    ) -> Tensor:
        ctx.table, ctx.fused = table, fused
        ctx.save_for_backward(x, *choice)
        return scores.clone()

    @staticmethod
    def backward(ctx: Any, d_scores: Tensor) -> tuple[Tensor | None, ...]:
        x, index, used = ctx.saved_tensors
        wants_x, wants_table = ctx.needs_input_grad[:2]
        fetched = fetch_rows(ctx.table, used, x, fused=ctx.fused) if wants_x else None
        dense = spread(d_scores, index, len(ctx.table))
        d_table = _table_gradient(ctx.table, dense, x, ctx.fused) if wants_table else None
        return dense @ fetched() if fetched else None, d_table, None, None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weights: Tensor,
        table: Tensor,
        fetched: Callable[[], Tensor],
        choice: Choice,
        fused: bool,
    ) -> Tensor:
        ctx.table, ctx.fused = table, fused
        ctx.save_for_backward(weights, *choice)
        return spread(weights, choice.rows, len(table)) @ fetched()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        weights, index, used = ctx.saved_tensors
        fetched = fetch_rows(ctx.table, used, d_out, fused=ctx.fused)
        d_table = None
        if ctx.needs_input_grad[1]:
            dense = spread(weights, index, len(ctx.table))
            d_table = _table_gradient(ctx.table, dense, d_out, ctx.fused)
        return picked(d_out @ fetched().t(), index), d_table, None, None, None
