"""Which installed packages are the user's own, and that what changes in the others is carried."""

import ctypes
import importlib
import json
import logging
import mimetypes
import os
import subprocess
import sys
import tempfile
import types

import numpy as np
import pytest
import torch

from support.pictures import snapshot
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.search.codecs.variables import Roots
from torchpass_hpc.search.graph import addresses
from torchpass_hpc.search.process_settings import ProcessSettings
from torchpass_hpc.search.script_state import ScriptState
from torchpass_hpc.source import packages, user_code
from torchpass_hpc.values import digest, rng

LIBRARY = """
import collections, functools, itertools, logging, os, queue, random, threading, types, weakref
import torch

CALLS, LOG, TOTAL, IDS, RANDOM = 0, [], torch.zeros(1), itertools.count(), random.Random(0)
STATE = types.SimpleNamespace(n=0, lock=threading.Lock(), log=logging.getLogger("library"))
SAME_LOG, WORKER, HAS_WORKER = LOG, None, False
ENTROPY = random.SystemRandom()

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

class Client:
    def __init__(self):
        self.n, self.jobs, self.link, self.state = 0, queue.Queue(), None, "closed"

    def send(self):
        if self.state == "closed":
            self.link, self.state = threading.Thread(), "open"
        self.n += 1
        self.jobs.put(self.n)
        return self.n, self.link.name[:6], self.jobs.get() if self.jobs.qsize() > 2 else None

CLIENT, LATE_CLIENT = Client(), None
POOL = {"parts": [None, queue.SimpleQueue(), {"n": 0}], "n": 0}
WATCHER = types.SimpleNamespace(target=weakref.ref(Client), n=0)

def send():
    return CLIENT.send()

def pool():
    POOL["n"] += 1
    POOL["parts"][2]["n"] += 2
    WATCHER.n += 3
    return POOL["n"], POOL["parts"][2]["n"], WATCHER.n

def send_late():
    global LATE_CLIENT
    LATE_CLIENT = LATE_CLIENT or Client()
    return LATE_CLIENT.send()

class Reporter:
    def __init__(self):
        self.link, self.sent, self.place = threading.Thread(), 0, 0

REPORTER = None

def report():
    global REPORTER
    REPORTER = REPORTER or Reporter()
    REPORTER.sent += 1

class Batcher:
    def __init__(self):
        self.link, self.idle, self.history, self.total = threading.Thread(), [], [], torch.zeros(1)
        self.jitter, self.tickets = None, 0

BATCHER = None

def batcher():
    global BATCHER
    BATCHER = BATCHER or Batcher()
    return BATCHER

def remember():
    batcher().history.append("a")

def add_up():
    batcher().total.add_(1)

def add_link():
    batcher().idle.append(threading.Thread())

def seed_once():
    batcher().jitter = batcher().jitter or random.Random(0)

def ticket_once():
    if not batcher().tickets:
        batcher().tickets += 1

AHEAD, FAST, LINKS, STOP = queue.Queue(), queue.SimpleQueue(), queue.LifoQueue(), threading.Event()

def fill(channel, ready):
    channel.put(1), channel.put(2), channel.put(3), ready.set(), STOP.wait()

def start_filling(channel):
    threading.Thread(target=fill, args=(channel, ready := threading.Event()), daemon=True).start()
    ready.wait()

def prefetched():
    AHEAD.qsize() or start_filling(AHEAD)
    return AHEAD.get()

def prefetched_natively():
    FAST.qsize() or start_filling(FAST)
    return FAST.get()

def borrow_link():
    LINKS.put(threading.Thread()), LINKS.put(threading.Thread())
    return LINKS.get()

@functools.cache
def configured():
    return os.environ.get("LIBRARY_MODE")

def take_turn():
    report()
    place = REPORTER.place
    REPORTER.place = place + 1

@functools.cache
def notes(name):
    return {"seen": [], "total": torch.zeros(1)}

def note():
    notes("a")["seen"].append(1)
    return len(notes("a")["seen"]), notes("a")["total"].add_(2).item()

TURNS = 0

class Tables:
    @staticmethod
    @functools.lru_cache(4)
    def first_turn():
        return TURNS

    @functools.cache
    def offset(self):
        return OWN_RANDOM.random()

TABLES, OWN_RANDOM = Tables(), random.Random(1)

def impure():
    global TURNS
    TURNS += 1
    return Tables.first_turn(), TABLES.offset(), OWN_RANDOM.random()

@functools.cache
def table():
    return torch.zeros(1 << 20)

def add_to_table():
    return table()[0].add_(1).item()

@functools.cache
def load_kernels():
    print("loading")

def patch():
    stock, calls = torch.tanh, []
    def tanh(x):
        calls.append(1)
        return stock(x) + len(calls)
    torch.tanh = tanh
    torch.nn.Identity.gain = 2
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
        program = ScriptState(lambda: Roots(variables))
        program.end_setup([])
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


@pytest.mark.parametrize("name", ["meter", "tally", "draw", "send", "pool", "note", "impure"])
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


def test_a_flag_that_has_nothing_to_do_with_a_librarys_thread_is_carried(start):
    program = start()
    call("connect"), call("warm_up")
    for _ in range(2):
        saved = snapshot(program)
        (program := start()).restore(saved())
        assert sys.modules["library"].IS_WARM and call("connect") != [None]


@pytest.mark.parametrize(
    ("name", "counter"),
    [
        ("send_late", "LATE_CLIENT.n"),
        ("take_turn", "REPORTER.place"),
        ("remember", "BATCHER.history"),
        ("add_up", "BATCHER.total"),
        ("seed_once", "BATCHER.jitter"),
        ("ticket_once", "BATCHER.tickets"),
        ("prefetched", "AHEAD"),
        ("prefetched_natively", "FAST"),
        ("report", None),
        ("add_link", None),
        ("borrow_link", None),
    ],
)
def test_state_beside_a_resource_is_refused_by_name_if_it_is_read(start, monkeypatch, request, name, counter):
    program = start()
    request.addfinalizer(sys.modules["library"].STOP.set)
    for _ in range(2):
        call(name), program.release(), program.prepare()
    if counter:
        assert f"library.{counter}" in program.obstacle
    else:
        assert program.obstacle == ""
    monkeypatch.setenv("TORCHPASS_LEAVE", f"{counter} jobs".rpartition(".")[2])
    program = start()
    request.addfinalizer(sys.modules["library"].STOP.set)
    for _ in range(2):
        call(name), snapshot(program)


def test_a_large_result_from_the_set_up_is_carried_only_once_it_has_changed(start):
    start(), call("table")
    (program := ScriptState(Roots)).end_setup([])
    assert not program.capture()["payloads"]
    program.release(), call("add_to_table")
    saved = snapshot(program)
    start().restore(saved())
    assert call("add_to_table") == [2]


def test_a_large_result_that_changes_only_in_the_step_that_makes_it_is_carried(start):
    program = start()
    call("add_to_table")
    saved = snapshot(program)
    start().restore(saved())
    assert call("add_to_table") == [2]


def test_a_cached_reading_of_a_variable_that_has_been_exported_since_is_carried(start, monkeypatch):
    monkeypatch.setenv("LIBRARY_MODE", "early")
    program = start()
    call("configured")
    monkeypatch.setenv("LIBRARY_MODE", "late")
    saved = snapshot(program)
    monkeypatch.setenv("LIBRARY_MODE", "early")
    start().restore(saved())
    assert (call("configured"), os.environ["LIBRARY_MODE"]) == (["early"], "late")


def test_a_function_that_is_cached_so_as_to_run_once_runs_in_a_new_process(start, capsys):
    program = start()
    call("load_kernels")
    saved = snapshot(program)
    start().restore(saved())
    call("load_kernels")
    assert capsys.readouterr().out.count("loading") == 2


@pytest.fixture
def unpatch():
    """Makes torch what a new process has."""
    spaces = [torch, torch.nn.Identity, torch.nn.functional, torch.backends.mha, torch.utils.data]
    before = [dict(vars(each)) for each in spaces]

    def run():
        for space, first in zip(spaces, before, strict=True):
            for name, value in list(vars(space).items()):
                if name not in first and not isinstance(value, types.ModuleType):
                    delattr(space, name)
                elif first.get(name, value) is not value:
                    setattr(space, name, first[name])

    yield run
    run()


PATCHES = """
import library, torch
F = torch.nn.functional

