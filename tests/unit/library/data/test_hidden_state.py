"""State in a loader's workers that is not the script's own, or that shows only as they go on."""

import mmap
import os
import random
import struct
import sys
import time
import tracemalloc
import types
from collections import deque

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset

from torchpass_hpc.catalog import kinds, trust
from torchpass_hpc.data import PositionError, open_cursor
from torchpass_hpc.data.content_hash import ContentHasher
from torchpass_hpc.data.forked_check import ForkedCheck
from torchpass_hpc.data.left_out import LeftOut
from torchpass_hpc.data.worker_memory import WorkerMemory
from unit.library.data.test_kit import (
    LOADS,
    PERSISTENT,
    QUIET,
    WORKERS,
    Noisy,
    OwnGenerators,
    Resumable,
    Script,
    assert_exact,
    in_new_process,
    moved,
    shard,
)
from unit.library.data.test_worker_memory import (
    InArray,
    InDict,
    Numbering,
    Stream,
    StreamWithVisits,
    Visits,
    augment,
    decode,
    further,
)

pytestmark = QUIET

LIBRARY = """
import numpy as np

GENERATOR, CALLS = np.random.default_rng(1), 0

def jitter():
    global CALLS
    CALLS += 1
    return GENERATOR.random() + CALLS

class Jitter:
    def __call__(self):
        return jitter()

class Rarely:
    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)
    def __call__(self):
        return float(self.generator.random() < 0.2)
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Gives a function that imports it anew."""

    def load():
        module = types.ModuleType("library")
        module.__file__ = str(tmp_path / "site-packages/library.py")
        monkeypatch.setitem(sys.modules, "library", module)
        exec(LIBRARY, vars(module))
        return module

    (tmp_path / "site-packages/library-1.0.dist-info").mkdir(parents=True)
    return load


@pytest.fixture
def native(monkeypatch):
    """`struct.Struct` stands in for a third party's class. It keeps its format where nothing can read it."""
    is_watched, is_local = trust.is_watched, kinds.is_process_local
    monkeypatch.setattr(trust, "is_watched", lambda module: module == "_struct" or is_watched(module))
    monkeypatch.setattr(kinds, "is_process_local", lambda kind: kind is not struct.Struct and is_local(kind))


def test_a_librarys_globals_are_carried_across_epochs(library):
    script = Script(lambda: DataLoader(Noisy(transform=library().Jitter()), 2, **PERSISTENT))
    assert_exact(script, [(1, 3)])


def test_a_transform_whose_class_has_no_module_is_followed():
    kind = type("Nameless", (OwnGenerators,), {"__module__": None})
    assert_exact(Script(lambda: DataLoader(Noisy(transform=kind()), 2)), [(1, 3)])


class OneOf:
    """So many that the walk takes them for samples."""

    def __init__(self, library):
        self.transforms = [library.Rarely(seed) for seed in range(100)]

    def __call__(self):
        return self.transforms[0]()


def test_a_generator_deep_in_a_librarys_objects_is_replayed(library):
    assert_exact(Script(lambda: DataLoader(Noisy(40, OneOf(library())), 1, **WORKERS)), [(0, 9)])


class CountsInNative(Noisy):
    """The count shows in no sample before the last few."""

    def __init__(self, shows_from):
        super().__init__(24)
        self.counter, self.shows_from = struct.Struct(""), shows_from

    def __getitem__(self, index):
        self.counter.__init__(f"{self.counter.size + 1}x")
        return index + self.counter.size * (index >= self.shows_from)


def test_a_native_object_that_cannot_be_read_is_replayed(native):
    assert_exact(Script(lambda: DataLoader(CountsInNative(20), 2, **WORKERS)), [(0, 6)])


class OpensEachTime(Noisy):
    def __getitem__(self, index):
        self.counter = struct.Struct("")
        return index


def test_a_native_object_that_a_loader_with_no_workers_keeps_is_refused(native, monkeypatch):
    def mark(dataset):
        cursor = open_cursor(DataLoader(dataset, 2))
        for _ in range(4):
            next(cursor)
        return cursor.mark()

    with pytest.raises(PositionError, match=r"`dataset.datasets.0.counter`.*TORCHPASS_LEAVE=counter"):
        mark(ConcatDataset([CountsInNative(20)]))
    assert mark(OpensEachTime()).loader.index == 3
    monkeypatch.setenv("TORCHPASS_LEAVE", "counter")
    assert mark(CountsInNative(20)).loader.index == 3


@pytest.mark.long
def test_a_native_handle_that_changes_no_sample_is_left_to_each_worker(native):
    assert_exact(Script(lambda: DataLoader(CountsInNative(99), 2, **PERSISTENT)), [(1, 6)])


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda library: deque([library.Rarely(1)]), lambda held: held[0]()),
        (lambda _: deque([random.Random(1)]), lambda held: held[0].random()),
        (lambda _: np.random.PCG64(1), lambda bits: bits.random_raw()),
        (lambda _: iter([1, 2]), next),
        (lambda _: (each for each in range(3)), next),
        (lambda _: torch.nn.BatchNorm1d(2), lambda layer: layer(torch.rand(3, 2))),
        (lambda _: Image.new("L", (2, 2)), lambda image: image.putpixel((0, 0), 1)),
    ],
    ids=["library", "generator", "bits", "iterator", "frame", "layer", "image"],
)
def test_the_hash_looks_into_libraries_objects(library, make, change):
    thing, hasher = make(library()), ContentHasher()
    before = hasher.hash(thing)
    assert hasher.hash(thing) == before
    change(thing)
    assert hasher.hash(thing) != before
    assert not hasher.has_met_native


