"""Hugging Face folders: RWKV-4 as `transformers` lays it out, 6 and 7 as flash-linear-attention.

One table per version serves reading and writing.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rwkv_peft.errors import UserError

MODEL_TYPES = {4: "rwkv", 6: "rwkv6", 7: "rwkv7"}
WEIGHTS_FILE = "model.safetensors"
# Settings that change the mathematics without changing a tensor, at the values that RWKV has.
FIXED_SETTINGS = {"layer_norm_epsilon": 1e-5, "norm_eps": 1e-5, "hidden_act": "sqrelu"}

_MAX_JSON_BYTES = 2**24
_MAX_LAYERS = 1024


class _Form(NamedTuple):
    to_theirs: Callable[[Tensor], Tensor]
    to_ours: Callable[[Tensor], Tensor]


class _Rule(NamedTuple):
    """Their tensor is one of ours in another form, or several of ours stacked."""

    theirs: str
    ours: tuple[str, ...]
    form: _Form


def _scaled(factor: float) -> _Form:
    return _SAME if factor == 1 else _Form(lambda x: x.float() * factor, lambda x: x / factor)


def _reorder(parts: Tensor, order: list[int]) -> Tensor:
    return torch.unflatten(parts, 0, (5, -1))[order].flatten(0, 1)


# RWKV-6's five mixes run w, k, v, r, g here and r, w, k, v, g there.
_TO_RWKVG, _TO_WKVRG = [3, 0, 1, 2, 4], [1, 2, 3, 0, 4]

_SAME = _Form(lambda x: x, lambda x: x)
_FLAT = _Form(lambda x: x.flatten(), lambda x: x.reshape(1, 1, -1))
_ROW = _Form(lambda x: x, _FLAT.to_ours)
_STACKED = _Form(lambda x: x.flatten(1), lambda x: x[:, None, None])
_TRANSPOSED = _Form(lambda x: x.t(), lambda x: x.t().contiguous())
_MIX_DOWN = _Form(
    lambda x: _reorder(x.t(), _TO_RWKVG), lambda x: _reorder(x, _TO_WKVRG).t().contiguous()
)
_MIX_UP = _Form(
    lambda x: x[_TO_RWKVG].flatten(0, 1).t(),
    lambda x: _reorder(x.t(), _TO_WKVRG).unflatten(0, (5, -1)).contiguous(),
)


def _rule(theirs: str, ours: str, form: _Form = _SAME) -> _Rule:
    return _Rule(theirs, (ours,), form)


def _norm(theirs: str, ours: str) -> list[_Rule]:
    return [_rule(f"{theirs}.{part}", f"{ours}.{part}") for part in ("weight", "bias")]


def _block4() -> list[_Rule]:
    rules = [*_norm("ln1", "ln1"), *_norm("ln2", "ln2")]
    for theirs, ours, mixes, others in (
        ("attention", "att", "key value receptance", "time_decay time_first output.weight"),
        ("feed_forward", "ffn", "key receptance", "value.weight"),
    ):
        for name in mixes.split():
            rules.append(_rule(f"{theirs}.time_mix_{name}", f"{ours}.time_mix_{name[0]}"))
            rules.append(_rule(f"{theirs}.{name}.weight", f"{ours}.{name}.weight"))
        rules += [_rule(f"{theirs}.{name}", f"{ours}.{name}") for name in others.split()]
    return rules


def _fla_block() -> list[_Rule]:
    return [
        *_norm("attn_norm", "ln1"),
        *_norm("ffn_norm", "ln2"),
        *_norm("attn.g_norm", "att.ln_x"),
        _rule("attn.o_proj.weight", "att.output.weight"),
        _rule("ffn.value.weight", "ffn.value.weight"),
    ]


def _block6() -> list[_Rule]:
    return [
        *_fla_block(),
        _rule("attn.x_proj.0.mu", "att.time_maa_x", _FLAT),
        _rule("attn.x_proj.0.linear.weight", "att.time_maa_w1", _MIX_DOWN),
        _rule("attn.x_proj.2.weight", "att.time_maa_w2", _MIX_UP),
        _Rule("attn.x_bias", tuple(f"att.time_maa_{mix}" for mix in "rwkvg"), _STACKED),
        # Their group norm's eps is 1e-5, ours 64e-5: an eighth of the input gives the same output.
        _rule("attn.r_proj.linear.weight", "att.receptance.weight", _scaled(1 / 8)),
        _rule("attn.k_proj.linear.weight", "att.key.weight"),
        _rule("attn.v_proj.linear.weight", "att.value.weight"),
        _rule("attn.g_proj.linear.weight", "att.gate.weight"),
        _rule("attn.w_proj.linear.lora.0.weight", "att.time_decay_w1", _TRANSPOSED),
        _rule("attn.w_proj.linear.lora.2.weight", "att.time_decay_w2", _TRANSPOSED),
        _rule("attn.w_proj.linear.lora.2.bias", "att.time_decay", _FLAT),
        _rule("attn.bonus", "att.time_faaaa"),
        _rule("ffn.key.mu", "ffn.time_maa_k", _FLAT),
        _rule("ffn.receptance.mu", "ffn.time_maa_r", _FLAT),
        _rule("ffn.key.linear.weight", "ffn.key.weight"),
        _rule("ffn.receptance.linear.weight", "ffn.receptance.weight"),
    ]


def _block7(layer: int, head_size: int) -> list[_Rule]:
    # Their group norm's eps is head_size * 1e-5. As in version 6, r makes up for it; r_k for r.
    scale = math.sqrt(head_size / 64)
    rules = [
        *_fla_block(),
        *(_rule(f"attn.x_{mix}", f"att.x_{mix}", _ROW) for mix in "rwkvag"),
        _rule("attn.k_k", "att.k_k", _FLAT),
        _rule("attn.k_a", "att.k_a", _FLAT),
        _rule("attn.r_k", "att.r_k", _scaled(1 / scale)),
        _rule("attn.r_proj.weight", "att.receptance.weight", _scaled(scale)),
        _rule("attn.k_proj.weight", "att.key.weight"),
        _rule("attn.v_proj.weight", "att.value.weight"),
        _rule("ffn.x_k", "ffn.x_k", _FLAT),
        _rule("ffn.key.weight", "ffn.key.weight"),
    ]
    for name in "wavg" if layer else "wag":
        rules.append(_rule(f"attn.{name}_lora.lora.0.weight", f"att.{name}1", _TRANSPOSED))
        rules.append(_rule(f"attn.{name}_lora.lora.2.weight", f"att.{name}2", _TRANSPOSED))
        if name != "g":
            rules.append(_rule(f"attn.{name}_lora.lora.2.bias", f"att.{name}0", _FLAT))
    return rules


def _rules(major: int, n_layer: int, head_size: int) -> Iterator[_Rule]:
    root, blocks, first_norm, last_norm, head = (
        ("rwkv", "blocks", "pre_ln", "ln_out", "head")
        if major == 4
        else ("model", "layers", "pre_norm", "norm", "lm_head")
    )
    yield _rule(f"{root}.embeddings.weight", "emb.weight")
    yield from _norm(f"{root}.{blocks}.0.{first_norm}", "blocks.0.ln0")
    for layer in range(n_layer):
        block = _block4() if major == 4 else _block6() if major == 6 else _block7(layer, head_size)
        for theirs, ours, form in block:
            names = tuple(f"blocks.{layer}.{name}" for name in ours)
            yield _Rule(f"{root}.{blocks}.{layer}.{theirs}", names, form)
    yield from _norm(f"{root}.{last_norm}", "ln_out")
    yield _rule(f"{head}.weight", "head.weight")


def folder_tensors(
    weights: Mapping[str, Tensor], major: int, n_layer: int, head_size: int
) -> Iterator[tuple[str, Tensor]]:
    """A model's tensors as its folder holds them, one at a time."""
    for theirs, ours, form in _rules(major, n_layer, head_size):
        tensor = weights[ours[0]] if len(ours) == 1 else torch.stack([weights[n] for n in ours])
        yield theirs, form.to_theirs(tensor)


