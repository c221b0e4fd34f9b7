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
from unittest import mock

import pytest
import torch

from rwkv_peft.ops import kernels
from rwkv_peft.ops.adamw import AdamBuffers, AdamRates, adamw_
from rwkv_peft.ops.dropout import Dropout
from rwkv_peft.ops.gates import sigmoid_blend, squared_relu
from rwkv_peft.ops.head_loss import head_loss
from rwkv_peft.ops.linear import LowRank, adapted_linear
from rwkv_peft.ops.matrix import Matrix
from rwkv_peft.ops.norms import Affine, gated_head_norm, standardise
from rwkv_peft.ops.quantized import WeightFormat
from rwkv_peft.ops.token_mix import Shifted, dynamic_token_mix
from rwkv_peft.ops.wkv4 import wkv4
from rwkv_peft.ops.wkv6 import wkv6
from rwkv_peft.ops.wkv7 import Wkv7Parameters, wkv7

# The most shared memory that one block may ask for, in KiB: A100, RTX 30, RTX 40, H100, RTX 50.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
# Bytes a thread, where the launches are only those of released models. Spills cost the most time.
MOST_SPILLED = {80: 400, 89: 400}
# The kernels that only some cards use, and those cards.
WITH_FP8 = (89, 90, 120)
USED_ON = {"fp8_rows_kernel": WITH_FP8, "transpose_kernel": WITH_FP8, "matmul_kernel": (90,)}


