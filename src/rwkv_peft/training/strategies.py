"""Start the ranks through Lightning Fabric, and set up each one's device."""

import logging
import os
import sys
import threading
import time
from dataclasses import dataclass

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.fabric.strategies.strategy import Strategy
from torch import Tensor

from rwkv_peft.training.hardware import Hardware, external_layout
from rwkv_peft.training.memory import usable_memory


@dataclass(frozen=True)
class Placement:
    """This process among the ranks of a run."""

    fabric: Fabric
    hardware: Hardware

    @property
    def device(self) -> torch.device:
        # DeepSpeed numbers CPU ranks' devices, which tensors do not.
        return self.fabric.device if self.hardware.device_type == "cuda" else torch.device("cpu")

    @property
    def rank(self) -> int:
        return self.fabric.global_rank

    @property
    def world_size(self) -> int:
        return self.fabric.world_size

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
        if self.world_size > 1:
            torch.distributed.all_reduce(tensor)
        return tensor


def launch(hardware: Hardware) -> Placement:
    """Join the other ranks. Unless torchrun or srun started them, they rerun this command."""
    for name in ("lightning.fabric", "lightning.pytorch"):
        logging.getLogger(name).setLevel(logging.WARNING)
    if hardware.device_type == "cuda":
        _use_expandable_segments()
        torch.set_float32_matmul_precision("high" if hardware.precision == "tf32" else "highest")
    environment = _environment(hardware)
    # Fabric keeps its default precision, which casts nothing: the model chooses its dtypes.
    fabric = Fabric(
        accelerator=hardware.device_type,
        devices=hardware.devices,
        num_nodes=hardware.num_nodes,
        strategy=_strategy(hardware),
        plugins=[environment],
    )
    if hardware.devices > 1 and external_layout() is None and environment.local_rank() > 0:
        threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    fabric.launch()
    if hardware.device_type == "cuda" and hardware.settings.gpu_memory is not None:
        total = torch.cuda.get_device_properties(fabric.device).total_memory
        allowed = usable_memory(hardware.settings.gpu_memory * 2**30)
        torch.cuda.set_per_process_memory_fraction(min(allowed / total, 1.0), fabric.device)
    return Placement(fabric, hardware)


def _environment(hardware: Hardware) -> ClusterEnvironment:
    """Named here, because Lightning's own search starts MPI wherever mpi4py is installed."""
    external = external_layout()
    if external is None or hardware.strategy == "single":
        return LightningEnvironment()
    return TorchElasticEnvironment() if external[0] == "torchrun" else SLURMEnvironment()


def _strategy(hardware: Hardware) -> Strategy | str:
    if hardware.zero_stage:
        from rwkv_peft.training.zero import zero_strategy

        return zero_strategy(hardware)
    return "ddp" if hardware.strategy == "ddp" else "auto"


def _use_expandable_segments() -> None:
    """Fixed segments of 20 MB waste a fifth on 8 MB weights, and fit one batch shape only."""
    configured = any(
        name in os.environ for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
    )
    if sys.platform == "linux" and not configured:
        torch.cuda.init()
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def _exit_with_parent(parent: int) -> None:
    """Lightning's rank 0 watches its children. Without this, they would wait for a dead rank 0."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
