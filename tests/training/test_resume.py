import errno
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from rwkv_peft.checkpoints import write
from rwkv_peft.training import resume
from tests.runs import REAL_TEXT, Job, assert_same_run
from tests.tiny import save_tiny

FLAGS = "--lora --lora_dropout 0.2 --epoch_steps 2 --epoch_count 3 --val_split 0.05"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    job = Job.make(tmp_path_factory.mktemp("whole"))
    assert job.train(FLAGS) == 0
    return job


@pytest.fixture(scope="module")
def paused(whole):
    job = whole.at("paused")
    assert job.train(f"{FLAGS} --my_exit 1") == 0
    return job


@pytest.fixture
def job(paused, tmp_path):
    """A run with one of its three epochs to go."""
    return Job(paused.model, paused.data, shutil.copytree(paused.folder, tmp_path / "out"))


def test_an_empty_folder_starts_afresh_and_a_finished_run_stays_as_it_is(whole, tmp_path, capsys):
    job = Job(whole.model, whole.data, tmp_path / "out")
    assert job.train(f"{FLAGS} --resume") == 0
    assert "afresh" in capsys.readouterr().err
    assert job.train(f"{FLAGS} --resume") == 0
    assert_same_run(job, whole)


def test_a_deleted_checkpoint_is_not_recommended(whole, tmp_path, capsys):
    job = Job(whole.model, whole.data, shutil.copytree(whole.folder, tmp_path / "out"))
    for name in ("rwkv-1.pth", "rwkv-2.pth"):
        (job.folder / name).unlink()
    assert job.train(f"{FLAGS} --resume") == 0
    assert f"checkpoint is {job.folder / 'rwkv-0.pth'}" in capsys.readouterr().err
    (job.folder / "rwkv-0.pth").unlink()
    assert job.train(f"{FLAGS} --resume") == 0
    assert "checkpoints are no longer in" in capsys.readouterr().err


def test_the_recorded_seed_is_taken_and_files_may_move(job, whole, tmp_path):
    moved = Job(shutil.copy(job.model, tmp_path), shutil.copy(job.data, tmp_path), job.folder)
    assert moved.train(f"{FLAGS} --resume --random_seed -1 --grad_cp 1") == 0
    assert_same_run(job, whole)


def test_the_same_batch_may_be_split_differently(job):
    flags = "--micro_bsz 1 --accumulate_grad_batches 2 --epoch_steps 4"
    assert job.train(f"{FLAGS} --resume {flags}") == 0
    assert job.column("tokens") == [32] * 6


def test_a_larger_epoch_count_extends_the_run_at_the_final_rate(job, whole):
    assert job.train(f"{FLAGS} --resume --epoch_count 4") == 0
    assert job.train(f"{FLAGS} --resume --epoch_count 5") == 0
    assert job.column("lr") == whole.column("lr") + [1e-3] * 4
    assert job.column("loss")[:6] == whole.column("loss")
    assert [line[0] for line in job.epoch_lines()] == list("01234")


@pytest.mark.parametrize(
    "change",
    [
        "--lr_init 0.02",
        "--lora_alpha 4",
        "--micro_bsz 4",
        "--epoch_steps 3",
        "--epoch_count 2",
        "--ctx_len 8",
        "--random_seed 2",
        "--beta2 0.9",
        "--my_exit 0",
        "--precision bf16",
        "--lora_r 4",
        "--lora_parts att,ffn,ln,time",
        "--emb",
        "--quant int8",
        "--lr_schedule cos",
    ],
)
def test_a_change_that_would_alter_the_run_is_refused_by_name(job, capsys, change):
    before = job.contents()
    assert job.train(f"{FLAGS} --resume {change}") == 2
    assert change.split()[0] in capsys.readouterr().err.splitlines()[-1]
    assert job.contents() == before


def test_the_same_settings_may_be_spelt_differently(job, whole):
    spelt = "--lora_r 8 --lora_alpha 32 --lora_parts time,ln,att --lr_schedule exp --quant none"
    assert job.train(f"{FLAGS} --resume {spelt}") == 0
    assert_same_run(job, whole)


