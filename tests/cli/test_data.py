import json
import subprocess
import sys

import numpy as np
import pytest

from rwkv_peft.cli.main import main
from tests.data_files import chat, documents, write_binidx, write_jsonl


def data(*arguments):
    return main(["data", *map(str, arguments)])


@pytest.fixture
def chats(tmp_path, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.delenv("NO_COLOR", raising=False)
    return write_jsonl(tmp_path / "d.jsonl", [chat("Hi", "Yes \x1b[2J"), chat("a" * 50, "b" * 30)])


def test_binidx_equals_the_original_tools(fixtures, tmp_path):
    assert data("--data_file", fixtures / "data/docs.jsonl", "--output", tmp_path / "new/d") == 0
    reference = fixtures / "data/docs_text_document"
    ours = np.fromfile(tmp_path / "new/d.bin", "<u2")
    assert ours.tolist() == np.fromfile(reference.with_suffix(".bin"), "<i4").tolist()
    lengths = np.fromfile(reference.with_suffix(".idx"), "<i4", count=40, offset=34)
    write_binidx(tmp_path / "expected", np.split(ours, lengths.cumsum()[:-1]))
    assert (tmp_path / "new/d.idx").read_bytes() == (tmp_path / "expected.idx").read_bytes()


def test_the_preview(chats, capsys, monkeypatch):
    assert data("--data_file", chats, "--preview", "--tokenizer", "bytes", "--ctx_len", 64) == 0
    shown = capsys.readouterr().out
    assert "User: Hi\n\nAssistant:[[ Yes \\x1b[2J<end>]]" in shown
    assert [line.split()[:4] for line in shown.splitlines() if line.endswith("#")] == [
        ["17", "to", "32", "1"],
        ["65", "to", "128", "1"],
    ]
    assert "--ctx_len 64 splits 1 of 2 documents, giving 2 rows. --ctx_len 99 would" in shown
    monkeypatch.setenv("FORCE_COLOR", "1")
    data("--data_file", chats)
    assert "Assistant:\x1b[32m Yes" in capsys.readouterr().out


def test_output_replaces_nothing_unasked(chats, tmp_path, capsys):
    prefix = tmp_path / "out"
    assert data("--data_file", chats, "--output", prefix) == 0
    assert "--loss_mask qa" in capsys.readouterr().err
    assert data("--data_file", chats, "--output", prefix) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert data("--data_file", prefix, "--output", prefix, "--overwrite") == 2
    assert "would replace the input" in capsys.readouterr().err
    assert documents(prefix, 65536) == documents(chats, 65536)
    arguments = ["--sft_split", "train[1:]", "--output", prefix, "--overwrite"]
    assert data("--data_file", chats, *arguments) == 0
    assert documents(prefix, 65536) == documents(chats, 65536)[1:]


def test_a_vocabulary_of_characters_is_written_too(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [{"text": "ba"}])
    assert data("--data_file", path, "--tokenizer", "chars", "--output", tmp_path / "c") == 0
    assert json.loads((tmp_path / "c.vocab.json").read_text()) == {"0": "\0", "1": "a", "2": "b"}


def test_the_model_chooses_the_tokenizer(chats, fixtures, capsys):
    assert data("--data_file", chats, "--load_model", fixtures / "models/rwkv7.pth") == 0
    assert "(bytes)" in capsys.readouterr().out


def test_bad_data_writes_nothing(tmp_path, capsys):
    path = write_jsonl(tmp_path / "d.jsonl", [{"text": "a"}, {"txet": "b"}])
    assert data("--data_file", path, "--output", tmp_path / "new/d") == 2
    assert "d.jsonl, line 2" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [path]


def test_a_preview_does_not_wait_for_torch(tmp_path):
    (tmp_path / "d.jsonl").write_text('{"text": "a"}\n')
    script = "import sys; from rwkv_peft.cli.main import main; "
    script += "sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", script, "data", "--data_file", tmp_path / "d.jsonl"]
    subprocess.run(command, check=True)
