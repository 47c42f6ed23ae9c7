"""Gives a replacement the random states that the original's set-up had.

Where a generator would ask the system for a seed, it gets one that follows from the launch's seed, the rank
and the place of the call. A seed that the set-up makes up itself, from the clock say, is kept in the journal.
So is a UUID, which may name a log. `os.urandom`, `secrets` and `tempfile` stay as they are.
"""

import functools
import hashlib
import numbers
import os
import random
import sys
import threading
from collections import Counter
from types import FrameType, ModuleType
from typing import Any

from torchpass_hpc.imports import when_imported
from torchpass_hpc.patching import Patches, set_attribute
from torchpass_hpc.setup.journal import Journal
from torchpass_hpc.setup.libraries import is_users_frame, package_of

_MOST_GIVEN_SEEDS = 256


class Seeds:
    """The seeds of one rank, since the script was last started from the top."""

    def __init__(self, journal: Journal, root: str) -> None:
        self.draws: Counter[str] = Counter()
        """How many seeds each place has had. Snapshots hold it, so that none is given twice."""
        self._journal = journal
        self._root = root
        self._given: Counter[str] = Counter()
        self._for_setup = Patches()
        self._in_setup = True
        self._thread = os.getpid(), threading.get_ident()
        self._has_numpy = False

    def install(self, is_early: bool) -> None:
        """Unless `is_early`, the script may have seeded what it has imported, so that must stay as it is."""
        self._install_random(is_early)
        is_untouched = {name: is_early or name not in sys.modules for name in ("numpy.random", "torch")}
        for_numpy = functools.partial(self._install_numpy, is_untouched["numpy.random"])
        # A forked worker gets numpy.random with no import of it, along with either of the others.
        for name in ("numpy.random", "numpy", "torch"):
            when_imported(name, for_numpy)
        when_imported("uuid", self._install_uuid)
        when_imported("torch", functools.partial(self._install_torch, is_untouched["torch"]))

    def end_setup(self) -> None:
        self._in_setup = False
        self._for_setup.undo()

    def _install_random(self, is_untouched: bool) -> None:
        stock = random.Random.seed
        shared = random.seed.__self__  # type: ignore[attr-defined]
        if is_untouched:
            random.seed(self._derive("random", 128))
        else:
            version, state, gauss = random.getstate()
            random.setstate((version, tuple(self._as_before("state of random", state)), gauss))

        @functools.wraps(stock)
        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            caller = _caller()
            if a is not None:
                a = self._replay(a, caller)
            elif is_users_frame(caller):  # Libraries make such generators for names that must not collide.
                a = self._draw(caller, 128)
            stock(generator, a, version)

        random.Random.seed = seed  # type: ignore[method-assign, assignment]
        random.seed = shared.seed

    def _install_numpy(self, is_untouched: bool, _: ModuleType) -> None:
        module = sys.modules.get("numpy.random")
        if self._has_numpy or module is None:
            return
        self._has_numpy = True
        if is_untouched:
            module.seed(divmod(self._derive("numpy", 64), 1 << 32))
        else:
            kind, keys, *rest = module.get_state()
            module.set_state(tuple(self._as_before("state of numpy", [kind, keys.tolist(), *rest])))
        from_system = module.bit_generator.randbits

        def randbits(bits: int) -> Any:
            drawn = self._draw(_caller(), bits)
            return from_system(bits) if drawn is None else drawn

        module.bit_generator.randbits = randbits  # Where every unseeded SeedSequence gets its entropy.
        self._replay_during_setup(module, "seed")
        self._replay_during_setup(module._generator, "PCG64")  # What default_rng calls.

    def _install_torch(self, is_untouched: bool, torch: ModuleType) -> None:
        if is_untouched:
            torch.default_generator.manual_seed(self._derive("torch", 63))
            torch.cuda.manual_seed_all(self._derive("cuda", 63))  # This waits until CUDA is started.
        else:
            state = self._as_before("state of torch", torch.get_rng_state().tolist())
            torch.set_rng_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
        from_system, set_seed = torch.Generator.seed, torch.Generator.manual_seed

        @functools.wraps(from_system)
        def seed(generator: Any) -> Any:
            drawn = self._draw(_caller(), 63)
            return from_system(generator) if drawn is None else set_seed(generator, drawn).initial_seed()

        set_attribute(torch.Generator, "seed", seed)
        self._replay_during_setup(torch.Generator, "manual_seed", position=1)

    def _install_uuid(self, uuid: ModuleType) -> None:
        def replayed(stock: Any) -> Any:
            @functools.wraps(stock, updated=())
            def make(*args: Any, **kwargs: Any) -> Any:
                made, caller = stock(*args, **kwargs), _caller()
                return uuid.UUID(int=self._replay(made.int, caller)) if is_users_frame(caller) else made

            del make.__wrapped__
            return make

        for name in ("uuid1", "uuid4"):
            setattr(uuid, name, replayed(getattr(uuid, name)))

    def _replay_during_setup(self, holder: Any, name: str, position: int = 0) -> None:
        stock = getattr(holder, name)

        @functools.wraps(stock, updated=())
        def with_originals_seed(*args: Any, **kwargs: Any) -> Any:
            if len(args) > position:
                args = (*args[:position], self._replay(args[position], _caller()), *args[position + 1 :])
            return stock(*args, **kwargs)

        # The script may keep the stand-in, and the search for state must not be led on to native code.
        del with_originals_seed.__wrapped__
        if self._in_setup:
            self._for_setup.set(holder, name, with_originals_seed)

    def _replay(self, seed: Any, caller: FrameType) -> Any:
        """The seed that the original gave, when it came here by the same calls."""
        is_number = isinstance(seed, numbers.Integral | float)
        if not (self._in_setup and is_number and self._given.total() < _MOST_GIVEN_SEEDS):
            return seed
        if not self._is_scripts(caller):
            return seed
        frame: FrameType | None = caller
        way = []
        while frame:
            if frame is caller or (is_users_frame(frame) and not _is_ours(frame)):
                way.append(_place(frame))
            frame = frame.f_back
        self._given[key := " ".join(way)] += 1
        plain = float(seed) if isinstance(seed, float) else int(seed)
        before = self._as_before(f"seed {self._given[key]} {key}", plain)
        return seed if before == plain else before

    def _draw(self, caller: FrameType, bits: int) -> int | None:
        if not self._is_scripts(caller):
            return None
        # No line number, which a comment may have changed if the journal has been lost.
        self.draws[place := f"{caller.f_globals.get('__name__')}.{caller.f_code.co_name}"] += 1
        return self._derive(f"{place} {self.draws[place]}", bits)

    def _is_scripts(self, caller: FrameType) -> bool:
        """Other threads call in no fixed order, and forked children would all get the same."""
        return (os.getpid(), threading.get_ident()) == self._thread and not _is_ours(caller)

    def _derive(self, name: str, bits: int) -> int:
        stream = hashlib.shake_256(f"{self._root} {name}".encode())
        return int.from_bytes(stream.digest(bits // 8 + 1), "little") % (1 << bits)

    def _as_before(self, key: str, value: Any) -> Any:
        self._journal.add(key, value)
        return self._journal.earlier.get(key, value)


def _caller() -> FrameType:
    """Of the function that calls this one, past wrappers."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("random", __name__):
        frame = frame.f_back
    return frame


def _is_ours(frame: FrameType) -> bool:
    name = getattr(frame.f_globals.get("__spec__"), "name", "")
    return package_of(frame) == "torchpass_hpc" or name.startswith("torchpass_hpc.")


def _place(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
