PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt

.PHONY: setup demo test lint bench soak real-model reference constraints

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("runwright needs Python 3.11 or newer: try make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(INSTALL) --group dev --editable '.[plot,postgres]'
	@$(INSTALL) --editable '.[semantic]' 2>/dev/null \
		|| echo "The extra 'semantic' can't be installed for this Python, so tools are searched by keyword."
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

# More workers than two cores have, since many tests wait. tests/conftest.py sets the order.
test: setup
	$(BIN)/pytest --numprocesses 5 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

soak: setup
	$(BIN)/pytest -m slow -k 'not real_model' $(ARGS)

real-model: setup
	$(BIN)/pytest -m slow -k real_model $(ARGS)

reference: setup
	$(BIN)/python -m tests.release.reference

constraints:
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --group dev --universal \
		--python-version 3.11 --no-header --no-annotate --output-file constraints.txt
