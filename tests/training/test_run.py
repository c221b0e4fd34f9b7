import json
import math
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import datetime
from statistics import fmean
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from rwkv_peft.cli.main import main, subcommand_parser
from rwkv_peft.cli.train import settings_from
from rwkv_peft.errors import UserError
from rwkv_peft.training import step
from rwkv_peft.training.folder import RunFolder
from rwkv_peft.training.plan import plan_run
from rwkv_peft.training.plot import Curves
from rwkv_peft.training.run import prepared
from tests.runs import REAL_TEXT, Job, assert_same_run
from tests.tiny import save_tiny

SHORT = "--lora --epoch_steps 2"


@pytest.fixture
def job(tmp_path):
    return Job.make(tmp_path)


def evaluated(capsys, *words):
    capsys.readouterr()
    assert main(["eval", "--json", "--accelerator", "cpu", *map(str, words)]) == 0
    return json.loads(capsys.readouterr().out)["loss"]


def test_a_run_learns_stops_and_writes_its_files(job, capsys):
    assert job.train("--lora --emb --epoch_steps 5 --epoch_count 4 --epoch_save 2") == 0

    assert job.checkpoints() == ["rwkv-0.pth", "rwkv-2.pth", "rwkv-3.pth"]
    assert json.loads((job.folder / "rwkv-3.json").read_text())["method"] == "lora"
    assert job.column("step") == list(range(1, 21))
    assert job.column("epoch") == [epoch for epoch in range(4) for _ in range(5)]
    assert set(job.column("tokens")) == {32}
    assert min(job.column("tokens_per_s") + job.column("grad_norm")) > 0
    losses = job.column("loss")
    assert fmean(losses[-5:]) < fmean(losses[:5]) - 0.5
    for epoch, line in enumerate(job.epoch_lines()):
        mean = fmean(losses[5 * epoch : 5 * epoch + 5])
        expected = [epoch, mean, math.exp(mean), job.column("lr")[5 * epoch + 4]]
        assert list(map(float, line[:4])) == pytest.approx(expected, rel=1e-5)
        datetime.fromisoformat(" ".join(line[4:6]))
    assert epoch == 3
    assert (job.folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    said = capsys.readouterr().err
    assert "sees 40 of" in said
    assert "Step 20/20" in said
    assert "\r" not in said
    assert "\x1b" not in said

    command = shlex.split(said.splitlines()[-1])
    assert str(job.folder / "rwkv-3.pth") in command
    assert main([*command[command.index("generate") :], "--max_tokens", "2"]) == 0


def test_an_epoch_is_one_pass_in_which_each_token_counts_once(job):
    texts = [REAL_TEXT[50 * n : 50 * n + 5 + 7 * n].strip() for n in range(7)]
    data = job.data.with_name("documents.jsonl")
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    job = Job(job.model, data, job.folder)

    assert job.train("--lora --epoch_count 2 --micro_bsz 3 --accumulate_grad_batches 2") == 0

    for epoch in range(2):
        counted = sum(row["counted_tokens"] for row in job.rows() if row["epoch"] == epoch)
        assert counted == sum(map(len, texts))


def test_accumulation_gives_the_run_of_one_large_batch(job):
    large = job.at("large")
    flags = "--lora --lora_dropout 0 --lr_init 1e-3 --lr_final 1e-5"
    assert large.train(f"{flags} --micro_bsz 6 --epoch_steps 3") == 0
    assert job.train(f"{flags} --micro_bsz 2 --accumulate_grad_batches 3 --epoch_steps 9") == 0

    assert job.column("lr") == large.column("lr") == pytest.approx([1e-3, 1e-4, 1e-5])
    for name in ("loss", "grad_norm"):
        assert job.column(name) == pytest.approx(large.column(name), rel=1e-5)


def test_a_step_is_read_only_after_the_next_is_queued(job, monkeypatch):
    events = []
    for owner, name in ((step.Stepper, "step"), (step.StepResult, "read")):
        method = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, f=method, name=name: events.append(name) or f(*args)
        )
    parser, _ = subcommand_parser("train")
    plan = plan_run(settings_from(parser.parse_args(job.words("--lora --epoch_steps 9")[1:])))
    assert not job.folder.exists()

    with prepared(plan) as loop:
        loop.run(until=3)

    assert events == ["step", "step", "read", "step", "read", "read"]
    assert job.column("step") == [1, 2, 3]
    assert job.checkpoints() == []


