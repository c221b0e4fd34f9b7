import json
import random
from pathlib import Path

import huggingface_hub
import pytest
import rwkv
from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

from rwkv_peft.config.data import DataSettings
from rwkv_peft.data.dataset import open_data
from rwkv_peft.data.tokenizers import load_tokenizer
from rwkv_peft.errors import UserError
from tests.data_files import chat, documents, marked, settings_for, write_binidx, write_jsonl
from tests.exporting import byte_level_bpe

ALPHABET = [*"abc de\n\n\t.,:'\"\\é。你好", "🎒", "\0", " the", "ing"]


def random_texts(count):
    draw = random.Random(0)
    return ["".join(draw.choices(ALPHABET, k=draw.randrange(40))) for _ in range(count)]


def tokenizer_file(path, model, added=(), **parts):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": model["vocab"][t], "content": t, "special": True, **flags} for t in added]
    empty = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "decoder"))
    content = {"version": "1.0", "added_tokens": added, "model": model} | empty | parts
    path.write_text(json.dumps(content))
    return str(path)


@pytest.fixture
def byte_level(tmp_path):
    """Built like GPT-NeoX's: NFC, byte-level BPE, and <|endoftext|> as token 0."""
    codes = [*range(33, 127), *range(161, 173), *range(174, 324)]
    names = ["<|endoftext|>", *map(chr, codes), "ĊĊ", "ĠY", "ĠYe", "ĠYes"]
    merges = ["Ċ Ċ", "Ġ Y", "ĠY e", "ĠYe s"]
    model = {"type": "BPE", "vocab": {name: i for i, name in enumerate(names)}, "merges": merges}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    limit = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    parts = {"normalizer": {"type": "NFC"}, "pre_tokenizer": level, "decoder": level}
    return tokenizer_file(tmp_path / "bpe.json", model, names[:1], truncation=limit, **parts)


def test_world_agrees_with_the_rwkv_package():
    reference = TRIE_TOKENIZER(Path(rwkv.__path__[0]) / "rwkv_vocab_v20230424.txt")
    world = load_tokenizer(None, 65536)
    assert {
        token: piece for token, piece in enumerate(world.pieces) if piece
    } == reference.idx2token
    for text in random_texts(300):
        assert world.encode(text) == reference.encode(text)
    # Every piece, then pieces cut short: there the search has to give back what it has read.
    draw, pieces = random.Random(0), list(reference.idx2token.values())
    draw.shuffle(pieces)
    for parts in (pieces, [piece[: draw.randint(1, len(piece))] for piece in pieces]):
        text = b"".join(parts).decode(errors="replace")
        assert world.encode(text) == reference.encode(text)


@pytest.mark.parametrize("name", ["world", "bytes", "file"])
def test_streaming_never_breaks_a_character(name, byte_level):
    tokenizer = load_tokenizer(byte_level if name == "file" else name, None)
    for text in random_texts(100):
        text = text.replace("\0", "") + "🪥𠜎"
        decoder = tokenizer.stream_decoder()
        assert "".join(map(decoder.step, tokenizer.encode(text))) == text
        assert decoder.finish() == ""


def test_any_ids_decode():
    world = load_tokenizer("world", None)
    assert world.decode([0, 65535, 70000, *world.encode("a")]) == "a"
    assert world.decode([0xE4 + 1]) == "\ufffd"


def test_masks_survive_a_tokenizer_that_normalises(tmp_path, byte_level):
    records = [chat("cafe\u0301 " * 3 + "?", "Yes e\u0301", "Sure?", "Yes"), chat("a", "Yes")]
    path = write_jsonl(tmp_path / "d.jsonl", records)
    assert marked(path, None, tokenizer=byte_level) == [
        "User: café café café ?\n\nAssistant:< Yes é\n\n>User: Sure?\n\nAssistant:< Yes$>",
        "User: a\n\nAssistant:< Yes$>",
    ]