def patch():
    library.patch()
    stock = F.relu
    for owner, name, value in [
        (F, "relu", lambda x: stock(x) * 2),
        (F, "silu", F.gelu),
        (F, "elu", torch.no_grad()(lambda x: x * 5)),
        (torch.nn.Identity, "forward", lambda self, x: x + self.gain),
        (torch.utils.data, "turns", []),
    ]:
        setattr(owner, name, value)
    torch.backends.mha.set_fastpath_enabled(False)

def step():
    turns, x = getattr(torch.utils.data, "turns", []), torch.ones(())
    turns.append(1)
    results = [torch.tanh(x), F.relu(x), F.silu(x), F.elu(x), torch.nn.Identity()(x)]
    return [each.item() for each in results], len(turns), torch.backends.mha.get_fastpath_enabled()
"""


@pytest.mark.parametrize("has_versions", [True, False])
def test_what_is_put_into_torch_during_training_is_carried_and_rolled_back(
    start, load, unpatch, monkeypatch, has_versions
):
    if not has_versions:
        monkeypatch.setattr(addresses, "has_dict_versions", lambda: False)
    program, script = start(), load(PATCHES)
    unpatched, plain = snapshot(program), script.step()
    script.patch(), script.step()
    saved, expected = snapshot(program), [script.step(), script.step()]
    program.restore(saved())
    assert [script.step(), script.step()] == expected
    program.restore(unpatched())
    assert script.step() == plain

    for _ in range(2):
        unpatch()
        (program := start()).restore(saved())
        saved = snapshot(program)
        assert [script.step(), script.step()] == expected


def test_what_a_patch_from_the_set_up_remembers_is_carried(start, unpatch):
    def begin():
        unpatch(), start(), call("patch")
        (program := ScriptState(Roots)).end_setup([])
        return program

    program, x = begin(), torch.zeros(())
    torch.tanh(x)
    saved = snapshot(program)
    begin().restore(saved())
    assert torch.tanh(x) == 2


def test_a_patch_that_an_import_makes_is_carried_and_refuses_to_go_back(start, unpatch, tmp_path):
    (tmp_path / "site-packages/library/eager.py").write_text("import library\nlibrary.patch()")
    program = start()
    before = snapshot(program)
    importlib.import_module("library.eager")
    del sys.modules["library.eager"]
    saved = snapshot(program)
    with pytest.raises(Refusal, match=r"`torch\..*` has been set since by an import"):
        program.restore(before())
    unpatch()
    start().restore(saved())
    assert torch.tanh(torch.zeros(())) == 1


@pytest.mark.parametrize("draw", ["random.random()", "torch.rand(1)", "numpy.random.rand()"])
def test_an_import_that_draws_is_made_before_a_restore_and_refuses_to_go_back(start, tmp_path, draw):
    (tmp_path / "site-packages/library/drawing.py").write_text(f"import numpy, random, torch\nID = {draw}")
    (tmp_path / "site-packages/library/quiet.py").write_text("ID = 1")
    np.random.seed(0)
    program = start()
    before = snapshot(program)
    importlib.import_module("library.quiet")
    program.restore(before())
    importlib.import_module("library.drawing")
    saved = snapshot(program)
    with pytest.raises(Refusal, match=r"it has imported library\.drawing since"):
        program.restore(before())

    del sys.modules["library.drawing"]
    (program := start()).restore(saved())
    program.finish_restore()
    states = digest.digest(rng.capture())
    importlib.import_module("library.drawing")
    assert digest.digest(rng.capture()) == states
    del sys.modules["library.drawing"], sys.modules["library.quiet"]


REGISTERS = """
import mimetypes, sys, torch
from torch.utils.data._utils import collate

