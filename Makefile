# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
FAMILY ?= smolvlm
BIN := $(VENV)/bin

# The version that the tests are run on. It is fetched only if $(PYTHON) has no suitable torch.
TORCH ?= torch==2.13.0
HAS_TORCH = $(PYTHON) -c "import torch; assert torch.__version__ >= (2, 11)" 2>/dev/null

.PHONY: install demo test test-all lint test-lowest gpu-check

install: $(VENV)/installed

demo: $(VENV)/installed
	$(BIN)/python tools/demo.py $(FAMILY)

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-all: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal --all

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The tests on the lowest versions that requirements.txt allows. torchvision adds those that load
# an export through AutoProcessor.
test-lowest:
	$(PYTHON) -m venv $(VENV)-lowest
	sed 's/>=/==/' requirements.txt > $(VENV)-lowest/requirements.txt
	$(VENV)-lowest/bin/pip install -q -r $(VENV)-lowest/requirements.txt -r requirements-dev.txt torchvision
	$(VENV)-lowest/bin/python -m pytest -n 2 --dist worksteal

# This installs nothing. It takes $(VENV) if there is one, and else the machine's own Python.
gpu-check:
	@$(or $(wildcard $(BIN)/python),$(PYTHON)) tools/gpu_check.py

# With a suitable torch, $(VENV) sees all of $(PYTHON)'s packages, and adds only what those lack.
$(VENV)/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	if $(HAS_TORCH); then \
		$(PYTHON) -c "import sys; print(*(p for p in sys.path if p.endswith('-packages')), sep='\n')" \
			> "$$($(BIN)/python -c "import sysconfig; print(sysconfig.get_path('purelib'))")/machine.pth"; \
	else \
		$(BIN)/pip install -q "$(TORCH)"; \
	fi
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed requirements-dev.txt
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@
