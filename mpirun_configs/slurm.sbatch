#!/bin/bash
# A run that outlasts the time limit:   sbatch slurm.sbatch resnet50 --data yours.h5
# For GPUs, add --gpus-per-node=N, and make --ntasks-per-node the same. With --gpus-per-task,
# NCCL also needs srun's --gpu-bind=none or --gres-flags=allow-task-sharing.
#SBATCH --job-name=bspmpi
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The ranks are warned 3 to 4 minutes before the limit. That must cover a step and a save.
#SBATCH --signal=USR1@180

# A job keeps its number when it is requeued, and --resume starts a run that has no checkpoint.
# MPICH speaks pmi2, and Open MPI pmix: `srun --mpi=list` shows what Slurm has.
srun --mpi="${PMI:-pmi2}" --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
  python -m bspmpi.train --out "runs/slurm-$SLURM_JOB_ID" --resume "$@"
status=$?

if ((status == 75)); then # Saved, and not finished.
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