def read_folder(folder: Path, read: Callable[[Path], dict[str, Tensor]]) -> dict[str, Tensor]:
    """The model under BlinkDL's names. `read` maps one file, dropping any `model.` prefix."""
    major, n_layer = _read_config(folder)
    stored = {name: t for file in _weight_files(folder) for name, t in read(file).items()}
    tensors: dict[str, Tensor] = {}
    try:
        _split_joined_mixes(stored)
        head_size = stored["layers.0.attn.r_k"].shape[1] if major == 7 else 0
        for theirs, ours, form in _rules(major, n_layer, head_size):
            tensor = form.to_ours(stored.pop(theirs.removeprefix("model.")))
            tensors.update(zip(ours, [tensor] if len(ours) == 1 else tensor, strict=True))
    except KeyError as error:
        raise _other_layout(folder, f"lacks the tensor {error.args[0]}") from None
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
        raise _other_layout(folder, "has a tensor of an unexpected shape") from error
    if stored:
        raise _other_layout(folder, f"has tensors that RWKV-{major} lacks, such as {min(stored)}")
    return tensors


def _split_joined_mixes(stored: dict[str, Tensor]) -> None:
    """Early RWKV-7 folders hold the six mixes as one `x_x` [6, D]."""
    for name in [name for name in stored if name.endswith(".attn.x_x")]:
        stored.update(zip((name[:-1] + mix for mix in "rwkvag"), stored.pop(name), strict=True))


def _read_config(folder: Path) -> tuple[int, int]:
    path = folder / "config.json"
    if not path.is_file():
        raise UserError(
            f"{folder} is a folder without a config.json, so it is not a Hugging Face model. "
            "Give the .pth or .safetensors file in it."
        )
    config = _read_json(path)
    model_type, n_layer = config.get("model_type"), config.get("num_hidden_layers")
    major = next((major for major, name in MODEL_TYPES.items() if name == model_type), None)
    if major is None:
        raise _other_layout(folder, f"holds a model of type {model_type!r}")
    if type(n_layer) is not int or not 0 < n_layer <= _MAX_LAYERS:
        raise _other_layout(folder, f"gives {n_layer!r} as num_hidden_layers")
    for name, value in FIXED_SETTINGS.items():
        if config.get(name, value) != value:
            raise _other_layout(folder, f"sets {name} to {config[name]!r}, where RWKV has {value}")
    return major, n_layer


def _weight_files(folder: Path) -> list[Path]:
    for name in (WEIGHTS_FILE, "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        index = folder / f"{name}.index.json"
        if index.is_file():
            shards = _read_json(index).get("weight_map")
            if not isinstance(shards, dict):
                raise UserError(f"{index} has no weight_map. Download it again.")
            return sorted({folder / Path(str(shard)).name for shard in shards.values()})
    raise UserError(f"{folder} has no {WEIGHTS_FILE} or pytorch_model.bin. Download it again.")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError("it is over 16 MiB")
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}. Repair it or download it again.") from None
    return content


def _other_layout(folder: Path, cause: str) -> UserError:
    return UserError(
        f"{folder} {cause}. A folder must hold RWKV-4 for transformers, or RWKV-6 or 7 for "
        "flash-linear-attention. Otherwise use the model's .pth file."
    )
