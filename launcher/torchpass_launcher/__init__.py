"""The processes beside the training script: launcher, agents and coordinator."""
