PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-ray test-paddle2 test-paddle-lite test-gpu test-extras test-install fuzz

demo: .venv/.cpu
	$(BIN)/yolotiny-freeze --weights demo --onnx --out build/demo-bundle
	$(BIN)/yolotiny predict build/demo-bundle demo --out build/demo-pictures

# Each of the two workers has one core, so NumPy's own threads would only spin against the other.
# Tests start hundreds of processes, which must find compiled modules.
test: .venv/.dev
	OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "not ray_cluster" $(TESTS)

test-ray: .venv/.dev
	$(BIN)/python -m pytest tests/cluster

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The [gpu] extra brings Paddle 2.6.2, which also runs on a CPU.
test-paddle2: .venv-paddle2/.ready
	.venv-paddle2/bin/python -m pytest tests/tasks/test_freeze.py tests/exporting tests/importing/test_anchor_free.py tests/test_real_weights.py

# Paddle Lite has a wheel for Python 3.10 only.
PYTHON_3_10 ?= python3.10
test-paddle-lite: .venv-lite/.ready
	.venv-lite/bin/python -m pytest tests/exporting/test_export.py -k paddle-lite

GPU_BIN ?= .venv-gpu/bin
test-gpu:
	@nvidia-smi --list-gpus || { echo "make test-gpu needs an NVIDIA card, and nvidia-smi finds none."; exit 1; }
	test -x $(GPU_BIN)/python || $(MAKE) .venv-gpu/.ready
	$(GPU_BIN)/python -m pytest tests/gpu
	$(GPU_BIN)/python benchmarks/gpu_speed.py

# Resolves every extra for each platform, without installing it.
test-extras: .venv/.dev
	$(BIN)/python tests/resolve_extras.py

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

# Most of these packages' files are never imported, so compiling them all is time lost.
.venv/.dev: setup.cfg | .venv/bin/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[cpu,ray,edge,video,dali,dev]"
	touch $@ .venv/.cpu

.venv-paddle2/.ready: setup.cfg
	$(PYTHON) -m venv .venv-paddle2
	.venv-paddle2/bin/pip install --quiet --editable ".[gpu]" paddlepaddle-gpu==2.6.2 pytest hypothesis
	touch $@


.venv-lite/.ready: setup.cfg
	$(PYTHON_3_10) -m venv .venv-lite
	.venv-lite/bin/pip install --quiet --editable ".[cpu,edge]" pytest hypothesis
	touch $@

.venv-gpu/.ready: setup.cfg
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --quiet --editable ".[cuda,dali]" pytest hypothesis httpx psutil
	touch $@
