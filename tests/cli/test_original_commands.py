"""The original's commands, unchanged but for their sizes, paths and accelerator."""

import json
import math
import shlex

import pytest
import torch

from rwkv_peft.cli.main import main
from tests.commands import ROOT, run_command
from tests.tiny import save_tiny

TRAIN = """python train.py --load_model {base} --proj_dir out --data_file {data} --data_type binidx
  --vocab_size 256 --ctx_len 24 --epoch_steps 4 --epoch_count 1 --epoch_begin 0 --epoch_save 1
  --micro_bsz 2 --n_layer 3 --n_embd 64 --pre_ffn 0 --head_qk 0 --lr_init 1e-4 --lr_final 1e-4
  --warmup_steps 0 --beta1 0.9 --beta2 0.99 --adam_eps 1e-8 --accelerator cpu --devices 1
  --precision bf16 --strategy deepspeed_stage_1 --grad_cp 1 --my_testing {testing} """
LORA = (
    "--lora_load rwkv-0 --lora --lora_r 4 --lora_alpha 128 --lora_dropout 0.01 "
    "--lora_parts=att,ffn,time,ln"
)
PISSA = f"{LORA} --PISSA --svd_niter 4"
STATE = "--train_type state --lr_init 1 --lr_final 1e-1"
LONG = "--train_type infctx --chunk_ctx 16 --fla"
VERSIONS = {"x040": "4", "x052": "5.2", "x060": "6", "x070": "7"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    for testing, version in VERSIONS.items():
        save_tiny(
            folder / f"{testing}.pth",
            version,
            n_layer=3,
            n_embd=64,
            head_size=64,
            dtype=torch.bfloat16,
        )
    source = ROOT / "demo/data/prose.jsonl"
    words = ["--data_file", source, "--tokenizer", "bytes", "--output", folder / "prose"]
    assert run_command(["rwkv-peft", "data", *words]) == 0
    return folder


@pytest.fixture
def train(files, tmp_path, monkeypatch):
    """Runs the common command with a job's flags, and returns what it saved."""
    monkeypatch.chdir(tmp_path)

    def run(job, testing="x060", saved="rwkv-0.pth"):
        command = TRAIN.format(base=files / f"{testing}.pth", data=files / "prose", testing=testing)
        assert run_command(shlex.split(command + job)) == 0
        return torch.load(tmp_path / "out" / saved)

    return run


def kinds(tensors):
    """Whether a file holds adapters, states and whole matrices."""
    endings = {"adapter": ".lora_A", "state": ".time_state", "model": "att.key.weight"}
    return {kind for kind, end in endings.items() if any(n.endswith(end) for n in tensors)}


@pytest.mark.parametrize(
    ("job", "testing", "kind"),
    [
        ("", "x060", "model"),
        (LORA, "x040", "adapter"),
        (LORA, "x052", "adapter"),
        ("--LISA --lisa_r 2 --lisa_k 100", "x060", "model"),
        (f"{LORA} --quant int8", "x060", "adapter"),
        (f"{LORA} --quant fp4", "x060", "adapter"),
        (f"{PISSA} --quant nf4", "x060", "adapter"),
        (f"{STATE} --quant 4bit", "x060", "state"),
        (LONG, "x060", "model"),
        (f"{LORA} {LONG}", "x060", "adapter"),
        (f"{PISSA} {LONG}", "x060", "adapter"),
        ("""--peft lora --peft_config '{"r":4,"lora_alpha":32}' --op torch""", "x070", "adapter"),
        ("--peft state --dataload pad --loss_mask pad --lr_schedule wsd", "x070", "state"),
    ],
)
def test_a_training_job(train, tmp_path, job, testing, kind):
    assert kinds(train(job, testing)) == {kind}
    lines = (tmp_path / "out/metrics.jsonl").read_text().splitlines()
    losses = [row["loss"] for row in map(json.loads, lines) if "loss" in row]
    assert len(losses) == 4 and all(map(math.isfinite, losses))


def test_the_other_flags_seen(train, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    saved = train(
        f"{LORA} --dataload pad --accumulate_grad_batches 4 --wandb NAME --emb "
        "--strategy deepspeed_stage_2 --ds_bucket_mb 200 --enable_progress_bar True"
    )
    assert {"emb.weight", "head.weight"} < set(saved)
    assert list(tmp_path.rglob("*.wandb"))


def test_staged_pretraining(train, files):
    first = train("--load_model 0 --my_pile_stage 1", saved="rwkv-init.pth")
    windows = (files / "prose.bin").stat().st_size // 2 // 24
    prime = next(
        n for n in range(windows - 2, 1, -1) if n % 3 == 2 and all(n % d for d in range(2, n))
    )
    stage = f"--load_model 0 --my_pile_stage 3 --my_exit_tokens 192 --magic_prime {prime}"
    final = train(stage, saved="rwkv-final.pth")
    assert list(final) == list(first)
    assert not torch.equal(final["head.weight"], first["head.weight"])


@pytest.mark.parametrize(
    ("job", "script", "general"),
    [
        (
            LORA,
            "merge_lora.py 128 {base} out/rwkv-0.pth script.pth",
            "--type lora --lora_alpha 128",
        ),
        (
            PISSA,
            "merge_pissa.py {base} out/init_lora.pth out/rwkv-0.pth script.pth",
            "--type pissa --lora_init out/init_lora.pth",
        ),
        (
            STATE,
            "merge_state.py --base_model {base} --state_checkpoint out/rwkv-0.pth "
            "--output script.pth",
            "--type state",
        ),
    ],
)
def test_a_merge(train, files, job, script, general):
    train(job)
    base = files / "x060.pth"
    assert run_command(["python", *script.format(base=base).split()]) == 0
    rest = f"--base_model {base} --lora_checkpoint out/rwkv-0.pth --output general.pth"
    assert main(f"merge {general} {rest} --quant none --device cpu".split()) == 0
    by_script, by_command = torch.load("script.pth"), torch.load("general.pth")
    torch.testing.assert_close(by_script, by_command, rtol=0, atol=0)
    before = torch.load(base)
    assert kinds(by_script) == ({"model", "state"} if job == STATE else {"model"})
    key = "blocks.1.att.key.weight"
    assert torch.equal(by_script[key].float(), before[key].float()) == (job == STATE)


def test_the_saved_settings_repeat_a_run(train):
    first = train(LORA)
    assert main(["train", "-c", "out/settings.yaml", "--proj_dir", "again"]) == 0
    torch.testing.assert_close(torch.load("again/rwkv-0.pth"), first, rtol=0, atol=0)
