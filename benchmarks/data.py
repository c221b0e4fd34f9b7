"""Times tokenizing, opening binidx, and the filler in packed batches. Needs no GPU.

python benchmarks/data.py [--megabytes 100 1000] [--json]
"""

import argparse
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from rwkv_peft.config.data import DataSettings
from rwkv_peft.data.corpus import Corpus, map_array
from rwkv_peft.data.opening import describe, open_corpus
from rwkv_peft.data.token_files import binidx_paths, write_binidx
from rwkv_peft.data.tokenizers import WORLD_VOCAB_SIZE, load_tokenizer

Result = dict[str, str | float]

MEAN_TOKENS = 200
DISTINCT_RECORDS = 5000


def records(shape: str) -> Iterator[dict[str, object]]:
    """Passages of Python's built-in help, with log-normal lengths of about MEAN_TOKENS."""
    random = np.random.default_rng(0)
    words = [f" {word}" for topic in topics.values() for word in topic.split()]
    mean_words = (
        MEAN_TOKENS * len(words) / len(load_tokenizer("world", None).encode("".join(words)))
    )
    for size in random.lognormal(np.log(mean_words) - 0.32, 0.8, DISTINCT_RECORDS):
        first = random.integers(len(words) - 2)
        text = words[first : first + int(size) + 2]
        if shape == "text":
            yield {"text": "".join(text)}
        else:
            cut = len(text) // 3 + 1
            turns = {"user": text[:cut], "assistant": text[cut:]}
            yield {"messages": [{"role": r, "content": "".join(t)} for r, t in turns.items()]}


def write_jsonl(path: Path, shape: str, megabytes: int) -> None:
    lines = "".join(json.dumps(record) + "\n" for record in records(shape)).encode()
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            file.write(lines)


def time_opening(path: Path, vocab_size: int) -> Result:
    """CPU time includes the workers'. Peak memory is the main process's, mapped files included."""
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    describe(open_corpus(DataSettings(data_file=(str(path),)), vocab_size, None))
    status = Path("/proc/self/status").read_text()
    return {
        "wall_s": time.perf_counter() - wall,
        "cpu_s": sum(os.times()[:4]) - cpu,
        "peak_rss_mb": int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024,
    }


def in_new_process(path: Path, vocab_size: int = WORLD_VOCAB_SIZE) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(time_opening, path, vocab_size).result()


def tokenizing(folder: Path, shape: str, megabytes: int) -> Iterator[Result]:
    path = folder / "records.jsonl"
    write_jsonl(path, shape, megabytes)
    size = path.stat().st_size / 1e6
    for case in ("tokenize", "reopen"):
        result = in_new_process(path)
        rates = {f"mb_per_{clock}": size / float(result[clock]) for clock in ("wall_s", "cpu_s")}
        yield {"case": f"{case} {shape}, {megabytes} MB"} | result | rates


def opening_binidx(folder: Path, tokens: int = 10**9) -> Result:
    """With a Pile model's vocabulary, so that the tokens have to be checked."""
    with (folder / "zeros").open("wb") as file:
        file.truncate(2 * tokens)
    starts = np.arange(0, tokens + 1, MEAN_TOKENS)
    corpus = Corpus("zeros", map_array(folder / "zeros", "<u2"), starts, WORLD_VOCAB_SIZE)
    write_binidx(corpus, range(corpus.documents), *binidx_paths(folder / "large"))
    return {"case": "open binidx, 1e9 tokens"} | in_new_process(folder / "large", 50277)


def packing(folder: Path, micro_bsz: int, steps: int = 1000) -> Result:
    from rwkv_peft.data.dataset import open_data

    path = folder / "chats.jsonl"
    write_jsonl(path, "chats", 1)
    settings = DataSettings(data_file=(str(path),), ctx_len=1024)
    batches = [range(step * micro_bsz, (step + 1) * micro_bsz) for step in range(steps)]
    samples = open_data(settings, WORLD_VOCAB_SIZE, micro_bsz=micro_bsz).train.planned(0, batches)
    cpu = time.process_time()
    sizes = [(b.real_tokens, b.tokens.numel()) for b in (samples.batch(i, 0) for i in batches)]
    real, run = np.sum(sizes, axis=0)
    return {
        "case": f"pack {micro_bsz} chats, {steps} steps",
        "real_percent": 100 * real / run,
        "padded_percent": 100 * real / (steps * micro_bsz * settings.ctx_len),
        "buckets": len(samples.shapes),
        "largest": samples.largest_batch[1],
        "cpu_ms_per_batch": 1000 * (time.process_time() - cpu) / steps,
    }


def results(folder: Path, megabytes: list[int]) -> Iterator[Result]:
    for shape in ("text", "chats"):
        for size in megabytes:
            yield from tokenizing(folder, shape, size)
    yield opening_binidx(folder)
    for micro_bsz in (4, 40):
        yield packing(folder, micro_bsz)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100])
    parser.add_argument("--json", action="store_true", help="Print a line of JSON for each case.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RWKV_PEFT_CACHE"] = folder
        for result in results(Path(folder), args.megabytes):
            figures = (f"{name} {value:.5g}" for name, value in result.items() if name != "case")
            line = f"{result['case']:<28}{'  '.join(figures)}"
            print(json.dumps(result) if args.json else line, flush=True)


if __name__ == "__main__":
    main()
