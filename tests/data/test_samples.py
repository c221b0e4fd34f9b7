import random
from collections import Counter
from itertools import combinations, pairwise

import numpy as np
import pytest
import torch

from rwkv_peft.config.data import DataSettings
from rwkv_peft.data import buckets, order, samples
from rwkv_peft.data.batch import packed, padded
from rwkv_peft.data.corpus import Example
from rwkv_peft.data.dataset import open_evaluation
from rwkv_peft.errors import UserError
from rwkv_peft.ops.targets import IGNORED
from tests.data_files import (
    chat,
    counted,
    documents,
    marked,
    rows_of,
    settings_for,
    training,
    write_binidx,
    write_jsonl,
)

TEXTS = ["a" * 3, "b" * 30, "c" * 9, "d", "e" * 8, "f" * 17]


@pytest.fixture
def texts(tmp_path):
    return write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in TEXTS])


@pytest.fixture
def stream(tmp_path):
    """Each token is its position."""
    return write_binidx(tmp_path / "stream", [range(1000)])


def micro_batches(size, steps):
    return [range(step * size, (step + 1) * size) for step in range(steps)]


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_each_pass_is_a_permutation(count):
    passes = order.shuffled(np.arange(3 * count), count, seed=7).reshape(3, count)
    assert (np.sort(passes) == np.arange(count)).all()


def test_the_order_depends_on_seed_and_index_alone():
    first, second = order.shuffled(np.arange(200), 100, 7).reshape(2, 100)
    assert (first != second).sum() > 90
    assert (first != order.shuffled(np.arange(100), 100, 8)).sum() > 90
    assert order.shuffled(np.array([150, 3]), 100, 7).tolist() == [second[50], first[3]]


def test_the_shuffle_is_even():
    passes = order.shuffled(np.arange(7 * 7000), 7, 0).reshape(-1, 7)
    places = np.array([np.bincount(column) for column in passes.T])
    assert abs(places - 1000).max() < 120  # four standard deviations


def test_windows_cover_the_stream(stream):
    data = training(stream, vocab_size=1000, ctx_len=64)
    for first in (0, 16):
        rows = rows_of(data.train, range(first, first + 16))
        assert sorted(inputs[0] for inputs, _ in rows) == [*range(0, 935, 64), 935]
        assert all(targets == list(range(i[0] + 1, i[0] + 65)) for i, targets in rows)
    assert (len(data.train), data.train.tokens, data.train.shapes) == (16, 1000, ((2, 64),))
    assert "4 of the data's 16 samples (25%)" in data.coverage(4)
    assert data.coverage(16) is None


def test_a_stream_too_short_for_one_sample(stream):
    assert len(training(stream, vocab_size=1000, ctx_len=999).train) == 1
    with pytest.raises(UserError, match=r"too short: it has 1,000 tokens.*needs 1,001"):
        training(stream, vocab_size=1000, ctx_len=1000)


def test_long_documents_continue_and_are_counted(texts):
    data = training(texts, ctx_len=8)
    rows = rows_of(data.train, range(len(data.train)))
    assert all(len(set(inputs)) == 1 and len(inputs) <= 8 for inputs, _ in rows)
    expected = Counter(token for text in TEXTS for token in [*text.encode()[1:], 0])
    assert Counter(target for _, targets in rows for target in targets) == expected
    assert "12 packed rows (3 of the documents split" in data.description


def test_documents_are_cut_short_on_request(texts):
    data = training(texts, ctx_len=8, truncate_documents=True, data_shuffle=False)
    rows = rows_of(data.train, range(len(data.train)))
    assert [bytes(targets) for _, targets in rows] == [(t.encode() + b"\0")[1:9] for t in TEXTS]
    assert "3 of the documents cut short" in data.description


def test_a_conversation_continues_at_a_turn(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [chat("one", "1", "two", "2", "three", "3")])
    rows = rows_of(training(path, ctx_len=60, data_shuffle=False).train, range(2))
    assert [(bytes(inputs), bytes(counted(targets))) for inputs, targets in rows] == [
        (b"User: one\n\nAssistant: 1\n\nUser: two\n\nAssistant: 2\n", b" 1\n\n 2\n\n"),
        (b"User: three\n\nAssistant: 3", b" 3\0"),
    ]


@pytest.mark.parametrize("loss_mask", [None, "none"])
@pytest.mark.parametrize("ctx_len", [1, 2, 7, 30, 100])
def test_splitting_keeps_each_counted_token_once(tmp_path, ctx_len, loss_mask):
    draw = random.Random(ctx_len)
    records = [
        chat(*("".join(draw.choices("xyz", k=draw.randint(1, 90))) for _ in range(turns)))
        for turns in (2, 3, 4, 7, 2, 8)
    ]
    path = write_jsonl(tmp_path / "d.jsonl", records)
    train = training(path, ctx_len=ctx_len, loss_mask=loss_mask, data_shuffle=False).train
    rows = rows_of(train, range(len(train)))
    assert all(len(inputs) <= ctx_len and counted(targets) for inputs, targets in rows)
    answers = (
        part.split(">")[0]
        for text in marked(path, loss_mask=loss_mask)
        for part in text.replace("<U", "U<").split("<")[1:]
    )
    seen = bytes(target for _, targets in rows for target in counted(targets))
    assert seen.decode() == "".join(answers).replace("$", "\0")


