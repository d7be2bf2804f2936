#!/usr/bin/env bash
# Usage: tests/install.sh PYTHON. Installs the last commit as users do, outside the checkout, and runs it.
set -euo pipefail
python=${1:-python3}
repository=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$python" -m venv full
full/bin/pip wheel --quiet --no-deps --wheel-dir wheels "git+file://$repository"
full/bin/pip install --quiet --no-compile "$(ls wheels/*.whl)[cpu]"
full/bin/yolotiny-freeze --weights demo --onnx --end-to-end --out bundle
full/bin/yolotiny verify bundle --require paddle,onnxruntime,openvino,opencv
cp "$repository/examples/whole_job.py" .
full/bin/python whole_job.py demo "$repository/tests/data/shapes/instances.json" example
full/bin/pip install --quiet mypy
full/bin/mypy --strict whole_job.py

"$python" -m venv small
small/bin/pip install --quiet --no-compile "yolotiny[runtime] @ git+file://localhost$repository"
small/bin/python -c "import importlib.util as u; assert u.find_spec('paddle') is None"
small/bin/yolotiny verify bundle --require onnxruntime
small/bin/yolotiny predict bundle demo --out results | grep triangle
small/bin/yolotiny-freeze --weights demo --onnx-only --out onnx-bundle
echo "Installed and ran on $("$python" --version)"
