# Each target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain in three sentences how a loom works.

.PHONY: demo test test-all test-gpu lint bench

demo: $(VENV)/product
	$(BIN)/einloom generate "$(MODEL)" "$(PROMPT)"

SLOW := tests/backends/accelerators tests/hardening tests/parity
PYTEST := $(BIN)/pytest -q --numprocesses auto --maxprocesses 4

test: $(VENV)/development
	$(PYTEST) $(addprefix --ignore ,$(SLOW))

test-all: test $(VENV)/engines
	$(PYTEST) $(SLOW)

# The self-test goes first, since it fails without a GPU, where the tests would only be skipped.
GPU ?= $(if $(filter Darwin,$(shell uname)),mlx,cuda)

test-gpu: $(VENV)/peers
	test "$(GPU)" = mlx || $(BIN)/pip install --quiet --editable ".[nccl]"
	$(BIN)/einloom selftest --device $(GPU)
	$(PYTEST) --hardware tests/backends/accelerators
	$(BIN)/python -m benchmarks gpu

lint: $(VENV)/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/engines
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python -m benchmarks

$(VENV)/product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/development: $(VENV)/product
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# PyTorch goes first and by its exact version, or pip may pick a CUDA build of several gigabytes.
$(VENV)/peers: $(VENV)/development
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[peers]"
	touch $@

# llama.cpp is built for this machine's CPU, which takes a C++ compiler and some minutes.
$(VENV)/engines: $(VENV)/peers
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(BIN)/pip install --quiet --editable ".[engines]"
	touch $@
