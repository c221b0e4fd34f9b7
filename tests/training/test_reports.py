import io
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rwkv_peft.training import trackers
from rwkv_peft.training.progress import Progress
from tests.runs import Job

FLAGS = "--lora --epoch_steps 2 --epoch_count 2 --val_split 0.05"


def test_tensorboard_gets_each_step_once_across_a_resume(tmp_path):
    job = Job.make(tmp_path)
    assert job.train(f"{FLAGS} --tensorboard --my_exit 0 --sample_prompt <b>") == 0
    assert job.train(f"{FLAGS} --tensorboard --resume") == 0

    (folder,) = (job.folder / "tensorboard").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    for name in ("loss", "val_loss"):
        assert [event.step for event in events.Scalars(name)] == [
            row["step"] for row in job.rows(name)
        ]
        assert [event.value for event in events.Scalars(name)] == pytest.approx(job.column(name))
    assert (
        events.Tensors("sample/text_summary")[0]
        .tensor_proto.string_val[0]
        .startswith(b"<pre>&lt;b&gt;")
    )


def test_wandb_gets_the_run_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    job = Job.make(tmp_path)
    assert job.train(f"{FLAGS} --epoch_count 1 --wandb my-project --sample_prompt Once") == 0
    sys.modules["wandb"].teardown()

    (log,) = job.folder.glob("wandb/offline-run-*/*.wandb")
    recorded = log.read_bytes()
    for value in ("my-project", "lora_dropout", *job.column("loss"), *job.column("val_loss")):
        assert str(value).encode() in recorded
    assert any("Once" in table.read_text() for table in job.folder.rglob("*.table.json"))


def test_a_missing_tracker_is_refused_before_training(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    job = Job.make(tmp_path)
    assert job.train("--lora --wandb project") == 2
    assert "pip install wandb" in capsys.readouterr().err
    assert not job.folder.exists()


def test_control_codes_in_a_sample_are_shown_and_not_obeyed(tmp_path, capsys):
    job = Job.make(tmp_path)
    assert job.train("--lora --epoch_steps 1 --sample_prompt", "\x1b[2J\nerror: no") == 0
    said = capsys.readouterr().err
    assert "\x1b" not in said
    assert "\n  | error: no" in said


def test_a_terminal_gets_a_bar_with_loss_speed_and_time_left(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    progress = Progress(done=10, total=100)
    progress.show({"val_loss": 2.5})
    for loss in (3.0, 2.0):
        progress.show({"epoch": 1, "loss": loss, "tokens_per_s": 12300.0, "seconds": 1.0})
    progress._bar.refresh()
    shown = terminal.getvalue().split("\r")[-1]
    progress.close()
    assert shown.startswith("12/100 |")
    assert shown.rstrip().endswith("epoch 1  loss 2.500  val 2.500  12.3k tokens/s  01:28 left")