def test_validation_equals_eval_and_keep_last_spares_the_best(job, capsys):
    held_out = job.data.with_name("held.txt")
    held_out.write_text(REAL_TEXT[5000:5300])
    # The rate climbs until training does harm, so an early epoch is the best.
    flags = "--PISSA --emb --epoch_steps 3 --epoch_count 5 --lr_init 1e-2 --lr_final 3"
    flags += " --val_check_interval 4 --keep_last 1 --validation_data_file"
    assert job.train(flags, held_out) == 0
    said = capsys.readouterr().err

    rows = {row["step"]: row for row in job.rows("val_loss")}
    assert list(rows) == [0, 3, 4, 6, 8, 9, 12, 15]
    assert rows[3]["val_perplexity"] == pytest.approx(math.exp(rows[3]["val_loss"]))
    best = min(range(5), key=lambda epoch: rows[3 * epoch + 3]["val_loss"])
    assert best < 4
    assert job.checkpoints() == ["init_lora.pth", f"rwkv-{best}.pth", "rwkv-4.pth"]
    assert len(list(job.folder.glob("*.json"))) == 2
    assert f"best checkpoint is {job.folder}/rwkv-{best}.pth" in said
    words = ["--load_model", job.model, "--data_file", held_out]
    assert rows[0]["val_loss"] == pytest.approx(evaluated(capsys, *words), abs=1e-4)
    tuned = evaluated(capsys, *words, "--adapter", job.folder / f"rwkv-{best}.pth")
    assert rows[3 * best + 3]["val_loss"] == pytest.approx(tuned, abs=1e-4)


def test_validating_and_sampling_do_not_change_training(job):
    plain = job.at("plain")
    flags = "--lora --lora_dropout 0.3 --epoch_steps 2"
    assert plain.train(flags) == 0
    assert job.train(f"{flags} --val_check_interval 1 --sample_prompt The") == 0

    assert [text[:3] for text in job.column("sample")] == ["The"] * 3
    torch.testing.assert_close(
        job.weights("rwkv-0.pth"), plain.weights("rwkv-0.pth"), rtol=0, atol=0
    )


def test_merge_writes_the_tuned_model_beside_the_adapter(job, capsys):
    assert job.train(f"{SHORT} --merge 1") == 0

    data = ["--data_file", job.data]
    merged = evaluated(capsys, "--load_model", job.folder / "rwkv-merged.pth", *data)
    adapted = evaluated(
        capsys, "--load_model", job.model, "--adapter", job.folder / "rwkv-0.pth", *data
    )
    assert merged == pytest.approx(adapted, abs=1e-4)


def test_the_saved_settings_repeat_a_run_whose_seed_was_drawn(job):
    again = job.at("again")
    assert job.train(f"{SHORT} --random_seed -1") == 0
    saved = str(job.folder / "settings.yaml")
    assert main(["train", "-c", saved, "--proj_dir", str(again.folder)]) == 0
    assert_same_run(again, job)


def test_a_dry_run_prints_the_plan_and_writes_nothing(job, capsys):
    assert job.train("--lora --epoch_steps 7 --epoch_count 3 --dry_run --accelerator gpu") == 0
    plan = capsys.readouterr().out
    assert "21 steps" in plan
    assert "GiB" in plan
    assert not job.folder.exists()


