"""Makes one corpus of the sources: mapped where it lies if it can be, else built in the cache."""

import hashlib
import json
import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from rwkv_peft.config.data import DataSettings
from rwkv_peft.data import token_files
from rwkv_peft.data.cache import cache_entry
from rwkv_peft.data.corpus import PLAIN, Corpus, map_array, probes, release
from rwkv_peft.data.documents import Block, place, progress_bar, read_documents
from rwkv_peft.data.encoding import Chunk, encode
from rwkv_peft.data.markers import Markers, find_answers
from rwkv_peft.data.sources import TOKENS, Format, Source
from rwkv_peft.data.text_files import Progress
from rwkv_peft.data.tokenizers import KNOWN_VOCAB_SIZES, Tokenizer
from rwkv_peft.data.workers import parallel_map
from rwkv_peft.errors import UserError

logger = logging.getLogger(__name__)

# Part of every key. Raise it when the same sources would give other files.
CACHE_VERSION = 1
_COPY_TOKENS = 1 << 22


@dataclass(frozen=True)
class Recipe:
    """All that decides a corpus. `tokenizer` is needed for text, and for marking token files."""

    sources: Sequence[Source]
    settings: DataSettings
    vocab_size: int
    tokenizer: Tokenizer | None

    @property
    def name(self) -> str:
        more = f" and {len(self.sources) - 1} more" if len(self.sources) > 1 else ""
        return f"{self.sources[0].path}{more}"

    @cached_property
    def markers(self) -> Markers | None:
        if self.settings.loss_mask == "se":
            return Markers.between(*self.settings.markers())
        return Markers.turns() if self.settings.loss_mask == "qa" else None

    @cached_property
    def fingerprint(self) -> str:
        """Of the contents, wherever the files lie."""
        return _hash(
            [(s.format.value, s.encoding, _digest(s)) for s in self.sources],
            self.tokenizer.identity if self.tokenizer else None,
            self.markers.pattern.pattern.hex() if self.markers else None,
            self.settings.sft_field,
            self.settings.my_sample_len,
        )


