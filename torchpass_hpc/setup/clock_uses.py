"""Works out from the source what a reading of the wall clock is for.

It matters only after a wait in the queue, when elapsed time and the true time differ. A reading counts as
elapsed time unless it is plainly only written out, or compared with a time from outside the script.
"""

import ast
import enum
import functools
import linecache
from types import FrameType

END_TIME = "SLURM_JOB_END_TIME"

_CLOCKS = {"time", "time_ns", "now", "utcnow", "today"}
_ALL_CLOCKS = {*_CLOCKS, "monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns", "default_timer"}
_CONVERSIONS = {"int", "float", "round", "dict", "timestamp", "astimezone", "replace"}
_OUTPUTS = {
    *("print", "str", "repr", "format", "write", "writerow", "dump", "dumps", "add_scalar"),
    *("log", "debug", "info", "warning", "error", "utime"),
    *("strftime", "isoformat", "ctime", "localtime", "gmtime", "date"),
}
_OUTSIDE_TIMES = {"getmtime", "getctime", "st_mtime", "st_ctime", "strptime", "fromisoformat", "mktime"}
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Use(enum.Enum):
    ELAPSED = enum.auto()
    WRITTEN = enum.auto()
    TRUE_TIME = enum.auto()
    """It is compared with a time from outside the script."""
    KEPT_DEADLINE = enum.auto()
    """It is compared with a value that the set-up has worked out from the end of the Slurm job."""


def use_of(caller: FrameType) -> Use:
    return _use_at(caller.f_code.co_filename, caller.f_lineno)


def steers_training(path: str) -> bool:
    """Whether a clock's reading flows into a branch or a learning rate in that file."""
    file = _parse(path)
    return file is not None and file.is_steered()


@functools.cache
def _use_at(path: str, line: int) -> Use:
    file = _parse(path)
    return _joined({file.use_of(call) for call in file.calls_at(line)} if file else set())


def _joined(uses: set[Use]) -> Use:
    if uses == {Use.WRITTEN, Use.TRUE_TIME}:
        return Use.TRUE_TIME
    return uses.pop() if len(uses) == 1 else Use.ELAPSED


@functools.cache
def _parse(path: str) -> "_File | None":
    try:
        return _File(ast.parse("".join(linecache.getlines(path))))
    except (SyntaxError, ValueError, RecursionError):
        return None


