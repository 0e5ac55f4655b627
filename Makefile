# Each target makes the virtual environment it needs, except `gpu`, which installs nothing.
PYTHON ?= python3
VENV ?= .venv
REPORTS ?= reports
BIN = $(VENV)/bin

.PHONY: demo test lint bench test-oldest test-install gpu clean

demo: $(VENV)/.core
	$(BIN)/fusedcomm demo

test: $(VENV)/.test
	$(BIN)/python -m pytest $(ARGS)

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

# For a machine that has torch, Triton and the test packages, and perhaps no network.
gpu:
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make gpu: no GPU found")'
	mkdir -p $(REPORTS)
	$(PYTHON) -m pytest tests/gpu bench -m gpu -rfEs -p no:cacheprovider > $(REPORTS)/gpu.txt 2>&1; \
	status=$$?; cat $(REPORTS)/gpu.txt; exit $$status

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
