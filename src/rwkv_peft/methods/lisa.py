"""LISA: a few layers train at a time, drawn afresh every so many optimizer steps."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Lisa:
    n_layer: int
    layers: int
    period: int

    def draw(self, seed: int, step: int) -> set[int]:
        """The layers of optimizer step `step`, from 0: the same on every rank and on resume."""
        generator = random.Random(f"lisa {seed} {step // self.period}")
        # random() is the one method whose stream Python keeps from release to release.
        return set(sorted(range(self.n_layer), key=lambda _: generator.random())[: self.layers])
