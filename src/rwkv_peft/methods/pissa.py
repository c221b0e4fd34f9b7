"""PiSSA: the adapter starts as a weight's principal components, and the residual is frozen."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from rwkv_peft.checkpoints.read import read_tensors
from rwkv_peft.errors import UserError
from rwkv_peft.methods.adapters import Factors, Lora
from rwkv_peft.methods.parts import linear_of

START_FILE = "init_lora.pth"
_START_FILES = (START_FILE, "init_pissa.pth")
_OVERSAMPLING = 8
# Below this share of the largest, a singular value is fp32's rounding of zero.
_ZERO = 1e-5


@dataclass(frozen=True)
class Start:
    """The starting point: `<linear>.init_lora_A` and `_B` on the host, and the file they are in."""

    tensors: Mapping[str, Tensor]
    path: Path | None = None

    @property
    def linears(self) -> list[str]:
        return list(dict.fromkeys(name.rpartition(".")[0] for name in self.tensors))

    @property
    def rank(self) -> int:
        return len(self.factors(self.linears[0])[1])

    def factors(self, linear: str) -> Factors:
        up, down = (self.tensors[f"{linear}.init_lora_{side}"] for side in "BA")
        return up.float(), down.float()

    def adapter_tensors(self) -> dict[str, Tensor]:
        return {name.replace(".init_", "."): tensor for name, tensor in self.tensors.items()}


def start_beside(adapter: Path) -> Path | None:
    return next((path for path in map(adapter.with_name, _START_FILES) if path.is_file()), None)


def read_start(path: Path, base: Mapping[str, Tensor]) -> Start:
    """Read a starting point, and check that each of its tensors fits a linear layer of `base`."""
    start = Start(read_tensors(path), path)
    downs = [t for name, t in start.tensors.items() if name.endswith(".init_lora_A") and t.ndim]
    adapter = Lora(len(downs[0]) if downs else 0, 1.0)
    expected = {
        f"{linear}.init_{name}": shape
        for linear in start.linears
        if linear_of(f"{linear}.weight") and f"{linear}.weight" in base
        for name, shape in adapter.shapes(*base[f"{linear}.weight"].shape).items()
    }
    for name in (*start.tensors, *expected):
        tensor = start.tensors.get(name)
        if tensor is None or tensor.shape != expected.get(name) or not tensor.isfinite().all():
            raise UserError(
                f"{path} is not a PiSSA starting point for this model: {name} is missing or does "
                f"not fit. Use the {START_FILE} that a PiSSA run on this model wrote."
            )
    return start


def compute_start(
    weights: Iterable[tuple[str, Tensor]], rank: int, iterations: int, seed: int
) -> Start:
    """Decompose each (linear, weight) on the weight's device. Rank 0 decides for all ranks."""
    generator = torch.Generator().manual_seed(seed)
    several_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    tensors: dict[str, Tensor] = {}
    if not several_ranks or dist.get_rank() == 0:
        for linear, weight in weights:
            if not weight.isfinite().all():
                raise UserError(f"The model's {linear}.weight holds NaN or infinity. Use another.")
            up, down = principal_factors(weight.float(), rank, iterations, generator)
            tensors |= {f"{linear}.init_lora_A": down, f"{linear}.init_lora_B": up}
    if several_ranks:
        shared = [tensors]
        dist.broadcast_object_list(shared)
        tensors = shared[0]
    return Start(tensors)


def principal_factors(
    weight: Tensor, rank: int, iterations: int, generator: torch.Generator
) -> Factors:
    """Host factors that each take the square root of the top singular values.

    A component whose value is zero would get no gradient on either side, so it starts as LoRA's.
    """
    fresh = Lora(rank, rank).initial(weight.shape[0], weight.shape[1], generator)
    up, down = fresh["lora_B"], fresh["lora_A"]
    left, values, right = _randomized_svd(weight, rank + _OVERSAMPLING, iterations, generator)
    kept = int((values[:rank] > _ZERO * values[0]).sum())
    roots = values[:kept].sqrt()
    up[:, :kept] = left[:, :kept] * roots
    down[:kept] = (right[:, :kept] * roots).t()
    return up, down


def residual(weight: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """W - B0 A0 in fp32. Summed in fp64, so that every device rounds and quantizes it alike."""
    return torch.addmm(weight.double(), up.double(), down.double(), alpha=-1).float()


def resembles_principal_part(weight: Tensor, factors: Factors) -> bool:
    """Whether the product is a good part of the weight itself, rather than a change to it.

    The top r components hold at least r / size of a matrix's energy, and lie wholly along it.
    LoRA's update has next to no component along the weight.
    """
    up, down = factors
    weight = weight.float()
    along = (up * (weight @ down.t())).sum()
    energy = _inner(factors, factors)
    share = min(1.0, len(down) / min(weight.shape))
    return bool(along > 0.5 * share * weight.norm() ** 2 and 0.7 * energy < along < 1.4 * energy)


def kept_share(factors: Factors, start: Factors) -> float:
    """How much of the starting point's product lies in this one: 1 before any training."""
    return float(_inner(factors, start) / _inner(start, start))


def _inner(first: Factors, second: Factors) -> Tensor:
    """Of the two products, without forming them."""
    return ((first[0].t() @ second[0]) * (first[1] @ second[1].t())).sum()


def _randomized_svd(
    weight: Tensor, size: int, iterations: int, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Subspace iteration. `torch.svd_lowrank` would draw from the global generator."""
    probe = torch.randn(weight.shape[1], min(size, *weight.shape), generator=generator)
    right = probe.to(weight.device)
    for _ in range(iterations + 1):
        left = torch.linalg.qr(weight @ right).Q
        right, core = torch.linalg.qr(weight.t() @ left)
    # weight is about left @ core^T @ right^T, and core is small enough for the CPU.
    u, values, vh = torch.linalg.svd(core.t().cpu())
    return (left @ u.to(left)).cpu(), values, (right @ vh.t().to(right)).cpu()
