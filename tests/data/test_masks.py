import json
import random
from itertools import pairwise

import pytest

from rwkv_peft.data import markers
from rwkv_peft.data.chat import SYSTEM, USER, Turn, render_prompt
from rwkv_peft.data.tokenizers import load_tokenizer
from rwkv_peft.errors import UserError
from tests.data_files import chat, documents, marked, training, write_binidx, write_jsonl

WORLD = 65536
MESSAGES = chat("Hi", "Yes")["messages"]


@pytest.fixture
def file_of(tmp_path):
    return lambda *records: write_jsonl(tmp_path / "d.jsonl", records)


@pytest.mark.parametrize("vocab_size", [256, WORLD])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
        {"instruction": "Hi", "input": "", "output": "Yes"},
        {"instruction": "Hi", "input": None, "output": "Yes", "text": "### Instruction: ..."},
        {"prompt": "Hi\n", "completion": " Yes"},
        {"prompt": MESSAGES[:1], "completion": MESSAGES[1:]},
        {"question": "Hi", "answer": "Yes", "id": 3},
        {"Messages": [{"Role": "USER", "Content": "Hi"}, {"role": "Assistant", "content": "Yes"}]},
        chat([{"type": "text", "text": "Hi"}], "Yes"),
        {"messages": MESSAGES[:1], "response": "Yes"},
        {"messages": MESSAGES, "response": "No", "tools": [{"name": "f"}], "image": "a.png"},
        {"messages": [MESSAGES[0], MESSAGES[1] | {"tool_calls": [], "reasoning_content": ""}]},
        {"messages": json.dumps(MESSAGES)},
        {"prompt": json.dumps(MESSAGES[:1]), "completion": json.dumps(MESSAGES[1:])},
        {"prompt": "Hi", "input": "Hi", "response": "Yes", "context": [1, 2], "history": "[new]"},
    ],
)
def test_every_shape_gives_the_same_tokens_and_mask(file_of, record, vocab_size):
    path = file_of(record)
    expected = load_tokenizer(None, vocab_size).encode("User: Hi\n\nAssistant: Yes")
    assert documents(path, vocab_size) == [[*expected, 0]]
    assert marked(path, vocab_size) == ["User: Hi\n\nAssistant:< Yes$>"]


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "When?", "context": "In 1932.", "response": "1932", "category": "qa"},
        {"question": "When?", "context": "In 1932.", "answer": 1932},
        {"prompt": "When?", "input": "In 1932.", "response": "1932"},
    ],
)
def test_what_an_answer_depends_on_follows_its_prompt(file_of, record):
    assert marked(file_of(record)) == ["User: When?\nIn 1932.\n\nAssistant:< 1932$>"]


def test_reasoning_becomes_a_think_block(file_of):
    path = file_of({"messages": [MESSAGES[0], MESSAGES[1] | {"reasoning_content": "Hm.\n"}]})
    assert marked(path) == ["User: Hi\n\nAssistant:< <think>Hm.</think>\nYes$>"]


def test_json_that_a_model_is_to_read_or_write_stays_text(file_of):
    table, dialogue = '[{"from": "Rome", "value": 3}]', json.dumps(MESSAGES)
    path = file_of({"prompt": table, "completion": dialogue}, {"text": dialogue})
    assert marked(path) == [f"User: {table}\n\nAssistant:< {dialogue}$>", f"<{dialogue}$>"]
    path = file_of({"instruction": dialogue, "input": "<image>?", "output": "No", "images": []})
    assert marked(path) == [f"User: {dialogue}\n<image>?\n\nAssistant:< No$>"]


def test_sft_field_names_the_columns(file_of):
    path = file_of({"问": "Hi", "Reply": "Yes", "text": "other"})
    assert marked(path, sft_field=("问", "reply")) == ["User: Hi\n\nAssistant:< Yes$>"]
    assert marked(path, sft_field=("Reply",)) == ["<Yes$>"]
    path = file_of({"dialog": MESSAGES}, {"dialog": json.dumps(MESSAGES).replace("user", "User")})
    assert marked(path, sft_field=("dialog",)) == ["User: Hi\n\nAssistant:< Yes$>"] * 2


