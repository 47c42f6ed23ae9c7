"""Iterable datasets, sequences, iterators and wrappers."""

import importlib
import itertools
import random
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.datapipes.iter import IterableWrapper
from torchdata.stateful_dataloader import StatefulDataLoader

from torchpass_hpc.data import PositionError, open_cursor, resume_cursor
from torchpass_hpc.values import rng_imports
from unit.library.data.test_kit import (
    PERSISTENT,
    QUIET,
    Noisy,
    Resumable,
    Script,
    Shuffled,
    assert_exact,
    every_mode,
    moved,
    noise,
    seeded,
    shard,
)

pytestmark = QUIET


class Counter:
    """An iterator that holds the state, and starts again when asked to."""

    def __init__(self):
        self.done = 0

    def __iter__(self):
        self.done = 0
        return self

    def __next__(self):
        self.done += 1
        if self.done > len(shard(11)):
            raise StopIteration
        return shard(11)[self.done - 1] + noise()

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class StateInIterator(IterableDataset):
    def __iter__(self):
        return Counter()


class Doubled(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield 2 * batch


class Bar:
    """As much of tqdm as a step loop uses."""

    def __init__(self, iterable):
        self.iterable, self.n, self.closed = iterable, 0, False

    def __iter__(self):
        yield from self.iterable

    def update(self, n):
        self.n += n

    def close(self):
        self.closed = True

    def set_description(self, text):
        self.text = text


def draws(generator):
    for _ in range(6):
        yield generator.random() + noise()


@every_mode
@pytest.mark.parametrize("dataset", [Shuffled, Resumable])
def test_iterable_datasets(dataset, mode):
    assert_exact(Script(lambda: DataLoader(dataset(), 2, **mode)))


@every_mode
@pytest.mark.parametrize("dataset", [Shuffled, Resumable, StateInIterator])
def test_registered_stateful_loaders(dataset, mode):
    registered = (lambda loader: []) if dataset is Shuffled else (lambda loader: [loader])
    script = Script(lambda: StatefulDataLoader(dataset(), 2, **mode), registered=registered)
    assert_exact(script, [(0, 3), (1, 0), (1, 5), (1, 5)])


def test_a_registered_dataset_does_not_skip_into_the_next_epoch():
    assert_exact(Script(lambda: DataLoader(Resumable(), 2), registered=lambda loader: [loader.dataset]))


@pytest.mark.parametrize("dataset", [Shuffled, Resumable])
def test_persistent_workers_left_in_mid_stream_move_once_each_has_reported(dataset):
    script = Script(lambda: DataLoader(dataset(), 1, num_workers=1, persistent_workers=True), leave_after=3)
    assert_exact(script, [(1, 0), (2, 2)])


@pytest.mark.parametrize("source", [Resumable, Counter, StateInIterator, Shuffled])
def test_bare_iterables(source):
    registered = (lambda made: [made]) if hasattr(source, "state_dict") else (lambda made: [])
    assert_exact(Script(source, registered=registered))


@pytest.mark.parametrize("kind", [list, tuple, torch.tensor, np.array])
def test_sequences(kind):
    assert_exact(Script(lambda: kind([5, 6, 7, 8, 9])))


def test_a_generator_function_with_a_lasting_random_generator():
    assert_exact(Script(partial(random.Random, 1), lambda generator, epoch: draws(generator)))


WRAPPERS = {
    "islice": lambda loader: itertools.islice(loader, 5),
    "enumerate": enumerate,
    "twice": lambda loader: (batch for _ in range(2) for batch in loader),
    "bar": Bar,
}


@pytest.mark.parametrize("mode", [{}, PERSISTENT], ids=["inline", "persistent"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_wrapped_loaders(name, mode):
    script = Script(
        lambda: DataLoader(Noisy(), 2, shuffle=True, **mode), lambda loader, epoch: WRAPPERS[name](loader)
    )
    assert_exact(script, [(1, 0), (1, 4), (1, 4), (2, 1)])


def test_a_loader_subclass_with_its_own_iteration():
    assert_exact(Script(lambda: Doubled(Noisy(), 2, True, generator=seeded())))


def test_a_bar_shows_the_resumed_place_and_closes():
    cursor = open_cursor(Bar([1, 2, 3]))
    next(cursor), next(cursor)
    resumed = resume_cursor(bar := Bar([1, 2, 3]), cursor.mark())
    assert (next(resumed), bar.n) == (2, 1)
    assert (next(resumed), next(resumed, None), bar.n, bar.closed) == (3, None, 3, True)


def endless():
    while True:
        yield noise()


@pytest.mark.parametrize("make", [endless, itertools.count, lambda: iter(DataLoader(range(99)))])
def test_an_iterator_shared_by_epochs_moves_in_the_first_only(make):
    script = Script(make, lambda shared, epoch: itertools.islice(shared, 4))
    assert_exact(script, [(0, 2)])
    with pytest.raises(PositionError, match="earlier loop"):
        moved(script, [(1, 2)])


def test_a_shared_iterator_with_state_moves_in_any_epoch():
    class Endless(Counter):
        def __iter__(self):
            return self

    assert_exact(Script(Endless, leave_after=2), [(1, 0), (2, 1)])


def test_a_state_dict_that_raises_stops_moves_only():
    class Broken(Counter):
        def state_dict(self):
            raise OSError("no disk")

    cursor = open_cursor(Broken())
    assert len([next(cursor) for _ in range(11)]) == 11
    with pytest.raises(PositionError, match="no disk"):
        cursor.mark()


def test_a_data_pipe_trains_but_does_not_move():
    cursor = open_cursor(DataLoader(IterableWrapper([7, 8])))
    assert next(cursor).item() == 7
    with pytest.raises(PositionError, match="DataPipe"):
        cursor.mark()


@pytest.mark.parametrize(
    "make",
    [list, Bar, iter, partial(DataLoader, batch_size=None), lambda items: Bar(DataLoader(items, None))],
    ids=["list", "bar", "iterator", "loader", "bar around a loader"],
)
def test_a_mark_from_before_the_first_item_resumes_at_the_first(make):
    resumed = resume_cursor(make([1, 2, 3]), open_cursor(make([1, 2, 3])).mark())
    assert [next(resumed, None) for _ in range(4)] == [1, 2, 3, None]


class ImportsLate(IterableDataset):
    def __init__(self):
        sys.modules.pop("draws_as_it_is_imported", None)  # As in a new process.
        rng_imports.follow()

    def __iter__(self):
        importlib.import_module("draws_as_it_is_imported")
        return iter(random.sample(range(100), 10))


def test_a_module_that_draws_as_the_source_imports_it_draws_once_in_any_replay(tmp_path, monkeypatch):
    (tmp_path / "draws_as_it_is_imported.py").write_text("import random\nID = random.random()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(rng_imports, "_names", [])
    assert_exact(Script(lambda: DataLoader(ImportsLate(), 2)), [(0, 3), (1, 3)], [(1, 2)])
