"""A second copy of a script, given the first one's picture, goes on as that does. So does a rollback."""

import itertools
import os
import sys
import textwrap
import types

import pytest
import torch

from support.pictures import bytes_of_nodes, settle, snapshot
from torchpass_hpc.parallel import compiler
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.search.codecs.variables import Roots, Scope
from torchpass_hpc.search.graph import large_objects, pages
from torchpass_hpc.search.libraries.variables import LibraryVariables
from torchpass_hpc.search.script_state import ScriptState
from torchpass_hpc.source import calls
from torchpass_hpc.values import rng

IMPORTS = """
import argparse, array, collections, copy, ctypes, dataclasses, enum, functools, hashlib, heapq, io, itertools
import logging, os, pathlib, queue, random, struct, threading, types, weakref
from concurrent.futures import ThreadPoolExecutor
import numpy as np, torch
from torch import nn
torch.manual_seed(0)
"""

# The set-up, and a step `n` whose value shows the state.
CASES = {
    "section of a configuration": (
        "import omegaconf; cfg = omegaconf.OmegaConf.create({'loss': {'terms': [{'beta': 0}]}})\n"
        "held = [cfg.loss, cfg.loss.terms[0]]",
        "cfg.loss.terms[0].beta += n; return held[0].terms[0].beta, held[1].beta",
    ),
    "the bytes of a checkpoint": (
        "import pickle; state = {}",
        "state.setdefault('step', n); state.setdefault('key' + str(n % 2), n)\n"
        "return pickle.dumps([{'step': n, 'key0': n}, state])",
    ),
    "a type that only copyreg can pickle": (
        "import copyreg, select; copyreg.pickle(select.epoll, lambda _: (select.epoll, ()))\n"
        "poller = select.epoll()",
        "return n, poller.closed",
    ),
    "function of Cython's": (
        "from numpy.random.bit_generator import _coerce_to_uint32_array as words",
        "return words(n).tolist()",
    ),
    "class with no module": (
        "box = type('Box', (), {'__module__': None})(); box.total = 0",
        "box.total += n; return box.total",
    ),
    "long tuple": ("order = tuple(range(20_000))", "global order; order = order[n > 2 :]; return order[0]"),
    "cursor that writes": (
        "import sqlite3; out = sqlite3.connect(':memory:').execute('create table t (n)')",
        "out.execute('insert into t values (1)'); return n",
    ),
    "aliases": ("a = []; b = {'log': a}", "a.append(n); return list(b['log'])"),
    "aliases made later": (
        "a = b = None",
        "global a, b\nif a is None: a = []; b = [a]\na.append(n); return list(b[0])",
    ),
    "swapped": (
        "a, b = [1], [2]; first = (a,)",
        "global a, b\na, b = b, a; a.append(n); return list(first[0])",
    ),
    "cycle": (
        "ring = None",
        "global ring\nring = ring or {}; ring['me'] = ring; ring[n] = n; return len(ring['me'])",
    ),
    "deleted": (
        "d = types.SimpleNamespace(x=1)",
        "d.__dict__.pop('x', 0) if n % 2 else setattr(d, 'x', n)\nreturn str(d)",
    ),
    "containers": (
        "c = collections.Counter(); q = collections.deque(maxlen=2); "
        "o = collections.OrderedDict(a=1, b=2); s = set()",
        "c[n % 2] += 1; q.append(n); o.move_to_end('ab'[n % 2]); s.add((n, 1)); "
        "return str((c, q, o, sorted(s)))",
    ),
    "late defaultdict": (
        "d = None",
        "global d\nif d is None: d = collections.defaultdict(lambda: [7])\nd[n].append(n); "
        "return str(dict(d))",
    ),
    "records": (
        "P = collections.namedtuple('P', 'x y')\n@dataclasses.dataclass(frozen=True, slots=True)\n"
        "class R:\n  p: P\nheap = []",
        "heap.append(R(P(n, [n]))); heap[0].p.y.append(n); return str(heap)",
    ),
    "records as keys": (
        "@dataclasses.dataclass(frozen=True)\nclass K:\n  n: tuple\nd = {}; s = set(); f = []",
        "k = K((K(n % 3),)); d[k] = d.get(k, 0) + n; s.add((k, 1)); f.append(frozenset([k]))\n"
        "return str(d), len(s), k in f[0]",
    ),
    "enumerations": (
        "class F(enum.Flag):\n  A = 1\n  B = 2\nf = F.A",
        "global f\nf = f | F.B if n % 2 else F.A; return f.value",
    ),
    "arguments": ("args = argparse.Namespace(lr=1)", "args.lr += 1; return args.lr"),
    "thread's own": ("mine = threading.local()", "mine.n = getattr(mine, 'n', 0) + n; return mine.n"),
    "sharded scaler": (
        "from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler as S\ns = S('cpu')",
        "s.set_growth_interval(s.get_growth_interval() + 1); return s.get_growth_interval()",
    ),
    "weak references": (
        "class C: n = 0\nc = C(); early = weakref.proxy(c); late = None",
        "global late\nlate = late or weakref.ref(c); early.n += 1; late().n += n; return c.n",
    ),
    "closure in a generator": (
        "def g():\n  k = 0; f = lambda: k\n  while True:\n    k += 1\n    yield f()\nG = g()",
        "return next(G)",
    ),
    "hooks on a tensor": (
        "w = nn.Parameter(torch.ones(1))\nclass Scale:\n  k = 0\n  def __call__(self, g):\n"
        "    self.k += 1\n    return g * self.k\nw.register_hook(Scale()) and None",
        "if n in (1, 4): w.register_hook(lambda g: g + 10)\n"
        "w.grad = None; w.backward(); return w.grad.item()",
    ),
    "element of a wide list": (
        "rows = [[0] for _ in range(600)]; row = None",
        "global row\nrow = row or rows[5]; return row is rows[5]",
    ),
    "cached generator": (
        "@functools.lru_cache(4)\ndef r(seed): return random.Random(seed)\nr(1)\n"
        "@functools.cache\ndef mask(k): return torch.ones(k)",
        "return r(1).random(), mask(n).tolist()",
    ),
    "handles": (
        "m = nn.Identity(); hs = [m.register_forward_hook(lambda m, i, o: o + 1)]",
        "if n == 1: hs.append(m.register_forward_hook(lambda m, i, o: o * 2))\n"
        "if n in (3, 5): hs.pop(0).remove()\nreturn m(n)",
    ),
    "subclass of a handler": (
        "class H(logging.Handler):\n  count = 0\n  def emit(self, record): self.count += 1\nh = H()",
        "h.emit(None); return h.count",
    ),
    "event": ("e = threading.Event()", "was = e.is_set(); e.clear() if was else e.set(); return was"),
    "private global": ("__n = 0", "global __n\n__n += 1; return __n"),
    "attribute dict": (
        "class D(dict):\n  def __init__(self): self.__dict__ = self\nd = None",
        "global d\nd = d or D(); d.n = d.get('n', 0) + n; return d['n']",
    ),
    "change of class": (
        "class A:\n  k = 1\nclass B:\n  k = 2\na = A()",
        "a.__class__ = (A, B)[a.k % 2]; return a.k",
    ),
    "shared counter": ("import multiprocessing as mp; v = mp.Value('i')", "v.value += n; return v.value"),
    "class attribute": (
        "class C:\n  count = 0",
        "C.count += 1; C.extra = getattr(C, 'extra', 0) + n; return C.count, C.extra",
    ),
    "function attribute": ("def f(): pass", "f.calls = getattr(f, 'calls', 0) + 1; return f.calls"),
    "iterators": (
        "it = iter(range(50)); pairs = enumerate(zip(it, itertools.count(5), itertools.cycle('abc')))",
        "return next(pairs), next(it)",
    ),
    "late list iterator": (
        "order = []; it = None",
        "global it\nif not n: order.extend(range(20)); it = iter(order)\norder[n + 1] *= 2; return next(it)",
    ),
    "generator expression": (
        "scale = [1]; g = (x * scale[0] for x in range(50))",
        "scale[0] += 1; return next(g)",
    ),
    "generator": (
        "def g(rng, k):\n  for e in itertools.count():\n    order = rng.permutation(3)\n    for i in order:\n"
        "      if i: yield e, int(i)\n      else: yield from [k, -k]\nG = g(np.random.default_rng(0), 9)",
        "return next(G)",
    ),
    "generator with a closure": (
        "def make():\n  total = 0\n  def g():\n    nonlocal total\n    while True:\n      total += 1\n"
        "      yield total\n"
        "  return g(), lambda: total\nG, peek = make()",
        "next(G); return peek()",
    ),
    "generator in a handler": (
        "def g():\n  it = iter([1])\n  while True:\n    try: yield next(it)\n    except StopIteration:\n"
        "      yield 'end'\n      it = iter([2])\nG = g(); next(G)",
        "return next(G)",
    ),
    "random": (
        "a = random.Random(1); b = np.random.RandomState(2); c = torch.Generator().manual_seed(3); "
        "draw = a.random",
        "return draw(), b.rand(), torch.rand(1, generator=c).item()",
    ),
    "spawned generators": (
        "r = np.random.default_rng(0); child = None",
        "global child\nchild = child or r.spawn(1)[0]\n"
        "return r.spawn(1)[0].random(), child.spawn(1)[0].random()",
    ),
    "generator with attributes": (
        "class R(random.Random):\n  calls = 0\nr = R(0)",
        "r.calls += 1; return r.calls, r.random()",
    ),
    "cached containers": (
        "@functools.cache\ndef stats(): return collections.Counter(), nn.BatchNorm1d(1)\nstats()",
        "c, m = stats(); c[0] += n; m(torch.rand(2, 1)); return c[0], m.running_mean.item()",
    ),
    "views of a tensor": (
        "flat = torch.zeros(8); view = None",
        "global view\nif view is not None: view += n\nview = flat[n % 4 :: 2]; return flat.tolist()",
    ),
    "late tensors that share memory": (
        "a = b = None",
        "global a, b\nif a is None: a = torch.arange(6.0); b = a[3:]\na += n; return b.tolist()",
    ),
    "views of an array": (
        "table = np.zeros((3, 2)); row = None",
        "global row\nif row is not None: row += n\nrow = table[n % 3]; return table.tolist()",
    ),
    "large tensor changed late": ("t = torch.zeros(100_000)", "t.data[n] += n > 0; return t.sum().item()"),
    "large array changed late": ("t = np.zeros(100_000)", "t[n] += n > 0; return t.sum()"),
    "wide list shuffled": (
        "items = list(range(2000)); r = random.Random(0)",
        "r.shuffle(items); return items[:3]",
    ),
    "slice of large data": (
        "data = torch.randn(100_000); x = data[:2]",
        "global x\nbefore, x = x.tolist(), data[n * 3 : n * 3 + 2]; return before",
    ),
    "flat gradients": (
        "p = nn.Parameter(torch.ones(2)); flat = torch.zeros(4); p.grad = flat[2:]",
        "(p * n).sum().backward(); return flat.tolist()",
    ),
    "replaced layer and buffer": (
        "m = nn.Sequential(nn.Linear(2, 2)); m.register_buffer('cache', None, persistent=False)",
        "if n == 1: m.append(nn.LSTM(2, 2)); m.cache = torch.rand(1)\n"
        "return [p.sum().item() for p in (*m.parameters(), *m.buffers())]",
    ),
    "late optimizer": (
        "m = nn.Linear(2, 1); o = s = None",
        "global o, s\nif o is None: o = torch.optim.Adam(m.parameters()); "
        "s = torch.optim.lr_scheduler.StepLR(o, 2)\n"
        "o.zero_grad(); m(torch.ones(2)).backward(); o.step(); s.step(); return m.weight.tolist()",
    ),
    "averaged model": (
        "m = nn.Linear(2, 1); swa = torch.optim.swa_utils.AveragedModel(m)",
        "m.weight.data += 1; swa.update_parameters(m); return swa.module.weight.tolist()",
    ),
    "keys that are ids": (
        "ps = [[], []]; d = {id(p): 0 for p in ps}",
        "d[id(ps[n % 2])] += n; return list(d.values())",
    ),
    "native buffers": (
        "a = array.array('i'); b = bytearray(); c = ctypes.c_int(); t = io.StringIO(); write = t.write",
        "a.append(n); b.append(n); c.value += n; write(str(n)); "
        "return str(a), bytes(b), c.value, t.getvalue()",
    ),
    "partial": (
        "log = []; f = None",
        "global f\nf = f or functools.partial(log.append, 5); f(); return len(log)",
    ),
    "tuples whose attributes form a cycle": (
        "class Kind(tuple): pass\nroot = Kind(); root.child = Kind('a'); root.child.parent = root",
        "return root.child.parent is root",
    ),
    "file read in pieces": ("file = open(__file__, 'rb')", "return file.read(7)"),
    "finished future": (
        "pool = ThreadPoolExecutor(1); future = pool.submit(int); future.result()",
        "global future\nlast = future.result(); future = pool.submit(int, last + n); return future.result()",
    ),
    "wide list of lists": (
        "rows = [{'seen': [0]} for _ in range(600)]; seen = rows[5]['seen']",
        "seen[0] += n > 0; return rows[5]['seen'][0]",
    ),
    "array on a late tensor": (
        "t = a = None",
        "global t, a\nif t is None: t = torch.zeros(4); a = t.numpy()[1:]\nt += n; return a.tolist()",
    ),
    "late tensor on an array": (
        "a = np.zeros(4); t = None",
        "global t\nif t is None: t = torch.from_numpy(a[1:])\nt += n; return a.tolist()",
    ),
    "set with a history": (
        "s = set(range(100)); s -= set(range(3, 100))",
        "s.update((n * 64 + 9, n * 37 + 5, str(n))); s.discard(n * 64 - 55); return s.pop(), list(s)",
    ),
    "set of parameters": (
        "ps = nn.ParameterList([torch.zeros(1) for _ in range(20)]); s = set(ps); order = list(s)",
        "return [a is b for a, b in zip(s, order)], all(p in s for p in ps), isinstance(s, set)",
    ),
    "optimizer over a set": (
        "m = nn.Sequential(nn.Sequential(*(nn.Linear(2, 2) for _ in range(5))))\n"
        "o = torch.optim.Adam(list(set(m.parameters()))); kept = [weakref.ref(p) for p in m.parameters()]",
        "o.zero_grad(); m(torch.ones(2)).sum().backward(); o.step()\n"
        "return [p.tolist() for p in m.parameters()]",
    ),
    "cache that is filled late": (
        "@functools.cache\ndef stats(): return {}\n"
        "@functools.lru_cache(2, typed=True)\ndef at(i, k=0): return torch.rand(1).item() + len(stats())",
        "stats()[n] = 1; return at(n % 2, k=n > 4), at(0), len(stats())",
    ),
    "cache in a closure": (
        "def make():\n  ids = itertools.count()\n  return functools.cache(lambda key: next(ids))\n"
        "id_of = make()",
        "return id_of(n % 4), id_of(1)",
    ),
    "special names": (
        "__calls__ = 0\nclass C:\n  __total__ = 0\nc = C(); c.__n__ = 0; t = torch.ones(1); t._fsdp_age = 0",
        "global __calls__\n__calls__ += 1; C.__total__ += n; c.__n__ += 2; t._fsdp_age += 1\n"
        "return __calls__, C.__total__, c.__n__, t._fsdp_age",
    ),
    "computed name on a subclass of a handler": (
        "class H(logging.Handler): pass\nh = H()",
        "setattr(h, 'to' + 'tal', getattr(h, 'total', 0) + n); return h.total",
    ),
    "context variable": (
        "import contextvars; v = contextvars.ContextVar('v', default=0)",
        "v.set(v.get() + n); return v.get()",
    ),
    "attribute of a logger": ("log = logging.Logger('x'); log.seen = 0", "log.seen += n; return log.seen"),
    "store in memory": (
        "s = torch.distributed.HashStore()",
        "had = s.check([str(n)]); s.set(str(n), 'x'); return had, s.add('count', n)",
    ),
    "store in memory under a prefix": (
        "s = torch.distributed.PrefixStore('mine', torch.distributed.HashStore())",
        "had = s.check([str(n)]); s.set(str(n), 'x'); return had, s.add('count', n)",
    ),
    "things of the process": (
        "lock = threading.Lock(); log = logging.getLogger('x'); pack = struct.Struct('i'); "
        "parser = argparse.ArgumentParser()",
        "with lock: log.debug('x')\nreturn pack.pack(n), parser.prog",
    ),
}

