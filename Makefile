PYTHON ?= python3
BIN := .venv/bin

# Several libraries look for a cloud's metadata service when they start.
OFFLINE := JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 NO_GCE_CHECK=true AWS_EC2_METADATA_DISABLED=true
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-all test-chips test-cluster test-hub test-integration lint docs

train: .venv/installed
	$(BIN)/meshrun train quickstart
	$(BIN)/meshrun sample runs/quickstart --prompt "    def " --max-tokens 300 --temperature 0.7

test: lint
	$(OFFLINE) $(BIN)/pytest -q -rfEs -n 2

test-integration: .venv/installed-dev
	$(OFFLINE) $(BIN)/pytest -q -rfEs -n 2 -m "integration and not slow and not cluster and not hub"

test-all: lint
	$(OFFLINE) $(BIN)/pytest -q -n 2 -m "not cluster and not hub and not chips"

test-chips: .venv/cuda/installed
	$(OFFLINE) .venv/cuda/bin/pytest -q -n 2 --dist load -m chips tests/chips

test-cluster: .venv/installed-dev
	$(OFFLINE) $(BIN)/pytest -q -n 2 -m cluster

test-hub: .venv/installed-dev .venv/torch/installed
	$(OFFLINE) $(BIN)/pytest -q -n 2 -m hub

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright

docs: .venv/installed
	$(BIN)/python -m meshrun.configs.reference > docs/config.md

INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt

$(BIN)/uv:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 12) and 'meshrun needs Python 3.12 or later: make PYTHON=python3.12')"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

# libtpu exists for Linux only, and not every index serves it.
.venv/installed-dev: .venv/installed
	$(INSTALL) --editable ".[eval,quantise,notebook,s3,tensorboard,wandb]" --group dev
	$(INSTALL) --editable ".[tpu]" 2>/dev/null || echo "libtpu could not be installed: the TPU compiler's tests will be skipped."
	touch $@

# NVIDIA's libraries take 5 GB, so only the tests of its compiler get them.
.venv/cuda/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv/cuda
	$(BIN)/uv pip install --quiet --python .venv/cuda/bin/python --compile-bytecode --constraint constraints.txt \
		--editable ".[cuda,quantise]" pytest pytest-xdist
	touch $@

# PyTorch lives apart, as meshrun must work without it. Some indexes have its CPU build only for Python 3.11.
.venv/torch/installed: tests/hub/requirements.txt | $(BIN)/uv
	$$(PYENV_VERSION=3.11 python3.11 -c "import sys; print(sys.executable)" 2>/dev/null || echo $(BIN)/python) -m venv .venv/torch
	$(BIN)/uv pip install --quiet --python .venv/torch/bin/python --compile-bytecode -r $<
	$(BIN)/uv pip install --quiet --python .venv/torch/bin/python --target .venv/torch/transformers4 "transformers<5"
	touch $@
