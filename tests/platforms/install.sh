#!/usr/bin/env bash
# Install what the tests of other platforms need into .venv-platforms: install.sh PART...
# Nothing outside that folder is changed. A missing system package is named, with the line that installs it.
set -euo pipefail
ROOT=$(cd "$(dirname "$0")/../.." && pwd)
TOOLS=$ROOT/.venv-platforms
BIN=$ROOT/.venv/bin
NCNN=1.0.20261020

# need COMMAND_OR_FILE DEBIAN_PACKAGE
need() {
  command -v "$1" >/dev/null || test -e "$1" || {
    echo "$1 is missing. On Debian or Ubuntu: apt-get install --no-install-recommends $2" >&2
    exit 1
  }
}

# conda FOLDER PACKAGE...
conda() {
  command -v micromamba >/dev/null || {
    echo "micromamba is missing. See https://mamba.readthedocs.io to install it." >&2
    exit 1
  }
  micromamba create --yes --quiet --channel conda-forge --prefix "$TOOLS/$1" "${@:2}"
}

# wheels_for PLATFORM FOLDER EXTRAS: what yolotiny needs there. The tests add the checkout's own code afresh.
wheels_for() {
  "$BIN/uv" pip install --quiet --python "$BIN/python" --python-platform "$1" --python-version 3.11 \
    --only-binary :all: --no-binary yolotiny --target "$2" "yolotiny[$3] @ $ROOT"
  rm -r "$2/yolotiny"
}