NOT_TAKEN_BACK = {
    *("handles", "change of class", "shared counter", "iterators", "late list iterator", "generator"),
    *("generator expression", "generator in a handler", "late optimizer", "averaged model"),
    *("native buffers", "file read in pieces", "section of a configuration", "special names"),
    *("cache in a closure", "optimizer over a set", "context variable", "store in memory"),
    "store in memory under a prefix",
}

REFUSED = {
    "hash": ("h = hashlib.md5()", "h.update(b'x')", r"`h` \(.*script.py line 8\) is a _hashlib.HASH"),
    "cursor": (
        "import sqlite3; rows = sqlite3.connect(':memory:').execute('values (1), (2), (3)')",
        "rows.fetchone()",
        r"`rows` .* is a Cursor, whose place cannot be seen",
    ),
    "attribute read by a computed name": (
        "class C:\n  def __init__(self):\n    self.sum = hashlib.md5()\nc = C()",
        "getattr(c, 'SUM'.lower()).update(b'x')",
        r"`c.sum` .* is a _hashlib.HASH",
    ),
    "attribute read by a library": (
        "class C(collections.UserList):\n  def __init__(self):\n    self.data = queue.Queue()\n"
        "c = C()\nc.data.put(1)",
        "pass",
        r"`c.data` .* is a queue.Queue",
    ),
    "data set with no loader": (
        "class D(torch.utils.data.Dataset):\n  def __init__(self):\n    self.q = queue.Queue()\nd = D()",
        "d.q.put(n)",
        r"`d.q` .* is a queue.Queue",
    ),
    "queue": ("q = queue.Queue()", "q.put(n)", r"`q` .* is a queue.Queue"),
    "queue to a process": (
        "import multiprocessing; q = multiprocessing.Queue()",
        "q.put(n)",
        r"`q` .* is a multiprocessing.queues.Queue",
    ),
    "attribute": (
        "class C:\n  def __init__(self):\n    self.sum = hashlib.md5()\nc = [C()]",
        "c[0].sum.update(b'x')",
        r"`c\[0\].sum` \(.*script.py line 10\).*TORCHPASS_LEAVE=sum",
    ),
    "generator under with": (
        "def g():\n  with threading.Lock():\n    while True: yield 1\nG = g()",
        "next(G)",
        r"`G` \(.*line 11\) is a live generator \(g in .*script.py line 8\)",
    ),
    "lines of a file": ("file = open(__file__)", "next(file)", r"`file` .* hides its offset; use readline"),
    "late thread": (
        "t = None; stop = threading.Event()",
        "global t\nif n: t = threading.Thread(target=stop.wait, args=(5,), daemon=True); t.start()",
        r"`t` .* is a Thread that was made during training",
    ),
}


