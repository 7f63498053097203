PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# A second environment, with a CUDA build of torch.
export CUDA_VENV ?= .venv-cuda
CUDA_TORCH ?= torch==2.14.1

# Tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-slow test-install test-cluster test-notebooks test-cuda test-gpu chaos lint bench conformance conformance-handles conformance-global soak

demo: .venv/.examples
	$(BIN)/amonarch demo $(ARGS)

# Rewrites the reference and the chart, and then builds build/docs/index.html.
docs: .venv/.docs
	$(BIN)/python docs/site/reference.py
	$(BIN)/python docs/site/chart.py
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs/site . build/docs

test: lint
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m 'not slow' $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m slow $(ARGS)

test-install: .venv/.dev
	$(BIN)/pytest tests/installs.py -o faulthandler_timeout=1920 $(ARGS)

test-cluster: .venv/.dev .venv/.ray .venv/.slurm
	tests/cluster/install
	tests/cluster/isolated $(BIN)/pytest tests/cluster --timeout=300 $(ARGS)

test-notebooks: .venv/.dev .venv/.lab
	tests/jupyterlab/install
	$(BIN)/pytest tests/jupyterlab $(ARGS)

test-cuda: $(CUDA_VENV)/.dev
	tests/cuda/run -m pytest -p gpu_suite $(ARGS)

# RIG=1 runs it on the null CUDA runtime.
test-gpu: $(CUDA_VENV)/.dev
	$(if $(RIG),tests/cuda/run,$(CUDA_VENV)/bin/python) tests/gpu_parts.py $(ARGS)

chaos: .venv/.dev
	PYTHONPATH=tests/helpers $(BIN)/python tests/chaos.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev .venv/.peers
	$(BIN)/python tests/benchmarks/run.py $(ARGS)

conformance: conformance-handles conformance-global

conformance-handles: .venv/.dev
	$(BIN)/python tests/conformance.py $(ARGS)

conformance-global: .venv/.dev
	$(BIN)/python tests/global_conformance.py $(ARGS)

soak: .venv/.dev
	PYTHONPATH=tests $(BIN)/python -m random_programs $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra of pyproject.toml.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	@touch $@

$(CUDA_VENV)/.dev: pyproject.toml
	test -x $(CUDA_VENV)/bin/python || $(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install --quiet '$(CUDA_TORCH)' --editable '.[dev]'
	@touch $@
