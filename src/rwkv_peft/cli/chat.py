"""Talk to a model in the terminal."""

import argparse
import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from rwkv_peft.cli.model_flags import add_model_flags, read_model_flags, read_sampling
from rwkv_peft.cli.parser import add_settings, read_settings
from rwkv_peft.config.inference import ChatSettings, SamplingSettings, with_line_breaks
from rwkv_peft.errors import UserError
from rwkv_peft.terminal import printable

if TYPE_CHECKING:
    from rwkv_peft.inference.chat import Conversation

logger = logging.getLogger(__name__)

_HELP = (
    "/retry asks again, /reset starts over, /quit or Ctrl-D leaves, and Ctrl-C cuts an answer "
    "short. End a line with \\ to go on in the next."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _HELP
    add_settings(parser, ChatSettings)
    add_settings(parser, SamplingSettings)
    add_model_flags(parser, "cuda_graph")


def run(args: argparse.Namespace) -> None:
    source, adapter, hardware = read_model_flags(args)
    sampling = read_sampling(args)
    system = with_line_breaks(read_settings(args, ChatSettings).system)

    from rwkv_peft.checkpoints.read import open_model
    from rwkv_peft.data.tokenizers import load_tokenizer
    from rwkv_peft.inference.chat import Conversation
    from rwkv_peft.inference.decoder import decoding
    from rwkv_peft.inference.loading import loaded, only_decoding

    base = open_model(source.load_model)
    tokenizer = load_tokenizer(source.tokenizer, base.shape.vocab_size, base.path, adapter.adapter)
    tokenizer.encode(system)  # refuses it before the weights load
    with (
        loaded(base, adapter, hardware) as model,
        only_decoding(model),
        decoding(model, sampling, hardware.cuda_graph) as decoder,
    ):
        _talk(Conversation(decoder, tokenizer, system), sys.stdin.isatty())


def _talk(conversation: "Conversation", interactive: bool) -> None:
    if interactive:
        with suppress(ImportError):  # gives input() editing and history; Windows has its own
            importlib.import_module("readline")
        logger.info("%s", _HELP)
    for message in _messages(interactive):
        match message:
            case "/quit" | "/exit":
                return
            case "/help":
                logger.info("%s", _HELP)
            case "/reset":
                conversation.reset()
                logger.info("The conversation starts over.")
            case "/retry":
                if question := conversation.take_back():
                    _answer(conversation, question, interactive)
                else:
                    logger.info("There is no answer to retry yet.")
            case _:
                _answer(conversation, message, interactive)


def _messages(interactive: bool) -> Iterator[str]:
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else "User: ") if interactive else "").rstrip("\r")
        except EOFError:
            break
        except UnicodeDecodeError:
            raise UserError("The input is not UTF-8. Set the terminal or file to UTF-8.") from None
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            message, lines = "\n".join(lines).strip(), []
            if message:
                yield message
    if interactive:
        print()
    if unfinished := "\n".join(lines).strip():
        yield unfinished


def _answer(conversation: "Conversation", message: str, interactive: bool) -> None:
    """In a terminal, Ctrl-C or a message that cannot be encoded ends only this answer."""
    if interactive:
        print("\nAssistant: ", end="", flush=True)
    try:
        for piece in conversation.reply(message):
            print(printable(piece), end="", flush=True)
    except (KeyboardInterrupt, UserError) as error:
        if not interactive:
            raise
        print("\n")
        if isinstance(error, UserError):
            logger.error("%s", error)
        return
    print("\n", flush=True)
    if conversation.was_cut_short:
        logger.info("The answer stopped at --max_tokens.")
