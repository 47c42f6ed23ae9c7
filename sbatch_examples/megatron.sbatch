#!/bin/bash
#SBATCH --job-name=megatron
#SBATCH --nodes=3
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=30
#SBATCH --no-kill
#SBATCH --open-mode=append

# A Megatron script, unchanged. Two nodes train and the third waits:
#
#   sbatch megatron.sbatch pretrain_gpt.py --tensor-model-parallel-size 2 ...

export CUDA_DEVICE_MAX_CONNECTIONS=1  # Megatron's tensor parallelism asks for it.
torchpass-run --spares 1 --nproc-per-node "$SLURM_GPUS_ON_NODE" "$@"
