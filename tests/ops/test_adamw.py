import pytest
import torch

from rwkv_peft.ops import adamw
from rwkv_peft.ops.adamw import AdamBuffers, AdamRates, adamw_, squared_norm

RATES = AdamRates(lr=1e-2, weight_decay=0.1, beta1=0.9, beta2=0.99, eps=1e-3)


def controls(step, factor, device, apply=1):
    corrections = 1 / (1 - RATES.beta1**step), (1 - RATES.beta2**step) ** -0.5
    return torch.tensor([apply, factor, *corrections], device=device)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(("size", "working"), [(256, False), (2304, True)])
def test_matches_torch_adamw_and_skips_exactly(backend, size, working, device, monkeypatch):
    monkeypatch.setattr(adamw, "_CPU_PIECE", 1000)
    generator = torch.Generator().manual_seed(size)
    expected = torch.randn(size, generator=generator, dtype=torch.float64).requires_grad_()
    optimizer = torch.optim.AdamW([expected], RATES.lr, RATES[2:4], RATES.eps, RATES.weight_decay)
    weight = expected.detach().to(device, torch.float32)
    zeros = (torch.zeros_like(weight) for _ in range(3))
    buffers = AdamBuffers(weight, *zeros, weight.half() if working else None)
    for step in range(1, 5):
        expected.grad = torch.randn(size, generator=generator, dtype=torch.float64) / 100
        optimizer.step()
        buffers.grad.add_(expected.grad.to(device) * 8)
        adamw_(buffers, RATES, controls(step, 1 / 8, device), backend)

        before = [tensor.clone() for tensor in buffers[:4]]
        buffers.grad[::2] = torch.nan
        adamw_(buffers, RATES, controls(step + 1, torch.nan, device, apply=0), backend)
        assert all(map(torch.equal, buffers[:4], before))
    torch.testing.assert_close(weight.cpu(), expected.detach().float(), atol=1e-6, rtol=1e-6)
    assert not buffers.grad.any()
    assert not working or torch.equal(buffers.working, weight.half())


def test_the_norm_of_a_long_buffer_is_accurate(device):
    grad = torch.full((2**24 + 256,), 0.1, device=device)
    assert squared_norm(grad).item() == pytest.approx(len(grad) * 0.01, rel=1e-4)
