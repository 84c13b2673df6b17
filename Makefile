PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
FRAMEWORKS := .venv/frameworks
SUDO := $(shell [ "$$(id -u)" = 0 ] || echo sudo)

.PHONY: run test test-all test-frameworks lint bench chaos check-cuda check-isa check-k8s setup redis

# Flags go in ARGS: make run ARGS="--replicas 2"
run: setup
	@exec $(BIN)/headrace serve $(ARGS)

test: setup
	$(BIN)/pytest --numprocesses 2 -m 'not slow' $(ARGS)

test-all: setup $(FRAMEWORKS)/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt selenium schemathesis sentence-transformers cohere
	$(BIN)/pip install --quiet --no-deps mistral-common tiktoken pydantic-extra-types pycountry  # it pins an older numpy
	$(BIN)/pytest --numprocesses 2 $(ARGS)

test-frameworks: setup $(FRAMEWORKS)/.installed
	$(BIN)/pytest tests/frameworks $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

check-cuda: $(INSTALLED)
	$(BIN)/python tests/cuda/check.py $(ARGS)

# The kernels that this CPU may not run, under emulators. docs/cpu.md lists what to install.
check-isa: $(INSTALLED)
	$(BIN)/python -m tests.isa.check x86 $(ARGS)
	$(BIN)/python -m tests.isa.check arm $(ARGS)

# Where micromamba is, it installs the programs that are missing.
check-k8s:
	@command -v kube-apiserver >/dev/null || test -x .venv/k8s/bin/kube-apiserver || ! command -v micromamba >/dev/null \
		|| micromamba create -q -y -p "$(CURDIR)/.venv/k8s" -c conda-forge kubernetes-server kubernetes-client etcd
	PATH="$(CURDIR)/.venv/k8s/bin:$$PATH" $(PYTHON) k8s/check.py

chaos: setup
	$(BIN)/python -m benchmarks.chaos $(ARGS)

setup: $(INSTALLED) redis

$(INSTALLED): pyproject.toml constraints.txt setup.py $(wildcard headrace/ops/cpu/csrc/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# Apart from ours, so that their versions do not decide ours.
$(FRAMEWORKS)/.installed: tests/frameworks/requirements.txt
	$(PYTHON) -m venv --clear $(FRAMEWORKS)
	$(FRAMEWORKS)/bin/pip install --quiet --requirement $<
	touch $@

redis:
	@if command -v redis-server >/dev/null || command -v valkey-server >/dev/null; then :; \
	elif command -v apt-get >/dev/null; then \
		$(SUDO) apt-get update && $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y redis-server; \
	elif command -v dnf >/dev/null; then $(SUDO) dnf install -y redis; \
	elif command -v brew >/dev/null; then brew install redis; \
	else echo "Install redis-server or valkey-server, then run make again." >&2; exit 1; fi
