"""What a worker cannot carry: a cache is filled again, and anything else is replayed or refused by name."""

import functools
import itertools
import pickle
import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from torchpass_hpc.data import PositionError, open_cursor, resume_cursor
from torchpass_hpc.data.content_hash import ContentHasher
from unit.library.data.test_kit import (
    LOADS,
    PERSISTENT,
    QUIET,
    WORKERS,
    Noisy,
    Script,
    assert_exact,
    moved,
    noise,
    shard,
)

pytestmark = QUIET

SIZE, WIDTH = 24, 1 << 16


def decode(index):
    return np.full(WIDTH, float(index))


def augment(index):
    return decode(index) + random.random()


def augment_one(index):
    return augment(index) if index == 9 else decode(index)


def draw_and_decode(index):
    random.random()
    return decode(index)


class InDict(Noisy):
    def __init__(self, load):
        super().__init__(SIZE)
        self.load, self.cache = load, {}

    def __getitem__(self, index):
        return float(self.get(index)[0]) + noise()

    def get(self, index):
        if index not in self.cache:
            self.cache[index] = self.load(index)
        return self.cache[index]


class InRecords(InDict):
    def __init__(self, load):
        super().__init__(load)
        self.cache = [{"image": None} for _ in range(5000)]

    def get(self, index):
        if self.cache[index]["image"] is None:
            self.cache[index]["image"] = self.load(index)
        return self.cache[index]["image"]


class InArray(InDict):
    def __init__(self, load):
        super().__init__(load)
        self.cache, self.is_filled = np.zeros((SIZE, WIDTH)), np.zeros(SIZE, bool)

    def get(self, index):
        if not self.is_filled[index]:
            self.cache[index], self.is_filled[index] = self.load(index), True
        return self.cache[index]


class InLruCache(InDict):
    def __init__(self, load):
        super().__init__(load)
        self.cache = functools.lru_cache(16)(load)

    def get(self, index):
        return self.cache(index)


class InCachedMethod(InDict):
    @functools.cache  # noqa: B019
    def get(self, index):
        return self.load(index)


class WithEviction(InDict):
    def __init__(self, load):
        super().__init__(load)
        self.cache, self.calls = OrderedDict(), 0

    def get(self, index):
        self.calls += 1
        sample = super().get(index)
        self.cache.move_to_end(index)
        if len(self.cache) > 5:
            self.cache.popitem(last=False)
        return sample + self.calls


def script_of(make, mode=PERSISTENT, shuffle=True):
    return Script(lambda: DataLoader(make(), 2, shuffle=shuffle, **mode))


def further(*cases):
    return [pytest.param(each, marks=pytest.mark.long) for each in cases]


every_cache = pytest.mark.parametrize(
    "kind", [InDict, InArray, *further(InRecords, InLruCache, InCachedMethod, WithEviction)]
)


@every_cache
def test_a_cache_of_decoded_samples_is_filled_again(kind):
    assert_exact(script_of(lambda: kind(decode)), [(1, 0), (1, 7), (2, 3)])


@every_cache
def test_a_cache_of_augmented_samples_is_refused_by_name(kind):
    name = "__class__" if kind is InCachedMethod else "cache"
    with pytest.raises(PositionError, match=rf"^a loader's workers keep `dataset\.{name}`.*=False\.$"):
        moved(script_of(lambda: kind(augment)), [(1, 3)])


@pytest.mark.parametrize("kind", [InArray, *further(InLruCache)])
def test_a_cache_of_augmented_samples_is_replayed_within_an_epoch(kind):
    def make():
        return DataLoader(kind(augment), 2, sampler=[index % 7 for index in range(40)], **WORKERS)

    assert_exact(Script(make), [(0, 13)])


@pytest.mark.parametrize("load", [augment_one, draw_and_decode])
def test_any_draw_that_fills_the_cache_is_refused_before_its_batch_is_used(load):
    with pytest.raises(PositionError, match=r"keep `dataset\.cache`"):
        moved(script_of(lambda: InDict(load), shuffle=False), [(1, 0)])


@pytest.mark.long
def test_a_validation_loaders_cache():
    def script(load):
        return Script(script_of(lambda: InDict(load)).set_up, lambda *_: [1, 2], lambda made, _: list(made))

    assert_exact(script(decode), [(1, 1), (2, 0)])
    with pytest.raises(PositionError, match=r"keep `dataset\.cache`"):
        moved(script(augment), [(1, 1)])


class Numbering(InDict):
    """Numbers its samples as they first come, as a vocabulary does."""

    def get(self, index):
        return self.cache.setdefault(index, decode(len(self.cache)))


class Visits(InDict):
    """The counts change no sample until the third epoch."""

    def __init__(self, zeros):
        super().__init__(decode)
        self.cache = zeros(1 << 21)

    def get(self, index):
        self.cache[index] += 1
        return [index + 100 * (self.cache[index] > 2)]


@pytest.mark.parametrize(
    "make",
    [lambda: Numbering(decode), lambda: Visits(np.zeros), lambda: Visits(torch.zeros)],
    ids=["numbering", "array", "tensor"],
)
def test_memory_of_earlier_loads_is_refused_by_name(make):
    with pytest.raises(PositionError, match=r"keep `dataset\.cache`"):
        moved(script_of(make, shuffle=False), [(1, 3)])


class LazyTable(InDict):
    def get(self, index):
        if self.load is not None:
            self.cache, self.load = np.random.rand(WIDTH), None
        return self.cache[index:]


def test_a_random_table_that_the_first_batch_makes_is_refused_by_name():
    with pytest.raises(PositionError, match=r"keep `dataset\.cache`"):
        moved(script_of(lambda: LazyTable(decode)), [(1, 5)])


