import math
import warnings

import pytest
import torch
from lightning.pytorch import Trainer

from rwkv_peft.config.optimizer import OptimizerSettings
from rwkv_peft.methods.build import build_model
from rwkv_peft.training import guard
from rwkv_peft.training.groups import Grouping
from rwkv_peft.training.module import RWKVModule
from tests.stepping import (
    LORA,
    METHODS,
    assert_close_by_name,
    batch_of,
    first_gradients,
    joined,
    make_stepper,
    plain_backward,
    random_batch,
    snapshot,
)
from tests.tiny import save_tiny, tiny_model


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("step") / "base.pth", "6", n_layer=3)


def twin_of(tuned):
    return build_model(tuned.plan, torch.device("cpu"), torch.float32, "torch", tuned.seed).model


@pytest.mark.parametrize(
    ("version", "stage", "name", "expected"),
    [
        ("4", 0, "blocks.1.att.time_first", (3, False)),
        ("4", 2, "blocks.1.att.time_first", (5, False)),
        ("4", 0, "blocks.1.att.time_mix_k", (1, False)),
        ("5.2", 0, "blocks.1.att.time_decay", (2, False)),
        ("5.2", 0, "blocks.1.att.time_faaaa", (1, False)),
        ("5.2", 2, "blocks.1.att.time_faaaa", (5, False)),
        ("6", 0, "blocks.1.att.time_decay_w1", (1, False)),
        ("6", 2, "blocks.1.att.time_maa_w2", (1, False)),
        ("6", 2, "blocks.1.ffn.time_maa_k", (5, False)),
        ("6", 2, "blocks.1.att.key.weight", (1, True)),
        ("6", 0, "blocks.1.ln1.weight", (1, False)),
        ("6", 0, "emb.weight", (1, True)),
        ("7", 0, "blocks.1.att.w0", (2, False)),
        ("7", 0, "blocks.1.att.g2", (1, False)),
        ("7", 0, "blocks.1.att.r_k", (1, False)),
        ("7", 0, "head.weight", (1, True)),
    ],
)
def test_groups(version, stage, name, expected):
    parameter = tiny_model(version).get_parameter(name)
    assert Grouping(OptimizerSettings(), stage).group(name, parameter) == expected
    flat_rates = Grouping(OptimizerSettings(layerwise_lr=0), stage)
    assert flat_rates.group(name, parameter) == (1, expected[1])


@pytest.mark.parametrize(
    ("version", "method"), [("4", "full"), ("6", "lora"), ("7", "full"), ("5.2", "state")]
)
def test_accumulated_steps_equal_a_plain_loop_on_the_joined_batch(tmp_path, version, method):
    flags = {"weight_decay": 0.1, "adam_eps": 1e-4, "grad_clip": 0.02}
    path = save_tiny(tmp_path / "base.pth", version)
    stepper, tuned = make_stepper(path, **METHODS[method], **flags)
    model = twin_of(tuned)
    optimizer = RWKVModule(model, Grouping(OptimizerSettings(**flags)), 3e-3).configure_optimizers()
    for step in range(4):
        batches = [random_batch(2 * step), random_batch(2 * step + 1)]
        outcome = stepper.step(batches, 3e-3, 0.1).read()
        loss = plain_backward(model, joined(batches))
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.02).item()
        optimizer.step()
        optimizer.zero_grad()
        assert norm > 0.02
        assert outcome == (pytest.approx(loss, 1e-5), pytest.approx(norm, 1e-4), False, False)
    expected = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert_close_by_name(stepper.trained(), expected, 1e-4)