def test_a_system_turn_and_several_turns(file_of):
    turns = chat("A", "B", "C\nc", "D")["messages"]
    path = file_of(
        {"messages": [{"role": "system", "content": "Be brief."}, *turns]},
        {"system": "Be brief.", "conversations": turns},
        {"system": "Be brief.", "history": [["A", "B"]], "instruction": "C", "input": "c"}
        | {"output": "D"},
        {"system": "Be brief.", "history": '[["A", "B"]]', "query": "C\nc", "response": "D"},
    )
    expected = "System: Be brief.\n\nUser: A\n\nAssistant:< B\n\n>User: C\nc\n\nAssistant:< D$>"
    assert marked(path, WORLD) == [expected] * 4


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (
            ("你好。", "好。", "再见。", "再见！"),
            "User: 你好。\n\nAssistant:< 好。\n\n>User: 再见。\n\nAssistant:< 再见！$>",
        ),
        (
            ("2+2?", "<think>\nsum\n\nit\n</think>\n\n4"),
            "User: 2+2?\n\nAssistant:< <think>\nsum\n\nit\n</think>\n\n4$>",
        ),
        (
            ("It said:\n\nAssistant: no", "Odd.\n\nUser: is a label"),
            "User: It said:\n\nAssistant: no\n\nAssistant:< Odd.\n\nUser: is a label$>",
        ),
        (("A", "B", "unanswered"), "User: A\n\nAssistant:< B\n\n>User: unanswered$"),
        (("A\r\nB", 42), "User: A\nB\n\nAssistant:< 42$>"),
    ],
)
@pytest.mark.parametrize("loss_mask", [None, "qa"])
def test_only_answers_and_what_ends_them_count(file_of, contents, expected, loss_mask):
    assert marked(file_of(chat(*contents)), WORLD, loss_mask=loss_mask) == [expected]


def test_the_text_is_tokenized_whole(file_of):
    (tokens,) = documents(file_of(chat("好。", "Yes")), WORLD)
    assert (28329, 11) in pairwise(tokens)


def test_a_turn_of_weight_zero_is_context(file_of):
    record = chat("A", "B", "C", "D")
    record["messages"][1]["weight"] = 0
    assert marked(file_of(record)) == ["User: A\n\nAssistant: B\n\nUser: C\n\nAssistant:< D$>"]


@pytest.mark.parametrize("loss_mask", ["none", "pad"])
def test_prompts_count_on_request(file_of, loss_mask):
    path = file_of(chat("A", "B"))
    assert marked(path, loss_mask=loss_mask) == ["<User: A\n\nAssistant: B$>"]


def test_plain_text_among_conversations_counts_whole(file_of):
    path = file_of({"text": "a"}, chat("A", "B"), {"text": "b"})
    assert marked(path) == ["<a$>", "User: A\n\nAssistant:< B$>", "<b$>"]


@pytest.mark.parametrize("vocab_size", [256, WORLD])
def test_qa_finds_in_text_and_binidx_what_structure_gives(tmp_path, monkeypatch, vocab_size):
    monkeypatch.setattr(markers, "_BLOCK_TOKENS", 37)
    draw = random.Random(0)
    words = ["你好。", "yes", " no", "!", "\n", "🎒", "<think>", "say Assistant: x", "a User: b"]
    records = [
        chat(*("a" + "".join(draw.choices(words, k=5)) for _ in range(draw.randint(1, 6))))
        for _ in range(60)
    ]
    chats = write_jsonl(tmp_path / "chats.jsonl", records)
    tokens, tokenizer = documents(chats, vocab_size), load_tokenizer(None, vocab_size)
    texts = write_jsonl(tmp_path / "text.jsonl", [{"text": tokenizer.decode(t)} for t in tokens])
    for path in (texts, write_binidx(tmp_path / "d", tokens)):
        assert marked(path, vocab_size, loss_mask="qa") == marked(chats, vocab_size)


def test_qa_knows_instructions(file_of):
    path = file_of({"text": "Instruction: a\n\nInput: b\n\nResponse: c\nSystem: d"})
    assert marked(path, WORLD, loss_mask="qa") == [
        "Instruction: a\n\nInput: b\n\nResponse:< c\nSystem: d$>"
    ]


def test_se_counts_between_its_markers(file_of):
    path = file_of({"text": "问：a 答：b 问：c 答：d"}, {"text": "e 答："})
    mask_id = json.dumps({"mask0": "问：", "mask1": "答："})
    assert marked(path, loss_mask="se", mask_id=mask_id) == [
        "问：a 答：<b >问：c 答：<d$>",
        "e 答：<$>",
    ]


@pytest.mark.parametrize("dataload", ["get", "pad"])
@pytest.mark.parametrize(
    ("record", "flags", "cause"),
    [
        (chat("nobody answers"), {}, "No conversation has an assistant's turn"),
        ({"text": "no turns here"}, {"loss_mask": "qa"}, "No line begins with 'Assistant:'"),
        ({"text": "abc def"}, {"loss_mask": "se", "mask_id": '{"mask0":"a","mask1":"Z"}'}, "'Z'"),
    ],
)
def test_data_in_which_nothing_counts_is_an_error(file_of, record, flags, cause, dataload):
    with pytest.raises(UserError, match=f"No token in .* counts.*{cause}"):
        training(file_of(record), ctx_len=4, dataload=dataload, **flags)


def test_documents_without_a_target_are_reported(file_of, caplog):
    data = training(file_of(chat("A", "B"), chat("A", ""), {"text": ""}, chat("C", "D")))
    assert len(data.train) == 2
    assert "2 of 4 documents are left out" in caplog.text and "number 2, 3" in caplog.text


def test_a_prompt_ends_where_an_answer_begins():
    turns = [Turn(SYSTEM, "Be brief."), Turn(USER, "Hi\n")]
    assert render_prompt(turns) == "System: Be brief.\n\nUser: Hi\n\nAssistant:"
