# Each target first installs what it needs into $(VENV), from nothing but Python 3.14 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-gpu lint bench bench-gpu docs notebooks

# Tune a model on real data, and write quickstart.png.
demo: $(VENV)/plot.installed
	$(BIN)/python examples/quickstart.py

# The tests and the docstrings' examples. ARGS goes to pytest, as in `make test ARGS="-k tune"`.
test: $(VENV)/test.installed
	JAX_PLATFORMS=cpu $(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile $(ARGS)

# The same on an NVIDIA card, with XLA's optimisations on. It fails if JAX finds no card.
test-gpu: $(VENV)/test.installed $(VENV)/cuda.installed
	JAX_PLATFORMS=cuda,cpu $(BIN)/python -c "import jax; print(jax.devices('cuda'))"
	JAX_PLATFORMS=cuda,cpu JAX_DISABLE_MOST_OPTIMIZATIONS=false $(BIN)/pytest --numprocesses=4 --dist=loadfile $(ARGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Time kernax beside its peers, into results/. `make bench ARGS=--help` lists the options.
bench: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: $(VENV)/bench.installed $(VENV)/cuda.installed
	$(BIN)/python -m benchmarks gpu --device gpu $(ARGS)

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
