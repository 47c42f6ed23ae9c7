"""Which loops train, which variables are dead, and that rewritten code does what it did."""

import ast
import sys
import textwrap
import traceback

import pytest
import torch
from torch._inductor.runtime import compile_tasks

from torchpass_hpc.source import files, liveness, loop_detection, rewriting, user_code

ROLES = {
    "accumulation": """
        for epoch in r:  # EPOCHS
            optimizer.zero_grad()
            for batch in loader:  # STEPS
                for micro in batch:
                    loss.backward()
                    profiler.step()
                for opt in optimizers:
                    scaler.step(opt)
            optimizer.step()
            scheduler.step()
            for batch in validation:
                model(batch)
    """,
    "set-up loops": """
        def train():
            while True:  # STEPS
                loss.backward()
                o.step()
        for _ in range(done):
            scheduler.step()
        for model in models:
            model.train()
        for t in range(9):
            env.step(action)
    """,
    "a scaler that steps": """
        def one_epoch(loader, loss_scaler):
            for batch in loader:  # STEPS
                loss_scaler(loss, optimizer, parameters=model.parameters())
        for epoch in r:  # EPOCHS
            one_epoch(loader, NativeScaler())
        for loss in losses:
            print(loss, optimizer)
    """,
    "an optimizer of the script's own": """
        class SharpnessAware:
            def step(self, closure):
                closure().backward()
                self.base_optimizer.step()
        for epoch in r:  # EPOCHS
            for batch in loader:  # STEPS
                optimizer.step(closure)
            lr_scheduler.step(epoch)
    """,
    "calls": """
        class Trainer:
            def one(self):
                self.engine.step()
            def epoch(self):
                for batch in self.loader:  # STEPS
                    self.one()
        def closure():
            loss.backward()
        for epoch in r:  # EPOCHS
            trainer.epoch()
        for turn in r:  # STEPS
            solver.step(closure)
    """,
    "a step that is handed to the loop": """
        def learn(batch):
            loss.backward()
            optimizer.step()
        def sweep(loader, fn):
            for batch in loader:  # STEPS
                fn(batch)
        def look(loader, fn):
            for batch in loader:
                fn(batch)
        def sweep_by_name(loader, *, fn):
            for batch in loader:  # STEPS
                fn(batch)
        for epoch in r:  # EPOCHS
            sweep(loader, learn)
            look(loader, print)
        for epoch in r:  # EPOCHS
            sweep_by_name(loader, fn=lambda batch: learn(batch.to(device)))
        for batch in loader:  # STEPS
            library.retry(learn, batch)
    """,
    "a step that is made or wrapped": """
        def make(model):
            def inner(batch):
                loss.backward()
                optimizer.step()
            return torch.compile(inner) if fast else inner
        def learn(model, batch):
            loss.backward()
            optimizer.step()
        class Runner:
            def __init__(self, fn):
                self.fn = fn
            def go(self):
                for batch in self.loader:  # STEPS
                    self.fn(batch)
        Runner(make(model)).go()
        def main():
            for epoch in r:  # EPOCHS
                made = make(model)
                for batch in loader:  # STEPS
                    made(batch)
            for epoch in r:  # EPOCHS
                bound = functools.partial(learn, model)
                for batch in loader:  # STEPS
                    bound(batch)
            for batch in validation:
                model(batch)
    """,
}


@pytest.mark.parametrize("source", ROLES.values(), ids=ROLES)
def test_loops_get_the_roles_in_their_comments(load, tmp_path, source):
    (path := tmp_path / "loops.py").write_text(textwrap.dedent(source))
    file = files.index(str(path))
    for loop in (node for node in ast.walk(file.tree) if isinstance(node, files.Loop)):
        role = loop_detection.role_of(loop)
        assert (role.name if role else "") == file.text.splitlines()[loop.lineno - 1].partition("# ")[2]


def test_at_run_time_a_value_outweighs_its_name(load):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    loop = ast.parse("for _ in r: thing.step()").body[0]
    assert loop_detection.role_of(loop) is None
    assert loop_detection.role_of(loop, {"thing": optimizer}) is loop_detection.Role.STEPS
    loop = ast.parse("for _ in r: opt_plan.step()").body[0]
    assert loop_detection.role_of(loop, {"opt_plan": torch.optim.lr_scheduler.StepLR(optimizer, 1)}) is None


