"""Writes that are in flight at a boundary. No snapshot is taken until they have ended."""
