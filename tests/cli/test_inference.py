import io
import json
import re
from unittest import mock

import pytest
import torch

from rwkv_peft.cli.main import main
from tests.methods.tuning import logits_of, read, saved_run
from tests.oracle import oracle_logits
from tests.tiny import save_tiny

TEXTS = ["The first document.", "第二个", "A third, and rather longer than the others."]


@pytest.fixture
def base(tmp_path):
    return save_tiny(tmp_path / "base.pth", "7", n_embd=64)


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return path


@pytest.fixture
def output(capsys):
    """Runs a command, and returns its result or, for another status than 0, its message."""

    def run(*words, status=0):
        capsys.readouterr()
        assert main([str(word) for word in words]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run


def expected_loss(logits):
    documents = [torch.tensor([*text.encode(), 0]) for text in TEXTS]
    found = torch.cat([logits(document[:-1]) for document in documents])
    targets = torch.cat([document[1:] for document in documents])
    return torch.nn.functional.cross_entropy(found, targets).item(), len(targets)


def always_writing(path, token):
    tensors = read(save_tiny(path, "6"))
    tensors["ln_out.weight"].zero_(), tensors["ln_out.bias"].fill_(1)
    tensors["head.weight"][token] = 9
    torch.save(tensors, path)
    return path


def test_eval_scores_each_document_afresh_with_its_closing_token(base, data, output):
    scores = json.loads(output("eval", "--load_model", base, "--data_file", data, "--json"))
    loss, tokens = expected_loss(lambda tokens: oracle_logits(base, tokens))
    assert list(scores) == ["loss", "perplexity", "accuracy", "tokens"]
    assert (scores["loss"], scores["tokens"]) == (pytest.approx(loss, abs=1e-4), tokens)
    assert f"loss {scores['loss']:.4f}" in output("eval", "--load_model", base, "--data_file", data)


@pytest.mark.parametrize(
    "method",
    [
        {"peft": "lora"},
        {"peft": "pissa", "quant": "nf4"},
        {"peft": "miss", "quant": "int8"},
        {"state_tune": True},
    ],
    ids=str,
)
def test_eval_and_generate_take_any_adapter(tmp_path, base, data, output, method):
    adapter, tuned = saved_run(tmp_path / "run", base, **method)
    model = ("--load_model", base, "--adapter", adapter, "--accelerator", "cpu")
    scores = json.loads(output("eval", *model, "--data_file", data, "--json"))
    loss, _ = expected_loss(lambda tokens: logits_of(tuned.model, tokens))
    assert scores["loss"] == pytest.approx(loss, abs=1e-4)
    written = []
    with mock.patch("rwkv_peft.data.tokenizers.StreamDecoder.step") as step:
        step.side_effect = lambda token: written.append(token) or ""
        output("generate", *model, "--prompt", "Hi", "--temperature", 0, "--max_tokens", 6)
    assert written == logits_of(tuned.model, [*b"Hi", *written])[1:7].argmax(-1).tolist()


def test_eval_can_quantize_a_plain_model(base, data, output):
    command = ("eval", "--load_model", base, "--data_file", data, "--json", "--quant")
    dense, int8 = (json.loads(output(*command, quant))["loss"] for quant in ("none", "int8"))
    assert 0 < abs(dense - int8) < 0.02


def test_a_prompt_is_the_same_typed_in_a_file_or_piped(tmp_path, base, output, monkeypatch):
    command = ("generate", "--load_model", base, "--seed", 3, "--max_tokens", 12)
    content = "\ufeffé\r\n\r\nb".encode()
    (tmp_path / "prompt.txt").write_bytes(content)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    typed = output(*command, "--prompt", r"é\n\nb")
    assert typed != output(*command, "--prompt", "é b")
    assert typed == output(*command, "--prompt_file", tmp_path / "prompt.txt")
    assert typed == output(*command, "--prompt_file", "-")


def test_stop_takes_typed_line_breaks(tmp_path, output):
    command = ("generate", "--load_model", always_writing(tmp_path / "m.pth", 10), "--prompt", "a")
    assert output(*command, "--max_tokens", 3) == "\n" * 4
    assert output(*command, "--stop", r"\n\n") == "\n"


def test_a_model_cannot_send_control_codes(tmp_path, output, monkeypatch):
    model = ("--load_model", always_writing(tmp_path / "m.pth", 0x1B), "--max_tokens", 2)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    assert output("generate", *model, "--prompt", "a") == "\\x1b\\x1b\n"
    assert output("chat", *model) == "\\x1b\\x1b\n\n"


def test_chat_commands_and_continued_lines(tmp_path, output, monkeypatch):
    model = always_writing(tmp_path / "m.pth", ord("y"))
    typed = "/retry\nOne\\\ntwo\n\nThree\n/retry\n/reset\nFour\n/quit\nNever\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    prompts = []
    with mock.patch("rwkv_peft.inference.chat.continuation") as continuation:
        continuation.side_effect = lambda _, __, prompt: prompts.append(prompt) or [" y"]
        assert output("chat", "--load_model", model, "--system", "S") == "y\n\n" * 4
    one = "System: S\n\nUser: One\ntwo\n\nAssistant:"
    three = f"{one} y\n\nUser: Three\n\nAssistant:"
    assert prompts == [one, three, three, "System: S\n\nUser: Four\n\nAssistant:"]


def test_chat_refuses_input_in_another_encoding(base, output, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("caf\udce9\n"))
    assert "not valid UTF-8" in output("chat", "--load_model", base, status=2)


def test_a_gguf_file_is_not_called_damaged(base, output):
    output("export", "--load_model", base, "--output", base.with_suffix(".gguf"))
    assert "is GGUF" in output("inspect", base.with_suffix(".gguf"), status=2)


def test_ctrl_c_in_a_terminal_ends_only_the_answer(base, output, monkeypatch):
    def interrupted(*_):
        yield " Part"
        raise KeyboardInterrupt

    monkeypatch.setattr("sys.stdin", mock.Mock(isatty=lambda: True))
    monkeypatch.setattr("builtins.input", mock.Mock(side_effect=["One", "Two", EOFError]))
    monkeypatch.setattr("rwkv_peft.inference.chat.continuation", interrupted)
    assert output("chat", "--load_model", base).count("Assistant: Part") == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate --prompt a", "Add --load_model"),
        ("generate --load_model base.pth", "one of --prompt and --prompt_file"),
        ("generate --load_model base.pth --prompt a --prompt_file b", "one of --prompt"),
        ("generate --load_model base.pth --prompt_file missing", "Cannot read missing"),
        ("generate --load_model base.pth --prompt_file base.pth", "not UTF-8"),
        ("generate --load_model base.pth --prompt a --stop=", "--stop is empty"),
        ("generate --load_model base.pth --prompt a --tokenizer world", "beyond the model's"),
        ("chat --load_model missing.pth", "does not exist"),
        ("eval --load_model base.pth", "Add --data_file"),
        ("eval --load_model base.pth --data_file data.jsonl --adapter base.pth", "not an adapter"),
        ("inspect data.jsonl", "not a checkpoint"),
        ("inspect .", "without a config.json"),
    ],
)
def test_a_mistake_is_one_message(base, data, output, monkeypatch, command, message):
    monkeypatch.chdir(base.parent)
    (line,) = output(*command.split(), status=2).splitlines()
    assert message in line


