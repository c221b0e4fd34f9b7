"""Preview training data, or convert it to binidx."""

import argparse
import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from rwkv_peft.cli.parser import add_settings, read_settings
from rwkv_peft.config.data import DataCommandSettings, DataSettings
from rwkv_peft.errors import UserError
from rwkv_peft.paths import user_path
from rwkv_peft.terminal import printable

if TYPE_CHECKING:
    from rwkv_peft.data.opening import Opened

logger = logging.getLogger(__name__)

_DATA_FLAGS = (
    *("data_file", "data_type", "tokenizer", "ctx_len", "dataload", "loss_mask", "mask_id"),
    *("sft_field", "sft_split", "my_sample_len"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, DataCommandSettings)
    add_settings(parser, DataSettings, only=_DATA_FLAGS)


def run(args: argparse.Namespace) -> None:
    from rwkv_peft.data.opening import LEFT_OUT, describe, open_corpus, with_targets
    from rwkv_peft.data.preview import preview

    command, settings = read_settings(args, DataCommandSettings), read_settings(args, DataSettings)
    prefix = _output_prefix(command)
    opened = open_corpus(settings, *_model(command, settings))
    fate = LEFT_OUT if prefix is None else None  # binidx keeps them all
    documents = with_targets(opened.corpus, opened.rows, settings, fate)
    print(printable(describe(opened)))
    if command.preview or prefix is None:
        colour = bool(os.environ.get("FORCE_COLOR")) or sys.stdout.isatty()
        colour = colour and not os.environ.get("NO_COLOR")
        print(*preview(opened, documents, command.samples, colour), sep="\n")
    if prefix is not None:
        _convert(opened, prefix)


def _model(command: DataCommandSettings, settings: DataSettings) -> tuple[int | None, Path | None]:
    """The vocabulary's size and the model's path."""
    from rwkv_peft.data.tokenizers import WORLD_VOCAB_SIZE

    if not command.load_model:
        return command.vocab_size or (None if settings.tokenizer else WORLD_VOCAB_SIZE), None
    from rwkv_peft.checkpoints.read import open_model

    model = open_model(command.load_model)
    if command.vocab_size not in (None, model.shape.vocab_size):
        raise UserError(
            f"--vocab_size is {command.vocab_size}, but the model's is {model.shape.vocab_size}. "
            "Leave the flag out."
        )
    return model.shape.vocab_size, model.path


def _output_prefix(command: DataCommandSettings) -> Path | None:
    from rwkv_peft.data.token_files import binidx_paths

    if command.output is None:
        return None
    prefix = user_path(command.output)
    if prefix.is_dir() or command.output.endswith(("/", os.sep)):
        raise UserError(f"--output {prefix} is a folder. Add a name, as in {prefix / 'train'}.")
    prefix = prefix.with_suffix("") if prefix.suffix in (".bin", ".idx") else prefix
    for path in binidx_paths(prefix):
        if path.exists() and not command.overwrite:
            raise UserError(f"{path} exists. Choose another --output, or add --overwrite.")
    return prefix


def _convert(opened: "Opened", prefix: Path) -> None:
    from rwkv_peft.data.conversion import convert
    from rwkv_peft.data.order import largest_magic_prime

    written = convert(opened, prefix)
    print(printable(f"Wrote {' and '.join(map(str, written))}."))
    tokens, ctx_len = len(opened.stream), opened.recipe.settings.ctx_len
    if prime := largest_magic_prime(tokens, ctx_len):
        print(
            f"For pre-training: --ctx_len {ctx_len} --my_exit_tokens {tokens} --magic_prime {prime}"
        )
    if opened.corpus.is_masked:
        mask = "se" if opened.recipe.settings.loss_mask == "se" else "qa"
        logger.warning(
            "binidx does not store which tokens count. Train on it with --dataload pad "
            "--loss_mask %s, or give --data_file the original files.",
            mask,
        )
