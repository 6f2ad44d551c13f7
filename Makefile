PYTHON ?= python3
VENV   ?= .venv
MODEL  ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN    := $(VENV)/bin

.PHONY: install test lint demo peers engine-check gpu-compile gpu-sim gpu-check gpu-check-cpu gpu-wheels arm-check avx-vnni-check

install: $(VENV)/.installed

# Installing again rebuilds the kernels.
$(VENV)/.installed: pyproject.toml setup.py constraints.txt $(wildcard src/foredraft/kernels/csrc/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Many tests start a Python, which would compile the package again if it may not write bytecode.
test: install
	$(BIN)/python -m compileall -q src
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

# The engines' own classes load our exports, on the CPU. It installs about 1 GB under build/.
engine-check: install
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/engine_check.py build/engines

# Needs no GPU: it compiles the Triton kernels for an A100 and an H100, and fails on a spill.
gpu-compile: install
	$(BIN)/python benchmarks/gpu_compile.py

# The GPU tests on a simulated device. It needs a CPU-only build of torch, and a C++ compiler.
gpu-sim: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -p simulated_cuda.plugin -m gpu

# gpu-check needs CUDA with 48 GB or more, and gpu-check-cpu runs the same parts on the CPU with
# small shapes. PARTS chooses parts, and OUT the folder for their JSON. Both use the first of these
# Pythons that has torch and transformers, as it is. Only if none has do they install, which needs
# a network.
GPU_PYTHONS = $(if $(filter file,$(origin PYTHON)),$(BIN)/python) $(PYTHON)
HAS_TORCH   = import importlib.util as u; exit(not (u.find_spec("torch") and u.find_spec("transformers")))
GPU_PYTHON  = $(shell for p in $(GPU_PYTHONS); do $$p -c '$(HAS_TORCH)' 2>/dev/null && echo $$p && break; done)
WHEELS     ?= .gpu-wheels
GPU_INSTALL = $(if $(GPU_PYTHON),,$(MAKE) install)
GPU_CHECK   = $(or $(GPU_PYTHON),$(BIN)/python) benchmarks/gpu_check.py --wheels '$(WHEELS)'

gpu-check:
	$(GPU_INSTALL)
	$(GPU_CHECK) $(PARTS)

gpu-check-cpu:
	$(GPU_INSTALL)
	$(GPU_CHECK) --cpu $(PARTS)

# What gpu-check needs beside torch and transformers, to copy to a machine that has no network.
# The second list goes without its dependencies, which would bring in torch and numpy.
WHEELS_PYTHON ?= 3.12
WHEELS_ARCH   ?= x86_64
DOWNLOAD = $(PYTHON) -m pip download --quiet --constraint constraints.txt --dest '$(WHEELS)' \
	--only-binary :all: --implementation cp --python-version $(WHEELS_PYTHON) \
	$(foreach glibc,2014 _2_17 _2_24 _2_27 _2_28 _2_31,--platform manylinux$(glibc)_$(WHEELS_ARCH))
gpu-wheels:
	rm -f '$(WHEELS)'/*.whl
	$(DOWNLOAD) pydantic pytest httpx ijson llguidance prompt-toolkit python-dateutil
	$(DOWNLOAD) --no-deps accelerate gguf peft psutil pillow matplotlib contourpy cycler fonttools kiwisolver pyparsing
	du -sh '$(WHEELS)'

# Needs an x86 machine with AVX2, and Debian's gcc-aarch64-linux-gnu and qemu-user. The Arm builds
# have no OpenMP, as on macOS. The Cortex-A53 lacks the dot product, and the A76 has it.
CSRC  := src/foredraft/kernels/csrc
CHECK := -O3 -ffp-contract=off -pthread -I$(CSRC) tests/kernels/arm_check.c $(CSRC)/threads.c
QEMU  := qemu-aarch64 -L /usr/aarch64-linux-gnu
arm-check:
	mkdir -p build
	$(CC) $(CHECK) -fopenmp -DRUN=run_avx2 $(CSRC)/avx2.c -lm -o build/check-x86
	aarch64-linux-gnu-gcc $(CHECK) -DRUN=run_portable $(CSRC)/portable.c -lm -o build/check-neon
	aarch64-linux-gnu-gcc $(CHECK) -DRUN=run_dotprod $(CSRC)/dotprod.c -lm -o build/check-dotprod
	build/check-x86 > build/check-x86.txt
	$(QEMU) -cpu cortex-a53 build/check-neon | diff build/check-x86.txt -
	$(QEMU) -cpu cortex-a76 build/check-dotprod | diff build/check-x86.txt -

# The kernels for AVX2 with VNNI, on a processor that has that instruction only in AVX-512's encoding.
avx-vnni-check:
	mkdir -p build
	$(CC) $(CHECK) -DRUN=run_avx2 $(CSRC)/avx2.c -lm -o build/check-x86
	$(CC) $(CHECK) -DRUN=run_avx_vnni -DTARGET='"avx2,avx512vl,avx512vnni,fma,f16c"' \
		$(CSRC)/avx_vnni.c -lm -o build/check-avx-vnni
	build/check-x86 > build/check-x86.txt
	build/check-avx-vnni | diff build/check-x86.txt -
