# Each target first installs what it needs into $(VENV), from nothing but Python 3.14 or newer.
# test-gpu and bench-gpu need no network: they run $(PYTHON) with the packages that it has.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS := --numprocesses=auto --maxprocesses=8

.PHONY: demo test test-gpu check-gpu lint bench bench-gpu docs notebooks

# Tune a model on real data, and write quickstart.png.
demo: $(VENV)/plot.installed
	$(BIN)/python examples/quickstart.py

# The tests and the docstrings' examples. ARGS goes to pytest, as in `make test ARGS="-k tune"`.
test: $(VENV)/test.installed
	JAX_PLATFORMS=cpu $(BIN)/pytest $(WORKERS) --dist=loadfile $(ARGS)

# The same on an NVIDIA card, with XLA's optimisations on. It fails if JAX finds no card.
test-gpu:
	JAX_PLATFORMS=cuda,cpu $(PYTHON) -c "import jax; print(jax.devices('cuda'))"
	JAX_PLATFORMS=cuda,cpu JAX_DISABLE_MOST_OPTIMIZATIONS=false $(PYTHON) -m pytest --verbose --numprocesses=auto \
		--maxprocesses=12 --dist=worksteal $(ARGS)

# What can be checked with no card: each program as XLA compiles it for an H100, then a card's tiles on the CPU.
# JAX's CUDA plugin complains where there is no card, so it gets an environment of its own.
check-gpu:
	$(MAKE) VENV=$(VENV)-card $(VENV)-card/card-compiler.installed
	JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 JAX_DISABLE_MOST_OPTIMIZATIONS=false \
		JAX_ENABLE_COMPILATION_CACHE=false $(VENV)-card/bin/pytest $(WORKERS) tests/card/check_programs.py
	JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 $(VENV)-card/bin/pytest $(WORKERS) --as-on-a-card \
		tests/linalg tests/solvers

lint: $(VENV)/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Time kernax beside its peers, into results/. `make bench ARGS=--help` lists the options.
bench: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu:
	$(PYTHON) -m benchmarks gpu --device gpu $(ARGS)

# Build the manual into site/.
docs: $(VENV)/docs.installed
	$(BIN)/mkdocs build --strict

# Run the notebooks, and store their outputs in them.
NOTEBOOK_FLAGS ?= --inplace
notebooks: $(VENV)/notebooks.installed
	$(BIN)/jupyter execute $(NOTEBOOK_FLAGS) notebooks/*.ipynb

# The package with one of pyproject.toml's extras.
$(VENV)/%.installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[$*]"
	@touch $@

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
