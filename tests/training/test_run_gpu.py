"""Whole runs on the card: the fast path against plain fp32, on real text."""

import argparse
import inspect

import pytest
import torch

from rwkv_peft.checkpoints.write import write_tensors
from rwkv_peft.cli.main import main
from rwkv_peft.models.shape import ModelShape
from tests.runs import REAL_TEXT, Job

pytestmark = pytest.mark.gpu

FAST = "--accelerator gpu --precision bf16 --op triton"
PLAIN = "--accelerator gpu --precision fp32 --op torch --cuda_graph 0"
BATCH = "--ctx_len 64 --micro_bsz 16"
NEW = "--load_model 0 --n_layer 2 --n_embd 128 --vocab_size 256 --lr_init 1e-3"
LORA = "--lora --lora_parts att,ffn,time,ln --lr_init 2e-4"
STATE = "--train_type state --lr_init 0.1"

ORIGINAL_LORA_COMMAND = """
--data_type binidx --vocab_size 65536 --ctx_len 2048 --epoch_steps 5 --epoch_count 2
--epoch_begin 0 --epoch_save 1 --micro_bsz 4 --n_layer 24 --n_embd 2048 --pre_ffn 0 --head_qk 0
--lr_init 1e-4 --lr_final 1e-4 --warmup_steps 0 --beta1 0.9 --beta2 0.99 --adam_eps 1e-8
--accelerator gpu --devices 1 --precision bf16 --strategy deepspeed_stage_1 --grad_cp 1
--my_testing x060 --lora_load rwkv-0 --lora --lora_r 64 --lora_alpha 128 --lora_dropout 0.01
--lora_parts=att,ffn,time,ln
"""


@pytest.fixture(scope="module", params=["x060", "x070"])
def base(request, tmp_path_factory):
    """A model of English, in bf16 like the released ones."""
    job = Job.make(tmp_path_factory.mktemp("base"), characters=300_000)
    assert job.train(f"{NEW} --my_testing {request.param} {BATCH} --epoch_steps 300 {FAST}") == 0
    assert job.column("loss")[-1] < 0.5 * job.column("loss")[0]
    write_tensors(job.model, ((n, t.bfloat16()) for n, t in job.weights("rwkv-0.pth").items()))
    return job.model


@pytest.fixture(params=["cuBLAS", "ours"])
def either_product(request, monkeypatch):
    """So small a model fills too little of the card to get our own product unasked."""
    if request.param == "ours":
        from rwkv_peft.ops.kernels import matmul

        if not matmul.is_hopper(torch.device("cuda")):
            pytest.skip("needs a Hopper card")
        monkeypatch.setattr(matmul, "_LEAST_FILL", 0)


def both_paths(base, place, flags):
    """The same fine-tuning on Python code, fast and plain."""
    code = place / "code.txt"
    code.write_text(inspect.getsource(argparse), encoding="utf-8")
    fast, plain = Job(base, code, place / "fast"), Job(base, code, place / "plain")
    assert fast.train(f"{BATCH} --val_split 0.1 {flags} {FAST}") == 0
    assert plain.train(f"{BATCH} --val_split 0.1 {flags} {PLAIN}") == 0
    before, after = fast.column("val_loss")
    assert after < 0.98 * before
    return fast, plain


def test_triton_learns_and_tracks_the_fp32_loss_at_every_step(base, tmp_path, caplog):
    fast, plain = both_paths(base, tmp_path, f"{LORA} --lora_dropout 0 --epoch_steps 100")
    assert "without CUDA graphs" not in caplog.text
    assert fast.column("loss") == pytest.approx(plain.column("loss"), rel=0.01)


@pytest.mark.parametrize("method", [LORA, STATE], ids=["lora", "state"])
def test_three_hundred_fast_steps_end_at_the_plain_held_out_loss(
    base, tmp_path, caplog, method, either_product
):
    fast, plain = both_paths(base, tmp_path, f"{method} --epoch_steps 300")
    assert "without CUDA graphs" not in caplog.text
    assert fast.column("val_loss")[-1] == pytest.approx(plain.column("val_loss")[-1], rel=0.005)


def quick_random_tensors(shape):
    """Made on the card: a real initialisation of 1.6B takes minutes."""
    for name, size in shape.tensor_shapes().items():
        tensor = 0.02 * torch.randn(size, device="cuda", dtype=torch.bfloat16)
        yield name, tensor + (len(size) == 1 and name.endswith(".weight"))


def test_the_originals_lora_command_runs_as_written(tmp_path):
    job = Job(tmp_path / "base.pth", tmp_path / "tokens", tmp_path / "out")
    write_tensors(job.model, quick_random_tensors(ModelShape.fresh("6", 24, 2048, 65536)))
    text = tmp_path / "text.txt"
    text.write_text(REAL_TEXT)
    assert (
        main(["data", "--data_file", str(text), "--tokenizer", "bytes", "--output", str(job.data)])
        == 0
    )

    paths = ["--load_model", job.model, "--proj_dir", job.folder, "--data_file", job.data]
    assert main(["train", *map(str, paths), *ORIGINAL_LORA_COMMAND.split()]) == 0

    losses = job.column("loss")
    assert len(losses) == 10
    assert losses[-1] < losses[0] - 1
    assert job.checkpoints() == ["rwkv-0.pth", "rwkv-1.pth"]
    assert job.weights("rwkv-1.pth")["blocks.23.ffn.value.lora_B"].abs().max() > 0
