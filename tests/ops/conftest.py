from importlib.util import find_spec

import pytest


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """Triton's interpreter patches its whole language again at each call of a kernel's helper.

    The launch has done so already, and the repeats took most of these tests' time.
    """
    if find_spec("triton") is None:
        return
    from triton.runtime.interpreter import InterpretedFunction

    patch_and_call = InterpretedFunction.__call__

    def call(function, *args, **options):
        if function.fn.__module__.startswith("rwkv_peft."):
            return function.rewrite()(*args, **options)
        return patch_and_call(function, *args, **options)

    monkeypatch.setattr(InterpretedFunction, "__call__", call)


@pytest.fixture(autouse=True)
def boolean_scalars(monkeypatch):
    """The interpreter spreads a scalar comparison in its operands' type, which 3.9 then refuses."""
    if find_spec("triton") is None:
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    spread = InterpreterBuilder.create_splat

    def create_splat(builder, block_type, scalar):
        return spread(builder, block_type, TensorHandle(scalar.data, block_type.scalar))

    monkeypatch.setattr(InterpreterBuilder, "create_splat", create_splat)
