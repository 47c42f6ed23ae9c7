# PYTHON=/path/to/python chooses the interpreter; PYTEST_ARGS=tests/unit narrows the tests.
# TEST_REFERENCES=DIR keeps torchrun's results from one run to the next.
VENV := .venv
FRAMEWORKS := .venv-frameworks
GPU_WHEELS := build/wheels
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --constraint constraints.txt
# Tests on Slurm take turns in one process, while another runs the rest.
SIDE_BY_SIDE := --numprocesses 2 --dist loadgroup
CORE_TESTS := -m "not long" tests/unit/library tests/local/transparent \
	$(addprefix tests/local/test_,layouts.py checkpoints.py replicas.py torch_releases.py) \
	tests/local/test_worker_faults.py::test_only_the_failed_rank_gets_a_new_process
LONG_CORE_TESTS := -m long $(addprefix tests/local/test_,layouts.py nccl_order.py torch_releases.py) \
	-k 'hsdp or unused-hook or nccl_order or torch_releases'

CANDIDATES := python3 python3.13 python3.12 python3.11 python3.10 /usr/bin/python3
SUITABLE := import sys, venv, ensurepip; sys.exit(sys.version_info < (3, 10))
PYTHON ?= $(shell for p in $(CANDIDATES); do $$p -c '$(SUITABLE)' 2>/dev/null && echo $$p && break; done)

.PHONY: demo install-site cluster test test-unit test-long test-gpu test-torch soak simulate lint setup
.PHONY: test-frameworks test-frameworks-quick setup-frameworks bench bench-scale gpu-wheels gpu-table test-newest-slurm

demo: $(VENV)/.installed
	$(BIN)/torchpass demo

# For admins: the command without torch, and Slurm's plugin. docs/site.md has the variables.
install-site: SITE_VENV ?= /opt/torchpass
install-site:
	slurm/install-command "$(PYTHON)" "$(SITE_VENV)"
	$(MAKE) -C slurm install TORCHPASS="$(abspath $(SITE_VENV))/bin/torchpass"

# Needs root and Slurm's programs, and says which.
cluster: $(VENV)/.installed
	@PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m support.cluster_shell

test: setup
	$(BIN)/pytest $(SIDE_BY_SIDE) -m "not long" $(PYTEST_ARGS)

test-unit: setup
	$(BIN)/pytest --numprocesses 2 -m "not long" $(or $(PYTEST_ARGS),tests/unit)

test-long: setup
	$(BIN)/pytest $(SIDE_BY_SIDE) -m long $(PYTEST_ARGS)

# The whole cluster suite in a root of Debian testing, or of DEBIAN_SUITE. Needs root and debootstrap.
test-newest-slurm: setup
	TORCHPASS_REQUIRE_CLUSTER=1 tests/support/newest-slurm build/debian-$(or $(DEBIAN_SUITE),testing) $(BIN)/python \
		$(BIN)/pytest $(or $(PYTEST_ARGS),tests/cluster)

# On a node with a GPU, where python3 or PYTHON has a CUDA build of torch. docs/gpus.md has the variables.
test-gpu: VENV := .venv-gpu
test-gpu:
	"$(if $(filter file,$(origin PYTHON)),python3,$(PYTHON))" tests/gpu/environment.py install $(VENV) \
		$(addprefix --wheels=,$(or $(WHEELS),$(wildcard $(GPU_WHEELS))))
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m gpu $(CASES) \
		$(addprefix --device=,$(DEVICE)) $(addprefix --results=,$(RESULTS)) $(addprefix --minutes=,$(MINUTES))

# For `make test-gpu` on a node with no network.
gpu-wheels: $(VENV)/.installed
	$(BIN)/python tests/gpu/environment.py download $(or $(WHEELS),$(GPU_WHEELS)) \
		$(addprefix --processor=,$(PROCESSOR)) $(if $(PYTHONS),--pythons $(PYTHONS))

gpu-table: $(VENV)/.installed
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m gpu.page

