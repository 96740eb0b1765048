# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The version that the tests are run on; any that requirements.txt allows can be given instead.
TORCH ?= torch==2.13.0
FAMILY ?= qwen2vl
BIN := $(VENV)/bin

.PHONY: demo test lint test-lowest

demo: $(VENV)/installed
	$(BIN)/python tools/demo.py $(FAMILY)

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The tests on the lowest versions that requirements.txt allows.
test-lowest:
	$(PYTHON) -m venv $(VENV)-lowest
	sed 's/>=/==/' requirements.txt > $(VENV)-lowest/requirements.txt
	$(VENV)-lowest/bin/pip install -q -r $(VENV)-lowest/requirements.txt -r requirements-dev.txt
	$(VENV)-lowest/bin/python -m pytest -n 2 --dist worksteal

$(VENV)/installed: requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "$(TORCH)" -r requirements.txt
	touch $@

$(VENV)/installed-dev: $(VENV)/installed requirements-dev.txt
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@
