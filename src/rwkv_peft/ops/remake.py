"""Lets a linear layer drop a cheap input after the forward pass and make it again in backward."""

from collections.abc import Callable, Sequence

from torch import Tensor

# Gives the outputs with these indices again.
Make = Callable[[Sequence[int]], Sequence[Tensor]]


class _Maker:
    """Runs `make` once for all the claimed outputs, and lets go of each when it is taken."""

    def __init__(self, make: Make) -> None:
        self.make = make
        self.claimed: set[int] = set()
        self.made: dict[int, Tensor] = {}

    def take(self, index: int) -> Tensor:
        if index not in self.made:
            wanted = sorted(self.claimed)
            self.made = dict(zip(wanted, self.make(wanted), strict=True))
        return self.made.pop(index)


def offer_remake(outputs: Sequence[Tensor], make: Make) -> None:
    """Declares that `make` gives `outputs` again."""
    maker = _Maker(make)
    for index, output in enumerate(outputs):
        output.__dict__["remake"] = (maker, index)


def claim_remake(x: Tensor) -> Callable[[], Tensor] | None:
    """A function that gives `x` again, if its producer offered one."""
    offer: tuple[_Maker, int] | None = getattr(x, "remake", None)
    if offer is None:
        return None
    maker, index = offer
    maker.claimed.add(index)
    return lambda: maker.take(index)
