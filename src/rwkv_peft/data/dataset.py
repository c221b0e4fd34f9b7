"""The samples of a run or an evaluation. Everything about them is checked as they are opened."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rwkv_peft.config.data import DataSettings
from rwkv_peft.data import order
from rwkv_peft.data.buckets import aligned
from rwkv_peft.data.conversion import save_tokenizer
from rwkv_peft.data.opening import Opened, describe, open_corpus, open_held_out, with_targets
from rwkv_peft.data.rows import (
    Rows,
    Windows,
    counted_targets,
    document_rows,
    split_documents,
    split_evenly,
)
from rwkv_peft.data.samples import Evaluation, Samples
from rwkv_peft.data.tokenizers import VOCABULARY_FILE, Characters, FileTokenizer, Tokenizer
from rwkv_peft.data.vocabulary import Vocabulary
from rwkv_peft.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingData:
    train: Samples
    validation: Evaluation | None
    description: str
    fingerprint: str  # changes with the contents, and with any setting that changes the samples
    vocabulary: Vocabulary
    validation_fingerprint: str = ""  # of --validation_data_file

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None for token files whose vocabulary fits no known tokenizer."""
        return self.vocabulary.tokenizer

    def save_vocabulary(self, folder: Path, replaces_model: bool = False) -> None:
        """A tokenizer's file goes beside the model, where later commands look for it.

        They must not find the characters of a model which this one replaces.
        """
        if isinstance(own := self.vocabulary.unusual, FileTokenizer):
            save_tokenizer(own, folder / own.copy_name)
        if isinstance(self.vocabulary.in_use, Characters):
            save_tokenizer(self.vocabulary.in_use, folder / VOCABULARY_FILE)
        elif self.vocabulary.in_use and replaces_model:
            (folder / VOCABULARY_FILE).unlink(missing_ok=True)

    def coverage(self, samples: int) -> str | None:
        """What to tell the user if a run of so many samples does not reach all the data."""
        total = len(self.train)
        if samples >= total:
            return None
        percent = min(100 * samples / total, 99)
        return (
            f"This run sees {samples:,} of the data's {total:,} samples ({percent:.2g}%). "
            "Raise --epoch_count, or leave --epoch_steps out, to see them all."
        )


def open_evaluation(
    settings: DataSettings, vocab_size: int, model_path: Path, adapter: str = ""
) -> Evaluation:
    """Every document of `--data_file` whole, for a model that exists."""
    opened = open_corpus(settings, vocab_size, model_path, adapter)
    return Evaluation(opened.corpus, with_targets(opened.corpus, opened.rows, settings))


def open_data(
    settings: DataSettings,
    vocab_size: int | None,
    *,
    micro_bsz: int,
    model_path: Path | None = None,
    adapter: str = "",
    long_context: bool = False,
    staged: bool = False,
) -> TrainingData:
    opened = open_corpus(settings, vocab_size, model_path, adapter)
    dataload = opened.dataload(staged)
    if dataload == "get":
        train, validation, layout = _in_windows(opened, micro_bsz, staged)
    else:
        train, validation, layout = _in_rows(opened, micro_bsz, long_context)
    if settings.magic_prime and not train.magic_prime:
        logger.info("--magic_prime has no effect: it orders the windows of --my_pile_stage.")
    if train.magic_prime and not settings.data_shuffle:
        logger.info("--data_shuffle has no effect: a stage has its own order.")
    if settings.truncate_documents and dataload == "get":
        logger.info("--truncate_documents has no effect on windows. Add --dataload pad.")
    if opened.held_out:
        corpus = open_held_out(opened)
        whole = document_rows(corpus, range(corpus.documents))
        validation = Evaluation(corpus, with_targets(corpus, whole, settings))
    if validation:
        layout += f"; {validation.counted:,} tokens for validation"

    cut = (dataload == "get", settings.ctx_len, settings.truncate_documents, settings.val_split)
    drawn = (opened.documents, train.shuffle, train.magic_prime, opened.corpus.prompts_count)
    fingerprint = hashlib.sha256(repr((opened.recipe.fingerprint, cut, drawn)).encode())
    description = f"{describe(opened)}; {layout}"
    held_out = opened.held_out_recipe.fingerprint if opened.held_out else ""
    return TrainingData(
        train, validation, description, fingerprint.hexdigest(), opened.vocabulary, held_out
    )