def test_a_stock_trainer_makes_the_same_steps(base):
    stepper, tuned = make_stepper(base, **LORA, adam_eps=1e-4)
    model, batches = twin_of(tuned), [random_batch(seed) for seed in range(3)]
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    with warnings.catch_warnings(action="ignore"):
        trainer = Trainer(accelerator="cpu", max_epochs=1, gradient_clip_val=1.0, **quiet)
        module = RWKVModule(model, Grouping(OptimizerSettings(adam_eps=1e-4)), 1e-2)
        trainer.fit(module, torch.utils.data.DataLoader(batches, None, collate_fn=lambda b: b))
    for batch in batches:
        stepper.step([batch], 1e-2, 0.0)
    expected = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert_close_by_name(stepper.trained(), expected, 1e-4)


def without_count(state):
    return {key: tensor for key, tensor in snapshot(state).items() if key != "step"}


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_step_changes_nothing_and_leaves_no_trace(base, optimizer, poison):
    clean, _ = make_stepper(base, optimizer=optimizer)
    stepper, tuned = make_stepper(base, optimizer=optimizer)
    for each in (clean, stepper):
        each.step([random_batch(0)], 1e-2, 0.1)
    tuned.model.head.weight.grad[3, 5] = poison
    outcome = stepper.step([random_batch(1)], 1e-2, 0.1).read()
    assert outcome.skipped and not outcome.rescaled
    for each in (clean, stepper):
        assert not each.step([random_batch(2)], 1e-2, 0.1).read().skipped
    assert_close_by_name(without_count(stepper.state_dict()), without_count(clean.state_dict()), 0)


def test_a_step_without_counted_tokens_changes_nothing(base):
    stepper, _ = make_stepper(base)
    batch = random_batch(0)
    stepper.step([batch], 1e-2, 0.1)
    before = without_count(stepper.state_dict())
    empty = batch_of(batch.tokens, torch.full_like(batch.targets, -100))
    assert stepper.step([empty], 1e-2, 0.1).read() == (0, 0, False, False)
    assert_close_by_name(without_count(stepper.state_dict()), before, 0)


def test_fp16_gradients_are_scaled_up_and_back(tmp_path):
    # Version 4 has no group norm, which would multiply fp16's rounding by up to twenty.
    base = save_tiny(tmp_path / "base.pth", "4")
    # With so many tokens elsewhere in the step, unscaled gradients would all underflow.
    batch = random_batch(0)
    batch = type(batch)(batch.tokens, batch.targets, None, 10**6, 10**6)
    exact, expected = first_gradients(make_stepper(base)[0], [batch])
    half, actual = first_gradients(make_stepper(base, precision="fp16")[0], [batch])
    assert half.loss == pytest.approx(exact.loss, 1e-3)
    assert_close_by_name(actual, expected, 1e-2)


def test_the_loss_scale_halves_on_overflow_and_grows_back(base, monkeypatch):
    monkeypatch.setattr(guard, "_FIRST_SCALE", 2.0**22)
    monkeypatch.setattr(guard, "_STEPS_TO_DOUBLE", 2)
    stepper, _ = make_stepper(base, precision="fp16")
    scale, good_steps, history = 2.0**22, 0, ""
    for _ in range(14):
        outcome = stepper.step([random_batch(0)], 0.0, 0.0).read()
        assert outcome.skipped == outcome.rescaled and math.isfinite(outcome.loss)
        good_steps = 0 if outcome.skipped else good_steps + 1
        scale *= 0.5 if outcome.skipped else 2 if good_steps % 2 == 0 else 1
        assert stepper.state_dict()["loss_scale"][0] == scale
        history += "x" if outcome.skipped else "."
    assert history.startswith("x") and "..x" in history


@pytest.mark.parametrize(("recomputed", "has_copies"), [(0, True), (3, False)])
def test_buffers_are_flat_aligned_and_fresh(base, recomputed, has_copies):
    stepper, tuned = make_stepper(base, **LORA, precision="bf16", recomputed=recomputed)
    stepper.step([random_batch(0)], 1e-2, 0.0)
    trained = {n: p for n, p in tuned.model.named_parameters() if p.requires_grad}
    assert len({p.untyped_storage().data_ptr() for p in trained.values()}) == 1
    for name, parameter in trained.items():
        assert parameter.storage_offset() % 64 == 0 and parameter.dtype == torch.float32
        assert not parameter.grad.any()
        if "lora_" in name:
            assert hasattr(parameter, "working") == has_copies
        if hasattr(parameter, "working"):
            assert torch.equal(parameter.working, parameter.bfloat16())


