"""Writes a corpus as binidx."""

from pathlib import Path

from rwkv_peft.checkpoints.atomic import atomic_path
from rwkv_peft.data.opening import Opened
from rwkv_peft.data.token_files import binidx_paths, write_binidx
from rwkv_peft.data.tokenizers import VOCABULARY_FILE, Characters, FileTokenizer
from rwkv_peft.errors import UserError


def convert(opened: Opened, prefix: Path) -> list[Path]:
    """Returns the files written. A vocabulary of characters is one of them."""
    bin_path, idx_path = binidx_paths(prefix)
    inputs = [path for source in opened.recipe.sources for path in source.files]
    for path in (bin_path, idx_path):
        if path.exists() and any(map(path.samefile, inputs)):
            raise UserError(f"--output would replace the input {path}. Choose another prefix.")
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot make {prefix.parent} ({error}). Choose another --output."
        ) from error
    # The index is put in place last: without it, the tokens are not taken for a whole binidx.
    with atomic_path(idx_path) as idx_partial, atomic_path(bin_path) as bin_partial:
        write_binidx(opened.corpus, opened.documents, bin_partial, idx_partial)
    tokenizer = opened.vocabulary.in_use
    if not isinstance(tokenizer, Characters):
        return [bin_path, idx_path]
    vocabulary_path = Path(f"{prefix}.{VOCABULARY_FILE}")
    save_tokenizer(tokenizer, vocabulary_path)
    return [bin_path, idx_path, vocabulary_path]


def save_tokenizer(tokenizer: FileTokenizer, path: Path) -> None:
    with atomic_path(path) as partial:
        partial.write_text(tokenizer.source, encoding="utf-8")
