"""Time and anonymous memory of `rwkv-peft merge` on a 4 GB model, beside copying the file. Linux.

python benchmarks/merge.py [--layers 32] [--folder DIR] [--json]
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from rwkv_peft.checkpoints.write import write_tensors
from rwkv_peft.config.method import MethodSettings
from rwkv_peft.config.model import ModelSettings
from rwkv_peft.methods.build import Tuned
from rwkv_peft.methods.pissa import Start
from rwkv_peft.methods.plan import plan_model
from rwkv_peft.models.shape import ModelShape

CASES = {
    "lora": MethodSettings("lora", lora_r=64, lora_parts=("att", "ffn", "time", "ln")),
    "pissa": MethodSettings("pissa", lora_r=64, lora_parts=("att", "ffn")),
    "lora-nf4": MethodSettings("lora", lora_r=64, lora_parts=("att", "ffn"), quant="nf4"),
    "state": MethodSettings(state_tune=True),
}


def noise(size: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(size).uniform_(-0.035, 0.035)


def write_base(path: Path, layers: int) -> None:
    shapes = ModelShape.fresh("6", layers, 2048, 65536).tensor_shapes()
    by_size = {size: noise(size).bfloat16() for size in set(shapes.values())}
    write_tensors(path, ((name, by_size[size]) for name, size in shapes.items()))


def write_adapter(path: Path, base: Path, method: MethodSettings) -> None:
    """Random values under the names and record that a run would save."""
    plan = plan_model(ModelSettings(load_model=str(base)), method)
    assert plan.base is not None
    trained = {n: noise(p.shape) for n, p in plan.model.named_parameters() if p.requires_grad}
    start = None
    if method.peft == "pissa":
        start = Start({n.replace("lora_", "init_lora_"): t / 2 for n, t in trained.items()})
    tuned = Tuned(plan.model, plan, plan.base.tensors, start, seed=0)
    tuned.save_initial(path.parent)
    tuned.save(path, trained)


def anonymous_kib(pid: int) -> int:
    """The process's RssAnon, or 0 once it has ended."""
    status = Path(f"/proc/{pid}/status").read_text()
    return max(map(int, re.findall(r"RssAnon:\s*(\d+)", status)), default=0)


def measure(*command: object) -> dict[str, float]:
    """Wall time, and the largest RssAnon seen in samples 20 ms apart."""
    began, peak = time.perf_counter(), 0
    with subprocess.Popen([str(word) for word in command], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, anonymous_kib(process.pid))
            time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"{command} ended with status {process.returncode}")
    return {"seconds": time.perf_counter() - began, "anonymous_mb": peak / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="32 make 4.1 GB.")
    parser.add_argument("--folder", help="A folder on the disk to measure.")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="Print a line of JSON for each case.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        base, output = Path(folder, "base.pth"), Path(folder, "output.pth")
        write_base(base, args.layers)
        commands = {"copy": ("cp", "--reflink=never", base, output)}
        commands["import torch"] = (sys.executable, "-c", "import torch")
        for name in args.cases:
            adapter = Path(folder, f"{name}.pth")
            write_adapter(adapter, base, CASES[name])
            flags = ("--base_model", base, "--adapter", adapter, "--output", output)
            commands[name] = (sys.executable, "-m", "rwkv_peft", "merge", *flags)
        measure("dd", f"if={base}", "of=/dev/null", "bs=4M")  # Into the page cache.
        for name, command in commands.items():
            runs = []
            for _ in range(args.repeats):
                output.unlink(missing_ok=True)
                os.sync()
                runs.append(measure(*command))
            seconds = statistics.median(run["seconds"] for run in runs)
            peak = max(run["anonymous_mb"] for run in runs)
            result = {"case": name, "seconds": seconds, "anonymous_mb": peak}
            line = f"{name:<14}{seconds:6.1f} s{peak:7.0f} MB"
            print(json.dumps(result) if args.json else line, flush=True)


if __name__ == "__main__":
    main()
