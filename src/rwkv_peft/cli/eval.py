"""Score a model on a data file."""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from rwkv_peft.cli.model_flags import add_model_flags, read_model_flags
from rwkv_peft.cli.parser import add_settings, read_settings
from rwkv_peft.config.data import DataSettings
from rwkv_peft.errors import UserError

if TYPE_CHECKING:
    from rwkv_peft.data.batch import Batch
    from rwkv_peft.data.samples import Evaluation

_DATA_FLAGS = (
    *("data_file", "data_type", "loss_mask", "mask_id"),
    *("sft_field", "sft_split", "my_sample_len"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the scores as one JSON object.")
    add_settings(parser, DataSettings, only=_DATA_FLAGS)
    add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    source, adapter, hardware = read_model_flags(args)
    data = read_settings(args, DataSettings)
    if not data.data_file:
        raise UserError("There is nothing to score. Add --data_file.")

    from rwkv_peft.checkpoints.read import open_model
    from rwkv_peft.data.dataset import open_evaluation
    from rwkv_peft.inference.evaluate import evaluate
    from rwkv_peft.inference.loading import loaded
    from rwkv_peft.inference.pieces import NOT_FINITE

    base = open_model(source.load_model)
    evaluation = open_evaluation(data, base.shape.vocab_size, base.path, adapter.adapter)
    with loaded(base, adapter, hardware) as model:
        scores = evaluate(model, _with_progress(evaluation))
    if not math.isfinite(scores.loss):
        raise UserError(NOT_FINITE)
    if args.json:
        perplexity = min(scores.perplexity, sys.float_info.max)  # JSON has no infinity
        print(json.dumps(asdict(scores) | {"perplexity": perplexity}))
    else:
        print(
            f"loss {scores.loss:.4f}  perplexity {scores.perplexity:.5g}  "
            f"accuracy {scores.accuracy:.2%}  tokens {scores.tokens:,}"
        )


def _with_progress(evaluation: "Evaluation") -> Iterator["Batch"]:
    from rwkv_peft.inference.pieces import PIECE_TOKENS
    from rwkv_peft.progress_bar import tqdm

    # disable=None shows it only in a terminal.
    with tqdm(
        total=evaluation.counted, unit="token", unit_scale=True, delay=1, leave=False, disable=None
    ) as bar:
        for batch in evaluation.batches(PIECE_TOKENS):
            yield batch
            bar.update(batch.counted)
