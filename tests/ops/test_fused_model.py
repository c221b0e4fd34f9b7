"""The kernels around the recurrence give a whole model's outputs and gradients."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from rwkv_peft.models.rwkv import RWKV, LayerState
from rwkv_peft.ops.linear import LowRank
from tests.accuracy import bounds_of, relative_rms
from tests.tiny import model_from, random_tensors, random_tokens, tiny_shape

pytest.importorskip("triton")


class AllFused(RWKV):
    """Leaves the recurrence, which has tests of its own, to torch."""

    fused = True


def add_lora(model, rank, dropout):
    generator = torch.Generator().manual_seed(1)
    for layer in model.linears().values():
        layer.weight.requires_grad_(False)
        sides = {"lora_A": (rank, layer.in_features), "lora_B": (layer.out_features, rank)}
        for name, dims in sides.items():
            values = 0.3 * torch.randn(dims, generator=generator) / dims[1] ** 0.5
            setattr(layer, name, nn.Parameter(values.to(layer.weight)))
        layer.adapter = SimpleNamespace(
            low_rank=lambda layer: LowRank(layer.lora_A, layer.lora_B, 1.5, dropout)
        )


def results(model, case):
    device, size = model.device, (1, 35) if case == "packed" else (2, 5)
    tokens = random_tokens(*size, model.shape.vocab_size).to(device)
    targets = tokens.flip(1).masked_fill(tokens % 5 == 0, -100)
    options = {"seed": torch.tensor([7], dtype=torch.int32, device=device)}
    if case == "packed":
        options["bounds"] = bounds_of([1, 20, 0, 14], device)
    if case == "carried":
        options["state"] = [LayerState(*layer) for layer in model(tokens[:, :1], **options)[1]]
    model.recomputed_blocks = int(case == "recomputed")
    hidden, _ = model(tokens, **options)
    loss, correct = model.loss(hidden, targets, 0.25)
    (2 * loss).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {"hidden": hidden, "loss": loss, **gradients}, correct


@pytest.mark.parametrize(
    ("version", "method", "case"),
    [
        ("4", "lora", "carried"),
        ("5.2", "full", "plain"),
        ("6", "lora", "packed"),
        ("6", "full", "carried"),
        ("6", "state", "plain"),
        ("7", "lora", "recomputed"),
        ("7", "full", "carried"),
    ],
)
def test_fused_equals_reference(version, method, case, device):
    layers = 2 if version == "7" else 1
    shape = tiny_shape(version, layers, n_embd=48, vocab_size=77, head_size=24, dim_ffn=200)
    tensors = random_tensors(replace(shape, has_time_state=method == "state"))
    reference, fused = model_from(tensors, torch.float64), model_from(tensors, device=device)
    fused.__class__ = AllFused
    for model in (reference, fused):
        if method == "lora":
            add_lora(model, 5, 0.25)
        if method == "state":
            for name, parameter in model.named_parameters():
                parameter.requires_grad_("time_state" in name)
    # Half the gradients go to sinks, as under the optimizer, and half through autograd.
    for parameter in list(fused.parameters())[::2]:
        if parameter.requires_grad:
            parameter.grad = parameter.grad_sink = torch.zeros_like(parameter)
    expected, expected_correct = results(reference, case)
    actual, correct = results(fused, case)
    errors = {name: relative_rms(actual[name], expected[name]) for name in expected}
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}
    assert correct.item() == expected_correct.item()


@pytest.mark.parametrize(("rank", "passes"), [(1, 1), (2, 2)])
def test_a_recomputed_block_projects_down_once_if_the_rank_is_small(rank, passes, device):
    from rwkv_peft.ops.kernels import linear

    tensors = random_tensors(tiny_shape("7", 1, n_embd=32, vocab_size=77, head_size=16, dim_ffn=64))
    reference, fused = model_from(tensors, torch.float64), model_from(tensors, device=device)
    fused.__class__ = AllFused
    for model in (reference, fused):
        add_lora(model, rank, 0.25)
    with mock.patch.object(linear, "project_down", wraps=linear.project_down) as project_down:
        actual, expected = (results(model, "recomputed")[0] for model in (fused, reference))
    assert project_down.call_count == passes * len(fused.linears())
    assert all(relative_rms(actual[name], expected[name]) < 1e-4 for name in expected)
