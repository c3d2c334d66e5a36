PYTHON ?= python3
BIN := .venv/bin
PROJECT := --constraint constraints.txt --editable '.[dev]'
# Test processes. More than a small machine has cores, because many tests wait.
JOBS ?= 3
SLOW_JOBS ?= 4
TESTS ?= tests
# A Python with a torch of its own, for test-gpu. By default that target uses .venv.
GPU_PYTHON ?=
GPU_PATH := $(CURDIR)/core:$(CURDIR)/gateway:$(CURDIR)/cache_service:$(CURDIR)/worker:$(CURDIR)/cli:$(CURDIR)/.tools/gpu
ON_GPU := HF_HUB_OFFLINE=1 $(if $(GPU_PYTHON),PYTHONPATH='$(GPU_PATH)' $(GPU_PYTHON),$(BIN)/python)
GPU_TESTS := tests/worker/model tests/e2e/answers
PARALLEL := --dist loadgroup --no-loadscope-reorder --numprocesses

# Compiling every installed module takes minutes, so Python compiles and keeps those that are used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-vllm install-gpu demo test test-slow test-all test-cluster test-faults test-gpu lint protos reference

install: .venv/.installed  ## Create .venv with everything in it

# uv is much the quicker, but does not read pip's settings. So pip picks the build of torch, and
# takes over where uv fails. The imports compile the largest libraries.
.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "prefixgate needs Python 3.11 or later; try make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --no-deps --constraint constraints.txt torch uv
	$(BIN)/uv pip install --python $(BIN)/python $(PROJECT) || $(BIN)/pip install --no-compile $(PROJECT)
	$(BIN)/python -c 'import grpc, httptools, openai, redis, typer; from transformers import AutoTokenizer, LlamaForCausalLM'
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
	$(if $(filter tests tests/,$(TESTS)),$(BIN)/python -m tests.cluster --or-skip)

test-cluster: install install-vllm  ## The chart on a real kubelet, and Compose on a real engine, in a sandbox; needs root
	$(BIN)/python -m tests.cluster $(FLAGS)

test-faults: install  ## Each fault on each Redis topology and kind of store, five times over, in a seeded order
	FAULT_ROUNDS=$${FAULT_ROUNDS:-5} $(BIN)/pytest -m 'slow or long' -s tests/e2e/fleet/test_faults.py \
		tests/e2e/store/test_faults.py
	$(BIN)/pytest -m 'slow or long' tests/e2e/store/test_damage.py

install-gpu:  ## Put all that test-gpu needs in .tools/gpu, beside the torch of GPU_PYTHON
	$(or $(GPU_PYTHON),$(error Set GPU_PYTHON to a Python that has torch)) -m tests.support.beside_torch .tools/gpu

# It installs nothing, so it keeps the torch that it finds. Most of the tests' time goes to compiling
# kernels, so several processes share the card. The benchmark runs even if a test fails.
test-gpu:  ## The CUDA tests and benchmark, after `make install` or `make install-gpu`; downloads nothing
	$(ON_GPU) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch finds no CUDA device")'
	$(ON_GPU) -m pytest -q -m gpu --numprocesses auto --maxprocesses 8 --dist worksteal $(GPU_TESTS); \
		tests=$$?; $(ON_GPU) -m benchmarks.model.gpu && exit $$tests

lint: install  ## Style, types and import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: install  ## Regenerate docs/reference from the code
	$(BIN)/python -m docs.generator

protos:  ## Regenerate the stubs
	proto/generate.sh
