#!/bin/bash
#SBATCH --job-name=slurm_tasks
#SBATCH --nodes=3
#SBATCH --gpus-per-node=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --time=30
#SBATCH --no-kill
#SBATCH --open-mode=append

# A script for `srun python` with a task for each GPU, unchanged. Two nodes train and the third waits:
#
#   sbatch slurm_tasks.sbatch train.py
#
# Each worker finds its own SLURM_PROCID and SLURM_LOCALID. MASTER_ADDR and MASTER_PORT are set for it.

torchpass-run --slurm-tasks --spares 1 --nproc-per-node "$SLURM_NTASKS_PER_NODE" "$@"
