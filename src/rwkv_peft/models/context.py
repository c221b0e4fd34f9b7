"""What every layer needs to know about the forward pass that it is part of."""

from dataclasses import dataclass

from torch import Tensor, nn

from rwkv_peft.ops.backend import Backend
from rwkv_peft.ops.dropout import Dropout


@dataclass(frozen=True)
class Context:
    """Made once per forward pass. A recomputed block sees the same one, so the same dropout."""

    backend: Backend  # of the recurrence
    fused: bool  # whether the work around it runs on Triton kernels
    bounds: Tensor | None  # [S + 1] offsets of packed documents
    first: Tensor  # [B, T], true where a row or a document starts
    seed: Tensor | None  # None turns dropout off
    carry: bool  # whether the caller wants the final state
    remake: bool = True  # whether mixed inputs are made again in backward instead of stored
    memos: dict[nn.Module, list[Tensor]] | None = None  # in a recomputed block: `LowRank.memo`

    def dropout(self, probability: float, salt: int) -> Dropout | None:
        if self.seed is None or probability == 0:
            return None
        return Dropout(probability, self.seed, salt)
