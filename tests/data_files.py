"""Writes data files, and reads back what the product made of them."""

import json
import struct

import numpy as np

from rwkv_peft.config.data import DataSettings
from rwkv_peft.data.dataset import open_data
from rwkv_peft.data.opening import open_corpus
from rwkv_peft.ops.targets import IGNORED


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    path.write_text("".join(lines), encoding="utf-8")
    return path


def write_binidx(prefix, documents, dtype="<u2", code=8, groups=None):
    """From the format's description, not through the product's writer."""
    groups = range(len(documents) + 1) if groups is None else groups
    lengths = np.array([len(document) for document in documents])
    offsets = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(documents), len(groups))
    arrays = (lengths.astype("<i4"), offsets.astype("<i8"), np.array(groups, "<i8"))
    prefix.with_suffix(".idx").write_bytes(header + b"".join(a.tobytes() for a in arrays))
    np.concatenate(documents).astype(dtype).tofile(prefix.with_suffix(".bin"))
    return prefix


def chat(*contents):
    """The user and the assistant in turn."""
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": c} for i, c in enumerate(contents)]}


def settings_for(paths, **flags):
    paths = paths if isinstance(paths, list) else [paths]
    return DataSettings(data_file=tuple(map(str, paths)), **flags)


def opened(paths, vocab_size=256, **flags):
    return open_corpus(settings_for(paths, **flags), vocab_size, None)


def documents(paths, vocab_size=256, **flags):
    """The tokens of each document."""
    data = opened(paths, vocab_size, **flags)
    return [data.corpus.tokens[start:stop].tolist() for start, stop in data.rows]


def marked(paths, vocab_size=256, **flags):
    """Each document as text, with $ for its end and <> around the tokens that count."""
    data = opened(paths, vocab_size, **flags)
    tokenizer, texts = data.vocabulary.tokenizer, []
    for start, stop in data.rows:
        text, inside = b"", False
        for at, counts in zip(range(start, stop), data.corpus.counts(start, stop), strict=True):
            if counts != inside:
                text, inside = text + (b"<" if counts else b">"), counts
            token = data.corpus.tokens[at]
            text += b"$" if token == tokenizer.end_token else tokenizer.pieces[token]
        texts.append(text.decode() + ">" * int(inside))
    return texts


def training(paths, micro_bsz=2, vocab_size=256, staged=False, long_context=False, **flags):
    settings = settings_for(paths, **flags)
    return open_data(
        settings, vocab_size, micro_bsz=micro_bsz, staged=staged, long_context=long_context
    )


def rows_of(samples, indices, seed=0):
    """The inputs and targets of each sample, without padding."""
    rows = []
    for index in indices:
        batch = samples.batch([index], seed)
        real = slice(batch.real_tokens)
        rows.append((batch.tokens[0, real].tolist(), batch.targets[0, real].tolist()))
    return rows


def counted(targets):
    return [target for target in targets if target != IGNORED]
