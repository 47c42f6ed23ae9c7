"""Turns an interpreter that was about to run the script into the fork server. Only workers get to the end."""

import os
import sys


def _serve() -> bool:
    """Whether the site has a sitecustomize of its own, which this one stood in front of."""
    here = os.path.dirname(__file__)
    sys.path.remove(here)
    sys.path_importer_cache.pop(here, None)
    del sys.modules[__name__]
    try:
        __import__(__name__)
    except Exception as error:
        if not (isinstance(error, ImportError) and error.name == __name__):
            print(f"Error in sitecustomize: {error!r}", file=sys.stderr)

    startup_modules = frozenset(sys.modules)
    from torchpass_launcher.forkserver.main import serve

    serve(startup_modules)
    return __name__ in sys.modules


try:
    _site_has_one = _serve()
except BaseException:
    # `site` would swallow the error, and the server would go on to run the script.
    try:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)
if not _site_has_one:
    raise ModuleNotFoundError(name=__name__)