class WritesOnce(Noisy):
    """Only a much later batch shows the write."""

    def __init__(self):
        super().__init__(120)
        self.table = np.zeros(1 << 21)

    def __getitem__(self, index):
        self.table[-1] += index == 41
        return super().__getitem__(index) + (index > 110) * self.table[-1]


@pytest.mark.long
def test_one_write_to_a_large_array_is_never_skipped():
    assert_exact(script_of(WritesOnce, WORKERS, shuffle=False), [(0, 17), (0, 23), (1, 45)])


class WritesLast(Visits):
    def get(self, index):
        return super().get(index) if index == SIZE - 1 else [index]


@pytest.mark.parametrize("kind", [DataLoader, *further(StatefulDataLoader)])
@pytest.mark.parametrize("is_validation", [False, True])
def test_a_write_by_the_last_batch_of_a_pass_is_noticed(kind, is_validation):
    script = Script(lambda: kind(WritesLast(np.zeros), 2, **PERSISTENT))
    if is_validation:
        script = Script(script.set_up, lambda *_: [1], lambda made, _: list(made))
    with pytest.raises(PositionError, match=r"keep `dataset\.cache`"):
        moved(script, [(1, 0)])


class NumberingSome(Numbering):
    def get(self, index):
        return super().get(index) if index < 8 else [index]


def test_memory_that_the_last_batch_does_not_touch_is_refused_by_name():
    with pytest.raises(PositionError, match=r"keep `dataset\.cache`"):
        moved(script_of(lambda: NumberingSome(decode), shuffle=False), [(1, 6)])


class Record:
    def __init__(self, values):
        self.values = values


class Stream(IterableDataset):
    def __init__(self, load, cache):
        self.load, self.cache, self.passes = load, cache, 0

    def __iter__(self):
        self.passes += 1
        self.cache = self.cache if self.cache is not None else {}
        for index in shard(12):
            self.latest = Record(noise())
            if index not in self.cache:
                self.cache[index] = Record(self.load(index))
            yield self.cache[index].values[0] + self.latest.values + self.passes


@pytest.mark.parametrize("cache", [dict, lambda: None], ids=["from the set-up", "made on first use"])
def test_an_iterable_datasets_cache_is_rebuilt_with_its_draws(cache):
    script = script_of(lambda: Stream(augment, cache()), shuffle=False)
    assert_exact(script, [(0, 3), (1, 0), (1, 4), (2, 1)])


PASSES, SEEN, JITTER = 0, [], random.Random(0)


class StreamWithGlobals(IterableDataset):
    def __iter__(self):
        global PASSES
        PASSES += 1
        for index in shard(12):
            SEEN.append(index)
            yield PASSES, len(SEEN), JITTER.random()


def test_an_iterable_datasets_globals_go_on_from_one_epoch_to_the_next():
    assert_exact(script_of(StreamWithGlobals, shuffle=False), [(1, 0), (2, 3)])


class StreamWithVisits(Stream):
    def __iter__(self):
        yield from super().__iter__()
        for record in self.cache.values():
            record.values[1] += 1


def test_what_each_pass_of_an_iterable_dataset_changes_is_refused_by_name():
    with pytest.raises(PositionError, match=r"keep `dataset\.cache`"):
        moved(script_of(lambda: StreamWithVisits(decode, {}), shuffle=False), [(2, 0)])


def test_a_large_array_that_is_only_read_costs_a_few_batches():
    def make():
        dataset = Noisy(600)
        dataset.table = np.zeros(1 << 20)
        torch.manual_seed(0)
        return DataLoader(dataset, 2, **WORKERS)

    cursor = open_cursor(make())
    batch, mark = [(next(cursor), cursor.mark()) for _ in range(200)][-1]
    cursor.close()
    LOADS.value = 0
    assert torch.equal(next(resume_cursor(make(), pickle.loads(pickle.dumps(mark)))), batch)
    assert LOADS.value < 50


class Slotted:
    __slots__ = ("count",)


def counting():
    count = itertools.count()
    return lambda: next(count)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (Slotted, lambda thing: setattr(thing, "count", 1)),
        (counting, lambda function: function()),
        (lambda: [bytearray(2)], lambda held: held[0].append(1)),
        (lambda: np.zeros((4, 4))[:, 1], lambda view: view.fill(1)),
        (lambda: torch.zeros(4), lambda tensor: tensor.numpy().fill(1)),
        (lambda: type("Counts", (), {"calls": 0}), lambda kind: setattr(kind, "calls", 1)),
    ],
    ids=["slot", "closure", "nested", "view", "past torch", "class"],
)
def test_the_hash_changes_with_the_contents_alone(make, change):
    thing = make()
    before = ContentHasher().hash(thing)
    assert ContentHasher().hash(thing) == before
    change(thing)
    assert ContentHasher().hash(thing) != before


def test_files_and_shared_memory_are_not_read(tmp_path):
    mapped = np.memmap(tmp_path / "samples", mode="w+", shape=(8,))
    held = [mapped, torch.from_numpy(mapped), torch.zeros(8).share_memory_()]
    before = ContentHasher().hash(held)
    mapped[0] = held[2][0] = 1
    assert ContentHasher().hash(held) == before


def test_a_tensor_that_a_batch_has_moved_to_shared_memory_is_still_read():
    hasher, tensor = ContentHasher(), torch.ones(8)
    before = hasher.hash(tensor)
    assert hasher.hash(tensor.share_memory_()) == before
    assert hasher.hash(tensor.add_(1)) != before


def test_what_cannot_be_read_counts_as_changed():
    chain = functools.reduce(lambda inner, _: Record(inner), range(20_000), None)
    assert ContentHasher().hash(chain) != ContentHasher().hash(chain)
