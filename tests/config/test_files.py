import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rwkv_peft.cli.main import subcommand_parser
from rwkv_peft.cli.train import settings_from
from rwkv_peft.config.files import MAX_BYTES, read_config, settings_text
from rwkv_peft.config.train import train_settings
from rwkv_peft.errors import UserError

YAML = "load_model: 模型.pth\nlr_init: 1e-4\nctx_len: 0512\nlora: yes\nlora_parts: att, ffn\n"
JSON = (
    '{\n\t"load_model": "模型.pth", "lr_init": 1e-4, "ctx_len": 512, "lora": true,\n'
    '\t"lora_parts": ["att", "ffn"]\n}'
)
VALUES = {
    "load_model": "模型.pth",
    "lr_init": 1e-4,
    "ctx_len": 512,
    "lora": True,
    "lora_parts": ("att", "ffn"),
}


def config(folder, text, name="run.yaml", encoding="utf-8"):
    path = folder / name
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("name", "text"), [("a.yaml", YAML), ("a.JSON", JSON)])
def test_files_as_editors_save_them(tmp_path, name, text, newline, encoding):
    assert read_config(config(tmp_path, text.replace("\n", newline), name, encoding)) == VALUES


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("peft: LoRA\nlora_r: 8.0\nlora_load:", {"peft": "lora", "lora_r": 8, "lora_load": ""}),
        ("proj_dir: 2025-01-02", {"proj_dir": "2025-01-02"}),
        ("proj_dir: ~/runs", {"proj_dir": str(Path.home() / "runs")}),
        ("load_model: 0", {"load_model": "0"}),
        ("grad_cp: true", {"grad_cp": "1"}),
        ("--train_stage: 3", {"my_pile_stage": 3}),
        ("data_file: a b.jsonl", {"data_file": ("a b.jsonl",)}),
        ("epoch_steps: null", {"epoch_steps": None}),
        ("lora_config: {lora_r: 4}", {"lora_config": '{"lora_r": "4"}'}),
    ],
)
def test_values_mean_what_they_would_as_flags(tmp_path, text, expected):
    assert read_config(config(tmp_path, text)) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "lora_rank: 4", "'lora_rank' is not a setting. Did you mean lora_r?"),
        ("a.yaml", "model:\n  n_layer: 2", "top level"),
        ("a.yaml", "lora_r: 4\nlora_r: 8", "set twice"),
        ("a.json", '{"head_size": 4, "head_size_a": 8}', "set twice"),
        ("a.yaml", "lora_r: 4.5", "lora_r: '4.5' is not a whole number"),
        ("a.yaml", "lora_r: [4]", "takes a whole number"),
        ("a.yaml", "lr_init: 0,001", "not a number"),
        ("a.json", '{"lr_init": NaN}', "is not a number"),
        ("a.yaml", "wandb: false", "takes text, not false"),
        ("a.yaml", "lora: 2", "write 1 or 0"),
        ("a.yaml", "", "does not map flags to values"),
        ("a.yaml", "peft:", "is not one of"),
        ("a.yaml", "- lora", "does not map flags to values"),
        ("a.yaml", "lora: 1\n\tlora_r: 4", "line 2"),
        ("a.json", '{"lora": true,}', "line 1"),
        ("a.yaml", "data_file: &a [*a]", "takes text"),
        ("a.yaml", "lora_r: !!python/object/apply:os.getpid []", "takes a whole number"),
        pytest.param("a.json", "[" * 100_000, "is not JSON", id="deep"),
        pytest.param("a.yaml", "#" * (MAX_BYTES + 1), "is over 256 KB", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_its_name(tmp_path, name, text, message):
    with pytest.raises(UserError) as refusal:
        read_config(config(tmp_path, text, name))
    assert name in str(refusal.value) and message in str(refusal.value)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(UserError, match="No such file"):
        read_config(tmp_path / "absent.yaml")


def test_later_files_win_and_flags_win_over_all(tmp_path):
    first = config(tmp_path, "load_model: m\ndata_file: [a, b]\nctx_len: 1\nbeta1: .1\nbeta2: .1")
    second = config(tmp_path, json.dumps({"beta1": 0.2, "beta2": 0.2}), "b.json")
    words = ["--beta2", "0.3", "--data_file", "c", "-c", str(first), "-c", str(second)]
    flat = settings_from(subcommand_parser("train")[0].parse_args(words)).flat()
    assert [flat[name] for name in ("ctx_len", "beta1", "beta2")] == [1, 0.2, 0.3]
    assert flat["data_file"] == ("c",)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    prompt=st.text() | st.sampled_from(["no", "null", "1e3", "~", " a: b #c\n\n", "a\x85b"]),
    rate=st.floats(0, 10),
    parts=st.none() | st.sampled_from([(), ("emb",), ("time", "ln")]),
    peft=st.sampled_from(["lora", "state", "bone"]),
)
def test_saved_settings_read_back_the_same(tmp_path_factory, prompt, rate, parts, peft):
    files = {"load_model": "/a b/模型.pth", "data_file": ("/x", "/y"), "proj_dir": "/out"}
    flags = {"sample_prompt": prompt, "lr_init": rate, "train_parts": parts, "peft": peft}
    original = train_settings(files, flags)
    path = config(tmp_path_factory.getbasetemp(), settings_text(original), "saved.yaml")
    assert train_settings(read_config(path)) == original


def test_a_program_s_values_are_checked_as_a_file_s_are():
    given = {"load_model": Path("a.pth"), "data_file": "chats.jsonl", "lora_parts": "att,ffn"}
    flat = train_settings(given, {"lora": True, "grad_cp": 1, "lr_init": 1}).flat()
    assert (flat["load_model"], flat["data_file"]) == ("a.pth", ("chats.jsonl",))
    assert (flat["lora_parts"], flat["grad_cp"]) == (("att", "ffn"), "1")
    for wrong, message in [({"lora_rr": 4}, "Did you mean lora_r"), ({"micro_bsz": 0}, "at least")]:
        with pytest.raises(UserError, match=message):
            train_settings(given, wrong)


def test_saved_settings_work_from_anywhere_and_never_overwrite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = {"load_model": "hf://a/b/c.pth", "data_file": ("d",), "tokenizer": "world"}
    text = settings_text(train_settings(flags, {"overwrite": True, "lora_load": "rwkv-0"}))
    saved = read_config(config(tmp_path, text))
    assert saved["data_file"] == (str(tmp_path / "d"),)
    assert saved["proj_dir"] == str(tmp_path / "out")
    assert (saved["load_model"], saved["tokenizer"]) == ("hf://a/b/c.pth", "world")
    assert saved["lora_load"] == "rwkv-0"
    assert "overwrite" not in saved
