"""The `rwkv-peft` command: finds the subcommand, shows its messages, and sets the exit status."""

import argparse
import importlib
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rwkv_peft.cli.parser import Parser
from rwkv_peft.config.options import suggestion
from rwkv_peft.errors import UserError
from rwkv_peft.terminal import printable

# Each is a module of this package with `add_arguments(parser)` and `run(args)`.
SUBCOMMANDS = {
    "train": "Fine-tune a model, or train one from scratch",
    "chat": "Talk to a model, with or without an adapter",
    "generate": "Continue a prompt",
    "eval": "Measure loss, perplexity and accuracy on a data file",
    "merge": "Fold an adapter or a state into its base model",
    "export": "Write a model for llama.cpp, Hugging Face or Ai00",
    "data": "Check, preview or convert training data",
    "inspect": "Describe a model, adapter, state or binidx file",
    "plot": "Draw the loss curves of one or more runs",
    "doctor": "Check the card, the libraries and the backends",
}

AddArguments = Callable[[argparse.ArgumentParser], None]
Run = Callable[[argparse.Namespace], None]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    return _exit_status(lambda: _dispatch(words))


def run_script(add_arguments: AddArguments, run: Run, argv: Sequence[str] | None = None) -> int:
    """Run a script such as merge_lora.py with a subcommand's messages and exit statuses."""
    words = list(sys.argv[1:] if argv is None else argv)

    def script() -> None:
        parser = Parser()
        add_arguments(parser)
        run(parser.parse_args(words))

    return _exit_status(script)


def subcommand_parser(name: str) -> tuple[Parser, Run]:
    """A subcommand's parser, and the function that takes its result."""
    module = importlib.import_module(f"rwkv_peft.cli.{name}")
    parser = Parser(prog=f"rwkv-peft {name}", description=f"{SUBCOMMANDS[name]}.")
    module.add_arguments(parser)
    return parser, module.run


def _dispatch(words: list[str]) -> None:
    if not words or words[0] in ("-h", "--help", "help"):
        print(_overview())
    elif words[0] == "--version":
        from importlib.metadata import version

        print(f"rwkv-peft {version('rwkv-peft')}")
    elif words[0] in SUBCOMMANDS:
        parser, run = subcommand_parser(words[0])
        run(parser.parse_args(words[1:]))
    else:
        raise UserError(
            f"{words[0]!r} is not a command{suggestion(words[0], SUBCOMMANDS)} "
            f"The commands are {', '.join(SUBCOMMANDS)}."
        )


def _overview() -> str:
    rows = "\n".join(f"  {name:<10}{summary}" for name, summary in SUBCOMMANDS.items())
    return (
        "usage: rwkv-peft COMMAND [flags]\n\n"
        f"Fine-tune RWKV-4, 5, 6 and 7 language models.\n\n{rows}\n\n"
        "To begin: rwkv-peft train --load_model BASE.pth --data_file chats.jsonl --lora\n"
        "`rwkv-peft COMMAND --help` explains a command's flags."
    )


def _exit_status(action: Callable[[], None]) -> int:
    with _messages() as log:
        try:
            action()
            sys.stdout.flush()
        except UserError as error:
            log.error("%s", error)
            return 2
        except (MemoryError, RuntimeError) as error:
            # torch has no class of its own for this on the CPU.
            if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):
                raise
            log.error("The host's memory ran out. Lower --ctx_len or --micro_bsz, or free some.")
            return 2
        except KeyboardInterrupt:
            log.info("Interrupted.")
            return 130
        except BrokenPipeError:
            # The reader, such as `head`, has had enough. Python would flush stdout again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except PermissionError as error:
            log.error(
                "%s: %s. Check its permissions and its folder's.", error.filename, error.strerror
            )
            return 2
        except OSError as error:
            if error.errno is None:
                raise
            log.error("%s", f"{error.filename}: {error.strerror}" if error.filename else error)
            return 1
    return 0


class _Messages(logging.Handler):
    """Plain lines on standard error, which leaves standard output to results."""

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        line = label + printable(record.getMessage())
        # Where a progress bar may be showing, the line goes above it.
        write = sys.modules["tqdm"].tqdm.write if "tqdm" in sys.modules else print
        write(line, file=sys.stderr)


@contextmanager
def _messages() -> Iterator[logging.Logger]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("rwkv_peft")
    # Launchers start the same command once per card; the first process speaks for all.
    first_process = os.environ.get("LOCAL_RANK", "0") == "0"
    handler = _Messages(logging.INFO if first_process else logging.ERROR)
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield log
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
