"""Kernels for `ops.token_mix.token_mix`.

Kernels take a `Shifted` as `source`: standardised, first, weight, bias, and before if there is one.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.kernels.tiling import Tiling
from rwkv_peft.ops.parameters import Gradients
from rwkv_peft.ops.remake import offer_remake
from rwkv_peft.ops.token_mix import Shifted

FORWARD = Tiling(1, 1024)
BACKWARD = Tiling(1, 512, stages=3, programs=512)

Source = tuple[Tensor, ...]


@triton.jit
def load_vector(pointer: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(pointer + columns, columns < WIDTH, 0).to(tl.float32)


@triton.jit
def current_and_step(
    source: tl.tuple,
    tokens: tl.tensor,
    columns: tl.tensor,
    rows: int,
    length: int,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """The standardised input, `h` and `previous - h` where int64 `tokens` meet `columns`."""
    inside = (tokens < rows) & (columns < WIDTH)
    at = source[0] + tokens * WIDTH + columns
    weight, bias = load_vector(source[2], columns, WIDTH), load_vector(source[3], columns, WIDTH)
    x = tl.load(at, inside, 0).to(tl.float32)
    previous = tl.load(at - WIDTH, inside & (tokens > 0), 0).to(tl.float32) * weight + bias
    first = tl.load(source[1] + tokens, tokens < rows, 0) != 0
    before = 0.0
    if len(source) == 5:
        row = tokens.to(tl.int32) // length
        before = tl.load(source[4] + row * WIDTH + columns, inside & first, 0)
    h = x * weight + bias
    return x, h, tl.where(first, before, previous) - h


@triton.jit(do_not_specialize=["rows", "length"])
def token_mix_kernel(
    source: tl.tuple,
    amounts: tl.tuple,
    outputs: tl.tuple,
    rows: int,
    length: int,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // across).to(tl.int64)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    _, h, step = current_and_step(source, token, columns, rows, length, WIDTH)
    # Every load comes before the first store, which the compiler would not move them past.
    mixed: tl.tuple = ()
    for part in tl.static_range(len(amounts)):
        mixed += (h + step * load_vector(amounts[part], columns, WIDTH),)
    for part in tl.static_range(len(amounts)):
        tl.store(outputs[part] + token * WIDTH + columns, mixed[part], columns < WIDTH)


@triton.jit
def _split_gradient(
    d_outputs: tl.tuple, amounts: tl.tuple, at: tl.tensor, inside: tl.tensor
) -> tl.tuple:
    """Each output's gradient at a token, and their shares for that token and the previous one.

    Two more gradients than amounts are such shares, worked out elsewhere.
    """
    gradients: tl.tuple = ()
    for part in tl.static_range(len(d_outputs)):
        gradients += (tl.load(d_outputs[part] + at, inside, 0).to(tl.float32),)
    d_current, d_previous = tl.zeros_like(amounts[0]), tl.zeros_like(amounts[0])
    for part in tl.static_range(len(amounts)):
        d_current += gradients[part]
        d_previous += gradients[part] * amounts[part]
    d_current -= d_previous
    if len(d_outputs) > len(amounts):
        d_current += gradients[len(amounts)]
        d_previous += gradients[len(amounts) + 1]
    return gradients, d_current, d_previous


@triton.jit(do_not_specialize=["rows", "length", "run"])
def token_mix_backward_kernel(
    source: tl.tuple,
    amount_vectors: tl.tuple,
    d_outputs: tl.tuple,
    d_standardised: tl.tensor,
    d_before: tl.tensor,
    d_vectors: tl.tuple,
    rows: int,
    length: int,
    run: int,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Walks a run of tokens from last to first, handing each its successor's share.

    `d_vectors` holds the gradients of the weight, the bias and the amounts.
    """
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    weight = load_vector(source[2], columns, WIDTH)
    amounts: tl.tuple = ()
    sums: tl.tuple = (tl.zeros_like(weight), tl.zeros_like(weight))
    for part in tl.static_range(len(amount_vectors)):
        amounts += (load_vector(amount_vectors[part], columns, WIDTH),)
        sums += (tl.zeros_like(weight),)
    start = tl.program_id(1).to(tl.int64) * run
    end = tl.minimum(start + run, rows)
    continues = tl.load(source[1] + end, end < rows, 1) == 0
    handed = _split_gradient(d_outputs, amounts, end * WIDTH + columns, inside & continues)[2]
    for back in tl.range(end - start, num_stages=STAGES):
        token = end - 1 - back
        at = token * WIDTH + columns
        first = tl.load(source[1] + token) != 0
        gradients, d_current, d_previous = _split_gradient(d_outputs, amounts, at, inside)
        d_h = d_current + handed
        if d_vectors is not None:
            x, _, step = current_and_step(source, token, columns, rows, length, WIDTH)
            grown: tl.tuple = (sums[0] + d_h * x, sums[1] + d_h)
            for part in tl.static_range(len(amounts)):
                grown += (sums[2 + part] + gradients[part] * step,)
            sums = grown
        tl.store(d_standardised + at, d_h * weight, inside)
        if d_before is not None:
            row = token.to(tl.int32) // length
            tl.store(d_before + row * WIDTH + columns, d_previous, inside & first)
        handed = tl.where(first, 0, d_previous)
    if d_vectors is not None:
        for part in tl.static_range(len(sums)):
            tl.atomic_add(d_vectors[part] + columns, sums[part], inside, sem="relaxed")


