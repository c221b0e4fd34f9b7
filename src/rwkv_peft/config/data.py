"""Which data a command reads, which of its tokens count, and how it is cut into samples."""

import json
import re
from dataclasses import dataclass

from rwkv_peft.config.setting import setting
from rwkv_peft.errors import UserError

DATA_TYPES = ("binidx", "jsonl", "sft", "utf-8", "utf-16le", "numpy", "uint16", "dummy")
TOKENIZER_HELP = (
    "world, neox, bytes, chars (from scratch), or a tokenizer.json or vocab.json. "
    "Default: from the model's vocabulary."
)
_SPLIT = re.compile(r"(\w+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")


@dataclass(frozen=True)
class Split:
    """`--sft_split`: a name such as train, and a slice in records or percent ("" if open)."""

    name: str
    start: str
    stop: str

    def select(self, count: int) -> range:
        """The positions kept among `count` records."""

        def position(bound: str) -> int | None:
            if bound.endswith("%"):
                return round(count * int(bound[:-1]) / 100)
            return int(bound) if bound else None

        return range(count)[position(self.start) : position(self.stop)]


@dataclass(frozen=True)
class DataSettings:
    """Data"""

    data_file: tuple[str, ...] = setting(
        (), "Files or folders: JSONL, JSON, CSV, Parquet, text, .npy, or binidx."
    )
    data_type: str | None = setting(
        None, "How to read --data_file. Default: from each file.", choices=DATA_TYPES
    )
    tokenizer: str | None = setting(None, TOKENIZER_HELP)
    ctx_len: int = setting(1024, "Most tokens in one sample.", minimum=1)
    dataload: str | None = setting(
        None,
        "get: windows of the token stream. pad: one document a row. only: the same at its own "
        "length. Default: pad for records, get for binidx and running text.",
        choices=("get", "pad", "only"),
    )
    truncate_documents: bool = setting(
        False, "Cut documents short at --ctx_len, instead of continuing them in further rows."
    )
    loss_mask: str | None = setting(
        None,
        "Which tokens count. none, pad: all but padding. qa: the assistant's turns, in plain text "
        "too. se: between the markers of --mask_id. Default: the assistant's turns of "
        "conversations, and all of plain text.",
        choices=("none", "pad", "qa", "se"),
    )
    mask_id: str | None = setting(
        None, 'For --loss_mask se, as JSON: {"mask1": "starts counting", "mask0": "stops"}.'
    )
    sft_field: tuple[str, ...] = setting(
        (), "The prompt column and the answer column; or one column of text or messages."
    )
    sft_split: str | None = setting(
        None, "Which part to read: train, train[:1000] or train[10%:]. Default: all of train."
    )
    data_shuffle: bool = setting(True, "Shuffle the samples anew in each pass.")
    my_sample_len: int | None = setting(None, "Tokens in a row of --data_type uint16.", minimum=0)
    pack: bool = setting(True, "Run a batch's documents back to back instead of padding them.")
    validation_data_file: tuple[str, ...] = setting((), "Held-out data, read like --data_file.")
    val_split: float = setting(
        0.0, "Fraction of --data_file to hold out for validation.", minimum=0, maximum=1
    )
    magic_prime: int | None = setting(
        None, "The prime that orders staged pre-training. Default: computed.", minimum=0
    )

    def __post_init__(self) -> None:
        if self.val_split and self.validation_data_file:
            raise UserError("--val_split and --validation_data_file are both given. Drop one.")
        if not 0 <= self.val_split < 1:
            raise UserError(
                f"--val_split {self.val_split:g} leaves nothing to train on. "
                "Give a fraction below 1, such as 0.05."
            )
        if len(self.sft_field) > 2:
            raise UserError(
                f"--sft_field has {len(self.sft_field)} names. Give the prompt column and the "
                "answer column, with quotes around a name that has spaces."
            )
        if len(self.sft_field) == 1 and re.fullmatch(r"\w+,\w+", self.sft_field[0]):
            spaced = self.sft_field[0].replace(",", " ")
            raise UserError(f"--sft_field takes its names without a comma. Write {spaced}.")
        if self.data_type == "uint16" and (self.my_sample_len or 0) < 2:
            raise UserError(
                "--data_type uint16 has no row length. Add --my_sample_len N, with N at least 2."
            )
        if self.loss_mask == "se":
            self.markers()
        self.split()

    def markers(self) -> tuple[str, str]:
        """The texts that turn counting on and off under `--loss_mask se`."""
        try:
            given = json.loads(self.mask_id or "")
            on, off = given["mask1"], given["mask0"]
        except (ValueError, KeyError, TypeError):
            on = off = None
        if not (isinstance(on, str) and isinstance(off, str) and on and off and on != off):
            raise UserError(
                "--loss_mask se needs two different markers. Give them as JSON: "
                """--mask_id '{"mask1": "Assistant:", "mask0": "User:"}'."""
            )
        return on, off

    def split(self) -> Split:
        match = _SPLIT.fullmatch((self.sft_split or "train").replace(" ", ""))
        if not match:
            raise UserError(
                f"--sft_split {self.sft_split!r} is not a split. "
                "Write train, train[:1000] or train[10%:]."
            )
        return Split(*match.groups(""))


@dataclass(frozen=True)
class DataCommandSettings:
    """Preview and conversion"""

    preview: bool = setting(
        False, "Show samples and lengths. This is what the command does without --output."
    )
    samples: int = setting(3, "How many documents the preview shows.", minimum=0)
    output: str | None = setting(None, "Write OUTPUT.bin and OUTPUT.idx.")
    overwrite: bool = setting(False, "Replace those files if they exist.")
    load_model: str | None = setting(None, "A model whose vocabulary chooses the tokenizer.")
    vocab_size: int | None = setting(
        None, "The vocabulary, when no model is given. Default: the tokenizer's.", minimum=1
    )
