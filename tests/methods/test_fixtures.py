"""Adapters and states that the original trained, with the values that it recorded."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from rwkv_peft.cli.main import main
from rwkv_peft.cli.merge import merge_lora, merge_pissa, merge_state
from tests.methods.tuning import load, logits_of, read, tune
from tests.oracle import oracle_logits

RUNS = [f"rwkv{version}-{method}" for version in "67" for method in ("lora", "pissa", "state")]


def open_run(fixtures, tmp_path, name):
    """The base in fp32, cut to the two blocks that the adapters used."""
    model, method = name.split("-")
    layers = 12 if method == "state" else 2
    tensors = {
        key: tensor.float()
        for key, tensor in read(fixtures / "models" / f"{model}.pth").items()
        if not key.startswith("blocks.") or int(key.split(".")[1]) < layers
    }
    torch.save(tensors, tmp_path / "base.pth")
    folder = fixtures / "training" / name
    return SimpleNamespace(
        method=method,
        base=str(tmp_path / "base.pth"),
        adapter=str(folder / "rwkv-0.pth"),
        start=str(next(folder.glob("init_*.pth"), "")),
        expected=load_file(folder / "expected.safetensors"),
    )


def batch_loss(model, inputs, targets):
    hidden, _ = model.train()(inputs.long())
    return model.loss(hidden, targets.long(), 1 / targets.numel()).loss


@pytest.mark.parametrize("name", RUNS)
def test_adapter_gives_its_logits_folded_and_unfolded(fixtures, tmp_path, name):
    run = open_run(fixtures, tmp_path, name)
    alpha = {"lora_alpha": 8} if run.method == "lora" else {}
    method = {"state_tune": True} if run.method == "state" else {"peft": run.method}
    folded = load(run.base, run.adapter, type=run.method, **alpha)
    unfolded = tune(run.base, lora_load=run.adapter, **method, **alpha).model
    for model in (folded, unfolded):
        logits = logits_of(model, run.expected["tokens"])
        torch.testing.assert_close(logits, run.expected["logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_original_scripts_merge_to_its_logits_in_the_rwkv_package(fixtures, tmp_path, name):
    run = open_run(fixtures, tmp_path, name)
    output = str(tmp_path / "merged.pth")
    if run.method == "lora":
        assert merge_lora(["8", run.base, run.adapter, output]) == 0
    elif run.method == "pissa":
        assert merge_pissa([run.base, run.start, run.adapter, output]) == 0
    else:
        flags = ["--base_model", run.base, "--state_checkpoint", run.adapter, "--output", output]
        assert merge_state(flags) == 0
    logits = oracle_logits(output, run.expected["tokens"])
    torch.testing.assert_close(logits, run.expected["logits"], rtol=0, atol=1e-4)


def test_lora_gradients_match(fixtures, tmp_path):
    run = open_run(fixtures, tmp_path, "rwkv6-lora")
    recorded = load_file(fixtures / "training/rwkv6-lora/gradients.safetensors")
    model = tune(run.base, peft="lora", lora_load=run.adapter, lora_alpha=8, lora_dropout=0).model
    loss = batch_loss(model, recorded["inputs"], recorded["targets"])
    loss.backward()
    assert loss.item() == pytest.approx(recorded["loss"].item(), abs=1e-4)
    gradients = {f"grad.{n}": p.grad for n, p in model.named_parameters() if p.requires_grad}
    assert gradients.keys() == {name for name in recorded if name.startswith("grad.")}
    for name, gradient in gradients.items():
        assert (gradient - recorded[name]).abs().max() <= 1e-4 * recorded[name].abs().max(), name


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("rwkv6-state", None),
        ("rwkv7-state", None),
        ("rwkv6-pissa", ("att", "ffn", "ln")),
        ("rwkv7-pissa", ("att", "ffn", "ln", "ln_out")),
    ],
)
def test_replaying_the_batches_gives_the_recorded_losses(fixtures, tmp_path, name, parts):
    run = open_run(fixtures, tmp_path, name)
    pissa = {"peft": "pissa", "pissa_init": run.start, "lora_parts": parts}
    tuned = tune(run.base, **(pissa if parts else {"state_tune": True}))
    assert tuned.trained().keys() == read(run.adapter).keys()
    trained = [parameter for parameter in tuned.model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-3 if parts else 0.1, (0.9, 0.99), weight_decay=0)
    losses = []
    for batch in zip(run.expected["train_inputs"], run.expected["train_targets"], strict=True):
        loss = batch_loss(tuned.model, *batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses == pytest.approx(run.expected["train_losses"].tolist(), abs=1e-4)


@pytest.mark.parametrize("name", ["rwkv6-pissa", "rwkv7-pissa"])
def test_pissa_is_not_merged_as_lora(fixtures, tmp_path, capsys, name):
    run = open_run(fixtures, tmp_path, name)
    output = tmp_path / "merged.pth"
    assert merge_lora(["8", run.base, run.adapter, str(output)]) == 2
    assert "--type pissa" in capsys.readouterr().err
    alone = shutil.copy(run.adapter, tmp_path)
    assert merge_lora(["8", run.base, alone, str(output)]) == 2
    assert "--type pissa" in capsys.readouterr().err
    assert not output.exists()
    flags = ["--base_model", run.base, "--lora_checkpoint", run.adapter, "--output", str(output)]
    assert main(["merge", "--type", "pissa", "--quant", "none", "--device", "cpu", *flags]) == 0


def test_the_originals_alpha_is_never_guessed(fixtures, tmp_path, capsys):
    run = open_run(fixtures, tmp_path, "rwkv6-lora")
    assert merge_lora([run.base, run.adapter, str(tmp_path / "merged.pth")]) == 2
    assert "--lora_alpha" in capsys.readouterr().err
