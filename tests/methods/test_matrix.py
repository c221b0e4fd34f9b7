"""Version x method x base format x long context, through `train` and `merge`."""

import itertools
import re

import pytest
import torch

from rwkv_peft.cli.main import main
from rwkv_peft.methods.build import Tuned, build_model
from tests.accuracy import relative_rms
from tests.methods.tuning import logits_of, read
from tests.oracle import oracle_logits
from tests.tiny import random_tokens, save_tiny

TOKENS = random_tokens(1, 7)[0]
PARTS = "--lora_parts att,ffn,time,ln --lora_r 4"
LINEAR = r"blocks\.\d\.(att|ffn)\.(receptance|key|value|output|gate)"
STATE = r".*\.time_state"
BESIDE = rf"(?!{LINEAR}\.weight|{STATE})blocks\..*"
# Each method's flags, and the tensors that it must change.
METHODS = {
    "full": ("", ".*"),
    "lisa": ("--LISA --lisa_r 1 --lisa_k 2", rf"(?!{LINEAR}).*|blocks\.DRAWN\..*"),
    "state": ("--state_tune", STATE),
    "lora": (f"--lora {PARTS}", BESIDE),
    "pissa": (f"--PISSA {PARTS}", BESIDE),
    "miss": (f"--peft miss {PARTS}", BESIDE),
    "lora+state": (f"--lora {PARTS} --emb --state_tune", rf"{BESIDE}|{STATE}|(emb|head)\.weight"),
}
CELLS = [
    *itertools.product(
        ["4", "5.2", "6", "7"], METHODS, ["none", "int8", "nf4", "fp4", "fp8"], [False, True]
    ),
    *itertools.product(["5.0", "5.1"], METHODS, ["none"], [True]),
]
GPU_CELLS = [
    ("4", "lora", "int8", False),
    ("5.2", "state", "fp4", False),
    ("6", "pissa", "nf4", True),
    ("6", "lisa", "none", False),
    ("7", "miss", "none", False),
    ("7", "lora+state", "nf4", True),
    ("7", "lora", "fp8", False),
    ("7", "full", "none", False),
]


@pytest.fixture
def saved_models(monkeypatch):
    """The models that runs saved, as they were in memory."""
    models, save = [], Tuned.save

    def noted(tuned, *arguments):
        models.append(tuned)
        save(tuned, *arguments)

    monkeypatch.setattr(Tuned, "save", noted)
    return models


def train(folder, cell, hardware, **sizes):
    version, method, quant, long_context = cell
    base = save_tiny(folder / "base.pth", version, **sizes)
    (folder / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 9)
    flags = (
        f"{METHODS[method][0]} --quant {quant} {hardware} --micro_bsz 2 --epoch_steps 2 "
        "--lr_init 1e-2 --warmup_steps 0 --random_seed 3 --enable_progress_bar 0"
    )
    flags += " --train_type infctx" if long_context else ""
    paths = {"--load_model": base, "--data_file": folder / "text.txt", "--proj_dir": folder / "run"}
    return main(["train", *flags.split(), *map(str, itertools.chain(*paths.items()))])


def check_changes(folder, tuned, method):
    """Exactly the method's tensors changed, and the checkpoint holds them all."""
    model = tuned.model
    fresh = build_model(tuned.plan, model.device, model.dtype, model.backend, tuned.seed).model
    before, after = dict(fresh.named_parameters()), dict(model.named_parameters())
    changed = {name for name in after if not torch.equal(before[name].float(), after[name].float())}
    pattern = METHODS[method][1]
    if method == "lisa":
        pattern = pattern.replace("DRAWN", str(*tuned.plan.lisa.draw(tuned.seed, 0)))
    assert changed == {name for name in after if re.fullmatch(pattern, name)}
    saved = read(folder / "run/rwkv-0.pth")
    assert saved.keys() == (after.keys() if method in ("full", "lisa") else changed)


def merged_logits(folder, method):
    base, model = folder / "base.pth", folder / "run/rwkv-0.pth"
    if method not in ("full", "lisa"):
        adapter, model = model, folder / "merged.pth"
        flags = ["--base_model", base, "--adapter", adapter, "--output", model]
        assert main(["merge", *map(str, flags)]) == 0
    return oracle_logits(model, TOKENS)


@pytest.mark.parametrize("cell", CELLS, ids=lambda cell: "-".join(map(str, cell)))
def test_a_cell_trains_and_merges_or_is_refused(tmp_path, capsys, saved_models, cell):
    version, method, quant, long_context = cell
    hardware = "--accelerator cpu --precision fp32 --ctx_len 5" + " --chunk_ctx 3" * long_context
    status = train(tmp_path, cell, hardware, n_embd=16, head_size=8)
    frozen = method in ("full", "lisa") and quant != "none"
    if frozen or (version == "4" and "state" in method):
        assert status == 2
        assert ("freezes the linear" if frozen else "no runtime loads") in capsys.readouterr().err
        assert not (tmp_path / "run").exists()
        return
    assert status == 0
    check_changes(tmp_path, saved_models[-1], method)
    expected = logits_of(saved_models[-1].model, TOKENS)
    torch.testing.assert_close(merged_logits(tmp_path, method), expected, rtol=0, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("cell", GPU_CELLS, ids=lambda cell: "-".join(map(str, cell)))
def test_a_cell_on_the_kernels(tmp_path, saved_models, cell):
    _, method, quant, long_context = cell
    if quant == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no fp8")
    hardware = "--accelerator gpu --precision bf16 --op triton --ctx_len 80"
    hardware += " --chunk_ctx 48" * long_context
    assert train(tmp_path, cell, hardware, n_embd=128, head_size=64) == 0
    check_changes(tmp_path, saved_models[-1], method)
    # The oracle computes in fp32. With fp8, the run also rounds activations to 4 bits of precision.
    error = relative_rms(logits_of(saved_models[-1].model, TOKENS), merged_logits(tmp_path, method))
    assert error < (0.1 if quant == "fp8" else 0.03)


def test_lisa_moves_each_drawn_layer_and_no_other(tmp_path, saved_models):
    cell, flags = ("7", "lisa", "none", False), "--accelerator cpu --ctx_len 5 --lisa_k 1"
    assert train(tmp_path, cell, flags, n_layer=6, n_embd=16, head_size=8) == 0
    tuned = saved_models[-1]
    drawn = tuned.plan.lisa.draw(tuned.seed, 0) | tuned.plan.lisa.draw(tuned.seed, 1)
    assert len(drawn) == 2
    before, after = read(tmp_path / "base.pth"), read(tmp_path / "run/rwkv-0.pth")
    for name in filter(re.compile(LINEAR).match, before):
        assert torch.equal(before[name], after[name]) != (int(name.split(".")[1]) in drawn), name
