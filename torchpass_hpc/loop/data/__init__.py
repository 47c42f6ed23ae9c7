"""The data position: where a step loop is in its source, and how a fresh process gets there."""

from torchpass_hpc.loop.data.cursor import Cursor, PositionError
from torchpass_hpc.loop.data.idle import capture_loaders, restore_loaders
from torchpass_hpc.loop.data.passes import current_host
from torchpass_hpc.loop.data.resting import EVERY_CURSOR
from torchpass_hpc.loop.data.shelter import (
    is_transparent,
    objects_behind,
    sheltered,
    side_passes,
    unstarted_loaders_kept,
)
from torchpass_hpc.loop.data.sites import key_of, note_found, note_turn
from torchpass_hpc.loop.data.sources import open_cursor, resume_cursor
from torchpass_hpc.loop.data.tracking import is_stock_loader, open_loaders_with, track_loaders

__all__ = [
    "EVERY_CURSOR",
    "Cursor",
    "PositionError",
    "capture_loaders",
    "current_host",
    "is_stock_loader",
    "is_transparent",
    "key_of",
    "note_found",
    "note_turn",
    "objects_behind",
    "open_cursor",
    "open_loaders_with",
    "restore_loaders",
    "resume_cursor",
    "sheltered",
    "side_passes",
    "track_loaders",
    "unstarted_loaders_kept",
]
