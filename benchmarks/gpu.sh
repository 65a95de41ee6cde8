#!/usr/bin/env bash
# Runs the GPU tests, then the GPU benchmark, and prints its table. It installs and downloads nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

# Without this, a missing GPU would only skip the tests.
"$python" -c "from rnnlm.backend import open_backend; print(open_backend('cuda').description)"
"$python" -m pytest -q -n 4 -m gpu
"$python" benchmarks/training.py --device cuda small medium large awd batch-128 hidden-1024
