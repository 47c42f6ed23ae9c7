"""The torchpass-run and torchpass commands."""