def test_a_long_prompt_keeps_its_end_with_the_answer(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [chat("x" * 200 + "why?", "so")])
    train = training(path, ctx_len=24).train
    ((inputs, _),) = rows_of(train, range(len(train)))
    assert bytes(inputs) == b"xxxxxwhy?\n\nAssistant: so"


def test_packed_padded_and_ragged_batches_hold_the_same_rows(texts):
    def batch(**flags):
        return training(texts, micro_bsz=4, ctx_len=40, **flags).train.batch(range(3), 5)

    packed, padded = batch(), batch(pack=False)
    bounds = packed.bounds.tolist()
    assert len(bounds) == 6 and bounds[3] == bounds[4] and bounds[5] == packed.tokens.shape[1]
    assert packed.bounds.dtype == torch.int32 and padded.tokens.shape == (4, 40)
    for row, (start, stop) in enumerate(pairwise(bounds[:5])):
        assert packed.tokens[0, start:stop].equal(padded.tokens[row, : stop - start])
        assert packed.targets[0, start:stop].equal(padded.targets[row, : stop - start])
        assert (padded.targets[row, stop - start :] == IGNORED).all()
    assert (packed.targets[0, bounds[4] :] == IGNORED).all()
    assert packed.counted == padded.counted == packed.real_tokens == bounds[4]
    for ragged in (batch(pack=False, dataload="only"), batch(long_context=True)):
        assert ragged.bounds is None
        assert ragged.targets.equal(padded.targets[:, : np.diff(bounds[:5]).max()])


@pytest.mark.parametrize("pack", [True, False])
def test_an_empty_batch_has_a_usual_shape(texts, pack):
    train = training(texts, ctx_len=16, pack=pack).train.planned(0, [range(2), range(2, 2)])
    batch = train.batch([], 0)
    assert batch.counted == 0 and tuple(batch.tokens.shape) in train.shapes


def test_chats_of_200_tokens_pack_tightly_in_few_shapes(tmp_path):
    lengths = np.random.default_rng(0).exponential(200, 3000).astype(int) + 1
    prefix = write_binidx(tmp_path / "d", [[1] * length + [0] for length in lengths])
    plan = micro_batches(40, 300)
    train = training(prefix, micro_bsz=40, dataload="pad").train.planned(3, plan)
    batches = [train.batch(indices, 3) for indices in plan]
    assert {tuple(batch.tokens.shape) for batch in batches} == set(train.shapes)
    assert len(train.shapes) <= 6
    assert 0 <= train.largest_batch[1] - max(batch.real_tokens for batch in batches) < 64
    assert sum(b.real_tokens for b in batches) > 0.92 * sum(b.tokens.numel() for b in batches)


def test_a_run_too_long_to_plan_allows_for_the_worst(texts, monkeypatch):
    monkeypatch.setattr(samples, "_PLANNED_SAMPLES", 100)
    train = training(texts, micro_bsz=32, ctx_len=30).train
    endless = (range(step * 32, step * 32 + 32) for step in range(10**12))
    assert train.planned(0, endless).largest_batch == (1, 32 * 30)


@pytest.mark.parametrize("seed", range(5))
def test_no_other_buckets_are_better(seed):
    totals = np.random.default_rng(seed).integers(1, 700, 20 * 3**seed)

    def cost(lengths):
        lengths = np.array(lengths)
        return lengths[np.searchsorted(lengths, totals)].sum() + 3 * lengths.sum()

    top = buckets.aligned(totals.max())
    choices = (c for size in range(6) for c in combinations(range(64, top, 64), size))
    assert cost(buckets.choose_buckets(totals)) == min(cost((*c, top)) for c in choices)


def test_the_magic_prime_of_a_published_run():
    assert order.choose_magic_prime(None, 1498226207, 512) == 2926181
    assert order.choose_magic_prime(2900039, 1498226207, 512) == 2900039


@pytest.mark.parametrize("given", [2926184, 2926171, 1000037, 2999999])
def test_an_unfit_magic_prime_is_refused(given):
    with pytest.raises(UserError, match="give 2926181"):
        order.choose_magic_prime(given, 1498226207, 512)


