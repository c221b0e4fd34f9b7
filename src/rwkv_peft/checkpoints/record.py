"""The record beside a saved adapter (rwkv-N.json): what its tensors alone do not say."""

import hashlib
import json
import math
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from rwkv_peft.checkpoints.atomic import atomic_path
from rwkv_peft.config.method import ADAPTER_METHODS, QUANT_CHOICES
from rwkv_peft.errors import UserError

FORMAT_VERSION = 1

_METHODS = (*ADAPTER_METHODS, "meft", "state", "lisa", "full")
_MAX_RECORD_BYTES = 2**20
_TOKENIZERS = re.compile(r"world|bytes|tokenizer-[0-9a-f]+\.json")
_STAMP = re.compile(r"run-[0-9a-f]{12}")


@dataclass(frozen=True)
class AdapterRecord:
    """`lora_alpha` is LoRA's alone, and `start_fingerprint` is that of PiSSA's starting point.

    `tokenizer` is a name, or a file beside the record; None if the vocabulary's size tells it.
    """

    method: str
    base_model: str
    base_fingerprint: str
    quant: str = "none"
    state_tune: bool = False
    lora_r: int | None = None
    lora_alpha: float | None = None
    start_fingerprint: str | None = None
    meft_topk: int | None = None
    meft_experts: int | None = None
    tokenizer: str | None = None

    @property
    def stamp(self) -> str:
        """Names the folder inside the checkpoint's archive, which ties the two files together."""
        return "run-" + hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()[:12]

    def write(self, checkpoint: Path) -> None:
        values = {"format_version": FORMAT_VERSION, **asdict(self), "stamp": self.stamp}
        text = json.dumps(values, indent=2)
        with atomic_path(record_path(checkpoint)) as partial:
            partial.write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, checkpoint: Path) -> "AdapterRecord | None":
        """The record beside `checkpoint`, or None if there is none."""
        path = record_path(checkpoint)
        if not path.is_file():
            return None
        values = _read_json(path)
        if values["format_version"] != FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {values['format_version']!r}, and this release reads "
                f"{FORMAT_VERSION}. Upgrade rwkv-peft."
            )
        for field in fields(cls):
            if field.name not in values or not _is_valid(field.name, values):
                raise _not_a_record(path, f"its {field.name} is missing or wrong")
        # An adapter that its user has edited and saved again has no stamp.
        root = archive_root(checkpoint)
        if _STAMP.fullmatch(root) and root != values.get("stamp"):
            raise UserError(
                f"{path} does not describe {checkpoint}: it is from a run with other settings. "
                "Put the record that was saved with the adapter beside it."
            )
        return cls(**{field.name: values[field.name] for field in fields(cls)})

    @classmethod
    def find(cls, checkpoint: Path) -> "AdapterRecord | None":
        """Like `read`, but None too if what lies beside `checkpoint` is not its record."""
        try:
            return cls.read(checkpoint)
        except UserError:
            return None


def record_path(checkpoint: Path) -> Path:
    return checkpoint.with_suffix(".json")


def archive_root(checkpoint: Path) -> str:
    """The name of the folder inside a .pth; empty for any other file."""
    with suppress(OSError, zipfile.BadZipFile, IndexError), zipfile.ZipFile(checkpoint) as archive:
        return archive.namelist()[0].partition("/")[0]
    return ""


def _read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_RECORD_BYTES:
            raise _not_a_record(path, "it is over 1 MiB")
        values = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise _not_a_record(path, str(error)) from None
    if not isinstance(values, dict) or type(values.get("format_version")) is not int:
        raise _not_a_record(path, "it has no number as its format_version")
    return values


def _is_valid(name: str, values: Mapping[str, Any]) -> bool:
    value = values[name]
    match name:
        case "method":
            return value in _METHODS
        case "quant":
            return value in QUANT_CHOICES
        case "state_tune":
            return isinstance(value, bool)
        case "tokenizer":
            return value is None or (isinstance(value, str) and bool(_TOKENIZERS.fullmatch(value)))
        case "lora_r":
            return value is None or type(value) is int
        case "lora_alpha" if values["method"] == "lora" and values.get("lora_r"):
            return type(value) in (int, float) and 0 < value < math.inf
        case "start_fingerprint" if values["method"] == "pissa" and values.get("lora_r"):
            return isinstance(value, str)
        case "meft_topk" | "meft_experts" if values["method"] == "meft":
            return type(value) is int and value >= 0
        case "lora_alpha" | "start_fingerprint" | "meft_topk" | "meft_experts":
            return value is None
        case _:
            return isinstance(value, str)


def _not_a_record(path: Path, cause: str) -> UserError:
    return UserError(
        f"{path} is not a usable adapter record: {cause}. Restore it, or move it away and give "
        "the adapter's --type, --lora_alpha and --quant yourself."
    )
