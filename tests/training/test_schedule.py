import math
import random

import pytest

from rwkv_peft.config.files import read_config, settings_text
from rwkv_peft.config.optimizer import OptimizerSettings
from rwkv_peft.config.run import RunSettings
from rwkv_peft.config.train import train_settings
from rwkv_peft.training.schedule import Schedule


def schedule(steps, goal=None, earlier=None, **flags):
    flags = {"micro_bsz": 1, "warmup_steps": 0, "lr_init": 1.0, "lr_final": 0.01} | flags
    return Schedule(RunSettings(**flags), 1, steps, goal, earlier)


def rates(plan):
    return [plan.learning_rate(step) for step in range(plan.steps)]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, [1, 0.1, 0.01]),
        ({"lr_final": 0.0}, [1, 0.75, 0.5, 0.25, 0]),
        ({"lr_init": 0.0, "lr_final": 1.0}, [0, 0.5, 1]),
        ({"warmup_steps": 4}, [0.2, 0.4, 0.6, 0.8, 1, 0.1, 0.01]),
        ({"lr_schedule": "cos", "lr_final": 0.0}, [1, 0.75, 0.25, 0]),
        ({"lr_schedule": "cos_decay", "lr_final": 0.5}, [1, 0.75, 0.5]),
        ({"lr_schedule": "wsd", "lr_final": 0.0}, [1] * 9 + [0.5, 0]),
        ({"warmup_steps": 8}, [0.2, 0.3]),
        ({}, [1]),
    ],
)
def test_rates(flags, expected):
    assert rates(schedule(len(expected), **flags)) == pytest.approx(expected)


def test_the_rate_reaches_its_final_value_under_accumulation():
    plan = schedule(10, accumulate_grad_batches=4, epoch_count=2)
    assert plan.steps == 6
    assert rates(plan)[-1] == 0.01


def test_the_default_warmup_follows_the_length():
    assert [schedule(n, warmup_steps=-1).warmup_steps for n in (5, 50, 5000)] == [0, 5, 20]


def test_an_extended_run_goes_on_at_the_final_rate():
    assert rates(schedule(3, earlier=3, epoch_count=2)) == pytest.approx([1, 0.1] + [0.01] * 4)


def test_a_token_count_gives_a_cosine_that_a_later_stage_carries_on():
    whole = rates(schedule(4, goal=10, epoch_count=99))
    assert whole == pytest.approx(
        [0.01 + 0.99 * (1 + math.cos(math.pi * i / 9)) / 2 for i in range(10)]
    )
    assert rates(schedule(4, goal=10, epoch_begin=1)) == whole[4:]
    assert schedule(4, goal=10, epoch_begin=3).steps == 0


def test_my_exit_cuts_the_run_short_without_changing_its_rates():
    whole = schedule(2, epoch_begin=3, epoch_count=5, epoch_save=0)
    cut = schedule(2, epoch_begin=3, epoch_count=5, epoch_save=0, my_exit=4)
    assert rates(cut) == rates(whole)[:4]
    assert [cut.saves_epoch(step) for step in range(4)] == [False, False, False, True]


def test_weight_decay_moves_exponentially():
    moving = OptimizerSettings(weight_decay=0.1, weight_decay_final=0.001)
    assert [schedule(3).weight_decay(step, moving) for step in range(3)] == pytest.approx(
        [0.1, 0.01, 0.001]
    )
    assert schedule(3).weight_decay(2, OptimizerSettings(weight_decay=0.1)) == 0.1


def test_saves_come_in_the_first_epoch_every_few_and_in_the_last():
    plan = schedule(2, epoch_begin=5, epoch_count=8, epoch_save=3)
    assert [plan.epoch(s) for s in range(plan.steps) if plan.saves_epoch(s)] == [5, 8, 11, 12]
    assert [plan.checkpoint_count(first) for first in (0, 1, 2, 15, 16)] == [4, 4, 3, 1, 0]


@pytest.mark.parametrize("seed", range(30))
def test_any_layout_reads_each_sample_once_and_steps_do_not_depend_on_it(seed):
    draw = random.Random(seed).randint
    size, rounds, ranks, samples, begin = (
        draw(1, 5),
        draw(1, 3),
        draw(1, 4),
        draw(1, 90),
        draw(0, 2),
    )
    length = {"epoch_count": 2, "epoch_begin": begin}
    spread = Schedule(
        RunSettings(micro_bsz=size, accumulate_grad_batches=rounds, **length), ranks, samples
    )
    single = Schedule(RunSettings(micro_bsz=size * rounds * ranks, **length), 1, samples)
    read = []
    for step in range(spread.steps):
        shares = [spread.micro_batches(step, rank) for rank in range(ranks)]
        assert len(set(map(len, shares))) == 1
        indices = sorted(index for share in shares for batch in share for index in batch)
        assert [indices] == [list(batch) for batch in single.micro_batches(step, 0)]
        read += indices
    assert read == list(range(begin * samples, (begin + 2) * samples))
    assert spread.samples == len(read)


@pytest.mark.parametrize(
    ("typed", "steps"), [("1", [1, 2, 3, 4]), ("1.0", [4]), ("0.5", [2, 4]), ("3.0", [3, 4])]
)
def test_the_validation_interval_means_what_it_does_in_lightning(tmp_path, typed, steps):
    settings = train_settings({"load_model": "a", "data_file": "b", "val_check_interval": typed})
    saved = tmp_path / "settings.yaml"
    saved.write_text(settings_text(settings))
    for run in (settings.run, train_settings(read_config(saved)).run):
        plan = Schedule(run, 1, epoch_samples=4 * run.micro_bsz)
        assert [step + 1 for step in range(4) if plan.validates(step)] == steps
