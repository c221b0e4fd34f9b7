"""wkv6 on Triton kernels: their arguments, tile sizes and launches. docs/kernels.md derives them.

One kernel carries the state from chunk to chunk; the others then work on all chunks at once.
Within a chunk, two tokens meet at the level where they first share a block of 2, 4, 8... tokens,
and each is decayed to that block's middle. Every exponent is a sum of log-decays, taken as a
product with a 0/1 mask. None is positive and nothing is subtracted, so neither the accuracy nor
the speed depends on how strong the decay is.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from rwkv_peft.ops.documents import document_count
from rwkv_peft.ops.kernels.chunks import slot_count
from rwkv_peft.ops.kernels.tiling import is_hopper
from rwkv_peft.ops.kernels.wkv6_gradients import wkv6_gradient_kernel
from rwkv_peft.ops.kernels.wkv6_output import wkv6_output_kernel
from rwkv_peft.ops.kernels.wkv6_states import wkv6_state_kernel
from rwkv_peft.ops.kernels.wkv6_tiles import mask_table

# With fewer walks than this, the state kernel splits each in two to fill the card.
_ENOUGH_WALKS = 256


class Inputs(NamedTuple):
    r: Tensor
    k: Tensor
    v: Tensor
    w: Tensor | None
    w_bias: Tensor
    u: Tensor


class Sizes(NamedTuple):
    """Compile-time sizes: heads, head size, tokens per chunk and its log2, keys per tile."""

    H: tl.constexpr
    N: tl.constexpr
    C: tl.constexpr
    LEVELS: tl.constexpr
    KEYS: tl.constexpr


class Walk(NamedTuple):
    """One direction of the state kernel. Backward, v is dy and the states are gradients."""

    v: Tensor
    first: Tensor | None  # fp32 [documents, H, N, N]
    states: Tensor  # [slots, H, N, N]
    last: Tensor | None


class Given(NamedTuple):
    """What the gradient kernel reads besides the inputs."""

    dy: Tensor
    scores: Tensor  # [slots, H, C, C]
    states: Tensor
    d_states: Tensor


class Gradients(NamedTuple):
    r: Tensor
    k: Tensor
    v: Tensor
    w: Tensor | None
    shares: Tensor | None  # fp32 [slots, H, 2, N]: each chunk's part of du and of dw_bias


class _Launcher:
    """The launches for one set of inputs."""

    def __init__(self, x: Inputs, bounds: Tensor | None) -> None:
        self.x, self.bounds = x, bounds
        self.length, self.heads, self.size = x.r.shape[1:]
        exact = x.r.dtype == torch.float32
        # Small heads get short chunks because ptxas 12.8 miscompiles their [64, N] Hopper products.
        self.chunk = 32 if exact or self.size < 64 else 64
        # Hopper multiplies straight from shared memory. Other cards need the registers.
        self.widest = self.chunk if is_hopper(x.r.device) else 32
        # fp16 is multiplied in bf16 too: states and scaled gradients outgrow its range.
        self.masks = mask_table(self.chunk, x.r.dtype if exact else torch.bfloat16, x.r.device)
        self.slots = slot_count(x.r, bounds, self.chunk)
        self.documents = document_count(x.r, bounds)

    def _sizes(self, keys: int) -> tuple[Sizes, int]:
        """The sizes for tiles of at most `keys`, and the number of such tiles across all heads."""
        keys, levels = min(keys, self.size), self.chunk.bit_length() - 1
        sizes = Sizes(*map(tl.constexpr, (self.heads, self.size, self.chunk, levels, keys)))
        return sizes, self.heads * self.size // keys

    def per_chunk(self, side: int) -> Tensor:
        return self.masks.new_empty(self.slots, self.heads, side, side)

    def per_document(self) -> Tensor:
        shape = (self.documents, self.heads, self.size, self.size)
        return self.masks.new_empty(shape, dtype=torch.float32)

    def states(self, forward: Walk, backward: Walk | None = None) -> None:
        directions = 1 if backward is None else 2
        enough = directions * self.documents * self.heads >= _ENOUGH_WALKS
        sizes, tiles = self._sizes(self.widest if enough else 32)
        wkv6_state_kernel[(self.documents * tiles, directions)](
            *(self.x, self.masks, forward, backward, self.bounds, self.length, sizes),
            BOTH=directions == 2,
            # A third stage of fp32 tiles would leave an RTX card no shared memory to spare.
            num_stages=2 if self.masks.dtype == torch.float32 else 3,
        )

    def output(self, states: Tensor) -> tuple[Tensor, Tensor]:
        y, scores = torch.empty_like(self.x.v), self.per_chunk(self.chunk)
        wkv6_output_kernel[(self.slots * self.heads,)](
            *(self.x, self.masks, states, scores, y, self.bounds, self.documents, self.length),
            self._sizes(self.chunk)[0],
            num_stages=1,
            # On Hopper this leaves room for a third program on each multiprocessor.
            maxnreg=168 if self.widest == self.size == 64 else None,
        )
        return y, scores

    def gradients(self, given: Given, *, of_parameters: bool) -> Gradients:
        r, k, v, w = self.x[:4]
        shape = (self.slots, self.heads, 2, self.size)
        dx = Gradients(
            torch.empty_like(r),
            torch.empty_like(k),
            torch.empty_like(v),
            None if w is None else torch.empty_like(w),
            r.new_zeros(shape, dtype=torch.float32) if of_parameters else None,
        )
        sizes, tiles = self._sizes(self.widest)
        wkv6_gradient_kernel[(self.slots * tiles,)](
            *(self.x, self.masks, given, dx, self.bounds, self.documents, self.length, sizes),
            num_stages=1,
        )
        return dx


class Wkv6(torch.autograd.Function):
    """Saves the inputs and each chunk's scores, which take as much memory as r in heads of 64."""

    @staticmethod
    def forward(
        ctx: Any, first: Tensor | None, bounds: Tensor | None, *inputs: Any
    ) -> tuple[Tensor, Tensor]:
        x = Inputs(*inputs)
        launch = _Launcher(x, bounds)
        states, last = launch.per_chunk(launch.size), launch.per_document()
        launch.states(Walk(x.v, first, states, last))
        y, scores = launch.output(states)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(first, bounds, scores, *x)
        return y, last

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, d_last: Tensor | None) -> tuple[Tensor | None, ...]:
        first, bounds, scores, *inputs = ctx.saved_tensors
        x = Inputs(*inputs)
        launch = _Launcher(x, bounds)
        dy = torch.zeros_like(x.v) if dy is None else dy.contiguous()
        d_last = None if d_last is None else d_last.contiguous()
        d_first = launch.per_document() if ctx.needs_input_grad[0] else None
        states, d_states = launch.per_chunk(launch.size), launch.per_chunk(launch.size)
        launch.states(Walk(x.v, first, states, None), Walk(dy, d_last, d_states, d_first))
        given = Given(dy, scores, states, d_states)
        dx = launch.gradients(given, of_parameters=any(ctx.needs_input_grad[-2:]))
        du, d_bias = (None, None) if dx.shares is None else dx.shares.sum(0).unbind(1)
        return d_first, None, dx.r, dx.k, dx.v, dx.w, d_bias, du
