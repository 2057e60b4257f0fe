# Checks of the C++ code beyond `make test`. The Makefile includes this file.
KERNEL_SOURCES := $(filter csrc/%.cpp,$(CPP_SOURCES))
TORCH_INCLUDE = $(firstword $(wildcard $(VENV)/lib/*/site-packages/torch/include))
CHECK_FLAGS = -std=c++20 -Wall -Wno-psabi -fno-math-errno -MMD -Icsrc -isystem $(TORCH_INCLUDE) \
	-DTORCH_TARGET_VERSION=0x020b000000000000
AVX512_FLAGS := -march=skylake-avx512
# The tests that compare kernels with independent answers.
KERNEL_TESTS := -k "not portable" $(addprefix tests/test_, lookup.py take.py bag.py optim.py \
	einsum_random.py log_softmax.py rows.py quantized.py quantize.py)

.PHONY: test-isas test-neon test-clang test-sanitizers test-wheel

test-isas: build
	for isa in $$($(VENV)/bin/python -c "from torch_lookup_ops.backends.cpu import library; \
		print(*library.supported_instruction_sets()[1:])"); do \
		TLO_ISA=$$isa $(VENV)/bin/python -m pytest $(KERNEL_TESTS) || exit 1; done

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
NEON_OBJECTS := $(patsubst %.cpp,build/neon/%.o,$(KERNEL_SOURCES) $(wildcard tests/emulation/*.cpp))
build/neon/%.o: %.cpp | $(VENV)/.ready
	@mkdir -p $(@D)
	aarch64-linux-gnu-g++ $(CHECK_FLAGS) -O1 -c $< -o $@
build/neon/server: $(NEON_OBJECTS)
	aarch64-linux-gnu-g++ -static $^ -o $@
test-neon: build build/neon/server
	PYTHONPATH=tests TLO_TEST_SERVER="qemu-aarch64 build/neon/server" \
		$(VENV)/bin/python -m pytest -p emulation.plugin -m "not large" $(KERNEL_TESTS)

CLANG_OBJECTS := $(patsubst %.cpp,build/clang/%.o,$(KERNEL_SOURCES))
build/clang/%.o: %.cpp | $(VENV)/.ready
	@mkdir -p $(@D)
	clang++ $(CHECK_FLAGS) $(AVX512_FLAGS) -Werror -c $< -o $@
test-clang: $(CLANG_OBJECTS)

-include $(NEON_OBJECTS:.o=.d) $(CLANG_OBJECTS:.o=.d)

# Builds an instrumented copy of the package in build/sanitized, for the best instruction set.
FUZZ_ROUNDS ?= 3000
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
test-sanitizers: build
	TLO_BUILD_ISA=$$($(VENV)/bin/python -c "from torch_lookup_ops.backends import cpu; \
		print(cpu.INSTRUCTION_SET)") TLO_BUILD_FLAGS="$(SANITIZE) -O1 -g1" $(VENV)/bin/python \
		setup.py --quiet build --build-base build/sanitizing --build-lib build/sanitized
	PYTHONPATH=build/sanitized TLO_FUZZ_ROUNDS=$(FUZZ_ROUNDS) \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		$(VENV)/bin/pytest --capture=sys tests/test_fuzz.py $(KERNEL_TESTS)

# Builds one wheel from the sdist, and tests it away from the checkout on each python:torch pair.
WHEEL_MATRIX ?= python3.10:2.11.0 python3.11:2.13.0 python3.13:2.14.1 python3.12:2.16.0
test-wheel: $(VENV)/.ready
	$(VENV)/bin/pip install --quiet build
	rm -rf dist && $(VENV)/bin/python -m build
	for pair in $(WHEEL_MATRIX); do \
		env=$(abspath build)/wheel-$$(basename $${pair%:*})-$${pair#*:}; \
		$${pair%:*} -m venv $$env && $$env/bin/pip uninstall --quiet --yes torch_lookup_ops && \
		$$env/bin/pip install --quiet torch==$${pair#*:} "$$(ls dist/*.whl)[test]" && \
		(cd build && $$env/bin/pytest ../tests) || exit 1; done
