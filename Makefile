PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNELS := $(wildcard src/forebay/kernels/*.pyx src/forebay/kernels/*.pxd)

.PHONY: demo test lint clean

demo: $(VENV)/installed
	$(BIN)/forebay demo

test: $(VENV)/dev
	$(BIN)/pytest -q -n auto

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv* build dist src/*.egg-info src/forebay/kernels/*.so

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q "pip>=25.1"

$(VENV)/installed: pyproject.toml setup.py $(KERNELS) | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/dev: $(VENV)/installed
	$(BIN)/pip install -q --group dev
	touch $@