def test_the_same_command_twice_is_refused_until_overwrite(job, capsys):
    assert job.train(f"{SHORT} --epoch_count 3") == 0
    before = job.contents()
    capsys.readouterr()

    assert job.train(SHORT) == 2
    said = capsys.readouterr().err
    assert "--resume" in said
    assert "--overwrite" in said
    assert job.contents() == before

    assert job.train(f"{SHORT} --overwrite") == 0
    assert job.checkpoints() == ["rwkv-0.pth"]
    assert job.column("step") == [1, 2]
    assert len(job.epoch_lines()) == 1


def test_overwrite_never_deletes_the_file_that_the_run_starts_from(job, capsys):
    assert job.train(SHORT) == 0
    before = job.contents()
    assert job.train(f"{SHORT} --overwrite --lora_load", job.folder / "rwkv-0.pth") == 2
    assert "--epoch_begin" in capsys.readouterr().err
    assert job.contents() == before


def test_epoch_begin_carries_on_in_the_same_folder_with_new_data(job):
    whole = job.at("whole")
    flags = "--PISSA --epoch_steps 2 --lr_init 0 --lr_final 0"
    assert whole.train(f"{flags} --epoch_count 2") == 0
    assert job.train(flags) == 0
    start = (job.folder / "init_lora.pth").read_bytes()

    assert job.train(f"{flags} --epoch_begin 1 --lora_load", job.folder / "rwkv-0.pth") == 0

    assert_same_run(job, whole)
    assert (job.folder / "init_lora.pth").read_bytes() == start


def test_a_run_that_died_before_its_first_save_is_not_in_the_way(job, monkeypatch, capsys):
    def run_out(*args):
        torch.empty(2**60, dtype=torch.uint8)

    with monkeypatch.context() as patch:
        patch.setattr(step.Stepper, "step", run_out)
        assert job.train("--PISSA --epoch_steps 2 --lora_r 8") == 2
    assert "memory ran out" in capsys.readouterr().err
    assert job.train("--PISSA --epoch_steps 2 --lora_r 4") == 0
    assert {min(tensor.shape) for tensor in job.weights("init_lora.pth").values()} == {4}


@pytest.mark.parametrize("flag", ["", "--resume", "--overwrite"])
def test_a_second_live_run_is_refused(job, capsys, flag):
    with RunFolder(job.folder).held():
        assert job.train(f"{SHORT} {flag}") == 2
    assert "Another run" in capsys.readouterr().err
    assert job.contents() == {}


def test_free_space_is_checked_first(job, capsys, monkeypatch):
    def leave(free):
        usage = shutil.disk_usage(job.model)._replace(free=free)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)

    reference = job.at("reference")
    assert reference.train("--epoch_steps 2") == 0
    checkpoint = (reference.folder / "rwkv-0.pth").stat().st_size

    leave(3 * checkpoint)
    assert job.train("--epoch_steps 2") == 2
    assert "free" in capsys.readouterr().err
    assert not job.folder.exists()

    leave(20 * checkpoint)
    for flags, warned in (("", True), ("--keep_last 2", False)):
        assert job.train(f"--epoch_steps 2 --epoch_count 50 --dry_run {flags}") == 0
        assert ("--keep_last" in capsys.readouterr().err) == warned


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--load_model missing.pth", "missing.pth"),
        ("--n_embd 64", "--n_embd"),
        ("--ctx_len 9000", "too short"),
        ("--lora_load rwkv-O.pth", "rwkv-O.pth"),
        ("--val_check_interval 5", "--val_split"),
        ("--val_split 0.1 --val_check_interval 2.5", "whole number"),
        ("--resume --overwrite", "only one"),
        ("--epoch_begin 3 --my_exit 2", "--my_exit"),
        ("--my_pile_stage 1", "--load_model"),
    ],
)
def test_a_mistake_is_one_message_and_nothing_is_written(job, capsys, flags, cause):
    assert job.train(f"--lora {flags}") == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
    assert not job.folder.exists()


