PYTHON ?= python3
BIN := .venv/bin
# torch goes first and by its exact version, so that pip keeps a build of it that is at hand.
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: install quickstart test lint docs benchmark gpu-check

install: .venv/.development

quickstart: .venv/.installed
	$(BIN)/lit-rl fit --config quickstart --ckpt_path last

test: .venv/.development
	$(BIN)/python -m pytest --numprocesses 2

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.development
	$(BIN)/mkdocs build --strict

benchmark: .venv/.development
	$(BIN)/python benchmarks/speed.py

# It installs nothing: it takes the project's environment if there is one, and otherwise the machine's own Python.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m lit_rl.check $(OPTIONS)

.venv/.installed: setup.cfg constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) $$(grep '^torch==' constraints.txt)
	$(INSTALL) --editable .
	touch $@

.venv/.development: .venv/.installed
	$(INSTALL) --editable '.[quantize,excel,maths,mcp,report,compare,images,judge,dev]'
	touch $@
