PYTHON ?= python3
BIN := .venv/bin
TYPING := build/typing/loaderbench
BENCHMARKS := accuracy overhead self_against_self fairness planted_causes tune_landscapes tune_against_grid

.PHONY: bench paper selfbench setup test lint typing-tree

bench: setup
	$(BIN)/loaderbench run experiment=quick $(ARGS)

paper: setup
	$(BIN)/loaderbench install --if-possible hub squirrel
	$(BIN)/loaderbench run experiment=paper $(ARGS)

# Each runs even if the one before missed its target.
selfbench: setup
	@missed=; for name in $(BENCHMARKS); do \
	  printf '\n%s\n' "== $$name"; $(BIN)/python benchmarks/$$name.py || missed="$$missed $$name"; \
	done; [ -z "$$missed" ] || { echo "Missed:$$missed"; exit 1; }

# FFCV and MinIO need programs that pip cannot bring. Without those they are skipped, with the remedy.
setup: .venv/installed
	-@$(BIN)/loaderbench install --if-possible ffcv minio

.venv/installed: pyproject.toml pins.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint pins.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q bench datasets loaders
	touch $@

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

lint: .venv/installed typing-tree
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p loaderbench
	cd build/typing && ../../$(BIN)/lint-imports --no-cache --no-logo ../../pyproject.toml

# Neither mypy nor import-linter follows the mapping of four folders to one package, so they read a tree of links.
typing-tree:
	@rm -rf $(TYPING) && mkdir -p $(TYPING)
	@for path in bench/[a-z]* bench/__init__.py conf datasets loaders; do ln -s ../../../$$path $(TYPING)/; done
