import pytest
import torch

from rwkv_peft.cli.main import main
from rwkv_peft.ops import selftest


def test_doctor_names_the_versions_and_what_works(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert torch.__version__.split("+")[0] in report
    assert "torch         RWKV-4, 5, 6, 7: works" in report
    triton = "works on cuda" if torch.cuda.is_available() else "--op triton cannot run"
    assert f"triton        RWKV-4, 5, 6, 7: {triton}" in report


@pytest.mark.parametrize(
    ("fault", "shown"),
    [(lambda y: y * float("nan"), "RWKV-7: WRONG"), (lambda y: 1 / 0, "RWKV-7: FAILED")],
)
def test_doctor_fails_on_a_broken_backend(fault, shown, monkeypatch, capsys):
    real = selftest.wkv7
    monkeypatch.setattr(selftest, "wkv7", lambda *a, **k: [fault(real(*a, **k)[0])])
    assert main(["doctor"]) == 2
    assert shown in capsys.readouterr().out


@pytest.mark.parametrize("version", [4, 7])
def test_the_self_test_drives_the_kernels(version, device):
    assert 0 < selftest.backend_error("triton", version, device, torch.float32) < selftest.TOLERANCE
