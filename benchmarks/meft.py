"""What MEFT's offload costs and saves on RWKV-6 1.6B, with 4096 neurons in a layer.

python -m benchmarks.meft                 the steps, then the search and the update of one table
python -m benchmarks.meft meft state      only these steps

Random weights and tokens spread the choices evenly, which is the worst case for the offload.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.cases import STATE, Case
from benchmarks.steps import measure
from rwkv_peft.ops.adamw import AdamBuffers, AdamRates
from rwkv_peft.ops.host_rows import adamw_rows_, fetch_rows, host_like
from rwkv_peft.training.host_optimizer import SparseAdamW

NEURONS, TOPK, WIDTH, TOKENS = 4096, 64, 2048, 512


def meft(rows: int = 2, length: int = 256, **flags: Any) -> Case:
    return Case("6-1.6B", rows, length, {"peft": "meft", "epoch_steps": 1000, **flags})


CASES = {
    "state": Case("6-1.6B", 2, 256, STATE),
    "meft": meft(),
    "on-gpu": meft(meft_on_gpu=True),
    "top-4": meft(meft_topk=4),
    "experts-4": meft(meft_experts=4),
    "6-layers": meft(meft_layers=("0-5",)),
    "cp": meft(grad_cp="1"),
    "cp-6-layers": meft(grad_cp="1", meft_layers=("0-5",)),
    "8x1024": meft(8, 1024),
    "8x1024-on-gpu": meft(8, 1024, meft_on_gpu=True),
}


@contextmanager
def activated_shares() -> Iterator[list[torch.Tensor]]:
    """Collects each step's share of rows that have a gradient."""
    shares, update = [], SparseAdamW.update

    def counting(self: SparseAdamW, *arguments: Any) -> Any:
        shares.append((self.row_norms != 0).float().mean())
        return update(self, *arguments)

    with patch.object(SparseAdamW, "update", counting):
        yield shares


def show_step(name: str, layers: int | None = None) -> None:
    with activated_shares() as shares:
        result = measure(CASES[name], layers=layers)
    share = f"{float(shares[-1]):.1%}" if shares else ""
    print(
        f"| {name} | {result['ms']:.1f} | {result['reserved_gib']:.2f} "
        f"| {result['predicted_gib']:.2f} | {share} |",
        flush=True,
    )


def milliseconds(work: Callable[[], object], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times[1:])


def _table(device: torch.device, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    values = torch.rand(NEURONS, WIDTH, device=device)
    return host_like(values, device, dtype).copy_(values)


def show_search(device: torch.device) -> None:
    """One layer's search, with the transfers that each place needs."""
    x = torch.randn(TOKENS, WIDTH, dtype=torch.bfloat16, device=device)

    def on_the_card(keys: torch.Tensor) -> object:
        return (x @ fetch_rows(keys, None, x, fused=True)().t()).topk(TOPK, sorted=False)

    def on_the_host(keys: torch.Tensor) -> object:
        found = (x.to("cpu", keys.dtype) @ keys.t()).topk(TOPK, sorted=False)
        return [part.to(device) for part in found]

    for place, dtype in (
        (on_the_card, torch.bfloat16),
        (on_the_host, torch.bfloat16),
        (on_the_host, torch.float32),
    ):
        ms = milliseconds(partial(place, _table(device, dtype)))
        print(f"| search {place.__name__.replace('_', ' ')}, {dtype} | {ms:.2f} |", flush=True)


def show_update(device: torch.device) -> None:
    """One table's update, averaged over more tables than the host's caches hold."""
    tables = [
        AdamBuffers(*(_table(device) for _ in range(4)), _table(device, torch.bfloat16))
        for _ in range(4)
    ]
    rates, controls = AdamRates(1e-4, 0, 0.9, 0.99, 1e-8), torch.ones(4, device=device)

    def sparse(norms: torch.Tensor, fused: bool) -> None:
        for buffers in tables:
            adamw_rows_(buffers, norms.clone(), rates, controls, fused=fused)

    for share in (1.0, 0.25):
        norms = (torch.rand(NEURONS, device=device) < share).float()
        for place, fused in (("card", True), ("host", False)):
            ms = milliseconds(partial(sparse, norms, fused), 3) / len(tables)
            print(f"| update of {share:.0%} of the rows by the {place} | {ms:.2f} |", flush=True)
    for buffers in tables:
        buffers.weight.grad = buffers.grad
    optimizer = torch.optim.AdamW([buffers.weight for buffers in tables], fused=True)

    def dense() -> None:
        optimizer.step()
        for buffers in tables:
            buffers.working.copy_(buffers.weight)

    print(f"| torch's fused dense AdamW on the host | {milliseconds(dense) / len(tables):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)}")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA card")
    print(f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} host threads")
    print("| Case | ms | GiB | Predicted | Rows updated |\n" + "|---" * 5 + "|")
    for name in args.cases or CASES:
        show_step(name)
    if not args.cases:
        print("\n| For one table | ms |\n|---|---|")
        show_search(torch.device("cuda"))
        show_update(torch.device("cuda"))


if __name__ == "__main__":
    main()