# TORCH=2.16 chooses the release. Unless PYTHON has it, uv installs it, which shares its files between environments.
test-torch: VENV := .venv-$(TORCH)
test-torch:
	@test -n "$(TORCH)" || { echo "Name a release: make test-torch TORCH=2.16" >&2; exit 1; }
	test -x $(BIN)/python || "$(PYTHON)" -m venv --system-site-packages $(VENV)
	if "$(PYTHON)" -m pip show torch 2>/dev/null | grep -q '^Version: $(TORCH)\b'; then \
		$(BIN)/python -m pip install --editable '.[dev]'; \
	else \
		$(BIN)/python -m pip install uv && \
		$(BIN)/python -m uv pip install --compile-bytecode --python $(BIN)/python 'torch==$(TORCH).*' --editable '.[dev]'; \
	fi
	$(BIN)/pytest $(SIDE_BY_SIDE) $(or $(PYTEST_ARGS),$(CORE_TESTS))
	$(if $(PYTEST_ARGS),,$(BIN)/pytest $(SIDE_BY_SIDE) $(LONG_CORE_TESTS))

test-frameworks: setup-frameworks
	$(FRAMEWORKS)/bin/python -m pytest $(or $(PYTEST_ARGS),tests/frameworks)

test-frameworks-quick: setup-frameworks
	$(FRAMEWORKS)/bin/python -m pytest --numprocesses 2 tests/frameworks/test_drains.py $(PYTEST_ARGS)

# FAULTS=200 says how many; SEED=N repeats an earlier plan; FILES=1 also compares the output files.
soak: setup
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m soak $(if $(FAULTS),--faults $(FAULTS)) $(if $(SEED),--seed $(SEED)) $(if $(FILES),--files)

# SCHEDULES=1 SEED=N prints the transcript of one schedule.
simulate: setup
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m simulation.campaign $(or $(SCHEDULES),100000) $(SEED)

# Needs root, Slurm and iperf3. ROWS="kill drain" chooses what is measured; ROWS=--help lists it.
bench: .venv-bench/.installed
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m benchmarks $(ROWS)
	.venv-bench/bin/python -m benchmarks.page

# SCALE_ARGS=coordinator or SCALE_ARGS=agents runs one half. The 64 real agents need about 16 GB.
bench-scale: setup
	$(BIN)/python -m benchmarks.scale $(SCALE_ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(VENV)/.installed-dev

setup-frameworks: $(FRAMEWORKS)/.installed

$(BIN)/pip:
	@"$(PYTHON)" -c '$(SUITABLE)' 2>/dev/null || { \
		echo "Python 3.10+ with venv is needed: apt-get install python3-venv, or set PYTHON=/path/to/python" >&2; \
		exit 1; }
	"$(PYTHON)" -m venv $(VENV)

# torch goes first and alone, so that pip never downloads another release while it resolves the rest.
# Without numpy, torch warns at every import.
$(VENV)/.installed: pyproject.toml constraints.txt $(wildcard torchpass_hpc/guard/native/*.[ch]) | $(BIN)/pip
	$(INSTALL) torch
	$(INSTALL) numpy --editable .
	$(BIN)/python -m compileall -q torchpass_hpc launcher
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --editable '.[dev]'
	touch $@

# Borrows torch, pip, the test tools and this package from the development environment.
# Most of the frameworks' modules are never imported, so the tests compile those that are.
$(FRAMEWORKS)/.installed: tests/frameworks/requirements.txt pyproject.toml | $(VENV)/.installed-dev
	$(BIN)/python -m venv --clear --without-pip $(FRAMEWORKS)
	packages=$$(echo $(VENV)/lib/python*/site-packages); \
		echo "import os, site, sys; site.addsitedir(os.path.join(os.path.dirname(sys.prefix), '$$packages'))" \
		>$(FRAMEWORKS)/$${packages#$(VENV)/}/development.pth
	for command in torchpass torchpass-run; do \
		sed 's|/$(BIN)/python|/$(FRAMEWORKS)/bin/python|' $(BIN)/$$command >$(FRAMEWORKS)/bin/$$command && \
		chmod +x $(FRAMEWORKS)/bin/$$command || exit; done
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(FRAMEWORKS)/bin/python -m pip install --quiet --requirement $< \
		--no-deps --no-compile --ignore-installed --ignore-requires-python
	touch $@

.venv-bench/.installed: benchmarks/install-peers $(VENV)/.installed
	benchmarks/install-peers $(BIN)/python .venv-bench
	touch $@
