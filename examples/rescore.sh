#!/bin/sh
# Tune the rescoring weights on a development set, then rescore a test set with them.
#
#   examples/rescore.sh MODEL DEV TEST [OPTION]... > best.txt
#
# A set NAME is the files NAME.nbest, NAME.cost and NAME.ref, of which TEST.ref may be absent.
# Further options, such as --arpa FILE, go to both passes.
set -eu

if [ $# -lt 3 ]; then
    echo "usage: $0 MODEL DEV TEST [OPTION]..." >&2
    exit 2
fi
model=$1 dev=$2 test=$3
shift 3
weights=$(mktemp)
trap 'rm -f "$weights"' EXIT

echo "== $dev" >&2
rnnlm rescore --model "$model" --cost "$dev.cost" --ref "$dev.ref" --tune --save-weights "$weights" \
    "$@" "$dev.nbest" >/dev/null

echo "== $test" >&2
if [ -e "$test.ref" ]; then
    set -- "$@" --ref "$test.ref"
fi
rnnlm rescore --model "$model" --cost "$test.cost" --weights "$weights" "$@" "$test.nbest"
