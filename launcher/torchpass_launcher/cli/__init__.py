"""The `torchpass` command: one file for each subcommand."""
