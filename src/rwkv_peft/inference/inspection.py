"""What a file is, from the file alone."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import numpy as np
from torch import Tensor

from rwkv_peft.checkpoints.read import ModelFile, holds_model, locate, open_model, read_tensors
from rwkv_peft.checkpoints.record import AdapterRecord
from rwkv_peft.data.corpus import probes, release
from rwkv_peft.data.token_files import binidx_paths, read_binidx
from rwkv_peft.errors import UserError
from rwkv_peft.methods.meft import is_table, saved_meft
from rwkv_peft.methods.parts import layer_of, linear_of, part_of
from rwkv_peft.methods.pissa import start_beside

Facts = dict[str, str | int | float | bool | None]


def inspect_file(spec: str) -> Facts:
    """Describes a model, adapter, state, PiSSA starting point or binidx. None means unknown."""
    path = locate(spec)
    if prefix := _binidx_prefix(path):
        return _binidx(prefix)
    if path.is_dir() or holds_model(tensors := read_tensors(path)):
        return _model(open_model(path))
    parts = {part_of(name) for name in tensors}
    if parts == {"state"}:
        return {"kind": "state", **_state(tensors), **_provenance(path), **_storage(tensors)}
    if all(name.endswith((".init_lora_A", ".init_lora_B")) for name in tensors):
        return {"kind": "PiSSA starting point", **_low_rank(tensors), **_storage(tensors)}
    if any(map(is_table, tensors)):
        return {"kind": "adapter", **_meft(path, tensors), **_storage(tensors)}
    if all(map(_may_be_in_an_adapter, tensors)):
        return {"kind": "adapter", **_adapter(path, tensors), **_storage(tensors)}
    stranger = next(name for name in tensors if not _may_be_in_an_adapter(name))
    raise UserError(
        f"{path} is not a whole RWKV model, an adapter or a state: it holds {stranger} but no "
        "emb.weight. For a Hugging Face model, give its folder."
    )


def _binidx_prefix(path: Path) -> Path | None:
    """`path` may be either file or their prefix. A lone .bin may be a torch checkpoint."""
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    tokens, index = binidx_paths(prefix)
    if not index.is_file() or (path == prefix and path.is_file()):
        return None
    if not tokens.is_file():
        raise UserError(f"{index} has no {tokens.name} beside it. Copy the two files together.")
    return prefix


def _binidx(prefix: Path) -> Facts:
    tokens, starts = read_binidx(prefix)
    lengths = np.diff(starts)
    facts: Facts = {
        "kind": "binidx",
        "documents": len(lengths),
        "tokens": len(tokens),
        "dtype": str(tokens.dtype),
    }
    if not len(tokens):
        return facts
    largest = []
    for probe in probes(len(tokens)):
        largest.append(int(tokens[probe].max()))
        release(tokens)
    # Every document of a small file, and some thousands of a large one.
    ends = starts[1:][lengths > 0][:: max(1, len(lengths) // 4096)]
    return facts | {
        "shortest_document": int(lengths.min()),
        "median_document": int(np.median(lengths)),
        "longest_document": int(lengths.max()),
        "largest_token_seen": max(largest),
        "documents_end_with_0": bool((tokens[ends - 1] == 0).all()),
    }


def _model(model: ModelFile) -> Facts:
    shape = model.shape
    sizes = {name: size for name, size in asdict(shape).items() if type(size) is int and size}
    return {
        "kind": "model",
        "version": shape.version,
        **sizes,
        **({"n_head": shape.n_head} if shape.n_head else {}),
        "tuned_state": shape.has_time_state,
        **_storage(model.tensors),
        "fingerprint": model.fingerprint,
    }


def _may_be_in_an_adapter(name: str) -> bool:
    if part_of(name) != "adapter":
        return linear_of(name) is None
    owner, _, ending = name.rpartition(".")
    return ending in ("lora_A", "lora_B", "disha") and linear_of(f"{owner}.weight") is not None


def _adapter(path: Path, tensors: Mapping[str, Tensor]) -> Facts:
    record = AdapterRecord.read(path)
    if record:
        method = record.method
    elif any(name.endswith(".disha") for name in tensors):
        method = "miss"
    else:
        method = "lora or pissa" if start_beside(path) else "lora"
    others = sorted({part_of(name) for name in tensors} - {"adapter"})
    low_rank = _low_rank(tensors)
    has_alpha = "lora" in method and low_rank["rank"]
    return {
        "method": method,
        **low_rank,
        **({"alpha": record.lora_alpha if record else None} if has_alpha else {}),
        "also_trained": ", ".join(others) or "nothing",
        **_provenance(path),
    }


def _meft(path: Path, tensors: Mapping[str, Tensor]) -> Facts:
    record, sizes = AdapterRecord.read(path), saved_meft(tensors, 0, 0)
    return {
        "method": "meft",
        "neurons": sizes.neurons,
        "n_layer": len(sizes.layers),
        "topk": record.meft_topk if record else None,
        "experts": record.meft_experts if record else None,
        "also_trained": ", ".join(sorted(set(map(part_of, tensors)) - {"adapter"})) or "nothing",
        **_provenance(path),
    }


def _low_rank(tensors: Mapping[str, Tensor]) -> Facts:
    downs = {n: t for n, t in tensors.items() if n.endswith(("lora_A", "disha")) and t.ndim}
    linears = {".".join(name.split(".")[2:4]) for name in downs}
    return {
        "rank": max(map(len, downs.values()), default=0),
        "adapted": ", ".join(sorted(linears)) or "nothing",
        "n_layer": len({layer_of(name) for name in downs if name.startswith("blocks.")}),
    }


def _state(tensors: Mapping[str, Tensor]) -> Facts:
    heads = dict(zip(("n_head", "head_size"), next(iter(tensors.values())).shape, strict=False))
    return {"n_layer": len(tensors), **heads}


def _provenance(path: Path) -> Facts:
    record = AdapterRecord.read(path)
    names = ("base_model", "base_fingerprint", "quant")
    return {name: getattr(record, name) if record else None for name in names}


def _storage(tensors: Mapping[str, Tensor]) -> Facts:
    dtypes = {str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()}
    return {
        "parameters": sum(tensor.numel() for tensor in tensors.values()),
        "dtype": ", ".join(sorted(dtypes)),
        "bytes": sum(tensor.nbytes for tensor in tensors.values()),
    }
