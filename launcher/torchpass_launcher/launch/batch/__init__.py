"""Reads a batch script without running it, for the launcher and the doctor."""
