"""Makes the environment of `make test-gpu` beside an installed torch, and the wheels to do that offline.

This file runs before anything is installed, so it uses only the standard library.
"""

import argparse
import importlib.util
import platform
import re
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
_FOR_TESTS = ("numpy", "pytest>=8", "pytest-timeout")
_FOR_BUILDING = ("hatchling", "editables")
# `pip download` goes by the markers of the Python that runs it, and would leave these out.
_FOR_OLD_PYTHONS = ("exceptiongroup", "tomli")


def _requirements(package):
    """Without torch, whose own requirements pip would check again, and might want to change."""
    wanted = (each for each in package.requires if "extra ==" not in each)
    return [*(each for each in wanted if not re.match(r"torch\b", each)), *_FOR_TESTS]


def download(folder, pythons, processor):
    """Needs the network, and torchpass installed."""
    for old in folder.glob("*.whl"):
        old.unlink()
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={folder}"]
    pip += [f"--platform=manylinux{each}_{processor}" for each in ("2014", "_2_17", "_2_27", "_2_28")]
    wanted = [*_requirements(metadata.distribution("torchpass-hpc")), *_FOR_BUILDING, *_FOR_OLD_PYTHONS]
    wanted.remove("numpy")  # It would be most of the folder, and is found beside nearly every torch.
    for python in pythons:
        subprocess.run([*pip, f"--python-version={python}", *wanted], check=True)
    subprocess.run([*pip, f"--python-version={_PYTHONS[0]}", "pip"], check=True)
    wheels = list(folder.glob("*.whl"))
    print(f"{len(wheels)} wheels in {folder}, {sum(each.stat().st_size for each in wheels) / 2**20:.0f} MiB")


def install(folder, wheels):
    """The new environment borrows this interpreter's packages, and changes none of them."""
    needed = ("torch", "numpy") if wheels else ("torch",)
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} has no {missing[0]}. Name an interpreter that has it in PYTHON=.")
    if wheels and not any(wheels.glob("pip-*.whl")):
        sys.exit(f"{wheels} is not a folder that `make gpu-wheels` has made.")
    venv.create(folder, clear=True, symlinks=True, with_pip=not (wheels or importlib.util.find_spec("pip")))
    (own,) = folder.glob("lib/python*/site-packages")
    # --system-site-packages would pass over a torch that is in a virtual environment itself.
    borrowed = [each for each in sys.path if each.endswith(("site-packages", "dist-packages"))]
    (own / "with_torch.pth").write_text(
        "".join(f"import site; site.addsitedir({each!r})\n" for each in borrowed)
    )

    pip = [folder / "bin/python", *([next(wheels.glob("pip-*.whl")) / "pip"] if wheels else ["-m", "pip"])]
    pip += ["install", "--quiet", "--disable-pip-version-check", "--no-warn-conflicts"]
    pip += ["--no-index", f"--find-links={wheels}"] if wheels else []
    subprocess.run([*pip, "--no-deps", "--editable", ROOT], check=True)
    (package,) = metadata.distributions(name="torchpass-hpc", path=[str(own)])
    subprocess.run([*pip, *_requirements(package)], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    downloading, installing = commands.add_parser("download"), commands.add_parser("install")
    downloading.add_argument("folder", type=Path)
    downloading.add_argument("--pythons", nargs="+", default=_PYTHONS)
    downloading.add_argument("--processor", default=platform.machine())
    installing.add_argument("folder", type=Path)
    installing.add_argument("--wheels", type=lambda path: Path(path).resolve())
    arguments = parser.parse_args()
    try:
        if arguments.command == "download":
            download(arguments.folder, arguments.pythons, arguments.processor)
        else:
            install(arguments.folder.resolve(), arguments.wheels)
    except subprocess.CalledProcessError as error:  # pip has said why.
        sys.exit(error.returncode)


if __name__ == "__main__":
    main()
