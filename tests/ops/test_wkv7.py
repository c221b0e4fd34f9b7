import math
from functools import partial
from unittest.mock import MagicMock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rwkv_peft.ops.wkv7 import Wkv7Parameters, wkv7
from tests.accuracy import (
    TOLERANCE,
    assert_last_row_stands_alone,
    assert_matches,
    bounds_of,
    document_spans,
    errors_against,
    outputs_and_gradients,
    relative_rms,
)

# Ranges of the raw decay, drawn afresh for each token and channel.
MIXED, SLOW, STRONG = (-8, 8), (-10, -6), (4, 8)


def step_by_step(r, w, k, v, a, state, bounds, **p):
    decay = torch.exp(-math.exp(-0.5) * torch.sigmoid(w + p["w0"]))
    alpha = torch.sigmoid(a + p["a0"])
    kk = k * p["k_k"]
    kk = kk / kk.norm(dim=-1, keepdim=True).clamp_min(1e-12)
    k = k * (1 + (alpha - 1) * p["k_a"])
    ys, states = [], []
    for document, (row, start, end) in enumerate(document_spans(r, bounds)):
        s = r.new_zeros(*r.shape[2:], r.shape[3]) if state is None else state[document]
        steps = (x[row, start:end, :, None] for x in (r, decay, k, v, kk, kk * alpha))
        for r_t, decay_t, k_t, v_t, kk_t, erased_t in zip(*steps, strict=True):
            s = s * decay_t - (s * kk_t).sum(-1, keepdim=True) * erased_t + v_t.mT * k_t
            ys.append((s * r_t).sum(-1))
        states.append(s)
    bonus = (r * k * p["r_k"]).sum(-1)
    return {"y": torch.stack(ys).view(r.shape), "bonus": bonus, "state": torch.stack(states)}


def operator(backend, state, bounds, **tensors):
    p = Wkv7Parameters(*(tensors.pop(name) for name in Wkv7Parameters._fields))
    outputs = wkv7(**tensors, p=p, state=state, bounds=bounds, backend=backend)
    return dict(zip(("y", "bonus", "state"), outputs, strict=True))


def draw(shape, decays=MIXED, *, lengths=None, dtype=torch.float32, device="cpu"):
    torch.manual_seed(shape[1])
    rows, _, heads, size = shape
    wide = torch.promote_types(dtype, torch.float32)
    activations = {name: torch.randn(shape) for name in "rkva"}
    activations["w"] = torch.empty(shape).uniform_(*decays)
    spreads = {"w0": (0, 0.5), "a0": (0, 0.5), "k_k": (0.7, 0.1), "k_a": (1, 0.1), "r_k": (0, 0.1)}
    others = {name: torch.normal(*spread, (heads, size)) for name, spread in spreads.items()}
    others["state"] = torch.randn(len(lengths) if lengths else rows, heads, size, size)
    return (
        {name: x.to(device, dtype) for name, x in activations.items()}
        | {name: x.to(device, wide) for name, x in others.items()}
        | {"bounds": bounds_of(lengths, device) if lengths else None}
    )


def with_similar_keys(inputs, noise):
    """Every key is the first plus some noise: the hard case for the triangular inverse."""
    return inputs | {"k": inputs["k"][:, :1] + noise * inputs["k"]}


def in_a_cycle(inputs, period, noise=0.0):
    """The first tokens over and over, each time with some noise. Writing and erasing cancel."""
    turns = torch.arange(inputs["r"].shape[1]) % period
    noisy = {name: inputs[name][:, turns] + noise * inputs[name] for name in "rkva"}
    return inputs | noisy | {"w": inputs["w"][:, turns]}


def check(backend, inputs):
    assert_matches(step_by_step, partial(operator, backend), inputs, TOLERANCE[inputs["r"].dtype])


@pytest.fixture
def kernels():
    return pytest.importorskip("rwkv_peft.ops.kernels.wkv7")


@pytest.fixture(params=["chunks side by side", "whole documents", "chunks, then documents"])
def either_schedule(request, kernels, monkeypatch):
    def splits(r, bounds, chunk, backward):
        return "documents" not in request.param if backward else "chunks" in request.param

    monkeypatch.setattr(kernels, "_splits_documents", splits)


