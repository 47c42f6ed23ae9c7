"""Small real filesystems that fill up, turn read-only or hang. They need root."""

import os
import subprocess
from contextlib import ExitStack, suppress

import pytest

_HANGING = "rootmode=40000,user_id=0,group_id=0,allow_other"


def _run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        pytest.skip(f"needs root and `{command[0]}`: {done.stderr.strip()}")


class Disk(ExitStack):
    """A filesystem at `path`, which is whole again and unmounted when the block ends."""

    def __init__(self, path, size="16m", can_freeze=False):
        super().__init__()
        self.path = path
        self._is_frozen = False
        path.mkdir()
        if can_freeze:
            _run("mkfs.ext4", "-q", image := path.with_suffix(".img"), size)
            self._mount("-o", "loop", image, path)
            self.callback(self.thaw)
        else:
            self._mount("-t", "tmpfs", "-o", f"size={size}", "disk", path)
        path.chmod(0o777)

    def fill(self, leave=0):
        with open(self.path / "ballast", "ab", buffering=0) as file:
            with suppress(OSError):
                while file.write(bytes(4096)):
                    pass
            file.truncate(os.fstat(file.fileno()).st_size - leave)

    def make_room(self):
        (self.path / "ballast").unlink()

    def make_read_only(self):
        """By a second mount on top, since the first cannot be changed while a file is open for writing."""
        (second := self.path.with_suffix(".ro")).mkdir()
        self._mount("--bind", "-o", "ro", self.path, second)
        self._mount("--bind", second, self.path)

    def hang(self):
        """As NFS does without its server: every access waits, until a signal kills the process."""
        if not os.access("/dev/fuse", os.W_OK):
            pytest.skip("needs /dev/fuse")
        server = os.open("/dev/fuse", os.O_RDWR)
        try:
            self._mount(
                "-i", "-t", "fuse", "-o", f"fd={server},{_HANGING}", "hang", self.path, pass_fds=[server]
            )
        finally:
            self.callback(os.close, server)

    def freeze(self):
        """Every write waits, and no signal ends that."""
        _run("fsfreeze", "--freeze", self.path)
        self._is_frozen = True

    def thaw(self):
        if self._is_frozen:
            subprocess.run(["fsfreeze", "--unfreeze", self.path], check=True)
            self._is_frozen = False

    def _mount(self, *arguments, **options):
        _run("mount", *arguments, **options)
        self.callback(
            subprocess.run, ["umount", "--lazy", "--no-canonicalize", "-i", arguments[-1]], check=True
        )
