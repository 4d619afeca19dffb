# Every target sets up what it needs, in .venv.
PYTHON ?= python3
NEWEST ?= python3.13
VENV := .venv
BIN := $(VENV)/bin
# The lower bounds of setup.cfg, as exact versions.
OLDEST = $(shell sed -n '/^install_requires/,/^$$/s/>=/==/p' setup.cfg)
OLDEST_TORCH = $(shell sed -n 's/^torch = torch>=/torch==/p' setup.cfg)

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
	$(MAKE) .venv/oldest/test VENV=.venv/oldest PINS="$(OLDEST)"
	.venv/oldest/bin/python -m pip install --quiet $(OLDEST_TORCH)
	$(MAKE) test VENV=.venv/oldest

generated: $(VENV)/test
	$(BIN)/python -m opreg.tools.stubs
	$(BIN)/python -m opreg ops --markdown > docs/operators.md
	$(BIN)/python docs/write_reference.py
	$(BIN)/python -m tests.public_api > $(VENV)/public_api.txt
	mv $(VENV)/public_api.txt tests/

lint: $(VENV)/test $(VENV)/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The one target that installs nothing: it uses what the machine's Python has.
gpu:
	$(PYTHON) tests/gpu/run.py $(ARGS)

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
