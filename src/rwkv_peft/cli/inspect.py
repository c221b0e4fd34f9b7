"""Describe a file."""

import argparse
import json

from rwkv_peft.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        metavar="FILE",
        help="A model, Hugging Face folder, adapter or state; or a binidx file or prefix.",
    )
    parser.add_argument("--json", action="store_true", help="Print the facts as one JSON object.")


def run(args: argparse.Namespace) -> None:
    from rwkv_peft.inference.inspection import inspect_file

    facts = inspect_file(args.file)
    if args.json:
        print(json.dumps(facts))
        return
    width = max(map(len, facts))
    for name, value in facts.items():
        print(f"{name:<{width}}  {printable(_shown(value))}")


def _shown(value: str | float | None) -> str:
    match value:
        case None:
            return "unknown (the file has no record)"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}" if value >= 10**5 else str(value)
        case float():
            return f"{value:g}"
    return value
