# Each target works alone on a fresh machine. PYTHON picks the interpreter of a new .venv, and
# ARGS goes to the command: make demo ARGS="--model random", make test ARGS="-k redis".
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: help demo test lint format bench constraints redis
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-12s %s\n", $$1, $$2}' Makefile

demo: .venv/demo.installed redis ## Find the faults in three workers that serve a real model
	@$(BIN)/tensortap demo $(ARGS)

test: .venv/dev.installed redis ## Run the tests
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/dev.installed ## Check style, types and the rules on imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/dev.installed ## Format the code and apply ruff's fixes
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

bench: .venv/dev.installed redis ## Measure the agent beside its peers
	$(BIN)/python -m benchmarks.spans

constraints: ## Pin the versions that .venv holds now
	$(BIN)/python scripts/pin_versions.py

redis: | $(BIN)/pip
	@sh scripts/install-redis.sh

$(BIN)/pip:
	@sh scripts/create-venv.sh

.venv/demo.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing tensortap and PyTorch into .venv. The first time takes a few minutes."
	@$(INSTALL) -e ".[demo]"
	@touch $@

.venv/dev.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing tensortap and its development tools into .venv. The first time takes a few minutes."
	@$(INSTALL) -e ".[dev]"
	@touch $@ .venv/demo.installed
