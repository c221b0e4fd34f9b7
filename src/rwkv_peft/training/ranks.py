"""How the ranks agree. It happens on the host, so that no card waits for it."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import distributed

from rwkv_peft.errors import UserError


class Ranks:
    """Every rank must make every call, in the same order."""

    def __init__(self, rank: int, count: int) -> None:
        self.rank, self.count = rank, count
        self._group = None
        if count > 1:
            # Only a rank outside the new group would get something else.
            self._group = cast(distributed.ProcessGroup, distributed.new_group(backend="gloo"))

    def close(self) -> None:
        """Ends gloo's threads. One that frees a tensor while Python exits aborts the process."""
        if self._group is not None:
            distributed.destroy_process_group(self._group)
            del self._group

    def sums(self, values: Sequence[float]) -> list[float]:
        if self._group is None:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(totals, group=self._group)
        return totals.tolist()

    def first_text(self, text: str) -> str:
        """The text of the first rank that has one."""
        texts = [text] * self.count
        if self._group is not None:
            distributed.all_gather_object(texts, text, group=self._group)
        return next(filter(None, texts), "")

    def on_first[T](self, action: Callable[[], T]) -> T:
        """Rank 0 acts while the others wait. All get its result, or raise its UserError."""
        if self._group is None:
            return action()
        outcome: list[T | UserError | None] = [None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except UserError as error:
                outcome[0] = error
        distributed.broadcast_object_list(outcome, src=0, group=self._group)
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return cast(T, outcome[0])
