"""`rwkv-peft doctor`: the libraries, the card, and which backends really run."""

import argparse
import platform
import shutil
import typing
from importlib import metadata
from typing import TYPE_CHECKING

from rwkv_peft.errors import UserError
from rwkv_peft.terminal import printable

if TYPE_CHECKING:
    from rwkv_peft.ops.backend import Backend

# library: what cannot be done without it
_LIBRARIES = {
    "rwkv-peft": "",
    "torch": "",
    "lightning": "",
    "triton": "the Triton kernels",
    "bitsandbytes": "--optimizer adamw8bit",
    "deepspeed": "the DeepSpeed strategies",
    "ninja": "--op cuda",
    "pyarrow": "Parquet data",
    "wandb": "--wandb",
    "tensorboard": "--tensorboard",
}
_VERSIONS = (4, 5, 6, 7)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 2 if a backend starts but crashes or gives wrong numbers."


def run(args: argparse.Namespace) -> None:
    _row("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for name, purpose in _LIBRARIES.items():
        _row(name, _version(name, purpose))
    print()
    for card in _cards():
        _row("GPU", card)

    from rwkv_peft.ops.backend import Backend

    print("\nBackends, each run forward and backward against an fp64 reference:")
    broken = [backend for backend in typing.get_args(Backend) if not _check_backend(backend)]
    if broken:
        raise UserError(
            f"The {' and '.join(broken)} backend does not work here. Reinstall torch and triton "
            "together, or train with another --op."
        )


def _row(name: str, text: str) -> None:
    print(f"  {name:<14}{printable(text)}", flush=True)


def _version(name: str, purpose: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return f"not installed; for {purpose}: pip install {name}" if purpose else "not installed"


def _cards() -> list[str]:
    import torch

    if not torch.cuda.is_available():
        if not shutil.which("nvidia-smi"):
            cause = "no NVIDIA driver is installed"
        elif torch.version.cuda is None:
            cause = "this torch is built without CUDA; install a CUDA build from pytorch.org"
        else:
            cause = (
                f"torch, built for CUDA {torch.version.cuda}, sees no card; check that nvidia-smi "
                "shows that CUDA version or a later one, and check CUDA_VISIBLE_DEVICES"
            )
        return [f"none: {cause}. Training runs on the CPU."]
    cards = []
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        free, total = torch.cuda.mem_get_info(index)
        cards.append(
            f"{index}: {torch.cuda.get_device_name(index)}, sm_{major}{minor}, "
            f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free, CUDA {torch.version.cuda}"
        )
    return cards


def _check_backend(backend: "Backend") -> bool:
    """Print what the backend does for each version. Being unavailable is not being broken."""
    import torch

    from rwkv_peft.ops import selftest
    from rwkv_peft.ops.backend import choose_backend
    from rwkv_peft.ops.device import DTYPES, choose_device_type, choose_precision

    device = torch.device(choose_device_type("auto"))
    dtype = DTYPES[choose_precision("auto", device.type)]
    outcomes: dict[str, list[int]] = {}
    sound = True
    for version in _VERSIONS:
        try:
            choose_backend(backend, device, dtype, version, selftest.HEAD_SIZE)
            error = selftest.backend_error(backend, version, device, dtype)
            works = error <= selftest.TOLERANCE
            outcome = f"works on {device.type}" if works else f"WRONG, by {error:.1e} relative"
        except UserError as obstacle:
            works, outcome = True, str(obstacle).split(". --op auto")[0]
        except Exception as crash:  # Compilers and drivers raise anything; showing it is the job.
            works, outcome = False, f"FAILED: {type(crash).__name__}: {crash}"
        sound &= works
        outcomes.setdefault(outcome, []).append(version)
    for outcome, versions in outcomes.items():
        _row(backend, f"RWKV-{', '.join(map(str, versions))}: {outcome}")
    return sound
