PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := $(CURDIR)/.venv/bin
GPU_PYTHON ?= $(if $(wildcard $(BIN)/pytest),$(BIN)/python,$(PYTHON))
CSRC := CMakeLists.txt $(wildcard csrc/*)
# Tests run two at a time, so more threads would only spin in each other's way. A test of threads
# asks for them.
TESTING := CAUSEWAY_THREADS=1 OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive
# pip leaves compiling the tools to their first import. Each later one must find that done.
unexport PYTHONDONTWRITEBYTECODE
CMAKE := MAKEFLAGS= PATH="$(BIN):$$PATH" cmake
CONFIGURE = $(CMAKE) -S . -G Ninja -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE=$(BIN)/python \
	-Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir)

.PHONY: help demo test test-slow test-architectures test-installs test-builds lint format bench gpu

help:  ## List these habits
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  %-20s %s\n", $$1, $$2}' Makefile

demo: .venv/.installed  ## Install into .venv, and put a payload through the chat handler
	$(BIN)/causeway run $(MODEL) --handler chat --payload examples/chat.json

test: .venv/.installed .venv/.tools  ## Run the tests
	$(TESTING) $(BIN)/pytest -n 2 $(ARGS)

test-slow: .venv/.installed .venv/.tools  ## Test real checkpoints, Triton, Ray, the playground and the docs' examples
	$(TESTING) $(BIN)/pytest -n 2 -m slow $(ARGS)

test-architectures: .venv/.installed .venv/.tools  ## Test every architecture of transformers, and list them in the docs
	$(TESTING) $(BIN)/python -m testbed.conformance --write docs/models.md

test-installs: .venv/.tools  ## Test a wheel: installed plain, then beside the hosting runtime's pins
	$(TESTING) bash .ci/installs.sh

test-builds: .venv/.installed .venv/.tools  ## Test NEON under qemu-user, the sanitizers and the GPU builds (Debian)
	bash .ci/arm64.sh
	$(CONFIGURE) -B build/arm64/kernels -DCMAKE_TOOLCHAIN_FILE=$(CURDIR)/.ci/arm64.cmake
	$(CMAKE) --build build/arm64/kernels
	$(CONFIGURE) -B build/sanitized -DCAUSEWAY_SANITIZE=ON -DCAUSEWAY_BUILDS=$(if $(filter x86_64,$(shell uname -m)),avx2,portable)
	$(CMAKE) --build build/sanitized
	$(TESTING) $(BIN)/pytest -n 2 -m builds

lint: .venv/.installed .venv/.tools  ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror csrc/* benchmarks/*.cpp

format: .venv/.tools  ## Format the Python and the C++
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i csrc/* benchmarks/*.cpp

bench: .venv/.installed .venv/.tools  ## Time Causeway beside its peers: see docs/performance.md
	$(BIN)/python -m benchmarks.compare $(if $(LLAMA_CPP),--llama-cpp $(LLAMA_CPP)) \
		$(if $(IK_LLAMA_CPP),--ik-llama-cpp $(IK_LLAMA_CPP)) \
		$(if $(OPENVINO),--openvino $(OPENVINO)) $(ARGS)

# It uses the Python that has torch already, as a machine with a GPU may have no network.
gpu:  ## On a GPU: run its tests, then time a 7B model beside transformers and vLLM
	PYTHON=$(GPU_PYTHON) bash benchmarks/gpu.sh $(ARGS)

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"

.venv/.installed: pyproject.toml $(CSRC) | .venv/pyvenv.cfg
	@echo "Installing Causeway. Compiling its kernels takes a minute or so."
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.tools: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --no-compile --group dev
	@touch $@
