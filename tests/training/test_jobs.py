"""The command itself on two CPU ranks on loopback, however they are started, and ZeRO on a card."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec

import psutil
import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from tests.runs import Job
from tests.tiny import save_tiny
from tests.training.test_strategies import LOOPBACK

needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
FLAGS = "--lora --lora_dropout 0 --adam_eps 1e-3 --epoch_steps 3 --val_split 0.1 --lr_final 1e-2"


@contextmanager
def started(words, launcher=(), **environment):
    command = [sys.executable, *launcher, "-m", "rwkv_peft", *words]
    environment = LOOPBACK | {name: str(value) for name, value in environment.items()}
    with subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def succeeds(process):
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == 0, errors


def assert_same_training(job, reference, name, tolerance=1e-5):
    for column in ("loss", "grad_norm", "val_loss"):
        assert job.column(column) == pytest.approx(reference.column(column), tolerance)
    torch.testing.assert_close(job.weights(name), reference.weights(name), atol=tolerance, rtol=0)


@needs_deepspeed
def test_a_zero_3_run_under_torchrun_resumes_on_one_device(tmp_path):
    job = Job.make(tmp_path)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={find_free_network_port()}")
    flags = f"{FLAGS} --warmup_steps 0 --sample_prompt a"
    with started(job.words(f"{flags} --strategy deepspeed_stage_3"), torchrun) as process:
        succeeds(process)
    assert job.train(f"{flags} --micro_bsz 4 --epoch_count 2 --resume") == 0
    alone = job.at("alone")
    assert alone.train(f"{flags} --micro_bsz 4 --epoch_count 2") == 0
    assert_same_training(job, alone, "rwkv-1.pth")


def test_two_machines_under_srun_equal_one(tmp_path):
    job = Job.make(tmp_path)
    slurm = {
        f"SLURM_{name}": 2 for name in ("NTASKS", "NNODES", "STEP_NUM_TASKS", "STEP_NUM_NODES")
    }
    slurm |= {"SLURM_NTASKS_PER_NODE": 1, "SLURM_LOCALID": 0}
    slurm["MASTER_PORT"] = find_free_network_port()
    with (
        started(job.words(FLAGS), **slurm, SLURM_PROCID=0, SLURM_NODEID=0) as first,
        started(job.words(FLAGS), **slurm, SLURM_PROCID=1, SLURM_NODEID=1) as second,
    ):
        succeeds(first)
        succeeds(second)
    alone = job.at("alone")
    assert alone.train(f"{FLAGS} --micro_bsz 4") == 0
    assert_same_training(job, alone, "rwkv-0.pth")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("the job hangs")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_ends_the_job(tmp_path, victim):
    job = Job.make(tmp_path)
    metrics = job.folder / "metrics.jsonl"
    with started(job.words("--lora --devices 2 --epoch_steps 1000000")) as process:
        wait_until(lambda: process.poll() is not None or (metrics.exists() and metrics.read_text()))
        assert process.poll() is None, process.stderr.read()
        first = psutil.Process(process.pid)
        ranks = [first, *first.children()]
        assert len(ranks) == 2
        ranks[victim].kill()
        wait_until(lambda: not any(map(is_alive, ranks)))
        assert process.wait() != 0


FULL = "--lr_init 1e-3"
WIDE_LORA = "--lora --lora_r 16 --lora_parts att,ffn,time,ln --lr_init 3e-3"


@pytest.mark.gpu
@needs_deepspeed
@pytest.mark.parametrize(("stage", "method"), [(2, FULL), (3, FULL), (3, WIDE_LORA)])
def test_offload_trains_on_one_card_as_the_direct_path_does(tmp_path, stage, method):
    job = Job.make(tmp_path)
    save_tiny(job.model, "6", n_layer=3, n_embd=128, head_size=64)
    flags = f"{method} --accelerator gpu --ctx_len 64 --epoch_steps 12"
    flags += " --accumulate_grad_batches 2 --val_split 0.1"
    with started(job.words(f"{flags} --strategy deepspeed_stage_{stage}_offload")) as process:
        direct = job.at("direct")
        assert direct.train(flags) == 0
        succeeds(process)
    assert job.column("val_loss")[-1] < job.column("val_loss")[0] - 0.1
    for column in ("loss", "val_loss"):
        assert job.column(column) == pytest.approx(direct.column(column), 5e-3)
