"""Runs independent work on the card beside the main stream's."""

import functools
from collections.abc import Callable

import torch


def alongside(device: torch.device, work: Callable[[], object]) -> Callable[[], None]:
    """Runs `work` beside whatever is queued next, until the function returned is called.

    That function holds on to `work`, and so to its tensors, whose memory must not be reused before.
    """
    if device.type != "cuda":
        work()
        return lambda: None
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        work()

    def join(_held: object = work) -> None:
        main.wait_stream(side)

    return join


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
