#!/usr/bin/env bash
# Train once for each value of a key, and list the runs, best validation perplexity first.
#
#   examples/sweep.sh ptb-quick train.lrate 0.002 0.004 0.008
#
# After an interruption, run it again: finished runs are only reprinted, and the stopped one goes on.
set -u
config=${1:?usage: sweep.sh CONFIG KEY VALUE...}
key=${2:?usage: sweep.sh CONFIG KEY VALUE...}
shift 2
sweep=runs/$(basename "$config" .toml)-sweep
results=()
failures=()

for value in "$@"; do
    out=$sweep/$key=$value
    epochs=$(rnnlm train --config "$config" --set "$key=$value" --set "out=$out")
    status=$?
    case $status in
    0)
        vocabulary=$(LC_ALL=C sort "$out/vocab.txt" | cksum)
        best=$(cut -d ' ' -f 5 <<<"$epochs" | LC_ALL=C sort -g | head -n 1)
        results+=("$vocabulary"$'\t'"$best"$'\t'"$key=$value")
        ;;
    # A run that diverges should not end the sweep. A bad config or a request to stop should.
    1) failures+=("$key=$value") ;;
    *) exit "$status" ;;
    esac
done

# Perplexities compare only under one vocabulary, so each has a ranking of its own.
printf '%s\n' "${results[@]-}" | LC_ALL=C sort -t $'\t' -k 1,1 -k 2,2g | awk -F '\t' '
    NR > 1 && $1 != vocabulary { print "# another vocabulary, so not comparable with the above" }
    NF { vocabulary = $1; print $2 "\t" $3 }'
if [ "${#failures[@]}" -gt 0 ]; then
    printf 'failed\t%s\n' "${failures[@]}"
    exit 1
fi
