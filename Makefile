PYTHON ?= python3
BIN := .venv/bin

.PHONY: install quickstart test test-clusters test-simulated gpu-report offline-wheels lint generated

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 13) else "Python 3.11 or 3.12 is needed: make PYTHON=python3.12 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev,tensorboard,trl,wandb]'
	$(BIN)/python -m compileall -q nemo_rl_moe
	touch $@

quickstart: install
	$(BIN)/nemo-rl-moe train quickstart

# These start drivers and nodes of their own, and kill them.
CLUSTER_TESTS := tests/e2e/test_attach.py tests/e2e/test_faults.py
test: install .venv/megatron-0.16.1 .venv/megatron-0.21.0
	$(BIN)/pytest $(addprefix --ignore=,$(CLUSTER_TESTS))

# The sources of both supported versions, to which a test holds our copy of their defaults.
.venv/megatron-%: | install
	$(BIN)/pip install --quiet --no-deps --no-compile --only-binary :all: --python-version 3.12 \
		--ignore-requires-python --target $@ megatron-core==$*

test-clusters: install
	$(BIN)/pytest $(CLUSTER_TESTS)

# The CUDA path, on simulated devices. It needs a C++ compiler.
test-simulated: install
	$(BIN)/python -m tests.support.simulated_cuda --gpus 4 $(BIN)/pytest tests/gpu/simulated tests/gpu

# It installs nothing: it runs with the PYTHON that you name, or else in .venv where there is one.
REPORT_PYTHON := $(if $(and $(filter file,$(origin PYTHON)),$(wildcard .venv/installed)),$(BIN)/python,$(PYTHON))
gpu-report:
	$(REPORT_PYTHON) tools/gpu_report.py $(REPORT_OPTIONS)

# What gpu-report needs on a machine that has Python 3.12, torch and Transformers, and no network.
ARCH ?= x86_64
DOWNLOAD = $(PYTHON) -m pip download --quiet --dest offline-wheels -c offline-wheels/constraints.txt \
	--python-version 3.12 --only-binary :all: --platform manylinux_2_28_$(ARCH) --platform manylinux2014_$(ARCH)
offline-wheels:
	rm -rf offline-wheels && mkdir offline-wheels
	sed -e '/python_version </d' -e 's/;.*//' constraints.txt > offline-wheels/constraints.txt
	$(DOWNLOAD) --no-deps megatron-core torchao
	$(DOWNLOAD) hypothesis omegaconf psutil pydantic pytest pytest-timeout rich typer
	du -sh offline-wheels

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The key reference, the JSON Schema and the snapshot of every shipped recipe's backend values.
generated: install
	$(BIN)/python tools/generate.py
