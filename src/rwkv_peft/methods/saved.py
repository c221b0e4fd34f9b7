"""Opening a saved adapter. Its method, scale and base are recorded or given, never guessed."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from rwkv_peft.checkpoints.fingerprint import fingerprint
from rwkv_peft.checkpoints.read import ModelFile, read_tensors
from rwkv_peft.checkpoints.record import AdapterRecord, record_path
from rwkv_peft.config.method import AdapterSettings, canonical_quant
from rwkv_peft.errors import UserError
from rwkv_peft.methods.adapters import Adapter, Factors, Lora, Miss
from rwkv_peft.methods.meft import is_table, saved_meft, table_shapes
from rwkv_peft.methods.parts import holds_states, layer_of, linear_of, part_of, state_names
from rwkv_peft.methods.pissa import (
    START_FILE,
    Start,
    kept_share,
    read_start,
    resembles_principal_part,
    start_beside,
)
from rwkv_peft.models.meft import Meft
from rwkv_peft.models.shape import ModelShape
from rwkv_peft.paths import user_path

_log = logging.getLogger(__name__)

NAMES = {
    "lora": "LoRA",
    "pissa": "PiSSA",
    "miss": "MiSS",
    "meft": "MEFT",
    "state": "state tuning",
    "lisa": "LISA",
    "full": "full tuning",
}


@dataclass(frozen=True)
class SavedAdapter:
    """What training changed. `tensors` holds adapters, states and replacements of the base's."""

    method: str
    tensors: Mapping[str, Tensor]
    adapter: Adapter | None = None
    start: Start | None = None
    quant: str = "none"
    record: AdapterRecord | None = None
    meft: Meft | None = None

    @property
    def linears(self) -> list[str]:
        return _adapted_linears(self.tensors)

    def update(self, linear: str, columns: int) -> Factors:
        """fp32 factors of all that training added to this layer: for PiSSA, of twice the rank."""
        assert self.adapter is not None
        up, down = self.adapter.factors(self.tensors, linear, columns)
        if self.start is None:
            return up, down
        # B A - B0 A0, arranged so that nothing cancels: it is exactly zero at the start.
        up0, down0 = self.start.factors(linear)
        return torch.cat([up - up0, up0], dim=1), torch.cat([down, down - down0])


def open_adapter(
    settings: AdapterSettings,
    base: ModelFile,
    *,
    may_quantize: bool = False,
    expected: str | None = None,
) -> SavedAdapter:
    """Read an adapter, and check it against its record, the settings and the base.

    With `may_quantize`, one that trained on a dense base may be run on a quantized one.
    `expected` is the method of a run that continues it, which settles what the file leaves open.
    """
    path = user_path(settings.adapter)
    tensors = read_tensors(path)
    _refuse_other_files(path, tensors)
    record = AdapterRecord.read(path)
    # --lora does not rule out PiSSA: the original's PiSSA command has both flags.
    if not record and expected != "lora" and expected in _possible_methods(tensors):
        settings = replace(settings, type=expected)
    method = _method(path, tensors, settings, record)
    rank = _rank(tensors)
    meft = _meft(path, tensors, record) if method == "meft" else None
    kind = meft or (Miss(rank) if method == "miss" else Lora(rank, rank))
    _check_tensors(path, tensors, kind, base)
    if record:
        _check_record(path, record, rank, base)
    elif method == "lora" and rank and not settings.method:
        _refuse_unmarked_pissa(path, tensors, base)
    saved = SavedAdapter(
        method,
        tensors,
        _adapter(path, method, rank, settings, record),
        _start(path, settings, record, base) if method == "pissa" and rank else None,
        _quant(path, settings, record, may_quantize),
        record,
        meft,
    )
    if saved.start and (saved.start.rank, {*saved.start.linears}) != (rank, {*saved.linears}):
        raise _other_start(path, saved.start)
    if saved.start and not record:
        _doubt_unrecorded_start(path, saved, base)
    if settings.lora_init and method != "pissa":
        _log.warning("--lora_init has no effect: %s is from %s.", path, NAMES[method])
    return saved


def require_states(shape: ModelShape) -> None:
    if shape.major == 4:
        raise UserError(
            "RWKV-4 cannot have a tuned state: no runtime loads one for that version. "
            "Use LoRA, or a model of version 5, 6 or 7."
        )


def _adapted_linears(tensors: Mapping[str, Tensor]) -> list[str]:
    names = (name for name in tensors if part_of(name) == "adapter" and not is_table(name))
    return list(dict.fromkeys(name.rpartition(".")[0] for name in names))


