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

echo "== $dev" >&2
status=0
report=$(rnnlm rescore --model "$model" --cost "$dev.cost" --ref "$dev.ref" --tune "$@" "$dev.nbest" \
    2>&1 >/dev/null) || status=$?
printf '%s\n' "$report" >&2
[ "$status" -eq 0 ] || exit "$status"

# The first cost file's weight stays as it is, so only these two have changed.
tuned() {
    printf '%s\n' "$report" | sed -n "s/^tuned: .* $1 \([^ ]*\).*/\1/p"
}

echo "== $test" >&2
if [ -e "$test.ref" ]; then
    set -- "$@" --ref "$test.ref"
fi
exec rnnlm rescore --model "$model" --cost "$test.cost" "$@" \
    --lm-weight "$(tuned --lm-weight)" --word-penalty "$(tuned --word-penalty)" "$test.nbest"
