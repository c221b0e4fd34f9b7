"""Kernels for `ops.token_mix.dynamic_token_mix`.

The gradient of `z` sums over columns and that of `up` over tokens, so each has a kernel that walks
its own way. The static mix's kernel then moves each token's share to the previous token.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.kernels.linear import input_gradient
from rwkv_peft.ops.kernels.products import dot
from rwkv_peft.ops.kernels.tiling import Tiling, is_hopper, padded
from rwkv_peft.ops.kernels.token_mix import (
    Source,
    current_and_step,
    load_vector,
    mix,
    mix_backward,
    source_of,
)
from rwkv_peft.ops.matrix import Matrix
from rwkv_peft.ops.parameters import Gradients, in_dtype
from rwkv_peft.ops.remake import offer_remake
from rwkv_peft.ops.token_mix import Shifted


class _Tilings(NamedTuple):
    forward: Tiling
    inputs: Tiling
    parameters: Tiling


# By (Hopper, a rank above 32). Larger tiles spill registers, which costs up to 40 times the time.
_TILINGS = {
    (True, False): _Tilings(
        Tiling(64, 64, 4, 2, 256), Tiling(64, 32, 4, 3, 256), Tiling(32, 64, 4, 2, 256)
    ),
    (True, True): _Tilings(
        Tiling(64, 128, 8, 2, 256), Tiling(64, 32, 4, 2, 256), Tiling(64, 32, 4, 2, 256)
    ),
    (False, False): _Tilings(
        Tiling(32, 64, 4, 3, 384), Tiling(64, 16, 4, 3, 256), Tiling(32, 64, 4, 2, 256)
    ),
    (False, True): _Tilings(
        Tiling(32, 64, 4, 2, 384), Tiling(32, 32, 8, 2, 256), Tiling(16, 32, 4, 2, 256)
    ),
}
_FP32_TILINGS = _Tilings(*[Tiling(32, 16, programs=256)] * 3)

_PARTS = 5


@triton.jit
def _load_probe(
    z: tl.tensor,
    part: tl.constexpr,
    tokens: tl.tensor,
    rows: int,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
) -> tl.tensor:
    """`[tokens, RANKS]` of `z` `[rows, PARTS, RANK]`."""
    ranks = tl.arange(0, RANKS)[None, :]
    return tl.load(z + (tokens * PARTS + part) * RANK + ranks, (tokens < rows) & (ranks < RANK), 0)


@triton.jit
def _place_of_up(
    part: tl.constexpr,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
) -> tl.tuple:
    """Offsets and mask `[RANKS, columns]` in `up` `[parts, RANK, WIDTH]`."""
    ranks = tl.arange(0, RANKS)[:, None]
    return (part * RANK + ranks) * WIDTH + columns, (ranks < RANK) & (columns < WIDTH)


@triton.jit(do_not_specialize=["rows", "length", "run"])
def dynamic_mix_kernel(
    source: tl.tuple,
    amount_vectors: tl.tuple,
    z: tl.tensor,
    up: tl.tensor,
    outputs: tl.tuple,
    rows: int,
    length: int,
    run: int,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Keeps its columns' parameters while it walks down a run of tokens."""
    parts: tl.constexpr = len(outputs)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    amounts: tl.tuple = ()
    ups: tl.tuple = ()
    for part in tl.static_range(parts):
        up_at, up_inside = _place_of_up(part, columns, WIDTH, RANK, RANKS)
        ups += (tl.load(up + up_at, up_inside, 0),)
        amounts += (load_vector(amount_vectors[part], columns, WIDTH),)
    start = tl.program_id(1).to(tl.int64) * run
    for offset in range(0, tl.minimum(run, rows - start), ROWS):
        tokens = start + offset + tl.arange(0, ROWS)[:, None]
        at, inside = tokens * WIDTH + columns, (tokens < rows) & (columns < WIDTH)
        _, h, step = current_and_step(source, tokens, columns, rows, length, WIDTH)
        for part in tl.static_range(parts):
            growth = dot(_load_probe(z, part, tokens, rows, parts, RANK, RANKS), ups[part])
            tl.store(outputs[part] + at, h + step * (amounts[part] + growth), inside)