# build_ncnn FOLDER CMAKE_FLAG...: Debian and conda-forge have no ncnn, so it is built from its source archive.
build_ncnn() {
  need cmake cmake
  if [ ! -d "$TOOLS/ncnn-$NCNN" ]; then
    archive=$(curl --silent --fail https://pypi.org/simple/ncnn/ | grep -o "https://[^\"#]*ncnn-$NCNN.tar.gz")
    curl --silent --fail --location "$archive" | tar -xz -C "$TOOLS"
  fi
  # Only the layers that an export holds, and those that they are built on.
  local used='input|convolution(depthwise)?|pooling|padding|reshape|interp|concat|crop|binaryop|permute|matmul|softmax|split'
  used+='|relu|clip|hardsigmoid|hardswish|sigmoid|swish|mish|packing|cast|flatten|gemm|innerproduct|bias|scale'
  used+='|quantize|dequantize|requantize|memorydata|unaryop'
  mapfile -t unused < <(sed -n 's/^ncnn_add_layer(\([A-Za-z0-9]*\).*/\L\1/p' "$TOOLS/ncnn-$NCNN/src/CMakeLists.txt" |
    grep -Evx "$used" | sed 's/.*/-DWITH_LAYER_&=OFF/')
  cmake -S "$TOOLS/ncnn-$NCNN" -B "$TOOLS/$1-build" -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX="$TOOLS/$1" \
    -DNCNN_BUILD_{TOOLS,EXAMPLES,BENCHMARK}=OFF -DNCNN_BF16=OFF -DCMAKE_CXX_FLAGS=-w "${unused[@]}" "${@:2}" >/dev/null
  cmake --build "$TOOLS/$1-build" --parallel "$(nproc)" --target install >/dev/null
}

install_vulkan() {
  conda vulkan mesa-lavapipe libvulkan-loader
  # The loader alone goes on the library path, so that nothing else of conda's replaces the system's.
  mkdir -p "$TOOLS/vulkan/loader"
  ln -sf ../lib/libvulkan.so.1 "$TOOLS/vulkan/loader"
}

install_ssh() {
  conda ssh openssh
}

install_cpp() {
  need cmake cmake
  need g++ g++
  need /usr/include/nlohmann/json.hpp nlohmann-json3-dev
  need /usr/include/opencv4/opencv2/videoio.hpp libopencv-videoio-dev
  conda cpp 'onnxruntime-cpp=*=*cpu'
}

# The same without any system package but the compiler, and with a newer OpenCV than Debian's.
install_cpp-alone() {
  need g++ g++
  conda cpp-alone 'onnxruntime-cpp=*=*cpu' 'libopencv=*=headless*' nlohmann_json cmake
}

install_ncnn() {
  build_ncnn ncnn -DNCNN_{XOP,AVXVNNI,AVXNECONVERT,AVX512BF16,AVX512FP16}=OFF
}

install_web() {
  need npm npm
  need chromium chromium
  mkdir -p "$TOOLS/web"
  cp "$ROOT/export/web/package.json" "$TOOLS/web"
  (cd "$TOOLS/web" && npm install --silent --no-audit --no-fund playwright-core eslint @eslint/js globals)
}

# Ultralytics is under the AGPL, and only ever runs as a program of its own. With PyTorch, this takes several gigabytes.
install_ultralytics() {
  "$BIN/python" -m venv --clear "$TOOLS/ultralytics"
  "$TOOLS/ultralytics/bin/pip" install --quiet --no-compile ultralytics onnx onnxruntime openvino ncnn ai-edge-litert
}

install_micro() {
  "$BIN/uv" pip install --quiet --python "$BIN/python" --no-deps --target "$TOOLS/micro" --prerelease allow tflite-micro
}

# The Python and the OpenCV of a Jetson Nano, and the oldest tflite-runtime on PyPI.
install_old() {
  local pip=(-m pip install --quiet --only-binary :all: opencv-python-headless==4.1.1.26)
  conda nano python=3.6 pip
  "$TOOLS/nano/bin/python" "${pip[@]}" onnxruntime==1.10.0
  conda coral python=3.7 pip
  "$TOOLS/coral/bin/python" "${pip[@]}" tflite-runtime==2.7.0
}

install_arm() {
  need qemu-aarch64 qemu-user
  local arm=$TOOLS/arm
  mkdir -p "$arm"/apt/{lists,archives}/partial "$arm/sysroot/proc"
  : >"$arm/apt/status"
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::Cache=$arm/apt"
    -o "Dir::State::lists=$arm/apt/lists" -o "Dir::State::status=$arm/apt/status" -o APT::Sandbox::User="$(id -un)")
  "${apt[@]}" update
  "${apt[@]}" install --yes --download-only --no-install-recommends python3.11 libstdc++6 libgomp1 \
    libopencv-imgcodecs4[0-9][0-9] libopencv-imgproc-dev nlohmann-json3-dev
  (cd "$arm/apt/archives" && "${apt[@]}" download libopencv-imgcodecs-dev)
  # The cross compiler has C headers of its own, which these would mix with.
  rm -f "$arm"/apt/archives/{libc6-dev,linux-libc-dev}_*.deb
  for package in "$arm"/apt/archives/*.deb; do
    dpkg-deb -x "$package" "$arm/sysroot"
  done
  wheels_for aarch64-manylinux_2_35 "$arm/site" cpu,edge
  cp "$arm"/site/onnxruntime/capi/libonnxruntime.so.* "$arm/sysroot/usr/lib/libonnxruntime.so.1"
  # ONNX Runtime and LiteRT crash on the host's description of its processors. This is a Raspberry Pi 5's.
  for processor in 0 1; do
    printf 'processor\t: %d\nBogoMIPS\t: 108.00\n' $processor
    printf 'Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp\n'
    printf 'CPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x4\nCPU part\t: 0xd0b\nCPU revision\t: 1\n\n'
  done >"$arm/sysroot/proc/cpuinfo"
}

install_ncnn-arm() {
  need aarch64-linux-gnu-g++ g++-aarch64-linux-gnu
  build_ncnn ncnn-arm --toolchain "$ROOT/tests/platforms/aarch64.cmake" -DNCNN_ARM82=OFF
}

install_windows() {
  need wine "wine wine64"
  need x86_64-w64-mingw32-ld binutils-mingw-w64-x86-64
  local windows=$TOOLS/windows
  CONDA_OVERRIDE_WIN=10 conda windows --platform win-64 python=3.11
  wheels_for x86_64-pc-windows-msvc "$windows/Lib/site-packages" cpu,edge,video,serve
  # Wine 8 lacks this library, which pydantic needs.
  printf 'LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$windows/random.def"
  x86_64-w64-mingw32-as /dev/null -o "$windows/empty.o"
  x86_64-w64-mingw32-ld --shared -e 0 "$windows/empty.o" "$windows/random.def" -o "$windows/bcryptprimitives.dll"
}

mkdir -p "$TOOLS"
for part in "$@"; do
  if [ ! -e "$TOOLS/$part.ready" ]; then
    echo "Installing $part into $TOOLS"
    "install_$part"
    touch "$TOOLS/$part.ready"
  fi
done
