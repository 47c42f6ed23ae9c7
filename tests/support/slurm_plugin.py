"""Installs slurm/ as an admin would."""

import shutil
import subprocess
import sys
from pathlib import Path

from support.slurm_cluster import CHECKOUT

TORCHPASS = Path(sys.executable).with_name("torchpass")


def make_install(prefix, torchpass=TORCHPASS):
    """Returns the directory that holds the installed files."""
    variables = [
        f"PREFIX={prefix}",
        f"BUILD={prefix}/build",
        f"TORCHPASS={torchpass}",
        "CFLAGS=-Wall -Werror",
    ]
    subprocess.run(["make", "--silent", "-C", CHECKOUT / "slurm", "install", *variables], check=True)
    return prefix / "lib/torchpass"


def load_plugin(cluster):
    """Into a cluster that has CliFilterPlugins=lua."""
    installed = make_install(cluster.directory / "local")
    for name in ("plugstack.conf", "cli_filter.lua"):
        shutil.copy(installed / name, cluster.directory / "etc")
    return installed
