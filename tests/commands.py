"""Runs command lines as a user types them, but in this process: a new one takes six seconds."""

import runpy
import sys
from pathlib import Path
from unittest import mock

from rwkv_peft.cli.main import main

ROOT = Path(__file__).parent.parent


def run_command(words):
    """The exit status of `rwkv-peft ...` or `python SCRIPT ...`."""
    program, *arguments = map(str, words)
    if program == "rwkv-peft":
        return main(arguments)
    assert program == "python"
    with mock.patch.object(sys, "argv", arguments):
        try:
            runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
        except SystemExit as stop:
            return stop.code
    raise AssertionError(f"{arguments[0]} ended without an exit status")
