"""The implementations that an operator can run on, and the choice between them."""

import logging
import os
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch

from rwkv_peft.errors import UserError
from rwkv_peft.ops.cuda_build import MAX_HEAD_SIZE, BuildError, Kernels, load_library

Backend = Literal["torch", "triton", "cuda"]

_log = logging.getLogger(__name__)

_KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# By major version. Version 4 has no heads.
TRITON_HEAD_SIZES = {5: (16, 32, 64, 128), 6: (16, 32, 64, 128), 7: (16, 32, 64, 128)}


@dataclass(frozen=True)
class _Job:
    device: torch.device
    dtype: torch.dtype
    version: int
    head_size: int


def choose_backend(
    requested: str, device: torch.device, dtype: torch.dtype, version: int | str, head_size: int
) -> Backend:
    """Resolve `--op`. "auto" takes the fastest backend that works, and logs what it passed over."""
    if requested == "torch" or (requested == "auto" and device.type != "cuda"):
        return "torch"
    job = _Job(device, dtype, int(float(version)), head_size)
    for backend, find_obstacle in _OBSTACLES.items():
        if requested not in (backend, "auto"):
            continue
        obstacle = find_obstacle(job)
        if obstacle is None:
            # Without this, Triton 3.9 warns that it will stop fusing multiplies and adds.
            os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
            if requested == "auto" and backend == "cuda":
                _log.info("Using the CUDA kernels.")
            return backend
        if requested == backend:
            hint = "; --op triton needs no CUDA toolkit" if backend == "cuda" else ""
            raise UserError(
                f"--op {backend} cannot run: {obstacle}. --op auto picks one that can{hint}."
            )
        _log.warning("Not using the %s kernels: %s.", backend, obstacle)
    if requested != "auto":
        raise UserError(
            f"There is no --op {requested}. Use auto, {', '.join(_OBSTACLES)} or torch."
        )
    _log.warning("Using the torch backend, which is several times slower.")
    return "torch"


def imagine_backend(requested: str, version: int, head_size: int) -> Backend:
    """For planning without a card: that of a recent one, with no CUDA toolkit."""
    obstacle = _head_size_obstacle(version, head_size)
    if obstacle and requested == "triton":
        raise UserError(f"--op triton cannot run: {obstacle}. --op auto picks one that can.")
    backend: Backend = (
        "torch" if obstacle or requested == "torch" or not find_spec("triton") else "triton"
    )
    if requested == "cuda":
        _log.info(
            "--op cuda cannot be checked without a card, so this plan is for --op %s.", backend
        )
    return backend


def fuses(backend: Backend) -> bool:
    """Whether the work around the recurrence runs on Triton kernels."""
    return backend == "triton" or (backend == "cuda" and _triton_starts())


@cache
def _triton_starts() -> bool:
    return torch.cuda.is_available() and _machine_obstacle(torch.device("cuda")) is None


def _triton_obstacle(job: _Job) -> str | None:
    if job.device.type != "cuda":
        return "Triton needs an NVIDIA GPU, and this run is on the CPU"
    if job.dtype not in _KERNEL_DTYPES:
        return f"the kernels do not compute in {job.dtype}"
    return _head_size_obstacle(job.version, job.head_size) or _machine_obstacle(job.device)


def _head_size_obstacle(version: int, head_size: int) -> str | None:
    sizes = TRITON_HEAD_SIZES.get(version)
    if sizes and head_size not in sizes:
        return f"the model's head size is {head_size}, and the kernels cover {sizes}"
    return None


def _machine_obstacle(device: torch.device) -> str | None:
    """Why no Triton kernel can run on that card."""
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"the card is sm_{major}{minor}, and the kernels need sm_80 (RTX 30, A100) or later"
    if find_spec("triton") is None:
        return "Triton is not installed (pip install triton, or triton-windows on Windows)"
    return _launcher_obstacle()


def _launcher_obstacle() -> str | None:
    """Triton builds a small C launcher for each kernel. Its Windows build brings the tools."""
    if os.name == "nt":
        return None
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler (apt install gcc, or set CC)"
    # Debian's default scheme points into /usr/local, where Triton does not look either.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not Path(sysconfig.get_path("include", scheme), "Python.h").exists():
        return "Triton needs Python's headers (apt install python3-dev)"
    return None


def _cuda_obstacle(job: _Job) -> str | None:
    """Builds the kernels, so that a toolkit that fails does so before anything is loaded."""
    if job.device.type != "cuda":
        return "the CUDA kernels need an NVIDIA GPU, and this run is on the CPU"
    if job.dtype not in _KERNEL_DTYPES:
        return f"the kernels do not compute in {job.dtype}"
    kernels = Kernels(job.version, job.dtype, 1 if job.version == 4 else job.head_size)
    if kernels.head_size > MAX_HEAD_SIZE:
        return f"the model's head size is {job.head_size}, and the kernels go up to {MAX_HEAD_SIZE}"
    try:
        load_library(kernels, torch.cuda.get_device_capability(job.device))
    except BuildError as error:
        return str(error)
    return None


# Why each backend cannot serve a job, or None. Fastest first.
_OBSTACLES: dict[Backend, Callable[[_Job], str | None]] = {
    "triton": _triton_obstacle,
    "cuda": _cuda_obstacle,
}
