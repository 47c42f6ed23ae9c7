"""The data position: where a step loop is in its source, and how a fresh process gets there."""

from torchpass_hpc.loop.data.cursor import Cursor, PositionError
from torchpass_hpc.loop.data.idle import capture_loaders, restore_loaders
from torchpass_hpc.loop.data.sources import open_cursor, resume_cursor
from torchpass_hpc.loop.data.tracking import track_loaders

__all__ = [
    "Cursor",
    "PositionError",
    "capture_loaders",
    "open_cursor",
    "restore_loaders",
    "resume_cursor",
    "track_loaders",
]
