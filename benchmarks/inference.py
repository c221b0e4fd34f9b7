"""Times generation and evaluation beside the `rwkv` package, on models with random weights.

    python -m benchmarks.inference [--versions 6 7] [--size 0.1B] [--json FILE]

The figures are wall-clock time, in bf16 on a GPU and in fp32 on the CPU. Generation includes
reading the prompt, sampling and capturing the graph.
"""

import argparse
import contextlib
import importlib
import io
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from rwkv_peft.checkpoints.read import ModelFile
from rwkv_peft.config.inference import SamplingSettings
from rwkv_peft.config.method import AdapterSettings
from rwkv_peft.data.batch import Batch
from rwkv_peft.inference.decoder import decoding
from rwkv_peft.inference.evaluate import evaluate
from rwkv_peft.inference.loading import only_decoding
from rwkv_peft.methods.load import load_for_inference
from rwkv_peft.models.shape import ModelShape
from rwkv_peft.ops.backend import choose_backend
from tests.oracle import without_torchscript

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
DTYPE = torch.bfloat16 if GPU else torch.float32
SIZES = {"0.1B": (12, 768), "0.4B": (24, 1024), "1.5B": (24, 2048), "7B": (32, 4096)}
VOCAB_SIZE = 65536
PROMPT = list(range(1000, 1016))
SAMPLING = SamplingSettings(seed=0)

# A job takes an amount of work: tokens to write, or to score.
Jobs = dict[str, Callable[[int], object]]


def random_model(version: str, size: str) -> ModelFile:
    shape = ModelShape.fresh(version, *SIZES[size], VOCAB_SIZE)
    if (version, size) == ("7", "1.5B"):
        shape = replace(shape, decay_rank=96, alpha_rank=96, value_rank=64, gate_rank=256)
    torch.manual_seed(0)
    tensors = {}
    for name, dims in shape.tensor_shapes().items():
        is_gain = len(dims) == 1 and name.endswith(".weight")
        tensors[name] = torch.empty(dims, device=DEVICE, dtype=DTYPE).normal_(is_gain, 0.02)
    return ModelFile(Path("random"), shape, tensors)


def document(length: int) -> Tensor:
    return torch.randint(VOCAB_SIZE, (1, length + 1), generator=torch.Generator().manual_seed(0))


def our_jobs(base: ModelFile) -> Jobs:
    backend = choose_backend("auto", DEVICE, DTYPE, base.shape.major, base.shape.head_size)
    model, writer = (
        load_for_inference(base, AdapterSettings(), DEVICE, DTYPE, backend) for _ in range(2)
    )

    def write(count: int) -> list[int]:
        with only_decoding(writer), decoding(writer, SAMPLING) as decoder:
            return list(itertools.islice(decoder.tokens(PROMPT), count))

    def score(length: int) -> float:
        tokens = document(length)
        return evaluate(model, [Batch(tokens[:, :-1], tokens[:, 1:], None, length, length)]).loss

    return {"generate": write, "eval": score}


def package_jobs(base: ModelFile, kernels: bool) -> Jobs:
    model = package_model(base, kernels)
    sample = importlib.import_module("rwkv.utils").PIPELINE.sample_logits

    def write(count: int) -> list[int]:
        written, unread, state = [], PROMPT, None
        for _ in range(count):
            logits, state = model.forward(unread, state)
            unread = [sample(None, logits, SAMPLING.temperature, SAMPLING.top_p)]
            written += unread
        return written

    def score(length: int) -> float:
        tokens = document(length)[0]
        logits, _ = model.forward(tokens[:-1].tolist(), None, full_output=True)
        return torch.nn.functional.cross_entropy(logits.float(), tokens[1:].to(DEVICE)).item()

    return {"generate": write, "eval": score}


def package_model(base: ModelFile, kernels: bool) -> Any:
    """The package reads its settings from the environment on import, and weights from a file."""
    os.environ["RWKV_V7_ON"] = str(int(base.shape.major == 7))
    os.environ["RWKV_JIT_ON"], os.environ["RWKV_CUDA_ON"] = "1", str(int(kernels))
    sys.modules.pop("rwkv.model", None)
    scripting = contextlib.nullcontext() if hasattr(torch.jit, "script") else without_torchscript()
    with contextlib.redirect_stdout(io.StringIO()), scripting:
        package = importlib.import_module("rwkv.model")
        # It collects garbage after every layer, which only slows the loading.
        with mock.patch("torch.load", return_value=dict(base.tensors)), mock.patch("gc.collect"):
            return package.RWKV("random", "cuda bf16" if GPU else "cpu fp32")


def tokens_per_second(jobs: Jobs, amount: int, warm_up: int, runs: int) -> dict[str, float]:
    """Medians of runs in turn. Each job ends by reading a result, so the card has finished."""
    for job in jobs.values():
        for _ in range(3):  # TorchScript optimises on a function's third call
            job(warm_up)
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(runs):
        for name, job in jobs.items():
            start = time.perf_counter()
            job(amount)
            seconds[name].append(time.perf_counter() - start)
    return {name: amount / statistics.median(times) for name, times in seconds.items()}


def compare(version: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    base = random_model(version, args.size)
    programs = {"ours": our_jobs(base), "rwkv": package_jobs(base, args.package_kernels)}
    rows = []
    # A short document would leave the kernels for several chunks to compile while it is timed.
    for job, amount, warm_up in (
        ("generate", args.tokens, 3),
        ("eval", args.document, args.document),
    ):
        rivals = {name: jobs[job] for name, jobs in programs.items()}
        speeds = tokens_per_second(rivals, amount, warm_up, args.runs)
        rows.append({"model": f"RWKV-{version} {args.size}", "job": job, "tokens": amount} | speeds)
        print(
            "| {model} | {job} | {tokens} | {ours:,.1f} | {rwkv:,.1f} |".format(**rows[-1]),
            f"{speeds['ours'] / speeds['rwkv']:.2f}x |",
            flush=True,
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--versions", nargs="+", default=["6", "7"], choices=["4", "5.2", "6", "7"])
    parser.add_argument("--size", default="1.5B" if GPU else "0.1B", choices=list(SIZES))
    parser.add_argument("--tokens", type=int, default=128 if GPU else 48, help="to generate")
    parser.add_argument("--document", type=int, default=512, help="tokens to score")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument(
        "--package_kernels", action="store_true", help="build its CUDA kernels (needs nvcc)"
    )
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    args = parser.parse_args()
    machine = torch.cuda.get_device_name() if GPU else f"CPU, {torch.get_num_threads()} threads"
    print(f"{machine}, torch {torch.__version__}; tokens per second\n")
    print("| Model | Job | Tokens | rwkv-peft | `rwkv` | Ratio |\n|---|---|---|---|---|---|")
    rows = [row for version in args.versions for row in compare(version, args)]
    if args.json:
        args.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
