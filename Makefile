# Each target does its own set-up, in .venv. That sees the packages of $(PYTHON), so a torch that is
# already there is used: on a ROCm machine a fresh one would be the wrong one.
PYTHON ?= python3
# Installed only if there is no torch.
TORCH ?= torch==2.13.0
# For examples/train.py, pytest or tools/stress.py: make demo ARGS="--text book.txt"
ARGS ?=

VENV := .venv
BIN := $(VENV)/bin
RUN := @PATH="$(CURDIR)/$(BIN):$$PATH"
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
CPP_FILES = $(shell find csrc tests examples -regex '.*\.\(h\|cuh\|cpp\|cu\|hip\)')

.PHONY: demo quick test lint format stress refit release-check clean

demo: $(VENV)/.installed
	$(RUN) python examples/train.py $(ARGS)

# The tests that need no compiler, no other process and no GPU, but for the slowest.
quick: $(VENV)/.test
	$(RUN) CUDA_VISIBLE_DEVICES= python -m pytest -n auto --maxprocesses 4 \
		-m "not (spawns or gpu or slow)" $(ARGS)

test: $(VENV)/.test
	$(RUN) python -m pytest -n auto --maxprocesses 12 $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/python -m ruff check
	$(BIN)/python -m ruff format --check
	$(BIN)/python -m mypy
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

format: $(VENV)/.lint
	$(BIN)/python -m ruff check --fix-only
	$(BIN)/python -m ruff format
	@$(BIN)/clang-format -i $(CPP_FILES)

# Needs a GPU: 100,000 random cases, repeats under load, and compute-sanitizer.
stress: $(VENV)/.installed
	$(RUN) python tools/stress.py $(ARGS)

# Needs an H100: times many plans, fits the cost model's constants, and judges them on other shapes.
refit: $(VENV)/.test
	@mkdir -p build
	$(RUN) python tools/cost_model/time_plans.py --output build/timings.jsonl
	$(RUN) python tools/cost_model/fit.py build/timings.jsonl --write
	$(RUN) python -m torch_tilegemm bench tools/cost_model/unseen.csv --seconds 0.02

# What is too slow for CI: every tile once, both ends of the torch range, and every way to install.
release-check: $(VENV)/.test
	$(RUN) python -m pytest -n auto --maxprocesses 12 --release $(ARGS)
	$(RUN) python -m torch_tilegemm build --only kernels --sample --strict \
		--architectures 8.6,8.9,10.0,12.0 --output build/cuda
	PYTHON="$(CURDIR)/$(BIN)/python" .ci/hip --all

clean:
	rm -rf $(VENV) build dist *.egg-info torch_tilegemm/_lib

$(VENV)/.created:
	$(PYTHON) tools/create_venv.py $(VENV)
	$(BIN)/python -c 'import importlib.util as u; exit(not u.find_spec("torch"))' || $(PIP) '$(TORCH)'
	@touch $@

$(VENV)/.installed: $(VENV)/.created pyproject.toml
	@echo "Building torch_tilegemm: a minute without a GPU, several with one."
	$(PIP) --editable .
	@touch $@

$(VENV)/.test: $(VENV)/.installed
	$(PIP) --editable '.[test]'
	$(PIP) --retries 0 expecttest || echo "Without expecttest, PyTorch's OpInfo samples are skipped."
	@touch $@

$(VENV)/.lint: $(VENV)/.installed
	$(PIP) --editable '.[lint]'
	@touch $@
