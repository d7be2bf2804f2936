PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-paddle2 test-install fuzz

demo: .venv/.cpu
	$(BIN)/yolotiny-freeze --weights demo --onnx --out build/demo-bundle
	$(BIN)/yolotiny predict build/demo-bundle demo --out build/demo-pictures

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(TESTS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The [gpu] extra brings Paddle 2.6.2, which also runs on a CPU.
test-paddle2: .venv-paddle2/.ready
	.venv-paddle2/bin/python -m pytest tests/tasks/test_freeze.py tests/exporting tests/test_real_weights.py

# Installs a built wheel and a git URL of the last commit, each outside the checkout. PYTHON chooses the interpreter.
test-install:
	bash tests/install.sh $(PYTHON)

fuzz: .venv/.dev
	$(BIN)/pip install --quiet atheris
	$(BIN)/python tests/fuzz_checkpoints.py -max_total_time=120

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/.cpu: setup.cfg | .venv/bin/pip
	$(BIN)/pip install --quiet --editable ".[cpu]"
	touch $@

.venv/.dev: setup.cfg | .venv/bin/pip
	$(BIN)/pip install --quiet --editable ".[cpu,ray,dev]"
	touch $@ .venv/.cpu

.venv-paddle2/.ready: setup.cfg
	$(PYTHON) -m venv .venv-paddle2
	.venv-paddle2/bin/pip install --quiet --editable ".[gpu]" paddlepaddle-gpu==2.6.2 pytest hypothesis
	touch $@
