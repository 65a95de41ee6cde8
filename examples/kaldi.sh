#!/bin/sh
# Rescore the lattices of a Kaldi decode directory.
#
#   examples/kaldi.sh MODEL WORDS OLD_ARPA DECODE OUT [OPTION]...
#
# WORDS is the graph's words.txt, and OLD_ARPA the model that its G.fst was made from. OUT becomes a decode
# directory for Kaldi's own local/score.sh, with the best paths in OUT/best.txt. Options go to rnnlm lattice:
#
#   examples/kaldi.sh runs/mine graph/words.txt lm.arpa.gz decode_dev decode_dev_rnn \
#       --ref data/dev/text --tune --save-weights weights.toml
#   examples/kaldi.sh runs/mine graph/words.txt lm.arpa.gz decode_test decode_test_rnn \
#       --ref data/test/text --weights weights.toml
set -eu

if [ $# -lt 5 ]; then
    echo "usage: $0 MODEL WORDS OLD_ARPA DECODE OUT [OPTION]..." >&2
    exit 2
fi
model=$1 words=$2 old_lm=$3 decode=$4 out=$5
shift 5

mkdir -p "$out"
rnnlm lattice --model "$model" --words "$words" --old-lm "$old_lm" --out "$out" "$@" \
    "$decode"/lat.*.gz >"$out/best.partial"
mv "$out/best.partial" "$out/best.txt"
set -- "$decode"/lat.*.gz
echo $# >"$out/num_jobs"
