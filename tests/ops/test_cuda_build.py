import multiprocessing
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from rwkv_peft.errors import UserError
from rwkv_peft.ops import backend, cuda_build
from rwkv_peft.ops.backend import choose_backend, fuses
from rwkv_peft.ops.cuda_build import Kernels, load_library

CARD = torch.device("cuda")
KERNELS = Kernels(7, torch.bfloat16, 64)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(
    ("kernels", "card"),
    [
        (Kernels(4, torch.float16, 1), 75),
        (Kernels(5, torch.float32, 10), 89),
        (Kernels(6, torch.bfloat16, 64), 86),
        (Kernels(7, torch.float16, 128), 75),
    ],
)
def test_the_sources_compile_without_warnings(kernels, card, tmp_path):
    """Shared memory is static, so this also holds it to the 48 KiB that every card has."""
    compiler = ["nvcc", "-c", f"-gencode=arch=compute_{card},code=sm_{card}", *kernels.flags()]
    result = subprocess.run(
        [*compiler, kernels.source, "-o", tmp_path / "wkv.o"], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


class Machine:
    """An RTX 20 card with a toolkit whose builds are only counted."""

    def __init__(self, patch, folder):
        self.patch, self.folder = patch, folder
        self.nvcc, self.log = folder / "toolkit/bin/nvcc", folder / "builds"
        self.nvcc.parent.mkdir(parents=True)
        self.log.touch()
        self.install("13.0")
        patch.setenv("TORCH_EXTENSIONS_DIR", str(folder / "cache"))
        patch.setattr(torch.version, "cuda", "13.0")
        patch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
        patch.setattr(cpp_extension, "CUDA_HOME", str(folder / "toolkit"))
        patch.setattr(cpp_extension, "load", self.build)

    def install(self, release):
        self.nvcc.write_text(f"#!/bin/sh\necho Cuda compilation tools, release {release}, V1\n")
        self.nvcc.chmod(0o755)
        load_library.cache_clear()

    def build(self, name, sources, build_directory, **options):
        with self.log.open("a") as log:
            log.write("+")
        time.sleep(0.1)
        built = Path(build_directory, "built.so")
        built.touch()
        return built

    @property
    def builds(self):
        return len(self.log.read_text())


@pytest.fixture
def machine(monkeypatch, tmp_path):
    if os.name != "posix":
        pytest.skip("the stand-in for nvcc is a shell script")
    monkeypatch.setattr(cuda_build.ctypes, "CDLL", Path)
    yield Machine(monkeypatch, tmp_path)
    load_library.cache_clear()


def start_rank():
    rank = multiprocessing.get_context("fork").Process(target=load_library, args=(KERNELS, (7, 5)))
    rank.start()
    return rank


def test_a_build_is_kept_until_the_card_toolkit_or_sources_change(machine):
    load_library(KERNELS, (7, 5))
    machine.install("13.0")
    load_library(KERNELS, (7, 5))
    assert machine.builds == 1
    load_library(KERNELS, (8, 6))
    machine.install("13.1")
    load_library(KERNELS, (8, 6))
    sources = shutil.copytree(KERNELS.source.parent, machine.folder / "package/cuda")
    (sources / "job.cuh").write_text("changed")
    machine.patch.setattr(cuda_build, "_PACKAGE", sources.parent)
    machine.install("13.1")
    load_library(KERNELS, (8, 6))
    assert machine.builds == 4


def test_ranks_that_start_together_build_once(machine):
    ranks = [start_rank() for _ in range(3)]
    for rank in ranks:
        rank.join()
    assert ([rank.exitcode for rank in ranks], machine.builds) == ([0, 0, 0], 1)


def test_a_killed_build_holds_up_no_later_one(machine):
    def die(name, sources, build_directory, **options):
        Path(build_directory, "lock").touch()
        os._exit(9)

    machine.patch.setattr(cpp_extension, "load", die)
    start_rank().join()
    assert list(machine.folder.glob("cache/*/*/build*/lock"))
    machine.patch.setattr(cpp_extension, "load", machine.build)
    assert load_library(KERNELS, (7, 5)).exists()
    assert not list(machine.folder.glob("cache/*/*/build*"))


def no_nvcc(machine):
    machine.nvcc.unlink()


def old_toolkit(machine):
    machine.install("11.8")


def no_ninja(machine):
    machine.patch.setenv("PATH", str(machine.folder))
    machine.patch.setattr(cuda_build.sysconfig, "get_path", lambda *_: str(machine.folder))


def new_compiler(machine):
    def fail(*_, **__):
        raise RuntimeError(
            "Error building extension: [1/2] nvcc -c wkv7.cu\nFAILED: wkv7.cuda.o\n"
            "host_config.h:143:2: error: #error -- unsupported GNU version!\nninja: build stopped"
        )

    machine.patch.setattr(cpp_extension, "load", fail)


def no_cache(machine):
    (machine.folder / "cache").touch()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (no_nvcc, "no nvcc"),
        (old_toolkit, "release 11.8, and torch was built for CUDA 13.0"),
        (no_ninja, "pip install ninja"),
        (new_compiler, "unsupported GNU version"),
        (no_cache, "TORCH_EXTENSIONS_DIR"),
    ],
)
def test_a_machine_that_cannot_build_is_told_why(machine, caplog, fault, cause):
    fault(machine)
    with pytest.raises(UserError, match=f"{cause}.*--op triton"):
        choose_backend("cuda", CARD, torch.float16, 7, 64)
    assert choose_backend("auto", CARD, torch.float16, 7, 64) == "torch"
    assert cause in caplog.text


def test_auto_takes_cuda_where_triton_does_not_serve(machine, caplog):
    caplog.set_level("INFO")
    assert choose_backend("auto", CARD, torch.float16, 4, 768) == "cuda"
    assert "Using the CUDA kernels" in caplog.text
    assert choose_backend("auto", CARD, torch.float16, 6, 256) == "torch"
    assert "go up to 128" in caplog.text


@pytest.mark.parametrize(("capability", "fused"), [((7, 5), False), ((8, 6), True)])
def test_the_rest_of_the_model_stays_on_triton_where_that_works(monkeypatch, capability, fused):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(backend, "find_spec", lambda name: name)
    monkeypatch.setattr(backend, "_launcher_obstacle", lambda: None)
    monkeypatch.setattr(backend, "_triton_starts", backend._triton_starts.__wrapped__)
    assert fuses("cuda") == fused
