"""A model's version and sizes, and the tensors that they imply."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rwkv_peft.errors import UserError

Shapes = dict[str, tuple[int, ...]]

_NAMES_SHOWN = 4


@dataclass(frozen=True)
class ModelShape:
    """Everything needed to build a model. Low-rank sizes that a version lacks are 0."""

    version: str  # "4", "5.0", "5.1", "5.2", "6" or "7"
    n_layer: int
    n_embd: int
    dim_att: int
    dim_ffn: int
    vocab_size: int
    head_size: int  # version 4 has no heads: 0
    mix_rank: int = 0
    decay_rank: int = 0
    alpha_rank: int = 0
    value_rank: int = 0
    gate_rank: int = 0
    has_unused_value_gate: bool = False  # version 7 files may hold v0, v1 and v2 in block 0
    has_time_state: bool = False  # a tuned first state was merged in

    @property
    def major(self) -> int:
        return int(self.version[0])

    @property
    def n_head(self) -> int:
        return self.dim_att // self.head_size if self.head_size else 0

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(dims) for dims in self.tensor_shapes().values())

    @classmethod
    def fresh(
        cls,
        version: str,
        n_layer: int,
        n_embd: int,
        vocab_size: int,
        *,
        dim_att: int | None = None,
        dim_ffn: int | None = None,
        head_size: int | None = None,
    ) -> "ModelShape":
        """The shape of a new model, with the released models' proportions unless told otherwise."""
        dim_att = dim_att or n_embd
        head_size = 0 if version == "4" else head_size or 64
        if head_size and dim_att % head_size:
            raise UserError(
                f"A width of {dim_att} is not a whole number of heads of {head_size}. "
                f"Make --n_embd (or --dim_att) a multiple of --head_size_a."
            )
        ranks = {}
        if version == "6":
            wide = 2 if n_embd >= 4096 else 1
            ranks = {"mix_rank": 32 * wide, "decay_rank": 64 * wide}
        if version == "7":
            factors = {"decay_rank": 2.5, "alpha_rank": 2.5, "value_rank": 1.7, "gate_rank": 5.0}
            ranks = {
                name: max(round(factor * math.sqrt(n_embd) / 32), 1) * 32
                for name, factor in factors.items()
            }
        usual_ffn = 4 * n_embd if version in ("4", "7") else max(int(n_embd * 3.5) // 32, 1) * 32
        sizes = (n_layer, n_embd, dim_att, dim_ffn or usual_ffn, vocab_size, head_size)
        return cls(version, *sizes, **ranks, has_unused_value_gate=False, has_time_state=False)

    @classmethod
    def from_tensors(cls, found: Mapping[str, Sequence[int]]) -> "ModelShape":
        """The shape of the checkpoint with these tensors. Anything missing or extra is refused."""
        try:
            shape = _guess_shape(found)
        except KeyError as missing:
            raise UserError(
                f"this is not a whole RWKV-4, 5, 6 or 7 model: it has no tensor {missing}. "
                f"Give a base or merged model, not an adapter or a state."
            ) from None
        except (ValueError, IndexError, ZeroDivisionError):
            raise UserError(
                "this is not an RWKV-4, 5, 6 or 7 model: its tensors have other dimensions. "
                "Give a model with BlinkDL's names and shapes."
            ) from None
        _check_tensors(shape, found)
        return shape

    def tensor_shapes(self) -> Shapes:
        """Every tensor of the checkpoint, in the usual order."""
        shapes: Shapes = {"emb.weight": (self.vocab_size, self.n_embd)}
        for layer in range(self.n_layer):
            parts = {
                **{name: _norm(self.n_embd) for name in ("ln0", "ln1", "ln2")[layer > 0 :]},
                "att": self.time_mix_shapes(layer),
                "ffn": self.channel_mix_shapes(),
            }
            for part, tensors in parts.items():
                shapes |= {f"blocks.{layer}.{part}.{name}": dims for name, dims in tensors.items()}
        shapes |= {f"ln_out.{name}": dims for name, dims in _norm(self.n_embd).items()}
        return shapes | {"head.weight": (self.vocab_size, self.n_embd)}

    def time_mix_shapes(self, layer: int) -> Shapes:
        """The tensors of one block's `att`."""
        width, inner = self.n_embd, self.dim_att
        gated = self.version in ("5.1", "5.2", "6")
        shapes = self._recurrence_shapes(layer)
        if self.has_time_state:
            shapes["time_state"] = (self.n_head, self.head_size, self.head_size)
        shapes |= {f"{name}.weight": (inner, width) for name in ("receptance", "key", "value")}
        shapes["output.weight"] = (width, inner)
        if gated:
            shapes["gate.weight"] = (inner, width)
        if self.major > 4:
            shapes |= {f"ln_x.{name}": dims for name, dims in _norm(inner).items()}
        return shapes

    def channel_mix_shapes(self) -> Shapes:
        """The tensors of one block's `ffn`."""
        width = self.n_embd
        shapes = self._mix_shapes("k" if self.major == 7 else "kr")
        shapes["key.weight"] = (self.dim_ffn, width)
        if self.major < 7:
            shapes["receptance.weight"] = (width, width)
        return shapes | {"value.weight": (width, self.dim_ffn)}

    def _mix_shapes(self, letters: str) -> Shapes:
        prefix = {6: "time_maa_", 7: "x_"}.get(self.major, "time_mix_")
        return {prefix + letter: (1, 1, self.n_embd) for letter in letters}

    def _recurrence_shapes(self, layer: int) -> Shapes:
        width, inner, heads = self.n_embd, self.dim_att, (self.n_head, self.head_size)
        channels = (1, 1, inner)
        if self.major == 7:
            ranks = {"w": self.decay_rank, "a": self.alpha_rank, "v": self.value_rank}
            if layer == 0 and not self.has_unused_value_gate:
                del ranks["v"]
            shapes = self._mix_shapes("rwkvag")
            for name, rank in ranks.items():
                shapes |= {f"{name}1": (width, rank), f"{name}2": (rank, inner)}
                shapes[f"{name}0"] = channels
            shapes |= {"g1": (width, self.gate_rank), "g2": (self.gate_rank, inner)}
            return shapes | {"k_k": channels, "k_a": channels, "r_k": heads}
        if self.major == 6:
            return self._mix_shapes("xwkvrg") | {
                "time_maa_w1": (width, 5 * self.mix_rank),
                "time_maa_w2": (5, self.mix_rank, width),
                "time_decay": channels,
                "time_decay_w1": (width, self.decay_rank),
                "time_decay_w2": (self.decay_rank, inner),
                "time_faaaa": heads,
            }
        mixes = self._mix_shapes("kvrg" if self.version in ("5.1", "5.2") else "kvr")
        if self.version == "5.2":
            return mixes | {"time_decay": heads, "time_faaaa": heads}
        decays = (inner,) if self.major == 4 else (self.n_head,)
        return mixes | {"time_decay": decays, "time_first": decays}


def _norm(width: int) -> Shapes:
    return {"weight": (width,), "bias": (width,)}


def _guess_version(att: Mapping[str, Sequence[int]]) -> str:
    if "r_k" in att:
        return "7"
    if "time_maa_x" in att:
        return "6"
    if "ln_x.weight" not in att:
        return "4"
    if "time_faaaa" in att:
        return "5.2"
    return "5.1" if "gate.weight" in att else "5.0"


def _guess_shape(found: Mapping[str, Sequence[int]]) -> ModelShape:
    vocab_size, n_embd = found["emb.weight"]
    blocks = {match[1] for name in found if (match := re.match(r"blocks\.(\d+)\.", name))}
    prefix = "blocks.0.att."
    att = {name[len(prefix) :]: dims for name, dims in found.items() if name.startswith(prefix)}
    version = _guess_version(att)
    dim_att = found[prefix + "key.weight"][0]
    head_tensor = {"7": "r_k", "6": "time_faaaa"}.get(version, "time_decay")
    ranks = {}
    if version == "6":
        ranks["mix_rank"] = found[prefix + "time_maa_w2"][1]
        ranks["decay_rank"] = found[prefix + "time_decay_w2"][0]
    if version == "7":
        for rank, name in (("decay_rank", "w2"), ("alpha_rank", "a2"), ("gate_rank", "g2")):
            ranks[rank] = found[prefix + name][0]
        ranks["value_rank"] = found.get("blocks.1.att.v2", att.get("v2", (0,)))[0]
    return ModelShape(
        version,
        len(blocks),
        n_embd,
        dim_att,
        found["blocks.0.ffn.key.weight"][0],
        vocab_size,
        0 if version == "4" else dim_att // found[prefix + head_tensor][0],
        **ranks,
        has_unused_value_gate=version == "7" and "v0" in att,
        has_time_state=version != "4" and "time_state" in att,
    )


def _check_tensors(shape: ModelShape, found: Mapping[str, Sequence[int]]) -> None:
    expected = shape.tensor_shapes()
    faults = {
        "has tensors that it should not": [name for name in found if name not in expected],
        "lacks": [name for name in expected if name not in found],
        "has other shapes than its first block implies": [
            f"{name} is {list(found[name])}, not {list(dims)}"
            for name, dims in expected.items()
            if name in found and tuple(found[name]) != dims
        ],
    }
    for fault, names in faults.items():
        if names:
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            raise UserError(
                f"this looks like RWKV-{shape.version} but {fault}: "
                f"{', '.join(names[:_NAMES_SHOWN])}{more}. Variants of the architecture are not "
                f"supported; give a standard model, with any adapter merged in."
            )
