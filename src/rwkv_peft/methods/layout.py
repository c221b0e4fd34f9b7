"""A model as a method arranges it, and streaming weights into it."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from rwkv_peft.errors import UserError
from rwkv_peft.methods.adapters import Adapter
from rwkv_peft.methods.meft import is_table
from rwkv_peft.methods.pissa import Start, residual
from rwkv_peft.models.meft import Meft, MeftBranch
from rwkv_peft.models.rwkv import RWKV
from rwkv_peft.models.shape import ModelShape
from rwkv_peft.ops.backend import Backend
from rwkv_peft.ops.host_rows import host_like
from rwkv_peft.ops.quantized import WeightFormat, row_slices

_FP8_CAPABILITY = (8, 9)
_PER_HEAD = (".time_decay", ".time_faaaa", ".r_k", ".time_state")


@dataclass(frozen=True)
class Layout:
    """What is attached to the model, how its linear layers are stored, and what trains."""

    shape: ModelShape
    adapter: Adapter | None = None
    adapted: tuple[str, ...] = ()
    states: bool = False
    quant: str = "none"
    trained: frozenset[str] = frozenset()
    dropout: float = 0.0
    meft: Meft | None = None
    source_dtype: torch.dtype = torch.float32  # of what is quantized; PiSSA's residuals are fp32

    def skeleton(self, dtype: torch.dtype, backend: Backend = "torch") -> RWKV:
        """The model on the meta device, every tensor in its final shape and dtype."""
        model = RWKV(replace(self.shape, has_time_state=self.states), dtype, backend, self.dropout)
        for name, layer in model.linears().items():
            size = (layer.out_features, layer.in_features)
            if self.adapter and name in self.adapted:
                layer.adapter = self.adapter.computing_in(dtype)
                for key, dims in self.adapter.shapes(*size).items():
                    _assign(layer, key, torch.empty(dims, device="meta"), trained=False)
        if self.meft:
            for index in self.meft.layers:
                branch = MeftBranch(self.meft, self.shape.n_embd)
                model.get_submodule(f"blocks.{index}.ffn").meft = branch
        for name, parameter in list(model.named_parameters()):
            trained = name in self.trained
            stored = dtype if _is_multiplied(name, parameter) and not trained else torch.float32
            _assign(model, name, parameter.to(stored), trained=trained)
        if self.quant != "none":
            for layer in model.linears().values():
                layer.format = WeightFormat(self.quant, model.fused)
                packed, layer.scales = layer.format.empty(layer.weight.to(self.source_dtype))
                _assign(layer, "weight", packed, trained=False)
        return model


def overlay(*layers: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Each tensor from the first of `layers` that has it, without reading any."""
    return ChainMap(*layers)  # type: ignore[arg-type]  # Nothing is written through it.


def check_quant(quant: str, device: torch.device) -> None:
    if quant == "fp8" and device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        if capability < _FP8_CAPABILITY:
            raise UserError(
                f"--quant fp8 needs a card of sm_89 (RTX 40) or later, and this is "
                f"sm_{capability[0]}{capability[1]}. Use int8, which takes the same memory."
            )


@torch.no_grad()
def load_weights(
    model: RWKV, weights: Mapping[str, Tensor], start: Start | None, device: torch.device
) -> None:
    """Give a skeleton its values, reading each of `weights` once.

    All the room is taken first, the frozen tensors' before the trained ones', so that neither the
    temporaries of loading nor an optimizer that moves what trains leaves holes between them.
    """
    layers = {f"{name}.weight": layer for name, layer in model.linears().items()}
    for layer in layers.values():
        if layer.scales is not None:
            layer.scales = torch.empty_like(layer.scales, device=device)
    for name, parameter in sorted(model.named_parameters(), key=lambda x: x[1].requires_grad):
        if stays_on_host(model, name):
            room = host_like(parameter, device)
        else:
            room = torch.empty_like(parameter, device=device)
        _assign(model, name, room, trained=parameter.requires_grad)
    residuals = {f"{linear}.weight": linear for linear in (start.linears if start else ())}
    for name, parameter in model.named_parameters():
        values = weights[name]
        if start and name in residuals:
            values = _residual(values, *start.factors(residuals[name]), device)
        packing = layers[name].matrix().packing if name in layers else None
        if packing:
            packing.format.quantize_into(values, parameter, packing.scales)
        else:
            _fill(parameter, values)
        del values  # Before the next one is made.
    if device.type == "cuda":
        torch.cuda.empty_cache()


def stays_on_host(model: RWKV, name: str) -> bool:
    """Whether this parameter is one of MEFT's offloaded tables."""
    branch = model.get_submodule(name.rpartition(".")[0]) if is_table(name) else None
    return isinstance(branch, MeftBranch) and branch.meft.on_host


def _fill(parameter: Tensor, values: Tensor) -> None:
    alike = values.dtype == parameter.dtype and values.is_contiguous() and not parameter.is_pinned()
    if alike and values.is_cpu and parameter.is_cpu and not parameter.requires_grad:
        parameter.data = values  # Stays mapped: no anonymous memory.
        return
    for rows in row_slices(values.shape, parameter.device):
        parameter[rows] = values[rows].to(parameter.device)


def _residual(weight: Tensor, up: Tensor, down: Tensor, device: torch.device) -> Tensor:
    result = torch.empty(weight.shape, device=device)
    up, down = up.to(device), down.to(device)
    for rows in row_slices(weight.shape, device):
        result[rows] = residual(weight[rows].to(device), up[rows], down)
    return result


def _is_multiplied(name: str, parameter: Tensor) -> bool:
    """Whether it is a matrix. The rest are small, so they stay exact in fp32."""
    return parameter.ndim > 1 and parameter.shape[:-1] != (1, 1) and not name.endswith(_PER_HEAD)


def _assign(module: nn.Module, name: str, tensor: Tensor, *, trained: bool) -> None:
    owner, _, attribute = name.rpartition(".")
    parameter = nn.Parameter(tensor.detach(), requires_grad=trained)
    setattr(module.get_submodule(owner), attribute, parameter)
