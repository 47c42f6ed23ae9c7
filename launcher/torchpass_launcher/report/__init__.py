"""The job's record in the state directory."""
