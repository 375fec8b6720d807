#!/bin/bash
# Trains on one node or many, and requeues itself until the run is finished. From the project's root:
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 slurm/train.sbatch [train.py's arguments]
# Each task is one process, so ask for one task for each GPU. Add your partition and account here.
#SBATCH --job-name=train
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -e
if [ -f .venv/bin/activate ]; then source .venv/bin/activate; fi
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}

job=$SLURM_JOB_ID
if [ -n "$SLURM_ARRAY_TASK_ID" ]; then job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID; fi
if [ -n "$SWEEP_CONFIGS" ]; then set -- --config "$SWEEP_CONFIGS/$SLURM_ARRAY_TASK_ID.yaml" "$@"; fi

# train.py points this link at its run folder, and finds the folder by it after a requeue.
export RUN_DIR_LINK=runs/.slurm-$job
if [ "${SLURM_RESTART_COUNT:-0}" = 0 ]; then rm -f "$RUN_DIR_LINK"; fi

# In Slurm 22.05 to 23.02, srun does not take --cpus-per-task over from sbatch.
srun --kill-on-bad-exit ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} python train.py "$@"

# A cancelled run saves and stops too, but its job is no longer running.
if grep -qs '"status": "stopped"' "$RUN_DIR_LINK/summary.json" && [ "$(squeue -h -j "$job" -o %T)" = RUNNING ]; then
  scontrol requeue "$job"
fi
