"""Kernels for `ops.norms.gated_head_norm`. A tile is some heads of one token."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.kernels.tiling import Tiling, padded
from rwkv_peft.ops.norms import HEAD_NORM_EPS
from rwkv_peft.ops.parameters import Gradients

FORWARD = Tiling(1, 1024)
BACKWARD = Tiling(1, 1024, stages=3, programs=512)

_EPS = tl.constexpr(HEAD_NORM_EPS)


@triton.jit
def _place(
    tile: tl.tensor, H: tl.constexpr, N: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tuple:
    heads = tile * HEADS + tl.arange(0, HEADS)[:, None]
    within = tl.arange(0, SIZE)[None, :]
    return heads, heads * N + within, (heads < H) & (within < N)


@triton.jit
def _standardised(y: tl.tensor, inside: tl.tensor, N: tl.constexpr) -> tl.tuple:
    centred = tl.where(inside, y - tl.sum(y, 1, keep_dims=True) / N, 0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / N + _EPS)
    return centred * inverse_deviation, inverse_deviation


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, 0).to(tl.float32)


@triton.jit
def head_norm_kernel(
    inputs: tl.tuple,
    affine: tl.tuple,
    out: tl.tensor,
    H: tl.constexpr,
    N: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """`inputs`: y and the gate, then for version 7 the bonus's strength and values."""
    tiles: tl.constexpr = (H + HEADS - 1) // HEADS
    row = (tl.program_id(0) // tiles).to(tl.int64)
    heads, columns, inside = _place(tl.program_id(0) % tiles, H, N, HEADS, SIZE)
    at = row * (H * N) + columns
    gate = _load(inputs[1] + at, inside)
    x, _ = _standardised(_load(inputs[0] + at, inside), inside, N)
    normed = x * _load(affine[0] + columns, inside) + _load(affine[1] + columns, inside)
    if len(inputs) == 4:
        normed += _load(inputs[2] + row * H + heads, heads < H) * _load(inputs[3] + at, inside)
    else:
        gate *= tl.sigmoid(gate)
    tl.store(out + at, normed * gate, inside)


@triton.jit(do_not_specialize=["rows", "run"])
def head_norm_backward_kernel(
    inputs: tl.tuple,
    affine: tl.tuple,
    d_out: tl.tensor,
    d_inputs: tl.tuple,
    d_affine: tl.tuple,
    rows: int,
    run: int,
    H: tl.constexpr,
    N: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    heads, columns, inside = _place(tl.program_id(0), H, N, HEADS, SIZE)
    weight, bias = _load(affine[0] + columns, inside), _load(affine[1] + columns, inside)
    d_weight, d_bias = tl.zeros_like(weight), tl.zeros_like(weight)
    start = tl.program_id(1).to(tl.int64) * run
    for step in tl.range(tl.minimum(run, rows - start), num_stages=STAGES):
        row = start + step
        at = row * (H * N) + columns
        gate, gradient = _load(inputs[1] + at, inside), _load(d_out + at, inside)
        x, inverse_deviation = _standardised(_load(inputs[0] + at, inside), inside, N)
        normed = x * weight + bias
        if len(inputs) == 4:
            strength = _load(inputs[2] + row * H + heads, heads < H)
            values = _load(inputs[3] + at, inside)
            d_gate, d_normed = gradient * (normed + strength * values), gradient * gate
            d_strength = tl.sum(d_normed * values, 1, keep_dims=True)
            tl.store(d_inputs[2] + row * H + heads, d_strength, heads < H)
            tl.store(d_inputs[3] + at, d_normed * strength, inside)
        else:
            opening = tl.sigmoid(gate)
            d_gate = gradient * normed * opening * (1 + gate * (1 - opening))
            d_normed = gradient * gate * opening
        d_weight += d_normed * x
        d_bias += d_normed
        d_x = d_normed * weight
        d_x -= (tl.sum(d_x, 1, keep_dims=True) + x * tl.sum(d_x * x, 1, keep_dims=True)) / N
        tl.store(d_inputs[0] + at, d_x * inverse_deviation, inside)
        tl.store(d_inputs[1] + at, d_gate, inside)
    if d_affine is not None:
        tl.atomic_add(d_affine[0] + columns, d_weight, inside, sem="relaxed")
        tl.atomic_add(d_affine[1] + columns, d_bias, inside, sem="relaxed")


def _sizes(y: Tensor, tiling: Tiling) -> tuple[int, int, dict[str, int]]:
    """Tokens, the width with heads padded, and the kernel's constants."""
    batch, length, heads, head_size = y.shape
    size = padded(head_size)
    constants = {"H": heads, "N": head_size, "HEADS": tiling.columns // size, "SIZE": size}
    return batch * length, heads * size, constants | {"num_warps": tiling.warps}


class GatedHeadNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, *inputs: Tensor) -> Tensor:
        inputs = tuple(x.contiguous() for x in inputs)
        out = torch.empty_like(inputs[1])
        rows, width, constants = _sizes(inputs[0], FORWARD)
        tiles = triton.cdiv(width, FORWARD.columns)
        head_norm_kernel[(rows * tiles,)](inputs, (weight, bias), out, **constants)
        ctx.save_for_backward(*inputs)
        ctx.affine = (weight, bias)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs, d_affine = ctx.saved_tensors, Gradients(*ctx.affine)
        d_inputs = tuple(map(torch.empty_like, inputs))
        rows, width, constants = _sizes(inputs[0], BACKWARD)
        grid, run = BACKWARD.row_runs(rows, width)
        head_norm_backward_kernel[grid](
            inputs,
            ctx.affine,
            d_out.contiguous(),
            d_inputs,
            d_affine.buffers,
            rows,
            run,
            STAGES=BACKWARD.stages,
            **constants,
        )
        return *d_affine.results, *d_inputs
