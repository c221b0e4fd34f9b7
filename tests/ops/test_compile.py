"""Every Triton kernel compiles for the cards that users have, and fits their shared memory.

To cover another operator, add a function to LAUNCHES that calls it, forward and backward, on meta
tensors of a real model's sizes. Kernels are compiled and not run.
"""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rwkv_peft.ops import kernels
from rwkv_peft.ops.adamw import AdamBuffers, AdamRates, adamw_
from rwkv_peft.ops.quantized import WeightFormat
from rwkv_peft.ops.wkv4 import wkv4
from rwkv_peft.ops.wkv6 import wkv6

# The most shared memory that one block may ask for, in KiB: A100, RTX 30, RTX 40, H100.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227}


def leaf(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def backward(*outputs):
    torch.autograd.backward(outputs, [torch.empty_like(y) for y in outputs])


def launch_wkv4():
    k, v = leaf(2, 100, 2048), leaf(2, 100, 2048)
    backward(wkv4(k, v, leaf(2048), leaf(2048), backend="triton")[0])


def launch_wkv6():
    cases = [(64, torch.bfloat16)]
    # The tiles are the same on all cards but Hopper, so the rarer cases need only the smallest.
    if torch.cuda.get_device_capability() in [(8, 6), (9, 0)]:
        cases += [(32, torch.bfloat16), (128, torch.bfloat16)]
    if torch.cuda.get_device_capability() == (8, 6):
        cases += [(128, torch.float32)]
    for size, dtype in cases:
        activations = (leaf(8, 100, 32, size, dtype=dtype) for _ in "rkvw")
        backward(wkv6(*activations, leaf(32, size), leaf(32, size), backend="triton")[0])


def launch_adamw():
    flat, working = leaf(2**20, dtype=torch.float32), leaf(2**20)
    adamw_(AdamBuffers(*[flat] * 4, working), AdamRates(1e-4, 0, 0.9, 0.99, 1e-8), flat, "triton")


def launch_dequantize():
    for name in ["nf4", "int8", *["fp8"] * (torch.cuda.get_device_capability() >= (8, 9))]:
        weight_format, shape = WeightFormat(name, fused=True), (2048, 7168)
        weight_format.dequantize(*weight_format.empty(shape, "meta"), shape, torch.bfloat16)


LAUNCHES = [
    launch_dequantize,
    launch_adamw,
    launch_wkv4,
    launch_wkv6,
]


def kernels_in_source():
    """Functions named *_kernel. Their helpers are compiled into them."""
    return {
        node.name
        for path in Path(kernels.__file__).parent.rglob("*.py")
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.FunctionDef) and node.name.endswith("_kernel")
    }


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits(capability):
    pytest.importorskip("triton")
    launches = [f"tests.ops.test_compile:{launch.__name__}" for launch in LAUNCHES]
    result = subprocess.run(
        [sys.executable, "-m", "tests.ops.ahead_of_time", str(capability), *launches],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    compiled = json.loads(result.stdout.splitlines()[-1])
    for name, shared_memory, miscompiled in compiled:
        assert shared_memory <= SHARED_MEMORY[capability] * 1024, name
        assert miscompiled == [], name
    assert kernels_in_source() - {name for name, *_ in compiled} == set(), "add them to LAUNCHES"


def test_a_lost_descriptor_is_noticed():
    pytest.importorskip("triton")
    from tests.ops.ahead_of_time import broken_descriptors

    def scan(*lines):
        sass = "\n".join(f"--:-:-:-:1\t{line};" for line in lines)
        return broken_descriptors(SimpleNamespace(asm={"ptx": "wgmma", "sass": sass}))

    low, high = "UIADD3 UR8, UP0, UR60, 0x40, URZ", "UIADD3.X UR9, UR60, -0x20, URZ, UP0, !UPT"
    assert len(scan(low, high)) == 1
    assert scan(low, "UMOV UR60, URZ", high) == []
