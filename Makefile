# Each target makes the virtual environment it needs, except `gpu`, which installs nothing.
PYTHON ?= python3
VENV ?= .venv
REPORTS ?= reports
WORKERS ?= 2
BIN = $(VENV)/bin
NEEDS = tests/standin/requirements.py
RELEASES ?= 2.11 2.12 2.13 2.14 2.15 2.16
CPU_BUILD ?= 2.13.0+cpu
GPU_PARTS = check speed kernels training collectives wires frameworks pack fusion

.PHONY: demo test test-full test-quick test-standin test-standin-full on-standin lint bench \
	test-short test-cpu test-releases test-oldest test-install gpu $(GPU_PARTS:%=gpu-%) clean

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
		PINS='-r tests/standin/requirements.txt' SELECTION='$(SELECTION)'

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
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: $(VENV)/.test
	$(BIN)/python -m pytest bench $(ARGS)

test-short: $(VENV)/.short
	$(BIN)/python -c 'import torch; print("torch", torch.__version__)'
	$(BIN)/python -m pytest -n $(WORKERS) @tests/short.txt $(ARGS)

# PyPI has no CPU builds for x86-64 Linux: name PyTorch's index in PIP_EXTRA_INDEX_URL.
test-cpu:
	$(MAKE) test-short VENV=.venv-cpu PINS='"torch==$(CPU_BUILD)"'

# An environment takes 5 GB, so each goes once its tests have passed.
test-releases:
	set -e; for release in $(RELEASES); do \
		$(MAKE) test-short VENV=.venv-$$release PINS="'torch==$$release.*'"; \
		rm -rf .venv-$$release; \
	done

test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS='"torch==2.11.*" "triton==3.6.*" \
		"transformers==5.0.*" "accelerate==1.10.*" "lightning==2.5.0.*"'

test-install: $(VENV)/.core
	sh tests/install.sh $(BIN)/python

# For a machine that has the dependencies and pytest, and perhaps no network. The most telling part
# comes first. Each is a process of its own: after a test has used the profiler, launches are slower.
GPU_TEST = -m pytest -m gpu -v -rfEs --tb=short --durations=5 -p no:cacheprovider
gpu-check: PART = -m fusedcomm check
gpu-speed: PART = $(GPU_TEST) -s bench/test_pack.py::test_gpu_bandwidth bench/test_gpu_step.py
gpu-kernels: PART = $(GPU_TEST) tests/gpu/test_kernels.py tests/test_torch_contract.py
gpu-training: PART = $(GPU_TEST) tests/gpu/test_{training,tables,compile,checkpoints}.py
gpu-collectives: PART = $(GPU_TEST) tests/gpu/test_{collectives,ragged,faults,commands}.py
gpu-wires: PART = $(GPU_TEST) tests/gpu/test_{wires,optimizers,owners_and_masters}.py
gpu-frameworks: PART = $(GPU_TEST) tests/gpu/test_frameworks.py
gpu-pack: PART = $(GPU_TEST) -s bench/test_pack.py::test_gpu{,_channels_last}
gpu-fusion: PART = $(GPU_TEST) -s bench/test_fusion.py

gpu:
	$(MAKE) --keep-going --jobs=1 $(GPU_PARTS:%=gpu-%)

# A part that is still running after 460 s is interrupted, and prints what it has.
$(GPU_PARTS:%=gpu-%): SHELL = bash
$(GPU_PARTS:%=gpu-%): gpu-%:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make $@: no GPU found")'
	@mkdir -p $(REPORTS)
	set -o pipefail; PYTHONUNBUFFERED=1 timeout --signal=INT --kill-after=10 460 \
		$(PYTHON) $(PART) 2>&1 | tee $(REPORTS)/$@.txt

clean:
	rm -rf .venv .venv-* build tests/standin/build dist reports *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable . $(PINS)
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]' $(PINS)
	touch $@ $(VENV)/.core

$(VENV)/.short: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[hdf5]' pytest-xdist $(PINS)
	touch $@
