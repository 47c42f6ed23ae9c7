#!/bin/bash
#SBATCH --job-name=lightning
#SBATCH --nodes=3
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=30
#SBATCH --no-kill
#SBATCH --open-mode=append

# A Lightning script, unchanged. Two nodes train and the third waits:
#
#   sbatch lightning.sbatch train.py
#
# Its Trainer counts the nodes that train: num_nodes=2, devices=2. SLURM_NNODES says 2 in the script.

torchpass-run --spares 1 --nproc-per-node "$SLURM_GPUS_ON_NODE" "$@"
