"""Builds the kernels in cuda/ on first use, and keeps them in torch's cache of extensions."""

import ctypes
import hashlib
import logging
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

# Tokens between two checkpoints of the state in the backward pass.
CHUNK = 16
MAX_HEAD_SIZE = 128

_log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[1]


class BuildError(Exception):
    """The kernels cannot be built. The message is a clause that gives the cause."""


@dataclass(frozen=True)
class Kernels:
    """One library: a recurrence for one dtype and head size. Version 4 has heads of size 1."""

    version: int
    dtype: torch.dtype
    head_size: int

    @property
    def padded_size(self) -> int:
        return max(32, 1 << (self.head_size - 1).bit_length())

    @property
    def source(self) -> Path:
        return _source_folder() / f"wkv{6 if self.version == 5 else self.version}.cu"

    def flags(self) -> list[str]:
        return [
            "-std=c++17",
            f"-DVERSION={self.version}",
            f"-D{str(self.dtype).removeprefix('torch.').upper()}",
            f"-DHEAD_SIZE={self.head_size}",
            f"-DPADDED_SIZE={self.padded_size}",
            f"-DCHUNK={CHUNK}",
        ]


def _source_folder() -> Path:
    installed = _PACKAGE / "cuda"
    return installed if installed.is_dir() else _PACKAGE.parents[1] / "cuda"


@cache
def load_library(kernels: Kernels, capability: tuple[int, int]) -> ctypes.CDLL:
    """The kernels for a card of that compute capability. Raises BuildError."""
    from torch.utils import cpp_extension

    target = "{}{}".format(*capability)
    flags = [
        *kernels.flags(),
        "-O3",
        "--ftz=true",
        f"-gencode=arch=compute_{target},code=sm_{target}",
    ]
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()
    try:
        key = _fingerprint([*flags, _nvcc_version(cpp_extension.CUDA_HOME), torch.__version__])
        folder = Path(root, "rwkv_peft", f"wkv{kernels.version}_{key}")
        library = folder / f"wkv{cpp_extension.LIB_EXT}"
        if not library.exists():
            _build_once(kernels.source, flags, library)
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise BuildError(
            f"{error} (the kernels are kept in {root}; TORCH_EXTENSIONS_DIR moves them)"
        ) from error


def _nvcc_version(toolkit: str | None) -> str:
    nvcc = toolkit and shutil.which("nvcc", path=Path(toolkit, "bin"))
    if not nvcc:
        raise BuildError(
            f"there is no nvcc (install the CUDA toolkit {torch.version.cuda}, or set CUDA_HOME)"
        )
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (\d+)\.\d+", banner)
    if release is None:
        raise BuildError(f"{nvcc} does not give its version (reinstall the CUDA toolkit)")
    # The library shares torch's CUDA runtime.
    if release[1] != str(torch.version.cuda).partition(".")[0]:
        raise BuildError(
            f"{nvcc} is {release[0]}, and torch was built for CUDA {torch.version.cuda} "
            "(set CUDA_HOME to a toolkit of torch's major version)"
        )
    return banner


def _fingerprint(toolchain: list[str]) -> str:
    digest = hashlib.sha256("\0".join(toolchain).encode())
    for source in sorted(_source_folder().glob("*.cu*")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _build_once(source: Path, flags: list[str], library: Path) -> None:
    """Other ranks wait for the first. The library appears whole or not at all.

    The system releases our lock when its holder dies. Torch's own lock is a file that a killed
    build leaves behind, to be waited on forever, so each build gets a new folder.
    """
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_name("lock")):
        if library.exists():
            return
        for interrupted in library.parent.glob("build*"):
            shutil.rmtree(interrupted, ignore_errors=True)
        _log.info("Building the CUDA kernels. This takes a few seconds, once.")
        with tempfile.TemporaryDirectory(
            prefix="build", dir=library.parent, ignore_cleanup_errors=True
        ) as scratch:
            built = _compile(library.parent.name, source, flags, scratch)
            with built.open("rb+") as file:
                os.fsync(file.fileno())
            built.replace(library)


def _compile(name: str, source: Path, flags: list[str], folder: str) -> Path:
    from torch.utils import cpp_extension

    with _our_scripts_on_path():
        if not shutil.which("ninja"):
            raise BuildError("there is no ninja (pip install ninja)")
        try:
            built = cpp_extension.load(
                name,
                [str(source)],
                extra_cuda_cflags=flags,
                build_directory=folder,
                is_python_module=False,
            )
        except (RuntimeError, subprocess.SubprocessError) as error:
            raise BuildError(f"the build failed: {_first_error(str(error))}") from error
    return Path(built)


def _first_error(output: str) -> str:
    """The compiler's complaint, out of ninja's transcript."""
    lines = output.strip().splitlines()
    complaint = re.compile(r"\berror( \w+)?:|\bfatal\b|not found|cannot find|No such file")
    return next(filter(complaint.search, lines), lines[-1]).strip()


@contextmanager
def _our_scripts_on_path() -> Iterator[None]:
    """Torch calls ninja by name, and pip's is not on PATH unless the environment is activated."""
    before = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = os.pathsep.join((before, sysconfig.get_path("scripts")))
    try:
        yield
    finally:
        os.environ["PATH"] = before
