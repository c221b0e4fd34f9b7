"""Ai00 needs a WebGPU device, so these tests do what the source of its loader, web-rwkv, does."""

import re

import pytest
import torch
from safetensors.torch import load_file

from tests.exporting import export
from tests.methods.tuning import logits_of, saved_run
from tests.oracle import oracle_logits
from tests.tiny import random_tokens, save_tiny

TOKENS = random_tokens(1, 24)[0]
# What it multiplies by as [out, in], where a checkpoint has [in, out].
LOW_RANK = [f"{n}{side}" for n in ("time_mix_w", "time_decay_w", *"wavg") for side in "12"]
LINEAR = re.compile(r"blocks\.\d+\.(att|ffn)\.(key|value|receptance|gate|output)\.weight")


def read_fp16(path):
    tensors = load_file(path)
    assert {tensor.dtype for tensor in tensors.values()} == {torch.float16}
    return {name: tensor.float() for name, tensor in tensors.items()}


def blended(model, lora, alpha):
    """Linear layers take the two factors, other matrices a whole addition, vectors a new value."""
    for name in model:
        if LINEAR.fullmatch(name) and (stem := name.replace("weight", "lora")) + ".0" in lora:
            down, up = lora.pop(f"{stem}.0"), lora.pop(f"{stem}.1")
            rank = down.shape[1]
            read = rank // 4 * 4
            model[name] = model[name] + alpha / rank * up[:, :read] @ down[:, :read].t()
        elif name in lora:
            is_matrix = name.rpartition(".")[2] in (*LOW_RANK, "r_k")
            model[name] = lora.pop(name) + (model[name] if is_matrix else 0)
    assert not lora
    return model


def assert_runs_as(tensors, tuned):
    """Undoes the layout, and runs the result in the `rwkv` package."""
    version, checkpoint = tuned.model.shape.major, {}
    for name, tensor in tensors.items():
        assert not re.search("maa|faaaa", name)
        swapped = name.rpartition(".")[2] in (*LOW_RANK, "time_state")
        name = name.replace("time_mix", "time_maa") if version == 6 else name
        name = name.replace("time_first", "time_faaaa") if version > 4 else name
        checkpoint[name] = tensor.mT.contiguous() if swapped else tensor
    found, expected = oracle_logits(checkpoint, TOKENS), logits_of(tuned.model, TOKENS)
    assert (found - expected).norm() < 5e-3 * expected.norm()  # fp16 weights


@pytest.mark.parametrize("version", ["4", "5.2", "6", "7"])
def test_a_whole_model(tmp_path, version):
    base = save_tiny(tmp_path / "base.pth", version)
    adapter, tuned = saved_run(tmp_path / "run", base, peft="lora")
    assert_runs_as(read_fp16(export(base, tmp_path / "m.st", "--adapter", adapter)), tuned)
    assert not (tmp_path / "m.state").exists()


@pytest.mark.parametrize(
    ("version", "method", "alpha"),
    [
        ("4", {"peft": "lora", "lora_r": 8, "lora_alpha": 32}, 32),
        ("6", {"peft": "lora", "lora_r": 6, "lora_alpha": 9}, 9),
        ("7", {"peft": "pissa", "lora_r": 3}, 6),
        ("7", {"peft": "miss", "lora_r": 8}, 8),
    ],
    ids=str,
)
def test_a_lora_blends_into_the_exported_base(tmp_path, version, method, alpha, caplog):
    base = save_tiny(tmp_path / "base.pth", version)
    parts = ("att", "ffn", "time", "ln", "ln_out")
    adapter, tuned = saved_run(tmp_path / "run", base, lora_parts=parts, **method)
    lora = export(base, tmp_path / "lora.st", "--adapter", adapter, "--format", "ai00-lora")
    assert f"alpha = {alpha}." in caplog.text
    model = read_fp16(export(base, tmp_path / "base.st"))
    assert_runs_as(blended(model, read_fp16(lora), alpha), tuned)


@pytest.mark.parametrize("version", ["5.2", "6", "7"])
def test_a_state(tmp_path, version):
    base = save_tiny(tmp_path / "base.pth", version)
    adapter, tuned = saved_run(tmp_path / "run", base, 1.0, state_tune=True)
    state = read_fp16(export(base, tmp_path / "tuned.state", "--adapter", adapter))
    assert sorted(state) == ["blocks.0.att.time_state", "blocks.1.att.time_state"]
    assert_runs_as(read_fp16(export(base, tmp_path / "base.st")) | state, tuned)


def test_a_state_trained_with_lora_is_written_beside_either_file(tmp_path):
    base = save_tiny(tmp_path / "base.pth", "7")
    adapter, tuned = saved_run(tmp_path / "run", base, peft="lora", lora_alpha=8, state_tune=True)
    model = read_fp16(export(base, tmp_path / "m.st", "--adapter", adapter))
    assert_runs_as(model | read_fp16(tmp_path / "m.state"), tuned)
    lora = export(base, tmp_path / "lora.st", "--adapter", adapter, "--format", "ai00-lora")
    model = blended(read_fp16(export(base, tmp_path / "base.st")), read_fp16(lora), 8)
    assert_runs_as(model | read_fp16(tmp_path / "lora.state"), tuned)
