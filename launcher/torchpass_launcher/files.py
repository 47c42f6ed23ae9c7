"""Files that a reader sees whole or not at all."""

import os
import secrets
from contextlib import suppress
from pathlib import Path


def draft_file(directory: Path) -> Path:
    """A name to write under, until the file is whole."""
    return directory / f".draft-{secrets.token_hex(8)}"


def replace_file(path: Path, content: bytes, mode: int | None = None) -> None:
    """A reader sees the old file or the new, and never a part of either."""
    draft = draft_file(path.parent)
    try:
        with open(draft, "xb") as file:
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            file.write(content)
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        raise
