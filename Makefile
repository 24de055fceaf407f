PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint dist bench gpu

demo: $(VENV)/.installed
	$(BIN)/voxmill demo --out demo-output --store demo-output/store

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The wheel is built from the sdist, so that both are known to be whole.
dist: | $(BIN)/uv
	$(BIN)/uv build --quiet --clear --python $(BIN)/python

bench: $(VENV)/.installed-dev
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[dev,bench]'
	$(BIN)/python -m benchmarks

# Installs nothing, so that it runs in whatever Python a GPU machine has CuPy in.
gpu:
	$(PYTHON) -m pytest -m gpu --confcutdir tests/gpu tests/gpu
	$(PYTHON) -m benchmarks.gpu
	$(PYTHON) -m benchmarks.gpu_jobs

define require_compiler
@command -v $(firstword $(CXX)) >/dev/null || { echo "No C++ compiler: $(CXX) is not on PATH. \
hmmlearn and pyjpegls have no wheels for Python 3.15 and are built from source. \
Install one (Debian and Ubuntu: apt install g++), or set CXX." >&2; exit 1; }
endef

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.installed: pyproject.toml | $(BIN)/uv
	$(require_compiler)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/uv
	$(require_compiler)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[dev]'
# Only for its schemas, against which the tests check deploy/kubernetes.yaml.
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $(VENV)/operator dask-kubernetes
	touch $@ $(VENV)/.installed
