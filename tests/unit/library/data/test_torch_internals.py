"""Pins the private loader names in data/torch_internals.py. A failure here means that torch has changed."""

import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from torchpass_hpc.data import creation_sites, torch_internals, track_loaders
from unit.library.data.test_kit import QUIET

pytestmark = QUIET
both_kinds = pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
ARRIVALS = []


class Three(IterableDataset):
    def __iter__(self):
        return iter(range(3))


def worker_seed(samples):
    return get_worker_info().seed


def stock_iterator(loader):
    track_loaders()
    return iter(loader).stock


@both_kinds
def test_persistent_workers_are_cached_and_count_their_passes(kind):
    loader = kind(range(4), num_workers=1, persistent_workers=True)
    first = stock_iterator(loader)
    assert (torch_internals.cached_iterator(loader), torch_internals.pass_number(first)) == (first, 1)
    assert (stock_iterator(loader), torch_internals.pass_number(first)) == (first, 2)
    torch_internals.cache_iterator(loader, None)
    assert stock_iterator(loader) is not first
    assert torch_internals.is_stateful_loader(loader) == (kind is StatefulDataLoader)


@both_kinds
def test_prefetch_can_be_put_off_and_the_seed_chosen(kind):
    with torch_internals.no_prefetch(seed=40):
        iterator = stock_iterator(kind(range(9), num_workers=2, collate_fn=worker_seed))
    assert next(torch_internals.wrap_indices(iterator, iter)) == [0]
    torch_internals.prefetch(iterator)
    assert (torch_internals.base_seed(iterator), torch_internals.first_worker(iterator)) == (40, 0)
    assert not torch_internals.has_fast_forwarded(iterator)
    assert list(iterator) == [40, 41] * 4


@both_kinds
def test_receiving_prefetched_batches_loses_none(kind):
    iterator = stock_iterator(kind(range(9), None, num_workers=2))
    torch_internals.receive_prefetched(iterator)
    assert iterator._tasks_outstanding == 0
    assert list(iterator) == list(range(9))


@both_kinds
def test_a_fetcher_holds_the_dataset_iterator(kind):
    iterator = stock_iterator(kind(Three(), 2, collate_fn=list))
    fetcher = torch_internals.fetcher_of(iterator)
    assert (next(torch_internals.dataset_iterator(fetcher)), torch_internals.collate_of(fetcher)) == (0, list)
    renewed = torch_internals.renew_fetcher(iterator)
    assert [(batch, torch_internals.has_ended(renewed)) for batch in iterator] == [
        ([0, 1], False),
        ([2], True),
    ]


def test_a_stateful_loader_begins_early_and_keeps_a_loaded_state_pending():
    loader = StatefulDataLoader(range(9), num_workers=2)
    loader.state_dict()
    assert torch_internals.has_early_iterator(loader)
    next(iter(loader))
    loader.load_state_dict(state := loader.state_dict())
    assert (torch_internals.pending_state(loader), torch_internals.has_early_iterator(loader)) == (
        state,
        False,
    )
    assert torch_internals.first_worker(stock_iterator(loader)) == 1
    loader.load_state_dict(state)
    torch_internals.set_pending_state(loader, None)
    assert next(iter(loader)).item() == 0


def test_skipped_batches_count_in_a_stateful_loaders_own_state():
    loader = StatefulDataLoader(range(9))
    torch_internals.count_as_yielded(stock_iterator(loader), 5)
    assert [loader.state_dict()[key] for key in ("_num_yielded", "_sampler_iter_yielded")] == [5, 5]


class Enclosure:
    def __reduce__(self):
        return note_arrival, ()


def note_arrival():
    ARRIVALS.append("enclosure")


@both_kinds
def test_a_worker_can_replace_its_fetcher_and_add_to_its_end_notice(kind):
    def init(worker):
        torch_internals.intercept_fetchers(get_worker_info().dataset, lambda make: make([7, 8]))
        torch_internals.send_with_end_notice(Enclosure)

    ARRIVALS.clear()
    assert list(kind(Three(), None, num_workers=1, worker_init_fn=init)) == [7, 8]
    assert ARRIVALS == ["enclosure"]


def test_a_generator_can_be_followed_without_keeping_it_alive():
    generator = torch.Generator()
    references = [creation_sites.reference_to(generator), creation_sites.reference_to(generator)]
    assert all(each() is generator for each in references)
    generator = None
    assert [each() for each in references] == [None, None]


def test_neither_numpy_nor_torchdata_is_needed():
    script = """if True:
        import sys
        sys.modules["numpy"] = sys.modules["torchdata"] = None
        from torch.utils.data import DataLoader
        from torchpass_hpc.data import open_cursor, resume_cursor
        make = lambda: DataLoader(range(20), 2, shuffle=True, num_workers=1)
        cursor = open_cursor(make())
        batches = [next(cursor) for _ in range(5)]
        print(next(resume_cursor(make(), cursor.mark())).equal(batches[-1]))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout == "True\n", done.stderr
