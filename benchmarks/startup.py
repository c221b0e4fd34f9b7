"""Seconds from `train.py` to its first finished step on a 1.6B model, and host memory. Linux.

python -m benchmarks.startup      first with no compiled kernels, then again with them
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.cases import MODELS, VOCABULARY, RandomWeights
from benchmarks.merge import anonymous_kib
from rwkv_peft.checkpoints.write import write_tensors

FLAGS = "--lora --lora_r 64 --lora_parts att,ffn,time,ln --micro_bsz 8 --ctx_len 1024"


def first_step(folder: Path, name: str) -> tuple[float, float]:
    """Seconds, and the largest anonymous memory in GiB."""
    paths = ["--load_model", folder / "base.pth", "--data_file", folder / "tokens.npy"]
    command = [sys.executable, "-m", "rwkv_peft", "train", *paths, "--proj_dir", folder / name]
    environment = os.environ | {"TRITON_CACHE_DIR": str(folder / "kernels")}
    metrics, began, peak = folder / name / "metrics.jsonl", time.perf_counter(), 0
    with subprocess.Popen([*command, *FLAGS.split()], env=environment) as process:
        while not (metrics.exists() and metrics.stat().st_size):
            if process.poll() is not None:
                raise SystemExit(f"The run ended with status {process.returncode}")
            peak = max(peak, anonymous_kib(process.pid))
            time.sleep(0.05)
        seconds = time.perf_counter() - began
        process.kill()
    return seconds, peak / 2**20


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tensors(folder / "base.pth", RandomWeights(MODELS["6-1.6B"], "cuda").items())
        tokens = np.random.default_rng(0).integers(1, VOCABULARY, 10**6, dtype=np.uint16)
        np.save(folder / "tokens.npy", tokens)
        for caches in ("cold", "warm"):
            seconds, gib = first_step(folder, caches)
            print(f"{caches}: {seconds:.1f} s, {gib:.1f} GiB of anonymous memory", flush=True)


if __name__ == "__main__":
    main()
