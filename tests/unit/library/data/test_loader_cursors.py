"""Map-style loaders: a moved run equals a plain loop, and gets there without loading earlier samples."""

import dataclasses
import importlib
import multiprocessing
import os
import pickle
import random
from collections import deque
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from torchpass_hpc.data import (
    PositionError,
    creation_sites,
    inactive_loaders,
    open_cursor,
    resume_cursor,
    rng_log,
)
from unit.library.data.test_kit import (
    INLINE,
    LOADS,
    PERSISTENT,
    QUIET,
    WORKERS,
    Noisy,
    OwnGenerators,
    Resumable,
    Script,
    assert_exact,
    every_mode,
    moved,
    noise,
    seeded,
)

pytestmark = QUIET

MODULE_GENERATOR = random.Random()
CALLS, TALLY, SHARD, ROWS = 0, {}, None, None


class LazyBatches:
    """Draws from the global generators for each batch, counts its own epochs and shuffles in place."""

    def __init__(self):
        self.epoch, self.order, self.generator = 0, list(range(14)), np.random.default_rng(1)

    def __iter__(self):
        self.epoch += 1
        self.generator.shuffle(self.order)
        for first in self.order[:9]:
            yield [first, (int(noise() * 100) + self.epoch) % 14]


class SeededOnFirstUse(Noisy):
    def __init__(self):
        super().__init__()
        self.generator, self.epoch = None, 0

    def __getitem__(self, index):
        info = get_worker_info()
        self.generator = self.generator or np.random.default_rng(info.seed if info else 0)
        return index + self.generator.random() + self.epoch + (info.seed % 97 if info else 0)


class OneShardCached(Noisy):
    def __init__(self):
        super().__init__()
        self.shard, self.rows = -1, None

    def __getitem__(self, index):
        if self.shard != index // 7:
            self.shard, self.rows = index // 7, [index // 7 * 7 + row for row in range(7)]
        return self.rows[index % 7]


