# `make demo` and `make test` install what they need into $(VENV).
VENV ?= .venv
PYTHON ?= python3
# Each test process holds its own torch, so more than a few gain little.
JOBS ?= 2

BIN := $(abspath $(VENV))/bin
IN_VENV := PATH="$(BIN):$$PATH"

.PHONY: install demo test lint flags

install: $(VENV)/.installed

demo: $(VENV)/.installed
	@$(IN_VENV) demo/tour.sh

test: $(VENV)/.installed-dev
	$(IN_VENV) OMP_NUM_THREADS=1 pytest -q -n $(JOBS) --dist worksteal

lint: $(VENV)/.installed-dev
	$(IN_VENV) ruff check .
	$(IN_VENV) ruff format --check .
	$(IN_VENV) mypy

flags: $(VENV)/.installed
	$(IN_VENV) python docs/write_flags.py

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' || \
		{ echo "rwkv-peft needs Python 3.15 or later: make PYTHON=python3.15 ..." >&2; exit 2; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/pyvenv.cfg
	@echo "Installing into $(VENV). The first time, torch is a download of several GB."
	"$(BIN)/python" -m pip install --quiet --disable-pip-version-check -e .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/pyvenv.cfg
	@echo "Installing into $(VENV), with the test tools."
	"$(BIN)/python" -m pip install --quiet --disable-pip-version-check -e '.[dev]'
	@touch $@ $(VENV)/.installed
