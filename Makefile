# `make demo` and `make test` set up all that they need, in .venv. ARGS is passed on to either.
PYTHON ?= python3
VENV ?= .venv

FOLDERS := analysis benchmarks cli common compiler emulator kernels llama profiles runtime serving tracing tutorials visualizer
LINKED := build/linked
IN_PARALLEL := --numprocesses auto --maxprocesses 4 --dist worksteal
PYTEST := $(VENV)/bin/pytest $(IN_PARALLEL)
OLDEST_VENV := build/oldest/venv

# The ends of the range that pyproject.toml accepts, and the tests that depend on the version.
OTHER_TRITONS := 3.6.0 3.9.0
TRITON_TESTS := tests/kernels tests/compiler tests/runtime tests/emulator/test_{scripts,races}.py \
	--ignore tests/runtime/cuda/test_cuda_mutants.py tests/tutorials/test_learners_kernels.py \
	tests/llama/test_faults.py tests/cli/test_gpu_commands.py

# torch's build for CUDA 13, whose calls the mock answers. constraints.txt would give another.
MOCK_VENV := build/mock-cuda/venv
MOCK_TORCH := 2.14.1

.PHONY: demo test test-full test-oldest test-mock-cuda lint check-wheel gpu-check tune recordings lesson-recordings capture
SHELL := bash
.SHELLFLAGS := -o pipefail -c
# Some containers set this. Each of the tests' many processes would then compile our source again.
unexport PYTHONDONTWRITEBYTECODE

demo: $(VENV)/.has-app
	@$(VENV)/bin/streamscope watch $(ARGS)

test: $(VENV)/.has-test
	$(PYTEST) $(ARGS)

test-full: $(VENV)/.has-test
	$(PYTEST) --full -W error $(ARGS)
	$(MAKE) $(OTHER_TRITONS:%=test-triton-%)

# Another Triton goes in front of the environment's own.
test-triton-%: $(VENV)/.has-test build/triton-%/.installed
	PYTHONPATH="$(CURDIR)/build/triton-$*$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTEST) --full -W error $(TRITON_TESTS) $(ARGS)

.PRECIOUS: build/triton-%/.installed
build/triton-%/.installed: | $(VENV)/.has-test
	@rm -rf $(@D)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-deps --target $(@D) triton==$*
	@touch $@

# The oldest version of each package that pyproject.toml accepts. Its torch takes about 6 GB.
test-oldest: $(OLDEST_VENV)/.installed
	$(OLDEST_VENV)/bin/pytest $(IN_PARALLEL) $(ARGS)

$(OLDEST_VENV)/.installed: pyproject.toml
	$(MAKE) VENV=$(OLDEST_VENV) $(OLDEST_VENV)/bin/pip
	sed '/^test = /,$$d' pyproject.toml | grep -oE '[a-z0-9-]+>=[0-9.]+' | grep -v setuptools | sed 's/>=/==/' \
		> $(OLDEST_VENV)/constraints.txt
	$(OLDEST_VENV)/bin/pip install --quiet --disable-pip-version-check \
		--constraint $(OLDEST_VENV)/constraints.txt --editable '.[test]'
	@touch $@

# Two GPUs, each with so little memory that no run measures the bandwidth, which is slow on the mock.
test-mock-cuda: $(MOCK_VENV)/.installed
	PYTHON=$(MOCK_VENV)/bin/python MOCK_CUDA_DEVICES=2 MOCK_CUDA_MEMORY_MB=1000 tests/mock_cuda/run \
		$(MOCK_VENV)/bin/pytest $(IN_PARALLEL) \
		--require-gpu -m '(gpu and not hardware) or mock_cuda' $(ARGS)

$(MOCK_VENV)/.installed: pyproject.toml constraints.txt
	@echo "Installing torch's CUDA build into $(MOCK_VENV). It takes about 6 GB." >&2
	$(MAKE) VENV=$(MOCK_VENV) $(MOCK_VENV)/bin/pip
	grep -v '^torch==\|^triton==' constraints.txt > $(MOCK_VENV)/constraints.txt
	$(MOCK_VENV)/bin/pip install --quiet --disable-pip-version-check --constraint $(MOCK_VENV)/constraints.txt \
		'torch===$(MOCK_TORCH)' --editable '.[test]'
	@touch $@

lint: $(VENV)/.has-lint $(LINKED)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	cd $(LINKED) && "$(abspath $(VENV))/bin/mypy" --config-file ../../pyproject.toml -p streamscope
	cd $(LINKED) && "$(abspath $(VENV))/bin/mypy" --config-file ../../pyproject.toml ../../scripts/*.py

# ARGS=--git installs the last commit from a git URL, in place of the wheel.
check-wheel: $(VENV)/.has-test
	$(VENV)/bin/python scripts/check_wheel.py $(ARGS)

recordings: $(VENV)/.has-app
	$(VENV)/bin/python scripts/make_recordings.py $(ARGS)

lesson-recordings: $(VENV)/.has-app
	$(VENV)/bin/python scripts/record_lessons.py $(ARGS)

capture: $(VENV)/.has-test
	$(VENV)/bin/streamscope export default -o docs/two-tokens.gif --token 5-6
	$(VENV)/bin/streamscope export continuous -o docs/serving.gif --step 9-12

# These two install and download nothing. They use the environment of `make test` if there is one, or else
# $(PYTHON). ARGS='--device cpu' rehearses them without a GPU.
gpu-check tune: FOUND := $(if $(wildcard $(VENV)/.has-test),$(VENV)/bin/python,$(PYTHON))
gpu-check tune: export PYTHONPATH := $(CURDIR)/$(LINKED)$(if $(PYTHONPATH),:$(PYTHONPATH))

gpu-check: $(LINKED)
	$(FOUND) scripts/gpu_check.py $(ARGS)

tune: $(LINKED)
	$(FOUND) scripts/tune_tiles.py $(ARGS)

# The folders under their import name, for what does not go through an installed package.
$(LINKED): Makefile
	@rm -rf $@ && mkdir -p $@/streamscope && ln -s $(FOLDERS:%=../../../%) $@/streamscope

$(VENV)/.has-test: EXTRA := [test]
$(VENV)/.has-lint: EXTRA := [lint]
$(VENV)/.has-%: pyproject.toml constraints.txt | $(VENV)/bin/pip
	@echo "Installing into $(VENV). The first time takes a few minutes." >&2
	@$(VENV)/bin/pip install --disable-pip-version-check --constraint constraints.txt --editable '.$(EXTRA)' >&2
	@touch $@

# Debian's and Colab's Pythons make environments without pip, unless python3-venv is installed.
$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "streamscope needs Python 3.11 or later. Name one: make PYTHON=python3.12" >&2; exit 1; }
	@$(PYTHON) -m venv $(VENV) >/dev/null || $(PYTHON) -m pip --python $(VENV)/bin/python install pip >&2 || \
		{ echo "$(PYTHON) cannot make an environment (Debian, Ubuntu: apt install python3-venv)." >&2; exit 1; }
