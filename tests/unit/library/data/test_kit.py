"""Plays a training script in a chain of pretend processes, for the other data position tests."""

import copy
import itertools
import multiprocessing
import pickle
import random
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from support.pictures import module_paths_in
from torchpass_hpc import data
from torchpass_hpc.data import creation_sites
from torchpass_hpc.values import rng

pytestmark = QUIET = pytest.mark.filterwarnings("ignore::UserWarning")

EPOCHS = 3
LOADS = multiprocessing.Value("i", 0)
INLINE, WORKERS, PERSISTENT = {}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}
every_mode = pytest.mark.parametrize(
    "mode", [INLINE, WORKERS, PERSISTENT], ids=["inline", "workers", "persistent"]
)


def seeded():
    return torch.Generator().manual_seed(2)


def noise():
    return torch.rand(()).item() + random.random() + np.random.rand()


def count_load():
    with LOADS.get_lock():
        LOADS.value += 1


class Noisy(Dataset):
    def __init__(self, size=14, transform=noise):
        self.size, self.transform = size, transform

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        count_load()
        return index + self.transform()


class OwnGenerators:
    def __init__(self):
        self.torch = torch.Generator().manual_seed(3)
        self.others = [np.random.default_rng(4), np.random.RandomState(5), random.Random(6)]

    def __call__(self):
        return torch.rand((), generator=self.torch).item() + sum(each.random() for each in self.others)


def shard(size):
    """Uneven, so that one worker runs out first."""
    info = get_worker_info()
    return range(size) if info is None else range(100 * info.id, 100 * info.id + size // (1 + 2 * info.id))


class Shuffled(IterableDataset):
    """No state_dict; a shuffle buffer on the global generators, and a draw after the last sample."""

    def __init__(self):
        self.laps, self.offsets = 0, [0, 1000, 2000]

    def __iter__(self):
        self.laps += 1
        random.shuffle(self.offsets)
        buffer = []
        for number in shard(11):
            buffer.append(number + self.offsets[0] + self.laps / 10)
            if len(buffer) == 3:
                yield buffer.pop(random.randrange(3)) + noise()
        yield from buffer
        noise()


class Resumable(IterableDataset):
    """Its load_state_dict arms the next iter(), as streaming libraries do."""

    def __init__(self, size=11):
        self.size, self.done, self.pending, self.transform = size, 0, None, OwnGenerators()

    def __iter__(self):
        self.done, self.pending = (self.pending or {"done": 0})["done"], None
        for number in shard(self.size)[self.done :]:
            self.done += 1
            count_load()
            yield number + noise() + self.transform()

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.pending = state


@dataclass
class Script:
    set_up: Callable  # returns the source, or a namespace for the functions below
    head: Callable | None = None  # (what set_up returned, epoch) -> the epoch's source
    tail: Callable = lambda made, epoch: None  # after each epoch; its result is compared too
    registered: Callable = lambda made: []
    leave_after: int | None = None

    def source(self, made, epoch):
        if self.head is not None:
            return self.head(made, epoch)
        if hasattr(sampler := getattr(made, "sampler", None), "set_epoch"):
            sampler.set_epoch(epoch)
        return made


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def in_new_process(function, *args):
    """A thread gives each run the same call stack, as a script has."""
    creation_sites.registry.clear()
    creation_sites._clock = 0
    torch.manual_seed(1)
    random.seed(1)
    np.random.seed(1)
    outcome = Future()

    def run():
        try:
            outcome.set_result(function(*args))
        except BaseException as error:
            # Or the loaders would be left to the collector, which closes their queues first. torch then
            # waits five seconds for each worker.
            traceback.clear_frames(error.__traceback__)
            outcome.set_exception(error)

    # Not an executor's thread: a worker forked from one exits with status 1.
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join()
    return outcome.result()


def uninterrupted(script):
    made, log = script.set_up(), []
    for epoch in range(EPOCHS):
        for index, item in enumerate(script.source(made, epoch)):
            log.append((epoch, index, plain(item), noise()))
            if index == script.leave_after:
                break
        log.append(plain(script.tail(made, epoch)))
    return log


def hand_over(script, made, source, cursor, epoch, index, item):
    states = [copy.deepcopy(part.state_dict()) for part in script.registered(made)]
    move = SimpleNamespace(epoch=epoch, index=index, item=plain(item), states=states, mark=cursor.mark())
    move.loaders, move.generators = data.capture_loaders(source), rng.capture()
    parcel = pickle.dumps(move)
    assert not module_paths_in(parcel)
    return parcel


def take_over(script, made, source, move):
    def load():
        for part, state in zip(script.registered(made), move.states, strict=True):
            part.load_state_dict(copy.deepcopy(state))

    load()
    cursor = data.resume_cursor(source, move.mark)
    item = next(cursor)
    assert plain(item) == move.item
    load()
    data.restore_loaders(move.loaders, source)
    cursor.settle()
    rng.restore(move.generators)
    return cursor, item


def process(script, log, parcel, leave_at):
    """Runs from the move in `parcel` to the step `leave_at`, and returns the next move."""
    made, move, end = script.set_up(), parcel and pickle.loads(parcel), object()
    for epoch in range(move.epoch if move else 0, EPOCHS):
        source = script.source(made, epoch)
        if move:
            (cursor, item), index, move = take_over(script, made, source, move), move.index, None
        else:
            cursor, index = data.open_cursor(source), 0
            item = next(cursor, end)
        while item is not end:
            if (epoch, index) == leave_at:
                return hand_over(script, made, source, cursor, epoch, index, item)
            log.append((epoch, index, plain(item), noise()))
            if index == script.leave_after:
                break
            item, index = next(cursor, end), index + 1
        cursor.close()
        del source
        log.append(plain(script.tail(made, epoch)))
    return None


def moved(script, places):
    log, parcel = [], None
    for place in [*places, None]:
        parcel = in_new_process(process, script, log, parcel, place)
        assert (parcel is None) == (place is None)
    return log


def assert_exact(script, *chains):
    """By default: the first, a middle and the last item of an epoch, and one item twice."""
    data.track_loaders()
    with pytest.MonkeyPatch.context() as stock:
        for kind, name in itertools.product((DataLoader, StatefulDataLoader), ("__iter__", "_get_iterator")):
            stock.setattr(kind, name, getattr(kind, name).__wrapped__)
        expected = in_new_process(uninterrupted, script)
    last = max(entry[1] for entry in expected if isinstance(entry, tuple) and entry[0] == 1)
    middle = min(3, last)
    default = [(0, 0), (0, middle), (1, 0), (1, middle), (1, middle), (1, last), (2, 1)], [(1, 2)]
    for chain in chains or default:
        assert moved(script, chain) == expected


def test_the_comparison_notices_a_generator_that_is_not_carried(monkeypatch):
    monkeypatch.setattr(data, "restore_loaders", lambda saved, current: None)
    script = Script(
        lambda: DataLoader(range(8), shuffle=True, generator=seeded()),
        head=lambda made, epoch: [1, 2, 3],
        tail=lambda made, epoch: list(made),
    )
    with pytest.raises(AssertionError):
        assert_exact(script, [(1, 1)])
