PYTHON ?= python3
BIN := .venv/bin
PROJECT := --constraint constraints.txt --editable '.[dev]'
# Test processes. More than a small machine has cores, because many tests wait.
JOBS ?= 3
SLOW_JOBS ?= 4
TESTS ?= tests
PARALLEL := --dist loadgroup --no-loadscope-reorder --numprocesses

# Compiling every installed module takes minutes, so Python compiles and keeps those that are used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-vllm demo test test-slow test-all test-faults test-gpu lint protos reference

install: .venv/.installed  ## Create .venv with everything in it

# uv is much the quicker, but does not read pip's settings. So pip picks the build of torch, and
# takes over where uv fails. The imports compile the largest libraries.
.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "prefixgate needs Python 3.11 or later; try make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --no-deps --constraint constraints.txt torch uv
	$(BIN)/uv pip install --python $(BIN)/python $(PROJECT) || $(BIN)/pip install --no-compile $(PROJECT)
	$(BIN)/python -c 'import grpc, openai, redis, typer, uvicorn; from transformers import AutoTokenizer, LlamaForCausalLM'
	touch $@

install-vllm:  ## Put the vLLM releases that the slow tests run in .tools/vllm (3 GB)
	$(PYTHON) -m tests.support.vllm.install

demo: install  ## Show cold, warm and other-tenant requests on a real model
	$(BIN)/prefixgate demo

test: install  ## The quick tests, which need only Python and gcc
	$(BIN)/pytest $(PARALLEL) $(JOBS)

test-slow: install  ## The rest of CI: real models, faults, Redis topologies, PostgreSQL, S3, vLLM, Helm, packaging
	$(BIN)/pytest $(PARALLEL) $(SLOW_JOBS) -m 'slow and not long'

test-all: install install-vllm  ## Every test that needs no GPU, also those that CI leaves out; TESTS=FOLDER runs a part
	$(BIN)/pytest $(PARALLEL) $(SLOW_JOBS) -m 'not gpu' $(TESTS)

test-faults: install  ## Each fault on each Redis topology and kind of store, five times over, in a seeded order
	FAULT_ROUNDS=$${FAULT_ROUNDS:-5} $(BIN)/pytest -m 'slow or long' -s tests/e2e/fleet/test_faults.py \
		tests/e2e/store/test_faults.py
	$(BIN)/pytest -m 'slow or long' tests/e2e/store/test_damage.py

test-gpu: install  ## The CUDA tests, and a benchmark of an 8B-shaped model; downloads nothing
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch finds no CUDA device")'
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.model.gpu

lint: install  ## Style, types and import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: install  ## Regenerate docs/reference from the code
	$(BIN)/python -m docs.generator

protos:  ## Regenerate the stubs
	proto/generate.sh
