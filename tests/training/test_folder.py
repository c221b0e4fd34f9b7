"""Runs that follow one another in a folder, and what later commands find there."""

import json
import shutil

import pytest

from rwkv_peft.cli.main import main
from tests.data_files import write_binidx
from tests.exporting import byte_level_bpe
from tests.runs import Job
from tests.tiny import save_tiny


@pytest.fixture
def job(tmp_path):
    return Job.make(tmp_path, characters=200)


def test_overwrite_spares_the_starting_point_of_checkpoints_that_stay(job, capsys):
    assert job.train("--PISSA") == 0
    before = job.contents()
    assert job.train("--PISSA --epoch_begin 1 --overwrite --random_seed 2") == 2
    assert "rwkv-0.pth was made from" in capsys.readouterr().err and job.contents() == before


def test_a_merged_model_is_not_in_the_way_of_later_epochs(job, capsys):
    merged = job.folder / "rwkv-merged.pth"
    assert job.train("--lora --merge 1") == 0
    first = merged.read_bytes()
    assert job.train("--lora --epoch_begin 1 --lora_load", job.folder / "rwkv-0.pth") == 0
    assert "stays as it is" in capsys.readouterr().err and merged.read_bytes() == first
    assert job.train("--lora --epoch_begin 2 --merge 1") == 2
    assert job.train("--lora --epoch_begin 2 --merge 1 --overwrite --load_model", merged) == 2
    assert job.train("--lora --epoch_begin 2 --load_model", merged) == 0
    assert job.train("--lora --epoch_begin 3 --merge 1 --overwrite") == 2
    assert "rwkv-2.pth was made from" in capsys.readouterr().err and merged.read_bytes() == first


def test_a_log_outlives_its_checkpoints(job, capsys):
    assert job.train("--lora") == 0
    shutil.rmtree(job.folder / "resume")
    (job.folder / "rwkv-0.pth").unlink()
    assert job.train("--lora") == 2
    assert "train_log.txt" in capsys.readouterr().err
    assert job.train("--lora --overwrite") == 0


def test_a_token_count_that_earlier_epochs_cover_is_refused(job, capsys):
    assert job.train("--lora --epoch_begin 5 --my_exit_tokens 64") == 2
    assert "counts from epoch 0" in capsys.readouterr().err and not job.folder.exists()


def test_a_run_inside_its_data_folder_resumes(job, tmp_path):
    (tmp_path / "data").mkdir()
    shutil.copy(job.data, tmp_path / "data")
    job = Job(job.model, tmp_path / "data", tmp_path / "data/out")
    assert job.train("--lora") == job.train("--lora --resume --epoch_count 2") == 0


@pytest.mark.parametrize(("method", "kind"), [("full", "bpe"), ("lora", "bpe"), ("lora", "chars")])
def test_later_commands_take_the_tokenizer_that_the_run_had(job, tmp_path, capsys, method, kind):
    """The vocabulary's size would say `world`."""

    def loss(*words, data=job.data):
        capsys.readouterr()
        status = main(["eval", "--data_file", str(data), "--json", *map(str, words)])
        return capsys.readouterr().err if status else json.loads(capsys.readouterr().out)["loss"]

    save_tiny(job.model, "7", vocab_size=65536)
    if kind == "bpe":
        byte_level_bpe(tmp_path / "own.json")
    else:
        (tmp_path / "own.json").write_text(json.dumps({n: chr(n) for n in range(128)}))
    flags = f"--epoch_steps 1 --validation_data_file {job.data}" + " --lora" * (method == "lora")
    assert job.train(flags, "--tokenizer", tmp_path / "own.json") == 0
    (tmp_path / "own.json").unlink()
    checkpoint = job.folder / "rwkv-0.pth"
    tuned = ["--load_model", *([job.model, "--adapter"] * (method == "lora")), checkpoint]
    expected = job.column("val_loss")[-1]
    assert loss(*tuned) == pytest.approx(expected, 1e-5)

    later = job.at("later")
    assert (
        later.train(flags, "--lora_load" if method == "lora" else "--load_model", checkpoint) == 0
    )
    assert later.column("val_loss")[0] == pytest.approx(expected, 1e-5)

    (copy,) = job.folder.glob("tokenizer-*.json")
    copy.unlink()
    assert f"Put its run's {copy.name} beside it" in loss(*tuned)
    tokens = write_binidx(tmp_path / "tokens", [list(range(100))])
    assert loss(*tuned, data=tokens) > 0
