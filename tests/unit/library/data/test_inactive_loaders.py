"""Loaders other than the step loop's: validation goes on as it would have, and so does training after it."""

import inspect
import itertools
import pickle
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from torchpass_hpc.data import PositionError, capture_loaders, restore_loaders, track_loaders
from unit.library.data.test_kit import (
    PERSISTENT,
    QUIET,
    Noisy,
    OwnGenerators,
    Script,
    Shuffled,
    assert_exact,
    in_new_process,
    moved,
    seeded,
)

pytestmark = QUIET

TWICE_BETWEEN_USES = [(1, 1), (1, 2), (2, 0)]


def steps(made, epoch):
    return [1, 2, 3]


def read(loader, epoch):
    return list(loader)


LOADERS = {
    "own generator": lambda: DataLoader(Noisy(6, OwnGenerators()), 2, shuffle=True, generator=seeded()),
    "persistent": lambda: DataLoader(Noisy(6), 2, shuffle=True, **PERSISTENT),
    "persistent iterable": lambda: DataLoader(Shuffled(), 2, **PERSISTENT),
    "inline iterable": lambda: DataLoader(Shuffled(), 2),
    "stateful": lambda: StatefulDataLoader(Noisy(6), 2, shuffle=True, **PERSISTENT),
}


@pytest.mark.parametrize("name", LOADERS)
def test_validation_loaders(name):
    assert_exact(Script(LOADERS[name], steps, read), [(0, 1), *TWICE_BETWEEN_USES])


@pytest.mark.parametrize("mode", [{}, PERSISTENT], ids=["inline", "persistent"])
def test_a_registered_stateful_validation_loader(mode):
    script = Script(lambda: StatefulDataLoader(Noisy(6), 2, True, **mode), steps, read, lambda made: [made])
    assert_exact(script, TWICE_BETWEEN_USES)


def test_validation_cut_short_on_persistent_workers():
    def some(loader, epoch):
        return list(itertools.islice(loader, 2))

    assert_exact(Script(lambda: DataLoader(Noisy(30), 2, **PERSISTENT), steps, some), TWICE_BETWEEN_USES)
    with pytest.raises(PositionError, match="left in the middle"):
        moved(Script(LOADERS["persistent iterable"], steps, some), [(1, 1)])


def test_a_generator_shared_with_the_training_loader():
    def set_up():
        generator = seeded()
        return [DataLoader(Noisy(), 2, shuffle=True, generator=generator) for _ in range(2)]

    assert_exact(Script(set_up, lambda made, epoch: made[0], lambda made, epoch: list(made[1])))


@pytest.mark.parametrize("lasting", [True, False], ids=["lasting generator", "new generator"])
def test_a_loader_made_for_each_validation(lasting):
    def validate(generator, epoch):
        return list(DataLoader(Noisy(6), 2, shuffle=True, generator=generator if lasting else seeded()))

    assert_exact(Script(seeded, steps, validate), TWICE_BETWEEN_USES, [(2, 1)])


def test_a_loader_made_on_first_use_and_one_made_anew_are_told_apart():
    def validate(keep, made, epoch):
        if not (keep and made.loader):
            made.loader = DataLoader(Noisy(6), 2, shuffle=True, generator=seeded(), **PERSISTENT)
        return list(made.loader)

    for keep in (True, False):
        script = Script(lambda: SimpleNamespace(loader=None), steps, lambda *args, k=keep: validate(k, *args))
        assert_exact(script, [(2, 0), (2, 1)])
        with pytest.raises(PositionError, match="before the training loop"):
            moved(script, [(1, 1)])


def test_an_iterator_that_the_set_up_peeked_into_and_kept():
    def set_up():
        loader = LOADERS["own generator"]()
        next(peeked := iter(loader))
        return loader, peeked

    assert_exact(Script(set_up, steps, lambda made, epoch: list(made[0])), TWICE_BETWEEN_USES)


def test_an_iterator_read_beside_the_step_loop_is_refused_unless_the_script_positions_it():
    def run(saved, current):
        batches = iter(DataLoader(range(9)))
        if saved is not None:
            restore_loaders(saved, current)
            return next(batches).item()
        next(batches)
        return capture_loaders(current)

    track_loaders()
    with pytest.raises(PositionError, match="beside its step loop"):
        in_new_process(run, in_new_process(run, None, range(5)), range(5))
    assert in_new_process(run, in_new_process(run, None, None), None) == 0


def test_tracked_loaders_look_stock():
    track_loaders()
    loader = DataLoader(range(4), 2, num_workers=1)
    before = dict(vars(loader))
    batches = iter(loader)
    assert (len(batches), [batch.tolist() for batch in batches]) == (2, [[0, 1], [2, 3]])
    assert vars(loader) == before
    assert b"torchpass" not in pickle.dumps(loader)
    assert len(list(pickle.loads(pickle.dumps(loader)))) == 2
    assert list(inspect.signature(DataLoader.__init__).parameters)[:3] == ["self", "dataset", "batch_size"]
