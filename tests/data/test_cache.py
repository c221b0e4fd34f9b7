import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from filelock import FileLock

from rwkv_peft.data import cache, loading
from rwkv_peft.data.workers import parallel_map
from rwkv_peft.errors import UserError
from tests.data_files import chat, documents, marked, write_jsonl


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("RWKV_PEFT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens"


def entries(root):
    return sorted(path.name for path in root.iterdir() if path.is_dir())


def make(letter, size=1):
    with cache.cache_entry(
        letter * 64, lambda folder: (folder / "x").write_bytes(bytes(size))
    ) as e:
        return e


def test_text_is_tokenized_once(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "d.jsonl", [chat("A", "B")])
    first = marked(path)
    monkeypatch.delattr(loading, "encode")
    assert marked(path, ctx_len=3, dataload="get") == first


def test_changed_data_or_settings_are_noticed(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [{"text": "a", "other": "c"}])
    assert documents(path) == [[97, 0]]
    before = path.stat()
    write_jsonl(path, [{"text": "b", "other": "c"}])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert documents(path) == [[98, 0]]
    assert documents(path, sft_field=("other",)) == [[99, 0]]
    assert documents(path, 65536, tokenizer="bytes") == [[98, 0]]
    assert documents(path, 65536) == [[99, 0]]
    assert marked(path, loss_mask="qa") == ["b$"]


def test_a_damaged_entry_is_built_again(tmp_path, root):
    path = write_jsonl(tmp_path / "d.jsonl", [{"text": "abc"}])
    documents(path)
    (root / entries(root)[0] / "tokens").write_bytes(b"\0\0")
    assert documents(path) == [[97, 98, 99, 0]]


def test_a_fault_leaves_no_entry(tmp_path, root):
    with pytest.raises(UserError):
        documents(write_jsonl(tmp_path / "d.jsonl", [{"text": "a"}, {}]))
    assert entries(root) == []


def test_ranks_that_start_together_build_once():
    builds = []

    def build(folder):
        builds.append(folder)
        with (folder / "x").open("w") as file:
            file.write("first half, ")
            file.flush()
            time.sleep(0.1)
            file.write("second half")

    def rank(_):
        with cache.cache_entry("a" * 64, build) as folder:
            return (folder / "x").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(rank, range(4))) == {"first half, second half"}
    assert len(builds) == 1


def test_the_least_recently_used_go_first(root, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    for age, letter in [(20, "a"), (10, "b")]:
        os.utime(make(letter, 1000), (time.time() - age,) * 2)
    make("a")
    make("c", 1000)
    assert entries(root) == ["a" * 64, "c" * 64]
    with FileLock(root / "cc.lock"):
        make("d", 9000)
    assert entries(root) == ["c" * 64, "d" * 64]


def test_old_entries_and_leftovers_go_but_nothing_else(root):
    os.utime(make("a"), (0, 0))
    (root / f"{'b' * 64}.partial").mkdir()
    (root / "mine").mkdir()
    os.utime(root / "mine", (0, 0))
    make("c")
    assert entries(root) == ["c" * 64, "mine"]


def test_an_unusable_folder_names_the_variable(tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(UserError, match="RWKV_PEFT_CACHE"):
        make("a")


def test_workers_keep_the_order_and_pass_faults_on():
    assert list(parallel_map(lambda n: [n] * 50000, iter(range(30)))) == [
        [n] * 50000 for n in range(30)
    ]
    with pytest.raises(ZeroDivisionError):
        list(parallel_map(lambda n: 1 / (n - 20), iter(range(30))))
    assert not multiprocessing.active_children()


def test_a_killed_run_does_not_hold_the_lock(root):
    script = """
import os, signal
from rwkv_peft.data.cache import cache_entry
from rwkv_peft.data.workers import parallel_map
def build(folder):
    for number in parallel_map(abs, iter(range(99))):
        if number == 20:
            os.kill(os.getpid(), signal.SIGKILL)
with cache_entry("a" * 64, build):
    pass
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    with FileLock(root / "aa.lock", timeout=60):
        assert entries(root) == [f"{'a' * 64}.partial"]
    make("a")
    assert entries(root) == ["a" * 64]
