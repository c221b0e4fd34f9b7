"""Two CPU ranks on loopback against one process with both ranks' batches."""

import functools
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.stepping import assert_close_by_name, joined
from tests.tiny import save_tiny
from tests.training.ranks import PLANS, SCENARIOS, batches_of, play

ROOT = Path(__file__).parents[2]
LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}


def doubled(step):
    return [joined(pair) for pair in zip(batches_of(step, 0), batches_of(step, 1), strict=True)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    save_tiny(folder / "base.pth", "7")
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    return {scenario: play(folder, scenario, doubled) for scenario in SCENARIOS}


@pytest.fixture(scope="module")
def together(folder, alone):
    @functools.cache
    def run(family):
        command = [sys.executable, "-m", "tests.training.ranks", str(folder), family]
        return subprocess.run(
            command, cwd=ROOT, env=LOOPBACK, capture_output=True, text=True, timeout=600
        )

    def results(family):
        if run(family).returncode:
            pytest.fail(run(family).stderr, pytrace=False)
        return torch.load(folder / f"{family}.out")

    return results


@pytest.mark.parametrize(
    ("family", "strategy", "scenario"),
    [
        (f, s, each)
        for f, plan in PLANS.items()
        for s, scenarios in plan.items()
        for each in scenarios
    ],
)
def test_two_ranks_equal_one_with_the_doubled_batch(alone, together, family, strategy, scenario):
    if family == "zero" and not find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    actual, expected = together(family)[strategy, scenario], alone[scenario]
    assert [outcome[2] for outcome in actual["outcomes"]] == [False, False, True] * 2
    for ours, theirs in zip(actual["outcomes"], expected["outcomes"], strict=True):
        assert ours[2] or ours == pytest.approx(theirs, 1e-5)
    for part in ("first", "resumed", "trained"):
        assert_close_by_name(actual[part], expected[part], 1e-5)
    assert actual["loss"] == pytest.approx(expected["loss"], 1e-5)
    torch.testing.assert_close(actual["logits"], expected["logits"], atol=1e-5, rtol=1e-5)
