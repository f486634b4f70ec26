PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -type f)
# faiss-cpu and faiss-gpu install into the same folder, so the environment gets exactly one.
FAISS := $(shell nvidia-smi -L >/dev/null 2>&1 && echo faiss-gpu || echo faiss)
INSTALLS := wheel sdist git uv no-compiler compile-error old-torch other-torches
GPU_PARTS := build check ops device layers trainers sanitizer bench-idm bench-dsbn bench-ops bench-step

.PHONY: setup demo test test-slow lint bench sanitize faults aarch64 install-all gpu

setup: .venv/built

# With torch installed first, the build reads its headers and needs no second copy.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install "torch>=2.11" torchvision
	$(BIN)/pip install -e ".[train,dev,$(FAISS)]"
	touch $@

.venv/built: setup.py $(NATIVE) | .venv/installed
	$(BIN)/python setup.py -q build_ext --inplace
	touch $@

demo: setup
	$(BIN)/cdkernels demo

test: setup
	$(BIN)/pytest -q -n 2

test-slow: setup
	$(BIN)/pytest -q -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) tests/cuda_host/shim.h

bench: setup
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/pytest benchmarks --benchmark-only

sanitize faults aarch64: setup
	tools/$@.sh

install-all: $(INSTALLS:%=install-%)

install-%: setup
	tools/install.sh $*

# These use $(PYTHON) as it is and install nothing. A failed part does not stop the later ones.
gpu:
	$(MAKE) --keep-going --jobs=1 $(GPU_PARTS:%=gpu-%)

gpu-%:
	PYTHON=$(PYTHON) timeout 590 tools/gpu.sh $*
