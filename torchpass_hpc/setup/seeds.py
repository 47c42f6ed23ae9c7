"""Gives a replacement the random states that the original's set-up had.

Where a generator would ask the system for a seed, it gets one that follows from the launch's seed, the rank
and the place of the call. A seed that the set-up makes up itself, from the clock say, is kept in the journal.
So is a UUID, which may name a log. After the set-up, and in a loader's workers, the clock, the pid and
`os.urandom` follow from the launch's seed too, but only where they are read to make a seed.
"""

import functools
import hashlib
import numbers
import os
import posix
import random
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from torchpass_hpc.imports import when_imported
from torchpass_hpc.patching import Patches, as_builtin, set_attribute
from torchpass_hpc.setup.journal import Journal
from torchpass_hpc.setup.libraries import is_users_frame, package_of
from torchpass_hpc.setup.seed_sources import makes_seed

_MOST_GIVEN_SEEDS = 256
_LOADER_STARTS = "starts of loader workers"
_SECOND = 10**9
_EARLIEST_SECOND = 1_700_000_000


class Roots(NamedTuple):
    """What a process's seeds follow from."""

    own: str
    common: str = ""
    """The same on all ranks."""


class Seeds:
    """The seeds of one rank, since the script was last started from the top."""

    def __init__(self, journal: Journal, roots: Roots) -> None:
        self.draws: Counter[str] = Counter()
        """How many seeds each place has had. Snapshots hold it, so that none is given twice."""
        self._journal = journal
        self._roots = roots
        self._starting: Roots | None = None
        """For the loader workers that are being started."""
        self._started = 0
        self._is_loader_worker, self._modules = False, 0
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
        self._install_system()
        os.register_at_fork(after_in_parent=self._count_child, after_in_child=self._enter_child)

    def end_setup(self) -> None:
        self._in_setup = False
        self._for_setup.undo()

    @contextmanager
    def starting_loader_workers(self) -> Iterator[None]:
        """Each start counts as a draw, so a pass that is begun again gets the same seeds, and no other."""
        if not self._is_own_thread():
            yield
            return
        self.draws[_LOADER_STARTS] += 1
        self._starting = Roots(*(f"{root} {self.draws[_LOADER_STARTS]}" for root in self._roots))
        self._started = 0
        try:
            yield
        finally:
            self._starting = None

    def for_spawned_child(self) -> Roots | None:
        """None unless it is a loader's worker."""
        roots = self._roots_of_child() if self._is_own_thread() else None
        self._count_child()
        return roots

    def enter_loader_worker(self, roots: Roots) -> None:
        self._roots, self._is_loader_worker, self._in_setup = roots, True, False
        self._thread = os.getpid(), threading.get_ident()
        self.draws, self._modules = Counter(), _running_modules()

    def time_for(self, caller: FrameType | None) -> int | None:
        """In nanoseconds, if it is read to make a seed. As on true clocks, all ranks have one second."""
        if not (caller and self._is_for_seed(caller) and (name := self._count(caller))):
            return None
        second = _EARLIEST_SECOND + _derive(self._roots.common, name, 28)
        return second * _SECOND + self._derive(name, 29)

    def _roots_of_child(self) -> Roots | None:
        return self._starting and self._starting._replace(own=f"{self._starting.own} {self._started}")

    def _count_child(self) -> None:
        self._started += self._is_own_thread()

    def _enter_child(self) -> None:
        roots, self._starting = self._roots_of_child(), None
        if roots and threading.get_ident() == self._thread[1]:
            self.enter_loader_worker(roots)

    def _install_system(self) -> None:
        # Finalizers call these when this module's globals are gone.
        true_pid, true_bytes, is_finalizing = os.getpid, os.urandom, sys.is_finalizing

        def getpid() -> int:
            if is_finalizing() or not self._is_for_seed(sys._getframe().f_back):
                return true_pid()
            return 2 + self._derive("pid", 22)

        def urandom(size: int) -> bytes:
            found, caller = true_bytes(size), None if is_finalizing() else sys._getframe().f_back
            drawn = self._draw(caller, 8 * size) if caller and self._is_for_seed(caller) else None
            return found if drawn is None else drawn.to_bytes(size, "little")

        for function in (getpid, urandom):
            stand_in = as_builtin("posix", function.__name__, function)
            for module in (os, posix):
                setattr(module, function.__name__, stand_in)

    def _is_for_seed(self, caller: FrameType | None) -> bool:
        return bool(caller and not self._in_setup and makes_seed(caller) and self._is_scripts(caller))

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
            # Libraries make such generators for names that must not collide, and in a loader to shuffle.
            elif is_users_frame(caller) or (self._is_loader_worker and not _is_pythons(caller)):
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
        return self._derive(name, bits) if (name := self._count(caller)) else None

    def _count(self, caller: FrameType) -> str:
        """A name for this draw. Empty if a replacement might not make it."""
        if not self._is_scripts(caller) or (self._is_loader_worker and _running_modules() > self._modules):
            return ""  # The worker that takes this one's place may make that import in another batch.
        # No line number, which a comment may have changed if the journal has been lost.
        self.draws[place := f"{caller.f_globals.get('__name__')}.{caller.f_code.co_name}"] += 1
        return f"{place} {self.draws[place]}"

    def _is_scripts(self, caller: FrameType) -> bool:
        return self._is_own_thread() and not _is_ours(caller)

    def _is_own_thread(self) -> bool:
        """Other threads call in no fixed order, and other forked children would all get the same."""
        return (os.getpid(), threading.get_ident()) == self._thread

    def _derive(self, name: str, bits: int) -> int:
        return _derive(self._roots.own, name, bits)

    def _as_before(self, key: str, value: Any) -> Any:
        self._journal.add(key, value)
        return self._journal.earlier.get(key, value)


def _derive(root: str, name: str, bits: int) -> int:
    stream = hashlib.shake_256(f"{root} {name}".encode())
    return int.from_bytes(stream.digest(bits // 8 + 1), "little") % (1 << bits)


def _running_modules() -> int:
    return sum(frame.f_code.co_name == "<module>" for frame, _ in traceback.walk_stack(sys._getframe()))


def _is_pythons(frame: FrameType) -> bool:
    return package_of(frame) in sys.stdlib_module_names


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