@pytest.mark.parametrize(
    ("body", "after", "is_dead"),
    [
        ("x = 1; use(x)", "", True),
        ("x = 1; use(x)", "use(x)", False),
        ("use(x); x = 1", "", False),
        ("x += 1", "", False),
        ("if a: x = 1\nuse(x)", "", False),
        ("if a: x = 1\nelse: x = 2\nuse(x)", "", True),
        ("for x in a: pass\nuse(x)", "", False),
        ("try:\n  a(); x = 1\nexcept E: pass\nuse(x)", "", False),
        ("with a:\n  x = a()\nuse(x)", "", False),
        ("with ignoring_errors():\n  x = a()\nuse(x)", "", False),
        ("with torch.no_grad(), open(a), a.no_sync():\n  x = a()\nuse(x)", "", True),
        ("c = torch.no_grad() if a else torch.enable_grad()\nwith c:\n  x = a()\nuse(x)", "", True),
        ("c = torch.no_grad() if a else a\nwith c:\n  x = a()\nuse(x)", "", False),
        ("with a, open(a) as x: pass\nuse(x)", "", False),
        ("match a:\n  case 1: x = 1\nuse(x)", "", False),
        ("look = locals; use(look())", "", False),
        ("use(sys._getframe().f_locals)", "", False),
        ("with suppress(E):\n  x = a()\nuse(x)", "", False),
        ("use([x for x in a])", "", True),
        ("use(lambda: x)", "", False),
        ("use(locals())", "", False),
        ("x = 1", "del x", False),
    ],
)
def test_a_variable_is_dead_only_if_no_way_reads_it_first(load, body, after, is_dead):
    source = f"def f(a):\n  x = 0\n  for _ in a:\n{textwrap.indent(body, '    ')}\n  {after}\nimport torch"
    assert ("x" in liveness.dead_variables(load(source).f.__code__, 3, True)) is is_dead


@pytest.mark.parametrize(
    "source",
    [
        "try: a()\nexcept E:\n  for _ in a: pass\nfinally: use(x)",
        "try: a()\nfinally:\n  for _ in a: pass\nuse(x)",
    ],
)
def test_a_loop_in_a_handler_or_under_finally_knows_what_follows(load, source):
    function = load(f"def f(a, x):\n{textwrap.indent(source, '  ')}").f
    assert "x" not in liveness.dead_variables(function.__code__, 4, True)


@pytest.mark.parametrize(
    ("other", "is_dead"),
    [
        ("if __name__ == '__main__': pass", True),
        ("import __main__", False),
        ("import sys; main = sys.modules['__main__']", False),
        ("import sys; me = sys.modules[__name__]", False),
    ],
)
def test_a_global_is_not_dead_if_another_module_can_reach_it(load, other, is_dead):
    load(other, "other")
    path = load("x = 0\nfor _ in (): x = 1").__file__
    assert ("x" in liveness.dead_variables(compile("", path, "exec"), 2, True)) is is_dead


CONTROL = """
class optimizer:
    def step(): pass

def numbers(limit):
    "Has a docstring."
    for n in range(limit):
        if n == 1:
            continue
        got = yield n
        while got:
            got = yield -got
    else:
        yield from (10, 11)
    return

def train(stop):
    seen = []
    for epoch in range(3):
        n = 0
        while n < 3:
            n += 1
            optimizer.step()
            if n == 1:
                continue
            if (epoch, n) == stop:
                break
            seen.append((epoch, n, 1 / (stop != "fail")))
        else:
            seen.append("whole")
            continue
        break
    else:
        seen.append("all")
    generator = numbers(3)
    return seen, next(generator), generator.send(5), list(generator), numbers.__doc__
"""


@pytest.mark.parametrize("stop", [None, (1, 2)])
def test_rewritten_code_does_what_it_did(load, stop):
    before = len(rewriting.sites)
    plain = {}
    exec(CONTROL, plain)
    assert load(CONTROL).train(stop) == plain["train"](stop)
    assert len(rewriting.sites) == before + 2


def test_a_traceback_keeps_its_lines(load):
    with pytest.raises(ZeroDivisionError) as caught:
        load(CONTROL).train("fail")
    frame = traceback.extract_tb(caught.tb)[-1]
    assert (frame.lineno, frame.name) == (28, "train") and frame.line.startswith("seen.append((epoch, n,")


def test_a_model_is_not_rewritten(load, tmp_path):
    (path := tmp_path / "model.py").write_text(
        "def forward(self, x):\n  for t in x:\n    x.backward()\n    self.step(iter(t))"
    )
    assert rewriting.compile_file(files.index(str(path))) is None


def test_a_module_that_the_compiler_has_written_is_not_the_scripts(tmp_path, monkeypatch):
    (path := tmp_path / "kernel.py").write_text("")
    module = compile_tasks._reload_python_module("kernel", str(path), set_sys_modules=False)
    for name in (module.__name__, "kernel"):
        monkeypatch.setitem(sys.modules, name, module)
    assert user_code.is_own_module("kernel") and not user_code.is_own_module(module.__name__)
