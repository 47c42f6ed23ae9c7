"""The data position: where a step loop is in its source, and how a fresh process gets there."""

from torchpass_hpc.data.baselines import capture_baselines, returning_to
from torchpass_hpc.data.creation_sites import key_of, note_found, note_iteration
from torchpass_hpc.data.cursor import Cursor, PositionError
from torchpass_hpc.data.inactive_loaders import EVERY_CURSOR, capture_loaders, restore_loaders
from torchpass_hpc.data.iterators import current_owner, is_stock_loader, open_loaders_with, track_loaders
from torchpass_hpc.data.sources import (
    is_self_contained,
    objects_behind,
    open_cursor,
    resume_cursor,
    side_passes,
    source_preserved,
    unstarted_loaders_kept,
)
from torchpass_hpc.data.worker_reports import obstacle_in_workers

__all__ = [
    "EVERY_CURSOR",
    "Cursor",
    "PositionError",
    "capture_baselines",
    "capture_loaders",
    "current_owner",
    "is_self_contained",
    "is_stock_loader",
    "key_of",
    "note_found",
    "note_iteration",
    "objects_behind",
    "obstacle_in_workers",
    "open_cursor",
    "open_loaders_with",
    "restore_loaders",
    "resume_cursor",
    "returning_to",
    "side_passes",
    "source_preserved",
    "track_loaders",
    "unstarted_loaders_kept",
]
