"""Runs independent work on the card beside the main stream's."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


@contextmanager
def alongside(device: torch.device) -> Iterator[Callable[[], None]]:
    """Work in the block runs beside what follows it, until the function yielded is called.

    It must allocate nothing, and the tensors that it uses must stay alive until that call.
    """
    if device.type != "cuda":
        yield lambda: None
        return
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        yield lambda: main.wait_stream(side)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
