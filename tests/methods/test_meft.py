"""MEFT through the commands: training, resuming, using, merging, and what is refused."""

import io
import json
from types import SimpleNamespace

import pytest
import torch

from rwkv_peft.cli.main import main
from rwkv_peft.errors import UserError
from tests.methods.tuning import load, logits_of, plan, read, saved_run
from tests.oracle import oracle_logits
from tests.runs import Job, assert_same_run
from tests.tiny import VERSIONS, random_tokens, save_tiny

FLAGS = "--peft meft --meft_neurons 64 --meft_topk 4 --epoch_steps 2"
DENSE = {"peft": "meft", "meft_neurons": 32, "meft_topk": 0, "meft_layers": ("1",)}
TOKENS = random_tokens(1, 12)[0]


def command(*words):
    return main(list(map(str, words)))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    job = Job.make(tmp_path_factory.mktemp("meft"), characters=600)
    assert job.train(f"{FLAGS} --meft_experts 2 --meft_layers 1") == 0
    return job


@pytest.mark.parametrize(
    ("version", "more"),
    [*((version, {}) for version in VERSIONS), ("6", {"quant": "nf4", "state_tune": True})],
)
def test_the_merged_wide_model_gives_the_trained_logits_in_the_rwkv_package(
    tmp_path, version, more
):
    base, output = save_tiny(tmp_path / "base.pth", version), tmp_path / "merged.pth"
    adapter, tuned = saved_run(tmp_path / "run", base, **DENSE, **more)
    assert command("merge", "--base_model", base, "--adapter", adapter, "--output", output) == 0
    expected = logits_of(tuned.model, TOKENS)
    assert (expected - oracle_logits(base, TOKENS)).abs().max() > 0.01
    torch.testing.assert_close(oracle_logits(output, TOKENS), expected, rtol=0, atol=1e-4)
    assert load(output).shape.dim_ffn == tuned.model.shape.dim_ffn + 32


def test_an_export_has_the_wide_shape(tmp_path):
    base, output = save_tiny(tmp_path / "base.pth", "7"), tmp_path / "hf"
    adapter, tuned = saved_run(tmp_path / "run", base, **DENSE)
    words = "--load_model", base, "--adapter", adapter, "--output", output
    assert command("export", *words, "--format", "hf") == 0
    torch.testing.assert_close(logits_of(load(output), TOKENS), logits_of(tuned.model, TOKENS))


@pytest.mark.parametrize("sparse", [{"meft_topk": 4}, {"meft_experts": 2}], ids=str)
def test_a_sparse_adapter_is_not_merged_or_exported(tmp_path, capsys, sparse):
    base = save_tiny(tmp_path / "base.pth", "7")
    adapter, _ = saved_run(tmp_path / "run", base, **DENSE | sparse)
    for name, output in (("merge", tmp_path / "m.pth"), ("export", tmp_path / "m.gguf")):
        assert command(name, "--load_model", base, "--adapter", adapter, "--output", output) == 2
        assert "cannot be merged" in capsys.readouterr().err
        assert not output.exists()


