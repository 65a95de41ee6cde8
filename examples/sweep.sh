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
failed=0

for value in "$@"; do
    epochs=$(rnnlm train --config "$config" --set "$key=$value" --set "out=$sweep/$key=$value")
    status=$?
    case $status in
    0) results+=("$(cut -d ' ' -f 5 <<<"$epochs" | LC_ALL=C sort -g | head -n 1)"$'\t'"$key=$value") ;;
    # A run that diverges should not end the sweep. A bad config or a request to stop should.
    1) failed=1 ;;
    *) exit "$status" ;;
    esac
done

printf '%s\n' "${results[@]-}" | LC_ALL=C sort -g
exit "$failed"
