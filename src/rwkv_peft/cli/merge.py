"""`rwkv-peft merge`, and the original's three scripts, which differ only in their arguments."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from rwkv_peft.cli.main import run_script
from rwkv_peft.cli.parser import add_settings, read_settings
from rwkv_peft.config.method import AdapterSettings, MergeSettings
from rwkv_peft.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, MergeSettings)
    add_settings(parser, AdapterSettings)


def run(args: argparse.Namespace, only: str | None = None) -> None:
    settings, adapter = read_settings(args, MergeSettings), read_settings(args, AdapterSettings)
    if getattr(args, "use_gpu", False):
        settings = replace(settings, device="cuda")

    from rwkv_peft.methods.merging import merge

    merge(settings, adapter, only=only)


def merge_lora(argv: Sequence[str] | None = None) -> int:
    """merge_lora.py [--use-gpu] [ALPHA] BASE ADAPTER OUTPUT"""

    def add(parser: argparse.ArgumentParser) -> None:
        parser.description = "Fold a LoRA adapter into its base model."
        parser.add_argument("alpha", metavar="ALPHA", nargs="?", type=float, help=_ALPHA_HELP)
        _add_script_arguments(parser, "base_model", "adapter", "output")

    def run_lora(args: argparse.Namespace) -> None:
        if args.alpha is not None:
            args.lora_alpha = args.alpha
        elif args.base_model.replace(".", "", 1).isdigit():
            raise UserError("A path is missing. Give ALPHA BASE ADAPTER OUTPUT.")
        run(args, None if "type" in args else "lora")

    return run_script(add, run_lora, argv)


def merge_pissa(argv: Sequence[str] | None = None) -> int:
    """merge_pissa.py [--use-gpu] BASE START ADAPTER OUTPUT"""

    def add(parser: argparse.ArgumentParser) -> None:
        parser.description = "Fold a PiSSA adapter into its base model."
        _add_script_arguments(parser, "base_model", "lora_init", "adapter", "output")

    return run_script(add, lambda args: run(args, "pissa"), argv)


def merge_state(argv: Sequence[str] | None = None) -> int:
    """merge_state.py --base_model BASE --state_checkpoint STATE --output OUTPUT"""

    def add(parser: argparse.ArgumentParser) -> None:
        parser.description = "Put a tuned state into its base model."
        add_settings(parser, MergeSettings)
        add_settings(parser, AdapterSettings, only=("adapter", "quant"))

    return run_script(add, lambda args: run(args, "state"), argv)


_ALPHA_HELP = "The alpha that it was trained with. Its record, rwkv-N.json, makes this optional."
_POSITIONALS = {
    "base_model": ("BASE", "The model that the adapter was trained on."),
    "lora_init": ("START", "The run's init_lora.pth."),
    "adapter": ("ADAPTER", "The run's rwkv-N.pth."),
    "output": ("OUTPUT", "The merged model to write."),
}


def _add_script_arguments(parser: argparse.ArgumentParser, *positionals: str) -> None:
    for name in positionals:
        parser.add_argument(name, metavar=_POSITIONALS[name][0], help=_POSITIONALS[name][1])
    parser.add_argument("--use-gpu", action="store_true", help="Compute on the GPU.")
    add_settings(parser, MergeSettings, only=("dtype",))
    add_settings(parser, AdapterSettings, only=("type", "quant"))