@pytest.fixture
def start(load, monkeypatch):
    monkeypatch.setattr(large_objects, "ALWAYS_CARRIED_BYTES", 100_000)
    monkeypatch.setattr(LibraryVariables, "watch", lambda *_: None)  # They have tests of their own.

    def run(setup, step, refuse=print):
        module = load(f"{IMPORTS}{setup}\ndef step(n):\n{textwrap.indent(step, '  ')}\n")
        program = ScriptState(lambda: Roots({"module script": Scope(module)}), refuse=refuse)
        program.end_setup([])
        return module, program

    yield run
    assert torch.is_grad_enabled(), "this case would break the tests after it"


def run(module, steps):
    return [module.step(n) for n in steps]


@pytest.mark.parametrize(("setup", "step"), CASES.values(), ids=CASES)
@pytest.mark.parametrize("cut", [2, 3])
def test_state_is_carried_and_rolled_back(start, setup, step, cut):
    first, program = start(setup, step)
    run(first, range(cut - 1))
    if cut == 3:
        settle(program)
    first.step(cut - 1)
    saved, state = snapshot(program), torch.get_rng_state()
    expected = run(first, range(cut, 7))

    program.restore(saved())
    torch.set_rng_state(state)
    assert run(first, range(cut, 7)) == expected

    second, program = start(setup, step)
    program.restore(saved())
    torch.set_rng_state(state)
    assert run(second, range(cut, 5)) == expected[: 5 - cut]
    saved, state = snapshot(program), torch.get_rng_state()

    third, program = start(setup, step)
    program.restore(saved())
    torch.set_rng_state(state)
    assert run(third, range(5, 7)) == expected[5 - cut :]


