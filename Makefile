PYTHON ?= python3
WORKERS ?= 4
BIN := .venv/bin

.PHONY: setup demo test lint drills bench soak

setup: .venv/ready

.venv/ready: pyproject.toml constraints.txt
	@test -x $(BIN)/pip || $(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 14) else \
		"fl5g needs Python 3.11, 3.12 or 3.13, not %d.%d; name one, as in: make PYTHON=python3.13" % sys.version_info[:2])'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[train,dev]'
	touch $@

demo: setup
	$(BIN)/fl5g demo $(FILES)

test: setup
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder --ignore tests/drills

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

drills: setup
	$(BIN)/pytest tests/drills

bench: setup
	$(BIN)/python -m benchmarks

soak: setup
	$(BIN)/python -m benchmarks.soak