def leaf(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def backward(*outputs):
    torch.autograd.backward(outputs, [torch.empty_like(y) for y in outputs])


def launch_wkv4():
    k, v = leaf(2, 100, 2048), leaf(2, 100, 2048)
    backward(wkv4(k, v, leaf(2048), leaf(2048), backend="triton")[0])


def launch_wkv6():
    # All cards but Hopper get the same tiles, so other head sizes need only the smallest of them.
    others = {(8, 6): [128], (9, 0): [32, 128]}.get(torch.cuda.get_device_capability(), [])
    for size in [64, *others]:
        activations = (leaf(8, 100, 32, size) for _ in "rkvw")
        backward(wkv6(*activations, leaf(32, size), leaf(32, size), backend="triton")[0])


def launch_wkv7():
    hopper = torch.cuda.get_device_capability() == (9, 0)
    # (head size, chunks side by side, dtype of trained parameters or None if they are frozen)
    cases = [(64, True, None)]
    if hopper or torch.cuda.get_device_capability() == (8, 6):
        cases += [(64, False, torch.float32), (128, False, None)]
    for size, split, trained in cases:
        activations = (leaf(8, 100, 32, size) for _ in "rwkva")
        p = [
            leaf(32, size, dtype=trained) if trained else leaf(32, size).detach() for _ in range(5)
        ]
        with mock.patch.multiple(
            "rwkv_peft.ops.kernels.wkv7",
            _splits_documents=mock.Mock(return_value=split),
        ):
            backward(*wkv7(*activations, Wkv7Parameters(*p), backend="triton")[:2])


def launch_adamw():
    flat, working = leaf(2**20, dtype=torch.float32), leaf(2**20)
    adamw_(AdamBuffers(*[flat] * 4, working), AdamRates(1e-4, 0, 0.9, 0.99, 1e-8), flat, "triton")


def launch_host_rows():
    from rwkv_peft.ops.kernels import host_rows

    table, working = leaf(4096, 2560, dtype=torch.float32), leaf(4096, 2560)
    host_rows.launch_fetch_rows(working, table[:, 0] > 0, working)
    host_rows.launch_add_rows(table, table, table)
    rates = AdamRates(1e-4, 0, 0.9, 0.99, 1e-8)
    host_rows.launch_adamw_rows(AdamBuffers(*[table] * 4, working), table, rates, table)


def launch_dequantize():
    for name in ["nf4", "int8", *["fp8"] * (torch.cuda.get_device_capability() >= (8, 9))]:
        weight_format, shape = WeightFormat(name, fused=True), (2048, 7168)
        weight = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        weight_format.dequantize(*weight_format.empty(weight), shape, torch.bfloat16)


def launch_mixes():
    # Rank 128 would not fit, so it must be left to torch.
    for rank in [32, 128, *[64] * (torch.cuda.get_device_capability() in [(8, 6), (9, 0)])]:
        vectors = [leaf(2048, dtype=torch.float32) for _ in range(8)]
        x, standardised = standardise(leaf(8, 128, 2048), leaf(8, 128, 2048), fused=True)
        first = torch.empty(8, 128, dtype=torch.bool, device="meta")
        shifted = Shifted(standardised, Affine(*vectors[:2]), first)
        low_rank = leaf(2048, 5 * rank), leaf(5, rank, 2048)
        backward(x, *dynamic_token_mix(shifted, vectors[2], vectors[3:], *low_rank, fused=True))


def launch_gates_and_loss():
    x, affine = leaf(8, 128, 2048), Affine(leaf(2048), leaf(2048))
    x = gated_head_norm(x.view(8, 128, 32, 64), affine, x, fused=True)
    x = squared_relu(sigmoid_blend(x, x, x, affine.bias, fused=True)[0], fused=True)
    targets = torch.empty(8, 128, dtype=torch.int64, device="meta")
    head_loss(x, leaf(65536, 2048), targets, 1.0, fused=True).loss.backward()


def feed_forward(x, rank, dropout):
    for flag in ("activate", "activated"):
        sides = [(2048, 2048), (rank, 2048), (2048, rank)]
        weight, *factors = (leaf(*dims, dtype=x.dtype) for dims in sides)
        layer = (Matrix(weight.detach()), LowRank(*factors) if rank else None, dropout)
        x = adapted_linear(x, *layer, **{flag: True}, fused=True)
    return x


def launch_adapted_linear():
    cases = [(64, torch.bfloat16), (8, torch.bfloat16)]
    if torch.cuda.get_device_capability() in [(8, 6), (9, 0)]:
        cases += [(128, torch.bfloat16), (256, torch.bfloat16)]
    if torch.cuda.get_device_capability() == (8, 6):
        cases += [(64, torch.float32), (128, torch.float32)]
    dropout = Dropout(0.01, torch.empty(1, dtype=torch.int32, device="meta"), 0)
    for rank, dtype in cases:
        backward(feed_forward(leaf(8, 1024, 2048, dtype=dtype), rank, dropout))
    if torch.cuda.get_device_capability() == (9, 0):
        # The last are too few rows for our own product.
        for rows, rank in [(8192, 0), (128, 8), (128, 64), (128, 256)]:
            backward(feed_forward(leaf(1, rows, 2048), rank, dropout if rank else None))


def launch_fp8():
    from rwkv_peft.ops.kernels.fp8 import fp8_product

    if torch.cuda.get_device_capability() >= (8, 9):
        packed = WeightFormat("fp8", fused=True).empty(torch.empty(7168, 2048, device="meta"))
        fp8_product(leaf(1024, 7168).detach(), *packed, backward=True)


LAUNCHES = [
    launch_mixes,
    launch_gates_and_loss,
    launch_adapted_linear,
    launch_fp8,
    launch_dequantize,
    launch_adamw,
    launch_host_rows,
    launch_wkv4,
    launch_wkv6,
    launch_wkv7,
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
        # Line numbers would add a tenth to the time.
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    compiled = json.loads(result.stdout.splitlines()[-1])
    for name, shared_memory, spilled, miscompiled in compiled:
        assert shared_memory <= SHARED_MEMORY[capability] * 1024, name
        assert spilled <= MOST_SPILLED.get(capability, spilled), name
        assert miscompiled == [], name
    missing = kernels_in_source() - {name for name, *_ in compiled}
    unused = {name for name, cards in USED_ON.items() if capability not in cards}
    assert missing == unused, "add them to LAUNCHES"


def test_a_lost_descriptor_is_noticed():
    pytest.importorskip("triton")
    from tests.ops.ahead_of_time import broken_descriptors

    def scan(*lines):
        sass = "\n".join(f"--:-:-:-:1\t{line};" for line in lines)
        return broken_descriptors(SimpleNamespace(asm={"ptx": "wgmma", "sass": sass}))

    low, high = "UIADD3 UR8, UP0, UR60, 0x40, URZ", "UIADD3.X UR9, UR60, -0x20, URZ, UP0, !UPT"
    assert len(scan(low, high)) == 1
    assert scan(low, "UMOV UR60, URZ", high) == []
