#!/usr/bin/env bash
# Times everything on the CPU, and prints one table. An argument names n-best lists to score.
set -euo pipefail
cd "$(dirname "$0")/.."
run() { "${PYTHON:-python3}" "benchmarks/$1.py" "${@:2}"; }
training() { run training --rounds 3 --seconds 0.4 "$@"; }

{
  training --command --precisions auto,float32 small medium large
  training --command sampled-{86,314}k mogrifier qrnn mixture
  training sampled-{10,400}k awd batch-128 hidden-1024 odd batch-1 batch-256 characters 250k-words gru-adamw tanh \
    wide relu
  run inference data/ptb/ptb.test.txt ${1:+--nbest "$1"} --cases small 86k-words --outputs softmax class mixture \
    --precisions float32 bfloat16
  run step data/ptb/ptb.test.txt
  run features data/ptb/ptb.train.txt
} | awk '/^\|/ && !seen[$0]++ { print; fflush() }'