@triton.jit(do_not_specialize=["rows", "length"])
def dynamic_mix_inputs_kernel(
    source: tl.tuple,
    amounts: tl.tuple,
    z: tl.tensor,
    up: tl.tensor,
    d_outputs: tl.tuple,
    d_shares: tl.tuple,
    d_z: tl.tensor,
    rows: int,
    length: int,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes the gradient's shares for the current and previous token, and this turn's `d_z`."""
    parts: tl.constexpr = len(amounts)
    turn = tl.program_id(0)
    tokens = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    probes: tl.tuple = ()
    sums: tl.tuple = ()
    for part in tl.static_range(parts):
        probes += (_load_probe(z, part, tokens, rows, parts, RANK, RANKS),)
        sums += (tl.zeros((ROWS, RANKS), tl.float32),)
    for tile in range(turn, tl.cdiv(WIDTH, COLUMNS), tl.num_programs(0)):
        columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        at, inside = tokens * WIDTH + columns, (tokens < rows) & (columns < WIDTH)
        step = current_and_step(source, tokens, columns, rows, length, WIDTH)[2]
        d_whole, d_previous = tl.zeros_like(step), tl.zeros_like(step)
        grown: tl.tuple = ()
        for part in tl.static_range(parts):
            up_at, up_inside = _place_of_up(part, columns, WIDTH, RANK, RANKS)
            up_tile = tl.load(up + up_at, up_inside, 0)
            gradient = tl.load(d_outputs[part] + at, inside, 0).to(tl.float32)
            amount = load_vector(amounts[part], columns, WIDTH) + dot(probes[part], up_tile)
            d_whole += gradient
            d_previous += gradient * amount
            grown += (dot((gradient * step).to(up_tile.dtype), tl.trans(up_tile), sums[part]),)
        sums = grown
        tl.store(d_shares[0] + at, d_whole - d_previous, inside)
        tl.store(d_shares[1] + at, d_previous, inside)
    ranks = tl.arange(0, RANKS)[None, :]
    d_z += (turn.to(tl.int64) * rows + tokens) * (parts * RANK) + ranks
    for part in tl.static_range(parts):
        tl.store(d_z + part * RANK, sums[part], (tokens < rows) & (ranks < RANK))


@triton.jit(do_not_specialize=["rows", "length", "run"])
def dynamic_mix_parameters_kernel(
    source: tl.tuple,
    z: tl.tensor,
    d_outputs: tl.tuple,
    d_parameters: tl.tuple,
    rows: int,
    length: int,
    run: int,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds a run of tokens into `d_parameters`: the gradients of the amounts, then of `up`."""
    parts: tl.constexpr = len(d_outputs)
    column_list = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    columns = column_list[None, :]
    # A product with ones sums over tokens without any exchange between threads.
    ones = tl.full((16, ROWS), 1, z.dtype.element_ty)
    d_amounts: tl.tuple = ()
    d_ups: tl.tuple = ()
    for _ in tl.static_range(parts):
        d_amounts += (tl.zeros((16, COLUMNS), tl.float32),)
        d_ups += (tl.zeros((RANKS, COLUMNS), tl.float32),)
    start = tl.program_id(1).to(tl.int64) * run
    for offset in range(0, tl.minimum(run, rows - start), ROWS):
        tokens = start + offset + tl.arange(0, ROWS)[:, None]
        at, inside = tokens * WIDTH + columns, (tokens < rows) & (columns < WIDTH)
        step = current_and_step(source, tokens, columns, rows, length, WIDTH)[2]
        grown_amounts: tl.tuple = ()
        grown_ups: tl.tuple = ()
        for part in tl.static_range(parts):
            probe = _load_probe(z, part, tokens, rows, parts, RANK, RANKS)
            d_amount = (tl.load(d_outputs[part] + at, inside, 0) * step).to(probe.dtype)
            grown_amounts += (dot(ones, d_amount, d_amounts[part]),)
            grown_ups += (dot(tl.trans(probe), d_amount, d_ups[part]),)
        d_amounts, d_ups = grown_amounts, grown_ups
    for part in tl.static_range(parts):
        total = tl.sum(d_amounts[part], 0) / 16
        tl.atomic_add(d_parameters[part] + column_list, total, column_list < WIDTH, sem="relaxed")
        up_at, up_inside = _place_of_up(part, columns, WIDTH, RANK, RANKS)
        tl.atomic_add(d_parameters[parts] + up_at, d_ups[part], up_inside, sem="relaxed")


def _tilings(up: Tensor) -> _Tilings:
    if up.dtype == torch.float32:
        return _FP32_TILINGS
    return _TILINGS[is_hopper(up.device), up.size(1) > 32]


def _options(tiling: Tiling, up: Tensor) -> dict[str, Any]:
    _, rank, width = up.shape
    return {"WIDTH": width, "RANK": rank, "RANKS": padded(rank), **tiling.options}


def _mix(source: Source, amounts: Source, z: Tensor, up: Tensor) -> Source:
    _, length, width = source[0].shape
    tiling = _tilings(up).forward
    grid, run = tiling.row_runs(len(z), width)
    outputs = tuple(torch.empty_like(source[0]) for _ in amounts)
    dynamic_mix_kernel[grid](
        source, amounts, z, up, outputs, len(z), length, run, **_options(tiling, up)
    )
    return outputs


def _input_gradients(
    source: Source, amounts: Source, z: Tensor, up: Tensor, d_outputs: Source
) -> tuple[Source, Tensor]:
    _, length, width = source[0].shape
    tiling = _tilings(up).inputs
    grid = tiling.column_turns(len(z), width)
    d_shares = (torch.empty_like(source[0]), torch.empty_like(source[0]))
    d_z = z.new_empty(grid[0], *z.shape)
    dynamic_mix_inputs_kernel[grid](
        source, amounts, z, up, d_outputs, d_shares, d_z, len(z), length, **_options(tiling, up)
    )
    return d_shares, d_z.sum(0)


def _add_parameter_gradients(
    source: Source, z: Tensor, up: Tensor, d_outputs: Source, buffers: Source
) -> None:
    _, length, width = source[0].shape
    tiling = _tilings(up).parameters
    grid, run = tiling.row_runs(len(z), width)
    dynamic_mix_parameters_kernel[grid](
        source, z, d_outputs, buffers, len(z), length, run, **_options(tiling, up)
    )


class _DynamicTokenMix(torch.autograd.Function):
    """Takes the probe, `down`, the amounts, `up` and the source. Returns `z` before the mixes."""

    @staticmethod
    def forward(ctx: Any, probe: Tensor, down: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        amounts, up, source = tensors[:_PARTS], tensors[_PARTS], tensors[_PARTS + 1 :]
        probed = mix(source, [probe])[0].flatten(0, 1)
        z = Matrix(down, transposed=True).product(probed).tanh_()
        ctx.save_for_backward(source[0], z, probed if down.requires_grad else None)
        ctx.parameters, ctx.rest = (probe, down, amounts, up), source[1:]
        ctx.mark_non_differentiable(z)
        return z, *_mix(source, amounts, z, in_dtype(up, z.dtype))

    @staticmethod
    def backward(ctx: Any, _: Tensor, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        standardised, z, probed = ctx.saved_tensors
        probe, down, amounts, up = ctx.parameters
        source, matrix = (standardised, *ctx.rest), Matrix(down, transposed=True)
        d_outputs = tuple(gradient.contiguous() for gradient in d_outputs)
        d_parameters, up = Gradients(*amounts, up), in_dtype(up, z.dtype)
        if d_parameters.buffers:
            _add_parameter_gradients(source, z, up, d_outputs, d_parameters.buffers)
        d_shares, d_z = _input_gradients(source, amounts, z, up, d_outputs)
        d_z = torch.ops.aten.tanh_backward(d_z, z)
        d_down = None if probed is None else matrix.start_gradient(probed, d_z)
        d_probed = input_gradient(d_z, matrix)
        d_source, d_probe = mix_backward(source, [probe], [d_probed, *d_shares])
        return *d_probe, d_down() if d_down else None, *d_parameters.results, *d_source


def fused_dynamic_token_mix(
    x: Shifted, probe: Tensor, amounts: Sequence[Tensor], down: Tensor, up: Tensor
) -> Sequence[Tensor]:
    source = source_of(x)
    results: tuple[Tensor, ...] = _DynamicTokenMix.apply(probe, down, *amounts, up, *source)
    z, *outputs = results

    def remake(wanted: Sequence[int]) -> list[Tensor]:
        made = _mix(source, tuple(amounts), z, in_dtype(up, z.dtype))
        return [made[index] for index in wanted]

    if x.remake:
        offer_remake(outputs, remake)
    return outputs
