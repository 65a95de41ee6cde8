PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
RECIPE ?= ptb-quick

# The CuPy that suits the NVIDIA driver, if there is one. CUDA 13 needs compute capability 7.5 on every card.
CUDA_MAJOR := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Za-z ]* Version: *\([0-9]*\).*/\1/p')
OLD_CARDS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | awk '$$1 < 7.5')
GPU_EXTRA := $(if $(CUDA_MAJOR),$(shell [ $(CUDA_MAJOR) -ge 13 ] && [ -z "$(OLD_CARDS)" ] && echo ,cuda13 || echo ,cuda12))

.PHONY: setup train test lint benchmark

setup: $(VENV)/installed-ptb

train: setup data/ptb/ptb.train.txt
	$(BIN)/rnnlm train --config $(RECIPE)

test: $(VENV)/installed-test
	$(BIN)/pytest -q -n 2

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/installed-test data/ptb/ptb.train.txt
	PYTHON=$(BIN)/python benchmarks/cpu.sh $(NBEST)

data/ptb/ptb.train.txt: | $(VENV)/installed-ptb
	$(BIN)/rnnlm data ptb

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-ptb $(VENV)/installed-test: $(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[$*$(GPU_EXTRA)]'
	touch $@
