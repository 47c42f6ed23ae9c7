"""Keeps plain torchrun's results, which take a third of an exactness test's time to make."""

import hashlib
import os
import re
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from support.training import Results

_MODULE_NAME = re.compile(r'(?:from |import |"--module", ")([\w.]+)')


def reference_store(tmp_path_factory):
    """The folder that TEST_REFERENCES names, or else one that this run's pytest processes share."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    store = Path(os.environ.get("TEST_REFERENCES") or shared / "references").resolve()
    store.mkdir(parents=True, exist_ok=True)
    return store


def kept_reference(store, case, files, run):
    """Calls `run` with a new folder, unless `store` has the results for this case and these very files."""
    texts = sorted(path.read_text() for path in files)
    key = hashlib.sha256(repr([case, version("torch"), texts]).encode()).hexdigest()[:16]
    link = store / key
    if not link.exists():
        # The folder keeps its name, since the files in it may hold their own paths.
        directory = Path(tempfile.mkdtemp(prefix="run-", dir=store))
        run(directory)
        with suppress(FileExistsError):  # Another pytest process was quicker.
            link.symlink_to(directory.name)
    return Results(link.resolve())


def sources(script, *folders):
    """The script, and each module in `folders` that it imports or hands to a framework by name."""
    found, waiting = set(), [script]
    while waiting:
        found.add(source := waiting.pop())
        for name in _MODULE_NAME.findall(source.read_text()):
            candidates = (folder / f"{name.replace('.', '/')}.py" for folder in folders)
            waiting += [path for path in candidates if path.is_file() and path not in found]
    return found
