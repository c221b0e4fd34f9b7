"""Step time and GPU memory through the real training loop, data loading and logging included.

python -m benchmarks.steps                      the step and memory tables
python -m benchmarks.steps v6-lora --profile    one case, and where its time goes
"""

import argparse
import gc
import json
import logging
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.cases import CASES, LORA_7, MODELS, TABLES, VOCABULARY, Case, RandomWeights
from benchmarks.data import write_jsonl
from rwkv_peft.checkpoints.read import ModelFile
from rwkv_peft.config.train import train_settings
from rwkv_peft.methods.plan import plan_weights
from rwkv_peft.training.memory import plan_memory
from rwkv_peft.training.plan import RunPlan, plan_run
from rwkv_peft.training.run import prepared

# The first step compiles and the second is captured. Chats also capture each packed length.
WARM_UP, TIMED = 3, 6
CHAT_WARM_UP, CHAT_TIMED = 14, 14

Result = dict[str, Any]


def plan_case(case: Case, folder: Path, steps: int, layers: int | None) -> RunPlan:
    """The run has one step more than is made, so that it never saves."""
    if case.chats:
        data = folder / "chats.jsonl"
        write_jsonl(data, "chats", 1)
    else:
        data = folder / "tokens.npy"
        count = (steps + 2) * case.micro_bsz * case.ctx_len
        np.save(data, np.random.default_rng(0).integers(1, VOCABULARY, count, dtype=np.uint16))
    settings = train_settings(
        {
            "load_model": "random",
            "data_file": (str(data),),
            "proj_dir": str(folder / "run"),
            "micro_bsz": case.micro_bsz,
            "ctx_len": case.ctx_len,
            "epoch_steps": steps + 1,
            "random_seed": 0,
            "enable_progress_bar": False,
            **case.flags,
        }
    )
    shape = MODELS[case.model]
    shape = replace(shape, n_layer=layers or shape.n_layer)
    weights = RandomWeights(shape, "cuda" if torch.cuda.is_available() else "cpu")
    base = ModelFile(Path("random"), shape, weights, torch.bfloat16)
    return plan_run(settings, plan_weights(base, settings.method))


def start_afresh() -> None:
    """Leaves nothing of the case before on the card."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.cuda.reset_peak_memory_stats()


def measure(case: Case, profile: bool = False, layers: int | None = None) -> Result:
    warm_up, timed = (CHAT_WARM_UP, CHAT_TIMED) if case.chats else (WARM_UP, TIMED)
    steps = warm_up + timed
    # Random data earns every caution about the loss. Losing the CUDA graph is still reported.
    logging.getLogger("rwkv_peft.training").setLevel(logging.ERROR)
    start_afresh()
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        plan = plan_case(case, Path(folder), steps + 1, layers)
        with prepared(plan) as loop:
            loaded = time.perf_counter()
            loop.run(until=steps)
            result = {"reserved_gib": torch.cuda.max_memory_reserved() / 2**30}
            if profile:
                result["kernels"] = profile_step(loop, steps + 1)
            largest = loop.plan.data.train.largest_batch
        lines = (plan.folder.path / "metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    predicted = plan_memory(plan.model, plan.settings, plan.hardware, largest)
    return result | {
        "ms": 1000 * statistics.median(row["seconds"] for row in rows[warm_up:steps]),
        "tokens_per_s": statistics.median(row["tokens_per_s"] for row in rows[warm_up:steps]),
        "predicted_gib": predicted.total / 2**30,
        "setup_s": loaded - started,
        "first_step_s": rows[0]["seconds"],
        "loss": rows[-1]["loss"],
    }


def profile_step(loop: Any, until: int) -> list[tuple[str, int, float]]:
    """Each kernel's name, launches and total ms in one more step, the slowest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        loop.run(until=until)
    launches: Counter[str] = Counter()
    microseconds: Counter[str] = Counter()
    for event in profiler.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            launches[event.name] += 1
            microseconds[event.name] += event.device_time
    return [(name, launches[name], total / 1000) for name, total in microseconds.most_common()]


def measured(args: argparse.Namespace) -> Iterator[tuple[str, Case, Result]]:
    for given in args.cases or ["steps", "memory"]:
        for name in TABLES.get(given, [given]):
            case = CASES[name]
            yield name, case, measure(case, args.profile, args.layers)
            if args.peer and case.flags == LORA_7:
                from benchmarks.peer import measure_peer

                start_afresh()
                yield f"{name}, FLA + peft", replace(case, target_ms=None), measure_peer(case)


def show(name: str, case: Case, result: Result) -> None:
    predicted = f"{result['predicted_gib']:.2f}" if "predicted_gib" in result else ""
    print(
        f"| {name} | {case.micro_bsz} x {case.ctx_len} | {result['ms']:.1f} "
        f"| {case.target_ms or ''} | {result['tokens_per_s']:,.0f} | {result['reserved_gib']:.2f} "
        f"| {predicted} | {case.target_gib or ''} |",
        flush=True,
    )
    for kernel, launches, ms in result.get("kernels", [])[:30]:
        print(f"    {ms:7.2f} ms {launches:5d} x {kernel[:70]}")


def commit() -> str:
    found = subprocess.run(["git", "describe", "--always", "--dirty"], capture_output=True)
    return found.stdout.decode().strip() or "unknown"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = [*TABLES, *CASES]
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(names)}")
    parser.add_argument("--profile", action="store_true", help="list each case's slowest kernels")
    parser.add_argument("--peer", action="store_true", help="add FLA with peft to version 7 LoRA")
    parser.add_argument("--layers", type=int, help="cut the models to this many blocks")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(names):
        parser.error(f"no such case: {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA card")
    setting = {"card": torch.cuda.get_device_name(), "commit": commit(), "torch": torch.__version__}
    print(", ".join(setting.values()))
    print("| Case | B x T | ms | Target | Tokens/s | GiB | Predicted | Target |")
    print("|---" * 8 + "|")
    results = []
    for name, case, result in measured(args):
        results.append({"name": name, **result, **setting})
        show(name, case, result)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
