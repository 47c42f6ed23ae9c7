"""Builds and finds the write guard's C library. The package's build loads this file by itself."""

import hashlib
import os
import platform
import shlex
import subprocess
from pathlib import Path

VARIABLE = "TORCHPASS_GUARD"
"""Leads a worker's children to the memory that they share with it."""

_SOURCES = Path(__file__).resolve().parents[1] / "guard" / "native"
_OPTIONS = (
    "-O2 -shared -fPIC -fvisibility=hidden -U_FORTIFY_SOURCE -fno-delete-null-pointer-checks "
    "-Wl,-Bsymbolic -Wl,--no-as-needed -l:libdl.so.2"
)


def path() -> Path:
    """Named after its source, so that a checkout never runs a stale one."""
    text = b"".join(each.read_bytes() for each in sorted(_SOURCES.glob("*.[ch]")))
    return _SOURCES / f"guard-{platform.machine()}-{hashlib.sha256(text).hexdigest()[:12]}.so"


def build() -> Path | None:
    """None where it is not there and cannot be made."""
    if (library := path()).exists():
        return library
    partial = library.with_name(f"{os.urandom(8).hex()}.partial")
    command = [*shlex.split(os.environ.get("CC") or "cc"), *map(str, sorted(_SOURCES.glob("*.c")))]
    try:
        subprocess.run([*command, *_OPTIONS.split(), "-o", partial], check=True, capture_output=True)
        partial.chmod(0o755)
        partial.replace(library)
    except (OSError, subprocess.CalledProcessError):
        return None
    return library
