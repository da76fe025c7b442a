PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNELS := $(wildcard src/forebay/kernels/*.pyx src/forebay/kernels/*.pxd)

.PHONY: demo test interop package lint clean

demo: $(VENV)/installed
	$(BIN)/forebay demo

test: $(VENV)/dev
	$(BIN)/pytest -q -n auto

interop: $(VENV)/dev .venv-pypaimon/installed .venv-pypaimon-rust/installed build/paimon-java/installed
	$(BIN)/pytest -q tests/interop --ignore tests/interop/test_package.py

package: $(VENV)/dev
	$(BIN)/pytest -q tests/interop/test_package.py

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

# Each Python reader of the lake has an environment of its own, since pypaimon pins an old pyarrow.
.venv-%/installed: tests/interop/readers/%.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install -q -r $<
	touch $@

build/paimon-java/installed: tests/interop/pom.xml
	rm -rf $(@D)
	mvn -B -q -f $< dependency:copy-dependencies -DoutputDirectory="$(CURDIR)/$(@D)"
	touch $@
