"""Steppers on tiny models, and the plain training loop that they must agree with."""

import torch
from torch.nn.functional import cross_entropy

from rwkv_peft.config.train import train_settings
from rwkv_peft.data.batch import Batch
from rwkv_peft.methods.build import build_model
from rwkv_peft.methods.plan import plan_model
from rwkv_peft.training.hardware import choose_hardware
from rwkv_peft.training.step import Stepper
from rwkv_peft.training.strategies import launch
from tests.tiny import random_tokens

LORA = {"peft": "lora", "lora_r": 4, "lora_parts": ("att", "ffn", "time", "ln"), "lora_dropout": 0}
METHODS = {
    "full": {},
    "lora": LORA,
    "state": {"state_tune": True},
    "lisa": {"peft": "lisa", "lisa_r": 1, "lisa_k": 2},
}


def settings_for(path, **flags):
    return train_settings(
        {"load_model": str(path), "data_type": "dummy", "accelerator": "cpu", "ctx_len": 64}, flags
    )


def make_stepper(path, *, placement=None, seed=3, recomputed=0, **flags):
    """Returns the stepper and its `Tuned`."""
    settings = settings_for(path, **flags)
    plan = plan_model(settings.model, settings.method)
    placement = placement or launch(choose_hardware(settings, plan.shape))
    hardware = placement.hardware
    tuned = build_model(plan, placement.device, hardware.dtype, hardware.backend, seed)
    tuned.model.recomputed_blocks = recomputed
    return Stepper(tuned, placement, settings, seed), tuned


def batch_of(tokens, targets, bounds=None):
    return Batch(tokens, targets, bounds, int((targets >= 0).sum()), tokens.numel())


def random_batch(seed, rows=2, length=12):
    """Each batch has its own share of counted tokens."""
    generator = torch.Generator().manual_seed(seed)
    tokens = random_tokens(rows, length + 1, seed=seed)
    share = 0.2 + 0.7 * torch.rand((), generator=generator)
    ignored = torch.rand(rows, length, generator=generator) > share
    return batch_of(tokens[:, :-1], tokens[:, 1:].masked_fill(ignored, -100))


def joined(batches):
    return batch_of(torch.cat([b.tokens for b in batches]), torch.cat([b.targets for b in batches]))


def plain_backward(model, batch):
    """The mean loss with L2Wrap through whole logits. Returns the loss."""
    counted = batch.targets >= 0
    logits = model.logits(model(batch.tokens)[0])[counted]
    loss = cross_entropy(logits, batch.targets[counted])
    (loss + 0.5e-4 * logits.max(-1).values.square().mean()).backward()
    return loss.item()


def snapshot(tensors):
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def first_gradients(stepper, batches):
    """A first step's outcome and gradients, read back from Adam's first moment."""
    outcome = stepper.step(batches, 0.0, 0.0).read()
    state = snapshot(stepper.state_dict())
    moments = {key.partition("/")[2]: t for key, t in state.items() if key.startswith("exp_avg/")}
    return outcome, {name: moment / 0.1 for name, moment in moments.items()}


def assert_close_by_name(actual, expected, tolerance):
    """Each tensor within `tolerance` of its own largest element."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        error = (actual[name].double() - tensor.double()).abs().max()
        assert error <= tolerance * tensor.abs().max(), (name, error, tensor.abs().max())
