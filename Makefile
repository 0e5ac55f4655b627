# Each target makes the virtual environment it needs, except `gpu`, which installs nothing.
PYTHON ?= python3
VENV ?= .venv
REPORTS ?= reports
WORKERS ?= 2
BIN = $(VENV)/bin

.PHONY: demo test lint bench test-oldest test-install gpu clean

demo: $(VENV)/.core
	$(BIN)/fusedcomm demo

test: $(VENV)/.test
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.test
	$(BIN)/python -m pytest bench $(ARGS)

test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS='"torch==2.11.*" "triton==3.6.*"'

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
	$(PYTEST) tests/gpu || status=1; \
	$(PYTEST) bench || status=1; \
	exit $$status; } 2>&1 | tee $(REPORTS)/gpu.txt

clean:
	rm -rf .venv .venv-oldest build dist reports *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable . $(PINS)
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]' $(PINS)
	touch $@
