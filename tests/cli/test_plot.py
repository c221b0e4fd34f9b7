import json

import matplotlib
import numpy as np
import pytest

from rwkv_peft.cli.main import main
from rwkv_peft.training.plot import Curves

ROWS = [
    {"step": 0, "epoch": 0, "val_loss": 4.0},
    {"step": 1, "epoch": 0, "loss": 3.5},
    {"step": 2, "epoch": 0, "loss": None, "skipped": True},
    {"step": 3, "epoch": 0, "loss": 3.0, "val_loss": 3.25},
]
TEXT = "".join(json.dumps(row) + "\n" for row in ROWS)


def run_with(folder, text):
    folder.mkdir()
    (folder / "metrics.jsonl").write_bytes(text.encode())
    return folder


@pytest.mark.parametrize(
    "text",
    [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n\r\n"), TEXT.rstrip(), TEXT + '{"step": 4, "ep'],
    ids=["clean", "edited", "no-final-newline", "live"],
)
def test_curves_leave_out_skipped_steps(tmp_path, text):
    curves = Curves.read(run_with(tmp_path / "run", text) / "metrics.jsonl")
    np.testing.assert_array_equal(curves.training, [[1, 3.5], [3, 3.0]])
    np.testing.assert_array_equal(curves.validation, [[0, 4.0], [3, 3.25]])


def test_runs_are_compared_under_their_names_as_plain_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(matplotlib.rcParams, "svg.fonttype", "none")
    names = ["_first", "$x^$"]
    for name in names:
        run_with(tmp_path / name, TEXT)
    assert main(["plot", *names, "--output", "both.svg"]) == 0
    for name in names:
        assert f">{name}: validation (lowest 3.250)<" in (tmp_path / "both.svg").read_text()


@pytest.mark.parametrize(
    ("text", "output", "cause"),
    [
        (None, "a.png", "does not exist"),
        ("", "a.png", "no loss yet"),
        (TEXT + "oops\n", "a.png", "line 5"),
        (TEXT, "a.pth", ".png"),
        (TEXT, "missing/a.png", "Cannot write"),
    ],
)
def test_mistakes_get_one_message(tmp_path, capsys, text, output, cause):
    if text is not None:
        run_with(tmp_path / "run", text)
    assert main(["plot", str(tmp_path / "run"), "--output", str(tmp_path / output)]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / output).exists()
