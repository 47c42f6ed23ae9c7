"""The processes beside the training script: launcher, agents and coordinator."""


def version() -> str:
    from importlib import metadata  # Late, since it is slow to import.

    return f"torchpass-hpc {metadata.version('torchpass-hpc')}"
