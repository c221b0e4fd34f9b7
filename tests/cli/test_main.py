import errno
import io
import json
import logging
import subprocess
import sys

import pytest

from rwkv_peft.cli.main import SUBCOMMANDS, main, run_script
from rwkv_peft.errors import UserError
from rwkv_peft.terminal import printable

HELP_EVERYTHING = """
import contextlib, json, sys
from rwkv_peft.cli.main import SUBCOMMANDS, main
for name in SUBCOMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
    main([name, "--no_such_flag"])
print(json.dumps(sorted({name.split(".")[0] for name in sys.modules})))
"""


def test_help_and_wrong_flags_import_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-c", HELP_EVERYTHING], capture_output=True, text=True, check=True
    )
    assert all(f"usage: rwkv-peft {name}" in result.stdout for name in SUBCOMMANDS)
    imported = set(json.loads(result.stdout.splitlines()[-1]))
    assert not imported & {"torch", "lightning", "numpy", "triton", "matplotlib"}


def test_the_overview_lists_every_command(capsys):
    assert main([]) == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line[:1] == " "]
    assert listed == list(SUBCOMMANDS)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "Did you mean train?"),
        (["train", "--load_modle", "a"], "Did you mean --load_model?"),
        (["train", "--ctx_len"], "expected one argument"),
        (["train", "stray"], "unrecognized arguments: stray"),
        (["train"], "Add --data_file"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(words, message, capsys):
    assert main(words) == 2
    captured = capsys.readouterr()
    (line,) = captured.err.splitlines()
    assert line.startswith("error: ") and message in line
    assert not captured.out


@pytest.mark.parametrize(
    ("raised", "status", "line"),
    [
        (UserError("100% \x1b[2Jwrong"), 2, "error: 100% \\x1b[2Jwrong"),
        (OSError(errno.ENOSPC, "No space left", "a.pth"), 1, "error: a.pth: No space left"),
        (KeyboardInterrupt(), 130, "Interrupted."),
    ],
)
def test_failures_become_a_line_and_a_status(raised, status, line, capsys):
    def run(args):
        logging.getLogger("rwkv_peft.anything").warning("careful")
        raise raised

    assert run_script(lambda parser: None, run, []) == status
    assert capsys.readouterr().err.splitlines() == ["warning: careful", line]


def test_a_fault_of_ours_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        run_script(lambda parser: None, lambda args: 1 / 0, [])


def test_printable_keeps_text_and_spells_out_controls():
    assert printable("a\tb\n你好 👩‍🔬") == "a\tb\n你好 👩‍🔬"
    assert printable("\x1b]0;x\x07\r\x9b\u202e\udc80") == r"\x1b]0;x\x07\r\x9b\u202e\udc80"


def test_text_that_the_terminal_cannot_encode_is_escaped(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii", "surrogateescape")
    monkeypatch.setattr(sys, "stdout", stream)
    assert run_script(lambda parser: None, lambda args: print("café"), []) == 0
    assert stream.buffer.getvalue() == b"caf\\xe9\n"