def source_of(x: Shifted) -> Source:
    before = () if x.before is None else (x.before.float().contiguous(),)
    return (x.standardised, x.first.view(torch.int8), *x.affine, *before)


def mix(source: Source, amounts: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The mixed inputs, each in memory of its own so that it can be freed alone."""
    batch, length, width = source[0].shape
    outputs = {amount: torch.empty_like(source[0]) for amount in dict.fromkeys(amounts)}
    rows, across = FORWARD.grid(batch * length, width)
    token_mix_kernel[(rows * across,)](
        source,
        tuple(outputs),
        tuple(outputs.values()),
        rows,
        length,
        width,
        FORWARD.columns,
        **FORWARD.launch,
    )
    return tuple(outputs[amount].detach() for amount in amounts)


def mix_backward(
    source: Source, amounts: Sequence[Tensor], d_outputs: Sequence[Tensor]
) -> tuple[list[Tensor | None], list[Tensor | None]]:
    """The gradients of `source` and of `amounts`."""
    batch, length, width = source[0].shape
    d_standardised = torch.empty_like(source[0])
    d_before = [torch.empty_like(before) for before in source[4:]]
    d_vectors = Gradients(*source[2:4], *amounts)
    grid, run = BACKWARD.row_runs(batch * length, width)
    token_mix_backward_kernel[grid](
        source,
        tuple(amounts),
        tuple(gradient.contiguous() for gradient in d_outputs),
        d_standardised,
        d_before[0] if d_before else None,
        d_vectors.buffers,
        batch * length,
        length,
        run,
        width,
        BACKWARD.columns,
        BACKWARD.stages,
        num_warps=BACKWARD.warps,
    )
    return [d_standardised, None, *d_vectors.results[:2], *d_before], d_vectors.results[2:]


class _TokenMix(torch.autograd.Function):
    """Takes the number of amounts, the amounts, and the source."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.amounts, (standardised, *ctx.rest) = tensors[:count], tensors[count:]
        ctx.save_for_backward(standardised)
        return mix(tensors[count:], ctx.amounts)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        d_source, d_amounts = mix_backward((*ctx.saved_tensors, *ctx.rest), ctx.amounts, d_outputs)
        return None, *d_amounts, *d_source


def fused_token_mix(x: Shifted, amounts: Sequence[Tensor]) -> Sequence[Tensor]:
    source = source_of(x)
    outputs: Sequence[Tensor] = _TokenMix.apply(len(amounts), *amounts, *source)
    if x.remake:
        offer_remake(outputs, lambda wanted: mix(source, [amounts[i] for i in wanted]))
    return outputs
