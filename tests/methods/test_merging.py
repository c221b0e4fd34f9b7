import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rwkv_peft.cli.main import main
from rwkv_peft.cli.merge import merge_lora, merge_pissa, merge_state
from rwkv_peft.errors import UserError
from tests.accuracy import relative_rms
from tests.methods.tuning import load, logits_of, read, saved_run
from tests.oracle import oracle_logits
from tests.tiny import random_tensors, random_tokens, save_tiny, tiny_shape

TOKENS = random_tokens(1, 12)[0]


@pytest.fixture
def base(tmp_path):
    return save_tiny(tmp_path / "base.pth", "6")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "merged.pth"


def merge(base, adapter, output, *flags):
    paths = ["--base_model", base, "--adapter", adapter, "--output", output]
    return main(["merge", *map(str, (*paths, *flags))])


@pytest.fixture
def refused(capsys, output):
    def check(status, message):
        assert status == 2
        assert message in capsys.readouterr().err
        assert not output.exists()

    return check


def test_the_bases_order_shapes_and_unused_tensors_are_kept(tmp_path, output):
    tensors = random_tensors(tiny_shape("7"))
    tensors |= {f"blocks.0.att.v{i}": tensors[f"blocks.1.att.v{i}"] + 1 for i in range(3)}
    tensors = {name: tensors[name].bfloat16() for name in sorted(tensors, reverse=True)}
    torch.save(tensors, tmp_path / "base.pth")
    path, _ = saved_run(tmp_path / "run", tmp_path / "base.pth", peft="lora")
    assert merge(tmp_path / "base.pth", path, output) == 0
    merged = read(output)
    layout = [[(n, t.shape, t.dtype) for n, t in each.items()] for each in (merged, tensors)]
    assert layout[0] == layout[1]
    assert torch.equal(merged["blocks.0.att.v1"], tensors["blocks.0.att.v1"])
    assert merge(tmp_path / "base.pth", path, tmp_path / "merged.safetensors") == 0
    torch.testing.assert_close(load_file(tmp_path / "merged.safetensors"), merged, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_pissa_at_step_0_gives_back_the_base(tmp_path, output, dtype):
    base = save_tiny(tmp_path / "base.pth", "6", dtype=dtype)
    path, _ = saved_run(tmp_path / "run", base, size=0, peft="pissa")
    assert merge(base, path, output) == 0
    torch.testing.assert_close(read(output), read(base), rtol=0, atol=0)


@pytest.mark.parametrize("quant", ["int8", "nf4"])
def test_matrices_of_many_pieces_and_odd_widths(tmp_path, output, quant):
    base = save_tiny(tmp_path / "base.pth", "4", n_layer=1, n_embd=100, dim_ffn=10507)
    path, tuned = saved_run(tmp_path / "run", base, peft="pissa", lora_parts=("ffn",), quant=quant)
    assert merge(base, path, output) == 0
    expected = logits_of(tuned.model, TOKENS)
    torch.testing.assert_close(oracle_logits(output, TOKENS), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("size", "largest", "flags", "dtype", "note"),
    [
        (2e-2, 1, (), torch.bfloat16, None),
        (1e-3, 1, (), torch.float16, "in fp16"),
        (1e-3, 1e5, (), torch.float32, "largest values"),
        (2e-6, 1, (), torch.float32, "in fp32"),
        (1e-3, 1, ("--dtype", "bf16"), torch.bfloat16, "loses"),
        (2e-2, 1, ("--dtype", "fp32"), torch.float32, None),
    ],
)
def test_the_dtype_keeps_the_update(tmp_path, output, capsys, size, largest, flags, dtype, note):
    tensors = {name: t.bfloat16() for name, t in random_tensors(tiny_shape("6")).items()}
    tensors["head.weight"][0, 0] = largest
    torch.save(tensors, base := tmp_path / "base.pth")
    path, _ = saved_run(tmp_path / "run", base, size, peft="lora", lora_parts=("att",))
    assert merge(base, path, output, *flags) == 0
    merged, adapter, key = read(output), read(path), "blocks.1.att.key"
    assert {tensor.dtype for tensor in merged.values()} == {dtype}
    lines = capsys.readouterr().err.splitlines()
    assert note in lines[1] if note else len(lines) == 1
    update = merged[f"{key}.weight"].double() - tensors[f"{key}.weight"].double()
    lost = relative_rms(update, 4 * adapter[f"{key}.lora_B"] @ adapter[f"{key}.lora_A"])
    assert (lost > 0.1) == (note == "loses")


def test_fp16_that_was_asked_for_never_holds_infinity(tmp_path, base, output, refused):
    torch.save(read(base) | {"ln_out.bias": torch.full((32,), -1e5)}, base)
    path, _ = saved_run(tmp_path / "run", base, peft="lora")
    refused(merge(base, path, output, "--dtype", "fp16"), "ln_out.bias has values too large")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--lora_alpha", 16), "alpha 32, not 16"),
        (("--type", "pissa"), "from LoRA, not PiSSA"),
        (("--type", "state"), "from LoRA, not state tuning"),
        (("--quant", "nf4"), "--quant fp4, not nf4"),
        (("--quant", "none"), "--quant fp4, not none"),
        (("--device", "cuda:99"), "no device cuda:99"),
    ],
)
def test_arguments_against_the_record(tmp_path, base, output, refused, flags, message):
    path, _ = saved_run(tmp_path / "run", base, peft="lora", quant="4bit")
    refused(merge(base, path, output, *flags), message)
    assert merge(base, path, output, "--lora_alpha", 32, "--type", "lora", "--quant", "4bit") == 0


