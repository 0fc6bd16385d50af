PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
# Further flags for the run, as in: make conformance ARGS="--sglang 0.5.22"
ARGS ?=

.PHONY: conformance test test-oldest test-newest lint bench docs

conformance: .venv/ready
	$(BIN)/lora-conformance run --sglang 1.0.1 $(ARGS)

test: .venv/ready
	$(BIN)/pytest tests -n 2 --dist loadfile
	$(BIN)/lora-conformance run --sglang 1.0.1 --profile smoke

# .venv's huggingface_hub declares a pytest plugin that the older one lacks.
OLDEST := PYTHONPATH=$(CURDIR)/build/overlays/oldest PYTEST_ADDOPTS="-p no:huggingface_hub"
NEWEST := PYTHONPATH=$(CURDIR)/build/overlays/newest
# 0.5.10 has faults that are not on record, so its slice is of properties that do not reach them.
OLDEST_SLICE := sizing or whole_kv_heads or csgmv_matches or long_requests or small_twins
NEWEST_SLICE := sizing or slicing or moe_kernels or triton_v2 or logprobs

# The interpreter's tests run kernels of 1.0.1, which cannot be imported under the oldest transformers.
test-oldest: .venv/ready build/overlays/oldest/ready
	PYTHONPATH=$(CURDIR)/build/overlays/oldest/only-triton $(BIN)/pytest tests/test_interpreter.py
	$(OLDEST) $(BIN)/lora-conformance run --sglang 0.5.10 --profile smoke -k "$(OLDEST_SLICE)" \
		--report-dir build/report-oldest

test-newest: .venv/ready build/overlays/newest/ready
	$(NEWEST) $(BIN)/pytest tests/test_interpreter.py
	$(NEWEST) $(BIN)/lora-conformance run --sglang 1.0.1 --profile smoke -k "$(NEWEST_SLICE)" \
		--report-dir build/report-newest

# The folders import as lora_conformance.*, so the checkers see them through links under that name.
lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/lint/lora_conformance
	cd build/lint/lora_conformance && ln -sf $(addprefix ../../../,cases cli fixtures harness kernels models reference strategies) .
	cd build/lint && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p lora_conformance

docs: .venv/ready
	$(BIN)/python docs/generate_findings.py

bench: .venv/ready
	$(BIN)/python benchmarks/interpreter.py
	$(BIN)/python benchmarks/profiles.py

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --disable-pip-version-check -c constraints.txt -e ".[dev,http,quantized]"
	touch $@

# Other versions of a few packages, to put ahead of .venv's. One torch serves them all.
build/overlays/%/ready: constraints-%.txt | .venv/ready
	rm -rf $(@D)
	$(BIN)/pip install --disable-pip-version-check --no-deps --no-compile --target $(@D) -r $<
	mkdir $(@D)/only-triton
	cd $(@D)/only-triton && ln -s ../triton* .
	touch $@