def _meft(path: Path, tensors: Mapping[str, Tensor], record: AdapterRecord | None) -> Meft:
    if record is None or record.meft_topk is None or record.meft_experts is None:
        raise UserError(
            f"{path} is a MEFT adapter, and only its record says how many neurons a token uses. "
            f"Put its run's {record_path(path).name} beside it."
        )
    meft = saved_meft(tensors, record.meft_topk, record.meft_experts)
    if record.meft_experts and record.meft_experts >= meft.groups:
        raise _other_record(path, f"says {record.meft_experts} experts")
    return meft


def _refuse_other_files(path: Path, tensors: Mapping[str, Tensor]) -> None:
    if any(linear_of(name) for name in tensors):
        raise UserError(
            f"{path} holds a model's own matrices, as full tuning, LISA and merging write them, "
            "so it is not an adapter. Use it as the model: --load_model."
        )
    if any(name.endswith(".init_lora_A") for name in tensors):
        raise UserError(f"{path} is PiSSA's starting point. The adapter is the run's rwkv-N.pth.")


def _method(
    path: Path, tensors: Mapping[str, Tensor], given: AdapterSettings, record: AdapterRecord | None
) -> str:
    possible = _possible_methods(tensors)
    if record:
        if record.method not in possible:
            raise _other_record(path, f"says {NAMES[record.method]}")
        possible = (record.method,)
    if given.method:
        if given.method not in possible:
            raise UserError(
                f"{path} is from {NAMES[possible[0]]}, not {NAMES[given.method]}. "
                "Leave --type out, and merge it with `rwkv-peft merge`."
            )
        return given.method
    if possible == ("lora", "pissa"):
        if given.lora_init:
            return "pissa"
        if beside := start_beside(path):
            raise UserError(
                f"{path} has no record, and the PiSSA starting point {beside.name} lies beside it. "
                "Say which it is with --type pissa or --type lora. (To train it: --PISSA, or for "
                "plain LoRA move it to another folder.)"
            )
    return possible[0]


def _refuse_unmarked_pissa(path: Path, tensors: Mapping[str, Tensor], base: ModelFile) -> None:
    """A PiSSA adapter that was parted from its starting point has LoRA's keys."""
    linear = _adapted_linears(tensors)[0]
    factors = tensors[f"{linear}.lora_B"].float(), tensors[f"{linear}.lora_A"].float()
    if resembles_principal_part(base.tensors[f"{linear}.weight"], factors):
        raise UserError(
            f"{path} has no record, and holds the base's principal components, as PiSSA's adapters "
            f"do. Give --type pissa and its {START_FILE} with --lora_init (to train it: --PISSA "
            "and --pissa_init), or --type lora if it is plain LoRA."
        )


def _doubt_unrecorded_start(path: Path, saved: SavedAdapter, base: ModelFile) -> None:
    """Any starting point gives a valid PiSSA, so one that looks wrong is not refused."""
    start, adapter = saved.start, saved.adapter
    assert start is not None and adapter is not None
    weights = {name: base.tensors[f"{name}.weight"] for name in saved.linears[:4]}
    if not any(resembles_principal_part(w, start.factors(name)) for name, w in weights.items()):
        _log.warning("%s is not made of %s. Is that the run's base?", start.path, base.path)
    elif not any(
        kept_share(adapter.factors(saved.tensors, name, w.shape[1]), start.factors(name)) > 0.1
        for name, w in weights.items()
    ):
        _log.warning("%s has nothing of %s in it. Is it plain LoRA?", path, start.path)


def _possible_methods(tensors: Mapping[str, Tensor]) -> tuple[str, ...]:
    if any(map(is_table, tensors)):
        return ("meft",)
    if any(name.endswith(".disha") for name in tensors):
        return ("miss",)
    if _adapted_linears(tensors):
        return ("lora", "pissa")
    if all(part_of(name) == "state" for name in tensors):
        return ("state",)
    return ("lora", "pissa", "miss")  # Trained with no att or ffn among its parts.


def _rank(tensors: Mapping[str, Tensor]) -> int:
    """0 if no linear layer is adapted."""
    downs = (t for name, t in tensors.items() if name.endswith((".lora_A", ".disha")) and t.ndim)
    return len(next(downs, ()))