class ForgetsItsCount(Resumable):
    """The count changes no sample until the end of the pass."""

    def __init__(self, count):
        super().__init__(60)
        self.count, self.loaded_at = count, 0.0

    def note_time(self):
        self.loaded_at = time.monotonic()

    def __iter__(self):
        for sample in super().__iter__():
            self.count += 1
            self.note_time()
            yield sample + self.count * (self.done > 50)


@pytest.mark.parametrize("count", [0, 0.5])
def test_an_attribute_that_a_state_dict_leaves_out_is_carried_without_a_replay(count):
    script = Script(lambda: DataLoader(ForgetsItsCount(count), 2, **WORKERS))
    assert_exact(script, [(0, 15), (0, 18)])
    loads = []
    for places in ([], [(0, 15)]):
        LOADS.value = 0
        moved(script, places)
        loads.append(LOADS.value)
    assert loads[1] - loads[0] < 30


def test_a_short_list_of_large_shards_is_not_copied_for_each_batch():
    dataset = Resumable()
    dataset.shards = [np.zeros(1 << 20) for _ in range(3)]
    left_out = LeftOut({"dataset": dataset})
    tracemalloc.start()
    try:
        left_out.capture()
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


class ForgetsItsBuffer(Resumable):
    def __iter__(self):
        buffer = []
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) == 3:
                yield buffer.pop(random.randrange(3))


@pytest.mark.parametrize("mode", [WORKERS, *further(PERSISTENT)])
def test_a_buffer_that_a_state_dict_leaves_out_is_replayed(mode):
    assert_exact(Script(lambda: DataLoader(ForgetsItsBuffer(30), 2, **mode)), [(1, 6)])


def refusals(make, epochs=3):
    """What a snapshot at the start of each epoch is refused for, in a job with no move."""

    def train():
        loader, found = DataLoader(make(), 2, **PERSISTENT), []
        for _ in range(epochs):
            cursor = open_cursor(loader)
            next(cursor)
            try:
                found.append(cursor.mark() and "")
            except PositionError as error:
                found.append(str(error))
            deque(iter(cursor.__next__, None), 0)
            cursor.close()
        return found

    return in_new_process(train)


class StreamWithNative(IterableDataset):
    def __init__(self):
        self.sampler = struct.Struct("")

    def __iter__(self):
        return iter(shard(12))


@pytest.mark.parametrize(
    ("make", "name", "epoch"),
    [
        (lambda: InDict(augment), "cache", 1),
        (lambda: Numbering(decode), "cache", 1),
        (lambda: Visits(np.zeros), "cache", 1),
        (lambda: CountsInNative(0), "counter", 1),
        (lambda: StreamWithVisits(decode, {}), "cache", 2),
        (StreamWithNative, "sampler", 1),
    ],
    ids=["augmented", "vocabulary", "visits", "native", "stream", "native in a stream"],
)
def test_what_a_new_worker_would_lack_is_refused_before_any_move(native, make, name, epoch):
    found = refusals(make, epoch + 1)
    assert not any(found[:epoch])
    assert f"keep `dataset.{name}`" in found[epoch]


@pytest.mark.parametrize(
    "make", [lambda: InArray(decode), lambda: Stream(augment, {})], ids=["map", "stream"]
)
def test_a_true_cache_is_not(make):
    assert refusals(make) == ["", "", ""]


def test_a_forked_check_changes_no_shared_memory_and_no_place_in_a_file(tmp_path):
    (path := tmp_path / "samples").write_text("abcd")
    with path.open("rb", buffering=0) as file, mmap.mmap(-1, 8) as shared:
        file.read(1)

        def check(subject):
            shared[0] = subject
            return file.read(2).decode()

        copy = ForkedCheck(check)
        copy.begin(1)
        assert (copy.result(), shared[0], file.read()) == ("bc", 0, b"bcd")


@pytest.mark.parametrize("act", [lambda path: path.write_text("x"), lambda path: os.mkdir(path)])
def test_a_forked_check_ends_before_it_changes_a_file(tmp_path, act):
    copy = ForkedCheck(lambda path: str(act(path)))
    copy.begin(tmp_path / "new")
    assert copy.result() is None
    assert not list(tmp_path.iterdir())


def test_a_check_does_not_repeat_work_that_has_written(tmp_path):
    copy = ForkedCheck(str)
    (tmp_path / "log").write_text("loaded")
    copy.begin(1)
    assert copy.result() is None


def test_a_cache_is_hashed_as_archives_before_version_7_have_it():
    dataset = Stream(decode, {0: Image.new("L", (2, 2)), 1: deque([random.Random(1)]), 2: iter([1])})
    stored = ContentHasher().hash({0: object(), 1: deque([object()]), 2: object()})
    memory = WorkerMemory({"dataset": dataset})
    assert (
        memory.hashes_before_version_7()["dataset", "cache"] == stored != memory.hashes()["dataset", "cache"]
    )
