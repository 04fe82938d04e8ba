# Each target sets up all that it needs, in .venv. With an NVIDIA driver, that includes the CUDA extra that suits it.
PYTHON ?= python3
BIN := .venv/bin
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -om1 '^[0-9]\+')
EXTRAS := dev$(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo ,cuda13 || echo ,cuda12))
NATIVE := $(shell find benchmarks ffi jaxconv tests -name '*.cuh' -o -name '*.cc' -o -name '*.h')

.PHONY: demo test lint package benchmark reference lock

demo: .venv/installed
	$(BIN)/python -m examples.digits

test: .venv/installed
	PATH=$(CURDIR)/$(BIN):$$PATH scripts/test

benchmark: .venv/installed
	$(BIN)/python -m benchmarks.layers

package:
	scripts/check-package

reference: .venv/installed
	$(BIN)/python -m scripts.reference

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run -Werror $(NATIVE)

# Renews the versions that the other targets install, for every Python and platform.
lock: .venv/installed
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 --upgrade --no-annotate --quiet \
	  --custom-compile-command 'make lock' --output-file requirements.lock

# pip keeps the locked versions in the second step, which adds jaxconv and the CUDA plugin of that JAX.
.venv/installed: requirements.lock pyproject.toml CMakeLists.txt $(wildcard ffi/*) jaxconv/kernels/common/arguments.cuh
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements.lock
	$(BIN)/python -m pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@
