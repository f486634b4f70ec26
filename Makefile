PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -type f)
# faiss-cpu and faiss-gpu install into the same folder, so the environment gets exactly one.
FAISS := $(shell nvidia-smi -L >/dev/null 2>&1 && echo faiss-gpu || echo faiss)
INSTALLS := wheel sdist git uv no-compiler compile-error old-torch other-torches
GPU_PARTS := kernels trainers bench-ops bench-step bench-epoch
# The sweeps that the manual shows, beside the plain command's cases.
PUBLISHED := (fused_step and not bfloat16) or inference or one_image or convolution or ResNet-50 or msmt17_evaluation or 32621-2048
BENCH := $(BIN)/pytest benchmarks --benchmark-only
OLDEST_TRITON := .venv/oldest-triton

.PHONY: setup demo test test-slow lint bench figures sanitize faults aarch64 install-all gpu

setup: .venv/built

# With torch installed first, the build reads its headers and needs no second copy. Without
# isolation it sees the same headers as the next rule, which then has nothing to compile.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install "torch>=2.11" torchvision "setuptools>=77" ninja pybind11
	$(BIN)/pip install --no-build-isolation -e ".[train,landmarks,dev,$(FAISS)]"
	touch $@

.venv/built: setup.py $(NATIVE) | .venv/installed
	$(BIN)/python setup.py -q build_ext --inplace
	touch $@

demo: setup
	$(BIN)/cdkernels demo

# Memory that glibc hands back must be faulted in again, which is slow in a virtual machine.
test: setup
	MALLOC_TRIM_THRESHOLD_=1073741824 MALLOC_MMAP_THRESHOLD_=33554432 $(BIN)/pytest -q -n 2 --dist worksteal

$(OLDEST_TRITON): | setup
	$(BIN)/pip install --no-deps --target $@ triton==3.6.0

test-slow: setup $(OLDEST_TRITON)
	CDKERNELS_OLDEST_TRITON=$(OLDEST_TRITON) $(BIN)/pytest -q -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) tests/support/gpu/cuda_host/shim.h

bench: setup
	$(BENCH) --benchmark-json benchmarks/results/headline.json
	$(BENCH) --sweeps -m "not headline" -k "$(PUBLISHED)" --benchmark-json benchmarks/results/sweeps.json
	$(MAKE) figures

figures: setup
	$(BIN)/python benchmarks/publish.py

sanitize faults aarch64: setup
	tools/$@.sh

install-all: $(INSTALLS:%=install-%)

install-%: setup
	tools/install.sh $*

# These use $(PYTHON) as it is and install nothing. A failed part does not stop the later ones.
gpu:
	$(MAKE) --keep-going --jobs=1 $(GPU_PARTS:%=gpu-%)

gpu-%:
	PYTHON=$(PYTHON) timeout 470 tools/gpu.sh $*
