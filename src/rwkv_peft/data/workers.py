"""Spreads work that holds the interpreter's lock over forked processes.

Forking shares the tokenizer's tables, and does not import the user's script again. Unlike the
standard pools, these workers end when their parent is killed, and so let go of the cache's lock.
"""

import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from multiprocessing import current_process, get_context
from multiprocessing.connection import Connection
from typing import Any

_ITEMS_BEFORE_FORKING = 4
_MAX_WORKERS = 4  # the parent, which reads and parses, cannot feed more


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterator[Item]
) -> Iterator[Result]:
    """Like `map`. Each worker holds one item at a time, so memory stays flat."""
    cores = 1
    if sys.platform == "linux" and not current_process().daemon:  # a daemon may have no children
        cores = len(os.sched_getaffinity(0))
    yield from map(function, islice(items, _ITEMS_BEFORE_FORKING if cores > 1 else None))
    for item in items:
        yield from _in_workers(function, chain([item], items), min(cores + 1, _MAX_WORKERS))


def _in_workers[Item, Result](
    function: Callable[[Item], Result], items: Iterator[Item], count: int
) -> Iterator[Result]:
    context = get_context("fork")
    pipes, workers = [], []
    try:
        for _ in range(count):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            with theirs:
                worker = context.Process(target=_serve, args=(function, theirs, pipes), daemon=True)
                worker.start()
            workers.append(worker)
        busy: deque[Connection] = deque()
        for number, item in enumerate(items):
            done = [_result(busy.popleft())] if number >= count else []
            busy.append(pipes[number % count])
            busy[-1].send(item)
            yield from done
        yield from map(_result, busy)
    finally:
        for pipe in pipes:
            pipe.close()
        for worker in workers:
            worker.join()


def _result(pipe: Connection) -> Any:
    result = pipe.recv()
    if isinstance(result, Exception):
        raise result
    return result


def _serve(function: Callable[[Any], Any], pipe: Connection, inherited: list[Connection]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    for parents_end in inherited:
        parents_end.close()
    with suppress(EOFError, OSError):  # the parent has closed its end
        while True:
            item = pipe.recv()
            try:
                result = function(item)
            except Exception as error:
                result = error
            pipe.send(result)
