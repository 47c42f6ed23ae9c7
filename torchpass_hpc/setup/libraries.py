"""Tells the files of installed libraries from those that the user may edit or install again."""

import functools
import os
import sysconfig
from contextlib import suppress
from types import FrameType

from torchpass_hpc.setup.journal import read_file

FRAMEWORKS = {
    *("accelerate", "composer", "deepspeed", "detectron2", "fairseq", "ignite", "lightning", "megatron"),
    *("lightning_fabric", "mmengine", "nemo", "pytorch_lightning", "timm", "torchtitan", "torchtune"),
    *("transformers", "trl", "codetiming", "fvcore"),
}
"""Their variables are carried, like the user's."""
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = ("site-packages", "dist-packages")
# The fork server has loaded these before any worker exists, wherever they are.
_PRELOADED = ("torch", "torchgen", "functorch", "numpy", "torchpass_hpc", "torchpass_launcher")


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_users_frame(frame: FrameType) -> bool:
    """By its module, since generated code, such as a dataclass's constructor, has no file."""
    path = frame.f_globals.get("__file__") or frame.f_code.co_filename
    return package_of(frame) == "__main__" or is_users_file(str(path), package_of(frame))


@functools.cache
def is_users_file(path: str, module: str = "") -> bool:
    if module.partition(".")[0] in _PRELOADED or path.startswith("<frozen "):
        return False
    parts = path.split(os.sep)
    for depth in range(len(parts) - 1, 0, -1):
        if parts[depth - 1] in _INSTALLED:
            own = _installed_by_hand(os.sep.join(parts[:depth]))
            return own is None or parts[depth] in own
    return not path.startswith(_STANDARD)


@functools.cache
def _installed_by_hand(folder: str) -> set[str] | None:
    """What came from `pip install .` or a repository, not from an index. None if no installer was here."""
    try:
        records = [name for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info"))]
    except OSError:
        return None
    names: set[str] = set()
    for record in (os.path.join(folder, name, "") for name in records):
        with suppress(OSError):
            # conda's packages keep the note from the machine that built them.
            if os.path.exists(record + "direct_url.json") and b"conda" not in read_file(record + "INSTALLER"):
                lines = os.fsdecode(read_file(record + "RECORD")).splitlines()
                names.update(line.partition(",")[0].partition("/")[0] for line in lines)
    return names if records else None
