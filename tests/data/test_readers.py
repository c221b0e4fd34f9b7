import csv
import json
import random

import pyarrow
import pytest
from pyarrow import parquet

from rwkv_peft.data import text_files
from rwkv_peft.data.tokenizers import load_tokenizer
from rwkv_peft.errors import UserError
from tests.data_files import chat, documents, marked, write_binidx, write_jsonl

PAIRS = [('Say "hi", 你好', "One\ntwo; three"), ("007", "1.50")]
RECORDS = [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS]
EXPECTED = [f"User: {prompt}\n\nAssistant:< {answer}$>" for prompt, answer in PAIRS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CSV = 'prompt,completion\n"Say ""hi"", 你好","One\ntwo; three"\n007,1.50\n'
CALL = {"role": "assistant", "content": "Wait.", "tool_calls": [{"type": "function"}]}
GOOD = b'{"text": "fine"}\n'


def saved(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.jsonl", JSONL),
        ("数据 1.JSONL", "\ufeff" + JSONL.replace("\n", "\r\n")),
        ("d.jsonl", "\n \n" + JSONL.replace("\n", "\n\n\ufeff").rstrip("\n\ufeff")),
        ("d.jsonl", JSONL.replace('{"prompt"', '{"id": NaN, "Prompt "').replace('"1.50"', "1.50")),
        ("d.txt", JSONL),
        ("d.json", JSONL),
        ("d.json", json.dumps(RECORDS)),
        ("d.jsonl", json.dumps(RECORDS, indent=2)),
        ("d.json", "\n".join(json.dumps(record, indent=2) for record in RECORDS)),
        ("d.csv", CSV),
        ("d.csv", "\ufeff" + CSV.replace("\n", "\r\n").rstrip()),
        ("d.csv", "My chats,\n,\n" + CSV.replace("prompt,", "Prompt, ") + ",\n\n"),
        ("d.csv", 'sep=;\nprompt;completion\n"Say ""hi"", 你好";"One\ntwo; three"\n007;1.50'),
        ("d.tsv", '\tprompt\tcompletion\n0\tSay "hi", 你好\t"One\ntwo; three"\n1\t007\t1.50\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert marked(saved(tmp_path, name, content)) == EXPECTED


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet"])
def test_random_texts_come_back(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(text_files, "BLOCK_CHARACTERS", 61)
    draw = random.Random(kind)
    texts = [
        " " + "".join(draw.choices("ab \n\t,;\"'\\{}[]好🎒\u2028", k=n)) + "." for n in range(150)
    ]
    records = [{"score": 1.5e-7, "text": text, "flag": True} for text in texts]
    path = tmp_path / f"d.{kind}"
    if kind == "csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([records[0], *(record.values() for record in records)])
    elif kind == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist(records), path, row_group_size=40)
    else:
        lines = map(json.dumps, records)
        path.write_text("\n".join(lines) if kind == "jsonl" else json.dumps(records, indent=1))
    assert documents(path) == [[*text.encode(), 0] for text in texts]


def test_conversations_in_tables(tmp_path):
    record = chat("A", "B")
    parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "d.parquet")
    with (tmp_path / "d.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], [json.dumps(record["messages"])]])
    assert marked(tmp_path) == ["User: A\n\nAssistant:< B$>"] * 2


def test_a_table_may_mix_shapes(tmp_path):
    path = saved(tmp_path, "d.csv", "messages,prompt,completion,text\n,A,B,\n ,,,C\n")
    assert marked(path) == ["User: A\n\nAssistant:< B$>", "<C$>"]


def test_one_column_between_tabs_may_hold_commas(tmp_path):
    assert marked(saved(tmp_path, "d.tsv", "text\nWell, yes\n")) == ["<Well, yes$>"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", GOOD + b'\n{"text": "open\n' + GOOD, "line 3: broken JSON"),
        ("d.jsonl", GOOD + b'{"text": "a"\n' + GOOD, "line 2: broken JSON"),
        ("d.jsonl", GOOD + b'{"text": "cut', "line 2: broken JSON .Unterminated"),
        ("d.json", b'[\n{"text": "a"},\n', "line 3: broken JSON .*truncated"),
        ("d.json", b'[{"text": "a"}\n{"text": "b"}]', "line 2: broken JSON .expecting ','"),
        ("d.jsonl", b'{"text": ' + b"[" * 100000, "line 1: broken JSON .*nested too deeply"),
        ("d.jsonl", GOOD * 5000 + '{"text": "你好"}'.encode("gbk"), "line 5001: .* not UTF-8"),
        ("d.jsonl", GOOD.decode().encode("utf-16"), "line 1: .*UTF-16"),
        ("d.txt", "a\nb".encode("utf-16le"), "line 1: .*utf-16le"),
        ("d.txt", "a\ncafé\n".encode("cp1252"), "line 2: .* not UTF-8"),
        ("d.jsonl", GOOD + rb'{"text": "\ud83d"}', "line 2: .* half of a character"),
        ("d.jsonl", GOOD + b'{"prompt": "a"}', "line 2: the field 'completion' is missing"),
        ("d.jsonl", GOOD + b'{"body": "a"}', "line 2: no known field .*'body'.*--sft_field"),
        ("d.jsonl", GOOD + b'{"text": ["a"]}', "line 2: the field 'text' is a list"),
        ("d.jsonl", GOOD + b'{"text": NaN}', "line 2: the field 'text' is nan"),
        ("d.jsonl", GOOD + b'"a"', "line 2: the record is a string"),
        ("d.jsonl", b'{"messages": [{"role": "user"}]}', "line 1: in message 1 .*'content'"),
        ("d.jsonl", b'{"messages": [{"role": "elf", "content": "a"}]}', "line 1: .*role 'elf'"),
        ("d.jsonl", json.dumps(chat([{"type": "image_url"}])), "line 1: .*Only text"),
        ("d.jsonl", json.dumps({"messages": [CALL]}), "line 1: in message 1 .*tool call"),
        ("d.jsonl", json.dumps({"messages": [CALL | {"content": None}]}), "line 1: .*tool call"),
        ("d.jsonl", json.dumps(chat("<image>?", "A") | {"image": "a.png"}), "line 1: .*an image"),
        ("d.csv", "messages\n[oops\n", "line 2: 'messages' is broken JSON"),
        ("d.csv", f'prompt,completion\n"{[CALL]}","{[CALL]}"', "line 2: 'prompt' is broken"),
        ("d.csv", "q,a\n1,2\n", "line 1: no known field .*'q', 'a'"),
        ("d.csv", "id,body\n1,text\n2,more\n", "line 1: no known field .*'id', 'body'"),
        ("d.csv", "text,Text\n1,2\n", "line 1: two columns are called 'text'"),
        ("d.csv", CSV + "Well, then,yes\n", "line 5: the row has 3 cells and the header 2"),
        ("d.csv", CSV + "alone\n", "line 5: the row has 1 cells"),
        ("d.csv", CSV + 'a,"open\nb,c\n', "line 5: broken CSV"),
        ("d.parquet", b"PAR1 and no more", "truncated or is not Parquet"),
        ("d.jsonl", b"\n", "is empty"),
        ("d.txt", b"", "is empty"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_faults_name_the_file_the_line_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        documents(saved(tmp_path, name, content))


@pytest.mark.parametrize(
    ("name", "content"),
    [("d.jsonl", '{"text": "a"}\n{"text": "%s"}\n'), ("d.csv", "text\n%s\n")],
)
def test_a_record_beyond_the_limit_is_refused(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(text_files, "MAX_RECORD_CHARACTERS", 1000)
    assert len(documents(saved(tmp_path, name, content % ("x" * 900)))[-1]) == 901
    with pytest.raises(UserError, match=r"line 2: .* limit of 1,000 characters"):
        documents(saved(tmp_path, name, content % ("x" * 5000)))


@pytest.mark.parametrize("data_type", [None, "utf-8", "utf-16le"])
def test_running_text_is_tokenized_as_if_whole(tmp_path, monkeypatch, data_type):
    monkeypatch.setattr(text_files, "BLOCK_CHARACTERS", 200)
    words = ["Once", " upon", " a time", ",", "\n", "\n\n", "  ", "你好。", "🎒"]
    text = "".join(random.Random(0).choices(words, k=3000))
    content = ("\ufeff" + text.replace("\n", "\r\n")).encode(data_type or "utf-8")
    read = documents(saved(tmp_path, "book.txt", content), 65536, data_type=data_type)
    assert read == [[*load_tokenizer("world", None).encode(text), 0]]


def test_utf8_is_not_taken_for_utf16(tmp_path):
    with pytest.raises(UserError, match="is UTF-8, not UTF-16"):
        documents(saved(tmp_path, "book.txt", "even"), data_type="utf-16le")


def test_a_folder_of_several_formats(tmp_path, caplog):
    write_jsonl(tmp_path / "a" / "d.jsonl", [{"text": "a"}])
    write_binidx(tmp_path / "b", [[98, 0]])
    for name in ("c.txt", "README.md", "photo.png", ".hidden.txt"):
        saved(tmp_path, name, "c")
    assert marked([tmp_path, tmp_path / "c.txt"]) == ["<a$>", "<b$>", "<c$>"]
    assert "README.md, photo.png" in caplog.text


def test_the_test_split_of_a_folder_is_not_trained_on(tmp_path):
    write_jsonl(tmp_path / "data" / "train-00000.jsonl", [{"text": t} for t in "abcd"])
    write_jsonl(tmp_path / "data" / "test-00000.jsonl", [{"text": "z"}])
    for split, expected in [
        (None, "abcd"),
        ("train[:2]", "ab"),
        ("train[75%:]", "d"),
        ("test", "z"),
    ]:
        assert marked(tmp_path, sft_split=split) == [f"<{text}$>" for text in expected]
    with pytest.raises(UserError, match="selects none of the 4 documents"):
        marked(tmp_path, sft_split="train[4:]")


def test_other_names_of_splits(tmp_path):
    for name in ("training", "testing", "evaluation", "train_sft-00000", "train_sft2k", "test_sft"):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name}])
    assert marked(tmp_path) == ["<train_sft-00000$>", "<train_sft2k$>", "<training$>"]
    assert marked(tmp_path, sft_split="train_sft_00000") == ["<train_sft-00000$>"]
    assert marked(tmp_path, sft_split="sft") == ["<train_sft-00000$>", "<train_sft2k$>"]
    assert marked(tmp_path, sft_split="test_sft") == ["<test_sft$>"]


def test_what_lies_around_the_data_is_listed_and_not_read(tmp_path, caplog):
    folder = write_jsonl(tmp_path / "data/readme_corpus.jsonl", [{"text": "a"}]).parent
    (folder / "out").mkdir()
    for name in ("README_zh.md", "~$d.csv", "out/train_log.txt", "out/metrics.jsonl"):
        saved(folder, name, "b")
    (folder / "link").symlink_to(folder / "out")
    assert marked(folder) == ["<a$>"]
    assert "README_zh.md, link, out/metrics.jsonl, out/train_log.txt, ~$d.csv" in caplog.text
    (folder / "gone.jsonl").symlink_to(tmp_path / "nowhere")
    with pytest.raises(UserError, match=r"gone\.jsonl is a link to a file that does not"):
        marked(folder)


def test_a_folder_and_a_binidx_of_one_name_are_told_apart(tmp_path):
    folder = write_jsonl(tmp_path / "corpus/d.jsonl", [{"text": "a"}]).parent
    write_binidx(folder, [[98, 0]])
    assert marked(f"{folder}/") == marked(folder, data_type="jsonl") == ["<a$>"]
    assert marked(f"{folder}.idx") == marked(folder, data_type="binidx") == ["<b$>"]
    with pytest.raises(UserError, match="a folder and also the prefix of a binidx"):
        marked(folder)


def test_a_name_may_begin_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert marked(saved(tmp_path, "~notes.txt", "a").name) == ["<a$>"]


def test_paths_that_give_no_data(tmp_path):
    with pytest.raises(UserError, match="has no data"):
        documents(tmp_path)
    path = write_jsonl(tmp_path / "chats.jsonl", RECORDS)
    with pytest.raises(UserError, match=r"does not exist.*Did you mean .*chats\.jsonl"):
        documents(tmp_path / "chats")
    with pytest.raises(UserError, match="--data_type binidx does not fit"):
        documents(path, data_type="binidx")
    with pytest.raises(UserError, match="Add --data_file"):
        documents([])
