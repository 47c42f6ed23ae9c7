"""What is made of the calls that lead to a training loop."""

import pytest

from torchpass_hpc.transparent import call_stack

HEAD = """
import sys
from torchpass_hpc.transparent import call_stack
stacks, rank = [], 0
def run(*_): stacks.append(call_stack.of(sys._getframe()))
def tune(*_): stacks.append(call_stack.of(sys._getframe()))
"""


@pytest.fixture
def stacks_of(load):
    def run(source):
        module = load(HEAD + source)
        return [tuple(call for call in stack if call.path == module.__file__) for stack in module.stacks]

    return run


@pytest.mark.parametrize(
    ("source", "is_refused"),
    [
        ("scores = {rate: run(rate) for rate in (1, 2)}", True),
        ("for seed in (1,):\n  scores = [run(rate) for rate in (1, 2)]", True),
        ("a, b = (run(),\n  tune())", True),
        ("list(map(run, (1, 2)))", True),
        ("a = run()\nb = run()", False),
        ("def both():\n  run()\n  tune()\nresults = [both() for _ in (1,)]", False),
        ("for phase in (run, run, tune):\n  phase()", False),
    ],
)
def test_a_statement_that_trains_twice(stacks_of, source, is_refused):
    *ended, stack = stacks_of(source)
    assert ended and bool(call_stack.trains_again(stack, ended, ())) == is_refused


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("if rank == 0:\n  with open(__file__):\n    run()", True),
        ("def probe():\n  if rank:\n    return\n  run()\nprobe()", True),
        ("if rank == 0:\n  pass\nif __name__ != '__main__':\n  run()", False),
    ],
)
def test_a_loop_that_only_some_ranks_may_run(stacks_of, source, expected):
    assert call_stack.is_for_some_ranks(*stacks_of(source)) == expected
