# Every target sets up what it needs, in .venv.
PYTHON ?= python3
NEWEST ?= python3.13
CUDA ?= cuda13
VENV := .venv
BIN := $(VENV)/bin
# The lower bounds of setup.cfg, as exact versions.
OLDEST = $(shell sed -n '/^install_requires/,/^$$/s/>=/==/p' setup.cfg)

# The tests start many interpreters, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-versions lint gpu benchmark generated

demo: $(VENV)/base
	$(BIN)/python examples/word_vectors.py $(ARGS)

test: $(VENV)/test
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m pytest -n auto -m "not slow" $(ARGS)

test-slow: $(VENV)/test
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m pytest -m slow $(ARGS)

test-versions:
	$(MAKE) test VENV=.venv/newest PYTHON=$(NEWEST)
	$(MAKE) test VENV=.venv/oldest PINS="$(OLDEST)"

generated: $(VENV)/test
	$(BIN)/python -m opreg.tools.stubs
	$(BIN)/python -m opreg ops --markdown > docs/operators.md
	$(BIN)/python -m tests.public_api > tests/public_api.txt

lint: $(VENV)/test $(VENV)/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It has a venv of its own, since the CuPy of the extra `test` cannot lie beside another.
gpu: GPU_VENV := $(VENV)/gpu-$(CUDA)
gpu:
	@$(PYTHON) -c "import ctypes; ctypes.CDLL('libcuda.so.1')" 2>/dev/null || \
		{ echo "make gpu needs a GPU, and this machine has no NVIDIA driver" >&2; exit 1; }
	$(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/python -m pip install --quiet --editable ".[$(CUDA),torch]" pytest
	$(GPU_VENV)/bin/python -m pytest tests/gpu --real-gpu $(ARGS)
	$(GPU_VENV)/bin/python -m benchmarks.gpu

benchmark: $(VENV)/test
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/base: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable . $(PINS)
	touch $@

# One stamp for each extra of setup.cfg.
$(VENV)/%: $(VENV)/base
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(PINS)
	touch $@
