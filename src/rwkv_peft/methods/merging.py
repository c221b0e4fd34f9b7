"""The one merge: a base and what training changed, folded together a few rows at a time."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rwkv_peft.checkpoints.read import ModelFile, open_model
from rwkv_peft.checkpoints.record import AdapterRecord, archive_root, record_path
from rwkv_peft.checkpoints.write import ROOT, write_tensors
from rwkv_peft.config.export import FORMAT_BY_SUFFIX
from rwkv_peft.config.method import AdapterSettings, MergeSettings
from rwkv_peft.errors import UserError
from rwkv_peft.methods.adapters import Factors
from rwkv_peft.methods.meft import check_mergeable, widened
from rwkv_peft.methods.parts import holds_states, linear_of, part_of
from rwkv_peft.methods.pissa import residual
from rwkv_peft.methods.saved import NAMES, SavedAdapter, open_adapter
from rwkv_peft.ops.device import DTYPES
from rwkv_peft.ops.quantized import WeightFormat, row_slices
from rwkv_peft.paths import user_path

_log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_RUN_FILES = re.compile(r"(rwkv-([0-9]+|init|final|last-good)|init_(lora|pissa))\.pth")

_MERGED_ROOT = "rwkv-peft-merge"

TOLERATED_LOSS = 0.1
# Rounding is judged on every 64th row of a large tensor.
_SAMPLE_STRIDE, _SAMPLE_VALUES = 64, 2**14


class DoesNotFit(UserError):
    """A value is beyond fp16's range."""


