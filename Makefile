PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
AGILERL ?= .venv-agilerl
VLLM ?= .venv-vllm
BIN = $(VENV)/bin
PIP ?= $(BIN)/python -m pip
INSTALL = $(PIP) install --quiet --constraint constraints.txt --editable
PYTEST = $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -rsfE
CORE_TESTS = a3c cli compiled config dqn envs faults kit maths memory pipeline policy ppo replay sac tensors twins workers

.PHONY: demo install test test-slow lint benchmark-ppo benchmark-workers benchmark-replay benchmark-grpo benchmark-ope benchmark-cuda \
	benchmark-compiled benchmark-defaults benchmark-offline benchmark-regress check-install check-kills check-python check-vllm check-weights curves perf reference scores

demo: $(VENV)/.core
	run="$$($(BIN)/corral train ppo-cartpole)" && $(BIN)/corral eval "$$run"

install: $(VENV)/.all

test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark-ppo: $(VENV)/.all $(PEERS)/.peers
	$(BIN)/python benchmarks/ppo_speed.py --peer-python $(PEERS)/bin/python

benchmark-workers: $(VENV)/.all $(PEERS)/.peers
	$(BIN)/python benchmarks/workers_speed.py --peer-python $(PEERS)/bin/python
	$(BIN)/python benchmarks/straggler.py

benchmark-replay: $(VENV)/.all $(PEERS)/.peers $(AGILERL)/.agilerl
	$(BIN)/python benchmarks/replay_speed.py --peer-python $(PEERS)/bin/python --agilerl-python $(AGILERL)/bin/python

benchmark-compiled: $(VENV)/.all $(PEERS)/.peers
	$(BIN)/python benchmarks/compiled_speed.py --peer-python $(PEERS)/bin/python

benchmark-grpo: $(VENV)/.all $(PEERS)/.peers
	@test -f "$(GSM8K)" || { echo "Give GSM8K's test.jsonl: make benchmark-grpo GSM8K=FILE"; exit 2; }
	$(BIN)/python benchmarks/grpo_loss.py $(PEERS)/bin/python
	$(BIN)/python benchmarks/sft_loss.py $(PEERS)/bin/python
	$(BIN)/python benchmarks/grpo_speed.py --peer-python $(PEERS)/bin/python --prompts "$(GSM8K)"

benchmark-ope: $(VENV)/.all
	$(BIN)/python benchmarks/ope_speed.py
	$(BIN)/python benchmarks/ope_coverage.py
	$(BIN)/python benchmarks/ope_estimated.py
	$(BIN)/python benchmarks/ope_ranking.py

benchmark-offline: $(VENV)/.all $(PEERS)/.peers
	$(BIN)/python benchmarks/offline.py speed memory verdicts scores --peer-python $(PEERS)/bin/python

benchmark-defaults: $(VENV)/.dev $(PEERS)/.peers
	$(BIN)/python benchmarks/defaults.py compare ppo dqn --peer-python $(PEERS)/bin/python

benchmark-cuda: $(VENV)/.core
	$(BIN)/python benchmarks/cuda_speed.py

benchmark-regress: $(VENV)/.core
	$(BIN)/python benchmarks/planted_faults.py

check-install:
	$(PYTHON) benchmarks/installs.py

check-kills: $(VENV)/.all
	$(BIN)/python benchmarks/kills.py

# The newest releases of the dependencies, since the tested ones may have no wheels for a new Python.
check-python: .venv-newest/pyvenv.cfg
	.venv-newest/bin/python -m pip install --quiet --editable ".[multiagent]" hypothesis pytest tensorboard wandb
	.venv-newest/bin/pytest -rsfE -m "not slow" $(CORE_TESTS:%=tests/test_%.py)

check-vllm: $(VENV)/.all $(VLLM)/.vllm
	$(BIN)/python benchmarks/vllm_check.py --server-python $(VLLM)/bin/python

check-weights: $(VENV)/.dev
	@test -n "$(BASE)" || { echo "Give a git ref to compare with: make check-weights BASE=main"; exit 2; }
	$(BIN)/python benchmarks/same_weights.py "$(BASE)" $(CASES)

curves: $(VENV)/.all $(PEERS)/.peers
	$(BIN)/python benchmarks/curves.py --peer-python $(PEERS)/bin/python --out docs/curves.svg

perf: $(VENV)/.all
	@test -n "$(BASE)" || { echo "Give a git ref to compare with: make perf BASE=main"; exit 2; }
	$(BIN)/python benchmarks/against_ref.py "$(BASE)" $(FLAGS)

reference: $(VENV)/.dev
	$(BIN)/python tests/reference.py

scores: $(VENV)/.all
	$(BIN)/python benchmarks/scores.py

%/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Corral needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $*

# Each stamp file marks an install, which is repeated only when the dependencies change.
$(VENV)/.core: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(INSTALL) .
	@touch $@

$(VENV)/.all $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(INSTALL) ".[$*]"
	@touch $@

$(PEERS)/.peers: benchmarks/peers.txt constraints.txt | $(PEERS)/pyvenv.cfg
	$(PEERS)/bin/python -m pip install --quiet --constraint constraints.txt --requirement $<
	@# BenchMARL needs it only for videos, and a build for another torch keeps TRL from importing.
	$(PEERS)/bin/python -m pip uninstall --quiet --yes torchvision
	@touch $@

$(VLLM)/.vllm: benchmarks/vllm_install.py | $(VLLM)/pyvenv.cfg
	$(VLLM)/bin/python $<
	@touch $@

$(AGILERL)/.agilerl: benchmarks/agilerl.txt | $(AGILERL)/pyvenv.cfg
	$(AGILERL)/bin/python -m pip install --quiet --requirement $<
	@touch $@
