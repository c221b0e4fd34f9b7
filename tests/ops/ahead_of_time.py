"""Compiles kernels for a card that is not there. Needs a process without Triton's interpreter.

    python -m tests.ops.ahead_of_time 86 tests.ops.test_compile:launch_wkv6

prints, as JSON, the name, shared memory, spilled bytes and miscompiled instructions of every kernel
that the named functions launch.
"""

import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget


@contextmanager
def compiling_for(capability):
    """Launches compile, specialised as on the card, and do not run. Yields the compiled kernels."""
    compiled = []
    run = triton.JITFunction.run

    def compile_only(kernel, *args, **options):
        compiled.append(run(kernel, *args, **(options | {"warmup": True})))

    card = SimpleNamespace(multi_processor_count=132)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
        )
    )
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch("torch.cuda.get_device_capability", return_value=divmod(capability, 10)),
        mock.patch("torch.cuda.get_device_properties", return_value=card),
    ):
        yield compiled


def spilled_bytes(kernel):
    """Of each thread's registers."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def broken_descriptors(kernel):
    """Instructions where ptxas 12.8 lost the base of a Hopper product's shared-memory operand.

    It then adds the same stale register into both halves of the 64-bit descriptor, and the product
    silently reads other memory. Changing the tile shapes or the order of products avoids it.
    """
    if "wgmma" not in kernel.asm["ptx"]:
        return []
    broken, low_halves = [], {}
    for line in kernel.asm["sass"].splitlines():
        high = re.search(r"UIADD3\.X UR\d+, (UR\d+), -?0x\w+, URZ, (UP\d)", line)
        if high and low_halves.get(high[2]) == high[1]:
            broken.append(line)
        if low := re.search(r"UIADD3 UR\d+, (UP\d), (UR\d+),", line):
            low_halves[low[1]] = low[2]
        if written := re.search(r"\s[A-Z][\w.]+ (UR\d+),", line):
            low_halves = {carry: base for carry, base in low_halves.items() if base != written[1]}
    return broken


if __name__ == "__main__":
    with compiling_for(int(sys.argv[1])) as kernels:
        for name in sys.argv[2:]:
            pkgutil.resolve_name(name)()
    distinct = {kernel.hash: kernel for kernel in kernels}.values()
    facts = [(k.name, k.metadata.shared, spilled_bytes(k), broken_descriptors(k)) for k in distinct]
    print(json.dumps(facts))
