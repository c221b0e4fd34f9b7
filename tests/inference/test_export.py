import json

import pytest
import torch
from safetensors.torch import load_file

from rwkv_peft.cli.main import main
from tests.exporting import export
from tests.methods.tuning import load, logits_of, read, saved_run
from tests.oracle import oracle_logits
from tests.tiny import random_tokens, save_tiny

TOKENS = random_tokens(1, 24)[0]


def merged_as_any_lora(base, lora, scale):
    for name in base:
        stem = name.removesuffix("weight")
        if f"{stem}lora_A" in lora:
            base[name] = base[name] + scale * lora[f"{stem}lora_B"] @ lora[f"{stem}lora_A"]
        base[name] = lora.get(name, base[name])
    return base


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(("peft", "rank"), [("pissa", 8), ("miss", 4)])
def test_a_plain_lora_is_the_same_model(tmp_path, peft, rank):
    base = save_tiny(tmp_path / "base.pth", "6")
    adapter, tuned = saved_run(tmp_path / "run", base, peft=peft, lora_r=4)
    path = export(base, tmp_path / "run/plain.pth", "--adapter", adapter, "--format", "lora")
    record = json.loads(path.with_suffix(".json").read_text())
    assert (record["method"], record["lora_r"], record["lora_alpha"]) == ("lora", rank, rank)
    expected = logits_of(tuned.model, TOKENS)
    elsewhere = oracle_logits(merged_as_any_lora(read(base), read(path), 1), TOKENS)
    for logits in (elsewhere, logits_of(load(base, path), TOKENS)):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_the_originals_pissa_becomes_a_plain_lora(tmp_path, fixtures):
    run, base = fixtures / "training/rwkv6-pissa", tmp_path / "base.pth"
    tensors = {name: t.float() for name, t in read(fixtures / "models/rwkv6.pth").items()}
    tensors = {n: t for n, t in tensors.items() if "blocks" not in n or int(n.split(".")[1]) < 2}
    torch.save(tensors, base)
    flags = ("--adapter", run / "rwkv-0.pth", "--type", "pissa", "--format", "lora")
    path = export(base, tmp_path / "plain.pth", *flags)
    expected = load_file(run / "expected.safetensors")
    for logits in (
        oracle_logits(merged_as_any_lora(tensors, read(path), 1), expected["tokens"]),
        logits_of(load(base, path), expected["tokens"]),
    ):
        torch.testing.assert_close(logits, expected["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("size", "dtype"), [(0.05, torch.bfloat16), (5e-3, torch.float16), (1e-5, torch.float32)]
)
def test_a_small_update_gets_a_dtype_that_keeps_it(tmp_path, size, dtype):
    base = save_tiny(tmp_path / "base.pth", "7", dtype=torch.bfloat16)
    method = {"peft": "lora", "lora_parts": ("att",), "lora_r": 2, "lora_alpha": 2}
    adapter, _ = saved_run(tmp_path / "run", base, size, **method)
    folder = export(base, tmp_path / "hf", "--adapter", adapter, "--format", "hf")
    assert {t.dtype for t in load_file(folder / "model.safetensors").values()} == {dtype}


STATE, LORA = {"state_tune": True}, {"peft": "lora"}


@pytest.mark.parametrize(
    ("version", "method", "flags", "message"),
    [
        ("4", None, "--output m.gguf", "llama.cpp has no RWKV-4"),
        ("5.2", None, "--output m --format hf", "has no RWKV-5.2"),
        ("5.0", None, "--output m.st", "Ai00 has no RWKV-5.0"),
        ("7", STATE, "--output m.gguf", "no place for a tuned state"),
        ("6", STATE, "--output m --format hf", "no place for a tuned state"),
        ("7", STATE, "--output m.pth --format lora", "there are none"),
        ("7", None, "--output m.st --format ai00-lora", "there are none"),
        ("7", LORA, "--output m.state", "no tuned state"),
        ("7", LORA | STATE, "--output m.state", "wrong without"),
        ("7", LORA | STATE, "--output m.state --format ai00", "End --output in .st"),
        ("7", LORA | {"emb": True}, "--output m.st --format ai00-lora", "emb.weight"),
        ("7", {"peft": "pissa", "quant": "int8"}, "--output m.pth --format lora", "another model"),
        ("7", None, "--output m.gguf --quant nf4", "does not make the export smaller"),
        ("7", None, "--output m.st --dtype bf16", "always fp16"),
        ("7", LORA, "--output m.json --format lora", "End --output in .pth"),
        ("7", None, "--output m.bin", "Add --format"),
        ("7", None, "--format gguf", "Add --output"),
        ("7", None, "--output missing/m.gguf", "does not exist"),
        ("7", None, "--output taken --format gguf", "add --overwrite"),
        ("7", None, "--output taken --format hf --overwrite", "writes a folder"),
        ("7", None, "--output . --format hf", "add --overwrite"),
        ("7", None, "--output base.pth --format gguf --overwrite", "replace the input"),
        ("7", LORA, "--output run/rwkv-0.pth --format lora --overwrite", "replace the input"),
        ("7", LORA, "--output run/rwkv-0.x --format lora --overwrite", "replace the input"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, monkeypatch, capsys, version, method, flags, message):
    monkeypatch.chdir(tmp_path)
    base = save_tiny(tmp_path / "base.pth", version)
    (tmp_path / "taken").write_text("mine")
    if method:
        flags += " --adapter run/rwkv-0.pth"
        saved_run(tmp_path / "run", base, **method)
    before = contents(tmp_path)
    assert main(["export", "--load_model", "base.pth", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_another_models_characters_are_neither_taken_nor_deleted(tmp_path, capsys):
    (tmp_path / "vocab.json").write_text(json.dumps(dict(enumerate("abc"))))
    export(save_tiny(tmp_path / "a.pth", "7", vocab_size=3), tmp_path / "hf", "--format", "hf")
    before, other = contents(tmp_path / "hf"), save_tiny(tmp_path / "b.pth", "7")
    export(other, tmp_path / "hf", "--format", "hf", "--overwrite", status=2)
    assert "another model's" in capsys.readouterr().err and contents(tmp_path / "hf") == before


def test_a_folder_is_not_exported_over_itself(tmp_path, capsys):
    folder = export(save_tiny(tmp_path / "base.pth", "7"), tmp_path / "hf", "--format", "hf")
    export(folder, folder, "--format", "hf", "--overwrite", status=2)
    assert "replace the input" in capsys.readouterr().err


@pytest.mark.parametrize("target", ["gguf", "hf", "ai00"])
@pytest.mark.parametrize(("value", "message"), [(1e6, "too large for fp16"), (torch.nan, "NaN")])
def test_values_that_do_not_fit_leave_nothing(tmp_path, capsys, target, value, message):
    tensors = read(base := save_tiny(tmp_path / "base.pth", "6"))
    tensors["head.weight"][3, 3] = value
    torch.save(tensors, base)
    export(base, tmp_path / "m", "--format", target, "--dtype", "fp16", status=2)
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [base]
