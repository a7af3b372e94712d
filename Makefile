# Each target works alone on a fresh machine. PYTHON picks the interpreter of a new .venv, and
# ARGS goes to the command: make demo ARGS="--model random", make test ARGS="-k redis".
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt
# pip would compile on one core, and the packages' own tests too. A few files are for newer Pythons.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/' .venv/lib || true
GPU_PYTHON := $(or $(PYTHON),python3)
# Many tests wait for other processes, so even two cores keep this many busy.
JOBS := 4
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: help demo test test-slow test-lowest test-vllm test-sglang test-peers lint format docs bench chaos drill gpu-check constraints redis
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-12s %s\n", $$1, $$2}' Makefile

demo: .venv/demo.installed redis ## Find the faults in three workers that serve a real model
	@$(BIN)/tensortap demo $(ARGS)

# Compiled first, since the tests start hundreds of processes that may not write bytecode.
# One thread each, since OpenMP threads spin while they wait for a busy core.
test test-slow: export OMP_NUM_THREADS := 1
test: .venv/dev.installed redis ## Run the tests
	@sh scripts/install-test-tools.sh
	@$(BIN)/python -m compileall -q agent collector proto
	$(BIN)/python -m pytest -n $(JOBS) --dist loadfile -m "not slow" $(ARGS)

test-slow: .venv/dev.installed redis ## Run the few slow tests that make test leaves out
	$(BIN)/python -m pytest -m slow $(ARGS)

# Between them, these use every dependency.
LOWEST_TESTS := tests/agent/test_{connection,event,resource}.py tests/tensors/test_cpu.py \
	tests/collector/{test_settings,access/test_browsers,cli/test_commands,export/test_webhook}.py \
	tests/collector/{analyze/test_grouping,metrics/test_reporter,receive/test_otlp}.py
test-lowest: SHELL := bash
test-lowest: .tools/lowest/installed redis ## Test the lowest versions that pyproject.toml allows
	.tools/lowest/bin/python -m pytest -n 2 --dist loadfile -m "not slow" $(LOWEST_TESTS) $(ARGS)

# One file after another, since each server keeps a core busy. ARGS="-m slow" runs the rest.
# VLLM=0.35.0 tries another release, in an environment of its own.
VLLM_ENVIRONMENT := .tools/vllm$(VLLM:%=-%)
test-vllm: export ENGINE := vllm
test-vllm: export ENGINE_ENVIRONMENT := $(VLLM_ENVIRONMENT)
test-vllm: .venv/dev.installed $(VLLM_ENVIRONMENT)/installed redis ## Test the plugin inside a real vLLM, on the CPU
	$(BIN)/python -m pytest tests/engines -m "not slow" $(ARGS)

# SGLang listens on every interface, so the tests get none but loopback, and the models beforehand.
SGLANG_ENVIRONMENT := .tools/sglang$(SGLANG:%=-%)
test-sglang: export ENGINE := sglang
test-sglang: export ENGINE_ENVIRONMENT := $(SGLANG_ENVIRONMENT)
test-sglang: .venv/dev.installed $(SGLANG_ENVIRONMENT)/installed redis ## Test the plugin inside a real SGLang, on the CPU
	@$(BIN)/python -c "from tests.engines.models import *; download(SMOL); download(GPT)"
	HF_HUB_OFFLINE=1 sh scripts/only-loopback.sh $(BIN)/python -m pytest tests/engines -m "not slow" $(ARGS)

PEERS := $(patsubst %,.tools/peers/%/installed,jaeger victoria-logs go java javascript)
test-peers: export PEERS_DIRECTORY := .tools/peers
test-peers: .venv/dev.installed $(PEERS) redis ## Test with Jaeger, the OTel Collector, VictoriaLogs and other SDKs
	$(BIN)/python -m pytest tests/peers $(ARGS)

