#!/bin/bash
#SBATCH --job-name=accelerate
#SBATCH --nodes=3
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=30
#SBATCH --no-kill
#SBATCH --open-mode=append

# A script for `accelerate launch`, unchanged. Two nodes train and the third waits:
#
#   sbatch accelerate.sbatch train.py
#
# The file's settings are kept. Its counts of machines and processes, and its address, are not used.

torchpass-run --spares 1 --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --accelerate-args "--config_file accelerate.yaml" "$@"
