"""Compiles and tunes the Triton kernels of many calls on all cores.

Left alone, Triton compiles each autotuning candidate in turn, which takes flash-linear-attention
many minutes. Here the first shape that a kernel meets still has every candidate compiled and
timed. Later shapes choose among the best few of those.
"""

import math
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch.utils._pytree import tree_map_only
from triton.backends.nvidia.driver import CudaLauncher
from triton.runtime.autotuner import Autotuner

from tests.ops.ahead_of_time import compiling_for

SHORTLIST = 3

Call = Callable[[], object]


class _Launch(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    options: dict[str, Any]


class Precompiler:
    def __init__(self) -> None:
        # For each autotuner, its candidates' times on the first shape.
        self.first_times: dict[Any, dict[Any, list[float]]] = {}

    def prepare(self, calls: Sequence[Call]) -> None:
        """Afterwards the calls neither compile nor tune."""
        all_candidates = Autotuner.prune_configs

        def candidates(tuner: Any, options: dict[str, Any]) -> list[Any]:
            configs, times = all_candidates(tuner, options), self.first_times.get(tuner)
            if times is None:
                return configs
            return sorted(configs, key=lambda config: times.get(config, [math.inf]))[:SHORTLIST]

        # The median over 3 ms for each candidate, where Triton takes 100.
        briefly = staticmethod(partial(triton.testing.do_bench, warmup=1, rep=3))
        with mock.patch.multiple(Autotuner, prune_configs=candidates, do_bench=briefly):
            launches, tuners = _rehearse(calls)
            _compile(launches)
            for call in calls:
                call()
        for tuner in tuners:
            self.first_times.setdefault(tuner, tuner.configs_timings)


def _rehearse(calls: Sequence[Call]) -> tuple[list[_Launch], list[Any]]:
    """Make the calls without running a kernel: what they may launch, and which autotuners tune."""
    launches: dict[str, _Launch] = {}
    earlier_choices = {}
    run_tuned = Autotuner.run

    def record(kernel: Any, *args: Any, **options: Any) -> None:
        empty = tree_map_only(
            torch.Tensor, lambda x: x.new_empty(0, device="meta"), (args, options)
        )
        launches[repr((kernel, empty[0], empty[1] | {"grid": None}))] = _Launch(kernel, *empty)

    def try_candidate(tuner: Any, *args: Any, config: Any, **options: Any) -> float:
        earlier_choices.setdefault(tuner, dict(tuner.cache))
        tuner.fn.run(*args, **options, **config.all_kwargs())
        return 0.0

    def run_and_forget(tuner: Any, *args: Any, **options: Any) -> None:
        """The winner is not known yet, so the next call must offer every candidate again."""
        run_tuned(tuner, *args, **options)
        tuner.cache = dict(earlier_choices.get(tuner, tuner.cache))

    with (
        mock.patch.object(triton.JITFunction, "run", record),
        mock.patch.multiple(Autotuner, _bench=try_candidate, run=run_and_forget),
    ):
        for call in calls:
            call()
    return list(launches.values()), list(earlier_choices)


def _compile(launches: Sequence[_Launch]) -> None:
    """Fill Triton's disk cache from forked processes, which never touch the card."""
    cores = len(os.sched_getaffinity(0))
    print(f"Compiling for {len(launches)} launches on {cores} cores", file=sys.stderr, flush=True)
    major, minor = torch.cuda.get_device_capability()
    context = multiprocessing.get_context("fork")
    taken = context.Value("i", 0)

    def work() -> None:
        with compiling_for(10 * major + minor) as compiled:
            while True:
                with taken.get_lock():
                    index, taken.value = taken.value, taken.value + 1
                if index >= len(launches):
                    return
                kernel, args, options = launches[index]
                # Whatever fails here fails again in the real call, which reports or skips it.
                with suppress(Exception):
                    kernel.run(*args, **options)
                    CudaLauncher(compiled[-1].src, compiled[-1].metadata)

    workers = [context.Process(target=work, daemon=True) for _ in range(cores)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
