from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rwkv_peft.ops.wkv6 import wkv6
from tests.accuracy import (
    TOLERANCE,
    assert_last_row_stands_alone,
    assert_matches,
    bounds_of,
    document_spans,
    relative_rms,
)

# Ranges of the raw decay, drawn afresh for each token and channel.
MIXED, SLOW, STRONG = (-8, 8), (-8, -2), (1, 3)


def step_by_step(r, k, v, w, w_bias, u, state, bounds):
    decay = torch.exp(-torch.exp(w_bias if w is None else w + w_bias)).expand(r.shape)
    ys, states = [], []
    for document, (row, start, end) in enumerate(document_spans(r, bounds)):
        s = r.new_zeros(*u.shape, u.shape[1]) if state is None else state[document]
        for r_t, k_t, v_t, decay_t in zip(
            *(x[row, start:end] for x in (r, k, v, decay)), strict=True
        ):
            written = v_t[:, :, None] * k_t[:, None, :]
            ys.append(((s + written * u[:, None, :]) * r_t[:, None, :]).sum(-1))
            s = s * decay_t[:, None, :] + written
        states.append(s)
    return {"y": torch.stack(ys).view(r.shape), "state": torch.stack(states)}


def operator(backend, **inputs):
    return dict(zip(("y", "state"), wkv6(**inputs, backend=backend), strict=True))


def draw(shape, decays=MIXED, *, version=6, lengths=None, dtype=torch.float32, device="cpu"):
    torch.manual_seed(shape[1])
    rows, _, heads, size = shape
    wide = torch.promote_types(dtype, torch.float32)
    inputs = {name: torch.randn(shape).to(device, dtype) for name in "rkv"}
    if version == 6:
        w, w_bias = (
            torch.empty(shape).uniform_(*decays).to(device, dtype),
            torch.randn(heads, size) / 8,
        )
    else:
        w, w_bias = None, torch.empty(heads, size).uniform_(*decays)
    return inputs | {
        "w": w,
        "w_bias": w_bias.to(device, wide),
        "u": torch.randn(heads, size).to(device, wide),
        "state": torch.randn(len(lengths) if lengths else rows, heads, size, size).to(device, wide),
        "bounds": bounds_of(lengths, device) if lengths else None,
    }


def check(backend, inputs):
    assert_matches(step_by_step, partial(operator, backend), inputs, TOLERANCE[inputs["r"].dtype])


@pytest.mark.parametrize("version", [5, 6])
@pytest.mark.parametrize("length", [1, 2, 17, 100, 1024])
def test_reference_matches_the_recurrence(version, length):
    check("torch", draw((2, length, 2, 6), version=version, dtype=torch.float64))


@pytest.mark.parametrize("decays", [MIXED, SLOW, STRONG])
def test_reference_is_accurate_in_fp32(decays):
    check("torch", draw((1, 100, 2, 8), decays))


def test_reference_restarts_at_each_document():
    check("torch", draw((1, 75, 2, 4), lengths=[0, 1, 40, 0, 34, 0], dtype=torch.float64))


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=4).filter(sum), st.floats(-20, 200))
def test_reference_holds_for_any_documents_and_decay(lengths, strongest):
    inputs = draw((1, sum(lengths), 1, 3), (-20, strongest), lengths=lengths, dtype=torch.float64)
    check("torch", inputs)


@pytest.mark.parametrize("length", [1, 17, 100, 1024])
def test_kernels_match_the_recurrence(length, device):
    check("triton", draw((1 if length > 17 else 2, length, 1, 16), device=device))


@pytest.mark.parametrize(("version", "decays"), [(6, SLOW), (6, STRONG), (5, MIXED)])
def test_kernels_hold_at_any_decay(version, decays, device):
    check("triton", draw((1, 70, 1, 16), decays, version=version, device=device))


def test_kernels_tune_one_state_shared_by_all_rows(device):
    """State tuning: an expanded first state, frozen parameters and no use of the last state."""
    inputs = draw((2, 40, 1, 16), SLOW, device=device)
    shared = inputs["state"][:1].requires_grad_()

    def gradient(run):
        y = run(**inputs | {"state": shared.expand(2, -1, -1, -1)})["y"]
        return torch.autograd.grad(y.square().sum(), shared)[0]

    assert relative_rms(gradient(partial(operator, "triton")), gradient(step_by_step)) < 1e-5


def test_kernels_save_little_besides_their_inputs(device):
    inputs = draw((1, 64, 1, 32), device=device) | {"state": None}
    inputs["r"].requires_grad_()
    y = operator("triton", **inputs)["y"]  # torch 2.11 frees what was saved along with it
    saved = y.grad_fn.saved_tensors
    own = {x.data_ptr() for x in inputs.values() if x is not None}
    extra = sum(x.nbytes for x in saved if x is not None and x.data_ptr() not in own)
    assert extra <= inputs["r"].nbytes


def test_kernels_split_large_heads(device):
    check("triton", draw((1, 40, 1, 64), (-6, 1), device=device) | {"state": None})


def test_kernels_restart_at_each_document(device):
    check("triton", draw((1, 107, 2, 16), (-6, 1), lengths=[0, 1, 64, 0, 42, 0], device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 17, 100, 1024])
@pytest.mark.parametrize("decays", [MIXED, SLOW, STRONG])
def test_bf16_on_the_card(length, decays):
    check("triton", draw((2, length, 4, 64), decays, dtype=torch.bfloat16, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "dtype", "options"),
    [
        (64, torch.bfloat16, {"version": 5}),
        (64, torch.bfloat16, {"lengths": [0, 1, 128, 0, 71, 0]}),
        (64, torch.float16, {}),
        (64, torch.float32, {}),
        (16, torch.bfloat16, {}),
        (32, torch.bfloat16, {}),
        (128, torch.bfloat16, {}),
    ],
)
def test_other_layouts_on_the_card(size, dtype, options):
    check("triton", draw((1, 200, 4, size), (-8, 2), dtype=dtype, device="cuda", **options))


@pytest.mark.gpu
def test_many_rows_on_the_card():
    """Enough rows for the state kernel's widest tiles."""
    check("triton", draw((8, 130, 32, 64), SLOW, dtype=torch.bfloat16, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("decays", [MIXED, (-12, -6)])
def test_errors_do_not_grow_with_length(decays):
    inputs = draw((1, 32768, 4, 64), decays, dtype=torch.bfloat16, device="cuda")
    reference, kernels = partial(operator, "torch"), partial(operator, "triton")
    assert_matches(reference, kernels, inputs, TOLERANCE[torch.bfloat16])


@pytest.mark.gpu
def test_rows_beyond_32_bit_offsets_repeat_exactly():
    assert_last_row_stands_alone(
        lambda *xs: wkv6(*xs, *torch.zeros(2, 64, 64, device="cuda"), backend="triton")[0],
        inputs=4,
        row=(16384, 64, 64),
    )
