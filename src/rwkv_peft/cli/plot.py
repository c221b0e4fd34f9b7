"""`rwkv-peft plot`: compare the loss curves of runs."""

import argparse
from pathlib import Path

from rwkv_peft.errors import UserError
from rwkv_peft.paths import METRICS, user_path
from rwkv_peft.terminal import printable

_FORMATS = (".png", ".svg", ".pdf")
_MAX_METRICS_BYTES = 2**31


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help=f"A run's folder, or its {METRICS}.")
    parser.add_argument(
        "--output",
        default="loss.png",
        metavar="PATH",
        help=f"The picture to write: {', '.join(_FORMATS)}. Default: loss.png.",
    )


def run(args: argparse.Namespace) -> None:
    output = user_path(args.output)
    if output.suffix.lower() not in _FORMATS:
        raise UserError(f"--output {output} names no picture. End it in {' or '.join(_FORMATS)}.")
    files = {name: _metrics_file(user_path(name)) for name in args.runs}

    from rwkv_peft.training.plot import Curves, draw

    runs = {name: Curves.read(path) for name, path in files.items()}
    for name, curves in runs.items():
        if not len(curves.training) and not len(curves.validation):
            raise UserError(f"{files[name]} holds no loss yet. Wait for the run's first step.")
    draw(runs, output)
    print(printable(f"Wrote {output}"))


def _metrics_file(place: Path) -> Path:
    path = place / METRICS if place.is_dir() else place
    if not path.is_file():
        raise UserError(f"{path} does not exist. Name the --proj_dir of a run that has trained.")
    if path.stat().st_size > _MAX_METRICS_BYTES:
        raise UserError(f"{path} is over 2 GiB, the limit for a plot. Pass a part of its lines.")
    return path
