"""Two CPU ranks on loopback against one process with both ranks' batches."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.stepping import assert_close_by_name, joined
from tests.tiny import random_tensors, tiny_shape
from tests.training.ranks import PLANS, SCENARIOS, batches_of, play

ROOT = Path(__file__).parents[2]
LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}


def doubled(step):
    return [joined(pair) for pair in zip(batches_of(step, 0), batches_of(step, 1), strict=True)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    tensors = random_tensors(tiny_shape("7"))
    # Small values keep the group norm near its epsilon. Otherwise it multiplies the rounding of a
    # row's first tokens by ten, and the order of a sum decides the test.
    for layer in range(2):
        tensors[f"blocks.{layer}.att.value.weight"] *= 0.05
    torch.save(tensors, folder / "base.pth")
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    return {scenario: play(folder, scenario, doubled) for scenario in SCENARIOS}


def assert_same_play(actual, expected):
    assert [outcome[2] for outcome in actual["outcomes"]] == [False, False, True] * 2
    for ours, theirs in zip(actual["outcomes"], expected["outcomes"], strict=True):
        assert ours[2] or ours == pytest.approx(theirs, 1e-5)
    for part in ("first", "resumed", "trained"):
        assert_close_by_name(actual[part], expected[part], 1e-5)
    assert actual["loss"] == pytest.approx(expected["loss"], 1e-5)
    torch.testing.assert_close(actual["logits"], expected["logits"], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("family", PLANS)
def test_two_ranks_equal_one_with_the_doubled_batch(folder, alone, family):
    """One test for each job: as separate tests, its cases would start it in every test process."""
    if family == "zero" and not find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    command = [sys.executable, "-m", "tests.training.ranks", str(folder), family]
    job = subprocess.run(
        command, cwd=ROOT, env=LOOPBACK, capture_output=True, text=True, timeout=600
    )
    if job.returncode:
        pytest.fail(job.stderr, pytrace=False)
    together = torch.load(folder / f"{family}.out")
    for strategy, scenarios in PLANS[family].items():
        for scenario in scenarios:
            print(strategy, scenario)  # The last line names the case that failed.
            assert_same_play(together[strategy, scenario], alone[scenario])
