"""Reads, compares and overwrites the values that training consists of: tensors and random states."""