class MergedWeights(Mapping[str, Tensor]):
    """The tuned model's tensors in the base's order, each made when it is asked for.

    A changed tensor comes in fp32, and the others as the base stores them.
    """

    def __init__(
        self, base: Mapping[str, Tensor], saved: SavedAdapter, device: torch.device = _CPU
    ) -> None:
        if saved.meft:
            check_mergeable(saved.meft)
        self._base, self._saved, self._device = base, saved, device
        self._adapted = set(saved.linears)
        states = (name for name in saved.tensors if part_of(name) == "state")
        self._names = dict.fromkeys([*base, *states])

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Tensor:
        if self._changes(name) or (self._saved.meft and part_of(name) == "ffn"):
            return self.cast(name, torch.float32)
        return self._base[name]

    def cast(self, name: str, dtype: torch.dtype) -> Tensor:
        """The merged tensor on the host, rounded once."""
        merged = self._folded(name, dtype)
        if self._saved.meft is None:
            return merged
        return widened(name, merged, self._saved.meft, self._saved.tensors)

    def _folded(self, name: str, dtype: torch.dtype) -> Tensor:
        source = self._source(name)
        if not self._changes(name) and source.dtype == dtype:
            return source
        merged = _empty(source.shape, dtype)
        update = self._update(name)
        for rows in row_slices(source.shape, self._device):
            values = self._rows(name, rows)
            if update:
                values.addmm_(update[0][rows], update[1])
            if dtype == torch.float16 and overflows_fp16(values):
                raise DoesNotFit(f"{name} has values too large for fp16. Use fp32.")
            merged[rows] = values
        return merged

    def stored_dtype(self, name: str) -> torch.dtype:
        """The base's dtype for this tensor; for a new one, that of the base's embedding."""
        return self._base[name if name in self._base else "emb.weight"].dtype

    def rounding_loss(self, dtype: torch.dtype | None) -> float:
        """The size of the error of rounding to `dtype`, or as stored, over that of the update."""
        update = error = 0.0
        for name in filter(self._changes, self._names):
            stride = min(_SAMPLE_STRIDE, max(1, self._source(name).numel() // _SAMPLE_VALUES))
            values, change = self._sample(name, slice(None, None, stride))
            rounded = values.to(dtype or self.stored_dtype(name)).float()
            update += stride * float(change.norm()) ** 2
            error += stride * float((rounded - values).norm()) ** 2
        return math.sqrt(error / update) if update else 0.0

    def _changes(self, name: str) -> bool:
        linear = linear_of(name)
        quantized = linear is not None and self._saved.quant != "none"
        return name in self._saved.tensors or linear in self._adapted or quantized

    def _source(self, name: str) -> Tensor:
        return (self._saved.tensors if name in self._saved.tensors else self._base)[name]

    def _update(self, name: str) -> Factors | None:
        linear = linear_of(name)
        if linear is None or linear not in self._adapted:
            return None
        up, down = self._saved.update(linear, self._base[name].shape[1])
        return up.to(self._device), down.to(self._device)

    def _rows(self, name: str, rows: slice) -> Tensor:
        """A new fp32 copy of these rows, without the adapter's update."""
        values = self._source(name)[rows].detach().to(self._device, torch.float32, copy=True)
        linear = linear_of(name)
        if linear is None or self._saved.quant == "none":
            return values
        if self._saved.start is None or linear not in self._adapted:
            return _round_trip(values, self._saved.quant)
        up, down = self._saved.start.factors(linear)
        up, down = up[rows].to(self._device), down.to(self._device)
        return _round_trip(residual(values, up, down), self._saved.quant).addmm_(up, down)

    def _sample(self, name: str, rows: slice) -> tuple[Tensor, Tensor]:
        """These merged rows, and how much of them is training's doing."""
        values = self._rows(name, rows)
        if update := self._update(name):
            change = update[0][rows] @ update[1]
            return values + change, change
        if name not in self._saved.tensors:
            return values, torch.zeros_like(values)
        if name not in self._base:
            return values, values
        return values, values - self._base[name][rows].to(values)


def write_merged(
    path: Path,
    weights: MergedWeights,
    dtype: torch.dtype | None = None,
    *,
    durable: bool = True,
    root: str = ROOT,
) -> str | None:
    """Write in `dtype`, or else as the base is stored, widened if that would lose the update.

    Returns what to tell the user about the dtype, if anything.
    """

    def write(at_least: torch.dtype | None) -> None:
        dtypes = {name: dtype or _widened(weights.stored_dtype(name), at_least) for name in weights}
        tensors = ((name, weights.cast(name, dtypes[name])) for name in weights)
        with _sparing_a_core():
            write_tensors(path, tensors, durable=durable, root=root)

    lost = weights.rounding_loss(dtype)
    if dtype is not None:
        write(None)
        return f"This dtype loses {lost:.0%} of the update." if lost > TOLERATED_LOSS else None
    reason = f"rounding to the base's dtype would lose {lost:.0%} of the update"
    try:
        if lost <= TOLERATED_LOSS:
            write(None)
            return None
        if weights.rounding_loss(torch.float16) <= TOLERATED_LOSS:
            write(torch.float16)
            return f"It is in fp16: {reason}."
        reason += ", and fp16 is too coarse as well"
    except DoesNotFit:
        reason = "16 bits cannot hold both its largest values and the update"
    write(torch.float32)
    return f"It is in fp32: {reason}."


def merge(settings: MergeSettings, adapter: AdapterSettings, *, only: str | None = None) -> None:
    """The whole merge command. `only` is the one method that a script of the original is for."""
    if not adapter.adapter:
        raise UserError("There is nothing to merge. Give the adapter or state with --adapter.")
    device = _device(settings.device)
    base = open_model(settings.base_model)
    saved = open_adapter(adapter, base)
    if only not in (None, saved.method):
        raise UserError(
            f"{adapter.adapter} is from {NAMES[saved.method]}, and this script merges "
            f"{NAMES[only or '']}. Use `rwkv-peft merge`, which merges every method."
        )
    output = user_path(settings.output)
    source = user_path(adapter.adapter)
    start = saved.start.path if saved.start else None
    check_output(output, [base.path, source, record_path(source), start])
    _check_merge_output(output, base)
    note = write_merged(
        output,
        MergedWeights(base.tensors, saved, device),
        DTYPES.get(settings.dtype),
        durable=False,
        root=_MERGED_ROOT,
    )
    into = "the base" if saved.quant == "none" else f"the base as {saved.quant} gives it"
    _log.info("Wrote %s: %s merged into %s.", output, NAMES[saved.method], into)
    if note:
        _log.info("%s", note)
    if saved.record and (name := saved.record.tokenizer):
        given = source.with_name(name) if name.endswith(".json") else name
        _log.info("It does not carry its tokenizer, so use it with --tokenizer %s.", given)
    if holds_states(saved.tensors) and base.shape.major == 7:
        _log.warning(
            "rwkv-peft uses the state inside an RWKV-7 model, but the rwkv package and other "
            "runtimes ignore it. There, pass each blocks.N.att.time_state as stored, as the "
            "initial state[3 * N + 1], or load the state file itself, as RWKV-Runner does."
        )


@contextmanager
def _sparing_a_core() -> Iterator[None]:
    """The writer's thread needs one. torch's threads spin while they wait for one that has none."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads - 1))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _empty(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """numpy asks for huge pages, and torch does not: its page faults cost more than the merge."""
    memory = np.empty(shape.numel() * dtype.itemsize, np.uint8)
    return torch.from_numpy(memory).view(dtype).view(shape)


def _widened(stored: torch.dtype, at_least: torch.dtype | None) -> torch.dtype:
    return stored if at_least is None or stored.itemsize > at_least.itemsize else at_least


def overflows_fp16(values: Tensor) -> bool:
    smallest, largest = values.aminmax()
    return max(-float(smallest), float(largest)) > torch.finfo(torch.float16).max


def _round_trip(values: Tensor, quant: str) -> Tensor:
    weight_format = WeightFormat(quant)
    return weight_format.dequantize(*weight_format.quantize(values), values.shape, torch.float32)


def _device(name: str) -> torch.device:
    if name == "cpu":
        return _CPU
    cards = ["cuda", "gpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in cards or not torch.cuda.is_available():
        raise UserError(
            f"There is no device {name} here. Drop --device or --use-gpu: merging on the CPU "
            "gives the same model."
        )
    return torch.device("cuda" if name == "gpu" else name)


def check_output(output: Path, inputs: list[Path | None]) -> None:
    if not output.parent.is_dir():
        raise UserError(f"The folder {output.parent} does not exist. Create it, or fix the path.")
    if not output.exists():
        return
    for path in filter(None, inputs):
        files = path.iterdir() if path.is_dir() else [path]
        if any(file.exists() and output.samefile(file) for file in files):
            raise UserError(f"The output would replace the input {path}. Choose another name.")
    if _RUN_FILES.fullmatch(output.name):
        raise UserError(
            f"The output would replace {output}, a run's checkpoint. Choose another name."
        )


def _check_merge_output(output: Path, base: ModelFile) -> None:
    """The original's commands have no --overwrite, so a merge may replace an earlier one."""
    if output.suffix.lower() in FORMAT_BY_SUFFIX:
        raise UserError(
            f"Merging writes a .pth or .safetensors file. For {output.name}, use "
            "`rwkv-peft export` with the same flags."
        )
    if not output.is_file() or not output.stat().st_size:
        return
    with suppress(UserError):
        if _is_merge_of(open_model(output), base) and not AdapterRecord.find(output):
            return
    raise UserError(
        f"{output} exists, and is not an earlier merge of this model. Choose another name, or "
        "delete that file."
    )


def _is_merge_of(found: ModelFile, base: ModelFile) -> bool:
    """Another program's merge is known by the embedding or head that it still shares."""
    shape = base.shape
    # MEFT widens the channel mix, and a merge may add states.
    if replace(found.shape, dim_ffn=shape.dim_ffn, has_time_state=shape.has_time_state) != shape:
        return False
    rows = ((found.tensors[n][:8], base.tensors[n][:8]) for n in ("emb.weight", "head.weight"))
    shares = any(torch.allclose(a.float(), b.float(), 2**-7, 1e-7) for a, b in rows)
    return shares or archive_root(found.path) == _MERGED_ROOT