def register():
    collate.default_collate_fn_map[complex] = lambda batch, **_: "mine"
    sys.path.append("/plugins")
    mimetypes.add_type("text/x-notes", ".notes")

def read():
    found = complex in collate.default_collate_fn_map and torch.utils.data.default_collate([1j])
    return found, "/plugins" in sys.path, mimetypes.guess_type("a.notes")
"""


def test_what_the_script_registers_with_a_trusted_package_is_carried_and_rolled_back(start, load):
    mimetypes.init()
    script = load(REGISTERS)
    program, first = start(), script.read()
    before = snapshot(program)
    script.register()
    saved, changed = snapshot(program), script.read()
    assert all(old != new for old, new in zip(first, changed, strict=True))
    program.restore(before())
    assert script.read() == first

    (program := start()).restore(saved())
    assert script.read() == changed
    program.restore(before())
    assert script.read() == first


def test_what_python_assigns_itself_stays_with_the_process(start, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    program = start()
    tempfile.gettempdir()
    assert tempfile.tempdir and program.capture()["libraries"] == []


def test_settings_are_carried_and_rolled_back(start):
    config = importlib.import_module("torch._dynamo.config")

    def read():
        flushes = torch.tensor(1e-40).mul(1).item() == 0
        return config.recompile_limit, torch.is_autocast_enabled("cpu"), np.geterr()["over"], flushes

    program, first = start(), read()
    before = snapshot(program)
    config.recompile_limit = 99
    torch.set_autocast_enabled("cpu", True), np.seterr(over="raise"), torch.set_flush_denormal(True)
    saved, changed = snapshot(program), read()
    for picture, expected in ((before, first), (saved, changed), (before, first)):
        program.restore(picture())
        assert read() == expected


def test_the_settings_of_logs_are_carried_and_rolled_back(start):
    def read():
        return logging.getLogger("notes").level, str(torch.tensor(1 / 3)), str(np.full(2000, 1 / 3))

    logging.getLogger("notes")
    program, first = start(), read()
    before = snapshot(program)
    logging.getLogger("notes").setLevel("ERROR"), torch.set_printoptions(2), np.set_printoptions(2, np.inf)
    saved, changed = snapshot(program), read()
    for picture, expected in ((before, first), (saved, changed), (before, first)):
        program.restore(picture())
        assert read() == expected


@pytest.mark.parametrize("held", ["library", "function"])
@pytest.mark.parametrize(("function", "is_refused"), [("count", True), ("set_up_once", False)])
def test_static_variables_of_the_scripts_own_c_are_refused_by_name(
    start, tmp_path, monkeypatch, held, function, is_refused
):
    source = (
        "static int n, ready; int count(void) { return ++n; } int set_up_once(void) { return ready = 1; }"
    )
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "own.so"], input=source.encode(), check=True
    )
    library = ctypes.CDLL(tmp_path / "own.so")
    program = start(kernel=library if held == "library" else library[function])
    for _ in range(2):
        library[function](), program.release(), program.prepare()
    assert "static variables of own.so" in program.obstacle if is_refused else program.obstacle == ""
    monkeypatch.setenv("TORCHPASS_LEAVE", "own.so")
    program.release(), snapshot(program)


def test_a_snapshot_of_the_first_release_leaves_autocast_as_the_script_has_it():
    switches = ProcessSettings("")
    with torch.autocast("cpu"):
        switches.apply({})
        assert torch.is_autocast_enabled("cpu")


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
    assert user_code.is_own_file(install(tmp_path / "site-packages", source, origin)) is is_own


def test_what_an_environment_runs_at_its_start_is_not_the_scripts(tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (site / "_virtualenv.py").touch()
    assert not user_code.is_own_file(str(site / "_virtualenv.py"))


def test_a_folder_that_only_has_a_librarys_name_is_the_scripts(tmp_path):
    (tmp_path / "lightning").mkdir()
    (tmp_path / "lightning/__init__.py").touch()
    assert user_code.is_own_file(str(tmp_path / "lightning/module.py"))
