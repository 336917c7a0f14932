PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile

.PHONY: quickstart install test test-fast wheel lint docs benchmark

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.core-installed

quickstart: $(VENV)/.core-installed
	$(BIN)/python experiments/quickstart.py

install: $(VENV)/.installed

test: install
	$(PYTEST)

test-fast: install
	$(PYTEST) -m "not slow"

# mypy, import-linter and mkdocstrings do not read the mapping of three directories onto one package, so they use this.
wheel: install
	rm -rf build/lib build/wheel build/unpacked
	$(BIN)/python -m build --wheel --no-isolation --outdir build/wheel . > /dev/null
	$(BIN)/python -m zipfile --extract build/wheel/*.whl build/unpacked

lint: wheel
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd build/unpacked && $(BIN)/lint-imports --no-cache $(CURDIR)/pyproject.toml
	cd build/unpacked && $(BIN)/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache tasksuite

docs: wheel
	rm -rf build/site-source
	mkdir build/site-source
	git ls-files --cached --others --exclude-standard | tar -cf - -T - | tar -xf - -C build/site-source
	$(BIN)/zensical build --strict --clean

benchmark: install
	$(BIN)/python -m pip install --quiet --editable ".[benchmark]"
	$(BIN)/python experiments/speed/run.py
