import pytest
import torch

from rwkv_peft.ops import graph
from rwkv_peft.ops.graph import GraphRunner


class Summer:
    """Counts its Python calls. Its side effect shows whether a capture ran the work as well."""

    def __init__(self, device):
        self.calls, self.total = 0, torch.zeros((), device=device)

    def __call__(self, x, y):
        self.calls += 1
        self.total += x.sum()
        return (x * 2 if y is None else x + y,)


def test_each_call_has_its_effect_once_and_outputs_can_be_fed_back(device):
    run, summer = GraphRunner(device, enabled=True), Summer(device)
    sizes = [4, 4, 2, 4, 8, 2, 8, 2]
    for size in sizes:
        x = torch.arange(2.0 * size)[::2]
        (doubled,) = run(summer, x, None)
        assert run(summer, x, doubled)[0].tolist() == (3 * x).tolist()
        run.start_capturing()
    assert summer.total.item() == sum(2 * size * (size - 1) for size in sizes)
    # One direct round, then 4 and 2 are captured; 8 needs a larger pool, so 2 is captured again.
    assert (summer.calls, len(run)) == ((10, 4) if device.type == "cuda" else (16, 0))


@pytest.mark.gpu
def test_the_seed_decides_a_replay_as_it_does_a_direct_call(device):
    def draw(x):
        return (torch.rand_like(x),)

    run, draws = GraphRunner(device, enabled=True), []
    for seed in (1, 2, 1, 2):
        torch.cuda.manual_seed(seed)
        draws.append(run(draw, torch.zeros(3))[0].tolist())
        run.start_capturing()
    assert draws[0] == draws[2] != draws[1] == draws[3]


@pytest.mark.gpu
def test_graphs_reuse_the_memory_of_the_warm_up_and_give_it_back(device):
    def work(x):
        return (x.repeat(2**26).sum(),)

    run = GraphRunner(device, enabled=True)
    run.release()
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_reserved()
    for size in (2, 1, 2, 1):
        run(work, torch.ones(size))
        run.start_capturing()
    assert torch.cuda.max_memory_reserved() - start < 1.25 * 2**29
    run.release()
    assert torch.cuda.memory_reserved() - start < 2**26


@pytest.mark.gpu
def test_shapes_that_never_repeat_end_the_capturing(device, caplog):
    run, summer = GraphRunner(device, enabled=True), Summer(device)
    run.start_capturing()
    for size in range(graph.MOST_GRAPHS + 3, 0, -1):
        assert run(summer, torch.ones(size), None)[0].tolist() == [2] * size
    assert len(run) == 0 and caplog.text.count("without CUDA graphs") == 1


@pytest.mark.gpu
def test_work_goes_on_after_cuda_rejects_a_capture(device, caplog):
    def reads_on_the_host(x):
        return (x * x.sum().item() + torch.rand_like(x).floor(),)

    run = GraphRunner(device, enabled=True)
    for _ in range(3):
        assert run(reads_on_the_host, torch.ones(2))[0].tolist() == [2, 2]
        run.start_capturing()
    assert caplog.text.count("without CUDA graphs") == 1
    other = GraphRunner(device, enabled=True)
    other.start_capturing()
    assert other(Summer(device), torch.ones(1), None)[0].item() == 2 and len(other) == 1