def test_another_base_is_refused_but_a_wider_copy_is_not(tmp_path, output, refused):
    base = save_tiny(tmp_path / "base.pth", "6", dtype=torch.bfloat16)
    path, _ = saved_run(tmp_path / "run", base, peft="lora")
    assert merge(base, path, tmp_path / "once.pth") == 0
    for other in (tmp_path / "once.pth", save_tiny(tmp_path / "other.pth", "6", seed=1)):
        refused(merge(other, path, output), "another base model (base.pth)")
        with pytest.raises(UserError, match="another base model"):
            load(other, path)
    torch.save({name: t.float() for name, t in read(base).items()}, tmp_path / "wide.pth")
    assert merge(tmp_path / "wide.pth", path, output) == 0


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("blocks.2.att.key.lora_A", torch.ones(8, 32), "blocks.2.att.key.lora_A"),
        ("head.lora_A", torch.ones(8, 32), "head.lora_A"),
        ("note", torch.ones(1), "note"),
        ("blocks.0.att.key.lora_B", None, "lacks blocks.0.att.key.lora_B"),
        ("blocks.0.att.time_state", torch.ones(2, 16, 16), "lacks blocks.1.att.time_state"),
        ("blocks.1.att.key.lora_B", torch.ones(32, 4), "[32, 4]"),
        ("blocks.1.ln1.bias", torch.full((32,), torch.nan), "NaN"),
        ("blocks.1.att.key.weight", torch.ones(32, 32), "--load_model"),
    ],
)
def test_a_tensor_that_does_not_fit(tmp_path, base, output, refused, name, tensor, message):
    path, _ = saved_run(tmp_path / "run", base, peft="lora")
    torch.save({k: v for k, v in (read(path) | {name: tensor}).items() if v is not None}, path)
    refused(merge(base, path, output), message)


def test_bat_is_refused_by_name(tmp_path, base, output, refused):
    torch.save({"blocks.0.att.key.disha": torch.zeros(4, 8, 8)}, tmp_path / "bat.pth")
    refused(merge(base, tmp_path / "bat.pth", output), "bat mode")


def test_pissa_needs_its_own_starting_point(tmp_path, base, output, refused):
    path, _ = saved_run(tmp_path / "run", base, peft="pissa")
    saved_run(tmp_path / "other", base, peft="pissa", svd_niter=1)
    start = shutil.move(tmp_path / "run/init_lora.pth", tmp_path / "kept.pth")
    refused(merge(base, path, output), "needs its run's init_lora.pth")
    other = tmp_path / "other/init_lora.pth"
    refused(merge(base, path, output, "--lora_init", other), "not the starting point")
    refused(merge(base, start, output), "is PiSSA's starting point")
    assert merge(base, path, output, "--lora_init", start) == 0


def test_the_output_never_replaces_an_input(tmp_path, base, refused):
    path, _ = saved_run(tmp_path / "run", base, peft="pissa")
    os.link(base, tmp_path / "link.pth")
    inputs = [base, tmp_path / "link.pth", *(tmp_path / "run").iterdir()]
    before = [file.read_bytes() for file in inputs]
    for file in inputs:
        refused(merge(base, path, file.parent / "." / file.name), "would replace the input")
    assert [file.read_bytes() for file in inputs] == before
    other, _ = saved_run(tmp_path / "other", base, peft="lora")
    refused(merge(base, path, other), "a run's checkpoint")


