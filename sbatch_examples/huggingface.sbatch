#!/bin/bash
#SBATCH --job-name=huggingface
#SBATCH --nodes=3
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=30
#SBATCH --no-kill
#SBATCH --open-mode=append

# A script with the Hugging Face Trainer, unchanged. Two nodes train and the third waits:
#
#   sbatch huggingface.sbatch train.py --output_dir out

torchpass-run --spares 1 --nproc-per-node "$SLURM_GPUS_ON_NODE" "$@"
