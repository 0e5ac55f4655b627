# Each target makes the virtual environment it needs, except `gpu`, which installs nothing.
PYTHON ?= python3
VENV ?= .venv
REPORTS ?= reports
WORKERS ?= 2
BIN = $(VENV)/bin
NEEDS = tests/standin/requirements.py

.PHONY: demo test test-full test-quick test-standin test-standin-full on-standin lint bench \
	test-oldest test-install gpu clean

demo: $(VENV)/.core
	$(BIN)/fusedcomm demo

test: SELECTION = not full
test test-full: $(VENV)/.test
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal -m '$(SELECTION)' $(ARGS)

test-quick: $(VENV)/.test
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal @tests/quick.txt $(ARGS)

# The stand-in needs one exact torch. It gets an environment of its own unless VENV has that.
test-standin: SELECTION = not full
test-standin test-standin-full: MISSING = $(shell CXX='$(CXX)' $(PYTHON) $(NEEDS) machine)
test-standin test-standin-full: OTHER_TORCH = $(shell $(BIN)/python $(NEEDS) packages 2>&1 || echo none)
test-standin test-standin-full:
	$(if $(MISSING),$(error $(MISSING)))
	$(MAKE) on-standin VENV=$(if $(OTHER_TORCH),.venv-standin,$(VENV)) \
		PINS='$(shell $(PYTHON) $(NEEDS) pins)' SELECTION='$(SELECTION)'

# The programs go first and alone, so that their output is seen.
on-standin: PYTEST = tests/standin/run $(BIN)/python -m pytest -m '$(SELECTION)'
on-standin: PROGRAMS = tests/standin/checks/test_programs.py
on-standin: $(VENV)/.test
	$(MAKE) --silent -j $(WORKERS) -C tests/standin PYTHON=$(abspath $(BIN))/python
	$(PYTEST) -s $(PROGRAMS)
	$(PYTEST) -n $(WORKERS) --dist worksteal -rfEx tests/standin/checks tests/gpu \
		tests/test_torch_contract.py::test_cuda_and_nccl \
		--ignore $(PROGRAMS) $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.test
	$(BIN)/python -m pytest bench $(ARGS)

test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS='"torch==2.11.*" "triton==3.6.*" \
		"transformers==5.0.*" "accelerate==1.10.*" "lightning==2.5.0.*"'

test-install: $(VENV)/.core
	sh tests/install.sh $(BIN)/python

# For a machine that has torch, Triton and the test packages, and perhaps no network. The benchmarks
# get a process of their own: after a test has used the profiler, every launch is slower.
gpu: SHELL = bash
gpu: PYTEST = $(PYTHON) -m pytest -m gpu -rfEs --tb=short --durations=10 -p no:cacheprovider
gpu:
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make gpu: no GPU found")'
	mkdir -p $(REPORTS)
	set -o pipefail; export PYTHONUNBUFFERED=1; status=0; { \
	$(PYTHON) -m fusedcomm check || status=1; \
	$(PYTEST) tests/gpu tests/test_torch_contract.py || status=1; \
	$(PYTEST) bench || status=1; \
	exit $$status; } 2>&1 | tee $(REPORTS)/gpu.txt

clean:
	rm -rf .venv .venv-oldest .venv-standin build tests/standin/build dist reports *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable . $(PINS)
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]' $(PINS)
	touch $@
