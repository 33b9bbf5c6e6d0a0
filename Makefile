PYTHON ?= python3
CUDA ?= 13
BIN := .venv/bin

.PHONY: demo test test-gpu

demo: .venv/demo
	$(BIN)/python examples/digits.py

test: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup

# In an environment of its own, because CuPy's builds for CUDA 12 and 13 clash.
test-gpu:
	@nvidia-smi -L || { echo "make test-gpu needs an NVIDIA GPU and its driver."; exit 1; }
	$(PYTHON) -m venv .venv-cuda$(CUDA)
	.venv-cuda$(CUDA)/bin/pip install --quiet --editable ".[test-gpu]" "cupy-cuda$(CUDA)x[ctk]"
	RABBET_EXECUTOR=cuda .venv-cuda$(CUDA)/bin/python -m rabbet check
	.venv-cuda$(CUDA)/bin/pytest -m cuda --gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

# A stamp for each extra that has been installed.
.venv/demo .venv/test: .venv/%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
