"""When a launch first trained. A trial takes only a file from after that for a checkpoint of the job's."""

import asyncio
import os
import tempfile
from contextlib import suppress

from torchpass_launcher.statedir.launch_dir import LaunchDir

_MARK = "setup/trained"
"""In that folder, it goes when the launch starts over, and is copied for a job that resumes it."""
_FILESYSTEM_TIMEOUT = 30.0


def note(launch_dir: LaunchDir) -> None:
    """Does not wait. Only the first call in the whole launch has an effect."""

    def mark() -> None:
        with suppress(OSError):
            launch_dir.mark(_MARK)

    asyncio.get_running_loop().run_in_executor(None, mark)


async def until_now(launch_dir: LaunchDir) -> tuple[int, int]:
    """Both times are the filesystem's, whose clock may differ from this node's. Raises OSError."""

    def read() -> tuple[int, int]:
        if not launch_dir.has(_MARK):
            raise OSError("it has not been seen to train, so no file is known to be its checkpoint")
        with tempfile.TemporaryFile(dir=launch_dir.path) as file:
            return (launch_dir.path / _MARK).stat().st_mtime_ns, os.fstat(file.fileno()).st_mtime_ns

    try:
        return await asyncio.wait_for(asyncio.to_thread(read), _FILESYSTEM_TIMEOUT)
    except asyncio.TimeoutError:
        raise OSError(f"{launch_dir.path} does not answer") from None
