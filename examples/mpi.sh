#!/usr/bin/env bash
# Share one run among MPI ranks. train.batch_size stays the batch of all ranks together.
#
#   examples/mpi.sh 4 ptb-medium --set out=runs/medium
#
# Under SLURM, use this instead, with a kind of --mpi that `srun --mpi=list` shows:
#   srun --mpi=pmix rnnlm train --config CONFIG --set "train.workers=$SLURM_NTASKS"
set -u
ranks=${1:?usage: mpi.sh RANKS CONFIG [OPTION]...}
shift

# Open MPI kills its ranks soon after SIGTERM or Ctrl-C, too soon for a checkpoint, but it passes SIGUSR1 on.
# So the launcher gets a process group of its own, and each request to stop reaches it as SIGUSR1.
set -m
# Open MPI would bind each rank to one core. Unbound ranks divide the machine's cores among themselves.
"${MPIEXEC:-mpiexec}" --bind-to none -n "$ranks" rnnlm train --config "$@" --set "train.workers=$ranks" </dev/null &
launcher=$!
set +m

trap 'kill -USR1 "$launcher"' TERM INT HUP USR1 USR2
# A signal cuts `wait` short, hence the loop.
while kill -0 "$launcher" 2>/dev/null; do
    wait "$launcher"
done
wait "$launcher"