def test_a_file_in_the_folders_place_is_refused(job, capsys):
    assert job.train("--lora --proj_dir", job.data / "out") == 2
    assert "not a folder" in capsys.readouterr().err


def test_checks_do_not_wait_for_lightning():
    code = "import sys, rwkv_peft.training.run; sys.exit('lightning' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_bad_steps_are_skipped_and_several_in_a_row_stop_the_run(job, capsys, monkeypatch):
    from rwkv_peft.models.rwkv import RWKV

    calls = iter(range(1, 100))
    forward = RWKV.forward

    def spoiled(*args, **kwargs):
        hidden, state = forward(*args, **kwargs)
        number = next(calls)
        return hidden * (math.nan if number == 2 or number > 3 else 1), state

    flags = "--lora --lr_final 1e-2 --warmup_steps 0 --epoch_steps"
    monkeypatch.setattr(RWKV, "forward", spoiled)
    assert job.train(f"{flags} 30") == 2
    assert "Step 2 was skipped" in capsys.readouterr().err
    assert [row["step"] for row in job.rows() if row["loss"] is not None] == [1, 3]
    assert [row["step"] for row in job.rows("skipped")][:6] == [2, 4, 5, 6, 7, 8]

    calls = iter(range(1, 100))
    three = job.at("three")
    assert three.train(f"{flags} 3") == 0
    good = job.weights("rwkv-last-good.pth")
    torch.testing.assert_close(good, three.weights("rwkv-0.pth"), rtol=0, atol=0)

    monkeypatch.undo()
    assert job.train(f"{flags} 30 --resume") == 0
    assert job.column("step") == list(range(1, 31))


def test_a_loss_at_chance_is_warned_about_and_a_good_one_is_not(tmp_path, capsys, fixtures):
    job = Job.make(tmp_path)
    assert job.train("--lora --lr_init 1e-6 --epoch_steps 2") == 0
    assert "--tokenizer" in capsys.readouterr().err
    trained = Job(fixtures / "models/rwkv4.pth", job.data, tmp_path / "trained")
    assert trained.train("--lora --lr_init 1e-6 --epoch_steps 2") == 0
    assert "at random" not in capsys.readouterr().err