lint: .venv/dev.installed ## Check style, types and the rules on imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/dev.installed ## Format the code and apply ruff's fixes
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

docs: .venv/dev.installed ## Write docs/reference from the code
	$(BIN)/python -m scripts.reference

bench: .venv/dev.installed redis ## Measure everything beside its peers, or the benchmarks in ARGS
ifneq ($(filter ingest,$(or $(ARGS),ingest)),)
	@$(MAKE) -s .tools/peers/go/installed || echo "Could not build the OpenTelemetry Collector, so its rows will be left out."
endif
	$(BIN)/python -m benchmarks $(ARGS)

chaos: .venv/dev.installed redis ## Count every record through long faults, beside the stock SDK
	$(BIN)/python -m tests.chaos $(ARGS)

drill: export ENGINE_ENVIRONMENT := $(VLLM_ENVIRONMENT)
drill: .venv/dev.installed $(VLLM_ENVIRONMENT)/installed redis ## Plant incidents in real replicas, and score the issues
	$(BIN)/python -m drill $(ARGS)

# Installs nothing and needs no network or Redis, so that it runs as it is on a GPU node.
gpu-check: export PYTHONPATH := $(CURDIR)/agent:$(CURDIR)/proto$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check: ## Test and measure on a GPU, with PYTHON's own torch, Triton, transformers and pytest
	@$(GPU_PYTHON) -c "import torch; torch.cuda.is_available() or exit('gpu-check needs a CUDA device')"
	$(GPU_PYTHON) -m pytest tests/gpu $(ARGS)
	$(GPU_PYTHON) -m benchmarks.gpu_kernel
	$(GPU_PYTHON) -m benchmarks.gpu_watch

constraints: ## Pin the versions that .venv and the engines' environments hold now
	$(BIN)/python scripts/pin_versions.py constraints.txt
	.tools/vllm/bin/python scripts/pin_versions.py tests/engines/vllm-constraints.txt
	.tools/sglang/bin/python scripts/pin_versions.py tests/engines/sglang-constraints.txt

redis: | $(BIN)/pip
	@sh scripts/install-redis.sh

$(BIN)/pip:
	@sh scripts/create-venv.sh

.tools/lowest/installed: pyproject.toml scripts/install-lowest.sh | $(BIN)/pip
	@sh scripts/install-lowest.sh .tools/lowest
	@touch $@

$(VLLM_ENVIRONMENT)/installed: pyproject.toml scripts/install_vllm.py scripts/engine_environment.py tests/engines/vllm-constraints.txt | $(BIN)/pip
	@echo "Installing vLLM into $(@D). The first time takes a few minutes."
	@$(BIN)/python scripts/install_vllm.py $(@D) $(VLLM)
	@touch $@

$(SGLANG_ENVIRONMENT)/installed: pyproject.toml scripts/install_sglang.py scripts/engine_environment.py tests/engines/sglang-constraints.txt | $(BIN)/pip
	@echo "Installing SGLang into $(@D). The first time takes a few minutes."
	@$(BIN)/python scripts/install_sglang.py $(@D) $(SGLANG)
	@touch $@

.tools/peers/%/installed: scripts/install-peers.sh
	@sh scripts/install-peers.sh .tools/peers $*

.tools/peers/go/installed: $(wildcard tests/peers/programs/go/go.mod tests/peers/programs/go/*/*.go)
.tools/peers/java/installed: $(wildcard tests/peers/programs/java/*)
.tools/peers/javascript/installed: $(wildcard tests/peers/programs/javascript/*)

.venv/demo.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing tensortap and PyTorch into .venv. The first time takes a few minutes."
	@$(INSTALL) -e ".[demo]"
	@$(COMPILE)
	@touch $@

.venv/dev.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing tensortap and its development tools into .venv. The first time takes a few minutes."
	@$(INSTALL) -e ".[dev]"
	@$(COMPILE)
	@touch $@ .venv/demo.installed