@pytest.fixture
def long_chunks(kernels, monkeypatch, device):
    """Gives the interpreter the tiles that 16-bit heads of 64 have on Hopper."""
    if device.type == "cpu":
        monkeypatch.setattr(kernels, "_chunk_length", lambda *_: 64)


@pytest.fixture
def verdicts(kernels, monkeypatch):
    """Which documents each pass redoes. Under the interpreter, fp32 is watched as fp16 would be."""
    found, verdict = [], kernels.Guard.verdict

    def recorded(*arguments):
        found.append(verdict(*arguments))
        return found[-1]

    monkeypatch.setattr(kernels, "needs_guard", lambda r: True)
    monkeypatch.setattr(kernels.Guard, "verdict", recorded)
    return found


@pytest.mark.parametrize("length", [1, 2, 17, 100, 1024])
def test_reference_matches_the_recurrence(length):
    check("torch", draw((2, length, 2, 6), dtype=torch.float64))


@pytest.mark.parametrize("decays", [MIXED, SLOW, STRONG])
def test_reference_is_accurate_in_fp32(decays):
    check("torch", with_similar_keys(draw((1, 100, 2, 8), decays), 0.1))


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 70), min_size=1, max_size=4).filter(sum), st.floats(-8, 50))
def test_reference_holds_for_any_documents_and_decay(lengths, strongest):
    inputs = draw((1, sum(lengths), 1, 3), (-8, strongest), lengths=lengths, dtype=torch.float64)
    check("torch", inputs)


@pytest.mark.parametrize("length", [1, 17, 100, 1024])
def test_kernels_match_the_recurrence(length, long_chunks, device):
    check("triton", draw((2 if length == 17 else 1, length, 1, 16), device=device))


def test_kernels_permute_and_split_the_keys(either_schedule, long_chunks, device):
    check("triton", draw((1, 70, 1, 64), (-6, 1), device=device))


def test_kernels_work_in_short_chunks(device):
    check("triton", draw((1, 20, 2, 32), device=device) | {"state": None})


@pytest.mark.parametrize("decays", [SLOW, STRONG])
def test_kernels_hold_when_keys_repeat(decays, long_chunks, device):
    check("triton", with_similar_keys(draw((1, 70, 1, 16), decays, device=device), 0.0))


def test_kernels_restart_at_each_document(either_schedule, long_chunks, device):
    check("triton", draw((1, 135, 1, 16), SLOW, lengths=[0, 1, 64, 0, 70, 0], device=device))


def test_kernels_accept_zero_keys(device):
    """They have no direction to scale to unit length."""
    inputs = draw((1, 9, 1, 16), device=device)
    inputs["k"][:, 3:6] = 0
    check("triton", inputs)


def test_kernels_tune_a_state_shared_by_the_rows(device):
    """An expanded first state, frozen parameters, and no use of the bonus or the last state."""
    inputs = draw((2, 20, 1, 16), SLOW, device=device)
    shared = inputs.pop("state")[:1].requires_grad_()
    gradients = [
        torch.autograd.grad(run(state=shared.expand(2, -1, -1, -1), **inputs)["y"].sum(), shared)[0]
        for run in (partial(operator, "triton"), step_by_step)
    ]
    assert relative_rms(*gradients) < 1e-5


def test_kernels_run_without_gradients(either_schedule, device):
    inputs = draw((1, 20, 1, 16), device=device)
    actual, expected = operator("triton", **inputs), step_by_step(**inputs)
    assert all(relative_rms(actual[name], expected[name]) < 1e-5 for name in expected)


@pytest.fixture
def never_redone(kernels, monkeypatch):
    monkeypatch.setattr(kernels, "needs_guard", lambda r: False)


def in_bf16(length, decays, device):
    """A head of 16 is quicker in the interpreter. On a card, only those of 64 have two halves."""
    size = 16 if device.type == "cpu" else 64
    return draw((1, length, 1, size), decays, dtype=torch.bfloat16, device=device)


@pytest.mark.parametrize(
    "factors",
    [
        {"r": 1e-9, "k": 1e6, "v": 1e-9, "state": 1e-3},
        {"r": 1e6, "k": 1e-6, "state": 1e-9},
        {"state": 1e5},
    ],
)
def test_any_scale_fits_fp16(factors, either_schedule, long_chunks, never_redone, device):
    """With the strongest decay, which uses up nearly all the range."""
    inputs = in_bf16(70, (8, 20), device)
    check("triton", inputs | {name: inputs[name] * factor for name, factor in factors.items()})