def test_a_leading_space_of_the_tokenizers_own_shifts_the_masks(tmp_path, monkeypatch):
    monkeypatch.setattr("rwkv_peft.data.encoding._by_prefixes", None)  # quadratic in the turns
    byte_level_bpe(tmp_path / "spaced.json", prefix_space=True)
    path = write_jsonl(tmp_path / "d.jsonl", [chat("A", "x", "B", "2")] * 2)
    expected = " User: A\n\nAssistant:< x\n\n>User: B\n\nAssistant:< 2$>"
    assert marked(path, None, tokenizer=str(tmp_path / "spaced.json")) == [expected] * 2


def test_a_word_tokenizer_keeps_its_own_end_token(tmp_path):
    words = ["<unk>", "</s>", "User", "Assistant", ":", "hi", "there", "yes"]
    model = {
        "type": "WordLevel",
        "vocab": {w: i for i, w in enumerate(words)},
        "unk_token": "<unk>",
    }
    file = tokenizer_file(tmp_path / "words.json", model, pre_tokenizer={"type": "Whitespace"})
    path = write_jsonl(tmp_path / "d.jsonl", [chat("hi there", "yes", "hi", "yes there")])
    assert marked(path, None, tokenizer=file) == [
        " User : hi there Assistant :< yes> User : hi Assistant :< yes there$>"
    ]


def test_pile_models_fetch_neox_from_the_hub(monkeypatch, byte_level):
    files = {("EleutherAI/gpt-neox-20b", "tokenizer.json"): byte_level}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *name: files[name])
    assert load_tokenizer(None, 50277).encode(" Yes") == [260]
    files.clear()
    with pytest.raises(UserError, match=r"could not be fetched.*--tokenizer"):
        load_tokenizer(None, 50277)


@pytest.mark.parametrize("vocab_size", [300, 50277])
def test_binidx_needs_no_tokenizer(tmp_path, monkeypatch, vocab_size):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    prefix = write_binidx(tmp_path / "d", [range(300)])
    data = open_data(settings_for(prefix, ctx_len=8), vocab_size, micro_bsz=1, model_path=tmp_path)
    assert (data.vocab_size, data.train.batch([0], 0).counted) == (vocab_size, 8)


@pytest.mark.parametrize(
    ("name", "vocab_size", "message"),
    [
        (None, 300, "No known tokenizer has a vocabulary of 300"),
        ("world", 256, "beyond the model's vocabulary of 256"),
        ("chars", 256, "from scratch"),
        ("wrold", 65536, "There is no tokenizer wrold"),
        (__file__, 65536, "is not a tokenizer"),
    ],
)
def test_unfit_tokenizers_are_refused(name, vocab_size, message):
    with pytest.raises(UserError, match=message):
        load_tokenizer(name, vocab_size)


def test_characters_are_made_from_scratch_and_found_again(tmp_path):
    path, model = tmp_path / "book.txt", tmp_path / "rwkv-0.pth"
    path.write_text("hello 世界", encoding="utf-8")
    settings = settings_for(path, ctx_len=4)
    data = open_data(settings, None, micro_bsz=1)
    data.save_vocabulary(tmp_path)
    saved = json.loads((tmp_path / "vocab.json").read_bytes())
    assert saved == {str(token): character for token, character in enumerate(" ehlo世界")}
    assert data.vocab_size == 7
    assert load_tokenizer(None, 7, near=model).encode("lo 界") == [3, 4, 0, 6]

    loaded = open_data(settings, 256, micro_bsz=1, model_path=model)
    assert loaded.tokenizer.name == "bytes"
    other = write_jsonl(tmp_path / "d.jsonl", [{"text": "hello"}, {"text": "help"}])
    with pytest.raises(UserError, match=r"d\.jsonl, line 2: The character 'p'"):
        open_data(settings_for(other), 7, micro_bsz=1, model_path=model)


def test_records_in_characters_get_an_end_token(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [{"text": "ba"}])
    assert documents(path, None, tokenizer="chars") == [[2, 1, 0]]


def test_dummy_data_is_sums():
    data = open_data(
        DataSettings(data_type="dummy", ctx_len=14, data_shuffle=False), 0, micro_bsz=1
    )
    assert data.tokenizer.decode(data.train.batch([0], 0).tokens[0].tolist()) == ".0+0=0..1+1=2."
