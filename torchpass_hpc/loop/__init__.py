"""The step machine, and the loops that a script runs on it through the library."""