def test_a_run_that_saved_nothing_may_start_again_with_other_flags(whole, tmp_path, monkeypatch):
    job = Job(whole.model, whole.data, tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr("rwkv_peft.training.step.Stepper.step", Mock(side_effect=MemoryError))
        assert job.train(f"{FLAGS} --resume --PISSA --micro_bsz 8") == 2
    assert job.train(f"{FLAGS} --resume --PISSA --lora_r 2") == 0
    assert job.weights("init_lora.pth")["blocks.0.att.key.init_lora_A"].shape == (2, 32)


@pytest.mark.parametrize("name", ["rwkv-init.pth", "init_lora.pth"])
def test_a_lost_initial_file_is_made_again_and_another_runs_is_refused(
    whole, tmp_path, capsys, name
):
    job = Job(whole.model, whole.data, tmp_path / "out")
    other = job.at("other")
    flags = "--load_model 0 --n_layer 2 --n_embd 32 --head_size_a 16 --PISSA --epoch_steps 1"
    assert job.train(flags) == other.train(f"{flags} --random_seed 2") == 0
    own = job.weights(name)
    shutil.copy(other.folder / name, job.folder)
    before = job.contents()
    assert job.train(f"{flags} --resume --epoch_count 2") == 2
    assert "another run's" in capsys.readouterr().err and job.contents() == before
    (job.folder / name).unlink()
    assert job.train(f"{flags} --resume --epoch_count 2") == 0
    torch.testing.assert_close(job.weights(name), own, rtol=0, atol=0)


def test_losses_on_other_validation_data_do_not_choose_the_best(whole, tmp_path, capsys):
    job = Job(whole.model, whole.data, tmp_path / "out")
    (tmp_path / "easy.txt").write_text(REAL_TEXT[:200])
    (tmp_path / "hard.txt").write_text("¿ÐÞ" * 20, encoding="utf-8")
    flags = "--epoch_steps 4 --keep_last 1 --resume --validation_data_file"
    assert job.train(flags, tmp_path / "easy.txt") == 0
    assert job.train(f"--epoch_count 2 {flags}", tmp_path / "hard.txt") == 0
    assert job.column("val_loss")[-1] > job.column("val_loss")[-2]
    assert f"best checkpoint is {job.folder}/rwkv-1.pth" in capsys.readouterr().err
    assert job.checkpoints() == ["rwkv-0.pth", "rwkv-1.pth"]


def test_a_damaged_first_state_leads_back_to_the_start(whole, tmp_path):
    job = Job(whole.model, whole.data, tmp_path / "out")
    assert job.train(f"{FLAGS} --my_exit 0") == 0
    (job.folder / "rwkv-0.pth").unlink()
    (job.folder / "resume/step-2.state").write_bytes(b"PK")
    assert job.train(f"{FLAGS} --resume") == 0
    assert_same_run(job, whole)


def test_a_new_model_with_a_character_vocabulary_resumes(whole, tmp_path):
    job = Job(whole.model, whole.data, tmp_path / "out")
    straight = job.at("straight")
    flags = "--load_model 0 --n_layer 2 --n_embd 32 --head_size_a 16 --tokenizer chars --PISSA"
    flags += " --optimizer adamw8bit --epoch_steps 2 --epoch_count 2"
    assert straight.train(flags) == 0
    assert job.train(f"{flags} --my_exit 0") == 0
    assert job.train(f"{flags} --resume") == 0
    assert_same_run(job, straight)


def test_other_data_or_another_base_is_refused(job, tmp_path, capsys):
    (tmp_path / "text.txt").write_text(REAL_TEXT[1:4001])
    assert Job(job.model, tmp_path / "text.txt", job.folder).train(f"{FLAGS} --resume") == 2
    assert "--data_file" in capsys.readouterr().err
    other = save_tiny(tmp_path / "base.pth", "7", seed=1)
    assert Job(other, job.data, job.folder).train(f"{FLAGS} --resume") == 2
    assert "checksum of --load_model" in capsys.readouterr().err


def test_checkpoints_without_a_state_are_refused(job, capsys):
    shutil.rmtree(job.folder / "resume")
    assert job.train(f"{FLAGS} --resume") == 2
    assert "no resume state" in capsys.readouterr().err


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[:20000] + bytes(2000) + data[22000:],
    ],
    ids=["truncated", "empty", "zeroed"],
)
def test_a_damaged_latest_state_is_reported_and_the_previous_one_used(job, whole, capsys, damage):
    latest = job.folder / "resume/step-4.state"
    latest.write_bytes(damage(latest.read_bytes()))
    assert job.train(f"{FLAGS} --resume") == 0
    assert f"{latest} is truncated or damaged" in capsys.readouterr().err
    assert_same_run(job, whole)


@pytest.mark.parametrize("victim", ["rwkv-2.pth", "step-6.state"])
def test_a_full_disk_is_reported_and_leaves_the_previous_save_usable(
    job, whole, capsys, monkeypatch, victim
):
    add_entry = write._add_entry

    def fill_up(archive, file, name, data):
        if victim in file.name and file.tell() > 5000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        add_entry(archive, file, name, data)

    with monkeypatch.context() as patch:
        patch.setattr(write, "_add_entry", fill_up)
        assert job.train(f"{FLAGS} --resume") == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert victim in message
    assert "No space left" in message
    assert not list(job.folder.rglob(f"*{victim}*"))

    assert job.train(f"{FLAGS} --resume") == 0
    assert "resuming after step 4" in capsys.readouterr().err
    assert_same_run(job, whole)


def test_a_half_written_log_line_is_dropped(job, whole):
    for name, rest in (("metrics.jsonl", '{"step": 5, "epo'), ("train_log.txt", "2 5.1")):
        with (job.folder / name).open("a") as file:
            file.write(rest)
    assert job.train(f"{FLAGS} --resume") == 0
    assert_same_run(job, whole)


def test_a_state_of_another_format_version_is_refused(job, capsys, monkeypatch):
    monkeypatch.setattr(resume, "FORMAT_VERSION", 2)
    assert job.train(f"{FLAGS} --resume") == 2
    assert "format version 1" in capsys.readouterr().err


def test_a_state_cannot_run_code(job, tmp_path, capsys):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for state in (job.folder / "resume").iterdir():
        torch.save({"run.json": Touch()}, state)
    assert job.train(f"{FLAGS} --resume") == 2
    assert "No resume state" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
