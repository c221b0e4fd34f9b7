"""RWKV-7's error in bf16 where its terms cancel, and how often documents are done again in fp32.

python -m benchmarks.cancellation [--cases 500] [--seed 0]            constructed inputs
python -m benchmarks.cancellation --layers [--seed 0]                 a model trained on the spot
python -m benchmarks.cancellation --layers --load_model M --data_file D --tokenizer world

An error is the largest relative RMS error of the outputs and of every gradient, against fp64.
"""

import argparse
import logging
import math
import random
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from benchmarks.methods import pretrain, run, write_texts
from rwkv_peft.models import v7
from rwkv_peft.ops.backend import Backend
from rwkv_peft.ops.kernels.wkv7_guard import Guard
from rwkv_peft.ops.wkv7 import Wkv7Parameters, wkv7
from tests.accuracy import TOLERANCE, relative_rms
from tests.ops.test_wkv7 import MIXED, SLOW, STRONG, draw

DEVICE, DTYPE = "cuda", torch.bfloat16
# Their places in `results`: after the three outputs and the gradients of the five inputs.
PARAMETER_GRADIENTS = slice(8, 13)
# A constructed input takes one of each.
CHOICES: dict[str, list[Any]] = {
    "repeated": ["k", "ka", "kv", *["rwkva"] * 4],
    "distinct_tokens": [1, 1, 1, 2, 3, 4, 5, 7, 8, 16, 23, 64],
    "in_a_cycle": [True, True, False],
    # The shares of the tokens and of the heads that repeat.
    "extent": [*[(1, 1)] * 4, (0.5, 1), (1, 0.25)],
    "noise": [0, 0.03, 0.1, 0.3, 0.5, 1, 2],
    "decays": [SLOW, STRONG, MIXED, (-6, 1), (-4, -2), (-10, 0)],
    "a_bias": [-6, -3, -1, 0, 1, 2, 3, 6],
    "length": [64, 256, 1024],
    "key_size": [1, 1, 0.1],
    "k_a": [1, 1, 0.5, 0],
    "even_parameters": [False, True],
    "with_states": [False, True],
    "mean_dy": [0, 0, 2],
    "scaled": [*[None] * 5, "r", "k", "v", "state", "dy"],
    "scaled_by": [1e-7, 1e-3, 1e3],
    # The axis, tokens or channels, along which sizes vary by a factor of about 100.
    "uneven_axis": [None, None, None, 1, 3],
}


class Problem(NamedTuple):
    leaves: list[Tensor]  # the five inputs, the five parameters and the first state
    incoming: list[Tensor]  # the gradients of y, the bonus and the last state

    def rows(self) -> Iterator["Problem"]:
        for row in range(len(self.leaves[0])):
            # The parameters, [H, N], have no rows.
            yield Problem(*([x[row : row + 1] if x.ndim > 2 else x for x in xs] for xs in self))


class Outcome(NamedTuple):
    error: float
    frozen: float  # leaves out the parameters' gradients
    unguarded: float  # if nothing is done again
    redone: bool  # any document, forward or backward


def constructed(choice: dict[str, Any]) -> Problem:
    x = draw((1, choice["length"], 4, 64), choice["decays"], dtype=DTYPE)
    torch.manual_seed(random.getrandbits(32))
    x |= {name: x[name][:, torch.randperm(choice["length"])] for name in "rwkva"}
    order = torch.arange if choice["in_a_cycle"] else torch.randperm
    turns = order(choice["length"]) % choice["distinct_tokens"]
    tokens, heads = (
        int(share * n) for share, n in zip(choice["extent"], x["k"].shape[1:3], strict=True)
    )
    for name in choice["repeated"]:
        repeating = x[name][:, turns] + (name != "w") * choice["noise"] * x[name]
        x[name][:, -tokens:, :heads] = repeating[:, -tokens:, :heads]
    if choice["even_parameters"]:
        x |= {"k_k": torch.full_like(x["k_k"], 0.85), "k_a": torch.ones_like(x["k_a"])}
    x["a"] += choice["a_bias"]
    for name, factor in [("k", "key_size"), ("k_a", "k_a"), ("state", "with_states")]:
        x[name] *= choice[factor]
    dy = torch.randn(x["r"].shape)
    x["dy"] = (dy + choice["mean_dy"] * dy[:, :1]).to(DTYPE)
    if choice["scaled"]:
        x[choice["scaled"]] *= choice["scaled_by"]
    if choice["uneven_axis"]:
        shape = [n if axis in (2, choice["uneven_axis"]) else 1 for axis, n in enumerate(dy.shape)]
        for name in ("r", "k", "v", "dy"):
            x[name] *= torch.randn(shape).exp().to(DTYPE)
    others = (choice["with_states"] * torch.randn(n) for n in (dy.shape[:3], x["state"].shape))
    leaves = [x[name] for name in (*"rwkva", *Wkv7Parameters._fields, "state")]
    incoming = [x["dy"], *others]
    return Problem(*([z.to(DEVICE) for z in group] for group in (leaves, incoming)))


