# `make demo` and `make test` set up .venv themselves. `make PYTHON=/path/to/python ...` names its interpreter.

BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST_FLAGS ?= --numprocesses 2 --dist loadfile

# Triton's wheel needs NumPy 1, which has no wheels past Python 3.12.
SUITABLE := import sys, ensurepip; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))
PYTHON ?= python3 python3.12 python3.11 python3.10

# Tests check our calls against these builds of TensorRT's Python API, which install without its libraries.
BINDINGS := $(if $(filter x86_64,$(shell uname -m)),10.3 10 11.1 11 rtx-1.6)
BINDINGS_10.3 := tensorrt-cu12-bindings==10.3.0
BINDINGS_10 := tensorrt-cu13-bindings==10.13.3.9.post1
BINDINGS_11.1 := tensorrt-cu13-bindings==11.1.0.106
BINDINGS_11 := tensorrt-cu13-bindings==11.4.0.106
BINDINGS_rtx-1.6 := tensorrt-rtx-cu13-bindings==1.6.1.120

# Each Python gets another PyAV, and their APIs differ. Our calls are type-checked against all of them.
PYAV := $(shell sed -n 's/^av==\([^ ]*\).*/\1/p' requirements/dev.txt)
PYAV_CALLERS = $(shell grep -rlE --include='*.py' '^ *(import|from) av\b' backends benchmarks clients tools)

.PHONY: demo test lint format install lock

demo: install
	$(BIN)/boxwright demo

test: lint $(BIN)/perf_analyzer $(BINDINGS:%=.venv/tensorrt-bindings/%)
	$(BIN)/pytest $(PYTEST_FLAGS)

lint: install $(PYAV:%=.venv/pyav/%)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	for version in $(PYAV); do \
		PYTHONPATH=.venv/pyav/$$version $(BIN)/mypy $(PYAV_CALLERS) || exit; \
	done
	$(BIN)/lint-imports --no-cache

format: install
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements/dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --no-deps --requirement requirements/dev.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

$(BIN)/perf_analyzer: | $(INSTALLED)
	$(BIN)/python -m boxwright_tools.measuring.install

.venv/tensorrt-bindings/%: | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target $@ $(BINDINGS_$*)

.venv/pyav/%: | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --no-compile --only-binary=:all: \
		--python-version 3.12 --ignore-requires-python --target $@ av==$*

$(BIN)/pip:
	@for python in $(PYTHON); do \
		if "$$python" -c '$(SUITABLE)' 2>/dev/null; then \
			echo "Setting up .venv with $$python: about 6 GB, once"; \
			exec "$$python" -m venv .venv; \
		fi; \
	done; \
	echo "error: Boxwright's server needs Python 3.10, 3.11 or 3.12 with venv (tried: $(PYTHON))." \
		"Install one, or run: make PYTHON=/path/to/python" >&2; \
	exit 1

lock:
	uv pip compile --quiet pyproject.toml requirements/dev.in --extra rtx --extra export --extra watch --universal \
		--python-version 3.10 --no-header --no-annotate --output-file requirements/dev.txt
