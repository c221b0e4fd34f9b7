import shutil

import pytest
import torch

from rwkv_peft.cli.main import main
from rwkv_peft.training import plan
from tests.runs import Job, assert_same_run

NEW = "--load_model 0 --n_layer 2 --n_embd 32 --head_size_a 16 --vocab_size 256"


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Epochs of 3 steps, or 96 tokens."""
    monkeypatch.setattr(plan, "STAGED_EPOCH_SAMPLES", 6)
    return Job.make(tmp_path, characters=600)


def test_stage_one_writes_the_model_that_any_new_run_starts_from(job):
    assert job.train(f"{NEW} --my_pile_stage 1") == 0
    assert job.checkpoints() == ["rwkv-init.pth"]
    assert not (job.folder / "metrics.jsonl").exists()
    assert job.train(f"{NEW} --my_pile_stage 1") == 2
    assert job.train(f"{NEW} --epoch_steps 1") == 2

    direct = job.at("direct")
    assert direct.train(f"{NEW} --epoch_steps 1") == 0
    torch.testing.assert_close(direct.weights("rwkv-init.pth"), job.weights("rwkv-init.pth"))


def test_stage_one_needs_no_data(job):
    assert main(["train", *NEW.split(), "--my_pile_stage", "1", "--proj_dir", str(job.folder)]) == 0
    assert job.weights("rwkv-init.pth")["emb.weight"].shape == (256, 32)


def test_a_stage_runs_through_the_datas_tokens_whatever_epoch_count_says(job):
    assert job.train(f"{NEW} --my_pile_stage 1") == 0
    assert job.train("--load_model 0 --my_pile_stage 3 --epoch_count 99 --epoch_save 0") == 0
    assert job.checkpoints() == ["rwkv-final.pth", "rwkv-init.pth"]
    assert 600 <= sum(job.column("tokens")) < 601 + 32
    assert job.column("lr")[-1] == pytest.approx(1e-3)


def test_a_stage_continues_from_the_newest_checkpoint_on_the_same_curve_and_data(job):
    whole = job.at("whole")
    flags = "--my_pile_stage 2 --my_exit_tokens 250 --warmup_steps 0"
    assert whole.train(flags) == 0
    assert job.train(f"{flags} --my_exit 1") == 0
    assert job.checkpoints() == ["rwkv-0.pth", "rwkv-1.pth"]

    assert job.train(flags) == 0

    assert job.checkpoints() == ["rwkv-0.pth", "rwkv-1.pth", "rwkv-final.pth"]
    assert job.column("step") == list(range(1, 9))
    assert job.column("lr") == whole.column("lr")
    assert job.column("loss")[:7] == whole.column("loss")[:7]


def test_a_stage_resumes_exactly_from_where_it_started(job):
    whole = job.at("whole")
    flags = "--load_model 0 --my_pile_stage 3 --my_exit_tokens 250 --resume"
    for each in (whole, job):
        assert each.train(f"{NEW} --my_pile_stage 1") == 0
    assert whole.train(flags) == 0
    for more in ("--my_exit 0", "", ""):
        assert job.train(f"{flags} {more}") == 0
    assert_same_run(job, whole)


def test_an_adapter_is_continued_but_never_taken_for_the_model(job, capsys):
    whole = job.at("whole")
    flags = "--lora --emb --lora_dropout 0 --my_pile_stage 3 --my_exit_tokens 128 --warmup_steps 0"
    assert whole.train(flags) == 0
    assert job.train(f"{flags} --my_exit 0") == 0
    assert job.train("--my_pile_stage 3") == 2
    assert "would replace" in capsys.readouterr().err
    assert job.train(flags) == 0
    assert job.column("loss") == whole.column("loss")


def test_an_adapter_on_stage_ones_model_trains_the_embedding_head_and_norms(job):
    assert job.train(f"{NEW} --my_pile_stage 1") == 0
    for more in ("--my_exit 0", ""):
        assert (
            job.train(f"--load_model 0 --lora --my_pile_stage 3 --my_exit_tokens 128 {more}") == 0
        )
    assert {"emb.weight", "head.weight", "ln_out.weight"} < set(job.weights("rwkv-final.pth"))


def test_a_new_model_is_known_by_its_weights_and_not_by_its_name(job):
    assert job.train(f"{NEW} --my_pile_stage 1") == 0
    new = shutil.move(job.folder / "rwkv-init.pth", job.model.with_name("new.pth"))
    shutil.copy(job.model, job.folder / "rwkv-init.pth")
    assert job.train("--load_model 0 --lora --my_pile_stage 3 --my_exit_tokens 32") == 0
    assert "emb.weight" not in job.weights("rwkv-final.pth")
    assert job.at("new").train(f"--load_model {new} --lora --epoch_steps 1") == 0
    assert "emb.weight" in job.at("new").weights("rwkv-0.pth")


@pytest.mark.parametrize("method", ["--PISSA", "--lora --lora_parts time"])
def test_a_stage_resumes_from_its_settings_file_in_a_folder_that_has_moved(job, method):
    whole, moved = job.at("whole"), job.at("moved")
    flags = f"{method} --my_pile_stage 3 --my_exit_tokens 250"
    for each in (whole, job):
        assert each.train(f"{NEW} {flags} --my_exit 0") == 0
    assert whole.train(f"{NEW} {flags}") == 0
    assert job.train(f"{NEW} {flags} --my_exit 1") == 0
    job.folder.rename(moved.folder)
    again = ["-c", f"{moved.folder}/settings.yaml", "--proj_dir", str(moved.folder)]
    assert main(["train", *again, "--resume", "--my_exit", "9"]) == 0
    assert_same_run(moved, whole)


def test_a_stage_does_not_discard_steps_that_only_the_resume_state_has(job, capsys):
    flags = "--my_pile_stage 3 --my_exit_tokens 400 --epoch_save 9"
    assert job.train(f"{flags} --my_exit 1") == 0
    (job.folder / "rwkv-1.pth").unlink()  # As if stopped between two checkpoints.
    before = job.contents()
    assert job.train(flags) == 2
    assert "step-6.state" in capsys.readouterr().err
    assert job.contents() == before
    assert job.train(f"{flags} --overwrite") == 0


def test_a_stage_with_no_tokens_left_only_writes_the_final_model(job):
    assert job.train("--my_pile_stage 3 --my_exit 0") == 0
    assert job.train("--my_pile_stage 3 --my_exit_tokens 50") == 0
    torch.testing.assert_close(job.weights("rwkv-final.pth"), job.weights("rwkv-0.pth"))
    assert job.column("step") == [1, 2, 3]


def test_a_wrong_magic_prime_is_refused(job, capsys):
    assert job.train("--my_pile_stage 3 --magic_prime 1001") == 2
    assert "--magic_prime" in capsys.readouterr().err
    assert not job.folder.exists()


def test_a_stage_never_deletes_the_model_that_was_named(job, capsys):
    assert job.train(f"{NEW} --my_pile_stage 2 --my_exit_tokens 64") == 0
    before, final = job.contents(), job.folder / "rwkv-final.pth"
    assert job.train(f"--load_model {final} --my_pile_stage 3 --overwrite") == 2
    assert "would also replace it" in capsys.readouterr().err and job.contents() == before


def test_stage_one_may_start_a_folder_over(job):
    for stage in ("1", "3", "1 --overwrite", "3"):
        assert job.train(f"{NEW} --my_exit_tokens 64 --my_pile_stage {stage}") == 0
    assert job.column("step") == [1, 2]
