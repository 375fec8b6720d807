PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo test test-quick test-gpu lint

demo: .venv/.base
	.venv/bin/accelerate launch --config_file accelerate_configs/single_gpu.yaml train.py

test: .venv/.dev
	.venv/bin/pytest -n 2 --dist worksteal

test-quick: .venv/.dev
	.venv/bin/pytest -n 2 --dist worksteal -m 'not slow and not cluster'

test-gpu: .venv/.dev
	.venv/bin/pytest -m gpu

lint: .venv/.dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo
# generator: begin

.PHONY: test-cluster bench

test-cluster: .venv/.dev
	.venv/bin/pytest -m cluster

bench: .venv/.dev
	.venv/bin/python -m benchmarks $(ARGS)
# generator: end

.venv/.base: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON")'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.dev: .venv/.base
	.venv/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
