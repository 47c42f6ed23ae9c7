"""Reads and rewrites the script's own source. Nothing here imports torch."""
