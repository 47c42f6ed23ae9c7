"""Replaces a small note in the state directory, so that a reader finds all of it or none."""

from pathlib import Path


def write(path: Path, content: bytes) -> None:
    (partial := path.with_name(f"{path.name}.partial")).write_bytes(content)
    partial.replace(path)