class _File:
    """A parsed file, in which values are followed by the names that hold them."""

    def __init__(self, tree: ast.Module) -> None:
        self._parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self._holders_of_end = self._holders({END_TIME})
        self._readings = {
            name_of(target)
            for node in self._parents
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value and _reads_clock(node.value)
            for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
        } - {""}
        self._holders_of_outside = self._holders(_OUTSIDE_TIMES)

    def calls_at(self, line: int) -> list[ast.Call]:
        calls = (
            node for node in self._parents if isinstance(node, ast.Call) and name_of(node.func) in _CLOCKS
        )
        return [call for call in calls if line in (call.lineno, call.func.end_lineno)]

    def is_steered(self) -> bool:
        calls = {f"{name}()" for name in _ALL_CLOCKS}  # A variable may be called `now` too.
        timed = {*calls, *self._holders(calls)}
        deciding = (node for node in self._parents if any(timed & _words(each) for each in _steering(node)))
        return not all(_only_reports(node, timed) for node in deciding)

    def use_of(self, value: ast.AST, followed: frozenset[str] = frozenset()) -> Use:
        parent = self._parents[value]
        match parent:
            case ast.FormattedValue() | ast.BinOp(op=ast.Mod(), left=ast.Constant(value=str())):
                return Use.WRITTEN
            case ast.Attribute() | ast.Call() if _called(parent) in _OUTPUTS:
                return Use.WRITTEN
            case ast.Attribute() | ast.Call() if _called(parent) in _CONVERSIONS:
                return self.use_of(parent, followed)
            case ast.Dict() | ast.List() | ast.Tuple() | ast.keyword():
                return self.use_of(parent, followed)
            case ast.Assign(targets=[ast.Name(id=name)]) if name not in followed:
                return _joined({self.use_of(each, followed | {name}) for each in self._reads(name, parent)})
            case ast.BinOp() | ast.Compare():
                return self._use_in_arithmetic(parent, value)
        return Use.ELAPSED

    def _use_in_arithmetic(self, expression: ast.AST, reading: ast.AST) -> Use:
        others = (each for each in ast.iter_child_nodes(expression) if each is not reading)
        # What the script's own reading is taken from is elapsed time, whatever it is then compared with.
        is_interval = any(name_of(each) in self._readings for each in others)
        while isinstance(self._parents[expression], ast.BinOp | ast.Compare):
            expression = self._parents[expression]
        words = _words(expression)
        if holders := [self._holders_of_end[word] for word in words & self._holders_of_end.keys()]:
            block = self._block(expression)
            is_read_anew = all(isinstance(each, _Function) or self._block(each) is block for each in holders)
            return Use.TRUE_TIME if is_read_anew else Use.KEPT_DEADLINE
        is_outside = words & {END_TIME, *_OUTSIDE_TIMES, *self._holders_of_outside}
        return Use.TRUE_TIME if is_outside and not is_interval else Use.ELAPSED

    def _holders(self, origins: set[str]) -> dict[str, ast.AST]:
        """The names whose values come from `origins`, each with its assignment or function."""
        made: list[tuple[str, ast.AST, set[str]]] = []
        for node in self._parents:
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                made += [(name_of(target), node, _words(node.value)) for target in targets]
            elif isinstance(node, ast.Return) and isinstance(function := self._scope(node), _Function):
                made.append((function.name, function, _words(node)))
        holders: dict[str, ast.AST] = {}
        while found := {
            name: node for name, node, words in made if name not in holders and words & {*origins, *holders}
        }:
            holders |= found
        holders.pop("", None)
        return holders

    def _reads(self, name: str, assignment: ast.AST) -> list[ast.Name]:
        scope = self._scope(assignment)
        if any(
            isinstance(node, ast.Global | ast.Nonlocal) and name in node.names for node in ast.walk(scope)
        ):
            return []
        names = (node for node in ast.walk(scope) if isinstance(node, ast.Name))
        return [node for node in names if node.id == name and isinstance(node.ctx, ast.Load)]

    def _scope(self, node: ast.AST) -> ast.AST:
        while not isinstance(node := self._parents[node], _Function | ast.Module):
            pass
        return node

    def _block(self, node: ast.AST) -> ast.AST:
        while not isinstance(node := self._parents[node], _Function | ast.Module | ast.For | ast.While):
            pass
        return node


def _steering(node: ast.AST) -> list[ast.AST]:
    match node:
        case ast.If() | ast.While() | ast.IfExp():
            return [node.test]
        case ast.Assign(targets=[ast.Subscript(slice=ast.Constant(value="lr"))]):
            return [node.value]
        case ast.Call() if name_of(node.func).endswith("LR"):
            return [node]
    return []


def _only_reports(node: ast.AST, timed: set[str]) -> bool:
    """Whether a branch does no more than log, or work out other times."""
    match node:
        case ast.If():
            return all(_only_reports(each, timed) for each in (*node.body, *node.orelse))
        case ast.IfExp():
            return any(timed & _words(each) for each in (node.body, node.orelse))
        case ast.Assign(targets=[ast.Name() | ast.Attribute()]):
            return bool(timed & _words(node.value))
        case ast.Expr(value=ast.Call() as call):
            return _called(call) in _OUTPUTS
    return isinstance(node, ast.Pass)


def name_of(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _reads_clock(expression: ast.AST) -> bool:
    return any(isinstance(node, ast.Call) and name_of(node.func) in _CLOCKS for node in ast.walk(expression))


def _called(node: ast.Attribute | ast.Call) -> str:
    return name_of(node.func if isinstance(node, ast.Call) else node)


def _words(expression: ast.AST) -> set[str]:
    nodes = list(ast.walk(expression))
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and node.value == END_TIME}
    calls = {f"{name_of(node.func)}()" for node in nodes if isinstance(node, ast.Call)}
    return {*filter(None, map(name_of, nodes)), *map(str, texts), *calls}
