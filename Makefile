# PYTHON=/path/to/python chooses the interpreter; PYTEST_ARGS=tests/unit narrows the tests.
VENV := .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --constraint constraints.txt
# Tests on Slurm take turns in one process, while another runs the rest.
SIDE_BY_SIDE := --numprocesses 2 --dist loadgroup
CORE_TESTS := -m "not long" $(addprefix tests/unit/test_,torch_internals.py cuda_names.py state.py) \
	$(addprefix tests/local/test_,layouts.py checkpoints.py replicas.py) \
	tests/local/test_worker_faults.py::test_only_the_failed_rank_gets_a_new_process

define beside_own_torch
	test -x $(BIN)/python || "$(PYTHON)" -m venv --system-site-packages $(VENV)
	$(BIN)/python -m pip install $(1)
	$(BIN)/python -m pip install --editable '.[dev]'
endef

CANDIDATES := python3 python3.13 python3.12 python3.11 python3.10 /usr/bin/python3
SUITABLE := import sys, venv, ensurepip; sys.exit(sys.version_info < (3, 10))
PYTHON ?= $(shell for p in $(CANDIDATES); do $$p -c '$(SUITABLE)' 2>/dev/null && echo $$p && break; done)

.PHONY: demo test test-long test-gpu test-torch soak simulate lint setup

demo: $(VENV)/.installed
	$(BIN)/torchpass demo

test: setup
	$(BIN)/pytest $(SIDE_BY_SIDE) -m "not long" $(PYTEST_ARGS)

test-long: setup
	$(BIN)/pytest $(SIDE_BY_SIDE) -m long $(PYTEST_ARGS)

# On a node with GPUs, with PYTHON naming an interpreter whose torch is a CUDA build.
test-gpu: VENV := .venv-gpu
test-gpu:
	$(call beside_own_torch,torch)
	$(BIN)/pytest -s tests/gpu tests/unit/test_cuda_names.py $(PYTEST_ARGS)

# TORCH=2.10 chooses the release. It is installed unless PYTHON has it.
test-torch: VENV := .venv-$(TORCH)
test-torch:
	@test -n "$(TORCH)" || { echo "Name a release: make test-torch TORCH=2.10" >&2; exit 1; }
	$(call beside_own_torch,'torch==$(TORCH).*')
	$(BIN)/pytest $(SIDE_BY_SIDE) $(or $(PYTEST_ARGS),$(CORE_TESTS))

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
