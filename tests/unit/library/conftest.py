import functools
import sys

import pytest

from support import rewritten
from torchpass_hpc.catalog import trust


@pytest.fixture(autouse=True)
def only_the_tests_own_libraries(monkeypatch):
    """Those that pytest has loaded lead to its whole session, which takes seconds to walk."""
    loaded, is_watched = set(sys.modules) - {"library"}, trust.is_watched
    monkeypatch.setattr(trust, "is_watched", lambda module: is_watched(module) and module not in loaded)


@pytest.fixture
def load(tmp_path, monkeypatch):
    rewritten.forget_sources(monkeypatch)
    monkeypatch.syspath_prepend(tmp_path)
    return functools.partial(rewritten.load, tmp_path, monkeypatch)
