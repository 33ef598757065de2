PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# What each target installs beyond what a run needs.
EXTRAS_test := [test,onnxruntime,transformers]
EXTRAS_lint := [lint]

# The oldest and the newest torch that opperf supports. On Linux, these are their CUDA builds.
TORCHES ?= 2.9.1 2.14.1
TESTS ?= tests

.PHONY: run test test-all lint install test-torches gpu-check

run: $(VENV)/installed-run
	$(BIN)/python -m benchmark.opperf --preset quick --force -o results/quick.md -o results/quick.csv -o results/quick.json -o results/quick.html

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -n 2 -q -m 'not slow' $(TESTS)

# MARKS=slow runs only what `make test` leaves out.
test-all: $(VENV)/installed-test
	$(BIN)/python -m pytest -n 2 -q -m '$(MARKS)' $(TESTS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-torches: $(TORCHES:%=$(VENV)-torch-%/installed)
	for torch in $(TORCHES); do $(VENV)-torch-$$torch/bin/python -m pytest -n 2 -q $(TESTS) || failed=1; done; exit $${failed:-0}

# With the torch that $(PYTHON) already has. Nothing is installed.
gpu-check:
	$(PYTHON) studies/gpu_check.py $(FLAGS)

.PRECIOUS: $(VENV)-torch-%/installed
$(VENV)-torch-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'torch==$*' --editable '.$(EXTRAS_test)'
	touch $@

install: $(VENV)/installed-test $(VENV)/installed-lint

$(VENV)/installed-%: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "opperf needs Python 3.11 or newer; try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.$(EXTRAS_$*)'
	touch $@
