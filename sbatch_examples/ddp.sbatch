#!/bin/bash
#SBATCH --job-name=ddp
#SBATCH --nodes=3
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=30
#SBATCH --no-kill
#SBATCH --open-mode=append  # A requeue would empty the output file otherwise.

# Two nodes train and the third waits. Submit it from this directory, which all nodes must share:
#
#   sbatch ddp.sbatch
#
# To see a move, have an admin drain a training node, or run `torchpass migrate NODE --job JOB_ID`.
# Arguments go to the script: `sbatch ddp.sbatch --epochs 2000` leaves more time for that.

torchpass-run --spares 1 --nproc-per-node "$SLURM_GPUS_ON_NODE" train_ddp.py "$@"
