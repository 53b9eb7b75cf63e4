PYTHON ?= python3
BIN := .venv/bin

.PHONY: install quickstart test lint generated

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 13) else "Python 3.11 or 3.12 is needed: make PYTHON=python3.12 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev,mxfp8,tensorboard,trl,wandb]'
	$(BIN)/python -m compileall -q nemo_rl_moe
	touch $@

quickstart: install
	$(BIN)/nemo-rl-moe train quickstart

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The key reference, the JSON Schema and the snapshot of every shipped recipe's backend values.
generated: install
	$(BIN)/python tools/generate.py
