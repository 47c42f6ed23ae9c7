"""Protects a script that does not use the library, by finding its training loops."""
