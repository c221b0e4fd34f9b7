"""Held-out loss, speed and memory of each method on one small real task, through `train`.

python benchmarks/methods.py [--cases lora miss] [--rate_factors 0.3 1 3] [--json]

A byte-level RWKV-7 is pre-trained on the source code of Python's standard library. Each method then
tunes it on the English of Python's language reference. Both texts come with the interpreter.
"""

import argparse
import gc
import json
import logging
import random
import statistics
import sysconfig
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from rwkv_peft.config.train import train_settings
from rwkv_peft.training.run import train

ON_CARD = torch.cuda.is_available()
# Sizes, then the batch and steps of pre-training and of tuning.
MODEL = {"n_layer": 6, "n_embd": 512} if ON_CARD else {"n_layer": 4, "n_embd": 128}
CONTEXT = 512 if ON_CARD else 128
PRETRAINING = {"micro_bsz": 16, "epoch_steps": 600, "lr_init": 1e-3 if ON_CARD else 3e-3}
TUNING = {"micro_bsz": 4, "epoch_steps": 150}

ADAPTER = {"lora_r": 8, "lora_parts": ("att", "ffn", "time", "ln")}
LORA = ADAPTER | {"peft": "lora", "lr_init": 3e-3}
CASES: dict[str, dict[str, Any]] = {
    "full": {"lr_init": 5e-4},
    "lisa": {"peft": "lisa", "lisa_r": 2, "lisa_k": 25, "lr_init": 1e-3},
    "lora": LORA,
    "pissa": ADAPTER | {"peft": "pissa", "lr_init": 3e-3},
    "miss": ADAPTER | {"peft": "miss", "lora_r": 16, "lr_init": 1e-3},
    "state": {"state_tune": True, "lr_init": 0.1},
    "lora-int8": LORA | {"quant": "int8"},
    "lora-nf4": LORA | {"quant": "nf4"},
    "lora-fp8": LORA | {"quant": "fp8"},
}


def write_texts(folder: Path) -> None:
    library = Path(sysconfig.get_path("stdlib"))
    packages = ("", "asyncio", "email", "http", "importlib", "logging", "multiprocessing")
    sources = sorted(file for package in packages for file in (library / package).glob("*.py"))
    (folder / "code.txt").write_bytes(b"\n".join(file.read_bytes() for file in sources))
    # Some topics repeat others, so a paragraph is kept once, or it would be on both sides.
    seen: set[str] = set()
    passages = []
    for name in sorted(topics):
        fresh = [part for part in dict.fromkeys(topics[name].split("\n\n")) if part not in seen]
        seen.update(fresh)
        passages += ["\n\n".join(fresh[i : i + 8]) for i in range(0, len(fresh), 8)]
    random.Random(0).shuffle(passages)
    held = len(passages) // 10
    (folder / "english.txt").write_text("\n\n".join(passages[held:]), encoding="utf-8")
    text = "\n\n".join(passages[:held])
    pieces = (text[i : i + CONTEXT] for i in range(0, len(text), CONTEXT))
    (folder / "held_out.jsonl").write_text("".join(json.dumps({"text": p}) + "\n" for p in pieces))


def run(proj_dir: Path, flags: dict[str, Any]) -> list[dict[str, float]]:
    """Train, and return the lines of metrics.jsonl."""
    common = {"ctx_len": CONTEXT, "tokenizer": "bytes", "grad_cp": "0", "random_seed": 0}
    train(train_settings(common, flags, {"proj_dir": str(proj_dir), "enable_progress_bar": False}))
    return [json.loads(line) for line in (proj_dir / "metrics.jsonl").read_text().splitlines()]


def pretrain(folder: Path, seed: int = 0) -> None:
    data = {"data_file": (str(folder / "code.txt"),), "my_testing": "x070", "random_seed": seed}
    run(folder / "base", MODEL | PRETRAINING | data)


def tune(folder: Path, case: str, rate_factor: float) -> dict[str, Any]:
    flags = CASES[case] | TUNING
    flags["lr_init"] *= rate_factor
    flags["load_model"] = str(folder / "base/rwkv-0.pth")
    flags["data_file"] = (str(folder / "english.txt"),)
    flags["validation_data_file"] = (str(folder / "held_out.jsonl"),)
    gc.collect()
    if ON_CARD:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory(dir=folder) as proj_dir:
        rows = run(Path(proj_dir), flags)
        saved = Path(proj_dir, "rwkv-0.pth").stat().st_size
    losses = [row["val_loss"] for row in rows if "val_loss" in row]
    speeds = [row["tokens_per_s"] for row in rows if "tokens_per_s" in row]
    return {
        "case": case,
        "rate": flags["lr_init"],
        "loss_before": losses[0],
        "loss_after": losses[-1],
        "tokens_per_s": statistics.median(speeds),
        "gpu_mib": torch.cuda.max_memory_allocated() / 2**20 if ON_CARD else None,
        "file_mb": saved / 1e6,
    }


def table_row(result: dict[str, Any]) -> str:
    memory = f"{result['gpu_mib']:.0f}" if ON_CARD else "-"
    return (
        "| {case} | {rate:.2g} | {loss_before:.3f} | {loss_after:.3f} | {tokens_per_s:,.0f} | "
        "{memory} | {file_mb:.1f} |"
    ).format(memory=memory, **result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rate_factors", nargs="+", type=float, default=[1.0])
    parser.add_argument(
        "--folder", type=Path, help="Keep the pre-trained model here, and reuse it."
    )
    parser.add_argument("--json", action="store_true", help="Print a line of JSON for each case.")
    args = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    if not args.json:
        print(torch.cuda.get_device_name() if ON_CARD else "CPU", MODEL)
        print("| Case | Rate | Loss before | Loss after | Tokens/s | GPU MiB | File MB |")
        print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or Path(scratch)
        if not (folder / "base/rwkv-0.pth").exists():
            folder.mkdir(exist_ok=True)
            write_texts(folder)
            pretrain(folder)
        for case in args.cases:
            for factor in args.rate_factors:
                result = tune(folder, case, factor)
                print(json.dumps(result) if args.json else table_row(result), flush=True)


if __name__ == "__main__":
    main()
