PYTHON ?= python3
VENV ?= .venv
GPU_PYTHON ?= 3.12
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
export ORT_DISABLE_TELEMETRY := 1
export RAY_USAGE_STATS_ENABLED := 0
# Keeps Ray on 127.0.0.1, on Linux too.
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER := 0

.PHONY: docs bench soak gpu-wheels demo test test-slow lint

demo: $(VENV)/.eval
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m "not slow"

test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.test
	$(BIN)/python docs/generate.py

# Trains the cases in CASES again, by default all fixtures. See tests/fixtures/make/README.md.
.PHONY: corpus
corpus: $(VENV)/.dev
	$(BIN)/python -m tests.fixtures.make.corpus $(if $(ENVIRONMENTS),--environments "$(ENVIRONMENTS)") $(CASES)

# Needs wrk.
bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.costly_clients
	$(BIN)/python -m benchmarks.acting
	$(BIN)/python -m benchmarks.cpu
	$(BIN)/python -m benchmarks.evaluation
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.large_checkpoints

soak: $(VENV)/.dev
	$(BIN)/python -m benchmarks.soak

# For `python -m benchmarks.gpu_check` on an offline machine, whose Python is GPU_PYTHON.
gpu-wheels:
	$(PYTHON) -m benchmarks.gpu_wheels --python $(GPU_PYTHON)

# Installs the extra that the stamp is named after.
$(VENV)/.%: pyproject.toml
	test -d $(BIN) || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
