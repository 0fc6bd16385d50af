PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
# Further flags for the run, as in: make conformance ARGS="--sglang 0.5.22"
ARGS ?=

.PHONY: conformance test lint bench

conformance: .venv/ready
	$(BIN)/lora-conformance run --sglang 1.0.1 $(ARGS)

test: .venv/ready
	$(BIN)/pytest tests -n 2 --dist loadfile
	$(BIN)/lora-conformance run --sglang 1.0.1 --profile smoke

# The folders import as lora_conformance.*, so the checkers see them through links under that name.
lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/lint/lora_conformance
	cd build/lint/lora_conformance && ln -sf $(addprefix ../../../,cli fixtures harness kernels reference strategies) .
	cd build/lint && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p lora_conformance

bench: .venv/ready
	$(BIN)/python benchmarks/interpreter.py
	$(BIN)/python benchmarks/profiles.py

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --disable-pip-version-check -c constraints.txt -e ".[dev]"
	touch $@
