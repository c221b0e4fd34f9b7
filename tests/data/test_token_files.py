import numpy as np
import pytest

from rwkv_peft.data import corpus
from rwkv_peft.errors import UserError
from tests.data_files import documents, rows_of, training, write_binidx

DOCUMENTS = [[5, 6, 7, 0], [8, 0], [9, 0, 10, 0]]


def test_both_reference_tools_are_read(fixtures):
    ours = documents(fixtures / "data/docs.jsonl", 65536)
    assert (len(ours), sum(map(len, ours))) == (40, 1037)
    assert documents(fixtures / "data/docs_text_document", 65536) == ours
    assert sorted(documents(fixtures / "data/docs_make_data", 65536)) == sorted(ours)


@pytest.mark.parametrize(
    ("code", "dtype"), [(1, "u1"), (2, "i1"), (3, "<i2"), (4, "<i4"), (5, "<i8"), (8, "<u2")]
)
def test_every_token_type_by_prefix_or_either_file(tmp_path, code, dtype):
    write_binidx(tmp_path / "d", DOCUMENTS, dtype, code)
    for name in ("d", "d.bin", "d.idx"):
        assert documents(tmp_path / name) == DOCUMENTS


@pytest.mark.parametrize(
    ("groups", "expected"), [([0, 2, 3], [[5, 6, 7, 0, 8, 0], [9, 0, 10, 0]]), ([0], DOCUMENTS)]
)
def test_items_may_be_grouped(tmp_path, groups, expected):
    assert documents(write_binidx(tmp_path / "d", DOCUMENTS, groups=groups)) == expected


def test_rows_get_the_end_that_their_documents_lack(tmp_path):
    prefix = write_binidx(tmp_path / "d", [[5, 6], [7, 8, 9]])
    assert documents(prefix) == [[5, 6], [7, 8, 9]]
    assert documents(prefix, dataload="pad") == [[5, 6, 0], [7, 8, 9, 0]]


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_every_truncation_is_refused(tmp_path, suffix):
    path = write_binidx(tmp_path / "d", DOCUMENTS).with_suffix(suffix)
    content = path.read_bytes()
    for size in range(len(content)):
        path.write_bytes(content[:size])
        with pytest.raises(UserError, match=f"d{suffix} .*truncated"):
            documents(path)
    path.unlink()
    with pytest.raises(UserError, match=f"d{suffix} is missing"):
        documents(tmp_path / "d")


def test_a_damaged_index_is_refused_or_harmless(tmp_path):
    path = write_binidx(tmp_path / "d", DOCUMENTS).with_suffix(".idx")
    content = path.read_bytes()
    for at in range(len(content)):
        path.write_bytes(content[:at] + bytes([content[at] ^ 0x81]) + content[at + 1 :])
        try:
            assert documents(path) == DOCUMENTS
        except UserError as error:
            assert "d.idx" in str(error)


@pytest.mark.parametrize("token", [256, -1])
def test_a_token_beyond_the_vocabulary(tmp_path, token):
    prefix = write_binidx(tmp_path / "d", [[1, 2, token, 0]], "<i4", 4)
    with pytest.raises(UserError, match=f"token {token} at position 2 .* vocabulary of 256"):
        documents(prefix)


def test_a_token_that_the_probes_miss_never_reaches_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_PROBES", 2)
    monkeypatch.setattr(corpus, "_PROBE_TOKENS", 4)
    data = training(write_binidx(tmp_path / "d", [[1] * 30 + [999] + [1] * 70]), ctx_len=10)
    with pytest.raises(UserError, match="token 999 at position 30"):
        rows_of(data.train, range(len(data.train)))


def test_numpy(tmp_path):
    path = tmp_path / "d.npy"
    np.save(path, np.arange(6))
    assert documents(path) == [[0, 1, 2, 3, 4, 5]]
    np.save(path, np.arange(6, dtype=np.uint8).reshape(2, 3))
    assert documents(path) == [[0, 1, 2], [3, 4, 5]]
    np.save(path, np.ones(6))
    with pytest.raises(UserError, match="holds float64"):
        documents(path)
    for content in (path.read_bytes()[:-8], b"", b"text"):
        path.write_bytes(content)
        with pytest.raises(UserError, match="truncated"):
            documents(path)


def test_uint16_rows_are_samples(tmp_path):
    path = tmp_path / "rows.bin"
    np.arange(8, dtype="<u2").tofile(path)
    data = training(path, data_type="uint16", my_sample_len=4, data_shuffle=False)
    batch = data.train.batch([0, 1], 0)
    assert batch.tokens.tolist() == [[0, 1, 2], [4, 5, 6]]
    assert batch.targets.tolist() == [[1, 2, 3], [5, 6, 7]]
    with pytest.raises(UserError, match="not a whole number of rows of 3"):
        training(path, data_type="uint16", my_sample_len=3)
