"""Which installed packages are the user's own, and that what changes in the others is carried."""

import importlib
import json
import sys

import pytest
import torch

from support.pictures import snapshot
from torchpass_hpc.transparent.graph.forms.frames import Roots
from torchpass_hpc.transparent.program import Program
from torchpass_hpc.transparent.source import ownership, packages

LIBRARY = """
import collections, functools, itertools, logging, random, threading, types, weakref
import torch

CALLS, LOG, TOTAL, IDS, RANDOM = 0, [], torch.zeros(1), itertools.count(), random.Random(0)
STATE = types.SimpleNamespace(n=0, lock=threading.Lock(), log=logging.getLogger("library"))
SAME_LOG, WORKER, HAS_WORKER = LOG, None, False

class Schedule:
    turn = 0

def counter():
    count = 0
    def advance(seen=[]):
        nonlocal count
        count += 1
        seen.append(count)
        return sum(seen)
    return advance

COUNTERS = {"main": counter()}

def step():
    global CALLS, LATE
    CALLS += 1
    LATE = globals().get("LATE", 0) + 2
    LOG.append(RANDOM.random())
    TOTAL.add_(CALLS)
    STATE.n += 3
    Schedule.turn += 4
    return CALLS, LATE, list(SAME_LOG), TOTAL.item(), STATE.n, Schedule.turn, COUNTERS["main"]()

def draw_id():
    return next(IDS)

def connect():
    global WORKER, HAS_WORKER
    if not HAS_WORKER:
        WORKER, HAS_WORKER = threading.Thread(), True
    return WORKER

class Meter:
    def __init__(self):
        self.n, self.lock, self.log = 0, threading.Lock(), logging.getLogger("meter")
        self.done = threading.Event()

METER, TABLE = None, collections.defaultdict(lambda: collections.defaultdict(lambda: 0))
USES, IS_WARM = weakref.WeakKeyDictionary(), False

def meter():
    global METER
    METER = METER or Meter()
    METER.n += 1
    return METER.n

def tally():
    TABLE.setdefault("unit", lambda: 1)
    TABLE["a"]["b"] += TABLE["unit"]()
    return TABLE["a"]["b"]

@functools.lru_cache
def generator(seed):
    return random.Random(seed)

def draw(cached=generator):
    return cached(0).random() + cached(seed=1).random()

def use(layer):
    USES[layer] = USES.get(layer, 0) + 1
    return USES[layer]

def warm_up():
    global IS_WARM
    IS_WARM = True

def stream():
    global STREAM
    STREAM = (a * b for a in range(9) for b in range(9))
"""
TRAINS = "def train():\n  for x in data:\n    loss.backward()\n    optimizer.step()"


def install(site, source, origin):
    """`origin` is what pip leaves in direct_url.json: empty for an index, and None for no metadata."""
    (site / "library").mkdir(parents=True)
    (site / "library/__init__.py").write_text(source)
    if origin is not None:
        (metadata := site / "the_library-1.0.dist-info").mkdir()
        (metadata / "RECORD").write_text("library/__init__.py,,\n")
        if origin:
            (metadata / "direct_url.json").write_text(json.dumps(origin))
    return str(site / "library/__init__.py")


@pytest.fixture
def start(load, tmp_path, monkeypatch):
    install(tmp_path / "site-packages", LIBRARY, {})
    monkeypatch.syspath_prepend(tmp_path / "site-packages")

    def run(is_imported_late=False, **variables):
        sys.modules.pop("library", None)
        if not is_imported_late:
            importlib.import_module("library")
        program = Program(lambda: Roots(variables))
        program.anchor([])
        return program

    yield run
    del sys.modules["library"]


def call(name, times=1):
    return [getattr(importlib.import_module("library"), name)() for _ in range(times)]


@pytest.mark.parametrize("is_imported_late", [False, True])
@pytest.mark.parametrize("cut", [0, 1])
def test_what_changes_in_a_library_is_carried_and_rolled_back(start, cut, is_imported_late):
    program = start(is_imported_late)
    call("step", cut), call("draw_id", cut)
    saved = snapshot(program)
    expected = call("step", 3), call("draw_id", cut)

    program.restore(saved())
    assert (call("step", 3), call("draw_id", cut)) == expected
    start(is_imported_late).restore(saved())
    assert (call("step", 3), call("draw_id", cut)) == expected


def test_a_library_makes_its_own_threads_again(start):
    program = start()
    call("connect"), call("step")
    saved = snapshot(program)
    start().restore(saved())
    assert call("connect") != [None] and call("step")[0][0] == 2


@pytest.mark.parametrize("name", ["meter", "tally", "draw"])
@pytest.mark.parametrize("cut", [0, 2])
def test_what_a_library_makes_on_first_use_is_carried_and_rolled_back(start, name, cut):
    program = start()
    call(name, cut)
    saved, expected = snapshot(program), call(name, 2)
    program.restore(saved())
    assert call(name, 2) == expected
    start().restore(saved())
    assert call(name, 2) == expected


def test_what_a_library_notes_about_a_layer_under_a_weak_key_is_carried(start):
    program = start(layer=(layer := torch.nn.Identity()))
    sys.modules["library"].use(layer)
    saved = snapshot(program)
    for _ in range(2):
        assert sys.modules["library"].use(layer) == 2
        program.restore(saved())
    start(layer=(layer := torch.nn.Identity())).restore(saved())
    assert sys.modules["library"].use(layer) == 2


def test_a_flag_that_changes_apart_from_a_librarys_thread_is_carried(start):
    program = start()
    call("connect"), snapshot(program), call("warm_up")
    for _ in range(2):
        saved = snapshot(program)
        (program := start()).restore(saved())
        assert sys.modules["library"].IS_WARM and call("connect") != [None]


def test_a_librarys_generator_is_refused_by_name(start):
    program = start()
    call("stream")
    assert not program.prepare()
    assert "library.STREAM" in program.obstacle


def test_what_the_script_keeps_in_the_standard_library_is_carried(start, load, monkeypatch):
    monkeypatch.setattr("builtins.TURN", 0, raising=False)
    script = load("import builtins\ndef step():\n  builtins.TURN += 1\n  return TURN")
    program = start()
    script.step()
    saved = snapshot(program)
    script.step()
    program.restore(saved())
    assert script.step() == 2


@pytest.mark.parametrize(
    ("source", "origin", "script", "is_own"),
    [
        ("", None, [], True),
        ("", {"dir_info": {}}, [], True),
        ("", {"archive_info": {}}, [], False),
        (TRAINS, {"archive_info": {}}, [], True),
        (TRAINS, {}, ["library"], True),
        (TRAINS, {}, ["library", "transformers"], False),
        ("", {}, ["library"], False),
    ],
)
def test_a_users_project_is_told_from_a_library(tmp_path, monkeypatch, source, origin, script, is_own):
    monkeypatch.setattr(packages, "_imported_by_script", lambda: set(script))
    monkeypatch.setattr(packages, "_is_built_by_site", lambda: False)
    assert ownership.is_own_file(install(tmp_path / "site-packages", source, origin)) is is_own


def test_what_an_environment_runs_at_its_start_is_not_the_scripts(tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (site / "_virtualenv.py").touch()
    assert not ownership.is_own_file(str(site / "_virtualenv.py"))


def test_a_folder_that_only_has_a_librarys_name_is_the_scripts(tmp_path):
    (tmp_path / "lightning").mkdir()
    (tmp_path / "lightning/__init__.py").touch()
    assert ownership.is_own_file(str(tmp_path / "lightning/module.py"))