def _hash(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _digest(source: Source) -> str:
    """Text is hashed whole, which costs little beside tokenizing. Large token files are probed."""
    digest = hashlib.sha256()
    for path in source.files:
        digest.update(str(path.stat().st_size).encode())
        if source.format in TOKENS:
            content = map_array(path, np.uint8)
            for probe in probes(len(content)):
                digest.update(content[probe].data)
        else:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def load_corpus(recipe: Recipe) -> Corpus:
    mapped = {s: _map_tokens(s, recipe) for s in recipe.sources if s.format in TOKENS}
    unclosed = [s for s in mapped if _needs_closing(s, mapped[s], recipe)]
    for source in unclosed:
        logger.info("The documents of %s lack their closing token 0, so it is added.", source.path)
    if len(recipe.sources) == len(mapped) == 1 and not unclosed and not recipe.markers:
        corpus = mapped[recipe.sources[0]]
    else:
        corpus = _cached(recipe, mapped, unclosed)
    if len(corpus.tokens) == 0:
        raise UserError(f"{recipe.name} is empty. Give a file with records or text in it.")
    return replace(corpus, prompts_count=recipe.settings.loss_mask in ("none", "pad"))


def _map_tokens(source: Source, recipe: Recipe) -> Corpus:
    if source.format is Format.BINIDX:
        tokens, starts = token_files.read_binidx(source.path)
    elif source.format is Format.NUMPY:
        tokens, starts = token_files.read_numpy(source.path)
    else:
        tokens, starts = token_files.read_uint16(source.path, recipe.settings.my_sample_len or 0)
    corpus = Corpus(str(source.path), tokens, starts, recipe.vocab_size)
    corpus.check_vocabulary()
    return corpus


def _needs_closing(source: Source, corpus: Corpus, recipe: Recipe) -> bool:
    """In rows of their own, documents without an end would teach a model never to stop."""
    if source.format is not Format.BINIDX or recipe.settings.dataload not in ("pad", "only"):
        return False
    ends = corpus.starts[1:1001]
    last = corpus.tokens[ends[ends > 0] - 1]
    tokenizer = recipe.tokenizer
    ends_in_zero = tokenizer.end_token == 0 if tokenizer else recipe.vocab_size in KNOWN_VOCAB_SIZES
    # In another vocabulary, one token that ends every document is its end token.
    return bool(last.all()) and (ends_in_zero or len(last) == 1 or len(np.unique(last)) > 1)


def _cached(recipe: Recipe, mapped: dict[Source, Corpus], unclosed: list[Source]) -> Corpus:
    dtype = token_files.token_dtype(recipe.vocab_size)
    # A probe can miss a change in a large token file. Its time of writing does not.
    written = [path.stat().st_mtime_ns for source in mapped for path in source.files]
    key = _hash(CACHE_VERSION, recipe.fingerprint, recipe.vocab_size, written, len(unclosed))

    def build(folder: Path) -> None:
        with closing(_chunks(recipe, mapped, unclosed)) as chunks:  # ends the workers on a fault
            _write(folder, chunks, dtype)
        if recipe.markers:
            _mark(folder, recipe, dtype)

    with cache_entry(key, build) as folder:
        tokens, marks = map_array(folder / "tokens", dtype), map_array(folder / "marks", np.uint8)
        starts = map_array(folder / "starts", "<i8")
    return Corpus(recipe.name, tokens, starts, recipe.vocab_size, marks if len(marks) else None)


def _chunks(
    recipe: Recipe, mapped: dict[Source, Corpus], unclosed: list[Source]
) -> Generator[Chunk, None, None]:
    with progress_bar(recipe.sources, "Tokenizing") as sources:
        for source, progress in sources:
            if source in mapped:
                yield from _copied(mapped[source], source in unclosed)
            else:
                yield from _tokenized(source, recipe, progress)


def _tokenized(source: Source, recipe: Recipe, progress: Progress) -> Iterator[Chunk]:
    assert recipe.tokenizer is not None
    blocks = read_documents(source, recipe.settings.sft_field, progress)
    task = partial(_encoded, source, recipe.tokenizer)
    return map(task, blocks) if recipe.tokenizer.multithreaded else parallel_map(task, blocks)


def _encoded(source: Source, tokenizer: Tokenizer, block: Block) -> Chunk:
    try:
        return encode(block, tokenizer)
    except UserError:
        for text, line in zip(block.texts, block.lines, strict=True):
            try:
                tokenizer.encode(text)
            except UserError as error:
                where = place(source, line) if block.closed else source.path
                raise UserError(f"{where}: {error}") from None
        raise


def _copied(corpus: Corpus, close: bool) -> Iterator[Chunk]:
    for start in range(0, len(corpus.tokens), _COPY_TOKENS):
        tokens = corpus.checked(start, start + _COPY_TOKENS)
        first, last = np.searchsorted(corpus.starts, [start, start + len(tokens)], side="right")
        ends = np.unique(corpus.starts[first:last]) - start
        if close:
            lacking = tokens[ends - 1] != 0
            tokens, ends = np.insert(tokens, ends[lacking], 0), ends + np.cumsum(lacking)
        yield Chunk(tokens, ends)
        release(corpus.tokens)


def _write(folder: Path, chunks: Iterator[Chunk], dtype: np.dtype[np.generic]) -> None:
    """`marks` stays empty if all text is plain."""
    with ExitStack() as stack:
        tokens, starts, marks = (
            stack.enter_context((folder / name).open("wb"))
            for name in ("tokens", "starts", "marks")
        )
        starts.write(bytes(8))
        count = 0
        for chunk in chunks:
            tokens.write(chunk.tokens.astype(dtype).tobytes())
            starts.write((chunk.ends + count).astype("<i8").tobytes())
            if chunk.marks is not None:
                marks.seek(count)
                marks.write(chunk.marks.tobytes())
            count += len(chunk.tokens)
        if marks.tell():
            marks.truncate(count)


def _mark(folder: Path, recipe: Recipe, dtype: np.dtype[np.generic]) -> None:
    assert recipe.markers is not None and recipe.tokenizer is not None
    tokens, starts = map_array(folder / "tokens", dtype), map_array(folder / "starts", "<i8")
    with (folder / "marks").open("r+b") as marks:
        for found in find_answers(tokens, starts, recipe.markers, recipe.tokenizer):
            # Conversations keep the marks that their structure gave them.
            position = marks.tell()
            given = np.frombuffer(marks.read(len(found)).ljust(len(found), b"\0"), np.uint8)
            marks.seek(position)
            marks.write(np.where(given == PLAIN, found, given).tobytes())
