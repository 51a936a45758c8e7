SUPPORTED := import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do $$p -c '$(SUPPORTED)' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
# Real datasets and samples, for the benchmarks: see docs/how-to/development.md.
DATA ?= ../shared/data
TEST_RUNNER ?= $(BIN)/python -m pytest
# The tests start hundreds of processes, which would each compile all that they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-languages fuzz lint format schemas lock evidence real-model trainers kubernetes agents

demo: .venv/runnable
	$(BIN)/evalplane run starter

test-all: export EVALPLANE_TEST_LONG = 1
test test-all: .venv/installed
	$(TEST_RUNNER) --numprocesses 4 --dist loadfile --no-loadscope-reorder

# Installs every language, which takes about 13 GB.
test-languages: export EVALPLANE_TEST_LONG = 1
test-languages: .venv/installed
	$(BIN)/evalplane fetch --language all
	$(TEST_RUNNER) tests/sandbox/test_languages.py tests/adapters/test_multipl_e.py tests/adapters/test_aider_polyglot.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

schemas: .venv/installed
	$(BIN)/python -m evalplane.reports.schemas schemas
	$(BIN)/python -m evalplane.server.api schemas

lock:
	uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-header --no-annotate pyproject.toml -o requirements.lock

evidence: .venv/installed
	$(BIN)/python -m benchmarks.speed $(DATA)/evalplus
	$(BIN)/python -m benchmarks.on_ray $(DATA)/evalplus
	$(BIN)/python -m benchmarks.parity $(DATA)/evalplus
	$(BIN)/python -m benchmarks.tiers $(DATA)/evalplus
	$(BIN)/python -m benchmarks.apptainer $(DATA)/evalplus
	$(BIN)/python -m benchmarks.statistics $(DATA)/evalplus
	$(BIN)/python -m benchmarks.early_stop $(DATA)
	$(BIN)/python -m benchmarks.explain $(DATA)
	$(BIN)/python -m benchmarks.own_taskset
	$(BIN)/python -m benchmarks.boxes
	$(BIN)/python -m benchmarks.box_api
	$(BIN)/python -m benchmarks.languages
	$(BIN)/python -m benchmarks.gateway
	$(BIN)/python -m benchmarks.suite $(DATA)
	$(BIN)/python -m benchmarks.service
	$(BIN)/python -m benchmarks.serial_cost
	$(BIN)/python -m benchmarks.rewards
	$(BIN)/python -m benchmarks.reward_targets
	$(BIN)/python -m benchmarks.reward_cluster
	$(BIN)/python -m benchmarks.pages
	$(BIN)/python -m benchmarks.cluster $(DATA)
	$(BIN)/python -m benchmarks.storage
	$(BIN)/python -m benchmarks.livecodebench $(DATA)/livecodebench
	$(BIN)/python -m benchmarks.bigcodebench $(DATA)/bigcodebench
	$(BIN)/python -m benchmarks.rl_datasets $(DATA) speed
	$(BIN)/python -m benchmarks.multipl_e $(DATA)/multipl-e verdicts
	$(BIN)/python -m benchmarks.multipl_e $(DATA)/multipl-e speed

fuzz: .venv/installed
	$(BIN)/python -m pip install --quiet atheris
	$(BIN)/python -m benchmarks.fuzz $(DATA)

trainers: .venv/installed
	$(BIN)/python -m benchmarks.trainers
	$(BIN)/python -m benchmarks.real_trainer grpo
	$(BIN)/python -m benchmarks.real_trainer exports

kubernetes: .venv/installed
	$(BIN)/python -m benchmarks.kubernetes $(DATA)/evalplus

# HARBOR names checkouts of public tasks: see benchmarks/agents.py.
agents: .venv/installed
	$(BIN)/python -m benchmarks.agents $(HARBOR)

real-model: .venv/installed
	$(BIN)/python -m benchmarks.real_model $(DATA)/evalplus
	$(BIN)/python -m benchmarks.real_suite $(DATA)

# The demo needs none of the tests' packages.
.venv/runnable: PACKAGE := .
.venv/installed: PACKAGE := .[dev]
INSTALL = install --quiet --constraint requirements.lock --editable '$(PACKAGE)'

WITH_UV = command -v uv >/dev/null \
	&& { test -x $(BIN)/pip || uv venv --quiet --seed --allow-existing --python $(PYTHON) .venv; } \
	&& uv pip $(INSTALL) --python $(BIN)/python
# Debian and Ubuntu ship venv without pip. The system's pip, if there is one, can then fill the environment.
WITH_PIP = { test -x $(BIN)/pip || $(PYTHON) -m venv .venv >/dev/null 2>&1 \
	|| { $(PYTHON) -m venv --without-pip .venv && $(PYTHON) -m pip --python $(BIN)/python install --quiet pip; } \
	|| { echo "This Python has neither ensurepip nor pip. On Debian or Ubuntu: apt install python3-venv" >&2; exit 1; }; } \
	&& $(BIN)/python -m pip $(INSTALL)

# uv is quicker, but does not read pip's settings, such as a mirror. So pip follows where it is missing or fails.
.venv/runnable .venv/installed: pyproject.toml requirements.lock
	@test -n "$(PYTHON)" || { echo "evalplane needs Python 3.11, 3.12 or 3.13: make PYTHON=/path/to/python" >&2; exit 1; }
	@echo "installing Python packages into .venv (only this once)"
	@{ $(WITH_UV); } || { $(WITH_PIP); }
	@touch .venv/runnable $@
