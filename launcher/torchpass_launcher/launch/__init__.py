"""The `torchpass-run` command, and the process that starts the agents."""
