"""SQLite connections. What a transaction has written is lost with the process until it is committed."""

import functools
import os
import weakref
from contextlib import suppress
from types import ModuleType
from typing import Any

from torchpass_hpc.imports import when_imported
from torchpass_hpc.writes.work import Work

_FACTORY = 4
"""Its place among the arguments of `connect` that follow the database."""


class Transaction(Work):
    """Whichever transaction a connection has open."""

    ends_by_itself = False

    def __init__(self, connection: Any, name: str) -> None:
        self._connection = weakref.ref(connection)
        self._committed = 0
        super().__init__(f"the open transaction on {name}", lambda: self._connection() is None)

    def is_in_flight(self) -> bool:
        connection: Any = self._connection()
        with suppress(Exception):  # It is closed, or gone.
            # Without autocommit, Python begins the next transaction as it ends one.
            is_always_open = getattr(connection, "autocommit", None) is False
            return connection.in_transaction and (
                not is_always_open or connection.total_changes > self._committed
            )
        return False

    def note_end(self, connection: Any) -> None:
        self._committed = connection.total_changes

    def roll_back(self) -> None:
        """Raises if the connection is another thread's."""
        if self.is_in_flight() and (connection := self._connection()):
            connection.rollback()


class Databases:
    def __init__(self) -> None:
        self._transactions: weakref.WeakKeyDictionary[Any, Transaction] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        when_imported("sqlite3", self._follow)

    def all(self) -> list[Transaction]:
        return list(self._transactions.values())

    def _follow(self, sqlite3: ModuleType) -> None:
        stock, transactions = sqlite3.connect, self._transactions

        class Connection(sqlite3.Connection):  # type: ignore[name-defined, misc]
            # The stock class allows no weak reference, and a strong one would keep its locks.
            __module__, __qualname__ = "sqlite3", "Connection"

            def commit(self) -> None:
                super().commit()
                transactions[self].note_end(self)

            def rollback(self) -> None:
                super().rollback()
                transactions[self].note_end(self)

            def __exit__(self, *error: object) -> Any:
                result = super().__exit__(*error)
                transactions[self].note_end(self)
                return result

        @functools.wraps(stock)
        def connect(database: Any, *args: Any, **kwargs: Any) -> Any:
            if len(args) <= _FACTORY and kwargs.get("factory", sqlite3.Connection) is sqlite3.Connection:
                kwargs["factory"] = Connection
            connection = stock(database, *args, **kwargs)
            with suppress(TypeError):
                transactions[connection] = Transaction(connection, os.fsdecode(database))
            return connection

        del connect.__wrapped__
        connect.__module__ = "sqlite3"  # Where a snapshot finds it, if a variable holds it.
        vars(sqlite3)["connect"] = vars(sqlite3.dbapi2)["connect"] = connect
