"""Run by test_strategies.py as the command of a job: python -m tests.training.ranks FOLDER FAMILY.

Rank 0 saves what each scenario gave, for the test to compare with one process.
"""

import math
import sys
from dataclasses import replace
from pathlib import Path

import torch

from rwkv_peft.training.hardware import choose_hardware
from rwkv_peft.training.strategies import launch
from tests.stepping import (
    LORA,
    METHODS,
    batch_of,
    make_stepper,
    random_batch,
    settings_for,
    snapshot,
)
from tests.tiny import tiny_shape

# A large epsilon makes Adam's update follow the gradient's scale, which it otherwise hides.
COMMON = {"adam_eps": 1e-2, "weight_decay": 0.1, "grad_clip": 1.0}
SCENARIOS = {
    "full": {},
    "lora": LORA | {"state_tune": True, "recomputed": 1},
    "long": LORA | {"state_tune": True, "long_context": True, "chunk_ctx": 4},
    "nf4": LORA | {"quant": "nf4"},
    "lisa": METHODS["lisa"],
}
PLANS = {
    "ddp": {"ddp": list(SCENARIOS)},
    "zero": {
        "deepspeed_stage_1": ["full", "long"],
        "deepspeed_stage_2": ["full", "long", "nf4"],
        "deepspeed_stage_3": ["full", "long", "nf4"],
        "deepspeed_stage_2_offload": ["full"],
        "deepspeed_stage_3_offload": ["lora"],
    },
}


def batches_of(step, rank):
    """Two micro-batches. Rank 1 has fewer counted tokens and chunks, and once none at all."""
    batches = [random_batch(4 * step + 2 * index + rank) for index in range(2)]
    for index, batch in enumerate(batches if rank else []):
        targets = batch.targets.clone()
        targets[:, 0 if (step, index) == (1, 1) else 7 :] = -100
        batches[index] = batch_of(batch.tokens, targets)
    return batches


def poisoned_step(stepper, model, batches, poison):
    hook = model.ln_out.register_forward_hook(lambda *call: call[2] * (math.nan if poison else 1))
    outcome = stepper.step(batches, 1e-2, 0.1).read()
    hook.remove()
    return outcome


def play(folder, scenario, batches, placement=None, **flags):
    """A step, a bad one and a third; then the same again, on top of one process's saved state."""
    flags = COMMON | SCENARIOS[scenario] | flags
    stepper, tuned = make_stepper(folder / "base.pth", placement=placement, **flags)
    last_rank = placement is None or placement.rank == placement.world_size - 1
    seen = {"outcomes": []}
    for phase in ("first", "resumed"):
        if phase == "resumed":
            if placement is None:
                torch.save(seen["first"], folder / f"{scenario}.pt")
            stepper.load_state_dict(torch.load(folder / f"{scenario}.pt"))
        # Ranks go on from an earlier state, so a load that does nothing is found out.
        for step in range(3 if phase == "resumed" or placement is None else 4):
            outcome = poisoned_step(stepper, tuned.model, batches(step), step == 2 and last_rank)
            if step < 3:
                seen["outcomes"].append(tuple(outcome))
            if step == 2:
                seen[phase] = snapshot(stepper.state_dict())
        with stepper.evaluating() as model:
            tokens = random_batch(0).tokens.to(placement.device if placement else "cpu")
            hidden, _ = model(tokens)
            seen["loss"] = model.loss(hidden, tokens).loss.item()
            seen["logits"] = model.logits(hidden).cpu()
    return seen | {"trained": snapshot(stepper.trained())}


def main(folder, family):
    results, placement = {}, None
    for strategy, scenarios in PLANS[family].items():
        settings = settings_for(folder / "base.pth", devices=2, strategy=strategy)
        hardware = choose_hardware(settings, tiny_shape("7"))
        # Starting ranks takes longer than training, so the ZeRO stages share one launch.
        placement = replace(placement or launch(hardware), hardware=hardware)
        rank = placement.rank
        if hardware.zero_stage:
            from rwkv_peft.training.zero import zero_config

            config = placement.fabric.strategy.config = zero_config(hardware)
            # Or DeepSpeed would keep all of these tiny tensors gathered.
            config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
        for scenario in scenarios:
            results[strategy, scenario] = play(
                folder, scenario, lambda step, rank=rank: batches_of(step, rank), placement
            )
            if hardware.zero_stage:
                engine = placement.fabric.strategy.model
                assert engine.zero_optimization_stage() == hardware.zero_stage
    if placement.rank == 0:
        torch.save(results, folder / f"{family}.out")
    placement.fabric.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
