#!/bin/bash
#SBATCH --job-name=pipeline
#SBATCH --nodes=3
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=30
#SBATCH --no-kill
#SBATCH --open-mode=append

# Two nodes train and the third waits. Submit it from this directory; ddp.sbatch says how to see a move.

export NCCL_NVLS_ENABLE=0  # With NVLink SHARP on, a failure restarts all ranks from memory.
torchpass-run --spares 1 --nproc-per-node "$SLURM_GPUS_ON_NODE" train_pipeline.py "$@"
