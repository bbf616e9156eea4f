PYTHON ?= python3
RANKS ?= 4
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: train test lint benchmark

train: $(VENV)/.installed
	$(BIN)/mpirun -n $(RANKS) $(BIN)/python -m bspmpi.train resnet50

test: $(VENV)/.installed
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

lint: $(VENV)/.installed
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy

benchmark: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet -e ".[benchmark]"
	$(BIN)/python benchmarks/throughput.py --compile
	$(BIN)/python benchmarks/throughput.py --zoo
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/mpirun -n 2 $(BIN)/python benchmarks/exchange.py
	$(BIN)/mpirun -n 4 $(BIN)/python benchmarks/exchange.py
	$(BIN)/python benchmarks/loading.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/memory.py

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -e ".[mpich,dev]"
	touch $@
