"""Has the guard keep the user's files as they were, for `torchpass verify`. See native/originals.c."""

import os
import re

from torchpass_hpc.guard import disks
from torchpass_hpc.guard.library import Flag, Library, is_preloaded
from torchpass_hpc.setup.journal import digest
from torchpass_hpc.wire.rehearsal import Folder

_NAME_OF_A_CACHE = re.compile(
    r"cache|triton|inductor|extensions|^(hf.*|hub|datasets|modules|kernels|\.nv)$", re.I
)
"""A cache's variable may also name a whole scratch space, with the user's checkpoints in it."""


def refuse_without_library() -> None:
    if not is_preloaded():
        os.write(
            2,
            b"torchpass: error: the write guard is not built here, so verify could not put your files back. "
            b"Install torchpass-hpc where it finds a C compiler.\n",
        )
        os._exit(1)


def keep(library: Library, folder: Folder, caches: list[str]) -> None:
    """The caches stay filled, so that a model or a data set is downloaded only once."""
    downloads = os.path.join(os.environ.get("TORCH_HOME") or "~/.cache/torch", "hub")
    caches = [each for each in caches if _NAME_OF_A_CACHE.search(os.path.basename(each))]
    own = (str(folder.path), os.fsdecode(library.shared.private_folder))
    for each in filter(None, (*own, *caches, os.path.realpath(os.path.expanduser(downloads)))):
        library.set(each, Flag.UNKEPT)
    host, boot = disks.machine()
    library.shared.machine = int(digest(boot.encode())[:16], 16)
    library.shared.node = os.fsencode(os.environ.get("SLURMD_NODENAME") or host)
    library.shared.originals = os.fsencode(folder.originals)
