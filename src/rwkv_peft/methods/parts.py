"""Which part of a model, in the words of `--lora_parts`, each tensor belongs to."""

import re
from collections.abc import Iterable

# The first match counts.
_PARTS = {
    "unused": re.compile(r"blocks\.0\.att\.v[012]"),
    "state": re.compile(r"blocks\.\d+\.att\.time_state"),
    "ln": re.compile(r"blocks\.\d+\.(ln\d|att\.ln_x)\..+"),
    "att": re.compile(r"blocks\.\d+\.att\.\w+\.weight"),
    "ffn": re.compile(r"blocks\.\d+\.ffn\.\w+\.weight"),
    "time": re.compile(r"blocks\.\d+\.(att|ffn)\.\w+"),
    "ln_out": re.compile(r"ln_out\..+"),
    "emb": re.compile(r"emb\.weight"),
    "head": re.compile(r"head\.weight"),
}


def part_of(name: str) -> str:
    """att and ffn are the linear layers' weights. What no base model holds is "adapter"."""
    return next((part for part, pattern in _PARTS.items() if pattern.fullmatch(name)), "adapter")


def linear_of(name: str) -> str | None:
    """The block's linear layer whose weight this is: those are what is adapted and quantized."""
    return name.removesuffix(".weight") if part_of(name) in ("att", "ffn") else None


def layer_of(name: str) -> int:
    return int(name.split(".")[1])


def holds_states(names: Iterable[str]) -> bool:
    return any(part_of(name) == "state" for name in names)


def state_names(n_layer: int) -> list[str]:
    return [f"blocks.{layer}.att.time_state" for layer in range(n_layer)]