def layers_of_a_step(folder: Path, flags: dict[str, Any]) -> list[Problem]:
    """What each layer's recurrence gets in one step of state tuning."""
    problems = []

    def spy(*inputs: Any, **options: Any) -> tuple[Tensor, ...]:
        outputs = wkv7(*inputs, **options)
        if outputs[0].requires_grad and not outputs[0].is_meta:
            leaves = [x.detach().clone() for x in (*inputs[:5], *inputs[5], options["state"])]
            problems.append(Problem(leaves, [torch.zeros_like(y) for y in outputs]))
            for y, gradient in zip(outputs[:2], problems[-1].incoming, strict=False):
                if y.requires_grad:
                    y.register_hook(gradient.copy_)
        return outputs

    step = {"state_tune": True, "epoch_steps": 1, "cuda_graph": False}
    with mock.patch.object(v7, "wkv7", spy):
        run(folder / "step", step | flags)
    return problems


def results(problem: Problem, backend: Backend) -> list[Tensor]:
    x = [
        (z.double() if backend == "torch" else z).detach().requires_grad_() for z in problem.leaves
    ]
    outputs = wkv7(*x[:5], Wkv7Parameters(*x[5:10]), state=x[10], backend=backend)
    incoming = [dy.to(y) for dy, y in zip(problem.incoming, outputs, strict=True)]
    return [*outputs, *torch.autograd.grad(outputs, x, incoming)]


def measure(problem: Problem) -> Outcome:
    expected, verdict, verdicts = results(problem, "torch"), Guard.verdict, []

    def errors_with(deciding: Callable[[Guard], Tensor]) -> Tensor:
        with mock.patch.object(Guard, "verdict", deciding):
            pairs = zip(results(problem, "triton"), expected, strict=True)
        return torch.tensor([relative_rms(*pair) for pair in pairs]).nan_to_num(math.inf)

    def recorded(guard: Guard) -> Tensor:
        verdicts.append(verdict(guard))
        return verdicts[-1]

    unguarded, errors = errors_with(lambda guard: verdict(guard).zero_()), errors_with(recorded)
    frozen = errors.clone()
    frozen[PARAMETER_GRADIENTS] = 0
    worst = (float(x.max()) for x in (errors, frozen, unguarded))
    return Outcome(*worst, redone=bool(torch.cat(verdicts).any()))


def summary(name: str, outcomes: list[Outcome]) -> str:
    *errors, redone = map(torch.tensor, zip(*outcomes, strict=True))
    bound = TOLERANCE[DTYPE]
    counts = (
        f"{kind} {(x > bound).sum()}, at most {x.max():.1e}"
        for kind, x in zip(Outcome._fields, errors, strict=False)
    )
    return f"{len(outcomes)} {name}, {redone.sum()} redone. Over {bound}: {'; '.join(counts)}"


def report_constructed(cases: int) -> Iterator[str]:
    outcomes = []
    for _ in range(cases):
        choice = {name: random.choice(options) for name, options in CHOICES.items()}
        outcomes.append(measure(constructed(choice)))
        if outcomes[-1].error > TOLERANCE[DTYPE]:
            yield f"{outcomes[-1].error:.1e}: {choice}"
    yield summary("inputs", outcomes)


def report_layers(flags: dict[str, Any]) -> Iterator[str]:
    batches, rows = [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_texts(folder)
        if "load_model" not in flags:
            pretrain(folder, flags["random_seed"])
        for text in ["given"] if "data_file" in flags else ["code", "english"]:
            usual = {"load_model": f"{name}/base/rwkv-0.pth", "data_file": (f"{name}/{text}.txt",)}
            for layer, problem in enumerate(layers_of_a_step(folder / text, usual | flags)):
                batches.append(measure(problem))
                rows += map(measure, problem.rows())
                remark = ", redone" * batches[-1].redone
                yield f"Layer {layer}, {text} text: error {batches[-1].error:.1e}{remark}"
    yield summary("batches", batches)
    yield summary("rows alone", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layers", action="store_true", help="measure a model's own activations")
    parser.add_argument("--load_model")
    parser.add_argument("--data_file", nargs="+")
    parser.add_argument("--tokenizer")
    parser.add_argument("--micro_bsz", type=int, default=8)
    args = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    random.seed(args.seed)
    names = "load_model", "data_file", "tokenizer", "micro_bsz"
    flags = {name: value for name in names if (value := getattr(args, name))}
    flags["random_seed"] = args.seed
    for line in report_layers(flags) if args.layers else report_constructed(args.cases):
        print(line, flush=True)


if __name__ == "__main__":
    main()
