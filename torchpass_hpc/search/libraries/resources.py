"""Tells which of a library's objects are resources, such as threads and sockets, that stay with a process."""

import io
import logging
import sys
import threading
import types
import weakref
from typing import Any

from torchpass_hpc.catalog import trust
from torchpass_hpc.search import codecs
from torchpass_hpc.search.codecs import natives
from torchpass_hpc.search.graph import process_local
from torchpass_hpc.search.graph.baseline import CODE, Sort
from torchpass_hpc.source import user_code
from torchpass_hpc.values import digest

_REMADE = (logging.Logger, type(threading.Lock()), type(threading.RLock()), threading.Event)
"""A graph can make these anew, so they are no reason to leave out what lies beside them."""


def is_resource(thing: Any, sort: Sort, is_old: bool) -> bool:
    if issubclass(type(thing), (weakref.ref, *weakref.ProxyTypes)) or thing is sys.modules:
        return True
    if issubclass(type(thing), _REMADE) or (
        type(thing) is types.FunctionType and trust.is_watched_code(thing)
    ):
        return False
    if sort is Sort.CODE:
        return not (is_old or is_imported(thing) or user_code.is_own_module(thing.__module__))
    codec = codecs.codec_of(type(thing))
    if isinstance(thing, io.IOBase) or codec is codecs.NAMED["own"]:
        return not is_old
    is_unreadable = codec is codecs.NAMED["reduced"] and not _can_reduce(thing)
    return is_unreadable or isinstance(codec, natives.Opaque | natives.EndedFuture)


def _can_reduce(thing: Any) -> bool:
    try:
        return isinstance(thing, types.MappingProxyType) or bool(digest.reduce(thing))
    except Exception:
        return False


def is_imported(value: Any) -> bool:
    return isinstance(value, types.ModuleType) or (
        isinstance(value, CODE) and process_local.is_importable(value)
    )
