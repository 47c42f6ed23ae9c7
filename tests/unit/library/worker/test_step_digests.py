"""What the check of a repeated step leaves alone."""

import os

import pytest
import torch
from torch._dynamo.utils import counters

from torchpass_hpc.setup.clock_uses import steers_training
from torchpass_hpc.state.optimizers import OptimizerTracker
from torchpass_hpc.wire import shared_memory
from torchpass_hpc.worker.step_digests import StepDigests


def test_a_model_may_be_called_under_vmap_and_its_next_call_is_still_compared(monkeypatch):
    # Inputs are not followed once anything has been compiled, as other tests in this process do.
    monkeypatch.setitem(counters["stats"], "unique_graphs", 0)

    def stop(difference):
        raise ValueError(difference)

    digests = StepDigests(
        shared_memory.create(), OptimizerTracker(lambda: None), lambda: False, stop, pytest.fail
    )
    model = torch.nn.Linear(2, 1)

    def step(value):
        digests.begin_step((0, 1), 1)
        torch.func.vmap(model)(torch.ones(3, 2))
        torch.nn.Identity()(torch.ones(2))
        model(torch.full((2,), value))
        digests.end_step()
        digests.restore({})

    step(1.0)
    step(1.0)
    with pytest.raises(ValueError, match="the model's input was not as the first time"):
        step(2.0)


class Sections(dict):
    add = dict.__setitem__


class Rank:
    """Its batches are the steps' numbers, but for the odd one."""

    def __init__(self):
        self.descriptor = shared_memory.create()
        self.start()

    def start(self):
        def stop(difference):
            raise ValueError(difference)

        optimizers = OptimizerTracker(lambda: None)
        self.digests = StepDigests(self.descriptor, optimizers, lambda: False, stop, pytest.fail)

    def save(self):
        self.digests.save(snapshot := Sections())
        return snapshot

    def run(self, start, stop, odd_one=-1):
        for step in range(start, stop):
            self.digests.begin_step(divmod(step, 100), step)
            self.digests.note_batch(step + (step == odd_one))
        self.digests.end_step()


@pytest.mark.parametrize(
    ("odd_one", "said"),
    [
        (350, "when step 350 ran again, the batch was not"),
        (600, "when the 255 steps before step 768 ran again, a batch was not"),
        (5000, "when the 15 steps before step 5008 ran again, a batch was not"),
        (9999, "when step 9999 ran again, the batch was not"),
    ],
)
def test_every_step_of_a_long_replay_is_compared_in_bounded_memory(odd_one, said):
    rank = Rank()
    snapshot = rank.save()
    rank.run(0, 10_000)
    assert os.fstat(rank.descriptor).st_size <= 2 << 20
    rank.start()
    rank.digests.restore(snapshot)
    with pytest.raises(ValueError, match=said):
        rank.run(0, 10_000, odd_one)


def test_replays_that_are_cut_short_or_pass_other_snapshots_find_only_what_differs():
    rank = Rank()
    rank.run(0, 10)
    kept = rank.save()
    rank.run(10, 2000)
    rank.save()
    rank.run(2000, 2700)
    rank.digests.restore(kept)
    rank.run(10, 900)
    later = rank.save()
    rank.run(900, 3000)
    rank.start()
    rank.digests.restore(later)
    rank.run(900, 1700)
    rank.digests.restore(later)
    with pytest.raises(ValueError, match="before step 1808 ran again, a batch was not"):
        rank.run(900, 3000, odd_one=1801)


@pytest.mark.parametrize(
    ("use", "steers"),
    [
        ("print(spent)", False),
        ("if step % 10 == 0: log(spent)", False),
        ("if now := states(): time.sleep(1)", False),
        ("if spent > 60:\n    print(step)\n    began = time.monotonic()", False),
        ("mean = spent if mean < 0 else 0.9 * mean + 0.1 * spent", False),
        ("size = 8 if spent > 60 else 4", True),
        ("if spent > 60: size = 8", True),
        ("if spent > 60: evaluate()", True),
        ("rate = decay(spent)\ngroup['lr'] = rate", True),
    ],
)
def test_a_clock_that_is_only_logged_excuses_no_difference(tmp_path, use, steers):
    (path := tmp_path / "timed.py").write_text(f"spent = time.monotonic() - began\n{use}\n")
    assert steers_training(str(path)) == steers
