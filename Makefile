PYTHON ?= python3
BIN := .venv/bin
TYPING := build/typing/loaderbench
BENCHMARKS := accuracy overhead long_runs races four_loaders slices fairness planted_causes tune_landscapes tune_against_grid \
  profile_accuracy profile_lines profile_advice profile_fixes safety costs

# Such as cu126, where NVIDIA's driver cannot run the torch that pip takes by default. Otherwise empty.
TORCH_BUILD := $(shell $(PYTHON) -I loaders/setup/cuda.py)
of_build = $(addsuffix +$(TORCH_BUILD),$(shell grep -E '^($(1))==' pins.txt))
TORCH = $(call of_build,torch|torchvision)
FROM_TORCH_INDEX = $(BIN)/pip install --quiet --constraint pins.txt $(TORCH_INDEX:%=--extra-index-url '%/$(TORCH_BUILD)')
# `make test-gpu` uses what `make setup` made, unless there is none or PYTHON is given.
GPU_ENV := $(if $(and $(wildcard .venv/installed),$(filter file,$(origin PYTHON))),.venv,build/gpu)

.PHONY: bench paper selfbench setup test test-gpu lint typing-tree build/gpu build/frameworks

bench: .venv/runtime
	-@$(BIN)/loaderbench install --if-possible minio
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

.venv/runtime: pyproject.toml pins.txt | $(TORCH_BUILD:%=.venv/torch-%)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint pins.txt --editable .
	$(BIN)/python -m compileall -q bench datasets loaders
	touch $@

.venv/installed: .venv/runtime
	$(BIN)/pip install --quiet --constraint pins.txt --editable '.[dev]'
	touch $@

# Without that build all but the GPUs works, so the rest is installed anyway, and the next `make` tries again.
.venv/torch-%: pins.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing $(TORCH), for this machine's driver"
	@$(FROM_TORCH_INDEX) $(TORCH) && touch $@ || echo "The GPUs here need $(TORCH), which pip could not get." \
	  "Run \`make setup TORCH_INDEX=URL\` with the address of PyTorch's own index, which ends in /whl." >&2
	-@[ ! -e $@ ] || $(FROM_TORCH_INDEX) $(call of_build,torchcodec)  # the default one links to CUDA 13

# Three workers fill two cores, since many tests wait for a window, a timeout or a server.
test: setup
	$(BIN)/pytest --numprocesses 3 --dist loadgroup $(ARGS)

test-gpu: $(GPU_ENV:.venv=.venv/installed)
	$(GPU_ENV)/bin/python -P -m pytest tests/gpu -m '' $(ARGS)

# It borrows PYTHON's packages, pip and torch among them, and adds what they lack: nothing pinned, and no Deep Lake.
# Where they lack nothing, it needs no network.
build/gpu:
	$(PYTHON) -m venv --clear --without-pip $@
	$(PYTHON) -P -c 'import sys; print(*sys.path, sep="\n")' | grep -e -packages \
	  > "$$(echo $@/lib/python*/site-packages)/borrowed.pth"
	$(PYTHON) -I -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
	  < pyproject.toml | grep -v ^deeplake > $@/requirements.txt
	$@/bin/python -P -m pip install --quiet --requirement $@/requirements.txt pytest 'setuptools>=77'
	$@/bin/python -P -m pip install --quiet --no-deps --no-build-isolation --editable .

# The extra `frameworks`, for the tests of `profile`. It borrows .venv's packages, and hides those that clash with it.
build/frameworks: .venv/installed
	$(BIN)/python -m venv --without-pip $@
	echo "$(CURDIR)"/.venv/lib/python*/site-packages > "$$(echo $@/lib/python*/site-packages)/borrowed.pth"
	$(BIN)/python -I -c 'import sys, tomllib; extras = tomllib.load(sys.stdin.buffer)["project"]["optional-dependencies"]; \
	  print(*extras["frameworks"], sep="\n")' < pyproject.toml > $@/requirements.txt
	$@/bin/python -P -m pip install --quiet --constraint tests/profile/frameworks.txt --requirement $@/requirements.txt

lint: .venv/installed typing-tree
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p loaderbench
	cd build/typing && ../../$(BIN)/lint-imports --no-cache --no-logo ../../pyproject.toml

# Neither mypy nor import-linter follows the mapping of four folders to one package, so they read a tree of links.
typing-tree:
	@rm -rf $(TYPING) && mkdir -p $(TYPING)
	@for path in bench/[a-z]* bench/__init__.py conf datasets loaders; do ln -s ../../../$$path $(TYPING)/; done
