PYTHON ?= python3
VENV   ?= .venv
MODEL  ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN    := $(VENV)/bin

.PHONY: install test lint demo peers gpu-check arm-check

install: $(VENV)/.installed

# Installing again rebuilds the kernels.
$(VENV)/.installed: pyproject.toml setup.py constraints.txt $(wildcard src/foredraft/kernels/csrc/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: install
	$(BIN)/foredraft train $(MODEL) --out out/demo --minutes 9 --overwrite
	$(BIN)/foredraft bench $(MODEL) --drafter out/demo

# What benchmarks/ compares against. llama.cpp is compiled for this processor, which takes minutes.
peers: install
	$(BIN)/pip install --quiet --constraint constraints.txt 'llama-cpp-python'

# Needs CUDA with 48 GB or more, and downloads nothing.
gpu-check: install
	$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "no CUDA device")'
	$(BIN)/pytest -m gpu
	$(BIN)/python benchmarks/gpu.py

# Needs an x86 machine with AVX2, and Debian's gcc-aarch64-linux-gnu and qemu-user.
CSRC  := src/foredraft/kernels/csrc
CHECK := -O3 -ffp-contract=off -fopenmp -I$(CSRC) tests/kernels/arm_check.c
arm-check:
	mkdir -p build
	$(CC) $(CHECK) -DRUN=run_avx2 $(CSRC)/avx2.c -lm -o build/check-x86
	aarch64-linux-gnu-gcc $(CHECK) -DRUN=run_portable $(CSRC)/portable.c -lm -o build/check-arm
	build/check-x86 > build/check-x86.txt
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/check-arm > build/check-arm.txt
	diff build/check-x86.txt build/check-arm.txt
