"""Every demo script. The shell runs it with stand-ins that note its commands, which run here."""

import os
import subprocess

import pytest

from tests.commands import ROOT, run_command
from tests.tiny import save_tiny

STAND_IN = '#!/bin/sh\nprintf "%s\\0" "${0##*/}" "$@" END >>"$NOTES"\n'
# Later flags win, so these shorten each run.
SHORT = ["--epoch_steps", "2", "--micro_bsz", "2"]
SHORT_STAGE = ["--my_exit_tokens", "256", "--micro_bsz", "2"]

RESULTS = {
    "lisa": "lisa/rwkv-0.pth",
    "long_context": "long_context/rwkv-0.pth",
    "lora": "lora/rwkv-0.pth",
    "merge_lora": "lora/merged.pth",
    "merge_pissa": "pissa/merged.pth",
    "merge_state": "state/merged.pth",
    "miss": "miss/rwkv-0.pth",
    "pissa": "pissa/rwkv-0.pth",
    "pretrain": "pretrain/rwkv-final.pth",
    "quantized": "quantized/rwkv-0.pth",
    "state": "state/rwkv-0.pth",
    "tour": "tour/merged.pth",
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """One working folder for all scripts, as a user has, so the tiny model is trained once."""
    folder = tmp_path_factory.mktemp("demos")
    for program in ("rwkv-peft", "python"):
        (folder / program).write_text(STAND_IN)
        (folder / program).chmod(0o755)
    return folder


@pytest.fixture
def run_script(home, tmp_path, monkeypatch):
    monkeypatch.chdir(home)
    for variable in ("MODEL", "DATA", "OUT"):
        monkeypatch.delenv(variable, raising=False)

    def run(name, **variables):
        """The exit status of each of the script's commands."""
        notes = tmp_path / "notes"
        notes.write_text("")
        variables |= {"NOTES": str(notes), "PATH": f"{home}:{os.environ['PATH']}"}
        subprocess.run([ROOT / f"demo/{name}.sh"], env=os.environ | variables, check=True)
        commands = [text.split("\0") for text in notes.read_text().split("\0END\0")[:-1]]
        return [run_command(shortened(words)) for words in commands]

    return run


def shortened(words):
    if words[1] != "train":
        return words
    return words + (SHORT_STAGE if "--my_pile_stage" in words else SHORT)


def test_no_script_is_left_out():
    assert {path.stem for path in ROOT.glob("demo/*.sh")} == {*RESULTS, "common"}


@pytest.mark.parametrize("name", RESULTS)
def test_a_script_on_the_bundled_default(run_script, home, name):
    assert set(run_script(name)) == {0}
    assert (home / "out/demo" / RESULTS[name]).is_file()


@pytest.mark.parametrize("name", ["lora", "pretrain"])
def test_a_script_on_ones_own_files(run_script, tmp_path, name):
    variables = {
        "MODEL": str(save_tiny(tmp_path / "my model.pth", "6")),
        "DATA": str(ROOT / "demo/data/prose.jsonl"),
        "OUT": str(tmp_path / "my runs"),
    }
    assert run_script(name, **variables) == [0]
    settings = (tmp_path / "my runs" / name / "settings.yaml").read_text()
    assert "my model.pth" in settings and "prose.jsonl" in settings
    if name == "lora":
        assert run_script(name, **variables) == [2], "a second run must not replace the first"
