"""Both paths of each operator, against dense arithmetic. On a card the tables are pinned."""

import pytest
import torch

from rwkv_peft.ops.adamw import AdamBuffers, AdamRates
from rwkv_peft.ops.host_rows import Outbox, RowGradient, adamw_rows_, fetch_rows, host_like

pytestmark = [
    pytest.mark.parametrize("fused", [False, True]),
    pytest.mark.parametrize(("rows", "width"), [(1, 16), (70, 48)]),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def on_host(values, device):
    return host_like(values, device).copy_(values)


def settled(device):
    if device.type == "cuda":
        torch.cuda.synchronize()


def test_only_wanted_rows_arrive(device, rows, width, fused):
    table, wanted = torch.randn(rows, width), torch.arange(rows) % 3 == 0
    source = on_host(table.masked_fill(~wanted[:, None], torch.nan), device)
    like = torch.empty(0, dtype=torch.float16, device=device)
    fetched = fetch_rows(source, wanted.to(device), like, fused=fused)()
    assert torch.equal(fetched.cpu(), (table * wanted[:, None]).half())


def test_gradients_add_up_over_whatever_the_table_held(device, rows, width, fused):
    stale = on_host(torch.full((rows, width), torch.nan), device)
    gradient, outbox = RowGradient(stale, torch.zeros(rows, device=device)), Outbox()
    addends = torch.randn(4, rows, width) * (torch.rand(4, rows, 1) < 0.3)
    for addend in addends:
        outbox.send(gradient, addend.to(device), fused=fused)
    outbox.flush()
    settled(device)
    expected = addends.sum(0)
    touched = expected.any(1)
    torch.testing.assert_close(gradient.norms.cpu(), expected.norm(dim=1))
    torch.testing.assert_close(stale[touched], expected[touched])
    assert stale[~touched].isnan().all()
    outbox.send(gradient, torch.full((rows, width), torch.nan, device=device), fused=fused)
    outbox.flush()
    assert gradient.norms.isnan().all()


def test_adamw_moves_only_rows_with_a_gradient(device, rows, width, fused):
    start, grad = torch.randn(2, rows, width)
    touched = torch.arange(rows) % 3 == 0
    tables = (start, grad, 0 * start, 0 * start, start.half())
    buffers = AdamBuffers(*(on_host(table, device) for table in tables))
    norms = touched.to(device, torch.float32)
    controls = torch.tensor([1, 0.5, 10, 10], device=device)
    adamw_rows_(buffers, norms, AdamRates(0.1, 0.2, 0.9, 0.99, 0.3), controls, fused=fused)
    settled(device)
    expected = start.clone()
    expected.grad = grad / 2
    torch.optim.AdamW([expected], 0.1, (0.9, 0.99), 0.3, 0.2).step()
    torch.testing.assert_close(buffers.weight, torch.where(touched[:, None], expected, start))
    torch.testing.assert_close(buffers.exp_avg, 0.05 * grad * touched[:, None])
    assert torch.equal(buffers.working, buffers.weight.half())
    assert not norms.any()