def test_staged_samples_follow_the_cube(stream):
    train = training(stream, vocab_size=1000, ctx_len=10, staged=True).train
    assert len(train) == 89  # 1000 / 10 - 1 = 99, and 97 is 3n + 1
    indices = [*range(89), 10**9]
    starts = [inputs[0] for inputs, _ in rows_of(train, indices)]
    assert starts == [55 * (index + 1) ** 3 % 89 * 10 for index in indices]
    assert len(set(starts)) == 89
    with pytest.raises(UserError, match="too few for staged"):
        training(stream, vocab_size=1000, ctx_len=400, staged=True)


def test_evaluation_scores_documents_whole_and_by_length(texts, tmp_path):
    evaluation = open_evaluation(settings_for(texts, ctx_len=4), 256, tmp_path)
    batches = list(evaluation.batches(max_tokens=20))
    assert [tuple(b.tokens.shape) for b in batches] == [(2, 3), (2, 9), (1, 17), (1, 30)]
    targets = [counted(row) for batch in batches for row in batch.targets.tolist()]
    assert targets == [[*text.encode()[1:], 0] for text in sorted(TEXTS, key=len)]
    assert evaluation.counted == sum(batch.counted for batch in batches) == len("".join(TEXTS))


@pytest.mark.parametrize("dataload", ["pad", "get"])
@pytest.mark.parametrize("length", [10, 1000])
def test_held_out_tokens_are_never_trained_on(tmp_path, dataload, length):
    tokens = np.arange(1, 1001).reshape(-1, length)
    prefix = write_binidx(tmp_path / "d", [[*document, 0] for document in tokens])
    flags = {"vocab_size": 1001, "ctx_len": 16, "val_split": 0.2, "dataload": dataload}
    if (dataload, length) == ("pad", 1000):
        with pytest.raises(UserError, match="leaves none of the 1 documents"):
            training(prefix, **flags)
        return
    data = training(prefix, **flags)
    trained = {t for i, targets in rows_of(data.train, range(len(data.train))) for t in i + targets}
    held = {t for batch in data.validation.batches() for t in batch.tokens.flatten().tolist()}
    assert trained & held <= {0} and (trained | held) - {0} == set(range(1, 1001))
    assert len(held) == pytest.approx(200, abs=2)


def test_a_validation_file_may_have_another_format(tmp_path, stream, texts):
    flags = {"data_type": "binidx", "tokenizer": "bytes", "validation_data_file": (str(texts),)}
    data = training(stream, vocab_size=1000, ctx_len=8, **flags)
    assert data.validation.counted == len("".join(TEXTS))


def test_the_fingerprint_follows_contents_not_paths(tmp_path, texts):
    copy = tmp_path / "copy.jsonl"
    copy.write_bytes(texts.read_bytes())
    assert training(copy).fingerprint == training(texts).fingerprint
    copy.write_bytes(texts.read_bytes().replace(b"aaa", b"aza"))
    changes = [{}, {"ctx_len": 9}, {"data_shuffle": False}, {"val_split": 0.2}]
    others = {training(texts, **flags).fingerprint for flags in changes}
    assert len(others | {training(copy).fingerprint}) == 5


@pytest.mark.parametrize(
    "flags",
    [
        {"val_split": 1.0},
        {"val_split": 0.1, "validation_data_file": ("a",)},
        {"loss_mask": "se"},
        {"loss_mask": "se", "mask_id": '{"mask0": "a"}'},
        {"data_type": "uint16"},
        {"sft_field": ("a", "b", "c")},
        {"sft_split": "train[1]"},
    ],
)
def test_settings_that_cannot_work(flags):
    with pytest.raises(UserError, match=f"--{next(iter(flags))}"):
        DataSettings(**flags)


@pytest.mark.parametrize(("vocab_size", "end"), [(256, [0]), (300, [])])
def test_a_shared_last_token_is_an_end_only_in_an_unknown_vocabulary(tmp_path, vocab_size, end):
    prefix = write_binidx(tmp_path / "d", [[97, 46], [98, 46]])
    assert documents(prefix, vocab_size, dataload="pad") == [[97, 46, *end], [98, 46, *end]]


def test_windows_report_documents_without_an_answer(tmp_path, caplog):
    prefix = write_binidx(tmp_path / "d", [[*b"Assistant: a", 0], [*b"Answer: b", 0]])
    training(prefix, ctx_len=4, loss_mask="qa")
    assert "1 of 2 documents teach nothing" in caplog.text


def test_padding_repeats_the_text_and_never_counts():
    example = Example(np.arange(1, 6), np.arange(2, 7))
    for batch in (padded([example], (2, 8)), packed([example], 16, slots=2)):
        tokens, targets = batch.tokens.flatten(), batch.targets.flatten()
        assert tokens[:5].tolist() == [1, 2, 3, 4, 5] and set(tokens[5:].tolist()) == set(range(6))
        assert targets.tolist() == [2, 3, 4, 5, 6, *[IGNORED] * 11]
