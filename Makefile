PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
DEV_READY := .venv/ready-dev
INSTALL := $(BIN)/python -m pip install --quiet --constraint .venv/constraints.txt
NEWEST_PYTHON ?= 3.13

.PHONY: setup demo demo-real test pytest test-fast test-newest test-swe gpu-check docs lint engine bench soak canopy recommended reuse

setup: $(READY)

# If $(PYTHON) has a torch that will do, .venv uses it where it is, and the pin of torch is dropped.
$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv || { command -v uv && uv venv --seed --allow-existing --python $(PYTHON) .venv; }
	@$(PYTHON) .ci/share_torch.py .venv constraints.txt
	$(INSTALL) --editable .
	@touch $@

$(DEV_READY): $(READY)
	$(INSTALL) --editable '.[dev]'
	@touch $@

demo: $(READY)
	$(BIN)/curator demo

demo-real: $(READY)
	$(BIN)/curator demo --real

lint: $(DEV_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests would build these on first use, with one core idle. Under PYTHONDONTWRITEBYTECODE, each command that they
# start would also compile the source again.
engine: $(DEV_READY)
	$(BIN)/python -m compileall -q curator actor_rl replay benchmarks
	$(BIN)/python -c 'from curator.starter.root import starter_root; from replay.worlds.appworld.interpreter import find_interpreter; starter_root(find_interpreter())'

test: $(DEV_READY)
	$(MAKE) --jobs 2 --no-print-directory lint pytest

# Lint runs beside these, since mypy uses one core and would leave the other idle.
pytest: docs engine
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

test-fast: $(DEV_READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --fast --numprocesses 2

# The fast tests need no torch, which for a second Python would be a download of several GB.
test-newest: $(DEV_READY)
	$(BIN)/uv venv --quiet --clear --python $(NEWEST_PYTHON) .venv/newest
	echo torch | $(BIN)/uv pip install --quiet --python .venv/newest --constraints constraints.txt --excludes - \
		--editable . hypothesis pytest-asyncio pytest-xdist
	OMP_NUM_THREADS=1 .venv/newest/bin/pytest --fast --numprocesses 2

docs: $(DEV_READY)
	$(BIN)/mkdocs build --strict --quiet

test-swe: $(DEV_READY)
	CANOPY_SWE_PACKAGE=inflection==0.5.1 $(BIN)/pytest tests/replay/worlds/swe

# The tests run even if the full size does not fit. `curator gpu` fails where there is no GPU.
gpu-check: $(DEV_READY)
	$(BIN)/curator gpu; fits=$$?; HF_HUB_OFFLINE=1 $(BIN)/pytest tests/gpu && exit $$fits

# A missed target fails it only at the end, so that the others still run.
bench: $(DEV_READY)
	failed=; \
	for name in engine models tool_worlds prefixes branch_memory programs; do \
		$(BIN)/python -m benchmarks.$$name --out results/benchmarks/$$name.json || failed="$$failed $$name"; \
	done; \
	$(BIN)/curator adapters record --origin "make bench" || exit; \
	for name in coverage page importing; do $(BIN)/python -m benchmarks.$$name || failed="$$failed $$name"; done; \
	test -z "$$failed" || { echo "failed:$$failed"; exit 1; }

soak: $(DEV_READY)
	$(BIN)/python -m benchmarks.soak --out results/benchmarks/soak.json
	$(BIN)/curator adapters record --origin "make soak"

canopy: $(DEV_READY)
	$(BIN)/python -m benchmarks.canopy
	$(BIN)/curator adapters record --origin "make canopy"

recommended: $(DEV_READY)
	$(BIN)/python -m benchmarks.recommended --tune
	$(BIN)/python -m benchmarks.recommended
	$(BIN)/curator adapters record --origin "make recommended"

reuse: $(DEV_READY)
	for study in reuse guided; do $(BIN)/python -m benchmarks.$$study --tune && $(BIN)/python -m benchmarks.$$study || exit; done
	$(BIN)/python -m benchmarks.placebos
	$(BIN)/python -m benchmarks.gate
	$(BIN)/curator adapters record --origin "make reuse"