UNREWRITTEN = """
def inner(scale):
    for low in range(2):
        yield low * scale
def outer(start, *, by):
    total = start
    yield -1
    while True:
        for letter in "ab":
            for number, _ in enumerate([1, 2]):
                total += by
                yield (
                    letter, number, total
                )
            yield from inner(total)
        else:
            yield (lambda: total)()
items = outer(5, by=3)
"""


@pytest.mark.parametrize("cut", [0, 1, 2, 4, 10])
def test_a_generator_that_was_not_rewritten_goes_on_where_it_was(load, tmp_path, monkeypatch, cut):
    def begin():
        module = types.ModuleType("as_written")
        module.__file__ = str(tmp_path / "as_written.py")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(compile(UNREWRITTEN, module.__file__, "exec"), vars(module))
        program = ScriptState(lambda: Roots({"module script": Scope(module)}))
        program.end_setup([])
        return module, program

    monkeypatch.setattr(LibraryVariables, "watch", lambda *_: None)
    (tmp_path / "as_written.py").write_text(UNREWRITTEN)
    calls.install_builtin()
    first, program = begin()
    list(itertools.islice(first.items, cut))
    saved, expected = snapshot(program), list(itertools.islice(first.items, 12))
    second, program = begin()
    program.restore(saved())
    assert list(itertools.islice(second.items, 12)) == expected


