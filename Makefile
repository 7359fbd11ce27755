PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt

.PHONY: run test test-backends test-stack test-gpu lint generated

run: .venv/engine.stamp ## Serve the default model. Options go in ARGS="--model ID --port 9000".
	@exec $(BIN)/dragoman serve $(ARGS)

test: .venv/dev.stamp
	$(BIN)/pytest $(ARGS)

test-backends: .venv/dev.stamp ## Against real llama.cpp and Ollama servers. Needs micromamba.
	$(BIN)/python -m tests.backends.real_backends

test-stack: .venv/dev.stamp ## The playground, the compose services and the wheel. Needs Chromium and micromamba.
	$(BIN)/pytest -m stack $(ARGS)

test-gpu: .venv/dev.stamp ## The GPU tests and benchmark, on random weights.
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.gpu $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

generated: .venv/dev.stamp ## Rewrite schemas/ and docs/fields.md from the code.
	$(BIN)/python -m tests.generated

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/engine.stamp: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(INSTALL) --editable '.[engine]'
	@touch $@

# text-generation requires an old huggingface-hub, but works with the current one.
.venv/dev.stamp: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(INSTALL) --editable '.[engine,dev]'
	$(INSTALL) --no-deps text-generation
	@touch $@ .venv/engine.stamp
