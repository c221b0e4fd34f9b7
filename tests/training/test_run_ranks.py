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
