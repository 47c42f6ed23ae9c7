"""Runs in an interpreter that is about to run the script, and makes it the fork server or a cold worker.

Of the server's processes, only workers get to the end.
"""

import os
import sys


def _step_aside() -> None:
    """Restores the import path, and runs the site's own sitecustomize, which this one stood in front of."""
    here = os.path.dirname(__file__)
    sys.path.remove(here)
    sys.path_importer_cache.pop(here, None)
    if (paths := os.environ.pop("PYTHONPATH")) != here:
        os.environ["PYTHONPATH"] = os.pathsep.join(each for each in paths.split(os.pathsep) if each != here)
    del sys.modules[__name__]
    try:
        __import__(__name__)
    except Exception as error:
        if not (isinstance(error, ImportError) and error.name == __name__):
            print(f"Error in sitecustomize: {error!r}", file=sys.stderr)


def _serve() -> None:
    startup_modules = frozenset(sys.modules)
    from torchpass_launcher.forkserver.main import serve

    serve(startup_modules)


def _attach() -> None:
    address = os.environ.pop("TORCHPASS_AGENT")  # With it, the import would pass for the script's.
    try:
        __import__("torchpass_hpc.startup")
    except ImportError as error:  # PYTHON_EXEC names an interpreter without the library.
        if os.environ.pop("TORCHPASS_TRANSPARENT", "").startswith("always"):
            way_out = "Install torchpass-hpc there, or leave the flag out"
            print(f"torchpass: error: --transparent: {sys.executable}: {error}. {way_out}.", file=sys.stderr)
            os._exit(1)
        return
    finally:
        os.environ["TORCHPASS_AGENT"] = address
    sys.modules["torchpass_hpc.startup"].before_script()


try:
    _step_aside()
    if "TORCHPASS_FORK_SERVER" in os.environ:
        _serve()
    elif "TORCHPASS_AGENT" in os.environ:
        _attach()
except BaseException:
    # `site` would swallow the error, and the server would go on to run the script.
    try:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)
if __name__ not in sys.modules:
    raise ModuleNotFoundError(name=__name__)
