PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-ray test-paddle2 test-paddle-lite test-extras test-install test-lowest test-opencv4 fuzz
.PHONY: test-cpp test-ultralytics test-runners test-arm test-windows test-gpu gpu-kit test-interruptions test-manual test-slow docs

demo: .venv/.cpu
	$(BIN)/yolotiny-freeze --weights demo --onnx --out build/demo-bundle
	$(BIN)/yolotiny predict build/demo-bundle demo --out build/demo-results

# Each of the two workers has one core, so NumPy's own threads would only spin against the other.
# Tests start hundreds of processes, which must find compiled modules.
MARKS := not slow and not ray_cluster and not manual_shell
test: .venv/.dev
	@tests/platforms/install.sh vulkan || echo "Without a software Vulkan driver, the WebGPU tests are skipped."
	@tests/platforms/install.sh ssh || echo "Without an sshd, the tests of export --on are skipped."
	OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "$(MARKS)" $(TESTS)

test-slow:
	$(MAKE) test MARKS=slow

test-manual: .venv/.dev
	$(BIN)/python -m pytest tests/manual

docs: .venv/.docs
	$(BIN)/zensical build --strict --clean

test-ray: .venv/.dev
	$(BIN)/python -m pytest tests/cluster

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The [gpu] extra brings Paddle 2.6.2, which also runs on a CPU.
test-paddle2: .venv-paddle2/.ready
	.venv-paddle2/bin/python -m pytest --numprocesses 2 --dist loadfile tests/installs tests/tasks/test_freeze.py \
		tests/exporting tests/importing/test_anchor_free.py tests/test_real_weights.py

# The OpenCV and the NumPy that [gpu] resolves to, without its two gigabytes.
test-opencv4: .venv-opencv4/.ready
	.venv-opencv4/bin/python -m pytest tests/installs/test_commands.py tests/predicting/test_video_files.py \
		-k "(test_a_command_runs and predict) or (test_video_files and not pyav)"

# Each command, at the lowest versions that setup.cfg allows. The larger extras raise some, so they come second.
test-lowest: .venv-lowest-small/.ready .venv-lowest-large/.ready
	.venv-lowest-small/bin/python -m pytest --numprocesses 2 tests/installs
	.venv-lowest-large/bin/python -m pytest --numprocesses 2 tests/installs

# Paddle Lite has a wheel for Python 3.10 only.
PYTHON_3_10 ?= python3.10
test-paddle-lite: .venv-lite/.ready
	.venv-lite/bin/python -m pytest tests/exporting/test_export.py -k paddle-lite

# Other platforms. Each target installs what it needs into .venv-platforms, or names the system package that is missing.
ON_PLATFORMS := $(BIN)/python -m tests.isolation $(BIN)/python -m pytest
test-runners: .venv/.dev
	tests/platforms/install.sh cpp cpp-alone ncnn web micro old arm ncnn-arm
	$(ON_PLATFORMS) $(addprefix tests/platforms/test_,python.py cpp.py web.py browser.py small_runtimes.py)
	$(ON_PLATFORMS) tests/platforms/test_arm.py -k cpp

test-cpp: .venv/.dev
	tests/platforms/install.sh cpp-alone
	PATH="$$PATH:$$PWD/.venv-platforms/cpp-alone/bin" $(ON_PLATFORMS) tests/platforms/test_cpp.py -k builds_and_passes

test-ultralytics: .venv/.dev
	tests/platforms/install.sh ultralytics
	$(ON_PLATFORMS) --capture=no tests/platforms/test_ultralytics.py

test-interruptions: .venv/.dev
	YOLOTINY_TEST_SEEDS=3 $(BIN)/python -m pytest --numprocesses 2 tests/tasks/test_interruptions.py

test-arm: .venv/.dev
	tests/platforms/install.sh cpp arm ncnn-arm ssh
	$(ON_PLATFORMS) tests/platforms/test_arm.py

