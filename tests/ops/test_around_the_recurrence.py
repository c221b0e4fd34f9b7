"""The operators around the recurrence: references against plain torch, kernels on the card."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from rwkv_peft.ops.dropout import Dropout, dropped
from rwkv_peft.ops.gates import sigmoid_blend, sigmoid_gate, squared_relu
from rwkv_peft.ops.head_loss import head_loss
from rwkv_peft.ops.matrix import Matrix, Packing
from rwkv_peft.ops.norms import Affine, gated_head_norm, standardise
from rwkv_peft.ops.quantized import WeightFormat
from rwkv_peft.ops.targets import IGNORED
from rwkv_peft.ops.token_mix import Shifted, dynamic_token_mix, token_mix
from tests.accuracy import TOLERANCE, assert_matches, relative_rms

ROWS, LENGTH, WIDTH = 3, 777, 768


def noise(*dims, scale=1.0, device="cuda", dtype=torch.bfloat16):
    return (scale * torch.randn(dims, device=device)).to(dtype)


def activations(*names, width=WIDTH):
    return {name: noise(ROWS, LENGTH, width) for name in names}


def vectors(*names):
    return {name: noise(WIDTH, dtype=torch.float32) for name in names}


def seed_of(value, device="cpu"):
    return torch.tensor([value], dtype=torch.int32, device=device)


def check(operator, inputs):
    tolerance = TOLERANCE[torch.bfloat16]
    assert_matches(partial(operator, False), partial(operator, True), inputs, tolerance)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("probability", [0.01, 0.5])
def test_dropout_is_even_and_independent(probability):
    ones = torch.ones(512, 1024)
    masks = [
        dropped(ones, Dropout(probability, seed_of(seed), salt)) == 0
        for seed, salt in [(1, 0), (1, 1), (2, 0)]
    ]
    first = masks[0]
    assert first.float().mean() == pytest.approx(probability, rel=0.05)
    for other in [*masks[1:], first.roll(1, 0), first.roll(1, 1)]:
        correlation = torch.corrcoef(torch.stack([first.flatten(), other.flatten()]).float())[0, 1]
        assert correlation.abs() < 0.006
    assert dropped(ones, Dropout(probability, seed_of(1), 0)).mean() == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("counted_share", [0.0, 0.7])
def test_head_loss_is_cross_entropy_with_l2wrap(counted_share):
    hidden = torch.randn(2, 400, 8, dtype=torch.float64, requires_grad=True)
    head = torch.randn(33001, 8, dtype=torch.float64, requires_grad=True)
    counted = torch.rand(2, 400) < counted_share
    logits = (hidden @ head.t())[counted]
    targets = torch.randint(33001, (2, 400)).masked_fill(~counted, IGNORED)
    entropy = F.cross_entropy(logits, targets[counted], reduction="sum")
    wrapped = entropy + 0.5e-4 * logits.max(dim=1).values.square().sum()
    loss, _ = head_loss(hidden, head, targets, 0.3)
    torch.testing.assert_close(loss, 0.3 * entropy)
    expected = torch.autograd.grad(0.6 * wrapped, [hidden, head])
    torch.testing.assert_close(torch.autograd.grad(2 * loss, [hidden, head]), expected)


@pytest.mark.gpu
def test_norms_and_gates_on_the_card():
    def operator(fused, x, branch, gate, values, strength, weight, bias):
        heads, affine = x.unflatten(2, (-1, 64)), Affine(weight, bias)
        total, standardised = standardise(x, branch, fused=fused)
        bonus = (strength, values.view(heads.shape))
        return {
            "total": total,
            "standardised": standardised,
            "silu": gated_head_norm(heads, affine, gate, fused=fused),
            "bonus": gated_head_norm(heads, affine, gate, bonus, fused=fused),
            "gate": sigmoid_gate(values, gate, branch, fused=fused),
            **dict(enumerate(sigmoid_blend(branch, values, gate, bias, fused=fused))),
            "square": squared_relu(branch, fused=fused),
        }

    strength = noise(ROWS, LENGTH, WIDTH // 64, dtype=torch.float32)
    inputs = activations("x", "branch", "gate", "values") | vectors("weight", "bias")
    check(operator, inputs | {"strength": strength})


@pytest.mark.gpu
@pytest.mark.parametrize(("rank", "carried"), [(0, True), (32, False), (32, True), (64, False)])
def test_token_mixes_on_the_card(rank, carried):
    first = (torch.arange(LENGTH, device="cuda") % (LENGTH if carried else 50) == 0).repeat(ROWS, 1)

    def operator(fused, x, weight, bias, before=None, down=None, up=None, **amounts):
        shifted = Shifted(x, Affine(weight, bias), first, before)
        probe, *amounts = amounts.values()
        if not rank:
            return dict(enumerate(token_mix(shifted, [probe, *amounts], fused=fused)))
        return dict(enumerate(dynamic_token_mix(shifted, probe, amounts, down, up, fused=fused)))

    inputs = activations("x") | vectors("weight", "bias", *"pwkvrg")
    if carried:
        inputs["before"] = noise(ROWS, WIDTH, dtype=torch.float32)
    if rank:
        inputs |= {
            "down": noise(WIDTH, 5 * rank, scale=0.01),
            "up": noise(5, rank, WIDTH, scale=0.1),
        }
    check(operator, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("vocab_size", [256, 50277, 65536])
def test_head_loss_on_the_card(vocab_size):
    targets = torch.randint(vocab_size, (ROWS, LENGTH), device="cuda")
    targets[:, :100] = IGNORED

    def operator(fused, hidden, head):
        return {"loss": head_loss(hidden, head, targets, 0.01, fused=fused).loss}

    check(operator, activations("hidden", width=64) | {"head": noise(vocab_size, 64, scale=0.1)})


@pytest.mark.gpu
def test_fp8_products_differ_only_by_rounding_the_input():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8 tensor cores")
    weight_format, shape = WeightFormat("fp8", fused=True), (320, WIDTH)
    packed, scales = weight_format.quantize(noise(*shape) * noise(320, 1))
    matrix = Matrix(packed, Packing(weight_format, scales, shape))
    dense = matrix.dense(torch.float32)
    x, d_out = noise(LENGTH, WIDTH), noise(LENGTH, 320)
    assert matrix.multiplies_in_fp8(x)
    # Three bits of mantissa give a relative RMS error of at most 2^-3 / sqrt(12).
    assert relative_rms(matrix.product(x), x.float() @ dense.t()) < 0.036
    assert relative_rms(matrix.product(d_out, backward=True), d_out.float() @ dense) < 0.036
