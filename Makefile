PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
TORCH := $(shell grep '^torch==' constraints.txt)
INSTALL_TORCH = .venv/bin/pip install --quiet $(TORCH)+$(BUILD) --index-url https://download.pytorch.org/whl/$(BUILD)

# pip would only say that it finds no torch.
define CHECK_PLATFORM
import platform, sys
def version(text): return [int(part) for part in text.split(".")[:2]]
mac, (libc, libc_version) = platform.mac_ver()[0], platform.libc_ver()
if not (3, 11) <= sys.version_info[:2] <= (3, 14):
    sys.exit("error: this is Python %s, and 3.11 to 3.14 work. Name one: make PYTHON=python3.13" % platform.python_version())
if mac and (platform.machine() != "arm64" or version(mac) < [14]):
    sys.exit("error: $(TORCH) needs macOS 14 or later, and a Python for Apple silicon")
if libc == "glibc" and version(libc_version) < [2, 28]:
    sys.exit("error: $(TORCH) needs glibc 2.28, and this has %s. Use a container, or conda-forge's pytorch" % libc_version)
endef
export CHECK_PLATFORM

.PHONY: demo test test-quick test-gpu check-gpu lint torch

demo: .venv/.base
	.venv/bin/accelerate launch --config_file accelerate_configs/single_gpu.yaml train.py

test: .venv/.dev
	.venv/bin/pytest -n 3 --dist worksteal

test-quick: .venv/.dev
	.venv/bin/pytest -n 2 --dist worksteal -m 'not slow and not cluster'

test-gpu: .venv/.dev
	.venv/bin/pytest -m gpu

# Tests your own config on this machine's cards, as in: make check-gpu ARGS='--config configs/mine.yaml'
check-gpu: .venv/.dev
	@.venv/bin/python -m accelerate_template.testing.config_checks $(ARGS)

lint: .venv/.dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
# generator: begin
	.venv/bin/lint-imports --no-logo

.PHONY: test-cluster bench

test-cluster: .venv/.dev
	.venv/bin/pytest -m cluster

bench: .venv/.dev
	.venv/bin/python -m benchmarks $(ARGS)
# generator: end

# Another build of torch, such as BUILD=cu126 or BUILD=cpu. With any other target, BUILD is for a new .venv.
torch: .venv/.base
	$(if $(BUILD),,$(error name the build, as in: make torch BUILD=cu126))
	$(INSTALL_TORCH)

.venv/.base: pyproject.toml constraints.txt
	@$(PYTHON) -c "$$CHECK_PLATFORM"
	@test -e .venv || trap 'test -e $@ || rm -rf .venv' EXIT; set -ex; \
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv; \
	$(if $(BUILD),$(INSTALL_TORCH);) .venv/bin/pip install --quiet --constraint constraints.txt --editable .; \
	touch $@

.venv/.dev: .venv/.base
	.venv/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
