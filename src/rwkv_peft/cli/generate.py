"""Continue a prompt."""

import argparse
import sys
from contextlib import closing, nullcontext
from pathlib import Path

from rwkv_peft.cli.model_flags import add_model_flags, read_model_flags, read_sampling
from rwkv_peft.cli.parser import add_settings, read_settings
from rwkv_peft.config.inference import PromptSettings, SamplingSettings, with_line_breaks
from rwkv_peft.errors import UserError
from rwkv_peft.terminal import printable

_MAX_PROMPT_BYTES = 64 * 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, PromptSettings)
    add_settings(parser, SamplingSettings)
    add_model_flags(parser, "cuda_graph")


def run(args: argparse.Namespace) -> None:
    source, adapter, hardware = read_model_flags(args)
    sampling, given = read_sampling(args), read_settings(args, PromptSettings)
    prompt = _read(given.prompt_file) if given.prompt is None else with_line_breaks(given.prompt)

    from rwkv_peft.checkpoints.read import open_model
    from rwkv_peft.data.tokenizers import load_tokenizer
    from rwkv_peft.inference.generate import generate
    from rwkv_peft.inference.loading import loaded, only_decoding

    base = open_model(source.load_model)
    tokenizer = load_tokenizer(source.tokenizer, base.shape.vocab_size, base.path, adapter.adapter)
    tokenizer.encode(prompt)  # refuses a prompt before the weights load
    with (
        loaded(base, adapter, hardware) as model,
        only_decoding(model),
        closing(generate(model, tokenizer, prompt, sampling, hardware.cuda_graph)) as pieces,
    ):
        for piece in pieces:
            print(printable(piece), end="", flush=True)
    print()


def _read(name: str) -> str:
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as file:
            content = file.read(_MAX_PROMPT_BYTES + 1)
        if len(content) > _MAX_PROMPT_BYTES:
            raise UserError(f"--prompt_file {name} is over 64 MiB. Give a shorter prompt.")
        return content.decode("utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror}. Check --prompt_file.") from None
    except UnicodeDecodeError:
        raise UserError(f"--prompt_file {name} is not UTF-8. Save it as UTF-8.") from None