def _in_windows(
    opened: Opened, micro_bsz: int, staged: bool
) -> tuple[Samples, Evaluation | None, str]:
    corpus, settings, rows = opened.corpus, opened.recipe.settings, opened.rows
    start, stop, validation = opened.stream.start, opened.stream.stop, None
    if corpus.is_masked:
        with_targets(corpus, rows, settings, fate="teach nothing")
    if settings.val_split:
        tail = _tail(rows, settings)
        scored = np.flatnonzero(counted_targets(corpus, tail))
        if not len(scored):
            raise UserError(
                f"No token counts in the end of {corpus.name}, which --val_split holds out. Raise "
                "it, or give --validation_data_file."
            )
        stop = int(tail.starts[0])
        validation = Evaluation(corpus, tail[scored])
    tokens, ctx_len = stop - start, settings.ctx_len
    if tokens <= ctx_len:
        raise UserError(
            f"{corpus.name} is too short: it has {tokens:,} tokens to train on, and one sample of "
            f"--ctx_len {ctx_len} needs {ctx_len + 1:,}. Lower --ctx_len, add data, or use "
            "--dataload pad."
        )
    with_targets(corpus, Rows(np.array([start]), np.array([stop])), settings)
    prime = order.choose_magic_prime(settings.magic_prime, tokens, ctx_len) if staged else None
    windows = Windows(start, stop, ctx_len)
    train = Samples(
        corpus,
        windows,
        tokens,
        micro_bsz,
        ctx_len,
        shuffle=settings.data_shuffle,
        magic_prime=prime,
    )
    layout = f"{len(train):,} windows of {ctx_len:,}"
    return train, validation, f"{layout}, magic prime {prime}" if prime else layout


def _tail(documents: Rows, settings: DataSettings) -> Rows:
    """The end of a stream: whole documents if one starts about there, or else windows."""
    start, stop = int(documents.starts[0]), int(documents.stops[-1])
    size = max(2, round((stop - start) * settings.val_split))
    first = int(np.searchsorted(documents.starts, stop - size))
    if first < len(documents) and stop - documents.starts[first] >= size / 2:
        return documents[np.arange(first, len(documents))]
    cut = max(start, stop - size)
    return split_evenly(Rows(np.array([cut]), np.array([stop])), settings.ctx_len)


def _in_rows(
    opened: Opened, micro_bsz: int, long_context: bool
) -> tuple[Samples, Evaluation | None, str]:
    corpus, settings = opened.corpus, opened.recipe.settings
    documents, validation = with_targets(corpus, opened.rows, settings), None
    if settings.val_split:
        documents, held = _hold_out(documents, settings.val_split, corpus.name)
        validation = Evaluation(corpus, held)
    if settings.truncate_documents:
        stops = np.minimum(documents.stops, documents.starts + settings.ctx_len + 1)
        rows = with_targets(corpus, Rows(documents.starts, stops), settings)
    else:
        rows = split_documents(corpus, documents, settings.ctx_len)
    lengths = rows.lengths
    longest = int(lengths.max())
    uneven = int(lengths.min()) < longest
    packs = settings.pack and uneven and not long_context
    to_context = opened.dataload() == "pad" and uneven and not packs and not long_context
    train = Samples(
        corpus,
        rows,
        int(lengths.sum()),
        micro_bsz,
        settings.ctx_len if to_context else longest,
        ragged=uneven and not packs and not to_context,
        buckets=(aligned(micro_bsz * longest),) if packs else (),
        shuffle=settings.data_shuffle,
    )
    layout = f"{len(rows):,} {'packed ' * packs}rows"
    if long := np.count_nonzero(documents.lengths > settings.ctx_len):
        fate = "cut short" if settings.truncate_documents else "split"
        layout += f" ({long:,} of the documents {fate} at --ctx_len {settings.ctx_len})"
    return train, validation, layout


def _hold_out(documents: Rows, fraction: float, name: str) -> tuple[Rows, Rows]:
    """The same documents whatever the run's seed, so that runs can be compared."""
    count = len(documents)
    held = max(1, round(count * fraction))
    if held >= count:
        raise UserError(
            f"--val_split {fraction:g} leaves none of the {count:,} documents in {name} to train "
            "on. Lower it, add data, or use --dataload get."
        )
    is_held = np.zeros(count, np.bool_)
    is_held[order.shuffled(np.arange(held), count, seed=0)] = True
    return documents[np.flatnonzero(~is_held)], documents[np.flatnonzero(is_held)]
