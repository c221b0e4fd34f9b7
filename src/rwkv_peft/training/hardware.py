"""Turn the hardware flags into one checked choice, before any process starts or weight loads."""

import logging
import os
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from rwkv_peft.config.hardware import HardwareSettings
from rwkv_peft.config.train import TrainSettings
from rwkv_peft.errors import UserError
from rwkv_peft.models.shape import ModelShape
from rwkv_peft.ops.backend import Backend, choose_backend, imagine_backend
from rwkv_peft.ops.device import DTYPES, choose_device_type, choose_precision
from rwkv_peft.training.long_context import check_host_memory

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    """`HardwareSettings` with nothing left to decide. `strategy` is "single" on the direct path."""

    device_type: str
    precision: str
    backend: Backend
    devices: int
    num_nodes: int
    strategy: str
    settings: HardwareSettings

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def world_size(self) -> int:
        return self.devices * self.num_nodes

    @property
    def zero_stage(self) -> int:
        """0 without DeepSpeed."""
        return int(self.strategy.split("_")[2]) if self.strategy.startswith("deepspeed") else 0

    @property
    def offload(self) -> bool:
        return self.strategy.endswith("_offload")

    @property
    def description(self) -> str:
        where = "CPU"
        if self.device_type == "cuda":
            where = torch.cuda.get_device_name() if torch.cuda.is_available() else "GPU"
        if self.world_size > 1:
            where = f"{self.world_size} x {where}"
        strategy = [] if self.strategy == "single" else [self.strategy]
        return ", ".join([where, self.precision, f"{self.backend} operators", *strategy])


def choose_hardware(settings: TrainSettings, shape: ModelShape) -> Hardware:
    """Refuses what cannot run. A dry run without a GPU plans for one, unless it names the CPU."""
    flags = settings.hardware
    imagined = settings.run.dry_run and flags.accelerator != "cpu" and not torch.cuda.is_available()
    device_type = "cuda" if imagined else choose_device_type(flags.accelerator)
    devices, num_nodes = _layout(flags)
    if device_type == "cuda" and not settings.run.dry_run:
        _check_gpu_count(devices)
    precision = choose_precision(flags.precision, device_type)
    if imagined:
        backend = imagine_backend(flags.op, shape.major, shape.head_size)
    else:
        device = torch.device(device_type)
        backend = choose_backend(flags.op, device, DTYPES[precision], shape.major, shape.head_size)
    strategy = _strategy(flags.strategy, devices * num_nodes)
    hardware = Hardware(device_type, precision, backend, devices, num_nodes, strategy, flags)
    if settings.method.peft == "meft":
        _check_meft(hardware, settings)
    if hardware.zero_stage:
        _check_deepspeed(hardware, settings)
    if flags.gpu_memory is not None and device_type == "cpu":
        _log.info("--gpu_memory has no effect on the CPU.")
    if precision == "tf32" and device_type == "cpu":
        _log.info("--precision tf32 is plain fp32 on the CPU.")
    if flags.long_context:
        check_host_memory(shape, settings, devices)
    return hardware


def is_first_rank() -> bool:
    """Whether this process will be rank 0. It can be asked before the ranks have met."""
    if _started_by_torchrun():
        return os.environ["RANK"] == "0"
    if _started_by_srun():
        return os.environ["SLURM_PROCID"] == "0"
    return os.environ.get("NODE_RANK", "0") == os.environ.get("LOCAL_RANK", "0") == "0"


def _started_by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _started_by_srun() -> bool:
    """A batch script has SLURM_NTASKS as well, but only srun's tasks belong to a step."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1


def external_layout() -> tuple[str, int, int] | None:
    """The launcher that started all ranks, with its devices per machine and its machines."""
    if _started_by_torchrun():
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        return "torchrun", devices, int(os.environ["WORLD_SIZE"]) // devices
    if _started_by_srun():
        tasks, nodes = (int(os.environ[f"SLURM_STEP_NUM_{what}"]) for what in ("TASKS", "NODES"))
        if os.environ.get("SLURM_NTASKS_PER_NODE") != f"{tasks / nodes:g}":
            raise UserError(
                f"srun started {tasks} tasks on {nodes} machines, without a fixed number on each. "
                "Give it --ntasks-per-node, one task for each GPU, in place of --ntasks."
            )
        return "srun", tasks // nodes, nodes
    return None


def _layout(flags: HardwareSettings) -> tuple[int, int]:
    external = external_layout()
    if external is None:
        if (flags.num_nodes or 1) > 1:
            _check_rendezvous(flags.num_nodes or 1)
        return flags.devices or 1, flags.num_nodes or 1
    launcher, devices, nodes = external
    for name, given, started in (
        ("devices", flags.devices, devices),
        ("num_nodes", flags.num_nodes, nodes),
    ):
        if given not in (None, started):
            raise UserError(
                f"--{name} is {given}, but {launcher} started {devices} processes on each of "
                f"{nodes} machines. Leave --{name} out, or give {started}."
            )
    return devices, nodes


def _check_rendezvous(num_nodes: int) -> None:
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if not os.getenv(name)]
    if missing:
        raise UserError(
            f"--num_nodes is {num_nodes}, but the machines cannot find each other. Start the "
            f"command with torchrun or srun, or set {', '.join(missing)} on each machine."
        )


def _check_gpu_count(devices: int) -> None:
    visible = torch.cuda.device_count()
    if devices > visible:
        raise UserError(
            f"The run needs {devices} GPUs on this machine, but it sees {visible}. "
            f"Use --devices {visible}, or check CUDA_VISIBLE_DEVICES."
        )


def _strategy(requested: str, world_size: int) -> str:
    if world_size > 1 or requested.endswith("_offload"):
        return "ddp" if requested == "auto" else requested
    if requested != "auto":
        _log.info("--strategy %s has nothing to share on one device: training directly.", requested)
    return "single"


def _check_meft(hardware: Hardware, settings: TrainSettings) -> None:
    if hardware.strategy != "single":
        raise UserError(
            "MEFT trains on one device, with its own offload: neither DDP nor DeepSpeed can share "
            "its tables. Use --devices 1 without --strategy, and --accumulate_grad_batches for a "
            "larger batch."
        )
    if settings.optimizer.optimizer != "adamw":
        raise UserError(
            f"MEFT updates fp32 moments row by row, so --optimizer {settings.optimizer.optimizer} "
            "does not work with it. Leave --optimizer out."
        )


def _check_deepspeed(hardware: Hardware, settings: TrainSettings) -> None:
    name = f"--strategy {hardware.strategy}"
    if settings.method.peft == "lisa":
        raise UserError(
            f"{name} fixes what trains at the start, and LISA changes it. Use --strategy ddp: "
            "LISA holds optimizer state for the drawn layers only."
        )
    if settings.optimizer.optimizer != "adamw":
        raise UserError(
            f"{name} shards fp32 moments, and --optimizer {settings.optimizer.optimizer} has "
            "8-bit ones. Leave out one of the two."
        )
    if hardware.zero_stage == 3 and settings.method.quant == "fp8":
        raise UserError(f"{name} cannot shard fp8 weights. Use --quant int8, which is as small.")
    if not settings.run.dry_run and find_spec("deepspeed") is None:
        raise UserError(f"{name} needs DeepSpeed. Run: pip install deepspeed")
