# PYTHON=/path/to/python chooses the interpreter; PYTEST_ARGS=tests/unit narrows the tests.
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt

CANDIDATES := python3 python3.13 python3.12 python3.11 python3.10 /usr/bin/python3
SUITABLE := import sys, venv, ensurepip; sys.exit(sys.version_info < (3, 10))
PYTHON ?= $(shell for p in $(CANDIDATES); do $$p -c '$(SUITABLE)' 2>/dev/null && echo $$p && break; done)

.PHONY: demo test test-long soak simulate lint setup

demo: $(VENV)/.installed
	$(BIN)/torchpass demo

test: setup
	$(BIN)/pytest -m "not long" $(PYTEST_ARGS)

test-long: setup
	$(BIN)/pytest -m long $(PYTEST_ARGS)

# FAULTS=200 says how many; SEED=N repeats an earlier plan.
soak: setup
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m soak $(if $(FAULTS),--faults $(FAULTS)) $(if $(SEED),--seed $(SEED))

# SCHEDULES=1 SEED=N prints the transcript of one schedule.
simulate: setup
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m simulation.campaign $(or $(SCHEDULES),100000) $(SEED)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(VENV)/.installed-dev

$(BIN)/pip:
	@"$(PYTHON)" -c '$(SUITABLE)' 2>/dev/null || { \
		echo "Python 3.10+ with venv is needed: apt-get install python3-venv, or set PYTHON=/path/to/python" >&2; \
		exit 1; }
	"$(PYTHON)" -m venv $(VENV)

# torch goes first and alone, so that pip never downloads another release while it resolves the rest.
# Without numpy, torch warns at every import.
$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) torch
	$(INSTALL) numpy --editable .
	$(BIN)/python -m compileall -q torchpass_hpc launcher
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --editable '.[dev]'
	touch $@
