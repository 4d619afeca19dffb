# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
CUDA ?= cuda13

.PHONY: demo test test-slow test-versions lint gpu benchmark generated

demo: .venv/base
	$(BIN)/python examples/word_vectors.py $(ARGS)

test: .venv/test
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m pytest -n auto -m "not slow" $(ARGS)

test-slow: .venv/test
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m pytest -m slow $(ARGS)

lint: .venv/test .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu: .venv/test .venv/$(CUDA)
	$(BIN)/python -m pytest tests/gpu
	$(BIN)/python benchmarks/gpu.py

benchmark: .venv/test
	$(BIN)/python -m benchmarks $(ARGS)

.venv/base: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# One stamp for each extra of setup.cfg.
.venv/%: .venv/base
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
