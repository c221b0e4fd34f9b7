"""The step on the card, where it is replayed from graphs and its kernels are real."""

import pytest
import torch

from tests.stepping import (
    LORA,
    METHODS,
    assert_close_by_name,
    batch_of,
    first_gradients,
    make_stepper,
    random_batch,
    snapshot,
)
from tests.tiny import save_tiny

pytestmark = pytest.mark.gpu

CARD = {"accelerator": "gpu", "adam_eps": 1e-4, "ctx_len": 256}
DROPOUT = LORA | {"lora_r": 16, "lora_dropout": 0.1}
CHUNKED = {"long_context": True, "chunk_ctx": 64}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    path = tmp_path_factory.mktemp("card") / "base.pth"
    return save_tiny(path, "6", n_layer=3, n_embd=128, head_size=64)


def rows(seed):
    return random_batch(seed, 2, 64)


def long_rows(seed):
    return random_batch(seed, 2, 200 - 30 * (seed % 4))


def packed(seed):
    length = 128 if seed % 3 else 64
    batch = random_batch(seed, 1, length)
    bounds = torch.tensor([0, 5 + seed, 50, length], dtype=torch.int32)
    return batch_of(batch.tokens, batch.targets, bounds)


def train(base, make_batch, **flags):
    """The losses of 6 steps of 2 batches with a validation between, and how the weights moved."""
    stepper, _ = make_stepper(base, **CARD, **flags)
    start, results = snapshot(stepper.trained()), []
    for step in range(6):
        results.append(stepper.step([make_batch(2 * step), make_batch(2 * step + 1)], 1e-3, 0.1))
        if step == 2:
            with stepper.evaluating() as model:
                assert model(rows(0).tokens.to(model.device))[0].isfinite().all()
    end = snapshot(stepper.trained())
    moved = torch.cat([(end[name].float() - start[name].float()).flatten() for name in start])
    return [result.read().loss for result in results], moved, len(stepper.graphs)


@pytest.mark.parametrize(
    ("make_batch", "flags"),
    [
        (rows, DROPOUT),
        (rows, DROPOUT | {"recomputed": 3, "quant": "nf4"}),
        (rows, {"optimizer": "adamw8bit"}),
        (rows, METHODS["lisa"]),
        (packed, DROPOUT | {"state_tune": True}),
        (long_rows, DROPOUT | CHUNKED | {"state_tune": True}),
        (long_rows, CHUNKED | {"truncate_grad": True}),
    ],
    ids=["lora", "nf4-recomputed", "8bit", "lisa", "packed", "long", "truncated"],
)
def test_graphs_train_as_direct_calls_do(base, make_batch, flags):
    # Atomic additions come in any order, and bf16 would round that difference up to percents.
    flags = flags | {"precision": "fp32"}
    losses, moved, graphs = train(base, make_batch, **flags)
    expected_losses, expected, _ = train(base, make_batch, **flags, cuda_graph=False)
    assert graphs > 0
    assert losses == pytest.approx(expected_losses, 1e-4)
    assert (moved - expected).norm() < 0.005 * expected.norm()


@pytest.mark.parametrize("fused", [False, True], ids=["old-card", "new-card"])
def test_the_cuda_kernels_train_from_graphs_as_torch_does(base, fused, monkeypatch):
    monkeypatch.setattr("rwkv_peft.ops.backend._triton_starts", lambda: fused)
    flags = LORA | {"state_tune": True, "precision": "fp32"}
    losses, moved, graphs = train(base, packed, **flags, op="cuda")
    expected_losses, expected, _ = train(base, packed, **flags, op="torch")
    assert graphs > 0
    assert losses == pytest.approx(expected_losses, 1e-3)
    assert (moved - expected).norm() < 0.02 * expected.norm()


def test_8_bit_moments_track_full_ones_on_the_card(base):
    _, moved, _ = train(base, rows, optimizer="adamw8bit", grad_clip=0.1)
    _, expected, _ = train(base, rows, grad_clip=0.1)
    assert (moved - expected).norm() < 0.06 * expected.norm()


def test_a_replayed_step_never_waits_and_skips_bad_gradients(base):
    stepper, tuned = make_stepper(base, **CARD)
    for seed in range(3):
        stepper.step([rows(seed)], 1e-3, 0.1)
    before = snapshot(stepper.trained())
    tuned.model.head.weight.grad[0, 0] = torch.nan
    torch.cuda.set_sync_debug_mode("error")
    try:
        bad = stepper.step([rows(3)], 1e-3, 0.1)
        good = stepper.step([rows(4)], 0.0, 0.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert bad.read().skipped and not good.read().skipped and len(stepper.graphs) == 1
    assert_close_by_name(snapshot(stepper.trained()), before, 0)


@pytest.mark.parametrize("device_bytes", [0, 2**28], ids=["host", "card"])
def test_chunks_equal_the_whole_on_the_card(base, device_bytes, monkeypatch):
    monkeypatch.setattr("rwkv_peft.training.long_context.DEVICE_STATE_BYTES", device_bytes)
    gradients = []
    for flags in ({}, CHUNKED):
        stepper, _ = make_stepper(base, **CARD, **flags, grad_clip=0, beta1=0)
        stepper.step([long_rows(4)], 0.0, 0.0)
        _, by_name = first_gradients(stepper, [long_rows(0)])
        gradients.append(torch.cat([gradient.flatten() for gradient in by_name.values()]))
    assert (gradients[1] - gradients[0]).norm() < 0.02 * gradients[0].norm()
