from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rwkv_peft.ops.wkv4 import wkv4
from tests.accuracy import (
    TOLERANCE,
    assert_last_row_stands_alone,
    assert_matches,
    bounds_of,
    document_spans,
)


def unscaled(state):
    """a and b themselves, which fp64 can hold."""
    return state[:, :2].double() * state[:, 2:].double().exp()


def summary(y, sums):
    """Every channel's last state on one scale, whatever exponent it was held with."""
    a, b = sums.unbind(1)
    return {"y": y, "mean": a / b, "log_weight": b.log()}


def step_by_step(k, v, time_decay, time_first, state, bounds):
    decay = torch.exp(-torch.exp(time_decay))
    ys, sums = [], []
    for document, (row, start, end) in enumerate(document_spans(k, bounds)):
        a, b = (0, 0) if state is None else unscaled(state)[document]
        for k_t, v_t in zip(k[row, start:end], v[row, start:end], strict=True):
            current = torch.exp(time_first + k_t)
            ys.append((a + current * v_t) / (b + current))
            a, b = decay * a + k_t.exp() * v_t, decay * b + k_t.exp()
        sums.append(torch.stack((a, b)))
    return summary(torch.stack(ys).view(k.shape), torch.stack(sums))


def operator(backend, **inputs):
    y, state = wkv4(**inputs, backend=backend)
    return summary(y, unscaled(state))


def draw(shape, spread=2, *, lengths=None, dtype=torch.float32, device="cpu"):
    torch.manual_seed(shape[1])
    rows, _, width = shape
    wide = torch.promote_types(dtype, torch.float32)
    state = torch.randn(len(lengths) if lengths else rows, 3, width)
    state[:, 1] = 1 + state[:, 1].abs()
    return {
        "k": (spread * torch.randn(shape)).to(device, dtype),
        "v": torch.randn(shape).to(device, dtype),
        "time_decay": torch.linspace(-8, 8, width).to(device, wide),
        "time_first": torch.randn(width).to(device, wide),
        "state": state.to(device, wide),
        "bounds": bounds_of(lengths, device) if lengths else None,
    }


def check(backend, inputs):
    assert_matches(step_by_step, partial(operator, backend), inputs, TOLERANCE[inputs["k"].dtype])


@pytest.mark.parametrize("length", [1, 2, 17, 100, 1024])
def test_reference_matches_the_recurrence(length):
    check("torch", draw((2, length, 12), dtype=torch.float64))


def test_reference_survives_keys_that_overflow_fp32():
    check("torch", draw((2, 100, 12), spread=60) | {"state": None})


def test_reference_restarts_at_each_document():
    check("torch", draw((1, 75, 12), lengths=[0, 1, 40, 0, 34, 0], dtype=torch.float64))


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=4).filter(sum), st.floats(0, 10))
def test_reference_holds_for_any_documents(lengths, spread):
    check("torch", draw((1, sum(lengths), 12), spread, lengths=lengths, dtype=torch.float64))


@pytest.mark.parametrize("length", [1, 17, 100, 1024])
def test_kernels_match_the_recurrence(length, device):
    check("triton", draw((1 if length > 17 else 2, length, 12), device=device))


def test_kernels_survive_keys_that_overflow_fp32(device):
    check("triton", draw((1, 40, 300), spread=60, device=device) | {"state": None})


def test_kernels_restart_at_each_document(device):
    check("triton", draw((1, 37, 12), lengths=[0, 1, 16, 0, 20], device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 17, 100, 1024])
@pytest.mark.parametrize("spread", [2, 60])
def test_bf16_on_the_card(length, spread):
    check("triton", draw((2, length, 320), spread, dtype=torch.bfloat16, device="cuda"))


@pytest.mark.gpu
def test_documents_in_fp16_on_the_card():
    lengths = [0, 1, 16, 0, 83]
    check("triton", draw((1, 100, 320), lengths=lengths, dtype=torch.float16, device="cuda"))


@pytest.mark.gpu
def test_errors_do_not_grow_with_length():
    inputs = draw((1, 32768, 320), dtype=torch.bfloat16, device="cuda")
    reference, kernels = partial(operator, "torch"), partial(operator, "triton")
    assert_matches(reference, kernels, inputs, TOLERANCE[torch.bfloat16])


@pytest.mark.gpu
def test_rows_beyond_32_bit_offsets_repeat_exactly():
    assert_last_row_stands_alone(
        lambda k, v: wkv4(k, v, *torch.zeros(2, 4096, device="cuda"), backend="triton")[0],
        inputs=2,
        row=(16384, 4096),
    )
