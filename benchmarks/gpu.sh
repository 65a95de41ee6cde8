#!/usr/bin/env bash
# Tests, times and trains on a GPU, in stages of under 8 minutes each. It installs and downloads nothing.
#
#     benchmarks/gpu.sh [STAGE...]
#
# Each stage writes to $OUT as it goes. A failure does not stop the later stages, and running the script again
# repeats only those that did not finish: a recipe then continues from its checkpoint.
# LATTICES holds the arguments of `rnnlm lattice`, and MODEL another model for it, `eval` and `score`.
# REHEARSE=1 runs one stage of each kind on the CPU, with tiny sizes.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=${OUT:-runs/gpu-benchmark}
mkdir -p "$out"

if [ -z "${REHEARSE:-}" ]; then
  device=cuda text=data/ptb/ptb.test.txt
  cases=(small medium large awd batch-128 hidden-1024 sampled-86k mogrifier qrnn)
  long_recipes=(recipe:ptb-large recipe:ptb-awd)
  test_options=(-n 4 -m gpu) speed_options=() recipe_options=()
else
  device=cpu text=tests/fixtures/format-1/valid.txt cases=(tiny) long_recipes=()
  test_options=(tests/test_resources.py)
  speed_options=(--precisions float32 --peer-modes float32 --seconds 0.01 --rounds 1)
  for key in data.dir=tests/fixtures/format-1 data.{train,valid,test}=valid.txt precision=float32 \
    model.{embedding,hidden,samples}=8 train.epochs=1; do
    recipe_options+=(--set "$key")
  done
fi

# At the limit a stage gets SIGTERM, on which training saves a checkpoint.
limited() { timeout --kill-after=20 450 "$python" "$@"; }

run_stage() {
  local kind=${1%%:*} name=${1#*:}
  case $kind in
    tests) limited -m pytest -q "${test_options[@]}" ;;
    speed) limited benchmarks/training.py --device $device ${speed_options[@]+"${speed_options[@]}"} "$name" ;;
    recipe)
      limited -m rnnlm train --config "$name" --set device=$device --set "out=$out/$name" \
        ${recipe_options[@]+"${recipe_options[@]}"} ;;
    use)
      local inputs=$text
      [ "$name" != lattice ] || inputs=${LATTICES:-}
      limited -m rnnlm "$name" --model "${MODEL:-$out/ptb-quick}" --device $device $inputs ;;
    *) echo "there is no stage $1" >&2; return 2 ;;
  esac
}

# Without this, a missing GPU would only skip the tests.
"$python" -c "from rnnlm.backend import open_backend; print(open_backend('$device').description)" || exit

[ $# -gt 0 ] || set -- tests "${cases[@]/#/speed:}" recipe:ptb-quick use:eval use:score ${LATTICES:+use:lattice} \
  ${long_recipes[@]+"${long_recipes[@]}"}
failed=0
for stage; do
  file=$out/${stage/:/-}
  if [ ! -e "$file.done" ]; then
    echo "$stage" >&2
    TIMEFORMAT=%1R
    if { time run_stage "$stage" >"$file.out" 2>"$file.log"; } 2>"$file.seconds"; then
      touch "$file.done"
    else
      echo "$stage did not finish: see $file.log" >&2
      failed=1
    fi
  fi
done

{
  echo "| stage | finished | seconds | last line |"
  echo "|---|---|---|---|"
  for seconds in "$out"/*.seconds; do
    file=${seconds%.seconds}
    finished=$([ -e "$file.done" ] && echo yes || echo no)
    echo "| ${file##*/} | $finished | $(cat "$seconds") | $(tail -n 1 "$file.out" | tr -d '|') |"
  done
  echo
  grep -hs '^|' "$out"/speed-*.out | awk '!seen[$0]++'
} | tee "$out/results.md"
exit $failed