def test_8_bit_moments_track_full_ones(tmp_path):
    path = save_tiny(tmp_path / "base.pth", "7", n_embd=64)
    moved = {}
    for optimizer in ("adamw", "adamw8bit"):
        stepper, _ = make_stepper(path, optimizer=optimizer, grad_clip=0.1, adam_eps=1e-5)
        start = snapshot(stepper.trained())
        for seed in range(6):
            stepper.step([random_batch(seed)], 1e-3, 0.5)
        moved[optimizer] = {name: t - start[name] for name, t in stepper.trained().items()}
    state = stepper.state_dict()
    assert state["exp_avg/blocks.0.att.key.weight"].dtype == torch.uint8
    assert state["exp_avg/emb.weight"].dtype == torch.float32
    for name, change in moved["adamw"].items():
        assert (moved["adamw8bit"][name] - change).norm() <= 0.05 * change.norm(), name


def test_lisa_holds_state_for_drawn_layers_only_and_keeps_small_updates(base):
    stepper, tuned = make_stepper(base, **METHODS["lisa"], precision="bf16")
    keys = [f"blocks.{layer}.att.key.weight" for layer in range(3)]
    draws = []
    for step in range(14):
        before = snapshot(stepper.trained())
        # Far below what bf16 resolves in these weights.
        stepper.step([random_batch(step)], 1e-6, 0.0)
        after, state = stepper.trained(), stepper.state_dict()
        (drawn,) = tuned.plan.lisa.draw(tuned.seed, step)
        draws.append(drawn)
        for layer, key in enumerate(keys):
            change = (after[key].float() - before[key].float()).abs().max()
            assert 0 < change < 3e-6 if layer == drawn else change == 0
            parameter = tuned.model.get_parameter(key)
            assert (parameter.grad is not None) == (f"exp_avg/{key}" in state) == (layer == drawn)
            assert parameter.dtype == (torch.float32 if layer == drawn else torch.bfloat16)
        streak = next((i for i, layer in enumerate(draws[::-1]) if layer != drawn), len(draws))
        assert state[f"steps/blocks.{drawn}"] == streak and state["steps/always"] == step + 1
    assert set(draws) == {0, 1, 2}


@pytest.mark.parametrize(
    "flags",
    [
        LORA | {"lora_dropout": 0.3, "precision": "bf16"},
        METHODS["lisa"] | {"precision": "bf16"},
        {"optimizer": "adamw8bit", "precision": "fp16"},
    ],
    ids=["dropout", "lisa", "8bit"],
)
@pytest.mark.parametrize("stop", [4, 5])
def test_a_loaded_state_continues_bit_for_bit(base, flags, stop):
    stepper, _ = make_stepper(base, **flags)
    for step in range(stop):
        stepper.step([random_batch(step)], 1e-2, 0.1)
    resumed, _ = make_stepper(base, **flags)
    resumed.load_state_dict(snapshot(stepper.state_dict()))
    for each in (stepper, resumed):
        for step in range(stop, stop + 3):
            each.step([random_batch(step)], 1e-2, 0.1)
    assert_close_by_name(resumed.state_dict(), stepper.state_dict(), 0)


def test_dropout_changes_with_each_step_and_rests_during_evaluation(base):
    stepper, _ = make_stepper(base, dropout=0.3)
    batch = random_batch(0)
    first = stepper.step([batch], 0.0, 0.0).read().loss
    with stepper.evaluating() as model:
        assert torch.equal(model(batch.tokens)[0], model(batch.tokens)[0])
    later = [stepper.step([batch], 0.0, 0.0).read().loss for _ in range(2)]
    assert len({first, *later}) == 3