def test_the_output_replaces_only_an_earlier_merge(tmp_path, base, output, refused):
    path, _ = saved_run(tmp_path / "run", base, peft="lora")
    (tmp_path / "chats.jsonl").write_text('{"text": "Keep me."}')
    shutil.copy(path, tmp_path / "adapter.pth")
    save_tiny(tmp_path / "deeper.pth", "6", n_layer=3)
    save_tiny(tmp_path / "unrelated.pth", "6", seed=1)
    for name in ("chats.jsonl", "adapter.pth", "deeper.pth", "unrelated.pth"):
        before = (tmp_path / name).read_bytes()
        refused(merge(base, path, tmp_path / name), "not an earlier merge")
        assert (tmp_path / name).read_bytes() == before
    refused(merge(base, path, tmp_path / "tuned.gguf"), "rwkv-peft export")
    torch.save({name: tensor.bfloat16() for name, tensor in read(base).items()}, output)
    path, _ = saved_run(tmp_path / "run", base, peft="lora", emb=True)
    assert [merge(base, path, output) for _ in range(2)] == [0, 0]


def test_each_script_merges_only_its_method(tmp_path, base, output, refused):
    lora, _ = saved_run(tmp_path / "lora", base, peft="lora")
    pissa, _ = saved_run(tmp_path / "pissa", base, peft="pissa")
    base, lora, pissa, out = map(str, (base, lora, pissa, output))
    refused(merge_lora([base, pissa, out]), "is from PiSSA")
    refused(merge_lora(["32", base, lora]), "A path is missing")
    refused(merge_pissa([base, f"{tmp_path}/pissa/init_lora.pth", lora, out]), "is from LoRA")
    flags = ["--base_model", base, "--state_checkpoint", lora, "--output", out]
    refused(merge_state(flags), "is from LoRA")
    script = Path(__file__).parents[2] / "merge_lora.py"
    subprocess.run([sys.executable, script, base, lora, out], check=True)
    assert output.exists()


@pytest.mark.parametrize("version", ["5.2", "7"])
def test_a_version_7_state_comes_with_instructions(tmp_path, output, capsys, version):
    base = save_tiny(tmp_path / "base.pth", version)
    path, tuned = saved_run(tmp_path / "run", base, state_tune=True)
    assert merge(base, path, output) == 0
    assert ("state[3 * N + 1]" in capsys.readouterr().err) == (version == "7")
    assert torch.equal(logits_of(load(output), TOKENS), logits_of(tuned.model, TOKENS))


def test_inference_may_quantize_an_adapter_that_trained_dense(tmp_path, base):
    path, tuned = saved_run(tmp_path / "run", base, peft="pissa")
    for model in (load(base, path, quant="int8"), load(base, path, torch.bfloat16)):
        assert 0 < relative_rms(logits_of(model, TOKENS), logits_of(tuned.model, TOKENS)) < 0.03
        assert not any(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.gpu
@pytest.mark.parametrize("quant", ["none", "nf4"])
def test_merging_on_the_card_gives_the_same_model(tmp_path, base, output, quant):
    path, _ = saved_run(tmp_path / "run", base, peft="pissa", quant=quant)
    assert merge(base, path, output) == 0
    assert merge(base, path, tmp_path / "card.pth", "--device", "cuda") == 0
    torch.testing.assert_close(read(tmp_path / "card.pth"), read(output))


def test_another_runs_record_is_refused_but_an_edited_adapter_keeps_its_own(
    tmp_path, base, output, refused
):
    adapter, _ = saved_run(tmp_path / "weak", base, peft="lora", lora_alpha=8)
    tensors = read(adapter)
    shutil.copy(saved_run(tmp_path / "strong", base, peft="lora", lora_alpha=64)[0], adapter)
    refused(merge(base, adapter, output), "a run with other settings")
    torch.save({name: tensor.bfloat16() for name, tensor in tensors.items()}, adapter)
    assert merge(base, adapter, output) == 0


def test_pissa_without_a_record_doubts_another_base_and_a_plain_lora(
    tmp_path, base, output, capsys
):
    def messages(model, adapter):
        adapter.with_suffix(".json").unlink(missing_ok=True)
        assert merge(model, adapter, output, "--lora_init", tmp_path / "pissa/init_lora.pth") == 0
        return capsys.readouterr().err

    pissa, _ = saved_run(tmp_path / "pissa", base, peft="pissa")
    lora, _ = saved_run(tmp_path / "lora", base, peft="lora")
    assert "warning" not in messages(base, pissa)
    assert "the run's base?" in messages(save_tiny(tmp_path / "other.pth", "6", seed=1), pissa)
    assert "plain LoRA?" in messages(base, lora)
