"""From the settings to a checked corpus. Needs no torch."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from rwkv_peft.config.data import DataSettings
from rwkv_peft.data.corpus import Corpus
from rwkv_peft.data.loading import Recipe, load_corpus
from rwkv_peft.data.rows import (
    Rows,
    counted_targets,
    document_rows,
)
from rwkv_peft.data.sources import RECORDS, Format, Source, find_sources
from rwkv_peft.data.vocabulary import Vocabulary, choose_vocabulary
from rwkv_peft.errors import UserError
from rwkv_peft.paths import user_path

logger = logging.getLogger(__name__)

LEFT_OUT = "are left out"


@dataclass(frozen=True)
class Opened:
    """The corpus of `--data_file`, and the documents of it that `--sft_split` selects."""

    recipe: Recipe
    vocabulary: Vocabulary
    corpus: Corpus
    documents: range
    held_out: Sequence[Source]

    @property
    def rows(self) -> Rows:
        return document_rows(self.corpus, self.documents)

    @property
    def stream(self) -> range:
        """The positions of their tokens."""
        return range(*self.corpus.starts[[self.documents.start, self.documents.stop]])

    @cached_property
    def held_out_recipe(self) -> Recipe:
        return replace(self.recipe, sources=self.held_out)

    def dataload(self, staged: bool = False) -> str:
        formats = {source.format for source in self.recipe.sources}
        in_rows = formats & (RECORDS | {Format.UINT16}) and not staged
        return self.recipe.settings.dataload or ("pad" if in_rows else "get")


def open_corpus(
    settings: DataSettings, vocab_size: int | None, model_path: Path | None, adapter: str = ""
) -> Opened:
    """Without `model_path` the model is new, and `vocab_size` may be left to the data."""
    split = settings.split()
    with _readable():
        sources = find_sources(settings.data_file, settings.data_type, [split.name])
        held_out = _held_out_sources(settings, sources)
        _explain_idle_flags(settings, sources)
        vocabulary = choose_vocabulary(
            settings, sources + held_out, vocab_size or None, model_path, adapter
        )
        recipe = Recipe(sources, settings, vocabulary.size, vocabulary.in_use)
        corpus = load_corpus(recipe)
    documents = split.select(corpus.documents)
    if not documents:
        raise UserError(
            f"--sft_split {settings.sft_split} selects none of the {corpus.documents:,} documents "
            f"in {corpus.name}. Widen it."
        )
    return Opened(recipe, vocabulary, corpus, documents, held_out)


def open_held_out(opened: Opened) -> Corpus:
    with _readable():
        return load_corpus(opened.held_out_recipe)


def describe(opened: Opened) -> str:
    rows, tokenizer = opened.rows, opened.vocabulary.in_use
    tokens = len(opened.stream)
    text = f"{opened.corpus.name}: {len(rows):,} document{'s' * (len(rows) > 1)}, {tokens:,} tokens"
    if tokenizer:
        text += f" ({tokenizer.name})"
    if opened.corpus.is_masked:
        text += f", of which {counted_targets(opened.corpus, rows).sum():,} count"
    return text


def with_targets(
    corpus: Corpus, rows: Rows, settings: DataSettings, fate: str | None = LEFT_OUT
) -> Rows:
    """The rows in which something counts. A warning gives the others' `fate`."""
    counted = counted_targets(corpus, rows)
    if not counted.any():
        raise UserError(f"No token in {corpus.name} counts in the loss. {_why(corpus, settings)}")
    empty = np.flatnonzero(counted == 0)
    if len(empty) and fate:
        numbers = np.searchsorted(corpus.starts, rows.starts[empty[:5]], side="right")
        logger.warning(
            "%s: %d of %d documents %s, because they are empty or have no answer (number %s%s).",
            corpus.name,
            len(empty),
            len(rows),
            fate,
            ", ".join(map(str, numbers)),
            ", ..." * (len(empty) > 5),
        )
    return rows[np.flatnonzero(counted)] if len(empty) else rows


def _why(corpus: Corpus, settings: DataSettings) -> str:
    if not corpus.is_masked:
        return "Its documents are empty or too short: each needs at least two tokens."
    if settings.truncate_documents:
        return "No answer begins within --ctx_len. Raise it, or leave --truncate_documents out."
    if settings.loss_mask == "se":
        return f"The marker {settings.markers()[0]!r} is not in it. Check --mask_id."
    if settings.loss_mask == "qa":
        return "No line begins with 'Assistant:' or 'Response:'. Leave --loss_mask qa out."
    return "No conversation has an assistant's turn. Add answers, or use --loss_mask none."


def _held_out_sources(settings: DataSettings, training: Sequence[Source]) -> list[Source]:
    if not settings.validation_data_file:
        return []
    # Only these types cannot be told from a file.
    data_type = settings.data_type if settings.data_type in ("uint16", "utf-16le") else None
    sources = find_sources(settings.validation_data_file, data_type, ["validation", "test"])
    trained = {source.path.resolve() for source in training}
    for source in sources:
        if source.path.resolve() in trained:
            logger.warning("%s is trained on too, so its loss is not a held-out loss.", source.path)
    return sources


def _explain_idle_flags(settings: DataSettings, sources: Sequence[Source]) -> None:
    formats = {source.format for source in sources}
    if settings.sft_field and not formats & RECORDS:
        logger.info("--sft_field has no effect: the data has no records.")
    if settings.mask_id and settings.loss_mask != "se":
        logger.info("--mask_id has no effect without --loss_mask se.")
    if settings.my_sample_len and Format.UINT16 not in formats:
        logger.info("--my_sample_len has no effect without --data_type uint16.")
    if settings.data_file and Format.DUMMY in formats:
        logger.info("--data_file has no effect with --data_type dummy.")
    name = settings.split().name
    if name != "train" and not any(user_path(p).is_dir() for p in settings.data_file):
        logger.info("The name %r in --sft_split has no effect: only folders have splits.", name)


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"The data could not be read ({error}). Check its permissions.") from error
