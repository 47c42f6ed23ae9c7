"""A handler's effect lasts until what it has set is reset, and the script sees only its own handlers."""

import _signal
import functools
import signal
import threading
import types

import pytest

from torchpass_hpc.loop import signal_handlers
from torchpass_hpc.loop.signal_handlers import SignalHandlers

FLAG = False


@pytest.fixture
def watched(monkeypatch):
    for name in ("signal", "getsignal"):
        monkeypatch.setattr(_signal, name, getattr(_signal, name))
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


@pytest.mark.parametrize("make", [by_global, by_closure, by_event, by_list, by_attribute])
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


def test_an_effect_that_is_not_seen_or_never_ends_passes_all_the_same(watched, monkeypatch):
    handlers, changes = watched
    signal.signal(signal.SIGUSR1, lambda *_: None)
    signal.signal(signal.SIGUSR2, by_list()[0])

    signal.raise_signal(signal.SIGUSR1)
    pass_steps(handlers, 20)
    assert changes == [True]
    pass_steps(handlers, 1)
    signal.raise_signal(signal.SIGUSR2)
    monkeypatch.setattr(signal_handlers.m, "LONGEST_PIN", -1.0)
    pass_steps(handlers, 1)
    assert changes == [True, False, True, False]
