"""Reads a job's record, for `torchpass status` and `torchpass report`."""
