PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow test-faults test-gpu lint protos

install: .venv/.installed  ## Create .venv with everything in it

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "prefixgate needs Python 3.11 or later; try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install  ## Show cold, warm and other-tenant requests on a real model
	$(BIN)/prefixgate demo

test: install  ## The tests that need only Python and gcc
	$(BIN)/pytest

test-slow: install  ## The rest: faults, Redis topologies, Helm, images, packaging
	$(BIN)/pytest -m slow

test-faults: install  ## Each fault on each Redis topology, five times over, in a seeded order
	FAULT_ROUNDS=$${FAULT_ROUNDS:-5} $(BIN)/pytest -m slow -s tests/fleet/test_faults.py

test-gpu: install  ## The CUDA tests, and a benchmark of an 8B-shaped model; downloads nothing
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch finds no CUDA device")'
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.gpu

lint: install  ## Style, types and import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos:  ## Regenerate the stubs
	proto/generate.sh
