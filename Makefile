MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
TORCH ?= torch==2.13.0
ROCM_INDEX ?= https://download.pytorch.org/whl/rocm7.2
# The Triton of the Dockerfile's base image, and the one that AITER's installer chooses.
IMAGE_TRITON := 3.6.0
AITER_TRITON := 3.7.1
LMCACHE := lmcache==0.5.6 numba==0.68.1 llvmlite==0.50.0 aiofile==3.14.0 aiofiles==25.1.0 caio==1.0.1 cachetools==8.0.5 py-cpuinfo==9.0.0

# The tests start hundreds of processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check --quiet
# Files stay in their order, so that a package's tests share its servers. Sorted by size, they would restart them.
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
COMPILING_TESTS := tests/doctor tests/mono/gpu tests/ops/triton
HAS = -c "import importlib.util as u, sys; sys.exit(u.find_spec('$(1)') is None)"

.PHONY: serve smoke test test-slow test-tritons test-exhaustive gpu-check race lint build

serve: build
	$(BIN)/atomlike serve $(MODEL) $(ARGS)

# Runs the smoke cell from a built wheel, at the newest dependencies and at their floors.
smoke: build
	$(BIN)/python -m ci.installs $(ARGS)

test: .venv/dev
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/eval
	$(PYTEST) -m "slow and not exhaustive" $(ARGS)

# The combinations of GPU target, type and model family that CI has no time for.
test-exhaustive: .venv/dev
	$(PYTEST) -m exhaustive $(ARGS)

# Collecting all the tests would take longer than many of these do, so only their folders are named.
test-tritons: .venv/triton-$(IMAGE_TRITON) .venv/triton-$(AITER_TRITON)
	PYTHONPATH=$(CURDIR)/.venv/triton-$(IMAGE_TRITON) $(PYTEST) -m "compiled and not exhaustive" $(COMPILING_TESTS) $(ARGS)
	PYTHONPATH=$(CURDIR)/.venv/triton-$(AITER_TRITON) $(PYTEST) tests/mono/gpu/test_fences.py $(ARGS)

# This installs nothing, because a machine with a card may have no network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m ci.gpu_check $(ARGS)

race: .venv/race
	$(BIN)/python -m benchmarks.race $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror csrc/* atomlike/emulator/native/*

build: .venv/built

# torch goes in first, so that nothing else pulls in another build. An interpreter that has one keeps it.
.venv/torch:
	$(PYTHON) -m venv .venv
	@if $(PYTHON) $(call HAS,torch); then \
		$(PYTHON) -c "import importlib.util as u, os; print(os.path.dirname(os.path.dirname(u.find_spec('torch').origin)))" \
			> "$$($(BIN)/python -c "import sysconfig; print(sysconfig.get_path('purelib'))")/outer-torch.pth"; \
	elif [ -e /dev/kfd ]; then $(PIP) torch --index-url $(ROCM_INDEX); \
	else $(PIP) "$(TORCH)"; fi
	touch $@

.venv/built: .venv/torch pyproject.toml setup.py $(wildcard csrc/*)
	@echo "Installing dependencies and building the CPU kernels; this takes a few minutes."
	$(PIP) -e .
	touch $@

# Names the packages of pyproject.toml's extras. Asking pip for ".[dev]" would build the kernels again.
EXTRAS = $(BIN)/python -c "import sys, tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
	print(*(name for extra in sys.argv[1:] for name in project['optional-dependencies'][extra]), sep='\n')"

.venv/dev: .venv/built
	$(EXTRAS) dev remote-code > $@.txt
	$(PIP) -r $@.txt
	@# The tests' oracle for its own layouts. It asks for a newer torch than ours, and must not replace a ROCm build.
	$(PIP) --no-deps compressed-tensors==0.21.0 loguru==0.8.0
	@# Dynamo would downgrade pydantic, and LMCache would downgrade numpy and bring CUDA. These are all that we use of them.
	$(PIP) --no-deps ai-dynamo==1.6.1 ai-dynamo-runtime==1.6.1 || echo "Dynamo's tests will skip."
	$(PIP) --no-deps $(LMCACHE) && $(PIP) cryptography || echo "LMCache's tests will skip."
	$(BIN)/python $(call HAS,triton) || $(PIP) triton
	$(BIN)/python $(call HAS,mooncake) || $(PIP) mooncake-transfer-engine-non-cuda || echo "Mooncake's tests will skip."
	touch $@

.venv/triton-%: | .venv/dev
	$(PIP) --no-deps --target $@ triton==$*

.venv/eval: .venv/dev
	$(EXTRAS) eval > $@.txt
	$(PIP) -r $@.txt
	touch $@

# pip's cache may hold a llama.cpp that was compiled for another CPU.
.venv/race: .venv/built
	@echo "Installing llama.cpp. The first time, it is compiled for this CPU, which takes about nine minutes."
	$(EXTRAS) race > $@.txt
	$(PIP) --no-cache-dir --no-binary llama-cpp-python -r $@.txt
	touch $@
