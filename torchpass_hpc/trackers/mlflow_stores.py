"""Lets MLflow's local stores past the write guard. Jobs share them, and a replacement needs its run."""

import functools
import inspect
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any
from urllib.parse import unquote, urlparse

from torchpass_hpc import guard
from torchpass_hpc.imports import when_imported

_SQLITE = "sqlite:///"


def install() -> None:
    when_imported("mlflow.store.tracking.file_store", _follow_file_store)
    when_imported("mlflow.store.tracking.sqlalchemy_store", _follow_database)


def _follow_file_store(module: ModuleType) -> None:
    """Only during its own calls, since its folder may be the script's output folder."""
    kind = module.FileStore
    stock_init = kind.__init__

    def past_guard(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def method(store: Any, *args: Any, **kwargs: Any) -> Any:
            with guard.unguarded_meanwhile(store.root_directory):
                return stock(store, *args, **kwargs)

        return method

    @functools.wraps(stock_init)
    def init(store: Any, root_directory: str | None = None, *args: Any, **kwargs: Any) -> None:
        folder = module.local_file_uri_to_path(root_directory or module._default_root_dir())
        with guard.unguarded_meanwhile(folder):
            stock_init(store, root_directory, *args, **kwargs)

    for name, member in list(vars(kind).items()):
        if inspect.isfunction(member) and not name.startswith("_"):
            setattr(kind, name, past_guard(member))
    kind.__init__ = init


def _follow_database(module: ModuleType) -> None:
    stock = module.SqlAlchemyStore.__init__

    @functools.wraps(stock)
    def init(store: Any, db_uri: str, *args: Any, **kwargs: Any) -> None:
        if db_uri.startswith(_SQLITE):
            path = os.path.realpath(unquote(urlparse(db_uri).path[1:]))
            for ending in ("", "-journal", "-wal", "-shm"):
                guard.unguarded(path + ending)
        stock(store, db_uri, *args, **kwargs)

    module.SqlAlchemyStore.__init__ = init
