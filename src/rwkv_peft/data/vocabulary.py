"""Settles the vocabulary and the tokenizer from the model, the flags and the data."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rwkv_peft.config.data import DataSettings
from rwkv_peft.data.documents import progress_bar, read_documents
from rwkv_peft.data.sources import RECORDS, TOKENS, Source
from rwkv_peft.data.tokenizers import (
    KNOWN_VOCAB_SIZES,
    WORLD_VOCAB_SIZE,
    Characters,
    FileTokenizer,
    Tokenizer,
    find_tokenizer,
    load_tokenizer,
    own_tokenizer,
    recorded_tokenizer,
)
from rwkv_peft.errors import UserError


@dataclass(frozen=True)
class Vocabulary:
    size: int
    in_use: Tokenizer | None  # None if the data can be read without one
    model_path: Path | None
    adapter: str

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """Found only on demand, so that token files train offline and with any vocabulary."""
        return self.in_use or find_tokenizer(None, self.size, self.model_path, self.adapter)

    @cached_property
    def unusual(self) -> Tokenizer | None:
        """The tokenizer, unless the size or a new model's vocab.json tells later commands of it."""
        found = self.in_use
        if found is None and self.model_path:
            with suppress(UserError):  # Token files train without the tokenizer's file.
                found = own_tokenizer(self.model_path, self.size, self.adapter)
        if found is None or (isinstance(found, Characters) and self.model_path is None):
            return None
        return None if found.name == KNOWN_VOCAB_SIZES.get(self.size) else found

    @property
    def recorded_name(self) -> str | None:
        if own := self.unusual:
            return own.copy_name if isinstance(own, FileTokenizer) else own.name
        if self.in_use or self.model_path is None:
            return None
        recorded = recorded_tokenizer(self.model_path, self.adapter)
        return recorded[1] if recorded else None


def choose_vocabulary(
    settings: DataSettings,
    sources: Sequence[Source],
    size: int | None,
    model_path: Path | None,
    adapter: str,
) -> Vocabulary:
    """`size` is the model's, or `--vocab_size` if there is no model yet."""
    texts = [source for source in sources if source.format not in TOKENS]
    running_text = texts == sources and not any(source.format in RECORDS for source in texts)
    unspecified = settings.tokenizer is None and size not in KNOWN_VOCAB_SIZES
    tokenizer: Tokenizer | None = None
    if model_path is None and (settings.tokenizer == "chars" or (unspecified and running_text)):
        tokenizer = _characters(settings, texts, size)
    elif texts or settings.tokenizer or settings.loss_mask in ("qa", "se"):
        tokenizer = load_tokenizer(settings.tokenizer, size, model_path, adapter)
    size = size or (tokenizer.vocab_size if tokenizer else WORLD_VOCAB_SIZE)
    return Vocabulary(size, tokenizer, model_path, adapter)


def _characters(settings: DataSettings, texts: Sequence[Source], size: int | None) -> Characters:
    """Running text gets just its own characters, as in the original. Records need an end too."""
    found = {"\0"} if any(source.format in RECORDS for source in texts) else set()
    with progress_bar(texts, "Listing characters") as sources:
        for source, progress in sources:
            for block in read_documents(source, settings.sft_field, progress):
                found.update(*block.texts)
    if not found:
        raise UserError(
            "The data is empty or has no text to make a vocabulary of characters from. "
            "Give a file with text in it."
        )
    if size is not None and size < len(found):
        raise UserError(
            f"The data has {len(found)} different characters, beyond --vocab_size {size}. "
            "Leave --vocab_size out."
        )
    return Characters(sorted(found))
