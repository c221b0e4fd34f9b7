"""Runs that signal themselves at a chosen moment. Each is forked from one warmed-up server."""

import multiprocessing
import os
import signal
import sys
from dataclasses import dataclass

from rwkv_peft.cli.main import main

_PRELOADED = [
    "pytest",
    "rwkv_peft.cli.train",
    "rwkv_peft.training.run",
    "rwkv_peft.training.ending",
    "matplotlib.figure",
    "matplotlib.backends.backend_agg",
    __name__,
]


@dataclass(frozen=True)
class Moment:
    """`delay` seconds after the run's nth opening, renaming or deleting of a file under `path`."""

    number: int
    path: str
    nth: int
    delay: float = 0.0


def run_forked(words, moment=None):
    """The exit status; minus the signal's number if the run died of it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    process = context.Process(target=_run, args=(words, moment))
    process.start()
    process.join()
    return process.exitcode


def _run(words, moment):
    seen = 0

    def send(*_):
        os.kill(os.getpid(), moment.number)

    def watch(event, arguments):
        nonlocal seen
        if event in ("open", "os.rename", "os.remove") and moment.path in str(arguments[0]):
            seen += 1
            if seen == moment.nth and moment.delay:
                signal.signal(signal.SIGALRM, send)
                signal.setitimer(signal.ITIMER_REAL, moment.delay)
            elif seen == moment.nth:
                send()

    if moment:
        sys.addaudithook(watch)
    sys.exit(main(words))