def test_spaces_and_chinese_in_paths_work_in_the_c_locale(tmp_path):
    (tmp_path / "我的 模型").mkdir()
    job = Job.make(tmp_path / "我的 模型").at("输出 $x$")
    assert job.train(SHORT) == 0
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "rwkv_peft", *job.words(f"{SHORT} --epoch_count 2 --resume")]
    done = subprocess.run(command, env=os.environ | plain, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert job.column("step") == [1, 2, 3, 4]


def test_a_token_that_the_probes_missed_stops_the_run_with_its_work_saved(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("rwkv_peft.data.corpus.probes", lambda length: [])
    job = replace(Job.make(tmp_path), data=tmp_path / "tokens.npy")
    tokens = np.arange(200, dtype=np.int32)
    tokens[100] = 256
    np.save(job.data, tokens)
    assert job.train("--lora --data_shuffle 0") == 2
    assert "token 256 at position 100" in capsys.readouterr().err
    assert job.column("step") == [1, 2, 3]
    assert job.checkpoints() == ["rwkv-last-good.pth"]
    assert job.train("--lora --data_shuffle 0 --resume") == 2
    assert "resuming after step 3" in capsys.readouterr().err


def test_the_users_own_files_in_the_folder_are_kept(tmp_path):
    job = Job.make(tmp_path)
    job.folder.mkdir()
    own = [job.folder / name for name in ("settings.yaml", ".download.partial")]
    for path in own:
        path.write_text("lora_r: 4  # enough\n")
    assert job.train(f"--lora --epoch_steps 1 -c {own[0]}") == 0
    assert [path.read_text() for path in own] == ["lora_r: 4  # enough\n"] * 2
    assert "lora_r: 4" in (job.folder / "settings-resolved.yaml").read_text()


def test_another_programs_metrics_are_not_replaced(tmp_path, capsys):
    job = Job.make(tmp_path)
    job.folder.mkdir()
    (job.folder / "metrics.jsonl").write_text('{"bleu": 31}\n')
    assert job.train("--lora --epoch_steps 1") == 2
    assert "metrics.jsonl" in capsys.readouterr().err
    assert (job.folder / "metrics.jsonl").read_text() == '{"bleu": 31}\n'
    assert job.train("--lora --epoch_steps 1 --overwrite") == 0


def test_a_merge_that_cannot_be_made_is_refused_before_training(tmp_path, capsys):
    job = Job.make(tmp_path)
    assert job.train("--peft meft --meft_neurons 16 --meft_topk 4 --merge 1") == 2
    assert "cannot be merged" in capsys.readouterr().err
    assert not job.folder.exists()


NEW = "--load_model 0 --n_layer 1 --n_embd 16 --head_size_a 16 --epoch_steps 1"


def test_a_replaced_models_characters_are_not_left_for_the_next_one(tmp_path):
    job = Job.make(tmp_path)
    assert job.train(NEW) == 0
    assert (job.folder / "vocab.json").exists()
    assert job.train(f"{NEW} --tokenizer bytes --vocab_size 300 --overwrite") == 0
    assert not (job.folder / "vocab.json").exists()


def test_the_suggested_prompt_is_in_the_models_characters(tmp_path, capsys):
    job = Job.make(tmp_path)
    job.data.write_text("0123456789" * 10)
    assert job.train(NEW) == 0
    words = shlex.split(capsys.readouterr().err.splitlines()[-1])
    assert main([*words[words.index("generate") :], "--max_tokens", "1"]) == 0


def test_epoch_begin_alone_says_that_it_continues_no_checkpoint(tmp_path, capsys):
    job = Job.make(tmp_path)
    flags = "--lora --epoch_steps 1"
    assert job.train(flags) == 0
    assert job.train(f"{flags} --epoch_begin 1 --lora_load {job.folder}/rwkv-0.pth") == 0
    assert "only numbers" not in capsys.readouterr().err
    assert job.train(f"{flags} --epoch_begin 2") == 0
    assert "only numbers" in capsys.readouterr().err


def test_steps_in_which_nothing_counts_stay_out_of_the_curves(job, capsys):
    job.data.write_text("User: " + "why " * 40 + "\n\nAssistant: No.\n\nUser: " + "so " * 20)
    flags = "--lora --loss_mask qa --micro_bsz 1 --lr_init 0"
    assert job.train(flags) == 0
    real = [row["loss"] for row in job.rows() if row["counted_tokens"]]
    assert 0 < len(real) == len(job.rows()) - len(job.rows("skipped")) < len(job.rows())
    assert Curves.read(job.folder / "metrics.jsonl").training[:, 1].tolist() == real
    assert f"loss {sum(real) / len(real):.3f}  " in capsys.readouterr().err
    assert job.at("held").train(f"{flags} --val_split 0.1") == 2
    assert "which --val_split holds out" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="plans for a card that is not there")
def test_a_dry_run_without_a_card_makes_the_checks_that_need_none(job, capsys, monkeypatch):
    flags = "--lora --dry_run --accelerator gpu"
    save_tiny(job.model, "7", head_size=8)
    assert job.train(flags) == 0 and "torch operators" in capsys.readouterr().out
    assert job.train(f"{flags} --op triton") == 2 and "head size is 8" in capsys.readouterr().err
    monkeypatch.setattr(
        "rwkv_peft.training.hardware.check_host_memory", Mock(side_effect=UserError)
    )
    assert job.train(f"{flags} --train_type infctx") == 2
