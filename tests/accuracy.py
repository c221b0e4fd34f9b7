"""Compares an operator with a reference on every output and every gradient."""

import math
from itertools import accumulate, pairwise

import pytest
import torch

# Largest relative RMS error for each dtype of the activations.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 1e-2}


def relative_rms(actual, expected):
    """NaN, which fails every comparison, if either holds one."""
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-30))


def bounds_of(lengths, device="cpu"):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def document_spans(activation, bounds):
    """(row, start, end) of each document."""
    if bounds is None:
        return [(row, 0, activation.shape[1]) for row in range(activation.shape[0])]
    return [(0, start, end) for start, end in pairwise(bounds.tolist())]


def outputs_and_gradients(operator, inputs):
    """Call `operator(**inputs)`, which returns named tensors, and backpropagate seeded noise.

    The noise is exact in bf16, so that every dtype receives the same gradient.
    """
    leaves = {
        name: x.detach().requires_grad_()
        for name, x in inputs.items()
        if torch.is_tensor(x) and x.is_floating_point()
    }
    outputs = operator(**(inputs | leaves))
    generator = torch.Generator().manual_seed(0)
    noise = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs.values()]
    gradients = torch.autograd.grad(
        list(outputs.values()), list(leaves.values()), noise, materialize_grads=True
    )
    return outputs | {f"d_{name}": grad for name, grad in zip(leaves, gradients, strict=True)}


def errors_against(reference, operator, inputs):
    """Relative RMS error of each output and gradient. The reference gets the inputs in fp64."""
    exact = {
        name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x
        for name, x in inputs.items()
    }
    expected = outputs_and_gradients(reference, exact)
    actual = outputs_and_gradients(operator, inputs)
    return {name: relative_rms(actual[name], expected[name]) for name in expected}


def assert_matches(reference, operator, inputs, tolerance):
    errors = errors_against(reference, operator, inputs)
    assert all(error <= tolerance for error in errors.values()), errors


def assert_last_row_stands_alone(operator, inputs, row):
    """Past 2^31 elements a row's output and gradients equal, bit for bit, those of the row alone.

    `operator` maps that many bf16 activations [B, *row] to one more.
    """
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 48 * 2**30:
        pytest.skip("needs 48 GiB of free GPU memory")

    def last_rows(x):
        leaves = [x.detach().requires_grad_() for _ in range(inputs)]
        y = operator(*leaves)
        return [z[-1].clone() for z in (y, *torch.autograd.grad(y, leaves, x))]

    x = torch.randn(2**31 // math.prod(row) + 1, *row, dtype=torch.bfloat16, device="cuda")
    assert all(map(torch.equal, last_rows(x), last_rows(x[-1:])))
