PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

# Tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-install test-cluster chaos lint bench conformance soak

demo: .venv/.examples
	$(BIN)/amonarch demo $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses=2 --dist=loadfile $(ARGS)

test-install: .venv/.dev
	$(BIN)/pytest tests/installs.py $(ARGS)

test-cluster: .venv/.dev .venv/.ray .venv/.slurm
	tests/cluster/install
	tests/cluster/isolated $(BIN)/pytest tests/cluster --timeout=300 $(ARGS)

chaos: .venv/.dev
	PYTHONPATH=tests/helpers $(BIN)/python tests/chaos.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev .venv/.peers
	$(BIN)/python tests/benchmarks/run.py $(ARGS)

conformance: .venv/.dev
	$(BIN)/python tests/conformance.py $(ARGS)

soak: .venv/.dev
	PYTHONPATH=tests $(BIN)/python -m random_programs $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra of pyproject.toml.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	@touch $@