def test_broken_weights_and_a_full_card_are_explained(base, data, output, caplog):
    command = ("eval", "--load_model", base, "--data_file", data)
    with mock.patch("rwkv_peft.inference.evaluate.evaluate", side_effect=torch.OutOfMemoryError):
        assert "--quant nf4" in output(*command, status=2)
    tensors = read(base)
    tensors["blocks.1.ffn.value.weight"][0, 0] = torch.nan
    torch.save(tensors, base)
    assert "NaN" in output(*command, status=2)
    caplog.clear()
    output("generate", "--load_model", base, "--prompt", "a", "--max_tokens", 2)
    assert "NaN" in caplog.text


def test_inspect_shows_that_an_adapter_belongs_to_a_model(tmp_path, base, output):
    path, _ = saved_run(tmp_path / "run", base, peft="lora", lora_r=4, lora_alpha=6, quant="int8")
    model, adapter = (json.loads(output("inspect", file, "--json")) for file in (base, path))
    assert model["parameters"] == sum(tensor.numel() for tensor in read(base).values())
    assert model.items() >= {"version": "7", "n_layer": 2, "n_embd": 64, "n_head": 4}.items()
    assert adapter.items() >= {"method": "lora", "rank": 4, "alpha": 6, "quant": "int8"}.items()
    assert adapter["base_fingerprint"] == model["fingerprint"]
    assert re.search(r"^alpha +6$", output("inspect", path), re.M)


@pytest.mark.parametrize(
    ("file", "facts"),
    [
        ("models/rwkv5.1.pth", {"version": "5.0", "head_size": 8, "dtype": "float16"}),
        ("training/rwkv6-lora/rwkv-0.pth", {"rank": 4, "alpha": None, "also_trained": "ln, time"}),
        ("training/rwkv7-pissa/rwkv-0.pth", {"method": "lora or pissa", "n_layer": 2}),
        ("training/rwkv7-pissa/init_pissa.pth", {"kind": "PiSSA starting point", "rank": 4}),
        ("training/rwkv6-state/rwkv-0.pth", {"kind": "state", "n_layer": 12, "n_head": 16}),
        ("data/docs_text_document", {"documents": 40, "tokens": 1037, "dtype": "int32"}),
        ("data/docs_make_data.bin", {"dtype": "uint16", "documents_end_with_0": True}),
    ],
)
def test_inspect_reads_other_programs_files(fixtures, output, file, facts):
    assert json.loads(output("inspect", fixtures / file, "--json")).items() >= facts.items()