def _check_tensors(
    path: Path, tensors: Mapping[str, Tensor], adapter: Adapter | Meft, base: ModelFile
) -> None:
    expected = _expected_shapes(tensors, adapter, base)
    fix = "Check that the base is the model that it was trained on."
    if unused := [name for name in tensors if name not in expected]:
        raise UserError(f"{path} holds {_some(unused)}, which {base.path} has no use for. {fix}")
    if missing := [name for name in expected if name not in tensors]:
        raise UserError(f"{path} lacks {_some(missing)}. {fix}")
    for name, tensor in tensors.items():
        if name.endswith(".disha") and tensor.ndim == 3:
            raise UserError(f"{path} is from MiSS's bat mode, which is not supported. Use bone.")
        if tensor.shape != expected[name] or not tensor.numel():
            raise UserError(
                f"{path} has {name} of shape {list(tensor.shape)}, but {base.path} needs "
                f"{list(expected[name])}. {fix}"
            )
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise UserError(f"{path} has NaN or infinity in {name}. Use an earlier checkpoint.")
    layers = {layer_of(linear) for linear in _adapted_linears(tensors)}
    if 0 < len(layers) < base.shape.n_layer:
        _log.warning(
            "%s adapts only %d of %d layers. %s", path, len(layers), base.shape.n_layer, fix
        )


def _expected_shapes(
    tensors: Mapping[str, Tensor], adapter: Adapter | Meft, base: ModelFile
) -> dict[str, tuple[int, ...]]:
    """What the file must hold, given the layers that it touches."""
    shapes = {name: tuple(base.tensors[name].shape) for name in tensors if name in base.tensors}
    if isinstance(adapter, Meft):
        tables = table_shapes(adapter, base.shape.n_embd).items()
        shapes |= {name: dims for name, dims in tables if layer_of(name) < base.shape.n_layer}
    for linear in _adapted_linears(tensors):
        weight = f"{linear}.weight"
        if linear_of(weight) and weight in base.tensors and not isinstance(adapter, Meft):
            for name, size in adapter.shapes(*base.tensors[weight].shape).items():
                shapes[f"{linear}.{name}"] = size
    if holds_states(tensors):
        require_states(base.shape)
        heads, head_size = base.shape.n_head, base.shape.head_size
        shapes |= dict.fromkeys(state_names(base.shape.n_layer), (heads, head_size, head_size))
    return shapes


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more


def _check_record(path: Path, record: AdapterRecord, rank: int, base: ModelFile) -> None:
    if rank and record.lora_r != rank:
        raise _other_record(path, f"says rank {record.lora_r}, not {rank}")
    if record.base_fingerprint != base.fingerprint:
        raise UserError(
            f"{path} was trained on another base model ({record.base_model}): the weights of "
            f"{base.path} differ from it. Give that model, unmerged and as it was."
        )


def _other_record(path: Path, difference: str) -> UserError:
    return UserError(
        f"{record_path(path)} does not describe {path}: it {difference}. "
        "Put the record that was saved with the adapter beside it."
    )


def _adapter(
    path: Path, method: str, rank: int, given: AdapterSettings, record: AdapterRecord | None
) -> Adapter | None:
    if given.lora_alpha is not None and method != "lora":
        _log.warning("--lora_alpha has no effect: %s has no alpha.", NAMES[method])
    if not rank:
        return None
    if method != "lora":
        return Miss(rank) if method == "miss" else Lora(rank, rank)
    alpha = record.lora_alpha if record else given.lora_alpha
    if alpha is None:
        raise UserError(
            f"{path} has no record ({record_path(path).name}), so its alpha is unknown. "
            "Give the --lora_alpha that it was trained with (ALPHA for merge_lora.py)."
        )
    if given.lora_alpha not in (None, alpha):
        raise UserError(
            f"{path} was trained with alpha {alpha:g}, not {given.lora_alpha:g}. "
            "Leave the alpha (--lora_alpha) out: the adapter's record gives it."
        )
    return Lora(rank, alpha)


def _start(
    path: Path, given: AdapterSettings, record: AdapterRecord | None, base: ModelFile
) -> Start:
    found = user_path(given.lora_init) if given.lora_init else start_beside(path)
    if found is None:
        raise UserError(
            f"{path} is a PiSSA adapter, and needs its run's {START_FILE}. Put that beside it, or "
            "give it with --lora_init (--pissa_init in training)."
        )
    start = read_start(found, base.tensors)
    if record and record.start_fingerprint != fingerprint(start.tensors):
        raise _other_start(path, start)
    return start


def _other_start(path: Path, start: Start) -> UserError:
    return UserError(
        f"{start.path} is not the starting point that {path} was trained from. "
        f"Give the {START_FILE} of the same run."
    )


def _quant(
    path: Path, given: AdapterSettings, record: AdapterRecord | None, may_quantize: bool
) -> str:
    wanted = canonical_quant(given.quant)
    if record is None or (may_quantize and record.quant == "none"):
        return wanted or "none"
    if wanted not in (None, record.quant):
        raise UserError(
            f"{path} was trained with --quant {record.quant}, not {given.quant}. "
            "Leave --quant out: the adapter's record gives it."
        )
    return record.quant
