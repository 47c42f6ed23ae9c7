"""An HDF5 file is whole only once it is closed, and its library's view of it cannot be carried."""

import sys
from typing import Any

from torchpass_hpc.transparent.graph.naming import Obstacle


def refuse_if_open_for_writing(thing: Any) -> None:
    """A group or a data set keeps its file open too."""
    is_h5py = isinstance(thing, getattr(sys.modules.get("h5py"), "HLObject", ()))
    if is_h5py and thing.id.valid and thing.file.mode != "r":
        raise Obstacle(
            f"keeps the HDF5 file {thing.file.filename} open for writing",
            "open it in a `with` block within the step",
        )
