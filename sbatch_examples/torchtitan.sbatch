#!/bin/bash
#SBATCH --job-name=torchtitan
#SBATCH --nodes=3
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=30
#SBATCH --no-kill
#SBATCH --open-mode=append

# TorchTitan, unchanged. Two nodes train and the third waits:
#
#   sbatch torchtitan.sbatch --module llama3 --config llama3_debugmodel

torchpass-run --spares 1 --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    -m "${TRAIN_MODULE:-torchtitan.train}" "$@"
