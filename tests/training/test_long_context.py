from types import SimpleNamespace

import pytest
import torch

from rwkv_peft.errors import UserError
from rwkv_peft.methods.build import build_model
from rwkv_peft.models.rwkv import LayerState
from rwkv_peft.training import long_context
from rwkv_peft.training.hardware import choose_hardware
from tests.stepping import (
    LORA,
    METHODS,
    assert_close_by_name,
    batch_of,
    first_gradients,
    make_stepper,
    random_batch,
    settings_for,
)
from tests.tiny import VERSIONS, random_tokens, save_tiny, tiny_model, tiny_shape

CHUNKED = {"long_context": True, "chunk_ctx": 8, "grad_clip": 0}


def awkward_batch():
    """Three rows, a ragged last chunk, and a chunk in which nothing counts."""
    batch = random_batch(1, rows=3, length=29)
    targets = batch.targets.clone()
    targets[:, 8:16] = -100
    targets[0, -1] = 7
    return batch_of(batch.tokens, targets)


@pytest.mark.parametrize(
    ("version", "method"),
    [
        *((version, "full") for version in VERSIONS),
        *(("6", method) for method in ("lora", "state", "lisa")),
        ("7", "state"),
        ("4", "lora"),
    ],
)
def test_chunks_equal_the_whole(tmp_path, version, method):
    path, batches = save_tiny(tmp_path / "base.pth", version), [awkward_batch()]
    whole, expected = first_gradients(
        make_stepper(path, **METHODS[method], grad_clip=0)[0], batches
    )
    chunked, _ = make_stepper(path, **METHODS[method], **CHUNKED, recomputed=1)
    outcome, actual = first_gradients(chunked, batches)
    assert outcome.loss == pytest.approx(whole.loss, 1e-6)
    assert_close_by_name(actual, expected, 1e-4)


@pytest.mark.parametrize("truncate", [False, True])
def test_dropout_and_truncation_against_autograd_through_the_chunks(tmp_path, truncate):
    flags = LORA | CHUNKED | {"lora_dropout": 0.3, "dropout": 0.2, "truncate_grad": truncate}
    stepper, tuned = make_stepper(save_tiny(tmp_path / "base.pth", "6"), **flags, state_tune=True)
    model = build_model(tuned.plan, torch.device("cpu"), torch.float32, "torch", tuned.seed).model
    batch, state, loss = random_batch(2, rows=2, length=24), None, 0
    pieces = zip(batch.tokens.split(8, 1), batch.targets.split(8, 1), strict=True)
    for chunk, (tokens, targets) in enumerate(pieces):
        stepper._reseed(0, chunk)
        hidden, state = model(tokens, state)
        loss += model.loss(hidden, targets, 1 / batch.counted).loss
        if truncate:
            state = [LayerState(*(field.detach() for field in layer)) for layer in state]
    loss.backward()
    outcome, actual = first_gradients(stepper, [batch])
    assert outcome.loss == pytest.approx(loss.item(), 1e-6)
    expected = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert_close_by_name(actual, expected, 1e-4)


def test_chunks_after_the_last_counted_token_are_not_run(tmp_path):
    stepper, tuned = make_stepper(save_tiny(tmp_path / "base.pth", "7"), **CHUNKED)
    shapes = []
    tuned.model.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    tokens, targets = random_tokens(2, 60), torch.full((2, 60), -100)
    assert stepper.step([batch_of(tokens, targets)], 0.0, 0.0).read() == (0, 0, False, False)
    targets[1, 8] = 5
    stepper.step([batch_of(tokens, targets)], 0.0, 0.0)
    assert shapes == [(2, 8)] * (1 + 3)


@pytest.mark.parametrize("version", ["4", "6", "7"])
def test_state_bytes_are_the_real_ones(version):
    model = tiny_model(version)
    _, state = model(random_tokens(3, 4))
    real = sum(field.nbytes for layer in state for field in layer)
    assert long_context.state_bytes(model.shape, 3) == real


def test_host_memory_is_checked_first(monkeypatch):
    shape = tiny_shape("6", n_layer=24, n_embd=2048, vocab_size=65536, head_size=64)
    flags = {"long_context": True, "chunk_ctx": 2048, "ctx_len": 2**20}
    free = SimpleNamespace(available=4 * 2**30)
    monkeypatch.setattr(long_context.psutil, "virtual_memory", lambda: free)
    with pytest.raises(UserError, match=r"6\.2 GiB of states .* 4\.0 GiB are free.*--chunk_ctx"):
        choose_hardware(settings_for("base.pth", **flags), shape)
    choose_hardware(settings_for("base.pth", **flags, truncate_grad=True), shape)
