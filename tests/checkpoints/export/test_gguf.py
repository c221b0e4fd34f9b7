"""Exports are run in the real llama.cpp."""

import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rwkv_peft.data.tokenizers import load_tokenizer
from tests.exporting import TEXT, byte_level_bpe, export
from tests.methods.tuning import load, logits_of, read, saved_run
from tests.tiny import save_tiny

SIZES = {"n_embd": 128, "head_size": 64, "dim_ffn": 160}


def in_llama_cpp(model, prompt):
    """The prompt's tokens, and the logits after them."""
    if not shutil.which("llama-debug"):
        pytest.skip("needs llama.cpp's llama-debug on PATH")
    folder = model.parent
    (folder / "prompt").write_bytes(prompt.encode())
    command = ["llama-debug", "-m", model, "-f", folder / "prompt", "--no-escape", "-t", "1"]
    command += ["-c", "256", "-ngl", "0", "--save-logits", "--logits-output-dir", folder]
    result = subprocess.run(command, capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr[-2000:]
    tokens = np.fromfile(folder / f"llamacpp-{model.stem}-tokens.bin", np.int32)
    logits = np.fromfile(folder / f"llamacpp-{model.stem}.bin", np.float32)
    return tokens.tolist(), torch.from_numpy(logits)


@pytest.mark.parametrize("version", ["6", "7"])
def test_a_tuned_model_gives_our_logits(tmp_path, version):
    # The seventh layer is the first that fp16 rescales.
    base = save_tiny(tmp_path / "base.pth", version, n_layer=7, **SIZES)
    adapter, tuned = saved_run(tmp_path / "run", base, peft="lora")
    expected = logits_of(tuned.model, list(TEXT.encode()))[-1]
    # 16-bit limits: llama.cpp rounds weights and activations, to 11 bits in fp16 and 8 in bf16.
    for dtype, limit in (("fp32", 1e-4), ("auto", 5e-3), ("bf16", 4e-2)):
        path = export(base, tmp_path / f"{dtype}.gguf", "--adapter", adapter, "--dtype", dtype)
        tokens, logits = in_llama_cpp(path, TEXT)
        assert tokens == list(TEXT.encode())
        assert (logits - expected).norm() < limit * expected.norm()
    assert (logits_of(load(base), tokens)[-1] - expected).norm() > 0.2 * expected.norm()


def test_a_trained_model_gives_the_rwkv_packages_logits(tmp_path, fixtures):
    expected = load_file(fixtures / "expected/rwkv7.safetensors")
    path = export(fixtures / "models/rwkv7.pth", tmp_path / "m.gguf", "--dtype", "fp32")
    _, logits = in_llama_cpp(path, bytes(expected["tokens"].tolist()).decode())
    torch.testing.assert_close(logits, expected["logits"][-1], atol=1e-4, rtol=0)


def test_world_text_is_cut_into_the_same_tokens(tmp_path):
    sizes = {"n_layer": 1, "n_embd": 64, "head_size": 64, "vocab_size": 65536}
    base = save_tiny(tmp_path / "base.pth", "7", **sizes)
    tokens, logits = in_llama_cpp(export(base, tmp_path / "m.gguf", "--dtype", "fp32"), TEXT)
    assert tokens == load_tokenizer("world", 65536).encode(TEXT)
    torch.testing.assert_close(logits, logits_of(load(base), tokens)[-1], atol=1e-4, rtol=0)


def test_bpe_text_is_cut_into_the_same_tokens(tmp_path):
    base = save_tiny(tmp_path / "base.pth", "7", vocab_size=320, **SIZES)
    tokenizer = byte_level_bpe(tmp_path / "tokenizer.json")
    tokens, _ = in_llama_cpp(export(base, tmp_path / "m.gguf"), TEXT)
    assert tokens == tokenizer.encode(TEXT).ids


def test_a_tokenizer_that_llama_cpp_would_get_wrong_is_refused(tmp_path, capsys):
    base = save_tiny(tmp_path / "base.pth", "7", vocab_size=320)
    byte_level_bpe(tmp_path / "tokenizer.json", prefix_space=True)
    assert not export(base, tmp_path / "m.gguf", status=2).exists()
    assert "split text differently" in capsys.readouterr().err


def test_only_large_matrices_are_rounded(tmp_path):
    base = save_tiny(tmp_path / "base.pth", "7")
    stored = {t.name: t.data for t in gguf.GGUFReader(export(base, tmp_path / "m.gguf")).tensors}
    tensors = read(base)
    assert np.array_equal(stored["output.weight"], tensors["head.weight"].half())
    assert np.array_equal(stored["blk.1.time_mix_w1.weight"], tensors["blocks.1.att.w1"].t())


def test_an_exported_folder_exports_to_the_same_file(tmp_path):
    base = save_tiny(tmp_path / "base.pth", "6")
    folder = export(base, tmp_path / "folder", "--format", "hf")
    direct = export(base, tmp_path / "m.gguf").read_bytes()
    assert export(folder, tmp_path / "m.gguf", "--overwrite").read_bytes() == direct
