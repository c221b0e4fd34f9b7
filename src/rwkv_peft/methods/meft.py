"""MEFT as a method: its settings, its tensors and their start, and how it widens a model."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from rwkv_peft.config.method import DEFAULT_NEURONS, DEFAULT_TOPK, MethodSettings
from rwkv_peft.errors import UserError
from rwkv_peft.methods.parts import layer_of
from rwkv_peft.models.meft import Meft
from rwkv_peft.models.shape import ModelShape, Shapes

_TABLE = re.compile(r"blocks\.\d+\.ffn\.meft\.(key|value|router)")
_WIDENED = re.compile(r"(blocks\.\d+\.ffn)\.(key|value)\.weight")


def is_table(name: str) -> bool:
    return bool(_TABLE.fullmatch(name))


def table_shapes(meft: Meft, width: int) -> Shapes:
    shapes = meft.table_shapes(width).items()
    return {f"blocks.{i}.ffn.meft.{name}": dims for i in meft.layers for name, dims in shapes}


def choose_meft(settings: MethodSettings, shape: ModelShape, earlier: Meft | None) -> Meft:
    """From the flags. An adapter that is continued keeps its own sizes."""
    given = {
        "neurons": settings.meft_neurons,
        "topk": settings.meft_topk,
        "experts": settings.meft_experts,
        "layers": _layers(settings, shape.n_layer),
    }
    given = {name: value for name, value in given.items() if value is not None}
    usual = Meft(DEFAULT_NEURONS, DEFAULT_TOPK, 0, tuple(range(shape.n_layer)))
    meft = replace(earlier or usual, on_host=not settings.meft_on_gpu, **given)  # type: ignore[arg-type]
    for name in given if earlier else ():
        if getattr(meft, name) != getattr(earlier, name):
            raise UserError(
                f"--meft_{name} differs from what {settings.lora_load} was trained with. "
                "Leave it out: the adapter and its record give it."
            )
    if meft.experts >= meft.groups:
        raise UserError(
            f"--meft_experts is how many groups each token searches, and {meft.neurons} neurons "
            f"form {meft.groups} groups. Give a few, below {meft.groups}, or 0 for no router."
        )
    return meft


def _layers(settings: MethodSettings, n_layer: int) -> tuple[int, ...] | None:
    ranges = settings.meft_ranges()
    if ranges is None:
        return None
    if (last := max(layers[-1] for layers in ranges)) >= n_layer:
        raise UserError(
            f"--meft_layers names layer {last}, but the model's layers are 0 to {n_layer - 1}. "
            f"It takes numbers and ranges, such as 0-{n_layer - 1}, not a count."
        )
    return tuple(sorted(set().union(*ranges)))


def saved_meft(tensors: Mapping[str, Tensor], topk: int, experts: int) -> Meft:
    """What these tensors and their record describe. Their shapes are still to be checked."""
    tables = {name: tensor for name, tensor in tensors.items() if is_table(name)}
    first = next(iter(tables.values()))
    neurons = max((len(table) for table in tables.values() if table.ndim), default=first.numel())
    return Meft(neurons, topk, experts, tuple(sorted(set(map(layer_of, tables)))))


def initial_tables(meft: Meft, width: int, seed: int) -> dict[str, Tensor]:
    """Keys and routers start as LoRA's A does, and values at zero."""
    generator, bound = torch.Generator().manual_seed(seed), width**-0.5
    return {
        name: torch.zeros(()).expand(dims)
        if name.endswith("value")
        else torch.empty(dims).uniform_(-bound, bound, generator=generator)
        for name, dims in table_shapes(meft, width).items()
    }


def describe(meft: Meft) -> str:
    used = f"the best {meft.topk}" if 0 < meft.topk < meft.neurons else "all"
    groups = f" in {meft.experts} of {meft.groups} groups" if meft.experts else ""
    return (
        f"{meft.neurons} neurons in layer{'s' * (len(meft.layers) > 1)} {_ranges(meft.layers)}, "
        f"{used}{groups} for each token, held {'in host memory' if meft.on_host else 'on the GPU'}"
    )


def _ranges(layers: Iterable[int]) -> str:
    numbers = set(layers)
    firsts = sorted(n for n in numbers if n - 1 not in numbers)
    lasts = sorted(n for n in numbers if n + 1 not in numbers)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def check_mergeable(meft: Meft) -> None:
    if not meft.is_dense:
        raise UserError(
            "This MEFT adapter cannot be merged: each token uses only some of its neurons, and an "
            "ordinary model would use them all and give other logits. Give it to eval, generate "
            "or chat with --adapter, or train with --meft_topk 0 and no --meft_experts to merge."
        )


def widened(name: str, weight: Tensor, meft: Meft, tables: Mapping[str, Tensor]) -> Tensor:
    """A channel mix's matrix with the branch's neurons after its own; other tensors as they are.

    A layer without a branch gets neurons of zeros, because runtimes expect one width.
    """
    match = _WIDENED.fullmatch(name)
    if match is None:
        return weight
    ffn, kind = match.groups()
    wide = pad(weight, (0, 0, 0, meft.neurons) if kind == "key" else (0, meft.neurons))
    if (table := tables.get(f"{ffn}.meft.{kind}")) is not None:
        (wide if kind == "key" else wide.t())[-meft.neurons :] = table
    return wide
