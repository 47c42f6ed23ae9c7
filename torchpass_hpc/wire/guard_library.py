"""Builds and finds the C libraries: the write guard's, and a small one for gloo's waits.

The package's build loads this file by itself.
"""

import hashlib
import os
import platform
import shlex
import subprocess
from pathlib import Path

VARIABLE = "TORCHPASS_GUARD"
"""Leads a worker's children to the memory that they share with it."""

LIBRARIES = {"guard": "", "comms": "-fexceptions -pthread"}
"""By the package that has the source, with further options."""

_PACKAGES = Path(__file__).resolve().parents[1]
_OPTIONS = (
    "-O2 -shared -fPIC -fvisibility=hidden -U_FORTIFY_SOURCE -fno-delete-null-pointer-checks "
    "-Wl,-Bsymbolic -Wl,--no-as-needed -l:libdl.so.2"
)


def path(package: str = "guard") -> Path:
    """Named after its source, so that a checkout never runs a stale one."""
    sources = _PACKAGES / package / "native"
    text = b"".join(each.read_bytes() for each in sorted(sources.glob("*.[ch]")))
    return sources / f"{package}-{platform.machine()}-{hashlib.sha256(text).hexdigest()[:12]}.so"


def build(package: str = "guard") -> Path | None:
    """None where it is not there and cannot be made."""
    if (library := path(package)).exists():
        return library
    partial = library.with_name(f"{os.urandom(8).hex()}.partial")
    command = [*shlex.split(os.environ.get("CC") or "cc"), *map(str, sorted(library.parent.glob("*.c")))]
    command += [*_OPTIONS.split(), *LIBRARIES[package].split()]
    try:
        subprocess.run([*command, "-o", partial], check=True, capture_output=True)
        partial.chmod(0o755)
        partial.replace(library)
    except (OSError, subprocess.CalledProcessError):
        return None
    return library
