#!/usr/bin/env bash
# Times everything on the CPU, and prints one table. An argument names n-best lists to score.
set -euo pipefail
cd "$(dirname "$0")/.."
run() { "${PYTHON:-python3}" "benchmarks/$1.py" "${@:2}"; }
training() { run training --rounds 3 --seconds 0.3 "$@"; }
# Where the processor has bfloat16, PyTorch is at its best in that.
best=$(grep -qs 'avx512_bf16' /proc/cpuinfo && echo bfloat16 || echo float32)

headers=0
{
  training --command --precisions auto,float32 small medium large
  training --peer-precisions $best --command sampled-{86,314}k mogrifier qrnn mixture
  training --peer-precisions $best sampled-{10,400}k awd batch-128 hidden-1024 odd batch-1 batch-256 characters \
    250k-words gru-adamw tanh wide relu
  run inference data/ptb/ptb.test.txt ${1:+--nbest "$1"} --cases small 86k-words --outputs softmax class mixture \
    --precisions float32 bfloat16
  run step data/ptb/ptb.test.txt
  run features data/ptb/ptb.train.txt
} | while IFS= read -r line; do
  # Every script prints the same two lines of header.
  case $line in
    '| feature '* | '|---'*) ((++headers > 2)) || echo "$line" ;;
    '|'*) echo "$line" ;;
  esac
done
