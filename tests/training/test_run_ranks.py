import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import yaml

from tests.runs import REAL_TEXT, Job

# Each rank draws another seed, but the same one every time: with some seeds, training amplifies
# rounding a thousandfold, and the two orders of summation would part.
DRAWING_KNOWN_SEEDS = """
import os, secrets, sys
from rwkv_peft.cli.main import main
secrets.randbits = lambda bits: 3 + int(os.environ.get("LOCAL_RANK", 0))
sys.exit(main())
"""


CLOSING_RANKS = """
import sys, time, psutil, torch
from rwkv_peft.training.ranks import Ranks
torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", world_size=1, rank=0)
before = psutil.Process().num_threads()
ranks = Ranks(0, 2)
assert ranks.on_first(lambda: 7) == 7 and psutil.Process().num_threads() > before
ranks.close()
for _ in range(1000):  # A joined thread stays listed for a moment.
    if psutil.Process().num_threads() == before:
        sys.exit(0)
    time.sleep(0.01)
sys.exit(1)
"""


def test_closed_ranks_leave_no_thread_to_outlive_python(tmp_path):
    command = [sys.executable, "-c", CLOSING_RANKS, tmp_path / "store"]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)


def test_two_ranks_stop_together_and_one_process_finishes_their_run(tmp_path):
    base = Job.make(tmp_path)
    data = tmp_path / "documents.jsonl"
    texts = [REAL_TEXT[40 * n : 40 * n + 4 + n].strip() for n in range(12)]
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    job = Job(base.model, data, base.folder)
    # 9 documents train, so in each epoch's last step rank 1 has none.
    flags = "--lora --lora_dropout 0 --adam_eps 1e-2 --val_split 0.25 --epoch_count 8"
    words = job.words(f"{flags} --devices 2 --random_seed -1 --sample_prompt The")
    metrics = job.folder / "metrics.jsonl"
    script = tmp_path / "train.py"
    script.write_text(DRAWING_KNOWN_SEEDS)

    with subprocess.Popen([sys.executable, script, *words]) as first:
        while first.poll() is None and not (
            metrics.exists() and metrics.read_text().count("\n") > 4
        ):
            time.sleep(0.01)
        (second,) = psutil.Process(first.pid).children()
        os.kill(second.pid, signal.SIGTERM)
    assert first.returncode == 128 + signal.SIGTERM
    assert 4 <= len(job.rows()) < 24

    assert job.train(f"{flags} --micro_bsz 4 --random_seed -1 --resume") == 0

    alone = job.at("alone")
    assert yaml.safe_load((job.folder / "settings.yaml").read_text())["random_seed"] == 3
    assert alone.train(f"{flags} --micro_bsz 4 --random_seed 3") == 0
    for name in ("step", "tokens", "counted_tokens"):
        assert job.column(name) == alone.column(name)
    for name in ("loss", "val_loss"):
        assert job.column(name) == pytest.approx(alone.column(name), abs=1e-5)
    torch.testing.assert_close(
        job.weights("rwkv-7.pth"), alone.weights("rwkv-7.pth"), rtol=0, atol=1e-5
    )
