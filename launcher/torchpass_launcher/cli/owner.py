"""Lets root use a user's job with no more rights than that user has."""

import os
import pwd
from pathlib import Path

from torchpass_launcher.errors import UsageError
from torchpass_launcher.report import registry, untrusted


def act_as_owner(state_dir: Path) -> bool:
    """Root becomes the job's owner for good, and returns True. Call it before any file in `runs` is read.

    It then neither reads nor connects with its own rights, and a file server that distrusts root lets it in.
    """
    uid = 0
    if untrusted.is_root():
        with registry.explaining(state_dir):
            uid = untrusted.writer_of(state_dir)
    if not uid:
        return False
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        raise UsageError(
            f"{state_dir} belongs to user id {uid}, whom this host does not know. Ask from a login node."
        ) from None
    os.initgroups(user.pw_name, user.pw_gid)
    os.setgid(user.pw_gid)
    os.setuid(uid)
    return True
