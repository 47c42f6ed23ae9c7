"""The parts of this package as one process uses them. In one that no agent has started, they do nothing."""

from __future__ import annotations

import functools
import os
import sys
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

from torchpass_hpc.imports import when_imported
from torchpass_hpc.setup import descriptors
from torchpass_hpc.setup.clocks import Clocks, Dates
from torchpass_hpc.setup.config_files import ConfigFiles
from torchpass_hpc.setup.inputs import Inputs
from torchpass_hpc.setup.journal import Journal
from torchpass_hpc.setup.libraries import is_users_file
from torchpass_hpc.setup.seeds import Roots, Seeds
from torchpass_hpc.setup.sources import Sources

Saved = dict[str, Any]

_START = "TORCHPASS_START"
"""The worker's origin, and a name for this run of the job."""


class _Process:
    """Installs the hooks, for a first start and for a replacement alike."""

    def __init__(self, is_early: bool) -> None:
        origin, _, run = os.environ.get(_START, "fresh").partition(" ")
        self.journal = journal = _journal(os.environ)
        was_started = origin == "fresh" and journal.clear()
        journal.read()
        journal.start_writing()
        # As under torchrun, a restart draws other numbers. A first start needs no journal.
        restart = journal.earlier.get("restart", os.urandom(8).hex() if was_started else "")
        journal.add("restart", restart)
        seed = os.environ.get("TORCHPASS_SEED") or os.urandom(8).hex()
        _hide_hash_seed(seed)
        self.sources = Sources(journal)
        self.config_files = ConfigFiles(journal)
        common = journal.earlier.get("common", f"{seed} {os.environ.get('TORCHELASTIC_RESTART_COUNT')}")
        journal.add("common", common)
        self.seeds = Seeds(journal, Roots(f"{seed} {journal.rank} {restart}", common))
        self.clocks = Clocks(run, Dates(journal), self.seeds.time_for)
        self.inputs = Inputs()
        self.is_live = origin == "live"
        self.sources.install()
        self.config_files.install()
        self.seeds.install(is_early)
        self.clocks.install(is_replacement=origin != "fresh")
        descriptors.install()


_process: _Process | None = None
_seeds: Seeds | None = None
"""The process's. A spawned loader worker has them too."""


def has_begun() -> bool:
    return _process is not None


def begin(is_early: bool) -> None:
    """`is_early` means that Python has not looked at the script yet."""
    global _process, _seeds
    _process = _Process(is_early)
    _seeds = _process.seeds
    if not is_early:
        for name, module in list(sys.modules.items()):
            path = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(path, str) and path.endswith(".py") and is_users_file(path, name):
                _process.sources.note_loaded(os.path.abspath(path))


def has_edited_sources(env: Mapping[str, str]) -> bool:
    """For the fork server, which has judged by the files as they now are whether a worker may be forked."""
    if env.get(_START, "fresh").startswith("fresh"):
        return False
    journal = _journal(env)
    journal.read()
    return Sources(journal).has_edits()


def share_with_spawned_children() -> None:
    """A spawned loader worker imports the script again, and must find the text that its parent runs."""

    def patch(spawn: ModuleType) -> None:
        stock = spawn.get_preparation_data
        vars(spawn)["get_preparation_data"] = functools.wraps(stock)(
            lambda name: stock(name) | {"torchpass": _ForChild()}
        )

    when_imported("multiprocessing.spawn", patch)


def end_setup() -> None:
    """From here on, seeds and configuration files are what the script says and finds."""
    if _process:
        _process.sources.in_setup = False
        _process.config_files.end_setup()
        _process.seeds.end_setup()
        _process.clocks.end_setup()


def take_over(saved: Saved | None) -> None:
    """As soon as a replacement has its snapshot. Raises Refusal if it runs other source text."""
    if _process:
        _process.journal.read()  # The original may have imported more in the meantime.
        _process.sources.note_journal()
    if _process and saved:
        _process.sources.check(saved["sources"])
        _process.clocks.go_on_from(saved["clocks"])
        if not _process.is_live:
            _process.inputs.compare_with(saved["inputs"])


def is_given_anew(own: object, saved: object) -> bool:
    """Whether the two differ only because this job has another argument or variable than the snapshot's."""
    return _process is not None and _process.inputs.explain_difference(own, saved)


def may_write_elsewhere(paths: Collection[str]) -> bool:
    """Whether this job's arguments or variables may lead it to other files than the snapshot's job wrote."""
    return _process is not None and _process.inputs.may_lead_elsewhere(paths)


def sources() -> Sources:
    return _process.sources if _process else Sources(Journal("", ""))


def journal() -> Journal:
    return _process.journal if _process else Journal("", "")


def edited_files() -> list[str]:
    return sorted(_process.sources.edited | _process.config_files.edited) if _process else []


def capture() -> Saved | None:
    """With each snapshot."""
    if not _process:
        return None
    return {
        "sources": _process.sources.capture(),
        "draws": dict(_process.seeds.draws),
        "clocks": _process.clocks.capture(),
        "inputs": _process.inputs.summary,
    }


def restore(saved: Saved | None) -> None:
    """With each snapshot that is restored, by a replacement or by a survivor."""
    if _process and saved:
        _process.seeds.draws = Counter(saved["draws"])


def unseeded_draws() -> tuple[tuple[str, int], ...]:
    """How many seeds each place has had. Like a generator's state, it decides what comes next."""
    return tuple(sorted(_seeds.draws.items())) if _seeds else ()


def set_unseeded_draws(draws: tuple[tuple[str, int], ...]) -> None:
    if _seeds:
        _seeds.draws = Counter(dict(draws))


def starting_loader_workers() -> AbstractContextManager[None]:
    return _seeds.starting_loader_workers() if _seeds else nullcontext()


def _hide_hash_seed(seed: str) -> None:
    """Children inherit it. A script that saw it would take it for its user's choice, and not make its own."""
    if seed.isdecimal() and os.environ.get("PYTHONHASHSEED") == str(1 + int(seed) % (2**32 - 1)):
        del os.environ._data[b"PYTHONHASHSEED"]  # type: ignore[attr-defined]


def _journal(env: Mapping[str, str]) -> Journal:
    return Journal(env.get("TORCHPASS_SETUP_DIR", ""), env.get("RANK", "0"))


class _ForChild:
    """The child unpickles this before it imports anything of the user's."""

    def __reduce__(self) -> tuple[Any, ...]:
        assert _process
        return _follow_parent, (
            _process.journal.folder,
            _process.journal.rank,
            _process.seeds.for_spawned_child(),
        )


def _follow_parent(folder: str, rank: str, roots: Roots | None) -> None:
    global _seeds
    journal = Journal(folder, rank)
    journal.read()
    Sources(journal).install()
    if roots:
        descriptors.install()
        _seeds = Seeds(nowhere := Journal("", ""), roots)
        _seeds.enter_loader_worker(roots)
        _seeds.install(is_early=False)
        Clocks("", Dates(nowhere), _seeds.time_for).install(is_replacement=False)
