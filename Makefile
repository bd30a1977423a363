PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
TOOLS := .tools
PIP := $(BIN)/python -m pip install --disable-pip-version-check --quiet
# A process for each core, of about 5 GB with its Ray. A file's tests share their workers, and tests/conftest.py orders the files.
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: install demo gpu-bench test test-quick lint docs constraints

install: $(INSTALLED)

# Torch goes first, so that nothing else picks its version. On Linux, its usual wheel is the CUDA build.
$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rloom needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) $$(grep '^torch==' constraints.txt)
	$(BIN)/python -m rloom.gpus
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(PIP) --constraint constraints.txt --editable '.[dev]'
	@touch $@

demo: $(INSTALLED)
	$(BIN)/rloom demo

# It installs nothing, since a GPU machine may have no network. Without $(VENV), it takes $(PYTHON) as it is.
gpu-bench:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(ARGS)

# An S3 server and a linter. Their tests are skipped without them.
$(TOOLS)/bin/minio:
	-@if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$$PWD/$(TOOLS)" --override-channels --channel conda-forge minio-server shellcheck; fi

test: $(INSTALLED) $(TOOLS)/bin/minio
	PATH="$$PATH:$$PWD/$(TOOLS)/bin" $(PYTEST)

test-quick: $(INSTALLED)
	$(PYTEST) -m 'not ray and not slow'

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python -m jobs.reference_page > docs/configuration.md

# Pins what is installed. Torch loses its build tag and brings its own CUDA libraries, so the file suits any machine.
constraints:
	{ echo '# The tested set, written by `make constraints`.'; \
	  $(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' | grep -vE '^(nvidia-|cuda-|triton)'; } > constraints.txt
