import io
import re
import runpy
import shlex
import shutil

import pytest

from rwkv_peft.cli.main import subcommand_parser
from rwkv_peft.config.files import read_config
from tests.commands import ROOT, run_command
from tests.tiny import save_tiny

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def commands(page):
    text = "".join(blocks(page, "(?:bash|sh)")).replace("\\\n", "")
    return [words for line in text.splitlines() if (words := shlex.split(line, comments=True))]


def test_every_command_of_the_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    save_tiny(tmp_path / "base.pth", "7", n_embd=64, head_size=64)
    shutil.copy(ROOT / "demo/data/held_out.jsonl", "chats.jsonl")
    for words in commands(README):
        if words[0] in ("rwkv-peft", "python"):
            assert run_command(words) == 0, words
        elif words != ["source", ".venv/bin/activate"]:
            # Installing is too slow for a test, so the script that calls the tests does it.
            assert shlex.join(words) in (ROOT / ".ci/run").read_text()
    assert {"merged.pth", "tuned.gguf"} <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_uses_flags_and_links_that_exist(page):
    for words in commands(page):
        if words[0] == "rwkv-peft":
            known = subcommand_parser(words[1])[0]._option_string_actions
            assert {w.split("=")[0] for w in words if w.startswith("--")} <= set(known), words
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_the_readme_lists_every_page():
    text = README.read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text] == []


def test_the_example_configuration_is_read(tmp_path):
    (example,) = blocks(ROOT / "docs/configuration.md", "yaml")
    (tmp_path / "task.yaml").write_text(example)
    assert read_config(tmp_path / "task.yaml")["lr_init"] == 1e-4


def test_the_flag_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs/write_flags.py"))["page"]()
    assert (ROOT / "docs/flags.md").read_text("utf-8") == page, "run `make flags`"
