"""The model. Training of every kind, evaluation and generation all call its one forward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rwkv_peft.models.block import Block, LayerState
from rwkv_peft.models.context import Context
from rwkv_peft.models.linear import Linear
from rwkv_peft.models.meft import MeftBranch
from rwkv_peft.models.parts import Norm, placeholder
from rwkv_peft.models.shape import ModelShape
from rwkv_peft.ops.backend import Backend, fuses
from rwkv_peft.ops.dropout import draw_seed
from rwkv_peft.ops.embedding import embedding
from rwkv_peft.ops.head_loss import HeadLoss, head_loss
from rwkv_peft.ops.linear import linear
from rwkv_peft.ops.matrix import Matrix
from rwkv_peft.ops.norms import layer_norm

__all__ = ["RWKV", "LayerState", "State"]

State = list[LayerState]


class Embedding(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.weight = placeholder(shape.vocab_size, shape.n_embd)

    def forward(self, tokens: Tensor) -> Tensor:
        return embedding(tokens, self.weight)


class OutputNorm(Norm):
    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.affine)


class Head(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.weight = placeholder(shape.vocab_size, shape.n_embd)

    def forward(
        self, hidden: Tensor, targets: Tensor, weight: float | Tensor, fused: bool
    ) -> HeadLoss:
        return head_loss(hidden, self.weight, targets, weight, fused=fused)


class RWKV(nn.Module):
    """Built without storage; a loader then assigns each parameter, named as in the checkpoint.

    Activations and frozen matrices are in `dtype`. What trains is in fp32, and operators cast it.
    """

    def __init__(
        self,
        shape: ModelShape,
        dtype: torch.dtype = torch.float32,
        backend: Backend = "torch",
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.shape, self.dtype, self.backend = shape, dtype, backend
        self.recomputed_blocks = 0
        self.emb = Embedding(shape)
        self.blocks = nn.ModuleList(Block(shape, i, dtype, dropout) for i in range(shape.n_layer))
        self.ln_out = OutputNorm(shape.n_embd)
        self.head = Head(shape)
        for salt, layer in enumerate(self.linears().values()):
            layer.dropout_salt = salt

    @property
    def device(self) -> torch.device:
        return self.emb.weight.device

    @property
    def fused(self) -> bool:
        """Whether the work around the recurrence runs on Triton kernels."""
        return fuses(self.backend)

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold a pass. Without Triton, the host picks out MEFT's rows."""
        return self.fused or not any(isinstance(part, MeftBranch) for part in self.modules())

    def linears(self) -> dict[str, Linear]:
        """The blocks' linear layers, which adapters and quantization apply to."""
        return {name: part for name, part in self.named_modules() if isinstance(part, Linear)}

    def forward(
        self,
        tokens: Tensor,
        state: Sequence[LayerState] | None = None,
        bounds: Tensor | None = None,
        *,
        carry: bool = True,
        seed: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        """Maps `tokens` `[B, T]` and the state before them to `[B, T, D]` and the state after.

        With `bounds` `[S + 1]`, the one row holds S documents that each start afresh; then, or
        without `carry`, the state returned is empty. In training mode dropout follows `seed`,
        which is drawn if it is not given.
        """
        if bounds is not None and state is not None:
            raise ValueError("packed documents start afresh, so they take no state")
        if self.training and seed is None:
            seed = draw_seed(tokens.device)
        context = Context(
            self.backend,
            self.fused,
            bounds,
            _first_tokens(tokens, bounds),
            seed if self.training else None,
            carry and bounds is None,
        )
        recomputed = self.recomputed_blocks if torch.is_grad_enabled() else 0
        x, first_values, after = self.emb(tokens), None, []
        for layer, block in enumerate(self.blocks):
            before = state[layer] if state else None
            x, first_values, kept = block(x, first_values, before, context, layer < recomputed)
            if kept is not None:
                after.append(kept)
        return self.ln_out(x), after

    def logits(self, hidden: Tensor) -> Tensor:
        """`[..., D]` to `[..., vocab_size]`."""
        return linear(hidden, Matrix(self.head.weight))

    def loss(self, hidden: Tensor, targets: Tensor, weight: float | Tensor = 1.0) -> HeadLoss:
        """`weight` times the summed loss of the `targets` `[B, T]` that count."""
        scored: HeadLoss = self.head(hidden, targets, weight, self.fused)
        return scored


def _first_tokens(tokens: Tensor, bounds: Tensor | None) -> Tensor:
    rows, length = tokens.shape
    if bounds is None:
        return (torch.arange(length, device=tokens.device) == 0).repeat(rows, 1)
    marks = torch.zeros(length + 1, dtype=torch.bool, device=tokens.device)
    return marks.index_fill_(0, bounds.long(), True)[None, :length]
