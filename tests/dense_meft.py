"""MEFT written plainly: whole matrices, a mask, autograd and torch's AdamW."""

import math

import torch

from tests.stepping import joined, plain_backward
from tests.tiny import model_from


def dense_branch(x, tables, topk, experts):
    scores = x @ tables["key"].T
    neurons, gates = scores.shape[-1], 1
    if experts:
        logits = x @ tables["router"].T
        chosen = logits >= logits.sort(descending=True).values[..., experts - 1, None]
        group = torch.arange(neurons) % round(math.sqrt(neurons))
        scores, gates = scores * chosen[..., group], logits.sigmoid()[..., group]
    if 0 < topk < neurons:
        scores = scores * (scores >= scores.sort(descending=True).values[..., topk - 1, None])
    return (scores.relu() ** 2 * gates) @ tables["value"]


class DenseMeft:
    """A frozen model of `tensors`, with hooks that add the branches whose tables are in `start`."""

    def __init__(self, tensors, start, topk, experts=0):
        states = {name: t for name, t in start.items() if name.endswith("time_state")}
        self.model = model_from(tensors | states).requires_grad_(False)
        self.trained = {
            name: (self.model.get_parameter(name) if name in states else t.clone()).requires_grad_()
            for name, t in start.items()
        }
        for layer, block in enumerate(self.model.blocks):
            prefix = f"blocks.{layer}.ffn.meft."
            own = {n.removeprefix(prefix): t for n, t in self.trained.items() if prefix in n}
            if own:
                self._attach(block.ffn, own, topk, experts)

    @staticmethod
    def _attach(ffn, tables, topk, experts):
        inputs = []
        ffn.key.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
        ffn.value.register_forward_hook(
            lambda _, __, out: out + dense_branch(inputs.pop(), tables, topk, experts)
        )

    def train(self, steps, lr, weight_decay, eps, grad_clip):
        """Each step's loss and gradient norm. Rows without a gradient are put back as they were."""
        optimizer = torch.optim.AdamW(self.trained.values(), lr, (0.9, 0.99), eps, weight_decay)
        tables, outcomes = [t for name, t in self.trained.items() if ".meft." in name], []

        def values(table):
            state = optimizer.state[table]
            moments = (state.get(key, torch.zeros_like(table)) for key in ("exp_avg", "exp_avg_sq"))
            return [table.data, *moments]

        for batches in steps:
            optimizer.zero_grad()
            loss = plain_backward(self.model, joined(batches))
            norm = torch.nn.utils.clip_grad_norm_(self.trained.values(), grad_clip)
            before = [[value.clone() for value in values(table)] for table in tables]
            optimizer.step()
            for table, old in zip(tables, before, strict=True):
                resting = ~table.grad.any(1)
                for value, earlier in zip(values(table), old, strict=True):
                    value[resting] = earlier[resting]
            outcomes.append((loss, float(norm)))
        return outcomes
