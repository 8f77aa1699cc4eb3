# Each target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet $(INSTALL_OPTIONS)
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain in three sentences how a loom works.

.PHONY: demo test test-all test-gpu lint bench

demo: $(VENV)/product
	$(BIN)/einloom generate "$(MODEL)" "$(PROMPT)"

# Some of these import the peers, so `make test` does not even collect them.
SLOW := tests/backends/accelerators tests/hardening tests/parity
# A worker that steals takes neighbouring tests, so few modules have their fixtures built twice.
PYTEST := $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal
# The slow suites start from the kernels that the others have just compiled.
TEST_CACHE := $(abspath $(VENV))/test-cache
# Without bytecode, each of the hundreds of processes that the tests start would parse einloom anew.
unexport PYTHONDONTWRITEBYTECODE

test: $(VENV)/development
	rm -rf "$(TEST_CACHE)"
	EINLOOM_TEST_CACHE="$(TEST_CACHE)" $(PYTEST) -m "not slow" $(addprefix --ignore ,$(SLOW))

test-all: test $(VENV)/engines
	EINLOOM_TEST_CACHE="$(TEST_CACHE)" $(PYTEST) -m slow

# The self-test goes first, since it fails without a GPU, where the tests would only be skipped.
GPU ?= $(if $(filter Darwin,$(shell uname)),mlx,cuda)

test-gpu: $(VENV)/peers
	test "$(GPU)" = mlx || $(INSTALL) --editable ".[nccl]"
	$(BIN)/einloom selftest --device $(GPU)
	$(PYTEST) --hardware tests/backends/accelerators
	$(BIN)/python -m benchmarks gpu

lint: $(VENV)/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/engines
	$(INSTALL) --editable ".[bench]"
	$(BIN)/python -m benchmarks

$(VENV)/product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/development: $(VENV)/product
	$(INSTALL) --editable ".[dev]"
	touch $@

# PyTorch goes first and by its exact version, or pip may pick a CUDA build of several gigabytes.
$(VENV)/peers: $(VENV)/development
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable ".[peers]"
	touch $@

# llama.cpp is built for this machine's CPU, which takes a C++ compiler and some minutes.
# Its binding never loads the "common" library, but forces it on in CMake's cache, which only a variable overrides.
WITHOUT_COMMON := $(abspath $(VENV))/without-common.cmake

$(VENV)/engines: $(VENV)/peers
	echo "set(LLAMA_BUILD_COMMON OFF)" > "$(WITHOUT_COMMON)"
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF '-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(WITHOUT_COMMON)'" \
		$(INSTALL) --editable ".[engines]"
	touch $@