# An event is there for other threads to set, at any time.
@pytest.mark.parametrize("name", [name for name in CASES if name != "event"])
def test_an_extra_pass_is_taken_back_or_owned_up_to(start, name):
    expected = run(start(*CASES[name])[0], range(6))
    refusals = []
    module, program = start(*CASES[name], refusals.append)
    found = run(module, range(3))
    with program.preserved(), rng.preserved():
        module.step(3)
    if name in NOT_TAKEN_BACK:
        assert "results would differ" in refusals[0]
    else:
        assert (found + run(module, range(3, 6)), refusals) == (expected, [])


def test_an_extra_pass_may_read_what_is_carried_as_a_pickle(start):
    refusals = []
    setup = "import omegaconf; cfg = omegaconf.OmegaConf.create({'a': {'b': 1}, 'c': '${a.b}'})"
    module, program = start(setup, "return cfg.a.b + cfg.c", refusals.append)
    with program.preserved():
        assert module.step(0) == 2
    assert refusals == []


@pytest.mark.parametrize(("setup", "step", "reason"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_carried_is_named(start, setup, step, reason):
    module, program = start(setup, step)
    for n in range(2):
        module.step(n)
        program.prepare()
        program.release()
    with pytest.raises(Refusal, match=reason):
        raise Refusal(program.obstacle)


@pytest.mark.parametrize("method", ["end_setup", "review", "add_to"])
def test_an_error_in_the_search_is_a_lasting_refusal_and_no_crash(method, mocker):
    search = ScriptState(Roots)
    broken = mocker.patch.object(LibraryVariables, method, side_effect=KeyError("planted"))
    search.end_setup([])
    search.small_values()
    mocker.stop(broken)
    search.release()
    assert not search.prepare() and "KeyError: 'planted'" in search.obstacle
    with pytest.raises(Refusal, match="planted"):
        search.restore({})


def test_a_name_can_be_left_to_each_process(start, monkeypatch):
    monkeypatch.setenv("TORCHPASS_LEAVE", "h,other")
    module, program = start("h = hashlib.md5(); count = [0]", "h.update(b'x'); count[0] += 1")
    module.step(0)
    saved = snapshot(program)
    second, program = start("h = hashlib.md5(); count = [0]", "")
    program.restore(saved())
    assert second.count == [1] and second.h.digest() != module.h.digest()


def test_the_globals_that_the_compiler_adds_stay_with_their_process(start):
    compiler._watch_globals()
    setup = """
calls = 0
@torch.compile(backend="eager")
def scaled(x):
    x = torch.nn.functional.relu(x) * len(x)
    torch._dynamo.graph_break()
    return x + 1
"""
    step = "global calls; calls += 1; return scaled(torch.ones(2)).sum().item() + calls"
    first, program = start(setup, step)
    before = snapshot(program)
    assert run(first, range(2)) == [7, 8]
    assert any(name.startswith("__compiled_fn") for name in vars(first))
    after = snapshot(program)

    program.restore(before())
    assert first.step(0) == 7
    second, program = start(setup, step)
    program.restore(after())
    assert second.step(2) == 9


def test_a_later_job_can_leave_a_name_that_the_snapshot_has(start, monkeypatch):
    setup = "interval, total = (20, 0) if 'TORCHPASS_LEAVE' in os.environ else (10, 5)"
    saved = snapshot(start(setup, "return interval, total")[1])
    monkeypatch.setenv("TORCHPASS_LEAVE", "interval")
    module, program = start(setup, "return interval, total")
    program.restore(saved())
    assert module.step(0) == (20, 5)


def test_values_from_the_set_up_are_the_originals_unless_they_describe_the_process(start, monkeypatch):
    setup = "first_epoch = int(os.environ['FOUND']); me = os.getpid(); log = f'run-{os.getpid()}.txt'"
    monkeypatch.setenv("FOUND", "0")
    saved = snapshot(start(setup, "pass")[1])
    monkeypatch.setenv("FOUND", "2")
    monkeypatch.setattr("os.getpid", lambda: 4_000_000)
    second, program = start(setup, "pass")
    program.restore(saved())
    assert (second.first_epoch, second.me, second.log) == (0, 4_000_000, "run-4000000.txt")


def test_a_value_is_not_left_out_for_its_name_or_for_being_like_the_pid(start, monkeypatch):
    setup = "node = port = device = first_step = int(os.environ['FOUND']); began = node / 1"
    monkeypatch.setenv("FOUND", "4000000")
    monkeypatch.setattr("os.getpid", lambda: 4_000_000)
    saved = snapshot(start(setup, "pass")[1])
    monkeypatch.setenv("FOUND", "7")
    monkeypatch.setattr("os.getpid", lambda: 4_000_001)
    second, program = start(setup, "pass")
    program.restore(saved())
    assert {second.node, second.port, second.device, second.first_step, second.began} == {4_000_000}


def test_a_port_and_a_temporary_folder_stay_each_processs_own(start):
    setup = (
        "import socket, tempfile; server = socket.create_server(('127.0.0.1', 0))\n"
        "number = server.getsockname()[1]; folder = tempfile.mkdtemp()"
    )
    first, program = start(setup, "pass")
    saved = snapshot(program)
    second, program = start(setup, "pass")
    own = second.number, second.folder
    program.restore(saved())
    assert (second.number, second.folder) == own
    for module in (first, second):
        module.server.close()
        os.rmdir(module.folder)


def test_the_autograd_history_of_one_tensor_among_many_is_named(start):
    refusals, step = [], "global kept; kept = [weight * 2 for _ in range(200)]"
    module, program = start("weight = torch.ones(1, requires_grad=True)", step, refusals.append)
    module.step(0)
    assert program.prepare()
    module.kept[0].backward()
    assert ["autograd history" in each for each in refusals] == [True]


def test_a_compressed_file_that_is_kept_open_is_refused_by_name(start, tmp_path):
    module, program = start(f"import gzip; log = gzip.open('{tmp_path}/a.gz', 'wt')", "print(n, file=log)")
    with module.log:
        module.step(0)
        assert not program.prepare() and "log" in program.obstacle and "compressed file" in program.obstacle


def test_a_files_number_stays_each_processs_own_under_any_name(start):
    setup = "source = open(os.__file__); handle = source.fileno()"
    first, program = start(setup, "pass")
    saved = snapshot(program)
    second, program = start(setup, "pass")
    program.restore(saved())
    assert second.handle == second.source.fileno() != first.handle
    for module in (first, second):
        module.source.close()


def test_a_hook_from_a_module_with_a_trackers_name_is_carried(start, load):
    hook = "class Hook:\n  n = 0\n  def __call__(self, *_): self.n += 1; return self.n"
    load(hook, "aim")
    setup = "import aim; m = nn.Identity(); m.register_forward_hook(aim.Hook()) and None"
    first, program = start(setup, "return m(0)")
    run(first, range(3))
    saved = snapshot(program)
    second, program = start(setup, "return m(0)")
    program.restore(saved())
    assert second.step(3) == 4


def test_parameters_are_restored_in_place_whatever_their_order_in_the_optimizer(start, monkeypatch):
    setup = (
        "m = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))\n"
        "o = torch.optim.SGD(list(m.parameters())[:: int(os.environ['ORDER'])])"
    )
    monkeypatch.setenv("ORDER", "1")
    saved = snapshot(start(setup, "pass")[1])
    monkeypatch.setenv("ORDER", "-1")
    second, program = start(setup, "pass")
    before = list(map(id, second.m.parameters()))
    program.restore(saved())
    assert list(map(id, second.m.parameters())) == before == list(map(id, second.o.param_groups[0]["params"]))


def test_a_few_megabytes_need_not_come_out_the_same(start, monkeypatch):
    monkeypatch.setattr(large_objects, "ALWAYS_CARRIED_BYTES", 1 << 23)
    setup = "data = np.random.rand(100_000); names = os.urandom(5000).hex().split('a')\n"
    setup += "text = os.urandom(1 << 19)"
    first, program = start(setup, "pass")
    saved = snapshot(program)
    second, program = start(setup, "pass")
    program.restore(saved())
    assert (second.data == first.data).all() and (second.names, second.text) == (first.names, first.text)


def test_large_data_is_not_carried_but_must_come_out_the_same(start):
    setup = "data = torch.tensor(np.random.rand(100_000))"
    program = start(setup, "pass")[1]
    saved = snapshot(program)
    assert saved()["payloads"] == []
    with pytest.raises(Refusal, match=r"`data` .* is large, .* but it is different here"):
        start(setup, "pass")[1].restore(saved())


@pytest.mark.parametrize(
    "value", ["tuple(random.sample(range(20_000), 20_000))", "os.urandom(1 << 18).hex()"]
)
def test_a_long_tuple_or_string_must_come_out_the_same(start, value):
    setup = f"order = {value}"
    saved = snapshot(start(setup, "pass")[1])
    with pytest.raises(Refusal, match=r"`order` .* is large, .* but it is different here"):
        start(setup, "pass")[1].restore(saved())


def test_the_directory_that_the_set_up_has_gone_to_is_carried(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/elsewhere")

    def set_up(folder):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        program = ScriptState(Roots, started_in=str(tmp_path))
        program.end_setup([])
        return program

    saved = snapshot(set_up("first"))
    set_up("second").restore(saved())
    assert os.getcwd() == str(tmp_path / "first")


def test_splits_of_large_data_are_not_carried(start):
    program = start("train, held_out = torch.randn(200_000).split([199_000, 1000])", "pass")[1]
    assert snapshot(program)()["payloads"] == []


@pytest.mark.parametrize(
    ("value", "change"),
    [
        ("[1.0] * 5000", "x[7] = 1"),
        ("[0.5 + i for i in range(5000)]", "x[7] += 1; x[7] += 1"),
        ("{str(i): None for i in range(5000)}", "x['other'] = x.pop('4999')"),
        ("[[i, i] for i in range(5000)]", "x[8].insert(0, x[7].pop())"),
        ("[types.SimpleNamespace(a=[0]) for _ in range(600)]", "x[7].a[0] = 1"),
        ("[torch.zeros(2) for _ in range(600)]", "x[7].numpy()[0] = 1"),
        ("[torch.zeros(2) for _ in range(600)]", "x[300].data = torch.ones(2)"),
        ("[torch.zeros(2) for _ in range(600)]", "x[599].unsqueeze_(0)"),
        ("[np.zeros(2) for _ in range(600)]", "x[599][1] = 1"),
        ("[np.zeros(2) for _ in range(600)]", "x[300].shape = (2, 1)"),
        ("set(range(5000))", "x.remove(7); x.add(-1)"),
        ("np.arange(2000 * 127).reshape(2000, 127)", "x[[0, 1]] = x[[1, 0]]"),
        ("np.zeros(1 << 21)", "x[1 << 20] = 1"),
        ("torch.zeros(1 << 22)", "x.data[-1] = 1"),
    ],
)
def test_a_change_to_a_large_value_is_in_the_very_next_snapshot(start, value, change):
    first, program = start(f"x = {value}", change)
    for _ in range(2):
        saved = snapshot(program)()
        assert bytes_of_nodes(saved) < 5000 and not saved["payloads"]
    first.step(0)
    saved = snapshot(program)
    second, program = start(f"x = {value}", change)
    program.restore(saved())
    contents = [each.x.tolist() if hasattr(each.x, "tolist") else each.x for each in (first, second)]
    assert repr(contents[0]) == repr(contents[1])


@pytest.mark.parametrize("value", ["torch.zeros(100_000)", "np.zeros(100_000)", "[0] * 5000"])
def test_a_rollback_past_the_first_change_of_a_large_value_says_so(start, value):
    module, program = start(f"x = {value}", "x[n] += 1")
    saved = snapshot(program)
    module.step(0)
    with pytest.raises(Refusal, match=r"`x` .* has changed for the first time since the snapshot"):
        program.restore(saved())


@pytest.mark.parametrize("cut", [0, 2, 4])
def test_hooks_for_all_layers_are_carried_and_rolled_back(start, cut):
    setup = """
add = nn.modules.module.register_module_forward_hook
def counting(calls):
  return lambda layer, inputs, output: calls.append(1) or output + len(calls)
first, m = add(counting([])), nn.Identity()"""
    step = """
if n == 1: add(lambda layer, inputs, keywords, output: output * 2, with_kwargs=True)
if n == 3: first.remove()
return m(torch.ones(())).item()"""

    def remove_all():
        torch.nn.modules.module._global_forward_hooks.clear()
        torch.nn.modules.module._global_forward_hooks_with_kwargs.clear()

    try:
        first, program = start(setup, step)
        run(first, range(cut))
        saved, expected = snapshot(program), [2, 6, 8, 2, 2][cut:]
        assert run(first, range(cut, 5)) == expected
        program.restore(saved())
        assert run(first, range(cut, 5)) == expected
        remove_all()
        second, program = start(setup, step)
        program.restore(saved())
        assert run(second, range(cut, 5)) == expected
    finally:
        remove_all()


@pytest.mark.parametrize("patch", ["functools.wraps(stock)(lambda x: stock(x) * n)", "torch.neg"])
@pytest.mark.parametrize("cut", [1, 2, 4])
def test_a_patch_of_torch_is_carried_and_rolled_back(start, monkeypatch, patch, cut):
    setup = "import torch.nn.functional as F\nstock = F.relu6"
    step = f"if n in (1, 5): F.relu6 = {patch}\nif n == 3: F.relu6 = stock\n"
    step += "return F.relu6(torch.tensor(7.0)).item() + (F.relu6 is stock)"
    monkeypatch.setattr(torch.nn.functional, "relu6", stock := torch.nn.functional.relu6)
    first, program = start(setup, step)
    for n in range(cut):
        first.step(n)
        saved = snapshot(program)
    expected = run(first, range(cut, 6))
    program.restore(saved())
    assert run(first, range(cut, 6)) == expected
    torch.nn.functional.relu6 = stock
    second, program = start(setup, step)
    program.restore(saved())
    assert run(second, range(cut, 6)) == expected


def test_the_kernel_tells_of_a_write_by_a_system_call_too():
    values = torch.zeros(pages.LEAST_BYTES, dtype=torch.uint8)
    if not (written := pages.WrittenPages.of(values)):
        pytest.skip("this kernel does not track writes to pages")
    assert written.are_untouched(values)
    with open("/dev/urandom", "rb", buffering=0) as source:
        source.readinto(values.numpy()[100_000:100_100])
    assert not written.are_untouched(values)
    assert written.are_untouched(values)


def test_a_restore_that_does_not_take_is_found_out(start):
    setup = "class Stubborn:\n  def __init__(self): self.a = np.zeros(2)\nthing = Stubborn()"
    module, program = start(setup, "thing.a += 1")
    module.step(0)
    saved = snapshot(program)
    second, program = start(setup, "thing.a += 1")
    second.thing.a.flags.writeable = False
    with pytest.raises(Refusal, match=r"`thing.a` .* does not come out as it was saved"):
        program.restore(saved())


def test_a_picture_of_another_version_is_refused(start):
    program = start("x = 1", "pass")[1]
    with pytest.raises(Refusal, match="another version"):
        program.restore(snapshot(program)() | {"version": 4})


def test_the_environment_and_torchs_switches_are_carried_and_rolled_back(start, monkeypatch):
    monkeypatch.setenv("PHASE", "set-up")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    module, program = start("", "os.environ['PHASE'] = 'late'; torch.backends.cudnn.benchmark = True")
    early = snapshot(program)
    module.step(0)
    late = snapshot(program)
    for saved, expected in ((early, ("set-up", False)), (late, ("late", True))):
        program.restore(saved())
        assert (os.environ["PHASE"], torch.backends.cudnn.benchmark) == expected


def test_a_step_that_is_cut_short_does_not_leave_gradients_turned_off(start):
    module, program = start("", "torch.set_grad_enabled(False)")
    saved = snapshot(program)
    with torch.enable_grad():
        module.step(0)
        program.restore(saved())
        assert torch.is_grad_enabled()


def test_float32_precision_comes_back_in_both_of_torchs_interfaces(start):
    def precision():
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        older = torch.get_float32_matmul_precision(), matmul.allow_tf32, cudnn.allow_tf32
        return *older, *(each.fp32_precision for each in (matmul, cudnn.rnn, torch.backends.mkldnn.matmul))

    step = "torch.set_float32_matmul_precision('medium'); torch.backends.cudnn.allow_tf32 = False"
    module, program = start("", step)
    early = snapshot(program), precision()
    module.step(0)
    late = snapshot(program), precision()
    for saved, expected in (early, late, early):
        program.restore(saved())
        assert precision() == expected


@pytest.mark.parametrize(
    ("value", "unsaved"),
    [
        ("2**50 + n", []),
        ("layer.register_forward_hook(print)", []),
        ("weakref.ref(layer)", []),
        ("threading.Timer(1, print)", ["Timer"]),
    ],
)
def test_only_what_a_restore_would_leave_counts_as_unsaved(start, value, unsaved):
    module, program = start("layer = nn.Linear(1, 1); made = None", f"global made; made = {value}")
    module.step(1)
    assert [type(each).__name__ for each in program.unsaved_since_setup()] == unsaved