@pytest.mark.parametrize("quant", ["none", "int8", "nf4", "fp8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_saved_adapter_is_the_trained_model(tmp_path, quant, dtype):
    base = save_tiny(tmp_path / "base.pth", "6")
    flags = DENSE | {"meft_topk": 3, "meft_experts": 2, "quant": quant, "dtype": dtype}
    adapter, tuned = saved_run(tmp_path / "run", base, **flags)
    loaded = load(base, adapter, dtype)
    assert torch.equal(logits_of(loaded, TOKENS), logits_of(tuned.model, TOKENS))


@pytest.mark.parametrize("more", ["--quant nf4 --state_tune", "--precision bf16 --grad_cp 1"])
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, more):
    whole, flags = Job.make(tmp_path), f"{FLAGS} --epoch_count 3 --val_split 0.05 {more}"
    paused = whole.at("paused")
    assert whole.train(flags) == paused.train(f"{flags} --my_exit 1") == 0
    assert paused.train(f"{flags} --resume") == 0
    assert_same_run(paused, whole)
    assert whole.column("val_loss")[-1] < whole.column("val_loss")[0]


def test_eval_generate_chat_and_inspect_take_it(trained, tmp_path, capsys, monkeypatch):
    start = {"peft": "meft", "lora_load": str(trained.folder / "rwkv-0.pth")}
    adapter, _ = saved_run(tmp_path, trained.model, size=1, **start)
    model = "--load_model", trained.model, "--accelerator", "cpu"

    def printed(*words):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
        assert command(*words) == 0
        return capsys.readouterr().out

    sampling = "--temperature", 0, "--max_tokens", 12
    for words in (
        ("eval", *model, "--data_file", trained.data),
        ("generate", *model, *sampling, "--prompt", "The"),
        ("chat", *model, *sampling),
    ):
        assert printed(*words, "--adapter", adapter) != printed(*words)
    facts = json.loads(printed("inspect", adapter, "--json"))
    expected = {"method": "meft", "neurons": 64, "n_layer": 1, "topk": 4, "experts": 2}
    assert facts.items() >= expected.items()


def test_a_continued_adapter_keeps_its_sizes(trained):
    adapter, job = trained.folder / "rwkv-0.pth", trained.at("continued")
    assert job.train("--peft meft --epoch_steps 1 --lr_init 1e-12 --lora_load", adapter) == 0
    torch.testing.assert_close(job.weights("rwkv-0.pth"), read(adapter))
    with pytest.raises(UserError, match="--meft_topk differs"):
        plan(job.model, peft="meft", lora_load=str(adapter), meft_topk=5)
    with pytest.raises(UserError, match="is from MEFT"):
        plan(job.model, peft="lora", lora_load=str(adapter))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, record: record.clear(), "only its record"),
        (lambda tensors, record: record.update(meft_topk=-1), "meft_topk is missing or wrong"),
        (lambda tensors, record: record.update(meft_experts=0), "no use for"),
        (lambda tensors, record: record.update(meft_experts=9), "says 9 experts"),
        (lambda tensors, record: tensors.pop("blocks.1.ffn.meft.value"), "lacks"),
        (lambda tensors, record: tensors["blocks.1.ffn.meft.key"].fill_(torch.nan), "NaN"),
    ],
)
def test_a_damaged_adapter_is_refused(trained, tmp_path, damage, message):
    tensors = trained.weights("rwkv-0.pth")
    record = json.loads((trained.folder / "rwkv-0.json").read_text())
    damage(tensors, record)
    torch.save(tensors, tmp_path / "a.pth")
    if record:
        (tmp_path / "a.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match=message):
        load(trained.model, tmp_path / "a.pth")


@pytest.mark.parametrize("words", [("0,2-3",), ("3", "2", "0"), ("[0, 2, 3]",), ("0,", "2-3", "3")])
def test_layers_as_people_type_them(tmp_path, words):
    base = save_tiny(tmp_path / "base.pth", "7", n_layer=4)
    assert "in layers 0,2-3," in plan(base, peft="meft", meft_layers=words).description


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--devices 2", "one device"),
        ("--strategy deepspeed_stage_2_offload", "one device"),
        ("--optimizer adamw8bit", "row by row"),
        ("--merge", "cannot be merged"),
        ("--meft_layers 2", "layers are 0 to 1"),
        ("--meft_layers 1-0", "not a list of layers"),
        ("--meft_layers last", "not a list of layers"),
        ("--meft_experts 8", "form 8 groups"),
        ("--meft_neurons 100000", "in host memory"),
        ("--load_model 0 --n_layer 2 --n_embd 64 --tokenizer bytes", "adds to a trained model"),
    ],
)
def test_what_cannot_work_is_refused_before_loading(trained, capsys, monkeypatch, flags, message):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**8))
    job = trained.at("refused")
    assert job.train(f"{FLAGS} {flags}") == 2
    assert message in capsys.readouterr().err
    assert not job.folder.exists()
