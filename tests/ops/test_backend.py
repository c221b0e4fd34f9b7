from types import SimpleNamespace

import pytest
import torch

from rwkv_peft.errors import UserError
from rwkv_peft.ops import backend
from rwkv_peft.ops.backend import choose_backend

CPU, CARD = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """An RTX 30 card with Triton, a C compiler and Python's headers."""
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr(backend, "find_spec", lambda name: name)
    # Not in the module itself, which torch may be about to use.
    paths = SimpleNamespace(get_default_scheme=str, get_path=lambda *names: str(tmp_path))
    monkeypatch.setattr(backend, "sysconfig", paths)
    monkeypatch.setenv("CC", "cc")
    return monkeypatch


def old_card(machine, headers):
    machine.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))


def no_triton(machine, headers):
    machine.setattr(backend, "find_spec", lambda name: None)


def no_compiler(machine, headers):
    machine.delenv("CC")
    machine.setenv("PATH", str(headers))


def no_headers(machine, headers):
    (headers / "Python.h").unlink()


def test_the_cpu_uses_torch_without_a_word(caplog):
    assert choose_backend("auto", CPU, torch.float32, 6, 64) == "torch"
    assert caplog.text == ""


@pytest.mark.parametrize(("version", "head_size"), [(4, 768), ("5.2", 64), (6, 128), ("7", 64)])
def test_a_card_uses_triton_unless_told_otherwise(machine, version, head_size):
    assert choose_backend("auto", CARD, torch.bfloat16, version, head_size) == "triton"
    assert choose_backend("torch", CARD, torch.bfloat16, version, head_size) == "torch"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (old_card, "sm_75"),
        (no_triton, "pip install"),
        (no_compiler, "gcc"),
        (no_headers, "python3-dev"),
    ],
)
def test_a_machine_that_cannot_run_triton_is_told_why(machine, tmp_path, caplog, fault, cause):
    fault(machine, tmp_path)
    assert choose_backend("auto", CARD, torch.float16, 6, 64) != "triton"
    assert cause in caplog.text
    with pytest.raises(UserError, match=cause):
        choose_backend("triton", CARD, torch.float16, 6, 64)


def test_an_uncovered_head_size_falls_back(machine, caplog):
    assert choose_backend("auto", CARD, torch.bfloat16, 6, 48) != "triton"
    assert "head size is 48" in caplog.text


@pytest.mark.parametrize(("requested", "cause"), [("triton", "CPU"), ("tritn", "no --op tritn")])
def test_an_impossible_request_is_refused(requested, cause):
    with pytest.raises(UserError, match=cause):
        choose_backend(requested, CPU, torch.float32, 6, 64)
