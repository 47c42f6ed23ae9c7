"""Watches a node's hardware: one file for each source of signals, and one policy."""
