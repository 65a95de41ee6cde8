#!/usr/bin/env bash
# Share one run among MPI ranks. train.batch_size stays the batch of all ranks together.
#
#   examples/mpi.sh 4 ptb-medium --set out=runs/medium
#
# Under SLURM, the last line becomes:
#   srun rnnlm train --config "$@" --set "train.workers=$SLURM_NTASKS"
set -eu
ranks=${1:?usage: mpi.sh RANKS CONFIG [OPTION]...}
shift
exec mpiexec -n "$ranks" rnnlm train --config "$@" --set "train.workers=$ranks"
