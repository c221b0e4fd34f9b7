"""`rwkv-peft train`, which is also `python train.py`."""

import argparse
from pathlib import Path

from rwkv_peft.cli.parser import add_options
from rwkv_peft.config.files import read_config
from rwkv_peft.config.train import TrainSettings, train_options, train_settings

_EXAMPLE = "The short way:  rwkv-peft train --load_model BASE.pth --data_file chats.jsonl --lora"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-c FILE] --load_model PATH --data_file PATH [--lora] [flags]"
    parser.epilog = _EXAMPLE
    parser.add_argument(
        "-c",
        "--config",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="A YAML or JSON file of flags. Repeatable: later files win, and flags win over all.",
    )
    for title, options in train_options().items():
        add_options(parser, title, options)


def settings_from(args: argparse.Namespace) -> TrainSettings:
    """The configuration files in order, then the flags."""
    flags = {name: value for name, value in vars(args).items() if name != "config"}
    return train_settings(*map(read_config, args.config), flags)


def run(args: argparse.Namespace) -> None:
    settings = settings_from(args)

    from rwkv_peft.training.run import train

    train(settings)
