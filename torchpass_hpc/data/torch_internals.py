"""Every private name of torch's and torchdata's loaders that this package uses."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import connection
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import Any

from torch.utils.data import dataloader
from torch.utils.data._utils import signal_handling, worker

from torchpass_hpc.catalog import kinds
from torchpass_hpc.imports import when_imported

_Iterator: Any = dataloader._BaseDataLoaderIter
_Kind: Any = dataloader._DatasetKind

NEW_ITERATOR, CACHED_ITERATOR = "_get_iterator", "_iterator"
PASS_ATTRIBUTES = (CACHED_ITERATOR, "next_iter_state", "_initial_iter_for_state_dict")
"""The attributes in which torch's and torchdata's loaders keep their passes."""

_TIME_TO_DIE = 1.0
"""A worker's sockets close a moment before its end can be seen."""


# The loader


def cached_iterator(loader: Any) -> Any:
    """Kept by a loader with persistent workers, and by every StatefulDataLoader."""
    return loader._iterator


def kept_by_loader(loader: Any) -> list[str]:
    """Its attributes that the data position looks after. A subclass may use their names for its own ends."""
    members = vars(loader)
    is_stateful = any(kinds.module_of(base).startswith("torchdata.") for base in type(loader).__mro__)
    iterator = members.get(CACHED_ITERATOR)
    is_cached = isinstance(iterator, _Iterator) and (is_stateful or members.get("persistent_workers"))
    return [*PASS_ATTRIBUTES[:1] * bool(iterator is None or is_cached), *PASS_ATTRIBUTES[1:] * is_stateful]


def cache_iterator(loader: Any, iterator: Any) -> None:
    loader._iterator = iterator
    if is_stateful_loader(loader):
        loader._initial_iter_for_state_dict = False


def is_stateful_loader(loader: Any) -> bool:
    return "next_iter_state" in vars(loader)


def has_early_iterator(loader: Any) -> bool:
    """A state_dict() before iter() has begun the next pass already."""
    return bool(vars(loader).get("_initial_iter_for_state_dict"))


def pending_state(loader: Any) -> object:
    """What load_state_dict() has left for the next iter()."""
    return vars(loader).get("next_iter_state")


def set_pending_state(loader: Any, state: object) -> None:
    if is_stateful_loader(loader):
        loader.next_iter_state = state


# Its iterator, in the training process


def count_passes() -> None:
    """From now on iterators count their passes, as their workers count fetchers."""
    stock = _Iterator._reset

    @functools.wraps(stock)
    def reset(iterator: Any, *args: Any, **kwargs: Any) -> None:
        iterator.torchpass_pass = pass_number(iterator) + 1
        stock(iterator, *args, **kwargs)

    _Iterator._reset = reset


def pass_number(iterator: Any) -> int:
    return int(getattr(iterator, "torchpass_pass", 0))


def base_seed(iterator: Any) -> int:
    return int(iterator._base_seed)


def first_worker(iterator: Any) -> int:
    """Whose batch comes next. Not 0 when a StatefulDataLoader has loaded a state."""
    return int((getattr(iterator, "_last_yielded_worker_id", -1) + 1) % iterator._num_workers)


def has_fast_forwarded(iterator: Any) -> bool:
    return bool(iterator._rcvd_idx)


def wrap_indices(iterator: Any, wrap: Callable[[Iterator[Any]], Iterator[Any]]) -> Iterator[Any]:
    indices = iterator._sampler_iter = wrap(iterator._sampler_iter)
    return indices


def count_as_yielded(iterator: Any, batches: int) -> None:
    iterator._num_yielded += batches
    if hasattr(iterator, "_sampler_iter_yielded"):
        iterator._sampler_iter_yielded += batches


@contextmanager
def no_prefetch(seed: int | None = None) -> Iterator[None]:
    """Iterators started in here leave their sampler unread until `prefetch`. Their workers get `seed`."""
    stock_init, stock_next_index = _Iterator.__init__, _Iterator._next_index
    here = os.getpid(), threading.get_ident()

    def init(iterator: Any, loader: Any) -> None:
        stock_init(iterator, loader)
        if seed is not None and (os.getpid(), threading.get_ident()) == here:
            iterator._base_seed = seed

    def next_index(iterator: Any) -> Any:
        if (os.getpid(), threading.get_ident()) == here:
            raise StopIteration
        return stock_next_index(iterator)

    _Iterator.__init__, _Iterator._next_index = init, next_index
    try:
        yield
    finally:
        _Iterator.__init__, _Iterator._next_index = stock_init, stock_next_index


