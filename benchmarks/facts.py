"""How many made-up facts MEFT and LoRA learn, and in how much GPU memory.

python -m benchmarks.facts [--cases meft lora-64] [--rates 3e-4 1e-3]

A byte-level RWKV-7 is pre-trained on Python's standard library. Each method then trains on lines
such as "qhzutab lives in wkme", with the loss on the place. A fact is recalled if greedy decoding
gives all four of the place's letters.
"""

import argparse
import gc
import logging
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.meft import activated_shares
from benchmarks.methods import run, write_texts
from rwkv_peft.config.train import train_settings
from rwkv_peft.data.batch import Batch
from rwkv_peft.methods.build import build_model
from rwkv_peft.methods.plan import plan_model
from rwkv_peft.ops.targets import IGNORED
from rwkv_peft.training.hardware import choose_hardware
from rwkv_peft.training.plan import trained_count
from rwkv_peft.training.step import Stepper
from rwkv_peft.training.strategies import launch

BASE = {"n_layer": 4, "n_embd": 256, "micro_bsz": 16, "epoch_steps": 300, "lr_init": 2e-3}
FACTS, BATCH, STEPS, WARM_UP = 4096, 128, 800, 20
NAME, PLACE = 7, 4  # letters

LORA = {"peft": "lora", "lora_parts": ("att", "ffn"), "lora_dropout": 0}
CASES: dict[str, dict[str, Any]] = {
    "meft": {"peft": "meft"},
    **{f"lora-{r}": LORA | {"lora_r": r, "lora_alpha": 2 * r} for r in (8, 64, 256)},
}


def made_up_facts() -> Tensor:
    """`[FACTS, length]` bytes."""
    generator = torch.Generator().manual_seed(0)
    letters = torch.randint(ord("a"), ord("z") + 1, (FACTS, NAME + PLACE), generator=generator)
    between = torch.tensor(list(b" lives in ")).expand(FACTS, -1)
    return torch.cat([letters[:, :NAME], between, letters[:, NAME:]], 1)


def batch_of(facts: Tensor) -> Batch:
    tokens, targets = facts[:, :-1], facts[:, 1:].clone()
    targets[:, :-PLACE] = IGNORED
    return Batch(tokens, targets, None, len(facts) * PLACE, tokens.numel())


def pretrain(folder: Path) -> Path:
    write_texts(folder)
    run(folder / "base", BASE | {"data_file": (str(folder / "code.txt"),), "my_testing": "x070"})
    return folder / "base/rwkv-0.pth"


def recall(stepper: Stepper, facts: Tensor) -> float:
    right = []
    with stepper.evaluating() as model:
        for rows in facts.to(model.device).split(BATCH):
            hidden, _ = model(rows[:, :-1].contiguous(), carry=False)
            guesses = model.logits(hidden[:, -PLACE:]).argmax(-1)
            right.append((guesses == rows[:, -PLACE:]).all(1))
    return float(torch.cat(right).float().mean())


def learn(base: Path, case: str, rate: float) -> str:
    """Trains with a warm-up and a linear decay, and returns the table's row."""
    on_card = torch.cuda.is_available()
    gc.collect()
    if on_card:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    settings = train_settings({"load_model": str(base), "data_type": "dummy"}, CASES[case])
    plan = plan_model(settings.model, settings.method)
    hardware = choose_hardware(settings, plan.shape)
    placement = launch(hardware)
    tuned = build_model(plan, placement.device, hardware.dtype, hardware.backend, seed=0)
    stepper, facts = Stepper(tuned, placement, settings, seed=0), made_up_facts()
    generator = torch.Generator().manual_seed(1)
    passes = [torch.randperm(FACTS, generator=generator) for _ in range(STEPS * BATCH // FACTS + 1)]
    with activated_shares() as shares:
        for step, rows in enumerate(torch.cat(passes).split(BATCH)[:STEPS]):
            lr = rate * min((step + 1) / WARM_UP, 1 - step / STEPS)
            result = stepper.step([batch_of(facts[rows])], lr, 0.0)
    memory = f"{torch.cuda.max_memory_allocated() / 2**20:.0f}" if on_card else ""
    share = f"{float(shares[-1]):.0%}" if shares else ""
    return (
        f"| {case} | {rate:g} | {trained_count(plan) / 1e6:.2f}M | {memory} "
        f"| {result.read().loss:.3f} | {recall(stepper, facts):.1%} | {share} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rates", nargs="+", type=float, default=[1e-4, 3e-4, 1e-3, 3e-3])
    args = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    print("| Case | Rate | Trained | GPU MiB | Last loss | Recalled | Rows updated |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        base = pretrain(Path(folder))
        for case in args.cases:
            for rate in args.rates:
                print(learn(base, case, rate), flush=True)


if __name__ == "__main__":
    main()
