"""Compiles kernels for a card that is not there. Needs a process without Triton's interpreter.

    python -m tests.ops.ahead_of_time 86 tests.ops.test_compile:wkv6_bf16

prints, as JSON, the shared memory of every kernel that the named functions launch.
"""

import json
import pkgutil
import sys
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
    ):
        yield compiled


if __name__ == "__main__":
    with compiling_for(int(sys.argv[1])) as kernels:
        for name in sys.argv[2:]:
            pkgutil.resolve_name(name)()
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in kernels]))
