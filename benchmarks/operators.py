"""GPU time of the wkv operators, forward and backward, beside flash-linear-attention's.

pip install fla-core
python -m benchmarks.operators                          every version and shape
python -m benchmarks.operators 8x1024 --versions 7      one case
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import version as package_version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from benchmarks.precompile import Precompiler
from benchmarks.recurrences import Problem, Shape, draw, ours, peer
from rwkv_peft.errors import UserError
from rwkv_peft.ops.backend import Backend, choose_backend
from tests.accuracy import relative_rms

# The peer is tuned in full on the first shape that is run. Ours were tuned on the first three.
SHAPES = {
    "8x1024": Shape(8, 1024),
    "1x1024": Shape(1, 1024),
    "4x4096": Shape(4, 4096),
    "3x777": Shape(3, 777),
    "16x512-d768": Shape(16, 512, width=768),
    "1x32768-d4096": Shape(1, 32768, width=4096),
    "packed-8192": Shape(1, 8192, packed=True),
    "8x1024-head128": Shape(8, 1024, head_size=128),
    "8x1024-repeated": Shape(8, 1024, repeated=True),
}
# Version 4 has no heads, and the gradient of a repeated token's key is zero.
NOT_FOR_VERSION_4 = ("8x1024-head128", "8x1024-repeated")
PEER, PEER_CORE = "fla", "fla without gates"
DEVICE, DTYPE = "cuda", torch.bfloat16
CHECKED_HEADS = 2
REPEATS, ROUNDS = 3, 5

Step = Callable[[], list[Tensor]]
Result = dict[str, Any]


def step_of(operator: Callable[..., Tensor], activations: Sequence[Tensor], dy: Tensor) -> Step:
    """Forward and backward: the step returns y and each activation's gradient."""
    leaves = [x.detach().requires_grad_() for x in activations]

    def step() -> list[Tensor]:
        y = operator(*leaves)
        return [y, *torch.autograd.grad(y, leaves, dy)]

    return step


def usable(backend: str, version: int, shape: Shape) -> bool:
    try:
        choose_backend(backend, torch.device(DEVICE), DTYPE, version, shape.head_size)
    except UserError:
        return False
    return True


def steps_for(problem: Problem, shape: Shape, contenders: Sequence[str]) -> dict[str, Step]:
    steps = {
        backend: step_of(partial(ours, backend, problem), problem.activations, problem.dy)
        for backend in get_args(Backend)
        if backend in contenders and usable(backend, problem.version, shape)
    }
    if PEER in contenders and (fla := peer(problem)):
        steps[PEER] = step_of(lambda *x: fla.core(*fla.gates(*x)), problem.activations, problem.dy)
        if problem.version >= 6:
            steps[PEER_CORE] = step_of(fla.core, fla.gates(*problem.activations), problem.dy)
    return steps


def gpu_milliseconds(step: Step) -> float:
    """The card sleeps while the host queues the work, so that launching does not count."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    step()
    head_start = 2 * REPEATS * (time.perf_counter() - began)
    times = []
    for _ in range(ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int(head_start * 2e9))
        start.record()
        for _ in range(REPEATS):
            step()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / REPEATS)
    return statistics.median(times)


def largest_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """NaN if any of them is."""
    pairs = zip(actual, expected, strict=True)
    return float(torch.tensor([relative_rms(x[:, :, :CHECKED_HEADS], y) for x, y in pairs]).max())


def measure(version: int, name: str, contenders: Sequence[str]) -> Result:
    problem = draw(version, SHAPES[name], DEVICE, DTYPE)
    exact = problem.first_heads_in_fp64(CHECKED_HEADS)
    expected = step_of(partial(ours, "torch", exact), exact.activations, exact.dy)()
    result: Result = {"version": version, "shape": name}
    for contender, step in steps_for(problem, SHAPES[name], contenders).items():
        outputs = step()
        error = None if contender == PEER_CORE else largest_error(outputs, expected)
        result[contender] = {"ms": gpu_milliseconds(step), "error": error}
    return result


def run_once(version: int, name: str, contenders: Sequence[str]) -> None:
    problem = draw(version, SHAPES[name], DEVICE, DTYPE)
    for contender, step in steps_for(problem, SHAPES[name], contenders).items():
        if contender in ("triton", PEER):
            step()


def cell(measured: Result | None) -> str:
    if measured is None:
        return ""
    error = "" if measured["error"] is None else f" ({measured['error']:.1e})"
    return f"{measured['ms']:.3f}{error}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"any of: {', '.join(SHAPES)}")
    parser.add_argument("--versions", nargs="+", type=int, choices=range(4, 8), default=range(4, 8))
    everyone = [*get_args(Backend), PEER]
    parser.add_argument("--backends", nargs="+", choices=everyone, default=everyone)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    if unknown := set(args.shapes) - set(SHAPES):
        parser.error(f"no such shape: {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA card")
    if PEER in args.backends and find_spec("fla") is None:
        parser.error("pip install fla-core, or leave it out with --backends")
    return args


def results_for(
    versions: Sequence[int], names: Sequence[str], contenders: Sequence[str]
) -> Iterator[Result]:
    """The first shape goes ahead alone, because the others build on its tuning."""
    precompiler = Precompiler()
    for group in (names[:1], names[1:]):
        cases = [
            (version, name)
            for name in group
            for version in versions
            if version > 4 or name not in NOT_FOR_VERSION_4
        ]
        precompiler.prepare([partial(run_once, *case, contenders) for case in cases])
        for case in cases:
            yield measure(*case, contenders)


def main() -> None:
    args = parse_arguments()
    packages = ["torch", "triton", *["fla-core"] * (PEER in args.backends)]
    setting = {"card": torch.cuda.get_device_name()} | {p: package_version(p) for p in packages}
    columns = [*args.backends, *[PEER_CORE] * (PEER in args.backends)]
    print(", ".join(f"{key} {value}" for key, value in setting.items()))
    print("ms (largest relative RMS error of y and the gradients)\n")
    print(f"| Version | Shape | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 2)}")
    results = []
    for result in results_for(args.versions, args.shapes or list(SHAPES), args.backends):
        results.append(result)
        cells = " | ".join(cell(result.get(column)) for column in columns)
        print(f"| {result['version']} | {result['shape']} | {cells} |", flush=True)
        if args.json:
            args.json.write_text(json.dumps(setting | {"results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
