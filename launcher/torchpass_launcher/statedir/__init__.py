"""The files in a job's state directory, and their formats."""
