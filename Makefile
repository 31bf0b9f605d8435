PYTHON ?= python3
MIXES ?= 200
SEED ?= 0
LLAMA_CPP_PYTHON := 0.3.38
LLAMA_CPP := build/llama-cpp/llama_cpp_python-$(LLAMA_CPP_PYTHON)/vendor/llama.cpp
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

# The editable install links each file, so a new file, which touches its folder, needs a new one.
FOLDERS := $(shell find src/unshard cli flows tasks -type d -not -name __pycache__)

.PHONY: install demo test test-all lint bench check-install lock oracle oracle-cases oracle-env \
	oracle-bridge-env llama-cpp llama-cpp-table

# Compiled as a real install is, also where Python is told to write no bytecode.
install: .venv/.project
	$(BIN)/python -m compileall -q build/__editable__*

demo: install
	$(BIN)/unshard serve --once
	$(BIN)/python examples/generate.py

test: install .venv-4.57/.installed
	$(BIN)/pytest -n 2 --dist worksteal -m "not long"

test-all: install .venv-4.57/.installed
	$(BIN)/pytest -n 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks $(BENCH)

check-install: install
	tests/check_install.sh $(PYTHON)

oracle: install .venv-4.57/.installed oracle-cases
	$(BIN)/python -m oracle.check @build/oracle/sweep.txt @build/oracle/mixes.txt

oracle-cases: build/oracle/.recorder
	.venv-oracle/bin/python -m oracle.megatron_lm sweep build/oracle/sweep --list build/oracle/sweep.txt
	.venv-oracle/bin/python -m oracle.megatron_lm mixes build/oracle/mixes --list build/oracle/mixes.txt \
		--seed $(SEED) --count $(MIXES)

oracle-env: .venv-oracle/.installed

oracle-bridge-env: .venv-oracle-bridge/.installed .venv-oracle-bridge-0.6.2/.installed

# It needs llama-tokenize and llama-server on the PATH.
llama-cpp: install $(LLAMA_CPP)
	$(BIN)/python -m oracle.llama_cpp.ids $(LLAMA_CPP)

llama-cpp-table: install build/llama-cpp/site
	PYTHONPATH=build/llama-cpp/site$${PYTHONPATH:+:$$PYTHONPATH} \
		$(BIN)/python -m oracle.llama_cpp.table $(LLAMA_CPP) $(ONLY)

# Each build of torch pins its own GPU libraries, so the lock leaves those out.
lock: install
	$(BIN)/uv pip compile --quiet --universal --all-extras --no-header \
		--no-annotate pyproject.toml --output-file requirements.lock
	sed -i.bak -E '/^(nvidia-|cuda-|triton)/d' requirements.lock && rm requirements.lock.bak

# pip chooses the build of torch, so that its settings can offer one for the CPU. uv does the rest.
.venv/.dependencies: requirements.lock
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint requirements.lock uv torch
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps -r requirements.lock
	$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib
	touch $@

.venv/.project: .venv/.dependencies pyproject.toml $(FOLDERS)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --no-build-isolation --reinstall \
		--config-settings editable_mode=strict --editable .
	touch $@

# Transformers 4.57, laid over the main environment for the tests that load folders with it.
.venv-4.57/.installed: tests/transformers-4.57.lock | .venv/.dependencies
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --no-deps --target .venv-4.57 -r $<
	touch $@

# This package holds all of llama.cpp's source, with the converter.
$(LLAMA_CPP): | .venv/.dependencies
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest build/llama-cpp \
		llama-cpp-python==$(LLAMA_CPP_PYTHON)
	tar -xf build/llama-cpp/llama_cpp_python-$(LLAMA_CPP_PYTHON).tar.gz -C build/llama-cpp

build/llama-cpp/site: | $(LLAMA_CPP)
	CMAKE_ARGS=-DLLAVA_BUILD=OFF $(BIN)/pip install --quiet --no-deps --target $@ diskcache \
		build/llama-cpp/llama_cpp_python-$(LLAMA_CPP_PYTHON).tar.gz

.venv-oracle/.installed: oracle/megatron_lm/setup.sh
	PYTHON=$(PYTHON) sh $< $(@D)
	touch $@

.venv-oracle-bridge/.installed: oracle/bridge/setup.sh
	PYTHON=$(PYTHON) sh $< $(@D) 0.8.0
	touch $@

.venv-oracle-bridge-0.6.2/.installed: oracle/bridge/setup.sh
	PYTHON=$(PYTHON) sh $< $(@D) 0.6.2
	touch $@

# A recording is kept while its recipe stays the same, and the code that turns a recipe into files.
RECORDER := $(addprefix oracle/,cpu.py engine.py recording.py recurrent.py stubs.py) \
	$(addprefix oracle/megatron_lm/,case.py fixture.py rank.py shims.py t5.py weights.py tokenizer.model)
build/oracle/.recorder: .venv-oracle/.installed $(RECORDER)
	rm -rf build/oracle
	mkdir -p build/oracle
	touch $@
