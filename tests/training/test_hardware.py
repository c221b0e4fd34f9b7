import pytest
import torch

from rwkv_peft.errors import UserError
from rwkv_peft.training import hardware
from rwkv_peft.training.hardware import choose_hardware, is_first_rank
from tests.stepping import settings_for
from tests.tiny import tiny_shape

TORCHRUN = {"TORCHELASTIC_RUN_ID": "a", "LOCAL_WORLD_SIZE": 4, "WORLD_SIZE": 8, "RANK": 4}
SBATCH = {"SLURM_NTASKS": 6, "SLURM_NTASKS_PER_NODE": 2, "SLURM_PROCID": 0}
SRUN = SBATCH | {"SLURM_STEP_NUM_TASKS": 6, "SLURM_STEP_NUM_NODES": 3}
BY_HAND = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "NODE_RANK": 1}


@pytest.fixture
def choose(monkeypatch):
    def chosen(environment=None, **flags):
        for name in BY_HAND:
            monkeypatch.delenv(name, raising=False)
        for name, value in (environment or {}).items():
            monkeypatch.setenv(name, str(value))
        return choose_hardware(settings_for("base.pth", **flags), tiny_shape("7"))

    return chosen


@pytest.fixture
def card(monkeypatch):
    """One card of an age before bf16."""
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": (7, 5),
        "get_device_name": "T4",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


@pytest.mark.parametrize(
    ("environment", "flags", "expected", "first"),
    [
        ({}, {}, (1, 1, "single"), True),
        ({}, {"devices": 3}, (3, 1, "ddp"), True),
        (TORCHRUN, {}, (4, 2, "ddp"), False),
        (TORCHRUN, {"devices": 4, "num_nodes": 2}, (4, 2, "ddp"), False),
        (SRUN, {}, (2, 3, "ddp"), True),
        (SBATCH, {}, (1, 1, "single"), True),
        (BY_HAND, {"num_nodes": 2}, (1, 2, "ddp"), False),
    ],
)
def test_the_layout_follows_the_launcher(choose, environment, flags, expected, first):
    chosen = choose(environment, **flags)
    assert (chosen.devices, chosen.num_nodes, chosen.strategy) == expected
    assert is_first_rank() == first


def test_zero_on_one_device_takes_the_direct_path_unless_it_offloads(choose, caplog):
    caplog.set_level("INFO", "rwkv_peft")
    assert choose(strategy="deepspeed_stage_2", peft="lisa").zero_stage == 0
    assert "nothing to share on one device" in caplog.text
    offloading = choose(strategy="deepspeed_stage_3_offload", dry_run=True)
    assert (offloading.zero_stage, offloading.offload) == (3, True)


@pytest.mark.parametrize(
    ("environment", "flags", "message"),
    [
        (TORCHRUN, {"devices": 1}, "--devices is 1, but torchrun started 4"),
        (SRUN, {"num_nodes": 2}, "--num_nodes is 2, but srun .* 3 machines"),
        (SRUN | {"SLURM_STEP_NUM_TASKS": 5}, {}, "--ntasks-per-node"),
        ({}, {"num_nodes": 2}, "set MASTER_ADDR, MASTER_PORT, NODE_RANK"),
        ({}, {"devices": 2, "strategy": "deepspeed_stage_1", "peft": "lisa"}, "LISA.*ddp"),
        ({}, {"strategy": "deepspeed_stage_2_offload", "optimizer": "adamw8bit"}, "8-bit"),
        ({}, {"strategy": "deepspeed_stage_2_offload"}, "pip install deepspeed"),
        ({}, {"strategy": "deepspeed_stage_3_offload", "peft": "lora", "quant": "fp8"}, "int8"),
        ({}, {"accelerator": "gpu"}, "--accelerator cpu"),
        ({}, {"truncate_grad": True}, "infctx"),
        ({}, {"beta2": 1.0}, "--beta2"),
        ({}, {"adam_eps": 0.0}, "--adam_eps"),
        ({}, {"weight_decay_final": 0.1}, "Give --weight_decay too"),
    ],
)
def test_refusals(choose, monkeypatch, environment, flags, message):
    monkeypatch.setattr(hardware, "find_spec", lambda name: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match=message):
        choose(environment, **flags)


def test_an_old_card_gets_fp16_and_refuses_what_it_lacks(choose, card):
    assert choose(accelerator="auto").description == "T4, fp16, torch operators"
    with pytest.raises(UserError, match="--precision fp16"):
        choose(accelerator="gpu", precision="bf16")
    with pytest.raises(UserError, match="needs 2 GPUs on this machine, but it sees 1"):
        choose(accelerator="gpu", devices=2)


def test_a_dry_run_plans_for_a_card_that_is_not_there(choose, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    chosen = choose(accelerator="gpu", devices=8, dry_run=True)
    assert chosen.description == "8 x GPU, bf16, triton operators, ddp"