@pytest.mark.parametrize("factor", [1e-12, 1e8])
def test_gradients_fit_fp16_at_any_scale(factor, long_chunks, never_redone, device):
    def scaled(function):
        return lambda **inputs: {name: y * factor for name, y in function(**inputs).items()}

    operators = map(scaled, (step_by_step, partial(operator, "triton")))
    assert_matches(*operators, in_bf16(70, MIXED, device), TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("name", "rv")
def test_zeros_have_a_unit(name, long_chunks, never_redone, device):
    inputs = in_bf16(70, (-6, 1), device)
    check("triton", inputs | {name: inputs[name] * 0})


def test_gradients_of_faint_erasing_fit_fp16(long_chunks, never_redone, device):
    inputs = in_bf16(70, STRONG, device)
    check("triton", inputs | {"a": inputs["a"] - 6})


@pytest.mark.parametrize("chunk", [32, 64])
def test_operands_keep_eleven_bits(chunk, kernels, monkeypatch, never_redone, device):
    """Keys this alike leave about 1e-2 with the eight bits of bf16."""
    monkeypatch.setattr(kernels, "_chunk_length", lambda _: chunk)
    inputs = draw((1, 130, 1, 64), SLOW, dtype=torch.float16, device=device)
    errors = errors_against(step_by_step, partial(operator, "triton"), in_a_cycle(inputs, 3, 0.3))
    assert all(error < 3e-3 for error in errors.values()), errors


@pytest.mark.parametrize(
    ("name", "order"), [("v", [0, 1, 2, 3, 4, 5, 6] * 3), ("k", [0, 1, 1, 0, 0, 1, 0] * 3)]
)
def test_a_document_that_repeats_is_redone_alone(name, order, long_chunks, verdicts, device):
    inputs = draw((1, 35, 1, 16), lengths=[14, 0, 21], device=device)
    inputs[name][:, 14:] = inputs[name][:, order]
    check("triton", inputs)
    assert [redo.tolist() for redo in verdicts] == [[False, False, True]] * 2


def test_a_batch_whose_keys_overlap_is_redone(either_schedule, long_chunks, verdicts, device):
    inputs = with_similar_keys(draw((1, 30, 1, 16), SLOW, lengths=[2, 0, 28], device=device), 0.5)
    check("triton", inputs | {"a": inputs["a"] + 6, "state": None})
    assert [redo.tolist() for redo in verdicts] == [[True, False, True]] * 2


def test_gradients_that_cancel_are_redone_without_the_output(verdicts, device):
    """One head in four repeats a token. That is too few for forward, but its values are large."""
    inputs = draw((1, 16, 4, 16), SLOW, device=device)
    for name in "rkv":
        inputs[name][:, :, 0] = inputs[name][:, :1, 0]
    inputs["v"][:, :, 0] *= 30
    ones = torch.ones_like(inputs["k_k"])
    check("triton", inputs | {"a": inputs["a"] + 3, "k_k": ones, "k_a": ones, "state": None})
    assert [redo.tolist() for redo in verdicts] == [[False], [True]]


@pytest.mark.parametrize("length", [2, 20])
def test_ordinary_rows_are_not_redone(length, verdicts, device):
    check("triton", draw((2, length, 2, 16), device=device))
    assert not torch.cat(verdicts).any()


@pytest.mark.parametrize(
    ("shape", "lengths"), [((1, 134, 1, 16), [131, 0, 3]), ((2, 5, 2, 32), None)]
)
def test_redoing_replaces_every_result(shape, lengths, kernels, monkeypatch, long_chunks, device):
    """Nothing else writes the inputs' gradients here, and one program takes all documents."""
    inputs = draw(shape, (-8, 1), lengths=lengths, device=device)
    redo = torch.tensor(lengths or [1, 1], device=device) > 0
    monkeypatch.setattr(kernels, "needs_guard", lambda r: True)
    monkeypatch.setattr(kernels.Guard, "verdict", lambda _: redo)
    monkeypatch.setattr("rwkv_peft.ops.kernels.wkv7_guard._REDO_PROGRAMS", 1)
    for first_pass in ("wkv7_value_gradient_kernel", "wkv7_key_gradient_kernel"):
        monkeypatch.setattr(kernels, first_pass, MagicMock())
    check("triton", inputs)


@pytest.mark.parametrize(("chunk", "sizes"), [(64, 3), (32, 3.5)])
def test_what_kernels_save_for_backward(chunk, sizes, kernels, monkeypatch, device):
    monkeypatch.setattr(kernels, "_chunk_length", lambda _: chunk)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    inputs = draw((1, 64, 1, 64), dtype=dtype, device=device)
    inputs["r"].requires_grad_()
    given_ = {x.data_ptr() for x in inputs.values() if x is not None}
    y = operator("triton", **inputs)["y"]  # torch 2.11 frees what was saved along with it
    saved = [x for x in y.grad_fn.saved_tensors if x is not None and x.ndim == 4]
    assert sum(x.nbytes for x in saved if x.data_ptr() not in given_) == sizes * inputs["r"].nbytes


def on_the_card(shape, decays=MIXED, **options):
    return draw(shape, decays, **{"dtype": torch.bfloat16, "device": "cuda"} | options)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 17, 100, 1024])