def prefetch(iterator: Any) -> None:
    for _ in range(iterator._prefetch_factor * iterator._num_workers):
        iterator._try_put_index()


def receive_prefetched(iterator: Any) -> None:
    """Waits for a map-style loader's outstanding batches, and files them as if they had come out of order."""
    while iterator._tasks_outstanding:
        task, batch = iterator._get_data()
        iterator._tasks_outstanding -= 1
        iterator._task_info[task] += (batch,)


def ask_workers(loader: Any, request: object) -> None:
    """Gives `request` to each idle worker's fetcher in place of indices, and drops what they return."""
    iterator = loader._iterator
    for queue in iterator._index_queues:
        queue.put((-1, (request, False) if is_stateful_loader(loader) else request))
    for _ in iterator._index_queues:
        iterator._get_data()


def fetcher_of(iterator: Any) -> Any:
    return iterator._dataset_fetcher


def renew_fetcher(iterator: Any) -> Any:
    old = iterator._dataset_fetcher
    iterator._dataset_fetcher = type(old)(old.dataset, old.auto_collation, old.collate_fn, old.drop_last)
    return iterator._dataset_fetcher


# Fetchers: one is made for each pass, where the dataset is read


def dataset_iterator(fetcher: Any) -> Any:
    return getattr(fetcher, "dataset_iter", None)


def collate_of(fetcher: Any) -> object:
    return fetcher.collate_fn


def has_ended(fetcher: Any) -> bool:
    return bool(getattr(fetcher, "ended", False))


def intercept_fetchers(dataset: object, intercept: Callable[[Callable[[object], Any]], Any]) -> None:
    """In a worker: `intercept` makes each fetcher, given a function from a dataset to its stock one."""
    stock = _Kind.create_fetcher

    def create(kind: int, source: object, *options: Any) -> Any:
        if source is not dataset:
            return stock(kind, source, *options)
        return intercept(lambda chosen: stock(kind, chosen, *options))

    _Kind.create_fetcher = staticmethod(create)


def send_with_end_notice(enclosure: Callable[[], object]) -> None:
    """In a worker: pickles `enclosure()` along with each notice that its iterable dataset has run out."""
    ForkingPickler.register(
        worker._IterableDatasetStopIteration, lambda notice: (_end_notice, (notice.worker_id, enclosure()))
    )


def lock_for_sending() -> "threading.RLock":
    """In a worker: no batch is sent while this is held. A thread sends them, and frees each tensor's memory
    as it moves it to shared memory."""
    lock, stock = threading.RLock(), ForkingPickler.dumps

    def dumps(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return stock(*args, **kwargs)

    ForkingPickler.dumps = staticmethod(dumps)  # type: ignore[method-assign]
    return lock


def _end_notice(worker_id: int, enclosure: object) -> object:
    return worker._IterableDatasetStopIteration(worker_id)


def watch_workers(on_killed: Callable[[str], None]) -> None:
    """Notices a worker that a signal has ended. If `on_killed` returns, the script gets torch's error.

    torch raises that from a SIGCHLD handler, so it may land on any line, and in any `except` block.
    """
    process = os.getpid()
    check = signal_handling._error_if_any_worker_fails

    def tell(cause: str) -> None:
        if os.getpid() == process:
            on_killed(cause)

    def check_and_tell() -> None:
        try:
            check()
        except RuntimeError as error:
            if "killed by signal" in str(error):  # Otherwise the dataset's own code has exited.
                tell(str(error).strip(". "))
            raise

    def watch_queue(iterator: Any) -> None:
        """The handler is missing if the loader runs on a thread, or the script has one of its own."""
        fetch = iterator._try_get_data

        @functools.wraps(fetch)
        def fetch_or_tell(self: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return fetch(self, *args, **kwargs)
            except (RuntimeError, OSError, EOFError):
                ended = connection.wait([worker.sentinel for worker in self._workers], _TIME_TO_DIE)
                for each in self._workers:
                    each.join(_TIME_TO_DIE if each.sentinel in ended else 0)
                    if (each.exitcode or 0) < 0:
                        tell(f"DataLoader worker (pid {each.pid}) is killed by signal {-each.exitcode}")
                raise

        iterator._try_get_data = fetch_or_tell

    def watch_torchdata(module: ModuleType) -> None:
        watch_queue(module._StatefulMultiProcessingDataLoaderIter)

    signal_handling._error_if_any_worker_fails = check_and_tell
    watch_queue(dataloader._MultiProcessingDataLoaderIter)
    when_imported("torchdata.stateful_dataloader.stateful_dataloader", watch_torchdata)
