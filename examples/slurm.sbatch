#!/usr/bin/env bash
# A run that outlasts SLURM's time limit: it checkpoints before the limit, and queues itself again.
#
#   sbatch examples/slurm.sbatch ptb-large --set out=runs/large
#
#SBATCH --job-name=rnnlm
#SBATCH --time=04:00:00
#SBATCH --gpus=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -u

rnnlm train --config "$@" &
trainer=$!

# B: sends the warning to this shell alone. A signal also cuts `wait` short, hence the loop.
trap 'kill -USR1 "$trainer"' USR1
trap 'kill -TERM "$trainer"; ended_by_slurm=1' TERM
ended_by_slurm=0
while kill -0 "$trainer" 2>/dev/null; do
    wait "$trainer"
done
wait "$trainer"
status=$?

# SIGTERM means scancel, which should stay cancelled, or preemption, after which SLURM requeues the job.
if [ "$status" -eq 75 ] && [ "$ended_by_slurm" -eq 0 ]; then
    # One task of an array has the whole array's id as its own, so a task goes by its index.
    task=${SLURM_ARRAY_TASK_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
    exec scontrol requeue "${task:-$SLURM_JOB_ID}"
fi
exit "$status"