@pytest.mark.parametrize("decays", [MIXED, SLOW, STRONG])
def test_bf16_on_the_card(length, decays, either_schedule):
    check("triton", on_the_card((1, length, 4, 64), decays))


@pytest.mark.gpu
@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_similar_keys_on_the_card(noise, either_schedule):
    check("triton", with_similar_keys(on_the_card((2, 300, 8, 64), SLOW), noise))


@pytest.mark.gpu
@pytest.mark.parametrize("decays", [SLOW, (-6, 1)])
def test_repetition_on_the_card(decays, either_schedule):
    inputs = on_the_card((1, 512, 4, 64), decays)
    erasing = inputs | {"a": inputs["a"] + 6}
    cycles = (in_a_cycle(x, *how) for x in (inputs, erasing) for how in [(1,), (2, 0.1), (8, 0.3)])
    token = torch.arange(512)
    a_run, three_tokens = token.clamp(max=256), torch.randperm(512) % 3
    reordered = (inputs | {n: inputs[n][:, at] for n in "rwkva"} for at in (a_run, three_tokens))
    for repeating in (with_similar_keys(erasing, 0.0), *cycles, *reordered):
        assert_matches(
            partial(operator, "torch"),
            partial(operator, "triton"),
            repeating,
            TOLERANCE[torch.bfloat16],
        )


@pytest.mark.gpu
@pytest.mark.parametrize("decays", [MIXED, SLOW, STRONG])
def test_unrelated_tokens_are_not_redone_on_the_card(decays, verdicts):
    check("triton", on_the_card((2, 300, 8, 64), decays))
    assert not torch.cat(verdicts).any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (64, {"lengths": [0, 1, 128, 0, 71, 0]}),
        (64, {"dtype": torch.float16}),
        (64, {"dtype": torch.float32}),
        (16, {}),
        (32, {}),
        (128, {}),
    ],
)
def test_other_layouts_on_the_card(size, options, either_schedule):
    inputs = on_the_card((1, 200, 4, size), (-8, 2), **options)
    check("triton", inputs)
    check("triton", in_a_cycle(inputs | {"a": inputs["a"] + 3}, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("decays", [MIXED, SLOW])
def test_errors_do_not_grow_with_length(decays, either_schedule):
    inputs = on_the_card((1, 32768, 2, 64), decays)
    reference, kernels = partial(operator, "torch"), partial(operator, "triton")
    assert_matches(reference, kernels, inputs, TOLERANCE[torch.bfloat16])


@pytest.mark.gpu
def test_results_repeat_exactly(either_schedule):
    inputs = on_the_card((10, 777, 32, 64))
    for name in "rwkva":
        inputs[name][::2] = inputs[name][::2, :1]
    first, second = (outputs_and_gradients(partial(operator, "triton"), inputs) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.gpu
@pytest.mark.parametrize("redone", [False, True])
def test_rows_beyond_32_bit_offsets(either_schedule, redone, kernels, monkeypatch):
    verdict = kernels.Guard.verdict
    monkeypatch.setattr(kernels.Guard, "verdict", lambda guard: verdict(guard).fill_(redone))
    p = Wkv7Parameters(*torch.full((5, 64, 64), 0.5, device="cuda"))
    assert_last_row_stands_alone(
        lambda *xs: wkv7(*xs, p, backend="triton")[0], inputs=5, row=(16384, 64, 64)
    )
