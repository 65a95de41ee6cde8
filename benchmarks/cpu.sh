#!/usr/bin/env bash
# Times everything on the CPU. An argument names n-best lists to score.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

"$python" benchmarks/training.py --rounds 7 --precisions auto,float32 small medium large
"$python" benchmarks/training.py --rounds 3 sampled-{10,86,314,400}k
"$python" benchmarks/training.py --rounds 3 odd batch-1 batch-256 characters 250k-words gru-adamw tanh wide relu \
  mogrifier qrnn mixture
"$python" benchmarks/inference.py data/ptb/ptb.test.txt ${1:+--nbest "$1"}
"$python" benchmarks/features.py data/ptb/ptb.train.txt