class Mixing(Noisy):
    """Each sample depends on the one that its worker loaded a while ago."""

    def __init__(self, padding):
        super().__init__(30)
        self.earlier, self.padding, self.mean, self.last = [], padding, torch.zeros(()), "0"

    def __getitem__(self, index):
        self.earlier.append((index + noise(), self.padding))
        self.mean.lerp_(torch.tensor(float(index)), 0.1)
        last, self.last = self.last, str(index)
        return self.earlier[len(self.earlier) // 2][0] + self.mean.item() + int(last)


class OnAGlobal(Noisy):
    def __getitem__(self, index):
        return index + MODULE_GENERATOR.random()


def rebind_module_generator(worker):
    global MODULE_GENERATOR
    MODULE_GENERATOR = random.Random(torch.initial_seed())


def module_noise():
    return MODULE_GENERATOR.random()


class OpensAFile(Noisy):
    file, calls = None, 0

    def __getitem__(self, index):
        self.file = self.file or open(os.devnull)  # noqa: SIM115
        self.calls += 1
        return index + self.calls / 100


class ThroughHelpers(Noisy):
    def __getitem__(self, index):
        return index + module_noise() + count_call()


class GlobalShard(Noisy):
    def __getitem__(self, index):
        global SHARD, ROWS
        if (shard := index // 7) != SHARD:
            SHARD, ROWS = shard, np.arange(7) + 7 * shard
        return ROWS[index % 7]


def count_call():
    global CALLS
    CALLS += 1
    TALLY["calls"] = TALLY.get("calls", 0) + 100
    return CALLS + TALLY["calls"]


def with_new_globals(dataset, **mode):
    globals().update(CALLS=0, TALLY={}, SHARD=None, ROWS=None)
    MODULE_GENERATOR.seed(1)
    return DataLoader(dataset, 2, **mode)


def seed_worker(worker):
    np.random.seed(worker)
    get_worker_info().dataset.transform = partial(random.Random(torch.initial_seed()).uniform, 0, 1)


def noisy_collate(samples):
    return [sample + noise() for sample in samples]


def nested():
    parts = [Subset(Noisy(transform=OwnGenerators()), range(6)), Noisy(7, OwnGenerators())]
    return ConcatDataset(parts)


@every_mode
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_shuffle_with_augmentation(kind, mode):
    assert_exact(Script(lambda: kind(Noisy(), 2, shuffle=True, **mode)))


LOADERS = {
    "own generator": lambda **mode: DataLoader(Noisy(), 2, shuffle=True, generator=seeded(), **mode),
    "distributed": lambda **mode: DataLoader(
        Noisy(), 2, sampler=DistributedSampler(range(14), 1, 0), pin_memory=True, **mode
    ),
    "weighted": lambda **mode: DataLoader(
        Noisy(), 2, sampler=WeightedRandomSampler(range(1, 15), 13), drop_last=True, **mode
    ),
    "unbatched": lambda **mode: DataLoader(
        Noisy(), None, sampler=RandomSampler(range(14), replacement=True, num_samples=35), **mode
    ),
    "lazy batch sampler": lambda **mode: DataLoader(Noisy(), batch_sampler=LazyBatches(), **mode),
    "nested generators": lambda **mode: DataLoader(nested(), 2, shuffle=True, **mode),
    "init and collate": lambda **mode: DataLoader(
        Noisy(), 2, worker_init_fn=seed_worker, collate_fn=noisy_collate, **mode
    ),
    "cache": lambda **mode: DataLoader(OneShardCached(), 2, **mode),
}


@pytest.mark.parametrize("mode", [INLINE, PERSISTENT], ids=["inline", "persistent"])
@pytest.mark.parametrize("name", LOADERS)
def test_samplers_and_datasets(name, mode):
    assert_exact(Script(partial(LOADERS[name], **mode)), [(0, 3), (1, 2), (1, 5)], [(2, 0)])


@pytest.mark.parametrize(
    ("padding", "mode"),
    [(None, WORKERS), (None, PERSISTENT), (object(), WORKERS)],
    ids=["carried", "carried across epochs", "replayed"],
)
def test_a_buffer_of_samples_in_each_worker(padding, mode):
    assert_exact(Script(lambda: DataLoader(Mixing(padding), 2, **mode)), [(0, 2), (0, 9), (1, 7), (2, 0)])


class Remembering(Noisy):
    def __init__(self, memory, remember):
        super().__init__(30)
        self.memory, self.remember = memory, remember

    def __getitem__(self, index):
        return index + noise() + self.remember(self.memory, index)


def append(memory, index):
    memory.append(object())
    return 0


def count_visit(memory, index):
    memory[index] += 1
    return 0


def load_once(memory, index):
    if memory.get(index) is None if isinstance(memory, dict) else memory[index] is None:
        memory[index] = torch.full((1 << 16,), float(index))
    return memory[index][0].item()


def add_up(memory, index):
    memory[-1] += index
    return float(memory[-1]) * (index == 29)


@pytest.mark.parametrize(
    ("memory", "remember"),
    [([], append), (deque(maxlen=8), append), (dict.fromkeys(range(5000), 0), count_visit)],
    ids=["list", "window", "counts"],
)
def test_a_buffer_that_persistent_workers_would_lose_is_refused_by_name(memory, remember):
    script = Script(lambda: DataLoader(Remembering(memory, remember), 2, **PERSISTENT))
    # The check of caches runs beside the worker, and may find the counts before the epoch's end does.
    with pytest.raises(PositionError, match=r"workers keep `dataset\.memory`.*persistent_workers=False"):
        moved(script, [(1, 0)])


@pytest.mark.parametrize("memory", [{}, [None] * 30], ids=["dict", "list"])
def test_a_large_cache_is_filled_again(memory):
    assert_exact(
        Script(lambda: DataLoader(Remembering(memory, load_once), 2, **PERSISTENT)), [(1, 3), (2, 0)]
    )


@pytest.mark.parametrize("make", [np.zeros, torch.zeros], ids=["array", "tensor"])
def test_a_large_array_that_a_worker_writes_to_is_replayed(make):
    assert_exact(Script(lambda: DataLoader(Remembering(make(1 << 17), add_up), 2, **WORKERS)), [(0, 9)])


def test_a_generator_that_the_transform_names_as_a_global():
    def set_up():
        MODULE_GENERATOR.seed(1)
        return DataLoader(Noisy(transform=module_noise), 2)

    assert_exact(Script(set_up))


@every_mode
def test_globals_that_a_dataset_changes_through_helpers(mode):
    assert_exact(Script(lambda: with_new_globals(ThroughHelpers(), **mode)), [(0, 4), (1, 0), (1, 3), (1, 3)])


def test_the_key_of_a_global_cache_is_not_set_without_the_cache():
    assert_exact(Script(lambda: with_new_globals(GlobalShard())), [(0, 3), (0, 5)])


def test_a_counter_beside_a_file_that_a_persistent_worker_has_opened():
    assert_exact(Script(lambda: DataLoader(OpensAFile(), 2, **PERSISTENT)), [(1, 0), (1, 4), (2, 3)])


def test_a_global_generator_that_each_worker_replaces():
    make = partial(DataLoader, OnAGlobal(), 2, worker_init_fn=rebind_module_generator, **WORKERS)
    assert_exact(Script(make), [(1, 3)])


@every_mode
def test_a_generator_made_on_first_use_and_an_epoch_that_persistent_workers_never_see(mode):
    def head(loader, epoch):
        loader.dataset.epoch = epoch
        return loader

    assert_exact(Script(lambda: DataLoader(SeededOnFirstUse(), 2, **mode), head), [(1, 3), (2, 1)])


def test_spawned_workers():
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}
    assert_exact(Script(lambda: DataLoader(Noisy(), 2, shuffle=True, **options)), [(1, 3)])


@every_mode
def test_epochs_left_by_break(mode):
    script = Script(lambda: DataLoader(Noisy(40), 2, shuffle=True, **mode), leave_after=3)
    assert_exact(script, [(1, 0), (1, 3), (2, 2)])


def test_a_loader_built_each_epoch_around_a_lasting_sampler():
    script = Script(LazyBatches, lambda batches, epoch: DataLoader(Noisy(), batch_sampler=batches))
    assert_exact(script)


def test_loaders_of_earlier_epochs_that_are_still_alive():
    def head(earlier, epoch):
        earlier.append(DataLoader(Noisy(), 2, shuffle=True, generator=seeded()))
        return earlier[-1]

    assert_exact(Script(list, head))


@pytest.mark.parametrize("is_held", [False, True])
def test_an_earlier_epochs_loader_that_was_read_twice_counts_only_if_the_search_finds_it(is_held):
    def make():
        return DataLoader(Noisy(), 2, shuffle=True, generator=seeded())

    earlier, current = [make() for _ in range(2)]
    members = [
        creation_sites.member_for(each, creation_sites.CreationSite(), {}) for each in (earlier, current)
    ]
    for _ in range(2):
        creation_sites.note_use(earlier)
        creation_sites.tick()
    at_rest, other = (inactive_loaders._capture_loader(member, current) for member in members)
    being_read = dataclasses.replace(other, inactive=None)
    creation_sites.note_found(current, being_read.key)
    if is_held:
        creation_sites.note_found(earlier, at_rest.key)

    assert at_rest.kept
    expected = (at_rest, being_read) if is_held else (being_read,)
    assert inactive_loaders._without_earlier_epochs((at_rest, being_read), 1) == expected


def test_persistent_workers_that_the_set_up_peeked_into():
    def set_up():
        loader = DataLoader(Noisy(), 2, shuffle=True, **PERSISTENT)
        next(iter(loader))
        return loader

    assert_exact(Script(set_up), [(0, 1), (0, 4), (1, 2)])


@every_mode
def test_a_registered_stateful_loader_and_sampler(mode):
    def set_up():
        return StatefulDataLoader(Noisy(), 2, sampler=StatefulDistributedSampler(range(14), 1, 0), **mode)

    script = Script(set_up, registered=lambda loader: [loader, loader.sampler])
    assert_exact(script, [(0, 0), (0, 3), (0, 3), (1, 6)])


@every_mode
@pytest.mark.parametrize("dataset", [partial(Noisy, 20), partial(Resumable, 20)], ids=["map", "iterable"])
@pytest.mark.parametrize("batches", [3, 99], ids=["mid-epoch", "finished"])
def test_a_stateful_loader_that_began_from_a_checkpoint(dataset, batches, mode):
    earlier = StatefulDataLoader(dataset(), 2, **mode)
    list(zip(range(batches), earlier, strict=False))
    checkpoint = pickle.dumps(earlier.state_dict())

    def set_up():
        loader = StatefulDataLoader(dataset(), 2, **mode)
        loader.load_state_dict(pickle.loads(checkpoint))
        return loader

    nothing_left = batches == 99 and dataset.func is Resumable and not mode
    assert_exact(Script(set_up), [(1, 2)] if nothing_left else [(0, 0), (0, 3), (1, 2)])


@every_mode
def test_a_stateful_loader_asked_for_its_state_before_the_loop(mode):
    def set_up():
        loader = StatefulDataLoader(Noisy(), 2, shuffle=True, **mode)
        loader.state_dict()
        noise()
        return loader

    assert_exact(Script(set_up), [(0, 3), (1, 2)])


@pytest.mark.parametrize("mode", [INLINE, WORKERS], ids=["inline", "workers"])
@pytest.mark.parametrize("batch_size", [2, None])
def test_a_checkpoint_taken_after_a_move_is_right(batch_size, mode):
    make = partial(StatefulDataLoader, range(40), batch_size, **mode)
    loader = make()
    cursor = open_cursor(make())
    for _ in range(8):
        next(cursor)
    next(resumed := resume_cursor(loader, cursor.mark()))
    later = make()
    later.load_state_dict(loader.state_dict())
    assert str(next(iter(later))) == str(next(resumed)) == str(next(cursor))


@every_mode
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("dataset", [Noisy, Resumable])
def test_no_earlier_sample_is_loaded_and_marks_stay_small(dataset, kind, mode):
    make = lambda: kind(dataset(600), 2, **mode)  # noqa: E731
    cursor = open_cursor(make())
    batches = [next(cursor) for _ in range(60)]
    mark = pickle.dumps(cursor.mark())
    cursor.close()
    del cursor
    LOADS.value = 0
    assert torch.equal(next(resume_cursor(make(), pickle.loads(mark))), batches[-1])
    # Each worker loads two batches ahead, and one to check a state_dict.
    assert LOADS.value <= 2 * (1 + (2 + (dataset is Resumable)) * mode.get("num_workers", 0))
    assert len(mark) < 100_000


def test_unordered_batches_train_but_do_not_move():
    cursor = open_cursor(DataLoader(range(6), in_order=False, **WORKERS))
    assert sorted(next(cursor).item() for _ in range(6)) == list(range(6))
    with pytest.raises(PositionError, match="in_order"):
        cursor.mark()


def test_an_overlong_record_of_shared_draws_stops_moves_only(monkeypatch):
    monkeypatch.setattr(rng_log, "LIMIT", 30_000)
    cursor = open_cursor(DataLoader(Noisy(), batch_sampler=LazyBatches()))
    for _ in range(9):
        next(cursor)
    with pytest.raises(PositionError, match="a generator of its own"):
        cursor.mark()


def test_a_dataset_that_shrank_is_refused():
    cursor = open_cursor(DataLoader(range(9)))
    for _ in range(7):
        next(cursor)
    with pytest.raises(PositionError, match="ended early"):
        resume_cursor(DataLoader(range(3)), cursor.mark())


def test_closing_ends_the_workers_as_break_does():
    before = set(multiprocessing.active_children())
    cursor = open_cursor(DataLoader(Noisy(), **WORKERS))
    next(cursor)
    assert len(set(multiprocessing.active_children()) - before) == 2
    cursor.close()
    assert not set(multiprocessing.active_children()) - before


class ImportsLate(Noisy):
    def __getitem__(self, index):
        return super().__getitem__(index) + importlib.import_module("draws_as_it_is_imported").ID * 0


@pytest.mark.parametrize("mode", [WORKERS, PERSISTENT], ids=["workers", "persistent"])
def test_a_module_that_draws_as_a_worker_imports_it_draws_only_once(mode, tmp_path, monkeypatch):
    (tmp_path / "draws_as_it_is_imported.py").write_text("import random\nID = random.random()")
    monkeypatch.syspath_prepend(tmp_path)
    assert_exact(Script(lambda: DataLoader(ImportsLate(), 2, **mode)), [(0, 3), (1, 3)])
