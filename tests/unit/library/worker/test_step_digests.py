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


def test_a_long_replay_is_compared_in_every_loop_and_in_bounded_memory():
    def stop(difference):
        raise ValueError(difference)

    descriptor, snapshot = shared_memory.create(), Sections()
    digests = StepDigests(descriptor, OptimizerTracker(lambda: None), lambda: False, stop, pytest.fail)

    def run(steps, odd_one=-1):
        for step in range(steps):
            digests.begin_step(divmod(step, 100), step)
            digests.note_batch(step + (step == odd_one))
        digests.end_step()

    digests.save(snapshot)
    run(5000)
    assert os.fstat(descriptor).st_size <= 2 << 20
    digests.restore(snapshot)
    with pytest.raises(ValueError, match="when step 350 ran again, the batch was not"):
        run(5000, odd_one=350)


@pytest.mark.parametrize(
    ("use", "steers"),
    [
        ("print(spent)", False),
        ("if step % 10 == 0: log(spent)", False),
        ("if now := states(): time.sleep(1)", False),
        ("if spent > 60: evaluate()", True),
        ("rate = decay(spent)\ngroup['lr'] = rate", True),
    ],
)
def test_a_clock_that_is_only_logged_excuses_no_difference(tmp_path, use, steers):
    (path := tmp_path / "timed.py").write_text(f"spent = time.monotonic() - began\n{use}\n")
    assert steers_training(str(path)) == steers