test-windows: .venv/.dev
	tests/platforms/install.sh windows
	$(ON_PLATFORMS) tests/platforms/test_windows.py

# With a kit from `make gpu-kit`, this takes the machine's own Python and needs no network.
GPU_BIN ?= .venv-gpu/bin
GPU_PYTHON ?= $(if $(wildcard build/gpu-kit),$(PYTHON),$(GPU_BIN)/python)
test-gpu:
	@command -v $(GPU_PYTHON) || $(MAKE) .venv-gpu/.ready || { echo "With no network, run make gpu-kit elsewhere first."; exit 1; }
	$(GPU_PYTHON) -m tests.gpu.run $(if $(REHEARSE),--rehearse)

gpu-kit:
	$(PYTHON) -m tests.gpu.kit $(KIT_PYTHON_VERSION)

# Resolves every extra for each platform, without installing it.
test-extras: .venv/.dev
	$(BIN)/python -m tests.installs.resolve_extras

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

# uv takes a fraction of pip's time. It does not read pip's configuration, so behind a mirror pip may have to do it.
# Most of these packages' files are never imported, so compiling them all is time lost.
DEV_PACKAGES := --quiet --editable ".[cpu,ray,edge,video,heic,dali,webgpu,dev]"
.venv/.dev: setup.cfg | .venv/bin/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python $(DEV_PACKAGES) || $(BIN)/pip install --no-compile $(DEV_PACKAGES)
	@# Its dependencies include a second build of OpenCV, which would overwrite ours.
	$(BIN)/pip install --quiet --no-compile --no-deps trackers
	touch $@ .venv/.cpu

.venv/.docs: setup.cfg | .venv/bin/pip
	$(BIN)/pip install --quiet --editable ".[docs]"
	touch $@

# What tests need beside an install.
TEST_TOOLS := pytest pytest-xdist hypothesis psutil
# [edge] itself would overwrite the GPU build of ONNX Runtime.
EDGE_RUNTIMES := ai-edge-litert ai-edge-quantizer
UV_INSTALL = $(BIN)/uv pip install --quiet --python $(@D)/bin/python

.venv-paddle2/.ready: setup.cfg | .venv/.dev
	$(PYTHON) -m venv --clear $(@D)
	$(UV_INSTALL) --editable ".[gpu]" $(TEST_TOOLS) pycocotools $(EDGE_RUNTIMES)
	$(UV_INSTALL) --no-deps ncnn
	touch $@

.venv-opencv4/.ready: setup.cfg | .venv/.dev
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(BIN)/python -m tests.installs.requirements gpu | $(BIN)/uv pip compile --quiet --python $(@D)/bin/python - > $(@D)/gpu.txt
	$(UV_INSTALL) --constraint $(@D)/gpu.txt --editable ".[video]" $(TEST_TOOLS)
	touch $@

LOWEST_small := serve,video,heic
LOWEST_large := cpu,edge,http
.venv-lowest-%/.ready: setup.cfg | .venv/.dev
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(UV_INSTALL) --resolution lowest-direct --editable ".[$(LOWEST_$*)]"
	$(UV_INSTALL) $(TEST_TOOLS)
	touch $@

.venv-lite/.ready: setup.cfg
	$(PYTHON_3_10) -m venv .venv-lite
	.venv-lite/bin/pip install --quiet --editable ".[cpu,edge]" pytest hypothesis
	touch $@

# The WebGPU plugin also goes with the CUDA build of ONNX Runtime, which its extra would overwrite.
CUDA_EXTRAS := cuda,dali
.venv-gpu/.ready: setup.cfg
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --quiet --editable ".[$(if $(shell command -v nvidia-smi),$(CUDA_EXTRAS),webgpu)]" pytest hypothesis httpx psutil
	.venv-gpu/bin/pip install --quiet --no-deps onnxruntime-ep-webgpu
	touch $@
