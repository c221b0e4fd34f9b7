"""The data, through whole runs."""

from dataclasses import replace

import pytest
import torch

from tests.data_files import chat, write_binidx, write_jsonl
from tests.runs import REAL_TEXT, Job


@pytest.mark.parametrize(("version", "method"), [("6", "--peft state"), ("7", "--peft none")])
def test_a_packed_run_equals_the_padded_one(tmp_path, version, method):
    records = [chat(REAL_TEXT[: 5 * n], REAL_TEXT[90 * n : 97 * n]) for n in range(1, 8)]
    job = replace(Job.make(tmp_path, version), data=write_jsonl(tmp_path / "d.jsonl", records))
    flags = f"{method} --ctx_len 64 --micro_bsz 4 --precision fp32"
    padded = job.at("padded")
    assert job.train(flags) == padded.train(f"{flags} --pack 0") == 0
    assert job.column("tokens") == padded.column("tokens")
    for name in ("loss", "grad_norm"):
        torch.testing.assert_close(job.column(name), padded.column(name), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("tokens", "lost_bytes", "message"),
    [
        ([1] * 99, 2, "truncated"),
        ([1] * 99 + [60000], 0, "beyond the model's vocabulary"),
        ([1] * 16, 0, "too short"),
    ],
)
def test_bad_data_stops_a_run_before_it_writes(tmp_path, capsys, tokens, lost_bytes, message):
    path = write_binidx(tmp_path / "d", [tokens]).with_suffix(".bin")
    path.write_bytes(path.read_bytes()[lost_bytes:])
    job = replace(Job.make(tmp_path), data=path)
    assert job.train() == 2
    assert message in capsys.readouterr().err
    assert not job.folder.exists()
