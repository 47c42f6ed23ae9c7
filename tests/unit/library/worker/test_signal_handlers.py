"""A handler's effect lasts until what it has set is reset, and the script sees only its own handlers."""

import _signal
import functools
import math
import multiprocessing
import signal
import sys
import threading
import types

import numpy as np
import pytest
import torch

from torchpass_hpc.source import frames
from torchpass_hpc.worker import signal_flags, signal_handlers
from torchpass_hpc.worker.signal_handlers import SignalHandlers

FLAG = False


@pytest.fixture
def watched(monkeypatch):
    for name in ("signal", "getsignal"):
        monkeypatch.setattr(_signal, name, getattr(_signal, name))
    # pytest's own frames lead to the whole session, which is more than the search will read.
    monkeypatch.setattr(signal_flags, "is_users_frame", lambda frame: frame.f_globals is globals())
    before = {number: signal.getsignal(number) for number in signal.valid_signals()}
    changes = []
    handlers = SignalHandlers(changes.append)
    handlers.install()
    yield handlers, changes
    monkeypatch.undo()
    for number, handler in before.items():
        if signal.getsignal(number) != handler:
            signal.signal(number, handler)


def by_global():
    def handler(*_):
        global FLAG
        FLAG = True

    return handler, lambda: globals().update(FLAG=False)


def by_closure():
    flag = False

    def assign(value, *_):
        nonlocal flag
        flag = value

    return functools.partial(assign, True), lambda: assign(False)


def by_event():
    event = threading.Event()
    return lambda *_: event.set(), event.clear


def by_shared_event():
    event = multiprocessing.Event()
    return lambda *_: event.set(), event.clear


def by_shared_value():
    flag = multiprocessing.Value("b", 0)
    return lambda *_: setattr(flag, "value", 1), lambda: setattr(flag, "value", 0)


def by_array():
    flag = np.zeros(1)
    return lambda *_: flag.fill(1), lambda: flag.fill(0)


def by_list():
    received = []
    return lambda number, _: received.append(number), received.clear


def by_attribute():
    class Connector:
        def handle(self, *_):
            self.trainer.control["stop"] = True

    connector = Connector()
    connector.trainer = types.SimpleNamespace(control={"stop": False})
    return connector.handle, lambda: connector.trainer.control.update(stop=False)


def pass_steps(handlers, count):
    for _ in range(count):
        handlers.note_step()


@pytest.mark.parametrize(
    "make",
    [by_global, by_closure, by_event, by_shared_event, by_shared_value, by_array, by_list, by_attribute],
)
def test_the_effect_lasts_until_the_flag_is_reset(watched, make):
    (handlers, changes), (handler, reset) = watched, make()
    signal.signal(signal.SIGUSR1, handler)
    assert signal.getsignal(signal.SIGUSR1) is signal.signal(signal.SIGUSR1, handler) is handler

    signal.raise_signal(signal.SIGUSR1)
    pass_steps(handlers, 100)
    assert changes == [True]
    reset()
    pass_steps(handlers, 4)
    assert changes == [True, False]


def by_tensor():
    flag, (handler, reset) = torch.zeros(1), by_list()
    return lambda *args: (flag.fill_(1), handler(*args)), reset


@pytest.mark.parametrize(
    ("number", "make"),
    [
        (signal.SIGTERM, by_list),
        (signal.SIGUSR1, by_tensor),
        (signal.SIGUSR1, lambda: (lambda *_: None, lambda: None)),
    ],
    ids=["SIGTERM", "tensor", "unseen"],
)
def test_an_effect_whose_end_cannot_be_seen_passes_only_with_time(watched, monkeypatch, number, make):
    (handlers, changes), (handler, reset) = watched, make()
    signal.signal(number, handler)

    signal.raise_signal(number)
    reset()
    pass_steps(handlers, 100)
    assert changes == [True]
    monkeypatch.setattr(signal_handlers.m, "LONGEST_PIN", -1.0)
    pass_steps(handlers, 1)
    assert changes == [True, False]


@pytest.mark.parametrize(
    "copy", ["none", "local", "attribute", "new key", "last step", "countdown", "tensor"]
)
def test_a_flag_that_the_loop_resets_lasts_if_it_was_copied(watched, copy):
    (handlers, changes), received = watched, []
    signal.signal(signal.SIGUSR1, lambda number, _: received.append(number))
    stopping, last_step, left, votes = False, 1000, math.inf, torch.zeros(1)
    trainer = types.SimpleNamespace(stopping=False, control={"epoch": 1}, updates=1, losses=[])

    for step in range(40):
        handlers.note_step()
        if step == 5:
            signal.raise_signal(signal.SIGUSR1)
        is_asked = bool(received)
        received.clear()
        stopping |= is_asked and copy == "local"
        trainer.stopping |= is_asked and copy == "attribute"
        trainer.control |= {"stop": True} if is_asked and copy == "new key" else {}
        last_step = step + 100 if is_asked and copy == "last step" else last_step
        left = 100 if is_asked and copy == "countdown" else left - 1
        votes += is_asked and copy == "tensor"
        trainer.updates += step % 8 == 0
        trainer.losses.append(1 / (1 + step))

    assert changes == ([True, False] if copy == "none" else [True])


class Slotted:
    __slots__ = ("stop",)


def in_slots():
    holder = Slotted()
    holder.stop = False
    return holder, lambda holder: setattr(holder, "stop", True)


def far_down():
    chain = functools.reduce(lambda inner, _: [inner], range(12), {"stop": False})
    return chain, lambda chain: functools.reduce(lambda outer, _: outer[0], range(12), chain).update(
        stop=True
    )


def in_a_wide_dict():
    return dict.fromkeys(range(1000), False), lambda table: table.update({500: True})


def in_a_class():
    return type("Control", (), {"stop": False}), lambda kind: setattr(kind, "stop", True)


def in_a_closure():
    handler, _ = by_closure()
    return handler, lambda handler: handler()


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize("make", [in_slots, far_down, in_a_wide_dict, in_a_class, in_a_closure])
def test_a_copy_is_found_wherever_it_is(watched, make, is_copied):
    (handlers, changes), (handler, reset), (holder, copy) = watched, by_list(), make()
    signal.signal(signal.SIGUSR1, handler)
    signal.raise_signal(signal.SIGUSR1)
    if is_copied:
        copy(holder)
    reset()
    pass_steps(handlers, 10)
    assert changes == ([True] if is_copied else [True, False])


def test_the_effect_lasts_if_there_are_too_many_variables_to_read(watched):
    (handlers, changes), (handler, reset) = watched, by_list()
    samples = [[number] for number in range(signal_flags._MOST_VALUES)]
    signal.signal(signal.SIGUSR1, handler)
    signal.raise_signal(signal.SIGUSR1)
    samples[-1][0] = True
    reset()
    pass_steps(handlers, 10)
    assert changes == [True]


def test_a_signal_does_not_undo_a_variable_that_is_being_restored(watched):
    signal.signal(signal.SIGUSR1, by_list()[0])

    def interrupting():
        signal.raise_signal(signal.SIGUSR1)
        yield from ()

    position = 0
    frames.write_frame(sys._getframe(), {"position": 7}, interrupting())
    assert (position, watched[1]) == (7, [True])
