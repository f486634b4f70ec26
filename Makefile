PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -type f)
# faiss-cpu and faiss-gpu install into the same folder, so the environment gets exactly one.
FAISS := $(shell nvidia-smi -L >/dev/null 2>&1 && echo faiss-gpu || echo faiss)

.PHONY: setup demo test lint bench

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

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

bench: setup
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/pytest benchmarks --benchmark-only
