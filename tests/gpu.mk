# Checks of the Triton kernels, with and without a GPU. The Makefile includes this file.
# Only the files that can reach the kernels, since the others need more packages.
GPU_TESTS = $(shell grep -lE '[( "]backend[",)]|Membership\.of|gpu_support' tests/test_*.py)

.PHONY: test-triton test-gpu bench-gpu build-gpu

# Triton is installed apart from the environment, so that `make test` runs without it.
TRITON_VERSION ?= 3.9.0
TRITON_FOLDER = build/triton-$(TRITON_VERSION)
WITH_TRITON = PYTHONPATH=$(TRITON_FOLDER):tests TRITON_CACHE_DIR=$(abspath $(TRITON_FOLDER))/cache

build/triton-%/.ready: | build
	rm -rf $(@D)
	$(VENV)/bin/pip install --quiet --no-deps --no-compile --target $(@D) triton==$*
	touch $@

test-triton: build $(TRITON_FOLDER)/.ready
	$(WITH_TRITON) $(VENV)/bin/python -m pytest tests/compile_kernels.py
	$(WITH_TRITON) TRITON_INTERPRET=1 $(VENV)/bin/python -m pytest -m "triton and not large" \
		$(if $(FULL),,-p gpu_sample) $(GPU_TESTS) $(ARGS)

# These use the Python, torch and Triton that the machine has, and install nothing. The package
# needs one CPU library to import, so they build the plainest.
GPU_ISA := $(if $(filter aarch64 arm64,$(shell uname -m)),neon,baseline)
GPU_PYTHON = PATH="$${PATH\#*:}" TLO_ISA=$(GPU_ISA) $(PYTHON)

build-gpu:
	$(GPU_PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU')"
	TLO_BUILD_ISA=$(GPU_ISA) $(GPU_PYTHON) setup.py --quiet build_ext --inplace
	$(GPU_PYTHON) -c "from torch_lookup_ops.backends import gpu; print(gpu.describe())"

test-gpu: build-gpu
	$(GPU_PYTHON) -m pytest -m triton $(GPU_TESTS) $(ARGS)

bench-gpu: build-gpu
	$(GPU_PYTHON) -m benchmarks --no-huge-pages \
		$(or $(ARGS),gpu-lookup gpu-step gpu-collection gpu-rows gpu-rows-sparse gpu-log-softmax)
