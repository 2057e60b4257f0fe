# Every target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
export PATH := $(abspath $(VENV))/bin:$(PATH)
CPP_SOURCES := $(shell find csrc tests -name '*.cpp' -o -name '*.h')

.PHONY: build demo test lint format bench test-models clean

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet "$(TORCH)" numpy "setuptools>=77" ninja
	touch $@

# pip would compile in a folder that it throws away, so the next rule does that.
$(VENV)/.ready: $(VENV)/.torch pyproject.toml
	TLO_BUILD_ISA=none $(VENV)/bin/pip install --quiet --no-build-isolation \
		--editable ".[examples,test,lint]"
	touch $@

$(VENV)/.built: $(VENV)/.torch setup.py $(filter csrc/%,$(CPP_SOURCES))
	@echo "Compiling the kernels, which takes a few minutes the first time."
	$(VENV)/bin/python setup.py --quiet build_ext --inplace
	touch $@

build: $(VENV)/.ready $(VENV)/.built

demo: build
	$(VENV)/bin/python examples/word_vectors.py $(if $(TEXT),"$(TEXT)")

test: build
	$(VENV)/bin/python -m pytest $(ARGS)

lint: $(VENV)/.ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(CPP_SOURCES)

format: $(VENV)/.ready
	$(VENV)/bin/ruff check --quiet --fix-only .
	$(VENV)/bin/ruff format --quiet .
	$(VENV)/bin/clang-format -i $(CPP_SOURCES)

bench: build
	$(VENV)/bin/python -m benchmarks $(ARGS)

test-models: build
	$(VENV)/bin/pip install --quiet transformers
	$(VENV)/bin/python -m pytest -s tests/models/check_hugging_face.py

include tests/*.mk

clean:
	rm -rf build dist *.egg-info torch_lookup_ops/*.so $(VENV)/.built
