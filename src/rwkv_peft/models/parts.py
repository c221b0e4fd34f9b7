"""What the versions' modules are made of."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rwkv_peft.models.context import Context
from rwkv_peft.models.linear import Linear
from rwkv_peft.models.shape import ModelShape, Shapes
from rwkv_peft.ops.linear import adapted_linear
from rwkv_peft.ops.matrix import Matrix
from rwkv_peft.ops.norms import Affine
from rwkv_peft.ops.parameters import widened
from rwkv_peft.ops.token_mix import Shifted, token_mix


def placeholder(*dims: int) -> nn.Parameter:
    """A parameter without storage, for the loader to replace."""
    return nn.Parameter(torch.empty(dims, device="meta"))


class Norm(nn.Module):
    """The parameters of a norm. Operators apply them, fused with what follows."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = placeholder(width), placeholder(width)

    @property
    def affine(self) -> Affine:
        return Affine(self.weight, self.bias)


class HalfBlock(nn.Module):
    """A time mix or a channel mix, holding the tensors that its shape lists."""

    receptance: Linear
    key: Linear
    value: Linear

    def __init__(self, shape: ModelShape, tensors: Shapes) -> None:
        super().__init__()
        self.shape = shape
        for name, dims in tensors.items():
            child, _, kind = name.partition(".")
            if not kind:
                self.register_parameter(name, placeholder(*dims))
            elif kind == "weight":
                self.add_module(child, Linear(*dims[::-1]) if len(dims) == 2 else Norm(*dims))

    def mixed(self, x: Shifted, letters: str, context: Context) -> Sequence[Tensor]:
        """The input mixed with the previous token's, once for each of `letters`."""
        return token_mix(x, self.mix_amounts(letters), fused=context.fused)

    def mix_amounts(self, letters: str) -> list[Tensor]:
        """How much of the previous token each input takes. Versions 4 and 5 store the rest."""
        if self.shape.major < 6:
            return [1 - widened(getattr(self, f"time_mix_{letter}")) for letter in letters]
        prefix = "time_maa_" if self.shape.major == 6 else "x_"
        return [getattr(self, prefix + letter) for letter in letters]


class TimeMix(HalfBlock):
    """Maps a block's input and recurrent state to its branch and the new state.

    `forward(x, state, first_values, context)` returns `(branch, state, first_values)`, the last
    being the values of block 0, which only version 7 passes up the stack.
    """

    output: Linear
    gate: Linear
    ln_x: Norm
    time_state: nn.Parameter | None

    def __init__(self, shape: ModelShape, layer: int) -> None:
        super().__init__(shape, shape.time_mix_shapes(layer))
        if not shape.has_time_state:
            self.register_parameter("time_state", None)

    def heads(self, x: Tensor) -> Tensor:
        """`[..., H * N]` to `[..., H, N]`."""
        return x.view(*x.shape[:-1], self.shape.n_head, self.shape.head_size)

    def per_head(self, parameter: Tensor) -> Tensor:
        """A per-channel parameter as `[H, N]`."""
        return parameter.view(self.shape.n_head, self.shape.head_size)

    def starting_state(self, state: Tensor | None, context: Context) -> Tensor | None:
        """The state carried in, or else the tuned first state once for each document."""
        if state is not None or self.time_state is None:
            return state
        documents = len(context.first) if context.bounds is None else len(context.bounds) - 1
        return widened(self.time_state).expand(documents, -1, -1, -1)


def project(x: Tensor, matrix: Tensor, context: Context) -> Tensor:
    """`x @ matrix` for one of the model's own low-rank matrices, stored `[in, out]`."""
    return adapted_linear(x, Matrix(matrix, transposed=True), fused=context.fused)
