#!/bin/bash
#SBATCH --job-name=deepspeed
#SBATCH --nodes=3
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=30
#SBATCH --no-kill
#SBATCH --open-mode=append

# A DeepSpeed script, unchanged. Two nodes train and the third waits:
#
#   sbatch deepspeed.sbatch train.py --deepspeed_config zero2.json
#
# No hostfile is needed. The deepspeed command adds --local_rank to a script's arguments, and torchrun
# does not: if yours needs it, end the line below with '--local_rank=${local_rank}', in single quotes.

torchpass-run --spares 1 --nproc-per-node "$SLURM_GPUS_ON_NODE" "$@"
