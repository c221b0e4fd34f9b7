"""The weights of a new model, as RWKV's authors choose them."""

import math
import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from rwkv_peft.models.shape import ModelShape

_ZERO = re.compile(r"bias|att\.output\.|ffn\.(value|receptance)\.|_w1$|\.[wavg]1$|time_state")
_SMALL_ORTHOGONAL = re.compile(r"att\.(key|gate)\.|\.[wavg]2$")
_MIX = re.compile(r"(time_mix|time_maa|x)_(.)")


def initial_tensors(shape: ModelShape, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Each tensor of the checkpoint in turn, in fp32 on the CPU."""
    generator = torch.Generator().manual_seed(seed)
    for name, dims in shape.tensor_shapes().items():
        yield name, initial_tensor(name, dims, shape, generator)


def initial_tensor(
    name: str, dims: tuple[int, ...], shape: ModelShape, generator: torch.Generator | None = None
) -> Tensor:
    """One tensor of a new model."""
    tensor = torch.empty(dims, device="cpu")
    if _ZERO.search(name):
        return tensor.zero_()
    if name == "emb.weight" or name.endswith("_w2"):
        bound = 1e-4 if name == "emb.weight" else 0.01
        return tensor.uniform_(-bound, bound, generator=generator)
    if name == "head.weight":
        gain = 0.5 * math.sqrt(max(shape.vocab_size / shape.n_embd, 1))
        return _orthogonal(tensor, gain, generator)
    if _SMALL_ORTHOGONAL.search(name):
        return _orthogonal(tensor, 0.1, generator)
    if name.endswith(".weight") and tensor.ndim == 2:
        return _orthogonal(tensor, 1.0, generator)
    if re.search(r"ln(\d|_out)\.", name):
        return tensor.fill_(1)
    _, layer, half, own_name = name.split(".", 3)
    if own_name == "ln_x.weight":
        return tensor.fill_(((int(layer) + 1) / shape.n_layer) ** 0.7)
    depth = int(layer) / max(shape.n_layer - 1, 1)  # 0 in the first block, 1 in the last
    if mix := _MIX.fullmatch(own_name):
        values = _mix_amounts(shape, half, mix[2], depth, 1 - int(layer) / shape.n_layer)
    else:
        values = _recurrence_vector(shape, own_name, tensor.numel(), depth)
    return tensor.copy_(values.view(tensor.shape))


def _orthogonal(tensor: Tensor, gain: float, generator: torch.Generator | None) -> Tensor:
    nn.init.orthogonal_(tensor, gain, generator=generator)
    return tensor


def _mix_amounts(
    shape: ModelShape, half: str, letter: str, depth: float, remaining: float
) -> Tensor:
    position = torch.arange(shape.n_embd, dtype=torch.float64) / shape.n_embd
    if shape.major == 7:
        factor = {"r": 0.2, "g": 0.2, "w": 0.9, "a": 0.9, "k": 0.7, "v": 0.7}[letter]
        return 1 - position.pow(remaining**4 if half == "ffn" else factor * remaining)
    current = position.pow(remaining / 2 if half == "att" and letter in "rg" else remaining)
    if letter == "v":
        current += 0.3 * depth
    return 1 - current if shape.major == 6 else current


def _recurrence_vector(shape: ModelShape, name: str, size: int, depth: float) -> Tensor:
    ramp = torch.linspace(0, 1, size, dtype=torch.float64)
    zigzag = (torch.arange(size) + 1) % 3 - 1
    if name == "time_decay":
        slowest, span = (-5, 8) if shape.major == 4 else (-6, 5)
        return slowest + span * ramp.pow(0.7 + 1.3 * depth)
    if name == "time_first":
        return math.log(0.3) + 0.5 * zigzag
    if name == "time_faaaa":
        return depth * (1 - ramp) + 0.1 * zigzag
    across_head = torch.linspace(-1, 1, shape.head_size, dtype=torch.float64).repeat(shape.n_head)
    bend, centred = across_head * across_head.abs(), ramp - 0.5
    return {
        "w0": -5.5 + 6 * ramp.pow(1 + depth**0.3) + 2.5 * bend,
        "a0": -0.19 + 0.3 * bend + 0.4 * centred,
        "v0": 0.73 - 0.4 * centred,
        "k_k": 0.71 - 0.1 * centred,
        "k_a": torch.full_like(ramp, 1.02),
        "r_k": torch.full_like(ramp, -0.04),
    }[name]
