import random
import signal

import pytest

from rwkv_peft.training.signals import StopRequest
from tests.interrupted import Moment, run_forked
from tests.runs import Job, assert_same_run

METHODS = {
    "lora": "--lora --lora_dropout 0.2",
    "pissa": "--PISSA",
    "lisa": "--LISA --lisa_r 1 --lisa_k 2",
    "state": "--train_type state",
    "full": "--dropout 0.1 --weight_decay 0.1 --weight_decay_final 0.01",
}


@pytest.mark.parametrize("method", METHODS)
def test_a_run_stopped_once_and_killed_twenty_times_ends_bit_identical(tmp_path, method):
    job = Job.make(tmp_path, version="6")
    whole = job.at("whole")
    flags = f"{METHODS[method]} --epoch_steps 3 --epoch_count 12 --keep_last 2 --resume"
    assert run_forked(whole.words(flags)) == 0

    draw = random.Random(method)
    during_a_save = 0
    for life in range(21):
        # Every other life also writes the state in the middle of its epochs.
        words = job.words(f"{flags} --resume_minutes {life % 2}")
        if life == 10:
            stop = Moment(signal.SIGTERM, str(job.folder / "metrics.jsonl"), nth=14)
            assert run_forked(words, stop) == 128 + signal.SIGTERM
            continue
        delay = draw.choice([0, draw.uniform(0, 0.01)])
        kill = Moment(signal.SIGKILL, str(job.folder), draw.randint(1, 48), delay)
        if life % 7 == 6:
            # Chance alone can miss every save, so some kills aim at a state that is being written.
            kill = Moment(signal.SIGKILL, str(job.folder / "resume" / ".step-"), nth=2)
        assert run_forked(words, kill) == -signal.SIGKILL
        leftovers = job.folder.rglob(".*.partial")
        during_a_save += any(".pth" in p.name or ".state" in p.name for p in leftovers)
    assert during_a_save >= 2
    assert len(job.rows()) > 6

    assert run_forked(job.words(flags)) == 0
    assert_same_run(job, whole)
    assert not list(job.folder.rglob("*.partial"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_step_and_saves_it(tmp_path, capfd, number):
    job = Job.make(tmp_path)
    stop = Moment(number, str(job.folder / "metrics.jsonl"), nth=2)
    assert run_forked(job.words("--lora --epoch_steps 50"), stop) == 128 + number
    done = len(job.rows())
    assert 2 <= done <= 3
    assert (job.folder / f"resume/step-{done}.state").exists()
    assert (job.folder / "loss.png").exists()
    assert job.train("--lora --epoch_steps 50") == 2
    assert "--resume" in capfd.readouterr().err


def test_only_a_later_second_ctrl_c_interrupts_at_once():
    request = StopRequest()
    request.receive(signal.SIGINT, None)
    request.receive(signal.SIGINT, None)
    request.received -= 5
    request.receive(signal.SIGTERM, None)
    with pytest.raises(KeyboardInterrupt):
        request.receive(signal.SIGINT, None)
