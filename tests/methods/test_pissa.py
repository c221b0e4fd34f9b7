import pytest
import torch
import torch.distributed as dist

from rwkv_peft.config.method import MethodSettings
from rwkv_peft.config.model import ModelSettings
from rwkv_peft.errors import UserError
from rwkv_peft.methods.build import build_model
from rwkv_peft.methods.pissa import principal_factors
from rwkv_peft.methods.plan import plan_model
from rwkv_peft.ops.quantized import WeightFormat
from tests.methods.tuning import CPU, plan, read, saved_run, tune
from tests.tiny import random_tokens, save_tiny


@pytest.fixture
def base(tmp_path):
    return save_tiny(tmp_path / "base.pth", "6")


def matrix_with(values, rows, columns, generator):
    left, right = (
        torch.linalg.qr(torch.randn(size, len(values), generator=generator)).Q
        for size in (rows, columns)
    )
    return left * values @ right.t()


@pytest.mark.parametrize("shape", [(90, 40), (40, 90), (40, 40)])
def test_factors_share_the_top_singular_values(shape):
    generator = torch.Generator().manual_seed(0)
    values = 3 * 0.8 ** torch.arange(40)
    weight = matrix_with(values, *shape, generator)
    up, down = principal_factors(weight, 5, 4, generator)
    u, s, vh = torch.linalg.svd(weight.double(), full_matrices=False)
    torch.testing.assert_close(up @ down, (u[:, :5] * s[:5] @ vh[:5]).float(), rtol=0, atol=1e-5)
    for gram in (up.t() @ up, down @ down.t()):
        torch.testing.assert_close(gram, values[:5].diag(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("true_rank", "rank"), [(0, 4), (2, 4), (6, 10)])
def test_components_of_zero_start_as_lora(true_rank, rank):
    generator = torch.Generator().manual_seed(0)
    weight = matrix_with(torch.ones(true_rank), 6, 50, generator)
    up, down = principal_factors(weight, rank, 4, generator)
    torch.testing.assert_close(up @ down, weight)
    assert not up[:, true_rank:].any()
    assert (down[true_rank:].norm(dim=1) > 0.3).all()


def test_the_residual_is_what_is_quantized(base):
    tuned = tune(base, peft="pissa", quant="nf4")
    layer = tuned.model.blocks[1].att.key
    residual = read(base)["blocks.1.att.key.weight"] - layer.lora_B @ layer.lora_A
    assert torch.equal(layer.weight, WeightFormat("nf4").quantize(residual.detach())[0])


def test_from_scratch_every_block_learns():
    model = ModelSettings(n_layer=2, n_embd=32, head_size_a=16, my_testing="x060")
    planned = plan_model(model, MethodSettings(peft="pissa", lora_parts=("att", "ffn")), 256)
    tuned = build_model(planned, CPU, torch.float32, "torch", 0)
    before = {name: tensor.clone() for name, tensor in tuned.trained().items()}
    optimizer = torch.optim.Adam([p for p in tuned.model.parameters() if p.requires_grad])
    tokens = random_tokens(2, 9)
    for _ in range(3):
        tuned.model.loss(tuned.model(tokens[:, :-1])[0], tokens[:, 1:]).loss.backward()
        optimizer.step()
    assert not [name for name, now in tuned.trained().items() if torch.equal(now, before[name])]


def test_the_starting_point_is_reused_and_never_replaced(tmp_path, base):
    folder = tmp_path / "run"
    path, first = saved_run(folder, base, peft="pissa", quant="nf4")
    start = folder / "init_lora.pth"
    settings = ModelSettings(load_model=str(base)), MethodSettings(peft="pissa", quant="nf4")
    for later in (
        plan(base, peft="pissa", lora_load=str(path)),
        plan(base, peft="pissa", quant="nf4", pissa_init=str(start)),
        plan_model(*settings, resume_folder=folder),
    ):
        assert later.initial_files(folder) == []
        assert later.initial_files(tmp_path) == [tmp_path / "init_lora.pth"]
        second = build_model(later, CPU, torch.float32, "torch", seed=5)
        assert second.record == first.record
        for name, layer in first.model.linears().items():
            assert torch.equal(second.model.linears()[name].weight, layer.weight)
    assert plan_model(*settings).initial_files(folder) == [start]


def test_a_starting_point_that_does_not_fit(tmp_path, base):
    path, _ = saved_run(tmp_path / "run", base, peft="pissa")
    start = str(tmp_path / "run/init_lora.pth")
    with pytest.raises(UserError, match="other layers"):
        plan(base, peft="pissa", pissa_init=start, lora_parts=("att", "ffn"))
    with pytest.raises(UserError, match="rank 8"):
        plan(base, peft="pissa", pissa_init=start, lora_r=4)
    with pytest.raises(UserError, match="not a PiSSA starting point"):
        plan(base, peft="pissa", pissa_init=str(path))
    with pytest.raises(UserError, match="not a PiSSA starting point"):
        plan(save_tiny(tmp_path / "wide.pth", "6", n_embd=48), peft="pissa", pissa_init=start)


def build_on_rank(rank, base):
    store = dist.FileStore(str(base.with_name("store")), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    # Another seed stands in for another card's rounding.
    model = tune(base, seed=rank, peft="pissa", quant="nf4", svd_niter=0).model
    torch.save(model.state_dict(), base.with_name(f"rank-{rank}.pth"))
    dist.destroy_process_group()


def test_every_rank_gets_the_first_ranks_decomposition(base, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(build_on_rank, (base,), nprocs=2)
    first, second = (read(base.with_name(f"rank-{rank}.pth")) for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
